"""Activations, normalisation and resizing."""

import functools
from typing import Any, Literal

import numpy as np

from odin import backend as K
from odin.frontends.tensorflow.ops.operands import library, sizes_in, through_graph
from odin.frontends.tensorflow.registry import op, op_and_rule, rule, table
from odin.graph.ops.gathering import gather
from odin.graph.primitives.leaves import size_tensor
from odin.graph.sizes import Dim, product
from odin.graph.tensor import Tensor

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _per_channel(values: Any, x: Any, data_format: str) -> Any:
    return values[..., *[None] * (x.ndim - 2)] if data_format[1] == "C" else values


@op_and_rule("BiasAdd")
def bias_add(x: Any, bias: Any, *, data_format: Literal["NHWC", "NCHW"]) -> Any:
    return x + _per_channel(bias, x, data_format)


@op_and_rule("LeakyRelu")
def leaky_relu(x: Any, *, alpha: float) -> Any:
    return library(x).where(x > 0, x, x * alpha)


@op_and_rule("Elu")
def elu(x: Any, alpha: float = 1) -> Any:
    xp = library(x)
    return xp.where(x < 0, alpha * xp.expm1(xp.minimum(x, 0)), x)


@op("Sigmoid")
def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _below_peak(x: Tensor) -> Tensor:
    """Unlike in `K.softmax`, a row whose largest entry is infinite becomes NaN."""
    return x if x.dims[-1] == 0 else x - K.max(K.stop_gradient(x), -1, keepdims=True)


@op_and_rule("Softmax")
@through_graph
def softmax(x: Tensor) -> Tensor:
    weights = K.exp(_below_peak(x))
    return weights / K.sum(weights, -1, keepdims=True)


@op_and_rule("LogSoftmax")
@through_graph
def log_softmax(x: Tensor) -> Tensor:
    x = _below_peak(x)
    return x - K.log(K.sum(K.exp(x), -1, keepdims=True))


@op_and_rule("FusedBatchNorm", "FusedBatchNormV2")
@through_graph
def batch_norm(
    *inputs: Tensor,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"],
    is_training: bool,
) -> list[Tensor]:
    """The result, the new running mean and variance, and the mean and variance that were used."""
    x, scale, offset, mean, variance = inputs
    running = [mean, variance]
    if is_training:
        channel = 1 if data_format[1] == "C" else x.ndim - 1
        axes = [axis for axis in range(x.ndim) if axis != channel]
        mean, variance = K.mean(x, axes), K.var(x, axes)
        count = K.cast(size_tensor(product(x.dims[axis] for axis in axes)), x.dtype)
        seen = [mean, variance * (count / K.maximum(count - 1, 1))]
        rate = exponential_avg_factor
        running = [
            b if rate == 1 else a + rate * (b - a) for a, b in zip(running, seen, strict=True)
        ]
    gain = scale / K.sqrt(variance + epsilon)
    centre, gain, offset = (_per_channel(v, x, data_format) for v in (mean, gain, offset))
    return [(x - centre) * gain + offset, *running, mean, variance]


@op_and_rule("FusedBatchNormV3")
@functools.wraps(batch_norm)  # which gives it the same attributes
def batch_norm_with_workspace(*inputs: Any, **attrs: Any) -> list[Any]:
    return [*batch_norm(*inputs, **attrs), np.zeros(())]


def _scale(old: Dim, new: Dim, align_corners: bool) -> Tensor:
    """In float32 as in TensorFlow, since rounding decides which pixel is nearest."""
    top, bottom = (K.cast(size_tensor(size), "float32") for size in (old, new))
    corner = K.cast(bottom > 1, "float32") * align_corners
    return (top - corner) / (bottom - corner)


def _pixels(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    last = size_tensor(x.dims[axis] - 1)
    return gather(x, K.clip(K.cast(positions, "int64"), 0, last), axis)


@op_and_rule("ResizeNearestNeighbor")
@through_graph
def resize_nearest(
    x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    for axis, new in enumerate(sizes_in(size), 1):
        position = K.arange(new, dtype="float32") + 0.5 * half_pixel_centers
        position = position * _scale(x.dims[axis], new, align_corners) + 0.5 * align_corners
        x = _pixels(x, position, axis)
    return x


@op_and_rule("ResizeBilinear")
@through_graph
def resize_bilinear(
    x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    x, half = K.cast(x, "float32"), 0.5 * half_pixel_centers
    for axis, new in enumerate(sizes_in(size), 1):
        scale = _scale(x.dims[axis], new, align_corners)
        position = (K.arange(new, dtype="float32") + half) * scale - half
        low, high = (_pixels(x, whole(position), axis) for whole in (K.floor, K.ceil))
        x = low + (high - low) * (position % 1)[..., *[None] * (3 - axis)]
    return x


table(op, {"Relu": lambda x: np.maximum(x, 0), "Relu6": lambda x: np.clip(x, 0, 6)})
table(
    rule,
    {
        "Relu": K.relu,
        "Relu6": lambda x: K.where(x >= 6, 6, K.relu(x)),
        "Sigmoid": K.sigmoid,
    },
)
table(
    op_and_rule,
    {
        "Selu": lambda x: _SELU_SCALE * elu(x, _SELU_ALPHA),
        "Softplus": lambda x: K.softplus(x),
        "Softsign": lambda x: x / (1 + abs(x)),
    },
)
