"""Run a cell's Python without a lasting effect, and find the effects that it does have."""

import collections
import contextlib
import operator
import os
import random
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

from odin.utils.locks import ForkSafeLock
from odin.utils.survey import Fact, Path, Survey

HOOK_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = {kind: vars(torch.nn.modules.module)["_global" + kind] for kind in HOOK_KINDS}
_OWN_HOOKS = operator.itemgetter(*HOOK_KINDS)
_PLAIN = frozenset({bool, int, float, str, type(None)})
_CONTAINERS = (dict, list, set, collections.deque)
_BOOKKEEPING = ("_modules", "_buffers", "__dict__", "__weakref__", "__init__")
_PROCESS = os.getpid()
_LOCK = ForkSafeLock()  # a step changes the cell's attributes, and switches of the whole process


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """A block that the caller's autocast, checkpoint, inference and dispatch modes do not reach.

    It runs in the caller's thread, so that a cell reads the caller's thread-local values.
    """
    recording = torch.is_grad_enabled()
    with _LOCK, contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code hides its ops
        stack.enter_context(torch.jit.optimized_execution(False))
        if os.getpid() != _PROCESS:  # after a fork, OpenMP waits for threads that are gone
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(recording))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if is_in_torch_dispatch_mode():
            stack.enter_context(_disable_current_modes())
        if torch._C._autograd._top_saved_tensors_default_hooks(True):  # nothing public tells
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_packed, lambda x: x))
        yield


def _packed(x: torch.Tensor) -> torch.Tensor:
    """`x` without its graph, to which a saved result must not refer. No mode is to see that."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return x.detach()


def hooks(cell: torch.nn.Module, kind: str) -> Iterator[tuple[str, Any]]:
    """Each hook of one of the `HOOK_KINDS` that applies to `cell`, after the path of its module."""
    yield from (("all modules", hook) for hook in GLOBAL_HOOKS[kind].values())
    for path, module in cell.named_modules(prefix="cell"):
        yield from ((path, hook) for hook in vars(module)[kind].values())


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of `module` runs any hook."""
    return any(GLOBAL_HOOKS.values()) or any(_OWN_HOOKS(vars(module)))


class CellSnapshot:
    """The attributes of a cell and of its submodules, and what the containers among them hold.

    As a context, it puts them back at the end of the block. `settings` stands for their plain
    values and their hooks, and `changed` then lists the containers that the block had changed.
    """

    def __init__(self, cell: torch.nn.Module) -> None:
        settings: list[Any] = [tuple(x) for x in GLOBAL_HOOKS.values()]
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, Any]] = []
        for module in cell.modules():
            held = vars(module)
            self._filled.append((held, held.copy()))
            for name, x in held.items():
                if type(x) in _PLAIN:
                    settings.append(x)
                elif isinstance(x, _CONTAINERS):
                    if not x:
                        self._empty.append(x)
                        continue
                    self._filled.append((x, dict(x) if isinstance(x, dict) else list(x)))
                    if name in HOOK_KINDS:
                        settings.append(tuple(x))
        self.settings: Hashable = tuple(settings)
        self.changed: list[Any] = []

    def __enter__(self) -> "CellSnapshot":
        return self

    def __exit__(self, *error: object) -> None:
        for x in filter(None, self._empty):
            self.changed.append(x)
            x.clear()
        for x, old in self._filled:
            pair = (x.values(), old.values()) if isinstance(x, dict) else (x, old)
            if len(x) != len(old) or any(map(operator.is_not, *pair)):
                self.changed.append(x)
                x.clear()
                (x.update if isinstance(x, dict | set) else x.extend)(old)


class Reach:
    """All that a cell, its options and the code that it has run can reach, at one moment.

    `ran` holds each piece of that code, with its globals.
    """

    def __init__(
        self,
        cell: torch.nn.Module,
        options: Mapping[str, Any],
        ran: Mapping[types.CodeType, dict[str, Any]],
    ) -> None:
        named = dict(options) | {"a hook of all modules": GLOBAL_HOOKS}
        for path, module in cell.named_modules(prefix="cell"):
            held = vars(type(module)) | vars(module) | dict(module.named_buffers(recurse=False))
            named |= {f"{path}.{name}": x for name, x in held.items() if name not in _BOOKKEEPING}
        self._facts = Survey([named, *(_function(*pair) for pair in ran.items())]).facts
        self._states = {path: _state(fact) for path, fact in self._facts.items()}
        self._values = {path: _value(fact) for path, fact in self._facts.items()}

    def holders(self, x: torch.Tensor) -> list[str]:
        """The names under which a tensor is found."""
        return [_name(path) for path, fact in self._facts.items() if fact.value is x]

    def changed(self, earlier: "Reach") -> list[str]:
        """The attributes and globals that differ in any way."""
        return _differing(self._states, earlier._states)

    def changed_values(self, earlier: "Reach") -> list[str]:
        """Those that differ in more than their tensors and the identity of their objects."""
        return _differing(self._values, earlier._values)


def _function(code: types.CodeType, scope: dict[str, Any]) -> types.FunctionType:
    """A function of `code` that a survey takes for the user's, whichever package it is from."""
    closure = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, scope | {"__name__": "__main__"}, closure=closure)


def _state(fact: Fact) -> Any:
    """All that is known of a value. A survey does not look into generators of random numbers."""
    x = fact.value
    return fact.kind, generator_state(x) or fact.detail, id(x) if torch.is_tensor(x) else None


def generator_state(x: Any) -> Any:
    """The state of a generator of random numbers from Python or NumPy. None for anything else."""
    if isinstance(x, random.Random):
        return random.Random.getstate(x)  # that of a `SystemRandom` would raise
    if isinstance(x, np.random.Generator):
        return repr(x.bit_generator.state)
    if isinstance(x, np.random.RandomState):
        return repr(x.get_state(legacy=False))
    return None


def _value(fact: Fact) -> Any:
    is_opaque = torch.is_tensor(fact.value) or fact.detail == id(fact.value)
    return fact.kind, None if is_opaque else fact.detail


def _differing(a: dict[Path, Any], b: dict[Path, Any]) -> list[str]:
    return [_name(path) for path in a | b if a.get(path) != b.get(path)]


def _name(path: Path) -> str:
    """The attribute or the global with which a path of a survey starts."""
    return str(path[1]) if len(path) > 1 else "the cell"


def numpy_draws() -> int:
    """A number that changes when `np.random` draws."""
    position: int = np.random.get_state(legacy=False)["state"]["pos"]
    return position
