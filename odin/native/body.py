"""Prepare the body of a loop for C: its batch axis, its packed products, and when each part runs.

A kernel takes time in chunks of a few steps. For each chunk it runs the products that do not need
the state (`BEFORE`), then the steps one by one (`STEP`), then the products that the state does not
need, weight gradients among them (`AFTER`). So products are large, yet what they exchange with the
steps stays in the cache and needs no memory that grows with the length.
"""

from collections.abc import Mapping
from dataclasses import replace

from odin.graph import sizes, walk
from odin.graph.loops.rows import Rows, row_axes
from odin.graph.primitives.definition import resized
from odin.graph.primitives.elementwise import IDENTITY, MULTIPLY, cast
from odin.graph.primitives.indexing import SCATTER_ADD
from odin.graph.primitives.leaves import ARGUMENT
from odin.graph.primitives.movement import RESHAPE, broadcast, reshape
from odin.graph.primitives.products import CONTRACT, DOT, MATMUL
from odin.graph.primitives.reductions import CUMSUM, SUM, accumulator
from odin.graph.primitives.scan import Loop
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

BEFORE, STEP, AFTER = range(3)


class Body:
    """A loop in which `DOT` has packed weights, `CONTRACT` is a total, and `MATMUL` is gone.

    Attributes:
        rows: the batch axis of each value that has one. Empty if the rows cannot be split, in
            which case the whole loop counts as one row.
        sunk: the totals that are added up where they are computed, over rows as well as steps.
    """

    def __init__(self, loop: Loop) -> None:
        given, loop = loop, _with_copies(_with_wide_sums(_with_plain_products(loop, _rows(loop))))
        self.loop, self.order, self.rows = loop, walk.body(loop), _rows(loop)
        # The rewritten body may split along another axis, through what was taken to be shared.
        shared = [y for y, old in zip(loop.totals, given.totals, strict=True) if y.ndim != old.ndim]
        shared += [x.inputs[1] if x.op is DOT else x for x in self.order if x.op in (DOT, CONTRACT)]
        if not self.rows.keys().isdisjoint(shared):
            self.rows = {}
        self.sunk = {y for y in _final_sums(loop) if y not in self.rows}
        self.phase = _phases(loop)

    def local(self, node: Tensor) -> Dims:
        """The shape of one row of `node`: its batch axis has only that row's span."""
        return resized(node.dims, *self.rows[node]) if node in self.rows else node.dims


def _final_sums(loop: Loop) -> set[Tensor]:
    """The totals that are themselves sums, and that nothing else reads."""
    read = {x for node in walk.body(loop) for x in node.inputs}.union(loop.nexts, loop.outputs)
    return {y for y in loop.totals if y.op in (SUM, CONTRACT) and y not in read}


def _rows(loop: Loop) -> dict[Tensor, Rows]:
    sums = _final_sums(loop)
    totals = [y.inputs[0] if y in sums else y for y in loop.totals]
    split = [*loop.carries, *loop.outputs, *totals]
    if not all(x.dims for x in split):
        return {}
    for candidates in (split, loop.carries):
        # Values that never meet may be split together only if their first axes are one size.
        seeds = [x for x in candidates if x.dims[0] == split[0].dims[0]]
        rows = row_axes(loop, seeds, sums) if seeds else None
        if rows and all(x in rows for x in split):
            summed = (y for y in sums if y not in rows)
            if all(_sums_over(y, rows[y.inputs[0]].axis) for y in summed):
                return rows
    return {}


def _sums_over(total: Tensor, axis: int) -> bool:
    return axis in total.attrs["axes"] if total.op is SUM else axis < total.inputs[0].ndim - 1


def _with_plain_products(loop: Loop, rows: Mapping[Tensor, Rows]) -> Loop:
    """Write as multiply-and-sum every product that has no shared matrix, or only a thin one."""
    sums = _final_sums(loop)

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op not in (DOT, CONTRACT, MATMUL):
            return walk.remake(node, inputs)
        a, b = inputs
        if node.op is DOT:
            if b in loop.invariants and b not in rows and 1 not in b.dims:
                return DOT(a, b)
            return _summed_product(
                node, _with_axis(a, a.ndim), b, a.dims + b.dims[1:], (a.ndim - 1,)
            )
        if node.op is CONTRACT:
            if node in sums and node not in rows and 1 not in node.dims:
                return CONTRACT(a, b)
            operands = _with_axis(a, a.ndim), _with_axis(b, b.ndim - 1)
            return _summed_product(node, *operands, a.dims + b.dims[-1:], tuple(range(a.ndim - 1)))
        operands = _with_axis(a, a.ndim), _with_axis(b, b.ndim - 2)
        return _summed_product(node, *operands, a.dims + b.dims[-1:], (a.ndim - 1,))

    new = loop.with_results(walk.transform(loop.results, visit))
    # A total that all rows share is copied out flat, so its sum need not be reshaped.
    totals = (
        y.inputs[0] if old in sums and old not in rows and y.op is RESHAPE else y
        for old, y in zip(loop.totals, new.totals, strict=True)
    )
    return replace(new, totals=tuple(totals))


def _terms(node: Tensor, row_axis: int | None = None) -> Dim:
    """How many terms `node` adds one by one, not counting those of other rows."""
    dims = node.inputs[0].dims
    if node.op is SCATTER_ADD:
        return sizes.product(node.inputs[1].dims[node.attrs["batch"] :])
    if node.op is CUMSUM:
        return dims[node.attrs["axis"]]
    last = max((axis for axis, size in enumerate(dims) if size != 1), default=None)
    axes = (axis for axis in node.attrs["axes"] if axis != row_axis)
    return sizes.product((dims[a] + 7) // 8 if a == last else dims[a] for a in axes)  # in lanes


def _with_wide_sums(loop: Loop) -> Loop:
    """Keep in float64 each sum of float32 that may be long."""
    totals = _final_sums(loop)
    rows = _rows(loop) if any(y.op is SUM for y in totals) else {}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op not in (SUM, CUMSUM, SCATTER_ADD):
            return walk.remake(node, inputs)
        row_axis = rows[node.inputs[0]].axis if node in totals and node.inputs[0] in rows else None
        wide = accumulator(node.dtype, _terms(node, row_axis))
        if wide == node.dtype:
            return walk.remake(node, inputs)
        x = cast(inputs[0], wide)
        if node not in totals:
            return cast(node.op(x, *inputs[1:], **node.attrs), node.dtype)
        own = tuple(axis for axis in node.attrs["axes"] if axis != row_axis)
        return SUM(cast(SUM(x, axes=own), node.dtype), **node.attrs)

    return loop.with_results(walk.transform(loop.results, visit))


def _with_axis(x: Tensor, axis: int) -> Tensor:
    return reshape(x, (*x.dims[:axis], 1, *x.dims[axis:]))


def _summed_product(
    node: Tensor, a: Tensor, b: Tensor, dims: Dims, axes: tuple[int, ...]
) -> Tensor:
    terms = MULTIPLY(broadcast(a, dims), broadcast(b, dims))
    needs_sum = node.op is CONTRACT or any(dims[axis] != 1 for axis in axes)
    return reshape(SUM(terms, axes=axes) if needs_sum else terms, node.dims)


def _phases(loop: Loop) -> dict[Tensor, int]:
    order = walk.body(loop)
    stateful, recurrent = walk.dependents(order, loop.carries), set(walk.toposort(loop.nexts))
    products = [node for node in order if node.op in (DOT, CONTRACT)]
    early = set(walk.toposort(x for x in products if x.op is DOT and x not in stateful))
    late = walk.dependents(order, (x for x in products if x not in early and x not in recurrent))
    return {node: AFTER if node in late else BEFORE if node in early else STEP for node in order}


def _with_copies(loop: Loop) -> Loop:
    """Copy the arguments that a product cannot read in place, and states that `AFTER` reads."""
    phase = _phases(loop)
    copies = {x: IDENTITY(x) for x in loop.arguments}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        operands = {DOT: 1, CONTRACT: 2}.get(node.op, 0)
        for i, x in enumerate(inputs):
            if x.op is ARGUMENT and (phase[node] == AFTER if x in loop.carries else i < operands):
                inputs[i] = copies[x]
        return walk.remake(node, inputs)

    return loop.with_results(walk.transform(loop.results, visit))
