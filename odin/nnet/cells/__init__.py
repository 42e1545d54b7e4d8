"""Cells: the base class, the built-in ones, and cells made from other cells."""

__all__: list[str] = []
