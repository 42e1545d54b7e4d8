"""Loops: tracing a step into a closed body, guarding it against masks, and differentiating it."""

__all__: list[str] = []
