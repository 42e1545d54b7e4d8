"""Factors and triangular systems as loops, for a library that has none. See `workarounds.py`."""

import math

from odin.graph.ops import reductions
from odin.graph.ops.diagonals import triu
from odin.graph.ops.gathering import gather, gather_along
from odin.graph.ops.logic import equal, not_equal, where
from odin.graph.passes.rewrite import rule
from odin.graph.passes.workarounds import repeat
from odin.graph.primitives.definition import resized
from odin.graph.primitives.elementwise import SQRT, cast
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.linalg import CHOLESKY, LU, SOLVE, above_diagonal
from odin.graph.primitives.movement import CONCAT, broadcast, narrow
from odin.graph.primitives.reductions import ARGMAX
from odin.graph.tensor import Tensor


def _row(m: Tensor, j: Tensor) -> Tensor:
    return gather(m, j, m.ndim - 2)


def _column(m: Tensor, j: Tensor) -> Tensor:
    return gather(m, j, m.ndim - 1)


def _places(m: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of the rows and of the columns of matrices, in shapes that broadcast."""
    return IOTA(size=m.dims[-2])[:, None], IOTA(size=m.dims[-1])


def _or_nan(x: Tensor, good: Tensor) -> Tensor:
    """`x`, with NaN for each matrix for which the diagonal of `good` is not all true."""
    whole = reductions.all(good | not_equal(above_diagonal(good), 0), (-2, -1), keepdims=True)
    return where(whole, x, math.nan)


@rule(CHOLESKY)
def _cholesky(node: Tensor) -> Tensor:
    (a,) = node.inputs

    def step(j: Tensor, m: Tensor) -> list[Tensor]:
        rows, _ = _places(m)
        top = _row(m, j)
        top /= SQRT(_column(top, j))
        return [where(rows > j, m - top.mT * top, where(rows < j, m, top))]

    (upper,) = repeat(a.dims[-1], step, a)
    return _or_nan(triu(upper), upper > 0)


@rule(LU)
def _lu(node: Tensor) -> Tensor:
    """As `linalg.eliminate` does it: the order of the rows is a further column, until the end."""
    (a,) = node.inputs
    n, axis = a.dims[-1], a.ndim - 1

    def step(j: Tensor, m: Tensor) -> list[Tensor]:
        rows, columns = _places(m)
        best = ARGMAX(where(rows >= j, abs(_column(m, j)), -1), axis=axis - 1)
        old = _row(m, j)
        top = gather_along(m, best, axis - 1)
        m = where(equal(rows, j), top, where(equal(rows, best), old, m))
        pivot = _column(top, j)
        factors = _column(m, j) / where(equal(pivot, 0), 1, pivot)
        m = where((rows > j) & (columns > j) & (columns < size_tensor(n)), m - factors * top, m)
        return [where((rows > j) & equal(columns, j), factors, m)]

    order = broadcast(cast(_places(a)[0], a.dtype), resized(a.dims, axis, 1))
    (m,) = repeat(n, step, CONCAT(a, order, axis=axis))
    return CONCAT(narrow(m, axis, 0, n), narrow(m, axis, n, 1).mT, axis=axis - 1)


@rule(SOLVE)
def _solve(node: Tensor) -> Tensor:
    a, b = node.inputs
    lower, unit = node.attrs["kind"] == "lower", node.attrs["unit"]

    def step(j: Tensor, x: Tensor, a: Tensor) -> list[Tensor]:
        j = j if lower else size_tensor(a.dims[-1] - 1) - j
        rows, _ = _places(a)
        column = _column(a, j)
        known = _row(x, j)
        known = known if unit else known / _row(column, j)
        x = where(rows > j if lower else rows < j, x - column * known, x)
        return [where(equal(rows, j), known, x), a]

    x, _ = repeat(a.dims[-1], step, b, a)
    return x if unit else _or_nan(x, abs(a) > 0)


BY_ELIMINATION = (_cholesky, _lu, _solve)
