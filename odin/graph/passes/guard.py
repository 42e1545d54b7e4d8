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
from odin.graph.loops.tracing import mask_applied_by, per_row
from odin.graph.ops import reductions
from odin.graph.padding.given import checked, unlike_rows
from odin.graph.primitives.custom import CUSTOM
from odin.graph.primitives.elementwise import CHECK, DRAWN, IDENTITY, WHERE, select
from odin.graph.primitives.leaves import CONSTANT, argument
from odin.graph.primitives.movement import broadcast, reshape, swap, unbroadcast
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.tensor import Tensor


def guard(scan: Tensor) -> Tensor:
    """`scan`, with the guards that its mask calls for, if it has one.

    A step that mixes rows only gets its sequences zeroed: more would change what valid rows
    compute. With padding, such a step must be masked in all rows or none, and gets the full guard.
    """
    loop: Loop = scan.attrs["loop"]
    order = walk.body(loop)
    selects = [x for x in order if mask_applied_by(x) is not None]
    if (mask := mask_applied_by(selects[0]) if selects else None) is None:
        return scan
    drawn = {x.inputs[0] for x in order if x.attrs.get("kind") == DRAWN}
    with_rows = [x for x in loop.carries + loop.sequences if x.ndim and x not in drawn]
    padding = [x for x in walk.toposort([mask]) if x in loop.sequences and x.dtype == "bool"]
    inputs = dict(zip(loop.arguments, scan.inputs, strict=True))

    unmasked = {x: x.inputs[1] for x in selects}
    nexts = tuple(walk.transform(loop.nexts, known=dict(unmasked)))
    step = replace(loop, nexts=nexts, outputs=tuple(unmasked.values()))
    if (rows := _places(step, mask, with_rows)) is not None:
        step = step.with_results(_guarded(step, mask, rows))
    else:
        known = {x: select(per_row(mask, x), x, 0) for x in with_rows if x in loop.sequences}
        step = step.with_results(walk.transform(step.results, known=known))
        if padding:
            any_row = reductions.any(mask, keepdims=True)
            step = step.with_results(_guarded(step, any_row, _single_row(step)))
            inputs[padding[0]] = _alike_in_all_rows(loop.name, inputs[padding[0]])

    known = {
        x: WHERE(per_row(mask, x), new, x.inputs[2])
        for x, new in zip(selects, step.outputs, strict=True)
    }
    loop = loop.with_results(walk.transform(loop.results, known=known))
    loop = replace(loop, weak_guard=rows is None and [mask] != padding)
    return SCAN(*inputs.values(), **scan.attrs | {"loop": loop})


def _alike_in_all_rows(name: str, mask: Tensor) -> Tensor:
    """`mask`, for a step that mixes rows: a row that is masked would change those that are not."""
    message = (
        f"step {name!r} mixes the rows of the batch, and this call masks a step in only some of "
        "them, so padding would reach a valid result. Give the step a parameter `mask`, list it in "
        "sequences and leave the masked rows out, or pool after the loop, as N.GlobalPool does."
    )
    return checked(mask, ~unlike_rows(swap(mask, 0, 1)), message)


def _spread(flags: Tensor, like: Tensor, rows: AxisPlace) -> Tensor:
    """One flag for each row, spread over the shape of `like`, which has the `rows`."""
    (batch,) = flags.dims
    if batch == 1:
        return per_row(flags, like)
    if (rows.outer, rows.inner) != (1, 1):
        flags = broadcast(reshape(flags, (batch, 1)), (rows.outer, batch, rows.inner))
    dims = (rows.outer * batch * rows.inner, *[1] * (like.ndim - rows.axis - 1))
    return broadcast(reshape(flags, dims), like.dims)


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
        return select(_spread(mask, x, place), x, 0)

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
            inputs[1] = inputs[1] | ~_spread(mask, node, rows[node])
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
