"""A loop's step as a plain description, which is worked out from a trial."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from odin.frontends.torch.aten.creation import DRAWS
from odin.frontends.torch.dtypes import dtype_name
from odin.frontends.torch.loops.elements import Part
from odin.frontends.torch.loops.observing import Observation
from odin.frontends.torch.loops.refusals import RefusalError, UnsteadyError
from odin.frontends.torch.loops.trial import UNKNOWN, StepRecorder, Trial
from odin.frontends.torch.program import Custom, Recording, Ref, refs
from odin.frontends.torch.recording import BRANCH

_ALIASED = (
    "it changes a tensor in place that is also kept elsewhere. Clone it, or compute a new one"
)


class Kind(NamedTuple):
    """What is known of an input of a step."""

    shape: tuple[Any, ...]
    dtype: str
    is_weight: bool  # then none of its sizes is a batch or a length


class LoopStep(NamedTuple):
    """The inputs are `program.outside`: elements of sequences, then states, then invariants.

    The results are the next states, then the outputs, then what Python has branched on.
    """

    program: Recording
    kinds: tuple[Kind, ...]
    sequences: int
    states: int
    branches: tuple[bool, ...]  # the value that each of those must have
    ranks: tuple[int, ...]  # of all its tensors, which the ops alone do not tell


class Wiring(NamedTuple):
    """Where a step's inputs and results are among the numbered tensors of an observation."""

    sequences: list[int]
    starts: list[int]  # the first value of each state
    invariants: list[int]
    outputs: list[int]
    in_place: list[int]  # the starts that the step writes into
    writes: list[int]  # the outputs that are parts, as `out[:, t]`
    branches: list[str]  # their lines


def described(trial: Trial, real: Observation) -> tuple[LoopStep, Wiring]:
    """The step of `trial`, which has been concluded, and has made the same calls as `real`."""
    recorder, changes = trial.recorder, trial.changes
    slot = recorder.slot
    written = [x for i, x in recorder.outside.items() if recorder.is_written(i)]
    parts = [x for x in trial.elements.parts if recorder.is_written(slot(x.tensor))]
    delayed = _delayed(trial, parts)
    elements = [x.tensor for x in trial.elements.all if x not in delayed]
    taken = {id(x.tensor) for x in trial.elements.all} | {id(pair.old) for pair in changes.pairs}
    if any(recorder.is_written(slot(x.tensor)) for x in trial.elements.all if type(x) is not Part):
        raise RefusalError("it changes an item of its header in place. Index the tensor instead")
    in_place = [x for x in written if id(x) not in taken]

    changing = [*in_place, *(x.tensor for x in trial.elements.all), *(x.old for x in changes.pairs)]
    varies = _Variation(recorder, [slot(x) for x in changing])
    branches = [(x, outcome) for x, outcome in trial.checks if varies(slot(x))]
    # The loop's last step runs in Python, and sets all variables anew unless it branches off.
    pairs = changes.pairs if branches else changes.states
    states = list({id(old): (old, new) for old, new, _ in pairs}.values())
    states += [(x, x) for x in in_place]
    states += [(part.tensor, leader.tensor) for part, leader in delayed.items()]
    appended = [x for x in changes.appended if recorder.has_made(x) or varies(slot(x))]
    outputs = list({id(x): x for x in [*appended, *(part.tensor for part in parts)]}.values())
    _refuse_aliases(recorder, [*(x.new for x in pairs), *appended], states)

    horizon = trial.horizon.steps
    with recorder.recording():
        program = recorder.finish([[new for _, new in states], outputs, [x for x, _ in branches]])
    if len(trial.snapshot.changes()) != len(trial.differences):
        raise RefusalError("the backward of an autograd.Function changes Python's objects")
    if trial.horizon.steps < horizon:
        raise RefusalError(
            "the backward of an autograd.Function uses the step's number. Pass a tensor"
        )
    trial._matcher.cotangents |= recorder.cotangents
    if not trial.follow_backwards(learns=True):
        raise RefusalError("the backward of an autograd.Function cannot run twice")
    varies = _Variation(recorder, [slot(x) for x in changing])
    for slots, where in recorder.reads:
        if any(map(varies, slots)):
            raise RefusalError(BRANCH, where)
    _check_sources(trial, real, varies)

    # What Python reads is an input too, which no write may reach in another way.
    read = [*(i for slots, _ in recorder.reads for i in slots), *(slot(x) for x, _ in trial.checks)]
    steps = _needed(program, read, recorder, varies)
    used = {*read, *(x.slot for x in refs((steps, program.results)))}
    elements = [x for x in elements if slot(x) in used]
    inputs = [*elements, *(old for old, _ in states)]
    known = set(map(slot, inputs))
    invariants = [x for i, x in recorder.outside.items() if i in used and i not in known]
    inputs += invariants
    kinds = [Kind(tuple(x.shape), dtype_name(x), isinstance(x, torch.nn.Parameter)) for x in inputs]
    step = LoopStep(
        Recording(steps, tuple(map(slot, inputs)), program.results),
        tuple(kinds),
        len(elements),
        len(states),
        tuple(outcome for _, outcome in branches),
        recorder.ranks(),
    )

    def numbers(tensors: Sequence[torch.Tensor]) -> list[int]:
        if any(id(x) not in trial.numbers for x in tensors):
            raise RefusalError(UNKNOWN)
        return [trial.numbers[id(x)] for x in tensors]

    made_at = {x: step.place for step in recorder.steps for x in _results(step)}
    wiring = Wiring(
        sequences=numbers(elements),
        starts=numbers([new for _, new in states]),
        invariants=numbers(invariants),
        outputs=numbers(outputs),
        in_place=numbers([new for old, new in states if recorder.is_written(slot(old))]),
        writes=numbers([part.tensor for part in parts]),
        branches=[made_at[slot(x)] for x, _ in branches],
    )
    repeated = [x for x in changes.appended if not any(x is y for y in appended)]
    for number in [*wiring.invariants, *numbers(in_place), *numbers(repeated)]:
        if number < len(real.tensors) and real.tensors[number] is not trial.tensors[number]:
            raise RefusalError(UNKNOWN, recorder.first_use[slot(trial.tensors[number])])
    return step, wiring


def _delayed(trial: Trial, written: list[Part]) -> dict[Any, Part]:
    """Each part that an earlier step has written, as `out[t - 1]`, with the one it follows."""
    parts, found = trial.elements.parts, {}
    for _ in parts:
        for part in parts:
            at = trial.leader(part)
            if at is not None and (parts[at] in written or parts[at] in found):
                found[part] = parts[at]
    if len({id(x.source) for x in written}) < len(written):
        raise RefusalError("it writes into one tensor at two times. Write each time once")
    return found


class _Variation:
    """Tells whether the tensor in a slot may differ between steps, as those in `slots` do."""

    def __init__(self, recorder: StepRecorder, slots: list[int]) -> None:
        self._memory = recorder.memory
        self._varying = set(map(self._memory, slots))
        self._spread(recorder.steps)

    def __call__(self, slot: int) -> bool:
        return self._memory(slot) in self._varying

    def _spread(self, steps: Sequence[Any]) -> None:
        for step in steps:
            if isinstance(step, Custom):
                self._varying.update(map(self._memory, step.cotangents))
                self._spread(step.steps)
            elif self.reaches(step):
                self._varying.update(map(self._memory, _results(step)))

    def reaches(self, step: Any) -> bool:
        """Whether an op may compute something else at each step."""
        return (
            isinstance(step, Custom)
            or step.name in (*DRAWS, "native_dropout")
            or any(self(x.slot) for x in refs(step))
        )


def _results(step: Any) -> list[int]:
    return list(step.outputs) if isinstance(step, Custom) else [slot for slot, _ in step.results]


def _needed(
    program: Recording, read: list[int], recorder: StepRecorder, varies: _Variation
) -> tuple[Any, ...]:
    """The steps, without those that only make a tensor which is then indexed by time."""
    live = set(map(recorder.memory, [*read, *(x.slot for x in program.results)]))
    kept = []
    for step in reversed(program.steps):
        if varies.reaches(step) or not live.isdisjoint(map(recorder.memory, _results(step))):
            kept.append(step)
            live.update(recorder.memory(x.slot) for x in refs(step, Ref))
            live.update(map(recorder.memory, _results(step)))
    return tuple(reversed(kept))


def _refuse_aliases(
    recorder: StepRecorder,
    kept: list[torch.Tensor],
    states: list[tuple[torch.Tensor, torch.Tensor]],
) -> None:
    """What a step leaves behind in `kept` must not be changed by the writes of later steps."""
    memories = [recorder.memory(recorder.slot(x)) for x in {id(x): x for x in kept}.values()]
    if any(x in recorder.outside and recorder.is_written(x) for x in memories):
        raise RefusalError(_ALIASED)
    for old, new in states:
        if old is not new and recorder.is_written(recorder.slot(old)):
            memory = recorder.memory(recorder.slot(new))
            is_shared = memories.count(memory) > 1 or sum(x is new for x in kept) > 1
            if is_shared or memory in recorder.outside:
                raise RefusalError(_ALIASED)


def _check_sources(trial: Trial, real: Observation, varies: _Variation) -> None:
    """A tensor that is indexed by time must be the same at each step, or be made the same."""
    recorder = trial.recorder
    for part, earlier in zip(trial.elements.parts, real.elements.parts, strict=True):
        if part.source is earlier.source:
            continue
        if not recorder.has_made(part.source):
            raise UnsteadyError(UNKNOWN)
        slot = recorder.slot(part.source)
        is_own = recorder.memory(slot) not in recorder.outside
        is_written = recorder.is_written(slot) or recorder.is_written(recorder.slot(part.tensor))
        if varies(slot) or (is_own and is_written):
            raise RefusalError("it indexes by time a tensor that changes from step to step")
