"""Multiply out the products of a step on tiny arrays, such as a Kalman filter's of 2 by 2.

A kernel can then hold each entry in a register, as it would if the step were written in scalars.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from odin.graph import costs, sizes, walk
from odin.graph.dtypes import INT8, LEVEL_UNIT
from odin.graph.following import FIRST_AXIS
from odin.graph.loops.analysis import STEP, Analysis
from odin.graph.primitives.definition import resized
from odin.graph.primitives.elementwise import MULTIPLY, cast
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.linalg import CHOLESKY, LU, SOLVE
from odin.graph.primitives.movement import CONCAT, PAD, TRANSPOSE, broadcast, reshape, transpose
from odin.graph.primitives.products import letter_sizes, product_of
from odin.graph.primitives.reductions import MAX, PROD, SUM
from odin.graph.primitives.scan import Loop, Results, run_loop
from odin.graph.sizes import Dim, Dims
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


def with_flat_matrices(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
    """The results of `scan`, from a loop whose tiny elements and outputs have one axis a row.

    Rows that take the lanes are transposed by whole vectors only if their entries are adjacent.
    """
    known, length = Analysis(scan.attrs["loop"]), scan.attrs["length"]
    loop = known.loop
    matrices = {x for x in loop.sequences + loop.outputs if x.ndim > 2 and None not in x.shape[1:]}
    most = costs.GRADIENT_STEPS * costs.STRAIGHT_OPERATIONS
    if not matrices or _operations(known, known.varying) > most:
        return run_loop(loop, inputs, length)

    def flat(x: Tensor) -> Dims:
        is_of_a_row = x in matrices and known.rows.get(x) == FIRST_AXIS
        return (x.dims[0], sizes.product(x.dims[1:])) if is_of_a_row else x.dims

    elements = {x: argument(flat(x), x.dtype) for x in loop.sequences}
    new = replace(loop, outputs=tuple(reshape(y, flat(y)) for y in loop.outputs))
    results = walk.transform(
        new.results, known={x: reshape(y, x.dims) for x, y in elements.items()}
    )
    new = replace(new.with_results(results), sequences=tuple(elements.values()))
    given = loop.named_inputs(inputs)
    given.sequences[:] = map(reshape, given.sequences, [(length, *flat(x)) for x in elements])
    finals, stacks, totals = run_loop(new, given.flat(), length)
    stacks = list(map(reshape, stacks, [(length, *y.dims) for y in loop.outputs]))
    return Results(finals, stacks, totals)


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
        x = cast(x, node.dtype) * LEVEL_UNIT if x.dtype == INT8 else x
        x = transpose(x, [own.index(c) for c in letters if c in own])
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


def _fits(known: Analysis, nodes: Collection[Tensor], steps: int = 1) -> bool:
    ops = {x.op for x in nodes if x.inputs}
    is_straight = all(op.elementwise or op.view or op.product or op in _STRAIGHT for op in ops)
    return is_straight and steps * _operations(known, nodes) <= costs.STRAIGHT_OPERATIONS


def _operations(known: Analysis, nodes: Iterable[Tensor]) -> float:
    """How many `nodes` take for one row; infinitely many if only a call can tell."""
    total: Dim = 0
    for node in (x for x in nodes if x.inputs and not x.op.view):
        place, source = known.rows.get(node), node.inputs[0]
        dims = list(resized(node.dims, place.axis, place.inner) if place else node.dims)
        if node.op.product or node.op in (CHOLESKY, LU, SOLVE):
            dims.append(source.dims[-1])
        elif node.op in (SUM, MAX, PROD) and (place or source not in known.rows):
            dims += [source.dims[axis] for axis in node.attrs["axes"]]
        total = total + sizes.product(dims)
    return total if isinstance(total, int) else math.inf
