"""Move products out of a loop, where they run once over all steps: before it, or after it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from odin.graph import walk
from odin.graph.passes.prune import map_loops
from odin.graph.primitives.elementwise import ADD, cast
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.layout import BROADCAST, broadcast, filled, reshape
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.loop import RESULT, SCAN, Loop, run_loop
from odin.graph.primitives.products import CONTRACT, DOT
from odin.graph.primitives.reductions import SUM, accumulator
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def for_engine(scan: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """The results of `scan`, from a loop that an engine can run: lean, and with no totals."""
    loop, length = scan.attrs["loop"], scan.attrs["length"]
    loop = loop.with_results(map_loops(loop.results, for_engine))
    return move_out(loop, inputs, length, _run_without_totals, products=True)


def _run_without_totals(loop: Loop, inputs: Sequence[Tensor], length: Dim) -> list[Tensor]:
    sums = tuple(argument(y.dims, accumulator(y.dtype, length)) for y in loop.totals)
    terms = (cast(y, total.dtype) for y, total in zip(loop.totals, sums, strict=True))
    nexts = loop.nexts + tuple(map(ADD, sums, terms))
    zeros = [filled(0, y.dims, y.dtype) for y in sums]
    n = len(loop.carries)
    plain = replace(loop, carries=loop.carries + sums, nexts=nexts, totals=())
    values = run_loop(plain, [*inputs[:n], *zeros, *inputs[n:]], length)
    totals = [cast(total, y.dtype) for y, total in zip(loop.totals, values[n:], strict=False)]
    return values[:n] + values[len(nexts) :] + totals


def move_out(
    loop: Loop,
    inputs: Sequence[Tensor],
    length: Dim,
    run: Callable[[Loop, Sequence[Tensor], Dim], list[Tensor]],
    products: bool,
) -> list[Tensor]:
    """The results of a loop, of which `run` gets only the part that has to go step by step.

    The gradient of a table is always scattered once, after the loop. With `products`, so is each
    weight's gradient, and products and gathers leave if the state does not need or feed them.
    """
    order = walk.body(loop)
    readers = walk.consumers(order)
    varying = walk.dependents(order, loop.carries + loop.sequences)

    def is_shared_product(node: Tensor) -> bool:
        if node.op is GATHER:
            return node.attrs["batch"] == 0 and node.inputs[0] not in varying
        return node.op is DOT and node.inputs[1] not in varying

    def can_stack(node: Tensor) -> bool:
        return node.op not in (SCAN, RESULT, CONTRACT, DOT) or is_shared_product(node)

    def is_deferred(y: Tensor) -> bool:
        if readers[y] or y in loop.nexts + loop.outputs:
            return False
        return (y.op is SCATTER_ADD and y.attrs["batch"] == 0) or (products and y.op is CONTRACT)

    stuck = walk.dependents(order, [*loop.carries, *(x for x in order if not can_stack(x))])
    early = [x for x in order if products and x in varying - stuck and is_shared_product(x)]
    deferred = {y for y in loop.totals if is_deferred(y)}
    movable = set(deferred)
    for node in reversed(order):
        free = node.inputs and node not in loop.nexts + loop.totals and can_stack(node)
        if free and movable.issuperset(readers[node]):
            movable.add(node)
    sunk = (x for x in movable & stuck if products and is_shared_product(x))
    late = walk.dependents(order, [*deferred, *sunk])
    # What the late part reads: stacked by the loop, unless it can be had without the loop.
    read = [x for node in order if node in late for x in node.inputs] + list(loop.outputs)
    kept = tuple(dict.fromkeys(x for x in read if x in stuck and x not in late))
    of_stack = {y for y in loop.totals if products and y.op is SUM and y.inputs[0] in kept}
    totals = tuple(dict.fromkeys(y for y in loop.totals if y not in deferred | of_stack))

    given = dict(zip(loop.arguments, inputs, strict=True))
    outside = {x: given[x] for x in loop.sequences + loop.invariants}
    stacked = set(loop.sequences)

    def along_time(x: Tensor) -> Tensor:
        (value,) = walk.transform([x], visit, outside)
        return value if x in stacked else broadcast(value, (length, *x.dims))

    def visit(node: Tensor, operands: list[Tensor]) -> Tensor:
        if stacked.isdisjoint(node.inputs):
            return walk.remake(node, operands)
        stacked.add(node)
        if is_shared_product(node) and node.inputs[node.op is DOT] not in stacked:
            return node.op(*operands, **node.attrs)
        return _with_time_axis(node, list(map(along_time, node.inputs)), length)

    elements = {x: argument(x.dims, x.dtype) for x in early}
    inner = replace(
        loop, outputs=kept, totals=totals, sequences=(*elements.values(), *loop.sequences)
    )
    inner = inner.with_results(walk.transform(inner.results, known=dict(elements)))
    n = len(loop.carries)
    values = run(inner, [*inputs[:n], *map(along_time, early), *inputs[n:]], length)
    outside |= zip(kept, values[n:], strict=False)
    stacked.update(kept)
    sums = dict(zip(totals, values[n + len(kept) :], strict=True))
    for y in loop.totals:
        if y in deferred:
            sums[y] = y.op(*map(along_time, y.inputs), **y.attrs)
        elif y in of_stack:
            axes = (0, *(axis + 1 for axis in y.attrs["axes"]))
            sums[y] = reshape(SUM(along_time(y.inputs[0]), axes=axes), y.dims)
    return [*values[:n], *map(along_time, loop.outputs), *(sums[y] for y in loop.totals)]


def _with_time_axis(node: Tensor, operands: list[Tensor], length: Dim) -> Tensor:
    """`node` for all steps at once, given operands that have time on a new axis 0."""
    attrs = dict(node.attrs)
    for key, value in node.attrs.items():
        if key in ("axis", "batch"):
            attrs[key] = value + 1
        elif key in ("axes", "order"):
            attrs[key] = (0,) * (key == "order") + tuple(axis + 1 for axis in value)
        elif key == "dims":
            attrs[key] = (length, *value)
    if node.op is BROADCAST:
        (x,) = node.inputs
        operands = [reshape(operands[0], (length, *[1] * (node.ndim - x.ndim), *x.dims))]
    return node.op(*operands, **attrs)
