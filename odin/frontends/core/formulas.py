"""Functions that other libraries have and `K` lacks, in forms that are right over their range."""

import math

from odin import backend as K
from odin.graph.dtypes import FLOATS
from odin.graph.tensor import Tensor

_LARGE = 2.0**27  # beside its square, 1 is lost in any float


def tan(x: Tensor) -> Tensor:
    """The tangent."""
    return K.sin(x) / K.cos(x)


def asin(x: Tensor) -> Tensor:
    """The inverse of the sine."""
    return K.arctan2(x, K.sqrt((1 - x) * (1 + x)))


def acos(x: Tensor) -> Tensor:
    """The inverse of the cosine."""
    return K.arctan2(K.sqrt((1 - x) * (1 + x)), x)


def _half_exponential(x: Tensor) -> Tensor:
    """`exp(x) / 2`, which may be finite where `exp(x)` is not."""
    root = K.exp(x / 2)
    return root / 2 * root


def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    is_small = abs(x) < 1
    small = K.where(is_small, x, 0)
    near_zero = (K.expm1(small) - K.expm1(-small)) / 2
    return K.where(is_small, near_zero, _half_exponential(x) - _half_exponential(-x))


def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return _half_exponential(x) + _half_exponential(-x)


def asinh(x: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    size = K.where(x < 0, -x, x)
    near = K.clip(size, None, _LARGE)
    y = K.log1p(near + near * near / (1 + K.sqrt(1 + near * near))) + _beyond_large(size)
    return K.where(x < 0, -y, y)


def acosh(x: Tensor) -> Tensor:
    """The inverse of `cosh`."""
    over = K.clip(x, None, _LARGE) - 1
    return K.log1p(over + K.sqrt(over) * K.sqrt(over + 2)) + _beyond_large(x)


def _beyond_large(x: Tensor) -> Tensor:
    """What a function that grows as the logarithm gains from `_LARGE` on."""
    return K.log(K.where(x > _LARGE, x / _LARGE, 1))


def atanh(x: Tensor) -> Tensor:
    """The inverse of `tanh`."""
    return (K.log1p(x) - K.log1p(-x)) / 2


def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`. Where that cancels, from 2 on, it is a continued fraction."""
    tail = K.clip(x, 2, 30)
    square = tail * tail
    depth = 4 if x.dtype == "float32" else 28
    below = square + (2 * depth + 0.5)
    for n in range(depth, 0, -1):
        below = square + (2 * n - 1.5) - n * (n - 0.5) / below
    return K.where(x > 2, K.exp(-square) * tail / (math.sqrt(math.pi) * below), 1 - K.erf(x))


def fmod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of `a`, as in C."""
    if a.dtype not in FLOATS:
        rest = a % b
        return K.where(K.not_equal(rest, 0) & ((a < 0) ^ (b < 0)), rest - b, rest)
    is_negative = a < 0
    rest = K.where(is_negative, -a, a) % abs(b)
    return K.where(is_negative, -rest, rest)
