"""Rules for convolution, pooling and interpolation."""

import functools
from collections.abc import Sequence
from typing import Any

from odin import backend as K
from odin.frontends.core import channels_first, fourier
from odin.frontends.torch.aten.rules import Rule, require, table
from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_dims
from odin.graph.ops.convolution import Window
from odin.graph.primitives import elementwise
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import PAD, narrow
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

_CUBIC = -0.75  # the slope of PyTorch's cubic kernel at a distance of 1
_SMALL_IMAGE = 128  # height plus width

_MOST_TAPS = 32  # of a window that is cut cell by cell; a longer one is cut stride by stride


def _per_axis(values: Sequence[Any], rank: int) -> tuple[Any, ...]:
    return as_dims(values) * (rank // len(values))


def _windows(x: Tensor, rank: int, size: Any, strides: Any, dilation: Any) -> list[Window]:
    require(x.dtype in FLOATS, "convolution or pooling of integers")
    columns = [_per_axis(values, rank) for values in (size, strides or size, dilation)]
    is_fixed = all(isinstance(n, int) for column in columns for n in column)
    require(is_fixed, "a window whose size is free. Use mean() or amax()")
    return [Window(n, stride, gap, "valid") for n, stride, gap in zip(*columns, strict=True)]


def _convolution(x: Tensor, w: Tensor, bias: Any, strides: Any, padding: Any, *rest: Any) -> Any:
    dilation, transposed, added, groups = rest
    rank = x.ndim - 2
    slides = _windows(x, rank, w.dims[2:], strides, dilation)
    pads = _per_axis(padding, rank)
    if not transposed:
        return channels_first.conv(x, w, bias, slides, [(n, n) for n in pads], groups)
    crops = [(n, n - more) for n, more in zip(pads, _per_axis(added, rank), strict=True)]
    return channels_first.conv_transpose(x, w, bias, slides, crops, groups)


def _pooled(pool: Rule, x: Tensor, slides: Sequence[Window], padding: Any, ceil: bool) -> Tensor:
    """From the last axis, so that the first maximum of a window is PyTorch's."""
    pads = _per_axis(padding, len(slides))
    for i, (window, n) in enumerate(zip(slides[::-1], pads[::-1], strict=True), 1):
        x = pool(x, x.ndim - i, window, (n, n), ceil)
    return x


def _max_pool(
    rank: int,
    x: Tensor,
    size: Any,
    strides: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil: bool = False,
) -> Tensor:
    slides = _windows(x, rank, size, strides, dilation)
    return _pooled(channels_first.max_pool, x, slides, padding, ceil)


def _avg_pool(
    rank: int,
    x: Tensor,
    size: Any,
    strides: Any = (),
    padding: Any = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    slides = _windows(x, rank, size, strides, (1,))
    if divisor is not None:
        return _pooled(channels_first.sum_pool, x, slides, padding, ceil) / divisor
    mean = functools.partial(channels_first.mean_pool, counts_pad=counts_padding)
    return _pooled(mean, x, slides, padding, ceil)


def _first_largest(x: Tensor, axis: int, keepdims: bool) -> Any:
    return K.take_along_axis(x, K.argmax(x, axis, keepdims=keepdims), axis)


def _adaptive(reduce: Rule, x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Each axis is cut into as many runs as `shape` says, which may overlap."""
    for i, count in enumerate(as_dims(shape)[::-1], 1):
        axis, length = x.ndim - i, x.dims[-i]
        if count == length:
            continue
        if not isinstance(count, int):
            raise NotImplementedError("the size of its result must be fixed")
        starts = [sizes.floordiv(n * length, count) for n in range(count)]
        ends = [sizes.floordiv((n + 1) * length + count - 1, count) for n in range(count)]
        runs = [narrow(x, axis, a, b - a) for a, b in zip(starts, ends, strict=True)]
        x = K.concatenate([reduce(run, axis, keepdims=True) for run in runs] or [x], axis)
        x = narrow(x, axis, 0, count)
    return x


def _unfold(x: Tensor, dim: int, size: Any, step: int) -> Any:
    require(x.ndim and isinstance(size, int) and size, "a window that is free, or empty")
    if size > _MOST_TAPS and step > 1:
        return K.swapaxes(fourier.frames(K.swapaxes(x, dim, -1), size, step), -2, dim % x.ndim)
    return K.stack(channels_first.taps(x, dim % x.ndim, Window(size, step, 1, "valid")), -1)


def _unfold_backward(frames: Tensor, shape: Sequence[Any], dim: int, size: int, step: int) -> Any:
    require(shape, "the frames of a number")
    return fourier.added(frames, dim % len(shape), step, as_dims(shape)[dim])


def _fold(x: Tensor, shape: Any, size: Any, dilation: Any, padding: Any, strides: Any) -> Any:
    """The image that is the sum of the patches `(..., channels * height * width, count)`."""
    slides = _windows(x, 2, size, strides, dilation)
    axes = list(zip(slides, _per_axis(shape, 2), _per_axis(padding, 2), strict=True))
    counts = [window.count(length + 2 * pad) for window, length, pad in axes]
    height, width = (window.size for window in slides)
    x = K.reshape(x, (*x.dims[:-2], x.dims[-2] // (height * width), height, width, *counts))
    x = K.swapaxes(K.swapaxes(x, -4, -2), -3, -1)  # the counts, and then the cells of a patch
    for window, length, pad in reversed(axes):
        axis = x.ndim - 3
        x = PAD(x, axis=x.ndim - 1, start=0, step=window.dilation, size=window.span)
        x = narrow(fourier.added(x, axis, window.stride, length + pad), axis, pad, length)
    return x


def _pixel_shuffle(x: Tensor, factor: int) -> Any:
    *leading, channels, height, width = x.dims
    n, channels = len(leading), channels // factor**2
    blocks = K.reshape(x, (*leading, channels, factor, factor, height, width))
    blocks = K.transpose(blocks, (*range(n + 1), n + 3, n + 1, n + 4, n + 2))
    return K.reshape(blocks, (*leading, channels, height * factor, width * factor))


def _float(size: Dim, dtype: str) -> Any:
    return K.cast(size_tensor(size), dtype)


def _ratio(old: Dim, new: Dim, scale: float | None, dtype: str) -> Any:
    """How far apart on the old axis the cells of the new one lie."""
    return 1 / scale if scale else _float(old, dtype) / _float(new, dtype)


def _cells(x: Tensor, axis: int, positions: Tensor) -> Any:
    """The elements at `positions`, which are whole floats, or at the nearest end of the axis."""
    return K.take(x, K.clip(K.cast(positions, "int64"), 0, size_tensor(x.dims[axis] - 1)), axis)


def _ratio_in_images(old: Dim, new: Dim, shape: Dims, ratio: Any) -> Any:
    """If a scale such as 1.05 keeps or doubles a size, some of PyTorch's kernels ignore the scale.

    For a small image they all do. Otherwise that depends on the layout of the memory.
    """
    gap = sizes.minimum(new - old, sizes.maximum(new - 2 * old, 2 * old - new))
    is_small = _SMALL_IMAGE + 1 - sum(shape) if len(shape) == 2 else 0
    message = (
        "nearest interpolation of {} cells to {} depends on PyTorch's memory layout. "
        "Give `size` in place of `scale_factor`"
    )
    is_settled = functools.reduce(sizes.maximum, [gap, is_small, 2 - old])
    is_whole = K.equal(size_tensor(gap), 0)
    ratio = K.where(is_whole, _ratio(old, new, None, "float32"), ratio)
    return elementwise.require(ratio, Requirement(1, is_settled, False, message, (old, new)))


def _nearest(offset: float, x: Tensor, shape: Sequence[Any], *scales: Any) -> Tensor:
    for axis, new in enumerate(as_dims(shape), 2):
        old, scale = x.dims[axis], scales[axis - 2] if axis - 2 < len(scales) else None
        factor = sizes.floordiv(new, old)
        if isinstance(factor, int) and new == old * factor and scale in (factor, None):
            x = K.repeat(x, factor, axis)  # which a stream can follow
        else:  # PyTorch works in float32, and that decides which cell is the nearest
            places = K.arange(new, dtype="float32") + offset
            ratio = _ratio(old, new, scale, "float32")
            if len(shape) > 1 and not offset and scale and scale > 1:
                ratio = _ratio_in_images(old, new, as_dims(shape), ratio)
            x = _cells(x, axis, K.floor(places * ratio))
    return x


def _cubic(distance: Tensor) -> Any:
    inner = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return K.where(distance <= 1, inner, _CUBIC * (((distance - 5) * distance + 8) * distance - 4))


def _smooth(is_cubic: bool, x: Tensor, shape: Sequence[Any], corners: bool, *scales: Any) -> Tensor:
    require(x.dtype in FLOATS, "interpolation of integers")
    for axis, new in enumerate(as_dims(shape), 2):
        old, scale = x.dims[axis], scales[axis - 2] if axis - 2 < len(scales) else None
        places = K.arange(new, dtype=x.dtype)
        if corners:
            at = places * _ratio(old - 1, sizes.maximum(new - 1, 1), None, x.dtype)
        else:
            at = (places + 0.5) * _ratio(old, new, scale, x.dtype) - 0.5
        if not is_cubic:  # whatever the scale, an axis that keeps its size is copied
            at = K.where(K.equal(size_tensor(new - old), 0), places, K.maximum(at, 0))
        terms = []
        for offset in (-1, 0, 1, 2) if is_cubic else (0, 1):
            cell = K.floor(at) + offset
            weight = _cubic(abs(at - cell)) if is_cubic else 1 - abs(at - cell)
            terms.append(_cells(x, axis, cell) * K.expand_dims(weight, range(1, x.ndim - axis)))
        x = functools.reduce(K.add, terms)
    return x


def _ranks(name: str) -> str:
    return " ".join(f"{name}{rank}d" for rank in (1, 2, 3))


RULES = table(
    {
        "convolution": _convolution,
        "max_pool2d_with_indices": functools.partial(_max_pool, 2),
        "max_pool3d_with_indices": functools.partial(_max_pool, 3),
        "avg_pool2d": functools.partial(_avg_pool, 2),
        "avg_pool3d": functools.partial(_avg_pool, 3),
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": functools.partial(_adaptive, K.mean),
        "adaptive_max_pool2d adaptive_max_pool3d": functools.partial(_adaptive, _first_largest),
        "unfold": _unfold,
        "unfold_backward": _unfold_backward,
        "col2im": _fold,
        "pixel_shuffle": _pixel_shuffle,
        _ranks("upsample_nearest"): functools.partial(_nearest, 0),
        _ranks("_upsample_nearest_exact"): functools.partial(_nearest, 0.5),
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": functools.partial(
            _smooth, False
        ),
        "upsample_bicubic2d": functools.partial(_smooth, True),
    }
)
