"""Prove that the rows of a batch are independent, by following the position of the batch axis."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from odin.graph import sizes
from odin.graph.following import FIRST_AXIS, AxisPlace, FollowedAxis, Link, links, links_within
from odin.graph.primitives.movement import BROADCAST
from odin.graph.primitives.scan import Loop
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def row_axes(
    loop: Loop, seeds: Iterable[Tensor], over_rows: Collection[Tensor] = ()
) -> FollowedAxis | None:
    """The batch axis of each value in `loop` that has one, or None if rows interact.

    Axis 0 of each of `seeds` is the batch axis, and so is every axis that runs alongside it.
    Values that are left out are shared by all rows. The sums and contractions in `over_rows` may
    run over the batch.
    """
    return kept_apart(loop, dict.fromkeys(seeds, FIRST_AXIS), over_rows)


def kept_apart(
    loop: Loop,
    seeds: Mapping[Tensor, AxisPlace],
    over_rows: Collection[Tensor] = (),
    aliases: Mapping[Any, Dim] = {},
) -> FollowedAxis | None:
    """`row_axes`, for any axis of the `seeds`. `aliases` names sizes that are equal."""
    forward = list(links_within(loop))
    backward = [link.reversed() for link in forward]
    paired = [_contracted(product) for product in over_rows if product.op.product]
    rows = FollowedAxis(seeds, aliases)
    rows.follow([*forward, *backward, *paired, *(link.reversed() for link in paired)])
    if rows.crosses or any(link.target not in over_rows for link in rows.ends(forward)):
        return None
    for node in (link.source for link in rows.ends(backward)):
        if node.op is not BROADCAST and rows.keys().isdisjoint(node.inputs):
            return None  # it makes the rows out of some other axis
    return rows if all(place.outer == 1 for place in rows.values()) else None


def _contracted(product: Tensor) -> Link:
    """From one operand to the other, since both must have the rows that `product` sums over."""
    left, right = links(product)
    summed = (axis for axis in range(left.source.ndim) if axis not in left.ties)
    return Link(left.source, right.source, {axis: axis for axis in summed})


def names_for(batch: Dim, counts: Iterable[Dim]) -> dict[Any, Dim]:
    """`batch` for each of `counts` that is a plain name."""
    return {s: batch for n in counts for s in sizes.symbols(n) if sizes.of_atom(s) == n}


def stacked_rows(loop: Loop, per_row: Sequence[Tensor], batch: Dim) -> FollowedAxis | None:
    """The rows of each value that is made from the arguments `per_row`; None if they mix.

    This asks less than `row_axes`: the step may stack its rows, and take them apart again.
    """
    aliases = names_for(batch, {x.dims[0] for x in per_row})
    rows = FollowedAxis(dict.fromkeys(per_row, FIRST_AXIS), aliases)
    forward = list(links_within(loop))
    rows.follow(forward)
    if rows.crosses or rows.ends(forward) or not all(map(rows.is_first_in, loop.results)):
        return None
    return rows
