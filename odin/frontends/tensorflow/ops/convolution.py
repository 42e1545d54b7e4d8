"""Convolution and pooling. Python loops run over a kernel's taps, never over pixels."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array
from numpy.lib.stride_tricks import sliding_window_view

from odin.frontends.tensorflow.registry import Kernel, op
from odin.graph.long_sums import widest

Padding = Literal["VALID", "SAME", "EXPLICIT"]
Format = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]

_PATCH_ELEMENTS = 2**22  # copied at a time, so that a large batch needs little extra memory


class _Geometry:
    """How windows slide over the spatial axes of an image, which it sees channels-last."""

    def __init__(
        self,
        data_format: str,
        padding: str,
        strides: list[int],
        dilations: list[int] | None = None,
        explicit: Sequence[int] = (),
    ) -> None:
        self.rank = len(data_format) - 2
        self.channel = data_format.index("C")
        self.strides = self.spatial("strides", strides, 1)
        self.dilations = self.spatial("dilations", dilations or [1] * len(data_format), 1)
        self.same = padding == "SAME"
        explicit = explicit if padding == "EXPLICIT" else [0, 0] * len(data_format)
        before, after = (self.spatial("explicit_paddings", explicit[i::2], 0) for i in (0, 1))
        self.explicit = list(zip(before, after, strict=True))

    def spatial(self, name: str, values: Sequence[int], neutral: int) -> list[int]:
        """The entries of a per-axis attribute for the spatial axes; the others must be neutral."""
        rest = list(values)
        if len(rest) != self.rank + 2 or min(rest) < neutral:
            raise ValueError(f"{name}={values} is not valid")
        if (rest.pop(self.channel), rest.pop(0)) != (neutral, neutral):
            raise ValueError(f"{name}={values} is not handled on the batch or channel axis")
        return rest

    def spans(self, window: Sequence[int]) -> list[int]:
        return [(size - 1) * rate + 1 for size, rate in zip(window, self.dilations, strict=True)]

    def pads(self, sizes: Sequence[int], window: Sequence[int]) -> list[tuple[int, int]]:
        if not self.same:
            return self.explicit
        totals = [
            max(span - (size % stride or stride), 0)
            for size, span, stride in zip(sizes, self.spans(window), self.strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]

    def windows(self, padded: Array, window: Sequence[int], writeable: bool = False) -> Array:
        """A view of shape (batch, *positions, channels, *window)."""
        axes: Any = tuple(range(1, self.rank + 1))
        view = sliding_window_view(padded, self.spans(window), axes, writeable=writeable)
        steps = (1, *self.strides, 1, *self.dilations)
        return view[tuple(slice(None, None, step) for step in steps)]

    def patches(self, x: Array, window: Sequence[int], fill: Any = 0) -> Array:
        """The `windows` of an image in the op's own layout, after padding it with `fill`."""
        x = np.moveaxis(x, self.channel, -1)
        pads = self.pads(x.shape[1:-1], window)
        if np.any(pads):
            x = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
        return self.windows(x, window)

    def restore(self, x: Array) -> Array:
        return np.moveaxis(x, -1, self.channel)


def _taps(patches: Array, window: Sequence[int]) -> Iterator[Array]:
    return (patches[..., *tap] for tap in np.ndindex(*window))


def _convolve(geometry: _Geometry, x: Array, kernel: Array) -> Array:
    """Fewer channels in the kernel than in the image make it a grouped convolution."""
    *window, depth, filters = kernel.shape
    patches = geometry.patches(x, window)
    groups = x.shape[geometry.channel] // depth
    positions = patches.shape[: geometry.rank + 1]
    patches = patches.reshape(*positions, groups, depth, *window)
    patches = np.moveaxis(patches, (len(positions), len(positions) + 1), (0, -1))
    weights = kernel.reshape(-1, groups, filters // groups).swapaxes(0, 1)
    result = np.empty((*positions, filters), x.dtype)
    rows = max(1, _PATCH_ELEMENTS * len(x) // max(patches.size, 1))
    for start in range(0, len(x), rows):
        chunk = patches[:, start : start + rows].reshape(groups, -1, weights.shape[1])
        result[start : start + rows].reshape(-1, groups, filters // groups)[:] = (
            chunk @ weights
        ).swapaxes(0, 1)
    return geometry.restore(result)


def _convolve_depthwise(geometry: _Geometry, x: Array, kernel: Array) -> Array:
    *window, channels, multiplier = kernel.shape
    if x.shape[geometry.channel] != channels:
        raise ValueError(f"the image must have {channels} channels")
    taps = _taps(geometry.patches(x, window), window)
    weights = kernel.reshape(-1, channels, multiplier)
    terms = (tap[..., None] * weight for tap, weight in zip(taps, weights, strict=True))
    result = functools.reduce(np.add, terms)
    return geometry.restore(result.reshape(*result.shape[:-2], channels * multiplier))


def _convolve_transposed(geometry: _Geometry, shape: Array, kernel: Array, x: Array) -> Array:
    """The adjoint of `_convolve` on an image of `shape`: each tap adds to a strided view."""
    *window, depth, filters = kernel.shape
    x = np.moveaxis(x, geometry.channel, -1)
    sizes, channels = shape.tolist(), depth
    if len(sizes) > geometry.rank:  # otherwise the spatial sizes alone were given
        channels, _ = sizes.pop(geometry.channel), sizes.pop(0)
    groups, pads = channels // depth, geometry.pads(sizes, window)
    padded = np.zeros((len(x), *np.sum(pads, 1) + sizes, channels), x.dtype)
    grouped = x.reshape(-1, groups, filters // groups).swapaxes(0, 1)
    weights = kernel.reshape(-1, depth, groups, filters // groups).transpose(0, 2, 3, 1)
    taps = _taps(geometry.windows(padded, window, writeable=True), window)
    for tap, weight in zip(taps, weights, strict=True):
        tap += (grouped @ weight).swapaxes(0, 1).reshape(*x.shape[:-1], channels)
    inside = [slice(start, start + size) for (start, _), size in zip(pads, sizes, strict=True)]
    return geometry.restore(padded[:, *inside])


def _enter_convolution(function: Kernel, name_2d: str, *names_3d: str) -> None:
    @op(name_2d, factory=True)
    def with_explicit_padding(
        *,
        data_format: Format,
        padding: Padding,
        strides: list[int],
        dilations: list[int],
        explicit_paddings: list[int],
    ) -> Kernel:
        geometry = _Geometry(data_format, padding, strides, dilations, explicit_paddings)
        return functools.partial(function, geometry)

    @op(*names_3d, factory=True)
    def without(
        *, data_format: Format, padding: Padding, strides: list[int], dilations: list[int]
    ) -> Kernel:
        return functools.partial(function, _Geometry(data_format, padding, strides, dilations))


_enter_convolution(_convolve, "Conv2D", "Conv3D")
_enter_convolution(_convolve_transposed, "Conv2DBackpropInput", "Conv3DBackpropInputV2")
_enter_convolution(_convolve_depthwise, "DepthwiseConv2dNative")


def _pool(ufunc: np.ufunc, patches: Array, window: list[int], dtype: Any = None) -> Array:
    if math.prod(window) > math.prod(patches.shape[1 : len(window) + 1]):  # few, large windows
        return ufunc.reduce(patches, tuple(range(-len(window), 0)), dtype)
    return functools.reduce(functools.partial(ufunc, dtype=dtype), _taps(patches, window))


@op("MaxPool", factory=True)
def max_pool(
    *,
    data_format: Format,
    padding: Padding,
    strides: list[int],
    ksize: list[int],
    explicit_paddings: list[int],
) -> Kernel:
    geometry = _Geometry(data_format, padding, strides, explicit=explicit_paddings)
    window = geometry.spatial("ksize", ksize, 1)

    def pool(x: Array) -> Array:
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return geometry.restore(_pool(np.maximum, geometry.patches(x, window, lowest), window))

    return pool


@op("MaxPool3D", factory=True)
def max_pool_3d(
    *, data_format: Format, padding: Padding, strides: list[int], ksize: list[int]
) -> Kernel:
    return max_pool(
        data_format=data_format, padding=padding, strides=strides, ksize=ksize, explicit_paddings=[]
    )


@op("AvgPool", "AvgPool3D", factory=True)
def average_pool(
    *, data_format: Format, padding: Padding, strides: list[int], ksize: list[int]
) -> Kernel:
    """The mean is over real cells only, not over padding."""
    geometry = _Geometry(data_format, padding, strides)
    window = geometry.spatial("ksize", ksize, 1)

    def pool(x: Array) -> Array:
        dtype = widest(x.dtype) if math.prod(window) > 64 else None
        ones = np.ones_like(x[:1].take([0], geometry.channel))
        total, count = (
            _pool(np.add, geometry.patches(v, window), window, dtype) for v in (x, ones)
        )
        return geometry.restore(total / count)

    return pool
