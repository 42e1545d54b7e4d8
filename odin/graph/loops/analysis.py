"""The one analysis of a loop: when each node of its body runs, and where it has the batch.

Kernels and engine loops both follow it. Products that do not need the state run `BEFORE` the
steps, and those that the state does not need run `AFTER` them, each for many steps at once.
"""

from collections.abc import Container
from functools import cached_property

from odin.graph import walk
from odin.graph.following import AxisPlace
from odin.graph.loops.rows import row_axes
from odin.graph.primitives.products import product_of
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import RESULT, Loop
from odin.graph.tensor import Tensor

BEFORE, STEP, AFTER = range(3)


def shared_weights(node: Tensor, varying: Container[Tensor]) -> Tensor | None:
    """The matrix or table that `node` applies, if it is the same at every step."""
    weights = node.op.weights(node)
    return None if weights in varying else weights


class Analysis:
    """What is known of `loop`. `order` lists its body, and `varying` what changes with the step."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.order = loop, walk.body(loop)
        self.readers = walk.consumers(self.order)
        self.varying = walk.dependents(self.order, loop.carries + loop.sequences)

    def weights(self, node: Tensor) -> Tensor | None:
        """The `shared_weights` of a node of the body."""
        return shared_weights(node, self.varying)

    @cached_property
    def sums(self) -> dict[Tensor, Tensor]:
        """The totals that nothing else reads and that are sums, each with the node that adds.

        That is the total itself, or such a total of an inner loop.
        """
        loop, found = self.loop, {}
        for y in loop.totals:
            if self.readers[y] or y in loop.nexts + loop.outputs:
                continue
            if y.op is SUM or y.op.adds_steps(y):
                found[y] = y
            elif y.op is RESULT:
                inner, index = y.inputs[0].attrs["loop"], y.attrs["index"]
                is_total = index in inner.named_results(range(len(inner.results))).totals
                adds = Analysis(inner).sums.get(inner.results[index]) if is_total else None
                if adds is not None and (adds.op is SUM or adds.op.product):
                    found[y] = adds
        return found

    def _has_time_form(self, node: Tensor) -> bool:
        return bool(node.op.over_time) or self.weights(node) is not None

    @cached_property
    def stepwise(self) -> set[Tensor]:
        """The nodes that cannot be had without running the steps."""
        stuck = (x for x in self.order if x in self.varying and not self._has_time_form(x))
        return walk.dependents(self.order, [*self.loop.carries, *stuck])

    @cached_property
    def phase(self) -> dict[Tensor, int]:
        """`BEFORE`, `STEP` or `AFTER` for each node."""
        products = [x for x in self.order if self.weights(x) is not None]
        early = set(walk.toposort(x for x in products if x not in self.stepwise))
        deferred = {y for y in self.sums if y.op.adds_steps(y)}
        movable, nexts = set(deferred), set(self.loop.nexts)
        for node in reversed(self.order):
            if (
                node not in nexts
                and self._has_time_form(node)
                and movable.issuperset(self.readers[node])
            ):
                movable.add(node)
        late_products = (x for x in products if x in movable and x not in early)
        late = walk.dependents(self.order, [*deferred, *late_products])
        return {x: AFTER if x in late else BEFORE if x in early else STEP for x in self.order}

    @cached_property
    def rows(self) -> dict[Tensor, AxisPlace]:
        """The batch axis of each value that has one. Empty unless the rows are independent.

        Each row has its own states and outputs. A total is a row's own, or one of `sums` over rows.
        """
        loop, sums = self.loop, self.sums
        totals = [sums[y].inputs[0] if y in sums else y for y in loop.totals]
        split = [*loop.carries, *loop.outputs, *totals]
        if not all(x.dims for x in split):
            return {}
        products = (x for x in walk.with_bodies(self.order) if x.op.product)
        shared = [x if x.op.adds_steps(x) else x.op.weights(x) for x in products]
        for candidates in (split, loop.carries):
            # Values that never meet may be split together only if their first axes are one size.
            seeds = [x for x in candidates if x.dims[0] == split[0].dims[0]]
            rows = row_axes(loop, seeds, set(sums.values())) if seeds else None
            if rows and all(x in rows for x in split) and rows.keys().isdisjoint(shared):
                summed = (y for y in sums.values() if y not in rows)
                if all(_sums_over(y, rows[y.inputs[0]].axis) for y in summed):
                    return rows
        return {}


def _sums_over(total: Tensor, axis: int) -> bool:
    if total.op is SUM:
        return axis in total.attrs["axes"]
    return bool(total.op.product) and product_of(total).left[axis] in product_of(total).inner
