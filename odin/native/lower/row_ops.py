"""Lower the primitives that are a stage of their own on each row."""

from odin.graph import costs, sizes
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.linalg import CHOLESKY, LU, SOLVE
from odin.graph.primitives.reductions import ARGMAX, ARGSORT, CUMPROD, CUMSUM, SUM
from odin.graph.streaming.rings import RECALL
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Statement, variable
from odin.native.lower.along_axis import lower_argmax, lower_argsort, lower_cumulative
from odin.native.lower.butterflies import BUTTERFLIES, lower_butterflies
from odin.native.lower.matrices import lower_cholesky, lower_lu, lower_solve
from odin.native.lower.nests import (
    Elements,
    Storage,
    cleared,
    indices,
    loops,
)
from odin.native.lower.rings import lower_recall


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


def _gathered(storage: Storage, node: Tensor) -> list[Statement]:
    """From a tiny table, each entry is read and the wanted one chosen, which needs no branch."""
    (table, positions), batch, work = node.inputs, node.attrs["batch"], Elements(storage)
    sides, dims = storage.dims(table)[batch:], storage.dims(node)
    count, each = sides[0], sizes.product(sides[1:])
    if not (isinstance(count, int) and count and all(map(costs.takes_numbers, (count, each)))):
        return _indexed(storage, node)
    index, split = indices(dims), positions.ndim
    wanted = work.value(positions, index[:split])
    chosen, *others = (work.value(table, (*index[:batch], i, *index[split:])) for i in range(count))
    for i, entry in enumerate(others, 1):
        is_wanted = work.define("is", ir.apply("equal", wanted, ir.Number(i, wanted.dtype)))
        chosen = work.define("chosen", ir.apply("where", is_wanted, entry, chosen))
    work.write(storage.places[node], index, chosen)
    return work.over(index, dims)


ROW_OPS = {
    GATHER: _gathered,
    SCATTER_ADD: _indexed,
    ARGMAX: lower_argmax,
    CUMSUM: lower_cumulative,
    CUMPROD: lower_cumulative,
    ARGSORT: lower_argsort,
    CHOLESKY: lower_cholesky,
    LU: lower_lu,
    SOLVE: lower_solve,
    BUTTERFLIES: lower_butterflies,
    RECALL: lower_recall,
}
"""The primitives that are a stage of their own on each row, and what lowers each."""
