"""Reductions over axes and over segments."""

import math
from typing import Any

import numpy as np
from numpy import ndarray as Array

from odin import backend as K
from odin.frontends.tensorflow.ops.elementwise import truncating_divide
from odin.frontends.tensorflow.ops.indexing import check_indices
from odin.frontends.tensorflow.ops.operands import number_in, numbers_in, sizes_in
from odin.frontends.tensorflow.registry import Kernel, op, rule, table
from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.long_sums import widest
from odin.graph.ops.coerce import as_axis
from odin.graph.ops.tiling import extend
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow
from odin.graph.tensor import Tensor


def _neutral(ufunc: np.ufunc, dtype: np.dtype, finite: bool = False) -> Any:
    """The result of reducing nothing."""
    if ufunc.identity is not None:
        return ufunc.identity
    if dtype.kind == "f" and not finite:
        return -np.inf if ufunc is np.maximum else np.inf
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return limits.min if ufunc is np.maximum else limits.max


def _running_dtype(ufunc: np.ufunc, x: Array) -> Any:
    return widest(x.dtype) if ufunc in (np.add, np.logaddexp) else None


def _axes(x: Any, axes: Any) -> tuple[int, ...]:
    return tuple({range(x.ndim)[axis] for axis in np.ravel(numbers_in(axes)).tolist()})


def _reduction(ufunc: np.ufunc) -> Kernel:
    def reduce(x: Array, axes: Array, *, keep_dims: bool) -> Array:
        initial, dtype = _neutral(ufunc, x.dtype), _running_dtype(ufunc, x)
        return ufunc.reduce(x, _axes(x, axes), dtype, keepdims=keep_dims, initial=initial)

    return reduce


@op("Mean")
def mean(x: Array, axes: Array, *, keep_dims: bool) -> Array:
    over = _axes(x, axes)
    total = x.sum(over, widest(x.dtype), keepdims=True)
    total = total if keep_dims else total.squeeze(over)
    return truncating_divide(total, math.prod(x.shape[axis] for axis in over))


def _cumulative(ufunc: np.ufunc) -> Kernel:
    def accumulate(x: Array, axis: Array, *, exclusive: bool, reverse: bool) -> Array:
        order = slice(None, None, -1 if reverse else 1)
        x = np.moveaxis(x, axis.item(), 0)[order]
        if exclusive:
            x = np.concatenate([np.full_like(x[:1], ufunc.identity), x[:-1]])
        x = ufunc.accumulate(x, dtype=_running_dtype(ufunc, x))
        return np.moveaxis(x[order], 0, axis.item())

    return accumulate


def _unsorted_segments(ufunc: np.ufunc) -> Kernel:
    def reduce(x: Array, ids: Array, count: Array) -> Array:
        shape = (count.item(), *x.shape[ids.ndim :])
        x = np.asarray(x, _running_dtype(ufunc, x))
        result = np.full(shape, _neutral(ufunc, x.dtype, finite=True), x.dtype)
        kept = ids >= 0
        ufunc.at(result, ids[kept], x[kept])
        return result

    return reduce


def _segments(ufunc: np.ufunc, divisor: Kernel | None = None) -> Kernel:
    """Reduce runs of equal ids, and divide by ``divisor(length of the run)``."""

    def reduce(x: Array, ids: Array) -> Array:
        if ids.shape != x.shape[:1] or (np.diff(ids, prepend=0) < 0).any():
            raise ValueError(f"needs {len(x)} segment ids that increase from 0 or more")
        present, starts, lengths = np.unique(ids, return_index=True, return_counts=True)
        runs = ufunc.reduceat(x, starts, dtype=_running_dtype(ufunc, x))
        if divisor is not None:
            runs = truncating_divide(runs, divisor(lengths).reshape(-1, *[1] * (x.ndim - 1)))
        result = np.full((ids.max(initial=-1) + 1, *x.shape[1:]), ufunc.identity or 0, x.dtype)
        result[present] = runs
        return result

    return reduce


def _sparse_segments(divisor: Kernel | None) -> Kernel:
    reduce = _segments(np.add, divisor)
    return lambda x, indices, ids: reduce(x[check_indices(indices, len(x))], ids)


def _reduction_rule(function: Kernel) -> Kernel:
    return lambda x, axes, keep_dims: function(x, _axes(x, axes), keepdims=keep_dims)


def _mean(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Any:
    if x.dtype in FLOATS:
        return K.mean(x, axes, keepdims=keepdims)
    count = size_tensor(sizes.product(x.dims[axis] for axis in axes))
    return truncating_divide(K.sum(x, axes, keepdims=keepdims), count)


def _cumulative_rule(function: Kernel, neutral: int) -> Kernel:
    def accumulate(x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
        along = as_axis(number_in(axis), x.ndim)
        flipped = [along] if reverse else []
        x = K.flip(x, flipped)
        if exclusive:
            x = narrow(extend(x, along, 1, 0, (neutral, neutral)), along, 0, x.dims[along])
        return K.flip(function(x, along), flipped)

    return accumulate


@rule("UnsortedSegmentSum")
def segment_sums(x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """What has a negative id goes to a further segment, which is dropped."""
    rest, segments = x.dims[ids.ndim :], sizes_in(K.reshape(count, ()))
    places = K.reshape(K.maximum(ids, -1) + 1, -1)
    rows = K.reshape(x, (*places.dims, *rest))
    return K.scatter_add(K.zeros((segments + 1, *rest), x.dtype), places, rows)[1:]


table(
    rule,
    {
        "Sum": _reduction_rule(K.sum),
        "Prod": _reduction_rule(K.prod),
        "Min": _reduction_rule(K.min),
        "Max": _reduction_rule(K.max),
        "All": _reduction_rule(K.all),
        "Any": _reduction_rule(K.any),
        "Mean": _reduction_rule(_mean),
        "Cumsum": _cumulative_rule(K.cumsum, 0),
        "Cumprod": _cumulative_rule(K.cumprod, 1),
    },
)
table(
    op,
    {
        "Sum": _reduction(np.add),
        "Prod": _reduction(np.multiply),
        "Min": _reduction(np.minimum),
        "Max": _reduction(np.maximum),
        "All": _reduction(np.logical_and),
        "Any": _reduction(np.logical_or),
        "Cumsum": _cumulative(np.add),
        "Cumprod": _cumulative(np.multiply),
        "CumulativeLogsumexp": _cumulative(np.logaddexp),
        "SegmentSum": _segments(np.add),
        "SegmentProd": _segments(np.multiply),
        "SegmentMin": _segments(np.minimum),
        "SegmentMax": _segments(np.maximum),
        "SegmentMean": _segments(np.add, np.positive),
        "UnsortedSegmentSum": _unsorted_segments(np.add),
        "UnsortedSegmentProd": _unsorted_segments(np.multiply),
        "UnsortedSegmentMin": _unsorted_segments(np.minimum),
        "UnsortedSegmentMax": _unsorted_segments(np.maximum),
        "SparseSegmentSum": _sparse_segments(None),
        "SparseSegmentMean": _sparse_segments(np.positive),
        "SparseSegmentSqrtN": _sparse_segments(np.sqrt),
    },
)
