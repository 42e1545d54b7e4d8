"""The one partitioner: which of the work around loops becomes native, for each set of shapes.

The `Fuser` grows every group. It first gathers work on very large arrays by rows, for loops with
no state, and then what remains by elements, for maps. Large products each run alone.
"""

import functools
import math
from collections.abc import Callable, Container, Mapping
from enum import Enum, auto
from typing import NamedTuple

from odin.backend.actions import Action, Bind, SizeOf, schedule
from odin.backend.engines.base import Segment
from odin.backend.engines.numpy import NUMPY, Library, node_action
from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.long_sums import BLOCKED_SUM
from odin.graph.passes.rowwise import as_loop, fits_a_row, is_total, reads_whole
from odin.graph.primitives.convolution import CONVOLUTIONS
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.indexing import SCATTER_ADD
from odin.graph.primitives.movement import BROADCAST, without_broadcasts
from odin.graph.primitives.products import extents, product_of
from odin.graph.primitives.reductions import SUM
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor
from odin.native.cpu.maps import MOST_OPERANDS
from odin.native.lower.fuser import Fuser, Nest, StageIndex, Write
from odin.native.lower.nests import COMBINE

# Below these, NumPy is about as fast, and a kernel would never repay its compilation.
_LEAST_ELEMENTS, _LEAST_RESULTS = 1 << 12, 1 << 17
_LEAST_BY_ROWS, _LEAST_ROWS = 1 << 17, 4
_LEAST_PRODUCT, _LEAST_SCATTERED = 1 << 19, 1 << 15
_MOST_IN_MAP, _MOST_IN_LOOP = 400, 1000  # nodes

_WORTH_COMPILING = 1 << 22  # elements: a few milliseconds, where a compilation takes a second
_TERMS_AN_ELEMENT = 64  # of a product, in the time of one element of any other op
MOST_FOR_ONE_KERNEL = 1 << 22
"""Multiply-adds of a whole call. Beyond this Python hardly counts, and threads do."""


class GroupKind(Enum):
    """What runs a group."""

    ENGINE = auto()
    MAP = auto()
    LOOP = auto()
    PRODUCT = auto()  # or a convolution, or the gradient of a table


class NodeGroup(NamedTuple):
    """`nodes` that run as one. They read `operands`, and only their `results` outlast them."""

    kind: GroupKind
    nodes: tuple[Tensor, ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


class Partition(NamedTuple):
    """The `groups` of `segment`, in running order."""

    segment: Segment
    groups: tuple[NodeGroup, ...]

    def schedule(self, native: Mapping[NodeGroup, Action], library: Library = NUMPY) -> Bind:
        """Join the actions of the `native` groups with `library`'s for all other nodes."""
        given = set(self.segment.inputs)
        done = set(given)
        actions: list[Action] = []

        def compute(nodes: tuple[Tensor, ...]) -> None:
            new = [x for x in walk.toposort(nodes, done) if x not in done]
            actions.extend(node_action(x, without_broadcasts(x, given), library) for x in new)
            done.update(new)

        for group in self.groups:
            if group in native:
                compute(group.operands)
                actions.append(native[group])
                done.update(group.results)
            else:
                compute(group.results)
        compute(self.segment.outputs)
        return schedule(actions, self.segment.inputs, self.segment.outputs)


def partitioner(segment: Segment, any_size: bool = False) -> Callable[[SizeOf], Partition]:
    """A function that partitions `segment` for a CPU. With `any_size`, small maps are native."""

    @functools.cache
    def grouped(large: frozenset[Tensor]) -> tuple[Segment, list[Tensor], list[NodeGroup]]:
        rewritten, scans = _with_loops(segment, large) if large else (segment, [])
        return rewritten, scans, _ByElements(rewritten, reductions=COMBINE).groups()

    def for_sizes(size_of: SizeOf) -> Partition:
        values = [] if any_size else [*segment.inputs, *segment.nodes]
        rewritten, scans, groups = grouped(frozenset(x for x in values if _is_large(x, size_of)))

        def kind(group: NodeGroup) -> GroupKind:
            if group.kind is GroupKind.MAP:
                return GroupKind.MAP if _suits_a_map(group, size_of, any_size) else GroupKind.ENGINE
            (node,) = group.nodes
            if node in scans:
                return GroupKind.LOOP
            return GroupKind.PRODUCT if _is_native_product(node, size_of) else GroupKind.ENGINE

        return Partition(rewritten, tuple(x._replace(kind=kind(x)) for x in groups))

    return for_sizes


def gpu_partition(segment: Segment) -> Partition:
    """All element-wise work is in maps, since each op would cost a launch. CuPy reduces."""
    return Partition(segment, tuple(_ByElements(segment, reductions=()).groups()))


def _is_native_product(node: Tensor, size_of: SizeOf) -> bool:
    if node.op is SCATTER_ADD and not node.attrs["batch"] and node.dtype in FLOATS:
        return _count(node.inputs[0], size_of) >= _LEAST_SCATTERED
    if not node.op.product:
        return node.op in CONVOLUTIONS
    product, (_, *sides) = product_of(node), extents(node, size_of)
    is_one = product.is_against_matrix or product.is_sum_of_outer
    is_accurate = node.dtype != "float32" or sides[1] <= BLOCKED_SUM
    return is_one and is_accurate and min(sides) >= 4 and math.prod(sides) >= _LEAST_PRODUCT


def is_worth_compiling(segment: Segment, size_of: SizeOf) -> bool:
    """Whether an engine should compile `segment` for these very sizes, or leave it to NumPy."""
    made = [x for x in segment.nodes if not x.op.view]
    elements = sum(_count(x, size_of) for x in (*segment.inputs, *made))
    products = filter(multiplies, made)
    terms = sum(math.prod(_count(y, size_of) for y in (x, *x.inputs)) ** 0.5 for x in products)
    return bool(elements + terms / _TERMS_AN_ELEMENT >= _WORTH_COMPILING)


def multiplies(node: Tensor) -> bool:
    """Whether `node` is computed with matrix products."""
    return bool(node.op.product) or node.op in CONVOLUTIONS


def _count(x: Tensor, size_of: SizeOf) -> int:
    return math.prod(map(size_of, x.dims))


def _is_large(x: Tensor, size_of: SizeOf) -> bool:
    return _count(x, size_of) >= _LEAST_BY_ROWS and size_of(x.dims[0]) >= _LEAST_ROWS


def _suits_a_map(group: NodeGroup, size_of: SizeOf, any_size: bool) -> bool:
    if len(group.operands + group.results) > MOST_OPERANDS or len(group.nodes) > _MOST_IN_MAP:
        return False
    y = group.results[0]
    elements = _count(y.inputs[0] if y.op in COMBINE else y, size_of)
    is_large = elements >= _LEAST_ELEMENTS and elements * len(group.nodes) >= _LEAST_RESULTS
    return any_size or is_large


def _with_loops(segment: Segment, large: Container[Tensor]) -> tuple[Segment, list[Tensor]]:
    """`segment` with loops in place of the work on `large` arrays, and the scans of those."""
    known = {x: x for x in segment.inputs}
    groups = _ByRows(segment, large).groups()
    scans = [as_loop(x.nodes, x.results, known) for x in groups if _suits_a_loop(x)]
    return Segment(segment.inputs, tuple(walk.transform(segment.outputs, known=known))), scans


def _suits_a_loop(group: NodeGroup) -> bool:
    """Work that is merely element-wise does not, as maps serve it well."""
    work = [x for x in group.nodes if not x.op.view]
    is_flat = all(map(_is_flat, group.nodes))
    return len(work) > 1 and len(group.nodes) <= _MOST_IN_LOOP and not is_flat


def _is_flat(node: Tensor) -> bool:
    if node.op is BROADCAST:
        return sizes.product(node.inputs[0].dims) == 1
    return node.op.elementwise or node.op.view or (node.op is SUM and set(node.dims) == {1})


class _Grouping(Fuser):
    """Groups of one `kind`, from the `lazy` nodes of a segment and the `reductions` of those."""

    kind: GroupKind

    def __init__(self, segment: Segment, lazy: set[Tensor], reductions: set[Tensor]) -> None:
        self._lazy, self._reductions = lazy, reductions
        self._returned = {self._behind_views(y) for y in segment.outputs}.difference(segment.inputs)
        super().__init__(segment.nodes, dict.fromkeys(segment.nodes, 0), in_memory=self._returned)

    def _behind_views(self, node: Tensor) -> Tensor:
        """The engine takes the view of a result, at no cost."""
        while node.op.view and node in self._lazy:
            (node,) = node.inputs
        return node

    def is_lazy(self, node: Tensor) -> bool:
        return node in self._lazy

    def writes(self, node: Tensor) -> list[Write] | None:
        return [Write(node.inputs[0], node, node.op)] if node in self._reductions else None

    def groups(self) -> list[NodeGroup]:
        """A group for each stage, in order."""
        found = []
        for i, stage in enumerate(self.stages[0]):
            if isinstance(stage, Tensor):
                found.append(NodeGroup(GroupKind.ENGINE, (stage,), stage.inputs, (stage,)))
                continue
            made = [write.target for write in stage.writes if isinstance(write.target, Tensor)]
            results = [y for y in made if y in self._returned or set(self.read_at[y]) - {(0, i)}]
            given = self.reads[0, i].difference(made)
            order = walk.toposort(results, given)
            nodes = tuple(x for x in order if x not in given)
            operands = tuple(x for x in order if x in given)
            found.append(NodeGroup(self.kind, nodes, operands, tuple(results)))
        return found


class _ByElements(_Grouping):
    """Element-wise nodes and broadcasts are lazy. The engine takes the other views."""

    kind = GroupKind.MAP

    def __init__(self, segment: Segment, reductions: Container[Primitive | None]) -> None:
        lazy = {x for x in segment.nodes if x.op.elementwise or x.op is BROADCAST}
        super().__init__(segment, lazy, {x for x in segment.nodes if x.op in reductions})

    def shape(self, node: Tensor) -> Dims:
        return node.dims

    def rank(self, item: Write | Tensor) -> float:
        """Single numbers go first, so that none cuts a nest in two."""
        is_number = isinstance(item, Write) and not item.source.dims
        return super().rank(item) - (0.5 if is_number else 0)

    def may_join(self, position: StageIndex, nest: Nest, loads: Mapping[Tensor, bool]) -> bool:
        """Only work on the same arrays gains from sharing a kernel."""
        present = {*self.reads[position], *(write.target for write in nest.writes)}
        shares = any(x.dims and x in present for x in loads)
        return shares and len(present.union(loads)) < MOST_OPERANDS


class _ByRows(_Grouping):
    """A row counts as one element. Work on `large` arrays is lazy, and so is what follows it."""

    kind = GroupKind.LOOP

    def __init__(self, segment: Segment, large: Container[Tensor]) -> None:
        lazy, totals = set[Tensor](), set[Tensor]()
        for node in filter(fits_a_row, segment.nodes):
            rows = [x for i, x in enumerate(node.inputs) if not reads_whole(node, i)]
            if node in large or any(x in large or x in lazy for x in rows):
                (totals if is_total(node) else lazy).add(node)
        super().__init__(segment, lazy, totals)

    def shape(self, node: Tensor) -> Dims:
        return ()

    def is_aligned(self, node: Tensor, i: int) -> bool:
        return not reads_whole(node, i)

    def spreads(self, node: Tensor, i: int) -> bool:
        return reads_whole(node, i)

    def ends_a_nest(self, node: Tensor) -> bool:
        """Small work beside the rows does not, however long its chain."""
        reads_rows = node in self._reductions or any(map(self.is_lazy, node.inputs))
        return reads_rows and not self.is_lazy(node)

    def may_join(self, position: StageIndex, nest: Nest, loads: Mapping[Tensor, bool]) -> bool:
        """Only work on the same rows gains from sharing a kernel."""
        present = {*self.reads[position], *(write.target for write in nest.writes)}
        rows = (x for x, is_aligned in loads.items() if is_aligned and x.op is not BROADCAST)
        return not present.isdisjoint(rows)
