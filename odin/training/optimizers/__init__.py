"""The base class, the usual rules, and the user's own."""

__all__: list[str] = []
