"""Find the Python loops that a call of PyTorch code reaches, and describe their steps."""

__all__: list[str] = []
