"""Build the graph of a recorded module. The passes through each Python loop become one loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from odin import backend as K
from odin.frontends.core import loops
from odin.frontends.core.branches import branch
from odin.frontends.core.folding import counts_steps, known
from odin.frontends.torch.importing import buffers
from odin.frontends.torch.importing.buffers import Buffer, Row
from odin.frontends.torch.importing.passes import AnyStep, PythonLoop, aligned, made_by, same_line
from odin.frontends.torch.places import as_text
from odin.frontends.torch.program import Ref, Step
from odin.frontends.torch.replay import Failure, Replay
from odin.graph import sizes
from odin.graph.ops.coerce import as_tensor
from odin.graph.ops.tiling import extend
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Dims, Size
from odin.graph.tensor import Tensor
from odin.utils import nest

ASSERTED = "asserted"  # the name of a step that says what the truth of a tensor must be
_SIZE_FUNCTIONS = {"floordiv": K.floor_divide, "max": K.maximum, "min": K.minimum}


def _by_step(x: Any) -> bool:
    return isinstance(x, Size) and counts_steps(x)


def stepwise(step: Step, dims: Dims) -> Step:
    """`step`, with an op of its own if it picks elements by the number of a loop's step.

    So too if it slices one element out of a free axis. Its first argument has these `dims`.
    """
    if step.name == "select" and _by_step(step.args[2]):
        return step._replace(name="at_step")
    if step.name != "slice" or len(step.args) < 4 or step.args[4:] not in ((), (1,)):
        return step
    x, dim, start, end = step.args[:4]
    start = start or 0
    length = (dims[dim] if buffers.is_endless(end) else end) - start
    is_single = length == 1 and isinstance(dims[dim], Size) and end != 0
    if is_single or (_by_step(start) and isinstance(length, int)):
        return step._replace(name="window", args=(x, dim, start, length))
    return step


def _at_step(x: Any, dim: int, position: Any) -> Any:
    return nest.map_leaves(lambda y: loops.take(y, as_tensor(position), dim % y.ndim), x)


class ModuleReplay(Replay):
    """A replay that knows the ops of `stepwise`. The index of a loop has a value, as a slot has."""

    later_step: Tensor | None = None  # the index, if the results for the first step are not used

    def get(self, x: Any) -> Any:
        """An argument of a step."""
        if not _by_step(x):
            return super().get(x)
        terms = []
        for monomial, coefficient in x.terms.items():
            factors = [self._atom(atom) for atom, power in monomial for _ in range(power)]
            terms.append(functools.reduce(K.multiply, factors, size_tensor(coefficient)))
        return functools.reduce(K.add, terms)

    def _atom(self, atom: sizes.Atom) -> Any:
        if isinstance(atom, sizes.SizeFunction):
            operands = [as_tensor(self.get(size)) for size in (atom.left, atom.right)]
            return _SIZE_FUNCTIONS[atom.function](*operands)
        return self._values[atom] if atom in self._values else size_tensor(sizes.of_atom(atom))

    def _step(self, step: Step) -> None:
        if step.name == ASSERTED:
            flag, outcome = self.get(step.args)
            failed = K.not_equal(K.cast(flag, "bool"), outcome)
            self.failures.append(Failure(failed, ValueError, f"a check fails, at {step.place}"))
        super()._step(step)

    def _rule(self, name: str, is_complex: bool) -> Callable[..., Any]:
        own: dict[str, Callable[..., Any]] = {"at_step": self._element, "window": self._window}
        return own.get(name) or super()._rule(name, is_complex)

    def _element(self, x: Any, dim: int, position: Tensor) -> Any:
        """`x[t - 1]` gets zeros for the step that does not count, so that a stream can follow."""
        if self.later_step is not None and known(position - self.later_step) == -1:
            x = nest.map_leaves(lambda y: extend(y, dim % y.ndim, 1, 0, (0, 0)), x)
            position = position + 1
        return _at_step(x, dim, position)

    def _window(self, x: Any, dim: int, start: Any, length: int) -> Any:
        """Where a slice would be cut short, the indices are out of range."""
        if length == 1:
            return self._element(x, dim, as_tensor(start)[None])
        start = K.where(start < 0, size_tensor(x.dims[dim]), start)
        return _at_step(x, dim, start + K.arange(length))

    def has(self, slot: int) -> bool:
        """Whether `slot` has been made."""
        return slot in self._values or slot in self._views

    def base(self, slot: int) -> int:
        """The slot that `slot` is a view of, or itself."""
        return self.base(self._views[slot][0]) if slot in self._views else slot

    def value(self, slot: Any) -> Any:
        """What `slot` holds now."""
        return self.tensor(Ref(slot, True))

    def build(self, steps: Sequence[AnyStep], python_loops: Sequence[PythonLoop]) -> None:
        """Apply all `steps` of a recording."""
        done = 0
        for loop in python_loops:
            self.run(steps[done : loop.starts[0]])
            try:
                _RolledLoop(self, loop, steps).run()
            except NotImplementedError as error:
                raise NotImplementedError(
                    f"the loop at {loop.place} cannot be translated: {error}. What goes from step "
                    "to step must keep its shape: collect outputs in a list, and stack that."
                ) from error
            done = loop.starts[-1]
        self.run(steps[done:])


class _RolledLoop:
    """One Python loop, after all that `outer` holds.

    Its step is the second pass. If the first does something else, the step holds both, and chooses.
    Its states have the slots that the second pass reads them from.
    """

    def __init__(self, outer: ModuleReplay, loop: PythonLoop, steps: Sequence[AnyStep]) -> None:
        self.outer, self.loop = outer, loop
        self.first, self.second = loop.steps(steps, 0), loop.steps(steps, 1)
        found = aligned(self.first, self.second, loop.later)
        if found and any(found[0][b] != a for a, b in loop.histories.values()):
            found = None
        self.is_uniform = found is not None
        self.earlier, used_at = found or ({}, {})
        self.of_first, of_second = made_by(self.first), made_by(self.second)
        self.read = [slot for slot in loop.later if slot not in of_second]
        self.initial = self._entry_values(used_at)
        if not self.is_uniform:
            self.first = list(map(self._at_first_step, self.first))

        self.replaced = [x for x in self.read if loop.later[x] != x or x in self.of_first]
        both = self.second if self.is_uniform else [*self.first, *self.second]
        targets = buffers.written(both) - of_second - self.of_first - set(self.replaced)
        self.changed = sorted({outer.base(slot) for slot in targets})
        self.buffers = self._buffers(both)
        self.states: list[Any] = [x for x in self.replaced + self.changed if x not in self.buffers]
        for buffer in self.buffers.values():
            self.states += [buffer.behind(n) for n in range(1, buffer.lag + 1)]
        # What is kept from a step, by its slots in the first pass and in the second.
        self.kept: list[tuple[Any, Any]] = list(loop.histories.values())
        self.kept += [(x.row, x.row) for x in self.buffers.values()]
        self.lasts = {slot: self._before_last(slot) for slot in sorted(loop.lasts)}

    def _at_first_step(self, step: AnyStep) -> AnyStep:
        """In the first pass `x[0]` is `x[t]`, which a stream can follow."""
        if not (isinstance(step, Step) and step.name == "select" and step.args[2] == 0):
            return step
        x, dim, _ = step.args
        if self.ahead.value(x.slot).dims[dim] != self.loop.count:
            return step
        return step._replace(name="at_step", args=(x, dim, sizes.of_atom(self.loop.index)))

    def _entry_values(self, used_at: dict[int, int]) -> dict[int, Any]:
        """Run the first pass before the loop. Returns what the step starts from there."""
        self.ahead = ahead = self.outer.copy()
        ahead.put(self.loop.index, size_tensor(0))
        values = {}
        for position, step in enumerate(self.first):
            for slot in self.read:
                if used_at.get(slot) == position:
                    values[slot] = ahead.get(Ref(self.earlier[slot], True))
            ahead.run([step])
        return values

    def _buffers(self, steps: Sequence[AnyStep]) -> dict[int, Buffer]:
        slots = self.changed + [x for x in self.replaced if self.loop.later[x] == x]
        aliased = {self.outer.base(x) for x in self.read if self.outer.base(x) != x}
        slots = [x for x in slots if x not in aliased and (self.is_uniform or x in self.changed)]
        found = {slot: buffers.find(steps, self.loop.index, slot) for slot in slots}
        return {slot: buffer for slot, buffer in found.items() if buffer}

    def _before_last(self, slot: int) -> tuple[int, int]:
        """The slots in the first two passes of what `slot` holds in the third."""
        second = next(old for old, new in self.loop.later.items() if new == slot)
        if self.is_uniform:
            return self.earlier[second], second
        for old in self.replaced:
            if self.loop.later[old] == second:
                return old, second
        first = same_line(self.first, self.second).get(second)
        if first is not None:
            return first, second
        raise NotImplementedError("a value is read after it that its first step does not compute")

    def _old(self, slot: int) -> Any:
        """What a state or a buffer holds before the loop."""
        if slot in self.initial:
            return self.initial[slot]
        if slot in self.changed:
            return self.outer.value(slot)
        return nest.map_leaves(K.zeros_like, self.ahead.value(slot))  # the first step ignores it

    def _start(self, state: Any) -> Any:
        if not isinstance(state, Row):
            return self._old(state)
        position = sizes.substitute(state.position, {self.loop.index: 0})
        row = _at_step(self._old(state.slot), state.axis, size_tensor(position))
        _, read_at_first = buffers.on_rows(self.first, self.buffers)
        counts = self.is_uniform or state in read_at_first or self.buffers[state.slot].lag > 1
        return row if counts else nest.map_leaves(K.zeros_like, row)

    def _without_steps(self, first: int, second: int) -> Any:
        """What is read after a loop that takes no step. It is known only for a state."""
        for old in self.replaced:
            if self.is_uniform and self.loop.later[old] == second:
                return self._old(old)
        message = f"the loop at {as_text(self.loop.place)} must take a step"
        needed = Requirement(1, self.loop.count, False, message)
        return nest.map_leaves(lambda x: require(K.zeros_like(x), needed), self.ahead.value(first))

    def _next(self, state: Any) -> tuple[Any, Any]:
        """The slots that hold the next value of a state, after the first pass and the second."""
        if isinstance(state, Row):
            ahead = state._replace(position=state.position + self.buffers[state.slot].direction)
            return ahead, ahead
        return state, self.loop.later.get(state, state)

    def run(self) -> None:
        """Add the loop, and give `outer` all that it leaves behind."""
        loop, outer = self.loop, self.outer
        self.inner = outer.copy()
        for slot in self.read:  # a view is taken once, before the loop
            if outer.has(slot) and outer.base(slot) not in self.changed:
                self.inner.put(slot, outer.get(Ref(slot, True)))
        for slot in self.buffers:
            self.inner.put(slot, self._old(slot))
        self.wanted = [*map(self._next, self.states), *self.lasts.values(), *self.kept]
        self.carried = [self._start(state) for state in self.states]
        self.carried += [self._without_steps(*slots) for slots in self.lasts.values()]
        finals, stacks = loops.loop(
            self._step, nest.flatten(self.carried), as_tensor(True), loop.count, "loop"
        )
        for slot in self.of_first:
            outer.put(slot, self.ahead.get(Ref(slot, True)))
        last = nest.unflatten(self.carried, finals)
        for slot, value in zip([*self.states, *self.lasts], last, strict=True):
            if slot in self.lasts or loop.later.get(slot, slot) == slot:
                outer.put(slot, value)
        kept, failed = nest.unflatten(self.outputs, stacks)
        for slot, value in zip([*loop.histories, *self.buffers], kept, strict=True):
            outer.put(slot, self._filled(slot, value) if slot in self.buffers else value)
        outer.failures += [x._replace(where=y) for x, y in zip(self.failures, failed, strict=True)]
        outer.put(loop.index, size_tensor(loop.count - 1))

    def _step(self, t: Tensor, carried: list[Any]) -> loops.StepResult:
        states = nest.unflatten(self.carried, carried)[: len(self.states)]
        self.failures: list[Any] = []
        is_first = K.equal(t, 0)

        def one_pass(number: int) -> list[Tensor]:
            steps, rows = buffers.on_rows((self.first, self.second)[number], self.buffers)
            replay = self.inner.copy()
            replay.put(self.loop.index, t)
            for row in rows | {x.row for x in self.buffers.values()}:
                position = replay.get(row.position)
                replay.put(row, _at_step(replay.value(row.slot), row.axis, position))
            for state, value in zip(self.states, states, strict=True):
                if number or isinstance(state, Row) or state in self.changed:
                    replay.put(state, value)
            replay.later_step = t if number and not self.is_uniform else None
            replay.run(steps)
            counts = True if self.is_uniform else ~is_first if number else is_first
            self.failures += [x._replace(where=x.where & counts) for x in replay.failures]
            self.results = [replay.value(slots[number]) for slots in self.wanted]
            return nest.flatten(self.results)

        if self.is_uniform:
            leaves: list[Any] = one_pass(1)
        else:
            leaves = branch(is_first, lambda: one_pass(0), lambda: one_pass(1))
        results = nest.unflatten(self.results, leaves)
        count = len(self.carried)
        self.outputs = [results[count:], [failure.where for failure in self.failures]]
        nexts = nest.flatten(results[:count])
        return loops.StepResult(nexts, nest.flatten(self.outputs), as_tensor(True))

    def _filled(self, slot: int, stack: Any) -> Any:
        """A buffer after the loop, from the `stack` of the rows that were written."""
        row, direction, _ = self.buffers[slot]
        count = self.loop.count
        start = sizes.substitute(row.position, {self.loop.index: 0 if direction > 0 else count - 1})

        def fill(old: Tensor, rows: Tensor) -> Any:
            axis = row.axis % old.ndim
            rows = rows if direction > 0 else K.flip(rows, 0)
            rows = K.transpose(rows, [*range(1, axis + 1), 0, *range(axis + 1, old.ndim)])
            end: Dim = start + count
            parts = narrow(old, axis, 0, start), rows, narrow(old, axis, end, old.dims[axis] - end)
            return K.concatenate([x for x in parts if x.dims[axis] != 0], axis)

        old = self._old(slot)
        return nest.unflatten(old, map(fill, nest.flatten(old), nest.flatten(stack)))
