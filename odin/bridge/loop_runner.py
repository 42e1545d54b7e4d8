"""Tell which loops of a call are over time, try a kernel for each, and keep the verdicts."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from odin.bridge import costs, stock_rnns
from odin.bridge.kernel_runs import FEWEST, TOO_SHORT, KernelRun
from odin.bridge.known_steps import KnownSteps
from odin.bridge.stacks import Stacks
from odin.frontends.torch.loops import headers
from odin.frontends.torch.loops.following import Loop, current_handler, follow
from odin.frontends.torch.loops.refusals import RefusalError
from odin.frontends.torch.loops.rewriting import Site
from odin.frontends.torch.places import innermost_place, is_cells
from odin.utils import nest

NATIVE = "native kernel"
_TOO_SHORT = f"Python, because {TOO_SHORT}."
_NO_KERNEL = f"Python, because it has too few steps. A kernel needs {FEWEST} or more."
_UNREAD = "the source of its function is not to be had. Define that in a file or a notebook."
_UNROLLED = 32  # steps of a loop inside a step, at the most
_UNCOUNTED = 8  # steps after which a loop of unknown length is reported
_NOT_OVER_TIME = (torch.nn.Module, dict, set, str, type(vars().items()), type(vars().values()))
_SEQUENCES = (range, list, tuple)
_WHILE = "it is a `while` loop, whose length is not known. Write `for t in range(n)`."
_HEADER = "its header's items are not known beforehand. Run over a range, or over tensors."


@dataclasses.dataclass
class SiteMemory:
    """What the runs of one loop in the source have shown, in one mode of the model."""

    steps: KnownSteps
    verdict: str | None = None  # of the latest run that was not a kernel. None if not over time
    rest: costs.Rest = dataclasses.field(default_factory=costs.Rest)  # for which that stands
    shortest: int = 0  # the length from which it does not


class Runner:
    """Handles the loops of the call with this `number`. `report` has their verdicts, by place."""

    def __init__(
        self, memories: dict[tuple[Site, Any], SiteMemory], strict: bool, mode: Any, number: int
    ) -> None:
        self.report: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self.hints: dict[str, str] = {}  # on other places, for a call that has no such loop
        self._memories, self._strict, self._mode = memories, strict, mode
        self.stacks = Stacks()
        self.has_kernels = False
        self._number = number
        self._around: list[KernelRun] = []  # which may take an inner loop for a part of a step
        self._long = 0  # how many loops have been taken for loops over time

    def refuse(self, place: str, why: str) -> None:
        """Report that a loop stays in Python."""
        self.report[place][f"Python, because {why}"] = None
        if self._strict:
            raise NotImplementedError(
                f"odin.compile cannot make a kernel of {place}, because {why}"
            )

    def unread(self, place: str, has_loop: bool) -> None:
        """The call has reached a function without source, and so misses all loops below that."""
        self.hints[place] = f"Python, because {_UNREAD}"
        if has_loop:
            self.refuse(place, _UNREAD)

    def __call__(self, loop: Loop) -> Iterable[Any]:
        iterable: Iterable[Any] = loop.iterable
        if not is_cells(loop.frame.f_code.co_filename) or isinstance(iterable, _NOT_OVER_TIME):
            return iterable
        if isinstance(iterable, _SEQUENCES) and not iterable[FEWEST - 1 : FEWEST]:
            if type(iterable) is range and len(iterable) > 1:
                self.hints[loop.site.place] = _NO_KERNEL
            return iterable
        return self._steps(loop)

    def _steps(self, loop: Loop) -> Iterator[Any]:
        """The items for which the body is to run."""
        iterator, items = headers.foreseen(loop)
        if items is None:
            yield from self._uncounted(loop, iterator)
        elif len(items) >= FEWEST and _is_data(items[0]) and self._is_outermost(len(items)):
            yield from self._attempt(loop, iterator, len(items))
        elif len(items) > 1 and _is_data(items[0]):
            self.hints[loop.site.place] = _NO_KERNEL
        yield from itertools.chain(iterator)  # by itself, a `break` would close a generator

    def _is_outermost(self, length: int) -> bool:
        """False for a short loop in a step of another. A long one keeps that other in Python."""
        if self._around and length <= min(_UNROLLED, self._around[-1].length):
            return False
        for outer in self._around:
            outer.is_over_time = False
        self._long += 1
        return True

    def _attempt(self, loop: Loop, iterator: Iterator[Any], length: int) -> Iterator[Any]:
        """The steps up to where the rest is left to Python."""
        place, has_gradients = loop.site.place, torch.is_grad_enabled()
        if not self._strict and length < costs.fewest_steps(math.inf, 0, has_gradients):
            self.report[place][_TOO_SHORT] = None
            return
        key = loop.site, (self._mode, has_gradients)
        memory = self._memories.get(key) or self._memories.setdefault(
            key, SiteMemory(KnownSteps(loop))
        )
        if self._number >= memory.rest.until or length >= memory.shortest:
            run = KernelRun(loop, iterator, length, memory.steps, self.stacks, self._strict)
            yield from self._run(run, place, memory)
        if memory.verdict:
            self.refuse(place, memory.verdict)

    def _run(self, run: KernelRun, place: str, memory: SiteMemory) -> Iterator[Any]:
        self._around.append(run)
        try:
            yield from run.steps()
        except GeneratorExit:  # the body has left the loop
            self.report |= {place: {NATIVE: None}} if run.has_run else {}
            raise
        except RefusalError as refusal:
            memory.verdict = str(refusal) if run.is_over_time else None
            is_final = not self._strict and run.objects > 0  # or else a mode was in the way
            longer = run.fewest if run.length < run.fewest else 2 * run.length
            memory.shortest = longer if is_final else 0
            memory.rest.extend(self._number, run.objects)
        else:
            memory.verdict, memory.shortest = None, 0
            self.report[place][NATIVE] = None
        finally:
            self._around.remove(run)
            self.has_kernels |= run.has_run

    def _uncounted(self, loop: Loop, iterator: Iterator[Any]) -> Iterator[Any]:
        """The first steps of a loop that cannot be a kernel. It is reported if it is over time."""
        before = self._long
        for count, item in enumerate(iterator, 1):
            is_other = self._long > before or not (loop.site.is_while or _is_data(item))
            if count < _UNCOUNTED or is_other or self._around:
                yield item
                if is_other or count >= _UNCOUNTED:
                    return
                continue
            with _CallCount() as calls:
                yield item
            if calls.count:
                self.refuse(loop.site.place, _WHILE if loop.site.is_while else _HEADER)
            return

    def stock(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands for one of the functions that `nn.LSTM` and its relatives call."""
        length = 0 if kwargs else stock_rnns.length(args)
        if length < 2 or not self._is_outermost(length):
            return function(*args, **kwargs)
        result, why = stock_rnns.run(function, args, self._strict)
        place = f"{innermost_place()}, in nn.{function.__name__.partition('_')[0].upper()}"
        self.report[place][f"PyTorch's own loop, because {why}" if why else NATIVE] = None
        self.has_kernels |= not why
        return result


def _checkpoint_followed(function: Any, *args: Any, **kwargs: Any) -> Any:
    """So that the loops under a checkpoint are found, and reported."""
    return checkpoint(lambda *args, **kwargs: follow(function)(*args, **kwargs), *args, **kwargs)


def _joined(function: Any, *args: Any, **kwargs: Any) -> Any:
    return current_handler().stacks.joined(function, *args, **kwargs)


def _grad(*args: Any, **kwargs: Any) -> Any:
    current_handler().stacks.mark_survivors()
    return torch.autograd.grad(*args, **kwargs)


def _stock(function: Any, *args: Any, **kwargs: Any) -> Any:
    return current_handler().stock(function, *args, **kwargs)


# What a runner's call uses in place of some of PyTorch's functions, by their ids.
SUBSTITUTES = {
    id(checkpoint): _checkpoint_followed,
    id(torch.autograd.grad): _grad,
    **{id(f): functools.partial(_joined, f) for f in (torch.stack, torch.cat)},
    **{id(f): functools.partial(_stock, f) for f in stock_rnns.FUNCTIONS},
}


class _CallCount(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(
        self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.count += 1
        return function(*args, **kwargs or {})


def _is_data(item: Any) -> bool:
    """Whether a loop that has this item may be one over time."""
    leaves = nest.flatten(item)
    if any(isinstance(x, torch.nn.Module | torch.nn.Parameter | str) for x in leaves):
        return False
    return any(isinstance(x, torch.Tensor | int | float | np.number) for x in leaves)
