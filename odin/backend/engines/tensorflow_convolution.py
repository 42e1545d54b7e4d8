"""The TensorFlow engine's rules for convolution and its two adjoints."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from odin.graph.long_sums import CONVOLUTION_PIECE
from odin.graph.primitives.convolution import CONV, parts
from odin.graph.tensor import Tensor


def covers(node: Tensor) -> bool:
    """Whether TensorFlow has this convolution or adjoint on a CPU."""
    x, w, y = parts(node)
    strides, is_dilated = node.attrs["strides"], max(node.attrs["dilation"]) > 1
    if not all((*w.shape, x.shape[-1], y.shape[-1])) or 0 in y.shape:  # free channels, or empty
        return False
    if node.attrs["groups"] > 1:  # only depthwise
        return w.shape[-2] == 1 and len(strides) < 3 and len({*strides}) == 1 and not is_dilated
    if is_dilated:  # the adjoints have it only with oneDNN, and only in float32
        return node.op is CONV and len(strides) < 3
    return len(strides) <= 3


def _ints(sizes: Sequence[Any]) -> list[Any]:
    return [size if isinstance(size, int) else tf.cast(size, tf.int32) for size in sizes]


def _shape(x: Any) -> list[Any]:
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


class _Ops:
    """TensorFlow's ops, which take one axis of rows and two or three of space."""

    def __init__(self, strides: Any, dilation: Any, groups: int, before: Any, after: Any) -> None:
        self.rank, self.groups = len(strides), groups
        self.added = [1] if self.rank == 1 else []
        self.name = "DepthwiseConv2dNative" if groups > 1 else f"Conv{max(self.rank, 2)}D"
        # Depthwise ops need equal strides, which do no harm on an added axis.
        self.strides = [1, *strides[: len(self.added)], *strides, 1]
        self.dilations = [1, *self.added, *dilation, 1]
        self.padding = "VALID"
        self.before, self.after = (
            [0, *[0] * len(self.added), *_ints(x), 0] for x in (before, after)
        )

    def let_pad(self, size: Sequence[int]) -> None:
        """Leave "same" zeros to the ops, which spares a copy and the products with them."""
        widths, size = self.before + self.after, [1, *self.added, *size, 1]
        fits = {*self.strides, *self.dilations} == {1} and all(isinstance(n, int) for n in widths)
        if fits and widths == [(n - 1) // 2 for n in size] + [n // 2 for n in size]:
            self.padding, self.before, self.after = "SAME", [0] * len(size), [0] * len(size)

    def merged(self, dims: Sequence[Any]) -> list[Any]:
        return [math.prod(dims[: -self.rank - 1]), *self.added, *dims[-self.rank - 1 :]]

    def filters(self, dims: Sequence[Any]) -> list[Any]:
        last = dims[-2:] if self.groups == 1 else [self.groups, dims[-1] // self.groups]
        return [*self.added, *dims[:-2], *last]

    def padded(self, x: Any) -> Any:
        widths = [list(pair) for pair in zip(self.before, self.after, strict=True)]
        return tf.pad(tf.reshape(x, self.merged(_shape(x))), widths)

    def run(self, suffix: str, **inputs: Any) -> Any:
        version = "V2" if suffix and self.rank == 3 else ""
        op = getattr(tf.raw_ops, self.name + suffix + version)
        return op(**inputs, strides=self.strides, dilations=self.dilations, padding=self.padding)


def _unless_empty(x: Any, compute: Any, shape: Sequence[Any]) -> Any:
    return tf.cond(tf.size(x, tf.int64) > 0, compute, lambda: tf.zeros(shape, x.dtype))


def output(x: Any, w: Any, *, dims: Sequence[Any], **attrs: Any) -> Any:
    """The rule of `CONV`."""
    ops = _Ops(**attrs)
    ops.let_pad(w.shape[:-2])
    shape = [*_shape(x)[: -ops.rank - 1], *_ints(dims), w.shape[-1]]
    inputs = {"input": ops.padded(x), "filter": tf.reshape(w, ops.filters(w.shape))}
    return _unless_empty(x, lambda: tf.reshape(ops.run("", **inputs), shape), shape)


def to_input(w: Any, y: Any, *, dims: Sequence[Any], **attrs: Any) -> Any:
    """The rule of `CONV_INPUT`."""
    ops = _Ops(**attrs)
    ops.let_pad(w.shape[:-2])
    shape = [*_shape(y)[: -ops.rank - 1], *_ints(dims), w.shape[-2] * ops.groups]

    def compute() -> Any:
        padded = ops.run(
            "BackpropInput",
            input_sizes=[*map(sum, zip(ops.merged(shape), ops.before, ops.after, strict=True))],
            filter=tf.reshape(w, ops.filters(w.shape)),
            out_backprop=tf.reshape(y, ops.merged(_shape(y))),
        )
        return tf.reshape(tf.slice(padded, ops.before, ops.merged(shape)), shape)

    return _unless_empty(y, compute, shape)


def to_filters(x: Any, y: Any, *, dims: Sequence[int], **attrs: Any) -> Any:
    """The rule of `CONV_FILTERS`. It adds in float64 the sums of pieces: a few rows, or lines."""
    ops = _Ops(**attrs)
    positions = y.shape[-ops.rank - 1 : -1].num_elements()
    if positions is not None and positions <= CONVOLUTION_PIECE:  # no piece cuts a row
        ops.let_pad(dims)
    shape = [*dims, x.shape[-1] // ops.groups, y.shape[-1]]
    x, y, axis = ops.padded(x), tf.reshape(y, ops.merged(_shape(y))), 1 + len(ops.added)
    batch, (count, *line, _) = _shape(y)[0], _shape(y)[axis:]
    lines = tf.maximum(CONVOLUTION_PIECE // tf.maximum(math.prod(line), 1), 1)
    rows = tf.maximum(lines // tf.maximum(count, 1), 1)
    per_row, stride = (count + lines - 1) // lines, ops.strides[axis]
    span = (dims[0] - 1) * ops.dilations[axis] + 1

    def add_piece(i: Any, total: Any) -> tuple[Any, Any]:
        row, first = i // per_row * rows, i % per_row * lines
        last, kept = first + lines - 1, (slice(row, row + rows), *[slice(None)] * len(ops.added))
        piece = ops.run(
            "BackpropFilter",
            input=x[*kept, first * stride : last * stride + span],
            filter_sizes=ops.filters(shape),
            out_backprop=y[*kept, first : last + 1],
        )
        return i + 1, total + tf.cast(tf.reshape(piece, shape), tf.float64)

    pieces = (batch + rows - 1) // rows * per_row * tf.minimum(math.prod(line), 1)
    _, total = tf.while_loop(lambda i, _: i < pieces, add_piece, (0, tf.zeros(shape, tf.float64)))
    return tf.cast(total, x.dtype)
