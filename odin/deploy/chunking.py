"""Rewrite the graph of a whole sequence as that of one chunk, with states for all that it recalls.

Every node keeps its shape. From states of zeros, the new graph is the old one, for any length.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from odin import backend as K
from odin.deploy.timing import AHEAD, Timing, Timings, UnstreamableError
from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.ops.gathering import gather
from odin.graph.passes.prune import prune
from odin.graph.primitives import elementwise as e, reductions as r
from odin.graph.primitives.custom import CUSTOM
from odin.graph.primitives.definition import resized
from odin.graph.primitives.leaves import CONSTANT, IOTA, NOISE, SIZE, size_tensor
from odin.graph.primitives.movement import CONCAT, PAD, SLICE, filled, narrow, reshape
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor

_WHOLE = "uses a value that depends on the whole sequence, so it looks ahead in time"
# For each primitive that gathers up an axis: its total, how totals combine, and the total of none.
_RUNNING: dict[Any, tuple[Any, Any, float]] = {
    **dict.fromkeys((r.SUM, r.CUMSUM), (r.SUM, K.add, 0)),
    **dict.fromkeys((r.PROD, r.CUMPROD), (r.PROD, K.multiply, 1)),
    r.MAX: (r.MAX, K.maximum, -math.inf),
}


class Chunked:
    """`y` for a chunk `x`, whose axis 1 is time. `nexts` maps each state to its next value.

    A node has a timing, or is among the `summaries` of the sequence so far (a last state, a sum),
    or else is the same for every chunk. `label(node)` starts the names of a node's states.
    """

    def __init__(self, x: Tensor, y: Tensor, label: Callable[[Tensor], str]) -> None:
        self.x, self.label, self.timings = x, label, Timings(x.dims[1])
        self.timings[x] = Timing(1, 0)
        self.summaries: set[Tensor] = set()
        self.steps = K.placeholder((), "int64", "steps")  # of all the earlier chunks
        self.nexts: dict[Tensor, Tensor] = {}
        self.unused: dict[Tensor, Tensor] = {}  # what stands for a state that nothing needs
        self.names: Counter[str] = Counter()
        self.source = y  # the node of the user's that is being rewritten
        try:
            (self.y,) = walk.transform([y], self._visit, {x: x})
            if self.y in self.timings:
                self.timings.require_tiling(self.y)
                self.timings.plain(self.y)
        except UnstreamableError as error:
            error.node = self.source if error.node is None else error.node
            raise
        self._count_steps()

    def _visit(self, source: Tensor, inputs: list[Tensor]) -> Tensor:
        self.source, node = source, walk.remake(source, inputs)
        if node.op is CUSTOM:
            return node
        stops = node.op is SCAN and node.attrs["loop"].limit is not None
        if stops and self.timings.vary([node.attrs["length"]]):
            raise UnstreamableError("may stop early, which a stream cannot carry. Use a mask")
        if not self.summaries.isdisjoint(inputs):
            inside = walk.with_bodies([node])
            if any(self.timings.vary([*x.dims, *walk.free_sizes(x)]) for x in inside):
                raise UnstreamableError(_WHOLE)
            self.summaries.add(node)
        elif (new := self._with_states(node)) is not None:
            node = new
        else:
            self.timings.note(node, source)
        if node is not source:
            node.name, node.roles = source.name, source.roles
        return node

    def _with_states(self, node: Tensor) -> Tensor | None:
        """The form of `node` that recalls earlier chunks, if it needs one."""
        timings, op, attrs = self.timings, node.op, node.attrs
        if op is SCAN:
            return self._loop(node) if timings.vary([attrs["length"]]) else None
        if op is RESULT and timings.vary([node.inputs[0].attrs["length"]]):
            is_final = attrs["index"] < len(node.inputs[0].attrs["loop"].carries)
            return self._summary(node) if is_final else self._timed(node, Timing(0, 0))
        if op in (SIZE, IOTA) and timings.vary([attrs["size"]]):
            return self._counted(node)
        if op is NOISE:
            axes = [axis for axis, size in enumerate(node.dims) if timings.vary([size])]
            if len(axes) == 1 and timings.is_proportional(node.dims[axes[0]]):
                return self._timed(node, Timing(axes[0], 0))
            return None if axes else self._held(node)
        if (i := timings.spatial_axis(node)) is not None:
            return self._convolved(node, i)
        x = next((x for x in node.inputs if x in timings), None)
        if x is None or timings[x].axis not in attrs.get("axes", [attrs.get("axis")]):
            return None
        if op in _RUNNING:
            return self._running(node, x)
        if op is SLICE and isinstance(attrs["size"], int):
            return self._picked(node, x)
        if op is PAD and attrs["step"] == 1:
            after = attrs["size"] - attrs["start"] - x.dims[attrs["axis"]]
            ends = [resized(x.dims, attrs["axis"], size) for size in (attrs["start"], after)]
            head, tail = (filled(0, dims, x.dtype) for dims in ends)
            return self._joined([head, x, tail], attrs["axis"])
        return self._joined(list(node.inputs), attrs["axis"]) if op is CONCAT else None

    def _timed(self, node: Tensor, timing: Timing) -> Tensor:
        self.timings[node] = timing
        return node

    def _summary(self, node: Tensor) -> Tensor:
        self.summaries.add(node)
        return node

    def _state(self, first: Tensor) -> tuple[Tensor, Tensor]:
        """A new state, and its value for this chunk, which at the start is `first`."""
        label = self.label(self.source)
        state = K.placeholder(first.shape, first.dtype, f"{label}_{self.names[label]}")
        self.names[label] += 1
        self.unused[state] = filled(0, first.dims, first.dtype)
        message = f"state {state.name!r} has shape {{}}, but this x needs {{}}"
        pairs = zip(state.dims, first.dims, strict=True)
        same = [Requirement(*pair, True, message, (state.dims, first.dims)) for pair in pairs]
        value = reshape(e.require(state, *same), first.dims)
        if _is_zero(first):
            return state, value
        # So zeros start any stream, in C and ONNX too, and yet a state that is given is used.
        return state, K.where((self.steps > 0) | K.any(K.not_equal(value, 0)), value, first)

    def _held(self, first: Tensor) -> Tensor:
        state, value = self._state(first)
        self.nexts[state] = value
        return value

    def _loop(self, scan: Tensor) -> Tensor:
        loop = scan.attrs["loop"]
        if loop.reverse:
            raise UnstreamableError("runs backwards, so it looks ahead in time")
        firsts, sequences, invariants = loop.named_inputs(scan.inputs)
        inside = (size for x in walk.with_bodies(walk.body(loop)) for size in walk.free_sizes(x))
        if any(x in self.timings for x in firsts + invariants) or self.timings.vary(inside):
            raise UnstreamableError(_WHOLE)
        for x in sequences:
            if x not in self.timings or self.timings.plain(x)[0].axis != 0:
                raise UnstreamableError
            self.timings.require_tiling(x)
        length = scan.attrs["length"]
        if loop.totals or not self.timings.is_proportional(length):
            raise UnstreamableError
        states = [self._state(first) for first in firsts]
        new = walk.remake(scan, [*(value for _, value in states), *sequences, *invariants])
        self.nexts |= {state: RESULT(new, index=i) for i, (state, _) in enumerate(states)}
        return new

    def _elapsed(self, size: Dim) -> Tensor:
        """How far an axis of `size` has moved on in the earlier chunks."""
        time, stride = self.timings.time, self.timings.stride
        start = stride * (self.timings.least + 1)
        a, b = (sizes.substitute(size, {time: steps}) for steps in (start, start + stride))
        return self.steps // stride * size_tensor(b - a)

    def _counted(self, node: Tensor) -> Tensor:
        size = node.attrs["size"]
        if node.op is SIZE:
            self.timings.is_proportional(size)  # it raises unless the size is a line
            return self._summary(node + self._elapsed(size))
        if (extra := self.timings.line(size).extra) < 0:
            raise UnstreamableError
        return self._timed(node + self._elapsed(size), Timing(0, extra))

    def _running(self, node: Tensor, x: Tensor) -> Tensor:
        self.timings.require_tiling(x)
        (total, combine, neutral), axis = _RUNNING[node.op], self.timings[x].axis
        if self.timings[x].outer != 1:
            raise UnstreamableError
        part = node if node.op is total else total(x, axes=(axis,))
        dtype = r.accumulator(x.dtype, None) if total is r.SUM else x.dtype
        neutral = neutral if dtype in FLOATS else max(neutral, np.iinfo(dtype).min)
        state, before = self._state(filled(neutral, part.dims, dtype))
        self.nexts[state] = combine(before, e.cast(part, dtype))
        if node is part:
            return self._summary(e.cast(self.nexts[state], x.dtype))
        return self._timed(combine(e.cast(before, x.dtype), node), Timing(axis, 0))

    def _picked(self, node: Tensor, x: Tensor) -> Tensor:
        """The first element of a sequence, or some of its last."""
        timing, length = self.timings.plain(x)
        if self.timings.line(node.attrs["start"]).rate == length.rate:
            return self._summary(node)
        if (node.attrs["start"], node.attrs["size"]) != (0, 1) or timing.ready < 0:
            raise UnstreamableError(AHEAD, timing.cause if timing.ready < 0 else None)
        return self._held(node)

    def _convolved(self, node: Tensor, i: int) -> Tensor:
        (x, filters), before = node.inputs, node.attrs["before"]
        if any(self.timings.line(before[i])):
            if not isinstance(before[i], int):
                raise UnstreamableError(AHEAD)
            head = filled(0, resized(x.dims, self.timings[x].axis, before[i]), x.dtype)
            attrs = node.attrs | {"before": resized(before, i, 0)}
            node = node.op(self._after(head, x), filters, **attrs)
        self.timings.note(node, self.source)
        return node

    def _joined(self, parts: list[Tensor], axis: int) -> Tensor:
        """A concatenation along time, of one sequence and what pads it."""
        lines = [self.timings.line(part.dims[axis]) for part in parts]
        main = max(range(len(parts)), key=lambda i: lines[i].rate)
        x, heads, tails = parts[main], parts[:main], parts[main + 1 :]
        if sum(line.rate for line in lines) != self.timings.plain(x)[1].rate:
            raise UnstreamableError
        if any(line.extra for line in lines[:main]):
            if self.timings.vary(size for head in heads for size in head.dims):
                raise UnstreamableError(AHEAD)
            x, heads = self._after(K.concatenate(heads, axis), x), []
        parts = [part for part in (*heads, x, *tails) if part is x or part.dims[axis] != 0]
        return self._timed(K.concatenate(parts, axis), self.timings.plain(x)[0])

    def _after(self, head: Tensor, x: Tensor) -> Tensor:
        """The sequence `x` with `head` ahead of it. Later chunks have their past there."""
        timing, line = self.timings.plain(x)
        axis, count = timing.axis, self.timings.line(head.dims[timing.axis]).extra
        if timing.ready + count < 0:
            raise UnstreamableError(AHEAD, timing.cause)
        if timing.ready >= 0:
            state, past = self._state(head)
            joined = CONCAT(past, x, axis=axis)
            advance = sizes.maximum(x.dims[axis] - line.extra, 0)
            self.nexts[state] = narrow(joined, axis, advance, count)
        else:
            length = x.dims[axis] + count
            places = IOTA(size=length) + self._elapsed(length)
            at_head = reshape(places < count, resized((1,) * x.ndim, axis, length))
            heads = gather(head, K.minimum(places, count - 1), axis)
            joined = K.where(at_head, heads, self._from_earlier(x, count))
        return self._timed(joined, timing._replace(ready=timing.ready + count))

    def _from_earlier(self, x: Tensor, count: int) -> Tensor:
        """`x` from `count` elements earlier, as in a delay that starts with `x[:, :-1]`.

        The last chunk could not finish those, so they are made from the past of what it could.
        """
        timings, (timing, line) = self.timings, self.timings.plain(x)
        margin = math.ceil(count / line.rate / timings.stride) * timings.stride
        order = [y for y in walk.toposort([x]) if y.op not in (SCAN, CUSTOM)]
        done = {y for y in order if y not in timings or 0 <= timings[y].ready < math.inf}
        dims = resized(self.x.dims, 1, self.x.dims[1] + margin)
        longer = {self.x: filled(0, dims, self.x.dtype)}  # it gives all sizes the margin
        for y in (y for y in walk.toposort([x], done) if y in done):
            longer[y] = y
            if y in timings:
                dims = resized(y.dims, timings[y].axis, int(margin * timings.plain(y)[1].rate))
                longer[y] = self._after(filled(0, dims, y.dtype), y)
        (early,), axis = substitute([x], longer), timing.axis
        early = PAD(early, axis=axis, start=0, step=1, size=early.dims[axis] + count)
        return narrow(early, axis, int(margin * line.rate) - count, x.dims[axis] + count)

    def _count_steps(self) -> None:
        """Add the state `steps`, and drop the states that `y` does not need."""
        stride, least, chunk = self.timings.stride, self.timings.least, size_tensor(self.x.dims[1])
        total, needed = self.steps + chunk, set()
        if stride > 1 or least > 1:  # where no `Stream` checks: in C, in ONNX, or fed by hand
            fits = K.equal(self.steps % stride + chunk % stride, 0)
            fits &= K.minimum(self.steps, chunk) >= least
            message = f"the chunks of this stream need a multiple of {stride} steps"
            message += f", and at least {least}" * (least > stride)
            total = e.CHECK(total, K.equal(self.steps, 0) | fits, message=message, size=0)
            needed.add(self.steps)
        self.nexts[self.steps] = total
        while True:
            read = walk.toposort(prune([self.y, *(self.nexts[state] for state in needed)]))
            if needed.issuperset(found := self.nexts.keys() & read):
                break
            needed |= found
        states = [state for state in self.nexts if state in needed]
        unused = self.unused | {self.steps: size_tensor(0)}
        self.y, *nexts = substitute(
            [self.y, *(self.nexts[state] for state in states)],
            {state: zeros for state, zeros in unused.items() if state not in needed},
        )
        self.nexts = dict(zip(states, nexts, strict=True))


def _is_zero(x: Tensor) -> bool:
    while x.op.view or x.op in (e.IDENTITY, e.CAST):
        x = x.inputs[0]
    return x.op is CONSTANT and not x.attrs["value"].any()
