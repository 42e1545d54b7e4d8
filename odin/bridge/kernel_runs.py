"""Run one loop: its first steps and its last in Python, and all the others in a kernel.

Step 0 settles what starts as None. Step 1 is observed, which tells whether it is a known step, and
where its states and sequences are. The last step leaves all variables as Python would. Until a
kernel's results are put in place, Python can go on from where it is, so a refusal costs only time.
"""

import collections
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch

from odin.bridge import costs
from odin.bridge.known_steps import Known, KnownSteps
from odin.bridge.modes import why_not_now
from odin.bridge.stacks import Stacks
from odin.bridge.step_kernels import Results, kernel_for
from odin.frontends.torch.loops import headers
from odin.frontends.torch.loops.advancing import Advance
from odin.frontends.torch.loops.following import Loop
from odin.frontends.torch.loops.observing import MOST_VALUES, Observation, numbers_of
from odin.frontends.torch.loops.refusals import (
    RefusalError,
    UnforeseenError,
    UnsteadyError,
    refusing_errors,
)
from odin.frontends.torch.loops.step import described
from odin.frontends.torch.loops.trial import Trial

FEWEST = 5  # steps of a loop, or of a stretch of it, that a kernel is tried for
TOO_SHORT = "it has too few steps for a kernel to gain. Pass more, or strict=True"
_TOO_WIDE = "its body reaches more Python objects than pays to check. Pass it only what it needs"
_STRETCH = 16  # the same for a stretch that ends before the loop does
_ATTEMPTS = 8  # to find a step that stands for the following ones
_PROBES = {"retain_grad", "register_hook", "grad"}
_PROBED = (
    "its function asks for the gradients of single tensors, which may be those that it collects. "
    "If they are not, move the loop to a function of its own"
)
_STRAYS = "it branches on a value, and not the same way at each step. Choose with torch.where"
_LEAVES = "it leaves the loop depending on a value. Run all steps, and mask the result"


class _TooShortError(UnsteadyError):
    """Too few steps go the way of the observed one."""


class KernelRun:
    """One run of `loop`, with `length` items in `iterator`. With `insists`, speed is no bar."""

    def __init__(
        self,
        loop: Loop,
        iterator: Iterator[Any],
        length: int,
        known: KnownSteps,
        stacks: Stacks,
        insists: bool,
    ) -> None:
        self._loop, self._iterator, self.length = loop, iterator, length
        self._known, self._stacks, self._insists = known, stacks, insists
        self._earlier: dict[str, Any] = {}  # the body's numbers before the latest step
        self.is_over_time = True
        self.calls = 0  # of PyTorch, in an observed step
        self.objects = 0  # that the snapshot of that step has reached
        self.fewest = 0  # the length from which a kernel gains, for that step
        self.has_run = False  # whether a kernel has

    def steps(self) -> Iterator[Any]:
        """The items for which the body is to run. RefusalError leaves the rest to Python."""
        if why := why_not_now():
            raise RefusalError(why)
        yield from self._in_python(1)
        reason: tuple[str, str | None] = "too few of its steps are alike", None
        attempts = 0
        while attempts < _ATTEMPTS and self.is_over_time:
            items = headers.coming_items(self._iterator, self._loop) or []
            if self.has_run and len(items) < _STRETCH:
                return
            if len(items) < 3:
                break
            roots, known = headers.iterated_lists(self._iterator), self._known
            step = Observation(self._loop, known.matcher, known.names, items, self._earlier, roots)
            self._earlier = numbers_of(self._loop)
            self.objects = MOST_VALUES  # should the snapshot give up
            yield from step.step_once(self._iterator)
            self.objects = len(step.snapshot)
            self.calls = max(self.calls, step.calls)
            self.is_over_time &= not step.python.picks_modules
            if not self.is_over_time:
                break
            if step.calls and not (self._insists or self.has_run):
                work = costs.work_of(step)
                self.fewest = costs.fewest_steps(work, self.objects, torch.is_grad_enabled())
                if self.length < self.fewest:
                    is_wide = self.objects > costs.MANY_OBJECTS
                    raise RefusalError(_TOO_WIDE if is_wide else TOO_SHORT)
            try:
                yield from self._advance(step)
            except _TooShortError as error:
                reason, attempts = error.reason, attempts + 1
                yield from self._in_python(step.horizon.steps - 1)
            except UnsteadyError as error:
                reason, attempts = error.reason, attempts + 1
            else:
                attempts, self.has_run = 0, True
                yield from self._in_python(1)
        self.is_over_time &= self.calls > 0
        raise RefusalError(*reason)

    def _in_python(self, count: int) -> Iterator[Any]:
        for item in itertools.islice(self._iterator, count):
            self._earlier = numbers_of(self._loop)
            yield item

    def _advance(self, step: Observation) -> Iterator[Any]:
        """Take the loop from the observed `step` up to the last one that goes its way."""
        if not step.calls:
            raise _TooShortError(*step.horizon.why)
        try:
            with refusing_errors():
                step.conclude()
        except UnsteadyError:
            if step.horizon.steps > 1:  # or else the horizon tells the cause
                raise
        is_to_the_end = step.horizon.steps >= len(step.items) - 1
        if step.horizon.steps < (3 if is_to_the_end else FEWEST if self._insists else _STRETCH):
            raise _TooShortError(*step.horizon.why)
        is_probed = not _PROBES.isdisjoint(self._loop.frame.f_code.co_names)
        if is_probed and any(x.requires_grad for x in step.changes.appended):
            raise RefusalError(_PROBED)
        with refusing_errors():  # such as a bad index, which Python then raises at its step
            known = yield from self._found(step)
            advance = Advance(step, known.wiring, step.horizon.steps - 2)
            results = self._run_kernel(step, known, advance)
        if results.fails or any(results.strays):
            yield from self._iterator  # if that is an error, Python raises it here
            lines = list(itertools.compress(known.wiring.branches, results.strays))
            self._known.wavering.update(lines)
            self._known.refuse(step.key(), RefusalError(_STRAYS, *lines[:1]))
            raise RefusalError(_STRAYS, *lines[:1])
        advance.commit(results.finals, results.stacks, self._stacks.unstack)
        collections.deque(itertools.islice(self._iterator, advance.steps), 0)

    def _run_kernel(self, step: Observation, known: Known, advance: Advance) -> Results:
        kernel = known.kernel
        tensors = [*map(advance.sequence, kernel.reads), *advance.starts(), *advance.invariants()]
        random_state = torch.get_rng_state() if known.draws else None
        results = kernel([advance.steps, *known.sizes], tensors + known.number_tensors())
        why = kernel.why_not_native()
        if known.draws and (why or results.fails or any(results.strays)):
            torch.set_rng_state(random_state)  # Python is to draw what it would have
        if why:
            self._known.refuse(step.key(), RefusalError(why))
            raise RefusalError(why)
        return results

    def _found(self, step: Observation) -> Generator[Any, None, Known]:
        """How to run `step`. For a new one the body runs once more, as a trial."""
        key = step.key()
        known = self._known.find(step)
        if known is None and step.follow_backwards(learns=False):
            known = self._known.find(step)
        if known is None:
            try:
                known = yield from self._traced(step, key)
            except UnforeseenError:
                raise
            except RefusalError as refusal:
                self._known.refuse(key, type(refusal)(*refusal.reason))  # without its frames
                raise
        if isinstance(known, RefusalError):
            raise type(known)(*known.reason)
        if lines := self._known.wavering.intersection(known.wiring.branches):
            raise RefusalError(_STRAYS, min(lines))
        return known

    def _traced(self, real: Observation, key: Any) -> Generator[Any, None, Known]:
        trial = Trial(real, self._earlier)
        with trial.undone():
            yield from trial.step_once(iter(()))
            trial.conclude()
            (node, _), figures = key
            if (trial.node, tuple(trial.figures)) != (node, figures):
                raise UnsteadyError(
                    "it does something else at each step. Keep what changes in tensors"
                )
            step, wiring = described(trial, real)
        if not real.follow_backwards(learns=False):
            raise RefusalError("the backward of an autograd.Function differs from step to step")
        if wiring.branches and self._loop.site.may_leave:
            raise RefusalError(_LEAVES, wiring.branches[0])
        if lines := self._known.wavering.intersection(wiring.branches):
            raise RefusalError(_STRAYS, min(lines))
        if not self._insists and (why := costs.why_python_is_quicker(trial.recorder)):
            raise RefusalError(why)
        return self._known.add(real, trial, kernel_for(step, self.length), step, wiring)
