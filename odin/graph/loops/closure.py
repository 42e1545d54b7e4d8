"""Close a traced step: whatever does not change from step to step becomes an input of the loop."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from odin.graph import walk
from odin.graph.loops.analysis import shared_weights
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.custom import CUSTOM, is_linear
from odin.graph.primitives.elementwise import ADD, IDENTITY, require
from odin.graph.primitives.leaves import CONSTANT, NOISE, argument
from odin.graph.primitives.movement import BROADCAST, CONCAT, narrow
from odin.graph.primitives.products import product_of
from odin.graph.primitives.scan import Loop
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


@dataclass(frozen=True)
class MadeBefore:
    """The set of nodes that were made before the serial number `serial` was taken."""

    serial: int

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Tensor) and node.serial < self.serial


def close(
    loop: Loop, inputs: Sequence[Tensor], length: Dim, outer: MadeBefore
) -> tuple[Loop, list[Tensor]]:
    """Close `loop`, whose results may read any tensor and which has no invariants yet.

    Returns the closed loop and its inputs. Noise made by the step becomes a sequence.
    """
    results = _split_products(loop, outer)
    order = walk.toposort(results, outer)
    noise = [x for x in order if x.op is NOISE and x.attrs["each_step"] and x not in outer]
    known = {x: argument(x.dims, x.dtype) for x in noise}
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

    for node in order:
        if node in varying and node.inputs:
            known[node] = walk.remake(node, [inside(x) for x in node.inputs])
    closed = loop.with_results([inside(x) for x in results])
    closed = replace(
        closed,
        sequences=(*loop.sequences, *(known[x] for x in noise)),
        invariants=tuple(captured.values()),
    )
    drawn = [NOISE(**x.attrs | {"dims": (length, *x.dims)}) for x in noise]
    return closed, [*inputs, *drawn, *captured]


def _split_products(loop: Loop, outer: MadeBefore) -> list[Tensor]:
    """Rewrite `concatenate([x, h]) @ W` as `x @ W[:n] + h @ W[n:]`, whose first half can leave.

    The same goes for a convolution.
    """
    order = walk.toposort(loop.results, outer)
    stateful = walk.dependents(order, loop.carries)
    varying = walk.dependents(order, loop.arguments)
    known = {node: node for node in order if node not in stateful}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        is_product = node.op.product and product_of(node).is_against_matrix
        splits = is_product or (node.op is CONV and node.attrs["groups"] == 1)
        if not splits or shared_weights(node, varying) is None:
            return walk.remake(node, inputs)
        joined, weights, stated = node.inputs[0], inputs[1], list[Requirement]()
        while joined.op is IDENTITY and joined.attrs.keys() <= {"requirements"}:
            joined, stated = joined.inputs[0], [*joined.requirements, *stated]
        if joined.op is not CONCAT or joined.attrs["axis"] != joined.ndim - 1:
            return walk.remake(node, inputs)
        if joined.dims[-1] != weights.dims[-2]:  # the product must stay, to compare the sizes
            return walk.remake(node, inputs)
        if not is_product:  # its result has the spatial sizes of its attributes, not of each part
            stated = [*joined.requirements, *stated]
        total = None
        start: Dim = 0
        for _, group in itertools.groupby(joined.inputs, stateful.__contains__):
            parts = [known[x] for x in group]
            part = CONCAT(*parts, **joined.attrs) if len(parts) > 1 else parts[0]
            own = narrow(weights, weights.ndim - 2, start, part.dims[-1])
            product = node.op(require(part, *stated), own, **node.attrs)
            total = product if total is None else ADD(total, product)
            start = start + part.dims[-1]
        assert total is not None
        return total if total.shape == node.shape else walk.remake(node, inputs)

    return walk.transform(loop.results, visit, known)
