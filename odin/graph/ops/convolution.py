"""Convolution and pooling of `(batch, *space, channels)`. Pooling is made of strided slices."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.ops.arithmetic import maximum
from odin.graph.ops.coerce import as_float, as_tensor, as_tuple, is_several, op, promote
from odin.graph.ops.logic import isnan, where
from odin.graph.ops.slicing import steps_within
from odin.graph.ops.tiling import extend
from odin.graph.primitives.convolution import CONV, CONV_INPUT
from odin.graph.primitives.definition import resized
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.movement import filled, narrow, reshape, swap
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

PADS = ("valid", "same", "causal")
MODES = ("max", "avg", "mean", "average")


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int
    stride: int
    dilation: int
    pad: str

    @property
    def span(self) -> int:
        """The distance that the window covers."""
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Dim) -> Dim:
        """The number of outputs for `length` inputs."""
        return steps_within(length - (self.span - 1 if self.pad == "valid" else 0), self.stride)

    def padding(self, length: Dim) -> tuple[Dim, Dim]:
        """The cells added before and after. "same" puts an odd one after, as TensorFlow does."""
        if self.pad != "same":
            return (self.span - 1 if self.pad == "causal" else 0), 0
        total = sizes.maximum((self.count(length) - 1) * self.stride + self.span - length, 0)
        before = sizes.floordiv(total, 2)
        return before, total - before

    def fitted(self, name: str, x: Tensor, axis: int) -> Tensor:
        """`x`, with the requirement that the window fits on `axis`."""
        if self.pad != "valid":
            return x
        message = (
            f"{name}: axis {axis} has size {{}}, less than the window's {self.span}. "
            'Use pad="same", or a longer input.'
        )
        return require(x, Requirement(self.span, x.dims[axis], False, message, (x.dims[axis],)))

    def taps(self, name: str, x: Tensor, axis: int, fill: Any = 0) -> list[Tensor]:
        """For each cell of the window, what it sees at every output. Padding holds `fill`."""
        x, length = self.fitted(name, x, axis), x.dims[axis]
        x, count = extend(x, axis, *self.padding(length), (fill, fill)), self.count(length)
        return [narrow(x, axis, i * self.dilation, count, self.stride) for i in range(self.size)]


def _per_axis(name: str, what: str, value: Any, rank: int) -> list[int]:
    values = as_tuple(value) if is_several(value) else (value,) * rank
    if len(values) != rank or not all(isinstance(v, int | np.integer) and v > 0 for v in values):
        raise ValueError(
            f"{name}: {what} must be a positive integer, or one for each of the {rank} spatial "
            f"axes; got {value!r}"
        )
    return [int(v) for v in values]


def windows(name: str, rank: int, size: Any, strides: Any, dilation: Any, pad: str) -> list[Window]:
    """The window of each of `rank` spatial axes, from the arguments of the op `name`."""
    if not isinstance(pad, str) or pad not in PADS:
        raise ValueError(f"{name}: pad must be one of {', '.join(map(repr, PADS))}; got {pad!r}")
    given = {"the window's size": size, "strides": strides, "dilation": dilation}
    columns = [_per_axis(name, what, value, rank) for what, value in given.items()]
    return [Window(size, stride, gap, pad) for size, stride, gap in zip(*columns, strict=True)]


def _operands(name: str, x: Any, filters: Any, groups: Any) -> tuple[Tensor, Tensor]:
    """The input and the filters of the op `name`, with the requirement that their channels fit."""
    x, filters = promote(x, filters, at_least="float")
    if x.ndim < 3 or filters.ndim != x.ndim:
        raise ValueError(
            f"{name} takes an input (batch, *space, in) and filters (*size, in, out), with the "
            f"same number of spatial axes; got shapes {x.shape} and {filters.shape}"
        )
    if not isinstance(groups, int | np.integer) or groups < 1:
        raise ValueError(f"{name}: groups must be a positive integer, got {groups!r}")
    groups, have, out = int(groups), x.dims[-1], filters.dims[-1]
    message = name + ": the input {} has {} channels on its last axis, but the filters {} take {}"
    if groups > 1:
        message += f" in their {groups} groups"
    want = filters.dims[-2] * groups
    x = require(x, Requirement(have, want, True, message, (x.dims, have, filters.dims, want)))
    message = (
        name + f": the filters {{}} have {{}} outputs, which do not divide into {groups} groups"
    )
    whole = sizes.floordiv(out, groups) * groups
    return require(x, Requirement(whole, out, True, message, (filters.dims, out))), filters


@op
def conv(
    x: Any, filters: Any, strides: Any = 1, pad: str = "valid", dilation: Any = 1, groups: int = 1
) -> Tensor:
    """Cross-correlate `x`, `(batch, *space, in)`, with `filters`, `(*size, in // groups, out)`.

    `strides` and `dilation` are an integer or one for each spatial axis. `pad` is "valid" (none),
    "same" (zeros on both sides, for `ceil(length / stride)` outputs) or "causal" (zeros only
    ahead of each spatial axis, so that output `t` sees no input after `t * stride`). Both kinds of
    channels are cut into `groups` runs, and each run of the output sees only its own of the input.
    """
    x, filters = _operands("conv", x, filters, groups)
    slides = windows("conv", x.ndim - 2, filters.shape[:-2], strides, dilation, pad)
    for axis, window in enumerate(slides, 1):
        x = window.fitted("conv", x, axis)
    before, after = zip(*map(Window.padding, slides, x.dims[1:-1]), strict=True)
    return CONV(
        x,
        filters,
        strides=tuple(window.stride for window in slides),
        dilation=tuple(window.dilation for window in slides),
        groups=int(groups),
        before=before,
        after=after,
        dims=tuple(map(Window.count, slides, x.dims[1:-1])),
    )


@op
def conv_transpose(
    x: Any, filters: Any, strides: Any = 1, pad: str = "valid", dilation: Any = 1, groups: int = 1
) -> Tensor:
    """Spread `x`, `(batch, *space, in)`, through `filters`, `(*size, in // groups, out)`.

    Input `t` adds its product with cell `k` of the filters to output `t * stride + k * dilation`.
    With `pad="valid"` all of those outputs stay. "same" and "causal" give `length * stride`
    outputs: "same" cuts the others from both ends, an odd one from the last, and "causal" only
    from the last, so that output `t` sees no input after `t // stride`. `groups` is as in `conv`.
    """
    x, filters = _operands("conv_transpose", x, filters, groups)
    slides = windows("conv_transpose", x.ndim - 2, filters.shape[:-2], strides, dilation, pad)
    before, after, lengths = [], [], []
    for axis, window in enumerate(slides, 1):
        length = x.dims[axis] * window.stride
        overhang = window.span - window.stride
        if pad == "valid":
            message = f'conv_transpose: axis {axis} is empty, which pad="valid" does not allow'
            x = require(x, Requirement(1, x.dims[axis], False, message))
        cut = 0 if pad == "valid" else max(overhang, 0)
        before.append(cut // 2 if pad == "same" else 0)
        after.append(cut - before[-1])
        lengths.append(length + overhang if pad == "valid" else length)
    # The primitive takes the filters of the convolution whose adjoint it is.
    *size, each, out = filters.dims
    made = sizes.floordiv(out, int(groups))
    by_group = swap(reshape(filters, (*size, each, int(groups), made)), -1, -3)
    return CONV_INPUT(
        reshape(by_group, (*size, made, each * int(groups))),
        x,
        strides=tuple(window.stride for window in slides),
        dilation=tuple(window.dilation for window in slides),
        groups=int(groups),
        before=tuple(before),
        after=tuple(after),
        dims=tuple(lengths),
    )


@op
def pool(x: Any, size: Any, mode: str = "max", strides: Any = None, pad: str = "valid") -> Tensor:
    """The largest ("max") or mean ("avg") element of each window of `(batch, *space, channels)`.

    `strides` defaults to `size`. `pad` is as in `conv`, but padding never counts: a mean is over
    real cells only. The gradient of a maximum goes to the first cell that holds it.
    """
    if mode not in MODES:
        raise ValueError(f"pool: mode must be one of {', '.join(map(repr, MODES))}; got {mode!r}")
    x = as_tensor(x) if mode == "max" else as_float(x)
    if x.ndim < 3:
        raise ValueError(f"pool takes an input (batch, *space, channels), got shape {x.shape}")
    slides = windows("pool", x.ndim - 2, size, size if strides is None else strides, 1, pad)
    for axis in range(len(slides), 0, -1):
        x = (_max_pool if mode == "max" else _mean_pool)(x, axis, slides[axis - 1])
    return x


def _max_pool(x: Tensor, axis: int, window: Window) -> Tensor:
    if x.dtype in FLOATS:
        taps = window.taps("pool", x, axis, -math.inf)
        return functools.reduce(lambda a, b: where((a >= b) | isnan(a), a, b), taps)
    lowest = False if x.dtype == "bool" else np.iinfo(x.dtype).min
    return functools.reduce(maximum, window.taps("pool", x, axis, lowest))


def _mean_pool(x: Tensor, axis: int, window: Window) -> Tensor:
    def total(cells: Tensor) -> Tensor:
        return functools.reduce(operator.add, window.taps("pool", cells, axis))

    if window.pad == "valid":
        return total(x) / window.size
    return total(x) / total(filled(1, resized((1,) * x.ndim, axis, x.dims[axis]), x.dtype))
