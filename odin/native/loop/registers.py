"""Plans in which the states of a short step stay in registers through a chunk.

Either the rows take turns, or each row has a lane. For that, a few steps at a time of each
sequence are transposed into a small buffer, and those of each output out of one.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from odin.graph import sizes
from odin.graph.sizes import Dim, Size
from odin.native import ir
from odin.native.ir import LANES, TASK, Address, Load, Statement, remainder, variable
from odin.native.loop.plan import BYTES, WORKSPACE
from odin.native.loop.storage import ROWS, Level, R
from odin.native.lower.straight import NotStraightError, StraightStep, moves_with, put

_AHEAD = 64  # steps by which memory is fetched early
_PIECE = 32  # steps that are transposed at a time
_NEAR = 8  # vectors; over a longer way, a processor does not fetch the next step by itself
_MOST_TRANSPOSED = 128  # elements of a row's step, whose buffers then still fit the second cache
_FIRST, _COUNT, _K = map(variable, ("piece", "count", "k"))


class RegisterSteps:
    """The steps of `level` in `plan`, for vectors of `lanes`. With 1, the rows get the lanes.

    `transposed` counts the elements of a row that each step then needs transposed. Their buffers
    take the last `bytes` of a task's workspace.
    """

    def __init__(self, plan: ir.Plan, level: Level, lanes: int) -> None:
        self._plan, self._level, self.rows_in_lanes = plan, level, lanes == 1
        states = {level.places[x].buffer for x in level.body.loop.carries}
        timed = (loop for loop in ir.find(plan.body, ir.For) if loop.variable == level.s)
        loops = [loop for loop in timed if not states.isdisjoint(ir.find(loop, ir.Buffer))]
        if len(loops) != 1:
            raise NotStraightError
        (self._loop,) = loops
        self.step = StraightStep(self._loop, lanes, states, level.now)
        self.transposed = self.bytes = 0
        self._body = self._across_rows() if self.rows_in_lanes else self._row_by_row()

    def plan(self) -> ir.Plan:
        """The new plan. If the rows have the lanes, a block holds no more than `LANES` of them."""

        def replaced(body: Sequence[Statement]) -> Iterator[Statement]:
            for x in body:
                if x is self._loop:
                    yield from self._body
                elif isinstance(x, ir.For | ir.Scope):
                    yield x._replace(body=list(replaced(x.body)))
                else:
                    yield x

        lanes = ir.MOST_LANES if self.rows_in_lanes else self._plan.lanes
        return self._plan._replace(body=list(replaced(self._plan.body)), lanes=lanes)

    def _at_step(self, piece: Load, s: Dim) -> Load:
        """Where a `piece` of a state is before step `s` of the chunk."""
        now = remainder(self._level.variable("done") + s, 2)
        offset = put(piece.address.offset, self._level.now, now)
        return piece._replace(address=piece.address._replace(offset=offset))

    def _advance(self) -> list[Statement]:
        """Give all states their next values at once."""
        changes = {self.step.entering[piece]: new for piece, new in self.step.leaving.items()}
        copies = {old: old._replace(name=f"{old.name}_next") for old in changes}
        return [
            *(ir.Define(copies[old], new) for old, new in changes.items()),
            *itertools.starmap(ir.Assign, copies.items()),
        ]

    def _row_by_row(self) -> list[Statement]:
        step, loop = self.step, self._loop
        body: list[Statement] = [
            *(ir.Define(value, self._at_step(x, 0)) for x, value in step.entering.items()),
            loop._replace(body=[*step.statements, *self._advance()]),
        ]
        for piece in step.leaving:
            address, used, _ = self._at_step(piece, loop.stop)
            body.append(ir.Store(address, used, step.entering[piece]))
        return [ir.For("rows", R, 0, ROWS, 1, body)]

    def _across_rows(self) -> list[Statement]:
        start, end, steps = list[Statement](), list[Statement](), self._loop.stop
        for piece, value in self.step.entering.items():
            first, last = (_by_row(self._at_step(piece, s).address) for s in (0, steps))
            is_changed = piece in self.step.leaving
            if is_changed and first.stride == 0:  # a total, of which each lane has its part
                zero = ir.Number(0, value.dtype)
                used = ir.apply("where", ir.FirstLanes(ROWS), value, zero)
                start.append(ir.Define(value, zero))
                total = ir.apply("add", piece, ir.Reduce("add", used, value.dtype))
                end.append(ir.Store(piece.address, 1, total))
            else:
                start.append(ir.Define(value, Load(first, ROWS, value.dtype)))
                end += [ir.Store(last, ROWS, value)] if is_changed else []

        statements, copies = self.step.statements, _Copies(self._level)
        loads = (x.address for x in ir.find(statements, Load) if moves_with(x.address, R))
        loaded = copies.add(list(loads), back=False)
        stored = copies.add([x.address for x in ir.find(statements, ir.Store)], back=True)
        self.transposed, self.bytes = copies.elements, copies.bytes
        body: list[Statement] = [ir.Let(self._level.s, _FIRST + _K)]
        for x in statements:
            if isinstance(x, ir.Store):
                x = ir.Store(stored[x.address], LANES, x.expression)
            elif isinstance(x, ir.Define) and isinstance(load := x.expression, Load):
                own = Load(loaded.get(load.address, load.address), LANES, load.dtype)
                x = ir.Define(x.value, own)
            body.append(x)
        each: list[Statement] = [
            ir.Let(_COUNT, sizes.minimum(_PIECE, steps - _FIRST)),
            *copies.before,
            ir.For("time", _K, 0, _COUNT, 1, [*body, *self._advance()]),
            *copies.after,
        ]
        return [*start, *copies.start, ir.For("time", _FIRST, 0, steps, _PIECE, each), *end]


class _Copies:
    """Transposed copies: what they need at the `start`, and `before` and `after` each piece."""

    def __init__(self, level: Level) -> None:
        self._level, self.elements, self.bytes = level, 0, 0
        self.start, self.before, self.after = (list[Statement]() for _ in range(3))

    def add(self, addresses: Sequence[Address], back: bool) -> dict[Address, Address]:
        """The vector that stands for each address in all rows. With `back`, it is written."""
        s, vectors = self._level.s, dict[Address, Address]()
        for run in _adjacent(addresses):
            self.elements += (width := len(run))
            if self.elements > _MOST_TRANSPOSED:
                raise NotStraightError
            step = _slope(run[0].offset, s)
            ahead = _AHEAD * step
            earliest: Dim = _FIRST
            k: Dim = _K
            if self._level.body.loop.reverse and sizes.is_nonnegative(-step):
                earliest, k, step = _FIRST + _COUNT - 1, _COUNT - 1 - _K, -step
            rows = _by_row(run[0]._replace(offset=put(run[0].offset, s, earliest)))
            name = f"{rows.buffer.name}_{self.elements}"
            copy, lanes = (rows.buffer._replace(name=f"{name}_{x}") for x in ("copy", "lanes"))
            room = _PIECE * width * ir.MOST_LANES
            self.bytes += room * np.dtype(copy.dtype).itemsize
            self.start.append(ir.Carve(copy, WORKSPACE, (TASK + 1) * BYTES - self.bytes))
            if not back:  # so that unused lanes compute on no stray numbers
                self.start.append(ir.If(LANES - ROWS, [ir.Fill(Address(copy, 0), room, 0)]))

            # This is 0 if the rows are a vector as they lie, and the next step's is near.
            needed, pace = variable(f"{name}_is_copied"), variable(f"{name}_step")
            gaps = sizes.maximum(rows.stride - 1, 1 - rows.stride) + LANES - ROWS + width - 1
            self.before += [
                ir.Let(needed, sizes.minimum(gaps + sizes.maximum(step - _NEAR * LANES, 0), 1)),
                ir.Let(pace, needed * width * LANES + (1 - needed) * step),
                ir.Choose(lanes, needed, Address(copy, 0), rows),
            ]
            transpose = ir.Transpose(copy, rows, ROWS, _COUNT, step, width, ahead, back)
            (self.after if back else self.before).append(ir.If(needed, [transpose]))
            vectors |= {x: Address(lanes, k * pace + i * LANES, 1) for i, x in enumerate(run)}
        return vectors


def _slope(offset: Dim, index: Size) -> Dim:
    """How far `offset` moves when `index` grows by one, which must be the same everywhere."""
    slope = put(offset, index, index + 1) - offset
    if sizes.symbols(index) <= sizes.symbols(slope):
        raise NotStraightError
    return slope


def _by_row(address: Address) -> Address:
    """The address of one row's element, as that of a vector with the element of each row."""
    return Address(address.buffer, put(address.offset, R, 0), _slope(address.offset, R))


def _adjacent(addresses: Sequence[Address]) -> Iterator[list[Address]]:
    """`addresses`, in runs of which each follows the one before."""
    known = dict.fromkeys(addresses)
    for first in known:
        if first._replace(offset=first.offset - 1) not in known:
            onward = (first._replace(offset=first.offset + i) for i in itertools.count())
            yield list(itertools.takewhile(known.__contains__, onward))
