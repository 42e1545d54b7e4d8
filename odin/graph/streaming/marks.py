"""The marks for what a chunk recalls, and among them the past that goes ahead of a sequence."""

import math
from typing import NamedTuple

from odin.graph import sizes, walk
from odin.graph.ops.arithmetic import minimum
from odin.graph.ops.gathering import gather
from odin.graph.ops.logic import where
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.custom import CUSTOM
from odin.graph.primitives.definition import resized
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.movement import CONCAT, PAD, filled, narrow, reshape, unbroadcast
from odin.graph.primitives.scan import SCAN
from odin.graph.sizes import Dim
from odin.graph.streaming.timing import AHEAD, Timing, Timings, UnstreamableError
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor


class Recalled(NamedTuple):
    """The value that the next chunk puts for a mark, and the user's node that needs it."""

    next: Tensor
    source: Tensor


def steps_mark() -> Tensor:
    """A new mark for the number of steps in all the earlier chunks."""
    return e.IDENTITY(size_tensor(0))


class Marks:
    """Makes marks for a graph whose nodes have these `timings`.

    Attributes:
        recalled: the marks. Those of one loop are in the order of its carries.
        steps: a `steps_mark`, which the graph may read already.
        source: the node of the user's that is being rewritten.
    """

    def __init__(self, timings: Timings, steps: Tensor, source: Tensor) -> None:
        self.timings, self.steps, self.source = timings, steps, source
        self.recalled: dict[Tensor, Recalled] = {}

    def _zeros(self, x: Tensor, count: Dim) -> Tensor:
        """So many elements of zeros, to join to the sequence `x`."""
        return filled(0, resized(x.dims, self.timings[x].axis, count), x.dtype)

    def _timed(self, node: Tensor, timing: Timing) -> Tensor:
        self.timings[node] = timing
        return node

    def _recall(self, mark: Tensor, new: Tensor) -> Tensor:
        self.recalled[mark] = Recalled(new, self.source)
        return new

    def _held(self, first: Tensor) -> Tensor:
        mark = e.IDENTITY(first)
        return self._recall(mark, mark)

    def _elapsed(self, size: Dim) -> Tensor:
        """How far an axis of `size` has moved on in the earlier chunks."""
        time, stride = self.timings.time, self.timings.stride
        start = stride * (self.timings.least + 1)
        a, b = (sizes.substitute(size, {time: steps}) for steps in (start, start + stride))
        return self.steps // stride * size_tensor(b - a)

    def _after(self, head: Tensor, x: Tensor) -> Tensor:
        """The sequence `x` with `head` ahead of it. Later chunks have their past there."""
        timing, length = self.timings.plain(x)
        axis, count = timing.axis, self.timings.length(head.dims[timing.axis]).extra
        if timing.ready + count < 0:
            raise UnstreamableError(AHEAD, timing.cause)
        if timing.ready >= 0:
            past = e.IDENTITY(head)
            joined = CONCAT(past, x, axis=axis)
            advance = sizes.maximum(x.dims[axis] - length.extra, 0)
            self._recall(past, narrow(joined, axis, advance, count))
        else:
            size = x.dims[axis] + count
            places = IOTA(size=size) + self._elapsed(size)
            at_head = reshape(places < count, resized((1,) * x.ndim, axis, size))
            if count == 1 or not unbroadcast(head).ndim:
                heads = narrow(head, axis, 0, 1)
            else:
                heads = gather(head, minimum(places, count - 1), axis)
            joined = where(at_head, heads, self._from_earlier(x, count))
        return self._timed(joined, timing._replace(ready=timing.ready + count))

    def _from_earlier(self, x: Tensor, count: int) -> Tensor:
        """`x` from `count` elements earlier, as in a delay that starts with `x[:, :-1]`.

        The last chunk could not finish those, so they are made from the past of what it could.
        """
        timings, (timing, length) = self.timings, self.timings.plain(x)
        margin = math.ceil(count / length.rate / timings.stride) * timings.stride
        order = [y for y in walk.toposort([x]) if y.op not in (SCAN, CUSTOM)]
        done = {y for y in order if y not in timings or 0 <= timings[y].ready < math.inf}
        first: Tensor = timings.time.source
        steps = sizes.of_atom(timings.time) + margin
        longer = {first: self._zeros(first, steps)}  # it gives all sizes the margin
        for y in (y for y in walk.toposort([x], done) if y in done):
            longer[y] = y
            if y in timings:
                longer[y] = self._after(self._zeros(y, int(margin * timings.plain(y)[1].rate)), y)
        (early,), axis = substitute([x], longer), timing.axis
        early = PAD(early, axis=axis, start=0, step=1, size=early.dims[axis] + count)
        return narrow(early, axis, int(margin * length.rate) - count, x.dims[axis] + count)
