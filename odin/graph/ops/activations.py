"""Rectifiers, and the softmax family, in forms that neither overflow nor lose their gradients."""

import math
from typing import Any

import numpy as np

from odin.graph.ops.arranging import drop_axes
from odin.graph.ops.coerce import as_axes, as_float, broadcast_together, op, promote
from odin.graph.ops.composite import composite
from odin.graph.ops.logic import isinf, where
from odin.graph.primitives import elementwise as p
from odin.graph.primitives.movement import filled
from odin.graph.primitives.reductions import MAX, SUM
from odin.graph.tensor import Tensor


@op
def relu(x: Any, alpha: Any = 0) -> Tensor:
    """`x` where it is positive, else `alpha * x`. NaN propagates; the gradient at 0 is `alpha`."""
    leaks = not isinstance(alpha, int | float) or alpha != 0
    x, alpha = promote(x, alpha, at_least="int")
    return where(x <= 0, alpha * x if leaks else 0, x)


@op
def softplus(x: Any) -> Tensor:
    """`log(1 + exp(x))`."""
    x = as_float(x)
    positive = x > 0
    # Selecting, unlike abs and maximum, keeps every derivative right at 0.
    return p.select(positive, x, 0) + p.LOG1P(p.EXP(p.select(positive, -x, x)))


@op
def log_sigmoid(x: Any) -> Tensor:
    """`log(sigmoid(x))`."""
    return -softplus(-as_float(x))


@composite
def mish(x: Any) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return x * p.TANH(softplus(x))


@op
def logaddexp(a: Any, b: Any) -> Tensor:
    """`log(exp(a) + exp(b))`. An operand of -inf gets a zero gradient."""
    a, b = broadcast_together("logaddexp", *promote(a, b, at_least="float"))
    high, low = p.select(a > b, a, b), p.select(a > b, b, a)
    gap = p.select(p.EQUAL(a, b) & isinf(a), 0, low - high)
    result = high + softplus(gap)
    return p.select(result <= -math.inf, -math.inf, result)


def _peak(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The largest element, made finite. Subtracting it changes no result, so it has no gradient."""
    limit = float(np.finfo(x.dtype).max)
    if 0 in (x.dims[axis] for axis in axes):
        return filled(0, SUM(x, axes=axes).dims, x.dtype)
    peak = MAX(p.STOP_GRADIENT(x), axes=axes)
    lowest, highest = (filled(bound, peak.dims, x.dtype) for bound in (-limit, limit))
    return p.MINIMUM(p.MAXIMUM(peak, lowest), highest)


def _one_for_zero(total: Tensor) -> Tensor:
    """A sum of exponentials is 0 only if every entry is -inf. With 1 there, no NaN arises."""
    return p.select(p.is_zero(total), 1, total)


@op
def softmax(x: Any, axis: Any = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`. An entry of -inf gives 0, even if all of them are."""
    x = as_float(x)
    axes = as_axes(axis, x.ndim, "softmax")
    weights = p.EXP(x - _peak(x, axes))
    return weights / _one_for_zero(SUM(weights, axes=axes))


@op
def log_softmax(x: Any, axis: Any = -1) -> Tensor:
    """`x - logsumexp(x)` along `axis`. An entry of -inf stays -inf."""
    x = as_float(x)
    axes = as_axes(axis, x.ndim, "log_softmax")
    shifted = x - _peak(x, axes)
    return shifted - p.LOG(_one_for_zero(SUM(p.EXP(shifted), axes=axes)))


@op
def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis` (all by default). Entries of -inf get a zero gradient."""
    x = as_float(x)
    axes = as_axes(axis, x.ndim, "logsumexp")
    if not axes:
        return x
    peak = _peak(x, axes)
    total = SUM(p.EXP(x - peak), axes=axes)
    result = p.select(p.is_zero(total), -math.inf, p.LOG(_one_for_zero(total)) + peak)
    return result if keepdims else drop_axes(result, axes)
