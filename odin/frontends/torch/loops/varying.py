"""A Python number that changes from step to step, such as `t`, while one step is observed.

It knows its value at each coming step. Arithmetic gives another such number. Whatever needs a plain
one, as a branch does, gets the present value, and the observed step then stands only for the steps
at which that value is the same.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odin.frontends.torch.places import place

NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_BRANCH = "it branches on the step's number, and the branch keeps changing. Use torch.where"
_PLAIN = (
    "Python needs the step's number itself, as a size or a key does. Use it only to index tensors, "
    "and in arithmetic"
)


class Horizon:
    """The number of `steps` that go the way of the observed one, which is the first of them."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.is_named = False  # whether a number has been made a part of a string
        self.why: tuple[str, str | None] = "it has too few steps", None  # what ends them, where

    def limit(self, steps: int, what: str, where: str | None = None) -> None:
        """No more than `steps` go that way."""
        if steps < self.steps:
            self.steps, self.why = steps, (what, where or place())

    def keep_equal(self, values: Sequence[Any], what: str) -> None:
        """Only the steps whose value is the first of `values` go that way."""
        first = values[0]
        if values.count(first) < len(values):
            self.limit(next((i for i, x in enumerate(values) if i and x != first), 1), what)


class Varying:
    """The number `values[0]`, which is `values[i]` so many steps later."""

    __slots__ = ("horizon", "is_read", "values")

    def __init__(self, values: list[Any], horizon: Horizon) -> None:
        self.values, self.horizon = values, horizon
        self.is_read = False

    def coming(self) -> list[Any]:
        """Its values up to the horizon."""
        self.is_read = True
        return self.values[: self.horizon.steps]

    def fixed(self) -> Any:
        """Its present value, for a use that is not followed."""
        self.horizon.keep_equal(self.coming(), _PLAIN)
        return self.values[0]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.values[0])  # for `isinstance`

    def __bool__(self) -> bool:
        self.horizon.keep_equal(list(map(bool, self.coming())), _BRANCH)
        return bool(self.values[0])

    def __getattr__(self, name: str) -> Any:
        getattr(self.values[0], name)  # asking for what a number lacks is no use of it
        return getattr(self.fixed(), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return mapped(getattr(ufunc, method), *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*fixed(args), **fixed(kwargs or {}))


_NESTS = frozenset({Varying, tuple, list, slice, dict})


def holds_varying(x: Any) -> bool:
    """Whether there is a `Varying` in an argument."""
    kind = type(x)
    if kind is tuple or kind is list:
        return not _NESTS.isdisjoint(map(type, x)) and any(map(holds_varying, x))
    if kind is slice:
        return Varying in (type(x.start), type(x.stop), type(x.step))
    return kind is Varying or (kind is dict and any(map(holds_varying, x.values())))


def fixed(x: Any) -> Any:
    """An argument with a plain number for each `Varying`."""
    kind = type(x)
    if not holds_varying(x):
        return x
    if kind is slice:
        return slice(*fixed((x.start, x.stop, x.step)))
    if kind is dict:
        return {key: fixed(item) for key, item in x.items()}
    return x.fixed() if kind is Varying else kind(map(fixed, x))


def mapped(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of a `function` without effects. From numbers to a number it is a `Varying`."""
    varying = [x for x in args if type(x) is Varying]
    if not varying or kwargs or not all(isinstance(x, NUMBERS) for x in args):
        return function(*fixed(args), **fixed(kwargs))
    horizon = varying[0].horizon
    columns = [x.coming() if type(x) is Varying else [x] * horizon.steps for x in args]
    values = [function(*[column[0] for column in columns])]
    if not isinstance(values[0], NUMBERS):
        return function(*fixed(args))
    try:
        with np.errstate(all="raise"):
            values.extend(map(function, *[column[1:] for column in columns]))
    except (ArithmeticError, LookupError, ValueError):  # Python is to meet that itself
        horizon.limit(len(values), "arithmetic on the step's number fails at a later step")
    horizon.keep_equal(list(map(type, values)), _PLAIN)
    result = Varying(values, horizon)
    return bool(result) if type(values[0]) is bool else result  # `is True` must hold of it


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        if any(hasattr(x, "grad_fn") for x in args[1:]):  # a tensor's own operator is observed
            return NotImplemented
        return mapped(function, *(args[::-1] if is_reflected else args))

    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Varying, *args: Any, **kwargs: Any) -> Any:
        self.horizon.is_named |= function in (str, format)
        return function(self.fixed(), *args, **kwargs)

    return method


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Varying, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (round, divmod, math.floor, math.ceil, math.trunc):
    setattr(Varying, f"__{_function.__name__}__", _operator(_function))
Varying.__rdivmod__ = _operator(divmod, True)  # type: ignore[attr-defined]
for _plain in (int, float, complex, str, repr, format, hash, operator.index, np.array):
    setattr(Varying, f"__{_plain.__name__}__", _conversion(_plain))
Varying.__reduce_ex__ = _conversion(lambda x, protocol: (type(x), (x,)))  # type: ignore[method-assign]
