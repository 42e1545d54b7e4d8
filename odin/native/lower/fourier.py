"""Write Fourier transforms of a fixed size as passes of butterflies, which a kernel can run.

Their tables are constants of the graph, and so reach a kernel as its weights do.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from odin.graph import walk
from odin.graph.ops.arranging import concatenate, flip, stack
from odin.graph.ops.fourier import with_length
from odin.graph.primitives.fourier import IRFFT, RFFT, parts
from odin.graph.primitives.leaves import CONSTANT, argument
from odin.graph.primitives.movement import PAD, filled
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.tensor import Tensor
from odin.native.lower.butterflies import BUTTERFLIES, Layout

_RADICES = 4, 2, 3, 5, 7
Complex = tuple[Tensor, Tensor]  # the real parts, and the imaginary parts


def with_butterflies(
    outputs: Sequence[Tensor], keeps: Callable[[Tensor], bool] = lambda node: False
) -> list[Tensor]:
    """A copy of a graph, loops included, with no transform of a fixed size but those it `keeps`."""

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        copy = walk.remake(node, inputs)
        if node.op not in (SCAN, RFFT, IRFFT) or keeps(node):
            return copy
        if node.op is RFFT and (n := inputs[0].shape[-1]):
            return _rfft(inputs[0], n)
        if node.op is IRFFT and (n := node.shape[-1]):
            return _irfft(parts(inputs[0]), n)
        return loop_with_butterflies(copy) if node.op is SCAN else copy

    return walk.transform(outputs, visit)


def step_with_butterflies(loop: Loop) -> tuple[Loop, list[Tensor]]:
    """`loop` with passes for its transforms, and the tables that are its new last invariants."""
    if not any(x.op in (RFFT, IRFFT) for x in walk.with_bodies(walk.body(loop))):
        return loop, []
    results = with_butterflies(loop.results)
    tables = [x for x in walk.toposort(results) if x.op is CONSTANT and x.dims]
    own = {x: argument(x.dims, x.dtype) for x in tables}
    loop = replace(loop, invariants=(*loop.invariants, *own.values()))
    return loop.with_results(walk.transform(results, known=own)), tables


def loop_with_butterflies(scan: Tensor) -> Tensor:
    """`scan` with passes for the transforms of its step."""
    loop, tables = step_with_butterflies(scan.attrs["loop"])
    if loop is scan.attrs["loop"]:
        return scan
    return SCAN(*scan.inputs, *tables, **scan.attrs | {"loop": loop})


def _rfft(x: Tensor, n: int) -> Tensor:
    """With an even `n`, each two samples are one complex point."""
    if n % 2:
        real, imag = _halves(_transform(with_length(x, 2 * n), n))
        return stack([with_length(real, n // 2 + 1), with_length(imag, n // 2 + 1)], -2)
    halves = _halves(_transform(x, n // 2, from_pairs=True))
    real, imag = (concatenate([part, part[..., :1]], -1) for part in halves)
    return stack(_untangled((real, imag), (flip(real, -1), flip(imag, -1)), n), -2)


def _irfft(spectrum: Complex, n: int) -> Tensor:
    """An inverse is the transform of the bins in the other order, or else of their conjugates."""
    real, imag = spectrum
    if n % 2:
        scale = _table(np.where(np.arange(n // 2 + 1), 2, 1) / n, real)
        points = [with_length(real * scale, n), with_length(-imag * scale, n)]
        return _halves(_transform(concatenate(points, -1), n))[0]
    half = n // 2
    backwards = flip(real, -1)[..., :half], flip(imag, -1)[..., :half]
    real, imag = _untangled(backwards, (real[..., :half], imag[..., :half]), n)
    return _transform(concatenate([real * (1 / half), imag * (1 / half)], -1), half, to_pairs=True)


def _untangled(z: Complex, mirrored: Complex, n: int) -> Complex:
    """Between the transform of `n` samples and that of the same as `n / 2` complex points."""
    turn = -0.5j * _roots(np.arange(n // 2 + 1), n)
    real, imag = _times((z[0] - mirrored[0], z[1] + mirrored[1]), turn)
    return (z[0] + mirrored[0]) * 0.5 + real, (z[1] - mirrored[1]) * 0.5 + imag


def _transform(x: Tensor, n: int, from_pairs: bool = False, to_pairs: bool = False) -> Tensor:
    """Of `n` complex points. The last axis has all real parts first, or else each in its pair."""
    radices = _radices(n)
    if radices is None:
        real, imag = _by_convolution((x[..., ::2], x[..., 1::2]) if from_pairs else _halves(x), n)
        if not to_pairs:
            return concatenate([real, imag], -1)
        spread = {"axis": x.ndim - 1, "step": 2, "size": 2 * n}
        return PAD(real, start=0, **spread) + PAD(imag, start=1, **spread)

    def layout(done: int) -> Layout:
        """Whichever there are more of lie side by side: transforms, or the points of each."""
        if (done == 1 and from_pairs) or (done == n and to_pairs):
            return Layout(1, 2, 2)
        return Layout(n, n // done, 1) if done * done < n else Layout(n, 1, done)

    done = 1
    for radix in radices:
        after = done * radix
        turns = _roots(np.outer(np.arange(1, radix), np.arange(n // after)), n // done)
        twiddles = [_table(np.ravel([turns.real, turns.imag]), x)] if after < n else []
        layouts = {"reads": layout(done), "writes": layout(after)}
        x = BUTTERFLIES(x, *twiddles, radix=radix, done=done, **layouts)
        done = after
    return x


def _by_convolution(z: Complex, n: int) -> Complex:
    """Bluestein's way for any `n`: a convolution with a chirp, by two transforms of a good size."""
    size = next(size for size in itertools.count(2 * n - 1) if _radices(size))
    chirp = _roots(np.arange(n) ** 2, 2 * n)
    gap = np.zeros(size - (2 * n - 1))
    response = np.fft.fft(np.concatenate([chirp, gap, chirp[:0:-1]]).conj()) / size
    zeros = filled(0, (*z[0].dims[:-1], size - n), z[0].dtype)
    real, imag = _times(z, chirp)
    spectrum = _halves(_transform(concatenate([real, zeros, imag, zeros], -1), size))
    real, imag = _times(spectrum, response)
    # With the two parts exchanged before and after it, a transform is an inverse.
    imag, real = _halves(_transform(concatenate([imag, real], -1), size))
    return _times((real[..., :n], imag[..., :n]), chirp)


def _radices(n: int) -> list[int] | None:
    """The radix of each pass; None if `n` has a larger prime factor."""
    found = []
    for radix in _RADICES:
        while n % radix == 0:
            found.append(radix)
            n //= radix
    return found if n == 1 else None


def _roots(powers: np.ndarray, n: int) -> np.ndarray:
    """`exp(-2j * pi / n)` to the `powers`."""
    return np.exp(-2j * np.pi * (powers % n) / n)


def _table(values: np.ndarray, like: Tensor) -> Tensor:
    return CONSTANT(value=values.astype(like.dtype))


def _halves(x: Tensor) -> Complex:
    half = x.dims[-1] // 2
    return x[..., :half], x[..., half:]


def _times(z: Complex, factors: np.ndarray) -> Complex:
    """`z` times as many of the complex `factors` as it has points."""
    real, imag = (_table(part, z[0])[: z[0].dims[-1]] for part in (factors.real, factors.imag))
    return z[0] * real - z[1] * imag, z[0] * imag + z[1] * real
