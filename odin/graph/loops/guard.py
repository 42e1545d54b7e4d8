"""Make masked steps leave no trace, in values or in gradients, whatever their padding holds.

Selecting the old state is not enough: a masked row may compute `log(0)`, and an infinite
derivative times a zero cotangent is NaN. So every path from a row back to an input of the loop,
or to a value that all rows share, passes through a `where`, whose gradient selects too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from odin.graph import walk
from odin.graph.dtypes import FLOATS
from odin.graph.following import FIRST_AXIS, AxisPlace
from odin.graph.loops.analysis import Analysis
from odin.graph.loops.rows import row_axes, stacked_rows
from odin.graph.ops import reductions
from odin.graph.primitives.custom import CUSTOM
from odin.graph.primitives.elementwise import CHECK, IDENTITY, select
from odin.graph.primitives.leaves import CONSTANT, argument
from odin.graph.primitives.movement import broadcast, reshape, unbroadcast
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.tensor import Tensor


def per_row(flags: Tensor, like: Tensor, rows: AxisPlace = FIRST_AXIS) -> Tensor:
    """One flag per row, spread over the shape of `like`."""
    (batch,) = flags.dims
    if batch == 1:
        return broadcast(reshape(flags, ()), like.dims)
    if (rows.outer, rows.inner) != (1, 1):
        flags = broadcast(reshape(flags, (batch, 1)), (rows.outer, batch, rows.inner))
    dims = (rows.outer * batch * rows.inner, *[1] * (like.ndim - rows.axis - 1))
    return broadcast(reshape(flags, dims), like.dims)


def guard(loop: Loop, mask: Tensor, per_row_arguments: Sequence[Tensor], padded: bool) -> Loop:
    """Apply `mask`, one flag per row that follows from the arguments of `loop`.

    Axis 0 is the batch in the results and in `per_row_arguments`. A step that mixes rows gets a
    `weak_guard`, which only zeroes the sequences: more would change what valid rows compute. If
    the loop is `padded`, steps that are masked in all rows get the full guard all the same.
    """
    rows = _places(loop, mask, per_row_arguments)
    if rows is None:
        zeroed = (x for x in per_row_arguments if x in loop.sequences)
        known = {x: select(per_row(mask, x), x, 0) for x in zeroed}
        results = walk.transform(loop.results, known=known)
        if padded:
            weakly, any_row = loop.with_results(results), reductions.any(mask, keepdims=True)
            results = _guarded(weakly, any_row, _single_row(weakly))
    else:
        results = _guarded(loop, mask, rows)
    loop = loop.with_results(results)
    pairs = zip(loop.nexts, loop.carries, strict=True)
    return replace(
        loop,
        nexts=tuple(select(per_row(mask, new), new, old) for new, old in pairs),
        outputs=tuple(select(per_row(mask, y), y, 0) for y in loop.outputs),
        weak_guard=rows is None,
    )


def _places(
    loop: Loop, mask: Tensor, arguments: Sequence[Tensor]
) -> dict[Tensor, AxisPlace] | None:
    """Where the rows are in each value that has them, or None if the step mixes them."""
    if (rows := row_axes(loop, [mask, *arguments, *loop.results])) is not None:
        return rows
    return _single_row(loop) if mask.dims == (1,) else stacked_rows(loop, arguments, mask.dims[0])


def _guarded(loop: Loop, mask: Tensor, rows: Mapping[Tensor, AxisPlace]) -> list[Tensor]:
    def zeroed(x: Tensor, place: AxisPlace | None) -> Tensor:
        if place is None or x.dtype not in FLOATS:
            return x
        return select(per_row(mask, x, place), x, 0)

    def place_of_input(node: Tensor, i: int) -> AxisPlace | None:
        """A shared value that runs alongside the rows of `node` has a copy for each."""
        ties = [] if node.op.ties is None or mask.dims == (1,) else list(node.op.ties(node)[i])
        if node.inputs[i] in rows or rows[node].axis not in ties:
            return rows.get(node.inputs[i])
        return rows[node]._replace(axis=ties.index(rows[node].axis))

    # A custom gradient may add up rows where no guard can reach, so its arguments are zeroed.
    hubs = (node for node in walk.body(loop) if node.op is CUSTOM)
    given_to_custom = {x for hub in hubs for x in hub.inputs if x.op is IDENTITY}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is SCAN:
            inner, flags = node.attrs["loop"], argument(mask.dims, "bool")
            inner = inner.with_results(_guarded(inner, flags, rows))
            inner = replace(inner, invariants=(*inner.invariants, flags))
            return SCAN(*inputs, mask, **node.attrs | {"loop": inner})
        if node in given_to_custom:
            return zeroed(walk.remake(node, inputs), rows.get(node))
        if node not in rows:
            return walk.remake(node, inputs)
        if node.op is CHECK:
            inputs[1] = inputs[1] | ~per_row(mask, node, rows[node])
        shared = (x for x in node.inputs if x not in rows and x.dtype in FLOATS)
        if node.inputs and all(unbroadcast(x).op is CONSTANT for x in shared):
            return walk.remake(node, inputs)
        inputs = [zeroed(x, place_of_input(node, i)) for i, x in enumerate(inputs)]
        return zeroed(walk.remake(node, inputs), rows[node])

    return walk.transform(loop.results, visit)


def _single_row(loop: Loop) -> dict[Tensor, AxisPlace]:
    """With one row nothing can mix, so all but the shared matrices and tables belong to it."""
    nodes = list(walk.with_bodies(walk.body(loop)))
    known = Analysis(loop)
    applied = {node: known.weights(node) for node in nodes}
    read = {
        x for node in nodes if node.op is not SCAN for x in node.inputs if x is not applied[node]
    }
    left_out = set(loop.invariants).intersection(applied.values()) - read
    return {node: FIRST_AXIS for node in nodes if node not in left_out and node.op is not CONSTANT}
