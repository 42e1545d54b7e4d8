"""Lower the steps of one loop to the IR, for a block of rows or for one.

A loop takes time in chunks of a few steps: first the work `BEFORE` the steps of a chunk, then the
steps one by one, then the work `AFTER` them. So the products of those phases are large, yet what
they exchange with the steps stays in the cache, and needs no memory that grows with the length.
"""

import itertools
from collections.abc import Sequence

from odin.graph import sizes
from odin.graph.loops.analysis import AFTER, BEFORE, STEP
from odin.graph.primitives.definition import resized
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Address, Statement, remainder, variable
from odin.native.loop.in_place import COMMIT
from odin.native.loop.storage import ROW, ROWS, Level, R
from odin.native.lower.fuser import Nest, Stage, Write
from odin.native.lower.nests import Elements, Storage, cleared, indices, loops, lower_nest
from odin.native.lower.row_ops import ROW_OPS
from odin.native.lower.row_products import tiled
from odin.native.lower.sweeps import Sweep

FIRST = variable("first")  # the first row of a block


def each_row(body: Sequence[Statement]) -> list[Statement]:
    """`body` for each row of the block."""
    return [ir.For("rows", R, 0, ROWS, 1, [ir.Let(ROW, FIRST + R), *body])] if body else []


def _commit(storage: Storage, node: Tensor) -> list[Statement]:
    (_, positions, values), axis, at = node.inputs, node.attrs["axis"], variable("at")
    dims, lookup, move = storage.dims(values), Elements(storage, "at"), Elements(storage)
    index, varies = indices(dims), [n != 1 for n in storage.dims(positions)]
    outer, inner = (
        tuple(i if flag == wanted else 0 for i, flag in zip(index, varies, strict=True))
        for wanted in (True, False)
    )
    position = ir.Position(at, lookup.value(positions, outer), storage.dims(node)[axis])
    move.write(storage.places[node], resized(index, axis, at), move.value(values, index))
    return loops(outer, dims, [*lookup.once(), position, *move.over(inner, dims)])


class Steps:
    """The steps of `level`. With `one_row`, they run inside a loop over rows."""

    def __init__(self, level: Level, length: Dim, one_row: bool = False) -> None:
        self.level, self.places, self.loop = level, level.places, level.body.loop
        self.length, self.one_row = length, one_row
        # The steps before this chunk, those in it, and the time at which the loop ends.
        self.done, self.steps, self.end = map(level.variable, ("done", "steps", "end"))

    def rows(self, body: Sequence[Statement]) -> list[Statement]:
        """`body` for each row that these steps are for."""
        return list(body) if self.one_row else each_row(body)

    def copies(self, writes: Sequence[Write]) -> list[Statement]:
        """Writes of any shapes, for each row."""
        return self.rows([x for write in writes for x in lower_nest(self.level, [write])])

    def run(self, after_chunk: Sequence[Statement] = ()) -> list[Statement]:
        """From the initial states to the final ones."""
        level, ran = self.level, self.level.variable("ran")
        chunk: list[Statement] = [
            ir.Poll(),
            ir.Let(self.steps, sizes.minimum(level.chunk, self.end - self.done)),
        ]
        for phase, title in (BEFORE, "before"), (STEP, "in"), (AFTER, "after"):
            if level.stages.stages[phase]:
                chunk.append(
                    ir.Scope(f"The work {title} the steps of this chunk.", self._phase(phase))
                )
        states = list(enumerate(self.loop.carries))
        first = self.copies([Write(x, x, read_from=("initial", i)) for i, x in states])
        last = self.copies(
            [Write(x, ("final", i)) for i, x in states if ("final", i) in self.places]
        )
        return [
            ir.Let(self.end, self.length),
            ir.Let(ran, 0),
            ir.Scope(
                "The initial states.", [ir.Let(level.now, 0), *first, *self._limit(self.loop.limit)]
            ),
            ir.For(
                "time",
                self.done,
                0,
                self.end,
                level.chunk,
                [*chunk, ir.Set(ran, self.done + self.steps), *after_chunk],
            ),
            ir.Scope("The final states.", [ir.Let(level.now, remainder(ran, 2)), *last]),
        ]

    def _limit(self, key: object) -> list[Statement]:
        """Lower `end` to the largest limit of the rows, which is in the place `key`."""
        if self.loop.limit is None:
            return []
        dims, work, own = self.level.dims(self.loop.limit), Elements(self.level), variable("own")
        position = ir.Position(own, work.load(self.places[key], indices(dims)), self.length + 1)
        largest = [*work.once(), position, ir.Set(self.end, sizes.maximum(self.end, own))]
        return [ir.Set(self.end, 0), *self.rows(loops(indices(dims), dims, largest))]

    def _each_step(self, body: Sequence[Statement]) -> list[Statement]:
        level = self.level
        count = self.done + level.s
        clock = [
            ir.Let(level.time, self.end - 1 - count if self.loop.reverse else count),
            ir.Let(level.now, remainder(count, 2)),
        ]
        return [ir.For("time", level.s, 0, self.steps, 1, [*clock, *body])]

    def _phase(self, phase: int) -> list[Statement]:
        stages, body = self.level.stages, list[Statement]()
        for together, group in itertools.groupby(stages.stages[phase], stages.takes_all_rows):
            work = [x for stage in group for x in self._stage(stage, phase)]
            work = work if together else self.rows(work)
            body += work if together or phase == STEP else self._each_step(work)
        if phase == STEP and self.loop.stops_itself:
            body += self._limit(("next", self.loop.limit_in(range(len(self.loop.nexts)))))
            left = sizes.maximum(self.end - self.done, self.level.s + 1)
            body.append(ir.Set(self.steps, sizes.minimum(self.steps, left)))
        return self._each_step(body) if phase == STEP else body

    def _stage(self, stage: Stage, phase: int) -> list[Statement]:
        level = self.level
        if isinstance(stage, Nest):
            work = lower_nest(level, stage.writes, Sweep if level.body.has_caches else Elements)
        elif stage.op in (SCAN, RESULT):
            return self._inner_loop(stage) if stage.op is SCAN else []
        elif level.stages.takes_all_rows(stage):
            return [self._product(stage, phase)]
        else:
            lower = (
                tiled if stage.op.product else _commit if stage.op is COMMIT else ROW_OPS[stage.op]
            )
            work = lower(level, stage)
        return [ir.Scope("", work, outlined=True)] if level.stages.is_long else work

    def _inner_loop(self, scan: Tensor) -> list[Statement]:
        body, loop, level = self.level.body, scan.attrs["loop"], self.level.inner[scan]
        steps = Steps(level, level.size(level.length), one_row=not level.body.has_products)
        positions = loop.named_results(range(len(loop.results)))
        zeroed = [
            y
            for y in body.readers[scan]
            if (y.attrs["index"] in positions.totals and y not in body.shared_totals)
            or (y.attrs["index"] in positions.stacks and self._shows_skipped_steps(y))
        ]
        return [
            ir.Scope(
                "An inner loop.",
                [*steps.rows([cleared(self.places[y]) for y in zeroed]), *steps.run()],
            )
        ]

    def _shows_skipped_steps(self, stack: Tensor) -> bool:
        """Whether anything but a loop that skips the same steps reads a stack."""
        body, (scan,) = self.level.body, stack.inputs
        if (loop := scan.attrs["loop"]).limit is None:
            return False
        index = loop.limit_in(range(len(loop.carries)))
        limits = [y for y in body.readers[scan] if y.attrs["index"] == index]
        limits += [] if loop.stops_itself else [scan.inputs[index]]

        def follows(reader: Tensor) -> bool:
            if reader.op is not SCAN or (other := reader.attrs["loop"]).limit is None:
                return False
            given = other.named_inputs(reader.inputs)
            same_rows = body.inner[scan].has_products or not body.inner[reader].has_products
            return (
                same_rows
                and other.limit_in(given.states) in limits
                and stack not in given.states + given.invariants
            )

        return stack in body.loop.results or not all(map(follows, body.readers[stack]))

    def _matrix(self, key: object, phase: int) -> Address:
        """The rows of a buffer, for all rows of a step or of a chunk."""
        place = self.places[key]
        moving = R if phase == STEP else R + self.level.s
        stride = place.strides[-2] if len(place.strides) > 1 else place.elements
        return Address(
            place.buffer,
            sizes.substitute(place.offset, dict.fromkeys(sizes.symbols(moving), 0)),
            stride,
        )

    def _product(self, node: Tensor, phase: int) -> ir.Gemm:
        (a, b), width = node.inputs, self.level.dims(node)[-1]
        *leading, inner = self.level.dims(a)
        count = ROWS * (1 if phase == STEP else self.steps) * sizes.product(leading)
        left = self._matrix(a, phase)
        if node in self.level.body.shared_totals:
            total = self._matrix(("total", self.loop.totals.index(node)), phase)
            return ir.Gemm(inner, width, count, left, self._matrix(b, phase), total, adds=True)
        right, result = self._matrix(("packed", b), phase), self._matrix(node, phase)
        backwards = self.level.now if phase == STEP else 0
        return ir.Gemm(count, width, inner, left, right, result, backwards=backwards)
