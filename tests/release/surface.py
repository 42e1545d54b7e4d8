"""The public surface as lines of text, and whether one line still honours another."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import io
import re

import odin
from odin import cli, config

NOT_API = {"__abstractmethods__", "__new__", "__init__", "__repr__", "__getattr__", "__post_init__"}
NOT_API |= {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__deepcopy__"}


def public_objects(module=odin, path="odin"):
    """Each public name in full, with its value."""
    for key in sorted(module.__all__):
        value = getattr(module, key)
        yield f"{path}.{key}", value
        if inspect.ismodule(value):
            yield from public_objects(value, f"{path}.{key}")


def lines():
    """One line for each name, member, base class, setting, command and flag."""
    objects = dict(public_objects())
    classes = {value for value in objects.values() if inspect.isclass(value)}
    for name, value in objects.items():
        if inspect.isclass(value):
            yield from _class(name, value, classes)
        elif isinstance(value, odin.nnet.roles.Role):
            yield name
            yield from (f"{name} is a {r}" for r in objects.values() if _descends(value, r))
        else:
            yield name + (_arguments(value) if callable(value) else "")
    yield from _command(["odin"])


def _descends(role, other):
    return type(other) is type(role) and other != role and role.is_a(other)


def _class(name, cls, public):
    yield name + (_arguments(cls.__init__, skip=1) if inspect.isfunction(cls.__init__) else "")
    for base in cls.__mro__[1:-1]:
        if base in public or base.__module__ == "builtins":
            yield f"{name} is a {base.__name__}"
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
    own = {key for base in cls.__mro__ if base.__module__.startswith("odin") for key in vars(base)}
    for key in sorted(own - NOT_API):
        member = inspect.getattr_static(cls, key)
        if key.startswith("_") and not key.endswith("__"):
            continue
        if isinstance(member, property | functools.cached_property):
            # A generated property, such as Tensor.sum, only raises an error.
            if "<locals>" not in getattr(member, "fget", cls).__qualname__:
                yield f"{name}.{key}"
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            operator = key.startswith("_") and key != "__call__"
            skip = int(inspect.isfunction(member))
            yield f"{name}.{key}" + ("" if operator else _arguments(getattr(cls, key), skip))


class _Text(str):
    __repr__ = str.__str__


def _arguments(function, skip=0):
    """The signature without annotations, and with a default that is a function by its name."""
    plain = [
        p.replace(annotation=p.empty, default=_Text(p.default.__name__))
        if inspect.isfunction(p.default)
        else p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(plain[skip:]))


def _command(words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*words[1:], "--help"])
    usage = text.getvalue().partition("\n\n")[0]
    command = " ".join(words)
    yield " ".join([command, *re.findall(r"\b[A-Z]+\b", re.sub(r"\[.*?\]", "", usage))])
    yield from (f"{command} {flag}" for flag in re.findall(r"\[(--?[\w-]+)", usage))
    for choices in re.findall(r"\{([\w,-]+)\} \.\.\.", usage):
        for choice in choices.split(","):
            yield from _command([*words, choice])


def setting(key, word):
    """What `word` means for a setting."""
    return f"{key} = {word} gives {config.parse(key, word)!r}"


def honours(new, old):
    """Whether each call that fits the arguments `old` means the same with the arguments `new`."""
    old, new = _parameters(old), _parameters(new)
    positions = [[name for name, (kind, _) in p.items() if "position" in kind] for p in (old, new)]
    if positions[1][: len(positions[0])] != positions[0]:
        return False
    if "*" in old and positions[0] != positions[1]:
        return False
    kept = all(
        name in new and kind <= new[name][0] and default in (None, new[name][1])
        for name, (kind, default) in old.items()
    )
    return kept and all(
        default is not None for name, (_, default) in new.items() if name not in old
    )


def _parameters(text):
    """For each argument, the ways to pass it and its default."""
    given = ast.parse(f"def f{text}: ...").body[0].args
    leading = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(leading) - len(given.defaults)) + given.defaults + given.kw_defaults
    ways = [{"position"}] * len(given.posonlyargs) + [{"position", "name"}] * len(given.args)
    ways += [{"name"}] * len(given.kwonlyargs)
    found = {
        argument.arg: (way, default and ast.unparse(default))
        for argument, way, default in zip(leading + given.kwonlyargs, ways, defaults, strict=True)
    }
    stars = {"*": given.vararg, "**": given.kwarg}
    return found | {star: (set(), "") for star, present in stars.items() if present}
