"""Activations, normalisation and resizing."""

import functools
from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array

from odin.frontends.tensorflow.registry import op, table
from odin.graph.long_sums import widest

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _per_channel(values: Array, x: Array, data_format: str) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2)) if data_format[1] == "C" else values


@op("BiasAdd")
def bias_add(x: Array, bias: Array, *, data_format: Literal["NHWC", "NCHW"]) -> Array:
    return x + _per_channel(bias, x, data_format)


@op("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return np.where(x > 0, x, x * alpha)


@op("Sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _row_sums(x: Array) -> Array:
    return x.sum(-1, widest(x.dtype), keepdims=True).astype(x.dtype)


@op("Softmax")
def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return weights / _row_sums(weights)


@op("LogSoftmax")
def log_softmax(x: Array) -> Array:
    x = x - x.max(-1, keepdims=True, initial=-np.inf)
    return x - np.log(_row_sums(np.exp(x)))


@op("FusedBatchNorm", "FusedBatchNormV2")
def batch_norm(
    *inputs: Array,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"],
    is_training: bool,
) -> list[Array]:
    """The result, the new running mean and variance, and the mean and variance that were used."""
    x, scale, offset, mean, variance = inputs
    running = [mean, variance]
    if is_training:
        channel = 1 if data_format[1] == "C" else x.ndim - 1
        cells = np.moveaxis(x, channel, -1).reshape(-1, len(scale)).astype(np.float64)
        mean, variance = cells.mean(0), cells.var(0)
        seen = [mean, variance * len(cells) / max(len(cells) - 1, 1)]
        rate = exponential_avg_factor
        running = [
            b if rate == 1 else a + rate * (b - a) for a, b in zip(running, seen, strict=True)
        ]
    gain = scale / np.sqrt(variance + epsilon)
    centre, gain, offset = (_per_channel(v, x, data_format) for v in (mean, gain, offset))
    return [(x - centre) * gain + offset, *running, mean, variance]


@op("FusedBatchNormV3")
@functools.wraps(batch_norm)  # which gives it the same attributes
def batch_norm_with_workspace(*inputs: Array, **attrs: Any) -> list[Array]:
    return [*batch_norm(*inputs, **attrs), np.zeros(())]


def _scale(old: int, new: int, align_corners: bool) -> np.float32:
    """In float32 as in TensorFlow, since rounding decides which pixel is nearest."""
    corner = int(align_corners and new > 1)
    return np.float32(old - corner) / np.float32(new - corner)


@op("ResizeNearestNeighbor")
def resize_nearest(
    x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    for axis, new in enumerate(size.tolist(), 1):
        position = np.arange(new, dtype=np.float32) + 0.5 * half_pixel_centers
        position = position * _scale(x.shape[axis], new, align_corners) + 0.5 * align_corners
        x = x.take(position.astype(int), axis, mode="clip")
    return x


@op("ResizeBilinear")
def resize_bilinear(
    x: Array, size: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    x, half = x.astype(np.float32), 0.5 * half_pixel_centers
    for axis, new in enumerate(size.tolist(), 1):
        scale = _scale(x.shape[axis], new, align_corners)
        position = (np.arange(new, dtype=np.float32) + half) * scale - half
        low, high = (
            x.take(f(position).astype(int), axis, mode="clip") for f in (np.floor, np.ceil)
        )
        x = low + (high - low) * (position % 1).reshape(-1, *[1] * (3 - axis))
    return x


table(
    {
        "Relu": lambda x: np.maximum(x, 0),
        "Relu6": lambda x: np.clip(x, 0, 6),
        "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
        "Selu": lambda x: _SELU_SCALE * np.where(x < 0, _SELU_ALPHA * np.expm1(x), x),
        "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        "Softsign": lambda x: x / (1 + np.abs(x)),
    }
)
