"""Prove that the rows of a batch are independent, by following the position of the batch axis."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from odin.graph import sizes, walk
from odin.graph.primitives.movement import BROADCAST, RESHAPE
from odin.graph.primitives.scan import RESULT, SCAN, Loop
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

Axis = tuple[Tensor, int]


class Rows(NamedTuple):
    """Where the batch is in a value: each row has `span` consecutive positions on `axis`."""

    axis: int
    span: Dim = 1


class _Axes:
    """Classes of axes that run side by side, and the axes along which elements interact."""

    def __init__(self) -> None:
        self.parent: dict[Axis, Axis] = {}
        self.mixed: list[Axis] = []
        # Axes that a reshape merges or splits, each with the number of elements that follow it.
        self.regrouped: list[tuple[Axis, Dim, Axis, Dim]] = []

    def find(self, axis: Axis) -> Axis:
        while (parent := self.parent.setdefault(axis, axis)) != axis:
            self.parent[axis] = self.parent[parent]
            axis = self.parent[parent]
        return axis

    def tie(self, a: Axis, b: Axis) -> None:
        self.parent[self.find(a)] = self.find(b)

    def tie_all(self, value: Tensor, element: Tensor) -> None:
        """Tie a value to one of the same shape, or to its stack along time."""
        stacked = value.ndim - element.ndim
        self.mixed += [(value, 0)] * stacked
        for axis in range(element.ndim):
            self.tie((value, axis + stacked), (element, axis))

    def add_loop(self, loop: Loop, over_rows: Container[Tensor] = ()) -> None:
        for carry, new in zip(loop.carries, loop.nexts, strict=True):
            self.tie_all(new, carry)
        for node in walk.body(loop):
            if node.op is SCAN:
                inner = node.attrs["loop"]
                self.add_loop(inner, over_rows)
                for x, element in zip(node.inputs, inner.arguments, strict=True):
                    self.tie_all(x, element)
            elif node.op is RESULT:
                self.tie_all(node, node.inputs[0].attrs["loop"].results[node.attrs["index"]])
            elif node.op.ties is not None:
                self._add_node(node, node in over_rows)

    def _add_node(self, node: Tensor, over_rows: bool) -> None:
        assert node.op.ties is not None
        created = set(range(node.ndim))
        for x, ties in zip(node.inputs, node.op.ties(node), strict=True):
            for axis, target in enumerate(ties):
                if target is None and node.op is RESHAPE and self._regroup(node, axis, created):
                    continue
                if target is not None:
                    self.tie((x, axis), (node, target))
                    created.discard(target)
                elif not over_rows:
                    self.mixed.append((x, axis))
                elif node.op.product:  # both operands must have the rows that it sums over
                    self.tie((x, axis), (node.inputs[0], axis))
        if node.op is not BROADCAST:
            self.mixed += [(node, axis) for axis in created]

    def _regroup(self, node: Tensor, axis: int, created: set[int]) -> bool:
        """Link an axis to the one that starts at the same element, as in `(b, s) -> (b * s,)`."""
        (x,) = node.inputs
        before = sizes.product(x.dims[:axis])
        for target in sorted(created):
            starts_alike = sizes.product(node.dims[:target]) == before
            if starts_alike and x.dims[axis] != 1 and node.dims[target] != 1:
                old = (x, axis), sizes.product(x.dims[axis + 1 :])
                new = (node, target), sizes.product(node.dims[target + 1 :])
                self.regrouped += [(*old, *new), (*new, *old)]
                created.discard(target)
                return True
        return False

    def spans(self, root: Axis) -> dict[Axis, Dim] | None:
        """The span of a row in each class that holds the batch; None if a reshape cuts a row."""
        spans: dict[Axis, Dim] = {root: 1}
        pending = [root]
        while pending:
            known = pending.pop()
            for source, after_source, target, after_target in self.regrouped:
                if self.find(source) == known:
                    elements, other = spans[known] * after_source, self.find(target)
                    span = sizes.floordiv(elements, after_target)
                    if other not in spans:
                        pending.append(other)
                    if span * after_target != elements or spans.setdefault(other, span) != span:
                        return None
        return spans if 0 not in spans.values() else None


def row_axes(
    loop: Loop, seeds: Iterable[Tensor], over_rows: Container[Tensor] = ()
) -> dict[Tensor, Rows] | None:
    """The batch axis of each value in `loop` that has one, or None if rows interact.

    Axis 0 of each of `seeds` is the batch axis. Values that are left out are shared by all rows.
    The sums and contractions in `over_rows` may run over the batch.
    """
    axes = _Axes()
    axes.add_loop(loop, over_rows)
    first, *rest = [(seed, 0) for seed in seeds]
    for seed in rest:
        axes.tie(seed, first)
    spans = axes.spans(axes.find(first))
    if spans is None or any(axes.find(axis) in spans for axis in axes.mixed):
        return None
    members = [axis for axis in list(axes.parent) if axes.find(axis) in spans]
    found = {node: Rows(axis, spans[axes.find((node, axis))]) for node, axis in members}
    return found if len(found) == len(members) else None
