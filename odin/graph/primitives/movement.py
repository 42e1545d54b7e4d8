"""Primitives that move elements without changing them."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.dtypes import DTYPES
from odin.graph.primitives.definition import (
    PRIMITIVES,
    Primitive,
    Ties,
    Type,
    along_other_axes,
    resized,
)
from odin.graph.primitives.leaves import scalar
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

MISMATCH = "sizes {} and {} do not match, and only an axis known to be 1 broadcasts"


def _infer_broadcast(rule: ShapeRule, x: Tensor, *, dims: Dims) -> Type:
    rule.check(x.ndim <= len(dims), f"cannot broadcast shape {x.shape} to {dims}")
    for have, want in zip(x.dims[::-1], dims[::-1], strict=False):
        if have != 1:
            rule.same(have, want, MISMATCH)
    return rule.valid(dims), x.dtype


def _broadcast_ties(node: Tensor) -> Ties:
    (x,) = node.inputs
    axes = range(node.ndim - x.ndim, node.ndim)
    pairs = zip(axes, x.dims, strict=True)
    return [[None if size == 1 and node.dims[axis] != 1 else axis for axis, size in pairs]]


def _broadcast_gradient(node: Tensor, g: Tensor, _: int) -> Tensor:
    (kept,) = _broadcast_ties(node)
    axes = tuple(axis for axis in range(node.ndim) if axis not in kept)
    total = PRIMITIVES["sum"]  # by name, since its own gradient is a broadcast
    g, (x,) = total(g, axes=axes) if axes else g, node.inputs
    # Free sizes may be equal under other names. A reshape would hide that the axes are the same.
    return g if g.shape == x.shape else reshape(g, x.dims)


def _broadcast_over_time(node: Tensor, operands: Sequence[Tensor], length: Dim) -> Tensor:
    (x,) = node.inputs
    aligned = reshape(operands[0], (length, *[1] * (node.ndim - x.ndim), *x.dims))
    return broadcast(aligned, (length, *node.dims))


BROADCAST = Primitive(
    "broadcast",
    _infer_broadcast,
    lambda x, *, dims: np.broadcast_to(x, dims),
    _broadcast_gradient,
    _broadcast_ties,
    view=True,
    over_time=_broadcast_over_time,
)


def _infer_reshape(rule: ShapeRule, x: Tensor, *, dims: Dims) -> Type:
    rule.same(sizes.product(x.dims), sizes.product(dims), "cannot put {} elements in a shape of {}")
    return rule.valid(dims), x.dtype


def _reshape_ties(node: Tensor) -> Ties:
    old, new = node.inputs[0].dims, node.dims
    ties: list[int | None] = []
    for p in range(len(old)):
        matches = (
            q
            for q in range(len(new))
            if q not in ties
            and sizes.product(old[:p]) == sizes.product(new[:q])
            and (old[p] == new[q] or sizes.product(old[p + 1 :]) == sizes.product(new[q + 1 :]))
        )
        ties.append(next(matches, None))
    return [ties]


RESHAPE = Primitive(
    "reshape",
    _infer_reshape,
    lambda x, *, dims: x.reshape(dims),
    lambda node, g, _: reshape(g, node.inputs[0].dims),
    _reshape_ties,
    view=True,
)


def _infer_transpose(rule: ShapeRule, x: Tensor, *, order: tuple[int, ...]) -> Type:
    rule.check(
        sorted(order) == list(range(x.ndim)), f"{order} is no order of the axes of {x.shape}"
    )
    return tuple(x.dims[axis] for axis in order), x.dtype


def _inverse(node: Tensor) -> list[int]:
    return [node.attrs["order"].index(axis) for axis in range(node.ndim)]


TRANSPOSE = Primitive(
    "transpose",
    _infer_transpose,
    lambda x, *, order: x.transpose(order),
    lambda node, g, _: transpose(g, _inverse(node)),
    lambda node: [_inverse(node)],
    view=True,
)


def _require_window(rule: ShapeRule, start: Dim, step: int, count: Dim, length: Dim) -> None:
    """Require `count` positions, from `start` and `step` apart, to lie within `length`."""
    rule.check(step >= 1, f"the step must be positive, got {step}")
    rule.valid((start, count, length))
    end = start + (count - 1) * step + 1
    rule.at_most(end, length, "the range reaches past the end of the axis")


def _window(axis: int, start: int, step: int, count: int) -> tuple[Any, ...]:
    return (slice(None),) * axis + (slice(start, start + count * step, step),)


def _infer_slice(
    rule: ShapeRule, x: Tensor, *, axis: int, start: Dim, step: int, size: Dim
) -> Type:
    rule.axes(x, axis)
    _require_window(rule, start, step, size, x.dims[axis])
    return resized(x.dims, axis, size), x.dtype


def _infer_pad(rule: ShapeRule, x: Tensor, *, axis: int, start: Dim, step: int, size: Dim) -> Type:
    rule.axes(x, axis)
    _require_window(rule, start, step, x.dims[axis], size)
    return resized(x.dims, axis, size), x.dtype


def _compute_pad(x: np.ndarray, *, axis: int, start: int, step: int, size: int) -> np.ndarray:
    result = np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    result[_window(axis, start, step, x.shape[axis])] = x
    return result


def _adjoint_attributes(node: Tensor) -> dict[str, Any]:
    return node.attrs | {"size": node.inputs[0].dims[node.attrs["axis"]]}


# SLICE takes `size` elements of an axis, from `start` and `step` apart. PAD is its adjoint: it puts
# its input at those positions of an axis of `size` zeros.
SLICE: Primitive = Primitive(
    "slice",
    _infer_slice,
    lambda x, *, axis, start, step, size: x[_window(axis, start, step, size)],
    lambda node, g, _: PAD(g, **_adjoint_attributes(node)),
    along_other_axes,
    view=True,
)
PAD: Primitive = Primitive(
    "pad",
    _infer_pad,
    _compute_pad,
    lambda node, g, _: SLICE(g, **_adjoint_attributes(node)),
    along_other_axes,
)


def _infer_flip(rule: ShapeRule, x: Tensor, *, axis: int) -> Type:
    rule.axes(x, axis)
    return x.dims, x.dtype


FLIP: Primitive = Primitive(
    "flip",
    _infer_flip,
    lambda x, *, axis: np.flip(x, axis),
    lambda node, g, _: FLIP(g, **node.attrs),
    along_other_axes,
    view=True,
)


def _infer_concat(rule: ShapeRule, first: Tensor, *rest: Tensor, axis: int) -> Type:
    rule.axes(first, axis)
    dims, length = resized(first.dims, axis, 0), first.dims[axis]
    for x in rest:
        rule.check(x.ndim == first.ndim, f"shapes {first.shape} and {x.shape} differ in rank")
        dims = rule.same_dims(dims, resized(x.dims, axis, 0))
        length = length + x.dims[axis]
    return resized(dims, axis, length), rule.dtype(DTYPES, first, *rest)


def offsets(node: Tensor) -> list[Dim]:
    """Where each input of a concatenation starts."""
    starts: list[Dim] = [0]
    for x in node.inputs[:-1]:
        starts.append(starts[-1] + x.dims[node.attrs["axis"]])
    return starts


def _concat_gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    axis = node.attrs["axis"]
    return narrow(g, axis, offsets(node)[i], node.inputs[i].dims[axis])


CONCAT = Primitive(
    "concatenate",
    _infer_concat,
    lambda *xs, axis: np.concatenate(xs, axis),
    _concat_gradient,
    along_other_axes,
)


def broadcast(x: Tensor, dims: Dims) -> Tensor:
    """`x` broadcast to `dims`; `x` itself if it has them."""
    return x if x.dims == dims else BROADCAST(x, dims=dims)


def reshape(x: Tensor, dims: Dims) -> Tensor:
    """`x` reshaped to `dims`; `x` itself if it has them."""
    return x if x.dims == dims else RESHAPE(x, dims=dims)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with its axes in `order`; `x` itself if they are."""
    return x if list(order) == list(range(x.ndim)) else TRANSPOSE(x, order=tuple(order))


def swap(x: Tensor, a: int, b: int) -> Tensor:
    """`x` with two axes exchanged."""
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return transpose(x, order)


def narrow(x: Tensor, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
    """`size` elements of an axis of `x`, from `start`."""
    if (start, size, step) == (0, x.dims[axis], 1):
        return x
    return SLICE(x, axis=axis, start=start, step=step, size=size)


def filled(value: Any, dims: Dims, dtype: str) -> Tensor:
    """A tensor whose every element is the number `value`."""
    return broadcast(scalar(value, dtype), dims)


def unbroadcast(x: Tensor) -> Tensor:
    """What `x` is a broadcast of, or `x` itself."""
    return x.inputs[0] if x.op is BROADCAST else x


def without_broadcasts(node: Tensor, keep: Container[Tensor] = ()) -> Sequence[Tensor]:
    """The inputs of `node`, less the broadcasts that NumPy's rules make implicit for it."""
    if not node.op.elementwise:
        return node.inputs
    bare = [x if x in keep else unbroadcast(x) for x in node.inputs]
    covered = max(x.ndim for x in bare) == node.ndim and all(
        size == 1 or any(x.ndim >= back and x.dims[-back] != 1 for x in bare)
        for back, size in enumerate(node.dims[::-1], 1)
    )
    return bare if covered else [node.inputs[0], *bare[1:]]
