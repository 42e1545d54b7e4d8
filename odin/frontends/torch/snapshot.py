"""All that a step's Python can reach, at one moment, and what has changed of it since.

A **holder** is whatever has values under keys: a dict, a list, a variable's cell, or the attributes
of an object. Of an object, only the attributes that the step's code names are followed.
"""

import array
import collections
import contextvars
import dis
import enum
import functools
import gc
import io
import itertools
import math
import operator
import random
import sys
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from odin.frontends.torch.effects import GLOBAL_HOOKS
from odin.frontends.torch.places import is_cells
from odin.utils.survey import CALLABLE_PARTS

PLAIN = frozenset(
    {bool, int, float, complex, str, bytes, type(None), type(...), range}
    | {torch.dtype, torch.device, torch.Size, np.float32, np.float64, np.int32, np.int64, np.bool_}
)
ABSENT = object()  # the value under a key that a holder lacks

_IMPLIED = ("forward", "backward", "setup_context")
_UNUSED = {"__repr__", "__str__", "__getstate__", "__setstate__", "__deepcopy__", "__reduce_ex__"}
_OF_MODULES = ("_modules", "_buffers", "_parameters", "_forward_hooks", "_forward_pre_hooks")
_ANY_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter"}
_UNSPOKEN = ("", "_modules", "_buffers", "_parameters")  # in the name of a value
_LISTS = (list, collections.deque)
_ARRAYS = (np.ndarray, bytearray, array.array, memoryview)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_OPAQUE = (*_ARRAYS, *_GENERATORS, set, contextvars.ContextVar, Iterator)
_VIEWS = (set, frozenset, types.MappingProxyType, *map(type, [{}.keys(), {}.values(), {}.items()]))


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
        steps = [x for inner in _with_nested(code) for x in dis.get_instructions(inner)]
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


class Change(NamedTuple):
    """A value has been replaced. A change that has no keys, as of a set, has None for its `key`."""

    holder: Any
    key: Any
    old: Any
    new: Any

    @property
    def is_of_values(self) -> bool:
        """Whether it is about numbers, texts and the like, and not about tensors or objects."""
        return self.key is None or (_is_value(self.old) and _is_value(self.new))


class _Named(NamedTuple):
    """A holder of some `names` of a class, of an object with slots, or of a dict of globals."""

    owner: Any
    names: Iterable[str]


class Snapshot:
    """What the named `roots` hold, and the globals of `names`.

    Raises OverflowError if that is more than `most` values.
    """

    def __init__(self, roots: Mapping[str, Any], names: Names, most: float = math.inf) -> None:
        self._names, self._most = names, most
        known = None
        while known != (names.attributes, [*(x for _, x in names.scopes.values())]):
            known = names.attributes, [x for _, x in names.scopes.values()]
            scopes = [("", _Named(*x)) for x in names.scopes.values()]
            self._walk([*roots.items(), *GLOBAL_HOOKS.items(), *scopes])

    def __contains__(self, x: object) -> bool:
        return id(x) in self._owners

    def held(self, holder: Any) -> Any:
        """A list or a dict with what `holder` had. None if it was not reached."""
        return self._holders.get(id(holder), (None, None))[1]

    def hides_state(self, x: Any) -> bool:
        """Whether `x` was reached, and is written in C, so that no change of it would show."""
        return id(x) in self._hiding

    def name(self, x: Any, key: Any = "") -> str:
        """The attributes that lead to `x`, and then `key`, as in `self.cell.count`."""
        keys, at = [key], id(x)
        while at in self._owners:
            at, key = self._owners[at][0]  # type: ignore[assignment]
            keys.append(key)
        return ".".join(x for x in reversed(keys) if type(x) is str and x not in _UNSPOKEN)

    def keys_to(self, x: Any) -> set[Any]:
        """Those on all ways to `x`."""
        above = filter(None, [id(x), *self._above(x, set())])
        return {key for at in above for _, key in self._owners[at] if type(key) is str}

    def integers(self) -> set[int]:
        """The lengths of the lists and tuples, and the whole numbers in those and in attributes."""
        held = [x for _, x in self._holders.values()]
        lists = [x for x in (*held, *self._waiting) if type(x) in (list, tuple)]
        values = itertools.chain(*lists, *(x.values() for x in held if type(x) is dict))
        return {*map(len, lists), *(abs(x) for x in values if type(x) is int)}

    def differences(self) -> Iterator[Change]:
        """The `changes`, each with the leaves that differ between its old and its new value."""
        for change in self.changes():
            if change.key is None:
                yield change
                continue
            for old, new in _differing(change.old, change.new, set()):
                yield change._replace(old=old, new=new)

    def changes(self) -> list[Change]:
        """All that differs now. A list that has grown has a change for each new item."""
        found = []
        for holder, old in self._holders.values():
            new = holder if type(holder) is dict else _contents(holder)
            if type(old) is list:
                if len(old) == len(new) and all(map(operator.is_, old, new)):
                    continue
                old, new = dict(enumerate(old)), dict(enumerate(new))
            elif list(old) == list(new) and all(map(operator.is_, old.values(), new.values())):
                continue
            keys = [key for key in old | new if old.get(key, ABSENT) is not new.get(key, ABSENT)]
            replaced = [Change(holder, x, old.get(x, ABSENT), new.get(x, ABSENT)) for x in keys]
            found += replaced or [Change(holder, None, old, holder)]  # the order of the keys
        for x, state in self._opaque:
            if _state(x) != state:
                found.append(Change(x, None, state, x))
        return found

    def restore(self) -> None:
        """Put back what each holder had."""
        changes = self.changes()
        changed = {id(x.holder) for x in changes}
        for holder, old in self._holders.values():
            if id(holder) in changed and isinstance(holder, _LISTS):
                holder.clear()
                holder.extend(old)
        for holder, key, old, _ in changes:
            if key is not None and not isinstance(holder, _LISTS):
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

    def _walk(self, roots: list[tuple[str, Any]]) -> None:
        self._owners: dict[int, list[tuple[int | None, Any]]] = {}
        self._holders: dict[int, tuple[Any, Any]] = {}
        self._opaque: list[tuple[Any, Any]] = []
        self._hiding: set[int] = set()
        self._waiting: list[Any] = []  # it also keeps them alive, so their ids stay their own
        self._size = 0
        self._add(None, roots)
        for x in self._waiting:
            if not issubclass(type(x), torch.Tensor):
                self._open(x)
            elif vars(x):
                self._add(id(x), [("", vars(x))])
            if self._size + len(self._waiting) > self._most:
                raise OverflowError(f"it can reach more than {self._most} Python objects")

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
        self._holders[id(holder)] = holder, contents
        self._size += len(contents)
        return contents

    def _open(self, x: Any) -> None:
        kind = type(x)
        if kind is types.CellType or kind is _Named or issubclass(kind, dict):
            held = self._hold(x)
            self._add(id(x), held.items())
            if not PLAIN.issuperset(map(type, held)):
                self._add(id(x), [("", key) for key in held])
        elif issubclass(kind, _LISTS):
            self._add(id(x), enumerate(self._hold(x)))
        elif issubclass(kind, tuple):
            self._add(id(x), enumerate(x))
        elif kind in CALLABLE_PARTS:
            self._add(id(x), [("", getattr(x, name)) for name in CALLABLE_PARTS[kind]])
        elif kind is types.FunctionType:
            self._open_function(x)
        elif issubclass(kind, type):
            self._open_class(x)
            return
        elif issubclass(kind, types.ModuleType):
            if is_users(x.__name__):
                self._add(id(x), [("", _Named(vars(x), self._names.attributes & vars(x).keys()))])
            return
        elif _is_ours(kind) and not callable(x):
            return
        elif not _has_only_attributes(kind):
            self._open_other(x)
        if kind.__flags__ & _IS_HEAP_TYPE and kind not in _BARE:
            self._open_object(x)
        elif kind is types.SimpleNamespace:
            self._add(id(x), [("", vars(x))])

    def _open_other(self, x: Any) -> None:
        kind = type(x)
        inside = _referents(x)
        self._add(id(x), [("", y) for y in inside or ()])
        is_file = issubclass(kind, io.IOBase)  # it is an iterator too, which each logger reaches
        if issubclass(kind, _OPAQUE) and not is_file and kind not in weakref.ProxyTypes:
            self._size += getattr(x, "nbytes", 0) // 1000
            self._opaque.append((x, _state(x)))
        elif inside is None:
            self._hiding.add(id(x))

    def _open_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if is_cells(code.co_filename):
            if not self._names.is_complete:
                self._names.add_code(code, function.__globals__)
            self._add(id(function), enumerate([function.__defaults__, function.__kwdefaults__]))
            self._add(id(function), [("", vars(function) or None)])
        self._add(id(function), zip(code.co_freevars, function.__closure__ or (), strict=True))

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
_WHOLE = (torch.nn.Module, enum.Enum)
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


def _referents(x: Any) -> list[Any] | None:
    """What a reference, a set or a view leads to. None for other things."""
    kind = type(x)
    if issubclass(kind, weakref.ref):
        return [x()]
    if kind in weakref.ProxyTypes:
        return [x.__sizeof__.__self__]
    if kind is contextvars.ContextVar:
        return [x.get(None)]
    return gc.get_referents(x) if issubclass(kind, _VIEWS) else None


@functools.lru_cache(1024)
def _has_only_attributes(kind: Any) -> bool:
    """Whether objects of this class keep nothing else that may change."""
    is_fixed = kind is slice or kind.__module__.partition(".")[0] in ("torch", "numpy", "re")
    is_open = is_fixed or kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")
    return is_open and not issubclass(kind, (*_OPAQUE, *_VIEWS, weakref.ref))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("odin.")


def _state(x: Any) -> Any:
    """What tells whether an object has changed, if its parts cannot be put back."""
    if isinstance(x, _ARRAYS):
        return np.shape(x), zlib.crc32(np.asarray(x).tobytes())
    if isinstance(x, set):
        return x.copy()
    if isinstance(x, contextvars.ContextVar):
        return id(x.get(None))
    if isinstance(x, random.Random):
        return random.Random.getstate(x)  # that of a `SystemRandom` would raise
    if isinstance(x, np.random.Generator):
        return repr(x.bit_generator.state)
    if isinstance(x, np.random.RandomState):
        return repr(x.get_state(legacy=False))
    if type(x) in (itertools.count, itertools.repeat):
        return repr(x) if type(x) is itertools.count else operator.length_hint(x)
    # Most iterators do not tell how far they have come, so each counts as changed.
    return operator.length_hint(x) if hasattr(x, "__length_hint__") else object()


def parts(x: Any) -> dict[Any, Any] | None:
    """What a container or a plain object holds. None for what cannot be made again from parts."""
    kind: Any = type(x)
    if issubclass(kind, (tuple, _LISTS)):
        return dict(enumerate(x))
    if issubclass(kind, dict):
        return dict(x)
    is_plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    if not is_plain or kind is object or _is_ours(kind) or issubclass(kind, _WHOLE):
        return None
    slots = {name: getattr(x, name) for name in slots_of(kind) if hasattr(x, name)}
    return slots | getattr(x, "__dict__", {})


def _is_value(x: Any) -> bool:
    return type(x) in PLAIN or issubclass(type(x), np.ndarray | np.generic)


def _differing(old: Any, new: Any, seen: set[tuple[int, int]]) -> Iterator[tuple[Any, Any]]:
    """The leaves of two values that are in the same place, but are not the same."""
    if old is new or (id(old), id(new)) in seen:
        return
    seen.add((id(old), id(new)))
    before, after = parts(old), parts(new)
    if type(old) is type(new) and before is not None and after is not None:
        for key in before | after:
            yield from _differing(before.get(key, ABSENT), after.get(key, ABSENT), seen)
    elif type(old) is np.ndarray and type(new) is np.ndarray:
        yield from [(old, new)] if _state(old) != _state(new) else []
    elif not (_is_value(old) and _is_value(new)) or repr(old) != repr(new):
        yield old, new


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


_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for x in code.co_consts:
        if isinstance(x, types.CodeType):
            yield from _with_nested(x)
