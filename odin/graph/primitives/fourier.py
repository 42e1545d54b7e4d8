"""The Fourier transform of real signals along the last axis, with NumPy's scaling.

A **spectrum** is `(..., 2, n // 2 + 1)`: the real parts of the bins, then the imaginary parts.
"""

from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.primitives.definition import Primitive, Type
from odin.graph.primitives.elementwise import cast, select
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.movement import broadcast, narrow, reshape
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_EMPTY = "a Fourier transform needs at least one point"


def bins(n: Dim) -> Dim:
    """The length of the spectrum of `n` points."""
    return sizes.floordiv(n, 2) + 1


def parts(spectrum: Tensor) -> tuple[Tensor, Tensor]:
    """The real parts and the imaginary parts."""
    dims = (*spectrum.dims[:-2], spectrum.dims[-1])
    real, imag = (reshape(narrow(spectrum, spectrum.ndim - 2, i, 1), dims) for i in (0, 1))
    return real, imag


def is_mirrored(n: Dim) -> Tensor:
    """Whether each bin has a mirror image in the full transform. The other bins are real."""
    position = IOTA(size=bins(n))
    return (position > 0) & (position * 2 < size_tensor(n))


def _copies(spectrum: Tensor, n: Dim) -> Tensor:
    """How many bins of the full transform each element stands for."""
    return broadcast(cast(is_mirrored(n), spectrum.dtype) + 1, spectrum.dims)


def _possible(spectrum: Tensor, n: Dim) -> Tensor:
    """`spectrum` with zero for the imaginary parts that no real signal has."""
    is_real_part = reshape(IOTA(size=2) < 1, (2, 1))
    return select(broadcast(is_real_part | is_mirrored(n), spectrum.dims), spectrum, 0)


def _infer_rfft(rule: ShapeRule, x: Tensor) -> Type:
    rule.check(x.ndim >= 1, "a number has no Fourier transform")
    rule.at_most(1, x.dims[-1], _EMPTY)
    return (*x.dims[:-1], 2, bins(x.dims[-1])), rule.dtype(FLOATS, x)


def compute_rfft(x: Any, xp: Any = np) -> Any:
    """`RFFT` by a module `xp` that is like NumPy."""
    from scipy import fft  # NumPy's own takes twice as long in float32

    spectrum = (fft if xp is np else xp.fft).rfft(x)
    return xp.stack([spectrum.real, spectrum.imag], -2)


def _rfft_gradient(node: Tensor, g: Tensor, _: int) -> Tensor:
    n = node.inputs[0].dims[-1]
    return IRFFT(_possible(g, n) / _copies(g, n), size=n) * cast(size_tensor(n), g.dtype)


RFFT: Primitive = Primitive(
    "rfft",
    _infer_rfft,
    compute_rfft,
    _rfft_gradient,
    lambda node: [[*range(node.ndim - 2), None]],
)


def _infer_irfft(rule: ShapeRule, spectrum: Tensor, *, size: Dim) -> Type:
    rule.check(spectrum.dims[-2:-1] == (2,), f"shape {spectrum.shape} holds no spectrum")
    rule.at_most(1, size, _EMPTY)
    rule.same(spectrum.dims[-1], bins(size), "it has {} bins, and needs {}")
    return (*spectrum.dims[:-2], size), rule.dtype(FLOATS, spectrum)


def compute_irfft(spectrum: Any, xp: Any = np, *, size: int) -> Any:
    """`IRFFT` by a module `xp` that is like NumPy."""
    return xp.fft.irfft(spectrum[..., 0, :] + 1j * spectrum[..., 1, :], size)


def _irfft_gradient(node: Tensor, g: Tensor, _: int) -> Tensor:
    n, spectrum = node.attrs["size"], RFFT(g)
    return spectrum * (_copies(spectrum, n) / cast(size_tensor(n), g.dtype))


# The signal of `size` points. The imaginary part of a bin that is not mirrored must be zero, since
# libraries differ on what they make of it.
IRFFT: Primitive = Primitive(
    "irfft",
    _infer_irfft,
    compute_irfft,
    _irfft_gradient,
    lambda node: [[*range(node.ndim - 1), None, None]],
)
