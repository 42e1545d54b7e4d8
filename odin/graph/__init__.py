"""The graph that every engine runs. Internal: users reach it through `K` and `N`."""

__all__: list[str] = []
