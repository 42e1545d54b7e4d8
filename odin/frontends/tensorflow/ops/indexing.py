"""Gathering, scattering, searching and sorting."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from odin import backend as K
from odin.frontends.core.folding import known_by_step
from odin.frontends.core.loops import take
from odin.frontends.core.report import refuse_unless
from odin.frontends.tensorflow.ops.operands import if_equal, library, number_in, sizes_in
from odin.frontends.tensorflow.registry import Kernel, op, op_and_rule, rule, table
from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.long_sums import widest
from odin.graph.ops.arranging import restore
from odin.graph.ops.coerce import as_axis
from odin.graph.ops.gathering import as_indices
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import size_tensor
from odin.graph.tensor import Tensor


def check_indices(indices: Array, size: Any) -> Array:
    """Return `indices`. Unlike NumPy, TensorFlow does not count negative ones from the end."""
    bad = (indices < 0) | (indices >= size)
    if bad.any():
        raise IndexError(f"index {indices[bad].flat[0]} is out of range for size {size}")
    return indices


@op("GatherV2")
def gather(x: Array, indices: Array, axis: Array, *, batch_dims: int) -> Array:
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    position = range(x.ndim)[axis.item()]
    check_indices(indices, x.shape[position])
    if not batch:
        return np.take(x, indices, position)
    if x.shape[:batch] != indices.shape[:batch]:
        raise ValueError(f"the first {batch} axes must match")
    rows = np.indices(indices.shape, sparse=True)[:batch]
    result = np.moveaxis(x, position, batch)[*rows, indices]
    picked = np.arange(batch, indices.ndim)
    return np.moveaxis(result, picked.tolist(), (picked + position - batch).tolist())


@rule("GatherV2")
def gather_rule(x: Tensor, indices: Tensor, axis: Any, *, batch_dims: int = 0) -> Tensor:
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    along = as_axis(number_in(axis), x.ndim)
    position = None if indices.ndim or batch else known_by_step(indices)
    if position is not None and sizes.is_nonnegative(position.item()):
        return take(x, indices, along)
    refuse_unless(batch <= along, "its axis is among its batch axes")
    between = range(batch, along)
    table = K.transpose(x, [*range(batch), along, *between, *range(along + 1, x.ndim)])
    indices = as_indices("gather", indices, x.dims[along], wrap=False)
    y, end = GATHER(table, indices, batch=batch), indices.ndim + len(between)
    return restore(y, [*range(batch), *range(along, end), *between, *range(end, y.ndim)])


@op_and_rule("ResourceGather")
def resource_gather(x: Any, indices: Any, *, batch_dims: int) -> Any:
    axis = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    function: Kernel = gather_rule if isinstance(x, Tensor) else gather
    return function(x, indices, np.array(axis), batch_dims=axis)


def _flattened(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with the axes that the last one of `indices` addresses as one, and the places on that."""
    depth = indices.shape[-1]
    refuse_unless(depth is not None and depth <= x.ndim, "its indices need a fixed depth")
    places = K.zeros(indices.dims[:-1], "int64")
    for axis, size in enumerate(x.dims[:depth]):
        places = places * size_tensor(size) + as_indices("index", indices[..., axis], size, False)
    return K.reshape(x, (sizes.product(x.dims[:depth]), *x.dims[depth:])), places


@rule("GatherNd", "ResourceGatherNd")
def gather_nd_rule(x: Tensor, indices: Tensor) -> Tensor:
    return GATHER(*_flattened(x, indices), batch=0)


@op("GatherNd", "ResourceGatherNd")
def gather_nd(x: Array, indices: Array) -> Array:
    depth = indices.shape[-1]
    if not depth:
        return np.broadcast_to(x, indices.shape[:-1] + x.shape)
    return x[*np.moveaxis(check_indices(indices, x.shape[:depth]), -1, 0)]


def _scatter(ufunc: np.ufunc | None) -> Kernel:
    """Combine updates with a copy of `x`. Without a `ufunc` they replace, and the last one wins."""

    def scatter(x: Array, indices: Array, updates: Array) -> Array:
        indices = indices[:, None] if indices.ndim == 1 else indices
        depth = indices.shape[-1]
        if (
            updates.shape != (shape := indices.shape[:-1] + x.shape[depth:])
            and updates.size + indices.size
        ):
            raise ValueError(f"the updates must have shape {shape}")
        places = tuple(np.moveaxis(check_indices(indices, x.shape[:depth]), -1, 0))
        result = np.array(x, widest(x.dtype) if ufunc in (np.add, np.subtract) else None)
        if ufunc is None:
            result[places] = updates.reshape(shape)
        else:
            ufunc.at(result, places, updates.reshape(shape).astype(result.dtype))
        return result

    return scatter


@op("ScatterNd")
def scatter_nd(indices: Array, updates: Array, shape: Array) -> Array:
    return _scatter(np.add)(np.zeros(shape.tolist(), updates.dtype), indices, updates)


def _scatter_rule(scatter: Kernel) -> Kernel:
    def scattered(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        rows, places = _flattened(x, indices[:, None] if indices.ndim == 1 else indices)
        for have, want in zip(updates.dims, places.dims + rows.dims[1:], strict=True):
            updates = if_equal(updates, have, want, "the updates have a size of {}, not {}")
        count = sizes.product(places.dims)
        updates = K.reshape(updates, (count, *rows.dims[1:]))
        return K.reshape(scatter(rows, K.reshape(places, count), updates), x.dims)

    return scattered


@rule("ScatterNd")
def scatter_nd_rule(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return _scatter_rule(K.scatter_add)(K.zeros(sizes_in(shape), updates.dtype), indices, updates)


@op_and_rule("OneHot")
def one_hot(indices: Any, depth: Any, on: Any, off: Any, *, axis: int) -> Any:
    xp, along = library(indices), as_axis(axis, indices.ndim + 1)
    classes = xp.arange(sizes_in(depth))[:, *[None] * (indices.ndim - along)]
    return xp.where(xp.equal(xp.expand_dims(indices, along), classes), on, off)


def _first_extreme(name: str, sign: int) -> Kernel:
    """TensorFlow starts from the last finite number, which neither NaN nor infinity beats."""

    def position(x: Any, axis: Any) -> Any:
        xp = library(x)
        if str(x.dtype) in FLOATS:
            start = -sign * float(np.finfo(x.dtype).max)
            x = xp.where(x > start if sign > 0 else x < start, x, start)
        return getattr(xp, name)(x, number_in(axis))

    return position


@op("TopKV2")
def top_k(x: Array, k: Array, *, sorted: bool) -> tuple[Array, Array]:
    """Always sorted, which `sorted=False` allows. Of equal elements, the first comes first."""
    size = x.shape[-1]
    if not 0 <= k <= size:
        raise ValueError(f"k must be from 0 to {size}, not {k}")
    order = size - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., : k.item()]
    return np.take_along_axis(x, order, -1), order


@op("Unique")
def unique(x: Array) -> tuple[Array, Array]:
    """The distinct values in order of first appearance, and where each element is among them."""
    _, first, inverse = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(first)
    return x[first[order]], np.argsort(order)[inverse]


@op("ListDiff")
def list_diff(x: Array, y: Array) -> tuple[Array, Array]:
    kept = np.flatnonzero(~np.isin(x, y))
    return x[kept], kept


@op("InvertPermutation")
def invert_permutation(x: Array) -> Array:
    order = np.argsort(x)
    if (x[order] != np.arange(len(x))).any():
        raise ValueError(f"{x} is not a permutation")
    return order


table(op_and_rule, {"ArgMax": _first_extreme("argmax", 1), "ArgMin": _first_extreme("argmin", -1)})
table(
    rule,
    {
        "TensorScatterUpdate": _scatter_rule(K.scatter),
        "TensorScatterAdd": _scatter_rule(K.scatter_add),
        "TensorScatterSub": _scatter_rule(lambda x, at, updates: K.scatter_add(x, at, -updates)),
        "TopKV2": lambda x, k, sorted: list(K.top_k(x, sizes_in(k))),
    },
)
table(
    op,
    {
        "TensorScatterUpdate": _scatter(None),
        "TensorScatterAdd": _scatter(np.add),
        "TensorScatterSub": _scatter(np.subtract),
        "TensorScatterMin": _scatter(np.minimum),
        "TensorScatterMax": _scatter(np.maximum),
        "Where": lambda x: np.argwhere(x),
    },
)
