"""Change a large state in place, if a step changes only a few positions along one of its axes.

The new values at those positions are worked out from the old ones there, and written when the step
is over. So a write costs what it writes, under a mask and in the gradient too.
"""

import itertools
from typing import Any

from odin.graph import costs, sizes, walk
from odin.graph.ops.gathering import gather_along
from odin.graph.passes.simplify import simplify
from odin.graph.primitives.definition import Primitive, Ties, along_other_axes, resized
from odin.graph.primitives.elementwise import EQUAL, WHERE, select
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.leaves import argument, scalar
from odin.graph.primitives.movement import (
    BROADCAST,
    RESHAPE,
    TRANSPOSE,
    broadcast,
    narrow,
    reshape,
    transpose,
    unbroadcast,
)
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import Loop
from odin.graph.tensor import Tensor


def _ties(node: Tensor) -> Ties:
    pairs = zip(node.inputs, along_other_axes(node), strict=True)
    return [
        [None if n == 1 != m else a for a, n, m in zip(ties, x.dims, node.dims, strict=True)]
        for x, ties in pairs
    ]


# state, positions, values: the state with `values` at `positions` of its `axis`.
COMMIT = Primitive(
    "commit", lambda rule, x, *_, axis: (x.dims, x.dtype), ties=_ties, over_time=None, listed=False
)


def in_place(loop: Loop) -> Loop:
    """`loop`, with `COMMIT` for the next value of each state that changes in few positions."""
    order = walk.body(loop)
    changed = walk.dependents(order, filter(_is_sparse, order))
    pairs = zip(loop.carries, loop.nexts, strict=True)
    sparse = [i for i, (old, new) in enumerate(pairs) if new in changed and _is_unchanged(old, new)]
    if not sparse:
        return loop
    large = changed | walk.dependents(order, [loop.carries[i] for i in sparse])

    def read(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is not GATHER or node.inputs[0] not in large or not _is_few(node):
            return walk.remake(node, inputs)
        table, batch = inputs[0], node.attrs["batch"]
        return reshape(_at(table, batch, _as_positions(inputs[1], batch, table.ndim)), node.dims)

    results = walk.transform(loop.results, read)
    writes = [(i, *found) for i in sparse for found in _written(results[i], {})]
    extra = [x for i, axis, at in writes for x in (at, _at(results[i], axis, at))]
    for i in sparse:
        results[i] = loop.carries[i]
    simple = simplify([*results, *extra])
    results, rest = simple[: len(results)], iter(simple[len(results) :])
    for i, axis, at, values in dict.fromkeys(
        (i, axis, next(rest), next(rest)) for i, axis, _ in writes
    ):
        results[i] = COMMIT(results[i], at, values, axis=axis)
    return loop.with_results(results)


def _is_few(node: Tensor) -> bool:
    """Whether a gather or a scatter reaches so few positions that it should visit only those."""
    batch, table = node.attrs["batch"], node.inputs[0] if node.op is GATHER else node
    count = sizes.product(node.inputs[1].dims[batch:])
    return costs.gains_in_place(count, table.dims[batch], sizes.estimate(table.dims[batch + 1 :]))


def _is_sparse(node: Tensor) -> bool:
    return node.op is SCATTER_ADD and _is_few(node)


def _keeps_axes(node: Tensor) -> bool:
    """Whether `node` is a view that only reorders axes, repeats them, or adds or drops ones."""
    if node.op is RESHAPE:
        return [n for n in node.dims if n != 1] == [n for n in node.inputs[0].dims if n != 1]
    return node.op in (TRANSPOSE, BROADCAST)


def _is_unchanged(old: Tensor, new: Tensor) -> bool:
    """Whether `new` is `old` wherever no sparse scatter writes, whatever any mask says."""
    dense = {
        x for x in walk.toposort([new]) if _is_sparse(x) or not (x.op.elementwise or _keeps_axes(x))
    }
    order = walk.toposort([new], dense)
    tests = (unbroadcast(x.inputs[0]) for x in order if x.op is WHERE and x.dims == old.dims)
    conditions = list(dict.fromkeys(x for x in tests if not _written(x, {})))

    def stand_in(x: Tensor) -> Tensor:
        if _is_sparse(x):
            return broadcast(scalar(0, x.dtype), x.dims)
        return argument(x.dims, x.dtype) if x.inputs else x

    def stays(case: tuple[bool, ...]) -> bool:
        known = {x: stand_in(x) for x in order if x in dense}
        for x, value in zip(conditions, case, strict=True):
            known[x] = broadcast(scalar(value, "bool"), x.dims)
        return simplify(walk.transform([new], known=known))[0] is old

    cases = itertools.product((False, True), repeat=len(conditions))
    return 2 ** len(conditions) * len(order) <= costs.SEARCHED_NODES and all(map(stays, cases))


def _as_positions(indices: Tensor, batch: int, ndim: int) -> Tensor:
    """The indices of a gather or a scatter, along the axis `batch` of `ndim`."""
    count = sizes.product(indices.dims[batch:])
    return reshape(indices, (*indices.dims[:batch], count, *[1] * (ndim - batch - 1)))


def _axis_map(view: Tensor) -> dict[int, int]:
    """For each axis of the input of `view` that is longer than 1, the axis that it becomes."""
    assert view.op.ties is not None
    (x,), (ties,) = view.inputs, view.op.ties(view)
    if view.op is RESHAPE:
        return dict(
            zip(*([a for a, n in enumerate(y.dims) if n != 1] for y in (x, view)), strict=True)
        )
    return {a: tie for a, tie in enumerate(ties) if tie is not None and x.dims[a] != 1}


def _moved(x: Tensor, axes: dict[int, int], ndim: int) -> Tensor:
    """`x` with each of `axes` at its new place among `ndim`. Its other axes have size 1."""
    kept = sorted(axes)
    x = transpose(
        reshape(x, tuple(x.dims[a] for a in kept)),
        [kept.index(a) for a in sorted(axes, key=axes.__getitem__)],
    )
    rest = iter(x.dims)
    return reshape(x, tuple(next(rest) if a in axes.values() else 1 for a in range(ndim)))


def _written(node: Tensor, known: dict[Tensor, Any]) -> list[tuple[int, Tensor]]:
    """The axis and the positions of each sparse scatter that reaches `node` element by element."""
    if node not in known:
        found = []
        if _is_sparse(node):
            found = [
                (node.attrs["batch"], _as_positions(node.inputs[1], node.attrs["batch"], node.ndim))
            ]
        elif node.op.elementwise:
            found = [*dict.fromkeys(pair for x in node.inputs for pair in _written(x, known))]
        elif _keeps_axes(node):
            axes = _axis_map(node)
            found = [
                (axes[axis], _moved(at, axes, node.ndim))
                for axis, at in _written(node.inputs[0], known)
            ]
        known[node] = found
    return list(known[node])


def _at(node: Tensor, axis: int, positions: Tensor) -> Tensor:
    """`node` at `positions` of `axis`, without making the whole of it where that can be helped."""
    dims = resized(node.dims, axis, positions.dims[axis])
    if node.op.elementwise:
        stop = {x for x in walk.toposort([node]) if not x.op.elementwise}
        known = {x: _at(x, axis, positions) for x in walk.toposort([node], stop) if x in stop}
        return walk.transform([node], known=known)[0]
    if _is_sparse(node) and node.attrs["batch"] == axis:
        updates, own = node.inputs[0], _as_positions(node.inputs[1], axis, node.ndim + 1)
        pairs = (*dims[:axis], own.dims[axis], *dims[axis:])
        updates = reshape(updates, resized(pairs, axis + 1, 1))
        wanted = reshape(positions, (*positions.dims[:axis], 1, *positions.dims[axis:]))
        terms = select(
            EQUAL(broadcast(own, pairs), broadcast(wanted, pairs)), broadcast(updates, pairs), 0
        )
        return reshape(terms if pairs[axis] == 1 else SUM(terms, axes=(axis,)), dims)
    if _keeps_axes(node):
        (x,), forth = node.inputs, _axis_map(node)
        back = {new: old for old, new in forth.items()}
        if axis not in back:
            return broadcast(narrow(node, axis, 0, 1), dims)
        if all(n == 1 or a in back for a, n in enumerate(positions.dims)):
            part = _at(x, back[axis], _moved(positions, back, x.ndim))
            return broadcast(_moved(part, forth, node.ndim), dims)
    return broadcast(gather_along(node, positions, axis), dims)
