"""Where each value of a loop kernel lives: in an array of the call, or in a task's workspace."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from odin.graph import sizes
from odin.graph.loops.analysis import STEP
from odin.graph.primitives.movement import RESHAPE
from odin.graph.sizes import Dim, Dims, Size
from odin.graph.tensor import Tensor
from odin.native.ir import Array, Buffer, variable
from odin.native.loop.body import kept_as
from odin.native.loop.stages import Stages, is_product
from odin.native.nests import Place, dense_strides

LINE = 64  # bytes in a cache line
# The time, and the step within its chunk; the row, and its place among the `ROWS` of its block.
TIME, S, ROW, R, ROWS, BLOCK = map(variable, ("t", "s", "row", "r", "rows", "block"))
NOW = variable("now")  # which of a state's two copies is being read


class Scratch(NamedTuple):
    """Workspace for `elements`, per "task", per "row", or per row and step of a "chunk"."""

    buffer: Buffer
    elements: Dim
    per: str


class LoopStorage:
    """`places` has a `Place` for every argument, stored node and target of a write.

    `arrays` are those of the call: `arguments` (without matrices that are only needed `packed`),
    the packed matrices, and the results. `spills` has float64 room for each total in float32.
    """

    def __init__(self, stages: Stages) -> None:
        self.body = body = stages.body
        loop, products = body.loop, body.products
        self.places: dict[Hashable, Place] = {}
        self.arrays: list[Array] = []
        self.scratch: list[Scratch] = []
        self.spills: dict[int, Scratch] = {}
        self.parameters: dict[Dim, str] = {}  # free sizes of the graph, which arrive at run time

        applied = {x: body.weights(x) for x in products}
        self.packed = [x for x in dict.fromkeys(applied.values()) if x is not None]
        read = {
            x
            for node in body.order
            for x in node.inputs[: 1 if applied.get(node) is not None else None]
        }
        read.update(loop.carries, loop.results)
        self.arguments = [x for x in loop.arguments if x in read]
        self._padded = {*products, *(x for node in products for x in node.inputs)}

        for x in self.arguments:
            key = ("initial", loop.carries.index(x)) if x in loop.carries else x
            self.places[key] = self._array("input", x, timed=x in loop.sequences)
        for i, x in enumerate(self.packed):
            self.arrays.append(Array(Buffer(f"packed{i}", x.dtype)))
            self.places["packed", x] = Place(self.arrays[-1].buffer, 0, ())
        for i, x in enumerate(loop.carries):
            self.places["final", i] = self._array("final", x)
            state = self._scratch(Buffer(f"state{i}", x.dtype), x, "row", copies=2)
            for key, half in (x, NOW), (("next", i), 1 - NOW):
                self.places[key] = state._replace(
                    offset=state.offset + half * BLOCK * state.elements
                )
        for i, y in enumerate(loop.outputs):
            self.places["output", i] = self._array("output", y, timed=True)
        for i, y in enumerate(loop.totals):
            per, dtype = (
                "row" if y in body.rows else "task",
                self._dtype(y) if y in body.sunk else y.dtype,
            )
            self.places["sum", i] = self._array("total", y)
            self.places["total", i] = self._scratch(Buffer(f"partial{i}", dtype), y, per)
            if dtype == "float32":
                self.spills[i] = Scratch(
                    Buffer(f"wide{i}", "float64"), self.scratch[-1].elements, per
                )
        for node in body.order:
            if node in stages.stored and node not in body.sunk:
                buffer = Buffer(f"{node.op.name}{len(self.scratch)}", self._dtype(node))
                self.places[node] = self._scratch(buffer, node, _lifetime(stages, node))
        self.scratch += self.spills.values()

    def size(self, size: Dim) -> Dim:
        """A size of the graph, as a number or a parameter."""
        if not isinstance(size, Size):
            return size
        return variable(self.parameters.setdefault(size, f"n{len(self.parameters)}"))

    def dims(self, node: Tensor) -> Dims:
        """The shape of one row of `node`."""
        return tuple(map(self.size, self.body.local(node)))

    def _dtype(self, node: Tensor) -> str:
        return kept_as(node, self.body.local(node.inputs[-1])) if node.inputs else node.dtype

    def _array(self, kind: str, node: Tensor, timed: bool = False) -> Place:
        buffer, local = Buffer(f"{kind}{len(self.arrays)}", node.dtype), self.body.local(node)
        rows, names = self.body.rows.get(node), dict[str, int | None]()
        inner = range(0 if rows is None else rows.axis + 1, node.ndim)
        last = max((axis for axis in inner if local[axis] != 1), default=None)
        self.arrays.append(Array(buffer, names, None if last is None else last + timed))

        def stride(axis: int) -> Dim:
            names[f"{buffer.name}_stride{axis}"] = axis
            return variable(f"{buffer.name}_stride{axis}")

        offset = TIME * stride(0) if timed else 0
        if rows is not None:
            offset = offset + ROW * self.size(rows.span) * stride(rows.axis + timed)
        strides = (
            0 if n == 1 else 1 if axis == last else stride(axis + timed)
            for axis, n in enumerate(local)
        )
        return Place(buffer, offset, tuple(strides))

    def _scratch(self, buffer: Buffer, node: Tensor, per: str, copies: int = 1) -> Place:
        dims = self.body.local(node)
        if node in self._padded and node.op is not RESHAPE:  # a reshape is written flat
            dims = (*dims[:-1], _padded(dims[-1], LINE // np.dtype(node.dtype).itemsize))
        self.scratch.append(Scratch(buffer, sizes.product(dims) * copies, per))
        dims = tuple(map(self.size, dims))
        rows: dict[str, Dim] = {"task": 0, "row": R, "chunk": S * ROWS + R}
        elements = sizes.product(dims)
        return Place(buffer, rows[per] * elements, dense_strides(dims), elements)


def _padded(size: Dim, line: int) -> Dim:
    """Whole cache lines, and an odd number of them so that rows do not compete for a cache set."""
    lines = sizes.floordiv(size + (line - 1), line)
    return (lines + (isinstance(lines, int) and lines % 4 == 0)) * line


def _lifetime(stages: Stages, node: Tensor) -> str:
    uses = stages.written[node] + [key for key, read in stages.reads.items() if node in read]
    phases, positions = zip(*uses, strict=True)
    if len(set(phases)) > 1:
        return "chunk"
    if not any(map(is_product, stages.stages[phases[0]][min(positions) : max(positions) + 1])):
        return "task"  # one row at a time passes through all the stages between two products
    return "row" if phases[0] == STEP else "chunk"
