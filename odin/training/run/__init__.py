"""One run of `fit`: its loop, callbacks, history and checkpoints."""

__all__: list[str] = []
