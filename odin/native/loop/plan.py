"""The plan of a loop kernel: each task takes its rows, a block at a time, through all of time."""

from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.primitives.reductions import SUM
from odin.graph.sizes import Dim
from odin.native import ir
from odin.native.ir import TASK, TASKS, Address, Statement, remainder, variable
from odin.native.loop.steps import FIRST, Steps
from odin.native.loop.storage import BLOCK, LINE, ROWS, CallStorage, Level
from odin.native.lower.fuser import Write
from odin.native.lower.nests import Elements, Place, indices

BATCH, LENGTH, BYTES, CHUNKS = map(variable, ("batch", "length", "workspace_bytes", "chunks"))
WORKSPACE = ir.Buffer("workspace", "bool")


def plan_loop(storage: CallStorage) -> ir.Plan:
    """`LoopKernel.bind` chooses the values of the plan's integers."""
    top, start, stop = storage.levels[0], variable("start"), variable("stop")
    steps = Steps(top, LENGTH)
    shared, own = _totals(steps, per_row=False), _totals(steps, per_row=True)
    through_time = steps.run([ir.Set(CHUNKS, CHUNKS + 1), *shared[1], *own[1]])
    block = [ir.Let(ROWS, sizes.minimum(BLOCK, stop - FIRST)), *own[0], *through_time, *own[2]]
    statements: list[Statement] = [
        *(_carve(x.buffer, TASK) for x in storage.scratch),
        ir.Let(start, _share(BATCH, TASK)),
        ir.Let(stop, _share(BATCH, TASK + 1)),
        ir.Let(CHUNKS, 0),
        *shared[0],
        ir.For("rows", FIRST, start, stop, BLOCK, block),
        *shared[2],
    ]
    if finish := _finish(top):
        statements += [ir.Barrier(), *finish]
    integers = [*map(ir.text, (BATCH, LENGTH, BLOCK, BYTES, *(x.chunk for x in storage.levels)))]
    integers += [*storage.parameters.values(), *(f"period{i}" for i in storage.spills)]
    integers += [f"{x.buffer.name}_offset" for x in storage.scratch]
    arrays = [*storage.arrays, ir.Array(WORKSPACE, alignment=LINE)]
    products = {x.inputs[1].dtype for level in storage.levels for x in level.body.products}
    floats = {x.dtype for x in walk.with_bodies(top.body.order)}.intersection(FLOATS)
    lanes = min((4, 8, ir.MOST_LANES), key=top.body.vector_work)
    return ir.Plan(
        ir.Interface(integers, arrays, sorted(products)), sorted(floats), statements, lanes
    )


def _carve(buffer: ir.Buffer, task: Dim) -> ir.Carve:
    return ir.Carve(buffer, WORKSPACE, task * BYTES + variable(f"{buffer.name}_offset"))


def _share(count: Dim, task: Dim) -> Dim:
    return sizes.floordiv(count * task, TASKS)


def _add(level: Level, source: Place, target: Place, length: Dim) -> list[Statement]:
    work, index = Elements(level), indices([length])
    work.write(target, index, work.load(source, index), SUM)
    return work.over(index, [length])


def _totals(steps: Steps, per_row: bool) -> tuple[list[Statement], ...]:
    """What the totals of one kind need at their start, after each chunk, and at their end.

    Every `period` chunks a float32 total moves to float64, so that its error cannot grow.
    """
    start, each, end = parts = tuple[list[Statement], ...]([] for _ in range(3))
    level = steps.level
    for i, y in enumerate(level.body.loop.totals):
        if (y in level.body.rows) != per_row:
            continue
        own = level.places["total", i]
        length = (
            (own.elements * (ROWS if per_row else 1) + ir.MOST_LANES - 1)
            // ir.MOST_LANES
            * ir.MOST_LANES
        )
        start.append(clear := ir.Fill(Address(own.buffer, 0), length, 0))
        if i in level.call.spills:
            part, wide = (Place(x.buffer, 0, (1,)) for x in (own, level.call.spills[i]))
            period, spill = variable(f"period{i}"), [*_add(level, part, wide, length), clear]
            start.append(ir.If(period, [ir.Fill(wide.at([0]), length, 0)]))
            each.append(ir.If(period, [ir.If(remainder(CHUNKS, period), [], spill)]))
            end.append(ir.If(period, _add(level, wide, part, length)))
        end += steps.copies([Write(y, ("sum", i), read_from=("total", i))] if per_row else [])
    return parts


def _finish(level: Level) -> list[Statement]:
    """Add the tasks' parts of each shared total, in a fixed order."""
    statements: list[Statement] = []
    line, other = variable("line"), variable("other")
    for i, y in enumerate(level.body.loop.totals):
        if y not in level.body.rows:
            part, (*leading, width) = level.places["total", i], level.dims(y) or (1,)
            source = Place(part.buffer, line * (part.strides[-2] if leading else 0), (1,))
            total = Place(level.places["sum", i].buffer, line * width, (1,))
            height = sizes.product(leading)
            parts = [_carve(part.buffer, other), *_add(level, source, total, width)]
            body: list[Statement] = [
                ir.Fill(total.at([0]), width, 0),
                ir.For("tasks", other, 0, TASKS, 1, parts),
            ]
            statements.append(
                ir.For("axis", line, _share(height, TASK), _share(height, TASK + 1), 1, body)
            )
    return statements
