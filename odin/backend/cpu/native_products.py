"""The NumPy engine's large products, convolutions and gradients of tables, on the loops' runtime.

So they share the loops' threads, and two pools never spin against each other.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from odin.backend.actions import Action, SizeOf
from odin.graph.long_sums import BLOCKED_SUM
from odin.graph.primitives.convolution import CONV, CONVOLUTIONS, parts
from odin.graph.primitives.indexing import SCATTER_ADD
from odin.graph.primitives.products import extents, product_of
from odin.graph.tensor import Tensor
from odin.native.cpu.runtime import ProductLibrary, Resources
from odin.native.lower.nests import dense_strides


def build_for(node: Tensor, resources: Resources) -> ProductLibrary:
    """What must be loaded for the `product_action` of a node."""
    if node.op in CONVOLUTIONS:
        return ProductLibrary(node.dtype, "windows")
    return resources.products(node.dtype)


def product_action(node: Tensor, resources: Resources) -> Action:
    """The action for a group of `GroupKind.PRODUCT`. A convolution must be `is_direct`."""
    bind = _product if node.op.product else _scatter if node.op is SCATTER_ADD else _convolution
    return Action(lambda size_of: bind(node, size_of, resources), node.inputs, [node], single=True)


def _product(node: Tensor, size_of: SizeOf, resources: Resources) -> Callable[..., np.ndarray]:
    (_, m, k, n), shape = extents(node, size_of), tuple(map(size_of, node.dims))
    multiply = resources.multiplier(m, k, n, node.dtype)
    if product_of(node).is_against_matrix:
        return lambda a, b: multiply(a.reshape(m, k), b)[0].reshape(shape)
    return lambda a, b: multiply(a.reshape(k, m).T, b.reshape(k, n))[0]


def _scatter(node: Tensor, size_of: SizeOf, resources: Resources) -> Callable[..., np.ndarray]:
    m, *rest = shape = tuple(map(size_of, node.dims))
    k, n = math.prod(map(size_of, node.inputs[1].dims)), math.prod(rest)
    scatter = resources.scatterer(m, k, n, node.dtype)

    def run(updates: np.ndarray, indices: np.ndarray) -> np.ndarray:
        rows = indices.ravel()
        return scatter(updates.reshape(k, n), rows, rows.argsort(kind="stable"))[0].reshape(shape)

    return run


def _convolution(node: Tensor, size_of: SizeOf, resources: Resources) -> Callable[..., np.ndarray]:
    """A product that reads the windows where they lie: no array of patches is made."""
    x, w, y = (tuple(map(size_of, part.dims)) for part in parts(node))
    strides, rows = list(map(size_of, dense_strides(x))), len(x) - len(w) + 1

    def offsets(shape: Sequence[int], strides: Sequence[int], steps: Sequence[int]) -> np.ndarray:
        axes = (np.arange(n) * a * b for n, a, b in zip(shape, strides, steps, strict=True))
        return np.sum(np.broadcast_arrays(*np.ix_(*axes)), 0, np.int64).ravel()

    windows = offsets(y[:-1], strides[:-1], (1,) * rows + node.attrs["strides"])
    cells = offsets(w[:-1], strides[rows:], (*node.attrs["dilation"], 1))
    row_at, depth_at, shape = (windows, cells, y) if node.op is CONV else (cells, windows, w)
    m, k, n, elements = len(row_at), len(depth_at), shape[-1], math.prod(x)
    pieces = [slice(start, start + BLOCKED_SUM) for start in range(0, max(k, 1), BLOCKED_SUM)]
    calls = [resources.multiplier(m, len(depth_at[i]), n, node.dtype, elements) for i in pieces]

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = a.ravel(), b.reshape(k, n)
        sums = [f(a, b[i], row_at, depth_at[i])[0] for f, i in zip(calls, pieces, strict=True)]
        total = sums[0] if len(sums) == 1 else np.sum(sums, 0, np.float64).astype(node.dtype)
        return total.reshape(shape)

    return run
