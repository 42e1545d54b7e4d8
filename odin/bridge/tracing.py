"""Trace a PyTorch cell into a `Program` that holds for any batch size, or say why there is none."""

import concurrent.futures
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from odin.bridge.recording import HOOK, Recorder, Ref, line
from odin.bridge.survey import Reads, Survey, attributes, undoing
from odin.graph import sizes
from odin.graph.sizes import Dim, Size, Symbol
from odin.utils import nest

_BATCH = Symbol(None)
_PROBES = (4, 7)  # the batch sizes from which those of all others are worked out
_CARRIES = "it carries {} from one call to the next by itself. Pass that in `state`"
_SCRIPTED = "TorchScript hides its attributes. Pass the plain module"
_LEAKS = (
    "it changes what {} holds, but its Python does not run at each step. Return that as an "
    "output, or pass it in `state`"
)


class Program(NamedTuple):
    """One step of a cell. Its first slots hold the leaves of `x` and then those of the state."""

    steps: tuple[Any, ...]
    outside: tuple[int, ...]  # the slots of the other tensors that it reads, such as weights
    outputs: tuple[Ref, ...]
    states: tuple[Ref, ...]


class Trace(NamedTuple):
    """A program, whose sizes may hold the batch size unless it is for one `batch` only."""

    program: Program
    batch: int | None
    structure: Any  # of the output
    outside: list[torch.Tensor]
    watched: list[torch.Tensor]  # the program holds only while these keep their values


def for_batch(value: Any, batch: Dim) -> Any:
    """A program, or a part of one, with `batch` for its batch size."""
    if isinstance(value, tuple):
        return _like(value, [for_batch(item, batch) for item in value])
    return sizes.substitute(value, {_BATCH: batch}) if isinstance(value, Size) else value


def _general(a: Any, b: Any) -> Any:
    """What is `a` and `b` at the sizes of `_PROBES`, if whole multiples of the batch explain it."""
    if isinstance(a, tuple) and type(a) is type(b):
        return _like(a, [_general(*pair) for pair in zip(a, b, strict=False)])
    if type(a) is type(b) is int:
        return a + (sizes.of_atom(_BATCH) - _PROBES[0]) * ((b - a) // (_PROBES[1] - _PROBES[0]))
    return a


def _like(template: tuple[Any, ...], items: list[Any]) -> Any:
    return type(template)(*items) if hasattr(template, "_fields") else tuple(items)


class _Run(NamedTuple):
    recorder: Recorder
    program: Program
    structure: Any


class Tracer:
    """Traces `cell(x, state, **options)`. `x` and `state` hold one step of a batch."""

    def __init__(
        self, cell: torch.nn.Module, x: Any, state: Any, options: dict[str, Any], reads: Reads
    ) -> None:
        self.cell, self.x, self.state, self.options, self.reads = cell, x, state, options, reads
        self.leaves = nest.flatten([x, state])
        self.batch, self.recording = len(self.leaves[0]), torch.is_grad_enabled()
        self.tracked = [leaf.requires_grad and self.recording for leaf in self.leaves]
        self.problems: dict[tuple[str, str], None] = {}

    def trace(self) -> Trace:
        """In a thread of its own, where the caller's modes, hooks and profiler do not reach."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(self._trace).result()

    @torch.compiler.set_stance("force_eager")  # a compiled part would hide its ops
    @torch.backends.mkldnn.flags(False, None, None, None)  # and so would oneDNN's nn.LSTM
    def _trace(self) -> Trace:
        self._find_hooks()
        try:
            run = self._settled_run()
        except Exception as error:
            if not self.problems:
                raise
            raise self._refusal() from error
        if not self.problems:
            self._find_side_effects()
        if self.problems:
            raise self._refusal()
        general, recorder = self._for_any_batch(run), run.recorder
        return Trace(
            general or run.program,
            None if general else self.batch,
            run.structure,
            list(recorder.outside.values()),
            [recorder.outside[slot] for slot in recorder.watched],
        )

    def _refusal(self) -> NotImplementedError:
        listed = "".join(f"\n- {where}:\n  {what}." for what, where in self.problems)
        if any(map(torch.nn.utils.parametrize.is_parametrized, self.cell.modules())):
            listed += "\nInside `with parametrize.cached():`, PyTorch computes its weights itself."
        return NotImplementedError(f"TorchRNN cannot run {type(self.cell).__name__}:{listed}")

    def _find_hooks(self) -> None:
        owners = [("all modules", vars(torch.nn.modules.module), "_global")]
        for path, module in self.cell.named_modules(prefix="cell"):
            owners.append((path, vars(module), ""))
            if isinstance(module, torch.jit.ScriptModule):
                self.problems[_SCRIPTED, path] = None
        for path, owner, prefix in owners:
            for kind in ("_backward_hooks", "_backward_pre_hooks"):
                for hook in owner[prefix + kind].values():
                    self.problems[HOOK, f"{_first_line(hook)}, on {path}"] = None

    def _settled_run(self) -> _Run:
        """A run in which every state that will need a gradient has one, and which repeats."""
        while True:
            with undoing(self.cell):
                numpy_draws = np.random.get_state(legacy=False)["state"]["pos"]
                first = self._run(self.batch)
                flags = [False] * len(nest.flatten(self.x)) + [
                    x.tracked for x in first.program.states
                ]
                tracked = [a or b for a, b in zip(self.tracked, flags, strict=True)]
                if tracked == self.tracked:
                    self._find_carried_state(first, numpy_draws)
                    return first
                self.tracked = tracked

    def _find_carried_state(self, first: _Run, numpy_draws: int) -> None:
        before = attributes(self.cell, self.reads.names)
        second = self._run(self.batch, first_row=1)  # other values, should Python see them
        for slot, x in second.recorder.outside.items():
            if (
                id(x) in first.recorder.slots
                and first.recorder.slots[id(x)] not in first.recorder.outside
            ):
                paths = [path for path, held in before.items() if any(x is y for y in held.tensors)]
                what = _CARRIES.format(" or ".join(paths) or "a tensor")
                self.problems[what, second.recorder.first_use[slot]] = None
        where = _first_line(self.cell.forward)
        for path, held in attributes(self.cell, self.reads.names).items():
            if path not in before or held.facts != before[path].facts:
                self.problems[_CARRIES.format(path), where] = None
        drew = np.random.get_state(legacy=False)["state"]["pos"] != numpy_draws
        if drew and "random" in self.reads.names:
            self.problems["it draws from np.random. Use torch.rand", where] = None
        if not self.problems and not _agree(first, second, first.program == second.program):
            pairs = zip(first.program.steps, second.program.steps, strict=False)
            where = next((a.place for a, b in pairs if a != b), where)
            what = "it does something else at each call. Pass what changes in `x` or `state`"
            self.problems[what, where] = None

    def _find_side_effects(self) -> None:
        """What cannot be undone: a count in a global, or values that a hook collects."""

        def look() -> dict[str, Survey]:
            roots = [
                *self.reads.shared(),
                *self.options.items(),
                ("the cell or its class", self.cell),
            ]
            found = attributes(self.cell, self.reads.names, into_code=True)
            return found | {name: Survey([x], self.reads.names) for name, x in roots}

        before = look()
        with undoing(self.cell), torch.set_grad_enabled(self.recording):
            self.cell(*nest.map_leaves(torch.clone, [self.x, self.state]), **self.options)
        for path, new in look().items():
            old = before[path]
            if old.facts != new.facts or any(map(operator.is_not, old.tensors, new.tensors)):
                self.problems[_LEAKS.format(path), _first_line(self.cell.forward)] = None
                return

    def _for_any_batch(self, run: _Run) -> Program | None:
        probes = []
        for batch in _PROBES:
            try:
                with undoing(self.cell):
                    probes.append(self._run(batch))
            except Exception:  # it has run at its own batch size, so it needs that one
                return None
        general: Program = _general(probes[0].program, probes[1].program)
        calls = _general(*(tuple(x.recorder.calls) for x in probes))

        def fits(other: _Run, batch: int) -> bool:
            if batch > 1:
                return _agree(other, run, for_batch(general, batch) == other.program)
            # For one row PyTorch picks other ops for the same functions, so compare those.
            same = for_batch(calls, batch) == tuple(other.recorder.calls)
            return _agree(other, probes[0], same)

        checks = zip([*probes, run], [*_PROBES, self.batch], strict=True)
        return general if not self.problems and all(fits(*pair) for pair in checks) else None

    def _run(self, batch: int, first_row: int = 0) -> _Run:
        inputs = [
            _rows(x, first_row, batch).requires_grad_(flag).clone()
            for x, flag in zip(self.leaves, self.tracked, strict=True)
        ]
        x, state = nest.unflatten([self.x, self.state], inputs)
        before = [(leaf.shape, leaf.dtype) for leaf in nest.flatten(state)]
        recorder = Recorder(inputs, self.reads)
        parts: list[Any] = []

        def call() -> list[torch.Tensor]:
            parts.extend(self._parts(self.cell(x, state, **self.options), before))
            return nest.flatten(parts)

        try:
            with torch.set_grad_enabled(self.recording), torch.jit.optimized_execution(False):
                results = recorder.run(call)
        finally:
            self.problems |= recorder.problems
        count = len(nest.flatten(parts[0]))
        outputs, states = tuple(results[:count]), tuple(results[count:])
        program = Program(tuple(recorder.steps), tuple(recorder.outside), outputs, states)
        return _Run(recorder, program, nest.map_leaves(lambda _: 0, parts[0]))

    def _parts(self, result: Any, before: Sequence[Any]) -> tuple[Any, list[torch.Tensor]]:
        """The output, and the leaves of the new state."""
        name, leaves = type(self.cell).__name__, nest.flatten(result)
        readings: list[Callable[[], Any]] = [
            lambda: (leaves[0], nest.flatten_like(self.state, result))
        ]
        if isinstance(result, tuple | list) and len(result) == 2:
            readings.append(lambda: (result[0], nest.flatten_like(self.state, result[1])))
        for reading in readings if leaves and all(map(torch.is_tensor, leaves)) else ():
            try:
                output, state = reading()
            except ValueError:
                continue
            for old, new in zip(before, state, strict=True):
                if old != (new.shape, new.dtype):
                    raise ValueError(
                        f"TorchRNN: {name} got a state of shape {tuple(old[0])} and {old[1]}, but "
                        f"returned one of {tuple(new.shape)} and {new.dtype}. They must agree."
                    )
            return output, state
        raise ValueError(
            f"TorchRNN: {name} must return (output, state) or the state, all of tensors. Its state "
            f"is {nest.describe(self.state)}, but it returned {nest.describe(result)}."
        )


def _first_line(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return line(code, code.co_firstlineno) if code else repr(function)


def _agree(a: _Run, b: _Run, same_steps: bool) -> bool:
    """Whether two runs have the same steps, and read the same tensors from outside."""
    first, second = ([id(x) for x in run.recorder.outside.values()] for run in (a, b))
    return same_steps and first == second


def _rows(x: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """A new tensor of `count` rows of `x`, from `first` on and round again."""
    if not len(x):
        return x.new_zeros((count, *x.shape[1:]))
    return x.detach()[(first + torch.arange(count)) % len(x)].contiguous()
