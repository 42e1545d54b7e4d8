"""Turn a graph that looks a bounded way ahead into one that does not, and gives its outputs late.

A tensor whose first `rate * steps + ready` elements are final becomes one that ends there. If
`ready` is negative, it starts at that position too. What lies outside the sequence is arbitrary,
so whatever pads, loops or adds up along time masks it. A last chunk of filler brings out the rest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from odin.graph import sizes, walk
from odin.graph.following import Sliding, window
from odin.graph.ops.arithmetic import maximum
from odin.graph.ops.attention import is_window_attention, window_attention
from odin.graph.ops.logic import where
from odin.graph.ops.tiling import extend
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.custom import CUSTOM_RESULT
from odin.graph.primitives.definition import resized
from odin.graph.primitives.leaves import IOTA, NOISE, SIZE, argument, size_tensor
from odin.graph.primitives.movement import (
    BROADCAST,
    CONCAT,
    PAD,
    RESHAPE,
    SLICE,
    broadcast,
    narrow,
    reshape,
    unbroadcast,
)
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.sizes import Dim
from odin.graph.streaming.chunking import RUNNING, neutral
from odin.graph.streaming.respelling import keeping_labels, respelled
from odin.graph.streaming.timing import AHEAD, Length, Timing, Timings, UnstreamableError
from odin.graph.tensor import Tensor


class LateOutput(NamedTuple):
    """An output with `rate` elements for each step, of which the first `lag` are zeros.

    The first `rest` elements of the filler's chunk end it.
    """

    axis: int
    rate: Fraction = Fraction(1)
    lag: int = 0
    rest: int = 0


class Delay(NamedTuple):
    """A sequence of `least` steps or more ends with a chunk of `filler` steps.

    `outputs` has None for each that is no sequence. `counter` names the state that counts steps.
    """

    outputs: list[LateOutput | None]
    filler: int = 0
    least: int = 0
    counter: str = ""

    @property
    def steps(self) -> int:
        """How late the first output that is a sequence comes, in its own steps."""
        return next((y.lag for y in self.outputs if y is not None), 0)


class Clock(NamedTuple):
    """The `steps` of the earlier chunks, whether this one is filler, and the number of `rows`."""

    steps: Tensor
    ended: Tensor
    rows: Dim


def delayed(
    outputs: Sequence[Tensor], timings: Timings, clock: Clock
) -> tuple[list[Tensor], Delay]:
    """The late `outputs`, or else it raises `UnstreamableError`. `timings` gains the stride."""

    def simpler(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is CUSTOM_RESULT:
            return inputs[0]
        form = respelled(node, inputs, timings)
        return walk.remake(node, inputs) if form is None else form

    outputs = walk.transform(outputs, keeping_labels(simpler), {x: x for x in timings})
    trial = _Delaying(outputs, timings, clock, 0)  # sums over time must know the filler's length
    timings.stride = trial.timings.stride
    filler = math.ceil(trial.filler / timings.stride) * timings.stride
    final = _Delaying(outputs, timings, clock, filler)
    return final.outputs, Delay(final.late, filler, final.timings.least)


class _Delaying:
    """The rewrite. `timings` are those of the old nodes, and `new` has what each becomes."""

    def __init__(
        self, outputs: Sequence[Tensor], given: Timings, clock: Clock, filler: int
    ) -> None:
        self.timings, self.clock, self.filler = Timings(given.time), clock, Fraction(filler)
        self.timings.update(given)
        self.new = {x: x for x in given}
        self.padded: dict[Tensor, tuple[Tensor, int, Any]] = {}  # what `_ahead` made each from
        self.loops: dict[Tensor, int] = {}  # the `ready` of the results
        walk.transform(outputs, keeping_labels(self._blaming), self.new)

        sequences = [y for y in outputs if y in self.timings]
        rates = [self._length(y).rate for y in sequences]
        # The fewest steps in which each output has a whole number of elements.
        unit = Fraction(
            math.lcm(*(r.denominator for r in rates)), math.gcd(*(r.numerator for r in rates)) or 1
        )
        waits = (-self._ready(y) / rate for y, rate in zip(sequences, rates, strict=True))
        wait = math.ceil(max([Fraction(0), *waits]) / unit) * unit
        self.outputs, self.late = [self.new[y] for y in outputs], list[LateOutput | None]()
        for i, y in enumerate(outputs):
            late = None
            if y in self.timings:
                timing, (rate, extra) = self.timings.plain(y)
                lag = int(wait * rate)
                late = LateOutput(timing.axis, rate, lag, lag + extra)
                self.filler = max(self.filler, late.rest / rate)
                self.outputs[i] = self._masked(y, self._span(y, -lag, -lag), -lag, head=0)
            self.late.append(late)

    def _blaming(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        try:
            return self._visit(node, inputs)
        except UnstreamableError as error:
            error.node = node if error.node is None else error.node
            raise

    def _visit(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        timings, op, attrs = self.timings, node.op, node.attrs
        if op is SCAN:
            return self._loop(node, inputs)
        if op is RESULT and node.inputs[0] in self.loops:
            if axes := timings.axes(node):
                outer: Dim = 1
                if not timings.vary([node.inputs[0].attrs["length"]]):
                    timings.note(node, node)
                    outer = timings[node].outer
                timings[node] = Timing(axes[0], self.loops[node.inputs[0]], outer)
            return walk.remake(node, inputs)
        if op is SIZE and timings.vary([attrs["size"]]):
            rate, extra = timings.length(attrs["size"])
            so_far = size_tensor(self._size(rate, 0)) + int(extra - self.filler * rate)
            is_length = any(x.dims[t.axis] == attrs["size"] for x, t in timings.items())
            return maximum(so_far, 1) if is_length else so_far  # an early mean has no terms yet
        if op in (IOTA, NOISE) and (axes := timings.axes(node)):
            timings[node] = Timing(axes[0], timings.length(node.dims[axes[0]]).extra)
            return self._stepwise(node, min(ready := self._ready(node), 0), ready)
        x = next((x for x in node.inputs if x in timings), None)
        if x is not None and timings[x].axis in attrs.get("axes", [attrs.get("axis")]):
            if op in RUNNING:
                return self._running(node, x)
            if op is SLICE and isinstance(attrs["size"], int):
                return self._picked(node, x)
            if op is CONCAT:
                return self._joined(node)
        timings.note(node, node)
        if node not in timings:
            return _for_any_length(node, inputs, timings)
        if timings[node].ready == math.inf:
            return node  # `_span` makes it, at any length
        if (slid := timings.window(node)) is not None:
            return self._slid(node, slid)
        ready = self._ready(node)
        if op is RESHAPE:
            ready -= ready % (self._length(node).rate / self._length(node.inputs[0]).rate).numerator
            timings[node] = timings[node]._replace(ready=ready)
        return self._stepwise(node, min(ready, 0), ready)

    def _length(self, x: Tensor) -> Length:
        timing = self.timings[x]
        length = self.timings.length(sizes.floordiv(x.dims[timing.axis], timing.outer))
        if length.rate <= 0:
            raise UnstreamableError
        return length

    def _ready(self, x: Tensor) -> int:
        return int(min(self.timings[x].ready, self._length(x).extra))

    def _size(self, rate: Fraction, extra: int) -> Dim:
        steps = sizes.of_atom(self.timings.time)
        return sizes.floordiv(steps * rate.numerator, rate.denominator) + extra

    def _span(self, x: Tensor, start: int, stop: int, head: Any = None, tail: Any = None) -> Tensor:
        """`x` from the position `start` up to `rate * steps + stop`.

        It has `head` before the sequence and `tail` after it, unless those are None.
        """
        timing, ready = self.timings[x], self._ready(x)
        first = min(ready, 0)
        if timing.ready < math.inf:
            value = self.new[x]
        elif head is None and tail is None:
            return self._stepwise(x, start, stop)
        else:
            value = self._stepwise(x, first, ready)
        value = self._masked(x, value, first, head, tail)
        if (start, stop) == (first, ready):
            return value
        if timing.outer != 1:
            raise UnstreamableError
        if start < first:
            value = self._ahead(value, timing.axis, first - start, head)
        size = self._size(self._length(x).rate, stop - start)
        return narrow(value, timing.axis, max(start - first, 0), size)

    def _ahead(self, value: Tensor, axis: int, count: int, fill: Any) -> Tensor:
        """`value` after `count` elements of `fill`. For None any will do, so pasts can merge."""
        if fill is None and value in self.padded:
            value, earlier, fill = self.padded[value]
            count += earlier
        longer = extend(value, axis, count, 0, (0 if fill is None else fill, 0))
        self.padded[longer] = value, count, fill
        return longer

    def _is_inside(self, x: Tensor, value: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Whether each element of a span of `x` is not before the sequence, and not after it."""
        timing, (rate, extra) = self.timings.plain(x)
        size = value.dims[timing.axis]
        position = reshape(IOTA(size=size) + start, resized((1,) * x.ndim, timing.axis, size))
        end = self.clock.steps * rate.numerator // rate.denominator + extra
        return position >= 0, where(self.clock.ended, position < end, True)

    def _masked(
        self, x: Tensor, value: Tensor, start: int, head: Any = None, tail: Any = None
    ) -> Tensor:
        if head is not None and start < 0:
            value = where(self._is_inside(x, value, start)[0], value, head)
        if tail is not None:
            value = where(self._is_inside(x, value, start)[1], value, tail)
        return value

    def _stepwise(self, node: Tensor, start: int, stop: int) -> Tensor:
        """A span of a `node` that takes each step of its inputs by itself."""
        timing, rate = self.timings[node], self._length(node).rate
        size = self._size(rate, stop - start)
        if is_window_attention(node):
            past = self._length(node.inputs[1]).extra - self._length(node).extra
            queries, *seen = node.inputs
            fill = None if past else 0  # with no padding to hide it, a NaN outside would spread
            spans = (self._span(x, start, stop + past, fill, fill) for x in seen)
            return window_attention(self._span(queries, start, stop), *spans)  # type: ignore[no-any-return]
        if node.op is IOTA:
            return IOTA(size=size) + start
        inputs = [self.new[x] for x in node.inputs]
        for i, x in enumerate(node.inputs):
            if x in self.timings:
                scale = self._length(x).rate / rate
                inputs[i] = self._span(x, int(start * scale), int(stop * scale))
        if node.op in (BROADCAST, RESHAPE, NOISE):
            dims = resized(node.dims, timing.axis, timing.outer * size)
            return node.op(*inputs, **node.attrs | {"dims": dims})
        if node.op is e.CHECK and timing.outer == 1:
            begun, goes_on = self._is_inside(node, inputs[1], start)
            inputs[1] = inputs[1] | ~(begun & goes_on)
        return _for_any_length(node, inputs, self.timings)

    def _slid(self, node: Tensor, slid: Sliding) -> Tensor:
        x, attrs, axis = node.inputs[0], node.attrs, self.timings[node].axis
        ready, before = self._ready(node), self.timings.length(slid.before).extra
        start = min(ready, 0) * slid.step - before
        stop = (ready - 1) * slid.step - before + slid.reach
        size = self._size(self._length(node).rate, max(ready, 0))
        if node.op is SLICE:
            return narrow(self._span(x, start, stop), axis, 0, size, slid.step)
        if node.op is PAD:
            return self._span(x, start, stop, head=0, tail=0)
        seen = self._span(x, start, stop, 0 if before else None, 0 if slid.after != 0 else None)
        i = axis + 1 + len(attrs["dims"]) - node.ndim
        changes: Mapping[str, Dim] = {"before": 0, "after": 0, "dims": size}
        own = {key: resized(attrs[key], i, value) for key, value in changes.items()}
        return CONV(seen, self.new[node.inputs[1]], **attrs | own)

    def _joined(self, node: Tensor) -> Tensor:
        """A concatenation of one sequence, and of what pads it with one value on each side."""
        axis, parts = node.attrs["axis"], node.inputs
        rates = [self.timings.length(part.dims[axis]).rate for part in parts]
        main = rates.index(max(rates))
        x, slid = parts[main], window(node, axis, main)
        if sum(rates) != rates[main] or slid is None:
            raise UnstreamableError
        before = self.timings.length(slid.before).extra
        timing, _ = self.timings.plain(x)
        ready = int(timing.ready) + before
        self.timings[node] = timing._replace(ready=ready)
        fills = self._fill(parts[:main], axis), self._fill(parts[main + 1 :], axis)
        return self._span(x, min(ready, 0) - before, ready - before, *fills)

    def _fill(self, parts: Sequence[Tensor], axis: int) -> Tensor | None:
        if not parts:
            return None
        source = unbroadcast(parts[0])
        aligned = (1,) * (parts[0].ndim - source.ndim) + source.dims
        if len(parts) > 1 or aligned[axis] != 1 or source in self.timings:
            raise UnstreamableError("pads time with several values, which no delay can follow")
        return self.new[source]

    def _so_far(self, x: Tensor) -> int:
        """The `stop` at which `x` is as long as for the steps before the last filler's worth."""
        rate, extra = self.timings.plain(x)[1]
        self.filler = max(self.filler, (extra - min(self._ready(x), 0)) / rate)
        return extra - math.ceil(self.filler * rate)

    def _running(self, node: Tensor, x: Tensor) -> Tensor:
        if RUNNING[node.op][0] is node.op:
            start = self._so_far(x)
        else:
            start = min(self._ready(x), 0)
            self.timings[node] = self.timings[x]._replace(ready=start)
        terms = self._masked(x, self._span(x, start, start), start, neutral(node.op, x.dtype))
        return node.op(terms, **node.attrs)

    def _picked(self, node: Tensor, x: Tensor) -> Tensor:
        """The first element of a sequence, or some of its last."""
        start, (rate, extra) = self.timings.length(node.attrs["start"]), self._length(x)
        if start.rate == rate:
            stop = self._so_far(x)
            last = self._span(x, stop + start.extra - extra, stop)
            return SLICE(last, **node.attrs | {"start": self._size(rate, 0)})
        if (node.attrs["start"], node.attrs["size"]) != (0, 1) or self._ready(x) < 0:
            raise UnstreamableError(AHEAD)
        return SLICE(self._span(x, 0, 0), **node.attrs)

    def _loop(self, scan: Tensor, inputs: list[Tensor]) -> Tensor:
        loop, timings = scan.attrs["loop"], self.timings
        timed = [x for x in scan.inputs if x in timings]
        if not timed and not timings.vary([scan.attrs["length"]]):
            return walk.remake(scan, inputs)
        start = self.loops[scan] = min([0, *map(self._ready, timed)])
        pairs = zip(scan.inputs, inputs, strict=True)
        inputs = [self._span(x, start, start) if x in timings else new for x, new in pairs]
        if not timings.vary([scan.attrs["length"]]):  # its step has their sizes
            timings.note(scan, scan)
            if any(self._length(x).extra for x in timed):
                raise UnstreamableError
            return walk.remake(scan, inputs)
        if not timed or timed != loop.named_inputs(scan.inputs).sequences:
            raise UnstreamableError
        states, sequences, invariants = loop.named_inputs(inputs)
        length, (rate, extra) = sequences[0].dims[0], self._length(timed[0])
        self.filler = max(self.filler, (extra - start) / rate)
        begun, goes_on = self._is_inside(timed[0], sequences[0], start)
        flags, nexts = [], []
        for old, new in zip(loop.carries, loop.nexts, strict=True):
            # With the rows spelled out, each may have begun at a time of its own.
            dims = tuple(
                n if n == self.clock.rows or not isinstance(n, int) else 1 for n in old.dims
            )
            each = reshape(begun & goes_on, (length, *[1] * old.ndim))
            sequences.append(broadcast(each, (length, *dims)))
            flags.append(argument(dims, "bool"))
            nexts.append(where(flags[-1], new, old))
        loop = replace(loop, sequences=(*loop.sequences, *flags), nexts=tuple(nexts))
        return SCAN(*states, *sequences, *invariants, loop=loop, length=length)


def _for_any_length(node: Tensor, inputs: Sequence[Tensor], timings: Timings) -> Tensor:
    """`node` on `inputs`. What it requires of the sequence's length, it does not of a chunk's."""
    if "requirements" not in node.attrs:
        return walk.remake(node, inputs)
    kept = (r for r in node.attrs["requirements"] if not timings.vary([r.left, r.right]))
    return e.IDENTITY(*inputs, **node.attrs | {"requirements": tuple(kept)})
