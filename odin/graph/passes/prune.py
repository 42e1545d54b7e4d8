"""Run each loop once, and keep only the results, states and inputs of it that are used."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from odin.graph import walk
from odin.graph.passes.rewrite import map_loops
from odin.graph.primitives.scan import RESULT, SCAN, Loop, Results, run_loop
from odin.graph.tensor import Tensor


def _as_before(scan: Tensor, new: Loop, values: Results[Tensor]) -> Results[Tensor]:
    """The results of `scan`, from those of `new`, which shares its body. `scan` fills any gaps."""
    old = scan.attrs["loop"]
    parts = zip(
        (old.carries, old.outputs, old.totals),
        (new.carries, new.outputs, new.totals),
        values,
        strict=True,
    )
    return Results(
        *(
            [found[now.index(x)] if x in now else scan for x in before]
            for before, now, found in parts
        )
    )


def merge_loops(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Join loops that differ only in what they keep, such as one that saves for a gradient."""

    def identity(scan: Tensor) -> tuple[object, ...]:
        loop = scan.attrs["loop"]
        same = loop.arguments, loop.nexts, loop.reverse, loop.limit
        return scan.inputs, *same, scan.attrs["length"]

    groups: dict[tuple[object, ...], list[Loop]] = defaultdict(list)
    for node in walk.toposort(outputs):
        if node.op is SCAN:
            groups[identity(node)].append(node.attrs["loop"])
    built: dict[tuple[object, ...], tuple[Loop, Results[Tensor]]] = {}

    def rewrite(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        key = identity(scan)
        if key not in built:
            loops = groups[key]
            kept = tuple(dict.fromkeys(y for loop in loops for y in loop.outputs))
            totals = tuple(dict.fromkeys(y for loop in loops for y in loop.totals))
            merged = replace(loops[0], outputs=kept, totals=totals)
            built[key] = merged, run_loop(merged, inputs, scan.attrs["length"])
        return _as_before(scan, *built[key])

    return map_loops(outputs, rewrite)


def prune(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Drop from every loop whatever `outputs` do not need."""
    used: dict[Tensor, set[int]] = defaultdict(set)
    smaller: dict[Tensor, Loop] = {}
    live = set(outputs)
    order = walk.toposort(outputs)
    for node in reversed(order):
        if node in live and node.op is SCAN:
            loop = smaller[node] = needed_part(node.attrs["loop"], used[node])
            given = dict(zip(node.attrs["loop"].arguments, node.inputs, strict=True))
            live.update(given[x] for x in loop.arguments)
        elif node in live:
            live.update(node.inputs)
            if node.op is RESULT:
                used[node.inputs[0]].add(node.attrs["index"])

    def rewrite(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        old: Loop = scan.attrs["loop"]
        if (new := smaller.get(scan)) is None:  # only nodes that are dropped read it
            return old.named_results([scan] * len(old.results))
        given = dict(zip(old.arguments, inputs, strict=True))
        pruned = new.with_results(prune(new.results))
        values = run_loop(pruned, [given[x] for x in new.arguments], scan.attrs["length"])
        return _as_before(scan, new, values)

    return map_loops(
        outputs, rewrite, lambda node, inputs: walk.remake(node, inputs) if node in live else node
    )


def needed_part(loop: Loop, used: Collection[int]) -> Loop:
    """`loop`, with only what the results at the positions `used` need."""
    finals, stacks, sums = loop.named_results(range(len(loop.results)))
    outputs, totals = (
        {loop.results[i]: None for i in part if i in used} for part in (stacks, sums)
    )
    following = dict(zip(loop.carries, loop.nexts, strict=True))
    needed: set[Tensor] = set()
    pending = [*outputs, *totals, *(loop.carries[i] for i in finals if i in used)]
    pending += [] if loop.limit is None else [loop.limit]
    while pending:
        node = pending.pop()
        if node not in needed:
            needed.add(node)
            pending += [following[node]] if node in following else node.inputs
    carries, sequences, invariants = (
        tuple(x for x in part if x in needed)
        for part in (loop.carries, loop.sequences, loop.invariants)
    )
    nexts = tuple(following[x] for x in carries)
    kept = replace(loop, carries=carries, sequences=sequences, invariants=invariants)
    return replace(kept, nexts=nexts, outputs=(*outputs,), totals=(*totals,))
