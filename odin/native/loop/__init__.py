"""A loop as a kernel: from its `body`, through `stages` and `storage`, to its `plan` in the IR."""

__all__: list[str] = []
