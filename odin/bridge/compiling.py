"""`odin.compile`: a model or a function as it was written, whose loops over time run as kernels."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from odin.bridge.idle_calls import IdleCalls
from odin.bridge.loop_runner import SUBSTITUTES, Runner, SiteMemory
from odin.frontends.torch.loops.following import follow, handling, is_handled
from odin.frontends.torch.loops.rewriting import Site


def compile(model: Any, *, strict: bool = False) -> Any:
    """A module or a function like `model`, in which the Python loops over time run as kernels.

    It shares all attributes with `model`. A loop that cannot be a kernel stays in Python, and
    `explain()` says why. With `strict` it raises NotImplementedError instead.
    """
    if isinstance(model, _Compiled):
        model = model._odin_compiler.original
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError("odin.compile cannot see into TorchScript. Pass the plain model.")
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            f"odin.compile takes a torch.nn.Module or a function of tensors, got {model!r:.60}"
        )
    compiled: Any
    kind: Any = type(model)
    if isinstance(model, torch.nn.Module):
        compiled = object.__new__(_module_class(kind))
        object.__setattr__(compiled, "__dict__", vars(model))
    else:
        compiled = functools.update_wrapper(_CompiledFunction(), model, updated=())
    object.__setattr__(compiled, "_odin_compiler", _Compiler(model, strict))
    return compiled


class _Compiler:
    """What is known of the loops that the calls of `original` have reached."""

    def __init__(self, original: Any, strict: bool) -> None:
        self.original, self.strict = original, strict
        self._memories: dict[tuple[Site, Any], SiteMemory] = {}
        self._idle = IdleCalls(getattr(original, "__self__", original))
        self._calls = 0
        self._latest: tuple[dict[str, dict[str, None]], dict[str, str]] | None = None

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if is_handled():  # by a compiled model around this one, or by an import
            return follow(function)(*args, **kwargs)
        number = self._calls = self._calls + 1
        kind = self._idle.kind(args, kwargs)
        if kind.rest.until > number:
            self._latest = kind.verdicts
            return function(*args, **kwargs)
        mode = getattr(self.original, "training", None)
        runner = Runner(self._memories, self.strict, mode, number)
        self._latest = kind.verdicts = runner.report, runner.hints
        with handling(runner, runner.unread, SUBSTITUTES):
            result = follow(function)(*args, **kwargs)
        kind.has_gained |= runner.has_kernels
        if not kind.has_gained and not self.strict:
            kind.rest.extend(number)
        runner.stacks.mark_survivors()
        return result

    def explain(self) -> str:
        if self._latest is None:
            return "nothing is compiled yet: the first call finds the loops"
        report, hints = self._latest
        lines = [f"{place}: {'; at times '.join(verdicts)}" for place, verdicts in report.items()]
        lines = lines or [f"{place}: {hint}" for place, hint in hints.items()]
        return "\n".join(lines) or "the latest call reached no loop over time"


class _Compiled:
    __slots__ = ()
    _odin_compiler: _Compiler

    def explain(self) -> str:
        """A line for each loop of the latest call: "native kernel", or why it ran in Python."""
        return self._odin_compiler.explain()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _restored, (self._odin_compiler.original, self._odin_compiler.strict)


def _restored(model: Any, strict: bool) -> Any:
    """Pickles name this function."""
    return compile(model, strict=strict)


class _CompiledFunction(_Compiled):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiler = self._odin_compiler
        return compiler.call(compiler.original, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self._odin_compiler.original, "__get__")
        return types.MethodType(self, instance) if is_method else self


class _Forward:
    """The `forward` of a compiled module. It comes before one that the model holds itself.

    That may be a wrapper which calls the earlier value, so each value keeps its meaning.
    """

    def __init__(self, base: type[torch.nn.Module]) -> None:
        @functools.wraps(base.forward)  # libraries read its signature
        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            compiler = module._odin_compiler
            if "forward" not in module.__dict__:
                return compiler.call(compiler.original.forward, args, kwargs)
            function = inspect.getattr_static(base, "forward").__get__(compiler.original, base)
            return compiler.call(function, args, kwargs)

        self._forward = forward

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self._forward
        own = module.__dict__.get("forward")
        if own is None:
            return types.MethodType(self._forward, module)
        call = module._odin_compiler.call
        return functools.wraps(own)(lambda *args, **kwargs: call(own, args, kwargs))

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)["forward"] = value


@functools.cache
def _module_class(base: type[torch.nn.Module]) -> type:
    """A class of modules that are such models in all but `forward`."""
    body = {
        "__slots__": ("_odin_compiler",),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__new__": lambda kind, *args, **kwargs: base(
            *args, **kwargs
        ),  # as in a slice of a Sequential
        "__deepcopy__": None,
        "forward": _Forward(base),
    }
    return types.new_class(base.__name__, (_Compiled, base), exec_body=lambda x: x.update(body))
