"""Factors of square matrices, and linear systems, on the last two axes of a batch.

None of them raises. A matrix that has no answer gives NaN in every entry of its own result.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from odin.graph.dtypes import FLOATS
from odin.graph.primitives.definition import Primitive, Ties, Type, resized
from odin.graph.primitives.elementwise import cast, select
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.leaves import IOTA
from odin.graph.primitives.movement import broadcast, narrow, reshape, swap
from odin.graph.primitives.products import DOT, MATMUL
from odin.graph.requirements import ShapeRule
from odin.graph.tensor import Tensor

SMALL = 32  # up to this size, every engine eliminates as kernels do, and so meets the same zeros
_TRANSPOSED = {"lower": "upper", "upper": "lower", "general": "general"}


def above_diagonal(x: Tensor) -> Tensor:
    """For the last two axes of `x`, how far each entry lies above the diagonal."""
    height, width = dims = x.dims[-2:]
    rows = reshape(IOTA(size=height), (height, 1))
    return broadcast(IOTA(size=width), dims) - broadcast(rows, dims)


def masked(x: Tensor, keep: Tensor, otherwise: Tensor | float = 0) -> Tensor:
    """The entries of each matrix of `x` at which the one matrix `keep` is true."""
    return select(broadcast(keep, x.dims), x, otherwise)


def _transposed(x: Tensor) -> Tensor:
    return swap(x, -1, -2)


def _times(a: Tensor, b: Tensor) -> Tensor:
    return (MATMUL if a.ndim > 2 else DOT)(a, b)


def _infer_square(rule: ShapeRule, a: Tensor) -> Type:
    rule.check(a.ndim >= 2, f"shape {a.shape} holds no matrix")
    rule.same(a.dims[-2], a.dims[-1], "a matrix of {} rows and {} columns is not square")
    return a.dims, rule.dtype(FLOATS, a)


def _matrix_ties(node: Tensor) -> Ties:
    return [[*range(node.ndim - 2), None, None]]


def _by_matrix(function: Callable[..., Any], result: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    """Fill `result` matrix by matrix, with NaN where `function` finds no answer."""
    for i in np.ndindex(result.shape[:-2]):
        try:
            result[i] = function(*(x[i] for x in arrays))
        except np.linalg.LinAlgError:
            result[i] = np.nan
    return result


def or_nan(xp: Any, x: Any, good: Any) -> Any:
    """`x`, with NaN for each matrix whose vector of `good` is not all true. `xp` is like NumPy."""
    return xp.where(good.all(-1)[..., None, None], x, np.nan)


def _compute_cholesky(a: np.ndarray) -> Any:
    try:
        lower = np.linalg.cholesky(a.mT)
    except np.linalg.LinAlgError:
        lower = _by_matrix(np.linalg.cholesky, np.empty_like(a), a.mT)
    return or_nan(np, lower.mT, lower.diagonal(0, -2, -1) > 0)


def _cholesky_gradient(u: Tensor, g: Tensor, _: int) -> Tensor:
    """The gradient among symmetric matrices, so it is symmetric itself."""
    inner, offset = _times(masked(g, above_diagonal(g) >= 0), _transposed(u)), above_diagonal(u)
    half = SOLVE(u, masked(inner, offset >= 0, _transposed(inner)) * 0.5, kind="upper", unit=False)
    return SOLVE(u, _transposed(half), kind="upper", unit=False)


# The upper triangular `u` with `u.T @ u = a`, from the upper triangle of `a`. Upper, since that
# one is made of whole rows.
CHOLESKY = Primitive("cholesky", _infer_square, _compute_cholesky, _cholesky_gradient, _matrix_ties)


def _infer_lu(rule: ShapeRule, a: Tensor) -> Type:
    dims, dtype = _infer_square(rule, a)
    return resized(dims, a.ndim - 2, dims[-1] + 1), dtype


def eliminate(xp: Any, a: Any, for_each: Callable[..., Any]) -> Any:
    """`LU`, for a whole batch at once. `for_each(n, step, m)` repeats `m = step(j, m)`."""
    n = a.shape[-1]
    rows, columns = xp.arange(n)[:, None], xp.arange(n + 1)

    def step(j: Any, m: Any) -> Any:
        best = xp.where(rows >= j, abs(m[..., j, None]), -1).argmax(-2, keepdims=True)
        top = xp.take_along_axis(m, best, -2)
        m = xp.where(rows == j, top, xp.where(rows == best, m[..., j, None, :], m))
        pivot = top[..., j, None]
        factors = m[..., j, None] / xp.where(pivot == 0, 1, pivot)
        m = m - xp.where((rows > j) & (columns > j) & (columns < n), factors * top, 0)
        return xp.where((rows > j) & (columns == j), factors, m)

    m = xp.concatenate([a, xp.broadcast_to(rows.astype(a.dtype), (*a.shape[:-1], 1))], -1)
    m = for_each(n, step, m) if n else m
    return xp.concatenate([m[..., :n], m[..., n:].mT], -2)


def _compute_lu(a: np.ndarray) -> Any:
    def for_each(n: int, step: Callable[..., Any], m: np.ndarray) -> np.ndarray:
        for j in range(n):
            m = step(j, m)
        return m

    def by_lapack(matrix: np.ndarray) -> np.ndarray:
        from scipy.linalg import get_lapack_funcs

        factors, swaps, _ = get_lapack_funcs("getrf", [matrix])(matrix)
        order = list(range(n))
        for i, j in enumerate(swaps):
            order[i], order[j] = order[j], order[i]
        return np.vstack([factors, np.array(order, a.dtype)])

    if (n := a.shape[-1]) > SMALL:
        return _by_matrix(by_lapack, np.empty((*a.shape[:-2], n + 1, n), a.dtype), a)
    with np.errstate(all="ignore"):
        return eliminate(np, a, for_each)


def factors_and_order(lu: Tensor) -> tuple[Tensor, Tensor]:
    """The two parts of the result of `LU`."""
    axis, n = lu.ndim - 2, lu.dims[-1]
    order = reshape(narrow(lu, axis, n, 1), (*lu.dims[:axis], n))
    return narrow(lu, axis, 0, n), cast(order + 0.5, "int64")  # to the nearest integer


def _lu_gradient(node: Tensor, g: Tensor, _: int) -> Tensor:
    (factors, order), batch = factors_and_order(node), node.ndim - 2
    g, below = narrow(g, batch, 0, node.dims[-1]), above_diagonal(factors) < 0
    to_lower, to_upper = masked(g, below), masked(g, ~below)
    left = to_lower + _times(_transposed(masked(factors, below)), to_lower)
    inner = masked(left, below, _times(to_upper, _transposed(masked(factors, ~below))))
    inner = _transposed(SOLVE(factors, _transposed(inner), kind="upper", unit=False))
    inner = SOLVE(_transposed(factors), inner, kind="upper", unit=True)
    return SCATTER_ADD(inner, order, batch=batch, size=node.dims[-1])


# (..., n, n) -> (..., n + 1, n), with `a[order] = l @ u` by partial pivoting. It holds `l` below
# the diagonal (whose own is 1), `u` from the diagonal on, and `order` as the last row. A singular
# matrix has factors too, with a zero on the diagonal.
LU = Primitive("lu", _infer_lu, _compute_lu, _lu_gradient, _matrix_ties)


def _infer_solve(rule: ShapeRule, a: Tensor, b: Tensor, *, kind: str, unit: bool) -> Type:
    rule.check(kind in _TRANSPOSED and not (unit and kind == "general"), f"bad kind {kind!r}")
    rule.check(a.ndim == b.ndim, f"bad shapes {a.shape} and {b.shape}")
    dims = rule.same_dims(_infer_square(rule, a)[0][:-1], b.dims[:-1])
    return (*dims, b.dims[-1]), rule.dtype(FLOATS, a, b)


def _compute_solve(a: np.ndarray, b: np.ndarray, *, kind: str, unit: bool) -> Any:
    n, lower = a.shape[-1], kind == "lower"
    if kind == "general":
        lu = _compute_lu(a)
        b = np.take_along_axis(b, lu[..., n, :, None].astype(np.int64), -2)
        b = _compute_solve(lu[..., :n, :], b, kind="lower", unit=True)
        return _compute_solve(lu[..., :n, :], b, kind="upper", unit=False)

    def by_lapack(matrix: np.ndarray, sides: np.ndarray) -> Any:
        from scipy.linalg import solve_triangular

        return solve_triangular(matrix, sides, lower=lower, unit_diagonal=unit, check_finite=False)

    x = np.empty(b.shape, b.dtype)
    if b.size and math.prod(a.shape[:-2]) * 4 < n:  # whichever Python loop is shorter
        _by_matrix(by_lapack, x, a, b)
    else:
        for i in range(n) if lower else reversed(range(n)):
            known = slice(0, i) if lower else slice(i + 1, n)
            rest = b[..., i, :] - (a[..., i, None, known] @ x[..., known, :])[..., 0, :]
            x[..., i, :] = rest if unit else rest / a[..., i, i, None]
    return x if unit else or_nan(np, x, abs(a.diagonal(0, -2, -1)) > 0)


def _solve_gradient(x: Tensor, g: Tensor, i: int) -> Tensor:
    a, kind, unit = x.inputs[0], x.attrs["kind"], x.attrs["unit"]
    to_b = SOLVE(_transposed(a), g, kind=_TRANSPOSED[kind], unit=unit)
    if i == 1:
        return to_b
    to_a, offset = -_times(to_b, _transposed(x)), above_diagonal(a)
    if kind == "general":
        return to_a
    return masked(to_a, (offset if kind == "upper" else -offset) >= int(unit))


# a (..., n, n), b (..., n, k) -> the `x` with `a @ x = b`. Of the `kind` "lower" or "upper" it
# reads only that triangle, and with `unit` takes the diagonal as 1. Engines and kernels never
# see the kind "general": see `by_factors`.
SOLVE: Primitive = Primitive(
    "solve",
    _infer_solve,
    _compute_solve,
    _solve_gradient,
    lambda node: [*_matrix_ties(node), [*range(node.ndim - 2), None, node.ndim - 1]],
)


def by_factors(a: Tensor, b: Tensor) -> Tensor:
    """A general `SOLVE` as two triangular ones. It has the same value, but a costlier gradient."""
    factors, order = factors_and_order(LU(a))
    b = SOLVE(factors, GATHER(b, order, batch=a.ndim - 2), kind="lower", unit=True)
    return SOLVE(factors, b, kind="upper", unit=False)
