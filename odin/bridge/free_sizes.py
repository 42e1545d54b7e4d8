"""Choose the sizes of a loop's step that its kernel leaves free, such as the batch size.

A choice need not be right. A kernel serves a call only if its sizes give that call's very step.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from odin.frontends.torch.loops.step import LoopStep
from odin.frontends.torch.program import Custom, Step, refs, replaced

_SHAPED = "view _unsafe_view expand zeros ones full empty rand randn normal"
_TAKE_SHAPES = {*_SHAPED.split(), "new_zeros", "new_ones", "new_full", "new_empty"}


class Free(NamedTuple):
    """`factor` times the product of the free sizes with these numbers."""

    factor: int
    sizes: tuple[int, ...]


def with_sizes(form: LoopStep, values: Sequence[Any]) -> LoopStep:
    """`form` with `values` for its free sizes."""
    step: LoopStep = replaced(
        form, Free, lambda x: x.factor * math.prod(values[i] for i in x.sizes)
    )
    return step


def sizes_in(form: LoopStep, step: LoopStep) -> list[int]:
    """The values that the inputs of `step` give to the free sizes of `form`."""
    pairs = [
        x
        for a, b in zip(form.kinds, step.kinds, strict=True)
        for x in zip(a.shape, b.shape, strict=True)
    ]
    found = {free.sizes[0]: size for free, size in pairs if isinstance(free, Free)}
    return [found[i] for i in range(len(found))]


def skeleton(step: LoopStep) -> LoopStep:
    """What steps have in common if they differ only in sizes and numbers."""
    return _combined([step], lambda column: 0)


def generalised(steps: Sequence[LoopStep]) -> LoopStep | None:
    """The form of all `steps`, which have one skeleton, if their inputs' sizes explain them."""
    shapes = zip(*[[size for kind in x.kinds for size in kind.shape] for x in steps], strict=True)
    columns = list(dict.fromkeys(column for column in shapes if len(set(column)) > 1))
    products = [
        x for n in (1, 2) for x in itertools.combinations_with_replacement(range(len(columns)), n)
    ]

    def explained(column: tuple[int, ...]) -> int | Free:
        if len(set(column)) == 1:
            return column[-1]
        if column in columns:
            return Free(1, (columns.index(column),))
        for product in products:
            units = [math.prod(columns[i][n] for i in product) for n in range(len(column))]
            factor = column[0] // max(units[0], 1)
            if tuple(factor * unit for unit in units) == column:
                return Free(factor, product)
        raise LookupError

    try:
        return _combined(steps, explained)
    except LookupError:
        return None


def _combined(steps: Sequence[LoopStep], size: Callable[[tuple[int, ...]], Any]) -> LoopStep:
    """The last step, with `size` of the integers at each place that may hold one."""

    def merged(*items: Any) -> Any:
        last = items[-1]
        if type(last) is int:
            return size(items)
        if type(last) is tuple:
            return tuple(map(merged, *items))
        if isinstance(last, Step):
            return last._replace(args=merged(*[x.args for x in items]))
        if isinstance(last, Custom):
            return last._replace(steps=merged(*[x.steps for x in items]))
        return last

    last = steps[-1]
    program = last.program._replace(steps=merged(*[x.program.steps for x in steps]))
    kinds = [
        column[-1]
        if column[-1].is_weight
        else column[-1]._replace(shape=merged(*[x.shape for x in column]))
        for column in zip(*[x.kinds for x in steps], strict=True)
    ]
    return last._replace(program=program, kinds=tuple(kinds))


def guesses(step: LoopStep) -> Iterator[LoopStep]:
    """Forms of one step in which a likely batch size is free, the likeliest first."""
    changing = step.kinds[: step.sequences + step.states]
    leading = [kind.shape[axis] for axis in (0, 1) for kind in changing if len(kind.shape) > axis]
    for batch in list(dict.fromkeys(size for size in leading if size > 1))[:3]:
        forms = [_with_free_batch(step, batch, least) for least in (1, 2, math.inf)]
        yield from dict.fromkeys(forms)


def _with_free_batch(step: LoopStep, batch: int, least_rank: float) -> LoopStep:
    """Invariants have that batch only from `least_rank` axes up."""

    def freed(shape: tuple[Any, ...], is_view: bool = False) -> tuple[Any, ...]:
        at = [i for i, size in enumerate(shape) if size == batch and type(size) is int]
        if not at and is_view and -1 not in shape:
            at = [i for i, size in enumerate(shape) if size and size % batch == 0]
        return tuple(Free(n // batch, (0,)) if [i] == at[:1] else n for i, n in enumerate(shape))

    kinds = []
    for i, kind in enumerate(step.kinds):
        has_batch = i < step.sequences + step.states or len(kind.shape) >= least_rank
        kinds.append(
            kind._replace(shape=freed(kind.shape)) if has_batch and not kind.is_weight else kind
        )
    inputs = zip(step.program.outside, kinds, strict=True)
    batched = {slot for slot, kind in inputs if refs(kind.shape, Free)}

    def followed(op: Any) -> Any:
        if isinstance(op, Custom):
            batched.update(op.cotangents)
            return op._replace(steps=tuple(map(followed, op.steps)))
        is_view = op.name.endswith("view")
        has_batch = any(x.slot in batched for x in refs(op.args))
        if op.name in _TAKE_SHAPES and (has_batch or not is_view):
            op = op._replace(
                args=tuple(freed(x, is_view) if type(x) is tuple else x for x in op.args)
            )
        if has_batch or refs(op.args, Free):
            batched.update(slot for slot, _ in op.results)
        return op

    program = step.program._replace(steps=tuple(map(followed, step.program.steps)))
    return step._replace(program=program, kinds=tuple(kinds))
