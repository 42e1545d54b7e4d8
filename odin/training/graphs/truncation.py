"""Truncated backpropagation for any model: its loops go on from where the last piece left them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from odin import backend as K
from odin.graph import walk
from odin.graph.primitives.movement import reshape
from odin.graph.primitives.scan import SCAN, results_of
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


class Carried(NamedTuple):
    """Rewritten `outputs`, the placeholders of the loops' first states, and their last states."""

    outputs: list[Tensor]
    starts: list[Tensor]
    ends: list[Tensor]


def carry_states(
    outputs: Sequence[Tensor], is_time: Callable[[Dim], bool], continued: bool
) -> Carried:
    """Expose the last states of the loops over time. If `continued`, feed their first ones too."""
    starts: list[Tensor] = []
    ends: list[Tensor] = []

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is not SCAN or not is_time(node.attrs["length"]):
            return walk.remake(node, inputs)
        loop = node.attrs["loop"]
        if loop.limit is not None:
            raise ValueError(
                f"truncate cannot carry the states of loop {loop.name!r}, which stops by `until`. "
                "Train this model on whole sequences, or use a mask."
            )
        if loop.reverse:
            raise ValueError(
                f"truncate carries states forward in time, but loop {loop.name!r} runs backwards. "
                "Train this model on whole sequences."
            )
        for index, initial in enumerate(loop.named_inputs(inputs).states if continued else ()):
            starts.append(K.placeholder(initial.shape, initial.dtype, "a carried state"))
            inputs[index] = reshape(starts[-1], initial.dims)
        scan = walk.remake(node, inputs)
        ends.extend(results_of(scan).finals)
        return scan

    rewritten = walk.transform(outputs, visit)
    if not ends:
        raise ValueError("truncate carries the states of loops over time, but the model has none")
    return Carried(rewritten, starts, ends)
