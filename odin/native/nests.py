"""Write the C that works on one row: vector loops for nests, scalar loops for the other ops."""

from collections.abc import Sequence

from odin.graph import sizes
from odin.graph.primitives.definition import resized
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.leaves import CONSTANT
from odin.graph.primitives.movement import BROADCAST, FLIP, RESHAPE, SLICE, TRANSPOSE
from odin.graph.primitives.reductions import ARGMAX, SUM
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor
from odin.native.expressions import COMBINE, block, expression, identity, literal
from odin.native.layout import Layout, Place, dense_strides
from odin.native.runtime import C_TYPES
from odin.native.stages import Nest, Store

_MOST_LANES = 16


class RowWriter:
    """What both kinds of loops need: indices, through views, down to memory."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.places, self.names = layout, layout.places, layout.names
        self.text = layout.names.text

    def dims(self, node: Tensor) -> Dims:
        """The shape of one row of `node`, in C's terms."""
        return tuple(map(self.names.size, self.layout.body.local(node)))

    def spread(self, node: Tensor, index: Sequence[Dim]) -> Dims:
        """An index into `node`, from one into its axes that are longer than 1."""
        rest = iter(index)
        return tuple(0 if size == 1 else next(rest) for size in self.dims(node))

    def through(self, view: Tensor, index: Dims) -> Dims:
        """The index into the input of `view` that its element `index` comes from."""
        (x,), attrs = view.inputs, view.attrs
        if view.op is BROADCAST:
            pairs = zip(index[view.ndim - x.ndim :], self.dims(x), strict=True)
            return tuple(0 if size == 1 else i for i, size in pairs)
        if view.op is RESHAPE:
            pairs = zip(index, self.dims(view), strict=True)
            return self.spread(x, [i for i, size in pairs if size != 1])
        if view.op is TRANSPOSE:
            return tuple(index[attrs["order"].index(axis)] for axis in range(x.ndim))
        axis = attrs["axis"]
        if view.op is SLICE:
            return resized(
                index, axis, self.names.size(attrs["start"]) + index[axis] * attrs["step"]
            )
        assert view.op is FLIP
        return resized(index, axis, self.dims(x)[axis] - 1 - index[axis])

    def loops(self, variables: Sequence[Dim], dims: Sequence[Dim], lines: list[str]) -> list[str]:
        """`lines` inside a loop for each variable."""
        for variable, size in reversed(list(zip(variables, dims, strict=True))):
            if variable != 0:
                i = self.text(variable)
                lines = block(f"for (i64 {i} = 0; {i} < {self.text(size)}; {i}++)", lines)
        return lines

    def fill(self, place: Place, value: str) -> list[str]:
        """Set a whole row of the workspace to `value`."""
        if value == "0":
            start, count = self.text(place.offset), self.text(place.elements)
            size = f"{count} * sizeof *{place.pointer}"
            return [f"__builtin_memset({place.pointer} + {start}, 0, {size});"]
        i = self.names("i")
        line = f"{place.pointer}[{self.text(place.offset + i)}] = {value};"
        return self.loops([i], [place.elements], [line])


class _VectorBody(RowWriter):
    """The stores of a nest, for `count` lanes along its axis `inner`."""

    def __init__(self, layout: Layout, nest: Nest, inner: int, count: str) -> None:
        super().__init__(layout)
        self.count, self.lane = count, self.names("j")
        self.index = [
            self.lane if a == inner else self.names(f"i{a}") for a in range(len(nest.dims))
        ]
        self.before: list[str] = []  # does not depend on the lane
        self.inside: list[str] = []
        self.after: list[str] = []
        self.strided = 0
        self.values: dict[tuple[Tensor, Dims], str] = {}
        self.uniform: set[str] = set()
        self.made = 0
        for store in nest.stores:
            self._store(store)

    def _define(self, dtype: str, value: str, uniform: bool, label: str = "v") -> str:
        name, self.made = f"{label}_{self.made}", self.made + 1
        (self.before if uniform else self.inside).append(f"{C_TYPES[dtype]}v {name} = {value};")
        if uniform:
            self.uniform.add(name)
        return name

    def _stride(self, offset: Dim) -> Dim:
        (lane,) = sizes.symbols(self.lane)
        return sizes.substitute(offset, {lane: 1}) - sizes.substitute(offset, {lane: 0})

    def _load(self, place: Place, offset: Dim) -> str:
        c_type, stride, where = C_TYPES[place.dtype], self._stride(offset), self.text(offset)
        if stride == 0:
            return f"splat_{c_type}({place.pointer}[{where}])"
        if stride == 1:
            return f"load_{c_type}({place.pointer} + {where}, {self.count})"
        self.strided += 1
        return f"gather_{c_type}({place.pointer} + {where}, {self.text(stride)}, {self.count})"

    def _write(self, place: Place, offset: Dim, value: str) -> str:
        c_type, stride, where = C_TYPES[place.dtype], self._stride(offset), self.text(offset)
        if stride == 0:
            return f"{place.pointer}[{where}] = lane_{c_type}({value}, 0);"
        if stride == 1:
            return f"store_{c_type}({place.pointer} + {where}, {value}, {self.count});"
        self.strided += 1
        step = self.text(stride)
        return f"scatter_{c_type}({place.pointer} + {where}, {step}, {value}, {self.count});"

    def value(self, node: Tensor, index: Dims, computed: bool = False) -> str:
        """The name of a vector that holds `node` from `index` on."""
        if (node, index) in self.values:
            return self.values[node, index]
        if node in self.places and not computed:
            offset = self.places[node].at(index)
            load = self._load(self.places[node], offset)
            name = self._define(
                node.dtype, load, self._stride(offset) == 0, self.places[node].pointer
            )
        elif node.op is CONSTANT:
            number = literal(node.attrs["value"], node.dtype)
            name = self._define(
                node.dtype, f"splat_{C_TYPES[node.dtype]}({number})", True, "number"
            )
        elif node.op.view:
            name = self.value(node.inputs[0], self.through(node, index))
        else:
            operands = [self.value(x, index) for x in node.inputs]
            uniform = self.uniform.issuperset(operands)
            name = self._define(node.dtype, expression(node, operands), uniform, node.op.name)
        self.values[node, index] = name
        return name

    def _store(self, store: Store) -> None:
        place, index = self.places[store.target], self.spread(store.source, self.index)
        value = self.value(store.source, index, computed=store.target is store.source)
        index = tuple(0 if axis in store.axes else i for axis, i in enumerate(index))
        if store.window is not None:
            axis, first, step = store.window
            index = resized(index, axis, self.names.size(first) + index[axis] * step)
        if store.flat:
            place = Place(
                place.pointer, place.dtype, place.offset, dense_strides(self.dims(store.source))
            )
        offset, c_type = place.at(index), C_TYPES[place.dtype]
        if store.reduction is None:
            self.inside.append(self._write(place, offset, value))
            return
        combine = f"{COMBINE[store.reduction]}_{c_type}"
        if self._stride(offset) != 0 or not self.index:
            self.inside.append(
                self._write(place, offset, f"{combine}({self._load(place, offset)}, {value})")
            )
            return
        start = f"splat_{c_type}({literal(identity(store.reduction, place.dtype), place.dtype)})"
        total = self._define(place.dtype, start, True, "reduced")
        if self.count != "LANES":
            value = f"select_{c_type}(first_lanes({self.count}), {value}, {start})"
        self.inside.append(f"{total} = {combine}({total}, {value});")
        result = f"{combine}({self._load(place, offset)}, fold_{combine}({total}))"
        self.after.append(self._write(place, offset, result))


def write_nest(layout: Layout, nest: Nest) -> list[str]:
    """The loops of a nest. Lanes run along the axis that needs the fewest strided accesses."""
    writer = RowWriter(layout)
    lines = []
    for store in nest.stores:
        if store.clears:
            place = layout.places[store.target]
            start = identity(store.reduction or SUM, place.dtype)
            lines += writer.fill(place, literal(start, place.dtype) if start else "0")
    if not nest.dims:
        single = _VectorBody(layout, nest, 0, "1")
        return lines + block("", single.before + single.inside)
    dims = [layout.names.size(size) for size in nest.dims]
    options = {
        axis: _VectorBody(layout, nest, axis, "LANES") for axis in reversed(range(len(dims)))
    }
    inner = min(options, key=lambda axis: options[axis].strided)
    full, size = options[inner], writer.text(dims[inner])
    vector = full.before + block(f"for (i64 j = 0; j + LANES <= {size}; j += LANES)", full.inside)
    if not isinstance(known := dims[inner], int) or known % _MOST_LANES:
        rest = _VectorBody(layout, nest, inner, f"{size} % LANES")
        vector += block(
            f"if ({size} % LANES)", [f"const i64 j = {size} / LANES * LANES;", *rest.inside]
        )
    outer = [0 if axis == inner else i for axis, i in enumerate(full.index)]
    vector += full.after
    return lines + (writer.loops(outer, dims, vector) if len(dims) > 1 else block("", vector))


class _ScalarWriter(RowWriter):
    def element(self, node: Tensor, index: Sequence[Dim]) -> str:
        index = tuple(index)
        while node not in self.places and node.op.view:
            node, index = node.inputs[0], self.through(node, index)
        if node.op is CONSTANT and node not in self.places:
            return literal(node.attrs["value"], node.dtype)
        return f"{self.places[node].pointer}[{self.text(self.places[node].at(index))}]"

    def variables(self, node: Tensor) -> Dims:
        return tuple(0 if n == 1 else self.names(f"i{a}") for a, n in enumerate(self.dims(node)))

    def indexed(self, node: Tensor) -> list[str]:
        data, indices = node.inputs
        table, picked = (data, node) if node.op is GATHER else (node, data)
        batch, split = node.attrs["batch"], indices.ndim
        index, dims = self.variables(picked), self.dims(picked)
        in_table = self.element(table, (*index[:batch], self.names("at"), *index[split:]))
        item = self.element(picked, index)
        move = f"{item} = {in_table};" if node.op is GATHER else f"{in_table} += {item};"
        lines = [
            f"i64 at = {self.element(indices, index[:split])};",
            f"if (at < 0 || at >= {self.text(self.dims(table)[batch])}) at = 0;",
            *self.loops(index[split:], dims[split:], [move]),
        ]
        cleared = [] if node.op is GATHER else self.fill(self.places[node], "0")
        return cleared + self.loops(index[:split], dims[:split], lines)

    def along_axis(self, node: Tensor) -> list[str]:
        (x,), axis, k = node.inputs, node.attrs["axis"], self.names("k")
        outer, dims, c_type = resized(self.variables(x), axis, 0), self.dims(x), C_TYPES[x.dtype]
        item = self.element(x, resized(outer, axis, k))
        if node.op is ARGMAX:
            result = self.element(node, outer)
            better = f"k == 0 || (best == best && !({item} <= best))"
            name, step = "best", f"if ({better}) best = {item}, {result} = k;"
        else:
            name, step = "sum", f"{self.element(node, resized(outer, axis, k))} = sum += {item};"
        lines = [f"{c_type} {name} = 0;", *self.loops([k], [dims[axis]], [step])]
        return self.loops(outer, dims, lines)


def write_scalar_op(layout: Layout, node: Tensor) -> list[str]:
    """The loops of a gather, a scatter, an argmax or a cumulative sum."""
    writer = _ScalarWriter(layout)
    is_indexed = node.op in (GATHER, SCATTER_ADD)
    return block("", writer.indexed(node) if is_indexed else writer.along_axis(node))
