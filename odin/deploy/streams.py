"""Streams: a model that carries its states from one chunk of a sequence to the next."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from odin.deploy import cutting
from odin.deploy.exported import ExportedProgram
from odin.deploy.interface import Cut, ModelProgram, RunFunction, Streaming
from odin.deploy.names import check_names
from odin.deploy.ring_buffers import COPIES, RingBuffers
from odin.graph.arrays import as_array


class Compiled:
    """A program and its function, called by names."""

    def __init__(self, program: ModelProgram, function: RunFunction) -> None:
        self.program, self.function = program, function
        self.inputs, self.outputs = tuple(program.inputs), tuple(program.outputs)

    def run(self, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        if arrays.keys() != self.program.inputs.keys():
            arrays = with_zero_states(self.program, arrays)
        results = self.function([arrays[name] for name in self.inputs])
        return dict(zip(self.outputs, results))  # noqa: B905  (on the path of every call)


def with_zero_states(program: ModelProgram, arrays: dict[str, Any]) -> dict[str, Any]:
    """All the inputs of `program`. Only states may be missing from `arrays`."""
    required = (name for name in program.inputs if name not in program.states)
    check_names(arrays, program.inputs, "input", required)
    return program.zero_states(arrays) | arrays


class SharedByStreams(Compiled):
    """What the streams of the program `own` share. `added` are the outputs that it lacks.

    Its `program` is that of the `cut`, but with a ring for each of `pasts`.
    """

    def __init__(
        self,
        own: ModelProgram,
        cut: Cut,
        compiled: Callable[[ModelProgram], RunFunction],
        has_rings: bool,
    ) -> None:
        program, self.pasts = cut.program, {}
        if has_rings and isinstance(program, ExportedProgram):
            program, self.pasts = cutting.ringed(own, cut, COPIES)
        super().__init__(program, compiled(program))
        self.own, self.cut, self.feeds = own, cut, tuple(program.states.items())
        self.added = self.outputs[len(own.outputs) :]
        self.checks_length = cut.streaming != Streaming()

    @functools.cached_property
    def row_axes(self) -> dict[str, int | None]:
        return cutting.row_axes(self.own, self.cut)


class Stream:
    """A model with its own states. Streams are independent; use each from one thread at a time.

    A state given in a call replaces the carried one. A call that fails changes nothing.

    Attributes:
        states: the values that the next call starts from; those not listed start from zeros.
            Besides the model's own, it holds those that the stream adds, with the rows on axis 0.
        delay: how many steps late the outputs come.
    """

    delay = 0
    _firsts: Mapping[str, np.ndarray] = {}
    _after_last: dict[str, np.ndarray] | None = None  # the states after a chunk that must be last
    # With rings, `_carried` has all inputs of the next call, until someone asks for `states`.
    _rings: RingBuffers | None = None
    _carried: dict[str, np.ndarray]

    def __init__(self, model: Any, states: Mapping[str, Any]) -> None:
        self._model = model
        check_names(states, self._chunks.cut.program.states, "state")
        self._firsts = {name: np.array(value) for name, value in states.items()}
        self.reset()

    @functools.cached_property
    def _chunks(self) -> SharedByStreams:
        chunks: SharedByStreams = self._model._chunks
        return chunks

    @functools.cached_property
    def states(self) -> dict[str, np.ndarray]:
        assert self._rings is not None
        states = self._carried | self._rings.states()
        return {name: states[name] for name in self._chunks.cut.program.states}

    def __getstate__(self) -> dict[str, Any]:
        state = {"states": self.states} | vars(self)
        return {key: state[key] for key in state.keys() - {"_chunks", "_rings", "_carried"}}

    def __call__(self, /, **arrays: Any) -> dict[str, np.ndarray]:
        chunks = self._chunks
        is_last = chunks.checks_length and self._is_last(chunks.cut, arrays)
        results = self._run(chunks, arrays)
        if is_last:
            self._after_last = self.states
        return results

    def _run(self, chunks: SharedByStreams, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        if chunks.pasts:
            results = self._run_on_rings(chunks, arrays)
        else:
            results = chunks.run(self.states | arrays)
            # Copies, because the results are the caller's to change.
            self.states = {name: results[output].copy() for name, output in chunks.feeds}
        for name in chunks.added:
            del results[name]
        return results

    def _run_on_rings(self, chunks: SharedByStreams, arrays: dict[str, Any]) -> dict[str, Any]:
        rings, program = self._rings, chunks.cut.program
        if rings is None or "states" in self.__dict__ or not chunks.pasts.keys().isdisjoint(arrays):
            arrays = with_zero_states(program, self.states | arrays)
            pasts = {name: _checked_state(program, name, arrays[name]) for name in chunks.pasts}
            rings = RingBuffers(chunks.pasts, program.states, pasts)
            results = chunks.run(arrays | rings.arrays)
            self._rings = rings
            del self.states
        else:
            results = chunks.run(self._carried | arrays)
        rings.write(results)
        self._carried = {name: results[output].copy() for name, output in chunks.feeds}
        self._carried |= rings.arrays
        return results if chunks.own.streaming is None else rings.as_outputs(results)

    def _is_last(self, cut: Cut, arrays: Mapping[str, Any]) -> bool:
        """Whether the chunk does not fit, so that none may follow. It raises if that will not do.

        A model from `export` takes a whole sequence of any length.
        """
        program, streaming, time = cut
        if self._after_last is not None and self._after_last is self.__dict__.get("states"):
            raise ValueError(
                f"the last chunk ended this stream, since chunks of this model need "
                f"{streaming.needs}. Give it such chunks, or start a new stream."
            )
        for name, axis in time:
            shape = np.shape(arrays.get(name, ()))
            if axis < len(shape) and not streaming.fits(shape[axis]):
                own = self._chunks.own
                if program.streaming is not None and (program is own or self.states):
                    raise streaming.misfit(name, shape[axis])
                return True
        return False

    def reset(self, rows: Any = None) -> None:
        """Start all rows again, or those listed while the others go on.

        They start as they did at first: from the states that `Model.stream` got, or from zeros.
        """
        if rows is None:
            self.states = {name: value.copy() for name, value in self._firsts.items()}
            self._rings, self._carried = None, {}
            return
        rings = None if "states" in self.__dict__ else self._rings
        states, axes = self._carried if rings else self.states, self._chunks.row_axes
        if shared := [name for name in states if axes[name] is None]:
            raise ValueError(
                f"the model leaves open which axis of the state {shared[0]!r} holds the rows. "
                "Export it with None for the number of rows, or set `stream.states` yourself."
            )
        changed, picked = dict(states), None
        for name, value in states.items():
            axis = axes[name] or 0
            picked = _row_numbers(rows, np.shape(value)[axis])
            if not (rings and name in rings.pasts):
                changed[name] = np.array(value)
                first = np.take(self._firsts[name], picked, axis) if name in self._firsts else 0
                changed[name][(*[slice(None)] * axis, picked)] = first
        if rings and picked is not None:
            rings.reset(picked, self._firsts)
            self._carried = changed
        else:
            self.states = changed

    def flush(self) -> dict[str, np.ndarray]:
        """End the sequence, and return the outputs that `delay=True` still holds back."""
        raise ValueError("only a stream from model.stream(delay=True) has outputs to flush.")


def _row_numbers(rows: Any, count: int) -> np.ndarray:
    try:
        return np.arange(count)[list(rows) if isinstance(rows, Iterable) else [rows]]
    except IndexError:
        raise IndexError(f"reset takes some of the stream's {count} rows, not {rows!r}") from None


def _checked_state(program: ModelProgram, name: str, value: Any) -> np.ndarray:
    shape, dtype = program.inputs[name]
    array = as_array(value, dtype, f"state {name!r}")
    if array.shape[1:] != shape[1:]:
        raise ValueError(f"state {name!r} must have shape {shape}, but got {array.shape}.")
    return array


class DelayedStream(Stream):
    """A stream whose outputs come `delay` steps late, so that the model may look that far ahead."""

    def __init__(self, model: Any, states: Mapping[str, Any]) -> None:
        super().__init__(model, states)
        self.delay = self._plan.delay.steps

    @functools.cached_property
    def _chunks(self) -> SharedByStreams:
        chunks: SharedByStreams = self._model._delayed[1]
        return chunks

    @property
    def _plan(self) -> cutting.DelayedCut:
        plan: cutting.DelayedCut = self._model._delayed[0]
        return plan

    def reset(self, rows: Any = None) -> None:
        super().reset(rows)
        if rows is None:
            self._is_steady = False  # whether all the zeros at the start have been left out
            self._inputs: dict[str, Any] = {}
            self._outputs: dict[str, np.ndarray] = {}

    def __call__(self, /, **arrays: Any) -> dict[str, np.ndarray]:
        plan, steps = self._plan, self._steps()
        for name, axis in plan.cut.time:
            shape = np.shape(arrays.get(name, ()))
            if axis < len(shape) and not plan.cut.streaming.fits(shape[axis]):
                raise plan.cut.streaming.misfit(name, shape[axis])
        results = self._run(self._chunks, arrays | dict.fromkeys(plan.ended, False))
        states = plan.cut.program.states
        self._inputs = {name: np.array(x) for name, x in arrays.items() if name not in states}
        if not plan.delay.filler:
            self._outputs = {name: results[name].copy() for name in plan.outputs}
        self._is_steady = self._is_steady or self._without_zeros(results, steps)
        return results

    def _steps(self) -> int:
        """The length of the longest sequence so far, while it matters."""
        counter = self._plan.delay.counter
        return 0 if self._is_steady else int(np.max(self.states.get(counter, 0), initial=0))

    def _without_zeros(self, results: dict[str, np.ndarray], steps: int) -> bool:
        """Cut off what precedes the sequence after so many `steps`, and say if there was none."""
        counts = [0]
        for name, late in self._plan.outputs.items():
            if late is not None and (count := int(late.lag - steps * late.rate)) > 0:
                results[name] = results[name][(*[slice(None)] * late.axis, slice(count, None))]
                counts.append(count)
        return not max(counts)

    def flush(self) -> dict[str, np.ndarray]:
        """End the sequence, and return the rest of its outputs. The stream then starts again."""
        plan, specs = self._plan, self._chunks.own.outputs
        if not plan.fillers:
            raise ValueError("this model has no free time axis, so it has no outputs to flush.")
        if not self._inputs:
            self.reset()
            return {name: np.zeros([n or 0 for n in y.shape], y.dtype) for name, y in specs.items()}
        steps, counts = self._steps(), np.asarray(self.states.get(plan.delay.counter, 0))
        if ((counts > 0) & (counts < plan.delay.least)).any():
            raise ValueError(f"this model needs a sequence of at least {plan.delay.least} steps.")
        if plan.delay.filler:
            arrays = self._inputs | dict.fromkeys(plan.ended, True)
            for name, (axis, length) in plan.fillers.items():
                shape = arrays[name].shape
                arrays[name] = np.zeros(
                    (*shape[:axis], length, *shape[axis + 1 :]), arrays[name].dtype
                )
            results = self._run(self._chunks, arrays)
        else:
            feeds = self._chunks.own.states.items()
            results = {output: self.states[name] for name, output in feeds} | self._outputs
        for name, late in plan.outputs.items():
            if late is not None:
                results[name] = results[name][(*[slice(None)] * late.axis, slice(late.rest))]
        if not self._is_steady:
            self._without_zeros(results, steps)
        self.reset()
        return {name: results[name] for name in specs}
