"""Rewrite the body of a loop into what a kernel runs, and analyse it."""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace

from odin.graph import costs, sizes, walk
from odin.graph.long_sums import LANE_SUM, SHORT_SUM, accumulator
from odin.graph.loops.analysis import AFTER, STEP, Analysis
from odin.graph.loops.heads import Heads, heads_of
from odin.graph.passes.tiny_steps import multiplied_out
from odin.graph.primitives.definition import resized
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.primitives.indexing import SCATTER_ADD
from odin.graph.primitives.leaves import ARGUMENT, argument
from odin.graph.primitives.movement import RESHAPE
from odin.graph.primitives.products import product_of
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import RESULT, SCAN, Loop
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor
from odin.native.loop.in_place import in_place
from odin.native.loop.interleaving import interleaved
from odin.native.loop.overlap_adding import overlap_added
from odin.native.lower.row_products import is_tiled

SizeOf = Callable[[Dim], int]


class Body(Analysis):
    """A loop in which each product has packed weights, is in `shared_totals`, or is a row's own.

    Attributes:
        rows: as the outermost loop has them. If it is empty, the whole loop counts as one row.
        heads: as the outermost loop has them. Each head of each row then counts as a row.
        has_caches: whether it is for a processor with caches and many vector registers.
        shared_totals: those that are added up where they are computed, over rows and steps.
        inner: the body of each loop in the step.
        has_products: here or in an inner loop. The rows of a block then go through time together.
    """

    def __init__(
        self,
        loop: Loop,
        outer: "Body | None" = None,
        passed: Container[Tensor] = (),
        has_caches: bool = False,
    ) -> None:
        loop = loop if outer else _rewritten(loop, loop.invariants, loop.totals)
        super().__init__(loop.with_results(overlap_added(loop.results)) if has_caches else loop)
        self.rows = outer.rows if outer else super().rows
        self.has_caches: bool = outer.has_caches if outer else has_caches
        self.heads: Heads | None = outer.heads if outer else None
        if has_caches and not any(map(is_shared_product, walk.with_bodies(self.order))):
            self.heads = heads_of(self)
        self.shared_totals = {
            y for y in self.sums if y not in self.rows and (not outer or y in passed)
        }
        self.products = [x for x in self.order if is_shared_product(x)]
        self.inner = {
            x: Body(x.attrs["loop"], self, _results_in(x, self.shared_totals))
            for x in self.order
            if x.op is SCAN
        }
        inner_products = any(x.has_products for x in self.inner.values())
        self.has_products: bool = bool(self.products) or inner_products
        if not self.products:
            self.phase = dict.fromkeys(self.order, STEP)

    def local(self, node: Tensor) -> Dims:
        """The shape of one row of `node`: its batch axis has only that row's span."""
        dims = node.dims
        for place in self.rows.get(node), self.heads and self.heads.places.get(node):
            dims = resized(dims, place.axis, place.inner) if place else dims
        return dims

    @property
    def heads_a_row(self) -> int:
        """The number of `heads`, or 1."""
        return self.heads.number if self.heads else 1

    def batch(self, size_of: SizeOf) -> int:
        """The number of rows in a call."""
        extents = {(size_of(x.dims[at.axis]), size_of(at.inner)) for x, at in self.rows.items()}
        batch = next((extent for extent, span in extents if span == 1), 1)
        if any(extent != batch * span for extent, span in extents):
            name = self.loop.name
            raise ValueError(f"the values of loop {name!r} differ in their number of rows")
        return batch * self.heads_a_row

    def vector_work(self, lanes: int) -> float:
        """About how many vectors of `lanes` the step of a row takes. A partial one is slow."""
        work = sum(x.vector_work(lanes) for x in self.inner.values())
        for node in self.order:
            if not node.op.view and (node.op is not ARGUMENT or "plain" in self.uses(node)):
                *leading, last = [n for n in self.local(node) if n != 1] or [1]
                whole, rest = divmod(last if isinstance(last, int) else LANE_SUM, lanes)
                work += sizes.estimate(tuple(leading)) * (whole + (rest > 0) * costs.PARTIAL_VECTOR)
        return work

    def uses(self, x: Tensor) -> set[str]:
        """Whether the argument `x` is needed "packed", "plain", or both."""
        found = {"plain"} if x in self.loop.carries or x in self.loop.results else set()
        for node in self.readers[x]:
            if node.op is SCAN:
                pairs = zip(node.inputs, self.inner[node].loop.arguments, strict=True)
                found.update(*(self.inner[node].uses(y) for given, y in pairs if given is x))
            else:
                found.add("packed" if node.op.product and self.weights(node) is x else "plain")
        return found


def result_shapes(loop: Loop, size_of: SizeOf, length: int) -> list[tuple[int, ...]]:
    """The shape of each result of `loop`, in a call of `length` steps."""
    finals, stacks, totals = loop.named_results(tuple(map(size_of, y.dims)) for y in loop.results)
    return [*finals, *((length, *shape) for shape in stacks), *totals]


def is_shared_product(node: Tensor) -> bool:
    """Whether `node` is a product that works on all rows at once."""
    return bool(node.op.product) and (node.op.adds_steps(node) or node.op.weights(node) is not None)


def _results_in(scan: Tensor, nodes: Iterable[Tensor]) -> list[Tensor]:
    """The results in the body of `scan` that are among `nodes` outside it."""
    results = scan.attrs["loop"].results
    return [results[y.attrs["index"]] for y in nodes if y.op is RESULT and y.inputs[0] is scan]


def _rewritten(loop: Loop, packable: Container[Tensor], shared: Container[Tensor]) -> Loop:
    """The loop for a kernel, which can pack the arguments `packable` and share `shared` totals."""
    sparse = in_place(loop.with_results(interleaved(loop.results)))
    shared = [new for old, new in zip(loop.totals, sparse.totals, strict=True) if old in shared]
    loop = _with_plain_products(Analysis(sparse), packable, shared)
    return _with_copies(Analysis(loop))


def kept_as(node: Tensor, dims: Dims) -> str:
    """The dtype of the memory of `node`, whose last input has `dims`: float64 for a long sum."""
    if node.op is SCATTER_ADD:
        return str(accumulator(node.dtype, sizes.product(dims[node.attrs["batch"] :])))
    if node.op is not SUM:
        return node.dtype
    last = max((a for a, size in enumerate(dims) if size != 1), default=None)
    lanes = LANE_SUM // SHORT_SUM
    terms = ((dims[a] + lanes - 1) // lanes if a == last else dims[a] for a in node.attrs["axes"])
    return str(accumulator(node.dtype, sizes.product(terms)))


def _with_plain_products(
    known: Analysis, packable: Container[Tensor], shared: Container[Tensor]
) -> Loop:
    """Write as multiply-and-sum every product that is thin, or has no matrix to speak of."""
    loop, sums = known.loop, [y for y in known.sums if y in shared]

    def inner_loop(scan: Tensor, inputs: list[Tensor]) -> Tensor:
        inner = scan.attrs["loop"]
        # New arguments, since two loops may share a body, and each node is to have one place.
        fresh = {x: argument(x.dims, x.dtype) for x in inner.arguments}
        own = walk.map_body(inner, lambda nodes: walk.transform(nodes, known=fresh))
        weights = [y for x, y in zip(scan.inputs, own.arguments, strict=True) if x in packable]
        own = _rewritten(
            own, set(weights) & set(own.invariants), [fresh[y] for y in _results_in(scan, sums)]
        )
        return SCAN(*inputs, **scan.attrs | {"loop": own})

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is SCAN:
            return inner_loop(node, inputs)
        if not node.op.product:
            return walk.remake(node, inputs)
        product, weights = product_of(node), known.weights(node)
        packs = product.is_against_matrix and weights in packable and 1 not in inputs[1].dims
        adds = product.is_sum_of_outer and node in sums and 1 not in node.dims
        return (
            walk.remake(node, inputs)
            if packs or adds or is_tiled(node)
            else multiplied_out(node, inputs)
        )

    new = loop.with_results(walk.transform(loop.results, visit))
    # A total must be a sum itself to run over rows. It gets its shape back after the call.
    pairs = zip(loop.totals, new.totals, strict=True)
    return replace(
        new, totals=tuple(y.inputs[0] if old in sums and y.op is RESHAPE else y for old, y in pairs)
    )


def _with_copies(known: Analysis) -> Loop:
    """Copy what a product or an inner loop cannot read in place, and states that `AFTER` reads."""
    loop, copies = known.loop, dict[Tensor, Tensor]()

    def needs_copy(node: Tensor, i: int, x: Tensor) -> bool:
        if x in loop.carries:
            return known.phase[node] == AFTER
        if node.op is SCAN:
            return not x.inputs and x.op is not ARGUMENT
        if not is_shared_product(node) or (i and known.weights(node) is not None):
            return False
        return x.op in (ARGUMENT, RESULT) or (
            bool(x.inputs) and kept_as(x, x.inputs[-1].dims) != x.dtype
        )

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        new = [
            copies.setdefault(x, IDENTITY(x)) if needs_copy(node, i, x) else x
            for i, x in enumerate(inputs)
        ]
        return walk.remake(node, new)

    return loop.with_results(walk.transform(loop.results, visit))
