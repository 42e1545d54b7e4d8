"""Lower the work on one row to the IR. This decides loop order, the lanes' axis, and tails."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.primitives.definition import Primitive, resized
from odin.graph.primitives.leaves import CONSTANT
from odin.graph.primitives.movement import BROADCAST, FLIP, RESHAPE, SLICE, TRANSPOSE
from odin.graph.primitives.reductions import MAX, PROD, SHORT_SUM, SUM
from odin.graph.sizes import Dim, Dims, Size
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.fuser import Write
from odin.native.ir import LANES, Address, Apply, Buffer, Expression, Statement, variable

COMBINE = {SUM: "add", PROD: "multiply", MAX: "maximum"}
LANE_SUM = 8 * SHORT_SUM  # as many terms as the lanes of a vector may add in float32


def identity(reduction: Primitive | None, dtype: str) -> Any:
    """The value that `reduction` starts from."""
    if reduction is MAX:
        return -math.inf if dtype in FLOATS else np.iinfo(dtype).min
    return int(reduction is PROD)


def dense_strides(dims: Dims) -> Dims:
    """The strides of C order."""
    return tuple(sizes.product(dims[axis + 1 :]) for axis in range(len(dims)))


class Place(NamedTuple):
    """The current row of a value: element `index` is at `buffer[offset + index . strides]`."""

    buffer: Buffer
    offset: Dim
    strides: Dims
    elements: Dim = 0  # of one row, padding included, if it is in the workspace
    ahead: int = 0  # elements to prefetch

    def at(self, index: Sequence[Dim]) -> Address:
        """The address of an element."""
        steps = (i * stride for i, stride in zip(index, self.strides, strict=True))
        return Address(self.buffer, sum(steps, self.offset))


class Storage(Protocol):
    """Where values are, and their shapes in the kernel's own variables."""

    places: dict[Hashable, Place]

    def dims(self, node: Tensor) -> Dims: ...

    def size(self, size: Dim) -> Dim: ...


class _Output(NamedTuple):
    address: Address
    value: Expression
    reduction: Primitive | None


def cast(x: Expression, dtype: str) -> Expression:
    return x if x.dtype == dtype else Apply("cast", [x], dtype)


def indices(dims: Sequence[Dim]) -> Dims:
    """A variable for each axis that is longer than 1, and 0 for the others."""
    count = iter(range(len(dims)))
    return tuple(0 if size == 1 else variable(f"i{next(count)}") for size in dims)


def loops(index: Sequence[Dim], dims: Sequence[Dim], body: list[Statement]) -> list[Statement]:
    """`body` inside a loop for each variable."""
    for i, size in reversed(list(zip(index, dims, strict=True))):
        body = [ir.Loop("axis", i, 0, size, 1, body)] if isinstance(i, Size) else body
    return [ir.Block("", body)] if not any(isinstance(i, Size) for i in index) else body


class Elements:
    """The work for one element, which `over` then spreads over loops and lanes."""

    def __init__(self, storage: Storage, label: str = "") -> None:
        self._storage, self._label = storage, label
        self._items: list[ir.Define | ir.Prefetch | _Output] = []
        self._values: dict[tuple[Tensor, Dims], Expression] = {}

    def define(self, name: str, x: Expression) -> ir.Value:
        """`x` under a new name."""
        value = ir.Value(f"{name}_{self._label}{len(self._items)}", x.dtype)
        self._items.append(ir.Define(value, x))
        return value

    def load(self, place: Place, index: Sequence[Dim]) -> ir.Value:
        """An element from memory."""
        address = place.at(index)
        if place.ahead:
            self._items.append(ir.Prefetch(address._replace(offset=address.offset + place.ahead)))
        return self.define(place.buffer.name, ir.Load(address, 1, place.buffer.dtype))

    def write(
        self, place: Place, index: Sequence[Dim], x: Expression, reduction: Primitive | None = None
    ) -> None:
        """Put `x` in memory, or combine it with what is there."""
        self._items.append(_Output(place.at(index), x, reduction))

    def value(self, node: Tensor, index: Dims, computed: bool = False) -> Expression:
        """An element of `node`: from its place if it has one, unless it is being `computed`."""
        if (node, index) not in self._values:
            x: Expression
            if node in self._storage.places and not computed:
                x = self.load(self._storage.places[node], index)
                x = x if x.dtype == node.dtype else self.define("narrow", cast(x, node.dtype))
            elif node.op is CONSTANT:
                x = self.define("number", ir.Number(node.attrs["value"], node.dtype))
            elif node.op.view:
                x = self.value(node.inputs[0], self._through(node, index))
            else:
                operands = [self.value(operand, index) for operand in node.inputs]
                x = self.define(node.op.name, Apply(node.op.name, operands, node.dtype))
            self._values[node, index] = x
        return self._values[node, index]

    def _through(self, view: Tensor, index: Dims) -> Dims:
        """The index into the input of `view` that its element `index` comes from."""
        dims, attrs = self._storage.dims(view.inputs[0]), view.attrs
        if view.op is BROADCAST:
            pairs = zip(index[len(index) - len(dims) :], dims, strict=True)
            return tuple(0 if size == 1 else i for i, size in pairs)
        if view.op is RESHAPE:
            rest = (i for i, size in zip(index, self._storage.dims(view), strict=True) if size != 1)
            return tuple(0 if size == 1 else next(rest) for size in dims)
        if view.op is TRANSPOSE:
            return tuple(index[attrs["order"].index(axis)] for axis in range(len(dims)))
        axis = attrs["axis"]
        if view.op is SLICE:
            return resized(
                index, axis, self._storage.size(attrs["start"]) + index[axis] * attrs["step"]
            )
        assert view.op is FLIP
        return resized(index, axis, dims[axis] - 1 - index[axis])

    def over(self, index: Sequence[Dim], dims: Sequence[Dim]) -> list[Statement]:
        """The loops. Lanes run along the last of the axes that need the fewest strided accesses."""
        axes = {i: size for i, size in zip(index, dims, strict=True) if isinstance(i, Size)}
        if not axes:
            return [ir.Block("", self.once())]
        outputs = [x for x in self._items if isinstance(x, _Output)]
        loads = (x.expression for x in self._items if isinstance(x, ir.Define))
        offsets = [x.address.offset for x in (*outputs, *loads) if isinstance(x, _Output | ir.Load)]
        lane = min(
            reversed(axes), key=lambda i: sum(ir.stride(x, i) not in (0, 1) for x in offsets)
        )
        size = axes.pop(lane)
        has_tail = any(factor % ir.MOST_LANES for factor in sizes.terms_of(size).values())
        widens = any(
            x.value.dtype != x.address.buffer.dtype and ir.stride(x.address.offset, lane) == 0
            for x in outputs
        )
        if not widens or (isinstance(size, int) and size <= LANE_SUM):
            return loops([*axes], [*axes.values()], self._along(lane, 0, size, has_tail))
        start = variable("run")  # a long sum goes to its float64 place one run at a time
        run = self._along(lane, start, sizes.minimum(start + LANE_SUM, size), has_tail)
        return loops([*axes], [*axes.values()], [ir.Loop("axis", start, 0, size, LANE_SUM, run)])

    def once(self) -> list[Statement]:
        """The work for a single element."""
        uniform, own, _ = self._for_lanes(None, 1)
        return uniform + own

    def _along(self, lane: Size, start: Dim, stop: Dim, has_tail: bool) -> list[Statement]:
        before, whole, after = self._for_lanes(lane, LANES)
        end, rest = variable("whole"), variable("rest")
        if not has_tail:
            return [*before, ir.Loop("lanes", lane, start, stop, LANES, whole), *after]
        tail = [ir.Let(lane, end), *self._for_lanes(lane, rest)[1]]
        counts = [ir.Let(end, stop // LANES * LANES), ir.Let(rest, stop - end)]
        return [
            *before,
            *counts,
            ir.Loop("lanes", lane, start, end, LANES, whole),
            ir.If(rest, tail),
            *after,
        ]

    def _for_lanes(self, lane: Size | None, used: Dim) -> tuple[list[Statement], ...]:
        """The statements that go before the loop over lanes, inside it, and after it."""
        before, inside, after = parts = tuple[list[Statement], ...]([] for _ in range(3))
        uniform: set[Expression] = set()

        def strided(address: Address) -> Address:
            return (
                address
                if lane is None
                else address._replace(stride=ir.stride(address.offset, lane))
            )

        for number, item in enumerate(self._items):
            if isinstance(item, ir.Prefetch):
                inside.append(item)
            elif isinstance(item, ir.Define):
                value, x = item
                if isinstance(x, ir.Load):
                    x = ir.Load(strided(x.address), used, x.dtype)
                same = (
                    x.address.stride == 0
                    if isinstance(x, ir.Load)
                    else uniform.issuperset(getattr(x, "operands", ()))
                )
                (before if same else inside).append(ir.Define(value, x))
                uniform.update([value] * same)
            else:
                address, x, reduction = strided(item.address), item.value, item.reduction
                dtype, target = address.buffer.dtype, inside
                if reduction is not None and lane is not None and address.stride == 0:
                    total, start = (
                        ir.Value(f"reduced_{number}", x.dtype),
                        ir.Number(identity(reduction, x.dtype), x.dtype),
                    )
                    term = (
                        x
                        if used == LANES
                        else Apply("where", [ir.FirstLanes(used), x, start], x.dtype)
                    )
                    before.append(ir.Define(total, start))
                    inside.append(
                        ir.Assign(total, Apply(COMBINE[reduction], [total, term], x.dtype))
                    )
                    x, target = ir.Reduce(COMBINE[reduction], total, x.dtype), after
                x = cast(x, dtype)
                if reduction is not None:
                    x = Apply(COMBINE[reduction], [ir.Load(address, used, dtype), x], dtype)
                target.append(ir.Store(address, used, x))
        return parts


def cleared(place: Place, reduction: Primitive | None = None) -> ir.Fill:
    """Set a row of the workspace to what `reduction` starts from."""
    start = identity(reduction, place.buffer.dtype)
    return ir.Fill(Address(place.buffer, place.offset), place.elements, start)


def lower_nest(storage: Storage, writes: Sequence[Write]) -> list[Statement]:
    """The loops of writes that have one shape."""
    work, places = Elements(storage), storage.places
    for write in writes:
        place, dims = places[write.target], storage.dims(write.source)
        index = indices(dims)
        if write.origin is None:
            value = work.value(write.source, index, computed=write.target is write.source)
        else:
            value = work.load(places[write.origin], index)
        where = tuple(0 if axis in write.axes else i for axis, i in enumerate(index))
        if write.window is not None:
            axis, first, step = write.window
            where = resized(where, axis, storage.size(first) + where[axis] * step)
        place = place._replace(strides=dense_strides(dims)) if write.flat else place
        work.write(place, where, value, write.reduction)
    fills = [cleared(places[write.target], write.reduction) for write in writes if write.clears]
    return [*fills, *work.over(index, dims)]
