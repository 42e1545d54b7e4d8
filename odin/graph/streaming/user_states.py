"""What the user's own states carry from call to call, so that a stream does not carry it twice."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from odin.graph import sizes, walk
from odin.graph.primitives import elementwise as e, reductions as r
from odin.graph.primitives.convolution import CONV, CONV_INPUT
from odin.graph.primitives.indexing import SCATTER_ADD
from odin.graph.primitives.leaves import IOTA, SIZE
from odin.graph.primitives.movement import CONCAT, PAD, SLICE
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.streaming.axes import recurrent
from odin.graph.streaming.timing import Timings, UnstreamableError
from odin.graph.tensor import Tensor


@dataclass
class ByHand:
    """The parts of a graph that get no state.

    Attributes:
        per_chunk: nodes that mean each chunk by itself, such as a sum that a state adds up.
        carries: for a loop, the positions of the carries that start from a state.
        joins: concatenations that put a state ahead of a sequence.
    """

    per_chunk: set[Tensor] = field(default_factory=set)
    carries: dict[Tensor, set[int]] = field(default_factory=dict)
    joins: set[Tensor] = field(default_factory=set)


def by_hand(outputs: Sequence[Tensor], states: Mapping[Tensor, Tensor], timings: Timings) -> ByHand:
    """What `states` carry. Each is a placeholder, with its next value among `outputs`."""
    survey = _UserStates(outputs, timings)
    for state, new in states.items():
        if _bare(new) is not state:
            survey.add(state, new)
    return survey.finish()


def totals(states: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The next values of those `states` that only add up the calls."""
    return [new for state, new in states.items() if _adds_up(state, new)]


def _adds_up(state: Tensor, new: Tensor) -> bool:
    last = _bare(new)
    return last.op in (e.ADD, e.MULTIPLY, e.MAXIMUM, e.MINIMUM) and any(
        _bare(a) is state and state not in walk.toposort([b])
        for a, b in (last.inputs, last.inputs[::-1])
    )


def require_loop_state(state: Tensor, new: Tensor) -> None:
    """Raise unless `state` starts a loop that ends in `new`. No other can be made to run late."""

    def computes(node: Tensor) -> bool:
        return not (node.op.view or node.op in (e.IDENTITY, CONCAT))

    for end in filter(computes, _back_from([new], computes)):
        firsts = []
        if end.op is RESULT:
            (scan,) = end.inputs
            firsts = scan.attrs["loop"].named_inputs(scan.inputs).states
        index = end.attrs.get("index", 0)
        if state not in walk.toposort(firsts[index : index + 1]):
            raise UnstreamableError(
                f"feeds the state {state.name!r} by hand, in a model that looks ahead. "
                "Feed it from a loop's final state, or leave it to the stream",
                new,
            )


class _UserStates:
    """A state either continues a loop or a sequence, or else it moves once a call."""

    def __init__(self, outputs: Sequence[Tensor], timings: Timings) -> None:
        self.outputs, self.timings, self.nodes = outputs, timings, walk.toposort(outputs)
        self.found = ByHand()
        self.of_calls: set[Tensor] = set()  # what a state that moves once a call is made from
        self.ends: set[Tensor] = set()  # behind these, only other readers ask for a stream

    def is_timed(self, node: Tensor) -> bool:
        return self.timings.vary([node.attrs["length"]] if node.op is SCAN else node.dims)

    def add(self, state: Tensor, new: Tensor) -> None:
        after, needed = walk.dependents(self.nodes, [state]), walk.toposort([new])
        # What the state gives before it meets the chunk.
        direct = walk.dependents((x for x in self.nodes if not self.is_timed(x)), [state])
        joins = {x for x in after if self._has_ahead(x, direct)}
        self.found.joins |= joins
        loops = [x for x in needed if x.op is SCAN and self._continues(x, after, new)]
        if any(sizes.symbols(n) & sizes.symbols(m) for n in state.dims for m in new.dims if n != m):
            self.found.per_chunk.update(x for x in self.nodes if x.op in (IOTA, SIZE))  # it grows
        views = _back_from([new], lambda x: not (x.op.view or x.op is e.IDENTITY))
        cuts = [x for x in views if x.op is SLICE and self.is_timed(x.inputs[0])]
        if any(map(self.is_timed, loops)) or (joins and (cuts or self.is_timed(new))):
            self.found.per_chunk.update(x for x in cuts if self.is_timed(x))  # as `x[:, -3:]`
        else:
            self._moves_once_a_call(state, new, after, direct, is_cut=bool(cuts))

    def _has_ahead(self, node: Tensor, heads: Container[Tensor]) -> bool:
        is_join = node.op is CONCAT and self.timings.vary([node.dims[node.attrs["axis"]]])
        return is_join and node.inputs[0] in heads

    def _continues(self, scan: Tensor, after: Container[Tensor], new: Tensor) -> bool:
        """Note the carries of `scan` that start from the state and end in `new`, if any do."""
        loop = scan.attrs["loop"]
        starts = {i for i in range(len(loop.carries)) if scan.inputs[i] in after}
        results = (x for x in walk.toposort([new]) if x.op is RESULT and x.inputs[0] is scan)
        read = {_bare(loop.results[x.attrs["index"]]) for x in results}
        own = {i for i in starts if _bare(loop.nexts[i]) in read} or starts
        if own:
            self.found.carries.setdefault(scan, set()).update(own)
        return bool(own)

    def _moves_once_a_call(
        self, state: Tensor, new: Tensor, after: set[Tensor], direct: set[Tensor], is_cut: bool
    ) -> None:
        """Such a state is made from each call alone, and what adds to it counts from the call.

        If it only adds up the calls, or ends a sequence of its own, it stands in for one op's
        memory, and the rest streams. Otherwise each call is a frame, as a word is to a sentence.
        """
        meetings = [x for x in after if x.op.elementwise and self._reads_spread(x, direct)]
        region = walk.toposort([new])
        if _adds_up(state, new) or (is_cut and not set(region).isdisjoint(meetings)):
            nearest = _back_from([new], self._remembers)
            region = [x for x in nearest if not (x.op is CONV and self._remembers(x))]
            self.ends.update(meetings)
        self.of_calls.update(region)
        self.ends.update(x for x in region if not self.is_timed(x))
        counts = _back_from(meetings, self._remembers)
        self.found.per_chunk.update(x for x in counts if x.op in (IOTA, r.CUMSUM, r.CUMPROD))
        for scan in (x for x in after if x.op is SCAN and self.is_timed(x)):
            if not direct.isdisjoint(scan.attrs["loop"].named_inputs(scan.inputs).states):
                self.found.per_chunk.add(scan)

    def _reads_spread(self, node: Tensor, direct: Container[Tensor]) -> bool:
        """Whether `node` reads the state, spread or padded along time."""
        spread = (x for x in node.inputs if self.is_timed(x) and (x.op.view or x.op is PAD))
        return any(x.inputs[0] in direct for x in spread)

    def _remembers(self, node: Tensor) -> bool:
        """Whether `node` would get a state in a stream."""
        if node.op in (SCAN, IOTA, CONV_INPUT, SCATTER_ADD):
            return self.is_timed(node)
        if node.op is CONV:
            pairs = zip(node.attrs["dims"], node.attrs["before"], strict=True)
            return any(self.timings.vary([size]) and before != 0 for size, before in pairs)
        if node.op in (r.SUM, r.PROD, r.MAX, r.CUMSUM, r.CUMPROD, PAD, CONCAT):
            axes = node.attrs.get("axes", [node.attrs.get("axis")])
            return self.timings.vary(x.dims[axis] for x in node.inputs for axis in axes)
        return False

    def finish(self) -> ByHand:
        loops = set(filter(self.is_timed, self.found.carries))  # they go on, whatever reads them
        results = [x for x in self.nodes if x.op is RESULT and x.inputs[0] in loops]
        ends = self.ends.difference(results)
        streamed = set(walk.toposort([*self.outputs, *results], ends)) - ends
        self.found.per_chunk |= self.of_calls - streamed
        for scan, own in self.found.carries.items():
            loop = scan.attrs["loop"]
            read = recurrent(loop)
            own.update(i for i, carry in enumerate(loop.carries) if carry not in read)
        return self.found


def _bare(x: Tensor) -> Tensor:
    while x.op is e.IDENTITY or (x.op.view and x.op is not SLICE):
        x = x.inputs[0]
    return x


def _back_from(outputs: Iterable[Tensor], stops: Callable[[Tensor], bool]) -> list[Tensor]:
    """What `outputs` need, up to and with the nearest nodes at which it `stops`."""
    outputs = list(outputs)
    return walk.toposort(outputs, set(filter(stops, walk.toposort(outputs))))
