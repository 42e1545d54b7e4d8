"""The TensorFlow engine's rules for convolution and its two adjoints."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from odin.graph import sizes
from odin.graph.long_sums import CONVOLUTION_PIECE
from odin.graph.passes.rewrite import rule
from odin.graph.primitives.convolution import CONV, CONV_FILTERS, CONVOLUTIONS, is_padded, parts
from odin.graph.primitives.movement import reshape
from odin.graph.tensor import Tensor


def covers(node: Tensor) -> bool:
    """Whether TensorFlow has this convolution or adjoint on a CPU."""
    x, w, y = parts(node)
    strides, is_dilated = node.attrs["strides"], max(node.attrs["dilation"]) > 1
    if not all((*w.shape, x.shape[-1], y.shape[-1])) or 0 in y.shape:  # free channels, or empty
        return False
    if is_padded(node) and not _is_same(node):
        return False
    if node.attrs["groups"] > 1:  # only depthwise
        return w.shape[-2] == 1 and len(strides) < 3 and len({*strides}) == 1 and not is_dilated
    if is_dilated:  # the adjoints have it only with oneDNN, and only in float32
        return node.op is CONV and len(strides) < 3
    return len(strides) <= 3


def _is_same(node: Tensor) -> bool:
    """Whether the ops can pad, as "SAME". That spares a copy, and the products with zeros."""
    _, w, y = parts(node)
    attrs, size = node.attrs, w.dims[:-2]
    positions = sizes.product(y.dims[-len(size) - 1 : -1])
    is_one_piece = isinstance(positions, int) and positions <= CONVOLUTION_PIECE
    return (
        (node.op is not CONV_FILTERS or is_one_piece)
        and {*attrs["strides"], *attrs["dilation"]} == {1}
        and attrs["before"] == tuple((n - 1) // 2 for n in size)
        and attrs["after"] == tuple(n // 2 for n in size)
    )


@rule(*CONVOLUTIONS)
def of_images(node: Tensor) -> Tensor | None:
    """TensorFlow's ops take one axis of rows, and two or three of space."""
    (x, w, y), attrs = parts(node), dict(node.attrs)
    rank = len(attrs["dims"])
    if rank > 1 and x.ndim == rank + 2:
        return None
    added = (1,) if rank == 1 else ()
    if added:  # depthwise ops need equal strides, which do no harm on an added axis
        first = {"strides": attrs["strides"][0], "dilation": 1, "before": 0, "after": 0, "dims": 1}
        attrs |= {key: (value, *attrs[key]) for key, value in first.items()}

    def as_images(part: Tensor) -> Tensor:
        rows, image = part.dims[: -rank - 1], part.dims[-rank - 1 :]
        return reshape(part, (sizes.product(rows), *added, *image))

    operands = [as_images(x), reshape(w, added + w.dims), as_images(y)]
    del operands[CONVOLUTIONS.index(node.op)]
    return reshape(node.op(*operands, **attrs), node.dims)


def _ints(dims: Sequence[Any]) -> list[Any]:
    return [size if isinstance(size, int) else tf.cast(size, tf.int32) for size in dims]


def _shape(x: Any) -> list[Any]:
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def _filters_shape(dims: Sequence[Any], groups: int) -> list[Any]:
    """Depthwise ops have an axis for the groups, and one for the outputs of each."""
    return [*dims] if groups == 1 else [*dims[:-2], groups, dims[-1] // groups]


def _run(suffix: str, attrs: dict[str, Any], **inputs: Any) -> Any:
    rank = len(attrs["strides"])
    name = "DepthwiseConv2dNative" if attrs["groups"] > 1 else f"Conv{rank}D"
    version = "V2" if suffix and rank == 3 else ""
    return getattr(tf.raw_ops, name + suffix + version)(
        **inputs,
        strides=[1, *attrs["strides"], 1],
        dilations=[1, *attrs["dilation"], 1],
        padding="SAME" if any(attrs["after"]) else "VALID",
    )


def _unless_empty(y_shape: Sequence[Any], compute: Any, shape: Sequence[Any], dtype: Any) -> Any:
    """The ops fail for a convolution whose output is empty."""
    return tf.cond(tf.reduce_min(y_shape) > 0, compute, lambda: tf.zeros(shape, dtype))


def output(x: Any, w: Any, *, dims: Sequence[Any], **attrs: Any) -> Any:
    """The rule of `CONV`."""
    shape = [_shape(x)[0], *_ints(dims), w.shape[-1]]
    w = tf.reshape(w, _filters_shape(w.shape, attrs["groups"]))
    return _unless_empty(shape, lambda: _run("", attrs, input=x, filter=w), shape, w.dtype)


def to_input(w: Any, y: Any, *, dims: Sequence[Any], **attrs: Any) -> Any:
    """The rule of `CONV_INPUT`."""
    shape = [_shape(y)[0], *_ints(dims), w.shape[-2] * attrs["groups"]]
    w = tf.reshape(w, _filters_shape(w.shape, attrs["groups"]))
    inputs = {"input_sizes": shape, "filter": w, "out_backprop": y}
    return _unless_empty(_shape(y), lambda: _run("BackpropInput", attrs, **inputs), shape, w.dtype)


def to_filters(x: Any, y: Any, *, dims: Sequence[int], **attrs: Any) -> Any:
    """The rule of `CONV_FILTERS`. It adds in float64 the sums of pieces: a few rows, or lines."""
    shape = [*dims, x.shape[-1] // attrs["groups"], y.shape[-1]]
    axis = 2 if dims[0] == y.shape[1] == 1 else 1  # the one that is cut into lines
    batch, (count, *line, _) = _shape(y)[0], _shape(y)[axis:]
    lines = tf.maximum(CONVOLUTION_PIECE // tf.maximum(math.prod(line), 1), 1)
    rows = tf.maximum(lines // tf.maximum(count, 1), 1)
    per_row, stride = (count + lines - 1) // lines, attrs["strides"][axis - 1]
    span = (dims[axis - 1] - 1) * attrs["dilation"][axis - 1] + 1

    def add_piece(i: Any, total: Any) -> tuple[Any, Any]:
        row, first = i // per_row * rows, i % per_row * lines
        last, kept = first + lines - 1, (slice(row, row + rows), *[slice(None)] * (axis - 1))
        piece = _run(
            "BackpropFilter",
            attrs,
            input=x[*kept, first * stride : last * stride + span],
            filter_sizes=_filters_shape(shape, attrs["groups"]),
            out_backprop=y[*kept, first : last + 1],
        )
        return i + 1, total + tf.cast(tf.reshape(piece, shape), tf.float64)

    pieces = (batch + rows - 1) // rows * per_row * tf.minimum(math.prod(line), 1)
    _, total = tf.while_loop(lambda i, _: i < pieces, add_piece, (0, tf.zeros(shape, tf.float64)))
    return tf.cast(total, x.dtype)
