"""Take what crosses the heads out of a loop, so that a kernel can run each head by itself.

A value that the heads share, such as one key for all of them, gets a sum over heads in the
gradient. An input that is split before it is cut into heads gets a concatenation.
"""

from collections.abc import Sequence
from dataclasses import replace

from odin.graph import costs, walk
from odin.graph.loops.analysis import AFTER, Analysis
from odin.graph.loops.heads import Heads, has_large_state, possible_heads, row_bytes
from odin.graph.passes.hoist import move_out
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import CONCAT, SLICE, reshape
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import Loop, Results, run_loop
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def splits(known: Analysis, staying: Sequence[Tensor] = ()) -> list[Tensor]:
    """The slices along the axis after the rows that need no state, nor any of `staying`."""
    if not has_large_state(known):
        return []
    early = known.varying - known.stepwise - walk.dependents(known.order, staying)
    return [x for x in known.order if x in early and x.op is SLICE and x.attrs["axis"] == 1]


def after_joins(known: Analysis) -> set[Tensor]:
    """The concatenations along that axis that leave the step anyway, and all that reads them."""
    if not has_large_state(known):
        return set()
    leaving = (y for x in known.order if known.phase[x] == AFTER for y in x.inputs)
    candidates = (*known.loop.outputs, *leaving)
    joins = [x for x in candidates if x.op is CONCAT and x.attrs["axis"] == 1]
    late = walk.dependents(known.order, known.stepwise.intersection(joins))
    can_move = all(x.op.over_time or known.phase[x] == AFTER for x in late)
    return late if can_move and late.isdisjoint(known.loop.nexts) else set()


def number_of_heads(known: Analysis) -> int:
    """Into how many heads the states fall, once the `splits` have left the step."""
    parts = {x: argument(x.dims, x.dtype) for x in splits(known)}
    loop = replace(known.loop, sequences=(*known.loop.sequences, *parts.values()))
    nexts = tuple(walk.transform(loop.nexts, known=dict(parts)))
    heads = next(possible_heads(Analysis(replace(loop, nexts=nexts, outputs=(), totals=()))), None)
    return heads.number if heads else 1


def run_by_heads(loop: Loop, inputs: Sequence[Tensor], length: Dim) -> Results[Tensor]:
    """`run_loop`, with a loop in which each head of each row has results of its own, if it can."""
    known = Analysis(loop)
    needed = set(walk.toposort(loop.nexts))
    sums = [x for x in known.order if x.op is SUM and x not in needed]
    for heads in possible_heads(known, sums):
        if (results := _with_sums_outside(known, heads, sums, inputs, length)) is not None:
            return results
    return run_loop(loop, inputs, length)


def _with_sums_outside(
    known: Analysis, heads: Heads, sums: Sequence[Tensor], inputs: Sequence[Tensor], length: Dim
) -> Results[Tensor] | None:
    loop, places = known.loop, heads.places
    mixing = {y for y in sums if y.inputs[0] in places and not (y in places and y in known.rows)}
    of_parts: dict[Tensor, Tensor] = {}  # for each of those, the sum over the parts of all heads

    def visit(node: Tensor, operands: list[Tensor]) -> Tensor:
        if node not in mixing:
            return walk.remake(node, operands)
        part, axes = _part(known, heads, node, operands[0])
        of_parts[node] = SUM(part, axes=axes)
        return reshape(of_parts[node], node.dims)

    new = loop.with_results(walk.transform(loop.results, visit))
    # A total stays one, for each head. To stack it for each step would take far more memory.
    pairs = list(zip(loop.totals, new.totals, strict=True))
    totals = [of_parts[old].inputs[0] if old in mixing else y for old, y in pairs]
    cut = Analysis(replace(new, totals=tuple(totals)))
    late = walk.dependents(cut.order, of_parts.values()).intersection(cut.order)
    read = {x for node in late for x in node.inputs if x in cut.varying} - late
    is_large = (row_bytes(cut, x) > costs.CACHED_STATE for x in read)
    if any(is_large) or not all(x.op.over_time for x in late):
        return None
    # What all heads share is computed outside.
    own = [x for x in (*read, *cut.loop.outputs) if x in places or x not in known.varying]
    results = move_out(cut, dict.fromkeys(late, AFTER), inputs, length, run_loop, staying=own)
    for i, old in enumerate(loop.totals):
        if old in mixing:
            results.totals[i] = reshape(SUM(results.totals[i], **of_parts[old].attrs), old.dims)
    return results


def _part(
    known: Analysis, heads: Heads, node: Tensor, terms: Tensor
) -> tuple[Tensor, tuple[int, ...]]:
    """What one head of one row adds to the sum `node` of `terms`, and the axes that are left."""
    source, axes = node.inputs[0], node.attrs["axes"]
    axis, span, _ = heads.places[source]
    row_axis = known.rows[source].axis if source in known.rows else None
    dims = terms.dims
    terms = reshape(terms, (*dims[:axis], heads.number, span, *dims[axis + 1 :]))
    within = tuple(a + (a >= axis) for a in axes if a != row_axis)
    left = tuple(a + (a > axis) for a in axes if a in (axis, row_axis))
    return (SUM(terms, axes=within) if within else terms), left
