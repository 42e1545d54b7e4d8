"""Convolution and pooling. With a mask, each row gets what it would get unpadded."""

import math
from typing import Any

from odin import backend as K
from odin.graph import roles, sizes
from odin.graph.ops.coerce import as_float, as_tensor, as_tuple, is_several, literal, op
from odin.graph.ops.convolution import MODES, Window, windows
from odin.graph.ops.tiling import extend
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.movement import narrow
from odin.graph.tensor import Tensor
from odin.nnet import init
from odin.nnet.activations import Activation, as_activation
from odin.nnet.core.arguments import Initializer, Shape, one_of, positive
from odin.nnet.core.layer import Layer
from odin.nnet.core.masks import clear, intersection, unmasked


class _Sliding(Layer):
    """A layer that slides a window over `(batch, *space, channels)`."""

    size: Any
    strides: Any
    pad: str
    dilation: Any = 1

    def output_mask(self, mask: Any) -> Any:
        return None if mask is None else _valid_outputs(mask, self._windows()[0])

    def _windows(self, shape: Shape | None = None) -> list[Window]:
        """A window for each spatial axis, time first. Without `shape` the options say how many."""
        options = self.size, self.strides, self.dilation
        if shape is None:
            rank = max([1, *(len(as_tuple(value)) for value in options if is_several(value))])
        else:
            _check_rank(self, shape)
            rank = len(shape) - 2
        return windows(type(self).__name__, rank, *options, self.pad)


class _Filtering(_Sliding):
    """A sliding layer that has filters `W`, a bias `b` and an activation."""

    groups = 1  # for a pickle that has none

    def __init__(
        self,
        filters: int,
        size: Any,
        strides: Any = 1,
        pad: str = "valid",
        dilation: Any = 1,
        activation: Activation = None,
        *,
        groups: int = 1,
        W_init: Initializer = init.glorot_uniform,
        b_init: Initializer | None = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        kind = type(self).__name__
        self.filters = positive(filters, f"{kind}: filters")
        self.groups = positive(groups, f"{kind}: groups")
        if self.filters % self.groups:
            raise ValueError(f"{kind}: {filters} filters do not divide into {groups} groups")
        self.size, self.strides, self.pad, self.dilation = size, strides, pad, dilation
        self.activation = as_activation(activation)
        self.W_init, self.b_init = W_init, b_init
        self._windows()  # checks the options

    def build(self, shape: Shape) -> None:
        slides = self._windows(shape)
        channels = shape[-1]
        if channels and channels % self.groups:
            raise ValueError(
                f"{type(self).__name__}: the {channels} channels of shape {shape} do not divide "
                f"into {self.groups} groups"
            )
        each: Any = channels and channels // self.groups  # `parameter` refuses a free size
        size = (*(window.size for window in slides), each, self.filters)
        self.W = self.parameter("W", size, self.W_init, roles.FILTER)
        if self.b_init is not None:
            self.b = self.parameter("b", (self.filters,), self.b_init, roles.BIAS)


class Conv(_Filtering):
    """`activation(K.conv(x, W) + b)`, from `(batch, *space, channels)` to `(..., filters)`.

    `size`, `strides` and `dilation` are an integer or one for each spatial axis, and `pad` is
    "valid", "same" or "causal". `W` is `(*size, channels // groups, filters)`; `b_init=None` omits
    `b`. With as many `groups` as channels, it is depthwise.
    """

    def call(self, x: Tensor, mask: Any = None) -> Tensor:
        flags = None if mask is None else _flags(mask)
        x = clear(x, flags, "Conv")
        pad = self.pad
        in_time, *others = self._windows(x.shape)
        if flags is not None and in_time.stride > 1:
            for axis, window in enumerate(others, 2):
                x = extend(x, axis, *window.padding(x.dims[axis]), (0, 0))
            x = _padded_by_row("Conv", x, flags, in_time)
            pad = "valid"
        y = K.conv(x, self.W, self.strides, pad, self.dilation, self.groups)
        y = self.activation(y if self.b_init is None else y + self.b)
        return clear(y, self.output_mask(mask), "Conv")


class ConvTranspose(_Filtering):
    """`activation(K.conv_transpose(x, W) + b)`, with `strides` outputs for each input.

    Its options and the shape of `W` are those of `Conv`.
    """

    def call(self, x: Tensor, mask: Any = None) -> Tensor:
        _check_rank(self, x.shape)
        x = clear(x, None if mask is None else _flags(mask), "ConvTranspose")
        y = K.conv_transpose(x, self.W, self.strides, self.pad, self.dilation, self.groups)
        y = self.activation(y if self.b_init is None else y + self.b)
        return clear(y, self.output_mask(mask), "ConvTranspose")

    def output_mask(self, mask: Any) -> Any:
        return None if mask is None else _spread_outputs(mask, self._windows()[0])


class Pool(_Sliding):
    """`K.pool` as a layer: the "max" or "avg" of each window's real, unmasked cells."""

    def __init__(
        self,
        size: Any = 2,
        mode: str = "max",
        strides: Any = None,
        pad: str = "valid",
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.size, self.mode, self.pad = size, one_of(mode, MODES, "Pool: mode"), pad
        self.strides = size if strides is None else strides
        self._windows()  # checks the options

    def call(self, x: Tensor, mask: Any = None) -> Tensor:
        if mask is None:
            y: Tensor = K.pool(x, self.size, self.mode, self.strides, self.pad)
            return y
        in_time, *others = self._windows(x.shape)
        flags, valid = _flags(mask), self.output_mask(mask)
        fill = -math.inf if self.mode == "max" else 0

        def pool_time(cells: Tensor) -> Tensor:
            cells = _padded_by_row("Pool", cells, flags, in_time, fill)
            ones = [1] * len(others)
            return K.pool(cells, [in_time.size, *ones], self.mode, [in_time.stride, *ones])

        x = clear(as_float(x), flags, "Pool", fill)
        if others:
            size, strides = zip((1, 1), *((w.size, w.stride) for w in others), strict=True)
            x = K.pool(x, size, self.mode, strides, self.pad)
        y = pool_time(x)
        if self.mode != "max":
            real = clear(K.ones_like(x[..., :1]), flags, "Pool")
            y = y / clear(pool_time(real), valid, "Pool", 1)
        return clear(y, valid, "Pool")


class GlobalPool(Layer):
    """The "avg", "max" or "last" of the unmasked cells, from `(batch, *space, channels)`.

    The result is `(batch, channels)`, with zeros for a row that is all padding.
    """

    def __init__(self, mode: str = "avg", *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.mode = one_of(mode, ["avg", "max", "last"], "GlobalPool: mode")

    def call(self, x: Tensor, mask: Any = None) -> Tensor:
        _check_rank(self, x.shape)
        shape = (x.dims[0], sizes.product(x.dims[1:-1]), x.dims[-1])
        cells = K.reshape(as_float(x), shape)
        if mask is None:
            if self.mode == "last":
                return cells[:, -1]
            return K.mean(cells, 1) if self.mode == "avg" else K.max(cells, 1)
        flags = unmasked(mask, x, "GlobalPool")
        width = flags.dims[-1]  # 1, unless the mask covers the channels too
        flags = K.reshape(K.broadcast_to(flags, (*x.dims[:-1], width)), (*shape[:2], width))
        count = K.sum(flags, 1)
        if self.mode == "max":
            return K.where(count, K.max(K.where(flags, cells, -math.inf), 1), 0)
        if self.mode == "last":
            return K.sum(K.where(flags & K.equal(K.cumsum(flags, 1), count[:, None]), cells, 0), 1)
        return K.sum(K.where(flags, cells, 0), 1) / K.cast(K.maximum(count, 1), cells.dtype)

    def output_mask(self, mask: Any) -> None:
        return None


def _check_rank(layer: Layer, shape: Shape) -> None:
    if len(shape) < 3:
        raise ValueError(
            f"{type(layer).__name__} takes (batch, *space, channels), got shape {shape}. "
            "Add a channel axis with x[..., None]."
        )


def _flags(mask: Any) -> Tensor:
    flags = as_tensor(mask)
    if flags.ndim != 2:
        raise ValueError(f"Conv and Pool take a mask (batch, time), got shape {flags.shape}")
    return K.cast(flags, "bool")


def _first_valid(flags: Tensor) -> Tensor:
    return K.argmax(K.cast(flags, "int32"), 1)


def _padded_by_row(name: str, x: Tensor, flags: Tensor, window: Window, fill: float = 0) -> Tensor:
    """`x`, whose padding holds `fill`, so that `window` finds each row as if it were alone.

    The window is then to slide with no padding of its own.
    """
    x, time, stride = window.fitted(name, x, 1), x.dims[1], window.stride
    if stride == 1:
        return extend(x, 1, *window.padding(time), (fill, fill))
    # Where strided windows fall depends on where a row starts and, with "same", on its length.
    first, margin = _first_valid(flags), window.span - 1
    before: Any = margin if window.pad == "causal" else 0
    if window.pad == "same":
        last = K.max(K.where(flags, K.arange(time), 0), 1)
        before = K.maximum(margin - (last - first) % stride, 0) // 2
    count = window.count(time)
    positions = K.arange((count - 1) * stride + window.span)
    extended = extend(x, 1, margin, margin + stride, (fill, fill))
    starts = first % stride + margin - before
    return GATHER(extended, positions + starts[:, None], batch=1)


def _advanced(mask: Tensor, shift: Tensor, limit: int) -> Tensor:
    """`mask[row, t + shift[row]]`, and zero past the end, for a shift from 0 to below `limit`."""
    for places in (2**bit for bit in range((limit - 1).bit_length())):
        ahead = narrow(extend(mask, 1, 0, places, (0, 0)), 1, places, mask.dims[1])
        mask = K.where((shift // places % 2)[:, None], ahead, mask)
    return mask


def _entries(mask: Any) -> Tensor:
    """`mask` as a tensor. An array with no weights in it gives booleans, which can index."""
    flags, known = _flags(mask), literal(as_tensor(mask))
    has_no_weights = known is not None and (known == known.astype(bool)).all()
    return flags if has_no_weights else as_tensor(mask)


@op
def _spread_outputs(mask: Any, window: Window) -> Tensor:
    """A step hands its entry to `stride` outputs, and with "valid" a row ends with its window."""
    spread = K.repeat(_entries(mask), window.stride, 1)
    overhang = window.span - window.stride if window.pad == "valid" else 0
    if overhang < 0:
        return intersection(Window(1 - overhang, 1, 1, "valid").taps("a mask", spread, 1))
    longer = extend(spread, 1, 0, overhang, (0, 0))
    *earlier, own = Window(1 + overhang, 1, 1, "causal").taps("a mask", longer, 1)
    for entry in reversed(earlier):
        own = K.where(own, own, entry)
    return own


@op
def _valid_outputs(mask: Any, window: Window) -> Tensor:
    """A "valid" output needs all of its window, and has its mean weight.

    Another has the entry of the cell that it stands for.
    """
    flags, mask, stride = _flags(mask), _entries(mask), window.stride
    if stride > 1:
        mask = _advanced(mask, _first_valid(flags) % stride, stride)
    if window.pad == "valid":
        return intersection(list(window.taps("a mask", mask, 1)))
    return mask[:, ::stride]
