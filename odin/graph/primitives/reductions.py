"""Primitives that work along axes. A reduced axis stays, with size 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odin.graph.dtypes import NUMBERS
from odin.graph.long_sums import SHORT_SUM, accumulator, is_trailing
from odin.graph.primitives.definition import Primitive, Type, along_other_axes
from odin.graph.primitives.elementwise import EQUAL, cast, is_zero, select
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import CONCAT, FLIP, PAD, broadcast, filled, narrow, swap
from odin.graph.primitives.scan import Loop, run_loop
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor


def _compute_sum(x: np.ndarray, *, axes: tuple[int, ...]) -> Any:
    is_tree = x.size <= SHORT_SUM or (x.flags.c_contiguous and is_trailing(axes, x.ndim))
    if is_tree:  # NumPy adds pairwise along contiguous memory
        return np.add.reduce(x, axes, x.dtype, keepdims=True)
    wide = accumulator(x.dtype, math.prod(x.shape[axis] for axis in axes))
    return np.add.reduce(x, axes, wide, keepdims=True).astype(x.dtype, copy=False)


def _reduced(rule: ShapeRule, x: Tensor, axes: Sequence[int], needs_elements: bool) -> Dims:
    rule.axes(x, *axes)
    for axis in axes if needs_elements else ():
        rule.at_most(1, x.dims[axis], f"axis {axis} is empty")
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.dims))


def _reduction(
    name: str, ufunc: np.ufunc, gradient: Callable[..., Tensor], compute: Any = None
) -> Primitive:
    def infer(rule: ShapeRule, x: Tensor, *, axes: tuple[int, ...]) -> Type:
        return _reduced(rule, x, axes, ufunc.identity is None), rule.dtype(NUMBERS, x)

    return Primitive(
        name,
        infer,
        compute or (lambda x, *, axes: ufunc.reduce(x, axes, x.dtype, keepdims=True)),
        lambda node, g, _: gradient(g, node, node.inputs[0], node.attrs["axes"]),
        along_other_axes,
    )


def _max_gradient(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Elements that tie share the cotangent equally."""
    chosen = EQUAL(x, broadcast(y, x.dims))
    return select(chosen, broadcast(g / SUM(cast(chosen, x.dtype), axes=axes), x.dims), 0)


def _prod_gradient(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The product of the other elements, in a form whose own gradient is right at zeros too."""
    zero = is_zero(x)
    nonzero, zeros, count = select(zero, 1, x), select(zero, x, 0), cast(zero, x.dtype)
    other_zeros = SUM(count, axes=axes) - count
    one_other = EQUAL(other_zeros, filled(1, x.dims, x.dtype))
    factor = select(is_zero(other_zeros), 1, select(one_other, SUM(zeros, axes=axes) - zeros, 0))
    return g * PROD(nonzero, axes=axes) / nonzero * factor


SUM: Primitive = _reduction("sum", np.add, lambda g, y, x, axes: broadcast(g, x.dims), _compute_sum)
MAX: Primitive = _reduction("max", np.maximum, _max_gradient)
PROD: Primitive = _reduction("prod", np.multiply, _prod_gradient)


def _infer_argmax(rule: ShapeRule, x: Tensor, *, axis: int) -> Type:
    rule.dtype(NUMBERS, x)
    return _reduced(rule, x, [axis], True), "int64"


def _infer_cumsum(rule: ShapeRule, x: Tensor, *, axis: int) -> Type:
    rule.axes(x, axis)
    return x.dims, rule.dtype(NUMBERS, x)


def _compute_cumsum(x: np.ndarray, *, axis: int) -> np.ndarray:
    return x.cumsum(axis, accumulator(x.dtype, x.shape[axis])).astype(x.dtype, copy=False)


def _cumsum_gradient(node: Tensor, g: Tensor, _: int) -> Tensor:
    return FLIP(CUMSUM(FLIP(g, **node.attrs), **node.attrs), **node.attrs)


def _cumprod_gradient(y: Tensor, g: Tensor, _: int) -> Tensor:
    """The product before `i`, times `s[i] = g[i] + x[i + 1] * s[i + 1]`. It divides by nothing."""
    axis = y.attrs["axis"]
    x, y, s = (swap(v, 0, axis) for v in (y.inputs[0], y, g))
    n, *rest = x.dims

    def moved(v: Tensor, places: int) -> Tensor:
        return narrow(PAD(v, axis=0, start=0, step=1, size=n + places), 0, places, n)

    factor = moved(x, 1)
    if isinstance(n, int):  # each round doubles the number of terms, with no loop to run
        for places in (2**i for i in range((n - 1).bit_length())):
            s, factor = s + factor * moved(s, places), factor * moved(factor, places)
    else:
        later, term, scale = (argument(tuple(rest), x.dtype) for _ in range(3))
        new = term + scale * later
        loop = Loop((later,), (term, scale), (), (new,), (new,), reverse=True, name="cumprod")
        (s,) = run_loop(loop, [filled(0, later.dims, x.dtype), s, factor], n).stacks
    before = narrow(CONCAT(filled(1, (1, *rest), x.dtype), y, axis=0), 0, 0, n)
    return swap(before * s, 0, axis)


# The first of the largest elements; NaN counts as the largest.
ARGMAX = Primitive(
    "argmax",
    _infer_argmax,
    lambda x, *, axis: x.argmax(axis, keepdims=True).astype(np.int64, copy=False),
    ties=along_other_axes,
)
CUMSUM: Primitive = Primitive(
    "cumsum",
    _infer_cumsum,
    _compute_cumsum,
    _cumsum_gradient,
    along_other_axes,
)
CUMPROD = Primitive(
    "cumprod",
    _infer_cumsum,
    lambda x, *, axis: x.cumprod(axis, x.dtype),
    _cumprod_gradient,
    along_other_axes,
)
# Ascending and stable, with NaN last.
ARGSORT = Primitive(
    "argsort",
    lambda rule, x, *, axis: (_infer_cumsum(rule, x, axis=axis)[0], "int64"),
    lambda x, *, axis: x.argsort(axis, kind="stable").astype(np.int64, copy=False),
    ties=along_other_axes,
)
