"""Lower the work on one row to the IR. This decides loop order, the lanes' axis, and tails."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.long_sums import LANE_SUM, SHORT_SUM
from odin.graph.primitives.definition import Primitive, resized
from odin.graph.primitives.leaves import CONSTANT
from odin.graph.primitives.movement import BROADCAST, FLIP, RESHAPE, SLICE, TRANSPOSE
from odin.graph.primitives.reductions import MAX, PROD, SUM
from odin.graph.sizes import Dim, Dims, Size
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import LANES, Address, Apply, Buffer, Expression, Statement, variable
from odin.native.lower.fuser import Write
from odin.native.lower.windows import WINDOWS, seen_by

COMBINE: dict[Primitive | None, str] = {SUM: "add", PROD: "multiply", MAX: "maximum"}
SHORT_LINE, _SHORT_BODY = 64, 48  # an inner loop of so many elements and statements is unrolled


def identity(reduction: Primitive | None, dtype: str) -> Any:
    """The value that `reduction` starts from."""
    if reduction is MAX:
        return -math.inf if dtype in FLOATS else np.iinfo(dtype).min
    return int(reduction is PROD)


def fits_a_register(size: Dim, lines: Dim) -> bool:
    """Whether one vector may add up `lines` of `size` elements. A short line leaves lanes idle."""
    terms = sizes.maximum(size, LANE_SUM // SHORT_SUM) * lines
    return isinstance(terms, int) and terms <= 2 * LANE_SUM


def dense_strides(dims: Dims) -> Dims:
    """The strides of C order."""
    return tuple(sizes.product(dims[axis + 1 :]) for axis in range(len(dims)))


class Place(NamedTuple):
    """The current row of a value: element `index` is at `buffer[offset + index . strides]`."""

    buffer: Buffer
    offset: Dim
    strides: Dims
    elements: Dim = 0  # of one row, padding included, if it is in the workspace

    def at(self, index: Sequence[Dim]) -> Address:
        """The address of an element."""
        steps = (i * stride for i, stride in zip(index, self.strides, strict=True))
        return Address(self.buffer, sum(steps, self.offset))


class Storage(Protocol):
    """Where values are, and their shapes in the kernel's own variables."""

    places: dict[Hashable, Place]

    def dims(self, node: Tensor) -> Dims: ...

    def size(self, size: Dim) -> Dim: ...


class Output(NamedTuple):
    """A value on its way to memory."""

    address: Address
    value: Expression
    reduction: Primitive | None
    total: ir.Value  # the register that a reduction across lanes uses


def cast(x: Expression, dtype: str) -> Expression:
    return x if x.dtype == dtype else Apply("cast", [x], dtype)


def indices(dims: Sequence[Dim]) -> Dims:
    """A variable for each axis that is longer than 1, and 0 for the others."""
    count = iter(range(len(dims)))
    return tuple(0 if size == 1 else variable(f"i{next(count)}") for size in dims)


def loops(index: Sequence[Dim], dims: Sequence[Dim], body: list[Statement]) -> list[Statement]:
    """`body` inside a loop for each variable."""
    for i, size in reversed(list(zip(index, dims, strict=True))):
        body = [ir.For("axis", i, 0, size, 1, body)] if isinstance(i, Size) else body
    return [ir.Scope("", body)] if not any(isinstance(i, Size) for i in index) else body


class Elements:
    """The work for one element, which `over` then spreads over loops and lanes."""

    def __init__(self, storage: Storage, label: str = "") -> None:
        self._storage, self._label = storage, label
        self.items: list[ir.Define | Output] = []
        self._factors: dict[Expression, Sequence[Expression]] = {}
        self._values: dict[tuple[Tensor, Dims], Expression] = {}

    def define(self, name: str, x: Expression) -> ir.Value:
        """`x` under a new name."""
        value = ir.Value(f"{name}_{self._label}{len(self.items)}", x.dtype)
        self.items.append(ir.Define(value, x))
        if isinstance(x, Apply) and x.op == "multiply":
            self._factors[value] = x.operands
        return value

    def load(self, place: Place, index: Sequence[Dim]) -> ir.Value:
        """An element from memory."""
        return self.define(place.buffer.name, ir.Load(place.at(index), 1, place.buffer.dtype))

    def write(
        self, place: Place, index: Sequence[Dim], x: Expression, reduction: Primitive | None = None
    ) -> None:
        """Put `x` in memory, or combine it with what is there."""
        total = ir.Value(f"reduced_{self._label}{len(self.items)}", x.dtype)
        self.items.append(Output(place.at(index), x, reduction, total))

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
        if view.op is WINDOWS:
            return seen_by(view, index)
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
            return [ir.Scope("", self.once())]
        outputs = [x for x in self.items if isinstance(x, Output)]
        loads = (x.expression for x in self.items if isinstance(x, ir.Define))
        offsets = [x.address.offset for x in (*outputs, *loads) if isinstance(x, Output | ir.Load)]
        lane = min(
            reversed(axes), key=lambda i: sum(ir.stride(x, i) not in (0, 1) for x in offsets)
        )
        size = axes.pop(lane)
        folded = [x for x in outputs if x.reduction and ir.stride(x.address.offset, lane) == 0]
        widens = any(x.value.dtype != x.address.buffer.dtype for x in folded)
        runs = widens and not (isinstance(size, int) and size <= LANE_SUM)
        start = variable("run") if runs else 0  # a long sum goes to float64 one run at a time
        stop = sizes.minimum(start + LANE_SUM, size) if runs else size
        outer = [ir.For("axis", i, 0, n, 1, ()) for i, n in axes.items()]
        count: Dim = 1
        if outer and (lines := self.over_lines(*axes.popitem(), lane, size, folded)):
            (body, folded), count = lines, outer.pop().stop
        else:
            body = self.along_line(lane, start, stop, size, unrolls=bool(outer))
        if runs:
            outer.append(ir.For("axis", variable("run"), 0, size, LANE_SUM, ()))
        # A reduction stays in a register through each loop that does not move its target.
        for loop in reversed(outer):
            is_short = fits_a_register(size, count := count * loop.stop)
            ending = [
                x for x in folded if not is_short or ir.stride(x.address.offset, loop.variable) != 0
            ]
            folded = [x for x in folded if x not in ending]
            body = [loop._replace(body=self.folding(ending, body))]
        return [ir.Scope("", self.folding(folded, body))] if folded or not outer else body

    def over_lines(
        self, line: Size, count: Dim, lane: Size, size: Dim, folded: Sequence[Output]
    ) -> tuple[list[Statement], list[Output]] | None:
        """The last two loops, if there is a better form, and those of `folded` that go on after."""
        return None

    def along_line(
        self, lane: Size, start: Dim, stop: Dim, size: Dim, unrolls: bool
    ) -> list[Statement]:
        """The innermost loop, over a part of an axis of `size`."""
        is_short = len(self.items) <= _SHORT_BODY and size in range(SHORT_LINE + 1)
        unroll = SHORT_LINE // ir.MOST_LANES if unrolls and is_short else 0
        body = along(lane, start, stop, lambda used: self.for_lanes(lane, used)[1], size, unroll)
        return [*self.for_lanes(lane, LANES)[0], *body]

    def once(self) -> list[Statement]:
        """The work for a single element."""
        uniform, own = self.for_lanes(None, 1)
        return uniform + own

    def for_lanes(self, lane: Size | None, used: Dim) -> tuple[list[Statement], list[Statement]]:
        """The statements that are the same for all lanes, and the others."""
        before, inside = list[Statement](), list[Statement]()
        uniform: set[Expression] = set()

        def strided(address: Address) -> Address:
            return address._replace(stride=0 if lane is None else ir.stride(address.offset, lane))

        for item in self.items:
            if isinstance(item, ir.Define):
                value, x = item
                if isinstance(x, ir.Load):
                    x = ir.Load(strided(x.address), used, x.dtype)
                same = (
                    x.address.stride == 0
                    if isinstance(x, ir.Load)
                    else uniform.issuperset(getattr(x, "operands", ()))
                )
                (before if same else inside).append(ir.Define(value, x))
                if same:
                    uniform.add(value)
            elif item.reduction and lane is not None and strided(item.address).stride == 0:
                new = self._combined(item, item.total)
                new = (
                    new
                    if used == LANES
                    else Apply("where", [ir.FirstLanes(used), new, item.total], new.dtype)
                )
                inside.append(ir.Assign(item.total, new))
            else:
                address, dtype = strided(item.address), item.address.buffer.dtype
                new = (
                    self._combined(item, ir.Load(address, used, dtype))
                    if item.reduction
                    else cast(item.value, dtype)
                )
                inside.append(ir.Store(address, used, new))
        return before, inside

    def _combined(self, output: Output, old: Expression) -> Expression:
        """`old` with the value of a reduction. A sum of products takes fused multiply-adds."""
        x = output.value
        if (
            output.reduction is SUM
            and isinstance(x, ir.Value)
            and x in self._factors
            and x.dtype == old.dtype in FLOATS
        ):
            return Apply("fma", [*self._factors[x], old], old.dtype)
        return Apply(COMBINE[output.reduction], [old, cast(x, old.dtype)], old.dtype)

    def folding(self, outputs: Sequence[Output], body: list[Statement]) -> list[Statement]:
        """`body`, with the registers of `outputs` started before it and folded to memory after."""
        starts = [
            ir.Define(x.total, ir.Number(identity(x.reduction, x.total.dtype), x.total.dtype))
            for x in outputs
        ]
        ends = []
        for x in outputs:
            name, dtype = COMBINE[x.reduction], x.address.buffer.dtype
            parts = [
                ir.Load(x.address, 1, dtype),
                cast(ir.Reduce(name, x.total, x.total.dtype), dtype),
            ]
            ends.append(ir.Store(x.address, 1, Apply(name, parts, dtype)))
        return [*starts, *body, *ends]


def along(
    lane: Size,
    start: Dim,
    stop: Dim,
    body: Callable[[Dim], list[Statement]],
    size: Dim | None = None,
    unroll: int = 0,
) -> list[Statement]:
    """`body(lanes in use)` for each whole vector, and for the tail if an axis of `size` has one."""
    factors = sizes.terms_of(stop if size is None else size).values()
    if not any(factor % ir.MOST_LANES for factor in factors):
        return [ir.For("lanes", lane, start, stop, LANES, body(LANES), unroll)]
    # With these tests a compiler drops, unread, whichever part a fixed size does not need.
    end, rest = stop // LANES * LANES, variable("rest")
    whole = ir.For("lanes", lane, start, end, LANES, body(LANES), unroll)
    tail = [ir.Let(lane, end), ir.Let(rest, stop - end), *body(rest)]
    return [ir.If(end, [whole]), ir.If(stop - end, tail)]


def cleared(place: Place, reduction: Primitive | None = None) -> ir.Fill:
    """Set a row of the workspace to what `reduction` starts from."""
    start = identity(reduction, place.buffer.dtype)
    return ir.Fill(Address(place.buffer, place.offset), place.elements, start)


def lower_nest(
    storage: Storage, writes: Sequence[Write], kind: type[Elements] = Elements
) -> list[Statement]:
    """The loops of writes that have one shape."""
    work, places = kind(storage), storage.places
    found = []
    for write in writes:
        place, dims = places[write.target], storage.dims(write.source)
        index = indices(dims)
        if write.read_from is None:
            value = work.value(write.source, index, computed=write.target is write.source)
        else:
            value = work.load(places[write.read_from], index)
        where = tuple(0 if axis in write.axes else i for axis, i in enumerate(index))
        if write.window is not None:
            axis, first, step = write.window
            where = resized(where, axis, storage.size(first) + where[axis] * step)
        place = place._replace(strides=dense_strides(dims)) if write.flat else place
        if write.last:
            found.append((place, where, value))
        else:
            work.write(place, where, value, write.reduction)
    for place, where, value in found:
        work.write(place, where, value)
    fills = [cleared(places[write.target], write.reduction) for write in writes if write.clears]
    return [*fills, *work.over(index, dims)]
