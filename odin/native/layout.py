"""Where each value of a loop kernel lives: in an array of the call, or in a workspace."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from odin.graph import sizes
from odin.graph.primitives.movement import RESHAPE
from odin.graph.primitives.products import CONTRACT, DOT
from odin.graph.sizes import Dim, Dims, Symbol
from odin.graph.tensor import Tensor
from odin.native.body import STEP
from odin.native.runtime import C_TYPES
from odin.native.stages import Stages

LINE = 64  # bytes in a cache line


class Names:
    """C variables as sizes, so that an address is a polynomial to inspect and print."""

    def __init__(self) -> None:
        self._variables: dict[str, Dim] = {}
        self.parameters: dict[Dim, Dim] = {}  # free sizes of the graph, which arrive at run time

    def __call__(self, name: str) -> Dim:
        """The C variable `name`."""
        return self._variables.setdefault(name, sizes.of_atom(Symbol(name)))

    def size(self, size: Dim) -> Dim:
        """A size of the graph, as a number or a parameter."""
        if isinstance(size, int):
            return size
        return self.parameters.setdefault(size, self(f"n{len(self.parameters)}"))

    @staticmethod
    def text(value: Dim) -> str:
        """A polynomial over C variables, in C."""
        terms = []
        for monomial, factor in sizes.terms_of(value).items():
            names = sorted(atom.source for atom, n in monomial for _ in range(n))  # type: ignore[union-attr]
            terms.append(" * ".join(names + [str(factor)] * (factor != 1 or not names)))
        return " + ".join(terms)


@dataclass(frozen=True)
class Place:
    """The current row of a value: element `index` is at `pointer[offset + index . strides]`."""

    pointer: str
    dtype: str
    offset: Dim
    strides: Dims
    elements: Dim = 0  # of one row, padding included, if it is in the workspace

    def at(self, index: Sequence[Dim]) -> Dim:
        """The offset of an element."""
        offset = self.offset
        for i, stride in zip(index, self.strides, strict=True):
            offset = offset + i * stride
        return offset


@dataclass(frozen=True)
class Buffer:
    """Workspace for `elements`, per "thread", per "row", or per row and step of a "chunk"."""

    pointer: str
    dtype: str
    elements: Dim
    per: str


def dense_strides(dims: Dims) -> Dims:
    """The strides of C order."""
    return tuple(sizes.product(dims[axis + 1 :]) for axis in range(len(dims)))


class Layout:
    """`places` has a `Place` for every argument, stored node and target of a store.

    The arrays of a call are the loop's `arguments` (without matrices that are only needed
    `packed`), the packed matrices, the results, and the workspace.
    """

    def __init__(self, stages: Stages) -> None:
        self.body = body = stages.body
        loop = body.loop
        self.names = names = Names()
        self.places: dict[Hashable, Place] = {}
        self.buffers: list[Buffer] = []
        self.spills: dict[int, Buffer] = {}  # where each float32 total goes before it grows long
        self.declarations: list[str] = []
        self.contiguous: list[int] = []  # for each array, the axis that must be, or -1

        products = [node for node in body.order if node.op in (DOT, CONTRACT)]
        self.packed = list(dict.fromkeys(x.inputs[1] for x in products if x.op is DOT))
        read = {x for node in body.order for x in node.inputs[: 1 if node.op is DOT else None]}
        read.update(loop.carries, loop.results)
        self.arguments = [x for x in loop.arguments if x in read]
        self._padded = {*products, *(x for node in products for x in node.inputs)}

        for x in self.arguments:
            key = ("initial", loop.carries.index(x)) if x in loop.carries else x
            self.places[key] = self._array("input", x, timed=x in loop.sequences)
        for i, x in enumerate(self.packed):
            self._declare(f"packed{i}", x.dtype)
            self.contiguous.append(-1)
        for i, x in enumerate(loop.carries):
            self.places["final", i] = self._array("final", x)
            now = self._buffer(f"state{i}", x, "row", copies=2)
            half = names("block") * now.elements
            self.places[x] = _shifted(now, names("now") * half)
            self.places["next", i] = _shifted(now, names("next") * half)
        for i, y in enumerate(loop.outputs):
            self.places["output", i] = self._array("output", y, timed=True)
        for i, y in enumerate(loop.totals):
            per = "row" if y in body.rows else "thread"
            self.places["sum", i] = self._array("total", y, flat=per == "thread")
            self.places["total", i] = self._buffer(f"partial{i}", y, per)
            if y.dtype == "float32":
                self.spills[i] = Buffer(f"wide{i}", "float64", self.buffers[-1].elements, per)
        self.buffers += self.spills.values()
        for node in body.order:
            if node in stages.stored:
                pointer = f"{node.op.name}{len(self.buffers)}"
                self.places[node] = self._buffer(pointer, node, _lifetime(stages, node))

    def _declare(self, pointer: str, dtype: str) -> None:
        c_type = C_TYPES[dtype]
        array = f"call->arrays[{len(self.contiguous)}]"
        self.declarations.append(f"{c_type} *const {pointer} = ({c_type} *){array}->data;")

    def _array(self, kind: str, node: Tensor, timed: bool = False, flat: bool = False) -> Place:
        position, names = len(self.contiguous), self.names
        pointer, local = f"{kind}{position}", self.body.local(node)
        self._declare(pointer, node.dtype)
        rows = self.body.rows.get(node)
        inner = range(0 if rows is None else rows.axis + 1, node.ndim)
        last = max((axis for axis in inner if local[axis] != 1), default=None)
        self.contiguous.append(-1 if last is None else last + timed)

        @functools.cache
        def stride(axis: int) -> Dim:
            name, size = f"{pointer}_stride{axis}", np.dtype(node.dtype).itemsize
            value = f"call->arrays[{position}]->strides[{axis}] / {size}"
            self.declarations.append(f"const i64 {name} = {value};")
            return names(name)

        if flat:
            return Place(pointer, node.dtype, 0, ())
        offset = names("t") * stride(0) if timed else 0
        if rows is not None:
            offset = offset + names("row") * names.size(rows.span) * stride(rows.axis + timed)
        strides = tuple(
            0 if size == 1 else 1 if axis == last else stride(axis + timed)
            for axis, size in enumerate(local)
        )
        return Place(pointer, node.dtype, offset, strides)

    def _buffer(self, pointer: str, node: Tensor, per: str, copies: int = 1) -> Place:
        names, dims = self.names, self.body.local(node)
        is_flat = node.op is RESHAPE
        if node in self._padded and not is_flat:
            dims = (*dims[:-1], _padded(dims[-1], LINE // np.dtype(node.dtype).itemsize))
        self.buffers.append(Buffer(pointer, node.dtype, sizes.product(dims) * copies, per))
        dims = tuple(map(names.size, dims))
        row = {"thread": 0, "row": names("r"), "chunk": names("s") * names("rows") + names("r")}[
            per
        ]
        elements = sizes.product(dims)
        return Place(pointer, node.dtype, row * elements, dense_strides(dims), elements)


def _shifted(place: Place, distance: Dim) -> Place:
    return Place(place.pointer, place.dtype, place.offset + distance, place.strides, place.elements)


def _padded(size: Dim, line: int) -> Dim:
    """Whole cache lines, and an odd number of them so that rows do not compete for a cache set."""
    lines = sizes.floordiv(size + (line - 1), line)
    return (lines + (isinstance(lines, int) and lines % 4 == 0)) * line


def _lifetime(stages: Stages, node: Tensor) -> str:
    uses = stages.written[node] + [key for key, read in stages.reads.items() if node in read]
    phases, positions = zip(*uses, strict=True)
    if len(set(phases)) > 1:
        return "chunk"
    span = stages.phases[phases[0]][min(positions) : max(positions) + 1]
    if not any(isinstance(stage, Tensor) and stage.op in (DOT, CONTRACT) for stage in span):
        return "thread"  # one row at a time passes through all the stages between two products
    return "row" if phases[0] == STEP else "chunk"
