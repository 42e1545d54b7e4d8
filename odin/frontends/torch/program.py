"""A recording of PyTorch code: plain records of its ATen ops, which compare and hash."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from odin.graph import sizes
from odin.graph.sizes import Dim, Size, Symbol

PROBES = (4, 7)  # the batch sizes from which the program for all others is worked out
_BATCH = Symbol(None)


class Ref(NamedTuple):
    """A use of the tensor numbered `slot`. If it is not `tracked`, no gradient goes back to it."""

    slot: int
    tracked: bool


class PlainNumber(NamedTuple):
    """A constant that could be an input as well: a number, or a tensor that was made from such."""

    position: int  # among those of its program
    value: Any  # for a tensor, its bytes
    dtype: str
    shape: tuple[int, ...]

    def array(self) -> np.ndarray:
        """The value, as an input."""
        if isinstance(self.value, bytes):
            return np.frombuffer(self.value, self.dtype).reshape(self.shape).copy()
        return np.array(self.value)


class Formula(NamedTuple):
    """A float that follows from free sizes: the op `name` of `K`, or "float", on `operands`."""

    name: str
    operands: tuple[Any, ...]


class Step(NamedTuple):
    """One op. Its `kind` is "new", "view" (of its first argument), "write" (in place), or
    "overwrite" (in place under `no_grad`, so that the gradient goes to the old value).
    """

    name: str
    kind: str
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    results: tuple[tuple[int, str], ...]  # slot and dtype
    place: str


class Custom(NamedTuple):
    """An `autograd.Function` whose forward steps have run. `steps` are those of its backward."""

    inputs: tuple[Ref, ...]
    outputs: tuple[int, ...]
    cotangents: tuple[int, ...]
    steps: tuple[Any, ...]
    gradients: tuple[Ref | None, ...]
    place: str


class Recording(NamedTuple):
    """One run of a function of tensors. The first slots hold its inputs."""

    steps: tuple[Any, ...]
    outside: tuple[int, ...]  # the slots of the other tensors that it reads, such as weights
    results: tuple[Ref, ...]


def refs(value: Any, kind: Any = Ref) -> list[Any]:
    """Each `Ref` in nested tuples, or each value of another `kind`."""
    if isinstance(value, kind):
        return [value]
    return [x for item in value for x in refs(item, kind)] if isinstance(value, tuple) else []


def replaced(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Nested tuples, with `function` applied to each value of this `kind`."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, tuple):
        return _like(value, [replaced(item, kind, function) for item in value])
    return value


def changed_numbers(old: Recording, new: Recording) -> set[int]:
    """The positions of the numbers that differ between two programs of one form."""
    pairs = zip(refs(old, PlainNumber), refs(new, PlainNumber), strict=True)
    return {a.position for a, b in pairs if a != b or repr(a) != repr(b)}  # as -0.0 == 0.0


def without_numbers(value: Any) -> Any:
    """Nested tuples, without the values of their `PlainNumber`s."""
    return replaced(value, PlainNumber, lambda x: x._replace(value=None))


def for_any_batch(a: Any, b: Any) -> Any:
    """What is `a` and `b` at the sizes of `PROBES`, if whole multiples of the batch explain it."""
    if isinstance(a, tuple) and type(a) is type(b):
        return _like(a, [for_any_batch(*pair) for pair in zip(a, b, strict=False)])
    if type(a) is type(b) is int:
        return a + (sizes.of_atom(_BATCH) - PROBES[0]) * ((b - a) // (PROBES[1] - PROBES[0]))
    return a


def for_batch(value: Any, batch: Dim) -> Any:
    """A result of `for_any_batch`, or a part of one, with `batch` for its batch size."""
    return replaced(value, Size, lambda size: sizes.substitute(size, {_BATCH: batch}))


def _like(template: tuple[Any, ...], items: list[Any]) -> Any:
    return type(template)(*items) if hasattr(template, "_fields") else tuple(items)
