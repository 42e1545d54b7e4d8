"""Follow a call to the loops that it reaches, and hand each of them to a handler.

    with handling(handler):
        result = follow(model)(x)

Each function on the way runs as a private copy (`rewriting.py`), so nothing is patched, and no
other thread sees any of it. What C code calls, and the inside of a generator, is not followed.
"""

import builtins
import contextvars
import dataclasses
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch.nn.modules import container, module as modules, rnn
from torch.utils import _contextlib

from odin.frontends.torch.effects import has_hooks
from odin.frontends.torch.loops.rewriting import Site, rewritten
from odin.frontends.torch.places import is_cells, line

slice, iter = builtins.slice, builtins.iter  # for rewritten code, where they may mean other things

# The files of PyTorch that call the user's code, or its own loops.
_PASSED_THROUGH = {x.__file__ for x in (container, modules, rnn, _contextlib)}
_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_IN_C = (types.BuiltinFunctionType, types.MethodWrapperType)
_MODULE_CALL = torch.nn.Module.__call__
_FOR_ITER = dis.opmap["FOR_ITER"]
# The `forward` of each of PyTorch's layers that leads to no loop, by its id.
_LAYERS = [x.forward for x in vars(torch.nn).values() if hasattr(x, "forward")]
_LEAVES = {id(x): x for x in _LAYERS if x.__code__.co_filename not in _PASSED_THROUGH}
_KEPT = 4096  # functions


class AbandonedError(BaseException):
    """Ends a trial of a step. The user's `except Exception` lets it pass."""


class Watcher(Protocol):
    """Sees more of the step that is being observed."""

    def builtin(self, function: Any) -> Any:
        """What to call in place of a function that is written in C, or of a class."""

    def item(self, holder: Any, index: Any) -> Any:
        """`holder[index]`."""


@dataclasses.dataclass(slots=True)
class _Handling:
    handler: Callable[["Loop"], Iterable[Any]]
    unread: Callable[[str, bool], None]
    substitutes: Mapping[int, Any]
    watcher: Watcher | None = None
    in_generators: bool = False
    _token: Any = None

    def __enter__(self) -> None:
        self._token = _HANDLING.set(self)

    def __exit__(self, *error: object) -> None:
        _HANDLING.reset(self._token)


_PLAINLY = _Handling(lambda loop: loop.iterable, lambda place, has_loop: None, {})
_HANDLING = contextvars.ContextVar("handling", default=_PLAINLY)
_copies: dict[int, tuple[types.CodeType, types.CodeType | None, bool]] = {}


def handling(
    handler: Callable[["Loop"], Iterable[Any]],
    unread: Callable[[str, bool], None] = _PLAINLY.unread,
    substitutes: Mapping[int, Any] = _PLAINLY.substitutes,
    watcher: Watcher | None = None,
    in_generators: bool = False,
) -> _Handling:
    """A block in which each loop of followed code runs over `handler(loop)`.

    `unread` gets the place of each function without source, and whether it has a loop.
    `substitutes` holds what to call in place of some functions of libraries, by their ids. With
    `in_generators` their insides are followed too.
    """
    return _Handling(handler, unread, substitutes, watcher, in_generators)


def watching(watcher: Watcher) -> _Handling:
    """A block in which all loops are plain ones, and `watcher` sees what Python asks of objects."""
    return handling(lambda loop: watcher.builtin(iter)(loop.iterable), watcher=watcher)


def current_handler() -> Any:
    """That of the innermost block of `handling`."""
    return _HANDLING.get().handler


def is_handled() -> bool:
    """Whether this is inside a block of `handling`."""
    return _HANDLING.get() is not _PLAINLY


class Loop:
    """One run of a loop. `iterable` is the value of its header; for a `while` it is endless."""

    def __init__(self, site: Site, iterable: Any, variables: types.FunctionType) -> None:
        self.site, self._variables = site, variables
        self.iterable: Any = itertools.repeat(None) if site.is_while else iterable
        self.is_trial = False  # whether the step that is running will be undone
        self.error: BaseException | None = None  # what has ended such a step

    @property
    def cells(self) -> dict[str, types.CellType]:
        """The local variables that the body mentions."""
        names = self._variables.__code__.co_freevars
        return dict(zip(names, self._variables.__closure__ or (), strict=True))

    def values(self) -> dict[str, Any]:
        """Of those that have one."""
        found = {}
        for name, cell in self.cells.items():
            try:
                found[name] = cell.cell_contents
            except ValueError:
                continue
        return found

    @property
    def scope(self) -> dict[str, Any]:
        """The globals of the body."""
        return self._variables.__globals__

    def __enter__(self) -> "Loop":
        self.frame = sys._getframe(1)
        self.steps = _HANDLING.get().handler(self)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if self.steps is not self.iterable and isinstance(self.steps, types.GeneratorType):
                self.steps.close()
        finally:  # so that tensors are freed when Python would free them
            del self.frame, self.steps, self.iterable, self._variables, self.error

    def abandons(self) -> bool:
        """The body has raised. Whether that only ends a trial."""
        error = sys.exception()
        if self.is_trial and isinstance(error, Exception | AbandonedError):
            self.error = error
            return True
        return False

    def leave(self) -> None:
        """The body is about to `break` or to `return`."""
        if self.is_trial:
            raise AbandonedError("it leaves the loop early. Run all steps, and mask the result")


def item(holder: Any, index: Any) -> Any:
    """`holder[index]`."""
    watcher = _HANDLING.get().watcher
    return holder[index] if watcher is None else watcher.item(holder, index)


def follow(function: Any) -> Any:
    """What to call in place of `function`, so that the loops that it reaches are handled."""
    kind = type(function)
    if kind in _IN_C or issubclass(kind, type):
        now = _HANDLING.get()
        if now.watcher is None:
            return now.substitutes.get(id(function), function)
        return now.watcher.builtin(function)
    if kind is types.MethodType:
        if id(function.__func__) in _LEAVES:
            return function
        copy = follow(function.__func__)
        return function if copy is function.__func__ else kind(copy, function.__self__)
    if kind is types.FunctionType:
        return _followed_function(function)
    if kind is functools.partial:
        return kind(follow(function.func), *function.args, **function.keywords)
    call = kind.__call__
    if call is _MODULE_CALL:
        if function._compiled_call_impl is not None:
            return function
        if not has_hooks(function) and not torch._C._get_tracing_state():
            return follow(function.forward)  # which is all that PyTorch would do
    return follow(function.__call__) if type(call) is types.FunctionType else function


def _followed_function(function: types.FunctionType) -> Any:
    code = function.__code__
    if code.co_flags & inspect.CO_GENERATOR and not _HANDLING.get().in_generators:
        return function
    _, copy, is_unread = _copies.get(id(code)) or _copied(code, function.__globals__)
    if copy is None:
        now = _HANDLING.get()
        if is_unread:
            now.unread(line(code, code.co_firstlineno), _FOR_ITER in code.co_code[::2])
        return now.substitutes.get(id(function), function)
    followed = types.FunctionType(
        copy, function.__globals__, None, function.__defaults__, function.__closure__
    )
    followed.__kwdefaults__ = function.__kwdefaults__
    return followed


def _copied(code: types.CodeType, scope: dict[str, Any]) -> Any:
    """`code` itself, so that its id stays its own; its copy; and whether its source is missing."""
    path, copy = code.co_filename, None
    is_wanted = (is_cells(path) or path in _PASSED_THROUGH) and not code.co_flags & _SUSPENDS
    if is_wanted:
        copy = rewritten(code, scope, sys.modules[__name__])
    if copy is not None and copy.co_freevars != code.co_freevars:
        copy = None
    if len(_copies) >= _KEPT:
        _copies.clear()
    entry = _copies[id(code)] = code, copy, is_wanted and copy is None
    return entry
