"""Linear algebra."""

import math
import numbers
from typing import Any

from odin.graph.ops import reductions
from odin.graph.ops.arranging import drop_axes
from odin.graph.ops.coerce import as_axes, as_float, op
from odin.graph.primitives.elementwise import cast, is_zero, select
from odin.graph.tensor import Tensor


@op
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The norm of vectors (one axis) or matrices (two), as `np.linalg.norm` gives it.

    By default it is the root of the sum of all squares. Its gradient at zero is zero. `ord` is any
    number for vectors, and "fro", 1, -1, inf or -inf for matrices.
    """
    x = as_float(x)
    axes = as_axes(axis, x.ndim, "norm")
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError(f"norm: give axis= one axis or two of shape {x.shape}, not {len(axes)}")
    is_matrix = len(axes) == 2
    if ord is None or (is_matrix and ord == "fro"):
        result = _vector_norm(x, 2, axes)
    elif is_matrix and ord in (1, -1, math.inf, -math.inf):
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        result = _vector_norm(_vector_norm(x, 1, summed), ord * math.inf, compared)
    elif not is_matrix and isinstance(ord, numbers.Real):
        result = _vector_norm(x, float(ord), axes)
    else:
        valid = '"fro", 1, -1, inf or -inf for matrices' if is_matrix else "a number for vectors"
        raise ValueError(f"norm: ord must be None or {valid}, got {ord!r}")
    return result if keepdims else drop_axes(result, axes)


def _vector_norm(x: Tensor, order: float, axes: Any) -> Tensor:
    if math.isinf(order):
        return (reductions.max if order > 0 else reductions.min)(abs(x), axes, keepdims=True)
    if order in (0, 1):
        return reductions.sum(abs(x) if order else cast(~is_zero(x), x.dtype), axes, keepdims=True)
    terms = x * x if order == 2 else _power(abs(x), order)
    return _power(reductions.sum(terms, axes, keepdims=True), 1 / order)


def _power(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent`, whose gradient at zero is zero."""
    zero = is_zero(x)
    return select(zero, 0 if exponent > 0 else math.inf, select(zero, 1, x) ** exponent)
