"""Fourier transforms of real signals, and the frames of a short-time transform."""

import functools
from typing import Any

from odin.graph import sizes
from odin.graph.ops.arranging import concatenate, stack
from odin.graph.ops.coerce import as_float, as_size, as_tensor, broadcast_together, op, promote
from odin.graph.ops.logic import where
from odin.graph.ops.tiling import extend
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.fourier import IRFFT, RFFT, bins, is_mirrored, parts
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

ZEROS = (0, 0)


def with_length(x: Tensor, length: Dim) -> Tensor:
    """`x` with its last axis cut to `length`, or filled up with zeros."""
    kept = sizes.minimum(x.dims[-1], length)
    return extend(narrow(x, x.ndim - 1, 0, kept), x.ndim - 1, 0, length - kept, ZEROS)


def _checked(name: str, x: Tensor, n: Any, default: Any) -> tuple[Tensor, Dim]:
    """`x` and the number of points, which is `n` or else `default(length of x)`."""
    if not x.ndim:
        raise ValueError(f"{name} works along the last axis, but got a number")
    points = default(x.dims[-1]) if n is None else as_size(n)
    message = name + ": n must be at least 1, but is {} for shape {}"
    return require(x, Requirement(1, points, False, message, (points, x.dims))), points


@op
def rfft(x: Any, n: Any = None) -> tuple[Tensor, Tensor]:
    """`(real, imag)` of the `n // 2 + 1` bins of the Fourier transform along the last axis.

    `x` is first cut to `n` points, or filled up with zeros. The result is not scaled.
    """
    x, n = _checked("rfft", as_float(x), n, lambda length: length)
    real, imag = parts(RFFT(with_length(x, n)))
    return real, where(is_mirrored(n), imag, 0)


@op
def irfft(real: Any, imag: Any, n: Any = None) -> Tensor:
    """The signal of `n` points that has these bins. By default `n` is `2 * (bins - 1)`.

    The bins are first cut to `n // 2 + 1`, or filled up with zeros. `imag` is not read for the
    first bin, nor for the last if `n` is even.
    """
    if not as_tensor(imag).ndim and not (isinstance(imag, int | float) and imag == 0):
        raise TypeError("irfft: imag is a single number. Give both parts: irfft(*rfft(x), n)")
    real, imag = broadcast_together("irfft", *promote(real, imag, at_least="float"))
    real, n = _checked("irfft", real, n, lambda length: 2 * (length - 1))
    imag = where(is_mirrored(n), with_length(imag, bins(n)), 0)
    return IRFFT(stack([with_length(real, bins(n)), imag], -2), size=n)


def hops_in(size: int, hop: int) -> int:
    """How many hops a frame touches."""
    return -(-size // hop)


def frames_of(hops: Tensor, size: int, hop: int) -> Tensor:
    """From a signal `(..., count, hop)`, the `size` samples up to the end of each hop.

    The first `hops_in(size, hop) - 1` hops end no frame.
    """
    span, axis = hops_in(size, hop), hops.ndim - 2
    count = hops.dims[axis] - (span - 1)
    pieces = [narrow(hops, axis, i, count) for i in range(span)]
    pieces[0] = pieces[0][..., span * hop - size :]
    return concatenate(pieces, -1)


def overlap_added(frames: Tensor, hop: int) -> Tensor:
    """The first `count * hop` samples of the sum of frames `(..., count, size)`, `hop` apart."""
    *leading, count, size = frames.dims
    assert isinstance(size, int)
    axis = len(leading)

    def with_later(later: Tensor, piece: Tensor) -> Tensor:
        return narrow(extend(later, axis, 1, 0, ZEROS), axis, 0, count) + piece

    pieces = [with_length(frames[..., i : i + hop], hop) for i in range(0, size, hop)]
    return reshape(functools.reduce(with_later, reversed(pieces)), (*leading, count * hop))
