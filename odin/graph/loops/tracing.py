"""Trace a step into a loop. `scan` is the plain form; `rnn_decorator` builds on `trace` too."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from odin.graph import walk
from odin.graph.arrays import real_array
from odin.graph.context import inside_step
from odin.graph.dtypes import FLOATS, KINDS
from odin.graph.loops.closure import MadeBefore, close
from odin.graph.ops.coerce import as_size, as_tensor
from odin.graph.primitives.elementwise import AND, IDENTITY, MASK, WHERE, cast, require, select
from odin.graph.primitives.leaves import IOTA, argument, size_tensor
from odin.graph.primitives.movement import broadcast, filled, reshape, unbroadcast
from odin.graph.primitives.scan import Loop, run_loop
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor, next_serial
from odin.utils import nest

StepFunction = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
_NUMBER = "number"  # tags a state that starts as a Python int, such as 0, which may mean a float


@dataclass(frozen=True)
class State:
    """An initial value, with its name and any advice for an error about its shape."""

    value: Tensor
    label: str
    advice: str = ""


class Traced(NamedTuple):
    """The last values and the histories, each of the states and then of the outputs.

    `limit` is the time at which each row stopped, if it could. The carries of `scan` are the states
    at the positions `changing`, then the outputs.
    """

    last: list[Tensor]
    histories: list[Tensor]
    limit: Tensor | None
    scan: Tensor | None
    changing: list[int]


def trace(
    step: StepFunction,
    states: Sequence[State],
    sequences: Sequence[Tensor],
    length: Dim,
    *,
    name: str,
    reverse: bool,
    mask: Tensor | None = None,
    running: Tensor | None = None,
    recompute: Any = None,
) -> Traced:
    """Run `step(states, elements) -> (new states, outputs)` along axis 0 of `sequences`.

    `mask` is `(time, batch)`; with it, every state, element and output has the batch on axis 0.
    With `running`, which tells for each row or for all whether to start, the step gives one more
    output of that shape: whether it was the last. Such a loop cannot be in `reverse`.
    """
    if running is not None:
        step = _stopping(step)
        states = [
            *states,
            State(select(running, broadcast(size_tensor(length), running.dims), 0), "limit"),
        ]
        sequences = [*sequences, IOTA(size=length)]
    initial = [state.value for state in states]
    while True:
        outer = MadeBefore(next_serial())
        carries = [argument(x.dims, x.dtype) for x in initial]
        elements = [argument(x.dims[1:], x.dtype) for x in sequences]
        with inside_step(name), _advising(name, states):
            nexts, outputs = step(carries, elements)
        # A state that is handed on untouched, such as a memory to attend to, is only an input.
        fixed = {old: x for old, new, x in zip(carries, nexts, initial, strict=True) if new is old}
        nexts = [_fitted(name, *triple) for triple in zip(states, carries, nexts, strict=True)]
        if all(new.dtype == old.dtype for new, old in zip(nexts, carries, strict=True)):
            break
        initial = [cast(x, new.dtype) for x, new in zip(initial, nexts, strict=True)]

    changing = [i for i, x in enumerate(carries) if x not in fixed]
    last, histories = list(initial), [broadcast(x, (length, *x.dims)) for x in initial]
    if fixed:
        known = {x: x for x in walk.toposort(nexts + outputs, outer) if x in outer} | fixed
        nexts, outputs = (walk.transform(part, known=known) for part in (nexts, outputs))
        carries, nexts, initial = ([x[i] for i in changing] for x in (carries, nexts, initial))

    # The last value of an output is a state that the step never reads.
    carries += [argument(y.dims, y.dtype) for y in outputs]
    initial += [filled(0, y.dims, y.dtype) for y in outputs]
    masks = [] if mask is None else [mask]
    flags = [argument(x.dims[1:], "bool") for x in masks]
    limit = None if running is None else carries[len(changing) - 1]
    loop = Loop(
        *(tuple(carries), (*elements, *flags), (), (*nexts, *outputs), tuple(outputs)),
        reverse=reverse,
        name=name,
        limit=limit,
        recompute=_checked_interval(name, recompute),
    )
    loop, inputs = close(loop, [*initial, *sequences, *masks], length, outer)
    if limit is not None and limit.ndim:
        flags.append(elements[-1] < limit)
    if flags:
        loop = _masked(loop, functools.reduce(AND, flags))
    loop = replace(loop, outputs=loop.nexts[: len(changing)] + loop.outputs)
    finals, stacks, _ = run_loop(loop, inputs, length)
    for i, final, stack in zip(changing, finals, stacks, strict=False):
        last[i], histories[i] = final, stack
    ran = None
    if running is not None:  # once its loop has stopped, a state stays as it was
        ran, _ = last.pop(), histories.pop()
        for i in changing[:-1]:
            histories[i] = select(
                before(ran, histories[i]), histories[i], broadcast(last[i], histories[i].dims)
            )
    count = len(changing)
    return Traced(
        last + finals[count:],
        histories + stacks[count:],
        ran,
        stacks[0].inputs[0] if stacks else None,
        changing,
    )


def _masked(loop: Loop, flags: Tensor) -> Loop:
    """`loop`, whose rows keep their states and give zeros where `flags` is false."""
    mask = IDENTITY(flags, kind=MASK)
    pairs = zip(loop.nexts, loop.carries, strict=True)
    return replace(
        loop,
        nexts=tuple(select(per_row(mask, new), new, old) for new, old in pairs),
        outputs=tuple(select(per_row(mask, y), y, 0) for y in loop.outputs),
    )


def mask_applied_by(node: Tensor) -> Tensor | None:
    """The flags, if `node` is one of the `where`s that end a masked step."""
    flags = node.inputs[0] if node.op is WHERE else node
    while flags.op.view:
        (flags,) = flags.inputs
    return flags.inputs[0] if node.op is WHERE and flags.attrs.get("kind") == MASK else None


def per_row(flags: Tensor, like: Tensor) -> Tensor:
    """One flag for each row, spread over the shape of `like`, whose axis 0 is the batch."""
    dims = () if flags.dims == (1,) else (*flags.dims, *[1] * (like.ndim - 1))
    return broadcast(reshape(flags, dims), like.dims)


def before(limit: Tensor, stack: Tensor) -> Tensor:
    """For each element of `stack`, whether its time is below the `limit` of its row."""
    times = reshape(IOTA(size=stack.dims[0]), (stack.dims[0], *[1] * (stack.ndim - 1)))
    return broadcast(
        times < reshape(limit, (*limit.dims, *[1] * (stack.ndim - 1 - limit.ndim))), stack.dims
    )


def _stopping(step: StepFunction) -> StepFunction:
    """`step` with a limit for its last state and the time for its last element."""

    def limited(states: list[Tensor], elements: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nexts, (*outputs, is_last) = step(states[:-1], elements[:-1])
        limit = states[-1]
        return [*nexts, select(is_last, broadcast(elements[-1] + 1, limit.dims), limit)], outputs

    return limited


def _checked_interval(name: str, recompute: Any) -> bool | int | None:
    if recompute is None or isinstance(recompute, bool | np.bool_):
        return recompute if recompute is None else bool(recompute)
    if not isinstance(recompute, int | np.integer) or recompute < 1:
        raise ValueError(
            f"step {name!r}: recompute must be True, False, None or a number of steps, 1 or more; "
            f"got {recompute!r}"
        )
    return int(recompute)


@contextlib.contextmanager
def _advising(name: str, states: Sequence[State]) -> Iterator[None]:
    """Blame a mismatch of shapes inside the step on a state that has advice, if one does."""
    try:
        yield
    except ValueError as error:
        suspect = next((state for state in states if state.advice), None)
        if suspect is None or type(error) is not ValueError:
            raise
        raise ValueError(
            f"{str(error).rstrip('.')}. In step {name!r}, state {suspect.label!r} has shape "
            f"{suspect.value.shape}.{suspect.advice}"
        ) from error


def _fitted(name: str, state: State, old: Tensor, new: Tensor) -> Tensor:
    """`new` as the next value of a state. Its dtype differs only if the state must widen to it."""
    place = f"step {name!r} returned state {state.label!r}"
    was_number = old.dtype not in FLOATS and _NUMBER in unbroadcast(state.value).tags
    widens = new.dtype == FLOATS[-1] or (was_number and new.dtype in FLOATS)
    if KINDS[new.dtype] != KINDS[old.dtype] and not (widens and was_number):
        raise TypeError(
            f"{place} as {new.dtype}, but it started as {old.dtype}. A state keeps its kind of "
            f"dtype: start it as {new.dtype}, or use K.cast."
        )
    message = (
        f"{place} with shape {{}}, but it started as {{}}. "
        f"A state keeps its shape from step to step.{state.advice}"
    )
    pairs = [(new.ndim, old.ndim), *zip(new.dims, old.dims, strict=False)]
    new = require(new, *[Requirement(a, b, True, message, (new.dims, old.dims)) for a, b in pairs])
    return new if widens else cast(new, old.dtype)


def float_dtype(values: Any) -> str | None:
    """The dtype for arrays that go with the tensors in `values`, none of which they may widen."""
    dtypes = {x.dtype for x in nest.flatten(values) if isinstance(x, Tensor)}
    return min(dtypes.intersection(FLOATS), default=None)


def as_tensors(value: Any, floats: str | None = None) -> Any:
    """A nest with a tensor for each array or number. A list of plain numbers is one array.

    Arrays of floats get the dtype `floats`, by default `floatx`.
    """
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, dict):
        return {key: as_tensors(item, floats) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _is_array(value):
        items = [as_tensors(item, floats) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    array = real_array(value, "the value")
    tensor = as_tensor(array, floats if array.dtype.kind == "f" else None)
    if type(value) is int:
        tensor.tags[_NUMBER] = True
    return tensor


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_array, value))
    return isinstance(value, int | float)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    *,
    recompute: bool | int | None = None,
) -> tuple[Any, Any]:
    """Run `fn(carry, x) -> (carry, y)` along axis 0 of `xs`, and return `(carry, ys)`.

    `init`, `xs` and `y` are tensors or nested tuples, lists or dicts of them. `ys` is stacked on
    axis 0 in input order, with `reverse` too. Without `xs`, `length` gives the number of steps.
    `recompute` keeps states only so many steps apart for the gradient; True chooses the number.
    """
    name = getattr(fn, "__name__", "scan")
    floats = float_dtype([init, xs])
    init, xs = as_tensors(init, floats), as_tensors(xs, floats)
    sequences = nest.flatten(xs)
    if any(x.ndim == 0 for x in sequences):
        raise ValueError(f"scan of {name!r}: xs needs an axis to run along, but holds a scalar")
    if length is None and not sequences:
        raise ValueError(f"scan of {name!r} needs xs or length")
    steps = sequences[0].dims[0] if length is None else as_size(length)
    if isinstance(steps, int) and steps < 0:
        raise ValueError(f"scan of {name!r}: length cannot be negative, got {steps}")
    message = f"scan of {name!r}: the lengths {{}} and {{}} differ; xs and length must agree"
    sequences = [
        require(x, Requirement(steps, x.dims[0], True, message, (steps, x.dims[0])))
        for x in sequences
    ]
    ys = None

    def step(carries: list[Tensor], elements: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal ys
        result = fn(nest.unflatten(init, carries), nest.unflatten(xs, elements))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"step {name!r} must return (carry, y), got {nest.describe(result)}")
        carry, ys = as_tensors(tuple(result), floats)
        try:
            return nest.flatten_like(init, carry), nest.flatten(ys)
        except ValueError as error:
            raise ValueError(f"step {name!r} changed the structure of its carry: {error}") from None

    states = [State(x, "carry") for x in nest.flatten(init)]
    last, stacked, *_ = trace(
        step, states, sequences, steps, name=name, reverse=bool(reverse), recompute=recompute
    )
    return nest.unflatten(init, last), nest.unflatten(ys, stacked[len(states) :])
