"""Tensors that a loop fills row by row, as in `out[:, t] = y`.

Carried whole, such a **buffer** would cost its full size at each step. So each row that a step
touches gets a slot of its own, and the rows that it writes are an output of the loop.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from odin.frontends.torch.importing.passes import AnyStep, slots_of
from odin.frontends.torch.program import Ref, Step
from odin.graph import sizes
from odin.graph.sizes import Dim, Symbol

_ENDLESS = 1 << 62
_MOST_LAG = 64  # each row behind the one that is written is a state


class Row(NamedTuple):
    """The element at `position` of an axis of the tensor in `slot`. It serves as a slot too."""

    slot: int
    axis: int
    position: Dim


class Buffer(NamedTuple):
    """Each step writes `row`, which moves by `direction`. `lag` rows behind it are read."""

    row: Row
    direction: int
    lag: int

    def behind(self, steps: int) -> Row:
        """The row that was written so many steps ago."""
        return self.row._replace(position=self.row.position - steps * self.direction)


def _is_whole(step: AnyStep) -> bool:
    """Whether `step` gives a view of all of its argument, as `x[:]` does."""
    if not isinstance(step, Step) or step.kind != "view" or step.name not in ("alias", "slice"):
        return False
    return _takes_all(*step.args[2:])


def _takes_all(start: Any = None, end: Any = None, stride: Any = 1) -> bool:
    return not start and stride == 1 and is_endless(end)


def is_endless(end: Any) -> bool:
    """Whether a slice with this `end` has none."""
    return end is None or (type(end) is int and end >= _ENDLESS)


def _accesses(steps: Sequence[AnyStep]) -> Iterator[tuple[int, Any, bool]]:
    """The position of each step that uses a slot or a `Row`, that, and whether it writes there."""
    wholes: dict[int, int] = {}
    bases: dict[int, Any] = {}
    for i, step in enumerate(steps):
        slots = [wholes.get(slot, slot) for slot in slots_of(step)]
        if _is_whole(step):
            wholes[slots[-1]] = slots[0]
        elif isinstance(step, Step) and step.kind == "view":
            is_row = step.name == "at_step" or (step.name == "window" and step.args[3] == 1)
            source = Row(slots[0], *step.args[1:3]) if is_row else slots[0]
            bases |= {slot: bases.get(slots[0], source) for slot, _ in step.results}
            yield i, source, False
        else:
            yield from ((i, slot, False) for slot in slots)
            if isinstance(step, Step) and step.kind != "new":
                yield i, bases.get(slots[-1], slots[-1]), True


def written(steps: Sequence[AnyStep]) -> set[int]:
    """The slots that `steps` write in place, themselves or through views that they make."""
    targets = (x for _, x, writes in _accesses(steps) if writes)
    return {x.slot if isinstance(x, Row) else x for x in targets}


def find(steps: Sequence[AnyStep], index: Symbol, slot: int) -> Buffer | None:
    """The tensor in `slot` as a buffer, if `steps` use it only so."""
    uses = [(x, writes) for _, x, writes in _accesses(steps)]
    rows = {x for x, _ in uses if isinstance(x, Row) and x.slot == slot}
    targets = {x for x, writes in uses if writes and x in rows}
    if len(targets) != 1 or any(x == slot for x, _ in uses):
        return None
    (row,) = targets
    start = sizes.substitute(row.position, {index: 0})
    direction: Any = row.position - start
    direction = {sizes.of_atom(index): 1, -sizes.of_atom(index): -1}.get(direction)
    distances: list[Any] = [row.position - x.position for x in rows]
    if direction is None or not all(isinstance(n, int) for n in distances):
        return None
    lag = max(n * direction for n in distances)
    is_from_the_end = isinstance(start, int) and start < 0
    if is_from_the_end or lag > _MOST_LAG or any(x.axis != row.axis for x in rows):
        return None
    return Buffer(row, direction, lag)


def on_rows(steps: Sequence[AnyStep], buffers: Mapping[int, Buffer]) -> tuple[list[Any], set[Row]]:
    """`steps`, which use the slots of rows in place of the `buffers`; and those rows."""
    changed: list[Any] = list(steps)
    rows = set()
    for i, row, writes in _accesses(steps):
        if isinstance(row, Row) and row.slot in buffers and not writes:
            source = Ref(row, changed[i].args[0].tracked)  # type: ignore[arg-type]
            if changed[i].name == "window":
                changed[i] = changed[i]._replace(name="unsqueeze", args=(source, row.axis))
            else:
                changed[i] = changed[i]._replace(name="alias", args=(source,))
            rows.add(row)
    return changed, rows
