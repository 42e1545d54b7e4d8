"""Keep a long past in a ring buffer, so that a chunk reads and writes only the steps that it needs.

A **ring** is `(rows, slots + 1, ...)`. The first element after a row's slots is the number of the
slot that comes next, so zeros are a ring too. A graph only reads it, and gives the new elements.
Whoever runs the graph writes those once all of its checks have passed.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.following import window
from odin.graph.ops.arranging import restore
from odin.graph.ops.creation import placeholder
from odin.graph.passes.normal_form import only_primitives
from odin.graph.passes.rewrite import rewrite, rule
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.definition import Primitive, Type, resized
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.movement import (
    CONCAT,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    narrow,
    reshape,
    transpose,
)
from odin.graph.requirements import ShapeRule
from odin.graph.tensor import Tensor

_LEAST_COUNT, _MOST_COUNT = 8, 2**23  # float32 can number twice as many slots
_VECTOR, _LOOKUP = 16, 3  # the elements that are copied at once; a lookup's cost in such copies


def _infer_recall(
    rule: ShapeRule, ring: Tensor, new: Tensor, positions: Tensor, *, count: int
) -> Type:
    rule.same(ring.dims[0], new.dims[0], "the stream has {} rows, but this chunk has {}")
    return resized(new.dims, 1, positions.dims[0]), rule.dtype(FLOATS, ring, new)


def _compute_recall(
    ring: np.ndarray, new: np.ndarray, positions: np.ndarray, *, count: int
) -> np.ndarray:
    is_old = positions < count
    slots = next_slots(ring).astype("int64")[:, None] + positions[is_old] - count
    result = np.empty((len(new), len(positions), *new.shape[2:]), new.dtype)
    result[:, is_old] = ring[np.arange(len(ring))[:, None], slots % (ring.shape[1] - 1)]
    result[:, ~is_old] = new[:, positions[~is_old] - count]
    return result


def next_slots(ring: np.ndarray) -> np.ndarray:
    """A view of the number of each row's next slot."""
    first: Any = (slice(None), -1, *[0] * (ring.ndim - 2))
    return np.asarray(ring[first])


# The elements at `positions` of axis 1, if `new` follows the last `count` elements of `ring`.
RECALL = Primitive("recall", _infer_recall, _compute_recall, over_time=None, listed=False)


class Past(NamedTuple):
    """A state that holds the last `length` elements of a sequence on `axis`, and its `ring`."""

    ring: Tensor
    axis: int
    length: int


def with_rings(
    outputs: Sequence[Tensor], states: Mapping[Tensor, int], stride: int, copies: int
) -> tuple[list[Tensor], dict[Tensor, Past]]:
    """`outputs` with a ring for each of `states` that gains from one, and those states.

    Each state comes with the position of the output that feeds it. That output then has the
    elements to write, `(rows, up to count, ...)`. A ring has room for `copies` of its past.
    """
    outputs = only_primitives(outputs)
    while True:
        results, pasts = _rewritten(outputs, states, copies)
        nodes = walk.toposort(results)
        unread = pasts.keys() - walk.placeholders(results)
        kept = {x: states[x] for x in pasts if x in unread and _gains(pasts[x], nodes, stride)}
        if len(kept) == len(pasts):
            return results, pasts
        states = kept


def _gains(past: Past, nodes: Sequence[Tensor], stride: int) -> bool:
    """Whether the lookups for the shortest chunk take less than three copies of the past."""
    reads = sum(x.dims[1] for x in nodes if x.op is RECALL and x.inputs[0] is past.ring)
    lookups = sizes.evaluate(reads, dict.fromkeys(sizes.symbols(reads), stride))
    vectors = sizes.estimate(past.ring.dims[2:]) / _VECTOR
    return lookups * (math.ceil(vectors) + _LOOKUP) < 3 * past.length * vectors


def _rewritten(
    outputs: Sequence[Tensor], states: Mapping[Tensor, int], copies: int
) -> tuple[list[Tensor], dict[Tensor, Past]]:
    pasts, joins, results = dict[Tensor, Past](), dict[Tensor, tuple[Past, list[int]]](), [*outputs]
    for state, position in states.items():
        if (found := _join(state, outputs[position])) is None:
            continue
        joined, order = found
        axis = order[joined.attrs["axis"]]
        count = state.dims[axis]
        assert isinstance(count, int)
        rows, *rest = state.shape[:axis] + state.shape[axis + 1 :]
        ring = placeholder((rows, copies * count + 1, *rest), state.dtype, state.name)
        pasts[state] = Past(ring, axis, count)
        # For each axis of the concatenation, that of the ring.
        joins[joined] = pasts[state], [1 if a == axis else a + (0 < a < axis) for a in order]
        new = restore(joined.inputs[1], joins[joined][1])
        kept = sizes.minimum(new.dims[1], count)
        results[position] = narrow(new, 1, new.dims[1] - kept, kept)

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node not in joins:
            return walk.remake(node, inputs)
        (ring, _, count), order = joins[node]
        new = restore(inputs[1], order)
        return transpose(RECALL(ring, new, IOTA(size=count + new.dims[1]), count=count), order)

    return rewrite(walk.transform(results, visit), [_sliced, _gathered, _dilated]), pasts


def _join(state: Tensor, following: Tensor) -> tuple[Tensor, list[int]] | None:
    """The concatenation that starts with `state` and ends with its next value, if there is one.

    The list has the axis of `state` for each of its axes.
    """
    end, outward = _source(following)
    if end.op is not SLICE or (joined := end.inputs[0]).op is not CONCAT or len(joined.inputs) != 2:
        return None
    (past, new), axis = joined.inputs, joined.attrs["axis"]
    start, order = _source(past)
    if start is not state or [order[a] for a in outward] != list(range(state.ndim)):
        return None
    count, steps = past.dims[axis], new.dims[axis]
    is_last = (end.attrs["axis"], end.attrs["step"], end.attrs["size"]) == (axis, 1, count)
    is_last &= end.attrs["start"] in (steps, sizes.maximum(steps, 0))
    fits = state.dtype in FLOATS and all(state.shape[1:]) and order[axis] != 0
    is_long = isinstance(count, int) and _LEAST_COUNT <= count <= _MOST_COUNT
    return (joined, order) if is_last and fits and is_long else None


def _source(x: Tensor) -> tuple[Tensor, list[int]]:
    """What `x` is a copy or a transposition of, and the axis of that for each of its own."""
    order = list(range(x.ndim))
    while x.op in (IDENTITY, TRANSPOSE) or (x.op is RESHAPE and x.shape == x.inputs[0].shape):
        if x.op is RESHAPE and x.shape.count(None) > 1:
            break
        order = [x.attrs["order"][a] for a in order] if x.op is TRANSPOSE else order
        x = x.inputs[0]
    return x, order


def _only(x: Tensor, axis: int, picks: Tensor) -> Tensor | None:
    """The elements at `picks` of an axis of `x`, if that runs along a ring."""
    source, order = _source(x)
    if source.op is not RECALL or order[axis] != 1:
        return None
    ring, new, positions = source.inputs
    picks = reshape(picks, (sizes.product(picks.dims),))
    positions = picks if positions.op is IOTA else GATHER(positions, picks, batch=0)
    return transpose(RECALL(ring, new, positions, **source.attrs), order)


@rule(SLICE)
def _sliced(node: Tensor) -> Tensor | None:
    attrs = node.attrs
    picks = IOTA(size=attrs["size"]) * attrs["step"] + size_tensor(attrs["start"])
    return _only(node.inputs[0], attrs["axis"], picks)


@rule(GATHER)
def _gathered(node: Tensor) -> Tensor | None:
    found = None if node.attrs["batch"] else _only(node.inputs[0], 0, node.inputs[1])
    if found is None:
        return None
    # Split the axis as it lies in memory, which takes no copy if there is one group of picks.
    source, order = _source(found)
    picks = node.inputs[1].dims
    split = reshape(source, (source.dims[0], *picks, *source.dims[2:]))
    others = (a and a + len(picks) - 1 for a in order[1:])
    return transpose(split, [*range(1, 1 + len(picks)), *others])


@rule(CONV)
def _dilated(node: Tensor) -> Tensor | None:
    """It reads its windows side by side."""
    (x, filters), attrs = node.inputs, node.attrs
    source, order = _source(x)
    if source.op is not RECALL or (slid := window(node, axis := order.index(1))) is None:
        return None
    i = axis + 1 + len(attrs["dims"]) - node.ndim
    size, gap = filters.dims[i], attrs["dilation"][i]
    if gap == 1 or (slid.before, slid.after) != (0, 0):
        return None
    picks = IOTA(size=node.dims[axis])[:, None] * slid.step + IOTA(size=size) * gap
    changes = {"strides": size, "dilation": 1}
    own = {key: resized(attrs[key], i, value) for key, value in changes.items()}
    windows = _only(x, axis, picks)
    assert windows is not None
    return CONV(windows, filters, **attrs | own)
