"""Gathering, searching and sorting."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from odin.deploy.tf.registry import op, table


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
        "Where": lambda x: np.argwhere(x),
        "ArgMax": lambda x, axis: x.argmax(axis.item()),
        "ArgMin": lambda x, axis: x.argmin(axis.item()),
    }
)
