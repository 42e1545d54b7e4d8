"""Follow padding through a loop, which may run along time or along something else."""

from collections.abc import Callable, Mapping, Sequence

from odin.graph import walk
from odin.graph.padding import ranges
from odin.graph.padding.facts import Facts, Region, Span
from odin.graph.padding.findings import Findings
from odin.graph.padding.ranges import Range, union
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.scan import Loop
from odin.graph.tensor import Tensor

FollowBody = Callable[[Mapping[Tensor, Facts], Sequence[Tensor]], list[Facts]]


def through(found: Findings, scan: Tensor, follow: FollowBody) -> Callable[[int], Facts]:
    """What gives the facts of each result of `scan`, and notes what that result needs.

    In the body of a loop along time, a value's padding on the axis `now` is its padded steps.
    """
    loop: Loop = scan.attrs["loop"]
    inputs = [found.facts[x] for x in scan.inputs]
    states, sequences, invariants = loop.named_inputs(inputs)
    now = min([0, *(axis for facts in inputs for axis in facts.spans)]) - 1
    time = _time(found, scan, sequences)
    elements = [
        x.moved({axis: axis - 1 for axis in x.spans if axis > 0} | {0: now}) for x in sequences
    ]
    others = dict(zip(loop.sequences + loop.invariants, elements + invariants, strict=True))
    carries = states if time is None else [facts.with_span(now, time) for facts in states]
    while True:
        given = dict(zip(loop.carries, carries, strict=True)) | others
        results = loop.named_results(follow(given, loop.results))
        widened = [
            _widened(found, *pair, now) for pair in zip(carries, results.finals, strict=True)
        ]
        if widened == carries:
            break
        carries = widened

    moving = []  # the states that change in padded steps
    if time is not None:
        pairs = zip(loop.carries, loop.nexts, strict=True)
        moving = [old for old, new in pairs if not _is_kept(found.facts, old, new, now)]
        before, after = found.need_none_before, found.need_none_after
        leading, trailing = (after, before) if loop.reverse else (before, after)
        if loop.limit is not None or set(moving).intersection(walk.toposort(loop.results)):
            leading(time)

    def result(index: int) -> Facts:
        positions, facts = loop.named_results(range(len(loop.results))), results.flat()[index]
        if index in positions.finals:
            if time is not None and loop.carries[index] in moving:
                trailing(time)
            return carries[index].without([now])
        if time is not None:
            facts = facts.with_span(now, time)
        if index in positions.totals:
            if time is not None and not facts.fill(now).is_only(0):
                found.need_none(time)
            return facts.without([now]).mapped(ranges.summed)
        facts = facts.moved({axis: axis + 1 for axis in facts.spans if axis >= 0} | {now: 0})
        if loop.limit is not None:
            facts = facts.mapped(lambda x: union([x, ranges.ZERO]))
        return facts

    return result


def _time(found: Findings, scan: Tensor, sequences: Sequence[Facts]) -> Span | None:
    """The span that the loop runs along, if it runs along time."""
    spans = [facts.spans[0] for facts in sequences if 0 in facts.spans]
    (length,) = found.sizes([scan.attrs["length"]])
    if not spans and not found.lengths.vary(length):
        return None
    time = Span(length, None)
    for span in spans:
        time = found.common(time, span)
    if time.outer != 1:
        found.need_none(time)
    return time._replace(offset=time.offset or 0)


def _widened(found: Findings, old: Facts, new: Facts, now: int) -> Facts:
    """The facts of a state that may be `old` or `new`. A bound that moves, moves all the way."""

    def value(region: Region) -> Range:
        known = old.at(region)
        both = union([known, new.at(region - {now}), new.at(region | {now})])
        wide = ranges.summed(both)
        low = known.low if both.low == known.low else wide.low
        return both._replace(low=low, high=known.high if both.high == known.high else wide.high)

    return found.merged([old, new], value)


def _is_kept(facts: Mapping[Tensor, Facts], old: Tensor, new: Tensor, now: int) -> bool:
    """Whether `new` is `old` in a padded step."""

    def holds(x: Tensor, number: int) -> bool:
        return facts[x].fill(now).is_only(number)

    while new is not old:
        a, b = new.inputs[-2:] if len(new.inputs) > 1 else (new, new)
        if new.op is e.IDENTITY:
            new = new.inputs[0]
        elif new.op is e.WHERE and (holds(new.inputs[0], 0) or holds(new.inputs[0], 1)):
            new = b if holds(new.inputs[0], 0) else a
        elif new.op in (e.ADD, e.MULTIPLY) and any(holds(x, new.op is e.MULTIPLY) for x in (a, b)):
            new = b if holds(a, new.op is e.MULTIPLY) else a
        else:
            return False
    return True
