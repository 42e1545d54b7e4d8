"""Linear algebra, on the last two axes of a batch. A matrix that has no answer gives NaN."""

import math
import numbers
from typing import Any, NamedTuple

from odin.graph import sizes
from odin.graph.ops import reductions
from odin.graph.ops.arranging import drop_axes, expand_dims, restore
from odin.graph.ops.coerce import as_axes, as_float, broadcast_dims, op, promote
from odin.graph.ops.creation import eye
from odin.graph.ops.diagonals import diagonal
from odin.graph.primitives.elementwise import (
    LOG,
    SIGN,
    STOP_GRADIENT,
    cast,
    is_zero,
    require,
    select,
)
from odin.graph.primitives.linalg import CHOLESKY, LU, SOLVE, above_diagonal, masked
from odin.graph.primitives.movement import broadcast, narrow, reshape, swap, transpose
from odin.graph.requirements import Requirement
from odin.graph.tensor import Tensor


def _square(name: str, a: Tensor) -> Tensor:
    message = name + " takes square matrices, on the last two axes; got shape {}"
    if a.ndim < 2:
        raise ValueError(message.format(a.shape))
    a = require(a, Requirement(a.dims[-2], a.dims[-1], True, message, (a.dims,)))
    n = a.dims[-2] if isinstance(a.dims[-2], int) else a.dims[-1]
    return reshape(a, (*a.dims[:-2], n, n))


@op
def cholesky(a: Any) -> Tensor:
    """The lower triangular `l` with `l @ l.mT = a`; all NaN unless `a` is positive definite.

    It reads only the lower triangle, and takes `a` to be symmetric. So its gradient is symmetric.
    """
    return swap(CHOLESKY(swap(_square("cholesky", as_float(a)), -1, -2)), -1, -2)


@op
def solve(a: Any, b: Any) -> Tensor:
    """The `x` with `a @ x = b`; all NaN if `a` is singular.

    `b` is `(..., n, k)`, or one vector `(n,)`. Leading axes broadcast.
    """
    return _solve("solve", a, b, "general")


@op
def solve_triangular(a: Any, b: Any, lower: bool = False) -> Tensor:
    """`solve`, for the upper or the `lower` triangle of `a`. The other entries are not read."""
    return _solve("solve_triangular", a, b, "lower" if lower else "upper")


@op
def inv(a: Any) -> Tensor:
    """The inverse of `a`; all NaN if it is singular. `solve` is quicker and more accurate."""
    a = _square("inv", as_float(a))
    return _solve("inv", a, eye(a.dims[-1], dtype=a.dtype), "general")


def _solve(name: str, a: Any, b: Any, kind: str) -> Tensor:
    a, b = promote(a, b, at_least="float")
    a = _square(name, a)
    message = name + ": for matrices of shape {}, b must be ({},) or (..., {}, k); got shape {}"
    if not b.ndim:
        raise ValueError(message.format(a.shape, a.shape[-1], a.shape[-1], b.shape))
    n, shown = a.dims[-1], (a.dims, a.dims[-1], a.dims[-1], b.dims)
    message += ". For a batch of vectors, use b[..., None]."
    b = require(b, Requirement(n, b.dims[max(b.ndim - 2, 0)], True, message, shown))
    if b.ndim == 1:
        return drop_axes(_solve(name, a, expand_dims(b, 1), kind), [a.ndim - 1])
    if a.ndim == 2 < b.ndim:  # one system with many columns, so that `a` is factored once
        order = [b.ndim - 2, *range(b.ndim - 2), b.ndim - 1]
        b = transpose(b, order)
        x = SOLVE(a, reshape(b, (b.dims[0], sizes.product(b.dims[1:]))), kind=kind, unit=False)
        return restore(reshape(x, b.dims), order)
    leading = broadcast_dims(f"{name} (leading axes)", a.dims[:-2], b.dims[:-2])
    return SOLVE(*(broadcast(x, leading + x.dims[-2:]) for x in (a, b)), kind=kind, unit=False)


class SlogdetResult(NamedTuple):
    """The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


@op
def slogdet(a: Any) -> SlogdetResult:
    """The sign of the determinant, and the log of its magnitude; 0 and -inf if `a` is singular."""
    a = _square("slogdet", as_float(a))
    lu = LU(a)
    pivots, order = diagonal(lu, 0, -2, -1), narrow(lu, a.ndim - 2, a.dims[-1], 1)
    # Each pair of rows that pivoting has exchanged turns the sign.
    turns = masked(SIGN(order - swap(order, -1, -2)), above_diagonal(a) > 0, 1)
    sign = reductions.prod(turns, (-2, -1)) * reductions.prod(SIGN(pivots), -1)
    return SlogdetResult(STOP_GRADIENT(sign), reductions.sum(LOG(abs(pivots)), -1))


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
