"""Spread the statements of a task over the threads of a block, with barriers between stages.

All threads follow the loops over time and rows together, so all meet every barrier. In a stage,
the turns of its independent loops go to different *teams*. A team is one thread, unless the stage
reduces along its lanes: then its threads share the lanes, and fold their results.
"""

from collections.abc import Sequence
from typing import Any

from odin.graph import sizes
from odin.graph.sizes import Dim, Size
from odin.native import ir
from odin.native.ir import LANES, Statement, remainder, variable

WARP = 32
THREAD = variable("thread")  # within its block. A block is a task.
_LONG_FOLD = 128  # a single reduction of more terms takes the whole block
_ONE_LANE = dict.fromkeys(sizes.symbols(LANES), 1)
_ELEMENT, _FILLED = variable("element"), variable("filled")


def with_one_lane(body: Sequence[Statement]) -> list[Statement]:
    """`body` on single numbers. No tails are left."""

    def change(x: Any) -> Any:
        match x:
            case Size() if not sizes.symbols(x).isdisjoint(_ONE_LANE):
                return sizes.substitute(x, _ONE_LANE)
            case ir.Load() | ir.Store():
                return x._replace(address=x.address._replace(stride=0))
            case ir.FirstLanes(used):
                return ir.Apply("less", [ir.Number(n, "int64") for n in (0, used)], "bool")
            case ir.If(int(test), taken, otherwise):
                return [ir.Scope("", taken if test else otherwise)] if test or otherwise else []
            case ir.For():
                return x._replace(unroll=0)
            case ir.Scope():
                return x._replace(outlined=False)
            case ir.Poll():
                return []
        return x

    result: list[Statement] = ir.rewritten(body, change)
    return result


def team_size(count: int, least: int, most: int) -> int:
    """The power of two, from `least` to `most`, that is nearest above `count`."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def shared_out(loops: Sequence[ir.For], first: Dim, step: Dim, body: list[Statement]) -> ir.For:
    """`body` for every `step`th of all the turns of `loops`, which count with the last fastest."""
    count: Dim = 1
    for loop in reversed(loops):
        turns = sizes.floordiv(loop.stop - loop.start + loop.step - 1, loop.step)
        turn = sizes.floordiv(_ELEMENT, count)
        turn = turn if loop is loops[0] else remainder(turn, turns)
        body, count = [ir.Let(loop.variable, loop.start + turn * loop.step), *body], count * turns
    return ir.For("threads", _ELEMENT, first, count, step, body)


def spread(body: Sequence[Statement], threads: int) -> list[Statement]:
    """`body`, which has one lane, for a block of `threads`. It ends with all its work done."""
    found: list[Statement] = []
    read, written = set[ir.Buffer](), set[ir.Buffer]()  # since the last barrier
    for statement in body:
        reads, writes = accesses(statement)
        if writes & (read | written) or reads & written:
            found.append(ir.Barrier())
            read, written = set(), set()
        if writes and _holds_stages(statement):
            inner = {x: spread(getattr(statement, x), threads) for x in _bodies(statement)}
            found.append(statement._replace(**inner))  # type: ignore[arg-type]
        else:
            is_stage = any(ir.find(statement, ir.Store | ir.Fill))
            found.append(_stage(statement, threads) if is_stage else statement)
            read, written = read | reads, written | writes
    return [*found, ir.Barrier()] if read or written else found


def _bodies(statement: Statement) -> list[str]:
    return [name for name in ("body", "otherwise") if name in statement._fields]


def accesses(statement: Statement | Sequence[Statement]) -> tuple[set[ir.Buffer], set[ir.Buffer]]:
    """The buffers that `statement` reads, and those that it writes."""
    products = list(ir.find(statement, ir.Gemm))
    reads = {x.address.buffer for x in ir.find(statement, ir.Load)}
    reads.update(y.buffer for x in products for y in (x.a, x.b))
    writes = {x.address.buffer for x in ir.find(statement, ir.Store | ir.Fill)}
    return reads, writes.union(x.c.buffer for x in products)


def _holds_stages(statement: Statement) -> bool:
    """Whether `statement` only runs other stages, and is not itself one."""
    inner = [x for name in _bodies(statement) for x in getattr(statement, name)]
    if any(isinstance(x, ir.Define | ir.Store | ir.Local | ir.Position) for x in inner):
        return False
    if isinstance(statement, ir.For):
        return statement.over in ("time", "rows") or any(isinstance(x, ir.Fill) for x in inner)
    return not all(isinstance(x, ir.Gemm) for x in inner)  # those are parts of one product


def _stage(stage: Statement, threads: int) -> Statement:
    stage = ir.rewritten(stage, _as_loop)
    loops = _independent(stage)
    lanes = [x for x in ir.find(stage, ir.For) if x.over == "lanes"]
    folds, team = any(ir.find(stage, ir.Reduce)), 1
    if folds and lanes and not any(ir.find(stage, ir.Local)):
        size = lanes[0].stop if isinstance(lanes[0].stop, int) else threads
        # A fold over more than a warp has barriers, so all threads must take part.
        team = team_size(size, 1, WARP) if loops or size <= _LONG_FOLD else threads
    lane = remainder(THREAD, team)

    def for_team(x: Any) -> Any:
        if isinstance(x, ir.For) and any(x.variable == loop.variable for loop in loops):
            return ir.Scope("", x.body)
        if isinstance(x, ir.For) and x.over == "lanes" and team > 1:
            return x._replace(start=x.start + lane, step=team)
        if isinstance(x, ir.Store) and team > 1 and (fold := next(ir.find(x, ir.Reduce), None)):
            folded = ir.Value("folded", fold.dtype)  # all lanes fold, and the first one stores
            store = ir.rewritten(x, lambda y: folded if isinstance(y, ir.Reduce) else y)
            return ir.Scope("", [ir.Define(folded, fold), ir.If(lane, [], [store])])
        return x

    body = ([ir.Let(LANES, team)] if folds else []) + ir.rewritten([stage], for_team)
    return shared_out(loops, sizes.floordiv(THREAD, team), threads // team, body)


def _as_loop(x: Any) -> Any:
    if not isinstance(x, ir.Fill):
        return x
    buffer, offset, _ = x.address
    store = ir.Store(ir.Address(buffer, offset + _FILLED), 1, ir.Number(x.number, buffer.dtype))
    return ir.For("axis", _FILLED, 0, x.length, 1, [store])


def _independent(stage: Statement) -> list[ir.For]:
    """The loops that hold all the stores of `stage`, and whose turns do not touch each other."""
    private = {x.buffer for x in ir.find(stage, ir.Local)}

    def stores(x: Statement) -> list[ir.Address]:
        return [y.address for y in ir.find(x, ir.Store) if y.address.buffer not in private]

    named = ir.find(stage, ir.For | ir.Let | ir.Position)
    own = {symbol for x in named for symbol in sizes.symbols(x.variable)}
    targets, found = stores(stage), []
    for loop in (x for x in ir.find(stage, ir.For) if len(stores(x)) == len(targets)):
        if loop.over == "sequence":
            break
        moves = loop.over == "ranks" or all(ir.stride(x.offset, loop.variable) for x in targets)
        defined = {x.value for x in ir.find(loop, ir.Define)}
        is_closed = all(x.value in defined for x in ir.find(loop, ir.Assign))
        bounds = sizes.symbols(loop.start) | sizes.symbols(loop.stop)
        if moves and is_closed and own.isdisjoint(bounds):
            found.append(loop)
    return found
