"""Run a cell's Python without a lasting effect, and find the effects that it does have."""

import collections
import contextlib
import operator
import os
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

from odin.utils.locks import ForkSafeLock

HOOK_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = {kind: vars(torch.nn.modules.module)["_global" + kind] for kind in HOOK_KINDS}
_OWN_HOOKS = operator.itemgetter(*HOOK_KINDS)
_PLAIN = frozenset({bool, int, float, str, type(None)})
_CONTAINERS = (dict, list, set, collections.deque)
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


def numpy_draws() -> Hashable:
    """What changes when `np.random` draws. It makes normal numbers in pairs."""
    state = np.random.get_state(legacy=False)
    return state["state"]["pos"], state["state"]["key"][0], state["has_gauss"]
