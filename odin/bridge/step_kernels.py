"""The loop of a described step as an operation on torch tensors, for all steps of its form."""

import collections
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch

from odin import backend as K
from odin.bridge import free_sizes
from odin.bridge.autograd import Operation
from odin.bridge.free_sizes import Free
from odin.frontends.pairs import PARTS, Complex
from odin.frontends.torch.loops.refusals import RefusalError
from odin.frontends.torch.loops.step import LoopStep
from odin.frontends.torch.program import Custom, PlainNumber, changed_numbers, refs, without_numbers
from odin.frontends.torch.replay import Replay
from odin.graph import sizes, walk
from odin.graph.primitives.leaves import PLACEHOLDER, size_tensor
from odin.graph.sizes import Dim
from odin.utils import nest
from odin.utils.locks import ForkSafeLock

_KEPT = 256  # skeletons
_SAMPLES = 8  # of each
_MOST_BUILDS = 12  # of each
_LOCK = ForkSafeLock()


class Results(NamedTuple):
    """What a kernel gives. `strays` tells for each branch whether a step takes the other."""

    finals: Sequence[torch.Tensor]
    stacks: Sequence[torch.Tensor]
    strays: list[bool]
    fails: bool  # whether PyTorch would raise at some step


class StepKernel:
    """Runs the steps that have this `form`. Its numbers at the positions `changing` are inputs.

    Raises ValueError if the form would not serve other values of its free sizes than `known`.
    """

    def __init__(self, form: LoopStep, known: Sequence[int], changing: Set[int]) -> None:
        self.form, self.changing = form, changing
        self._bare = without_numbers(form)
        self._make_inputs(len(known))
        # A first replay shows which sequences are read at all: one that is only written is not.
        first = [_input(x.dims[1:], dtype) for x, dtype in self._sequences]
        nodes = walk.toposort(nest.flatten(self._replay(first, self._starts)))
        self._check_free(nodes, known)
        read = set(nodes)
        self.reads = [i for i, x in enumerate(first) if not read.isdisjoint(nest.flatten(x))]

        def step(states: Any, elements: Any) -> Any:
            given = dict(zip(self.reads, elements, strict=True))
            zeros = nest.map_leaves(lambda x: K.zeros(x.dims, x.dtype), first)
            return self._replay([given.get(i, x) for i, x in enumerate(zeros)], states)

        sequences = [self._sequences[i][0] for i in self.reads]
        length = size_tensor(self._clock.dims[0])
        finals, (stacks, flags) = K.scan(step, self._starts, sequences, length)
        results = [
            y if ref.tracked else nest.map_leaves(K.stop_gradient, y)
            for y, ref in zip([*finals, *stacks], form.program.results, strict=False)
        ]
        steps = form.program.steps
        custom = next((x.place for x in steps if isinstance(x, Custom)), None)
        self._operation = Operation(
            [self._clock, *sequences, *self._starts, *self._others.values()],
            [*results, *map(K.any, flags)],
            custom and f"a compiled loop that has the autograd.Function {custom}",
        )

    def _make_inputs(self, count: int) -> None:
        # An input without elements, whose shape is the length and the free sizes.
        self._clock = K.placeholder((None,) * (1 + count) + (0,), "bool")
        length, *self._free = self._clock.dims[:-1]
        step = self._step = free_sizes.with_sizes(self.form, self._free)
        kinds, count = step.kinds, step.sequences + step.states
        self._sequences = [
            (_input((length, *x.shape), x.dtype), x.dtype) for x in kinds[: step.sequences]
        ]
        self._starts = [_input(x.shape, x.dtype) for x in kinds[step.sequences : count]]
        others = zip(step.program.outside[count:], kinds[count:], strict=True)
        self._others: dict[Any, Any] = {slot: _input(x.shape, x.dtype) for slot, x in others}
        self._others |= {x: _input(x.shape, x.dtype) for x in self.number_inputs(step)}

    def _replay(self, elements: Sequence[Any], states: Sequence[Any]) -> Any:
        """The next states, then the outputs with the flags that send the loop back to Python."""
        step = self._step
        replay = Replay(
            dict(zip(step.program.outside, [*elements, *states], strict=False)) | self._others
        )
        replay.run(step.program.steps)
        results = list(map(replay.tensor, step.program.results))
        end = len(results) - len(step.branches)
        taken = zip(results[end:], step.branches, strict=True)
        flags = [K.logical_not(x) if outcome else x for x, outcome in taken]
        flags += [failure.where for failure in replay.failures]
        if [x.dims for x in results[: step.states]] != [x.dims for x in states]:
            raise ValueError("a state does not keep its free sizes")
        return results[: step.states], (results[step.states : end], flags)

    def _check_free(self, nodes: Sequence[Any], known: Sequence[int]) -> None:
        symbols = [symbol for size in self._free for symbol in sizes.symbols(size)]
        others = {symbol: 2 * value + 1 for symbol, value in zip(symbols, known, strict=True)}
        for requirement in walk.requirements(nodes):
            if requirement.exact:
                requirement.substitute(others).settled()

    def number_inputs(self, step: LoopStep) -> list[PlainNumber]:
        """The numbers of a step that are inputs of this kernel."""
        return [x for x in refs(step.program, PlainNumber) if x.position in self.changing]

    def serves(self, step: LoopStep) -> bool:
        """Whether this is a kernel of `step`."""
        given = free_sizes.with_sizes(self._bare, free_sizes.sizes_in(self.form, step))
        is_alike = given == without_numbers(step)
        return is_alike and changed_numbers(self.form.program, step.program) <= self.changing

    def __call__(self, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> Results:
        """`sizes` are the length and the free sizes. `tensors` are the sequences that it `reads`,
        the first states, the invariants and the numbers."""
        results = self._operation([torch.empty(*sizes, 0, dtype=torch.bool), *tensors])
        form = self.form
        end = len(form.program.results) - len(form.branches)
        flags = list(map(bool, results[end:]))
        strays, fails = flags[: len(form.branches)], any(flags[len(form.branches) :])
        return Results(results[: form.states], results[form.states : end], strays, fails)

    def why_not_native(self) -> str | None:
        """The reason why the latest call ran a loop on the engine, if it did."""
        return self._operation.why_not_native()


def _input(dims: Sequence[Dim], dtype: str) -> Any:
    parts = [PLACEHOLDER(dims=tuple(dims), dtype=PARTS.get(dtype, dtype)) for _ in range(2)]
    return Complex(*parts) if dtype in PARTS else parts[0]


class _Family:
    """The steps of one skeleton that have needed a kernel, and those kernels."""

    def __init__(self) -> None:
        self.samples = collections.deque[LoopStep](maxlen=_SAMPLES)
        self.kernels: list[StepKernel] = []
        self.changing: set[int] = set()  # a number that has changed once is an input from then on

    def kernel(self, step: LoopStep, likely: Set[Any]) -> StepKernel:
        for kernel in reversed(self.kernels):
            self.changing |= changed_numbers(kernel.form.program, step.program)
            if kernel.serves(step):
                return kernel
        if len(self.kernels) >= _MOST_BUILDS:
            raise RefusalError(
                "sizes or options of its ops keep changing, and each needs a build. Keep them fixed"
            )
        self.samples.append(step)
        general = len(self.samples) > 1 and free_sizes.generalised(self.samples)
        forms = [general] if general and refs(general, Free) else []
        for form in [*forms, *free_sizes.guesses(step), step]:
            known = free_sizes.sizes_in(form, step)
            values = {*likely, *known, *(1 / size for size in known if size)}
            numbers = refs(step.program, PlainNumber)
            changing = self.changing | {x.position for x in numbers if x.value in values - {0, 1}}
            try:
                self.kernels.append(StepKernel(form, known, changing))
                return self.kernels[-1]
            except (NotImplementedError, TypeError, ValueError, IndexError) as error:
                reason = " ".join(str(error).split()).rstrip(".")
        raise RefusalError(reason)


_families: dict[LoopStep, _Family] = {}


def kernel_for(step: LoopStep, length: int) -> StepKernel:
    """A kernel that runs `step`. `length` is its loop's, and so a number that may change."""
    key = without_numbers(free_sizes.skeleton(step))
    with _LOCK:
        if key not in _families and len(_families) >= _KEPT:
            del _families[next(iter(_families))]
        return _families.setdefault(key, _Family()).kernel(step, {length, 1 / length})
