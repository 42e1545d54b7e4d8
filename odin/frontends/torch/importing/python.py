"""What the module's Python gets in place of `range`, `len` and others that need a plain number.

A sequence whose length is free is a `FreeSequence`.
"""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from odin.frontends.torch.importing.calls import FreeCalls
from odin.frontends.torch.importing.passes import PASSES
from odin.frontends.torch.importing.sizes import applied, concrete, is_free, size_of
from odin.frontends.torch.importing.stepping import Stepper
from odin.frontends.torch.loops import following
from odin.graph import sizes
from odin.graph.sizes import Dim
from odin.utils import nest

_FUNCTIONS = ("sqrt", "log", "exp", "sin", "cos")  # `math` and `K` both have them
_END = object()
_UNREAD = "the source of this function is not to be had, which its loop needs. Define it in a file"
_LEFT = "it leaves a loop over a free axis early. Run all steps, and mask the result"


class FreeSequence:
    """The `count` values of `item(i)`."""

    def __init__(self, python: "Python", count: Dim, item: Callable[[Any], Any]) -> None:
        self._python, self.count, self.item = python, count, item

    @property
    def length(self) -> Any:
        """What `len` gives."""
        return self._python.recorder.number(self.count)

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, self._python.stepper.indices(self.count))

    def __reversed__(self) -> "FreeSequence":
        return FreeSequence(self._python, self.count, lambda i: self.item(self.length - 1 - i))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return self.item(key + self.length if key < 0 else key)
        if key == slice(None, None, -1):
            return self.__reversed__()
        start, stop = key.start or 0, self.length if key.stop is None else key.stop
        start, stop = (n + self.length if n < 0 else n for n in (start, stop))
        start, stop = torch.sym_max(start, 0), torch.sym_min(stop, self.length)
        places = self._python.between(start, stop, key.step or 1)
        return FreeSequence(self._python, places.count, lambda i: self.item(places.item(i)))


class Python:
    """Watches a module's followed code. A loop over one of the `fixed` lengths is one too."""

    def __init__(self, stepper: Stepper, fixed: set[int]) -> None:
        self.stepper, self.recorder, self._fixed = stepper, stepper.recorder, fixed
        self._unread: list[str] = []  # the places of functions that have a loop, but no source
        stand_ins: dict[Any, Any] = {
            builtins.range: self.range,
            builtins.len: self._len,
            builtins.enumerate: self._enumerate,
            builtins.iter: lambda x, *rest: iter(self._iterable(x), *rest),
            builtins.next: stepper.next,
            builtins.zip: lambda *xs, strict=False: zip(*map(self._watched, xs), strict=strict),
            builtins.map: lambda function, *xs: map(function, *map(self._watched, xs)),
            builtins.reversed: lambda x: reversed(self._iterable(x)),
            builtins.list: functools.partial(self._listed, list),
            builtins.tuple: functools.partial(self._listed, tuple),
            builtins.sum: lambda items, start=0: sum(self._iterable(items), start),
            builtins.isinstance: lambda x, kind: isinstance(x, kind) or _is_number(x, kind),
            builtins.int: _for_free(int, torch.sym_int),
            builtins.float: _for_free(float, torch.sym_float),
            builtins.max: functools.partial(_extreme, max, torch.sym_max),
            builtins.min: functools.partial(_extreme, min, torch.sym_min),
            torch.tensor: self._tensor,
        }
        for name in _FUNCTIONS:
            function = getattr(math, name)
            stand_ins[function] = _for_free(function, functools.partial(applied, name, function))
        for function in (torch.stack, torch.cat, torch.concat, torch.concatenate):
            stand_ins[function] = functools.partial(_joined, function)
        self._stand_ins = {id(function): other for function, other in stand_ins.items()}

    @contextlib.contextmanager
    def watching(self, is_compiling: Callable[[], bool]) -> Iterator[None]:
        """The block in which the module runs. `is_compiling` stands in for PyTorch's."""
        answers = {id(torch.compiler.is_compiling): is_compiling}
        handling = following.handling(
            self._handle, self._note_unread, answers, watcher=self, in_generators=True
        )
        with handling, FreeCalls(self._split):
            yield
        for where in self._unread if self.recorder.problems else ():
            self.recorder.refuse(_UNREAD, where)
        if self.stepper.walk is not None:
            self.recorder.refuse(_LEFT, self.stepper.walk.place)

    def _note_unread(self, place: str, has_loop: bool) -> None:
        self._unread += [place] if has_loop else []

    def builtin(self, function: Any) -> Any:
        """What to call in place of a function that is written in C."""
        return self._stand_ins.get(id(function), function)

    def item(self, holder: Any, index: Any) -> Any:
        """`holder[index]`. A list that a loop has filled has only three of its items."""
        if type(holder) not in (list, tuple):
            return holder[index]
        run = self._run_in(holder)
        if run is None:
            is_recent = is_free(index) and 0 < len(holder) - concrete(index) < PASSES
            if is_recent and self.recorder.loop and self.stepper.has_grown(holder):
                return holder[concrete(index)]  # as `states[t - 1]`
            return holder[index]
        after = len(holder) - run - PASSES
        return (holder if _is_plain(index, run, after) else self._iterable(holder))[index]

    def range(self, *bounds: Any) -> Any:
        """`range`, whose bounds may be free."""
        if not any(map(is_free, bounds)) and not self._is_fixed_loop(len(range(*bounds))):
            return range(*bounds)
        steps = self.between(*((0, *bounds) if len(bounds) == 1 else bounds))
        if isinstance(steps.count, int) and not self._is_fixed_loop(steps.count):
            return list(map(steps.item, range(steps.count)))
        return steps

    def between(self, start: Any, stop: Any, step: Any = 1) -> FreeSequence:
        """The numbers of a `range`."""
        step = int(step)
        span = size_of((stop - start) if step > 0 else (start - stop))
        count = sizes.floordiv(span + abs(step) - 1, abs(step))
        # With one step too few, the axis is empty, and the module could not have begun.
        count = count if sizes.is_nonnegative(count + 1) else sizes.maximum(count, 0)
        return FreeSequence(self, count, lambda i: start + step * i)

    def _is_fixed_loop(self, count: int) -> bool:
        """Whether so many steps go along a long axis of an input, whose size is fixed."""
        return self.stepper.walk is None and not self._fixed.isdisjoint([count, count + 1])

    def _split(self, x: torch.Tensor, dim: int, keeps_axis: bool) -> FreeSequence | None:
        length = x.shape[dim]
        if not is_free(length) and not self._is_fixed_loop(length):
            return None
        pick = (lambda i: x.narrow(dim, i, 1)) if keeps_axis else (lambda i: x.select(dim, i))
        return FreeSequence(self, size_of(length), pick)

    def _handle(self, loop: following.Loop) -> Iterator[Any]:
        self.stepper.bodies.append(loop)
        try:
            yield from self._iterable(loop.iterable)
        finally:
            self.stepper.bodies.remove(loop)

    def _run_in(self, items: Any) -> int | None:
        """Where in a list the three items are that a loop has left, if it has left any."""
        if type(items) not in (list, tuple) or not self.recorder.loops:
            return None
        for start in reversed(range(len(items) - PASSES + 1)):
            columns = zip(*map(nest.flatten, items[start : start + PASSES]), strict=False)
            if any(self.recorder.loop_of(x) or self.recorder.loop_of(x[::-1]) for x in columns):
                return start
        return None

    def _iterable(self, items: Any) -> Any:
        """`items`, or for a list that a loop has filled, all the items that it stands for."""
        if self._run_in(items) is None:
            return items
        columns = zip(*map(nest.flatten, items), strict=True)
        stacks = [torch.stack(column) for column in columns]

        def item(i: Any) -> Any:
            return nest.unflatten(items[0], [stack.select(0, i) for stack in stacks])

        return FreeSequence(self, size_of(stacks[0].shape[0]), item)

    def _watched(self, items: Any) -> Iterator[Any]:
        """An iterator that is advanced as by the module's own `next`."""
        rest = iter(self._iterable(items))
        while (item := self.stepper.next(rest, _END)) is not _END:
            yield item

    def _listed(self, kind: type, items: Any = ()) -> Any:
        return items if isinstance(items, FreeSequence) else kind(items)

    def _len(self, items: Any) -> Any:
        if isinstance(items, FreeSequence):
            return items.length
        if isinstance(items, torch.Tensor) and items.ndim:
            return items.shape[0]
        if self._run_in(items) is not None:
            return self._iterable(items).length
        loop = self.recorder.loop
        if loop is not None and loop.running == PASSES - 1 and self.stepper.has_grown(items):
            earlier, before = (len(seen.held(items)) for seen in self.stepper.seen)
            steps = sizes.of_atom(loop.index) - loop.running
            return self.recorder.number(len(items) + steps * (before - earlier))
        return len(items)

    def _enumerate(self, items: Iterable[Any], start: Any = 0) -> Iterator[tuple[Any, Any]]:
        outer = self.stepper.walk
        for i, item in enumerate(self._iterable(items)):
            walk = self.stepper.walk
            goes_along = walk is not outer or isinstance(items, FreeSequence)
            yield start + (walk.index if walk and goes_along and walk.turn == i else i), item

    def _tensor(self, data: Any, **options: Any) -> torch.Tensor:
        if not any(map(is_free, nest.flatten(data))):
            return torch.tensor(data, **options)
        zeros = [type(x)() for x in nest.flatten(concrete(data))]
        options["dtype"] = torch.tensor(zeros, **options).dtype
        if is_free(data):
            return torch.full((), data, **options)
        return torch.stack([self._tensor(x, **options) for x in data])


def _is_plain(index: Any, before: int, after: int) -> bool:
    """Whether `index` means the same, however many steps lie between so many other items."""
    if not isinstance(index, slice):
        return not is_free(index) and -after - 1 <= index <= before
    start, stop, step = index.start, index.stop, index.step
    if any(map(is_free, (start, stop, step))) or step not in (None, 1):
        return index == slice(None, None, -1)
    return 0 <= (start or 0) <= before and (stop is None or -after <= stop < 0)


def _joined(function: Any, tensors: Any, *args: Any, **options: Any) -> Any:
    tensors = list(tensors) if isinstance(tensors, FreeSequence) else tensors
    return function(tensors, *args, **options)


def _is_number(x: Any, kind: Any) -> bool:
    return is_free(x) and isinstance(concrete(x), kind)


def _for_free(plain: Callable[..., Any], free: Callable[[Any], Any]) -> Callable[..., Any]:
    def function(*args: Any, **options: Any) -> Any:
        return free(*args) if len(args) == 1 and is_free(args[0]) else plain(*args, **options)

    return function


def _extreme(plain: Any, free: Any, *args: Any, **options: Any) -> Any:
    if options or len(args) < 2 or not any(map(is_free, args)):
        return plain(*args, **options)
    return functools.reduce(free, args)
