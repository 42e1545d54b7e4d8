"""What code can read besides its arguments, as far as its bytecode tells, and whose code it is."""

import dis
import enum
import functools
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

RUN_ONCE = frozenset({"__new__", "__init__", "__post_init__", "build"})
"""Methods that set an object up. What they have read cannot matter to a later call."""

_LOAD_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_LOAD_VARIABLE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_IDLE = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG")
_SIZES = frozenset({"shape", "ndim", "dtype", "size"})
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})


class Use(enum.Enum):
    """How much of a value the code reads. Any other use is a key, as in `options["scale"]`."""

    WHOLE = enum.auto()
    SIZE = enum.auto()  # as in `len(x)` or `x.shape`
    ATTRIBUTE = enum.auto()  # as in `loader.classes`, but no call of a method


Uses = Mapping[str, frozenset[Any]]  # by name
WHOLE = frozenset({Use.WHOLE})


class Reads(NamedTuple):
    """The names in a function, and in the functions that it defines.

    Attributes:
        attributes: those that it loads. Strings and arguments count, as they may name one.
        variables: its globals, and those of its closure.
        modules: those that it imports.
        any_attribute: whether it can work out the name of an attribute.
    """

    attributes: Uses
    variables: Uses
    modules: tuple[str, ...]
    any_attribute: bool


@functools.lru_cache(4096)
def reads_of(code: CodeType) -> Reads:
    """The names that `code` reads."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    attributes: dict[str, frozenset[Any]] = dict.fromkeys(arguments, WHOLE)
    variables: dict[str, frozenset[Any]] = {}
    modules = []
    for inner in with_inner(code):
        attributes |= {x: WHOLE for x in inner.co_consts if isinstance(x, str)}
        steps = [x for x in dis.get_instructions(inner) if x.opname not in _IDLE]
        for i, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                modules.append(step.argval)
            elif step.opname in _LOAD_ATTRIBUTE + _LOAD_VARIABLE:
                uses = attributes if step.opname in _LOAD_ATTRIBUTE else variables
                uses[step.argval] = uses.get(step.argval, frozenset()) | {_use(steps, i)}
    any_attribute = not _ANY_ATTRIBUTE.isdisjoint({*attributes, *variables})
    return Reads(attributes, variables, tuple(modules), any_attribute)


def _use(steps: list[dis.Instruction], i: int) -> Any:
    """What becomes of the value that `steps[i]` loads."""
    following = steps[i + 1]
    if following.opname == "LOAD_ATTR" and "NULL" not in following.argrepr:  # NULL: a method
        return Use.SIZE if following.argval in _SIZES else Use.ATTRIBUTE
    if following.opname == "LOAD_CONST" and steps[i + 2].opname == "BINARY_SUBSCR":
        return following.argval if isinstance(following.argval, str | int) else Use.WHOLE
    while steps[i].opname == "LOAD_ATTR":
        i -= 1
    is_len = steps[i - 1].opname == "LOAD_GLOBAL" and steps[i - 1].argval == "len"
    is_alone = steps[i].opname.startswith("LOAD") and following.opname == "CALL"
    return Use.SIZE if is_len and is_alone and following.arg == 1 else Use.WHOLE


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """The cells of its closure, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


class Attributes(NamedTuple):
    """Those that a trace reads though the user's code need not name them, and those it ignores."""

    implied: frozenset[str] = frozenset()
    bookkeeping: frozenset[str] = frozenset()


@functools.lru_cache(1024)
def known_to_odin(kind: type) -> Attributes:
    """ODIN may read the methods and public options of its own classes. The rest is bookkeeping."""
    methods, used, given = set[str](), set[str](), set[str]()
    for base in filter(_is_odins, kind.__mro__):
        for name, member in vars(base).items():
            function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
            if callable(function) or not name.startswith("_"):
                methods.add(name)
            if isinstance(function, FunctionType):
                names = given if name in RUN_ONCE else used
                names.update(function.__code__.co_names, reads_of(function.__code__).attributes)
    used |= {name for name in given if not name.endswith("_init")}  # that may be a large array
    options = {name for name in used if not name.startswith("_")}
    implied = frozenset((methods | options | {"__wrapped__"}) - RUN_ONCE)
    return Attributes(implied, frozenset((used | given | {"_cache_memory"}) - implied))


def _is_odins(x: Any) -> bool:
    """Whether `x` is a module, a class or a function of ODIN's."""
    if isinstance(x, ModuleType):
        return _package(vars(x).get("__name__")) == "odin"
    return issubclass(type(x), type | FunctionType) and _package(x.__module__) == "odin"


def _package(module: object) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(1024)
def is_users(module: str | None) -> bool:
    """Whether a module is the user's: any but Python's, ODIN's, and libraries that ignore ODIN."""
    package = _package(module)
    # PyTorch may be installed from its source, where it would look like the user's own.
    if package in ("odin", "numpy", "torch") or package in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    if package == "__main__" or "-packages" not in file:
        return package == "__main__" or not file.startswith(sysconfig.get_path("stdlib"))
    loaded = [x for name, x in list(sys.modules.items()) if _package(name) == package]
    values = (x for m in loaded if type(m) is ModuleType for x in list(vars(m).values()))
    return any(_is_odins(x) for x in values if type(x) in (ModuleType, FunctionType, type))
