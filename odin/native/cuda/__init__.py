"""Kernels for NVIDIA GPUs, through CuPy: the three `mappings` of a loop, and maps."""

__all__: list[str] = []
