"""What a step's code mentions, which tells a snapshot where to look."""

import dis
import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

from odin.frontends.torch.places import is_cells
from odin.utils.reads import with_inner

_IMPLIED = ("forward", "backward", "setup_context")
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}


class Names:
    """The attributes and the globals that a step's code is known to mention. They only grow.

    If `is_complete`, the caller adds all code that runs, so a snapshot adds none that it finds.
    """

    def __init__(self, attributes: Iterable[str] = (), is_complete: bool = False) -> None:
        self.attributes = frozenset({*attributes, *_IMPLIED})
        self.scopes: dict[int, tuple[dict[str, Any], frozenset[str]]] = {}
        self.is_complete = is_complete
        self._seen: dict[tuple[int, int], types.CodeType] = {}

    def add_globals(self, scope: dict[str, Any], names: frozenset[str]) -> bool:
        """Say whether any of them is new."""
        _, known = self.scopes.get(id(scope), (scope, frozenset()))
        self.scopes = self.scopes | {id(scope): (scope, known | names)}
        return not names <= known

    def add_code(self, code: types.CodeType, scope: dict[str, Any]) -> bool:
        """Take in the names of a function, and say whether any is new."""
        if (id(code), id(scope)) in self._seen:
            return False
        steps = [x for inner in with_inner(code) for x in dis.get_instructions(inner)]
        steps = [x for x in steps if x.opcode in dis.hasname]
        names = frozenset(x.argval for x in steps if "GLOBAL" in x.opname)
        attributes = frozenset(x.argval for x in steps)
        is_new = self.add_globals(scope, names) | (not attributes <= self.attributes)
        for imported in [x.argval for x in steps if x.opname == "IMPORT_NAME"]:
            for module in _modules_named(imported, scope):
                is_new |= self.add_globals(vars(module), attributes)
        self.attributes |= attributes
        self._seen[id(code), id(scope)] = code
        return is_new


def _modules_named(name: str, scope: dict[str, Any]) -> list[types.ModuleType]:
    """The user's modules that an import of `name` may mean, in code with these globals."""
    packages = str(scope.get("__name__")).split(".")
    names = [".".join([*packages[:n], name]).strip(".") for n in range(len(packages) + 1)]
    return [sys.modules[x] for x in names if x in sys.modules and is_users(x)]


@functools.lru_cache(1024)
def is_users(module: str | None) -> bool:
    """Whether the module of this name may hold a model's code."""
    if str(module).startswith("namedtuple_"):  # Python writes their `__new__`
        return False
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    return is_cells(path) if path else str(module).partition(".")[0] not in _LIBRARIES
