"""A mask that the user gave, and a function that takes none. Each call's mask decides."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from odin.graph import sizes, walk
from odin.graph.following import FIRST_AXIS
from odin.graph.ops import reductions
from odin.graph.ops.coerce import as_tensor, compute_now, literal
from odin.graph.ops.logic import equal, truth
from odin.graph.padding import ranges
from odin.graph.padding.analysis import PaddingAnalysis
from odin.graph.padding.facts import Span, padded, plain
from odin.graph.padding.lengths import (
    ANYWHERE,
    GAPS,
    LAYOUTS,
    LEAD,
    UNLIKE,
    Lengths,
    as_tensors,
    evaluate,
    symbol_of,
)
from odin.graph.padding.probing import Probe, called, probe, tensors, under
from odin.graph.primitives.elementwise import CHECK, cast, select
from odin.graph.primitives.leaves import CONSTANT, IOTA, size_tensor
from odin.graph.primitives.movement import broadcast, reshape, swap
from odin.graph.primitives.reductions import SUM
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.utils import nest


def call_checked(
    function: Callable[[Any], Any],
    x: Any,
    given: Any,
    mask_after: Callable[[Any, Any], Any],
    message: str,
) -> Any:
    """`function(x)`, which fails with `message` if the padding of `x` would reach a valid result.

    The mask `given` covers `x`, and `mask_after(result, given)` the result. If `x` is one tensor,
    its padding holds zeros.
    """
    call, mask = called(function, x), as_tensor(given)
    if (after := mask_after(call.result, given)) is not None:
        after = mask if after is given else as_tensor(after)
    axes = range(1, mask.ndim) if mask.ndim > 1 else range(mask.ndim)
    values = [ranges.of_tensor(y) for y in under(mask, x)]
    lines = [_Lines(probe(call, mask, axis), mask, axis, values) for axis in axes]
    conditions = [found for each in lines if (found := each.condition(after)) is not None]
    if conditions:
        valid = functools.reduce(operator.and_, conditions)
        x = nest.map_leaves(lambda y: checked(y, valid, message) if isinstance(y, Tensor) else y, x)
    elif not any(each.probe.traced for each in lines):
        return call.result
    return function(x)  # last, so that whatever it keeps is part of the graph


def checked(x: Tensor, valid: Tensor, message: str) -> Tensor:
    """`x`, made to fail with `message` unless all is `valid`: at once, if that is known."""
    if all(map(_is_known, walk.toposort([valid]))):
        if not compute_now([valid])[0].all():
            raise ValueError(message)
        return x
    return CHECK(x, broadcast(reductions.all(valid), x.dims), message=message, size=0)


def _is_known(node: Tensor) -> bool:
    """Whether `node` can be computed now if its inputs can, and nothing can be fed for it."""
    if node.op is CONSTANT:
        return literal(node) is not None
    return node.op.compute is not None and not walk.free_sizes(node)


def unlike_rows(flags: Tensor) -> Tensor:
    """For each step of the bool `flags`, `(batch, time)`, whether it is real in some rows only."""
    count = reductions.sum(flags, 0)
    return (count > 0) & (count < size_tensor(flags.dims[0]))


class _Lines(NamedTuple):
    """The lines of `mask` along `axis`, which are its rows if it is `(batch, time)`.

    `values` has the range of each input that the mask covers.
    """

    probe: Probe
    mask: Tensor
    axis: int
    values: list[ranges.Range]

    def condition(self, after: Tensor | None) -> Tensor | None:
        """Whether the call is right, given the mask `after` it; None if it is for every mask."""
        verdicts, rows = [], _RealSteps(self.mask, self.axis)
        has_own_mask = (
            after is not None and after is not self.mask and self.mask.ndim == after.ndim == 2
        )
        for layout in LAYOUTS:
            analysis = self._analysed(layout)
            lengths = analysis.lengths
            spans = [self._judge(analysis, y, after) for y in tensors(self.probe.call.result)]
            terms = [rows.covers(lengths, span, after) for span in spans if span and has_own_mask]
            if layout == ANYWHERE and not analysis.needs and not terms:
                return None
            zeros = [*lengths.zero_in_layout, *analysis.needs]
            terms += [equal(rows.value(lengths, size), 0) for size in zeros]
            verdicts.append(functools.reduce(operator.and_, terms))
            if all(spans) and not analysis.pools_rows:  # an empty row has no valid result
                verdicts.append(rows.count < 1)
        found: Tensor = reductions.all(functools.reduce(operator.or_, verdicts))
        return found

    def _analysed(self, layout: str) -> PaddingAnalysis:
        call, mask = self.probe.call, self.mask
        covered = under(mask, call.x)
        batch = (covered or [mask])[0].dims[0]
        aliases = {symbol_of(x.dims[0]): batch for x in [mask, *covered]}
        aliases |= {symbol_of(x.dims[self.axis]): self.probe.time for x in [mask, *covered]}
        lengths = Lengths([self.probe.time], aliases, layout)
        span = Span(self.probe.time, LEAD)
        seeds = {x: plain(ranges.of_dtype(x.dtype)) for x in call.read if x.op is not CONSTANT}
        for x in filter(functools.partial(_is_copy, mask=mask), call.read + call.made):
            real = ranges.Range(1, 1) if x.dtype == "bool" else ranges.FINITE
            seeds[x] = padded(self.axis, span, real, ranges.ZERO)
        fill = ranges.ZERO if isinstance(call.x, Tensor) else ranges.ANYTHING
        for x, real in zip(covered, self.values, strict=True):
            seeds[x] = padded(self.axis, span, real, fill)
        with_rows = [x for x in seeds if seeds[x].spans] if self.axis and batch != 1 else []
        analysis = PaddingAnalysis(lengths, seeds, dict.fromkeys(with_rows, FIRST_AXIS))
        analysis.follow(tensors(call.result))

        def sums_time(node: Tensor) -> bool:
            facts = analysis.facts
            return node.op is SUM and len(facts[node].spans) < len(facts[node.inputs[0]].spans)

        may_average = self.probe.takes_one_length and any(map(sums_time, call.made))
        if self.probe.reads_length or may_average:
            analysis.need_none(span)
        return analysis

    def _judge(
        self, analysis: PaddingAnalysis, output: Tensor, after: Tensor | None
    ) -> Span | None:
        """Note what `output` needs, and give its span that the mask `after` it covers, if any.

        Padding that no mask covers must hold zeros, as it does when time is only flattened.
        """
        facts = analysis.facts[output]
        span = facts.spans.get(self.axis)
        if after is None or span is None or span.outer != 1:
            for axis, uncovered in facts.spans.items():
                if not facts.fill(axis).is_only(0):
                    analysis.need_none(uncovered)
            return None
        if after is self.mask and analysis.lengths.is_zero(span.size - self.probe.time):
            analysis.common(span, Span(self.probe.time, LEAD))
        if not analysis.rows.is_first_in(output):
            analysis.need(UNLIKE)
            analysis.pools_rows = True
        return span


class _RealSteps:
    """Where the real steps lie in each line of a mask. Each tensor is `(lines, 1)`."""

    def __init__(self, mask: Tensor, axis: int) -> None:
        flags, self.length = swap(truth(mask), axis, -1), mask.dims[axis]
        flags = reshape(flags, (sizes.product(flags.dims[:-1]), self.length))
        seen = reductions.cumsum(flags, 1)
        self.count = reductions.sum(flags, 1, keepdims=True)
        lead = select(self.count > 0, reductions.sum(seen < 1, 1, keepdims=True), 0)
        end = reductions.sum(seen < self.count, 1, keepdims=True) + cast(self.count > 0, "int64")
        self.extent = end - lead
        unlike = reductions.sum(unlike_rows(flags))
        self.known = {LEAD: lead, GAPS: self.extent - self.count, UNLIKE: unlike}

    def value(self, lengths: Lengths, size: Dim) -> Tensor:
        """`size` for each line."""
        ((total, real),) = lengths.real.items()
        values = as_tensors(size) | {symbol_of(key): x for key, x in self.known.items()}
        values |= {total: size_tensor(self.length), symbol_of(real): self.extent}
        found: Tensor = 0 * self.count + evaluate(size, values)
        return found

    def covers(self, lengths: Lengths, span: Span, mask: Any) -> Tensor:
        """For each line, whether the real steps of `span` cover all that `mask` calls valid."""
        position = IOTA(size=mask.dims[1]) - self.value(lengths, span.offset or 0)
        is_real = (position >= 0) & (position < self.value(lengths, lengths.alone(span.size)))
        found: Tensor = reductions.all(is_real | ~truth(mask), 1, keepdims=True)
        return found


def _is_copy(x: Tensor, mask: Tensor) -> bool:
    """Whether `x` is `mask`, which the function closes over, or is made from the same array."""
    ours, theirs = literal(mask), literal(x)
    if ours is None or theirs is None or theirs.shape[: ours.ndim] != ours.shape:
        return x is mask
    return np.array_equal(ours.ravel() != 0, theirs.ravel() != 0)
