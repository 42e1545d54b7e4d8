"""Another library's `while`, as a loop of the graph.

Such a loop carries counters, reads `x[t]` and appends to lists. The graph's has a length, sequences
and outputs. So the step is translated on a guess of what each carried value is, and again on a
better one, until its results bear the guess out.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from odin import backend as K
from odin.frontends.core.folding import (
    arithmetic,
    checkpoint,
    counts_steps,
    folded,
    known,
    known_by_step,
    step_counter,
)
from odin.frontends.core.lists import TensorList, Value
from odin.frontends.core.report import refuse_unless
from odin.graph import sizes, walk
from odin.graph.context import holding
from odin.graph.dtypes import INTEGERS
from odin.graph.loops.closure import MadeBefore, close
from odin.graph.ops.gathering import place
from odin.graph.ops.slicing import steps_within
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.leaves import ARGUMENT, IOTA, NOISE, argument, size_tensor
from odin.graph.primitives.movement import narrow, reshape, transpose
from odin.graph.primitives.scan import Loop, run_loop
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor, next_serial

_ENDLESS = 2**31 - 1  # libraries write this, or more, for no limit
_MOST_NESTED = 8  # each level multiplies the number of translations


class StepResult(NamedTuple):
    """The values for the next step, those to keep from this one, and whether another follows."""

    carried: Sequence[Value]
    outputs: Sequence[Tensor]
    goes_on: Tensor


class ShortStack(NamedTuple):
    """An output of a loop that values may stop: the first `length` entries of `padded`."""

    padded: Tensor
    length: Tensor

    def at(self, indices: Tensor) -> Tensor:
        """Its entries at `indices`. Only such a reading has a shape that follows from sizes."""
        positions = K.where(indices < 0, indices + self.length, indices)
        is_valid = (positions >= 0) & (positions < self.length)
        return take(self.padded, K.where(is_valid, positions, size_tensor(self.padded.dims[0])), 0)


Step = Callable[[Tensor, list[Value]], StepResult]


class _Trial:
    """One translation of a step.

    Attributes:
        rates: for each position whose value is guessed, what a step adds to it. With 0 it stays.
        length: the guess of the number of steps. None if values decide it.
        sequences: what `take` has read at each step, by the argument that stands for it.
    """

    def __init__(
        self,
        step: Step,
        initial: Sequence[Value],
        most: Dim | None,
        rates: dict[int, Dim],
        length: Dim | None,
    ) -> None:
        self.initial, self.most, self.rates, self.length = initial, most, rates, length
        self.outer = MadeBefore(next_serial())
        self.counter, self.symbol = step_counter()
        self.time = sizes.of_atom(self.symbol)
        if most is not None:
            arithmetic().note_nonnegative(most - 1 - self.time)
        self.sequences: dict[Tensor, Tensor] = {}
        self.carried = [self._carried(i, x) for i, x in enumerate(initial)]
        with holding(_open, (*_open.get(), self)):
            self.result = step(self.counter, list(self.carried))
        if len(self.result.carried) != len(initial):
            raise ValueError(f"a loop carries {len(initial)} values, but its step gives others")

    def _carried(self, i: int, x: Value) -> Value:
        if i in self.rates:
            return _after(x, self.rates[i], self.counter)
        return argument(x.dims, x.dtype) if isinstance(x, Tensor) else TensorList(head=object())

    def rate(self, i: int) -> Dim | None:
        """What the step adds to the value at position `i`, if that is one size for all steps."""
        old, new = self.carried[i], self.result.carried[i]
        if new is old:
            return 0
        if not (_is_integer(old) and _is_integer(new)) or _type(old) != _type(new):
            return None
        added = known(K.subtract(new, old))
        rates = set() if added is None else set(added.ravel().tolist())
        return rates.pop() if len(rates) == 1 else None

    def bounds(self, flag: Tensor) -> list[Dim | None]:
        """For each part of the `flag` that step `t` gives, the `n` in `t + 1 < n`, or None."""
        found: list[Dim | None] = []
        is_part = (e.AND, e.IDENTITY)
        nodes = walk.toposort([flag], self.outer)
        ends = {x for x in nodes if x in self.outer or not (x.op in is_part or x.op.view)}
        for x in walk.toposort([flag], ends):
            value = known(x) if x in ends else None
            if x in ends and not (value is not None and value.dtype == bool and value.all()):
                found.append(self._bound(x))
        return found

    def _bound(self, flag: Tensor) -> Dim | None:
        if _position(flag) == 0:  # as `t + 1 < 1` is folded to
            return 1
        if flag.op not in (e.LESS, e.LESS_EQUAL):
            return None
        low, high = flag.inputs
        gap = K.ceil(high - low) if flag.op is e.LESS else K.floor(high - low) + 1
        left = _position(K.cast(gap, "int64"))
        if left is None:
            return None
        first = sizes.substitute(left, {self.symbol: 0})
        rate = first - sizes.substitute(left, {self.symbol: 1})
        if not isinstance(rate, int) or rate < 1 or left != first - rate * self.time:
            return None
        return None if counts_steps(first) else steps_within(first + rate, rate)

    def steps(self, running: Tensor) -> Dim | None:
        """The number of steps, if it follows from sizes."""
        starts: Any = _position(running)
        if starts == 0:
            return 0
        bounds: list[Any] = self.bounds(self.result.goes_on)
        if starts is None or counts_steps(starts) or any(n is None for n in bounds):
            return None
        algebra = arithmetic()
        limit = [] if self.most is None else [self.most]
        bounds = [n for n in dict.fromkeys(bounds) if not _is_endless(n)]
        bounds = [n for n in bounds if not any(algebra.is_nonnegative(n - m) for m in limit)]
        if not bounds + limit:
            return None
        # A loop whose first test is like the later ones may take no step. Others take at least one.
        tests = [sizes.product(algebra.less(0, n) for n in ns) for ns in (bounds, bounds + limit)]
        counts = [algebra.maximum(n, 0 if starts in tests else 1) for n in bounds]
        count = functools.reduce(algebra.minimum, counts + limit)
        return count if starts in tests else count * starts

    def element(self, x: Tensor, position: Dim, axis: int) -> Tensor | None:
        """The entry of `axis` at `position`, if the steps walk along that axis and stay on it."""
        if self.length is None:
            return None
        t, size = self.time, x.dims[axis]
        is_backward = counts_steps(position - t)
        start = size - 1 - position - t if is_backward else position - t
        stays = sizes.is_nonnegative(start) and sizes.is_nonnegative(size - start - self.length)
        # Two free sizes may be equal under other names, which the call then checks.
        may_stay = start == 0 and not is_backward and not isinstance(size - self.length, int)
        if counts_steps(start) or not (stays or may_stay):
            return None
        made = (y for y in walk.toposort([x], self.outer) if y not in self.outer)
        if any(y.op in (ARGUMENT, NOISE) for y in made):
            return None
        rows = transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)])
        element = argument(rows.dims[1:], x.dtype)
        rows = K.flip(rows, 0) if is_backward else rows
        self.sequences[element] = narrow(rows, 0, start, self.length)
        return element


_open: ContextVar[tuple[_Trial, ...]] = ContextVar("loops", default=())


def _is_integer(x: Value) -> bool:
    return isinstance(x, Tensor) and x.dtype in INTEGERS


def _is_endless(count: Dim | None) -> bool:
    return isinstance(count, int) and count >= _ENDLESS


def _type(x: Value) -> Any:
    return (x.dims, x.dtype) if isinstance(x, Tensor) else None


def _position(x: Tensor) -> Dim | None:
    """The one integer or flag in `x`, as a size that may depend on the step."""
    value = known_by_step(x) if sizes.product(x.dims) == 1 else None
    return None if value is None else value.item() + 0


def _after(x: Value, rate: Dim, steps: Tensor) -> Value:
    if isinstance(x, TensorList) or rate == 0:
        return x
    return folded(x + e.cast(steps if rate == 1 else steps * size_tensor(rate), x.dtype))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`K.take`, with `axis` counted from zero. In a `loop`, `x[t]` becomes one of its sequences."""
    position = _position(indices) if _is_integer(indices) else None
    if position is not None and not counts_steps(position):
        picked = x[(slice(None),) * axis + (position,)]
        return reshape(picked, x.dims[:axis] + indices.dims + x.dims[axis + 1 :])
    for trial in _open.get():
        element = None if position is None else trial.element(x, position, axis)
        if element is not None:
            return place(reshape(element, indices.dims + element.dims), indices.ndim, axis)
    taken: Tensor = K.take(x, indices, axis)
    return taken


def loop(
    step: Step, initial: Sequence[Value], running: Tensor, most: Dim | None, name: str
) -> tuple[list[Value], list[Any]]:
    """Repeat `step(t, carried)` while it goes on, if `running` is true, and at most `most` times.

    Returns the last carried values, and each output along a new axis 0. If values decide the
    number of steps, outputs need `most` and are `ShortStack`s, and it cannot append to lists.
    `step` is called a few times.
    """
    refuse_unless(len(_open.get()) < _MOST_NESTED, f"over {_MOST_NESTED} loops are in each other")
    most = None if most is None or _is_endless(most) else arithmetic().maximum(most, 0)
    rates: dict[int, Dim] = {}
    for i, x in enumerate(initial):
        if isinstance(x, TensorList):
            rates[i] = 0
        elif _is_integer(x) and x.ndim <= 1 and known(x) is not None:
            rates[i] = 1 if sizes.product(x.dims) == 1 else 0
    revised: set[int] = set()
    forget = checkpoint()

    def tried(rates: dict[int, Dim], length: Dim | None) -> _Trial:
        forget()
        return _Trial(step, initial, most, rates, length)

    trial = tried(rates, most)
    while True:
        found = {i: trial.rate(i) for i in range(len(initial))}
        wrong = {i for i, rate in trial.rates.items() if found[i] != rate}
        rates = {i: rate for i, rate in trial.rates.items() if i not in wrong}
        better = {i: n for i, n in found.items() if n is not None and i not in {*rates, *revised}}
        revised |= better.keys()
        if not wrong and not better:
            break
        trial = tried(rates | better, trial.steps(running))
    length = trial.steps(running)
    if length != trial.length:
        trial = tried(rates, length)
    _check_types(trial)
    if length is not None:
        return _counted(trial, length, name)
    appends = any(isinstance(x, TensorList) and i not in rates for i, x in enumerate(initial))
    refuse_unless(
        not appends and not (trial.result.outputs and most is None),
        "it keeps something from each step, so their number must follow from constants and shapes",
    )
    if trial.result.outputs and most is not None:
        return _counted(tried(rates, most), most, name, running)
    return _open_ended(trial, running, name), []


def _check_types(trial: _Trial) -> None:
    for old, new in zip(trial.carried, trial.result.carried, strict=True):
        if isinstance(old, TensorList) and isinstance(new, TensorList):
            refuse_unless(new.head is old.head, "a loop can change a list only by appending")
            continue
        if isinstance(old, TensorList) or isinstance(new, TensorList):
            raise TypeError("a value that a loop carries is a list at only some steps")
        growth = [m - n for m, n in zip(new.dims, old.dims, strict=False)]
        refuse_unless(
            old.ndim == new.ndim and not any(isinstance(n, int) and n for n in growth),
            f"a value that it carries changes its shape, from {old.shape} to {new.shape}",
        )


def _states(trial: _Trial) -> dict[int, tuple[Any, Any, Any]]:
    """For the position of each true state: its first value, its argument and its next value."""
    columns = zip(trial.initial, trial.carried, trial.result.carried, strict=True)
    changing = ((i, values) for i, values in enumerate(columns) if i not in trial.rates)
    return {i: values for i, values in changing if isinstance(values[0], Tensor)}


def _last_values(trial: _Trial, steps: Tensor, finals: Sequence[Tensor]) -> list[Value]:
    """What is carried after so many `steps`, given the last value of each of the `_states`."""
    last = [_after(x, trial.rates.get(i, 0), steps) for i, x in enumerate(trial.initial)]
    for i, final in zip(_states(trial), finals, strict=True):
        last[i] = final
    return last


def _counted(
    trial: _Trial, length: Dim, name: str, running: Tensor | None = None
) -> tuple[list[Value], list[Any]]:
    """A loop of `length` steps. With the flag `running`, values may stop it before that."""
    states, limit = _states(trial), None
    if running is not None:
        limit = argument((), "int64")
        lowered = K.where(reshape(trial.result.goes_on, ()), limit, trial.counter + 1)
        states[-1] = K.where(reshape(running, ()), size_tensor(length), 0), limit, lowered
    appended = {
        i: TensorList(x.stacks).stacked()
        for i, x in enumerate(trial.result.carried)
        if isinstance(x, TensorList) and i not in trial.rates and x.stacks
    }
    nexts = tuple(new for _, _, new in states.values())
    outputs = [K.squeeze(x, 0) if x.dims[0] == 1 else x for x in appended.values()]
    outputs += trial.result.outputs
    read = set(walk.toposort([*nexts, *outputs], trial.outer))
    offered = {trial.counter: IOTA(size=length), **trial.sequences}
    sequences = {element: x for element, x in offered.items() if element in read}
    carries = tuple(old for _, old, _ in states.values())
    body = Loop(carries, tuple(sequences), (), nexts, tuple(outputs), name=name, limit=limit)
    inputs = [*(first for first, _, _ in states.values()), *sequences.values()]
    finals, stacks, _ = run_loop(*close(body, inputs, length, trial.outer), length)

    if limit is not None:
        *finals, steps = finals
        return _last_values(trial, steps, finals), [ShortStack(y, steps) for y in stacks]
    last = _last_values(trial, size_tensor(length), finals)
    for (i, tail), stack in zip(appended.items(), stacks, strict=False):
        head = last[i]
        assert isinstance(head, TensorList)
        last[i] = head.extended(reshape(stack, (length * tail.dims[0], *tail.dims[1:])))
    return last, stacks[len(appended) :]


def _open_ended(trial: _Trial, running: Tensor, name: str) -> list[Value]:
    states = _states(trial)
    arguments = [trial.counter, *(old for _, old, _ in states.values())]
    results = [reshape(trial.result.goes_on, ()), *(new for _, _, new in states.values())]
    outer = {x: x for x in walk.toposort(results, trial.outer) if x in trial.outer}
    refuse_unless(
        not any(x.op is NOISE and x not in outer for x in walk.toposort(results, trial.outer)),
        "it draws random numbers, so the number of its steps must follow from constants and shapes",
    )

    def body(values: list[Tensor]) -> list[Tensor]:
        _, count, *_ = values
        given = outer | dict(zip(arguments, values[1:], strict=True))
        goes_on, *nexts = walk.transform(results, known=given)
        return [goes_on, count + 1, *nexts]

    body.__name__ = name
    start = [reshape(running, ()), size_tensor(0), *(first for first, _, _ in states.values())]
    limit = 2**40 if trial.most is None else trial.most
    _, count, *finals = K.while_loop(lambda values: values[0], body, start, limit)
    return _last_values(trial, count, finals)
