"""Convolution and pooling, by ODIN's own convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array

from odin import backend as K
from odin.frontends.core.report import refuse_unless
from odin.frontends.tensorflow.ops.operands import (
    MOST_PARTS,
    if_equal,
    library,
    sizes_in,
    through_graph,
)
from odin.frontends.tensorflow.registry import Kernel, op, op_and_rule, rule
from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.long_sums import accumulator
from odin.graph.ops.convolution import Window, windows as sliding
from odin.graph.primitives.convolution import CONV_INPUT, padded, windows
from odin.graph.primitives.definition import resized
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

Padding = Literal["VALID", "SAME", "EXPLICIT"]
Format = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]


class _Geometry:
    """How windows slide over the spatial axes of an image, which it sees channels-last."""

    def __init__(
        self,
        data_format: str,
        padding: str,
        strides: list[int],
        dilations: list[int] | None = None,
        explicit: list[int] | None = None,
    ) -> None:
        self.rank = len(data_format) - 2
        self.channel = data_format.index("C")
        self.strides = self.spatial("strides", strides, 1)
        self.dilations = self.spatial("dilations", dilations or [1] * len(data_format), 1)
        self.pad = "same" if padding == "SAME" else "valid"
        pairs = (explicit or []) if padding == "EXPLICIT" else [0, 0] * len(data_format)
        self.explicit = [self.spatial("explicit_paddings", pairs[i::2], 0) for i in (0, 1)]

    def spatial(self, name: str, values: Sequence[int], neutral: int) -> list[int]:
        """The entries of a per-axis attribute for the spatial axes; the others must be neutral."""
        rest = list(values)
        if len(rest) != self.rank + 2 or min(rest) < neutral:
            raise ValueError(f"{name}={values} is not valid")
        if (rest.pop(self.channel), rest.pop(0)) != (neutral, neutral):
            raise ValueError(f"{name}={values} is not handled on the batch or channel axis")
        return rest

    def slides(self, size: Sequence[Any]) -> list[Window]:
        """How a window of this `size` moves along each spatial axis."""
        return sliding("a window", self.rank, size, self.strides, self.dilations, self.pad)

    def channels_last(self, x: Any) -> Any:
        others = [axis for axis in range(x.ndim) if axis != self.channel]
        return library(x).transpose(x, [*others, self.channel])

    def extended(self, x: Tensor, fill: Any = 0) -> Tensor:
        """An image in the op's own layout, channels-last and with its explicit padding."""
        widths = [(0, 0), *zip(*self.explicit, strict=True), (0, 0)]
        return K.pad(self.channels_last(x), widths, constant_values=fill)

    def patches(self, x: Array, size: Sequence[int], fill: Any = 0) -> Array:
        """The `windows` of an image in the op's own layout, after padding it with `fill`."""
        x = self.channels_last(x)
        margins: Any = self.explicit
        if self.pad == "same":
            margins = zip(*map(Window.padding, self.slides(size), x.shape[1:-1]), strict=True)
        before, after = margins
        return windows(padded(x, before, after, fill), size, self.strides, self.dilations)

    def restore(self, x: Any) -> Any:
        order = list(range(x.ndim - 1))
        order.insert(self.channel, x.ndim - 1)
        return library(x).transpose(x, order)


def _as_floats(*operands: Tensor) -> list[Tensor]:
    return [x if x.dtype in FLOATS else K.cast(x, "float64") for x in operands]


def _convolve(geometry: _Geometry, x: Tensor, kernel: Tensor) -> Tensor:
    """Fewer channels in the kernel than in the image make it a grouped convolution."""
    x, kernel = _as_floats(geometry.extended(x), kernel)
    groups = sizes.floordiv(x.dims[-1], kernel.dims[-2])
    groups = groups if isinstance(groups, int) else 1  # the call checks that
    y = K.conv(x, kernel, geometry.strides, geometry.pad, geometry.dilations, groups)
    return geometry.restore(y)


def _convolve_depthwise(geometry: _Geometry, x: Tensor, kernel: Tensor) -> Tensor:
    *size, channels, multiplier = kernel.dims
    x = if_equal(x, x.dims[geometry.channel], channels, "the image has {} channels, not {}")
    x = K.reshape(x, resized(x.dims, geometry.channel, channels))
    return _convolve(geometry, x, K.reshape(kernel, (*size, 1, channels * multiplier)))


def _convolve_transposed(geometry: _Geometry, shape: Tensor, kernel: Tensor, y: Tensor) -> Tensor:
    """The adjoint of `_convolve` on an image of `shape`."""
    kernel, y = _as_floats(kernel, geometry.channels_last(y))
    *size, depth, _ = kernel.dims
    lengths, channels = sizes_in(shape), depth
    if len(lengths) > geometry.rank:  # otherwise the spatial sizes alone were given
        channels, _ = lengths.pop(geometry.channel), lengths.pop(0)
    slides = geometry.slides(size)
    before: list[Dim] = [*geometry.explicit[0]]
    after: list[Dim] = [*geometry.explicit[1]]
    if geometry.pad == "same":
        for i, slide in enumerate(slides):
            count = y.dims[i + 1]
            y = if_equal(y, count, slide.count(lengths[i]), "it has {} windows, not {}")
            total = sizes.maximum((count - 1) * slide.stride + slide.span - lengths[i], 0)
            before[i] = sizes.floordiv(total, 2)
            after[i] = total - before[i]
    x = CONV_INPUT(
        kernel,
        y,
        strides=tuple(geometry.strides),
        dilation=tuple(geometry.dilations),
        groups=sizes.floordiv(channels, depth),
        before=tuple(before),
        after=tuple(after),
        dims=tuple(lengths),
    )
    return geometry.restore(x)


def _enter_convolution(function: Kernel, *names: str) -> None:
    @op_and_rule(*names, factory=True)
    def with_geometry(
        *,
        data_format: Format,
        padding: Padding,
        strides: list[int],
        dilations: list[int],
        explicit_paddings: list[int] | None = None,
    ) -> Kernel:
        geometry = _Geometry(data_format, padding, strides, dilations, explicit_paddings)
        return through_graph(functools.partial(function, geometry))


_enter_convolution(_convolve, "Conv2D", "Conv3D")
_enter_convolution(_convolve_transposed, "Conv2DBackpropInput", "Conv3DBackpropInputV2")
_enter_convolution(_convolve_depthwise, "DepthwiseConv2dNative")


def _pool(ufunc: np.ufunc, patches: Array, window: list[int], dtype: Any = None) -> Array:
    if math.prod(window) > math.prod(patches.shape[1 : len(window) + 1]):  # few, large windows
        return ufunc.reduce(patches, tuple(range(-len(window), 0)), dtype)
    taps = (patches[..., *cell] for cell in np.ndindex(*window))
    return functools.reduce(functools.partial(ufunc, dtype=dtype), taps)


def _lowest(x: Any) -> Any:
    return -np.inf if np.dtype(x.dtype).kind == "f" else np.iinfo(x.dtype).min


def _pooling_rule(mode: str) -> Kernel:
    def pool(x: Tensor, *, ksize: list[int], explicit_paddings: Any = None, **attrs: Any) -> Tensor:
        geometry = _Geometry(**attrs, explicit=explicit_paddings)
        window = geometry.spatial("ksize", ksize, 1)
        refuse_unless(max(window) <= MOST_PARTS, f"its window is over {MOST_PARTS} cells wide")
        x = geometry.extended(x, _lowest(x))
        return geometry.restore(K.pool(x, window, mode, geometry.strides, geometry.pad))

    return pool


rule("MaxPool", "MaxPool3D")(_pooling_rule("max"))
rule("AvgPool", "AvgPool3D")(_pooling_rule("avg"))


@op("MaxPool", "MaxPool3D", factory=True)
def max_pool(
    *,
    data_format: Format,
    padding: Padding,
    strides: list[int],
    ksize: list[int],
    explicit_paddings: list[int] | None = None,
) -> Kernel:
    geometry = _Geometry(data_format, padding, strides, explicit=explicit_paddings)
    window = geometry.spatial("ksize", ksize, 1)

    def pool(x: Array) -> Array:
        return geometry.restore(_pool(np.maximum, geometry.patches(x, window, _lowest(x)), window))

    return pool


@op("AvgPool", "AvgPool3D", factory=True)
def average_pool(
    *, data_format: Format, padding: Padding, strides: list[int], ksize: list[int]
) -> Kernel:
    """The mean is over real cells only, not over padding."""
    geometry = _Geometry(data_format, padding, strides)
    window = geometry.spatial("ksize", ksize, 1)

    def pool(x: Array) -> Array:
        dtype = accumulator(x.dtype, math.prod(window))
        ones = np.ones_like(x[:1].take([0], geometry.channel))
        total, count = (
            _pool(np.add, geometry.patches(v, window), window, dtype) for v in (x, ones)
        )
        return geometry.restore(total / count)

    return pool
