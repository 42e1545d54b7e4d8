"""Matrix products. `DOT` is the one against shared weights, which loops pack, hoist and defer."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from odin.graph import sizes
from odin.graph.primitive import FLOATS, Primitive, Rule, Ties, Type
from odin.graph.primitives.layout import narrow, reshape, swap
from odin.graph.primitives.reductions import SUM
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_INNER = "the first operand has {} columns, but the second has {} rows"


def _rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _infer_dot(rule: Rule, x: Tensor, matrix: Tensor) -> Type:
    rule.name = "matmul"  # what the user wrote
    rule.check(x.ndim >= 1 and matrix.ndim == 2, f"bad shapes {x.shape} and {matrix.shape}")
    rule.same(x.dims[-1], matrix.dims[0], _INNER)
    return (*x.dims[:-1], matrix.dims[1]), rule.dtype(FLOATS, x, matrix)


def _compute_dot(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    result: np.ndarray = _rows(x) @ matrix
    return result.reshape(*x.shape[:-1], matrix.shape[1])


def _dot_gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    x, matrix = node.inputs
    return DOT(g, swap(matrix, 0, 1)) if i == 0 else CONTRACT(x, g)


# (..., k), (k, n) -> (..., n)
DOT: Primitive = Primitive(
    "dot",
    _infer_dot,
    _compute_dot,
    _dot_gradient,
    lambda node: [[*range(node.ndim - 1), None], [None, node.ndim - 1]],
)


def _infer_contract(rule: Rule, a: Tensor, b: Tensor) -> Type:
    rule.check(a.ndim >= 1 and b.ndim >= 1, f"bad shapes {a.shape} and {b.shape}")
    rule.same_dims(a.dims[:-1], b.dims[:-1])
    return (a.dims[-1], b.dims[-1]), rule.dtype(FLOATS, a, b)


def _contract_gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    a, b = node.inputs
    return DOT(b, swap(g, 0, 1)) if i == 0 else DOT(a, g)


# (..., k), (..., n) -> (k, n): outer products, summed over the leading axes.
CONTRACT: Primitive = Primitive(
    "contract",
    _infer_contract,
    lambda a, b: _rows(a).T @ _rows(b),
    _contract_gradient,
    lambda node: [[*[None] * (x.ndim - 1), i] for i, x in enumerate(node.inputs)],
)


def _infer_matmul(rule: Rule, a: Tensor, b: Tensor) -> Type:
    rule.check(a.ndim >= 3 and b.ndim >= 3, f"bad shapes {a.shape} and {b.shape}")
    rule.same(a.dims[-1], b.dims[-2], _INNER)
    leading = rule.same_dims(a.dims[:-2], b.dims[:-2])
    return (*leading, a.dims[-2], b.dims[-1]), rule.dtype(FLOATS, a, b)


def _matmul_gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    a, b = node.inputs
    return MATMUL(g, swap(b, -1, -2)) if i == 0 else MATMUL(swap(a, -1, -2), g)


def _matmul_ties(node: Tensor) -> Ties:
    n = node.ndim
    return [[*range(n - 1), None], [*range(n - 2), None, n - 1]]


# (..., m, k), (..., k, n) -> (..., m, n), with equal leading axes, of which there is at least one.
MATMUL: Primitive = Primitive("matmul", _infer_matmul, np.matmul, _matmul_gradient, _matmul_ties)


def _as_matrices(node: Tensor, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The operands of a product as `(..., m, k)` and `(..., k, n)`."""
    if node.op is MATMUL:
        return operands[0], operands[1]
    a, b = (reshape(x, (sizes.product(x.dims[:-1]), x.dims[-1])) for x in operands)
    return swap(a, 0, 1) if node.op is CONTRACT else a, b


def piece_length(node: Tensor, size_of: Callable[[Dim], int]) -> int:
    """How many terms of a float32 product may be left to a library at a time; 0 if all of them.

    Libraries add the terms of a thin product one by one, and those of others in blocks.
    """
    if node.op not in (DOT, CONTRACT, MATMUL) or node.dtype != "float32":
        return 0
    *leading, last = map(size_of, node.inputs[0].dims)
    rows = leading[-1] if node.op is MATMUL else math.prod(leading)
    m, k = (last, rows) if node.op is CONTRACT else (rows, last)
    side = min(m, size_of(node.dims[-1]))
    if k <= (1024 if side < 32 else 8192):
        return 0
    return 512 if side <= 512 else 4096  # the pieces' results take no more room than an operand


def in_pieces(node: Tensor, operands: Sequence[Tensor], length: int) -> Tensor:
    """A product as the `SUM` of products of `length` terms, so that its error does not grow."""
    a, b = _as_matrices(node, operands)
    axis, (*leading, k, n) = b.ndim - 2, b.dims
    count = sizes.floordiv(k, length)
    whole = count * length
    left = reshape(narrow(a, axis + 1, 0, whole), (*a.dims[:-1], count, length))
    right = reshape(narrow(b, axis, 0, whole), (*leading, count, length, n))
    pieces = SUM(MATMUL(swap(left, axis, axis + 1), right), axes=(axis,))
    rest = narrow(a, axis + 1, whole, k - whole), narrow(b, axis, whole, k - whole)
    return reshape(pieces, node.dims) + reshape((MATMUL if axis else DOT)(*rest), node.dims)
