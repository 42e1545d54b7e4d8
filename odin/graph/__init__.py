"""The graph that every engine runs. Internal: `odin.backend` and `odin.nnet` are its public face."""

__all__: list[str] = []
