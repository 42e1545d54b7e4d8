"""Checks of untrusted JSON data against type hints, with errors that name the place."""

import reprlib
import types
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

Item = TypeVar("Item")


def fits(value: Any, hint: Any) -> bool:
    """Whether `value` is a `hint`: a class, a union, a `Literal`, or a list or dict of those.

    A bool is no number, and an int passes for a float.
    """
    origin, args = get_origin(hint), get_args(hint)
    if origin is None:
        if hint is float:
            return type(value) in (int, float)
        return type(value) is int if hint is int else hint is Any or isinstance(value, hint)
    if origin is Literal:
        return any(type(value) is type(arg) and value == arg for arg in args)
    if origin in (Union, types.UnionType):
        return any(fits(value, arg) for arg in args)
    if origin in (list, dict) and isinstance(value, origin):
        return all(fits(item, args[-1]) for item in (value.values() if origin is dict else value))
    return isinstance(value, origin)


def expect(value: Any, hint: Any, place: str) -> Any:
    """Return `value`, or raise `ValueError` if it does not fit `hint`."""
    if fits(value, hint):
        return value
    if get_origin(hint) is Literal:
        valid = " or ".join(map(repr, get_args(hint)))
    else:
        valid = hint.__name__ if isinstance(hint, type) else str(hint)
    raise ValueError(f"{place} is {reprlib.repr(value)}, but must be {valid}")


def field(data: Any, key: str, hint: Any, place: str) -> Any:
    """Return ``data[key]``, where `data` must be a dict with such an entry that fits `hint`."""
    if key not in expect(data, dict, place):
        raise ValueError(f"{place} has no {key!r}")
    return expect(data[key], hint, f"{key!r} of {place}")


def pick(items: Sequence[Item], number: Any, place: str) -> Item:
    """Return ``items[number]``, for a `number` counted from zero."""
    if not 0 <= expect(number, int, place) < len(items):
        raise ValueError(f"{place} is number {number}, but only {len(items)} come before it")
    item: Item = items[number]
    return item
