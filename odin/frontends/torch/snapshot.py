"""All that a step's Python can reach, at one moment, and what has changed of it since.

Of an object, only the attributes that the step's code names are followed.
"""

import functools
import io
import itertools
import math
import operator
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from odin.frontends.torch.effects import GLOBAL_HOOKS
from odin.frontends.torch.holders import (
    ABSENT,
    LISTS,
    OPAQUE,
    PLAIN,
    Named,
    contents_of,
    differing,
    has_only_attributes,
    is_ours,
    is_value,
    referents,
    slots_of,
    state_of,
    write,
)
from odin.frontends.torch.names import Names, is_users
from odin.frontends.torch.places import is_cells
from odin.utils.reads import cells_of
from odin.utils.survey import CALLABLE_PARTS

_UNUSED = {"__repr__", "__str__", "__getstate__", "__setstate__", "__deepcopy__", "__reduce_ex__"}
_OF_MODULES = ("_modules", "_buffers", "_parameters", "_forward_hooks", "_forward_pre_hooks")
_ANY_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter"}
_UNSPOKEN = ("", "_modules", "_buffers", "_parameters")  # in the name of a value


class Change(NamedTuple):
    """A value has been replaced. A change that has no keys, as of a set, has None for its `key`."""

    holder: Any
    key: Any
    old: Any
    new: Any

    @property
    def is_of_values(self) -> bool:
        """Whether it is about numbers, texts and the like, and not about tensors or objects."""
        return self.key is None or (is_value(self.old) and is_value(self.new))


class Snapshot:
    """What the named `roots` hold, and the globals of `names`.

    Raises OverflowError if that is more than `most` values.
    """

    def __init__(self, roots: Mapping[str, Any], names: Names, most: float = math.inf) -> None:
        self._names, self._most = names, most
        known = None
        while known != (names.attributes, [*(x for _, x in names.scopes.values())]):
            known = names.attributes, [x for _, x in names.scopes.values()]
            scopes = [("", Named(*x)) for x in names.scopes.values()]
            self._walk([*roots.items(), *GLOBAL_HOOKS.items(), *scopes])

    def __contains__(self, x: object) -> bool:
        return id(x) in self._owners

    def __len__(self) -> int:
        return len(self._waiting)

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
            for old, new in differing(change.old, change.new, set()):
                yield change._replace(old=old, new=new)

    def changes(self) -> list[Change]:
        """All that differs now. A list that has grown has a change for each new item."""
        found = []
        for holder, old in self._holders.values():
            new = holder if type(holder) is dict else contents_of(holder)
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
            if state_of(x) != state:
                found.append(Change(x, None, state, x))
        return found

    def restore(self) -> None:
        """Put back what each holder had."""
        changes = self.changes()
        changed = {id(x.holder) for x in changes}
        for holder, old in self._holders.values():
            if id(holder) in changed and isinstance(holder, LISTS):
                holder.clear()
                holder.extend(old)
        for holder, key, old, _ in changes:
            if key is not None and not isinstance(holder, LISTS):
                write(holder, key, old)

    def is_held(self, x: Any, gone: set[tuple[int, Any]]) -> bool:
        """Whether a root leads to `x` without the places `gone`, each a holder's id and a key.

        A key of None stands for all of the holder's.
        """
        above, key = self._owners.get(id(x), [(0, "")])[0]
        while above and (above, key) not in gone and (above, None) not in gone:
            above, key = self._owners[above][0]  # the shortest way mostly serves
        return above is None or None in self._above(x, gone)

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
        contents = contents_of(holder)
        self._holders[id(holder)] = holder, contents
        self._size += len(contents)
        return contents

    def _open(self, x: Any) -> None:
        kind: Any = type(x)
        if kind is types.CellType or kind is Named or issubclass(kind, dict):
            held = self._hold(x)
            self._add(id(x), held.items())
            if not PLAIN.issuperset(map(type, held)):
                self._add(id(x), [("", key) for key in held])
        elif issubclass(kind, LISTS):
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
                self._add(id(x), [("", Named(vars(x), self._names.attributes & vars(x).keys()))])
            return
        elif is_ours(kind) and not callable(x):
            return
        elif not has_only_attributes(kind):
            self._open_other(x)
        if kind.__flags__ & _IS_HEAP_TYPE and kind not in _BARE:
            self._open_object(x)
        elif kind is types.SimpleNamespace:
            self._add(id(x), [("", vars(x))])

    def _open_other(self, x: Any) -> None:
        kind = type(x)
        inside = referents(x)
        self._add(id(x), [("", y) for y in inside or ()])
        is_file = issubclass(kind, io.IOBase)  # it is an iterator too, which each logger reaches
        if issubclass(kind, OPAQUE) and not is_file and kind not in weakref.ProxyTypes:
            self._size += getattr(x, "nbytes", 0) // 1000
            self._opaque.append((x, state_of(x)))
        elif inside is None:
            self._hiding.add(id(x))

    def _open_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if is_cells(code.co_filename):
            if not self._names.is_complete:
                self._names.add_code(code, function.__globals__)
            self._add(id(function), enumerate([function.__defaults__, function.__kwdefaults__]))
            self._add(id(function), [("", vars(function) or None)])
        self._add(id(function), cells_of(function).items())

    def _open_class(self, kind: type) -> None:
        self._add(id(kind), [("", base) for base in kind.__bases__ if is_users(base.__module__)])
        if is_users(kind.__module__):
            names = self._names.attributes
            special = _special_methods(kind, kind.__name__ in names)
            self._add(id(kind), [("", Named(kind, special | (names & vars(kind).keys())))])

    def _open_object(self, x: Any) -> None:
        kind: Any = type(x)
        names = self._names.attributes
        self._add(id(x), [("", kind)])
        if slots := slots_of(kind):
            self._add(id(x), [("", Named(x, slots))])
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
_BARE = {Named, functools.partial, functools.cached_property}


@functools.lru_cache(1024)
def _special_methods(kind: Any, is_made: bool) -> set[str]:
    """Those that run without being named. `is_made` says whether code may make an instance."""
    methods = {name for name, x in vars(kind).items() if type(x) is types.FunctionType}
    return {x for x in methods - _UNUSED if x.startswith("__") and (is_made or "init" not in x)}
