"""Lower a loop to the IR: each task takes its rows, a block at a time, through the whole of time.

It takes time in chunks of a few steps: first the work `BEFORE` the steps of a chunk, then the steps
one by one, then the work `AFTER` them. So the products of those phases are large, yet what they
exchange with the steps stays in the cache, and needs no memory that grows with the length.
"""

import itertools
from collections.abc import Sequence

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.loops.analysis import AFTER, BEFORE, STEP
from odin.graph.primitives.reductions import SUM
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.fuser import Nest, Stage, Write
from odin.native.ir import TASK, TASKS, Address, Statement, variable
from odin.native.loop.stages import Stages, is_product
from odin.native.loop.storage import BLOCK, LINE, NOW, ROW, ROWS, TIME, LoopStorage, R, S
from odin.native.nests import Elements, Place, indices, lower_nest
from odin.native.row_ops import ROW_OPS

BATCH, LENGTH, CHUNK, BYTES = map(variable, ("batch", "length", "chunk", "workspace_bytes"))
FIRST, DONE, STEPS = map(variable, ("first", "done", "steps"))  # a block's row, a chunk's step
WORKSPACE = ir.Buffer("workspace", "bool")


def plan_loop(stages: Stages, storage: LoopStorage) -> ir.Plan:
    """The plan of a loop kernel. `LoopKernel.bind` chooses the values of its integers."""
    lowering, body = _Lowering(stages, storage), stages.body
    statements = lowering.run()
    if finish := lowering.finish():
        statements += [ir.Barrier(), *finish]
    integers = [*map(ir.text, (BATCH, LENGTH, BLOCK, CHUNK, BYTES)), *storage.parameters.values()]
    integers += [f"{x.buffer.name}_offset" for x in storage.scratch]
    integers += [f"period{i}" for i in storage.spills]
    arrays = [*storage.arrays, ir.Array(WORKSPACE, alignment=LINE)]
    interface = ir.Interface(integers, arrays, sorted({x.dtype for x in body.products}))
    return ir.Plan(
        interface, sorted({x.dtype for x in body.order}.intersection(FLOATS)), statements
    )


def _carve(buffer: ir.Buffer, task: Dim) -> ir.Carve:
    return ir.Carve(buffer, WORKSPACE, task * BYTES + variable(f"{buffer.name}_offset"))


def _share(count: Dim, task: Dim) -> Dim:
    return sizes.floordiv(count * task, TASKS)


def _remainder(a: Dim, b: Dim) -> Dim:
    return a - sizes.floordiv(a, b) * b


def _each_row(body: Sequence[Statement]) -> list[Statement]:
    return [ir.Loop("rows", R, 0, ROWS, 1, [ir.Let(ROW, FIRST + R), *body])] if body else []


class _Lowering:
    def __init__(self, stages: Stages, storage: LoopStorage) -> None:
        self.stages, self.storage, self.places = stages, storage, storage.places
        self.body, self.loop = stages.body, stages.body.loop

    def run(self) -> list[Statement]:
        shared, own = self.totals(per_row=False), self.totals(per_row=True)
        start, stop = variable("start"), variable("stop")
        chunks = (FIRST - start) // BLOCK * ((LENGTH + CHUNK - 1) // CHUNK) + DONE // CHUNK + 1
        chunk: list[Statement] = [ir.Poll(), ir.Let(STEPS, sizes.minimum(CHUNK, LENGTH - DONE))]
        for phase, title in (BEFORE, "before"), (STEP, "in"), (AFTER, "after"):
            if self.stages.stages[phase]:
                chunk.append(
                    ir.Block(f"The work {title} the steps of this chunk.", self.phase(phase))
                )
        chunk += [ir.Let(variable("chunks"), chunks), *shared[1], *own[1]]
        states = list(enumerate(self.loop.carries))
        first = self.copies([Write(x, x, origin=("initial", i)) for i, x in states])
        last = self.copies([Write(x, ("final", i)) for i, x in states])
        block = [
            ir.Let(ROWS, sizes.minimum(BLOCK, stop - FIRST)),
            *own[0],
            ir.Block("The initial states.", [ir.Let(NOW, 0), *first]),
            ir.Loop("time", DONE, 0, LENGTH, CHUNK, chunk),
            ir.Block("The final states.", [ir.Let(NOW, _remainder(LENGTH, 2)), *last]),
            *own[2],
        ]
        return [
            *(_carve(x.buffer, TASK) for x in self.storage.scratch),
            ir.Let(start, _share(BATCH, TASK)),
            ir.Let(stop, _share(BATCH, TASK + 1)),
            *shared[0],
            ir.Loop("rows", FIRST, start, stop, BLOCK, block),
            *shared[2],
        ]

    def copies(self, writes: Sequence[Write]) -> list[Statement]:
        return _each_row([x for write in writes for x in lower_nest(self.storage, [write])])

    def each_step(self, body: Sequence[Statement]) -> list[Statement]:
        time = LENGTH - 1 - (DONE + S) if self.loop.reverse else DONE + S
        clock = [ir.Let(TIME, time), ir.Let(NOW, _remainder(DONE + S, 2))]
        return [ir.Loop("time", S, 0, STEPS, 1, [*clock, *body])]

    def phase(self, phase: int) -> list[Statement]:
        body: list[Statement] = []
        for products, group in itertools.groupby(self.stages.stages[phase], is_product):
            if products:
                body += [self.product(x, phase) for x in group if isinstance(x, Tensor)]
            else:
                rows = _each_row([x for stage in group for x in self.on_a_row(stage)])
                body += rows if phase == STEP else self.each_step(rows)
        return self.each_step(body) if phase == STEP else body

    def on_a_row(self, stage: Stage) -> list[Statement]:
        if isinstance(stage, Nest):
            return lower_nest(self.storage, stage.writes)
        return ROW_OPS[stage.op](self.storage, stage)

    def matrix(self, key: object, phase: int) -> Address:
        """The rows of a buffer, for all rows of a step or of a chunk."""
        place = self.places[key]
        fixed = dict.fromkeys(sizes.symbols(R if phase == STEP else R + S), 0)
        stride = place.strides[-2] if len(place.strides) > 1 else place.elements
        return Address(place.buffer, sizes.substitute(place.offset, fixed), stride)

    def product(self, node: Tensor, phase: int) -> ir.Product:
        (a, b), width = node.inputs, self.storage.dims(node)[-1]
        *leading, inner = self.storage.dims(a)
        count, left = (
            ROWS * (1 if phase == STEP else STEPS) * sizes.product(leading),
            self.matrix(a, phase),
        )
        if node in self.body.sunk:
            total = self.matrix(("total", self.loop.totals.index(node)), phase)
            return ir.Product(inner, width, count, left, self.matrix(b, phase), total, adds=True)
        right, result = self.matrix(("packed", b), phase), self.matrix(node, phase)
        return ir.Product(
            count, width, inner, left, right, result, turn=NOW if phase == STEP else 0
        )

    def add(self, source: Place, target: Place, length: Dim) -> list[Statement]:
        work, index = Elements(self.storage), indices([length])
        work.write(target, index, work.load(source, index), SUM)
        return work.over(index, [length])

    def totals(self, per_row: bool) -> tuple[list[Statement], ...]:
        """What the totals of one kind need at their start, after each chunk, and at their end.

        Every `period` chunks a float32 total moves to float64, so that its error cannot grow.
        """
        start, each, end = parts = tuple[list[Statement], ...]([] for _ in range(3))
        for i, y in enumerate(self.loop.totals):
            if (y in self.body.rows) != per_row:
                continue
            own = self.places["total", i]
            length = (
                (own.elements * (ROWS if per_row else 1) + ir.MOST_LANES - 1)
                // ir.MOST_LANES
                * ir.MOST_LANES
            )
            start.append(clear := ir.Fill(Address(own.buffer, 0), length, 0))
            if i in self.storage.spills:
                part, wide = (Place(x.buffer, 0, (1,)) for x in (own, self.storage.spills[i]))
                period, spill = variable(f"period{i}"), [*self.add(part, wide, length), clear]
                start.append(ir.If(period, [ir.Fill(wide.at([0]), length, 0)]))
                each.append(
                    ir.If(period, [ir.If(_remainder(variable("chunks"), period), [], spill)])
                )
                end.append(ir.If(period, self.add(wide, part, length)))
            end += self.copies([Write(y, ("sum", i), origin=("total", i))] * per_row)
        return parts

    def finish(self) -> list[Statement]:
        """Add the tasks' parts of each shared total, in a fixed order."""
        statements: list[Statement] = []
        for i, y in enumerate(self.loop.totals):
            if y not in self.body.rows:
                part, dims = self.places["total", i], self.storage.dims(y) or (1,)
                line, other, height, width = (
                    variable("line"),
                    variable("other"),
                    sizes.product(dims[:-1]),
                    dims[-1],
                )
                source = Place(part.buffer, line * (part.strides[-2] if y.ndim > 1 else 0), (1,))
                total = Place(self.places["sum", i].buffer, line * width, (1,))
                parts = [_carve(part.buffer, other), *self.add(source, total, width)]
                body: list[Statement] = [
                    ir.Fill(total.at([0]), width, 0),
                    ir.Loop("tasks", other, 0, TASKS, 1, parts),
                ]
                statements.append(
                    ir.Loop("axis", line, _share(height, TASK), _share(height, TASK + 1), 1, body)
                )
        return statements
