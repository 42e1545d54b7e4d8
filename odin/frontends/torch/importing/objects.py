"""What a loop's body changes in Python's own objects. Three passes may not show its effect."""

import collections
import contextlib
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from odin.frontends.torch.importing.sizes import is_free
from odin.frontends.torch.places import is_cells
from odin.utils import nest


class Objects:
    """The numbers and lists in a module, local `variables` and `named` globals, at one time.

    Attributes:
        numbers: by their paths. A text or an array of NumPy counts as one.
        integers: those numbers and the lengths of those lists, except in PyTorch's own layers.
        lists: copies, by the ids of the lists and queues.
    """

    def __init__(self, module: Any, variables: Mapping[str, Any], named: Mapping[str, Any]) -> None:
        self.numbers: dict[str, Any] = {}
        self.integers: set[int] = set()
        self.lists: dict[int, Any] = {}
        pending = [*variables.items(), ("self", module)]
        self.integers |= {abs(x) for _, x in pending if type(x) is int}
        pending[:0] = [(name, x) for name, x in named.items() if isinstance(x, int | float)]
        visited = set()
        while pending:
            path, x = pending.pop()
            if isinstance(x, int | float | str | np.number):
                self.numbers[path.replace("._modules", "")] = repr(x)
            elif isinstance(x, np.ndarray):
                self.numbers[path] = hash(x.tobytes())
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


def contents(cells: Iterable[tuple[str, types.CellType]]) -> Iterator[tuple[str, Any]]:
    """The names and the values of the variables of a closure."""
    for name, cell in cells:
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents


def _parts(x: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(x, types.FunctionType) and is_cells(x.__code__.co_filename):
        return contents(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
    if isinstance(x, dict):
        return x.items()
    if isinstance(x, list | tuple | collections.deque):
        return enumerate(x)
    is_plain = not callable(x) and not isinstance(x, Iterable | types.ModuleType)
    return getattr(x, "__dict__", {}).items() if is_plain or isinstance(x, torch.nn.Module) else ()
