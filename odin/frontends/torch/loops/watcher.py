"""See what an observed step asks of Python's own functions and containers.

A step can learn how far the loop has come without its number: from a list that grows, or from an
iterator. And the number itself may pick an item from a list, or go through a function of `math`.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch

from odin.frontends.torch.loops.changes import Growth
from odin.frontends.torch.loops.refusals import RefusalError
from odin.frontends.torch.loops.varying import Horizon, Varying, fixed, holds_varying, mapped
from odin.frontends.torch.snapshot import Change

_OF_NUMBERS = {int, float, abs, round, min, max, pow}
_CONSTRUCTORS = {
    torch.Tensor: None,
    torch.FloatTensor: torch.float32,
    torch.LongTensor: torch.int64,
}
_READ_FRAMES = {locals, globals, eval, exec}
WRITERS = ("print", "write")
PRINTS = "it prints or writes at each step. Do that after the loop"
READS_LIST = "it reads more than the last items of a list that it appends to. Keep that in a tensor"


class PythonWatcher:
    """Reports to the observation of a `step`."""

    def __init__(self, step: Any) -> None:
        self._step = step
        self._horizon: Horizon = step.horizon
        self._list_reads: list[tuple[Any, Any, int]] = []  # a list, an index or None, its length
        self._measured: list[set[int]] = []  # the ids in each new list whose length it has taken
        self.picks_modules = False  # as a loop over layers does

    def builtin(self, function: Any) -> Any:
        """What to call in place of a function that is written in C."""
        if function in _READ_FRAMES:
            self._step.refuse(f"it calls {function.__name__}(). Name the variables")
        elif function not in (super, vars, dir, isinstance) and function.__name__ != "_getframe":
            return functools.partial(self._call_builtin, function)
        return function

    def _call_builtin(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None)
        is_append = type(owner) is list and function.__name__ in ("append", "extend")
        lists = [] if is_append else [x for x in (owner, *args) if type(x) is list]
        self._list_reads += [(x, None, len(x)) for x in lists]
        if is_append:
            self._step.appends_to(owner)
        if (
            function is len
            and type(args[0]) in (list, tuple)
            and args[0] not in self._step.snapshot
        ):
            self._measured.append(set(map(id, args[0])))
        if function is type and len(args) == 1 and type(args[0]) is Varying:
            return args[0].__class__
        if function.__name__ in WRITERS:
            self._step.refuse(PRINTS)
        for x in filter(self._step.snapshot.hides_state, (owner, *args[:1])):
            self._step.refuse(
                f"it uses a {type(x).__name__}, whose state is hidden. Do that outside"
            )
        if owner is math or function in _OF_NUMBERS:
            return mapped(function, *args, **kwargs)
        # PyTorch's oldest ways to make a tensor go by no torch function.
        is_simple = len(args) == 1 and all(x is False for x in kwargs.values())
        given = args[0] if is_simple else None
        if function is torch.autograd.Variable and isinstance(given, torch.Tensor):
            return given.detach()
        if function in _CONSTRUCTORS and type(given) is list:
            return torch.tensor(given, dtype=_CONSTRUCTORS[function] or torch.get_default_dtype())
        if function is getattr:
            self._note_pick(args[0])
        try:
            return function(*args, **kwargs)
        except TypeError:
            if not holds_varying([args, kwargs]):
                raise
        return function(*fixed(args), **fixed(kwargs))

    def item(self, holder: Any, index: Any) -> Any:
        """`holder[index]`."""
        if type(holder) is list:
            self._list_reads.append((holder, index, len(holder)))
        if type(index) is not Varying or not isinstance(index, int | np.integer):
            self._note_pick(holder)
            return holder[index]
        if type(holder) not in (list, tuple, range, np.ndarray):
            self.picks_modules |= isinstance(holder, torch.nn.Module)
            return holder[index]
        first, positions = holder[index.values[0]], index.coming()
        if type(holder) is list and positions[1:2] >= [len(holder)]:  # it has to grow
            return first
        if isinstance(first, torch.Tensor) and not isinstance(first, torch.nn.Parameter):
            column = [holder[i] if -len(holder) <= i < len(holder) else None for i in positions]
            self._list_reads.append((holder, None, len(holder)))
            return self._step.listed(column)
        self.picks_modules |= isinstance(first, torch.nn.Module | torch.nn.Parameter)
        self._list_reads.append((holder, None, len(holder)))
        return mapped(holder.__getitem__, index)

    def _note_pick(self, holder: Any) -> None:
        """A part of a module may have been picked by a name that holds the step's number."""
        self.picks_modules |= self._horizon.is_named and isinstance(holder, torch.nn.Module)

    def check_lists(self, growths: list[Growth], changes: list[Change]) -> None:
        """Of a list that grows, the step may read only what the step before has appended."""
        gains = {id(x.holder): len(x.items) for x in growths}
        changed = {id(x.holder) for x in changes}
        for holder, items in growths:
            earlier = set(map(id, holder[: -len(items)]))
            if len(earlier) > len(items) and any(earlier <= ids for ids in self._measured):
                raise RefusalError(READS_LIST)  # as in `len(prompt + outputs)`
        for holder, index, length in self._list_reads:
            gain = gains.get(id(holder), 0)
            if type(index) is Varying:
                lengths = (length + n * gain for n in itertools.count())
                from_end = [
                    i - n if i >= 0 else i for i, n in zip(index.coming(), lengths, strict=False)
                ]
                if not gain and (id(holder) in changed or max(from_end) >= 0):
                    raise RefusalError("it indexes a list that changes, or that ends. Use a tensor")
                index = from_end[0] if len(set(from_end)) == 1 else None
            recent = gain + length - (len(holder) - gain)  # with what this step had appended
            if gain and (type(index) is not int or not -recent <= index < 0):
                raise RefusalError(READS_LIST)
