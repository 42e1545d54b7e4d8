"""Fourier transforms. Their last axis holds a real number, or the two parts of a complex one."""

from typing import Any

from odin import backend as K
from odin.frontends.core import fourier
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.table import dims_in, expect, integers, rule
from odin.frontends.pairs import Complex, is_complex, pair, parts
from odin.graph.ops.coerce import as_axis
from odin.graph.tensor import Tensor
from odin.utils import nest


def _numbers(x: Tensor) -> Any:
    refuse_unless(x.shape[-1] in (1, 2), f"the last axis of {x.shape} must be fixed, at 1 or 2")
    return x[..., 0] if x.shape[-1] == 1 else Complex(x[..., 0], x[..., 1])


def _forward(x: Any, axis: int, onesided: int) -> Any:
    expect(not (onesided and is_complex(x)), "a complex signal has no one-sided transform")
    return K.stack(list((fourier.rfft if onesided else fourier.fft)(x, [axis])), -1)


@rule("DFT")
def _dft(
    x: Tensor,
    dft_length: Any = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    version: int,
) -> Any:
    if axis is None:
        axis = 1 if version < 20 else -2
    axis = as_axis(integers(axis, "axis")[0] if isinstance(axis, Tensor) else axis, x.ndim, "DFT")
    expect(axis < x.ndim - 1, "the last axis holds the parts of a number")
    z = _numbers(x)
    n = None if dft_length is None else dims_in(dft_length, "dft_length")[0]
    if inverse and onesided:
        return fourier.irfft(pair(*parts(z)), [axis], n)[..., None]
    z = z if n is None else fourier.fitted(z, [axis], [n])
    return K.stack(list(fourier.ifft(z, [axis])), -1) if inverse else _forward(z, axis, onesided)


@rule("STFT")
def _stft(
    x: Tensor, step: Tensor, window: Any = None, length: Any = None, *, onesided: int = 1
) -> Any:
    expect(x.ndim in (2, 3) and (window is None or window.ndim == 1), "an input has the wrong rank")
    (hop,) = integers(step, "frame_step")
    size: Any = x.shape[1] if window is None else window.shape[0]
    if length is not None:
        (size,) = integers(length, "frame_length")
    refuse_unless(size is not None, "the length of a frame must be fixed")
    expect(min(size, hop) > 0, "frame_step and frame_length must be positive")
    signal = x if x.ndim == 2 else _numbers(x)  # PyTorch writes a real signal with two axes
    taper = 1 if window is None else window
    frames = nest.map_leaves(lambda part: fourier.frames(part, size, hop) * taper, signal)
    return _forward(frames, 2, onesided)
