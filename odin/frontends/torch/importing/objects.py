"""What a loop's body changes in Python's own objects. Three passes may not show its effect."""

import collections
import contextlib
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from odin.frontends.torch.importing.sizes import is_free
from odin.utils import nest


class Objects:
    """The numbers and the lists that a module and some local variables hold, at one moment.

    Attributes:
        numbers: by their paths.
        integers: those numbers and the lengths of those lists, except in PyTorch's own layers.
        lists: copies, by the ids of the lists and queues.
    """

    def __init__(self, module: Any, cells: Mapping[str, types.CellType]) -> None:
        self.numbers: dict[str, str] = {}
        self.integers: set[int] = set()
        self.lists: dict[int, Any] = {}
        pending = [("self", module)]
        for name, cell in cells.items():
            with contextlib.suppress(ValueError):  # it has no value yet
                pending.insert(0, (name, cell.cell_contents))
        self.integers |= {abs(x) for _, x in pending if type(x) is int}
        visited = set()
        while pending:
            path, x = pending.pop()
            if isinstance(x, int | float | np.number):
                self.numbers[path.replace("._modules", "")] = repr(x)
            elif id(x) not in visited and not torch.is_tensor(x) and not is_free(x):
                visited.add(id(x))
                parts = list(_parts(x))
                pending += [(f"{path}.{key}", item) for key, item in parts]
                if not type(x).__module__.startswith("torch."):
                    self.integers |= {len(parts), *(abs(y) for _, y in parts if type(y) is int)}
                if isinstance(x, list | collections.deque):
                    self.lists[id(x)] = x.copy()

    def changed_numbers(self, later: "Objects") -> list[str]:
        """Their paths."""
        return [path for path, x in self.numbers.items() if later.numbers.get(path, x) != x]

    def in_moving_places(self, later: "Objects") -> Iterator[Any]:
        """The items that two steps may both read, though they read different places of a list."""
        for key, old in self.lists.items():
            if list(map(id, old)) != list(map(id, later.lists.get(key, old))):
                items = nest.flatten(list(old))
                counts = collections.Counter(map(id, items))
                yield from (x for x in items if counts[id(x)] > 1 or not isinstance(old, list))


def _parts(x: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(x, dict):
        return x.items()
    if isinstance(x, list | tuple | collections.deque):
        return enumerate(x)
    is_plain = not callable(x) and not isinstance(x, Iterable | types.ModuleType)
    return getattr(x, "__dict__", {}).items() if is_plain or isinstance(x, torch.nn.Module) else ()
