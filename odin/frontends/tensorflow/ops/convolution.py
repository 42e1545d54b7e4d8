"""Convolution and pooling, by the NumPy code of ODIN's own convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array

from odin.frontends.tensorflow.registry import Kernel, op
from odin.graph.long_sums import accumulator
from odin.graph.ops.convolution import Window
from odin.graph.primitives.convolution import CONV_INPUT, fill_output, padded, windows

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
        self.same = padding == "SAME"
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

    def margins(self, lengths: Sequence[int], size: Sequence[int]) -> list[Any]:
        """The cells added before each spatial axis, and those added after."""
        if not self.same:
            return self.explicit
        slides = map(functools.partial(Window, pad="same"), size, self.strides, self.dilations)
        return [*zip(*map(Window.padding, slides, lengths), strict=True)]

    def patches(self, x: Array, size: Sequence[int], fill: Any = 0) -> Array:
        """The `windows` of an image in the op's own layout, after padding it with `fill`."""
        x = np.moveaxis(x, self.channel, -1)
        before, after = self.margins(x.shape[1:-1], size)
        return windows(padded(x, before, after, fill), size, self.strides, self.dilations)

    def restore(self, x: Array) -> Array:
        return np.moveaxis(x, -1, self.channel)


def _convolve(geometry: _Geometry, x: Array, kernel: Array) -> Array:
    """Fewer channels in the kernel than in the image make it a grouped convolution."""
    seen = geometry.patches(x, kernel.shape[:-2])
    y = np.zeros((*seen.shape[: x.ndim - 1], kernel.shape[-1]), x.dtype)
    fill_output(seen, kernel, y, x.shape[geometry.channel] // kernel.shape[-2])
    return geometry.restore(y)


def _convolve_depthwise(geometry: _Geometry, x: Array, kernel: Array) -> Array:
    *size, channels, multiplier = kernel.shape
    if x.shape[geometry.channel] != channels:
        raise ValueError(f"the image must have {channels} channels")
    return _convolve(geometry, x, kernel.reshape(*size, 1, channels * multiplier))


def _convolve_transposed(geometry: _Geometry, shape: Array, kernel: Array, y: Array) -> Array:
    """The adjoint of `_convolve` on an image of `shape`."""
    *size, depth, _ = kernel.shape
    lengths, channels = shape.tolist(), depth
    if len(lengths) > geometry.rank:  # otherwise the spatial sizes alone were given
        channels, _ = lengths.pop(geometry.channel), lengths.pop(0)
    before, after = geometry.margins(lengths, size)
    assert CONV_INPUT.compute is not None
    x = CONV_INPUT.compute(
        kernel,
        np.moveaxis(y, geometry.channel, -1),
        strides=geometry.strides,
        dilation=geometry.dilations,
        groups=channels // depth,
        before=before,
        after=after,
        dims=lengths,
    )
    return geometry.restore(x)


def _enter_convolution(function: Kernel, *names: str) -> None:
    @op(*names, factory=True)
    def with_geometry(
        *,
        data_format: Format,
        padding: Padding,
        strides: list[int],
        dilations: list[int],
        explicit_paddings: list[int] | None = None,
    ) -> Kernel:
        geometry = _Geometry(data_format, padding, strides, dilations, explicit_paddings)
        return functools.partial(function, geometry)


_enter_convolution(_convolve, "Conv2D", "Conv3D")
_enter_convolution(_convolve_transposed, "Conv2DBackpropInput", "Conv3DBackpropInputV2")
_enter_convolution(_convolve_depthwise, "DepthwiseConv2dNative")


def _pool(ufunc: np.ufunc, patches: Array, window: list[int], dtype: Any = None) -> Array:
    if math.prod(window) > math.prod(patches.shape[1 : len(window) + 1]):  # few, large windows
        return ufunc.reduce(patches, tuple(range(-len(window), 0)), dtype)
    taps = (patches[..., *cell] for cell in np.ndindex(*window))
    return functools.reduce(functools.partial(ufunc, dtype=dtype), taps)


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
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return geometry.restore(_pool(np.maximum, geometry.patches(x, window, lowest), window))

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
