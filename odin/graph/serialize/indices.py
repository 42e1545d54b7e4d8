"""Keeps the indices of a loaded gather or scatter in range.

Those primitives trust their indices, because the ops always check them first. A file need not, so
indices that cannot be proved safe get the check that the ops would have added.
"""

from odin.graph.primitives.elementwise import AND, CHECK, IDENTITY, LESS, LESS_EQUAL, WHERE
from odin.graph.primitives.indexing import checked_indices
from odin.graph.primitives.layout import unbroadcast
from odin.graph.primitives.leaves import CONSTANT, IOTA, SIZE
from odin.graph.primitives.reductions import ARGMAX, ARGSORT
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_PROOF_STEPS = 64


def safe_indices(indices: Tensor, size: Dim) -> Tensor:
    """`indices`, or a checked copy if they might lie outside an axis of `size`.

    Zero counts as safe, since the shape rules refuse any index into an empty axis.
    """
    pending = [indices]
    for _ in range(_PROOF_STEPS):
        if not pending:
            return indices
        node = pending.pop()
        if node.op.view or node.op in (IDENTITY, CHECK):
            pending.append(node.inputs[0])
        elif node.op is WHERE:
            condition, chosen, other = node.inputs
            pending += [other] if _tests_range(condition, chosen, size) else [chosen, other]
        elif _value(node) != 0 and _bound(node) != size:
            break
    return checked_indices(indices, size, wrap=False)


def _value(node: Tensor) -> Dim | None:
    """The size that every element of `node` is known to equal."""
    node = unbroadcast(node)
    if node.op is CONSTANT and not node.dims:
        return int(node.attrs["value"])
    return node.attrs["size"] if node.op is SIZE else None


def _bound(node: Tensor) -> Dim | None:
    """The size of the axis that `node` holds positions of."""
    if node.op in (ARGMAX, ARGSORT):
        return node.inputs[0].dims[node.attrs["axis"]]
    return node.dims[0] if node.op is IOTA else None


def _tests_range(condition: Tensor, x: Tensor, size: Dim) -> bool:
    """Whether `condition` is ``(0 <= x) & (x < size)``."""
    if condition.op is not AND:
        return False
    low, high = condition.inputs
    return (
        (low.op, high.op) == (LESS_EQUAL, LESS)
        and low.inputs[1] is x is high.inputs[0]
        and (_value(low.inputs[0]), _value(high.inputs[1])) == (0, size)
    )
