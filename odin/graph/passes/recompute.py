"""Keep a loop's states only some steps apart, and compute the rest again for its gradient.

The loop becomes one over chunks of time, which keeps the state at the start of each. Its gradient
becomes one over those chunks too, whose step runs a chunk forward again and then backward.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from odin.graph import costs, sizes, walk
from odin.graph.loops.analysis import AFTER, STEP, Analysis
from odin.graph.loops.heads import row_bytes
from odin.graph.passes.across_heads import after_joins, number_of_heads, run_by_heads, splits
from odin.graph.passes.hoist import for_kernel, move_out
from odin.graph.passes.prune import prune
from odin.graph.passes.rewrite import map_loops
from odin.graph.passes.simplify import simplify
from odin.graph.primitives.elementwise import MINIMUM, select
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import IOTA, argument, size_tensor
from odin.graph.primitives.movement import broadcast, narrow, reshape
from odin.graph.primitives.scan import RESULT, SCAN, Loop, Results, run_loop
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def recomputed(outputs: Sequence[Tensor], for_kernels: bool) -> list[Tensor]:
    """The graph with its loops' `recompute` carried out, and where a kernel gains by it."""
    saved, readers = _saved(outputs), walk.consumers(walk.toposort(outputs))
    chosen = {scan: n for scan in saved if for_kernels and (n := _best_interval(scan, saved[scan]))}
    dropped = {x for scan in saved if scan in chosen or _interval(scan) for x in saved[scan]}
    if not dropped:
        return list(outputs)
    lean = {*chosen, *(y for scan in chosen for x in saved[scan] for y in readers[x])}

    def prepared(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        loop, length = scan.attrs["loop"], scan.attrs["length"]
        again = [x for x, y in zip(loop.arguments, scan.inputs, strict=True) if y in dropped]
        if scan not in lean:
            return for_kernel(scan, inputs, again)
        # The products with weights leave it, so they are not repeated, and heads can run alone.
        known = Analysis(replace(loop, recompute=chosen.get(scan, loop.recompute)))
        early, phase = splits(known, again), known.phase | dict.fromkeys(after_joins(known), AFTER)
        again += [loop.results[y.attrs["index"]] for y in saved.get(scan, ())]
        staying = [x for x in again if phase.get(x, STEP) == STEP]
        return move_out(known, phase, inputs, length, run_by_heads, early, staying)

    outputs = prune(simplify(map_loops(outputs, prepared)))
    saved = {scan: stacks for scan, stacks in _saved(outputs).items() if _interval(scan)}
    return prune(simplify(_in_chunks(outputs, saved)))


def _saved(outputs: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For each loop that may be recomputed, the stacks that only loops like its gradient read."""
    order = walk.toposort(outputs)
    readers, found = walk.consumers(order), dict[Tensor, list[Tensor]]()

    def reverses(reader: Tensor, scan: Tensor, stack: Tensor) -> bool:
        if reader.op is not SCAN or reader.attrs["length"] != scan.attrs["length"]:
            return False
        loop = reader.attrs["loop"]
        given = loop.named_inputs(reader.inputs)
        is_plain = loop.recompute is False and stack not in given.states + given.invariants
        return is_plain and loop.reverse != scan.attrs["loop"].reverse

    for x in order:
        if x.op is RESULT and x not in outputs:
            (scan,), loop = x.inputs, x.inputs[0].attrs["loop"]
            is_stack = x.attrs["index"] in loop.named_results(range(len(loop.results))).stacks
            if (
                is_stack
                and loop.recompute is not False
                and (loop.limit is None or (loop.recompute and loop.limit.ndim))
                and all(reverses(y, scan, x) for y in readers[x])
            ):
                found.setdefault(scan, []).append(x)
    return found


def _best_interval(scan: Tensor, stacks: Sequence[Tensor]) -> int:
    """How far apart to keep the states of a loop that leaves it open; 0 to save all of `stacks`.

    To make them again must cost less than to write them out and read them back.
    """
    loop = scan.attrs["loop"]
    if loop.recompute is not None:
        return 0
    known = Analysis(loop)
    steps = [x for x in walk.with_bodies(known.order) if known.phase.get(x, STEP) == STEP]
    if any(x.op.weights(x) is not None and x.op.product for x in steps):
        return 0
    values = {loop.results[x.attrs["index"]] for x in stacks}
    leaving = [x for x in known.order if known.weights(x) is not None and known.phase[x] != STEP]
    passing = {*leaving, *(x.inputs[0] for x in leaving if x.op.product), *loop.sequences}
    saved = sum(row_bytes(known, x) for x in values)
    moved = sum(row_bytes(known, x) for x in passing | (set(loop.outputs) - values))
    if saved * costs.SAVED_BYTE_WORK <= costs.RECOMPUTE_WORK + moved * costs.MOVED_BYTE_WORK:
        return 0
    fitting = costs.CACHED_HISTORY * number_of_heads(known) // saved
    interval = next((n for n in (32, 16) if n <= fitting), 8)
    return 0 if sizes.is_nonnegative(interval - scan.attrs["length"]) else interval


def _interval(scan: Tensor) -> Dim:
    """The steps in a chunk; 0 if there is nothing to gain."""
    wanted, length = scan.attrs["loop"].recompute, scan.attrs["length"]
    interval = sizes.root(length, 1) if wanted is True else wanted or 0
    return 0 if interval == 1 or sizes.is_nonnegative(interval - length) else interval


def _in_chunks(outputs: Sequence[Tensor], saved: Mapping[Tensor, list[Tensor]]) -> list[Tensor]:
    source = {stack: scan for scan, stacks in saved.items() for stack in stacks}
    starts: dict[Tensor, list[Tensor]] = {}  # for each forward loop, its inputs with kept states

    def rewrite(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        loop, length = scan.attrs["loop"], scan.attrs["length"]
        forward = next((source[x] for x in scan.inputs if x in source), None)
        if scan not in saved and forward is None:
            return run_loop(loop, inputs, length)
        chunks = _Chunks(length, _interval(scan if forward is None else forward))
        again: dict[Tensor, Tensor] = {}
        if forward is not None:
            first = forward.attrs["loop"]
            kept = [chunks.of_chunk(x) for x in first.named_inputs(starts[forward]).states]
            values = chunks.run(first, kept, starts[forward], {}).flat()
            pairs = zip(loop.arguments, scan.inputs, strict=True)
            again = {x: values[y.attrs["index"]] for x, y in pairs if source.get(y) is forward}
        results, kept = chunks.whole(loop, inputs, again)
        starts[scan] = [*kept, *inputs[len(kept) :]]
        return results

    return map_loops(outputs, rewrite)


class _Chunks:
    """Builds one loop over chunks of `interval` steps."""

    def __init__(self, length: Dim, interval: Dim) -> None:
        self.length, self.interval = length, interval
        self.count = sizes.floordiv(length + interval - 1, interval)
        self.sequences: dict[Tensor, Tensor] = {}
        self.invariants: dict[Tensor, Tensor] = {}
        times = IOTA(size=self.count * interval)  # the last chunk repeats the last time
        times = MINIMUM(times, broadcast(size_tensor(length - 1), times.dims))
        self.times = self.of_chunk(reshape(times, (self.count, interval)))
        self.start = self.of_chunk(IOTA(size=self.count) * size_tensor(interval))

    def of_chunk(self, x: Tensor) -> Tensor:
        return self.sequences.setdefault(x, argument(x.dims[1:], x.dtype))

    def fixed(self, x: Tensor) -> Tensor:
        return self.invariants.setdefault(x, argument(x.dims, x.dtype))

    def run(
        self,
        loop: Loop,
        states: list[Tensor],
        inputs: Sequence[Tensor],
        known: Mapping[Tensor, Tensor],
    ) -> Results[Tensor]:
        """One chunk of `loop` from `states`. `known` has the part of some of its sequences."""
        _, sequences, invariants = loop.named_inputs(inputs)
        parts = [
            known[x] if x in known else GATHER(self.fixed(whole), self.times, batch=0)
            for x, whole in zip(loop.sequences, sequences, strict=True)
        ]
        left = self.fixed(size_tensor(self.length)) - self.start
        steps = MINIMUM(left, self.fixed(size_tensor(self.interval)))
        if loop.limit is not None:
            # A row that has stopped is masked too, so it may run on to the end of its chunk.
            going = self.start < loop.limit_in(states)
            steps = select(going, broadcast(steps, going.dims), 0)
        limit = argument(steps.dims, "int64")
        inner = replace(
            loop,
            carries=(*loop.carries, limit),
            nexts=(*loop.nexts, limit),
            limit=limit,
            recompute=False,
        )
        operands = [*states, steps, *parts, *map(self.fixed, invariants)]
        finals, stacks, totals = run_loop(inner, operands, self.interval)
        return Results(finals[:-1], stacks, totals)

    def whole(
        self, loop: Loop, inputs: Sequence[Tensor], known: Mapping[Tensor, Tensor]
    ) -> tuple[Results[Tensor], list[Tensor]]:
        """The results of `loop`, and its states at the start of each chunk."""
        carries = [argument(x.dims, x.dtype) for x in loop.carries]
        nexts, stacks, totals = map(tuple, self.run(loop, carries, inputs, known))
        arguments = tuple(carries), tuple(self.sequences.values()), tuple(self.invariants.values())
        outer = Loop(
            *arguments, nexts, (*carries, *stacks), totals, loop.reverse, loop.name, loop.weak_guard
        )
        operands = [*loop.named_inputs(inputs).states, *self.sequences, *self.invariants]
        finals, kept, sums = run_loop(outer, operands, self.count)
        joined = (
            reshape(y, (self.count * self.interval, *y.dims[2:])) for y in kept[len(carries) :]
        )
        return Results(finals, [narrow(y, 0, 0, self.length) for y in joined], sums), kept[
            : len(carries)
        ]
