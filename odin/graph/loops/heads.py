"""Find an axis besides the rows that a step keeps apart, so that a large state runs in pieces.

Each piece is a **head**: some positions of that axis, few enough to stay in the first cache. A
kernel takes one head of one row through all of time, as it does a row.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from odin.graph import costs, sizes
from odin.graph.following import AxisPlace, FollowedAxis
from odin.graph.loops.analysis import Analysis
from odin.graph.loops.rows import kept_apart, names_for
from odin.graph.tensor import Tensor


class Heads(NamedTuple):
    """How many there are, and their axis in each value that has them. All heads share the rest."""

    number: int
    places: FollowedAxis


def has_large_state(known: Analysis) -> bool:
    """Whether one row of some state is too large for the first cache."""
    return any(row_bytes(known, x) > costs.CACHED_STATE for x in known.loop.carries)


def possible_heads(known: Analysis, over_heads: Collection[Tensor] = ()) -> Iterator[Heads]:
    """Each way to cut the states of a loop. The sums in `over_heads` may add up the heads."""
    loop, rows = known.loop, known.rows
    if not rows or not has_large_state(known):
        return
    state = max(loop.carries, key=lambda x: row_bytes(known, x))
    size = row_bytes(known, state)
    counts = {x.dims[at.axis] for x, at in rows.items() if at.inner == 1}
    aliases = names_for(min(counts, key=str, default=1), counts)
    for axis, length in enumerate(state.dims):
        if axis == rows[state].axis or not isinstance(length, int):
            continue
        fitting = costs.CACHED_STATE * length // size
        span = max((n for n in range(1, fitting + 1) if length % n == 0), default=1)
        if span == length or size // length * span * 4 < costs.CACHED_STATE:
            continue
        places = kept_apart(loop, {state: AxisPlace(axis, span)}, over_heads, aliases)
        if places and all(x in places for x in loop.carries):
            yield Heads(length // span, places)


def heads_of(known: Analysis) -> Heads | None:
    """The heads of a loop, if each has results of its own."""
    results = known.loop.results
    if not all(y in known.rows for y in results):
        return None
    return next((x for x in possible_heads(known) if all(y in x.places for y in results)), None)


def row_bytes(known: Analysis, node: Tensor) -> int:
    """About how many bytes one row of `node` has."""
    place = known.rows.get(node)
    dims = [place.inner if place and place.axis == a else n for a, n in enumerate(node.dims)]
    return sizes.estimate(tuple(dims)) * np.dtype(node.dtype).itemsize
