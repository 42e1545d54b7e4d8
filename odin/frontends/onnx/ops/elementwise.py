"""Ops that work element by element."""

import functools
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.core import formulas
from odin.frontends.core.folding import known, known_for_good
from odin.frontends.core.report import refuse_unless
from odin.frontends.core.weights import constant
from odin.frontends.onnx.ops.table import RULES, own_dtype, rule
from odin.graph.dtypes import FLOATS
from odin.graph.ops.arithmetic import apply
from odin.graph.primitives.elementwise import FLOOR_DIVIDE, MOD
from odin.graph.tensor import Tensor

_SAME_NAMES = "Abs Add Ceil Cos Equal Erf Exp Expm1 Floor Greater Less Log Log1p Mish Round Sigmoid"
_SAME_NAMES += " Sign Sin Softplus Sqrt Tanh Where"
RULES.update({name: getattr(K, name.lower()) for name in _SAME_NAMES.split()})
_FORMULAS = "Tan Asin Acos Sinh Cosh Asinh Acosh Atanh Erfc"
RULES.update({name: getattr(formulas, name.lower()) for name in _FORMULAS.split()})
RULES.update(
    Atan=K.arctan,
    Sub=K.subtract,
    Mul=K.multiply,
    Neg=K.negative,
    Reciprocal=lambda x: 1 / x,
    Max=lambda *xs: functools.reduce(K.maximum, xs),
    Min=lambda *xs: functools.reduce(K.minimum, xs),
    Sum=lambda *xs: functools.reduce(K.add, xs),
    Mean=lambda *xs: functools.reduce(K.add, xs) / len(xs),
    Clip=K.clip,
    GreaterOrEqual=K.greater_equal,
    LessOrEqual=K.less_equal,
    IsNaN=K.isnan,
    And=K.bitwise_and,
    Or=K.bitwise_or,
    Xor=K.bitwise_xor,
    Not=K.invert,
    BitwiseAnd=K.bitwise_and,
    BitwiseOr=K.bitwise_or,
    BitwiseXor=K.bitwise_xor,
    BitwiseNot=K.invert,
    Relu=lambda x: K.relu(x),
    PRelu=lambda x, slope: K.where(x < 0, slope * x, x),
    LeakyRelu=lambda x, alpha=0.01: K.where(x < 0, alpha * x, x),
    ThresholdedRelu=lambda x, alpha=1.0: K.where(x > alpha, x, 0),
    Elu=lambda x, alpha=1.0: _elu(x, alpha),
    Celu=lambda x, alpha=1.0: _elu(x, alpha, alpha),
    Selu=lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: gamma * _elu(x, alpha),
    HardSigmoid=lambda x, alpha=0.2, beta=0.5: K.clip(alpha * x + beta, 0, 1),
    Softsign=lambda x: x / (1 + abs(x)),
)


def _elu(x: Tensor, alpha: float, width: float = 1.0) -> Any:
    negative = K.where(x > 0, 0, x)  # or the exponential of a large `x` would reach the gradient
    return K.where(x > 0, x, alpha * K.expm1(negative / width))


@rule("Shrink")
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    refuse_unless(x.dtype in FLOATS, "it is supported only for floats")
    return K.where(x < -lambd, x + bias, K.where(x > lambd, x - bias, 0))


@rule("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return K.isinf(x) & K.where(x < 0, bool(detect_negative), bool(detect_positive))


def _floored(a: Tensor, b: Tensor) -> tuple[Any, Any, Any]:
    """`a // b` and `a % b` for integers, and where rounding towards zero gives other results."""
    if all(x.ndim <= 1 and known(x) is not None for x in (a, b)):  # sizes need no guard against 0
        quotient, rest = apply(FLOOR_DIVIDE, a, b), apply(MOD, a, b)
    else:
        quotient, rest = a // b, a % b
    return quotient, rest, K.not_equal(rest, 0) & ((a < 0) ^ (b < 0))


@rule("Div")
def divide(a: Tensor, b: Tensor) -> Any:
    """`a / b`. That of integers is rounded towards zero."""
    if a.dtype in FLOATS:
        return a / b
    quotient, _, differs = _floored(a, b)
    return quotient + K.cast(differs, a.dtype)


@rule("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Any:
    if a.dtype in FLOATS:
        return formulas.fmod(a, b) if fmod else a % b
    _, rest, differs = _floored(a, b)
    return K.where(differs, rest - b, rest) if fmod else rest


@rule("Pow")
def _power(x: Tensor, exponent: Tensor) -> Any:
    value = known_for_good(exponent) if exponent.shape == (1,) * exponent.ndim else None
    if value is not None and value.dtype != object:  # so that `x ** 2` is seen as a square
        x = K.reshape(x, (1,) * (exponent.ndim - x.ndim) + x.dims)
        dtype = x.dtype if x.dtype in FLOATS else exponent.dtype
        exponent = constant(value.reshape(()).astype(dtype))
    if x.dtype not in FLOATS and exponent.dtype in FLOATS:
        return K.cast(K.cast(x, "float64") ** exponent, x.dtype)
    return K.cast(x**exponent, x.dtype)


@rule("Cast")
def _cast(x: Tensor | np.ndarray, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """The other attributes are for dtypes of 8 bits. A stored array may have any number type."""
    dtype = own_dtype(to)
    if isinstance(x, Tensor):
        return K.cast(x, dtype)
    refuse_unless(x.dtype != object, "ODIN has no dtype string")
    return constant(x.astype(dtype))


@rule("Dropout")
def _dropout(x: Tensor, ratio: Any = 0.5, training_mode: Any = None, *, seed: int = 0) -> Any:
    switches = [known(y) for y in (ratio, training_mode) if isinstance(y, Tensor)]
    is_off = training_mode is None or any(y is not None and not y.any() for y in switches)
    refuse_unless(is_off, "its training_mode must be constant and false")
    return x, K.ones(x.dims, "bool")
