"""Comparison, logic and selection."""

from typing import Any

from odin.graph.ops.arithmetic import apply
from odin.graph.ops.coerce import as_tensor, broadcast_together, op, promote
from odin.graph.primitives import elementwise as p
from odin.graph.tensor import Tensor


@op
def less(a: Any, b: Any) -> Tensor:
    """`a < b`."""
    return apply(p.LESS, a, b)


@op
def less_equal(a: Any, b: Any) -> Tensor:
    """`a <= b`."""
    return apply(p.LESS_EQUAL, a, b)


@op
def bitwise_and(a: Any, b: Any) -> Tensor:
    """`a & b`, on booleans or integers."""
    return apply(p.AND, a, b, at_least="bool")


@op
def bitwise_or(a: Any, b: Any) -> Tensor:
    """`a | b`, on booleans or integers."""
    return apply(p.OR, a, b, at_least="bool")


@op
def invert(x: Any) -> Tensor:
    """`~x`, on booleans or integers."""
    return apply(p.NOT, x, at_least="bool")


@op
def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where `condition` is not zero, else `b`. It selects, so a NaN not chosen is dropped."""
    chosen = p.cast(as_tensor(condition), "bool")
    return p.WHERE(*broadcast_together("where", chosen, *promote(a, b)))
