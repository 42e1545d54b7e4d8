"""Streams: a model that carries its states from one chunk of a sequence to the next."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from odin.deploy import cutting
from odin.deploy.calls import PinnedCall, SharedByStreams, with_zero_states
from odin.deploy.interface import Cut, ModelProgram
from odin.deploy.names import check_names
from odin.deploy.ring_buffers import RingBuffers
from odin.graph.arrays import as_array

_CALLS_BEFORE_PINNING = 8  # pinning takes about as long as so many
_GOES_ON = np.array(False)
_NOT_PICKLED = {"_chunks", "_carried", "_rings", "_pinned", "_repeats", "_states"}


class Stream:
    """A model with its own states. Streams are independent; use each from one thread at a time.

    A state given in a call replaces the carried one. A call that fails changes nothing.

    Attributes:
        states: the values that the next call starts from; those not listed start from zeros.
            Besides the model's own, it holds those that the stream adds, with the rows on axis 0.
        delay: how many steps late the outputs come.
    """

    delay = 0
    _only_chunks = False  # whether even a whole sequence must fit the strides
    _firsts: Mapping[str, np.ndarray] = {}
    _has_ended = False  # after a chunk that must be the last
    # After a call `_carried` and `_rings` hold the states, until someone reads or sets `states`.
    _states: dict[str, np.ndarray] | None = None
    _carried: Mapping[str, np.ndarray] = {}
    _rings: RingBuffers | None = None
    _pinned: PinnedCall | None = None
    _repeats: tuple[Any, int] = None, 0  # the shapes of the last call, and how often they came

    def __init__(self, model: Any, states: Mapping[str, Any]) -> None:
        self._model = model
        check_names(states, self._chunks.cut.program.states, "state")
        self._firsts = {name: np.array(value) for name, value in states.items()}
        self.reset()

    @functools.cached_property
    def _chunks(self) -> SharedByStreams:
        chunks: SharedByStreams = self._model._chunks
        return chunks

    @property
    def states(self) -> dict[str, np.ndarray]:
        if self._states is None:
            states = {**self._carried, **(self._rings.states() if self._rings else {})}
            self._states = {name: states[name] for name in self._chunks.cut.program.states}
        return self._states

    @states.setter
    def states(self, states: dict[str, np.ndarray]) -> None:
        self._replace_states(states)

    def _replace_states(self, states: dict[str, np.ndarray]) -> None:
        """Go on from `states`, and forget all else about the calls so far."""
        self._states, self._has_ended = states, False
        self._carried, self._rings, self._pinned = {}, None, None

    def __getstate__(self) -> dict[str, Any]:
        kept = {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}
        return {"states": self.states} | kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state.items():
            setattr(self, key, value)

    def __call__(self, /, **arrays: Any) -> dict[str, np.ndarray]:
        pinned = self._pinned if self._states is None else None
        if pinned is not None and (results := pinned.run(arrays)) is not None:
            return results
        chunks = self._chunks
        is_last = chunks.checks_length and self._is_last(chunks.cut, arrays)
        results = self._run(chunks, arrays)
        self._has_ended = is_last
        return results

    def _run(self, chunks: SharedByStreams, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        rings, program = self._rings, chunks.cut.program
        goes_on = self._states is None and arrays.keys() == chunks.given
        given = {**(self._carried if goes_on else self.states), **arrays}
        if chunks.pasts and not goes_on:
            given = with_zero_states(program, given)
            pasts = {name: _checked_state(program, name, given[name]) for name in chunks.pasts}
            rings = RingBuffers(chunks.pasts, program.states, pasts)
            given |= rings.arrays
        results = chunks.run(given)

        # Copies, because the results are the caller's to change.
        carried = {name: results[output].copy() for name, output in chunks.feeds}
        if rings is not None:
            rings.write(results)
            carried |= rings.arrays
        self._carried, self._rings = carried, rings
        self._states = None

        shapes, (before, count) = list(map(np.shape, arrays.values())), self._repeats
        count = count + 1 if goes_on and shapes == before and self._pinned is None else 0
        self._repeats, self._pinned = (shapes, count), None
        if count == _CALLS_BEFORE_PINNING:
            self._pinned = PinnedCall.of(chunks, arrays, carried, rings)
        outputs = chunks.own_outputs(results)
        return rings.as_outputs(outputs, results) if rings and chunks.shown_pasts else outputs

    def _is_last(self, cut: Cut, arrays: Mapping[str, Any]) -> bool:
        """Whether the chunk does not fit, so that none may follow. It raises if that will not do.

        A model from `export` takes a whole sequence of any length.
        """
        program, streaming, time = cut
        if self._has_ended:
            raise ValueError(
                f"the last chunk ended this stream, since chunks of this model need "
                f"{streaming.needs}. Give it such chunks, or start a new stream."
            )
        for name, axis in time:
            shape = np.shape(arrays.get(name, ()))
            if axis < len(shape) and not streaming.fits(shape[axis]):
                is_cut = program.streaming is not None
                if self._only_chunks or (is_cut and (program is self._chunks.own or self.states)):
                    raise streaming.misfit(name, shape[axis])
                return True
        return False

    def reset(self, rows: Any = None) -> None:
        """Start all rows again, or those listed while the others go on.

        They start as they did at first: from the states that `Model.stream` got, or from zeros.
        """
        if rows is None:
            self.states = {name: value.copy() for name, value in self._firsts.items()}
            return
        states, rings = self._carried, self._rings
        if self._states is not None:  # whoever has read them keeps them as they are
            self._states = {name: np.array(value) for name, value in self._states.items()}
            states, rings = self._states, None
        axes = self._chunks.row_axes
        if shared := [name for name in states if axes[name] is None]:
            raise ValueError(
                f"the model leaves open which axis of the state {shared[0]!r} holds the rows. "
                "Export it again, with None for the number of rows, or set `stream.states`."
            )
        rows = listed_rows(rows)
        plain = {name: x for name, x in states.items() if not (rings and name in rings.pasts)}
        for name in plain.keys() & self._firsts.keys():
            if self._firsts[name].shape != plain[name].shape:
                raise ValueError(f"the state {name!r} has changed its shape, so reset all rows.")
        for name, value in states.items():
            axis = axes[name] or 0
            try:
                picked = np.arange(value.shape[axis])[rows]
            except IndexError:
                raise IndexError(
                    f"reset takes some of the stream's {value.shape[axis]} rows, not {rows}"
                ) from None
            if name in plain:
                first = np.take(self._firsts[name], picked, axis) if name in self._firsts else 0
                value[_along(axis, picked)] = first
        if rings:
            rings.reset(picked, self._firsts)

    def flush(self) -> dict[str, np.ndarray]:
        """End the sequence, and return the outputs that `delay=True` still holds back."""
        raise ValueError("only a stream from model.stream(delay=True) has outputs to flush.")


def _along(axis: int, key: Any) -> Any:
    """The index that applies `key` to `axis`."""
    return (*[slice(None)] * axis, key)


def listed_rows(rows: Any) -> list[Any]:
    """One number of a row, or any collection of numbers or of flags, as a flat list."""
    return [*np.ravel(list(rows) if np.iterable(rows) else rows).tolist()]


def _checked_state(program: ModelProgram, name: str, value: Any) -> np.ndarray:
    shape, dtype = program.inputs[name]
    array = as_array(value, dtype, f"state {name!r}")
    if shape is not None and array.shape[1:] != shape[1:]:
        raise ValueError(f"state {name!r} must have shape {shape}, but got {array.shape}.")
    return array


class DelayedStream(Stream):
    """A stream whose outputs come `delay` steps late, so that the model may look that far ahead."""

    _only_chunks = True
    _head_start = 0  # how many steps the stream is older than its oldest row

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

    def _replace_states(self, states: dict[str, np.ndarray]) -> None:
        super()._replace_states(states)
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, np.ndarray] = {}
        self._head_start = 0

    def reset(self, rows: Any = None) -> None:
        age = self._age({})
        super().reset(rows)
        if rows is not None:
            self._head_start += age - self._age({})

    def __call__(self, /, **arrays: Any) -> dict[str, np.ndarray]:
        plan, age = self._plan, self._age(arrays)
        results = super().__call__(**arrays | dict.fromkeys(plan.ended, _GOES_ON))
        states = plan.cut.program.states
        self._inputs = {name: np.array(x) for name, x in arrays.items() if name not in states}
        if not plan.delay.filler:
            self._outputs = {name: results[name].copy() for name in plan.outputs}
        self._drop_zeros(results, age)
        return results

    def _steps(self, arrays: Mapping[str, Any]) -> list[int]:
        """The length of each row's sequence so far. To read `states` would copy the rings."""
        name, states = self._plan.delay.counter, self._states
        steps = arrays.get(name, (self._carried if states is None else states).get(name, 0))
        return [*np.ravel(steps).tolist()]

    def _age(self, arrays: Mapping[str, Any]) -> int:
        """The steps that the stream has taken before a call with `arrays`."""
        return max(self._steps(arrays), default=0) + self._head_start

    def _drop_zeros(self, results: dict[str, np.ndarray], age: int) -> None:
        """Cut off what precedes the sequence, in the `results` of a call at that `age`."""
        for name, late in self._plan.outputs.items():
            if late is not None and age * late.rate.numerator < late.lag * late.rate.denominator:
                start = int(late.lag - age * late.rate)
                results[name] = results[name][_along(late.axis, slice(start, None))]

    def flush(self) -> dict[str, np.ndarray]:
        """End the sequence, and return the rest of its outputs. The stream then starts again."""
        plan, specs, age = self._plan, self._chunks.own.outputs, self._age({})
        if not plan.fillers:
            raise ValueError("this model has no free time axis, so it has no outputs to flush.")
        if not self._inputs:
            if age or any(np.any(x) for name, x in self.states.items() if name not in self._firsts):
                raise ValueError("a stream that was given its states needs a chunk before a flush.")
            self.reset()
            return {
                name: np.zeros([n or 0 for n in y.shape or ()], y.dtype)
                for name, y in specs.items()
            }
        if any(0 < steps < plan.delay.least for steps in self._steps({})):
            raise ValueError(f"this model needs a sequence of at least {plan.delay.least} steps.")
        if plan.delay.filler:
            arrays = self._inputs | dict.fromkeys(plan.ended, ~_GOES_ON)
            for name, (axis, length) in plan.fillers.items():
                x = arrays[name]
                arrays[name] = np.zeros((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)
            results = self._run(self._chunks, arrays)
        else:
            feeds = self._chunks.own.states.items()
            results = {output: self.states[name] for name, output in feeds} | self._outputs
        for name, late in plan.outputs.items():
            if late is not None:
                results[name] = results[name][_along(late.axis, slice(late.rest))]
        self._drop_zeros(results, age)
        self.reset()
        return {name: results[name] for name in specs}
