"""Convolution and pooling of `(batch, channels, *space)`, with any padding, as other libraries
have them. `K` has the channels last.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from odin import backend as K
from odin.frontends.core.report import refuse_unless
from odin.graph import sizes
from odin.graph.ops.convolution import PADS, Window
from odin.graph.ops.tiling import extend
from odin.graph.primitives.definition import resized
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_MOST_TAPS = 4096  # each cell of a pooling window is a node
Pad = tuple[Dim, Dim]  # the cells before and after an axis


def _channels_last(x: Tensor) -> Any:
    return K.transpose(x, [0, *range(2, x.ndim), 1])


def _channels_first(x: Tensor, bias: Tensor | None) -> Any:
    x = x if bias is None else x + reshape(bias, x.dims[-1:])
    return K.transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def _steps(slides: Sequence[Window]) -> dict[str, Any]:
    return {"strides": [x.stride for x in slides], "dilation": [x.dilation for x in slides]}


def conv(
    x: Tensor, W: Tensor, b: Any, slides: Sequence[Window], pads: Sequence[Pad], groups: int
) -> Any:
    """A convolution with the filters `W`, `(out, in // groups, *size)`, and a bias or None."""
    x = _channels_last(x)
    for pad in PADS:
        axes = zip(slides, x.dims[1:-1], strict=True)
        if list(pads) == [replace(window, pad=pad).padding(size) for window, size in axes]:
            break
    else:
        x, pad = K.pad(x, [(0, 0), *pads, (0, 0)]), "valid"
    filters = K.transpose(W, [*range(2, W.ndim), 1, 0])
    return _channels_first(K.conv(x, filters, pad=pad, groups=groups, **_steps(slides)), b)


def conv_transpose(
    x: Tensor, W: Tensor, b: Any, slides: Sequence[Window], crops: Sequence[Pad], groups: int
) -> Any:
    """The same for `W` of `(in, out // groups, *size)`. A negative crop at the end adds cells."""
    inputs, outputs, *size = W.dims
    filters = reshape(W, (groups, sizes.floordiv(inputs, groups), outputs, *size))
    filters = K.transpose(filters, [*range(3, filters.ndim), 1, 0, 2])
    filters = reshape(filters, (*filters.dims[:-2], groups * outputs))
    y = K.conv_transpose(_channels_last(x), filters, groups=groups, **_steps(slides))
    for axis, (before, after) in enumerate(crops, 1):
        length = y.dims[axis] - before - after
        y = narrow(extend(y, axis, 0, sizes.maximum(-after, 0), (0, 0)), axis, before, length)
    return _channels_first(y, b)


def _overhang(length: Dim, window: Window, pad: Pad, ceil: bool) -> tuple[Pad, Dim]:
    """The padding that windows reach, and the cells beyond it.

    With `ceil`, a last window may stick out, but it does not start outside the axis.
    """
    if not ceil:
        return pad, 0
    before, after = pad
    cells = sizes.minimum(after + window.stride - 1, window.span - 1)
    if isinstance(unread := before + length + cells - window.span, int):
        cells = sizes.maximum(cells - unread % window.stride, 0)
    reached = sizes.minimum(after, cells)
    return (before, reached), cells - reached


def taps(x: Tensor, axis: int, window: Window) -> list[Tensor]:
    """What each cell of `window` sees, as it slides along `axis`."""
    refuse_unless(window.size <= _MOST_TAPS, f"its window is over {_MOST_TAPS} cells long")
    return window.taps("pooling", x, axis)


def max_pool(x: Tensor, axis: int, window: Window, pad: Pad, ceil: bool) -> Any:
    """The largest element of each window along `axis`. The first of them gets the gradient."""
    (before, after), beyond = _overhang(x.dims[axis], window, pad, ceil)
    x = extend(x, axis, before, after + beyond, (-math.inf, -math.inf))
    cells = taps(x, axis, window)
    return functools.reduce(lambda a, b: K.where((a >= b) | K.isnan(a), a, b), cells)


def sum_pool(x: Tensor, axis: int, window: Window, pad: Pad, ceil: bool) -> Any:
    """The sum of each window along `axis`."""
    (before, after), beyond = _overhang(x.dims[axis], window, pad, ceil)
    x = extend(x, axis, before, after + beyond, (0, 0))
    return functools.reduce(K.add, taps(x, axis, window))


def mean_pool(x: Tensor, axis: int, window: Window, pad: Pad, ceil: bool, counts_pad: bool) -> Any:
    """The mean of each window along `axis`. Cells beyond the padding never count."""
    total = sum_pool(x, axis, window, pad, ceil)
    reached, beyond = _overhang(x.dims[axis], window, pad, ceil)
    if beyond == 0 and (counts_pad or reached == (0, 0)):
        return total / window.size
    cells = K.ones(resized((1,) * x.ndim, axis, x.dims[axis]), x.dtype)
    cells = extend(cells, axis, *reached, (1, 1) if counts_pad else (0, 0))
    return total / sum_pool(cells, axis, window, (0, beyond), ceil=False)
