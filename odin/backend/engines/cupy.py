"""The NumPy engine on a GPU. NumPy hands most primitives' code on to CuPy; here are the rest."""

import functools
import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from odin.backend.engines.floor_division import FloorDivision
from odin.backend.engines.numpy import Library, NumpyEngine
from odin.backend.engines.scattering import summed_by_row
from odin.graph import long_sums
from odin.graph.primitives import elementwise, indexing, leaves, linalg, movement, reductions

# CuPy's own round a / b first, so that 1 // 0.1 is 10.
_DIVISION = FloorDivision(
    cupy.where, cupy.equal, cupy.zeros_like, cupy.fmod, cupy.rint, lambda x: x.dtype.kind == "f"
)


def _pad(x: Any, *, axis: int, start: int, step: int, size: int) -> Any:
    result = cupy.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    result[(slice(None),) * axis + (slice(start, start + x.shape[axis] * step, step),)] = x
    return result


def _sum(x: Any, *, axes: tuple[int, ...]) -> Any:
    wide = long_sums.accumulator(x.dtype, math.prod(x.shape[axis] for axis in axes))
    return x.sum(axes, wide, keepdims=True).astype(x.dtype, copy=False)


def _argmax(x: Any, *, axis: int) -> Any:
    """CuPy's own does not promise the first of several NaN."""
    best = (x == x.max(axis, keepdims=True)) | (x != x)
    return best.astype("int8").argmax(axis, keepdims=True)


def _flat_rows(indices: Any, batch: int, size: int) -> Any:
    groups = indices.shape[:batch] + (1,) * (indices.ndim - batch)
    return cupy.arange(math.prod(groups)).reshape(groups) * size + indices


def _gather(table: Any, indices: Any, *, batch: int) -> Any:
    rows = table.reshape(math.prod(table.shape[: batch + 1]), *table.shape[batch + 1 :])
    return rows.take(_flat_rows(indices, batch, table.shape[batch]) if batch else indices, 0)


def _scatter_add(updates: Any, indices: Any, *, batch: int, size: int) -> Any:
    groups, rest = indices.shape[:batch], updates.shape[indices.ndim :]
    sums = cupy.zeros((math.prod(groups) * size, math.prod(rest)), updates.dtype)
    if updates.size:
        rows = _flat_rows(indices, batch, size).reshape(-1)
        cupy.add.at(sums, *summed_by_row(cupy, rows, updates.reshape(indices.size, -1)))
    return sums.reshape(*groups, size, *rest)


# These go row by row, as kernels do. What cuSOLVER leaves of a bad matrix is not specified.
def _cholesky(a: Any) -> Any:
    u, columns = a.copy(), cupy.arange(a.shape[-1])
    for i in range(a.shape[-1]):
        row = u[..., i, :] - (u[..., :i, i, None] * u[..., :i, :]).sum(-2)
        u[..., i, :] = cupy.where(columns >= i, row / cupy.sqrt(row[..., i, None]), 0)
    return linalg.or_nan(cupy, u, u.diagonal(0, -2, -1) > 0)


def _lu(a: Any) -> Any:
    def for_each(n: int, step: Callable[..., Any], m: Any) -> Any:
        return functools.reduce(lambda m, j: step(j, m), range(n), m)

    return linalg.eliminate(cupy, a, for_each)


def _solve(a: Any, b: Any, *, kind: str, unit: bool) -> Any:
    x, n = b.copy(), a.shape[-1]
    for i in range(n) if kind == "lower" else reversed(range(n)):
        known = slice(0, i) if kind == "lower" else slice(i + 1, n)
        rest = x[..., i, :] - (a[..., i, known, None] * x[..., known, :]).sum(-2)
        x[..., i, :] = rest if unit else rest / a[..., i, i, None]
    return x if unit else linalg.or_nan(cupy, x, abs(a.diagonal(0, -2, -1)) > 0)


def _erf(x: Any) -> Any:
    from cupyx.scipy.special import erf

    return erf(x)


CUPY = Library(
    cupy,
    {
        leaves.CONSTANT: lambda *, value: cupy.asarray(value),
        leaves.SIZE: lambda *, size: cupy.asarray(np.array(size, np.int64)),
        leaves.IOTA: lambda *, size: cupy.arange(size, dtype=np.int64),
        elementwise.FLOOR_DIVIDE: _DIVISION.floor_divide,
        elementwise.MOD: _DIVISION.mod,
        elementwise.ERF: _erf,
        movement.PAD: _pad,
        reductions.SUM: _sum,
        reductions.PROD: lambda x, *, axes: x.prod(axes, x.dtype, keepdims=True),
        reductions.MAX: lambda x, *, axes: x.max(axes, keepdims=True),
        reductions.ARGMAX: _argmax,
        indexing.GATHER: _gather,
        indexing.SCATTER_ADD: _scatter_add,
        linalg.CHOLESKY: _cholesky,
        linalg.LU: _lu,
        linalg.SOLVE: _solve,
    },
)


class CupyEngine(NumpyEngine):
    """Runs a segment op by op on the current device, from CuPy's arrays."""

    on_host, library = False, CUPY

    def convolves(self, node: Any) -> bool:
        return False


ENGINE = CupyEngine()
