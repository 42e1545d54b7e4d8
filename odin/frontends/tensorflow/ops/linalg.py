"""Products, diagonals and factorisations, over any leading batch axes."""

import math
from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array

from odin import backend as K
from odin.frontends.core.report import refuse_unless
from odin.frontends.tensorflow.ops.operands import dims_of, if_valid, library, numbers_in, sizes_in
from odin.frontends.tensorflow.registry import op, op_and_rule, rule, table
from odin.graph import long_sums
from odin.graph.tensor import Tensor

Align = Literal["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]


def _adjoint(x: Any, wanted: bool = True) -> Any:
    if not wanted:
        return x
    return x.mT if isinstance(x, Tensor) else x.mT.conj()


def _product(a: Any, b: Any) -> Any:
    """``a @ b``. For integers it is wider than they are, as the op's result may be."""
    if isinstance(a, Tensor):
        return K.cast(a, "int64") @ b if "int" in a.dtype else a @ b
    if a.dtype.kind not in "iu" or b.dtype.kind not in "iu":
        return np.asarray(long_sums.matmul(a, b))
    # BLAS has no integers, but float64 holds any sum of products of bytes exactly.
    through = np.float64 if a.itemsize == b.itemsize == 1 else np.int64
    return (a.astype(through) @ b.astype(through)).astype(np.int64)


@op_and_rule("MatMul")
def matmul(a: Any, b: Any, *, transpose_a: bool, transpose_b: bool) -> Any:
    return _product(a.T if transpose_a else a, b.T if transpose_b else b)


@op_and_rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(a: Any, b: Any, *, adj_x: bool, adj_y: bool) -> Any:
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


@op_and_rule("MatrixBandPart")
def band_part(x: Any, lower: Any, upper: Any) -> Any:
    xp, (*_, rows, columns) = library(x), dims_of(x)
    offset = xp.arange(columns) - xp.arange(rows)[:, None]
    inside = ((lower < 0) | (-offset <= lower)) & ((upper < 0) | (offset <= upper))
    return xp.where(inside, x, xp.zeros((), x.dtype))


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


def _only_main(k: Tensor) -> None:
    refuse_unless(not np.any(numbers_in(k)), "only the main diagonal is translated")


@rule("MatrixDiagPartV3")
def main_diagonal(x: Tensor, k: Tensor, padding: Tensor, *, align: Align) -> Tensor:
    _only_main(k)
    return K.diagonal(x, 0, -2, -1)


@rule("MatrixSetDiagV3")
def with_main_diagonal(x: Tensor, values: Tensor, k: Tensor, *, align: Align) -> Tensor:
    _only_main(k)
    rows, columns = x.dims[-2:]
    refuse_unless(rows == columns or rows == values.dims[-1], "the matrix must not be tall")
    return K.where(K.eye(rows, columns, dtype="bool"), values[..., None], x)


@rule("MatrixDiagV3")
def from_main_diagonal(values: Tensor, k: Tensor, *rest: Tensor, align: Align) -> Tensor:
    rows, columns, padding = rest
    size = values.dims[-1]
    refuse_unless({sizes_in(rows), sizes_in(columns)} <= {-1, size}, "the matrix must be square")
    return with_main_diagonal(K.full((*values.dims, size), padding), values, k, align=align)


def _solved(x: Tensor) -> Tensor:
    """`K.linalg` gives NaN for a singular matrix, where TensorFlow raises."""
    return if_valid(x, K.isfinite(x), "a matrix is not invertible, or not finite")


@rule("MatrixTriangularSolve")
def solve_triangle(a: Tensor, b: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    return _solved(K.linalg.solve_triangular(_adjoint(a, adjoint), b, lower != adjoint))


@rule("MatrixDeterminant")
def determinant(x: Tensor) -> Tensor:
    sign, size = K.linalg.slogdet(x)
    return sign * K.exp(size)


table(
    rule,
    {
        "Einsum": lambda *operands, equation: K.einsum(equation, *operands),
        "MatrixDiagPart": lambda x: K.diagonal(x, 0, -2, -1),
        "Cholesky": lambda x: K.tril(K.linalg.cholesky(x)),
        "MatrixInverse": lambda x, adjoint: _solved(K.linalg.inv(_adjoint(x, adjoint))),
        "MatrixSolve": lambda a, b, adjoint: _solved(K.linalg.solve(_adjoint(a, adjoint), b)),
        "LogMatrixDeterminant": lambda x: list(K.linalg.slogdet(x)),
    },
)
table(
    op,
    {
        "Cross": lambda a, b: np.linalg.cross(a, b),
        "Diag": lambda x: np.diag(x.ravel()).reshape(x.shape * 2),
        "MatrixDiagPart": lambda x: np.linalg.diagonal(x),
        "MatrixDeterminant": lambda x: np.linalg.det(x),
        "LogMatrixDeterminant": lambda x: tuple(np.linalg.slogdet(x)),
    },
)
