"""The transforms of other libraries, on `K.fft`: of complex signals, on any axes, and in frames."""

import functools
from collections.abc import Sequence
from typing import Any

from odin import backend as K
from odin.frontends import pairs
from odin.frontends.pairs import Complex
from odin.graph import sizes
from odin.graph.ops.fourier import ZEROS, frames_of, hops_in, overlap_added, with_length
from odin.graph.ops.tiling import extend
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow, swap
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.utils import nest


def _swapped(x: Any, axis: int) -> Any:
    """`x`, real or complex, with `axis` for its last."""
    return nest.map_leaves(lambda part: swap(part, axis, -1), x)


def fitted(x: Any, axes: Sequence[int], lengths: Sequence[Dim]) -> Any:
    """`x` with each of `axes` cut to its length, or filled up with zeros."""
    for axis, n in zip(axes, lengths, strict=True):
        x = nest.map_leaves(functools.partial(with_length, length=n), _swapped(x, axis))
        x = _swapped(x, axis)
    return x


def _all_bins(x: Tensor) -> Complex:
    """The transform of a real signal, with the mirror images of its bins."""
    real, imag = K.fft.rfft(x)
    count = x.dims[-1] - real.dims[-1]
    same, opposite = (K.flip(narrow(part, x.ndim - 1, 1, count), -1) for part in (real, imag))
    return Complex(K.concatenate([real, same], -1), K.concatenate([imag, -opposite], -1))


def fft(x: Any, axes: Sequence[int]) -> Any:
    """The transform of a real or complex `x`."""
    for axis in axes:
        x = _swapped(x, axis)
        if pairs.is_complex(x):
            a, b = map(_all_bins, x)
            x = Complex(a.real - b.imag, a.imag + b.real)
        else:
            x = _all_bins(x)
        x = _swapped(x, axis)
    return x


def ifft(x: Any, axes: Sequence[int]) -> Complex:
    """The inverse of `fft`."""
    z = fft(pairs.conjugate(x) if pairs.is_complex(x) else x, axes)
    return pairs.divide(pairs.conjugate(z), points(z, axes))


def rfft(x: Tensor, axes: Sequence[int]) -> Any:
    """The transform of a real `x`, without the mirror images on the last of `axes`."""
    return fft(_swapped(Complex(*K.fft.rfft(_swapped(x, axes[-1]))), axes[-1]), axes[:-1])


def irfft(z: Complex, axes: Sequence[int], n: Dim | None) -> Any:
    """The inverse of `rfft`, with `n` points on the last of `axes`."""
    real, imag = _swapped(ifft(z, axes[:-1]) if axes[:-1] else z, axes[-1])
    return _swapped(K.fft.irfft(real, imag, n), axes[-1])


def points(x: Tensor | Complex, axes: Sequence[int]) -> Any:
    """The number of elements on `axes`, as a float."""
    count = size_tensor(sizes.product(x.dims[axis] for axis in axes))
    return K.cast(count, pairs.PARTS.get(x.dtype, x.dtype))


def frames(x: Tensor, size: int, hop: int) -> Tensor:
    """Each whole frame of the last axis, from its start: `(..., count, size)`."""
    *leading, length = x.dims
    message = f"a signal of {{}} samples is shorter than its frames of {size}"
    x = require(x, Requirement(size, length, False, message, (length,)))
    lead = hops_in(size, hop) * hop - size
    count = sizes.floordiv(length + lead, hop)
    x = narrow(extend(x, x.ndim - 1, lead, 0, ZEROS), x.ndim - 1, 0, count * hop)
    return frames_of(K.reshape(x, (*leading, count, hop)), size, hop)


def added(parts: Tensor, axis: int, hop: int, length: Dim) -> Any:
    """The sum of frames that follow along `axis`, `hop` apart. The last axis has their samples."""
    if not (size := parts.shape[-1]):
        raise NotImplementedError("the length of a frame must be fixed, and not 0")
    last = parts.ndim - 2
    parts = extend(swap(parts, axis, last), last, 0, hops_in(size, hop) - 1, ZEROS)
    return swap(with_length(overlap_added(parts, hop), length), axis, last)
