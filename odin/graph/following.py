"""Where an axis goes in each primitive. Loops follow the rows by it, and streams time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from odin.graph import sizes, walk
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.custom import CUSTOM
from odin.graph.primitives.movement import CONCAT, PAD, RESHAPE, SLICE, offsets
from odin.graph.primitives.scan import RESULT, SCAN, Loop
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor


class AxisPlace(NamedTuple):
    """A followed axis lies on `axis`, in `outer` runs, with `inner` positions for each entry."""

    axis: int
    inner: Dim = 1
    outer: Dim = 1


FIRST_AXIS = AxisPlace(0)


class Sliding(NamedTuple):
    """Position `i` of a result reads `reach` positions of an axis, from `i * step` on.

    That axis is first made longer, by `before` and `after`. A slice has a negative `before`.
    """

    before: Dim
    after: Dim = 0
    step: int = 1
    reach: int = 1


def window(node: Tensor, axis: int, position: int = 0) -> Sliding | None:
    """How `node` slides along an `axis` of its input at `position`, if it does."""
    attrs = node.attrs
    if node.op is CONV and position == 0:
        i = axis - (node.ndim - 1 - len(attrs["dims"]))
        if 0 <= i < len(attrs["dims"]):
            reach = (node.inputs[1].dims[i] - 1) * attrs["dilation"][i] + 1
            return Sliding(attrs["before"][i], attrs["after"][i], attrs["strides"][i], reach)
    elif node.op is SLICE and axis == attrs["axis"]:
        return Sliding(-attrs["start"], step=attrs["step"])
    elif node.op in (CONCAT, PAD) and axis == attrs["axis"] and attrs.get("step", 1) == 1:
        before = attrs["start"] if node.op is PAD else offsets(node)[position]
        return Sliding(before, node.dims[axis] - before - node.inputs[position].dims[axis])
    return None


def quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if that is seen to be whole."""
    whole = 0 if a == 0 else sizes.floordiv(a, b)
    return whole if whole * b == a and b != 0 else None


def start_in_reshape(old: Dims, new: Dims, axis: int, outer: Dim) -> tuple[int, Dim] | None:
    """On which axis of `new` the `outer` runs of an `axis` of `old` start, and how many there."""
    runs = sizes.product(old[:axis]) * outer
    for target in reversed(range(len(new))):
        count = quotient(runs, sizes.product(new[:target]))
        if count is not None and new[target] != 1:
            return target, count
    return None


class Link(NamedTuple):
    """`source` flows into `target`. `ties` maps each axis that it keeps to its new position.

    `node` makes the link, and has `source` for its input at `position` if it is the `target`.
    """

    source: Tensor
    target: Tensor
    ties: Mapping[int, int]
    node: Tensor | None = None
    position: int = 0

    def reversed(self) -> "Link":
        """The link from `target` back to `source`."""
        ties = {new: old for old, new in self.ties.items()}
        return Link(self.target, self.source, ties, self.node, self.position)


def links(node: Tensor) -> Iterator[Link]:
    """What flows into `node`. For a loop, that is all that flows into its body and within it."""
    if node.op is SCAN:
        yield from map(_copied, node.inputs, node.attrs["loop"].arguments)
        yield from links_within(node.attrs["loop"])
    elif node.op is RESULT:
        loop = node.inputs[0].attrs["loop"]
        yield _copied((loop.carries + loop.outputs + loop.totals)[node.attrs["index"]], node)
    elif node.op is not CUSTOM:  # which only holds a gradient
        ties = node.op.ties(node) if node.op.ties else [()] * len(node.inputs)
        for position, x in enumerate(node.inputs):
            kept = {old: new for old, new in enumerate(ties[position]) if new is not None}
            yield Link(x, node, kept, node, position)


def links_within(loop: Loop) -> Iterator[Link]:
    """The links of the body of `loop`, and those from one step to the next."""
    for node in walk.body(loop):
        yield from links(node)
    yield from map(_copied, loop.nexts, loop.carries)


def _copied(source: Tensor, target: Tensor) -> Link:
    """The two have one shape, or one is the stack of the other along a loop's steps."""
    shift = target.ndim - source.ndim
    return Link(source, target, {axis: axis + shift for axis in range(max(-shift, 0), source.ndim)})


class FollowedAxis(dict[Tensor, AxisPlace]):
    """The place of one axis in each value that has it. `aliases` names sizes that are equal.

    Attributes:
        crosses: whether some value has it in two places, so that each entry meets all others.
    """

    def __init__(self, seeds: Mapping[Tensor, AxisPlace], aliases: Mapping[Any, Dim] = {}) -> None:
        super().__init__(seeds)
        self.aliases = aliases
        self.crosses = False

    def follow(self, given: Iterable[Link]) -> None:
        """Take the axis across the `given` links, as far as it goes."""
        leaving = defaultdict(list)
        for link in given:
            leaving[link.source].append(link)
        pending = [x for x in leaving if x in self]
        while pending:
            for link in leaving[pending.pop()]:
                if (place := self._across(link)) is not None:
                    if link.target not in self:
                        pending.append(link.target)
                    self.crosses |= self.setdefault(link.target, place) != place

    def ends(self, given: Iterable[Link]) -> list[Link]:
        """Those of the `given` links that mix the entries of the axis, or pick among them."""
        return [link for link in given if link.source in self and self._across(link) is None]

    def is_first_in(self, x: Tensor) -> bool:
        """Whether `x` has the axis for its own axis 0, if it has it at all."""
        return self.get(x, FIRST_AXIS) == FIRST_AXIS

    def _across(self, link: Link) -> AxisPlace | None:
        place = self[link.source]
        if (axis := link.ties.get(place.axis)) is not None:
            return place if axis == place.axis else place._replace(axis=axis)
        if link.node is None or link.source.ndim == 0 or link.source.dims[place.axis] == 1:
            return None
        if link.node.op is RESHAPE:
            return self._reshaped(link, place)
        slid = window(link.node, place.axis, link.position) if link.node is link.target else None
        if slid is None or not slid.step == slid.reach == 1:
            return None
        # It may stack whole runs, or take them apart.
        lengths = link.source.dims[place.axis], link.target.dims[place.axis], slid.before
        old, new, before = self._renamed(lengths)
        run = sizes.floordiv(old, place.outer)
        runs = quotient(new, run)
        return place._replace(outer=runs) if runs and quotient(before, run) is not None else None

    def _reshaped(self, link: Link, place: AxisPlace) -> AxisPlace | None:
        old, new = self._renamed(link.source.dims), self._renamed(link.target.dims)
        if (start := start_in_reshape(old, new, place.axis, place.outer)) is None:
            return None
        axis, outer = start
        per_entry = place.inner * sizes.product(old[place.axis + 1 :])
        inner = quotient(per_entry, sizes.product(new[axis + 1 :]))
        return AxisPlace(axis, inner, outer) if inner else None

    def _renamed(self, dims: Iterable[Dim]) -> Dims:
        return tuple(sizes.substitute(size, self.aliases) for size in dims)
