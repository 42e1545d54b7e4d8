"""Move work out of a loop, to run once over all steps: before the loop, or after it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from odin.graph import costs, walk
from odin.graph.long_sums import accumulator
from odin.graph.loops.analysis import AFTER, BEFORE, Analysis
from odin.graph.passes.rewrite import map_loops
from odin.graph.primitives.elementwise import ADD, cast
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import broadcast, filled, reshape
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import Loop, Results, run_loop
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def for_engine(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
    """The results of `scan`, from a loop that an engine can run: only its steps, and no totals."""
    loop = scan.attrs["loop"]
    known = Analysis(loop.with_results(map_loops(loop.results, for_engine)))
    if loop.limit is not None:  # work outside would run for the steps that are skipped, too
        return run_without_totals(known.loop, inputs, scan.attrs["length"])
    return move_out(known, known.phase, inputs, scan.attrs["length"], run_without_totals)


def for_kernel(
    scan: Tensor, inputs: list[Tensor], staying: Sequence[Tensor] = ()
) -> Results[Tensor]:
    """The same for a kernel, which moves products itself. Only a table's gradient leaves it."""
    known = Analysis(scan.attrs["loop"])
    tables = {y: AFTER for y in known.sums if y.op.adds_steps(y) and not y.op.product}
    return move_out(known, tables, inputs, scan.attrs["length"], run_loop, staying=staying)


def with_late_sums(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
    """The results of `scan`, with a row's short sums for its totals taken once, after the steps."""
    known = Analysis(scan.attrs["loop"])
    own = (y for y in known.sums if y.op is SUM and y.attrs["axes"] == (1,) and y in known.rows)
    late = {y for y in own if y.ndim == 2 and costs.gains_by_summing_late(y.inputs[0].shape[1])}
    terms = tuple(y.inputs[0] if y in late else y for y in known.loop.totals)
    finals, stacks, sums = run_loop(replace(known.loop, totals=terms), inputs, scan.attrs["length"])
    pairs = zip(known.loop.totals, sums, strict=True)
    return Results(finals, stacks, [SUM(x, **y.attrs) if y in late else x for y, x in pairs])


def run_without_totals(loop: Loop, inputs: Sequence[Tensor], length: Dim) -> Results[Tensor]:
    """`run_loop`, with a state in place of each total."""
    sums = tuple(argument(y.dims, accumulator(y.dtype, length)) for y in loop.totals)
    terms = (cast(y, total.dtype) for y, total in zip(loop.totals, sums, strict=True))
    nexts = loop.nexts + tuple(map(ADD, sums, terms))
    given = loop.named_inputs(inputs)
    given.states.extend(filled(0, y.dims, y.dtype) for y in sums)
    plain = replace(loop, carries=loop.carries + sums, nexts=nexts, totals=())
    finals, stacks, _ = run_loop(plain, given.flat(), length)
    totals = [cast(finals.pop(), y.dtype) for y in reversed(loop.totals)]
    return Results(finals, stacks, totals[::-1])


def move_out(
    known: Analysis,
    phase: Mapping[Tensor, int],
    inputs: Sequence[Tensor],
    length: Dim,
    run: Callable[[Loop, Sequence[Tensor], Dim], Results[Tensor]],
    also_early: Sequence[Tensor] = (),
    staying: Sequence[Tensor] = (),
) -> Results[Tensor]:
    """The results of a loop, of which `run` gets only the part that `phase` leaves in it.

    What is made from `staying` is made in the loop, even if it needs no state.
    """
    loop = known.loop
    products = (x for x in known.order if x in known.varying and known.weights(x) is not None)
    early = [x for x in products if phase.get(x) == BEFORE] + list(also_early)
    late = [x for x in known.order if phase.get(x) == AFTER]
    # What the late part reads: stacked by the loop, unless it can be had without the loop.
    read = [x for node in late for x in node.inputs] + list(loop.outputs)
    unplaced = [x for x in known.order if x.op.product and x not in phase]
    inside = known.stepwise | walk.dependents(known.order, [*unplaced, *staying])
    kept = tuple(dict.fromkeys(x for x in read if x in inside and phase.get(x) != AFTER))
    of_stack = (y for y in loop.totals if y in phase and y.op is SUM and y.inputs[0] in kept)
    moved = {*late, *of_stack}
    totals = tuple(dict.fromkeys(y for y in loop.totals if y not in moved))

    given = dict(zip(loop.arguments, inputs, strict=True))
    outside = {x: given[x] for x in loop.sequences + loop.invariants}

    def along_time(x: Tensor) -> Tensor:
        (value,) = walk.transform([x], visit, outside)
        return value if x in known.varying else broadcast(value, (length, *x.dims))

    def visit(node: Tensor, operands: list[Tensor]) -> Tensor:
        if node not in known.varying or known.weights(node) is not None:
            return walk.remake(node, operands)
        assert node.op.over_time is not None
        return node.op.over_time(node, list(map(along_time, node.inputs)), length)

    def over_steps(y: Tensor) -> Tensor:
        if y in known.sums and y.op.adds_steps(y):
            return y.op(*map(along_time, y.inputs), **y.attrs)
        x, axes = (y.inputs[0], y.attrs["axes"]) if y.op is SUM else (y, ())
        return reshape(SUM(along_time(x), axes=(0, *(axis + 1 for axis in axes))), y.dims)

    elements = {x: argument(x.dims, x.dtype) for x in early}
    inner = replace(
        loop, outputs=kept, totals=totals, sequences=(*elements.values(), *loop.sequences)
    )
    inner = inner.with_results(walk.transform(inner.results, known=dict(elements)))
    operands = loop.named_inputs(inputs)
    operands.sequences[:0] = map(along_time, early)
    values = run(inner, operands.flat(), length)
    outside |= zip(kept, values.stacks, strict=True)
    sums = dict(zip(totals, values.totals, strict=True)) | {
        y: over_steps(y) for y in loop.totals if y in moved
    }
    return Results(values.finals, [*map(along_time, loop.outputs)], [sums[y] for y in loop.totals])
