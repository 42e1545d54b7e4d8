"""The graphs that a `Trainer` builds from a model, and their compiled forms."""

__all__: list[str] = []
