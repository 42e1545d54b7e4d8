"""Build the graph of a recorded module. The passes through each Python loop become one loop."""

import functools
from collections.abc import Sequence
from typing import Any

from odin import backend as K
from odin.frontends.core import loops
from odin.frontends.core.branches import branch
from odin.frontends.core.folding import keep_size_checks
from odin.frontends.torch.importing import buffers
from odin.frontends.torch.importing.buffers import Buffer, Row
from odin.frontends.torch.importing.passes import AnyStep, PythonLoop, aligned, made_by, same_line
from odin.frontends.torch.importing.stepwise import ModuleReplay, element
from odin.frontends.torch.places import as_text
from odin.frontends.torch.program import Ref, Step
from odin.frontends.torch.replay import Failure
from odin.graph import sizes
from odin.graph.ops.coerce import as_tensor
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.utils import nest


def build(replay: ModuleReplay, steps: Sequence[AnyStep], rolled: Sequence[PythonLoop]) -> None:
    """Apply all `steps` of a recording."""
    done = 0
    for loop in rolled:
        _run(replay, steps[done : loop.starts[0]])
        try:
            _Builder(_Plan(replay, loop, steps)).add_loop()
        except NotImplementedError as error:
            raise NotImplementedError(
                f"the loop at {loop.place} cannot be translated: {error}. What goes from step "
                "to step must keep its shape: collect outputs in a list, and stack that."
            ) from error
        done = loop.starts[-1]
    _run(replay, steps[done:])


def _run(replay: ModuleReplay, steps: Sequence[AnyStep]) -> None:
    """Python may read only the shape of a result, which holds only with its checks."""
    replay.run(steps)
    for slot in sorted(made_by(steps)):
        for x in nest.flatten(replay.get(Ref(slot, True))):
            if isinstance(x, Tensor):
                keep_size_checks(x)


class _Plan:
    """What goes from step to step of a Python loop, which comes after all that `outer` holds.

    Attributes:
        is_uniform: whether the first pass does what the second does, once it has made first values.
        ahead: `outer` after the first pass.
        read: the slots that the second pass reads, but does not make.
        replaced: those of them that the next step gets from another slot, or from the first pass.
        changed: the tensors from before the loop that it writes in place.
        states: the slots and the rows that are carried.
        lasts: for each slot that is read after the loop, the same in the first two passes.
    """

    def __init__(self, outer: ModuleReplay, loop: PythonLoop, steps: Sequence[AnyStep]) -> None:
        self.outer, self.loop = outer, loop
        self.first = loop.steps(steps, 0)
        self.second = loop.steps(steps, 1)
        found = aligned(self.first, self.second, loop.later)
        if found and any(found.earlier[b] != a for a, b in loop.histories.values()):
            found = None
        self._alignment = found
        self.is_uniform = found is not None
        self.made_first = made_by(self.first)
        made = made_by(self.second)
        self.read = [slot for slot in loop.later if slot not in made]
        self.ahead = outer.copy()
        self._initial = self._run_ahead()
        if not self.is_uniform:
            self.first = list(map(self._at_first_step, self.first))

        self.replaced = [x for x in self.read if loop.later[x] != x or x in self.made_first]
        in_step = self.second if self.is_uniform else [*self.first, *self.second]
        targets = buffers.written(in_step) - made - self.made_first - set(self.replaced)
        self.changed = sorted({outer.base(slot) for slot in targets})
        self.buffers = self._buffers(in_step)
        self.states: list[Any] = [x for x in self.replaced + self.changed if x not in self.buffers]
        for buffer in self.buffers.values():
            self.states += [buffer.behind(n) for n in range(1, buffer.lag + 1)]
        self.lasts = {slot: self._in_first_passes(slot) for slot in sorted(loop.lasts)}

    def _run_ahead(self) -> dict[int, Any]:
        """Returns what the first pass has in each slot of `read`, when it first uses that."""
        self.ahead.put(self.loop.index, size_tensor(0))
        earlier, used_at = self._alignment or ({}, {})
        values = {}
        for position, step in enumerate(self.first):
            for slot in self.read:
                if used_at.get(slot) == position:
                    values[slot] = self.ahead.get(Ref(earlier[slot], True))
            self.ahead.run([step])
        return values

    def _at_first_step(self, step: AnyStep) -> AnyStep:
        """In the first pass `x[0]` is `x[t]`, which a stream can follow."""
        if not (isinstance(step, Step) and step.name == "select" and step.args[2] == 0):
            return step
        x, dim, _ = step.args
        if self.ahead.value(x.slot).dims[dim] != self.loop.count:
            return step
        return step._replace(name="at_step", args=(x, dim, sizes.of_atom(self.loop.index)))

    def _buffers(self, steps: Sequence[AnyStep]) -> dict[int, Buffer]:
        slots = self.changed + [x for x in self.replaced if self.loop.later[x] == x]
        aliased = {self.outer.base(x) for x in self.read if self.outer.base(x) != x}
        slots = [x for x in slots if x not in aliased and (self.is_uniform or x in self.changed)]
        found = {slot: buffers.find(steps, self.loop.index, slot) for slot in slots}
        return {slot: buffer for slot, buffer in found.items() if buffer}

    def _in_first_passes(self, slot: int) -> tuple[int, int]:
        """The slots in the first two passes of what `slot` holds in the third."""
        second = next(old for old, new in self.loop.later.items() if new == slot)
        if self._alignment:
            return self._alignment.earlier[second], second
        for old in self.replaced:
            if self.loop.later[old] == second:
                return old, second
        first = same_line(self.first, self.second).get(second)
        if first is not None:
            return first, second
        raise NotImplementedError("a value is read after it that its first step does not compute")

    def old(self, slot: int) -> Any:
        """What a state or a buffer holds before the loop."""
        if slot in self._initial:
            return self._initial[slot]
        if slot in self.changed:
            return self.outer.value(slot)
        return nest.map_leaves(K.zeros_like, self.ahead.value(slot))  # the first step ignores it

    def start(self, state: Any) -> Any:
        """The first value of one of the `states`."""
        if not isinstance(state, Row):
            return self.old(state)
        position = sizes.substitute(state.position, {self.loop.index: 0})
        row = element(self.old(state.slot), state.axis, size_tensor(position))
        _, read_at_first = buffers.on_rows(self.first, self.buffers)
        counts = self.is_uniform or state in read_at_first or self.buffers[state.slot].lag > 1
        return row if counts else nest.map_leaves(K.zeros_like, row)

    def without_steps(self, first: int, second: int) -> Any:
        """What is read after a loop that takes no step. It is known only for a state."""
        for old in self.replaced:
            if self.is_uniform and self.loop.later[old] == second:
                return self.old(old)
        message = f"the loop at {as_text(self.loop.place)} must take a step"
        needed = Requirement(1, self.loop.count, False, message)
        return nest.map_leaves(lambda x: require(K.zeros_like(x), needed), self.ahead.value(first))

    def next(self, state: Any) -> tuple[Any, Any]:
        """The slots that hold the next value of a state, after the first pass and the second."""
        if isinstance(state, Row):
            ahead = state._replace(position=state.position + self.buffers[state.slot].direction)
            return ahead, ahead
        return state, self.loop.later.get(state, state)


class _Builder:
    """Adds the loop of a plan. Its step is the second pass, or else it chooses between the two."""

    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._inner = plan.outer.copy()
        for slot in plan.read:  # a view is taken once, before the loop
            if plan.outer.has(slot) and plan.outer.base(slot) not in plan.changed:
                self._inner.put(slot, plan.outer.get(Ref(slot, True)))
        for slot in plan.buffers:
            self._inner.put(slot, plan.old(slot))
        self._carried = [plan.start(state) for state in plan.states]
        self._carried += [plan.without_steps(*slots) for slots in plan.lasts.values()]
        # The results of a step, each by its slots in the two passes: those it carries, then others.
        self._wanted = [*map(plan.next, plan.states), *plan.lasts.values()]
        self._wanted += [*plan.loop.histories.values()]
        self._wanted += [(buffer.row, buffer.row) for buffer in plan.buffers.values()]
        self._results: list[Any] = []
        self._failures: list[Failure] = []

    def add_loop(self) -> None:
        """Give the plan's `outer` all that the loop leaves behind."""
        plan, loop, outer = self._plan, self._plan.loop, self._plan.outer
        initial = nest.flatten(self._carried)
        finals, stacks = loops.loop(self._step, initial, as_tensor(True), loop.count, "loop")
        for slot in plan.made_first:
            outer.put(slot, plan.ahead.get(Ref(slot, True)))
        last = nest.unflatten(self._carried, finals)
        for slot, value in zip([*plan.states, *plan.lasts], last, strict=True):
            if slot in plan.lasts or loop.later.get(slot, slot) == slot:
                outer.put(slot, value)
        kept, failed = nest.unflatten(self._outputs(self._results), stacks)
        for slot, value in zip([*loop.histories, *plan.buffers], kept, strict=True):
            outer.put(slot, self._filled(slot, value) if slot in plan.buffers else value)
        outer.failures += [x._replace(where=y) for x, y in zip(self._failures, failed, strict=True)]
        outer.put(loop.index, size_tensor(loop.count - 1))

    def _outputs(self, results: list[Any]) -> list[Any]:
        return [results[len(self._carried) :], [failure.where for failure in self._failures]]

    def _step(self, t: Tensor, carried: list[Any]) -> loops.StepResult:
        states = nest.unflatten(self._carried, carried)[: len(self._plan.states)]
        self._failures = []
        first, second = (functools.partial(self._pass, number, t, states) for number in (0, 1))
        leaves = second() if self._plan.is_uniform else branch(K.equal(t, 0), first, second)
        results = nest.unflatten(self._results, leaves)
        nexts = nest.flatten(results[: len(self._carried)])
        return loops.StepResult(nexts, nest.flatten(self._outputs(results)), as_tensor(True))

    def _pass(self, number: int, t: Tensor, states: list[Any]) -> list[Any]:
        """The leaves of the results of the first pass, or of the second, as the step `t`."""
        plan, replay = self._plan, self._inner.copy()
        steps, rows = buffers.on_rows(plan.second if number else plan.first, plan.buffers)
        replay.put(plan.loop.index, t)
        for row in rows | {buffer.row for buffer in plan.buffers.values()}:
            replay.put(row, element(replay.value(row.slot), row.axis, replay.get(row.position)))
        for state, value in zip(plan.states, states, strict=True):
            if number or isinstance(state, Row) or state in plan.changed:
                replay.put(state, value)
        replay.later_step = t if number and not plan.is_uniform else None
        replay.run(steps)
        counts = True if plan.is_uniform else K.equal(t > 0, number > 0)
        self._failures += [x._replace(where=x.where & counts) for x in replay.failures]
        self._results = [replay.value(slots[number]) for slots in self._wanted]
        return nest.flatten(self._results)

    def _filled(self, slot: int, stack: Any) -> Any:
        """A buffer after the loop, from the `stack` of the rows that were written."""
        row, direction, _ = self._plan.buffers[slot]
        count = self._plan.loop.count
        start = sizes.substitute(
            row.position, {self._plan.loop.index: 0 if direction > 0 else count - 1}
        )

        def fill(old: Tensor, rows: Tensor) -> Any:
            axis = row.axis % old.ndim
            rows = rows if direction > 0 else K.flip(rows, 0)
            rows = K.transpose(rows, [*range(1, axis + 1), 0, *range(axis + 1, old.ndim)])
            end: Dim = start + count
            parts = narrow(old, axis, 0, start), rows, narrow(old, axis, end, old.dims[axis] - end)
            return K.concatenate([x for x in parts if x.dims[axis] != 0], axis)

        old = self._plan.old(slot)
        return nest.unflatten(old, map(fill, nest.flatten(old), nest.flatten(stack)))
