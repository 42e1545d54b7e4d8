"""The policy on long sums: the error of a float32 sum must not grow with the number of its terms.

It holds for `SUM`, `CUMSUM`, `SCATTER_ADD`, products, convolutions and the totals of loops.
Whatever runs one adds at most `SHORT_SUM` terms one by one. It adds more in a tree, in an
`accumulator`, or in pieces whose results are a sum again.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

SHORT_SUM = 256  # added one by one in float32, this many terms stay within 1e-5
LANE_SUM = 8 * SHORT_SUM  # as many terms as the lanes of a vector may add
BLOCKED_SUM = SHORT_SUM**2  # as many as may be added in short sums, and then those one by one
CONVOLUTION_PIECE = 2048  # positions that a library may add for the gradient of filters

# Libraries add the terms of a product with a thin side one by one, and those of others in blocks.
_THIN_SIDE, _THIN_PRODUCT, _BLOCKED_PRODUCT = 32, 1024, 8192


def accumulator(dtype: Any, terms: Any) -> Any:
    """The dtype in which to add `terms` values one by one. A count that is no int may be large."""
    is_short = isinstance(terms, int) and terms <= SHORT_SUM
    return "float64" if not is_short and dtype == "float32" else dtype


def widest(dtype: np.dtype) -> np.dtype | None:
    """The dtype for a sum of any length. None leaves it to NumPy, which widens integers."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else None


def is_trailing(axes: tuple[int, ...], ndim: int) -> bool:
    """Whether the distinct `axes` are the last of `ndim`, along which libraries add in a tree."""
    return min(axes, default=ndim) == ndim - len(axes)


def piece_length(dtype: Any, rows: int, terms: int, columns: int) -> int:
    """How many terms of a matrix product may be left to a library at a time; 0 if all of them."""
    side = min(rows, columns)
    is_short = terms <= (_THIN_PRODUCT if side < _THIN_SIDE else _BLOCKED_PRODUCT)
    if is_short or dtype not in ("float32", "complex64"):
        return 0
    return 512 if side <= 512 else 4096  # so the pieces' results are no larger than an operand


def matmul(a: Any, b: Any, multiply: Callable[[Any, Any], Any] = operator.matmul) -> Any:
    """`a @ b` for arrays like NumPy's, of which `multiply` takes no more than a piece at a time."""
    terms = a.shape[-1]
    length = piece_length(a.dtype, a.shape[-2], terms, b.shape[-1]) if terms > _THIN_PRODUCT else 0
    if not length:
        return multiply(a, b)
    count = terms // length
    whole = count * length

    def in_pieces(x: Any) -> Any:
        return x[..., :whole, :].reshape(*x.shape[:-2], count, length, x.shape[-1])

    pieces = multiply(in_pieces(a.mT).mT, in_pieces(b))
    total = pieces.sum(-3, widest(pieces.dtype) if count > SHORT_SUM else None)
    return total.astype(pieces.dtype) + multiply(a[..., whole:], b[..., whole:, :])
