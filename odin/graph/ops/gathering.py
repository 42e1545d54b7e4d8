"""Ops that read or write at positions given by integer tensors. A bad index always raises."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.arrays import as_dtype
from odin.graph.dtypes import INTEGERS
from odin.graph.ops.arranging import along, drop_axes, expand_dims, restore
from odin.graph.ops.coerce import (
    as_axis,
    as_size,
    as_tensor,
    broadcast_operand,
    broadcast_together,
    literal,
    op,
    promote,
)
from odin.graph.ops.logic import equal
from odin.graph.primitives.elementwise import OutOfRangeError, cast, select
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD, checked_indices
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.movement import CONCAT, broadcast, filled, narrow, reshape, transpose
from odin.graph.primitives.reductions import ARGSORT
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def as_indices(name: str, value: Any, size: Dim, wrap: bool = True) -> Tensor:
    """`value` as positions in `[0, size)`. With `wrap`, negative ones count from the end."""
    indices = as_tensor(value, "int64" if isinstance(value, list) and not value else None)
    if indices.dtype not in INTEGERS:
        raise TypeError(f"{name}: indices must be integers, got {indices.dtype}. Use K.cast.")
    if indices.op is IOTA and indices.dims == (size,):
        return indices
    known = literal(indices)
    if known is None or not isinstance(size, int):
        message = name + ": an index is out of range for an axis of size {}"
        return checked_indices(indices, size, message, wrap)
    bad = known[(known < (-size if wrap else 0)) | (known >= size)]
    if bad.size:
        raise OutOfRangeError(f"{name}: index {bad[0]} is out of range for an axis of size {size}")
    return as_tensor(np.where(known < 0, known + size, known), "int64")


def flat_indices(name: str, indices: Sequence[Any], lengths: Sequence[Dim]) -> Tensor:
    """One index for each of several axes, as an index of those axes merged into one."""
    checked = [as_indices(name, *pair) for pair in zip(indices, lengths, strict=True)]
    flat, *rest = broadcast_together(name, *checked)
    for index, length in zip(rest, lengths[1:], strict=True):
        flat = flat * size_tensor(length) + index
    return flat


def _to_front(ndim: int, start: int, count: int) -> list[int]:
    """The order of axes that brings `count` of them, from `start`, to the front."""
    return [*range(start, start + count), *range(start), *range(start + count, ndim)]


def place(x: Tensor, count: int, start: int) -> Tensor:
    """`x` with its first `count` axes moved to begin at `start`."""
    return restore(x, _to_front(x.ndim, start, count))


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take`, for indices that are known to be in range."""
    rows = GATHER(transpose(x, _to_front(x.ndim, axis, 1)), indices, batch=0)
    return place(rows, indices.ndim, axis)


@op
def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The entries of `axis` at `indices`, whose axes replace it. None flattens `x` first."""
    x, axis = along("take", as_tensor(x), axis)
    return gather(x, as_indices("take", indices, x.dims[axis]), axis)


@op
def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """For each position on the other axes, the elements of `axis` at `indices`.

    `indices` has as many axes as `x`, and the other axes broadcast.
    """
    x, axis = along("take_along_axis", as_tensor(x), axis)
    indices = as_indices("take_along_axis", indices, x.dims[axis])
    _check_other_axes("take_along_axis", x, indices, axis)
    return gather_along(x, indices, axis)


def gather_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, for indices that are known to fit."""
    # Where one side has size 1 nothing is broadcast: the other side's axis just comes along.
    others = [a for a in range(x.ndim) if a != axis]
    rest = [a for a in others if indices.dims[a] == 1 and (x.dims[a] != 1 or a > axis)]
    picks = [a for a in others if x.dims[a] == 1 and indices.dims[a] != 1]
    shared = [a for a in others if a not in rest + picks]
    order, batch = [*shared, axis, *picks, *rest], len(shared)
    first_rest = x.ndim - len(rest)
    table = drop_axes(transpose(x, order), range(batch + 1, first_rest))
    indices = drop_axes(transpose(indices, order), range(first_rest, x.ndim))
    return restore(GATHER(table, indices, batch=batch), order)


def _check_other_axes(name: str, x: Tensor, indices: Tensor, axis: int) -> None:
    pairs = [pair for a, pair in enumerate(zip(x.shape, indices.shape, strict=False)) if a != axis]
    if x.ndim != indices.ndim or any(len(set(pair) - {None, 1}) > 1 for pair in pairs):
        raise ValueError(
            f"{name}: indices of shape {indices.shape} must match shape {x.shape} "
            f"on every axis but {axis}"
        )


@op
def scatter_add(x: Any, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """`x` plus `updates` at `indices` of `axis`. Updates to one place add up, as in `np.add.at`.

    `updates` broadcasts to the shape of `take(x, indices, axis)`; a tuple of indices addresses
    consecutive axes. If `x`, `indices` and `updates` have the same number of axes, they are
    matched element by element instead, as in `take_along_axis`.
    """
    x, updates = promote(x, updates, at_least="int")
    updates, flat, attrs, arranged = _addressed("scatter_add", x, indices, updates, axis)
    return x + arranged(SCATTER_ADD(updates, flat, **attrs))


@op
def scatter(x: Any, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """`x` with `updates` in place of what is at `indices`, which are as in `scatter_add`.

    The last of repeated indices wins.
    """
    x, updates = promote(x, updates)
    numbers = cast(updates, "int32") if x.dtype == "bool" else updates
    updates, flat, attrs, arranged = _addressed("scatter", x, indices, numbers, axis)

    def widened(flags: Tensor, like: Tensor) -> Tensor:
        return broadcast(reshape(flags, flags.dims + (1,) * (like.ndim - flags.ndim)), like.dims)

    if sizes.product(flat.dims[attrs["batch"] :]) != 1:
        updates = select(widened(_is_last(flat, attrs["batch"]), updates), updates, 0)
    written = SCATTER_ADD(updates, flat, **attrs)
    hit = SCATTER_ADD(filled(1, flat.dims, "int32"), flat, **attrs) > 0
    return select(arranged(widened(hit, written)), cast(arranged(written), x.dtype), x)


def _is_last(indices: Tensor, batch: int) -> Tensor:
    """Whether no later index, along the axes from `batch` on, is the same."""
    count = sizes.product(indices.dims[batch:])
    line = reshape(indices, (*indices.dims[:batch], count))
    order = ARGSORT(line, axis=batch)
    ranked = GATHER(line, order, batch=batch)
    end = filled(-1, (*line.dims[:batch], 1), line.dtype)
    following = narrow(CONCAT(ranked, end, axis=batch), batch, 1, count)
    ends = cast(~equal(ranked, following), "int32")
    return reshape(SCATTER_ADD(ends, order, batch=batch, size=count) > 0, indices.dims)


def _addressed(
    name: str, x: Tensor, indices: Any, updates: Tensor, axis: int
) -> tuple[Tensor, Tensor, dict[str, Any], Callable[[Tensor], Tensor]]:
    """The inputs and attributes of a `SCATTER_ADD`, and what lays its result out as `x` is."""
    axis = as_axis(axis, x.ndim, name)
    several = indices if isinstance(indices, tuple) else (indices,)
    if not 0 < len(several) <= x.ndim - axis:
        raise IndexError(f"{name}: {len(several)} indices from axis {axis} of shape {x.shape}")
    before, lengths, after = (
        x.dims[:axis],
        x.dims[axis:][: len(several)],
        x.dims[axis:][len(several) :],
    )
    rows = several[0]
    is_rows = isinstance(rows, Tensor) and rows.op is IOTA and rows.dims == x.dims[:1] != (1,)
    if is_rows and (axis, len(several)) == (0, 2) and as_tensor(several[1]).ndim == 1:
        # (arange(batch), i) writes each row on its own, which loops need to see.
        columns = broadcast_operand(name, as_indices(name, several[1], x.dims[1]), rows.dims)
        updates = broadcast_operand(name, updates, rows.dims + after)
        return updates, columns, {"batch": 1, "size": x.dims[1]}, lambda y: y
    flat, size = flat_indices(name, several, lengths), sizes.product(lengths)
    if len(several) == 1 and 1 < x.ndim == flat.ndim == updates.ndim:
        _check_other_axes(name, x, flat, axis)
        # Where the indices have size 1 after the axis, whole lines are written.
        rest = [a for a in range(axis + 1, x.ndim) if flat.dims[a] == 1]
        order = [*(a for a in range(x.ndim) if a != axis and a not in rest), axis, *rest]
        dims, batch = (*before, flat.dims[axis], *after), x.ndim - len(rest) - 1
        updates = transpose(broadcast_operand(name, updates, dims), order)
        flat = broadcast_operand(
            name, flat, tuple(1 if a in rest else n for a, n in enumerate(dims))
        )
        flat = drop_axes(transpose(flat, order), range(batch + 1, x.ndim))
        return updates, flat, {"batch": batch, "size": size}, lambda y: restore(y, order)
    updates = broadcast_operand(name, updates, before + flat.dims + after)
    updates = transpose(updates, _to_front(updates.ndim, axis, flat.ndim))
    return updates, flat, {"batch": 0, "size": size}, lambda y: reshape(place(y, 1, axis), x.dims)


@op
def one_hot(indices: Any, num_classes: Any, dtype: Any = None) -> Tensor:
    """`(..., num_classes)`, with 1 at each index and 0 elsewhere. A negative index raises."""
    size = as_size(num_classes)
    indices = as_indices("one_hot", indices, size, wrap=False)
    return cast(equal(expand_dims(indices, -1), IOTA(size=size)), as_dtype(dtype))
