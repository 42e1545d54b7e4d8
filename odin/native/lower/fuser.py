"""The one fuser: which values get memory, and which work shares its loops.

A lazy node is computed where it is read, unless that would compute it twice. The body of a loop
and the work around loops differ only in which nodes are lazy, and how the others run.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.movement import BROADCAST, RESHAPE
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

_LONGEST_EXPRESSION = 80  # also bounds the recursion that lowers one


class Write(NamedTuple):
    """Write `source` to `target`: a stored node, or `(kind, position)` among a loop's own arrays.

    Attributes:
        reduction, axes: combine with what is there, and along these axes.
        window: `(axis, start, step)`, to write only a part of the target.
        clears: fill the target first, with zero or the identity of the reduction.
        flat: ignore the target's shape, and write in C order.
        read_from: the place of `source`, if that is not its own.
        last: write it after the rest of its nest, which may read what it replaces.
    """

    source: Tensor
    target: Hashable
    reduction: Primitive | None = None
    axes: tuple[int, ...] = ()
    window: tuple[int, Dim, int] | None = None
    clears: bool = False
    flat: bool = False
    read_from: Hashable = None
    last: bool = False


class Nest(NamedTuple):
    """Writes that share their loops, over `dims`."""

    dims: Dims
    writes: list[Write]


Stage = Nest | Tensor  # a tensor runs by itself, as a product does
StageIndex = tuple[int, int]  # the phase, and the place among its stages


class Fuser(ABC):
    """`stages[phase]` lists what runs, in order. `reads`, `read_at` and `written` go by position.

    `nodes` are those to compute, and `roots` the writes that must happen, each in its phase.
    """

    def __init__(
        self,
        nodes: Sequence[Tensor],
        phase: Mapping[Tensor, int],
        roots: Sequence[tuple[int, Write]] = (),
        in_memory: Iterable[Tensor] = (),
    ) -> None:
        self._phase, self._computed = phase, set(nodes)
        self._depth: dict[Tensor, int] = defaultdict(int)
        for node in nodes:
            inner = max((self._depth[x] for x in node.inputs), default=-2)
            self._depth[node] = inner + (2 if self.ends_a_nest(node) else 0)
        self.stored = set(in_memory)
        self._choose_stored(nodes, roots)
        self.stages: dict[int, list[Stage]] = defaultdict(list)
        self.reads: dict[StageIndex, set[Tensor]] = defaultdict(set)
        self.written: dict[Hashable, list[StageIndex]] = defaultdict(list)
        self.read_at: dict[Tensor, list[StageIndex]] = defaultdict(list)
        self._loads: dict[Tensor, dict[Tensor, bool]] = {}
        work = [(phase[x], item) for x in nodes if x in self.stored for item in self._work(x)]
        for when, item in sorted([*work, *roots], key=lambda pair: self.rank(pair[1])):
            self._place(when, item)

    @abstractmethod
    def is_lazy(self, node: Tensor) -> bool:
        """Whether an element of `node` follows from one element of each input."""

    @abstractmethod
    def shape(self, node: Tensor) -> Dims:
        """The loops that `node` needs."""

    @abstractmethod
    def writes(self, node: Tensor) -> list[Write] | None:
        """How a node that is not lazy is made; None if it is a stage of its own."""

    def is_aligned(self, node: Tensor, i: int) -> bool:
        """Whether an element of a lazy node reads the very same element of its input `i`."""
        return node.op.elementwise or node.op is RESHAPE

    def spreads(self, node: Tensor, i: int) -> bool:
        """Whether many elements of a lazy node read one element of its input `i`."""
        return node.op is BROADCAST and self.shape(node.inputs[i]) != self.shape(node)

    def ends_a_nest(self, node: Tensor) -> bool:
        """Whether what reads `node` comes in a later nest than its inputs."""
        return not self.is_lazy(node)

    def may_repeat(self, node: Tensor) -> bool:
        """Whether a lazy node is cheaper to compute again than to store."""
        return node.op.view

    def may_join(self, position: StageIndex, nest: Nest, loads: Mapping[Tensor, bool]) -> bool:
        """Whether a write of the right shape, which reads `loads`, should share `nest`."""
        return True

    def _work(self, node: Tensor) -> Sequence[Write | Tensor]:
        writes = [Write(node, node)] if self.is_lazy(node) else self.writes(node)
        return [node] if writes is None else writes

    def _choose_stored(self, nodes: Sequence[Tensor], roots: Sequence[tuple[int, Write]]) -> None:
        # Where each node would be computed if it were not stored. None stands for "many times".
        homes: dict[Tensor, set[Hashable]] = defaultdict(set)
        height: dict[Tensor, int] = defaultdict(int)

        def home(phase: int, x: Tensor) -> Hashable:
            return phase, self._depth[x], self.shape(x)

        for phase, write in roots:
            homes[write.source].add(home(phase, write.source))
        for node in reversed(nodes):
            if not self.is_lazy(node):
                self.stored.add(node)
                alone = self.writes(node) is None
                for x in node.inputs:
                    homes[x].add(None if alone else home(self._phase[node], x))
                continue
            repeated = len(homes[node]) > 1 or None in homes[node]
            if (repeated and not self.may_repeat(node)) or height[node] > _LONGEST_EXPRESSION:
                self.stored.add(node)
            own = {home(self._phase[node], node)} if node in self.stored else homes[node]
            for i, x in enumerate(node.inputs):
                homes[x] |= {None} if self.spreads(node, i) else own
                height[x] = max(height[x], 0 if node in self.stored else height[node] + 1)

    def rank(self, item: Write | Tensor) -> float:
        """The order in which work is placed. Ties go as `nodes` do."""
        return self._depth[item.source] if isinstance(item, Write) else self._depth[item] - 1

    def loads(self, node: Tensor, computed: bool = False) -> dict[Tensor, bool]:
        """The nodes in memory that `node` reads, each True if only at the same element."""
        if not computed and (node in self.stored or node not in self._computed):
            return {node: True}
        if node not in self._loads:
            found: dict[Tensor, bool] = {}
            for i, x in enumerate(node.inputs):
                in_place = self.is_aligned(node, i)
                for source, aligned in self.loads(x).items():
                    found[source] = found.get(source, True) and aligned and in_place
            self._loads[node] = found
        return self._loads[node]

    def _place(self, phase: int, item: Write | Tensor) -> None:
        stages = self.stages[phase]
        if isinstance(item, Write):
            loads = self.loads(item.source, computed=item.target is item.source)
            dims = self.shape(item.source)
            # A value computed in the same nest can be passed on in a register.
            after = (
                position + (not (aligned and self.is_lazy(x)))
                for x, aligned in loads.items()
                for when, position in self.written[x]
                if when == phase
            )
            for position in range(max(after, default=0), len(stages) + 1):
                if position == len(stages):
                    stages.append(Nest(dims, []))
                nest = stages[position]
                if not isinstance(nest, Nest) or nest.dims != dims:
                    continue
                if not nest.writes or self.may_join((phase, position), nest, loads):
                    nest.writes.append(item)
                    break
        else:
            loads, position = self.loads(item, computed=True), len(stages)
            stages.append(item)
        self.reads[phase, position].update(loads)
        for x in loads:
            self.read_at[x].append((phase, position))
        self.written[item.target if isinstance(item, Write) else item].append((phase, position))
