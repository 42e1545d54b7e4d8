"""Rewrite the graph of a whole sequence as that of one chunk, with a mark on all that it recalls.

Every node keeps its shape. A mark is a copy of the value that the first chunk starts from, so the
new graph is still the old one, for any length, until something else is put for its marks.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from odin.graph import long_sums, walk
from odin.graph.dtypes import FLOATS
from odin.graph.following import Sliding
from odin.graph.ops.arithmetic import add, maximum, multiply
from odin.graph.ops.arranging import concatenate
from odin.graph.primitives import elementwise as e, reductions as r
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.custom import CUSTOM
from odin.graph.primitives.leaves import IOTA, NOISE, PLACEHOLDER, SIZE
from odin.graph.primitives.movement import CONCAT, PAD, SLICE, filled
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.streaming.axes import recurrent
from odin.graph.streaming.marks import Marks, steps_mark
from odin.graph.streaming.respelling import respelled
from odin.graph.streaming.timing import (
    AHEAD,
    MIXES,
    OUT_OF_STEP,
    Timing,
    Timings,
    UnstreamableError,
)
from odin.graph.streaming.user_states import ByHand
from odin.graph.tensor import Tensor

_BACKWARDS = "runs backwards, so it looks ahead in time"
_WHOLE = "uses a value that depends on the whole sequence, so it looks ahead in time"
# For each primitive that gathers up an axis: its total, how totals combine, and the total of none.
RUNNING: dict[Any, tuple[Any, Any, float]] = {
    **dict.fromkeys((r.SUM, r.CUMSUM), (r.SUM, add, 0)),
    **dict.fromkeys((r.PROD, r.CUMPROD), (r.PROD, multiply, 1)),
    r.MAX: (r.MAX, maximum, -math.inf),
}


def neutral(op: Any, dtype: str) -> float:
    """The total of no elements, for one of those primitives."""
    total = RUNNING[op][2]
    return total if dtype in FLOATS else max(total, np.iinfo(dtype).min)


class Chunked(Marks):
    """`outputs` for one chunk of the inputs in `timings`, which gains the stride.

    A node has a timing; or is among the `summaries` of the sequence so far (a last state, a sum);
    or is `untracked`, since the user's own states account for its time; or else is the same for
    every step of a chunk.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        timings: Timings,
        by_hand: ByHand,
        steps: Tensor | None = None,
    ) -> None:
        super().__init__(timings, steps_mark() if steps is None else steps, outputs[0])
        self.by_hand, self.sources = by_hand, outputs
        self.summaries: set[Tensor] = set()
        self.untracked: set[Tensor] = set()
        self.extended: set[Tensor] = set()  # sequences that still have the user's context ahead
        # Positions that cannot be streamed, which is no fault if only work on a context reads them.
        self.failed: dict[Tensor, UnstreamableError] = {}
        self.restarted: dict[Tensor, Tensor] = {}  # each loop, as it is without states
        order = walk.toposort(outputs, timings)
        self.from_sequences = walk.dependents(order, timings)
        self.values = _without_conditions(order, outputs)
        self.reaching_steps = self._reaching_steps(order)
        try:
            self.outputs = walk.transform(outputs, self._visit, {x: x for x in timings})
        except UnstreamableError as error:
            error.node = self.source if error.node is None else error.node
            raise
        for y in self.outputs:
            if y in self.failed:
                raise self.failed[y]

    def require_sequence(self, position: int) -> None:
        """Require that the chunks of an output, if it has a time axis, add up to the whole."""
        y = self.outputs[position]
        try:
            if y in self.timings and y not in self.extended:
                self.timings.require_tiling(y)
                self.timings.plain(y)
        except UnstreamableError as error:
            error.node = self.sources[position] if error.node is None else error.node
            raise

    def _reaching_steps(self, order: Sequence[Tensor]) -> set[Tensor]:
        """The nodes that the steps of a sequence read, other than as a loop's first state."""
        read: list[Tensor] = []
        for node in order:
            if node.op is SCAN and self.timings.vary([node.attrs["length"]]):
                read += node.attrs["loop"].named_inputs(node.inputs).invariants
            elif node.op is not RESULT and self.timings.vary(node.dims):
                read += node.inputs
        return set(walk.toposort(read, self.from_sequences))

    def _visit(self, source: Tensor, inputs: list[Tensor]) -> Tensor:
        self.source, node = source, walk.remake(source, inputs)
        if node.op is SCAN:
            self.restarted[source] = node
        if source not in self.values:  # a check is about the chunk at hand
            return self._as_it_is(node)
        if source in self.by_hand.per_chunk:
            node = self._per_chunk(node)
        elif not self.untracked.isdisjoint(_operands(node)) or self._spans_context(node):
            node = self._trusted(node)
        else:
            node = self._respelled(node)
        if node is not source and node not in inputs:
            node.name, node.roles = source.name, source.roles
        return node

    def _respelled(self, node: Tensor) -> Tensor:
        """`node` in a stream, by way of simpler primitives if it frames or overlaps."""
        form = respelled(self.source, node.inputs, self.timings)
        if form is None or not self.extended.isdisjoint(node.inputs):
            return self._followed(node)

        def visit(node: Tensor, given: list[Tensor]) -> Tensor:
            return self._followed(walk.remake(node, given))

        return walk.transform([form], visit, {x: x for x in node.inputs})[0]

    def _followed(self, node: Tensor) -> Tensor:
        """`node` in a stream. Work on the user's context that no rule covers is taken on trust."""
        operands = _operands(node)
        has_context = self.source in self.by_hand.joins or not self.extended.isdisjoint(operands)
        try:
            for x in operands:
                if x in self.failed:
                    raise self.failed[x]
            node = self._streamed(node)
        except UnstreamableError as error:
            error.node = self.source if error.node is None else error.node
            if self.source not in self.from_sequences:
                self.failed[node] = error
                return node
            is_unknown = error.reason in (MIXES, OUT_OF_STEP) or error in self.failed.values()
            if has_context and is_unknown:
                return self._trusted(node)
            raise
        if has_context and node in self.timings and self.timings.tiled_axis(node) is None:
            self.extended.add(node)
        return node

    def _streamed(self, node: Tensor) -> Tensor:
        if node.op is CUSTOM:
            return node
        if node.op is e.CHECK:
            x = node.inputs[0]
            if x in self.timings:
                return self._timed(node, self.timings[x])
            return self._summary(node) if x in self.summaries else node
        if node.op is SCAN and self._goes_on(node):
            return self._loop(node)
        if not self.summaries.isdisjoint(node.inputs):
            inside = walk.with_bodies([node])
            if any(self.timings.vary([*x.dims, *walk.free_sizes(x)]) for x in inside):
                raise UnstreamableError(_WHOLE)
            if any(x in self.timings for x in node.inputs):  # it may pick a step of another chunk
                raise UnstreamableError
            return self._summary(node)
        if (new := self._with_states(node)) is not None:
            return new
        self.timings.note(node, self.source)
        return node

    def _as_it_is(self, node: Tensor) -> Tensor:
        """Take `node` for what its shape says."""
        if (axis := self.timings.tiled_axis(node)) is not None:
            self.timings[node] = Timing(axis, 0)
        elif node.op is SCAN or self.timings.vary(node.dims):
            self.untracked.add(node)
        return node

    def _require_streamed(self, values: Iterable[Tensor]) -> None:
        for x in values:
            if x in self.failed:
                raise self.failed[x]
            if x in self.timings and self.timings[x].ready < 0:
                raise UnstreamableError(AHEAD, self.timings[x].cause)

    def _per_chunk(self, node: Tensor) -> Tensor:
        self._require_streamed(_operands(node))
        if node.op is RESULT:
            node = walk.remake(node, [self.restarted[self.source.inputs[0]]])
        return self._as_it_is(node)

    def _spans_context(self, node: Tensor) -> bool:
        """Whether `node` pairs the steps with those of a context, as attention to it does."""
        lengths = [node.dims[axis] for axis in self.timings.axes(node)]
        return len(lengths) > 1 and any(set(lengths) & set(x.dims) for x in self.by_hand.joins)

    def _trusted(self, node: Tensor) -> Tensor:
        """`node` works on the user's context, so its positions count from the chunk's start."""
        pairs = zip(self.source.inputs, node.inputs, strict=True)
        inputs = [new if old in self.from_sequences else old for old, new in pairs]
        if node.op is not RESULT:
            node = walk.remake(node, inputs)
        self._require_streamed(x for x in _operands(node) if x in self.timings)
        return self._as_it_is(node)

    def _with_states(self, node: Tensor) -> Tensor | None:
        """The form of `node` that recalls earlier chunks, if it needs one."""
        timings, op, attrs = self.timings, node.op, node.attrs
        if op is RESULT and timings.vary([node.inputs[0].attrs["length"]]):
            return self._result(node)
        if op in (SIZE, IOTA) and timings.vary([attrs["size"]]):
            return self._counted(node)
        if op is NOISE:
            axes = timings.axes(node)
            if len(axes) == 1:  # one draw is as good as another, so none looks ahead
                tiles = timings.is_proportional(node.dims[axes[0]])
                return self._timed(node, Timing(axes[0], 0 if tiles else math.inf))
            return self._held(node) if not axes and self.source in self.reaching_steps else None
        slid = timings.window(node)
        if op is CONV and slid is not None:
            return self._convolved(node, slid)
        x = next((x for x in node.inputs if x in timings), None)
        if x is None or timings[x].axis not in attrs.get("axes", [attrs.get("axis")]):
            return None
        if op in RUNNING:
            return self._running(node, x)
        if op is SLICE and isinstance(attrs["size"], int):
            return self._picked(node, x)
        if op is PAD and slid is not None:
            parts = [self._zeros(x, slid.before), x, self._zeros(x, slid.after)]
            return self._joined(parts, attrs["axis"])
        return self._joined(list(node.inputs), attrs["axis"]) if op is CONCAT else None

    def _summary(self, node: Tensor) -> Tensor:
        self.summaries.add(node)
        return node

    def _goes_on(self, scan: Tensor) -> bool:
        """Whether the next chunk continues `scan`.

        A graph with no time axis may still have such a loop along an input: one that the user's
        states continue in part, or one of a single step, whose state would otherwise have no use.
        """
        loop, length = scan.attrs["loop"], scan.attrs["length"]
        if self.timings.vary([length]):
            return True
        if self.timings.time.source is not None or loop.limit is not None:
            return False
        read = walk.toposort(loop.named_inputs(scan.inputs).sequences)
        is_continued = self.source in self.by_hand.carries or length == 1
        return is_continued and bool(recurrent(loop)) and any(x.op is PLACEHOLDER for x in read)

    def _loop(self, scan: Tensor) -> Tensor:
        loop = scan.attrs["loop"]
        if loop.limit is not None:
            raise UnstreamableError("may stop early, so its state cannot be carried. Use a mask")
        if loop.reverse and recurrent(loop):
            raise UnstreamableError(_BACKWARDS)
        firsts, sequences, invariants = loop.named_inputs(scan.inputs)
        inside = (size for x in walk.with_bodies(walk.body(loop)) for size in walk.free_sizes(x))
        is_timed = any(x in self.timings for x in firsts + invariants) or self.timings.vary(inside)
        if is_timed or not self.summaries.isdisjoint(scan.inputs):
            raise UnstreamableError(_WHOLE)
        if self.timings.vary([length := scan.attrs["length"]]):
            for x in sequences:
                if x not in self.timings or self.timings.plain(x)[0].axis != 0:
                    raise UnstreamableError
                self.timings.require_tiling(x)
            if loop.totals or not self.timings.is_proportional(length):
                raise UnstreamableError
        own = self.by_hand.carries.get(self.source, set())
        starts = [x if i in own else e.IDENTITY(x) for i, x in enumerate(firsts)]
        new = walk.remake(scan, [*starts, *sequences, *invariants])
        for i, mark in enumerate(starts):
            if i not in own:
                self._recall(mark, RESULT(new, index=i))
        return new

    def _result(self, node: Tensor) -> Tensor:
        (scan,) = node.inputs
        if node.attrs["index"] >= len(scan.attrs["loop"].carries):
            return self._timed(node, Timing(0, 0))
        if scan.attrs["loop"].reverse:
            raise UnstreamableError(_BACKWARDS, self.source.inputs[0])
        return self._summary(node)

    def _counted(self, node: Tensor) -> Tensor:
        size = node.attrs["size"]
        if node.op is SIZE:
            self.timings.is_proportional(size)  # it raises unless the size is a `Length`
            return self._summary(node + self._elapsed(size))
        if (extra := self.timings.length(size).extra) < 0:
            raise UnstreamableError
        return self._timed(node + self._elapsed(size), Timing(0, extra))

    def _running(self, node: Tensor, x: Tensor) -> Tensor:
        self.timings.require_tiling(x)
        (total, combine, _), axis = RUNNING[node.op], self.timings[x].axis
        if self.timings[x].outer != 1:
            raise UnstreamableError
        part = node if node.op is total else total(x, axes=(axis,))
        dtype = long_sums.accumulator(x.dtype, None) if total is r.SUM else x.dtype
        before = e.IDENTITY(filled(neutral(total, dtype), part.dims, dtype))
        so_far = self._recall(before, combine(before, e.cast(part, dtype)))
        if node is part:
            return self._summary(e.cast(so_far, x.dtype))
        return self._timed(combine(e.cast(before, x.dtype), node), Timing(axis, 0))

    def _picked(self, node: Tensor, x: Tensor) -> Tensor:
        """The first element of a sequence, or some of its last."""
        timing, length = self.timings.plain(x)
        if self.timings.length(node.attrs["start"]).rate == length.rate:
            return self._summary(node)
        if (node.attrs["start"], node.attrs["size"]) != (0, 1) or timing.ready < 0:
            raise UnstreamableError(AHEAD, timing.cause if timing.ready < 0 else None)
        return self._held(node)

    def _convolved(self, node: Tensor, slid: Sliding) -> Tensor:
        x, filters = node.inputs
        if any(self.timings.length(slid.before)):
            if not isinstance(slid.before, int):
                raise UnstreamableError(AHEAD)
            before = list(node.attrs["before"])
            before[self.timings[x].axis + 1 - x.ndim] = 0  # the channels follow the spatial axes
            x = self._after(self._zeros(x, slid.before), x)
            node = CONV(x, filters, **node.attrs | {"before": tuple(before)})
        self.timings.note(node, self.source)
        return node

    def _joined(self, parts: list[Tensor], axis: int) -> Tensor:
        """A concatenation along time, of one sequence and what pads it."""
        lengths = [self.timings.length(part.dims[axis]) for part in parts]
        main = max(range(len(parts)), key=lambda i: lengths[i].rate)
        x, heads, tails = parts[main], parts[:main], parts[main + 1 :]
        if sum(length.rate for length in lengths) != self.timings.plain(x)[1].rate:
            raise UnstreamableError
        if self.source in self.by_hand.joins:
            timing, length = self.timings.plain(x)
            if timing.ready < min(length.extra, 0):
                raise UnstreamableError(AHEAD, timing.cause)
            ready = timing.ready + sum(length.extra for length in lengths[:main])
            return self._timed(concatenate(parts, axis), timing._replace(ready=ready))
        if any(length.extra for length in lengths[:main]):
            if self.timings.vary(size for head in heads for size in head.dims):
                raise UnstreamableError(AHEAD)
            x, heads = self._after(concatenate(heads, axis), x), []
        parts = [part for part in (*heads, x, *tails) if part is x or part.dims[axis] != 0]
        return self._timed(concatenate(parts, axis), self.timings.plain(x)[0])


def _operands(node: Tensor) -> Sequence[Tensor]:
    """The inputs of `node`, without the condition of a check."""
    return node.inputs[:1] if node.op is e.CHECK else node.inputs


def _without_conditions(order: Sequence[Tensor], outputs: Sequence[Tensor]) -> set[Tensor]:
    """The nodes that `outputs` need for their values, and not only for a check."""
    needed = set(outputs)
    for node in reversed(order):
        if node in needed:
            needed.update(_operands(node))
    return needed
