"""The graph that every engine runs. Internal: users reach it through `K` and `N`."""

from odin import _released

__all__: list[str] = []

_released.keep_names(__name__)
