"""A chunk's graph as a stream: each state is an input with the rows on axis 0, fed by an output.

Zeros in one row of all the states start a sequence in that row, while the other rows go on.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from odin.graph import sizes, walk
from odin.graph.ops import logic, reductions
from odin.graph.ops.arithmetic import minimum
from odin.graph.ops.creation import placeholder
from odin.graph.ops.gathering import place
from odin.graph.passes.prune import prune
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.definition import resized
from odin.graph.primitives.leaves import CONSTANT, PLACEHOLDER, size_tensor
from odin.graph.primitives.movement import (
    BROADCAST,
    broadcast,
    filled,
    narrow,
    reshape,
    transpose,
)
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Dims
from odin.graph.streaming.axes import Linked, equations, linked, on_one_time
from odin.graph.streaming.chunking import Chunked
from odin.graph.streaming.delaying import Clock, Delay, delayed
from odin.graph.streaming.marks import Recalled, steps_mark
from odin.graph.streaming.user_states import by_hand, require_loop_state
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor

_SHARED = (
    "the rows of this stream began at different times, but the model has a value that depends on "
    "time and that all rows share. Start all rows together, or use one stream for each"
)


class StreamGraph(NamedTuple):
    """The `outputs` for one chunk, whose length is a multiple of `stride`, and at least `least`.

    `states` maps each state that was added, a named placeholder, to its next value.
    """

    outputs: list[Tensor]
    states: dict[Tensor, Tensor]
    stride: int
    least: int
    delay: Delay


def stream_graph(
    outputs: Sequence[Tensor],
    time: Linked,
    states: Mapping[Tensor, int],
    name: Callable[[Tensor | None], str],
    ended: Tensor | None = None,
) -> StreamGraph:
    """Cut `outputs` along `time`, or raise `UnstreamableError`.

    Args:
        time: if it is empty, each call is one frame, and only loops that go on are carried.
        states: the user's own, each with the position of the output that feeds it.
        name: gives a new name for a state of a node, or for the count of steps (None).
        ended: with this bool, the outputs may be late. It is true for the filler that ends them.
    """
    cut, timings = on_one_time(outputs, time)
    steps, delay = steps_mark(), Delay([])
    if ended is not None:
        for state, position in states.items():
            require_loop_state(state, cut[position])
        cut, delay = delayed(cut, timings, Clock(steps, ended, row_count(cut, timings.time)))
    feeds = {state: cut[position] for state, position in states.items()}
    chunked = Chunked(cut, timings, by_hand(cut, feeds, timings), steps)
    for position in range(len(cut)):
        if position not in states.values():
            chunked.require_sequence(position)
    rows = _StateInputs(chunked, {*states, *(symbol.source for symbol in time)}, name)
    results, added = rows.finish(check_always=not states)
    if not added and ended is None:
        results = list(outputs)
    delay = delay._replace(counter=str(rows.counter.name))
    return StreamGraph(results, added, timings.stride, timings.least, delay)


def row_count(outputs: Sequence[Tensor], time: sizes.Symbol) -> Dim:
    """The size of the batch axis: axis 0 of the sequence or, if that is time, a free axis 1."""
    if time.source is None:
        return next((x.dims[0] for x in walk.placeholders(outputs) if x.ndim), 1)
    dims: Dims = time.source.dims
    if time.axis:
        return dims[0]
    return dims[1] if len(dims) > 1 and not isinstance(dims[1], int) else 1


class _StateInputs:
    """Puts placeholders for the marks of a `Chunked`.

    A value with no row axis, such as a position, may differ between rows that began at different
    times. So it has a second form, `by_row`, which takes over where it is broadcast to the rows.
    """

    def __init__(
        self, chunked: Chunked, moving: Collection[Tensor], name: Callable[[Tensor | None], str]
    ) -> None:
        self.chunked, self.moving, self.name = chunked, moving, name
        self.count = row_count(chunked.outputs, chunked.timings.time)
        self.same = linked(self.count, equations(walk.toposort(chunked.outputs)))
        self.by_row: dict[Tensor, Tensor] = {}
        self.unused: dict[Tensor, Tensor] = {}  # what stands for a state that nothing needs
        self.inputs: dict[Tensor, Tensor] = {}  # the placeholder of each mark
        self.nexts: dict[Tensor, Tensor] = {}
        self.counter, self.steps = self._input((self.count,), "int64", None)

    def finish(self, check_always: bool) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
        """The outputs, and the next value of each state that they need."""
        chunked = self.chunked
        known = {chunked.steps: self._shared(self.steps)}
        ends = [recalled.next for recalled in chunked.recalled.values()]
        walk.transform([*chunked.outputs, *ends, *chunked.recalled], self._visit, known)
        outputs = [known[y] for y in chunked.outputs]
        for mark, recalled in chunked.recalled.items():
            self.nexts[self.inputs[mark]] = self._rows_first(known[recalled.next])
        self.nexts[self.counter], is_checked = self._counted()

        needed = self._needed(outputs, set())
        if is_checked and (needed or check_always):
            needed.add(self.counter)
        states = [state for state in self.nexts if state in needed]
        unused = {state: zeros for state, zeros in self.unused.items() if state not in needed}
        results = substitute([*outputs, *(self.nexts[state] for state in states)], unused)
        return results[: len(outputs)], dict(zip(states, results[len(outputs) :], strict=True))

    def _needed(self, outputs: list[Tensor], found: set[Tensor]) -> set[Tensor]:
        while True:
            read = walk.toposort(prune([*outputs, *(self.nexts[state] for state in found)]))
            if found.issuperset(states := self.nexts.keys() & read):
                return found
            found |= states

    def _counted(self) -> tuple[Tensor, bool]:
        """The next count of steps, and whether it checks the lengths of the chunks."""
        timings, steps = self.chunked.timings, self.steps
        stride, least = timings.stride, timings.least
        chunk = size_tensor(sizes.of_atom(timings.time) if timings.time.source is not None else 1)
        if stride == 1 and least <= 1:
            return steps + chunk, False
        # For where no `Stream` checks: in C, in ONNX, or fed by hand.
        fits = e.is_zero(steps % stride + chunk % stride) & (minimum(steps, chunk) >= least)
        message = f"the chunks of this stream need a multiple of {stride} steps"
        if least > stride:
            message += f", and at least {least}"
        return e.CHECK(steps + chunk, e.is_zero(steps) | fits, message=message, size=0), True

    def _input(self, dims: Dims, dtype: str, source: Tensor | None) -> tuple[Tensor, Tensor]:
        """A new state, and the same with the sizes `dims`."""
        shape = [size if isinstance(size, int) else None for size in dims]
        state = placeholder(shape, dtype, self.name(source))
        self.unused[state] = filled(0, dims, dtype)
        message = f"state {state.name!r} has shape {{}}, but this chunk needs {{}}"
        pairs = zip(state.dims, dims, strict=True)
        same = [Requirement(*pair, True, message, (state.dims, dims)) for pair in pairs]
        return state, reshape(e.require(state, *same), dims)

    def _visit(self, old: Tensor, inputs: list[Tensor]) -> Tensor:
        if old in self.chunked.recalled:
            return self._recalled(old, self.chunked.recalled[old], inputs[0])
        node = walk.remake(old, inputs)
        if any(x in self.by_row for x in inputs):
            node = self._for_each_row(node)
        if node is not old:
            node.name, node.roles = old.name, old.roles
        return node

    def _recalled(self, mark: Tensor, recalled: Recalled, first: Tensor) -> Tensor:
        """The state for `mark`. At step 0 zeros stand for `first`, so zeros start any stream."""
        start = self._rows_first(first)
        self.inputs[mark], value = self._input(start.dims, start.dtype, recalled.source)
        if not _is_zero(first):
            others = tuple(range(1, value.ndim))
            goes_on, is_given = self.steps > 0, reductions.any(value, others)
            if self._is_an_argument(mark.inputs[0]):  # a call that gives another one means it
                state, before = self._input(start.dims, start.dtype, recalled.source)
                self.nexts[state] = start
                is_same = reductions.all(logic.equal(before, start), others)
                kept = logic.where(goes_on, is_same, is_given)
            else:
                kept = goes_on | is_given
            value = logic.where(reshape(kept, (self.count, *[1] * len(others))), value, start)
        axis = self._row_axis(first.dims)
        if axis is None:
            return self._shared(value)
        rest = first.dims[:axis] + first.dims[axis + 1 :]
        return place(reshape(value, (first.dims[axis], *rest)), 1, axis)

    def _is_an_argument(self, first: Tensor) -> bool:
        """Whether a first value follows from inputs that are neither sequences nor states."""
        given = [x for x in walk.toposort([first]) if x.op is PLACEHOLDER]
        return bool(given) and not any(x in self.moving for x in given)

    def _row_axis(self, dims: Dims) -> int | None:
        """The axis that holds the rows, each of which may have several positions on it."""
        if self.count == 1:
            return 0 if dims[:1] == (1,) else None
        if isinstance(self.count, int):
            return dims.index(self.count) if self.count in dims else None
        for axis, size in enumerate(dims):
            size = sizes.substitute(size, self.same)
            if size != 0 and sizes.floordiv(size, self.count) * self.count == size:
                return axis
        return None

    def _rows_first(self, x: Tensor) -> Tensor:
        """`x` as a state holds it."""
        axis = self._row_axis(x.dims)
        if axis is None:
            return self.by_row[x] if x in self.by_row else broadcast(x, (self.count, *x.dims))
        x = transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)])
        each = sizes.floordiv(sizes.substitute(x.dims[0], self.same), self.count)
        return reshape(x, (self.count, *([] if each == 1 else [each]), *x.dims[1:]))

    def _shared(self, by_row: Tensor) -> Tensor:
        """One value for all rows. Where it is read as such, they must have begun together."""
        value = reshape(narrow(by_row, 0, 0, 1), by_row.dims[1:])
        if self.count == 1:
            return value
        together = reductions.all(logic.equal(self.steps, narrow(self.steps, 0, 0, 1)))
        value = e.CHECK(value, broadcast(together, value.dims), message=_SHARED, size=0)
        self.by_row[value] = by_row
        return value

    def _for_each_row(self, node: Tensor) -> Tensor:
        """`node`, which reads a value that has a form by row."""
        axis, rows = self._row_axis(node.dims), self.count
        if axis is not None:
            return self._spread(node, axis) if node.op is BROADCAST else node
        if any(self._row_axis(x.dims) is not None for x in node.inputs):
            return node
        weights = node.op.weights(node)
        operands = list(map(self._rows_first, node.inputs))
        if weights is not None and weights not in self.by_row:
            pairs = zip(node.inputs, operands, strict=True)
            self.by_row[node] = walk.remake(node, [x if x is weights else new for x, new in pairs])
        elif node.op.over_time is not None:
            self.by_row[node] = node.op.over_time(node, operands, rows)
        return node

    def _spread(self, node: Tensor, axis: int) -> Tensor:
        """The broadcast `node`, which repeats its input along the rows, from each row's own."""
        (x,) = node.inputs
        dims = (1,) * (node.ndim - x.ndim) + x.dims
        if dims[axis] != 1 or sizes.substitute(node.dims[axis], self.same) != self.count:
            return node
        own = reshape(self.by_row[x], (self.count, *dims[:axis], *dims[axis + 1 :]))
        own = reshape(place(own, 1, axis), resized(dims, axis, node.dims[axis]))
        return BROADCAST(own, dims=node.dims)


def _is_zero(x: Tensor) -> bool:
    while x.op.view or x.op in (e.IDENTITY, e.CAST):
        x = x.inputs[0]
    return x.op is CONSTANT and not x.attrs["value"].any()
