"""Gather and its adjoint. Indices must already be in range: see `checked_indices`."""

import math

import numpy as np

from odin.graph import sizes
from odin.graph.dtypes import DTYPES, INT8, INTEGERS, NUMBERS
from odin.graph.long_sums import SHORT_SUM, accumulator
from odin.graph.primitives.definition import Primitive, Ties, Type
from odin.graph.primitives.elementwise import CHECK, LESS, WHERE, cast, select
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import unbroadcast
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor


def _require_rows(rule: ShapeRule, indices: Tensor, size: Dim) -> None:
    rule.dtype(INTEGERS, indices)
    if not sizes.is_nonnegative(size - 1):
        needed = sizes.minimum(sizes.product(indices.dims), 1)
        rule.at_most(needed, size, "cannot index an empty axis")


def _infer_gather(rule: ShapeRule, table: Tensor, indices: Tensor, *, batch: int) -> Type:
    rule.check(0 <= batch < table.ndim and batch <= indices.ndim, f"no {batch} batch axes")
    _require_rows(rule, indices, table.dims[batch])
    shared = rule.same_dims(indices.dims[:batch], table.dims[:batch])
    dtype = "float32" if table.dtype == INT8 else rule.dtype(DTYPES, table)
    return shared + indices.dims[batch:] + table.dims[batch + 1 :], dtype


def _flat_rows(indices: np.ndarray, batch: int, size: int) -> np.ndarray:
    """The indices as rows of the table with its batch axes merged into the indexed axis."""
    groups = indices.shape[:batch]
    starts = np.arange(math.prod(groups)).reshape(groups + (1,) * (indices.ndim - batch)) * size
    rows: np.ndarray = starts + indices
    return rows


def _compute_gather(table: np.ndarray, indices: np.ndarray, *, batch: int) -> np.ndarray:
    if batch:
        indices = _flat_rows(indices, batch, table.shape[batch])
        table = table.reshape(math.prod(table.shape[: batch + 1]), *table.shape[batch + 1 :])
    return table.take(indices, axis=0)


def _gather_ties(node: Tensor) -> Ties:
    indices, batch = node.inputs[1], node.attrs["batch"]
    return [[*range(batch), None, *range(indices.ndim, node.ndim)], range(indices.ndim)]


def _gather_gradient(node: Tensor, g: Tensor, _: int) -> Tensor:
    (table, indices), batch = node.inputs, node.attrs["batch"]
    return SCATTER_ADD(g, indices, batch=batch, size=table.dims[batch])


# table (*shared, size, *rest), indices (*shared, *picks) -> (*shared, *picks, *rest), where
# `batch` counts the shared axes.
GATHER: Primitive = Primitive(
    "gather",
    _infer_gather,
    _compute_gather,
    _gather_gradient,
    _gather_ties,
    weights=lambda node: None if node.attrs["batch"] else node.inputs[0],
)


def _infer_scatter(
    rule: ShapeRule, updates: Tensor, indices: Tensor, *, batch: int, size: Dim
) -> Type:
    rule.check(0 <= batch <= indices.ndim, f"no {batch} batch axes")
    _require_rows(rule, indices, size)
    leading = rule.same_dims(updates.dims[: indices.ndim], indices.dims)
    dims: Dims = (*leading[:batch], size, *updates.dims[indices.ndim :])
    return rule.valid(dims), rule.dtype(NUMBERS, updates)


def _compute_scatter(
    updates: np.ndarray, indices: np.ndarray, *, batch: int, size: int
) -> np.ndarray:
    rest = updates.shape[indices.ndim :]
    result = np.zeros((*indices.shape[:batch], size, *rest), updates.dtype)
    width, rows = math.prod(rest), _flat_rows(indices, batch, size).reshape(-1)
    repeats = int(np.bincount(rows).max()) if rows.size > SHORT_SUM else 0
    wide = accumulator(updates.dtype, repeats)
    if wide == updates.dtype:
        _add_rows(result, rows, updates, width)
    else:  # only the rows that are written, since a table can be far larger
        written, rows = np.unique(rows, return_inverse=True)
        sums = np.zeros((len(written), width), wide)
        _add_rows(sums, rows, updates.astype(wide), width)
        result.reshape(math.prod(result.shape[: batch + 1]), width)[written] = sums
    return result


def _add_rows(table: np.ndarray, rows: np.ndarray, updates: np.ndarray, width: int) -> None:
    # np.add.at has a fast loop only for one axis, so address single elements.
    cells = rows.reshape(-1, 1) * width + np.arange(width)
    np.add.at(table.reshape(-1), cells.reshape(-1), updates.reshape(-1))


def _scatter_ties(node: Tensor) -> Ties:
    indices, batch = node.inputs[1], node.attrs["batch"]
    leading = [*range(batch), *[None] * (indices.ndim - batch)]
    return [[*leading, *range(batch + 1, node.ndim)], leading]


# updates (*shared, *picks, *rest), indices (*shared, *picks) -> (*shared, size, *rest): zeros,
# plus each update at its index.
SCATTER_ADD: Primitive = Primitive(
    "scatter_add",
    _infer_scatter,
    _compute_scatter,
    lambda node, g, _: GATHER(g, node.inputs[1], batch=node.attrs["batch"]),
    _scatter_ties,
    adds_steps=lambda node: not node.attrs["batch"],
)


def checked_indices(
    indices: Tensor,
    size: Dim,
    message: str = "an index is out of range for an axis of size {}",
    wrap: bool = True,
) -> Tensor:
    """Make `indices` safe for an axis of `size`, and make the call fail if one was out of range.

    With `wrap`, negative indices count from the end.
    """
    indices, limit = cast(indices, "int64"), size_tensor(size)
    if wrap:
        indices = select(indices < 0, indices + limit, indices)
    valid = (indices >= 0) & (indices < limit)
    return CHECK(select(valid, indices, 0), valid, message=message, size=size)


def unchecked(indices: Tensor) -> Tensor:
    """What `checked_indices` was given, if it made `indices`. They agree wherever in range."""
    safe = indices.inputs[0] if indices.op is CHECK else indices
    if safe is indices or safe.op is not WHERE or safe.inputs[0] is not indices.inputs[1]:
        return indices
    given = safe.inputs[1]
    while given.op is WHERE and (test := given.inputs[0]).op is LESS:  # for negative indices
        bound = unbroadcast(test.inputs[1]).attrs.get("value", 1)
        if test.inputs[0] is not given.inputs[2] or np.any(bound):
            break
        given = given.inputs[2]
    return given
