"""Comparison, logic and selection."""

import math
from typing import Any

import numpy as np

from odin.graph.dtypes import FLOATS
from odin.graph.ops.arithmetic import apply
from odin.graph.ops.coerce import as_tensor, broadcast_together, literal, op, promote
from odin.graph.primitives import elementwise as p
from odin.graph.primitives.movement import filled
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
def greater(a: Any, b: Any) -> Tensor:
    """`a > b`."""
    return apply(p.LESS, b, a)


@op
def greater_equal(a: Any, b: Any) -> Tensor:
    """`a >= b`."""
    return apply(p.LESS_EQUAL, b, a)


@op
def equal(a: Any, b: Any) -> Tensor:
    """Where `a` and `b` have the same value. (`==` compares tensors by identity.)"""
    return apply(p.EQUAL, a, b, at_least="bool")


@op
def not_equal(a: Any, b: Any) -> Tensor:
    """Where `a` and `b` differ. NaN differs from everything."""
    return p.NOT(apply(p.EQUAL, a, b, at_least="bool"))


@op
def bitwise_and(a: Any, b: Any) -> Tensor:
    """`a & b`, on booleans or integers."""
    return apply(p.AND, a, b, at_least="bool")


@op
def bitwise_or(a: Any, b: Any) -> Tensor:
    """`a | b`, on booleans or integers."""
    return apply(p.OR, a, b, at_least="bool")


@op
def bitwise_xor(a: Any, b: Any) -> Tensor:
    """`a ^ b`, on booleans or integers."""
    return apply(p.XOR, a, b, at_least="bool")


@op
def invert(x: Any) -> Tensor:
    """`~x`, on booleans or integers."""
    return apply(p.NOT, x, at_least="bool")


def truth(x: Any) -> Tensor:
    """Where `x` is not zero."""
    return p.cast(as_tensor(x), "bool")


@op
def logical_and(a: Any, b: Any) -> Tensor:
    """Where neither `a` nor `b` is zero."""
    return truth(a) & truth(b)


@op
def logical_or(a: Any, b: Any) -> Tensor:
    """Where `a` or `b` is not zero."""
    return truth(a) | truth(b)


@op
def logical_xor(a: Any, b: Any) -> Tensor:
    """Where exactly one of `a` and `b` is zero."""
    return truth(a) ^ truth(b)


@op
def logical_not(x: Any) -> Tensor:
    """Where `x` is zero."""
    return ~truth(x)


@op
def isnan(x: Any) -> Tensor:
    """Where `x` is NaN."""
    x = as_tensor(x)
    return not_equal(x, x)


@op
def isinf(x: Any) -> Tensor:
    """Where `x` is infinite, of either sign."""
    x = as_tensor(x)
    return equal(p.ABS(x), math.inf) if x.dtype in FLOATS else filled(False, x.dims, "bool")


@op
def isfinite(x: Any) -> Tensor:
    """Where `x` is neither NaN nor infinite."""
    x = as_tensor(x)
    return p.ABS(x) < math.inf if x.dtype in FLOATS else filled(True, x.dims, "bool")


@op
def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where `condition` is not zero, else `b`. It selects, so a NaN not chosen is dropped."""
    return p.WHERE(*broadcast_together("where", truth(condition), *promote(a, b)))


@op
def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """`x` held within `[min, max]`; a bound of None is open. NaN propagates.

    At a bound the whole gradient goes to `x`.
    """
    given = [
        (bound, beyond) for bound, beyond in ((min, less), (max, greater)) if bound is not None
    ]
    x, *bounds = promote(x, *(bound for bound, _ in given), at_least="int")
    for bound, (_, beyond) in zip(bounds, given, strict=True):
        replaced, value = beyond(x, bound), literal(bound)
        if x.dtype in FLOATS and (value is None or np.isnan(value).any()):
            replaced = replaced | isnan(bound)
        x = where(replaced, bound, x)
    return x
