"""`Survey`: all that a function or an object can reach, with its value at one moment."""

import array
import collections
import contextvars
import functools
import itertools
import numbers
import operator
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from odin.utils import nest
from odin.utils.reads import (
    RUN_ONCE,
    WHOLE,
    Attributes,
    Use,
    Uses,
    cells_of,
    is_users,
    known_to_odin,
    reads_of,
)

Path = tuple[Any, ...]  # the attributes, keys and indices that lead from the roots to a value

_PLAIN = (numbers.Number, str, bytes, type(None), np.generic, np.dtype, range, slice)
_COLLECTIONS = (list, set, frozenset, collections.deque)
_ARRAYS = (np.ndarray, bytearray, array.array)
CALLABLE_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_COMPILED = ("odin.graph", "odin.native", "odin.backend", "odin.utils.watch")
_NOT_TRACED = RUN_ONCE | {"__repr__", "__str__", "__setattr__", "__getstate__", "__setstate__"}
_OF_HOLDERS = {"__getattr__", "__getattribute__", "__len__"}
_ABSENT = (LookupError, TypeError, AttributeError, ValueError)
_NO_NAMES: Uses = {}
_LONG = 100  # items; a longer collection of numbers or strings is one fact
_LARGEST_COPY = 1 << 26  # bytes; of a larger array only a checksum is kept


class Fact(NamedTuple):
    """What is known of the value at a path. Two facts agree if their `kind` and `detail` do."""

    kind: type
    detail: Any
    value: Any


class Survey:
    """The `facts` about what `roots` hold, and what their code reads: closures, globals, defaults.

    Of an object it takes the attributes that the user's code names, and ODIN's public options. A
    class adds others with a tuple `_watched`. It does not look into graphs or compiled functions.
    """

    def __init__(self, roots: Iterable[Any], names: Uses = _NO_NAMES) -> None:
        self.names = dict(names)  # of the attributes to take
        self._any_name = False
        self._operands: set[type] = set()  # classes whose operators, such as `[]`, may be used
        roots, known = list(roots), None
        self._root_kinds = set(map(type, nest.flatten(roots)))
        # The code that one walk finds may name more for the next.
        while known != (now := (dict(self.names), self._any_name, len(self._operands))):
            known = now
            self._walk(roots)
        self._sizes = list(map(len, self._sized))
        self._values = list(self._current())

    def values(self) -> list[Any]:
        """All that was reached, the nearest first."""
        return [fact.value for fact in self.facts.values()]

    def intact(self) -> bool:
        """Whether all is still the very same. If it is not, a new survey may yet agree."""
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and all(map(operator.is_, self._current(), self._values))
                and all(map(operator.call, self._checks))
            )
        except _ABSENT:  # something was deleted
            return False

    def differences(self, other: "Survey") -> list[Path]:
        """The paths at which the two disagree."""
        ours, theirs = self.facts, other.facts
        return [
            path
            for path in ours | theirs
            if path not in ours or path not in theirs or ours[path][:2] != theirs[path][:2]
        ]

    def _current(self) -> Iterable[Any]:
        return itertools.chain(map(operator.call, self._readers), *self._collections)

    def _walk(self, roots: list[Any]) -> None:
        self.facts: dict[Path, Fact] = {}
        self._paths: dict[int, Path] = {}
        self._holders: set[Path] = set()  # of objects whose attributes are all that is used
        # What `intact` looks at again, laid out so that no Python code runs for an entry.
        self._readers: list[Callable[[], Any]] = []
        self._collections: list[Iterable[Any]] = []
        self._sized: list[Any] = []
        self._checks: list[Callable[[], bool]] = []
        self._queue = collections.deque[tuple[Path, Any]](((i,), x) for i, x in enumerate(roots))
        while self._queue:
            self._visit(*self._queue.popleft())

    def _visit(self, path: Path, x: Any) -> None:
        detail: Any
        if isinstance(x, _PLAIN):
            # NaN is to equal itself, and -0.0 is not to equal 0.0.
            detail = repr(x) if isinstance(x, float | complex | np.inexact | slice) else x
        elif type(x) is not tuple and self._paths.setdefault(id(x), path) is not path:
            detail = self._paths[id(x)]
        else:
            detail = self._open(path, x)
        self.facts[path] = Fact(type(x), detail, x)
        if isinstance(x, type):
            if path not in self._holders and is_users(x.__module__):  # the code may make one
                self._operands.add(x)
                self._queue.append(((*path, "__init__"), x.__init__))  # type: ignore[misc]
        elif (callable(x) or path not in self._holders) and is_users(type(x).__module__):
            self._operands.add(type(x))

    def _open(self, path: Path, x: Any) -> Any:
        """Queue what `x` holds, and return what else there is to know of it."""
        kind = type(x)
        if kind in CALLABLE_PARTS:
            self._queue.extend(((*path, name), getattr(x, name)) for name in CALLABLE_PARTS[kind])
            return None
        if kind is types.FunctionType:
            return self._open_function(path, x)
        if isinstance(x, type | types.ModuleType):
            self._open_code(path, x)
            return id(x)
        if not kind.__module__.startswith(("builtins", "numpy")):
            self._open_object(path, x)
        if isinstance(x, (dict, types.MappingProxyType, tuple, *_COLLECTIONS)):
            return self._open_container(path, x)
        if isinstance(x, _ARRAYS) or hasattr(kind, "numpy") or hasattr(kind, "to_numpy"):
            return self._open_array(x)
        if isinstance(x, weakref.ref | contextvars.ContextVar):
            self._follow((*path, "()"), x if isinstance(x, weakref.ref) else partial(x.get, None))
        return id(x)

    def _open_container(self, path: Path, x: Any) -> Any:
        if not isinstance(x, tuple | frozenset):
            self._sized.append(x)
            self._collections += [x] if x else []
        items = x.values() if isinstance(x, Mapping) else x
        self._collections += [items] if x and items is not x else []
        if len(x) > _LONG and {*map(type, x), *map(type, items)} <= {bool, int, float, str}:
            return repr(x)
        if not isinstance(x, Mapping):
            self._queue.extend(((*path, i), item) for i, item in enumerate(x))
            return None
        for i, (key, item) in enumerate(x.items()):
            if isinstance(key, str):
                self._queue.append(((*path, key), item))
            else:
                self._queue.append(((*path, i), (key, item)))
        return [key for key in x if isinstance(key, str)]  # their order

    def _open_array(self, x: Any) -> Any:
        contents = _contents(x)
        if contents is None:
            return id(x)
        self._checks.append(partial(_holds, x, contents))
        return contents

    def _open_function(self, path: Path, function: types.FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        cells = cells_of(function)
        if not is_users(scope.get("__name__")):
            # A library's function matters for what it was given. A wrapper's cells hold its caches.
            if hasattr(function, "__wrapped__"):
                self._queue.append(((*path, "__wrapped__"), function.__wrapped__))
            else:
                for name, cell in cells.items():
                    self._follow((*path, name), partial(getattr, cell, "cell_contents"))
            return id(function)
        reads = reads_of(code)
        self._add_names(reads.attributes)
        self._any_name |= reads.any_attribute
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._follow((*path, name), partial(getattr, function, name))
        for name, uses in reads.variables.items():
            if name in cells:
                self._follow((*path, name), partial(getattr, cells[name], "cell_contents"), uses)
            elif name in scope:
                self._follow((*path, name), partial(operator.getitem, scope, name), uses)
        if "globals" in reads.variables:
            self._add_attributes((*path, "globals"), scope, Attributes())
        self._queue.extend(((*path, name), sys.modules.get(name)) for name in reads.modules)
        self._add_attributes(path, vars(function), known_to_odin(types.FunctionType))
        return None

    def _open_code(self, path: Path, x: type | types.ModuleType) -> None:
        if isinstance(x, types.ModuleType):
            if is_users(vars(x).get("__name__")):
                self._add_attributes(path, vars(x), Attributes())
            return
        for base in x.__mro__:
            if is_users(base.__module__):
                special = {k for k, v in vars(base).items() if k.startswith("__") and callable(v)}
                special = special - _NOT_TRACED if x in self._operands else special & _OF_HOLDERS
                known = Attributes(self._known(x).implied | special)
                self._add_attributes((*path, base.__qualname__), vars(base), known)

    def _open_object(self, path: Path, x: Any) -> None:
        kind: type = type(x)
        for name in getattr(kind, "_watched", ()):
            self._follow((*path, name), partial(getattr, x, name))
        if any(base.__module__.startswith(_COMPILED) for base in kind.__mro__):
            return
        if is_users(kind.__module__):
            self._add((*path, "__class__"), kind, frozenset({Use.ATTRIBUTE}))
        if isinstance(held := getattr(x, "__dict__", None), dict):
            # A mapping, such as a `ConfigParser`, keeps its items where only its own code looks.
            known = Attributes(frozenset(held)) if isinstance(x, Mapping) else self._known(kind)
            self._add_attributes(path, held, known)
        for name, member in _descriptors(kind):
            if isinstance(member, types.MemberDescriptorType):
                self._follow((*path, name), partial(getattr, x, name))
            elif name in self.names:  # a library's too, such as `Trainer.model`
                self._add_names(reads_of(member.fget.__code__).attributes)

    def _known(self, kind: type) -> Attributes:
        """ODIN traces a root, or what is called. A callback or a trainer only holds values."""
        known = known_to_odin(kind)
        if kind in self._root_kinds or any("__call__" in vars(base) for base in kind.__mro__):
            return known
        return Attributes(bookkeeping=known.bookkeeping)

    def _add_names(self, names: Uses) -> None:
        for name, uses in names.items():
            self.names[name] = uses | self.names.get(name, uses)

    def _add_attributes(self, path: Path, held: Mapping[str, Any], known: Attributes) -> None:
        self._sized.append(held)
        # Of a class or a module, any name would mean all of its code, and all of a script's data.
        every = self._any_name and type(held) is dict and "__name__" not in held
        for name in list(held):
            is_implied = name in known.implied or (every and name not in known.bookkeeping)
            if uses := WHOLE if is_implied else self.names.get(name):
                self._follow((*path, ".", name), partial(operator.getitem, held, name), uses)

    def _follow(self, path: Path, read: Callable[[], Any], uses: frozenset[Any] = WHOLE) -> None:
        """Take the value that `read` gives, which `intact` reads again."""
        try:
            value = read()
        except _ABSENT:  # a slot or a cell with no value yet, or code that has not run
            return
        self._readers.append(read)
        self._add(path, value, uses)

    def _add(self, path: Path, x: Any, uses: frozenset[Any]) -> None:
        """Queue as much of `x` as the code uses. The rest may be large, or change all the time."""
        if uses <= {Use.SIZE, Use.ATTRIBUTE}:
            self._holders.add(path)
        if type(x) in (list, dict) and uses.isdisjoint({Use.WHOLE, Use.ATTRIBUTE}):
            self._sized.append(x)
            self._queue.append((path, len(x) if Use.SIZE in uses else None))
            for key in sorted(uses - {Use.SIZE}, key=repr):
                self._follow((*path, key), partial(operator.getitem, x, key))
        elif isinstance(x, np.ndarray) and uses == {Use.SIZE}:
            self._queue.append((path, (x.shape, x.dtype)))
        else:
            self._queue.append((path, x))


@functools.lru_cache(1024)
def _descriptors(kind: type) -> list[tuple[str, Any]]:
    """The slots of a class, and its properties."""
    return [
        (name, member)
        for base in kind.__mro__
        for name, member in vars(base).items()
        if (isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base))
        or (isinstance(member, property) and isinstance(member.fget, types.FunctionType))
    ]


def _contents(x: Any) -> tuple[Any, ...] | None:
    """The shape, the dtype, and the bytes or their checksum; None if they are not to be had."""
    if isinstance(x, np.memmap) and x.mode == "r":
        return None
    try:
        values = np.asarray(x, order="C")
    except (TypeError, ValueError, RuntimeError):  # a tensor on a GPU, or one with a gradient
        return None
    if values.dtype.hasobject:
        return None
    data = values.reshape(-1).view("u1").data
    kept = bytearray(data) if values.nbytes <= _LARGEST_COPY else zlib.crc32(data)
    return values.shape, values.dtype, kept


def _holds(x: Any, contents: tuple[Any, ...]) -> bool:
    """Whether `x` still has these `_contents`. Where it can, it compares without a copy."""
    shape, dtype, kept = contents
    if type(x) is np.ndarray and x.flags.c_contiguous and isinstance(kept, bytearray):
        return x.shape == shape and x.dtype == dtype and kept.__eq__(x) is True
    return _contents(x) == contents
