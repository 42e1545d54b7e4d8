"""The conditions under which a padded row gets what it gets alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from odin.graph.following import AxisPlace, FollowedAxis
from odin.graph.padding.facts import Facts, Region, Span, regions
from odin.graph.padding.lengths import GAPS, Lengths
from odin.graph.padding.ranges import Range
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor


class Findings:
    """What has been found so far.

    Attributes:
        facts: of the padded inputs, and of each node that has been followed.
        rows: their place in each of those that has time, unless its spans suit every row.
        needs: sizes that must be zero for a row. One that always is, is left out.
        may_fail: whether padding may fail a check, or put NaN into a gradient.
        pools_rows: whether a result reads several rows.
    """

    def __init__(
        self, lengths: Lengths, facts: Mapping[Tensor, Facts], rows: Mapping[Tensor, AxisPlace]
    ) -> None:
        self.lengths, self.facts = lengths, dict(facts)
        self.rows = FollowedAxis(rows, lengths.aliases)
        self.needs: dict[Dim, None] = {}
        self.may_fail = self.pools_rows = False

    def sizes(self, dims: Iterable[Dim]) -> Dims:
        """`dims`, with one name for sizes that are known to be equal."""
        return tuple(map(self.lengths.canonical, dims))

    def need(self, *zeros: Dim) -> None:
        """Note that each of these sizes must be zero."""
        self.needs |= {x: None for x in zeros if x in self.needs or not self.lengths.is_zero(x)}

    def need_none(self, span: Span) -> None:
        """Note that `span` must have no padding at all."""
        self.need(GAPS, self.lengths.padding(span.size))

    def need_none_before(self, span: Span) -> None:
        """Note that no padding may come before a real step of `span`."""
        self.need(GAPS, span.offset or 0)

    def need_none_after(self, span: Span) -> None:
        """Note that no padding may come after a real step of `span`."""
        self.need(GAPS, self.lengths.padding(span.size) - (span.offset or 0))

    def common(self, a: Span, b: Span) -> Span:
        """The span of what is made from `a` and `b`, element by element."""
        if a.offset is None or b.offset is None or a == b:
            return b if a.offset is None else a
        self.need(self.lengths.alone(a.size - b.size), a.offset - b.offset)
        self.need(GAPS if a.flipped != b.flipped else 0)
        return a

    def merged(self, parts: Sequence[Facts], value: Callable[[Region], Range]) -> Facts:
        """The facts of a tensor that has the axes of all `parts`, and a `value` in each region."""
        spans: dict[int, Span] = {}
        for axis, span in (pair for facts in parts for pair in facts.spans.items()):
            spans[axis] = self.common(spans.get(axis, span), span)
        return Facts({region: value(region) for region in regions(spans)}, spans)
