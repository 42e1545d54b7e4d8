"""`rnn_decorator`: turn a step function into a loop over time, by the names of its arguments."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from odin.config.settings import suggest
from odin.graph import walk
from odin.graph.loops.closure import MadeBefore
from odin.graph.loops.tracing import as_tensors, float_dtype
from odin.graph.primitives.leaves import CONSTANT, VARIABLE
from odin.graph.tensor import Tensor, next_serial
from odin.nnet.loops.call import CallOptions, Recurrence
from odin.utils import nest

_OPTIONS = tuple(field.name for field in fields(CallOptions))
_CALL_KEYWORDS = ("iterate", *_OPTIONS)
_YIELDING = ("until", "recompute")  # a step that takes one of these names gets it as an argument


def rnn_decorator(
    step: Callable[..., Any] | None = None,
    *,
    sequences: str | Sequence[str] = (),
    states: str | Sequence[str] = (),
    strict: bool = False,
) -> Any:
    """Make a function or method that computes one step run over `(batch, time, ...)` sequences.

    Args:
        step: takes one element of each sequence and the states, and returns one value per state.
        sequences: the arguments that are fed step by step.
        states: the names of the results, in order. One with an initial value is fed back; one
            without is an output, and is only collected.
        strict: raise TypeError if the step closes over anything but variables and constants.

    Each name takes the call's argument, else the step's default, else that attribute of `self`.
    The call returns one `(batch, time, ...)` history per state, in a list whose `.final` holds
    their last values. It also takes the keywords `iterate`, `backwards`, `n_steps`,
    `batch_size`, `repeat_states`, `mask`, `reset`, `reset_to`, `until`, `recompute` and `name`.
    """
    if step is None:
        return functools.partial(rnn_decorator, sequences=sequences, states=states, strict=strict)
    if not callable(step):
        raise TypeError(
            f"rnn_decorator takes a step function, got {step!r}. "
            "Give the names by keyword: @rnn_decorator(sequences='x', states='h')."
        )
    decorated = _Decorated(step, _names(sequences, "sequences"), _names(states, "states"), strict)

    @functools.wraps(step)
    def call(*args: Any, **kwargs: Any) -> Any:
        return decorated.call(args, kwargs)

    return call


def _names(names: str | Sequence[str] | None, what: str) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else [] if names is None else names
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{what} must be a name or a list of names, got {names!r}")
    return tuple(listed)


class _Decorated:
    """A step function, and the way from a call's arguments to its own."""

    def __init__(
        self,
        function: Callable[..., Any],
        sequences: tuple[str, ...],
        states: tuple[str, ...],
        strict: bool,
    ) -> None:
        self.function, self.strict = function, strict
        self.sequences, self.states = sequences, states
        self.name = getattr(function, "__name__", type(function).__name__)
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self.named = {
            p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        self.places = [key for key, p in self.named.items() if p.kind is not p.KEYWORD_ONLY]
        self.defaults = {k: p.default for k, p in self.named.items() if p.default is not p.empty}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.own = {"mask", "reset"}.intersection(sequences)
        listed = sequences + states
        for name in listed:
            if listed.count(name) > 1:
                raise ValueError(f"step {self.name!r}: {name!r} is listed twice")
        for name in sequences:
            if name not in self.named and not self.takes_any:
                raise ValueError(
                    f"step {self.name!r} has no argument {name!r}, which is listed in sequences. "
                    f"Its arguments are {', '.join(self.named)}.{suggest(name, self.named)}"
                )
        for name in (*self.named, *listed):
            if name in _CALL_KEYWORDS and name not in (*self.own, *_YIELDING):
                way = "List it in sequences, or rename" if name in ("mask", "reset") else "Rename"
                raise ValueError(
                    f"step {self.name!r} has an argument {name!r}, which is a keyword of the "
                    f"decorated call. {way} it."
                )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        iterate = kwargs.pop("iterate", True)
        names = (*self.named, *self.sequences, *self.states)
        own = self.own.union(key for key in _YIELDING if key in names)
        given = {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs and key not in own}
        options = CallOptions(**given)
        name = self.name if options.name is None else options.name
        others, extra = self._bind(name, args, kwargs), args[len(self.places) :]
        owner = self._owner(args, others)

        if prepare := getattr(owner, "_prepare_step", None):
            self._build(prepare, owner, others, iterate)
        values = self._values(others, owner)
        for key in self.named:
            if key not in self.defaults:
                self._require(name, key, values, others)
        if options.repeat_states and all(values[key] is None for key in self.states):
            self._refuse_misspelt_state(name, others)
        others = {key: x for key, x in (self.defaults | others).items() if key not in values}

        def run(current: dict[str, Any]) -> Any:
            passed = {key: x for key, x in current.items() if key in self.named or self.takes_any}
            arguments = others | passed
            leading = [arguments.pop(key) for key in self.places]
            outer = MadeBefore(next_serial())
            result = self.function(*leading, *extra, **arguments)
            if self.strict:
                _refuse_captures(name, result, outer, nest.flatten([others, passed, extra]))
            return result

        recurrence = Recurrence(
            name,
            {key: values[key] for key in self.sequences},
            {key: values[key] for key in self.states},
            options,
        )
        return recurrence.iterate(run) if iterate else recurrence.once(run)

    def _owner(self, args: tuple[Any, ...], others: dict[str, Any]) -> Any:
        """The object whose method the step is, whatever its first parameter is called."""
        method = getattr(type(args[0]), self.name, None) if args else None
        if getattr(method, "__wrapped__", None) is self.function:
            return args[0]
        return getattr(self.function, "__self__", others.get("self", self.function))

    def _bind(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call by name, without those that go to the step's `*args`."""
        known = [*self.named, *self.states, *_CALL_KEYWORDS]
        for key in kwargs:
            if key not in known and not self.takes_any:
                raise TypeError(
                    f"step {name!r} has no argument {key!r}.{suggest(key, known)} "
                    f"It takes {', '.join(dict.fromkeys(known))}."
                )
        try:
            self.signature.bind_partial(
                *args, **{k: v for k, v in kwargs.items() if k in self.named}
            )
        except TypeError as error:
            raise TypeError(f"step {name!r}: {error}") from None
        return dict(zip(self.places, args, strict=False)) | kwargs

    def _values(self, given: dict[str, Any], owner: Any) -> dict[str, Any]:
        """Each sequence and state as a nest of tensors, or None if it has no value."""
        values = {key: self._look_up(key, given, owner) for key in self.sequences + self.states}
        floats = float_dtype(values) or float_dtype(given)
        for key, value in values.items():
            try:
                values[key] = as_tensors(value, floats)
            except (TypeError, ValueError) as error:
                raise type(error)(f"step {self.name!r}, argument {key!r}: {error}") from None
        return values

    def _look_up(self, key: str, given: dict[str, Any], owner: Any) -> Any:
        for value in (given.get(key), self.defaults.get(key)):
            if value is not None:
                return value
        value = getattr(owner, key, None)
        leaves = nest.flatten(value)
        return value if leaves and all(isinstance(x, Tensor | np.ndarray) for x in leaves) else None

    def _build(self, prepare: Any, owner: Any, given: dict[str, Any], iterate: bool) -> None:
        """Let a layer make its parameters first, since they may be its initial states."""
        for key, value in self._values(given, owner).items():
            for x in nest.flatten(value):
                over_time = iterate and key in self.sequences
                prepare(x.shape[:1] + x.shape[2:] if over_time else x.shape)
                return
        prepare(None)

    def _refuse_misspelt_state(self, name: str, given: dict[str, Any]) -> None:
        """With nothing to repeat, an output named like an argument was meant to be that state."""
        for state, key in itertools.product(self.states, given):
            alike = state.startswith(key) or key.startswith(state) or suggest(state, [key])
            if alike and state not in self.named and key not in self.sequences + self.states:
                raise ValueError(
                    f"step {name!r} has no state to repeat: {state!r} is not one of its "
                    f"arguments, so it is an output. Did you mean {key!r} in states?"
                )

    def _require(self, name: str, key: str, values: dict[str, Any], others: dict[str, Any]) -> None:
        if key in self.states and values[key] is None:
            raise ValueError(
                f"step {name!r} needs an initial value for its state {key!r}. "
                f"Pass one, such as {key}=K.zeros((units,)) with repeat_states=True."
            )
        if key in self.sequences and values[key] is None:
            raise ValueError(f"step {name!r} needs its sequence {key!r}, as (batch, time, ...)")
        if key not in values and key not in others:
            raise TypeError(
                f"step {name!r} needs its argument {key!r}. Pass it, and if it is a state, "
                f"add it to states, which lists {list(self.states)}."
            )


def _refuse_captures(name: str, result: Any, outer: MadeBefore, passed: Sequence[Any]) -> None:
    allowed = {x for x in passed if isinstance(x, Tensor)}
    for node in walk.toposort((y for y in nest.flatten(result) if isinstance(y, Tensor)), outer):
        if node in outer and node not in allowed and node.op is not VARIABLE:
            leaves = (x for x in walk.toposort([node]) if not x.inputs)
            if any(x.op is not CONSTANT for x in leaves):
                raise TypeError(
                    f"step {name!r} is strict, but closes over {node!r}. Pass it as an argument."
                )
