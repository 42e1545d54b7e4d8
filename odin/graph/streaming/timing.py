"""Follow the time axis through the primitives that need no memory of earlier chunks.

In a stream, a tensor with a time axis holds the end of what it would hold for the whole sequence
so far. Its size there is `rate * steps + extra` for a chunk of `steps`, so the next chunk starts
`rate * steps` elements further on: padding adds `extra` elements, and a slice takes some away.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from odin.graph import sizes, walk
from odin.graph.following import Sliding, links, quotient, window
from odin.graph.ops.attention import is_window_attention
from odin.graph.primitives.custom import CUSTOM
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.movement import BROADCAST, RESHAPE
from odin.graph.primitives.reductions import ARGMAX
from odin.graph.primitives.scan import SCAN
from odin.graph.sizes import Dim, Symbol
from odin.graph.tensor import Tensor

AHEAD = 'looks ahead in time. A convolution or a pooling does not with pad="causal"'
MIXES = "mixes the steps in a way that no state of a fixed size can carry"
OUT_OF_STEP = "gets a sequence whose length is out of step with the input's"
_REMEDIES = {  # for ops that users get without writing them
    ARGMAX: ". Under a mask, STFT and layers with strides use one to find where each row starts: "
    "export them without the mask",
    GATHER: ". Padding by reflection or with the edge is one: pad with a constant, as "
    'torch.stft does with pad_mode="constant"',
}


class UnstreamableError(Exception):
    """`node`, or else the one at hand, cannot be computed chunk by chunk."""

    def __init__(self, reason: str = MIXES, node: Tensor | None = None) -> None:
        self.reason, self.node = reason, node

    @property
    def part(self) -> str:
        """The node at fault, in words."""
        assert self.node is not None
        node, origin = self.node, self.node.origin
        is_loop = node.op is SCAN
        what = f"the loop {node.attrs['loop'].name!r}" if is_loop else f"a {node.op.name!r} op"
        if origin and origin.code and origin.within is None:
            what += f" of {origin.code.co_qualname.rpartition('<locals>.')[2]}"
        return what

    @property
    def problem(self) -> str:
        """That node and the reason."""
        assert self.node is not None
        return f"{self.part} {self.reason}{_REMEDIES.get(self.node.op, '')}"


class Length(NamedTuple):
    """A size, as `rate * steps + extra`."""

    rate: Fraction
    extra: int


class Timing(NamedTuple):
    """How time runs through a tensor.

    Attributes:
        ready: its first `rate * steps + ready` elements are final, whatever chunks follow. It is
            infinite if all the elements are alike, and negative since `cause` looked ahead.
        outer: how many sequences lie end to end on the axis, after a reshape.
    """

    axis: int
    ready: float
    outer: Dim = 1
    cause: Tensor | None = None


class Timings(dict[Tensor, Timing]):
    """The timing of each node that has a time axis, for chunks whose length is the symbol `time`.

    All of it holds for chunks of at least `least` steps, and of a multiple of `stride`.
    """

    def __init__(self, time: Symbol) -> None:
        self.time = time
        self.stride, self.least = 1, 0

    def vary(self, dims: Iterable[Dim]) -> bool:
        """Whether any of `dims` depends on the length of the chunk."""
        return any(self.time in sizes.symbols(size) for size in dims)

    def axes(self, node: Tensor) -> list[int]:
        """The axes of `node` whose size depends on the length of the chunk."""
        return [axis for axis, size in enumerate(node.dims) if self.vary([size])]

    def length(self, size: Dim) -> Length:
        """`size` as a `Length`, which no other free size may change."""
        first, second = self._lengths(size)
        if first != second:
            raise UnstreamableError
        return first

    def is_proportional(self, size: Dim) -> bool:
        """Whether the values of `size` for the chunks add up to its value for the whole."""
        return all(rate > 0 and extra == 0 for rate, extra in self._lengths(size))

    def tiled_axis(self, node: Tensor) -> int | None:
        """The one axis of `node` that grows in step with time, going by its shape alone."""
        axes = self.axes(node)
        try:  # on a copy, since a shape alone sets no stride
            tiles = len(axes) == 1 and Timings(self.time).is_proportional(node.dims[axes[0]])
        except UnstreamableError:
            return None
        return axes[0] if tiles else None

    def _lengths(self, size: Dim) -> list[Length]:
        others = sizes.symbols(size) - {self.time}
        return [self._length(sizes.substitute(size, dict.fromkeys(others, n))) for n in (101, 103)]

    def _length(self, size: Dim) -> Length:
        total = Length(Fraction(0), 0)
        for monomial, coefficient in sizes.terms_of(size).items():
            rate, extra = Fraction(0), coefficient
            for a, b in (self._atom(atom) for atom, power in monomial for _ in range(power)):
                if a and rate:
                    raise UnstreamableError
                rate, extra = rate * b + extra * a, extra * b
            total = Length(total.rate + rate, total.extra + extra)
        return total

    def _atom(self, atom: sizes.Atom) -> Length:
        if isinstance(atom, Symbol):
            return Length(Fraction(1), 0)
        a, b = self._length(atom.left), self._length(atom.right)
        if atom.function == "floordiv" and not b.rate and b.extra:
            self.stride = math.lcm(self.stride, (a.rate / b.extra).denominator)
            return Length(a.rate / b.extra, a.extra // b.extra)
        if atom.function not in ("max", "min"):
            raise UnstreamableError
        if a.rate != b.rate:  # from where the lines cross, the same one always wins
            self.least = max(self.least, math.ceil((b.extra - a.extra) / (a.rate - b.rate)))
        return max(a, b) if atom.function == "max" else min(a, b)

    def plain(self, x: Tensor) -> tuple[Timing, Length]:
        """The timing and the length of `x`, whose time axis must hold one sequence."""
        timing, length = self[x], self.length(x.dims[self[x].axis])
        if timing.outer != 1 or length.rate <= 0:
            raise UnstreamableError
        return timing._replace(ready=min(timing.ready, length.extra)), length

    def require_tiling(self, x: Tensor) -> None:
        """Require that the chunks of `x` are final, with neither gaps nor overlaps."""
        if self[x].ready < 0:
            raise UnstreamableError(AHEAD, self[x].cause)
        if not self.is_proportional(x.dims[self[x].axis]):
            raise UnstreamableError(OUT_OF_STEP)

    def window(self, node: Tensor) -> Sliding | None:
        """How `node` slides along time, if it does so in its first input, and no other has time."""
        x, *others = node.inputs or [node]
        return window(node, self[x].axis) if x in self and self.keys().isdisjoint(others) else None

    def note(self, node: Tensor, source: Tensor) -> None:
        """Find the timing of `node`, if it has one. `source` is the node to blame for it."""
        if node.op is SCAN:
            self._through_loop(node, source)
        elif node.op is not CUSTOM:
            timing = self._follow(node, source)
            if self.axes(node) != ([] if timing is None else [timing.axis]):
                raise UnstreamableError
            if timing is not None:
                self[node] = timing

    def _follow(self, node: Tensor, source: Tensor) -> Timing | None:
        axis = next(iter(self.axes(node)), None)
        if is_window_attention(node) and axis == 1:
            return self._attended(node)
        incoming = list(links(node))
        timings = [self[link.source] for link in incoming if link.source in self]
        if node.op is BROADCAST and not timings:
            return None if axis is None else Timing(axis, math.inf)
        if node.op is RESHAPE and timings and axis is not None:
            return self._reshaped(node, axis)
        if (slid := self.window(node)) is not None:
            return self._slid(node, slid, source)
        if node.op is not BROADCAST and self.vary(walk.free_sizes(node)):
            raise UnstreamableError("depends on the length of the whole sequence")
        if not timings:
            return None
        for link in incoming:
            becomes_time = [old for old, new in link.ties.items() if new == axis]
            if becomes_time != ([self[link.source].axis] if link.source in self else []):
                raise UnstreamableError
        assert axis is not None
        return _together(timings)._replace(axis=axis)

    def _slid(self, node: Tensor, slid: Sliding, source: Tensor) -> Timing:
        timing, given = self.plain(node.inputs[0])
        made = self.length(node.dims[timing.axis])
        ahead = self.length(slid.reach - 1 - slid.before)  # the last element that the first reads
        if ahead.rate or made.rate * slid.step != given.rate:
            raise UnstreamableError
        ready = min(-((ahead.extra - timing.ready) // slid.step), made.extra)
        cause = timing.cause if timing.ready < 0 else source
        return Timing(timing.axis, ready, 1, cause)

    def _attended(self, node: Tensor) -> Timing:
        found = []
        for x in node.inputs:
            if x not in self or self[x].axis != 1:
                raise UnstreamableError
            past = self.length(x.dims[1] - node.dims[1]).extra
            found.append(self.plain(x)[0]._replace(ready=self.plain(x)[0].ready - past))
        return _together(found)

    def _reshaped(self, node: Tensor, axis: int) -> Timing:
        (x,) = node.inputs
        old = self[x]
        sequences = sizes.product(x.dims[: old.axis]) * old.outer
        outer = quotient(sequences, sizes.product(node.dims[:axis]))
        if outer == old.outer and x.dims[old.axis] == node.dims[axis]:
            return old._replace(axis=axis)
        if outer is None:
            raise UnstreamableError
        if old.ready < 0 or not self.is_proportional(x.dims[old.axis]):
            before = self.length(sizes.floordiv(x.dims[old.axis], old.outer))
            after = self.length(sizes.floordiv(node.dims[axis], outer))
            if before.rate <= 0 or after.extra * before.rate != before.extra * after.rate:
                raise UnstreamableError
            ready = min(old.ready, before.extra) * after.rate // before.rate
            return Timing(axis, ready, outer, old.cause)
        if not self.is_proportional(node.dims[axis]):
            raise UnstreamableError
        self._lengths(sizes.floordiv(node.dims[axis], outer))  # each sequence needs whole elements
        return Timing(axis, 0, outer)

    def _through_loop(self, scan: Tensor, source: Tensor) -> None:
        """For a loop that runs along something else, and must treat each time by itself."""
        loop = scan.attrs["loop"]
        if self.vary([scan.attrs["length"]]):
            raise UnstreamableError
        for argument, x in zip(loop.arguments, scan.inputs, strict=True):
            if x in self:
                given = self[x]._replace(axis=self[x].axis - (argument in loop.sequences))
                self[argument] = _together([given, self.get(argument, given)])  # loops share bodies
        carries = {a: b for a, b in zip(loop.carries, loop.nexts, strict=True) if a in self}
        while True:
            for node in walk.body(loop)[len(loop.arguments) :]:
                if self.window(node) is not None:
                    raise UnstreamableError  # each step would need a context of its own
                self.note(node, source)
            merged = {a: _together([self[a], self.get(b, self[a])]) for a, b in carries.items()}
            if all(self[a] == timing for a, timing in merged.items()):
                return
            self.update(merged)


def _together(timings: list[Timing]) -> Timing:
    """The timing of what is made from these, element by element."""
    if len({timing.outer for timing in timings if timing.ready < math.inf}) > 1:
        raise UnstreamableError
    return min(timings, key=lambda timing: timing.ready)
