"""Put simpler primitives in place of those that an engine or a kernel does not run whole."""

from collections.abc import Sequence

from odin.graph import walk
from odin.graph.primitives.linalg import SOLVE, by_factors
from odin.graph.primitives.scan import SCAN
from odin.graph.tensor import Tensor


def decompose(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A copy of a graph, loops included, whose linear systems are all triangular."""

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is SCAN:
            loop = node.attrs["loop"]
            return SCAN(
                *inputs, **node.attrs | {"loop": loop.with_results(decompose(loop.results))}
            )
        if node.op is SOLVE and node.attrs["kind"] == "general":
            return by_factors(*inputs)
        return walk.remake(node, inputs)

    return walk.transform(outputs, visit)
