"""Fourier transforms over the last one, two or three axes."""

from numpy import fft

from odin.frontends.tensorflow.registry import op


def _enter(suffix: str, rank: int) -> None:
    axes = range(-rank, 0)
    op(f"FFT{suffix}")(lambda x: fft.fftn(x, axes=axes))
    op(f"IFFT{suffix}")(lambda x: fft.ifftn(x, axes=axes))
    op(f"RFFT{suffix}")(lambda x, lengths: fft.rfftn(x, lengths.tolist(), axes))
    op(f"IRFFT{suffix}")(lambda x, lengths: fft.irfftn(x, lengths.tolist(), axes))


_enter("", 1)
_enter("2D", 2)
_enter("3D", 3)
