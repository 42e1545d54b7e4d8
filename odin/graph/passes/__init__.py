"""Passes over the compiler's private copy of a graph. None changes what the graph computes."""

__all__: list[str] = []
