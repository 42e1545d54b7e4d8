"""Mathematical functions, element by element. Integers and booleans become `floatx`."""

import operator
from typing import Any

from odin.graph.dtypes import FLOATS
from odin.graph.ops.arithmetic import apply
from odin.graph.ops.coerce import as_float, as_tensor, op
from odin.graph.primitives import elementwise as p
from odin.graph.primitives.definition import Primitive
from odin.graph.tensor import Tensor


@op
def exp(x: Any) -> Tensor:
    """`e ** x`."""
    return p.EXP(as_float(x))


@op
def expm1(x: Any) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return p.EXPM1(as_float(x))


@op
def log(x: Any) -> Tensor:
    """The natural logarithm."""
    return p.LOG(as_float(x))


@op
def log1p(x: Any) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return p.LOG1P(as_float(x))


@op
def sqrt(x: Any) -> Tensor:
    """The square root."""
    return p.SQRT(as_float(x))


@op
def sin(x: Any) -> Tensor:
    """The sine of `x`, in radians."""
    return p.SIN(as_float(x))


@op
def cos(x: Any) -> Tensor:
    """The cosine of `x`, in radians."""
    return p.COS(as_float(x))


@op
def arctan(x: Any) -> Tensor:
    """The inverse of the tangent, in radians."""
    return apply(p.ARCTAN2, as_float(x), 1)


@op
def arctan2(y: Any, x: Any) -> Tensor:
    """The angle of the point `(x, y)`, in `[-pi, pi]`. At the origin its gradient is 0."""
    return apply(p.ARCTAN2, y, x, at_least="float")


@op
def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    return p.TANH(as_float(x))


@op
def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return p.SIGMOID(as_float(x))


@op
def erf(x: Any) -> Tensor:
    """The Gauss error function."""
    return p.ERF(as_float(x))


def _whole(rounding: Primitive, x: Any) -> Tensor:
    x = as_tensor(x)
    return rounding(x) if x.dtype in FLOATS else x


@op
def floor(x: Any) -> Tensor:
    """`x` rounded down, in its own dtype."""
    return _whole(p.FLOOR, x)


@op
def ceil(x: Any) -> Tensor:
    """`x` rounded up, in its own dtype."""
    return _whole(p.CEIL, x)


@op
def round(x: Any, decimals: int = 0) -> Tensor:
    """`x` rounded to `decimals` places, in its own dtype. Halves go to the even neighbour."""
    x, scale = as_tensor(x), 10.0 ** abs(operator.index(decimals))
    if decimals < 0:
        wide = x if x.dtype in FLOATS else p.cast(x, "float64")
        return p.cast(p.ROUND(wide / scale) * scale, x.dtype)
    return p.ROUND(x * scale) / scale if decimals and x.dtype in FLOATS else _whole(p.ROUND, x)
