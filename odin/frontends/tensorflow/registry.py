"""The tables of ops, and how a node's attributes become keyword arguments.

A built-in **op** is a function of the node's inputs, as arrays, which the interpreter calls. Its
keyword-only parameters are the attributes that it handles, and their annotations are the values
that it handles. Its **rule** is the same function on tensors, which translates it. Neither need
mind its result's dtype, since each result is cast to the dtype that TensorFlow declared.

A rule may take fewer inputs than its op: it refuses some at once, and its graph may raise for some
at the call. For all others it gives what TensorFlow gives.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from odin.graph.serialize.validation import expect

Kernel = Callable[..., Any]
F = TypeVar("F", bound=Kernel)


class UnknownOperationError(ValueError):
    """A TensorFlow graph needs ops, or attribute values, that ODIN does not have.

    `operations` lists their op names, sorted.
    """

    operations: tuple[str, ...] = ()


class Builtin(NamedTuple):
    function: Kernel
    is_factory: bool


BUILTIN: dict[str, Builtin] = {}
RULES: dict[str, Builtin] = {}
REGISTERED: dict[str, Kernel] = {}


def _entering(*tables: dict[str, Builtin]) -> Callable[..., Callable[[F], F]]:
    def decorator(*names: str, factory: bool = False) -> Callable[[F], F]:
        """A `factory` takes the attributes alone, and returns the function of the inputs."""

        def enter(function: F) -> F:
            for entries in tables:
                entries.update(dict.fromkeys(names, Builtin(function, factory)))
            return function

        return enter

    return decorator


op: Any = _entering(BUILTIN)
rule: Any = _entering(RULES)
op_and_rule: Any = _entering(BUILTIN, RULES)


def table(enter: Any, functions: Mapping[str, Any]) -> None:
    """`enter` each of `functions`. A key may hold several names, split by spaces."""
    for names, function in functions.items():
        enter(*names.split())(function)


def register_op(name: str) -> Callable[[F], F]:
    """Make a NumPy function run the TensorFlow op `name`, in place of a built-in one if any.

    The function takes the op's inputs as positional arrays, which it must not change, and returns
    an array, or a tuple for several results. It also gets each attribute that it has a parameter
    for (all, with ``**attrs``). Files hold no code: register it in each process that loads one.
    """
    if not isinstance(name, str):
        raise TypeError(f'register_op takes the name of an op, not {name!r}: @register_op("Name").')

    def enter(function: F) -> F:
        if not callable(function):
            raise TypeError(f"register_op({name!r}) needs a function, not {function!r}.")
        REGISTERED[name] = function
        return function

    return enter


@functools.cache
def handled_attributes(name: str) -> dict[str, inspect.Parameter]:
    """The attributes that the built-in op `name` takes."""
    function = BUILTIN[name].function
    if not inspect.isfunction(function):
        return {}
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}


def bind(name: str, attrs: dict[str, Any], input_count: int) -> Kernel:
    """Return the op as a function of its inputs, or raise `ValueError` with what is unhandled."""
    if name in REGISTERED:
        return _bind_registered(REGISTERED[name], attrs, input_count)
    if name not in BUILTIN:
        raise ValueError
    handled = handled_attributes(name)
    for key in attrs.keys() - handled.keys():
        raise ValueError(f"{key}={attrs[key]!r} is not handled")
    for key, parameter in handled.items():
        if key in attrs:
            expect(attrs[key], parameter.annotation, key)
        elif parameter.default is parameter.empty:
            raise ValueError(f"{key} is missing")
    function, is_factory = BUILTIN[name]
    if is_factory:
        return function(**attrs)
    # NumPy would take one input too many for `out=`, and overwrite it.
    if getattr(function, "nin", input_count) != input_count:
        raise ValueError(f"{input_count} inputs is the wrong number")
    return functools.partial(function, **attrs) if attrs else function


def _bind_registered(function: Kernel, attrs: dict[str, Any], input_count: int) -> Kernel:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # written in C
        return function
    if hasattr(function, "nin"):  # a ufunc, whose keywords are NumPy's and not the op's
        return function
    inputs = [p.name for p in parameters[:input_count] if p.kind is p.POSITIONAL_OR_KEYWORD]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    names = (attrs.keys() if takes_all else {p.name for p in parameters}) - set(inputs)
    return functools.partial(function, **{key: attrs[key] for key in attrs.keys() & names})
