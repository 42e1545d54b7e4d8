"""Products, and ops that summarise or order the elements along axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.elementwise import divide
from odin.frontends.onnx.ops.table import RULES, Rule, dims_in, expect, integers, rule
from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_axes, as_axis, broadcast_operand
from odin.graph.ops.tiling import extend
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.tensor import Tensor

Axes = tuple[int, ...]
Reducer = Callable[[Tensor, Axes], Any]  # the axes stay, with size 1


def _total(x: Tensor, axes: Axes) -> Any:
    return K.sum(x, axes, keepdims=True)


def _precise(x: Tensor) -> Any:
    """`x` as floats, for a function of integers whose result is rounded towards zero."""
    return x if x.dtype in FLOATS else K.cast(x, "float64")


def _mean(x: Tensor, axes: Axes) -> Any:
    if x.dtype in FLOATS:
        return K.mean(x, axes, keepdims=True)
    return divide(_total(x, axes), size_tensor(sizes.product(x.dims[axis] for axis in axes)))


def _extreme(function: Callable[..., Any], is_largest: bool) -> Reducer:
    def reduce(x: Tensor, axes: Axes) -> Any:
        if all(x.dims[axis] != 0 for axis in axes):
            return function(x, axes, keepdims=True)
        bounds: Any = (-math.inf, math.inf) if x.dtype in FLOATS else (False, True)
        if x.dtype.startswith("int"):
            bounds = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return K.full(_total(x, axes).dims, bounds[0 if is_largest else 1], x.dtype)

    return reduce


def _reduction(reduce: Reducer) -> Rule:
    def apply(
        x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        named = [] if axes is None else integers(axes, "its axes")
        distinct = {as_axis(axis, x.ndim) for axis in named}
        reduced = as_axes(sorted(distinct) if named or noop_with_empty_axes else None, x.ndim)
        y = K.cast(reduce(x, reduced), x.dtype)
        return y if keepdims else K.squeeze(y, reduced)

    return apply


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": _total,
    "ReduceProd": lambda x, axes: K.prod(x, axes, keepdims=True),
    "ReduceMean": _mean,
    "ReduceMax": _extreme(K.max, is_largest=True),
    "ReduceMin": _extreme(K.min, is_largest=False),
    "ReduceL1": lambda x, axes: _total(abs(x), axes),
    "ReduceL2": lambda x, axes: lp_norm(_precise(x), axes, 2),
    "ReduceSumSquare": lambda x, axes: _total(x * x, axes),
    "ReduceLogSum": lambda x, axes: K.log(_total(_precise(x), axes)),
    "ReduceLogSumExp": lambda x, axes: K.logsumexp(_precise(x), axes, keepdims=True),
}
RULES.update({name: _reduction(reduce) for name, reduce in _REDUCERS.items()})


def root(total: Tensor, p: float) -> Any:
    """`total ** (1 / p)`, whose gradient at zero is zero."""
    is_zero = K.equal(total, 0)
    return K.where(is_zero, 0, K.where(is_zero, 1, total) ** (1 / p))


def lp_norm(x: Tensor, axes: Axes, p: float) -> Any:
    """The `p`-norm over `axes`, which stay."""
    return root(_total(abs(x) ** p, axes), p)


def _position(find: Callable[..., Any]) -> Rule:
    def apply(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if not select_last_index:
            return find(x, axis, keepdims=bool(keepdims))
        return size_tensor(x.dims[axis] - 1) - find(K.flip(x, axis), axis, keepdims=bool(keepdims))

    return apply


def _running(accumulate: Callable[..., Any], neutral: int) -> Rule:
    def apply(x: Tensor, axes: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Any:
        (axis,) = as_axes(integers(axes, "its axis"), x.ndim)
        terms = K.flip(x, axis) if reverse else x
        if exclusive:
            terms = narrow(extend(terms, axis, 1, 0, (neutral, neutral)), axis, 0, x.dims[axis])
        y = K.cast(accumulate(terms, axis), x.dtype)
        return K.flip(y, axis) if reverse else y

    return apply


def _over_classes(function: Callable[[Tensor, int], Any]) -> Rule:
    def apply(x: Tensor, *, axis: int | None = None, version: int) -> Any:
        if 0 in x.dims:
            return x
        if version >= 13:
            return function(x, as_axis(-1 if axis is None else axis, x.ndim))
        first = as_axis(1 if axis is None else axis, x.ndim)  # all axes from there count as one
        merged = reshape(x, (*x.dims[:first], sizes.product(x.dims[first:])))
        return reshape(function(merged, first), x.dims)

    return apply


def _shifted(x: Tensor, axis: int) -> Any:
    return x - K.stop_gradient(K.max(x, axis, keepdims=True))


def _softmax(x: Tensor, axis: int) -> Any:
    """Where all elements are -inf, ONNX has NaN, and `K.softmax` zeros."""
    weights = K.exp(_shifted(x, axis))
    return weights / _total(weights, (axis,))


def _log_softmax(x: Tensor, axis: int) -> Any:
    shifted = _shifted(x, axis)
    return shifted - K.log(_total(K.exp(shifted), (axis,)))


def _hardmax(x: Tensor, axis: int) -> Any:
    positions = K.expand_dims(K.arange(x.dims[axis]), range(1, x.ndim - axis))
    return K.cast(K.equal(K.argmax(x, axis, keepdims=True), positions), x.dtype)


RULES.update(
    ArgMax=_position(K.argmax),
    ArgMin=_position(K.argmin),
    CumSum=_running(K.cumsum, 0),
    CumProd=_running(K.cumprod, 1),
    Softmax=_over_classes(_softmax),
    LogSoftmax=_over_classes(_log_softmax),
    Hardmax=_over_classes(_hardmax),
    MatMul=K.matmul,
    Einsum=lambda *xs, equation: K.einsum(equation, *xs),
)


@rule("TopK")
def _top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    (count,) = dims_in(k, "its k")
    axis = as_axis(axis, x.ndim)
    if largest:
        return K.top_k(x, count, axis)
    positions = narrow(K.argsort(x, axis), axis, 0, count)
    return K.take_along_axis(x, positions, axis), positions


@rule("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    expect(b.ndim == 2, "its B must be a matrix")
    refuse_unless(a.dtype in FLOATS or alpha == beta == 1, "it scales integers by floats")
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is None or beta == 0:
        return y
    return y + broadcast_operand("Gemm", c if beta == 1 else beta * c, y.dims)


@rule("Det")
def _determinant(x: Tensor) -> Any:
    sign, log_size = K.linalg.slogdet(x)
    return sign * K.exp(log_size)
