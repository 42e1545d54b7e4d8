"""Ops that repeat, shift or extend the elements along an axis."""

from collections.abc import Callable
from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.arrays import as_array
from odin.graph.dtypes import INTEGERS
from odin.graph.ops.arithmetic import minimum
from odin.graph.ops.arranging import along, concatenate, expand_dims
from odin.graph.ops.coerce import (
    as_axis,
    as_dims,
    as_size,
    as_tensor,
    as_tuple,
    broadcast_operand,
    is_several,
    op,
    size_of,
)
from odin.graph.ops.gathering import gather
from odin.graph.ops.logic import clip
from odin.graph.primitives.definition import resized
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.movement import PAD, broadcast, narrow, reshape
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def _require_counts(name: str, x: Tensor, *counts: Dim) -> Tensor:
    message = name + ": a count cannot be negative, got {}"
    return require(x, *(Requirement(0, count, False, message, (count,)) for count in counts))


def _copies(x: Tensor, axis: int, count: Dim, of_each: bool) -> Tensor:
    """`count` copies along `axis`: of each element in turn, or else of the whole axis."""
    dims = resized(x.dims, axis, x.dims[axis] * count)
    if count == 1 or x.dims[axis] == 1:
        return broadcast(x, dims)
    new = axis + of_each
    spread = expand_dims(x, new)
    return reshape(broadcast(spread, resized(spread.dims, new, count)), dims)


@op
def tile(x: Any, reps: Any) -> Tensor:
    """`x` laid end to end `reps` times along each axis, aligned from the last."""
    counts = as_dims(reps)
    x = _require_counts("tile", as_tensor(x), *counts)
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.dims)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _copies(x, axis, count, of_each=False)
    return x


@op
def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """Each entry of `axis` `repeats` times: one size, or a fixed count for each entry."""
    x, axis = along("repeat", as_tensor(x), axis)
    if len(as_tuple(repeats)) == 1:
        count = as_size(as_tuple(repeats)[0])
        return _copies(_require_counts("repeat", x, count), axis, count, of_each=True)
    counts = as_array(repeats, "int64", "repeat: the counts")
    message = f"repeat: {len(counts)} counts for axis {axis} of shape {{}}"
    x = require(x, Requirement(len(counts), x.dims[axis], True, message, (x.dims,)))
    x = _require_counts("repeat", x, int(counts.min(initial=0)))
    return gather(x, as_tensor(np.repeat(np.arange(len(counts)), counts)), axis)


@op
def roll(x: Any, shift: Any, axis: Any = None) -> Tensor:
    """`x` moved `shift` places along `axis`, wrapping round. None rolls the flattened tensor."""
    x = as_tensor(x)
    if axis is None:
        return reshape(roll(along("roll", x, None)[0], shift, 0), x.dims)
    shifts, axes = as_tuple(shift), as_tuple(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: shifts {shift} do not match axes {axis}")
    for i in range(max(len(shifts), len(axes))):
        each = as_axis(axes[i % len(axes)], x.ndim, "roll")
        x = _roll_axis(x, as_tensor(shifts[i % len(shifts)]), each)
    return x


def _roll_axis(x: Tensor, shift: Tensor, axis: int) -> Tensor:
    if shift.ndim or shift.dtype not in INTEGERS:
        raise TypeError(f"roll: a shift must be one integer, got {shift!r}")
    length, places = x.dims[axis], size_of(shift, placeholders=False)
    if places is None:
        return gather(x, (IOTA(size=length) - shift) % size_tensor(length), axis)
    tail = places - sizes.floordiv(places, length) * length
    tail = sizes.maximum(sizes.minimum(tail, length), 0)  # an empty axis has no remainders
    if tail == 0:
        return x
    head = length - tail
    return concatenate([narrow(x, axis, head, tail), narrow(x, axis, 0, head)], axis)


def _fold(i: Tensor, period: Tensor, last: Tensor) -> Tensor:
    i = i % period
    return minimum(i, last - i)


# For each mode, the element that position `i`, which may lie outside `[0, n)`, copies.
_SOURCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "edge": lambda i, n: clip(i, 0, n - 1),
    "reflect": lambda i, n: _fold(i, 2 * n - 2, 2 * n - 2),
    "symmetric": lambda i, n: _fold(i, 2 * n, 2 * n - 1),
    "wrap": lambda i, n: i % n,
}


def _pairs(what: str, value: Any, ndim: int) -> list[tuple[Any, ...]]:
    """A `(before, after)` for each axis, from one number, one pair, or a pair for each axis."""
    nested = is_several(value) and any(map(is_several, value))
    rows = [as_tuple(row) for row in (value if nested else [value])]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError(
            f"pad: {what} must be a number, a pair (before, after), or a pair for each of the "
            f"{ndim} axes; got {value!r}"
        )
    return [(row[0], row[-1]) for row in (rows if len(rows) == ndim else rows * ndim)]


def extend(x: Tensor, axis: int, before: Dim, after: Dim, values: tuple[Any, ...]) -> Tensor:
    """Put `before` copies of `values[0]` ahead of an axis, and `after` of `values[1]` behind."""
    if before == 0 and after == 0:
        return x
    if all(isinstance(value, int | float) and value == 0 for value in values):
        return PAD(x, axis=axis, start=before, step=1, size=before + x.dims[axis] + after)
    head, tail = (
        broadcast_operand("pad", as_tensor(end, x.dtype), resized(x.dims, axis, size))
        for end, size in zip(values, (before, after), strict=True)
    )
    return concatenate([part for part in (head, x, tail) if part.dims[axis] != 0], axis)


@op
def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`x` extended by `pad_width`: a size, a pair `(before, after)`, or a pair for each axis.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap", as in NumPy.
    """
    x = as_tensor(x)
    if mode != "constant" and mode not in _SOURCES:
        raise ValueError(f"pad: unknown mode {mode!r}; use constant, {', '.join(_SOURCES)}")
    if mode != "constant" and not (isinstance(constant_values, int) and constant_values == 0):
        raise ValueError(f"pad: constant_values has no meaning with mode {mode!r}")
    values = _pairs("constant_values", constant_values, x.ndim)
    for axis, widths in enumerate(_pairs("pad_width", pad_width, x.ndim)):
        before, after = as_dims(widths)
        x, length = _require_counts("pad", x, before, after), x.dims[axis]
        if mode == "constant":
            x = extend(x, axis, before, after, values[axis])
        elif before != 0 or after != 0:
            positions = IOTA(size=before + length + after) - size_tensor(before)
            x = gather(x, _SOURCES[mode](positions, size_tensor(length)), axis)
    return x
