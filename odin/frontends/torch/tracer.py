"""Trace one step of a module into a `Recording` for any batch size, or say why there is none."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from odin.frontends.torch.dtypes import DTYPE_NAMES
from odin.frontends.torch.effects import CellSnapshot, hooks, numpy_draws
from odin.frontends.torch.holders import ABSENT
from odin.frontends.torch.places import first_line
from odin.frontends.torch.program import PROBES, Recording, for_any_batch, for_batch
from odin.frontends.torch.recording import HOOK, Recorder
from odin.utils import nest

_CARRIES = "it carries {} from one call to the next by itself. Pass that in `state`"
_SCRIPTED = "TorchScript hides its attributes. Pass the plain module"
_LEAKS = (
    "it changes what {} holds, but its Python does not run at each step. Return that as an "
    "output, or pass it in `state`"
)


class Trace(NamedTuple):
    """A step, from the leaves of `x` and of the state to those of the output and the new state."""

    program: Recording
    batch: int | None  # None if the program holds the batch size as a symbol
    structure: Any  # of the output
    tracked: list[bool]  # whether some step needs the gradient of each input
    recorder: Recorder

    def reads_as(self, other: "Trace") -> bool:
        """Whether the two read the very same tensors from outside."""
        ours, theirs = ([id(x) for x in run.recorder.outside.values()] for run in (self, other))
        return ours == theirs


class Sample:
    """One step `cell(x, state, **options)` of a batch. Nothing else here knows how it is called."""

    def __init__(self, cell: torch.nn.Module, x: Any, state: Any, options: dict[str, Any]) -> None:
        self.cell, self.x, self.state, self.options = cell, x, state, options
        self.leaves = nest.flatten([x, state])
        self.batch = self.leaves[0].shape[0]

    def inputs(self, tracked: Sequence[bool], rows: range | None = None) -> list[torch.Tensor]:
        """Copies of the leaves, which the cell may change. Past their last row they start again."""
        leaves = self.leaves if rows is None else [_rows(x, rows) for x in self.leaves]
        copies = []
        for x, flag in zip(leaves, tracked, strict=True):
            x = x if x.requires_grad == flag else x.detach().requires_grad_(flag)
            copies.append(x.clone(memory_format=torch.contiguous_format))
        return copies

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        """The cell's result for these leaves."""
        return self.cell(*nest.unflatten([self.x, self.state], inputs), **self.options)

    def split(self, result: Any, batch: int) -> tuple[Any, list[torch.Tensor]]:
        """The output in a result of `run`, and the leaves of the new state."""
        name, leaves = type(self.cell).__name__, nest.flatten(result)
        readings: list[Any] = []  # each an output and a state
        if leaves and all(map(torch.is_tensor, leaves)):
            is_pair = isinstance(result, tuple | list) and len(result) == 2
            readings = [(leaves[0], result), result] if is_pair else [(leaves[0], result)]
        for output, state in readings:
            try:
                state = nest.flatten_like(self.state, state)
            except ValueError:
                continue
            for old, new in zip(nest.flatten(self.state), state, strict=True):
                shape = batch, *old.shape[1:]
                if (shape, old.dtype) != (new.shape, new.dtype):
                    raise ValueError(
                        f"TorchRNN: {name} got a state of shape {shape} and {old.dtype}, but "
                        f"returned one of {tuple(new.shape)} and {new.dtype}. They must agree."
                    )
            return output, state
        raise ValueError(
            f"TorchRNN: {name} must return (output, state) or the state, all of tensors. Its state "
            f"is {nest.describe(self.state)}, but it returned {nest.describe(result)}."
        )


class Tracer:
    """Traces a sample. The caller has `isolated` it."""

    def __init__(self, sample: Sample) -> None:
        self._sample, self._cell = sample, sample.cell
        self._problems: dict[tuple[str, str], None] = {}  # what, where
        self._recorders: list[Recorder] = []

    def trace(self) -> Trace:
        """Raises NotImplementedError, with all that a loop could not do as the cell does."""
        with plain_ops():
            try:
                return self._trace()
            except NotImplementedError:
                may_be_scripted = any(recorder.hides_calls for recorder in self._recorders)
                if not (may_be_scripted and _forget_optimised_scripts()):
                    raise
            return Tracer(self._sample)._trace()

    def _trace(self) -> Trace:
        self._find_hooks()
        try:
            first = self._settled_run()
            self._find_effects(first)
        except Exception as error:
            if not self._problems:
                raise
            raise self._refusal() from error
        if self._problems:
            raise self._refusal()
        return self._for_any_batch(first)

    def _refusal(self) -> NotImplementedError:
        listed = "".join(f"\n- {where}:\n  {what}." for what, where in self._problems)
        if any(map(torch.nn.utils.parametrize.is_parametrized, self._cell.modules())):
            listed += "\nInside `with parametrize.cached():`, PyTorch computes its weights itself."
        return NotImplementedError(f"TorchRNN cannot run {type(self._cell).__name__}:{listed}")

    def _find_hooks(self) -> None:
        for path, module in self._cell.named_modules(prefix="cell"):
            if isinstance(module, torch.jit.ScriptModule):
                self._problems[_SCRIPTED, path] = None
        for kind in ("_backward_hooks", "_backward_pre_hooks"):
            for path, hook in hooks(self._cell, kind):
                self._problems[HOOK, f"{first_line(hook)}, on {path}"] = None

    def _settled_run(self) -> Trace:
        """A run in which every state that will need a gradient at some step has one."""
        sample = self._sample
        tracked = [x.requires_grad and torch.is_grad_enabled() for x in sample.leaves]
        while True:
            with CellSnapshot(self._cell):
                run = self._run(range(sample.batch), tracked)
            states = range(-len(nest.flatten(sample.state)), 0)
            gained = [i for i in states if run.program.results[i].tracked and not tracked[i]]
            if not gained:
                return run
            for i in gained:
                tracked[i] = True

    def _find_effects(self, first: Trace) -> None:
        """Run two steps in a row. Nothing may pass from one to the next, or outlast a snapshot."""
        batch, where = self._sample.batch, first_line(self._cell.forward)
        roots = {"cell": self._cell, **self._sample.options}
        outside = [x for x in first.recorder.outside.values() if x.is_cpu and not x.requires_grad]
        roots["a buffer"] = [x.numpy(force=True) for x in outside if x.dtype in DTYPE_NAMES]
        before, draws = first.recorder.snapshot(roots), numpy_draws()
        with CellSnapshot(self._cell):
            self._run(range(batch), first.tracked)
            between = first.recorder.snapshot(roots)
            second = self._run(range(1, batch + 1), first.tracked)  # should Python see the values
            changes = [x for x in between.differences() if x.is_of_values or x.old is ABSENT]
        carried = [between.name(x.holder, x.key) for x in changes]
        leaked = [before.name(x.holder, x.key) for x in before.differences()]
        for name in dict.fromkeys(carried + leaked):
            self._problems[(_LEAKS if name in leaked else _CARRIES).format(name), where] = None
        for slot, x in second.recorder.outside.items():
            if any(recorder.has_made(x) for recorder in self._recorders):
                what = _CARRIES.format(between.name(x) or "a tensor")
                self._problems[what, second.recorder.first_use[slot]] = None
        if numpy_draws() != draws and first.recorder.names_random:
            self._problems["it draws from np.random. Use torch.rand", where] = None
        if not self._problems and not (first.program == second.program and first.reads_as(second)):
            pairs = zip(first.program.steps, second.program.steps, strict=False)
            where = next((a.place for a, b in pairs if a != b), where)
            what = "it does something else at each call. Pass what changes in `x` or `state`"
            self._problems[what, where] = None

    def _for_any_batch(self, run: Trace) -> Trace:
        """`run` with a symbol for its batch size, if runs at other sizes bear that out."""
        probes = []
        for batch in PROBES:
            try:
                with CellSnapshot(self._cell):
                    probes.append(self._run(range(batch), run.tracked))
            except Exception:  # it has run at its own batch size, so it needs that one
                return run
        program = for_any_batch(*(x.program for x in probes))
        calls = for_any_batch(*(tuple(x.recorder.calls) for x in probes))

        def fits(other: Trace, batch: int) -> bool:
            if batch > 1:
                return for_batch(program, batch) == other.program
            # For one row PyTorch picks other ops for the same functions, so compare those.
            return for_batch(calls, batch) == tuple(other.recorder.calls)

        runs = zip([*probes, run], [*PROBES, self._sample.batch], strict=True)
        if self._problems or not all(fits(x, batch) and x.reads_as(run) for x, batch in runs):
            return run
        return run._replace(program=program, batch=None)

    def _run(self, rows: range, tracked: list[bool]) -> Trace:
        inputs = self._sample.inputs(tracked, rows)
        recorder = Recorder(inputs)
        self._recorders.append(recorder)
        output = None

        def step() -> Any:
            nonlocal output
            output, state = self._sample.split(self._sample.run(inputs), len(rows))
            return output, state

        try:
            program = recorder.run(step)
        finally:
            self._problems |= recorder.problems
        return Trace(program, len(rows), nest.map_leaves(lambda _: 0, output), tracked, recorder)


@contextlib.contextmanager
def plain_ops() -> Iterator[None]:
    """A block in which PyTorch runs RNNs, batch norm and attention by their parts."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.backends.mkldnn.flags(False, None, None, None))
        if torch.cuda.is_initialized():
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


def _forget_optimised_scripts() -> bool:
    """Send TorchScript functions back to their plain graphs, and say whether there are any.

    After a few calls a function swaps in a graph whose gradient is hidden. Nothing public undoes
    that, or tells which function a step has called.
    """
    functions = [x for x in gc.get_objects() if type(x) is torch.jit.ScriptFunction]
    for function in functions:
        function._debug_flush_compilation_cache()
    return bool(functions)


def _rows(x: torch.Tensor, rows: range) -> torch.Tensor:
    """These rows of `x`, counted round and round."""
    if not len(x):
        return x.new_zeros((len(rows), *x.shape[1:]))
    return x.detach()[[row % len(x) for row in rows]]
