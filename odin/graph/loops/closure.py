"""Close a traced step: whatever does not change from step to step becomes an input of the loop."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from odin.graph import walk
from odin.graph.primitives.custom import CUSTOM, is_linear
from odin.graph.primitives.elementwise import DRAWN, IDENTITY
from odin.graph.primitives.leaves import CONSTANT, NOISE, argument
from odin.graph.primitives.movement import BROADCAST
from odin.graph.primitives.products import MATMUL
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


@dataclass(frozen=True)
class MadeBefore:
    """The set of nodes that were made before the serial number `serial` was taken."""

    serial: int

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Tensor) and node.serial < self.serial


def close(
    loop: Loop, inputs: Sequence[Tensor], length: Dim, outer: Container[Tensor]
) -> tuple[Loop, list[Tensor]]:
    """Close `loop`, whose results may read any tensor and which has no invariants yet.

    Returns the closed loop and its inputs. Noise made by the step becomes a sequence.
    """
    order = walk.toposort(loop.results, outer)
    noise = [x for x in order if x.op is NOISE and x.attrs["each_step"] and x not in outer]
    draws = tuple(argument(x.dims, x.dtype) for x in noise)
    known = {x: IDENTITY(draw, kind=DRAWN) for x, draw in zip(noise, draws, strict=True)}
    # Outside the loop, a custom gradient would get the sum of the steps' cotangents.
    rules = [x for x in order if x.op is CUSTOM and x not in outer and not is_linear(x)]
    varying = walk.dependents(order, [*loop.arguments, *noise, *rules])
    captured: dict[Tensor, Tensor] = {}

    def inside(x: Tensor) -> Tensor:
        if x in varying:
            return known.get(x, x)
        # Scalars and broadcasts stay inside, so that a bias is still seen to be shared by all rows.
        if x not in outer and x.op is CONSTANT and not x.dims:
            return x
        if x not in outer and x.op is BROADCAST:
            return walk.remake(x, [inside(x.inputs[0])])
        if x not in captured:
            captured[x] = argument(x.dims, x.dtype)
        return captured[x]

    def operand(node: Tensor, x: Tensor) -> Tensor:
        # A vector can meet a matrix from either side, so a second copy would only fill the cache.
        is_thin = node.op is MATMUL and 1 in node.dims[-2:]
        is_swap = x.attrs.get("order") == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
        if is_thin and is_swap and x not in varying and x not in outer:
            return walk.remake(x, [inside(x.inputs[0])])
        return inside(x)

    for node in order:
        if node in varying and node.inputs:
            known[node] = walk.remake(node, [operand(node, x) for x in node.inputs])
    closed = loop.with_results([inside(x) for x in loop.results])
    closed = replace(
        closed,
        sequences=loop.sequences + draws,
        invariants=tuple(captured.values()),
    )
    drawn = [NOISE(**x.attrs | {"dims": (length, *x.dims)}) for x in noise]
    return closed, [*inputs, *drawn, *captured]


def without_invariant_work(scan: Tensor) -> Tensor:
    """`scan`, with what a rewrite of its step has left that no step changes computed before it."""
    loop: Loop = scan.attrs["loop"]
    states, sequences, invariants = loop.named_inputs(scan.inputs)
    given = dict(zip(loop.invariants, invariants, strict=True))
    closed, captured = close(replace(loop, invariants=()), [], scan.attrs["length"], given)
    if all(x in given for x in captured):
        return scan
    inputs = [*states, *sequences, *walk.transform(captured, known=given)]
    return SCAN(*inputs, **scan.attrs | {"loop": closed})
