"""Gathering, scattering, searching and sorting."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from odin.frontends.tensorflow.registry import Kernel, op, table
from odin.graph.long_sums import widest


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


@op("ResourceGather")
def resource_gather(x: Array, indices: Array, *, batch_dims: int) -> Array:
    axis = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    return gather(x, indices, np.array(axis), batch_dims=axis)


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


@op("OneHot")
def one_hot(indices: Array, depth: Array, on: Array, off: Array, *, axis: int) -> Array:
    return np.moveaxis(np.where(indices[..., None] == np.arange(depth.item()), on, off), -1, axis)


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


table(
    {
        "TensorScatterUpdate": _scatter(None),
        "TensorScatterAdd": _scatter(np.add),
        "TensorScatterSub": _scatter(np.subtract),
        "TensorScatterMin": _scatter(np.minimum),
        "TensorScatterMax": _scatter(np.maximum),
        "Where": lambda x: np.argwhere(x),
        "ArgMax": lambda x, axis: x.argmax(axis.item()),
        "ArgMin": lambda x, axis: x.argmin(axis.item()),
    }
)
