"""One call of a decorated step: batch-major sequences, initial states, masks and resets."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from odin.graph.autodiff import HISTORY
from odin.graph.dtypes import FLOATS
from odin.graph.loops.state_gradients import state_gradients
from odin.graph.loops.tracing import State, as_tensors, float_dtype, per_row, trace
from odin.graph.ops.coerce import as_size, as_tensor
from odin.graph.primitives.elementwise import cast, require, select
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.movement import FLIP, broadcast, filled, narrow, reshape, swap
from odin.graph.primitives.reductions import SUM
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.nnet.core.arguments import with_dims
from odin.utils import nest

StepFunction = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class CallOptions:
    """The keywords of a decorated call."""

    backwards: bool = False
    n_steps: Any = None
    batch_size: Any = None
    repeat_states: bool | str | Sequence[str] = False
    mask: Any = None
    reset: Any = None
    reset_to: Any = None
    name: str | None = None
    until: Callable[..., Any] | None = None
    recompute: bool | int | None = None


class Histories(list[Any]):
    """One `(batch, time, ...)` history per state. `final` holds each after the last step run.

    `lengths` is the number of steps that each row ran, without its masked ones.
    """

    final: list[Any]
    lengths: Tensor
    _scan: Tensor | None
    _carries: list[Any]  # like `final`, with the position of each tensor among the scan's carries
    _flipped: bool

    def gradients(self, loss: Tensor) -> list[Any]:
        """For each state, `(batch, time, ...)`: the derivative of `loss` by it after each step.

        That is the whole derivative, through all later steps. It is None for a state that is no
        float, or that the step hands on untouched, and zero once `until` has ended the row.
        """
        found = [] if self._scan is None else state_gradients(loss, self._scan)

        def history(position: int) -> Tensor | None:
            stack = None if position < 0 else found[position]
            return None if stack is None else _batch_major(stack, self._flipped)

        return nest.map_leaves(history, self._carries)  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise TypeError(
                "a decorated step returns a list, with one history per state. "
                "Unpack it first, as in: h, = step(...)"
            )
        return super().__getitem__(index)


class Recurrence:
    """The sequences and states of one call, by name. A value of None stands for one not given."""

    def __init__(
        self, name: str, sequences: dict[str, Any], states: dict[str, Any], options: CallOptions
    ) -> None:
        self.name, self.sequences, self.states, self.options = name, sequences, states, options
        self.place = f"step {name!r}"
        self.floats = float_dtype([sequences, states])
        repeat = options.repeat_states
        repeat = [repeat] if isinstance(repeat, str) else repeat
        self.repeated = list(repeat) if isinstance(repeat, Collection) else bool(repeat)
        if isinstance(self.repeated, list):
            for key in self.repeated:
                if states.get(key) is None:
                    raise ValueError(
                        f"{self.place}: repeat_states names {key!r}, which is not a state with "
                        f"an initial value. The states are {', '.join(states)}."
                    )

    def once(self, run: StepFunction) -> Any:
        """Run the step a single time, and return what it returns."""
        for key in ("backwards", "n_steps", "mask", "reset", "reset_to", "until"):
            value = getattr(self.options, key)
            if value if key == "backwards" else value is not None:
                raise ValueError(f"{self.place}: {key} has no meaning with iterate=False")
        states = self.states
        if self.repeated:
            batch = self._batch(nest.flatten(self.sequences))
            states = {key: self._for_batch(key, value, batch) for key, value in states.items()}
        return run(self.sequences | states)

    def iterate(self, run: StepFunction) -> Histories:
        """Run the step over time."""
        options = self.options
        flags = {key: self._flags(key) for key in ("mask", "reset")}
        named = [*self.sequences.items(), *flags.items()]
        inputs = [(key, x) for key, value in named for x in nest.flatten(value)]
        for key, x in inputs:
            if x.ndim < 2:
                raise ValueError(
                    f"{self.place}: sequence {key!r} must be (batch, time, ...), but its shape "
                    f"is {x.shape}. Add a batch axis with {key}[None]."
                )
        batch = self._batch([x for _, x in inputs])
        length, series = self._time_major(inputs, batch)
        reset = None if flags["reset"] is None else series.pop()
        mask = None if flags["mask"] is None else series.pop()

        carried = {key: value for key, value in self.states.items() if value is not None}
        initial = {key: self._for_batch(key, value, batch) for key, value in carried.items()}
        restarts = self._restarts(initial, batch)
        states = [
            State(x, key, self._advice(key) if x.shape[0] not in (None, batch) else "")
            for key, value in initial.items()
            for x in nest.flatten(value)
        ]
        # Backwards, a segment is entered at the valid step that follows its successor's marker.
        delayed = reset is not None and options.backwards
        if delayed:
            states.append(State(filled(False, (batch,), "bool"), "reset"))
        collected: dict[str, Any] = {}

        def step(carries: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            if reset is not None:
                restart = carries[-1] if delayed else items[-1]
                carries = [
                    select(per_row(restart, x), broadcast(cast(start, x.dtype), x.dims), x)
                    for x, start in zip(carries, restarts, strict=False)
                ]
            current = nest.unflatten(self.sequences, items) | nest.unflatten(initial, carries)
            results = self._by_state(run(dict.fromkeys(self.states) | current), "returned")
            collected.update({key: results[key] for key in self.states if key not in initial})
            nexts = [x for key in initial for x in self._leaves(key, results[key], "returned")]
            outputs = [
                self._output(key, y, batch)
                for key, value in collected.items()
                for y in nest.flatten(value)
            ]
            ends = [] if options.until is None else [self._ends(results, batch)]
            return nexts + (items[-1:] if delayed else []), outputs + ends

        series += [] if reset is None else [reset]
        running = None if options.until is None else filled(True, (batch,), "bool")
        flipped = running is not None and bool(options.backwards)  # only a forward loop can stop
        if flipped:
            series = [FLIP(x, axis=0) for x in series]
            mask = None if mask is None else FLIP(mask, axis=0)
        last, stacked, limit, scan, changing = trace(
            step,
            states,
            series,
            length,
            name=self.name,
            reverse=bool(options.backwards) and not flipped,
            mask=mask,
            running=running,
            recompute=options.recompute,
        )
        for state, start, x in zip(states, restarts, last, strict=False):
            if start.dtype in FLOATS and x.dtype not in FLOATS:
                raise TypeError(
                    f"{self.place}: reset_to is {start.dtype} for state {state.label!r}, which is "
                    f"{x.dtype}. Give it the dtype of the state."
                )

        def arranged(values: list[Any]) -> list[Any]:
            found = nest.unflatten(initial, values)
            found |= nest.unflatten(collected, values[len(states) :])
            return [found[key] for key in self.states]

        histories = Histories(arranged([_batch_major(y, flipped) for y in stacked]))
        for history in nest.flatten(histories):
            history.tags[HISTORY] = True
        histories.final, histories.lengths = arranged(last), _lengths(length, batch, mask, limit)
        positions = [changing.index(i) if i in changing else -1 for i in range(len(states))]
        positions += range(len(changing), len(changing) + len(last) - len(states))
        histories._scan, histories._carries, histories._flipped = scan, arranged(positions), flipped
        return histories

    def _ends(self, results: dict[str, Any], batch: Dim) -> Tensor:
        """For each row, whether the step that gave `results` is its last."""
        if not callable(until := self.options.until):
            raise TypeError(f"{self.place}: until must be a function of its results, got {until!r}")
        ends = as_tensor(until(*results.values()))
        if ends.dtype != "bool" or ends.ndim > 1:
            raise TypeError(f"{self.place}: until must give one bool for each row, got {ends!r}")
        message = f"{self.place}: until gave {{}} flags for {{}} rows"
        checks = [Requirement(n, batch, True, message, (n, batch)) for n in ends.dims]
        return broadcast(require(ends, *checks), (batch,))

    def _flags(self, key: str) -> Tensor | None:
        if (value := getattr(self.options, key)) is None:
            return None
        flags = as_tensor(value)
        if flags.ndim != 2:
            raise ValueError(
                f"{self.place}: {key} must be (batch, time), with one flag per row and step, "
                f"but its shape is {flags.shape}. From lengths, make a mask with "
                "np.arange(time) < lengths[:, None]."
            )
        return cast(flags, "bool")

    def _size(self, key: str) -> Dim:
        try:
            size = as_size(getattr(self.options, key))
        except TypeError as error:
            raise TypeError(f"{self.place}, {key}: {error}") from None
        if isinstance(size, int) and size < 0:
            raise ValueError(f"{self.place}: {key} cannot be negative, got {size}")
        return size

    def _batch(self, sequences: Sequence[Tensor]) -> Dim:
        if self.options.batch_size is not None:
            return self._size("batch_size")
        states = [(key, x) for key, value in self.states.items() for x in nest.flatten(value)]
        with_batch = [x for key, x in states if not self._new_axis(key, x)]
        found = [x.dims[0] for x in sequences or with_batch if x.ndim]
        if not found:
            raise ValueError(
                f"{self.place} has no sequence to take the batch from: give batch_size"
            )
        return found[0] if sequences else next((size for size in found if size != 1), 1)

    def _time_major(self, inputs: list[tuple[str, Tensor]], batch: Dim) -> tuple[Dim, list[Tensor]]:
        """The number of steps, and the part of each sequence that they read, with time first."""
        n_steps = self.options.n_steps
        if not inputs and n_steps is None:
            raise ValueError(f"{self.place} has no sequence to take the length from: give n_steps")
        time = inputs[0][1].dims[1] if inputs else 0
        length = time if n_steps is None else self._size("n_steps")
        series = []
        for key, x in inputs:
            first = repr(inputs[0][0])
            sizer = first if self.options.batch_size is None else "batch_size"
            rows = f"{self.place}: {key!r} has {{}} rows, but {sizer} has {{}}"
            steps = (
                f"{self.place}: {key!r} has {{}} steps, but {first} has {{}}. Sequences and "
                "masks are (batch, time, ...) with one length: pad them to it."
            )
            enough = f"{self.place}: n_steps is {{}}, but {key!r} has only {{}} steps"
            checked = require(
                x,
                Requirement(x.dims[1], time, True, steps, (x.dims[1], time)),
                Requirement(x.dims[0], batch, True, rows, (x.dims[0], batch)),
                Requirement(length, time, False, enough, (length, time)),
            )
            if n_steps is not None:
                checked = narrow(checked, 1, time - length if self.options.backwards else 0, length)
            series.append(swap(checked, 0, 1))
        return length, series

    def _new_axis(self, key: str, x: Tensor) -> bool:
        if isinstance(self.repeated, list):
            return key in self.repeated
        return self.repeated and x.ndim <= 1 and None not in x.shape

    def _advice(self, key: str) -> str:
        if self.repeated is True:
            return (
                " repeat_states=True repeats a first axis only if it is declared with size 1; "
                f"repeat_states=[{key!r}] adds a batch axis to any shape."
            )
        return (
            " To start every row from the same value, pass repeat_states=True, "
            f"or repeat_states=[{key!r}] to give it a batch axis."
        )

    def _for_batch(self, key: str, value: Any, batch: Dim) -> Any:
        """A state with the batch on axis 0 of each of its tensors."""

        def fit(x: Tensor) -> Tensor:
            if self._new_axis(key, x):
                return broadcast(x, (batch, *x.dims))
            if x.ndim == 0:
                raise ValueError(
                    f"{self.place}: state {key!r} has no batch axis.{self._advice(key)}"
                )
            if self.repeated is not True or x.dims[0] != 1:
                message = (
                    f"{self.place}: state {key!r} has shape {{}}, but the batch has {{}} rows."
                    + self._advice(key)
                )
                x = with_dims(x, (batch, *x.dims[1:]), message, x.dims, batch)
            return broadcast(x, (batch, *x.dims[1:])) if x.dims[0] == 1 else x

        return nest.map_leaves(fit, value)

    def _restarts(self, initial: dict[str, Any], batch: Dim) -> list[Tensor]:
        """What each state restarts from, in a form that broadcasts to it."""
        reset_to = self.options.reset_to
        if reset_to is None:
            return nest.flatten(initial)
        if self.options.reset is None:
            raise ValueError(f"{self.place}: reset_to has no meaning without reset")
        given = self._by_state(reset_to, "got reset_to with", list(initial))
        restarts = []
        for key, value in initial.items():
            starts = self._leaves(key, value if given[key] is None else given[key], "resets to")
            for start, x in zip(starts, nest.flatten(value), strict=True):
                try:
                    restarts.append(broadcast(start, (batch, *x.dims[1:])))
                except ValueError:
                    raise ValueError(
                        f"{self.place}: reset_to has shape {start.shape} for state {key!r}, "
                        f"whose shape is {x.shape}"
                    ) from None
        return restarts

    def _by_state(self, values: Any, verb: str, fewer: Sequence[str] = ()) -> dict[str, Any]:
        """Name `values`, which holds one item per state (or per state in `fewer`)."""
        if isinstance(values, list | tuple):
            listed = list(values)
        else:
            listed = [] if values is None else [values]
        if not self.states:
            raise ValueError(f"{self.place} has no states: name its results in states=[...]")
        for names in (list(self.states), fewer):
            template = self.states[names[0]] if len(names) == 1 else None
            if isinstance(template, list | tuple) and _matches(template, values):
                return {names[0]: as_tensors(values, self.floats)}
            if names and len(listed) == len(names):
                return dict(zip(names, as_tensors(tuple(listed), self.floats), strict=True))
        raise ValueError(
            f"{self.place} {verb} {len(listed)} value(s), but it has {len(self.states)} state(s): "
            f"{list(self.states)}. There must be one value per state, in that order."
        )

    def _leaves(self, key: str, value: Any, verb: str) -> list[Tensor]:
        try:
            return nest.flatten_like(self.states[key], value)
        except ValueError as error:
            raise ValueError(
                f"{self.place} {verb} state {key!r} in another structure: {error}"
            ) from None

    def _output(self, key: str, y: Tensor, batch: Dim) -> Tensor:
        message = (
            f"{self.place} returned output {key!r} with shape {{}}, "
            "but an output has the batch on its first axis"
        )
        return with_dims(y, (batch, *y.dims[1:]), message, y.dims)


def _batch_major(stack: Tensor, flipped: bool) -> Tensor:
    return swap(FLIP(stack, axis=0) if flipped else stack, 0, 1)


def _lengths(length: Dim, batch: Dim, mask: Tensor | None, limit: Tensor | None) -> Tensor:
    if mask is None:
        return broadcast(size_tensor(length), (batch,)) if limit is None else limit
    ran = mask if limit is None else mask & (IOTA(size=length)[:, None] < limit)
    return reshape(SUM(cast(ran, "int64"), axes=(0,)), mask.dims[1:])


def _matches(template: Any, value: Any) -> bool:
    try:
        nest.flatten_like(template, value)
    except ValueError:
        return False
    return True
