"""Rules for the ops that work element by element."""

import math
from typing import Any

import numpy as np
import torch

from odin import backend as K
from odin.frontends.core import formulas
from odin.frontends.torch.aten.rules import Check, Rule, scaled, table
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_float, promote
from odin.graph.tensor import Tensor
from odin.nnet.activations import elu, gelu, silu

_FORMULAS = ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc")


def _stepwise(rule: Rule) -> Rule:
    """Its operands get a gradient of zeros. With none at all, an optimizer would skip them."""

    def linked(*args: Any, **options: Any) -> Tensor:
        y = rule(*args, **options)
        for x in args:
            if isinstance(x, Tensor) and x.dtype in FLOATS:
                y = K.where(False, x, y)
        return y

    return linked


def _trunc(x: Tensor) -> Tensor:
    return K.where(x < 0, K.ceil(x), K.floor(x))


def _are_integers(a: Any, b: Any) -> bool:
    return promote(a, b)[0].dtype not in FLOATS


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return K.divide(a, b)
    if rounding_mode == "floor":
        return _stepwise(K.floor_divide)(a, b)
    if not _are_integers(a, b):
        return _stepwise(lambda a, b: _trunc(K.divide(a, b)))(a, b)
    down = K.floor_divide(a, b)
    return K.where((down < 0) & K.not_equal(K.mod(a, b), 0), down + 1, down)


def _by_zero(a: Any, b: Any, rounding_mode: str | None = "floor") -> Check | None:
    if rounding_mode is None or not isinstance(b, Tensor) or not _are_integers(a, b):
        return None
    return K.equal(b, 0), RuntimeError, "an integer is divided by zero"


def _power(a: Any, b: Any) -> Tensor:
    """An integer to a negative power is 0, unless it is 1 or -1."""
    if not _are_integers(a, b) or not isinstance(b, Tensor):
        return K.power(a, b)
    return K.where((b < 0) & K.not_equal(abs(a), 1), 0, K.power(a, K.where(b < 0, b % 2, b)))


def _lerp(a: Tensor, b: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that a weight of 1 gives just `b`."""
    if not isinstance(weight, Tensor):
        return a + weight * (b - a) if abs(weight) < 0.5 else b + (weight - 1) * (b - a)
    is_near_a = abs(weight) < 0.5
    return K.where(is_near_a, a, b) + K.where(is_near_a, weight, weight - 1) * (b - a)


def _logarithm(base: int) -> Rule:
    """The nearest whole power is taken out first, so that a power of `base` is exact."""

    def rule(x: Tensor) -> Tensor:
        x = as_float(x)
        limit = int(-math.log(np.finfo(x.dtype).smallest_normal, base))
        whole = K.clip(K.round(K.stop_gradient(K.log(x)) / math.log(base)), -limit, limit)
        whole = K.where(K.isnan(whole), 0, whole)
        return whole + K.log(x / K.power(base, whole)) / math.log(base)

    return rule


def _sign(x: Tensor) -> Tensor:
    return K.where(K.isnan(x), 0, K.sign(x))


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """At a bound `x` has the whole gradient in 2.13. Later it has half, or none at a number."""
    y = x if low is None else K.maximum(x, low)
    y = y if high is None else K.minimum(y, high)
    has_tensors = isinstance(low, Tensor) or isinstance(high, Tensor)
    has_both = low is not None and high is not None
    is_old = torch.__version__ < "2.14"
    if has_tensors and not is_old:
        if not has_both:
            return y
        return K.where(K.equal(low, high) & (x <= high), K.where(x < low, low, x), y)
    less = K.less_equal if is_old else K.less
    inside = (True if low is None else less(low, x)) & (True if high is None else less(x, high))
    y = K.where(inside, x, K.stop_gradient(y))
    if isinstance(low, Tensor):
        y = K.where((x < low) & (low < high) if has_both else x < low, low, y)
    if isinstance(high, Tensor):
        y = K.where((x > high) | (high < low) if has_both else x > high, _or_nan(high, y), y)
    return y


def _or_nan(x: Tensor, y: Tensor) -> Tensor:
    """`x`, with the NaNs of `y`."""
    return x + K.where(K.isnan(y), K.stop_gradient(y), 0)


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return K.where(x <= low, low, K.where(x >= high, high, x))


def _leaky_relu(x: Tensor, slope: Any = 0.01) -> Tensor:
    # An infinite `x` that is not scaled must not reach the gradient of the slope.
    negative = K.where(x > 0, 0, x) if isinstance(slope, Tensor) else x
    return K.where(x > 0, x, negative * slope)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return gelu(x)
    return 0.5 * x * (1 + K.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return K.where(x * beta > threshold, x, K.softplus(x * beta) / beta)


def _logit(x: Tensor, epsilon: float | None = None) -> Tensor:
    if epsilon is not None and epsilon >= 0:
        x = K.where(x < epsilon, epsilon, K.where(x > 1 - epsilon, 1 - epsilon, x))
    return K.log(x / (1 - x))


def _nan_to_num(x: Tensor, nan: Any = None, high: Any = None, low: Any = None) -> Tensor:
    largest = float(np.finfo(x.dtype).max)
    x = K.where(K.equal(x, math.inf), largest if high is None else high, x)
    x = K.where(K.equal(x, -math.inf), -largest if low is None else low, x)
    return K.where(K.isnan(x), nan or 0, x)


RULES = table(
    {
        "add": lambda a, b, alpha=1: a + scaled(b, alpha),
        "sub": lambda a, b, alpha=1: a - scaled(b, alpha),
        "rsub": lambda a, b, alpha=1: b - scaled(a, alpha),
        "mul": K.multiply,
        "div": _divide,
        "remainder": K.mod,
        "neg _neg_view": K.negative,
        "angle": _stepwise(lambda x: K.where(K.isnan(x), math.nan, (x < 0) * math.pi)),
        "pow": _power,
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / K.sqrt(x),
        "addcmul": lambda x, a, b, value=1: x + scaled(a * b, value),
        "addcdiv": lambda x, a, b, value=1: x + scaled(a / b, value),
        "lerp": _lerp,
        "exp2": lambda x: K.power(2, as_float(x)),
        "log2": _logarithm(2),
        "log10": _logarithm(10),
        **{name: getattr(formulas, name) for name in _FORMULAS},
        "logit": _logit,
        "sign sgn": _stepwise(_sign),
        "heaviside": lambda x, at_zero: K.where(K.equal(x, 0), at_zero, x > 0),
        "atan": K.arctan,
        "atan2": K.arctan2,
        "floor": _stepwise(K.floor),
        "ceil": _stepwise(K.ceil),
        "trunc": _stepwise(_trunc),
        "round": _stepwise(K.round),
        "nan_to_num": _nan_to_num,
        "clamp": _clamp,
        "clamp_min": _clamp,
        "clamp_max": lambda x, high: _clamp(x, None, high),
        "hardtanh": _hardtanh,
        "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
        "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
        "threshold": lambda x, level, value: K.where(x <= level, value, x),
        "leaky_relu _prelu_kernel": _leaky_relu,
        "elu": lambda x, alpha=1, scale=1, rate=1: scaled(
            K.where(x > 0, x, elu(scaled(x, rate), alpha)), scale
        ),
        "celu": lambda x, alpha=1: K.where(x > 0, x, alpha * K.expm1(K.clip(x, None, 0) / alpha)),
        "gelu": _gelu,
        "silu": silu,
        "mish": lambda x: x * K.tanh(K.softplus(x)),
        "softplus": _softplus,
        "log_sigmoid_forward": K.log_sigmoid,
        "softshrink": lambda x, width=0.5: x - K.clip(x, -width, width),
        "hardshrink": lambda x, width=0.5: K.where(abs(x) <= width, 0, x),
        "masked_fill": lambda x, mask, value: K.where(mask, value, x),
        "eq": K.equal,
        "ne": K.not_equal,
        "lt": K.less,
        "le": K.less_equal,
        "gt": K.greater,
        "ge": K.greater_equal,
        "bitwise_not": K.invert,
        "clone alias _to_copy": lambda x: x,
        "detach": K.stop_gradient,
    },
    "abs exp expm1 log log1p sqrt sin cos tanh sigmoid erf floor_divide maximum "
    "minimum relu where isnan isinf logical_and logical_or logical_xor logical_not bitwise_and "
    "bitwise_or bitwise_xor logaddexp",
)


FAILURES = table(
    {
        "div": lambda a, b, rounding_mode=None: _by_zero(a, b, rounding_mode),
        "floor_divide remainder": _by_zero,
    }
)
