"""What is known of one tensor: where its time axes are, and what its padding holds."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from odin.graph.padding.ranges import Range, union
from odin.graph.sizes import Dim

Region = frozenset[int]
REAL: Region = frozenset()


class Span(NamedTuple):
    """A time axis. From `offset` on it holds what the row alone has there; the rest is padding.

    Attributes:
        size: its padded length.
        offset: None if any would do, as for an axis that a broadcast made.
        outer: how many sequences lie end to end on the axis, after a reshape.
        flipped: whether it runs backwards, so that its gaps are mirrored.
    """

    size: Dim
    offset: Dim | None
    outer: Dim = 1
    flipped: bool = False


class Facts(NamedTuple):
    """The `spans` of a tensor by axis. The time of a loop around it has a negative axis.

    `ranges` has an entry for each region: the elements that are padding on just those axes.
    """

    ranges: Mapping[Region, Range]
    spans: Mapping[int, Span] = {}

    def at(self, region: Region) -> Range:
        """The range in a `region`, which may name axes that are no time axes here."""
        return self.ranges[region.intersection(self.spans)]

    def fill(self, axis: int) -> Range:
        """The range of the padding on `axis`, where all other axes are real."""
        return self.at(frozenset([axis]))

    def with_span(self, axis: int, span: Span) -> "Facts":
        """These facts with `span` on `axis`. If it is new, its padding is like the rest."""
        spans = {**self.spans, axis: span}
        return Facts({region: self.at(region) for region in regions(spans)}, spans)

    def mapped(self, function: Callable[[Range], Range]) -> "Facts":
        """These facts with `function` applied to each range."""
        return self._replace(ranges={key: function(x) for key, x in self.ranges.items()})

    def blended(self, axis: int) -> "Facts":
        """These facts, once real elements may have moved into the padding on `axis`."""
        ranges = {key: union([x, self.ranges[key - {axis}]]) for key, x in self.ranges.items()}
        return self._replace(ranges=ranges)

    def moved(self, axes: Mapping[int, int]) -> "Facts":
        """These facts with each time axis among `axes` at its new position."""
        ranges = {frozenset(axes.get(a, a) for a in key): x for key, x in self.ranges.items()}
        return Facts(ranges, {axes.get(a, a): span for a, span in self.spans.items()})

    def without(self, axes: Collection[int]) -> "Facts":
        """These facts once `axes` are gone. No real element has read their padding."""
        spans = {axis: span for axis, span in self.spans.items() if axis not in axes}
        ranges = {
            key: union(x for other, x in self.ranges.items() if other.difference(axes) == key)
            for key in regions(spans)
        }
        return Facts(ranges | {REAL: self.ranges[REAL]}, spans)


def plain(values: Range) -> Facts:
    """The facts of a tensor with no time axis."""
    return Facts({REAL: values})


def padded(axis: int, span: Span, real: Range, fill: Range) -> Facts:
    """The facts of an input with one time axis."""
    return Facts({REAL: real, frozenset([axis]): fill}, {axis: span})


def regions(axes: Collection[int]) -> Iterator[Region]:
    """Each set of `axes`."""
    for count in range(len(axes) + 1):
        yield from map(frozenset, itertools.combinations(axes, count))
