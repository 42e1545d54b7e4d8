"""Let buffers of a fixed plan share memory, if they are never needed at the same time."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from odin.native import ir
from odin.native.ir import Buffer, Statement


class _Extent(NamedTuple):
    """A buffer's bytes, from `start` to below `stop`, and the last statement that needs them."""

    start: int
    stop: int
    last_use: int


def shared(body: Sequence[Statement], size: int) -> tuple[list[Statement], int]:
    """`body`, whose buffers lie one after another in `size` bytes, in fewer; and how many.

    Only buffers of one dtype share, since a C compiler assumes that others never overlap.
    """
    carves = [x for x in body if isinstance(x, ir.Carve)]
    starts = [x.offset for x in carves if isinstance(x.offset, int)]
    lengths = {
        x.buffer: b - a for x, a, b in zip(carves, starts, [*starts[1:], size], strict=False)
    }
    rest = [x for x in body if not isinstance(x, ir.Carve)]
    uses = {buffer: span for buffer, span in _spans(rest).items() if buffer in lengths}

    offsets: dict[Buffer, int] = {}
    total = 0
    for dtype in dict.fromkeys(buffer.dtype for buffer in uses):
        base, taken = total, list[_Extent]()
        for buffer in (x for x in uses if x.dtype == dtype):
            taken = sorted(x for x in taken if x.last_use >= uses[buffer][0])
            start = offsets[buffer] = _first_gap(taken, base, lengths[buffer])
            taken.append(_Extent(start, start + lengths[buffer], uses[buffer][-1]))
            total = max(total, start + lengths[buffer])
    moved = [x._replace(offset=offsets[x.buffer]) for x in carves if x.buffer in offsets]
    return [*moved, *rest], total


def _spans(body: Sequence[Statement]) -> dict[Buffer, list[int]]:
    """The first and the last moment at which each buffer is needed, in the order of the first.

    What one turn of a loop leaves for the next is set up before the loop. So a buffer that
    anything outside a loop uses lasts for all of it, and any other only for a part of each turn.
    """
    uses: dict[Buffer, list[int]] = defaultdict(list)
    loops: list[range] = []
    moments = itertools.count()

    def visit(statement: Statement) -> None:
        start = next(moments)
        is_loop = isinstance(statement, ir.For) and statement.over in ("time", "rows")
        if is_loop or isinstance(statement, ir.Scope):
            for inner in statement.body:  # type: ignore[union-attr]
                visit(inner)
        else:
            for buffer in ir.find(statement, Buffer):
                uses[buffer].append(start)
        if is_loop:
            loops.append(range(start, next(moments) + 1))

    visit(ir.Scope("", body))
    spans = {}
    for buffer, (first, *later) in uses.items():
        last = max(later, default=first)
        entered = [loop for loop in loops if (first in loop) != (last in loop)]
        ends = [first, last, *(end for loop in entered for end in (loop[0], loop[-1]))]
        spans[buffer] = [min(ends), max(ends)]
    return dict(sorted(spans.items(), key=lambda item: item[1][0]))


def _first_gap(taken: Sequence[_Extent], start: int, length: int) -> int:
    for extent in taken:
        if start + length <= extent.start:
            break
        start = max(start, extent.stop)
    return start
