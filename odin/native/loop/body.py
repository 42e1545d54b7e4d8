"""Rewrite the body of a loop into what a kernel runs, and analyse it."""

from dataclasses import replace

from odin.graph import sizes, walk
from odin.graph.loops.analysis import AFTER, Analysis
from odin.graph.primitives.definition import resized
from odin.graph.primitives.elementwise import IDENTITY, MULTIPLY
from odin.graph.primitives.indexing import SCATTER_ADD
from odin.graph.primitives.leaves import ARGUMENT
from odin.graph.primitives.movement import RESHAPE, broadcast, reshape, transpose
from odin.graph.primitives.products import letter_sizes, product_of
from odin.graph.primitives.reductions import SHORT_SUM, SUM, accumulator
from odin.graph.primitives.scan import Loop
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor
from odin.native.nests import LANE_SUM


class Body(Analysis):
    """A loop each of whose products has packed weights, or is one of `sums`.

    If `rows` is empty the whole loop counts as one row. `sunk` holds the totals that are added up
    where they are computed, over rows as well as steps.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(_with_copies(Analysis(_with_plain_products(Analysis(loop)))))
        self.sunk = {y for y in self.sums if y not in self.rows}
        self.products = [x for x in self.order if x.op.product]

    def local(self, node: Tensor) -> Dims:
        """The shape of one row of `node`: its batch axis has only that row's span."""
        return resized(node.dims, *self.rows[node]) if node in self.rows else node.dims


def kept_as(node: Tensor, dims: Dims) -> str:
    """The dtype of the memory of `node`, whose last input has `dims`: float64 for a long sum."""
    if node.op is SCATTER_ADD:
        return str(accumulator(node.dtype, sizes.product(dims[node.attrs["batch"] :])))
    if node.op is not SUM:
        return node.dtype
    last, lanes = (
        max((a for a, size in enumerate(dims) if size != 1), default=None),
        LANE_SUM // SHORT_SUM,
    )
    terms = ((dims[a] + lanes - 1) // lanes if a == last else dims[a] for a in node.attrs["axes"])
    return str(accumulator(node.dtype, sizes.product(terms)))


def _with_plain_products(known: Analysis) -> Loop:
    """Write as multiply-and-sum every product that has no shared matrix, or only a thin one."""
    loop = known.loop

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if not node.op.product:
            return walk.remake(node, inputs)
        product, weights = product_of(node), known.weights(node)
        packs = product.is_against_matrix and weights in loop.invariants and 1 not in inputs[1].dims
        adds = product.is_sum_of_outer and node in known.sums and 1 not in node.dims
        return walk.remake(node, inputs) if packs or adds else _multiplied_out(node, inputs)

    new = loop.with_results(walk.transform(loop.results, visit))
    # A total must be a sum itself to run over rows. It gets its shape back after the call.
    pairs = zip(loop.totals, new.totals, strict=True)
    return replace(
        new,
        totals=tuple(
            y.inputs[0] if old in known.sums and y.op is RESHAPE else y for old, y in pairs
        ),
    )


def _multiplied_out(node: Tensor, operands: list[Tensor]) -> Tensor:
    product, size = product_of(node), letter_sizes(node)
    letters = "".join(dict.fromkeys(product.left + product.right))

    def spread(x: Tensor, own: str) -> Tensor:
        x = transpose(x, [own.index(c) for c in letters if c in own])
        rest, first = iter(x.dims), min(map(letters.index, own))
        x = reshape(x, tuple(next(rest) if c in own else 1 for c in letters[first:]))
        return broadcast(x, tuple(size[c] for c in letters))

    terms = MULTIPLY(*map(spread, operands, product))
    if node.op.adds_steps(node) or any(size[c] != 1 for c in product.inner):
        terms = SUM(terms, axes=tuple(map(letters.index, product.inner)))
    kept = [c for c in letters if c in product.result]
    return transpose(
        reshape(terms, tuple(size[c] for c in kept)), [*map(kept.index, product.result)]
    )


def _with_copies(known: Analysis) -> Loop:
    """Copy what a product cannot read in place, and the states that `AFTER` reads."""
    loop, copies = known.loop, dict[Tensor, Tensor]()

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        for i, x in enumerate(inputs):
            if x in loop.carries:
                needed = known.phase[node] == AFTER
            else:
                elsewhere = x.op is ARGUMENT or (
                    x.inputs and kept_as(x, x.inputs[-1].dims) != x.dtype
                )
                needed = bool(node.op.product and elsewhere) and not (
                    i and known.weights(node) is not None
                )
            if needed:
                inputs[i] = copies.setdefault(x, IDENTITY(x))
        return walk.remake(node, inputs)

    return loop.with_results(walk.transform(loop.results, visit))
