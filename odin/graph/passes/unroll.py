"""Write out a short loop inside a step, so that its work can join that of the step."""

import functools
from collections.abc import Sequence

from odin.graph import costs, walk
from odin.graph.ops.coerce import stacked
from odin.graph.passes.rewrite import map_loops
from odin.graph.passes.tiny_steps import is_tiny
from odin.graph.primitives.elementwise import ADD
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.primitives.printing import DEBUG_PRINT
from odin.graph.primitives.scan import SCAN, Loop, Results, run_loop
from odin.graph.tensor import Tensor


def unroll(loop: Loop) -> list[Tensor]:
    """The results of `loop`, without the short loops in its step."""
    has_loops = any(node.op is SCAN for node in walk.body(loop))
    return map_loops(loop.results, written_out) if has_loops else list(loop.results)


def without_single_steps(outputs: Sequence[Tensor]) -> list[Tensor]:
    """`outputs`, with each loop of one step written out."""

    def results(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        loop, length = scan.attrs["loop"], scan.attrs["length"]
        return written_out(scan, inputs) if length == 1 else run_loop(loop, inputs, length)

    lengths = [x.attrs["length"] for x in walk.toposort(outputs) if x.op is SCAN]
    return map_loops(outputs, results) if 1 in lengths else list(outputs)  # a copy has no names


def _copy_at(moment: tuple[str, int], node: Tensor, inputs: list[Tensor]) -> Tensor:
    """`node` in one step of a loop, whose name and time it keeps for errors."""
    copy = walk.remake(node, inputs)
    if copy is not node and node.origin is not None:
        copy.origin = node.origin._replace(unrolled=(moment, *node.origin.unrolled))
    return copy


def is_short(scan: Tensor, scale: int = 1) -> bool:
    """Whether a loop can be written out, within `scale` times the usual costs."""
    loop, length = scan.attrs["loop"], scan.attrs["length"]
    body = walk.body(loop)
    prints = any(x.op is DEBUG_PRINT for x in walk.with_bodies(body))
    if (
        prints
        or loop.limit is not None
        or loop.nonlinear is not None
        or not isinstance(length, int)
    ):
        return False
    fits = length > 0 and length * len(body) <= scale * costs.SPARE_NODES
    gains = costs.gains_by_unrolling(length, scale) or (fits and is_tiny(loop, length))
    return length == 1 or (fits and gains)


def written_out(scan: Tensor, inputs: list[Tensor], scale: int = 1) -> Results[Tensor]:
    """The results of `scan`, from a copy of its body for each step if it `is_short`."""
    loop, length = scan.attrs["loop"], scan.attrs["length"]
    if not is_short(scan, scale):
        return run_loop(loop, inputs, length)
    states, sequences, invariants = loop.named_inputs(inputs)
    steps = {}
    for t in range(length)[:: -1 if loop.reverse else 1]:
        elements = [reshape(narrow(x, 0, t, 1), x.dims[1:]) for x in sequences]
        known = dict(zip(loop.arguments, states + elements + invariants, strict=True))
        copy = functools.partial(_copy_at, (loop.name, t))
        steps[t] = loop.named_results(walk.transform(loop.results, copy, known))
        states = steps[t].finals
    stacks, totals = (zip(*(steps[t][part] for t in range(length)), strict=True) for part in (1, 2))
    return Results(
        states, [stacked(ys, 0) for ys in stacks], [functools.reduce(ADD, ys) for ys in totals]
    )
