"""One layout for the states of a loop: each in an array of its own, with the batch first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from odin.graph import costs, sizes, walk
from odin.graph.following import AxisPlace, FollowedAxis, links_within
from odin.graph.loops.tracing import mask_applied_by
from odin.graph.ops.arranging import drop_axes, expand_dims, restore
from odin.graph.passes.products import normal_products
from odin.graph.primitives.elementwise import WHERE
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import CONCAT, SLICE, TRANSPOSE, narrow, offsets, transpose
from odin.graph.primitives.scan import SCAN, Loop, Results, run_loop
from odin.graph.tensor import Tensor


class _Form(NamedTuple):
    """How a loop keeps a value: `parts` takes it apart, and `whole` puts it together again."""

    parts: Callable[[Tensor], list[Tensor]] = lambda x: [x]
    whole: Callable[[Sequence[Tensor]], Tensor] = lambda parts: parts[0]


def _axis_first(axis: int, ndim: int) -> _Form:
    """The form with `axis` first among the last `ndim`. Any axes before those stay."""

    def order(x: Tensor) -> list[int]:
        kept = x.ndim - ndim
        return sorted(range(x.ndim), key=lambda a: a >= kept and a != axis + kept)

    return _Form(lambda x: [transpose(x, order(x))], lambda xs: restore(xs[0], order(xs[0])))


def _unstacked(axis: int, cuts: Sequence[Mapping]) -> _Form:
    """The form with a part for each slice in `cuts`. A part of size 1 loses the `axis`."""
    dropped = [[axis] if cut["size"] == 1 else [] for cut in cuts]

    def parts(x: Tensor) -> list[Tensor]:
        slices = (narrow(x, axis, cut["start"], cut["size"]) for cut in cuts)
        return list(map(drop_axes, slices, dropped))

    return _Form(parts, lambda parts: CONCAT(*map(expand_dims, parts, dropped), axis=axis))


def separate_states(scan: Tensor) -> Tensor | Results[Tensor]:
    """Split each state that a step only takes apart, and joins again from parts like those."""
    loop: Loop = scan.attrs["loop"]
    readers, forms = walk.consumers(walk.body(loop)), dict[Tensor, _Form]()
    for old, new in zip(loop.carries, loop.nexts, strict=True):
        is_masked = mask_applied_by(new) is not None
        joined = new.inputs[1] if is_masked else new
        if joined.op is not CONCAT or old is loop.limit:
            continue
        axis, reads = joined.attrs["axis"], [x for x in readers[old] if x is not new]
        cuts = [
            {"axis": axis, "start": start, "step": 1, "size": x.dims[axis]}
            for start, x in zip(offsets(joined), joined.inputs, strict=True)
        ]
        is_taken_apart = reads and all(x.op is SLICE and x.attrs in cuts for x in reads)
        if is_taken_apart and not (is_masked and axis == 0):  # a mask has the rows there
            forms[old] = _unstacked(axis, cuts)
    return _with_forms(scan, forms, {}) if forms else scan


def batch_first(scan: Tensor) -> Tensor | Results[Tensor]:
    """Move the batch of a loop that has products to the front, if it is on another axis."""
    loop: Loop = scan.attrs["loop"]
    forms = {
        x: _axis_first(place.axis, x.ndim) for x, place in _batch_axis(loop).items() if place.axis
    }
    return _with_forms(scan, forms, forms) if forms else scan


def fuller_vectors(scan: Tensor) -> Tensor | Results[Tensor]:
    """Turn the matrices among the states whose other axis fills vectors better.

    It is done only if every transpose that it brings into the step cancels.
    """
    loop: Loop = scan.attrs["loop"]
    readers, forms = walk.consumers(walk.body(loop)), dict[Tensor, _Form]()
    for old, new in zip(loop.carries, loop.nexts, strict=True):
        is_read = any(mask_applied_by(x) is None for x in readers[old])
        if old.ndim > 2 and is_read and costs.gains_by_turning(*old.shape[-2:]):
            forms[old] = forms[new] = _axis_first(1, 2)
    if not forms or scan.attrs["length"] == 1:
        return scan
    results = _with_forms(scan, forms, forms)
    (turned,) = (x for x in walk.toposort(results.flat(), scan.inputs) if x.op is SCAN)
    return results if _strided(turned.attrs["loop"]) <= _strided(loop) else scan


def _strided(loop: Loop) -> int:
    """About how many elements a step reads across their last axis."""
    varying = walk.dependents(walk.body(loop), loop.carries + loop.sequences)
    moved = (x for x in varying if x.op is TRANSPOSE and x.attrs["order"][-1] != x.ndim - 1)
    return sum(sizes.estimate(x.dims) for x in moved)


def _batch_axis(loop: Loop) -> Mapping[Tensor, AxisPlace]:
    """The place of the batch in each value, if that is seen to be another axis than the first.

    It is an axis that the step keeps apart: at best a free one, which the fewest invariants have.
    """
    state = next((x for x in loop.carries if x.ndim > 1), None)
    products = [x for x in walk.body(loop) if x.op.product]
    is_masked = any(mask_applied_by(y) is not None for y in loop.nexts)
    if state is None or state.dims[0] == 1 or is_masked or not products:
        return {}
    forward = list(links_within(loop))
    varying, found = walk.Dependents(loop.carries + loop.sequences), {}
    has_weights = any(x not in varying for node in products for x in node.inputs)
    for axis, size in enumerate(state.shape):
        if size is None or (size != 1 and has_weights):
            rows = FollowedAxis({state: AxisPlace(axis)})
            rows.follow([*forward, *(link.reversed() for link in forward)])
            is_apart = not rows.crosses and not rows.ends(forward)
            if is_apart and not any(x.op.weights(x) in rows for x in products):
                found[size is not None, sum(x in rows for x in loop.invariants), axis] = rows
    return found[min(found)] if found and found[min(found)][state].axis else {}


def _with_forms(
    scan: Tensor, of_arguments: Mapping[Tensor, _Form], of_outputs: Mapping[Tensor, _Form]
) -> Results[Tensor]:
    """The results of `scan`, from a loop that keeps some values in other forms."""
    loop: Loop = scan.attrs["loop"]
    form = {x: of_arguments.get(x, _Form()) for x in loop.arguments}
    stacked = [of_outputs.get(y, _Form()) for y in loop.outputs]
    new = {x: [argument(y.dims, y.dtype) for y in form[x].parts(x)] for x in loop.arguments}
    known = {x: form[x].whole(new[x]) for x in loop.arguments}
    nexts, outputs, totals = loop.named_results(walk.transform(loop.results, known=known))
    inner = replace(
        loop,
        carries=tuple(part for x in loop.carries for part in new[x]),
        sequences=tuple(part for x in loop.sequences for part in new[x]),
        invariants=tuple(part for x in loop.invariants for part in new[x]),
        nexts=_parts_of([form[x] for x in loop.carries], nexts),
        outputs=_parts_of(stacked, outputs),
        totals=tuple(totals),
        limit=None if loop.limit is None else known[loop.limit],
    )
    inputs = _parts_of([*form.values()], scan.inputs)
    results = run_loop(inner.with_results(normal_products(inner)), inputs, scan.attrs["length"])
    finals = iter(results.finals)
    return Results(
        [form[x].whole([next(finals) for _ in new[x]]) for x in loop.carries],
        [own.whole([y]) for own, y in zip(stacked, results.stacks, strict=True)],
        results.totals,
    )


def _parts_of(forms: Sequence[_Form], values: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The `where` that ends a masked step stays last, for the pass `guard`."""
    found: list[Tensor] = []
    for form, x in zip(forms, values, strict=True):
        ends_a_step = form != _Form() and mask_applied_by(x) is not None
        found += map(WHERE, *map(form.parts, x.inputs)) if ends_a_step else form.parts(x)
    return tuple(found)
