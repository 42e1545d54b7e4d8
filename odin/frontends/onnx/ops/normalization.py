"""Ops that normalise. Their inputs are `(batch, channels, *space)`, but for the layer norm's."""

import functools
from typing import Any

from odin import backend as K
from odin.frontends.core.channels_first import taps
from odin.frontends.core.report import refuse_unless
from odin.frontends.core.weights import as_statistic
from odin.frontends.onnx.ops.reductions import lp_norm
from odin.frontends.onnx.ops.table import expect, own_dtype, rule
from odin.graph import sizes
from odin.graph.ops.coerce import as_axis, broadcast_operand
from odin.graph.ops.convolution import Window
from odin.graph.ops.tiling import extend
from odin.graph.primitives.movement import reshape
from odin.graph.tensor import Tensor


def _by_channel(values: Tensor, x: Tensor) -> Any:
    """One value for each channel of `x`, in a shape that broadcasts against it."""
    channels = x.dims[1] if x.ndim > 1 else 1
    return K.cast(reshape(values, (channels, *[1] * (x.ndim - 2))), x.dtype)


def _standardized(x: Tensor, axes: Any, epsilon: float) -> tuple[Any, Any, Any]:
    """`x` with mean 0 and variance 1 over `axes`; its mean; and one over its deviation."""
    mean = K.mean(x, axes, keepdims=True)
    centered = x - mean
    scale = 1 / K.sqrt(K.mean(centered * centered, axes, keepdims=True) + epsilon)
    return centered * scale, mean, scale


@rule("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    refuse_unless(spatial, "spatial=0 is not supported")
    statistics, updated = [as_statistic(mean), as_statistic(variance)], []
    if training_mode:
        axes = [axis for axis in range(x.ndim) if axis != 1]
        statistics = [K.mean(x, axes), K.var(x, axes)]
        for old, new in zip((mean, variance), statistics, strict=True):
            updated.append(old * momentum + K.cast(new, old.dtype) * (1 - momentum))
    scale, bias, mean, variance = (_by_channel(v, x) for v in (scale, bias, *statistics))
    return (x - mean) * (scale / K.sqrt(variance + epsilon)) + bias, *updated


@rule("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Any:
    y, _, _ = _standardized(x, range(2, x.ndim), epsilon)
    return y * _by_channel(scale, x) + _by_channel(bias, x)


@rule("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    batch, channels, *space = x.dims
    groups = reshape(x, (batch, num_groups, sizes.floordiv(channels, num_groups), *space))
    y, _, _ = _standardized(groups, range(2, groups.ndim), epsilon)
    return reshape(y, x.dims) * _by_channel(scale, x) + _by_channel(bias, x)


@rule("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    y, *statistics = _standardized(x, range(as_axis(axis, x.ndim), x.ndim), epsilon)
    y = y * broadcast_operand("LayerNormalization", scale, x.dims)
    y = y if bias is None else y + broadcast_operand("LayerNormalization", bias, x.dims)
    return y, *(K.cast(value, own_dtype(stash_type)) for value in statistics)


@rule("LpNormalization")
def _lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Any:
    expect(p in (1, 2), f"p must be 1 or 2, not {p}")
    norm = lp_norm(x, (as_axis(axis, x.ndim),), p)
    return x / K.where(K.equal(norm, 0), 1, norm)


@rule("LRN")
def _local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    expect(size > 0, f"its size is {size}")
    squares = extend(x * x, 1, (size - 1) // 2, size // 2, (0, 0))
    total = functools.reduce(K.add, taps(squares, 1, Window(size, 1, 1, "valid")))
    return x / (bias + alpha / size * total) ** beta
