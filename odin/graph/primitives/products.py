"""Products. Each spells out its axes as a `Product`, from which passes learn all they need."""

import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from odin.graph import long_sums
from odin.graph.dtypes import FLOATS, INT8, LEVEL_UNIT
from odin.graph.primitives.definition import Primitive, Product, Ties, Type, with_time_axis
from odin.graph.primitives.movement import swap
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_INNER = "the first operand has {} columns, but the second has {} rows"
_LEADING = string.ascii_uppercase + string.digits + string.punctuation


def product_of(node: Tensor) -> Product:
    """The letters of a node that is a product."""
    assert node.op.product is not None
    return node.op.product(node)


def _ties(node: Tensor) -> Ties:
    left, right, result = product_of(node)
    return [[result.index(c) if c in result else None for c in side] for side in (left, right)]


def _define(name: str, subscripts: str, *rules: Callable[..., Any]) -> Primitive:
    """A product with the `rules` infer, compute and gradient. Its left operand has the `...`."""
    left, right, result = subscripts.replace("->", ",").split(",")
    takes_weights, adds_steps = "..." not in right, "..." not in result

    def product(node: Tensor) -> Product:
        leading = _LEADING[: node.inputs[0].ndim - len(left.strip("."))]
        return Product(*(part.replace("...", leading) for part in (left, right, result)))

    infer, compute, gradient = rules
    return Primitive(
        *(name, infer, compute, gradient, _ties),
        product=product,
        over_time=None if takes_weights or adds_steps else with_time_axis,
        weights=lambda node: node.inputs[1] if takes_weights else None,
        adds_steps=lambda node: adds_steps,
    )


def _rows(x: np.ndarray) -> np.ndarray:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _infer_dot(rule: ShapeRule, x: Tensor, matrix: Tensor) -> Type:
    rule.name = "matmul"  # what the user wrote
    rule.check(x.ndim >= 1 and matrix.ndim == 2, f"bad shapes {x.shape} and {matrix.shape}")
    rule.same(x.dims[-1], matrix.dims[0], _INNER)
    dtype = rule.dtype(["float32"], x) if matrix.dtype == INT8 else rule.dtype(FLOATS, x, matrix)
    return (*x.dims[:-1], matrix.dims[1]), dtype


def _compute_dot(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    matrix = matrix * np.float32(LEVEL_UNIT) if matrix.dtype == np.int8 else matrix
    result: np.ndarray = long_sums.matmul(_rows(x), matrix)
    return result.reshape(*x.shape[:-1], matrix.shape[1])


def _dot_gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    x, matrix = node.inputs
    return DOT(g, swap(matrix, 0, 1)) if i == 0 else CONTRACT(x, g)


def _infer_contract(rule: ShapeRule, a: Tensor, b: Tensor) -> Type:
    rule.check(a.ndim >= 1 and b.ndim >= 1, f"bad shapes {a.shape} and {b.shape}")
    rule.same_dims(a.dims[:-1], b.dims[:-1])
    return (a.dims[-1], b.dims[-1]), rule.dtype(FLOATS, a, b)


def _contract_gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    a, b = node.inputs
    return DOT(b, swap(g, 0, 1)) if i == 0 else DOT(a, g)


def _infer_matmul(rule: ShapeRule, a: Tensor, b: Tensor) -> Type:
    rule.check(a.ndim >= 3 and b.ndim >= 3, f"bad shapes {a.shape} and {b.shape}")
    rule.same(a.dims[-1], b.dims[-2], _INNER)
    leading = rule.same_dims(a.dims[:-2], b.dims[:-2])
    return (*leading, a.dims[-2], b.dims[-1]), rule.dtype(FLOATS, a, b)


def _matmul_gradient(node: Tensor, g: Tensor, i: int) -> Tensor:
    a, b = node.inputs
    return MATMUL(g, swap(b, -1, -2)) if i == 0 else MATMUL(swap(a, -1, -2), g)


DOT: Primitive = _define("dot", "...k,kn->...n", _infer_dot, _compute_dot, _dot_gradient)
CONTRACT: Primitive = _define(
    "contract",
    "...k,...n->kn",
    _infer_contract,
    lambda a, b: long_sums.matmul(_rows(a).T, _rows(b)),
    _contract_gradient,
)
# With at least one leading axis.
MATMUL: Primitive = _define(
    "matmul", "...mk,...kn->...mn", _infer_matmul, long_sums.matmul, _matmul_gradient
)


def letter_sizes(node: Tensor) -> dict[str, Dim]:
    """The size of each axis of a product."""
    shapes = [x.dims for x in (*node.inputs, node)]
    return {
        c: n
        for part, dims in zip(product_of(node), shapes, strict=True)
        for c, n in zip(part, dims, strict=True)
    }


def _groups(node: Tensor) -> tuple[str, str, str, str]:
    """The letters of a product's batch, rows, terms and columns."""
    left, right, result = product = product_of(node)
    batch = "".join(c for c in result if c in left and c in right)
    rows, columns = ("".join(c for c in result if c not in other) for other in (right, left))
    return batch, rows, product.inner, columns


def extents(node: Tensor, size_of: Callable[[Dim], int]) -> list[int]:
    """How many matrix products a product is, and the rows, terms and columns of each."""
    known = letter_sizes(node)
    return [math.prod(size_of(known[c]) for c in group) for group in _groups(node)]
