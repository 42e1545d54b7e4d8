"""Convolution and pooling of `(batch, channels, *space)`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from odin import backend as K
from odin.frontends.core import channels_first
from odin.frontends.core.channels_first import Pad
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.reductions import lp_norm, root
from odin.frontends.onnx.ops.table import RULES, chosen, expect, passing_on, rule
from odin.graph import sizes
from odin.graph.ops.convolution import Window, windows
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

Integers = Sequence[int] | None
_IS_SAME = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
_MOST_UNREAD = 1  # with more, ONNX Runtime pads by a negative width, which moves the windows


def _halves(total: Dim, auto_pad: str) -> Pad:
    half = sizes.floordiv(total, 2)
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _unread(window: Window, length: Dim) -> int:
    """The most cells that may lie after the last window of SAME."""
    last = (length - 1) % window.stride + 1 if isinstance(length, int) else window.stride
    return last - window.span


def _geometry(
    x: Tensor,
    filters: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> tuple[list[Window], list[Pad]]:
    """For each spatial axis, the window and the cells of padding before and after."""
    size = tuple(kernel_shape or ()) if filters is None else filters.shape[2:]
    refuse_unless(None not in size, "the size of its filters must be fixed")
    expect(tuple(kernel_shape or size) == size, "its filters are not of its kernel_shape")
    slides = windows("it", x.ndim - 2, size, strides or 1, dilations or 1, "valid")
    if chosen(_IS_SAME, auto_pad, "auto_pad"):
        axes = list(zip(slides, x.dims[2:], strict=True))
        refuse_unless(
            all(_unread(w, n) <= _MOST_UNREAD for w, n in axes),
            "runtimes disagree on SAME with windows much shorter than a stride",
        )
        same = (replace(w, pad="same").padding(n) for w, n in axes)
        return slides, [_halves(before + after, auto_pad) for before, after in same]
    given = pads if pads and auto_pad == "NOTSET" else [0] * (2 * len(slides))
    expect(len(given) == 2 * len(slides) and min(given) >= 0, f"its pads are {given}")
    return slides, list(zip(given[: len(slides)], given[len(slides) :], strict=True))


@rule("Conv")
@passing_on(_geometry)
def _conv(x: Tensor, W: Tensor, B: Any = None, *, group: int = 1, **options: Any) -> Any:
    return channels_first.conv(x, W, B, *_geometry(x, W, **options), group)


@rule("ConvTranspose")
@passing_on(_geometry)
def _conv_transpose(
    x: Tensor,
    W: Tensor,
    B: Any = None,
    *,
    group: int = 1,
    output_padding: Integers = None,
    output_shape: Integers = None,
    **options: Any,
) -> Any:
    slides, crops = _geometry(x, W, **options)
    auto_pad = options.get("auto_pad", "NOTSET")
    for i, (window, length) in enumerate(zip(slides, x.dims[2:], strict=True)):
        added = output_padding[i] if output_padding else 0
        before, after = crops[i]
        if output_shape or _IS_SAME[auto_pad]:
            is_settled = output_shape or window.span + added >= window.stride
            refuse_unless(
                is_settled, "runtimes disagree on SAME with filters shorter than a stride"
            )
            wanted = output_shape[i - len(slides)] if output_shape else length * window.stride
            excess = (length - 1) * window.stride + window.span + added - wanted
            before, _ = _halves(sizes.maximum(excess, 0), auto_pad)
            after = excess - before
        crops[i] = (before, after - added)
    return channels_first.conv_transpose(x, W, B, slides, crops, group)


def _pooled(pool: Callable[..., Any], x: Tensor, ceil_mode: int, options: Any) -> Tensor:
    auto_pad = options.get("auto_pad", "NOTSET")
    refuse_unless(not ceil_mode or auto_pad != "VALID", "runtimes disagree on VALID with ceil_mode")
    refuse_unless(
        not _IS_SAME.get(auto_pad) or max(options.get("dilations", [1])) == 1,
        "runtimes disagree on SAME with dilations",
    )
    is_ceil = bool(ceil_mode) and auto_pad == "NOTSET"
    for axis, (window, pad) in enumerate(zip(*_geometry(x, **options), strict=True), 2):
        x = pool(x, axis, window, pad, is_ceil)
    return x


@rule("MaxPool")
@passing_on(_geometry)
def _max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **options: Any) -> Tensor:
    return _pooled(channels_first.max_pool, x, ceil_mode, options)


@rule("AveragePool")
@passing_on(_geometry)
def _mean_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any) -> Any:
    refuse_unless(
        not (ceil_mode and count_include_pad and max(options.get("dilations", [1])) > 1),
        "runtimes disagree on dilations together with ceil_mode and count_include_pad",
    )
    pool = functools.partial(channels_first.mean_pool, counts_pad=bool(count_include_pad))
    return _pooled(pool, x, ceil_mode, options)


@rule("LpPool")
@passing_on(_geometry)
def _lp_pool(x: Tensor, *, ceil_mode: int = 0, p: int = 2, **options: Any) -> Any:
    return root(_pooled(channels_first.sum_pool, abs(x) ** p, ceil_mode, options), p)


RULES.update(
    GlobalAveragePool=lambda x: K.mean(x, range(2, x.ndim), keepdims=True),
    GlobalMaxPool=lambda x: K.max(x, range(2, x.ndim), keepdims=True),
    GlobalLpPool=lambda x, p=2: lp_norm(x, tuple(range(2, x.ndim)), p),
)
