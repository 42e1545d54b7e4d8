"""Convolution and pooling of `(batch, channels, *space)`. `K` has the channels last."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from odin import backend as K
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.reductions import lp_norm, root
from odin.frontends.onnx.ops.table import RULES, chosen, expect, passing_on, rule
from odin.graph import sizes
from odin.graph.ops.convolution import PADS, Window, windows
from odin.graph.ops.tiling import extend
from odin.graph.primitives.definition import resized
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_MOST_TAPS = 4096  # each cell of a pooling window is a node
Pads = list[tuple[Dim, Dim]]
Integers = Sequence[int] | None


def _channels_last(x: Tensor) -> Any:
    return K.transpose(x, [0, *range(2, x.ndim), 1])


def _channels_first(x: Tensor, bias: Tensor | None) -> Any:
    x = x if bias is None else x + reshape(bias, x.dims[-1:])
    return K.transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def _windows(x: Tensor, size: Any, strides: Integers, dilations: Integers) -> list[Window]:
    refuse_unless(None not in size, "the size of its filters must be fixed")
    return windows("it", x.ndim - 2, size, strides or 1, dilations or 1, "valid")


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    half = sizes.floordiv(total, 2)
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _pads(x: Tensor, slides: Sequence[Window], auto_pad: str, pads: Integers) -> Pads:
    """The cells before and after each spatial axis."""
    modes = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
    if chosen(modes, auto_pad, "auto_pad"):
        same = (replace(w, pad="same").padding(n) for w, n in zip(slides, x.dims[2:], strict=True))
        return [_halves(before + after, auto_pad) for before, after in same]
    given = pads if pads and auto_pad == "NOTSET" else [0] * (2 * len(slides))
    expect(len(given) == 2 * len(slides) and min(given) >= 0, f"its pads are {given}")
    return list(zip(given[: len(slides)], given[len(slides) :], strict=True))


@rule("Conv")
def _conv(
    x: Tensor,
    W: Tensor,
    B: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Any:
    slides = _windows(x, W.shape[2:], strides, dilations)
    expect(tuple(kernel_shape or W.shape[2:]) == W.shape[2:], "its filters are not of kernel_shape")
    widths = _pads(x, slides, auto_pad, pads)
    x = _channels_last(x)
    for pad in PADS:
        pairs = zip(slides, x.dims[1:-1], strict=True)
        if widths == [replace(window, pad=pad).padding(size) for window, size in pairs]:
            break
    else:
        x, pad = K.pad(x, [(0, 0), *widths, (0, 0)]), "valid"
    filters = K.transpose(W, [*range(2, W.ndim), 1, 0])
    return _channels_first(K.conv(x, filters, strides or 1, pad, dilations or 1, group), B)


@rule("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    W: Tensor,
    B: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    output_padding: Integers = None,
    output_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Any:
    slides = _windows(x, W.shape[2:], strides, dilations)
    expect(tuple(kernel_shape or W.shape[2:]) == W.shape[2:], "its filters are not of kernel_shape")
    crops = _pads(x, slides, auto_pad, pads)
    inputs, outputs, *size = W.dims  # `outputs` is that of one group
    filters = reshape(W, (group, sizes.floordiv(inputs, group), outputs, *size))
    filters = K.transpose(filters, [*range(3, filters.ndim), 1, 0, 2])
    filters = reshape(filters, (*filters.dims[:-2], group * outputs))
    y = K.conv_transpose(_channels_last(x), filters, strides or 1, "valid", dilations or 1, group)
    for i, window in enumerate(slides):
        length = x.dims[i + 2]
        full = (length - 1) * window.stride + window.span
        full += output_padding[i] if output_padding else 0
        before, after = crops[i]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[i - len(slides)] if output_shape else length * window.stride
            before, after = _halves(sizes.maximum(full - wanted, 0), auto_pad)
            after = full - before - wanted
        y = extend(y, i + 1, 0, sizes.maximum(full - after - y.dims[i + 1], 0), (0, 0))
        y = narrow(y, i + 1, before, full - before - after)
    return _channels_first(y, B)


def taps(x: Tensor, axis: int, window: Window) -> list[Tensor]:
    """What each cell of `window` sees, as it slides along `axis`."""
    refuse_unless(window.size <= _MOST_TAPS, f"its window is over {_MOST_TAPS} cells long")
    return window.taps("pooling", x, axis)


# Pools `x` along an axis. It gets the cells of padding before and after, and those of `ceil_mode`.
AxisPool = Callable[[Tensor, int, Window, tuple[Dim, Dim], Dim], Tensor]


def _pooled(
    pool: AxisPool,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    slides = _windows(x, kernel_shape, strides, dilations)
    widths = _pads(x, slides, auto_pad, pads)
    for axis, (window, (before, after)) in enumerate(zip(slides, widths, strict=True), 2):
        extra: Dim = 0
        if ceil_mode and auto_pad == "NOTSET":  # a last window may stick out, but not start outside
            length = before + x.dims[axis] + after
            last = sizes.floordiv(length - window.span + window.stride - 1, window.stride)
            last = sizes.minimum(last, sizes.floordiv(length - after - 1, window.stride))
            missing = last * window.stride + window.span - length
            extra = sizes.maximum(missing, 0)
            after = sizes.maximum(after + sizes.minimum(missing, 0), 0)
        x = pool(x, axis, window, (before, after), extra)
    return x


def _largest(x: Tensor, axis: int, window: Window, pads: tuple[Dim, Dim], extra: Dim) -> Any:
    x = extend(x, axis, pads[0], pads[1] + extra, (-math.inf, -math.inf))
    return functools.reduce(K.maximum, taps(x, axis, window))


def _total(x: Tensor, axis: int, window: Window, pads: tuple[Dim, Dim], extra: Dim) -> Any:
    x = extend(x, axis, pads[0], pads[1] + extra, (0, 0))
    return functools.reduce(K.add, taps(x, axis, window))


@rule("MaxPool")
@passing_on(_pooled)
def _max_pool(x: Tensor, *, storage_order: int = 0, **options: Any) -> Tensor:
    return _pooled(_largest, x, **options)


@rule("AveragePool")
@passing_on(_pooled)
def _average_pool(x: Tensor, *, count_include_pad: int = 0, **options: Any) -> Tensor:
    def mean(x: Tensor, axis: int, window: Window, pads: tuple[Dim, Dim], extra: Dim) -> Any:
        total = _total(x, axis, window, pads, extra)
        if extra == 0 and (count_include_pad or pads == (0, 0)):
            return total / window.size
        is_disputed = count_include_pad and extra != 0 and window.dilation > 1
        refuse_unless(not is_disputed, "runtimes disagree on a dilated window that sticks out")
        cells = K.ones(resized((1,) * x.ndim, axis, x.dims[axis]), x.dtype)
        cells = extend(cells, axis, *pads, (1, 1) if count_include_pad else (0, 0))
        return total / _total(cells, axis, window, (0, 0), extra)

    return _pooled(mean, x, **options)


@rule("LpPool")
@passing_on(_pooled)
def _lp_pool(x: Tensor, *, p: int = 2, **options: Any) -> Any:
    return root(_pooled(_total, abs(x) ** p, **options), p)


RULES.update(
    GlobalAveragePool=lambda x: K.mean(x, range(2, x.ndim), keepdims=True),
    GlobalMaxPool=lambda x: K.max(x, range(2, x.ndim), keepdims=True),
    GlobalLpPool=lambda x, p=2: lp_norm(x, tuple(range(2, x.ndim)), p),
)
