"""The NumPy engine on a GPU. NumPy hands most primitives' code on to CuPy; here are the rest."""

import functools
import math
from typing import Any

import cupy
import numpy as np

from odin.backend.engines.numpy import Library, NumpyEngine
from odin.backend.engines.scattering import summed_by_row
from odin.graph import long_sums
from odin.graph.passes import workarounds
from odin.graph.passes.elimination import BY_ELIMINATION
from odin.graph.primitives import elementwise, fourier, leaves, movement, reductions


def _pad(x: Any, *, axis: int, start: int, step: int, size: int) -> Any:
    result = cupy.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    result[(slice(None),) * axis + (slice(start, start + x.shape[axis] * step, step),)] = x
    return result


def _sum(x: Any, *, axes: tuple[int, ...]) -> Any:
    wide = long_sums.accumulator(x.dtype, math.prod(x.shape[axis] for axis in axes))
    return x.sum(axes, wide, keepdims=True).astype(x.dtype, copy=False)


def _add_rows(terms: Any, rows: Any, *, size: int, most_terms: int) -> Any:
    sums = cupy.zeros((size, terms.shape[1]), terms.dtype)
    if terms.size:
        cupy.add.at(sums, *summed_by_row(cupy, rows, terms))
    return sums


def _erf(x: Any) -> Any:
    from cupyx.scipy.special import erf

    return erf(x)


CUPY = Library(
    cupy,
    {
        leaves.CONSTANT: lambda *, value: cupy.asarray(value),
        leaves.SIZE: lambda *, size: cupy.asarray(np.array(size, np.int64)),
        leaves.IOTA: lambda *, size: cupy.arange(size, dtype=np.int64),
        workarounds.QUOTIENT: lambda a, b: (a - cupy.fmod(a, b)) // b,
        workarounds.FMOD: cupy.fmod,
        elementwise.ERF: _erf,
        fourier.RFFT: functools.partial(fourier.compute_rfft, xp=cupy),
        fourier.IRFFT: functools.partial(fourier.compute_irfft, xp=cupy),
        movement.PAD: _pad,
        reductions.SUM: _sum,
        reductions.PROD: lambda x, *, axes: x.prod(axes, x.dtype, keepdims=True),
        reductions.MAX: lambda x, *, axes: x.max(axes, keepdims=True),
        workarounds.ADD_ROWS: _add_rows,
    },
    (
        workarounds.floor_division,
        workarounds.argmax_by_max,
        workarounds.gather_of_rows,
        workarounds.scatter_to_rows,
        *BY_ELIMINATION,  # what cuSOLVER leaves of a bad matrix is not specified
    ),
)


class CupyEngine(NumpyEngine):
    """Runs a segment op by op on the current device, from CuPy's arrays."""

    on_host, library = False, CUPY


ENGINE = CupyEngine()
