"""Where each value of a loop kernel lives: in an array of the call, or in a task's workspace."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from odin.graph import sizes
from odin.graph.long_sums import accumulator
from odin.graph.loops.analysis import STEP
from odin.graph.primitives.movement import RESHAPE
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.sizes import Dim, Dims, Size
from odin.graph.tensor import Tensor
from odin.native.ir import MOST_LANES, Array, Buffer, remainder, variable
from odin.native.loop.body import Body, kept_as
from odin.native.loop.in_place import COMMIT
from odin.native.loop.stages import Stages
from odin.native.lower.nests import Place, dense_strides

LINE = 64  # bytes in a cache line
# The row, and its place among the `ROWS` of its block.
ROW, R, ROWS, BLOCK = map(variable, ("row", "r", "rows", "block"))


class Scratch(NamedTuple):
    """Workspace for `elements`, per "task", per "row", or per row and step of a loop's chunk.

    For the last, `per` is the name of that loop's `chunk`.
    """

    buffer: Buffer
    elements: Dim
    per: str


class Level:
    """The storage of one loop, and its variables. `inner` has that of each loop in its step.

    `places` has a `Place` for every argument, stored node and target of a write.
    """

    def __init__(self, body: Body, call: "CallStorage", length: Dim) -> None:
        self.body, self.stages, self.call, self.length = body, Stages(body), call, length
        self.places: dict[Hashable, Place] = {}
        self.inner: dict[Tensor, Level] = {}
        self.suffix = str(len(call.levels) or "")
        # The time; the step within a chunk; which of a state's two copies is being read.
        self.time, self.s, self.now, self.chunk = map(self.variable, ("t", "s", "now", "chunk"))
        self._padded = {*body.products, *(x for node in body.products for x in node.inputs)}
        self._padded.update(y for y in body.shared_totals if body.sums[y].op.product)
        call.levels.append(self)

    def variable(self, name: str) -> Size:
        """This loop's own variable of that name."""
        return variable(name + self.suffix)

    def size(self, size: Dim) -> Dim:
        """A size of the graph, as a number or a parameter."""
        if not isinstance(size, Size):
            return size
        return variable(self.call.parameters.setdefault(size, f"n{len(self.call.parameters)}"))

    def dims(self, node: Tensor) -> Dims:
        """The shape of one row of `node`."""
        return tuple(map(self.size, self.body.local(node)))

    def scratch(self, name: str, dtype: str, node: Tensor, per: str, copies: int = 1) -> Place:
        """New workspace in the shape of `node`."""
        buffer, dims = Buffer(f"{name}{len(self.call.scratch)}", dtype), self.body.local(node)
        if node in self._padded and node.op is not RESHAPE:  # a reshape is written flat
            dims = (*dims[:-1], _padded(dims[-1], LINE // np.dtype(dtype).itemsize))
        elif self.body.has_caches and node.op is not RESHAPE and _has_ragged_lines(dims):
            dims = (*dims[:-1], -(-dims[-1] // MOST_LANES) * MOST_LANES)
        name = per + self.suffix * (per == "chunk")
        self.call.scratch.append(Scratch(buffer, sizes.product(dims) * copies, name))
        dims = tuple(map(self.size, dims))
        rows: dict[str, Dim] = {"task": 0, "row": R, "chunk": self.s * ROWS + R}
        return Place(
            buffer, rows[per] * sizes.product(dims), dense_strides(dims), sizes.product(dims)
        )

    def lay_out(self, per: str) -> None:
        """Place the states, each `per` row or task, and all that the steps compute."""
        for i, x in enumerate(self.body.loop.carries):
            copies = 1 if self.stages.overwrites(i) else 2
            state = self.scratch("state", x.dtype, x, per, copies)
            half = state.elements * (BLOCK if per == "row" else 1) * (copies - 1)
            for key, copy in (x, self.now), (("next", i), 1 - self.now):
                self.places[key] = state._replace(offset=state.offset + copy * half)
        for node in self.body.order:
            if node.op is COMMIT:
                self.places[node] = self.places[node.inputs[0]]
            elif (
                node in self.stages.stored
                and node not in self.body.shared_totals
                and node.op is not SCAN
            ):
                self.places[node] = self.scratch(
                    node.op.name, self.dtype(node), node, self._lifetime(node)
                )
        for scan, body in self.body.inner.items():
            inner = self.inner[scan] = Level(body, self.call, scan.attrs["length"])
            self._hand_down(scan, inner)
            inner.lay_out("row" if body.has_products else "task")

    def dtype(self, node: Tensor) -> str:
        """That of the memory of `node`: float64 for a long sum."""
        if node.op is RESULT:
            scan, index = node.inputs[0], node.attrs["index"]
            loop = scan.attrs["loop"]
            is_total = index in loop.named_results(range(len(loop.results))).totals
            is_product = node in self.body.shared_totals and self.body.sums[node].op.product
            return str(
                accumulator(node.dtype, scan.attrs["length"] if is_total and not is_product else 0)
            )
        return kept_as(node, self.body.local(node.inputs[-1])) if node.inputs else node.dtype

    def _hand_down(self, scan: Tensor, inner: "Level") -> None:
        """An inner loop finds its inputs and leaves its results in this one's places."""
        loop = inner.body.loop

        def at_its_time(place: Place) -> Place:
            return Place(
                place.buffer, place.offset + inner.time * place.strides[0], place.strides[1:]
            )

        for i, (x, given) in enumerate(zip(loop.arguments, scan.inputs, strict=True)):
            if ("packed", given) in self.places:
                inner.places["packed", x] = self.places["packed", given]
            if (place := self.places.get(given)) is not None:
                key = ("initial", i) if x in loop.carries else x
                inner.places[key] = at_its_time(place) if x in loop.sequences else place
        positions = loop.named_results(range(len(loop.results)))
        for y in self.body.readers[scan]:
            own = ("total", self.body.loop.totals.index(y)) if y in self.body.shared_totals else y
            for kind, part in zip(("final", "output", "total"), positions, strict=True):
                if y.attrs["index"] in part:
                    place = self.places[own]
                    inner.places[kind, part.index(y.attrs["index"])] = (
                        at_its_time(place) if kind == "output" else place
                    )

    def _lifetime(self, node: Tensor) -> str:
        stages = self.stages
        uses = stages.written[node.inputs[0] if node.op is RESULT else node] + stages.read_at[node]
        phases, positions = zip(*uses, strict=True)
        if len(set(phases)) > 1:
            return "chunk"
        if not any(
            map(
                stages.takes_all_rows, stages.stages[phases[0]][min(positions) : max(positions) + 1]
            )
        ):
            return "task"  # one row at a time passes through all the stages between two products
        return "row" if phases[0] == STEP else "chunk"


class CallStorage:
    """All the memory of a kernel. `levels` starts with the outermost loop.

    `arrays` are those of the call: `arguments` (without matrices that are only needed `packed`),
    the packed matrices, and the results. `spills` has float64 room for each total in float32.
    """

    def __init__(self, body: Body) -> None:
        self.levels: list[Level] = []
        self.arrays: list[Array] = []
        self.scratch: list[Scratch] = []
        self.spills: dict[int, Scratch] = {}
        self.parameters: dict[Dim, str] = {}  # free sizes of the graph, which arrive at run time
        top, loop = Level(body, self, 0), body.loop
        self.arguments = [x for x in loop.arguments if "plain" in body.uses(x)]
        self.packed = [x for x in loop.invariants if "packed" in body.uses(x)]
        for x in self.arguments:
            key = ("initial", loop.carries.index(x)) if x in loop.carries else x
            top.places[key] = self._array("input", x, timed=x in loop.sequences)
        for i, x in enumerate(self.packed):
            self.arrays.append(Array(Buffer(f"packed{i}", x.dtype)))
            top.places["packed", x] = Place(self.arrays[-1].buffer, 0, ())
        for i, x in enumerate(loop.carries):
            top.places["final", i] = self._array("final", x)
        for i, y in enumerate(loop.outputs):
            top.places["output", i] = self._array("output", y, timed=True)
        for i, y in enumerate(loop.totals):
            per = "row" if y in body.rows else "task"
            dtype = top.dtype(y) if y in body.shared_totals else y.dtype
            top.places["sum", i] = self._array("total", y)
            top.places["total", i] = top.scratch("partial", dtype, y, per)
            if dtype == "float32":
                self.spills[i] = Scratch(
                    Buffer(f"wide{i}", "float64"), self.scratch[-1].elements, per
                )
        top.lay_out("row")
        self.scratch += self.spills.values()

    def _array(self, kind: str, node: Tensor, timed: bool = False) -> Place:
        top = self.levels[0]
        buffer, local = Buffer(f"{kind}{len(self.arrays)}", node.dtype), top.body.local(node)
        rows, names = top.body.rows.get(node), dict[str, int | None]()
        inner = range(0 if rows is None else rows.axis + 1, node.ndim)
        last = max((axis for axis in inner if node.dims[axis] != 1), default=None)
        self.arrays.append(Array(buffer, names, None if last is None else last + timed))

        def stride(axis: int) -> Dim:
            names[f"{buffer.name}_stride{axis}"] = axis
            return variable(f"{buffer.name}_stride{axis}")

        offset = top.time * stride(0) if timed else 0
        count, heads = top.body.heads_a_row, top.body.heads
        head = heads.places.get(node) if heads else None
        for place, number in (rows, ROW // count), (head, remainder(ROW, count)):
            if place is not None:
                start = number * top.size(place.inner)
                offset = offset + start * (1 if place.axis == last else stride(place.axis + timed))
        strides = (
            0 if n == 1 else 1 if axis == last else stride(axis + timed)
            for axis, n in enumerate(local)
        )
        return Place(buffer, offset, tuple(strides))


def _has_ragged_lines(dims: Dims) -> bool:
    """Whether a matrix has long lines that would not start on whole vectors."""
    is_long = bool(dims) and isinstance(dims[-1], int) and dims[-1] > MOST_LANES
    return is_long and sizes.estimate(dims[:-1]) >= MOST_LANES


def _padded(size: Dim, line: int) -> Dim:
    """Whole cache lines, and an odd number of them so that rows do not compete for a cache set."""
    lines = sizes.floordiv(size + (line - 1), line)
    return (lines + (isinstance(lines, int) and lines % 4 == 0)) * line
