"""Which loops the generator covers."""

from odin.graph import walk
from odin.graph.primitives import indexing, leaves, movement, products, reductions
from odin.graph.primitives.scan import SCAN, Loop
from odin.native.expressions import COMBINE, ELEMENTWISE

SCALAR_OPS = {indexing.GATHER, indexing.SCATTER_ADD, reductions.ARGMAX, reductions.CUMSUM}
_COVERED = {
    *ELEMENTWISE,
    *COMBINE,
    *SCALAR_OPS,
    *(movement.BROADCAST, movement.RESHAPE, movement.TRANSPOSE, movement.SLICE, movement.FLIP),
    *(movement.PAD, movement.CONCAT, products.DOT, products.CONTRACT, products.MATMUL),
    leaves.ARGUMENT,
}
_MOST_NODES = 4000  # beyond this, compiling takes longer than most runs


def not_covered(loop: Loop) -> str | None:
    """Why `loop` cannot be a kernel, as a clause; None if it can."""
    nodes = walk.body(loop)
    for node in nodes:
        if node.op is SCAN:
            return "its step holds another loop"
        if node.op not in _COVERED and not (node.op is leaves.CONSTANT and not node.dims):
            return f"its step uses {node.op.name}, which the C generator does not cover"
    if len(nodes) > _MOST_NODES:
        return f"its step has more than {_MOST_NODES} operations"
    return None
