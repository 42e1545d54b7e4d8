"""All that a cell can read besides its arguments, so that a change of any of it is noticed."""

import collections
import contextlib
import copy
import dis
import functools
import os
import sysconfig
import types
import weakref
import zlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, range)
_CONTAINERS = (dict, list, set, collections.deque)
_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, np.__file__, __file__))
# Their objects hold settings, such as the `padding` of a convolution.
_HOLDERS = (os.path.dirname(torch.nn.__file__), collections.__file__)
_PARTS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    types.FunctionType: ("__defaults__", "__kwdefaults__", "__closure__"),
    types.CellType: ("cell_contents",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_ANY_NAME = {"getattr", "vars"}  # with these, code can work out the name of an attribute


@functools.cache
def is_users(path: str) -> bool:
    """Whether the code in this file is none of PyTorch's, NumPy's, Python's or the bridge's."""
    pythons = path.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in path
    return not pythons and not path.startswith(_LIBRARIES)


@functools.lru_cache(1024)
def _globals(code: types.CodeType) -> set[str]:
    return {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}


class Reads:
    """The names in the code that has run, which are all the attributes and globals it can read."""

    def __init__(self) -> None:
        self.names = {"forward", "_parameters", "_buffers", "_modules", "_forward_hooks"}
        self.names |= {"_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
        self.scopes: dict[int, tuple[dict[str, Any], set[str]]] = {}
        hooks = ("forward", "forward_pre", "backward", "backward_pre")
        self._add_scope(vars(torch.nn.modules.module), [f"_global_{x}_hooks" for x in hooks])

    def add(self, frame: types.FrameType) -> None:
        """Note the names of a function that has started."""
        code = frame.f_code
        if is_users(code.co_filename):
            self.names.update(code.co_names, (x for x in code.co_consts if type(x) is str))
            self._add_scope(frame.f_globals, _globals(code))
        elif code.co_filename.startswith(_HOLDERS):
            self.names.update(set(code.co_names) - _ANY_NAME)

    def _add_scope(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        self.scopes.setdefault(id(scope), (scope, set()))[1].update(scope.keys() & names)

    def shared(self) -> list[tuple[str, Any]]:
        """The name and the value of each global."""
        return [(name, scope.get(name)) for scope, names in self.scopes.values() for name in names]

    def survey(self, *roots: Any) -> "Survey":
        """Of `roots` and of the globals."""
        return Survey([*roots, *(value for _, value in self.shared())], self.names)


class Survey:
    """What can be reached from `roots` by `names`: the `tensors`, and `facts` about everything.

    The facts leave out the values and identities of tensors, which may change from call to call.
    """

    def __init__(self, roots: Iterable[Any], names: set[str], into_code: bool = True) -> None:
        self.facts: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self._names, self._into_code = names, into_code
        self._seen: dict[int, tuple[int, Any]] = {}
        self._visit(roots)

    def _visit(self, values: Iterable[Any]) -> None:
        for x in values:
            if isinstance(x, _PLAIN):
                self.facts += type(x), x
            elif type(x) is not tuple and id(x) in self._seen:
                self.facts.append(self._seen[id(x)][0])
            else:
                self._seen[id(x)] = len(self._seen), x
                self._visit(self._parts(x))
                if getattr(x, "__dict__", None) and not isinstance(x, type | types.ModuleType):
                    self._visit(self._attributes(x))

    def _parts(self, x: Any) -> Iterable[Any]:
        """Note the facts of `x` itself, and return what it holds."""
        facts, kind = self.facts, type(x)
        if isinstance(x, torch.Tensor):
            self.tensors.append(x)
            facts += x.shape, x.dtype, x.requires_grad, x.is_cpu
            return ()
        facts.append(kind)
        if isinstance(x, dict):
            facts += x
            return x.values()
        if isinstance(x, (tuple, *_CONTAINERS)):
            facts.append(len(x))
            return x
        if isinstance(x, np.ndarray):
            facts += x.shape, x.dtype, zlib.crc32(x.tobytes())
            return ()
        if isinstance(x, np.random.Generator | np.random.RandomState):
            return [getattr(x, "_bit_generator").state]  # noqa: B009
        if isinstance(x, weakref.ref):
            return [x()]
        if kind in _PARTS or isinstance(x, type | types.ModuleType):
            return self._parts_of_code(x) if self._into_code else ()
        if not hasattr(x, "__dict__"):
            facts.append(x if isinstance(x, Hashable) else id(x))
            return [getattr(x, k, None) for k in self._names & {*getattr(kind, "__slots__", ())}]
        return [kind]

    def _attributes(self, x: Any) -> Iterable[Any]:
        every = isinstance(x, torch.nn.Module) and not self._names.isdisjoint(_ANY_NAME)
        held = {
            key: value
            for key, value in vars(x).items()
            if every or key in self._names or isinstance(value, (*_PLAIN, torch.Tensor))
        }
        self.facts += held
        return held.values()

    def _parts_of_code(self, x: Any) -> Iterable[Any]:
        if type(x) in _PARTS:
            self.facts.append(getattr(x, "__code__", None))
            with contextlib.suppress(ValueError):  # a closure's variable that has no value yet
                return [getattr(x, name) for name in _PARTS[type(x)]]
            return ()
        self.facts.append(x)
        owners = x.__mro__ if isinstance(x, type) else [x]
        own = [vars(y) for y in owners if _is_users_owner(y)]
        return [held[name] for held in own for name in self._names.intersection(held)]


@functools.lru_cache(1024)
def _is_users_owner(x: Any) -> bool:
    """Whether a class or Python module may hold settings of the user's."""
    if isinstance(x, type):
        return x.__module__.partition(".")[0] not in ("torch", "numpy", "builtins")
    return is_users(vars(x).get("__file__") or __file__)


def attributes(
    cell: torch.nn.Module, names: set[str], into_code: bool = False
) -> dict[str, Survey]:
    """A survey of each attribute of `cell` and its submodules, by its path."""
    found = {}
    for path, module in cell.named_modules(prefix="cell"):
        for name, value in (vars(module) | module._buffers).items():
            if name not in ("_modules", "_buffers"):
                found[f"{path}.{name}"] = Survey([value], names, into_code)
    return found


@contextlib.contextmanager
def undoing(cell: torch.nn.Module) -> Iterator[None]:
    """Give `cell`, its submodules and the random numbers their old state back after a block."""
    held = [x for module in cell.modules() for x in (vars(module), *vars(module).values())]
    before: list[Any] = [(x, copy.copy(x)) for x in held if isinstance(x, _CONTAINERS)]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for x, content in before:
            x.clear()
            (x.update if isinstance(x, dict | set) else x.extend)(content)
