"""Products, diagonals and factorisations, over any leading batch axes."""

import math
from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array

from odin.frontends.tensorflow.registry import op, table
from odin.graph import long_sums

Align = Literal["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]


def _adjoint(x: Array, wanted: bool = True) -> Array:
    return x.mT.conj() if wanted else x


def _product(a: Array, b: Array) -> Array:
    """``a @ b``. For integers it is wider than they are, as the op's result may be."""
    if a.dtype.kind not in "iu" or b.dtype.kind not in "iu":
        return np.asarray(long_sums.matmul(a, b))
    # BLAS has no integers, but float64 holds any sum of products of bytes exactly.
    through = np.float64 if a.itemsize == b.itemsize == 1 else np.int64
    return (a.astype(through) @ b.astype(through)).astype(np.int64)


@op("MatMul")
def matmul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    return _product(a.T if transpose_a else a, b.T if transpose_b else b)


@op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(a: Array, b: Array, *, adj_x: bool, adj_y: bool) -> Array:
    return _product(_adjoint(a, adj_x), _adjoint(b, adj_y))


@op("Einsum")
def einsum(*arrays: Array, equation: str) -> Array:
    operands, _, result = equation.partition("->")
    sizes: dict[str, int] = {}
    for labels, x in zip(operands.split(","), arrays, strict=True):
        first, _, last = labels.partition("...")
        sizes.update(
            [*zip(first, x.shape, strict=False), *zip(last[::-1], x.shape[::-1], strict=False)]
        )
    terms = math.prod(size for label, size in sizes.items() if label not in result)
    if len(arrays) == 1 or terms > 2 * long_sums.LANE_SUM:
        arrays = tuple(np.asarray(x, long_sums.widest(x.dtype)) for x in arrays)
    return np.einsum(equation, *arrays, optimize=True)


@op("MatrixBandPart")
def band_part(x: Array, lower: Array, upper: Array) -> Array:
    offset = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    inside = ((lower < 0) | (-offset <= lower)) & ((upper < 0) | (offset <= upper))
    return np.where(inside, x, np.zeros((), x.dtype))


def _band(rows: int, columns: int, k: Array, align: str) -> tuple[Array, Array, Array]:
    """Where the diagonals `k` lie in a matrix: which packed cells are real, and their places."""
    offsets = np.arange(k.flat[-1], k.flat[0] - 1, -1)[:, None]
    lengths = np.minimum(rows + np.minimum(offsets, 0), columns - np.maximum(offsets, 0))
    above, below = (side == "RIGHT" for side in align.split("_"))
    shift = np.where(offsets >= 0, above, below) * (lengths.max() - lengths)
    along = np.arange(lengths.max()) - shift
    real = (along >= 0) & (along < lengths)
    row, column = along - np.minimum(offsets, 0), along + np.maximum(offsets, 0)
    return real[0] if len(real) == 1 else real, row[real], column[real]


@op("MatrixDiagPartV3")
def diagonals(x: Array, k: Array, padding: Any, *, align: Align) -> Array:
    real, row, column = _band(x.shape[-2], x.shape[-1], k, align)
    result = np.full(x.shape[:-2] + real.shape, padding, x.dtype)
    result[..., real] = x[..., row, column]
    return result


@op("MatrixSetDiagV3")
def set_diagonals(x: Array, values: Array, k: Array, *, align: Align) -> Array:
    real, row, column = _band(x.shape[-2], x.shape[-1], k, align)
    result = x.copy()
    result[..., row, column] = values[..., real]
    return result


@op("MatrixDiagV3")
def from_diagonals(
    values: Array, k: Array, rows: Any, columns: Any, padding: Array, *, align: Align
) -> Array:
    low, high = k.flat[0], k.flat[-1]
    least = values.shape[-1] - min(high, 0), values.shape[-1] + max(low, 0)
    if rows == columns == -1:
        rows = columns = max(least)
    batch = values.shape[: -1 if low == high else -2]
    shape = (*batch, max(int(rows), least[0]), max(int(columns), least[1]))
    return set_diagonals(np.full(shape, padding, values.dtype), values, k, align=align)


@op("DiagPart")
def diag_part(x: Array) -> Array:
    shape = x.shape[: x.ndim // 2]
    return x.reshape(math.prod(shape), math.prod(shape)).diagonal().reshape(shape)


@op("MatrixInverse")
def inverse(x: Array, *, adjoint: bool) -> Array:
    return np.linalg.inv(_adjoint(x, adjoint))


@op("Cholesky")
def cholesky(x: Array) -> Array:
    """A matrix that is not positive definite gives NaN, and leaves the rest of its batch alone."""
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        if x.shape[-1] != x.shape[-2]:
            raise
        return np.tril(x * np.nan) if x.ndim == 2 else np.stack([cholesky(item) for item in x])


@op("MatrixSolve")
def solve(a: Array, b: Array, *, adjoint: bool) -> Array:
    return np.linalg.solve(_adjoint(a, adjoint), b)


@op("MatrixTriangularSolve")
def triangular_solve(a: Array, b: Array, *, lower: bool, adjoint: bool) -> Array:
    from scipy.linalg import solve_triangular

    def one(a: Array, b: Array) -> Array:
        return solve_triangular(a, b, "C" if adjoint else "N", lower, check_finite=False)

    return np.vectorize(one, otypes=[b.dtype], signature="(n,n),(n,k)->(n,k)")(a, b)


@op("MatrixSolveLs")
def least_squares(a: Array, b: Array, penalty: Array, *, fast: bool) -> Array:
    """As in TensorFlow, only the fast method uses the L2 `penalty`."""
    rows, columns = a.shape[-2:]
    if not fast:
        return np.linalg.pinv(a, np.finfo(a.dtype).eps * min(rows, columns)) @ b
    ridge = penalty * np.eye(min(rows, columns))
    if rows >= columns:
        return np.linalg.solve(_adjoint(a) @ a + ridge, _adjoint(a) @ b)
    return _adjoint(a) @ np.linalg.solve(a @ _adjoint(a) + ridge, b)


@op("SelfAdjointEig")
def packed_eigh(x: Array) -> Array:
    """The eigenvalues in the first row, above one eigenvector a column."""
    values, vectors = np.linalg.eigh(x)
    return np.concatenate([values[..., None, :], vectors], -2)


@op("SelfAdjointEigV2")
def eigh(x: Array, *, compute_v: bool) -> tuple[Array, ...]:
    return tuple(np.linalg.eigh(x)) if compute_v else (np.linalg.eigvalsh(x), np.zeros(()))


@op("Svd")
def svd(x: Array, *, compute_uv: bool, full_matrices: bool) -> tuple[Array, Array, Array]:
    if not compute_uv:
        return np.linalg.svdvals(x), np.zeros(()), np.zeros(())
    u, s, vh = np.linalg.svd(x, full_matrices)
    return s, u, _adjoint(vh)


@op("Qr")
def qr(x: Array, *, full_matrices: bool) -> tuple[Array, ...]:
    return tuple(np.linalg.qr(x, "complete" if full_matrices else "reduced"))


table(
    {
        "Cross": lambda a, b: np.linalg.cross(a, b),
        "Diag": lambda x: np.diag(x.ravel()).reshape(x.shape * 2),
        "MatrixDiagPart": lambda x: np.linalg.diagonal(x),
        "MatrixDeterminant": lambda x: np.linalg.det(x),
        "LogMatrixDeterminant": lambda x: tuple(np.linalg.slogdet(x)),
    }
)
