"""The values of a graph that no input changes, which can be worked out beforehand."""

import numpy as np

from odin.backend.debug.interpreter import Interpreter
from odin.graph import sizes, walk
from odin.graph.dtypes import INT8
from odin.graph.primitives.leaves import CONSTANT, QUANTIZED
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable


class Weights:
    """The set of nodes that follow from variables and constants alone, even if made later."""

    def __init__(self) -> None:
        # The elements of the arrays that each node is made from; None if it needs an input.
        self._stored: dict[Tensor, int | None] = {}

    def __contains__(self, node: Tensor) -> bool:
        for x in walk.toposort([node], self._stored):
            if x not in self._stored:
                self._stored[x] = self._count(x)
        return self._stored[node] is not None

    def _count(self, node: Tensor) -> int | None:
        if node.op in (CONSTANT, QUANTIZED) or isinstance(node, Variable):
            return sizes.estimate(node.dims)
        if any(x.dtype == INT8 for x in node.inputs):  # only a kernel is to widen it
            return None
        counts = [self._stored[x] for x in node.inputs]
        if node.op.compute is None or walk.free_sizes(node) or None in counts:
            return None
        return sum(count or 0 for count in counts)

    def is_matrix(self, node: Tensor) -> bool:
        """Whether `node` is one of them with several axes, and no larger than its sources."""
        if node.ndim < 2 or node not in self:
            return False
        return sizes.estimate(node.dims) <= (self._stored[node] or 0)

    def value(self, node: Tensor) -> np.ndarray:
        """The present value of one of them."""
        variables = {x: x.get_value() for x in walk.toposort([node]) if isinstance(x, Variable)}
        (array,) = Interpreter(int).run([node], variables)  # type: ignore[arg-type]
        return np.asarray(array)
