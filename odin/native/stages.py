"""Decide which values of a step get memory, and group the work on them into stages.

Element-wise nodes and views are computed where they are read. Everything else is stored, and so
is whatever would otherwise be computed twice.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.leaves import ARGUMENT
from odin.graph.primitives.movement import BROADCAST, CONCAT, PAD, RESHAPE, offsets
from odin.graph.primitives.products import CONTRACT, DOT
from odin.graph.primitives.reductions import SUM
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor
from odin.native.body import AFTER, BEFORE, STEP, Body
from odin.native.coverage import SCALAR_OPS
from odin.native.expressions import COMBINE

_LONGEST_EXPRESSION = 80  # also bounds the recursion that writes one


@dataclass(frozen=True)
class Store:
    """Write `source` to `target`: a stored node, or `(kind, position)` among a loop's own arrays.

    Attributes:
        reduction, axes: combine with what is there, and along these axes.
        window: `(axis, start, step)`, to write only a part of the target.
        clears: fill the target first, with zero or the identity of the reduction.
        flat: ignore the target's shape, and write in C order.
    """

    source: Tensor
    target: Hashable
    reduction: Primitive | None = None
    axes: tuple[int, ...] = ()
    window: tuple[int, Dim, int] | None = None
    clears: bool = False
    flat: bool = False


@dataclass
class Nest:
    """Stores that share their loops, over the axes of one row that are longer than 1."""

    dims: Dims
    stores: list[Store] = field(default_factory=list)


Stage = Nest | Tensor  # a tensor is a product, or one of SCALAR_OPS


def squeezed(dims: Dims) -> Dims:
    """`dims` without its ones."""
    return tuple(size for size in dims if size != 1)


class Stages:
    """`phases[phase]` lists the stages of each phase; `reads` tells what each stage loads."""

    def __init__(self, body: Body) -> None:
        self.body, loop = body, body.loop
        self.depth: dict[Tensor, int] = {}
        for node in body.order:
            inner = max((self.depth[x] for x in node.inputs), default=0)
            self.depth[node] = inner + 2 * (bool(node.inputs) and not self.is_lazy(node))

        def phase(y: Tensor) -> int:
            return max(body.phase[y], STEP)

        roots = [(STEP, Store(y, ("next", i))) for i, y in enumerate(loop.nexts)]
        roots += [(phase(y), Store(y, ("output", i))) for i, y in enumerate(loop.outputs)]
        for i, y in enumerate(loop.totals):
            if y not in body.sunk:
                roots.append((phase(y), Store(y, ("total", i), SUM)))
            elif y.op is SUM:
                roots.append((phase(y), Store(y.inputs[0], ("total", i), SUM, y.attrs["axes"])))
        self.stored = self._choose_stored(roots)

        work: list[tuple[int, Store | Tensor]] = [
            (body.phase[node], item)
            for node in body.order
            if node in self.stored or node.op is CONTRACT
            for item in self._work_for(node)
        ]
        self.phases: dict[int, list[Stage]] = {BEFORE: [], STEP: [], AFTER: []}
        self.reads: dict[tuple[int, int], set[Tensor]] = defaultdict(set)
        self.written: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        self._loads: dict[Tensor, dict[Tensor, bool]] = {}
        for when, item in sorted([*work, *roots], key=lambda pair: self._rank(pair[1])):
            self._place(when, item)

    def is_lazy(self, node: Tensor) -> bool:
        """Whether an element of `node` follows from one element of each input."""
        if node.op is RESHAPE:
            return squeezed(self.body.local(node)) == squeezed(self.body.local(node.inputs[0]))
        return node.op.elementwise or node.op.view

    def _work_for(self, node: Tensor) -> list[Store] | list[Tensor]:
        if self.is_lazy(node) or not node.inputs:
            return [Store(node, node)]
        x = node.inputs[0]
        if node.op in COMBINE:
            return [Store(x, node, node.op, node.attrs["axes"], clears=True)]
        if node.op is CONCAT:
            parts = zip(node.inputs, offsets(node), strict=True)
            return [Store(x, node, window=(node.attrs["axis"], start, 1)) for x, start in parts]
        if node.op is PAD:
            window = node.attrs["axis"], node.attrs["start"], node.attrs["step"]
            return [Store(x, node, window=window, clears=True)]
        return [Store(x, node, flat=True)] if node.op is RESHAPE else [node]

    def _choose_stored(self, roots: list[tuple[int, Store]]) -> set[Tensor]:
        body = self.body
        # Where each node would be computed if it were not stored. None stands for "many times".
        homes: dict[Tensor, set[Hashable]] = defaultdict(set)
        stored: set[Tensor] = set()
        height: dict[Tensor, int] = defaultdict(int)

        def home(phase: int, x: Tensor) -> Hashable:
            return phase, self.depth[x], squeezed(body.local(x))

        for phase, store in roots:
            homes[store.source].add(home(phase, store.source))
        for node in reversed(body.order):
            if not node.inputs:
                continue
            if node.op in (DOT, CONTRACT):
                stored.update(x for x in node.inputs if x.op is not ARGUMENT)
            if body.phase[node] == AFTER:  # by then, the states that these came from are gone
                stored.update(x for x in node.inputs if x.inputs and body.phase[x] == STEP)
            if not self.is_lazy(node):
                stored.update({node} - body.sunk)
                for x in node.inputs:
                    homes[x].add(None if node.op in SCALAR_OPS else home(body.phase[node], x))
                continue
            repeated = len(homes[node]) > 1 or None in homes[node]
            if (repeated and not node.op.view) or height[node] > _LONGEST_EXPRESSION:
                stored.add(node)
            own = {home(body.phase[node], node)} if node in stored else homes[node]
            for x in node.inputs:
                spreads = node.op is BROADCAST and home(0, x) != home(0, node)
                homes[x] |= {None} if spreads else own
                height[x] = max(height[x], 0 if node in stored else height[node] + 1)
        return stored

    def _rank(self, item: Store | Tensor) -> int:
        return self.depth[item.source] if isinstance(item, Store) else self.depth[item] - 1

    def loads(self, node: Tensor, computed: bool = False) -> dict[Tensor, bool]:
        """The nodes in memory that `node` reads, each True if only at the same element."""
        if not computed and (node in self.stored or not node.inputs):
            return {node: True}
        if node not in self._loads:
            found: dict[Tensor, bool] = {}
            in_place = node.op.elementwise or node.op is RESHAPE
            for x in node.inputs:
                for source, aligned in self.loads(x).items():
                    found[source] = found.get(source, True) and aligned and in_place
            self._loads[node] = found
        return self._loads[node]

    def _place(self, phase: int, item: Store | Tensor) -> None:
        stages = self.phases[phase]
        if isinstance(item, Store):
            loads = self.loads(item.source, computed=item.target is item.source)
            dims = squeezed(self.body.local(item.source))
            # A value computed in the same nest can be passed on in a register.
            earliest = max(
                (
                    position + (not (aligned and self.is_lazy(x)))
                    for x, aligned in loads.items()
                    for when, position in self.written[x]
                    if when == phase
                ),
                default=0,
            )
            for position in range(earliest, len(stages) + 1):
                if position == len(stages):
                    stages.append(Nest(dims))
                if isinstance(nest := stages[position], Nest) and nest.dims == dims:
                    nest.stores.append(item)
                    break
        else:
            loads, position = self.loads(item, computed=True), len(stages)
            stages.append(item)
        self.reads[phase, position].update(loads)
        self.written[item.target if isinstance(item, Store) else item].append((phase, position))
