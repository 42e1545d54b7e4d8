"""`K.fft`: Fourier transforms of real signals, with NumPy's scaling."""

from odin.graph.ops.fourier import irfft, rfft

__all__ = ["irfft", "rfft"]
