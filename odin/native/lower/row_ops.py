"""Lower the primitives that are a stage of their own on each row."""

from odin.graph.long_sums import accumulator
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.linalg import CHOLESKY, LU, SOLVE
from odin.graph.primitives.reductions import ARGMAX, ARGSORT, CUMPROD, CUMSUM, MAX, PROD, SUM
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Statement, apply, variable
from odin.native.lower.matrices import lower_cholesky, lower_lu, lower_solve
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
from odin.native.lower.sorting import K, Line, lower_argsort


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


def _cumulative(storage: Storage, node: Tensor) -> list[Statement]:
    line, reduction = Line(storage, node), SUM if node.op is CUMSUM else PROD
    work = Elements(storage)
    total = ir.Value("total", accumulator(node.dtype, line.length if reduction is SUM else 0))
    new = apply(COMBINE[reduction], total, cast(line.item(work, K), total.dtype))
    step = [*work.once(), ir.Assign(total, new), ir.Store(line.slot(K), 1, cast(total, node.dtype))]
    start = ir.Define(total, ir.Number(identity(reduction, node.dtype), total.dtype))
    return line.each([start, ir.For("axis", K, 0, line.length, 1, step)])


def _argmax(storage: Storage, node: Tensor) -> list[Statement]:
    line, work = Line(storage, node), Elements(storage)
    item = line.item(work, K)
    best = ir.Value("best", item.dtype)
    found = ir.Value("found", "int64")
    better = ir.Value("better", "bool")
    greater = apply("not", apply("less_equal", item, best))  # as NaN is
    step = [
        *work.once(),
        ir.Define(better, apply("and", apply("equal", best, best), greater)),
        ir.Assign(best, apply("where", better, item, best)),
        ir.Assign(found, apply("where", better, ir.Number(K, "int64"), found)),
    ]
    body: list[Statement] = [
        ir.Define(best, ir.Number(identity(MAX, item.dtype), item.dtype)),
        ir.Define(found, ir.Number(0, "int64")),
        ir.For("axis", K, 0, line.length, 1, step),
        ir.Store(line.slot(0), 1, found),
    ]
    return line.each(body)


ROW_OPS = {
    GATHER: _indexed,
    SCATTER_ADD: _indexed,
    ARGMAX: _argmax,
    CUMSUM: _cumulative,
    CUMPROD: _cumulative,
    ARGSORT: lower_argsort,
    CHOLESKY: lower_cholesky,
    LU: lower_lu,
    SOLVE: lower_solve,
}
"""The primitives that are a stage of their own on each row, and what lowers each."""
