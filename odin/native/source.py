"""The C source of a loop kernel: each thread takes its rows through the whole of time."""

import itertools

from odin.graph import sizes
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.products import CONTRACT, DOT
from odin.graph.tensor import Tensor
from odin.native.body import AFTER, BEFORE, STEP
from odin.native.expressions import block, prelude
from odin.native.layout import LINE, Layout
from odin.native.nests import RowWriter, write_nest, write_scalar_op
from odin.native.runtime import C_TYPES
from odin.native.stages import Nest, Stage, Stages, Store, squeezed

# `call->size` holds these, then two product functions for each dtype, the offset of each buffer in
# the workspace, and the free sizes of the graph.
FIXED_SIZES = ("stop", "batch", "length", "block", "chunk", "workspace_bytes")


def is_product(stage: Stage) -> bool:
    """Whether a stage works on all rows at once."""
    return isinstance(stage, Tensor) and stage.op in (DOT, CONTRACT)


class _Source(RowWriter):
    def __init__(self, stages: Stages, layout: Layout) -> None:
        super().__init__(layout)
        self.stages, self.loop = stages, stages.body.loop
        step = "length - 1 - (done + s)" if self.loop.reverse else "done + s"
        self.clock = f"const i64 t = {step}, now = (done + s) % 2, next = 1 - now;"

    def each_row(self, stages: list[Stage]) -> list[str]:
        lines = []
        for stage in stages:
            if isinstance(stage, Nest):
                lines += write_nest(self.layout, stage)
            else:
                lines += write_scalar_op(self.layout, stage)
        return block("for (i64 r = 0, row = first; r < rows; r++, row++)", lines) if lines else []

    def each_step(self, lines: list[str]) -> list[str]:
        return block("for (i64 s = 0; s < steps; s++)", [self.clock, *lines])

    def phase(self, phase: int) -> list[str]:
        lines = []
        for products, group in itertools.groupby(self.stages.phases[phase], is_product):
            if products:
                lines += [self.product(x, phase) for x in group if isinstance(x, Tensor)]
            else:
                rows = self.each_row(list(group))
                lines += rows if phase == STEP else self.each_step(rows)
        return self.each_step(lines) if phase == STEP else lines

    def matrix(self, key: object, phase: int) -> str:
        """The start and the row stride of a buffer, for all rows of a step or of a chunk."""
        place = self.places[key]
        fixed = sizes.symbols(self.names("r") + (0 if phase == STEP else self.names("s")))
        start = sizes.substitute(place.offset, dict.fromkeys(fixed, 0))
        stride = place.strides[-2] if len(place.strides) > 1 else place.elements
        return f"{place.pointer} + {self.text(start)}, {self.text(stride)}"

    def product(self, node: Tensor, phase: int) -> str:
        a, b = node.inputs
        *leading, inner = self.dims(a)
        count = self.names("rows") * (1 if phase == STEP else self.names("steps"))
        m, n, k = map(self.text, (count * sizes.product(leading), self.dims(node)[-1], inner))
        left, c_type = self.matrix(a, phase), C_TYPES[node.dtype]
        if node.op is CONTRACT:
            total = self.matrix(("total", self.loop.totals.index(node)), phase)
            return f"accumulate_{c_type}({k}, {n}, {m}, {left}, {self.matrix(b, phase)}, {total});"
        packed, turn = self.layout.packed.index(b), "now" if phase == STEP else "0"
        result = self.matrix(node, phase)
        return f"product_{c_type}({m}, {n}, {k}, {left}, packed{packed}, {result}, {turn});"

    def move_states(self, source: str, target: str) -> list[str]:
        """Copy the states in from the call's arrays, or out to them."""
        lines = []
        for i, x in enumerate(self.loop.carries):
            state, dims = self.places[x], squeezed(self.layout.body.local(x))
            self.places[x] = self.places.get((source, i), state)
            lines += write_nest(self.layout, Nest(dims, [Store(x, (target, i))]))
            self.places[x] = state
        return block("for (i64 r = 0, row = first; r < rows; r++, row++)", lines)

    def totals(self, per_row: bool) -> tuple[list[str], list[str], list[str]]:
        """What the totals of one kind need at their start, after each chunk, and at their end."""
        start, each, end = [], [], []
        for i, y in enumerate(self.loop.totals):
            if (y in self.layout.body.rows) != per_row:
                continue
            part = self.places["total", i]
            count = self.text(part.elements * (self.names("rows") if per_row else 1))
            start.append(f"__builtin_memset(partial{i}, 0, {count} * sizeof *partial{i});")
            if i in self.layout.spills:
                operands = f"wide{i}, partial{i}, {count}"
                start.append(f"if (period{i}) __builtin_memset(wide{i}, 0, {count} * 8);")
                each.append(f"if (period{i} && chunks % period{i} == 0) spill({operands});")
                end.append(f"if (period{i}) take_back({operands});")
            if per_row:
                x = argument(y.dims, y.dtype)
                self.places[x], self.layout.body.rows[x] = part, self.layout.body.rows[y]
                copy = Nest(squeezed(self.layout.body.local(y)), [Store(x, ("sum", i))])
                end += self.each_row([copy])
                del self.layout.body.rows[x]
        return start, each, end

    def run(self) -> list[str]:
        shared, own = self.totals(per_row=False), self.totals(per_row=True)
        chunk = [
            "if (*(const volatile i64 *)call->size) return; /* asked to stop */",
            "const i64 steps = smaller(chunk, length - done);",
        ]
        for phase, title in (BEFORE, "before"), (STEP, "in"), (AFTER, "after"):
            if self.stages.phases[phase]:
                chunk += [f"/* The work {title} the steps of this chunk. */", *self.phase(phase)]
        chunk += ["chunks++;", *shared[1], *own[1]]
        rows = [
            "const i64 rows = smaller(block, last - first);",
            *own[0],
            *block("", ["const i64 next = 0;", *self.move_states("initial", "next")]),
            *block("for (i64 done = 0; done < length; done += chunk)", chunk),
            *block("", ["const i64 now = length % 2;", *self.move_states("now", "final")]),
            *own[2],
        ]
        return [
            *shared[0],
            "i64 chunks = 0;",
            "const i64 last = batch * (task + 1) / tasks;",
            *block("for (i64 first = batch * task / tasks; first < last; first += block)", rows),
            *shared[2],
        ]

    def finish(self) -> list[str]:
        """Add the threads' parts of each shared total, in a fixed order."""
        lines = []
        for i, y in enumerate(self.loop.totals):
            if y in self.layout.body.rows:
                continue
            part, c_type, dims = self.places["total", i], C_TYPES[y.dtype], self.dims(y) or (1,)
            height, width = self.text(sizes.product(dims[:-1])), self.text(dims[-1])
            stride = self.text(part.strides[-2] if y.ndim > 1 else 0)
            other = f"({c_type} *)((char *){part.pointer} + (other - task) * workspace_bytes)"
            vector = [
                f"const i64 n = smaller(LANES, {width} - j);",
                f"{c_type}v sum = {{0}};",
                "for (i64 other = 0; other < tasks; other++)",
                f"    sum += load_{c_type}({other} + i * {stride} + j, n);",
                f"store_{c_type}({self.places['sum', i].pointer} + i * {width} + j, sum, n);",
            ]
            share = f"i64 i = {height} * task / tasks; i < {height} * (task + 1) / tasks; i++"
            lines += block(
                f"for ({share})", block(f"for (i64 j = 0; j < {width}; j += LANES)", vector)
            )
        return lines


def write_kernel(stages: Stages, layout: Layout, product_dtypes: list[str]) -> str:
    """C that defines `odin_run`, and `odin_finish` if the threads have totals to add up."""
    source = _Source(stages, layout)
    functions = {"odin_run": source.run(), "odin_finish": source.finish()}
    size = (f"call->size[{i}]" for i in itertools.count())
    head = ["const struct call *const call = job;"]
    head += [f"const i64 {name} = {next(size)};" for name in FIXED_SIZES][1:]
    for c_type in map(C_TYPES.get, product_dtypes):
        head.append(f"multiply_function *const product_{c_type} = (void *){next(size)};")
        head.append(f"accumulate_function *const accumulate_{c_type} = (void *){next(size)};")
    start = f"(uintptr_t)call->arrays[{len(layout.contiguous)}]->data"
    aligned = f"(char *)(({start} + {LINE - 1}) & -{LINE})"
    head.append(f"char *const workspace = {aligned} + task * workspace_bytes;")
    for buffer in layout.buffers:
        c_type = C_TYPES[buffer.dtype]
        head.append(f"{c_type} *const {buffer.pointer} = ({c_type} *)(workspace + {next(size)});")
    head += [f"const i64 period{i} = {next(size)};" for i in layout.spills]
    head += [
        f"const i64 {source.text(n)} = {next(size)};" for n in layout.names.parameters.values()
    ]
    lines = [prelude(stages.body.order)]
    for name, code in functions.items():
        if code:
            header = f"void {name}(const void *job, i64 task, i64 tasks)"
            lines += [*block(header, [*head, *layout.declarations, "", *code]), ""]
    return "\n".join(lines)
