"""Ops that read or write parts of a tensor."""

from typing import Any

from odin import backend as K
from odin.frontends.core.folding import arithmetic, counts_steps, known, known_by_step
from odin.frontends.core.loops import ShortStack, take
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.table import chosen, dims_in, expect, integers, rule
from odin.graph import sizes
from odin.graph.ops.coerce import as_axes, as_axis
from odin.graph.ops.slicing import cut
from odin.graph.primitives.elementwise import CHECK
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

_FAR = 2**31 - 1  # exporters write this, or more, for the end of an axis
_WRITERS = {"none": K.scatter, "add": K.scatter_add}


@rule("Slice")
def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(starts)
    expect(count <= x.ndim, f"it has {count} starts for {x.ndim} axes")
    sliced = as_axes(range(count) if axes is None else integers(axes, "its axes"), x.ndim)
    strides = [1] * count if steps is None else integers(steps, "its steps")
    expect(len(ends) == len(sliced) == len(strides) == count, "its inputs differ in length")
    for i, (axis, step) in enumerate(zip(sliced, strides, strict=True)):
        start, end = starts[i], ends[i]
        if step == 1 and (width := _moving_width(start, end)) is not None:
            x = take(x, start + K.arange(width, dtype=start.dtype), axis)
        else:
            (first,), (last,) = dims_in(start, "its starts"), dims_in(end, "its ends")
            x = _cut(x, axis, first, last, step)
    return x


def _moving_width(start: Any, end: Any) -> Dim | None:
    """The width of a window that moves with the steps of a loop, as in `x[t : t + 3]`."""
    first = known_by_step(start) if isinstance(start, Tensor) else None
    if first is None or not counts_steps(first.item()):
        return None
    if not arithmetic().is_nonnegative(first.item()):
        return None
    width = known(end - start)
    return None if width is None else width.item()


def _cut(x: Tensor, axis: int, start: Dim, end: Dim, step: int) -> Tensor:
    """ONNX's slice is Python's, but backwards from before the axis it takes the first element."""
    length = x.dims[axis]
    if step == end - start == 1 and not isinstance(start, int):
        return narrow(x, axis, start, 1)  # it needs that element, so that it is known to broadcast
    is_open = isinstance(end, int) and abs(end) >= _FAR and (end > 0) == (step > 0)
    refuse_unless(
        step > 0 or not (isinstance(end, int) and end >= _FAR),
        "runtimes disagree on a negative step towards the largest integer",
    )
    if step < 0 and start != -1:
        start = sizes.maximum(start, -length)
    if isinstance(start, int) and abs(start) >= _FAR:
        start = length if start > 0 else 0
    first = _from_start(start, length)
    last = length if is_open else _from_start(end, length)
    if step == 1 and all(map(arithmetic().is_nonnegative, (first, last - first, length - last))):
        return narrow(x, axis, first, last - first)  # nothing is clamped, so its size stays plain
    is_first = start == (0 if step > 0 else -1)
    return cut(x, axis, slice(None if is_first else start, None if is_open else end, step))


def _from_start(bound: Dim, length: Dim) -> Dim:
    return bound + arithmetic().less(bound, 0) * length


@rule("Gather")
def _gather(x: Tensor | ShortStack, indices: Tensor, *, axis: int = 0) -> Tensor:
    if isinstance(x, ShortStack):
        return x.at(indices)
    return take(x, indices, as_axis(axis, x.ndim))


@rule("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    """On the other axes the indices may be shorter than `x`, and they do not broadcast."""
    axis = as_axis(axis, x.ndim)
    for other, (_, size) in enumerate(zip(x.dims, indices.dims, strict=True)):
        x = x if other == axis else narrow(x, other, 0, size)
    return K.take_along_axis(x, indices, axis)


def _grid(dims: Dims, axis: int) -> Tensor:
    """The positions along `axis`, which broadcast against a shape of `dims`."""
    return reshape(K.arange(dims[axis]), (dims[axis], *[1] * (len(dims) - axis - 1)))


def _coordinates(indices: Tensor) -> tuple[Tensor, ...]:
    """One tensor for each entry of the last axis of `indices`."""
    count = indices.shape[-1]
    refuse_unless(count, "the last axis of its indices must have a fixed size, 1 or more")
    return tuple(indices[..., i] for i in range(count or 0))


@rule("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    expect((indices.shape[-1] or 0) + batch_dims <= x.ndim, "its indices name too many axes")
    batch = [_grid(indices.dims[:-1], axis) for axis in range(batch_dims)]
    return x[(*batch, *_coordinates(indices))]


@rule("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Any:
    *places, depth = indices.dims
    expect(not isinstance(depth, int) or depth <= x.ndim, "its indices name too many axes")
    coordinates = _coordinates(reshape(indices, (sizes.product(places), depth)))
    rows = reshape(updates, (sizes.product(places), *x.dims[len(coordinates) :]))
    return chosen(_WRITERS, reduction, "reduction")(x, coordinates, rows)


@rule("ScatterElements", "Scatter")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Any:
    write, axis = chosen(_WRITERS, reduction, "reduction"), as_axis(axis, x.ndim)
    expect(x.ndim == indices.ndim == updates.ndim, "its inputs differ in their number of axes")
    coordinates = (indices if a == axis else _grid(indices.dims, a) for a in range(x.ndim))
    return write(x, tuple(coordinates), updates)


def checked_lengths(lengths: Tensor, steps: Dim) -> Tensor:
    """The lengths of the rows of a batch. A call fails if one is negative or over `steps`."""
    lengths, most = K.cast(lengths, "int64"), size_tensor(steps)
    message = "a row's length is out of range for a sequence of {} steps"
    fits = (lengths >= 0) & (lengths <= most)
    return CHECK(K.clip(lengths, 0, most), fits, message=message, size=steps)


@rule("ReverseSequence")
def _reverse_rows(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    expect({batch_axis, time_axis} == {0, 1}, "its axes must be 0 and 1")
    lengths = checked_lengths(lengths, x.dims[time_axis])
    times = K.arange(x.dims[time_axis])[:, None]
    sources = K.where(times < lengths, lengths - 1 - times, times)
    sources = K.expand_dims(sources.T if time_axis else sources, range(2, x.ndim))
    return K.take_along_axis(x, sources, time_axis)
