"""`composite`: an op that keeps its name in the graph, and carries its definition."""

import functools
from collections.abc import Callable
from typing import Any

from odin.graph.ops.coerce import as_tensor, op
from odin.graph.primitives.deferred import COMPOSITE
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.scan import Loop
from odin.graph.tensor import Tensor


def composite(definition: Callable[..., Tensor]) -> Callable[..., Any]:
    """Make an op of a function that computes one tensor from its arguments alone.

    A target that knows the function's name may run something better. All others run `definition`.
    """

    @op
    @functools.wraps(definition)
    def call(*values: Any) -> Tensor:
        inputs = [as_tensor(x) for x in values]
        if not any(isinstance(x, Tensor) for x in values):
            return definition(*inputs)
        arguments = tuple(argument(x.dims, x.dtype) for x in inputs)
        body = Loop((), (), arguments, (), (definition(*arguments),), name=definition.__name__)
        return COMPOSITE(*inputs, loop=body)

    return call
