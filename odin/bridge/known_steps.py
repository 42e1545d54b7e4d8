"""The steps that one loop in the source has taken, and how to run each of them.

One recording cannot tell which of its numbers is the batch size, nor what PyTorch has worked out
from it. Two that differ do. So a step with other figures needs no recording if its figures and the
shapes of its tensors follow the kernel's free sizes and numbers just as the recorded ones did.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from odin.bridge import free_sizes
from odin.bridge.step_kernels import StepKernel
from odin.frontends.torch.loops.following import Loop
from odin.frontends.torch.loops.observing import Observation
from odin.frontends.torch.loops.refusals import RefusalError
from odin.frontends.torch.loops.rewriting import HOOK_NAMES
from odin.frontends.torch.loops.step import LoopStep, Wiring
from odin.frontends.torch.loops.trial import Trial
from odin.frontends.torch.matching import Matcher
from odin.frontends.torch.names import Names
from odin.frontends.torch.program import PlainNumber

_COMPARED = 3  # earlier recordings, at the most
# Sizes decide if a kernel gains on the first, and along which axis `torch.cross` works.
_ALWAYS_RECORDED = {"convolution", "linalg_cross"}


class Known(NamedTuple):
    """How to run a step."""

    kernel: StepKernel
    wiring: Wiring
    sizes: list[int]
    numbers: list[PlainNumber]  # the constants that are inputs of the kernel
    draws: bool

    def number_tensors(self) -> list[torch.Tensor]:
        return [torch.from_numpy(x.array()) for x in self.numbers]


class _Recorded(NamedTuple):
    known: Known
    step: LoopStep
    figures: list[float]  # with the shapes of its tensors
    picked: set[int]  # the tensors whose shapes are left out, as they depend on values
    least: int  # of a free size


class KnownSteps:
    """Those of `loop`."""

    def __init__(self, loop: Loop) -> None:
        self.names = Names([*loop.site.names, *HOOK_NAMES])
        self.names.add_globals(loop.scope, loop.site.variables - loop.cells.keys())
        self.matcher: Matcher[Any] = Matcher()  # by a step's key, and by its first part
        self.wavering: set[str] = set()  # the lines of the branches that have gone both ways

    def find(self, step: Observation) -> Known | RefusalError | None:
        """None if the step has to be recorded."""
        key, kept = step.key(), self.matcher.kept
        known: Known | RefusalError | None = kept.get(key)
        if known is None and (recorded := kept.get(key[0])):
            return _like(recorded, _figures(step, recorded[-1].picked))
        return known

    def refuse(self, key: Any, refusal: RefusalError) -> None:
        """The step with this key is to stay in Python."""
        self.matcher.kept[key] = refusal
        self.matcher.make_room()

    def add(
        self, real: Observation, trial: Trial, kernel: StepKernel, step: LoopStep, wiring: Wiring
    ) -> Known:
        """Keep how to run the `real` step, which `trial` has recorded."""
        recorder, key, kept = trial.recorder, real.key(), self.matcher.kept

        def known(step: LoopStep) -> Known:
            sizes = free_sizes.sizes_in(kernel.form, step)
            return Known(kernel, wiring, sizes, kernel.number_inputs(step), recorder.draws)

        result = kept[key] = known(step)
        if _ALWAYS_RECORDED.isdisjoint(getattr(x, "name", None) for x in recorder.steps):
            picked = {i for i, x in enumerate(trial.tensors) if recorder.is_picked(x)}
            # With a size of 1, `reshape` may give a view in place of a copy. A write shows that.
            least = 2 if any(call[0] == "write" for call in recorder.calls) else 1
            earlier = [
                x._replace(known=known(x.step))
                for x in kept.get(key[0], [])[-_COMPARED:]
                if x.known.wiring == wiring and x.step.ranks == step.ranks and kernel.serves(x.step)
            ]
            new = _Recorded(result, step, _figures(real, picked), picked, least)
            kept[key[0]] = [*earlier, new]
        self.matcher.make_room()
        return result


def _figures(step: Observation, picked: set[int]) -> list[float]:
    shapes = [x.shape for i, x in enumerate(step.tensors) if i not in picked]
    return [*step.figures, *(n for shape in shapes for n in (len(shape), *shape))]


def _like(recorded: Sequence[_Recorded], figures: list[float]) -> Known | None:
    """How to run a step with these `figures`, if the `recorded` ones tell."""
    if any(len(x.figures) != len(figures) for x in recorded):
        return None
    # A column has the values of one figure in the recordings.
    pairs = set(zip(zip(*(x.figures for x in recorded), strict=True), figures, strict=True))
    now = dict(pairs)
    sizes = list(zip(*(x.known.sizes for x in recorded), strict=True))
    numbers = list(zip(*([y.value for y in x.known.numbers] for x in recorded), strict=True))
    inputs = {column for column in sizes + numbers if len(set(column)) > 1}
    if len(now) < len(pairs) or not inputs <= now.keys():
        return None
    for column in now.keys() - inputs:
        bases = [x for x in sizes if _are_proportional(x, column)] if len(set(column)) > 1 else []
        follows = [_are_proportional((*x, now[x]), (*column, now[column])) for x in bases]
        if not (all(follows) if bases else set(column) == {now[column]}):
            return None
    known = recorded[-1].known
    values = [now.get(column, column[0]) for column in numbers]
    known = known._replace(
        sizes=[int(now.get(column, column[0])) for column in sizes],
        numbers=[
            x._replace(value=type(x.value)(y)) for x, y in zip(known.numbers, values, strict=True)
        ],
    )
    is_exact = [x.value for x in known.numbers] == values
    return known if is_exact and min(known.sizes, default=2) >= recorded[-1].least else None


def _are_proportional(a: Sequence[float], b: Sequence[float]) -> bool:
    return all(a) and all(x * b[0] == y * a[0] for x, y in zip(a, b, strict=True))
