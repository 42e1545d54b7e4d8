"""Multiply out the products of a step on tiny arrays, such as a Kalman filter's of 2 by 2.

A kernel can then hold each entry in a register, as it would if the step were written in scalars.
"""

from collections.abc import Iterable, Sequence

from odin.graph import costs, sizes, walk
from odin.graph.loops.analysis import STEP, Analysis
from odin.graph.primitives.elementwise import MULTIPLY, cast
from odin.graph.primitives.linalg import CHOLESKY, LU, SOLVE
from odin.graph.primitives.movement import CONCAT, PAD, TRANSPOSE, broadcast, reshape, transpose
from odin.graph.primitives.products import letter_sizes, product_of
from odin.graph.primitives.reductions import MAX, PROD, SUM
from odin.graph.primitives.scan import Loop
from odin.graph.tensor import Tensor

_STRAIGHT = CONCAT, PAD, SUM, MAX, PROD, CHOLESKY, LU, SOLVE  # their code needs no branch


def without_tiny_products(loop: Loop) -> list[Tensor]:
    """The results of `loop`, with no product in its step if that has few enough operations."""
    known = Analysis(loop)
    if not any(x.op.product for x in known.varying):
        return list(loop.results)
    # Products that need no state may be of any size, since they can run before the steps.
    in_steps = {x for x in known.varying if known.phase[x] == STEP}
    tiny = next((nodes for nodes in (known.varying, in_steps) if _fits(known, nodes)), set())

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        return (multiplied_out if node.op.product and node in tiny else walk.remake)(node, inputs)

    return walk.transform(loop.results, visit)


def is_tiny(loop: Loop, steps: int) -> bool:
    """Whether straight code can hold that many `steps` of `loop`."""
    known = Analysis(loop)
    return _fits(known, known.varying, steps)


def multiplied_out(node: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """The product `node` of `operands`, as a multiplication of broadcasts and a sum."""
    product, size = product_of(node), letter_sizes(node)
    letters = product.left + product.right
    if not node.op.adds_steps(node) and any(size[c] != 1 for c in product.inner):
        # The loops follow the memory of the larger operand, so that its lanes are adjacent.
        x, own = max(
            zip(operands, product, strict=False), key=lambda pair: sizes.estimate(pair[0].dims)
        )
        if x.op is TRANSPOSE:
            letters = "".join(own[x.attrs["order"].index(axis)] for axis in range(x.ndim)) + letters
    letters = "".join(dict.fromkeys(letters))

    def spread(x: Tensor, own: str) -> Tensor:
        x = transpose(cast(x, node.dtype), [own.index(c) for c in letters if c in own])
        rest, first = iter(x.dims), min(map(letters.index, own))
        x = reshape(x, tuple(next(rest) if c in own else 1 for c in letters[first:]))
        return broadcast(x, tuple(size[c] for c in letters))

    terms = MULTIPLY(*map(spread, operands, product))
    if node.op.adds_steps(node) or any(size[c] != 1 for c in product.inner):
        terms = SUM(terms, axes=tuple(sorted(map(letters.index, product.inner))))
    kept = [c for c in letters if c in product.result]
    return transpose(
        reshape(terms, tuple(size[c] for c in kept)), [*map(kept.index, product.result)]
    )


def _fits(known: Analysis, nodes: Iterable[Tensor], steps: int = 1) -> bool:
    work = (_operations(known, x) for x in nodes if x.inputs and not x.op.view)
    return steps * sum(work) <= costs.STRAIGHT_OPERATIONS


def _operations(known: Analysis, node: Tensor) -> float:
    """How many `node` takes for one row; infinitely many unless its code can be straight."""
    place = known.rows.get(node)
    dims = [place.inner if place and place.axis == a else n for a, n in enumerate(node.dims)]
    if node.op.product or node.op in (CHOLESKY, LU, SOLVE):
        dims.append(node.inputs[0].dims[-1])
    elif node.op in (SUM, MAX, PROD):
        dims += [node.inputs[0].dims[axis] for axis in node.attrs["axes"]]
    count = sizes.product(dims)
    is_straight = node.op.elementwise or node.op.product or node.op in _STRAIGHT
    return count if is_straight and isinstance(count, int) else float("inf")
