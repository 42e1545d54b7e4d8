"""Rules for Fourier transforms, and for their windows."""

from collections.abc import Sequence
from typing import Any

import torch

from odin import backend as K
from odin.frontends import pairs
from odin.frontends.core import fourier
from odin.frontends.pairs import Complex
from odin.frontends.torch.aten.rules import Rule, require
from odin.graph.ops.coerce import as_size
from odin.graph.tensor import Tensor

_TABLES = "hann_window hamming_window blackman_window bartlett_window kaiser_window"
_TABLES += " fft_fftfreq fft_rfftfreq"


def _scaled(y: Any, signal: Any, axes: Sequence[int], halves: int) -> Any:
    """`y` times the number of points of `signal`, to the power of so many `halves`."""
    if not halves:
        return y
    factor = fourier.points(signal, axes) ** (halves / 2)
    return pairs.multiply(y, factor) if pairs.is_complex(y) else y * factor


# PyTorch's `normalization` is 0 for no factor, 1 for `1 / sqrt(n)`, and 2 for `1 / n`.
def _from_real(x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Any:
    return _scaled((fourier.rfft if onesided else fourier.fft)(x, axes), x, axes, -normalization)


def _to_real(z: Complex, axes: Sequence[int], normalization: int, n: Any) -> Any:
    x = fourier.irfft(z, axes, as_size(n))
    return _scaled(x, x, axes, 2 - normalization)


def _complex(z: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Any:
    if forward:
        return _scaled(fourier.fft(z, axes), z, axes, -normalization)
    return _scaled(fourier.ifft(z, axes), z, axes, 2 - normalization)


def _table(name: str) -> Rule:
    """An op that takes only numbers, so that PyTorch can compute it beforehand."""

    def rule(*numbers: Any) -> Any:
        require(all(isinstance(x, int | float) for x in numbers), "a window whose size is free")
        values = getattr(torch.ops.aten, name)(*numbers, dtype=torch.float64, device="cpu")
        return K.constant(values.tolist())

    return rule


RULES = {name: _table(name) for name in _TABLES.split()}
COMPLEX: dict[str, Rule] = {"_fft_r2c": _from_real, "_fft_c2r": _to_real, "_fft_c2c": _complex}
