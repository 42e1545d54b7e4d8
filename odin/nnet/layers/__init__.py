"""The built-in layers."""

__all__: list[str] = []
