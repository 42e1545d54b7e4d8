"""Write work on large arrays as a loop with no state, for a kernel.

A kernel takes one row through all of its stages while that row is in the cache. So softmax with its
loss and gradient, or normalisation with its activation and pooling, each cross memory once.
"""

from collections.abc import Sequence

from odin.graph import sizes, walk
from odin.graph.primitives.definition import resized
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.leaves import CONSTANT, argument
from odin.graph.primitives.movement import BROADCAST, CONCAT, PAD, reshape, swap
from odin.graph.primitives.reductions import MAX, SUM
from odin.graph.primitives.scan import Loop, run_loop
from odin.graph.tensor import Tensor

_MOVES = {SUM, MAX, PAD, CONCAT, GATHER, SCATTER_ADD}
_LONG_ROW = 2048  # elements beyond the first two axes, for which the second one serves as time


def _ties(node: Tensor, i: int) -> list[int | None]:
    return list(node.op.ties(node)[i]) if node.op.ties else []


def reads_whole(node: Tensor, i: int) -> bool:
    """Whether all rows of `node` read the whole of its input `i`."""
    spreads = node.op is BROADCAST and _ties(node, i)[:1] != [0]
    return spreads or (node.op is GATHER and i == 0 and not node.attrs["batch"])


def _keeps(node: Tensor, axis: int) -> bool:
    """Whether `node` works on each position of `axis` alone, or sums them with the rows."""
    if is_total(node):
        return axis in node.attrs["axes"]
    return all(
        axis not in _ties(node, i) if reads_whole(node, i) else _ties(node, i)[axis:][:1] == [axis]
        for i in range(len(node.inputs))
    )


def is_total(node: Tensor) -> bool:
    """Whether `node` adds up the rows."""
    return node.op is SUM and 0 in node.attrs["axes"]


def fits_a_row(node: Tensor) -> bool:
    """Whether a loop can take `node` one row at a time."""
    op = node.op
    return bool((op.elementwise or op.view or op in _MOVES) and node.dims and _keeps(node, 0))


def as_loop(
    nodes: Sequence[Tensor], results: Sequence[Tensor], known: dict[Tensor, Tensor]
) -> Tensor:
    """A scan of the sorted `nodes`: along axis 1, or else of a single step.

    `known` has the copies of earlier nodes, and gains those of `results`.
    """
    broadcasts = (x for y in nodes for x in y.inputs if x.op is BROADCAST and fits_a_row(x))
    body = list(dict.fromkeys([*(x for x in broadcasts if x not in nodes), *nodes]))
    widths = [sizes.product(x.dims[2:]) for x in body]
    is_long = any(isinstance(n, int) and n >= _LONG_ROW for n in widths)
    timed = is_long and all(x.ndim > 1 and _keeps(x, 1) for x in body)
    sequences, copies = dict[Tensor, Tensor](), dict[Tensor, Tensor]()
    invariants: dict[tuple[Tensor, bool], Tensor] = {}

    def operand(node: Tensor, i: int, x: Tensor) -> Tensor:
        if x.op is CONSTANT and not x.dims:
            return x
        if x in copies and not reads_whole(node, i):
            return copies[x]
        if timed and not reads_whole(node, i):
            return sequences.setdefault(x, argument(resized(x.dims, 1, 1), x.dtype))
        return invariants.setdefault((x, reads_whole(node, i)), argument(x.dims, x.dtype))

    for node in body:
        attrs = dict(node.attrs)
        if timed and "dims" in attrs:
            attrs["dims"] = resized(attrs["dims"], 1, 1)
        operands = [operand(node, i, x) for i, x in enumerate(node.inputs)]
        copies[node] = node.op(*operands, **attrs)
    outputs, totals = ([y for y in results if is_total(y) == flag] for flag in (False, True))
    loop = Loop(
        carries=(),
        sequences=tuple(sequences.values()),
        invariants=tuple(invariants.values()),
        nexts=(),
        outputs=tuple(map(copies.__getitem__, outputs)),
        totals=tuple(map(copies.__getitem__, totals)),
    )
    inputs = [
        swap(reshape(x, (*x.dims[:2], 1, *x.dims[2:])), 0, 1)
        for x in walk.transform(list(sequences), known=known)
    ]
    inputs += walk.transform([x for x, _ in invariants], known=known)
    made = run_loop(loop, inputs, body[0].dims[1] if timed else 1)
    for y, stack in zip(outputs, made.stacks, strict=True):
        known[y] = reshape(swap(stack, 0, 1) if timed else stack, y.dims)
    known |= zip(totals, made.totals, strict=True)
    return made.flat()[0].inputs[0]
