"""Arithmetic, element by element."""

from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.arrays import as_dtype
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_tensor, broadcast_together, literal, op, promote, size_of
from odin.graph.primitives import elementwise as p
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.leaves import size_tensor
from odin.graph.tensor import Tensor


def apply(primitive: Primitive, *values: Any, at_least: str = "int") -> Tensor:
    """An element-wise primitive on `values`, after promoting and broadcasting them."""
    return primitive(*broadcast_together(primitive.name, *promote(*values, at_least=at_least)))


def _logical_on_booleans(numeric: Primitive, logical: Primitive, a: Any, b: Any) -> Tensor:
    a, b = promote(a, b)
    return apply(logical if a.dtype == "bool" else numeric, a, b, at_least="bool")


@op
def add(a: Any, b: Any) -> Tensor:
    """`a + b`."""
    return _logical_on_booleans(p.ADD, p.OR, a, b)


@op
def subtract(a: Any, b: Any) -> Tensor:
    """`a - b`."""
    return apply(p.SUBTRACT, a, b)


@op
def multiply(a: Any, b: Any) -> Tensor:
    """`a * b`."""
    return _logical_on_booleans(p.MULTIPLY, p.AND, a, b)


@op
def divide(a: Any, b: Any) -> Tensor:
    """`a / b`, always as floats."""
    return apply(p.DIVIDE, a, b, at_least="float")


def _may_trap(divisor: Tensor) -> bool:
    """Whether `divisor` is an integer that may be zero, on which the engines disagree."""
    value = literal(divisor)
    return divisor.dtype not in FLOATS and (value is None or not value.all())


def _is_nonzero(x: Tensor) -> Tensor:
    """1 where the integer `x` is not zero, else 0, in arithmetic that can also serve as a size."""
    unit = maximum(minimum(x, 1), -1)
    return unit * unit


@op
def floor_divide(a: Any, b: Any) -> Tensor:
    """`a // b`, rounded down. An integer divided by zero gives 0."""
    a, b = promote(a, b, at_least="int")
    if not _may_trap(b):
        return apply(p.FLOOR_DIVIDE, a, b)
    top, bottom = size_of(a, placeholders=False), size_of(b, placeholders=False)
    if top is not None and bottom is not None:
        return p.cast(size_tensor(sizes.floordiv(top, bottom)), a.dtype)
    nonzero = _is_nonzero(b)
    return apply(p.FLOOR_DIVIDE, a, b + (1 - nonzero)) * nonzero


@op
def mod(a: Any, b: Any) -> Tensor:
    """`a % b`, with the sign of `b`. An integer modulo zero gives 0."""
    a, b = promote(a, b, at_least="int")
    return apply(p.MOD, a, b + (1 - _is_nonzero(b)) if _may_trap(b) else b)


_NEGATIVE_POWER = "power: an integer cannot be raised to a negative integer; cast it to a float"


@op
def power(a: Any, b: Any) -> Tensor:
    """`a ** b`. An integer to a negative integer power raises."""
    a, b = promote(a, b, at_least="int")
    exponent = literal(b)
    if exponent is not None and exponent.ndim == 0:
        if exponent in (2, 3):
            return a * a if exponent == 2 else a * a * a
        if exponent == 0.5:
            return p.SQRT(a)
    if b.dtype not in FLOATS:
        if exponent is None:
            b = p.CHECK(maximum(b, 0), b >= 0, message=_NEGATIVE_POWER, size=0)
        elif (exponent < 0).any():
            raise ValueError(_NEGATIVE_POWER)
    return apply(p.POWER, a, b)


@op
def square(x: Any) -> Tensor:
    """`x * x`."""
    return power(as_tensor(x), 2)


@op
def maximum(a: Any, b: Any) -> Tensor:
    """The larger of `a` and `b`. NaN propagates, and a tie shares the gradient equally."""
    return _logical_on_booleans(p.MAXIMUM, p.OR, a, b)


@op
def minimum(a: Any, b: Any) -> Tensor:
    """The smaller of `a` and `b`. NaN propagates, and a tie shares the gradient equally."""
    return _logical_on_booleans(p.MINIMUM, p.AND, a, b)


@op
def abs(x: Any) -> Tensor:
    """`|x|`. Its gradient at 0 is 0."""
    x = as_tensor(x)
    return x if x.dtype == "bool" else p.ABS(x)


@op
def sign(x: Any) -> Tensor:
    """-1, 0 or 1; NaN for NaN."""
    return apply(p.SIGN, x)


@op
def stop_gradient(x: Any) -> Tensor:
    """`x`, treated as a constant by `gradients`."""
    return p.STOP_GRADIENT(as_tensor(x))


@op
def negative(x: Any) -> Tensor:
    """`-x`."""
    return apply(p.NEGATIVE, x)


@op
def cast(x: Any, dtype: Any) -> Tensor:
    """`x` as `dtype`. Floats become integers by dropping their fraction."""
    dtype = as_dtype(dtype)
    x = np.float64(x) if isinstance(x, float) else x  # or it would be rounded to `floatx` first
    return p.cast(as_tensor(x, dtype if dtype in FLOATS else None), dtype)
