"""Let buffers of a fixed plan share memory, if they are never needed at the same time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
    uses: dict[Buffer, list[int]] = defaultdict(list)  # in the order of their first
    for position, statement in enumerate(_in_sequence(rest)):
        for buffer in ir.find(statement, Buffer):
            if buffer in lengths:
                uses[buffer].append(position)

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


def _in_sequence(body: Sequence[Statement]) -> Iterator[Statement]:
    """Statements that run one after another. A loop is one of them."""
    for statement in body:
        if isinstance(statement, ir.Scope):
            yield from _in_sequence(statement.body)
        else:
            yield statement


def _first_gap(taken: Sequence[_Extent], start: int, length: int) -> int:
    for extent in taken:
        if start + length <= extent.start:
            break
        start = max(start, extent.stop)
    return start
