"""How to read and write the values that a step's Python holds, whatever holds them.

A **holder** is whatever has values under keys: a dict, a list, a variable's cell, or the attributes
of an object. An **opaque** object has no keys, and only shows whether it has changed.
"""

import array
import collections
import contextvars
import enum
import functools
import gc
import itertools
import operator
import random
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

PLAIN = frozenset(
    {bool, int, float, complex, str, bytes, type(None), type(...), range}
    | {torch.dtype, torch.device, torch.Size, np.float32, np.float64, np.int32, np.int64, np.bool_}
)
ABSENT = object()  # the value under a key that a holder lacks

LISTS = (list, collections.deque)
_ARRAYS = (np.ndarray, bytearray, array.array, memoryview)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
OPAQUE = (*_ARRAYS, *_GENERATORS, set, contextvars.ContextVar, Iterator)
_VIEWS = (set, frozenset, types.MappingProxyType, *map(type, [{}.keys(), {}.values(), {}.items()]))
_WRAPPERS = (types.GeneratorType, map, zip, filter, enumerate, itertools.chain)  # of iterators
_CACHE = type(functools.cache(id))
_WHOLE = (torch.nn.Module, enum.Enum)


class Named(NamedTuple):
    """A holder of some `names` of a class, of an object with slots, or of a dict of globals."""

    owner: Any
    names: Iterable[str]


def write(holder: Any, key: Any, value: Any) -> None:
    """Put `value` under `key`, or remove that if `value` is `ABSENT`."""
    if type(holder) is types.CellType:
        holder = Named(holder, ())
        key = "cell_contents"
    target = holder.owner if type(holder) is Named else holder
    if type(holder) is not Named or type(target) is dict:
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


def contents_of(holder: Any) -> Any:
    """A list or a dict with what `holder` has."""
    kind = type(holder)
    if kind is dict:
        return holder.copy()
    if kind is types.CellType:
        try:
            return {0: holder.cell_contents}
        except ValueError:
            return {}
    if kind is not Named:
        return dict(holder) if isinstance(holder, dict) else list(holder)
    owner, names = holder
    if isinstance(owner, dict | type):
        held = owner if isinstance(owner, dict) else vars(owner)
        return {name: held[name] for name in names if name in held}
    return {name: getattr(owner, name, ABSENT) for name in names}


def referents(x: Any) -> list[Any] | None:
    """What a reference, a set, a view, a cache or a generator leads to. None for other things."""
    kind = type(x)
    if issubclass(kind, weakref.ref):
        return [x()]
    if kind in weakref.ProxyTypes:
        return [x.__sizeof__.__self__]
    if kind is np.ndarray and x.dtype == object:
        return list(x.flat)
    if kind is contextvars.ContextVar:
        return [x.get(None)]
    return gc.get_referents(x) if issubclass(kind, (*_VIEWS, *_WRAPPERS, _CACHE)) else None


@functools.lru_cache(1024)
def has_only_attributes(kind: Any) -> bool:
    """Whether objects of this class keep nothing else that may change."""
    if isinstance(getattr(kind, "__next__", None), types.FunctionType):
        return True
    is_fixed = kind is slice or kind.__module__.partition(".")[0] in ("torch", "numpy", "re")
    is_open = is_fixed or kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")
    return is_open and not issubclass(kind, (*OPAQUE, *_VIEWS, _CACHE, weakref.ref))


def is_ours(kind: type) -> bool:
    """Whether it is a class of ODIN's, whose objects are no part of a model."""
    return kind.__module__.startswith("odin.")


def state_of(x: Any) -> Any:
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
    if isinstance(x, itertools.count):
        return repr(x)
    if isinstance(x, enumerate):
        return x.__reduce__()[1][1]
    if isinstance(x, _WRAPPERS):
        position = getattr(getattr(x, "gi_frame", None), "f_lasti", None)
        return position, [y if type(y) in PLAIN else id(y) for y in gc.get_referents(x)]
    # Other iterators do not tell how far they have come, so they count as changed.
    return operator.length_hint(x) if hasattr(x, "__length_hint__") else object()


def parts(x: Any) -> dict[Any, Any] | None:
    """What a container or a plain object holds. None for what cannot be made again from parts."""
    kind: Any = type(x)
    if issubclass(kind, (tuple, LISTS)):
        return dict(enumerate(x))
    if issubclass(kind, dict):
        return dict(x)
    is_plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    if not is_plain or kind is object or is_ours(kind) or issubclass(kind, _WHOLE):
        return None
    slots = {name: getattr(x, name) for name in slots_of(kind) if hasattr(x, name)}
    return slots | getattr(x, "__dict__", {})


def is_value(x: Any) -> bool:
    """Whether it is a number, a text or the like, whose identity does not matter."""
    return type(x) in PLAIN or issubclass(type(x), np.ndarray | np.generic)


def differing(old: Any, new: Any, seen: set[tuple[int, int]]) -> Iterator[tuple[Any, Any]]:
    """The leaves of two values that are in the same place, but are not the same."""
    if old is new or (id(old), id(new)) in seen:
        return
    seen.add((id(old), id(new)))
    before, after = parts(old), parts(new)
    if type(old) is type(new) and before is not None and after is not None:
        for key in before | after:
            yield from differing(before.get(key, ABSENT), after.get(key, ABSENT), seen)
    elif type(old) is np.ndarray and type(new) is np.ndarray:
        yield from [(old, new)] if state_of(old) != state_of(new) else []
    elif not (is_value(old) and is_value(new)) or repr(old) != repr(new):
        yield old, new
