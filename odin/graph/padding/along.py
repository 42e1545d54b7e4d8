"""Primitives that work along a time axis: those that keep it, and those that consume it."""

import math
from collections.abc import Sequence

from odin.graph import sizes
from odin.graph.following import Link, Sliding, quotient, start_in_reshape, window
from odin.graph.padding.facts import REAL, Facts, Span, regions
from odin.graph.padding.findings import Findings
from odin.graph.padding.lengths import GAPS, symbol_of
from odin.graph.padding.ranges import ZERO, union
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.movement import CONCAT, FLIP, PAD, RESHAPE, SLICE
from odin.graph.primitives.reductions import ARGMAX, CUMPROD, CUMSUM, MAX, PROD, SUM
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_NEUTRAL = {SUM: 0, CUMSUM: 0, PROD: 1, CUMPROD: 1}


def kept(found: Findings, link: Link, facts: Facts, axis: int) -> tuple[Facts, int] | None:
    """The `facts` of an input once its node has worked along this time `axis`, and where that goes.

    It is None if the axis is consumed.
    """
    node, span = link.target, facts.spans[axis]
    if node.op is RESHAPE:
        return _reshaped(found, node, facts, axis)
    if span.outer != 1 or found.sizes([link.source.dims[axis]]) != (span.size,):
        return None
    if node.op is FLIP:
        offset = None if span.offset is None else found.lengths.padding(span.size) - span.offset
        return facts.with_span(axis, Span(span.size, offset, flipped=not span.flipped)), axis
    if node.op in (CUMSUM, CUMPROD):
        if not facts.fill(axis).is_only(_NEUTRAL[node.op]):
            found.need_none_before(span)
            span = span._replace(offset=span.offset or 0)
        return facts.blended(axis).with_span(axis, span), axis
    slid = window(node, axis, link.position)
    if node.op is PAD and slid is None:  # it puts zeros between the steps
        found.need_none(span)
        slid = Sliding(node.attrs["start"])
    is_joined = node.op is CONCAT and sum(axis in found.facts[x].spans for x in node.inputs) > 1
    if slid is None or is_joined:
        return None
    rule = _sliced if node.op is SLICE else _extended
    return rule(found, link, facts, axis, slid), axis


def _reshaped(found: Findings, node: Tensor, facts: Facts, axis: int) -> tuple[Facts, int] | None:
    """A step may become a fixed number of positions, or as many steps may become one position."""
    old, new, span = found.sizes(node.inputs[0].dims), found.sizes(node.dims), facts.spans[axis]
    if (start := start_in_reshape(old, new, axis, span.outer)) is None:
        return None
    target, outer = start
    per_step, per_position = sizes.product(old[axis + 1 :]), sizes.product(new[target + 1 :])
    merged, split = quotient(per_step, per_position), quotient(per_position, per_step)
    factor = split if merged is None else merged
    if factor is None or found.lengths.vary(factor) or not quotient(new[target], outer):
        return None
    size, offset = span.size * factor, (span.offset or 0) * factor
    if merged is None:
        size, offset = sizes.floordiv(span.size, factor), sizes.floordiv(span.offset or 0, factor)
        found.need(GAPS if size * factor != span.size else 0)
        found.need(found.lengths.alone(span.size - size * factor))
        found.need((span.offset or 0) - offset * factor)
    span = Span(size, None if span.offset is None else offset, outer, span.flipped)
    return facts.with_span(axis, span), target


def _negative(size: Dim) -> Dim:
    """A size that is zero unless `size` is negative."""
    return sizes.minimum(size, 0)


def _windows(found: Findings, span: Span, start: Dim, step: int, count: Dim) -> Span:
    """The span of `count` windows, the first of which lies at `start`, and the next `step` on."""
    alone = found.lengths.alone
    shift = (span.offset or 0) + alone(start) - start
    offset = sizes.floordiv(shift, step)
    found.need(shift - offset * step)
    found.need(_negative(offset), _negative(count - offset - alone(count)))
    return Span(count, offset, flipped=span.flipped)


def _sliced(found: Findings, link: Link, facts: Facts, axis: int, slid: Sliding) -> Facts:
    lengths, span, step = found.lengths, facts.spans[axis], slid.step
    start, count = found.sizes([-slid.before, link.target.dims[axis]])
    if span.offset is None and lengths.vary(count):
        return facts.with_span(axis, Span(count, None))
    if span.offset is None:
        return facts.without([axis])
    cut = _windows(found, span, start, step, count)
    if not (count == 1 and start in (0, span.size - 1) and symbol_of(span.size)):
        found.need(GAPS)  # only the first step and the last are the same whatever lies between
    first, length, own = map(lengths.alone, (start, span.size, count))
    if not lengths.vary(count):
        found.need(_negative(first), _negative(length - first - (count - 1) * step - 1))
        return facts.without([axis])
    assert cut.offset is not None
    # Its padding holds real steps if it leaves some out, on a side where it has padding.
    own = sizes.maximum(own, 0)
    before = cut.offset * _negative(step - 1 - first)
    after = _negative(cut.offset + own - count) * _negative(first + step * own - length)
    is_clean = lengths.is_zero(before) and lengths.is_zero(after)
    return (facts if is_clean else facts.blended(axis)).with_span(axis, cut)


def _extended(found: Findings, link: Link, facts: Facts, axis: int, slid: Sliding) -> Facts:
    """For a pad, a concatenation or a convolution."""
    node, span, lengths = link.target, facts.spans[axis], found.lengths
    before, after, count = found.sizes([slid.before, slid.after, node.dims[axis]])
    if node.op is CONV and (before, after, slid.step, slid.reach) == (0, 0, 1, 1):
        return facts
    others = [x for x in node.inputs if x is not link.source] if node.op is CONCAT else []
    added = union([found.facts[x].at(REAL) for x in others] or [ZERO])
    found.need(GAPS)
    # The row alone has `added` right beside its steps, where the batch may have padding.
    if not union([facts.fill(axis), added]).is_only(added.low):
        lead = span.offset or 0
        found.need(lengths.alone(before) * lead)
        found.need(lengths.alone(after) * (lengths.padding(span.size) - lead))
    facts = facts.blended(axis) if node.op is CONV else facts
    return facts.with_span(axis, _windows(found, span, -before, slid.step, count))


def consume(found: Findings, node: Tensor, terms: Facts, axes: Sequence[int]) -> None:
    """Note what it takes for `node` to make the same of these `axes` of its `terms` as alone."""
    if not axes:
        return
    fill, real = union(terms.at(key) for key in regions(axes) if key), terms.at(REAL)
    neutral = 0 if node.op.product else _NEUTRAL.get(node.op) if node.op in (SUM, PROD) else None
    never_wins = node.op in (MAX, ARGMAX) and not fill.nan and fill.high <= real.low
    if node.op is MAX and never_wins and fill.high == real.low > -math.inf:
        found.may_fail |= real.trained  # equal elements share the gradient
    for span in (terms.spans[axis] for axis in axes):
        if span.outer == 1 and (node.op is GATHER or (node.op is ARGMAX and never_wins)):
            found.need_none_before(span)  # positions count from the first real step
        elif not (node.op is MAX and never_wins) and (neutral is None or not fill.is_only(neutral)):
            found.need_none(span)
