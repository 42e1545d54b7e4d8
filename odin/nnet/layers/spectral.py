"""The short-time Fourier transform and its inverse. Both are causal, so they stream."""

from typing import Any

import numpy as np

from odin import backend as K
from odin.graph import sizes
from odin.graph.arrays import as_array
from odin.graph.ops.coerce import as_float, as_tensor, op
from odin.graph.ops.fourier import ZEROS, frames_of, hops_in, overlap_added
from odin.graph.ops.tiling import extend
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.tensor import Tensor
from odin.nnet.core.arguments import positive, with_dims
from odin.nnet.core.layer import Layer
from odin.nnet.core.masks import clear

_LEAST_COVER = 1e-11  # of the largest; below it, rounding is all that is left of a sample


class _Framed(Layer):
    """A layer whose frames have `size` samples, start `hop` apart, and are weighted by `window`."""

    def __init__(
        self, size: int, hop: int, window: Any = "hann", *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        kind = type(self).__name__
        self.size = positive(size, f"{kind}: size")
        self.hop = positive(hop, f"{kind}: hop")
        self.window = window
        self._taper()  # checks the options

    def _taper(self) -> np.ndarray:
        """What each frame is multiplied by."""
        from scipy.signal import get_window

        kind, window = type(self).__name__, self.window
        match window:
            case str():
                window = get_window(window, self.size)
            case [str(), *_]:  # a name with parameters; a config holds them as a list
                window = get_window(tuple(window), self.size)
        if np.shape(window) != (self.size,) or not np.isfinite(window).all():
            raise ValueError(
                f'{kind}: window must be a name such as "hann", or {self.size} finite numbers; '
                f"got {self.window!r}"
            )
        return as_array(window, "float64", f"{kind}: window")


class STFT(_Framed):
    """From `(batch, samples)` to `(batch, samples // hop, size // 2 + 1, 2)`: real, imaginary.

    Frame `t` ends with sample `(t + 1) * hop - 1`, and has zeros before the signal's start.
    `window` is what `scipy.signal.get_window` takes, or an array of `size` numbers.
    """

    def call(self, x: Tensor, mask: Any = None) -> Tensor:
        if x.ndim != 2:
            raise ValueError(f"STFT takes (batch, samples), got shape {x.shape}")
        hops = _in_hops(clear(as_float(x), mask, "STFT"), mask, self.hop)
        hops = extend(hops, 1, hops_in(self.size, self.hop) - 1, 0, ZEROS)
        frames = frames_of(hops, self.size, self.hop) * as_tensor(self._taper(), hops.dtype)
        return clear(K.stack(K.fft.rfft(frames), -1), self.output_mask(mask), "STFT")

    def output_mask(self, mask: Any) -> Any:
        return None if mask is None else _whole_hops(mask, self.hop)


class InverseSTFT(_Framed):
    """From `(batch, frames, size // 2 + 1, 2)` to `(batch, frames * hop)`.

    After an `STFT` with the same options it gives the signal, `size - hop` samples late.
    """

    def _taper(self) -> np.ndarray:
        """The window, over the sum of its squares in all the frames that cover each sample."""
        window, phase = super()._taper(), np.arange(self.size) % self.hop
        cover = np.bincount(phase, window**2, self.hop)
        if cover.min() <= _LEAST_COVER * cover.max():
            raise ValueError(
                f"InverseSTFT: frames of {self.size} samples that are {self.hop} apart cannot be "
                "inverted with this window, since some samples have no weight in any frame. "
                "Use a smaller hop, or a window with no zeros."
            )
        taper: np.ndarray = window / cover[phase]
        return taper

    def call(self, x: Tensor, mask: Any = None) -> Tensor:
        bins = self.size // 2 + 1
        message = f"InverseSTFT takes (batch, frames, {bins}, 2), got shape {{}}"
        x = with_dims(as_float(x), (None, None, bins, 2), message, x.dims)
        x = clear(x, mask, "InverseSTFT")
        frames = K.fft.irfft(x[..., 0], x[..., 1], self.size) * as_tensor(self._taper(), x.dtype)
        return clear(overlap_added(frames, self.hop), self.output_mask(mask), "InverseSTFT")

    def output_mask(self, mask: Any) -> Any:
        return None if mask is None else K.repeat(mask, self.hop, 1)


def _in_hops(x: Tensor, mask: Any, hop: int) -> Tensor:
    """`x` as `(batch, count, hop)`. Under a mask, a hop starts at the first sample of each row."""
    batch, samples = x.dims
    count = sizes.floordiv(samples, hop)
    if mask is not None and hop > 1:
        first = K.argmax(extend(K.cast(K.cast(mask, "bool"), "int32"), 1, 0, 1, ZEROS), 1)
        positions = K.arange(count * hop) + first[:, None] % hop
        x = GATHER(extend(x, 1, 0, hop, ZEROS), positions, batch=1)
    return reshape(narrow(x, 1, 0, count * hop), (batch, count, hop))


@op
def _whole_hops(mask: Any, hop: int) -> Tensor:
    """A frame needs all the samples of its last hop, and has their mean weight."""
    mask = as_tensor(mask)
    if mask.ndim != 2:
        raise ValueError(f"STFT takes a mask (batch, samples), got shape {mask.shape}")
    hops = _in_hops(mask, mask, hop)
    is_whole: Tensor = K.all(hops, 2)
    return is_whole if mask.dtype == "bool" else K.where(is_whole, K.mean(hops, 2), 0)
