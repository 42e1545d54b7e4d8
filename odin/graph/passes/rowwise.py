"""Turn the work on large arrays between two products into loops with no state, for kernels.

A kernel takes one row through all of its stages while that row is in the cache. So softmax with its
loss and gradient, or normalisation with its activation and pooling, each cross memory once.
"""

import itertools
from collections.abc import Container, Sequence

from odin.graph import sizes, walk
from odin.graph.long_sums import SHORT_SUM
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.definition import resized
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.leaves import CONSTANT, argument
from odin.graph.primitives.movement import BROADCAST, CONCAT, PAD, reshape, swap
from odin.graph.primitives.reductions import MAX, SUM
from odin.graph.primitives.scan import Loop, run_loop
from odin.graph.tensor import Tensor

_MOVES = {SUM, MAX, PAD, CONCAT, GATHER, SCATTER_ADD}
_CHEAP = {e.ADD, e.SUBTRACT, e.MULTIPLY, e.WHERE, e.LESS, e.LESS_EQUAL, e.EQUAL, e.AND, e.OR, e.NOT}
_MOST_REPEATED, _MOST_NODES = 32, 1000
_LONG_ROW = 2048  # elements beyond the first two axes, for which the second one serves as time


def _ties(node: Tensor, i: int) -> list[int | None]:
    return list(node.op.ties(node)[i]) if node.op.ties else []


def _shares(node: Tensor, i: int) -> bool:
    """Whether all rows of `node` read the whole of its input `i`."""
    spreads = node.op is BROADCAST and _ties(node, i)[:1] != [0]
    return spreads or (node.op is GATHER and i == 0 and not node.attrs["batch"])


def _keeps(node: Tensor, axis: int) -> bool:
    """Whether `node` works on each position of `axis` alone, or sums them with the rows."""
    if _is_total(node):
        return axis in node.attrs["axes"]
    return all(
        axis not in _ties(node, i) if _shares(node, i) else _ties(node, i)[axis:][:1] == [axis]
        for i in range(len(node.inputs))
    )


def _is_total(node: Tensor) -> bool:
    return node.op is SUM and 0 in node.attrs["axes"]


class _Groups:
    """Which nodes run in a loop (`inside`), and which of those it gives to others (`stored`).

    Nodes of one `level` have no path between them through anything but rows of their own.
    """

    def __init__(
        self, nodes: Sequence[Tensor], outputs: Sequence[Tensor], large: Container[Tensor]
    ) -> None:
        self.inside: set[Tensor] = set()
        self.level: dict[Tensor, int] = {}
        for node in nodes:
            op = node.op
            fits = (op.elementwise or op.view or op in _MOVES) and node.dims and _keeps(node, 0)
            own = [x for i, x in enumerate(node.inputs) if not _shares(node, i)]
            if fits and (node in large or any(x in large or self._has_rows(x) for x in own)):
                self.inside.add(node)
            waits = [
                node in self.inside and not self.passes(node, i) for i in range(len(node.inputs))
            ]
            levels = (self.level.get(x, 0) + n for x, n in zip(node.inputs, waits, strict=True))
            self.level[node] = max(levels, default=0)

        self.stored = set(filter(_is_total, self.inside))
        needed = set(outputs)
        for node in reversed(nodes):
            if node in needed and node in self.inside and not node.op.view:
                self.stored.add(node)
            is_outside = node not in self.inside or (node in needed and node.op.view)
            needed.update(
                x for i, x in enumerate(node.inputs) if is_outside or not self.passes(node, i)
            )
        for node in filter(self.inside.__contains__, nodes):
            for x in filter(self._has_rows, node.inputs):
                if self.level[x] < self.level[node]:
                    self._keep_or_repeat(x, large)

    def _has_rows(self, x: Tensor) -> bool:
        return x in self.inside and not _is_total(x)

    def passes(self, node: Tensor, i: int) -> bool:
        """Whether input `i` can reach `node` row by row, within one loop."""
        return self._has_rows(node.inputs[i]) and not _shares(node, i)

    def _keep_or_repeat(self, x: Tensor, large: Container[Tensor]) -> None:
        """A later loop computes `x` again if that is cheap, and reads no more than `x` would be."""
        while x.op.view and self.passes(x, 0):
            (x,) = x.inputs
        cone = self.cone([x], self.level[x] + 1)
        sources = {y for node in cone for y in node.inputs if y not in cone and y in large}
        ops = [node.op for node in cone if not node.op.view]
        is_cheap = len(ops) <= _MOST_REPEATED and _CHEAP.issuperset(ops)
        if not x.op.view and not (x in large and is_cheap and len(sources) <= 1):
            self.stored.add(x)

    def cone(self, results: Sequence[Tensor], level: int) -> dict[Tensor, None]:
        """The nodes that a loop of `level` computes for `results`."""
        found, pending = dict[Tensor, None](), list(results)
        while pending:
            node = pending.pop()
            if node not in found and not (node in self.stored and self.level[node] < level):
                found[node] = None
                pending += [x for i, x in enumerate(node.inputs) if self.passes(node, i)]
        return found

    def together(self, results: Sequence[Tensor], level: int) -> list[list[Tensor]]:
        """`results` in groups that read the same rows."""
        groups: list[tuple[list[Tensor], set[Tensor]]] = []
        for y in results:
            cone = self.cone([y], level)
            read = {x for node in cone for i, x in enumerate(node.inputs) if not _shares(node, i)}
            own, touched = [y], {y, *(x for x in read if x.op is not BROADCAST)}
            for other in [group for group in groups if not touched.isdisjoint(group[1])]:
                groups.remove(other)
                own, touched = other[0] + own, touched | other[1]
            groups.append((own, touched))
        return [own for own, _ in groups]


def by_rows(
    nodes: Sequence[Tensor], outputs: Sequence[Tensor], large: Container[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """`outputs`, of the sorted `nodes`, with loops in place of the work on `large` arrays.

    It gives the new scans too. Work that is merely element-wise stays, as maps serve it well.
    """
    groups, scans = _Groups(nodes, outputs, large), []
    known = {x: x for x in {*outputs, *(x for y in nodes for x in y.inputs)}.difference(nodes)}
    stored = sorted(filter(groups.stored.__contains__, nodes), key=groups.level.__getitem__)
    for level, same_level in itertools.groupby(stored, groups.level.__getitem__):
        for results in groups.together(list(same_level), level):
            cone = groups.cone(results, level)
            spread = {
                x for y in cone for x in y.inputs if x.op is BROADCAST and x not in groups.inside
            }
            body = [x for x in nodes if x in cone or (x in spread and _keeps(x, 0))]
            work = sum(not x.op.view for x in body)
            if work > 1 and len(body) <= _MOST_NODES and not all(map(_is_flat, body)):
                scans.append(_add_loop(body, results, known))
    return walk.transform(outputs, known=known), scans


def _is_flat(node: Tensor) -> bool:
    if node.op is BROADCAST:
        return sizes.product(node.inputs[0].dims) == 1
    return node.op.elementwise or node.op.view or (node.op is SUM and set(node.dims) == {1})


def _add_loop(body: list[Tensor], results: list[Tensor], known: dict[Tensor, Tensor]) -> Tensor:
    """Make `results` `known` as those of one scan: along axis 1, or else of a single step."""
    widths = [sizes.product(x.dims[2:]) for x in body]
    is_long = any(isinstance(n, int) and n >= _LONG_ROW for n in widths)
    timed = is_long and all(x.ndim > 1 and _keeps(x, 1) for x in body)
    sequences, copies = dict[Tensor, Tensor](), dict[Tensor, Tensor]()
    invariants: dict[tuple[Tensor, bool], Tensor] = {}

    def operand(node: Tensor, i: int, x: Tensor) -> Tensor:
        if x.op is CONSTANT and not x.dims:
            return x
        if x in copies and not _shares(node, i):
            return copies[x]
        if timed and not _shares(node, i):
            return sequences.setdefault(x, argument(resized(x.dims, 1, 1), x.dtype))
        return invariants.setdefault((x, _shares(node, i)), argument(x.dims, x.dtype))

    for node in body:
        attrs = dict(node.attrs)
        if timed and "dims" in attrs:
            attrs["dims"] = resized(attrs["dims"], 1, 1)
        operands = [operand(node, i, x) for i, x in enumerate(node.inputs)]
        if _is_total(node):
            operands = [_summed_in_part(operands[0], node.attrs["axes"])]
        copies[node] = node.op(*operands, **attrs)
    outputs, totals = ([y for y in results if _is_total(y) == flag] for flag in (False, True))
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


def _summed_in_part(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with a short one of `axes` added up, which spares most additions in float64."""
    short = [axis for axis in axes[1:] if x.dims[axis] in range(2, SHORT_SUM + 1)]
    return SUM(x, axes=(short[0],)) if short and x.ndim - 1 not in axes else x
