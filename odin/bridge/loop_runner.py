"""Run each loop of a call: its first steps and its last in Python, and all others in a kernel.

Step 0 settles what starts as None. Step 1 is observed, which tells whether it is a known step, and
where its states and sequences are. The last step leaves all variables as Python would.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from odin.bridge import costs, free_sizes
from odin.bridge.stacks import Stacks
from odin.bridge.step_kernels import StepKernel, kernel_for
from odin.frontends.torch.loops import headers
from odin.frontends.torch.loops.advancing import Advance
from odin.frontends.torch.loops.following import Loop
from odin.frontends.torch.loops.observing import Observation, numbers_of
from odin.frontends.torch.loops.refusals import RefusalError, UnforeseenError, UnsteadyError
from odin.frontends.torch.loops.rewriting import Site
from odin.frontends.torch.loops.snapshot import Names
from odin.frontends.torch.loops.step import Wiring, described
from odin.frontends.torch.loops.trial import Trial
from odin.frontends.torch.matching import Matcher
from odin.frontends.torch.places import is_cells
from odin.utils import nest

NATIVE = "native kernel"
_IN_PYTHON = 3  # steps, at the least
_FEWEST = 8  # steps, below which a loop is not even observed
_UNROLLED = 32  # steps of a loop inside a step, at the most
_ATTEMPTS = 8  # to find a step that stands for the following ones
_NOT_OVER_TIME = (torch.nn.Module, dict, set, str, type(vars().items()), type(vars().values()))
_PROBES = {"retain_grad", "register_hook", "grad"}
_WHILE = "it is a `while` loop, whose length is not known. Write `for t in range(n)`"
_STRAYS = "it branches on a value, and not the same way at each step. Choose with torch.where"
_HEADER = "its header's items are not known beforehand. Run over a range, or over tensors"


class _Known(NamedTuple):
    """How to run the steps that end at one node of a matcher."""

    kernel: StepKernel
    wiring: Wiring
    sizes: list[int]
    numbers: list[torch.Tensor]  # for the constants that are inputs of the kernel


@dataclasses.dataclass
class SiteMemory:
    """What the runs of one loop in the source have shown."""

    names: Names
    matcher: Matcher[_Known | RefusalError] = dataclasses.field(default_factory=Matcher)
    verdict: str | None = None  # of the latest run that was not a kernel. None if not over time
    rest: int = 0  # steps for which that still stands
    context: Any = None  # in which it was reached


class Runner:
    """The handler of one call's loops. `report` has a list of verdicts for the place of each."""

    def __init__(self, memories: dict[Site, SiteMemory], strict: bool, mode: Any) -> None:
        self.memories, self.strict, self.mode = memories, strict, mode
        self.report: dict[str, dict[str, None]] = {}
        self.short: dict[str, int] = {}  # the lengths of the loops that were not observed
        self.stacks = Stacks()
        self.around: list[
            _Run
        ] = []  # the loops that may yet take an inner one for a part of a step

    def note(self, place: str, verdict: str, is_refusal: bool = False) -> None:
        """Add to the report."""
        self.report.setdefault(place, {})[verdict] = None
        if is_refusal and self.strict:
            raise NotImplementedError(f"odin.compile cannot make a kernel of {place}: {verdict}")

    def __call__(self, loop: Loop) -> Iterable[Any]:
        iterable: Iterable[Any] = loop.iterable
        if isinstance(iterable, _NOT_OVER_TIME) or not is_cells(loop.frame.f_code.co_filename):
            return iterable
        if isinstance(iterable, range | list | tuple) and len(iterable) < self.fewest:
            if type(iterable) is range and len(iterable) > 1:
                self.short[loop.site.place] = len(iterable)
            return iterable
        return _Run(self, loop).steps()

    def substitutes(self) -> dict[int, Any]:
        """What the call is to use in place of some of PyTorch's functions, by their ids."""
        joins = {torch.stack: torch.stack, torch.cat: torch.cat, torch.concat: torch.cat}
        return {id(f): functools.partial(self.stacks.joined, joins[f]) for f in joins}

    @property
    def fewest(self) -> int:
        """The steps that a loop must have to be observed."""
        return _IN_PYTHON + 1 if self.strict else _FEWEST


class _Run:
    """One run of one loop."""

    def __init__(self, runner: Runner, loop: Loop) -> None:
        self._runner, self._loop = runner, loop
        self._iterator = iter(loop.iterable)
        self._is_over_time = True
        self._cost = costs.StepCost(1, False)
        self.length = 0

    def steps(self) -> Iterator[Any]:
        """The items for which the body is to run."""
        runner, loop = self._runner, self._loop
        items = self._items()
        self.length = 0 if items is None else len(items)
        if items is None:
            yield from self._uncounted()
        elif self.length >= runner.fewest and _is_data(items[0]) and not self._is_unrolled():
            memory = runner.memories.get(loop.site) or self._new_memory()
            yield from self._attempt(memory)
        elif self.length > 1 and _is_data(items[0]) and not runner.around:
            runner.short[loop.site.place] = self.length
        yield from self._iterator

    def _items(self) -> list[Any] | None:
        items = headers.coming_items(self._iterator)
        if items is None and headers.may_run_early(self._iterator, self._loop):
            items = []
            try:
                items.extend(self._iterator)
            except Exception as error:
                self._iterator = itertools.chain(items, _raising(error))
                return None
            self._iterator = iter(tuple(items))
        return items

    def _is_unrolled(self) -> bool:
        """Whether this is a short loop in a step of another. A long one keeps that in Python."""
        around = self._runner.around
        if around and self.length <= min(_UNROLLED, around[-1].length):
            return True
        for outer in around:
            outer._is_over_time = False
        return False

    def _new_memory(self) -> SiteMemory:
        site = self._loop.site
        names = Names(site.names)
        names.add_globals(self._loop.scope, site.variables - self._loop.cells.keys())
        return self._runner.memories.setdefault(site, SiteMemory(names))

    def _uncounted(self) -> Iterator[Any]:
        """The first steps of a loop that cannot be a kernel. It is reported if it is over time."""
        runner, loop = self._runner, self._loop
        calls, reports = _CallCount(), len(runner.report)
        for count, item in enumerate(self._iterator, 1):
            if not loop.site.is_while and not _is_data(item):
                yield item
                return
            with calls if count == _FEWEST else contextlib.nullcontext():
                yield item
            if count == _FEWEST:
                break
        if calls.count and len(runner.report) == reports and not runner.around:
            runner.note(
                loop.site.place,
                f"Python, because {_WHILE if loop.site.is_while else _HEADER}.",
                True,
            )

    def _attempt(self, memory: SiteMemory) -> Iterator[Any]:
        """The steps up to where the rest is left to Python."""
        runner, place = self._runner, self._loop.site.place
        context = runner.mode, torch.is_grad_enabled()
        if memory.rest > self.length and memory.context == context and not runner.strict:
            memory.rest -= self.length
            if memory.verdict:
                runner.note(place, memory.verdict)
            return
        runner.around.append(self)
        try:
            yield from self._segments(memory)
            memory.rest = 0
        except RefusalError as refusal:
            memory.verdict = f"Python, because {refusal}" if self._is_over_time else None
            memory.rest, memory.context = self._cost.rest(), context
            if memory.verdict:
                runner.note(place, memory.verdict, True)
        finally:
            runner.around.remove(self)

    def _segments(self, memory: SiteMemory) -> Iterator[Any]:
        """Run a kernel over each stretch of steps that go one way."""
        _check_modes()
        refusal, attempts, has_run = RefusalError("it has too few steps"), 0, False
        earlier = numbers_of(self._loop)
        yield next(self._iterator)
        while attempts < _ATTEMPTS and self._is_over_time:
            items = headers.coming_items(self._iterator) or []
            if len(items) < (self._runner.fewest - 1 if has_run else _IN_PYTHON):
                if has_run:
                    return
                break
            roots = headers.iterated_lists(self._iterator)
            step = Observation(self._loop, memory.matcher, memory.names, items, earlier, roots)
            earlier = numbers_of(self._loop)
            yield from step.step_once(self._iterator)
            self._cost = costs.StepCost(step.calls, torch.is_grad_enabled())
            if step.picks_modules or not step.calls:
                self._is_over_time = False
                break
            try:
                yield from self._advance(memory, step, earlier)
                attempts, has_run = 0, True
                self._runner.note(self._loop.site.place, NATIVE)
            except UnsteadyError as error:
                refusal, attempts = error, attempts + 1
                if step.horizon.steps < 2 or not isinstance(error, _TooShortError):
                    continue
            # The last step that goes this way, or all of them if they were too few.
            for item in itertools.islice(
                self._iterator, 1 if not attempts else step.horizon.steps - 1
            ):
                earlier = numbers_of(self._loop)
                yield item
        raise refusal

    def _advance(
        self, memory: SiteMemory, step: Observation, earlier: dict[str, Any]
    ) -> Iterator[Any]:
        """Take the loop from the observed `step` to the last that goes its way."""
        try:
            step.conclude()
        except UnsteadyError:
            if step.horizon.steps > 1:
                raise
        count = step.horizon.steps - 2
        is_whole = step.horizon.steps == len(step.items)
        if count < (1 if is_whole or self._runner.strict else _FEWEST - _IN_PYTHON):
            raise _TooShortError(*step.horizon.why)
        if not _PROBES.isdisjoint(self._loop.frame.f_code.co_names) and any(
            x.requires_grad for x in step.changes.appended
        ):
            raise RefusalError(
                "its function asks for the gradients of single tensors, which may be those of a "
                "step. Move the loop to a function of its own"
            )
        key, known = yield from self._known(memory.matcher, step, earlier)
        advance, kernel = Advance(step, known.wiring, count), known.kernel
        tensors = [*map(advance.sequence, kernel.reads), *advance.starts(), *advance.invariants()]
        try:
            results = kernel([count, *known.sizes], tensors + known.numbers)
        except Exception as error:  # if the model is at fault, Python will raise at that step
            raise RefusalError(f"its kernel raised {error!r}") from None
        if why := kernel.why_not_native():
            memory.matcher.kept[key] = RefusalError(why)
            raise RefusalError(why)
        if results.fails or any(results.strays):
            where = [
                x for x, strays in zip(known.wiring.branches, results.strays, strict=True) if strays
            ]
            # If that is an error, Python raises it now, and nothing is held against the loop.
            self._runner.around.remove(self)
            try:
                yield from self._iterator
            finally:
                self._runner.around.append(self)
            memory.matcher.kept[key] = RefusalError(_STRAYS, *where[:1])
            raise RefusalError(_STRAYS, *where[:1])
        advance.commit(results.finals, results.stacks, self._runner.stacks.unstack)
        collections.deque(itertools.islice(self._iterator, count), 0)

    def _known(
        self, matcher: Matcher[Any], step: Observation, earlier: dict[str, Any]
    ) -> Generator[Any, None, tuple[Any, _Known]]:
        """How to run `step`. For a new one, the body runs once more, as a trial."""
        written, node = step.written(), step.node
        known = matcher.kept.get((node, written))
        if known is None and step.follow_backwards(learns=False):
            known = matcher.kept.get((step.node, written))
        if known is None:
            try:
                known = yield from self._traced(step, node, earlier)
                if not step.follow_backwards(learns=False):
                    raise RefusalError("the backward of an autograd.Function differs at each call")
            except UnforeseenError:
                raise
            except RefusalError as refusal:
                known, step.node = type(refusal)(*refusal.reason), node  # without its frames
            matcher.make_room()
            matcher.kept[step.node, written] = known
        if isinstance(known, RefusalError):
            raise type(known)(*known.reason)
        return (step.node, written), known

    def _traced(
        self, real: Observation, node: int, earlier: dict[str, Any]
    ) -> Generator[Any, None, _Known]:
        trial = Trial(real, earlier)
        with trial.undone():
            yield from trial.step_once(iter(()))
            trial.conclude()
            if trial.node != node:
                raise UnsteadyError(
                    "it does something else at each step. Pass what changes in tensors"
                )
            step, wiring = described(trial, real)
        kernel = kernel_for(step, self.length)
        numbers = [torch.from_numpy(x.array()) for x in kernel.number_inputs(step)]
        return _Known(kernel, wiring, free_sizes.sizes_in(kernel.form, step), numbers)


class _TooShortError(UnsteadyError):
    """Too few steps go the way of the observed one."""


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
    is_model = any(isinstance(x, torch.nn.Module | torch.nn.Parameter | str) for x in leaves)
    return not is_model and any(
        isinstance(x, torch.Tensor | int | float | np.number) for x in leaves
    )


def _raising(error: Exception) -> Iterator[Any]:
    raise error
    yield


def _check_modes() -> None:
    if why := why_not_now():
        raise RefusalError(why)


def why_not_now() -> str | None:
    """The mode of PyTorch that is on, and that a kernel would not honour, if there is one."""
    if torch.is_autocast_enabled("cpu"):
        return "it runs under autocast, and kernels compute in float32 or float64. Turn that off"
    if torch._C._autograd._top_saved_tensors_default_hooks(True):  # nothing public tells
        return "it runs under checkpoint, or other hooks on saved tensors. Call it outside them"
    is_transformed = torch._C._are_functorch_transforms_active()
    if is_transformed or torch.autograd.forward_ad._current_level >= 0:
        return "it runs under torch.func, or with forward-mode derivatives. Use backward()"
    is_seen = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    if is_seen or torch.jit.is_tracing():
        return "a tracer or a mode of PyTorch is to see each op. Call it outside that"
    return None
