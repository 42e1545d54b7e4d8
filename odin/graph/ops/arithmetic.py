"""Arithmetic, element by element."""

from typing import Any

from odin.graph.arrays import as_dtype
from odin.graph.ops.coerce import as_tensor, broadcast_together, op, promote
from odin.graph.primitive import FLOATS, Primitive
from odin.graph.primitives import elementwise as p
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


@op
def negative(x: Any) -> Tensor:
    """`-x`."""
    return apply(p.NEGATIVE, x)


@op
def cast(x: Any, dtype: Any) -> Tensor:
    """`x` as `dtype`. Floats become integers by dropping their fraction."""
    dtype = as_dtype(dtype)
    return p.cast(as_tensor(x, dtype if dtype in FLOATS else None), dtype)
