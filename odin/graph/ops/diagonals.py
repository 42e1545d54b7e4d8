"""Diagonals and triangles of matrices."""

from typing import Any

from odin.graph import sizes
from odin.graph.ops import reductions
from odin.graph.ops.coerce import as_axes, as_size, as_tensor, op
from odin.graph.ops.gathering import gather
from odin.graph.ops.tiling import extend
from odin.graph.primitives.elementwise import is_zero
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.linalg import above_diagonal, masked
from odin.graph.primitives.movement import broadcast, narrow, reshape, transpose
from odin.graph.tensor import Tensor


def _matrices(name: str, x: Any) -> Tensor:
    """`x`, with a vector taken as each row of a square, as in NumPy."""
    x = as_tensor(x)
    if not x.ndim:
        raise ValueError(f"{name} takes matrices, on the last two axes; got shape ()")
    return x if x.ndim > 1 else broadcast(x, x.dims * 2)


@op
def tril(x: Any, k: Any = 0) -> Tensor:
    """`x` with zeros above the `k`-th diagonal of its last two axes."""
    x = _matrices("tril", x)
    return masked(x, above_diagonal(x) <= size_tensor(as_size(k)))


@op
def triu(x: Any, k: Any = 0) -> Tensor:
    """`x` with zeros below the `k`-th diagonal of its last two axes."""
    x = _matrices("triu", x)
    return masked(x, above_diagonal(x) >= size_tensor(as_size(k)))


@op
def diag(x: Any, k: Any = 0) -> Tensor:
    """The matrix with a vector on its `k`-th diagonal, or that diagonal of a matrix."""
    x, k = as_tensor(x), as_size(k)
    if x.ndim == 2:
        return _diagonal("diag", x, k, (0, 1))
    if x.ndim != 1:
        raise ValueError(
            f"diag takes a vector or a matrix, got shape {x.shape}. For a batch, use "
            "K.diagonal(x, axis1=-2, axis2=-1), or x[..., None] * K.eye(n)."
        )
    x = _matrices("diag", extend(x, 0, sizes.maximum(k, 0), sizes.maximum(-k, 0), (0, 0)))
    return masked(x, is_zero(above_diagonal(x) - size_tensor(k)))


@op
def diagonal(x: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The entries `(i, i + offset)` of two axes, as a new last axis."""
    return _diagonal("diagonal", as_tensor(x), offset, (axis1, axis2))


@op
def trace(x: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of `diagonal`. For a batch of matrices, give `axis1=-2, axis2=-1`."""
    return reductions.sum(_diagonal("trace", as_tensor(x), offset, (axis1, axis2)), -1)


def _diagonal(name: str, x: Tensor, offset: Any, axes: tuple[int, ...]) -> Tensor:
    axes, offset = as_axes(axes, x.ndim, name), as_size(offset)
    x = transpose(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])
    *leading, height, width = x.dims
    row, column = sizes.maximum(-offset, 0), sizes.maximum(offset, 0)
    count = sizes.maximum(sizes.minimum(height - row, width - column), 0)
    flat, start = reshape(x, (*leading, height * width)), row * width + column
    if isinstance(width, int):
        return narrow(flat, len(leading), sizes.minimum(start, height * width), count, width + 1)
    positions = IOTA(size=count) * size_tensor(width + 1) + size_tensor(start)
    return gather(flat, positions, len(leading))
