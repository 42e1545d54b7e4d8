"""Ops that rearrange or join tensors."""

from collections.abc import Container, Sequence
from typing import Any

from odin.graph import sizes
from odin.graph.ops.coerce import (
    as_axes,
    as_axis,
    as_dims,
    as_tensor,
    as_tuple,
    broadcast_operand,
    is_several,
    op,
    promote,
    stacked,
)
from odin.graph.primitives import movement as p
from odin.graph.primitives.elementwise import require
from odin.graph.requirements import Requirement
from odin.graph.tensor import Tensor


def drop_axes(x: Tensor, axes: Container[int]) -> Tensor:
    """`x` without `axes`, which have size 1."""
    return p.reshape(x, tuple(size for axis, size in enumerate(x.dims) if axis not in axes))


def restore(x: Tensor, order: Sequence[int]) -> Tensor:
    """Undo a transposition by `order`."""
    return p.transpose(x, [order.index(axis) for axis in range(x.ndim)])


def along(name: str, x: Tensor, axis: Any) -> tuple[Tensor, int]:
    """`x` and `axis` counted from zero. For None, as in NumPy, `x` flattened and its one axis."""
    if axis is None:
        return p.reshape(x, (sizes.product(x.dims),)), 0
    return x, as_axis(axis, x.ndim, name)


@op
def reshape(x: Any, shape: Any) -> Tensor:
    """The elements of `x` in `shape`, whose sizes may come from `K.shape`; one may be -1."""
    x, dims = as_tensor(x), as_dims(shape)
    if dims.count(-1) > 1:
        raise ValueError(f"reshape: only one size may be -1, got {dims}")
    total, given = sizes.product(x.dims), sizes.product(size for size in dims if size != -1)
    filled = tuple(sizes.floordiv(total, given) if size == -1 else size for size in dims)
    message = "reshape: cannot put the elements of shape {} in shape {}"
    fits = Requirement(total, sizes.product(filled), True, message, (x.dims, dims))
    return p.reshape(require(x, fits), filled)


@op
def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the order `axes`; reversed by default."""
    x = as_tensor(x)
    return p.transpose(x, range(x.ndim)[::-1] if axes is None else _order(x, axes))


@op
def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = as_tensor(x)
    return p.swap(x, as_axis(axis1, x.ndim, "swapaxes"), as_axis(axis2, x.ndim, "swapaxes"))


def _order(x: Tensor, axes: Sequence[int]) -> tuple[int, ...]:
    order = as_axes(axes, x.ndim, "transpose")
    if len(order) != x.ndim:
        raise ValueError(f"transpose: {axes} must name each axis of shape {x.shape} once")
    return order


@op
def dimshuffle(x: Any, *pattern: Any) -> Tensor:
    """Reorder axes as Theano does: `"x"` adds an axis of size 1, and one left out must have size 1.

    `dimshuffle(x, (1, "x", 0))` and `dimshuffle(x, 1, "x", 0)` turn `(a, b)` into `(b, 1, a)`.
    """
    x, pattern = as_tensor(x), as_tuple(pattern[0]) if len(pattern) == 1 else pattern
    kept = as_axes([item for item in pattern if item != "x"], x.ndim, "dimshuffle")
    dropped = [axis for axis in range(x.ndim) if axis not in kept]
    x = drop_axes(_require_ones("dimshuffle", x, dropped), dropped)
    x = p.transpose(x, [sorted(kept).index(axis) for axis in kept])
    return expand_dims(x, [axis for axis, item in enumerate(pattern) if item == "x"])


@op
def expand_dims(x: Any, axis: Any) -> Tensor:
    """`x` with an axis of size 1 at each position in `axis`, counted in the result."""
    x, added = as_tensor(x), as_tuple(axis)
    ndim, old = x.ndim + len(added), iter(x.dims)
    axes = as_axes(added, ndim, "expand_dims")
    return p.reshape(x, tuple(1 if position in axes else next(old) for position in range(ndim)))


def _require_ones(name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    message = name + ": axis {} of shape {} cannot be dropped, since its size is not 1"
    return require(x, *(Requirement(x.dims[a], 1, True, message, (a, x.dims)) for a in axes))


@op
def squeeze(x: Any, axis: Any = None) -> Tensor:
    """`x` without `axis`; by default, without every axis that is known to have size 1."""
    x = as_tensor(x)
    ones = [position for position, size in enumerate(x.dims) if size == 1]
    axes = as_axes(ones if axis is None else axis, x.ndim, "squeeze")
    return drop_axes(_require_ones("squeeze", x, axes), axes)


def _parts(name: str, xs: Any) -> list[Tensor]:
    if not is_several(xs) and not isinstance(xs, Tensor):
        raise TypeError(f"{name} takes a list of tensors or arrays, got {type(xs).__name__}")
    if not (parts := list(xs)):
        raise ValueError(f"{name} needs at least one tensor or array")
    return promote(*parts)


@op
def concatenate(xs: Sequence[Any], axis: int | None = 0) -> Tensor:
    """Join `xs` along an axis that they have. Their other axes must match."""
    parts, axes = zip(
        *(along("concatenate", x, axis) for x in _parts("concatenate", xs)), strict=True
    )
    return parts[0] if len(parts) == 1 else p.CONCAT(*parts, axis=axes[0])


@op
def stack(xs: Sequence[Any], axis: int = 0) -> Tensor:
    """Join `xs`, which have one shape, along a new axis."""
    return stacked(_parts("stack", xs), axis)


@op
def flip(x: Any, axis: Any = None) -> Tensor:
    """`x` in reverse order along `axis` (all by default)."""
    x = as_tensor(x)
    for each in as_axes(axis, x.ndim, "flip"):
        if x.dims[each] != 1:
            x = p.FLIP(x, axis=each)
    return x


@op
def broadcast_to(x: Any, shape: Any) -> Tensor:
    """`x` repeated to `shape`, along new leading axes and axes known to have size 1."""
    return broadcast_operand("broadcast_to", as_tensor(x), as_dims(shape))
