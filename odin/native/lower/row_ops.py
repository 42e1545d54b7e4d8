"""Lower the primitives that are a stage of their own on each row."""

from odin.graph.long_sums import accumulator
from odin.graph.primitives.definition import resized
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.linalg import CHOLESKY, LU, SOLVE
from odin.graph.primitives.reductions import ARGMAX, ARGSORT, CUMPROD, CUMSUM, MAX, PROD, SUM
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Apply, Statement, variable
from odin.native.lower.matrices import apply, lower_cholesky, lower_lu, lower_solve
from odin.native.lower.nests import (
    COMBINE,
    Elements,
    Storage,
    cast,
    cleared,
    identity,
    indices,
    loops,
)
from odin.native.lower.sorting import lower_argsort


def _indexed(storage: Storage, node: Tensor) -> list[Statement]:
    (data, positions), place, at = node.inputs, storage.places[node], variable("at")
    table, picked = (data, node) if node.op is GATHER else (node, data)
    batch, split, dims = node.attrs["batch"], positions.ndim, storage.dims(picked)
    index = indices(dims)
    in_table = (*index[:batch], at, *index[split:])
    lookup, move = Elements(storage, "at"), Elements(storage)
    position = ir.Position(at, lookup.value(positions, index[:split]), storage.dims(table)[batch])
    if node.op is GATHER:
        move.write(place, index, move.value(data, in_table))
    else:
        move.write(place, in_table, move.value(data, index), SUM)
    body = [*lookup.once(), position, *move.over(index[split:], dims[split:])]
    moves = loops(index[:split], dims[:split], body)
    return [cleared(place), *moves] if node.op is SCATTER_ADD else moves


def _along_axis(storage: Storage, node: Tensor) -> list[Statement]:
    (x,), axis, k, work = node.inputs, node.attrs["axis"], variable("k"), Elements(storage)
    place, dims = storage.places[node], storage.dims(x)
    outer = resized(indices(dims), axis, 0)
    item = work.value(x, resized(outer, axis, k))
    body: list[Statement]
    if node.op is not ARGMAX:
        reduction = SUM if node.op is CUMSUM else PROD
        total = ir.Value("total", accumulator(x.dtype, dims[axis] if reduction is SUM else 0))
        step = [
            *work.once(),
            ir.Assign(total, apply(COMBINE[reduction], total, cast(item, total.dtype))),
        ]
        step.append(ir.Store(place.at(resized(outer, axis, k)), 1, cast(total, x.dtype)))
        body = [
            ir.Define(total, ir.Number(identity(reduction, x.dtype), total.dtype)),
            ir.Loop("axis", k, 0, dims[axis], 1, step),
        ]
        return loops(outer, dims, body)
    best, found, better = (
        ir.Value("best", x.dtype),
        ir.Value("found", "int64"),
        ir.Value("better", "bool"),
    )
    greater = Apply("not", [Apply("less_equal", [item, best], "bool")], "bool")  # as NaN is
    step = [
        *work.once(),
        ir.Define(better, Apply("and", [Apply("equal", [best, best], "bool"), greater], "bool")),
    ]
    step += [
        ir.Assign(old, Apply("where", [better, new, old], old.dtype))
        for old, new in ((best, item), (found, ir.Number(k, "int64")))
    ]
    body = [
        ir.Define(best, ir.Number(identity(MAX, x.dtype), x.dtype)),
        ir.Define(found, ir.Number(0, "int64")),
    ]
    body += [ir.Loop("axis", k, 0, dims[axis], 1, step), ir.Store(place.at(outer), 1, found)]
    return loops(outer, dims, body)


ROW_OPS = {
    GATHER: _indexed,
    SCATTER_ADD: _indexed,
    ARGMAX: _along_axis,
    CUMSUM: _along_axis,
    CUMPROD: _along_axis,
    ARGSORT: lower_argsort,
    CHOLESKY: lower_cholesky,
    LU: lower_lu,
    SOLVE: lower_solve,
}
"""The primitives that are a stage of their own on each row, and what lowers each."""
