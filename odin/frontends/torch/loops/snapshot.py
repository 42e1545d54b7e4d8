"""All that the body of a loop can reach, at one moment, and what a step has changed of it.

A **holder** is whatever has values under keys: a dict, a list, a variable's cell, or the attributes
of an object. Of an object, only the attributes that the body's code names are followed.
"""

import collections
import dis
import functools
import operator
import random
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from odin.frontends.torch.effects import GLOBAL_HOOKS, generator_state
from odin.frontends.torch.loops.refusals import RefusalError
from odin.frontends.torch.loops.rewriting import HOOK_NAMES
from odin.frontends.torch.places import is_cells

PLAIN = frozenset(
    {bool, int, float, complex, str, bytes, type(None), type(...), range}
    | {torch.dtype, torch.device, torch.Size, np.float32, np.float64, np.int32, np.int64, np.bool_}
)
ABSENT = object()  # the value under a key that a holder lacks

_IMPLIED = ("forward", "backward", "setup_context")
_UNUSED = {"__repr__", "__str__", "__getstate__", "__setstate__", "__deepcopy__", "__reduce_ex__"}
_OF_MODULES = ("_modules", "_buffers", "_parameters", "_forward_hooks", "_forward_pre_hooks")
_ANY_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter"}
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_OPAQUE = (np.ndarray, bytearray, set, random.Random, np.random.Generator, np.random.RandomState)
_MOST = 50_000  # values
_TOO_MUCH = f"its body can reach more than {_MOST} Python objects. Pass it only what it needs"


class Names:
    """The attributes and the globals that a loop's code is known to mention. They only grow."""

    def __init__(self, attributes: Iterable[str]) -> None:
        self.attributes = frozenset({*attributes, *_IMPLIED, *HOOK_NAMES})
        self.scopes: dict[int, tuple[dict[str, Any], frozenset[str]]] = {}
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
        steps = [x for inner in _with_nested(code) for x in dis.get_instructions(inner)]
        steps = [x for x in steps if x.opcode in dis.hasname]
        names = frozenset(x.argval for x in steps if "GLOBAL" in x.opname)
        attributes = {x.argval for x in steps}
        is_new = self.add_globals(scope, names) | (not attributes <= self.attributes)
        self.attributes |= attributes
        self._seen[id(code), id(scope)] = code
        return is_new


class Change(NamedTuple):
    """A value has been replaced. A change that has no keys, as of a set, has None for its `key`."""

    holder: Any
    key: Any
    old: Any
    new: Any


class _Named(NamedTuple):
    """A holder of some `names` of a class, of an object with slots, or of a dict of globals."""

    owner: Any
    names: Iterable[str]


class Snapshot:
    """What `roots` hold, and the globals of `names`. It adds the names in the code it finds."""

    def __init__(self, roots: list[Any], names: Names) -> None:
        self._names = names
        known = None
        while known != (names.attributes, [*(x for _, x in names.scopes.values())]):
            known = names.attributes, [x for _, x in names.scopes.values()]
            self._walk(
                [*roots, *GLOBAL_HOOKS.values(), *(_Named(*x) for x in names.scopes.values())]
            )

    def __contains__(self, x: object) -> bool:
        return id(x) in self._owners

    def changes(self) -> list[Change]:
        """All that differs now. A list that has grown has a change for each new item."""
        found = []
        for holder, old in self._holders:
            new = _contents(holder)
            if type(old) is list:
                if len(old) == len(new) and all(map(operator.is_, old, new)):
                    continue
                old, new = dict(enumerate(old)), dict(enumerate(new))
            elif list(old) == list(new) and all(map(operator.is_, old.values(), new.values())):
                continue
            pairs = [(key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new]
            replaced = [Change(holder, *pair) for pair in pairs if pair[1] is not pair[2]]
            found += replaced or [Change(holder, None, old, new)]  # the order of the keys
        for x, state in self._opaque:
            if _state(x) != state:
                found.append(Change(x, None, state, x))
        return found

    def restore(self) -> None:
        """Put back what each holder had."""
        changes = self.changes()
        changed = {id(x.holder) for x in changes}
        for holder, old in self._holders:
            if id(holder) in changed and isinstance(holder, list | collections.deque):
                holder.clear()
                holder.extend(old)
        for holder, key, old, _ in changes:
            if key is not None and not isinstance(holder, list | collections.deque):
                write(holder, key, old)

    def is_held(self, x: Any, gone: set[tuple[int, Any]]) -> bool:
        """Whether a root leads to `x` without the places `gone`, each a holder's id and a key.

        A key of None stands for all of the holder's.
        """
        return None in self._above(x, gone)

    def leads(self, start: Any, x: Any) -> bool:
        """Whether `x` was `start`, or was held by it."""
        return start is x or id(start) in self._above(x, set())

    def _above(self, x: Any, gone: set[tuple[int, Any]]) -> Iterator[int | None]:
        """The ids of all that leads to `x`, and None for a root."""
        waiting, seen = [id(x)], set()
        while waiting:
            for holder, key in self._owners.get(waiting.pop(), ()):
                if holder is None:
                    yield None
                elif holder not in seen and gone.isdisjoint([(holder, key), (holder, None)]):
                    yield holder
                    seen.add(holder)
                    waiting.append(holder)

    def _walk(self, roots: list[Any]) -> None:
        self._owners: dict[int, list[tuple[int | None, Any]]] = {}
        self._holders: list[tuple[Any, Any]] = []
        self._opaque: list[tuple[Any, Any]] = []
        self._waiting: list[Any] = []  # it also keeps them alive, so their ids stay their own
        self._size = 0
        self._add(None, enumerate(roots))
        for x in self._waiting:
            if not isinstance(x, torch.Tensor):
                self._open(x)
            elif vars(x):
                self._add(id(x), [("", vars(x))])
            if self._size + len(self._waiting) > _MOST:
                raise RefusalError(_TOO_MUCH)

    def _add(self, owner: int | None, entries: Iterable[tuple[Any, Any]]) -> None:
        owners = self._owners
        for key, x in entries:
            if type(x) not in PLAIN:
                if id(x) in owners:
                    owners[id(x)].append((owner, key))
                else:
                    owners[id(x)] = [(owner, key)]
                    self._waiting.append(x)

    def _hold(self, holder: Any) -> Any:
        contents = _contents(holder)
        self._holders.append((holder, contents))
        self._size += len(contents)
        return contents

    def _open(self, x: Any) -> None:
        kind = type(x)
        if kind is types.CellType or kind is _Named or isinstance(x, dict):
            self._add(id(x), self._hold(x).items())
        elif isinstance(x, list | collections.deque):
            self._add(id(x), enumerate(self._hold(x)))
        elif isinstance(x, tuple):
            self._add(id(x), enumerate(x))
        elif kind in _PARTS:
            self._add(id(x), [(name, getattr(x, name)) for name in _PARTS[kind]])
        elif kind is types.FunctionType:
            self._open_function(x)
        elif isinstance(x, type):
            self._open_class(x)
        elif isinstance(x, types.ModuleType):
            if is_users(x.__name__):
                self._add(id(x), [("", _Named(vars(x), self._names.attributes & vars(x).keys()))])
            return
        elif isinstance(x, _OPAQUE) or hasattr(kind, "__length_hint__"):
            self._size += getattr(x, "nbytes", 0) // 1000
            self._opaque.append((x, _state(x)))
        if kind.__flags__ & _IS_HEAP_TYPE and kind not in _BARE and not isinstance(x, type):
            self._open_object(x)
        elif kind is types.SimpleNamespace:
            self._add(id(x), [("", vars(x))])

    def _open_function(self, function: types.FunctionType) -> None:
        if is_cells(function.__code__.co_filename):
            self._names.add_code(function.__code__, function.__globals__)
            self._add(id(function), enumerate([function.__defaults__, function.__kwdefaults__]))
            self._add(id(function), [("", vars(function) or None)])
        self._add(id(function), enumerate(function.__closure__ or ()))

    def _open_class(self, kind: type) -> None:
        self._add(id(kind), [("", base) for base in kind.__bases__ if is_users(base.__module__)])
        if is_users(kind.__module__):
            names = self._names.attributes
            special = _special_methods(kind, kind.__name__ in names)
            self._add(id(kind), [("", _Named(kind, special | (names & vars(kind).keys())))])

    def _open_object(self, x: Any) -> None:
        kind: Any = type(x)
        names = self._names.attributes
        self._add(id(x), [("", kind)])
        if slots := slots_of(kind):
            self._add(id(x), [("", _Named(x, slots))])
        held = getattr(x, "__dict__", None)
        if type(held) is not dict:
            return
        is_module = isinstance(x, torch.nn.Module)
        if not names.isdisjoint(_ANY_NAME) or not (is_module or is_users(kind.__module__)):
            self._add(id(x), [("", held)])
            return
        self._owners.setdefault(id(held), []).append((id(x), ""))
        self._hold(held)
        self._add(id(held), [(name, held[name]) for name in names.intersection(held)])
        if is_module:
            self._add(id(held), [(name, held[name]) for name in _OF_MODULES if held[name]])


_IS_HEAP_TYPE = 1 << 9  # a class that a `class` statement has made, or much like it
_BARE = {_Named, functools.partial, functools.cached_property}


def write(holder: Any, key: Any, value: Any) -> None:
    """Put `value` under `key`, or remove that if `value` is `ABSENT`."""
    if type(holder) is types.CellType:
        holder = _Named(holder, ())
        key = "cell_contents"
    target = holder.owner if type(holder) is _Named else holder
    if type(holder) is not _Named or type(target) is dict:
        if value is ABSENT:
            del target[key]
        else:
            target[key] = value
    else:
        kind: Any = type if isinstance(target, type) else object
        kind.__delattr__(target, key) if value is ABSENT else kind.__setattr__(target, key, value)


@functools.lru_cache(1024)
def slots_of(kind: type) -> tuple[str, ...]:
    """The names of the slots of a class."""
    bases = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(k for x in bases for k in x if type(x[k]) is types.MemberDescriptorType)


@functools.lru_cache(1024)
def _special_methods(kind: Any, is_made: bool) -> set[str]:
    """Those that run without being named. `is_made` says whether code may make an instance."""
    methods = {name for name, x in vars(kind).items() if type(x) is types.FunctionType}
    return {x for x in methods - _UNUSED if x.startswith("__") and (is_made or "init" not in x)}


def _contents(holder: Any) -> Any:
    """A list or a dict with what `holder` has."""
    kind = type(holder)
    if kind is dict:
        return holder.copy()
    if kind is types.CellType:
        try:
            return {0: holder.cell_contents}
        except ValueError:
            return {}
    if kind is not _Named:
        return dict(holder) if isinstance(holder, dict) else list(holder)
    owner, names = holder
    if isinstance(owner, dict | type):
        held = owner if isinstance(owner, dict) else vars(owner)
        return {name: held[name] for name in names if name in held}
    return {name: getattr(owner, name, ABSENT) for name in names}


def _state(x: Any) -> Any:
    """What tells whether an object has changed, if its parts cannot be put back."""
    if isinstance(x, np.ndarray):
        return x.shape, zlib.crc32(x.tobytes())
    if isinstance(x, bytearray | set):
        return x.copy()
    return generator_state(x) if isinstance(x, _OPAQUE) else operator.length_hint(x)


@functools.lru_cache(1024)
def is_users(module: str | None) -> bool:
    """Whether the module of this name may hold a model's code."""
    if str(module).startswith("namedtuple_"):  # Python writes their `__new__`
        return False
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    return is_cells(path) if path else str(module).partition(".")[0] not in _LIBRARIES


_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for x in code.co_consts:
        if isinstance(x, types.CodeType):
            yield from _with_nested(x)
