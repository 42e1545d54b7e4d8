"""Which axis of a graph's inputs is time, and one name for its size in all of them."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from odin.graph import sizes, walk
from odin.graph.following import links
from odin.graph.ops.attention import is_window_attention
from odin.graph.passes.normal_form import only_primitives
from odin.graph.primitives.convolution import CONV, CONV_INPUT
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.leaves import IOTA, SIZE
from odin.graph.primitives.movement import CONCAT, PAD, RESHAPE, SLICE, reshape
from odin.graph.primitives.reductions import CUMPROD, CUMSUM
from odin.graph.primitives.scan import RESULT, SCAN, Loop
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Symbol
from odin.graph.streaming.respelling import without_unused_tails
from odin.graph.streaming.timing import Timing, Timings
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor

# Free axes whose sizes go together, each as a size in terms of the first.
Linked = dict[Symbol, Dim]
Equations = Sequence[tuple[Dim, Dim]]


def equations(nodes: Iterable[Tensor]) -> Equations:
    """The sizes that `nodes` require to be equal, both ways round."""
    pairs = [(r.left, r.right) for r in walk.requirements(walk.with_bodies(nodes)) if r.exact]
    return pairs + [(right, left) for left, right in pairs]


def linked(size: Dim, equal: Equations) -> Linked:
    """The free axis that has this `size`, and the axes whose sizes follow from it."""
    found: Linked = dict.fromkeys(sizes.symbols(size), size)
    count = 0
    while count < len(found):
        count = len(found)
        for left, right in equal:
            known = sizes.symbols(right)
            for symbol in sizes.symbols(left):
                is_axis = symbol.axis is not None and left == sizes.of_atom(symbol)
                if is_axis and known and known <= found.keys():
                    found.setdefault(symbol, sizes.substitute(right, found))
    return found


def named_axes(axes: Mapping[Tensor, int], nodes: Sequence[Tensor]) -> Linked:
    """These free `axes` of placeholders as one time. Any that the graph leaves apart are equal."""
    equal = equations(nodes)
    groups = sorted((linked(x.dims[axis], equal) for x, axis in axes.items()), key=len)
    time = groups.pop() if groups else {}
    for group in reversed(groups):
        own = {next(iter(group)): next(iter(time.values()))}
        time |= {s: sizes.substitute(size, own) for s, size in group.items() if s not in time}
    return time


def recurrent(loop: Loop) -> list[Tensor]:
    """The carries that steps depend on. The others only keep the last value of an output."""
    read = set(walk.toposort(loop.results))
    return [carry for carry in loop.carries if carry in read]


def time_candidates(
    inputs: Collection[Tensor],
    states: Collection[Tensor],
    totals: Collection[Tensor],
    nodes: Sequence[Tensor],
) -> tuple[list[Linked], bool]:
    """The free axes that may be time, and whether a loop or a convolution shows that.

    An axis that a state has is no time. A loop that starts from a state outranks all else.
    With states, an axis that is only pooled counts if some of `totals` add it up over the calls.
    """
    equal = equations(nodes)
    fixed = {left for left, right in equal if isinstance(right, int)}
    free = [n for x in inputs if x not in states for n in x.dims if not isinstance(n, int)]
    groups: list[Linked] = []
    for group in sorted((linked(size, equal) for size in free), key=len, reverse=True):
        if not any(group.keys() <= larger.keys() for larger in groups):
            groups.append(group)
    groups = [
        group
        for group in groups
        if not any(s.source in states or sizes.of_atom(s) in fixed for s in group)
    ]

    def along(lengths: Iterable[Dim]) -> list[Linked]:
        used = {symbol for size in lengths for symbol in sizes.symbols(size)}
        return [group for group in groups if not used.isdisjoint(group)]

    loops = [x for x in nodes if x.op is SCAN and recurrent(x.attrs["loop"])]
    slid = [size for x in nodes if x.op in (CONV, CONV_INPUT) for size in x.attrs["dims"]]
    found = along(x.attrs["length"] for x in _continued(states, nodes))
    found = found or along([*(x.attrs["length"] for x in loops), *slid])
    if found:
        return found, True
    found = along(size for x in nodes for size in _ordered_sizes(x))
    pooling = walk.toposort(only_primitives([*totals])) if states else nodes
    return found or along(size for x in pooling for size in _mixed_sizes(x)), False


def hides_time(states: Collection[Tensor], nodes: Sequence[Tensor]) -> bool:
    """Whether a causal convolution runs along a fixed axis that seems to go on from call to call.

    That is one of a single step, or one as long as a loop that starts from one of `states`.
    """
    lengths = {1, *(scan.attrs["length"] for scan in _continued(states, nodes))}
    for node in (x for x in nodes if x.op is CONV):
        axes = zip(node.attrs["dims"], node.attrs["before"], node.attrs["after"], strict=True)
        if any(size in lengths and before != 0 and after == 0 for size, before, after in axes):
            return True
    for node in (x for x in nodes if x.op is CONV_INPUT):
        steps = node.inputs[1].dims[-len(node.attrs["dims"]) - 1 : -1]
        axes = zip(steps, node.attrs["before"], node.attrs["after"], strict=True)
        if any(size in lengths and before == 0 and after != 0 for size, before, after in axes):
            return True
    return False


def _continued(states: Collection[Tensor], nodes: Sequence[Tensor]) -> list[Tensor]:
    """The recurrent loops among `nodes` that start from one of `states`."""
    carried = walk.dependents(nodes, states)
    loops = (x for x in nodes if x.op is SCAN and recurrent(x.attrs["loop"]))
    return [x for x in loops if not carried.isdisjoint(x.inputs[: len(x.attrs["loop"].carries)])]


def _ordered_sizes(node: Tensor) -> list[Dim]:
    """The size of an axis, if `node` minds the order along it."""
    if node.op in (CUMSUM, CUMPROD):
        return [node.dims[node.attrs["axis"]]]
    if node.op in (PAD, SLICE, CONCAT, IOTA):  # these also pick and number the rows of a batch
        return _inner_axes(node.dims[node.attrs.get("axis", 0)])
    return []


def _mixed_sizes(node: Tensor) -> list[Dim]:
    """The sizes of the axes that `node` pools or counts, and so does not take step by step."""
    if node.op in (RESHAPE, SCAN, RESULT):
        return []
    if node.op is SIZE:
        return _inner_axes(node.attrs["size"])
    pairs = ((link, pair) for link in links(node) for pair in enumerate(link.source.dims))
    return [n for link, (axis, size) in pairs if axis not in link.ties for n in _inner_axes(size)]


def _inner_axes(size: Dim) -> list[Dim]:
    """The free axes that `size` follows from, but for the rows of a batch."""
    return [sizes.of_atom(symbol) for symbol in sizes.symbols(size) if symbol.axis]


def on_one_time(outputs: Sequence[Tensor], time: Linked) -> tuple[list[Tensor], Timings]:
    """`outputs`, with every length in terms of the first of `time`, and the inputs' timings."""
    first = next(iter(time), Symbol(None))
    timings = Timings(first)
    views: dict[Tensor, Tensor] = {}
    for symbol, size in time.items():
        x, axis = symbol.source, symbol.axis
        assert axis is not None
        if symbol is not first:
            message = f"{x!r} has {{}} steps, but {first.source!r} calls for {{}}"
            same = Requirement(x.dims[axis], size, True, message, (x.dims[axis], size))
            dims = tuple(sizes.substitute(n, time) for n in x.dims)
            x = views[symbol.source] = reshape(require(x, same), dims)
        timings[x] = Timing(axis, 0)
    outputs = substitute(only_primitives(outputs, is_window_attention), views)
    return without_unused_tails(outputs, timings), timings
