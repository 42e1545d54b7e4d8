"""Put simpler primitives in place of those that an engine or a kernel does not run whole."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from odin.graph import costs, sizes, walk
from odin.graph.autodiff import backpropagate
from odin.graph.ops.arranging import concatenate, drop_axes, expand_dims, restore
from odin.graph.ops.slicing import split
from odin.graph.ops.tiling import extend
from odin.graph.passes.rewrite import Rewriter, map_loops, rule
from odin.graph.passes.simplify import simplify
from odin.graph.primitives.convolution import (
    CONV,
    CONV_INPUT,
    CONVOLUTIONS,
    INPUT,
    is_padded,
    parts,
)
from odin.graph.primitives.elementwise import ADD
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.linalg import LU, SOLVE, by_factors
from odin.graph.primitives.movement import (
    BROADCAST,
    CONCAT,
    FLIP,
    PAD,
    RESHAPE,
    TRANSPOSE,
    broadcast,
    narrow,
    reshape,
    swap,
    transpose,
)
from odin.graph.primitives.products import DOT, MATMUL
from odin.graph.primitives.scan import Loop, Results, results_of, run_loop
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

_FEW_TAPS = 32  # each is a slice, which takes time to compile


def decompose(
    outputs: Sequence[Tensor],
    convolves: Callable[[Tensor], bool] = lambda node: False,
    is_kernel: Callable[[Loop], bool] = lambda loop: False,
) -> list[Tensor]:
    """A copy of a graph, loops included, whose linear systems are all triangular.

    Outside kernels, a convolution takes a form that the target `convolves`, if it has one.
    """

    @rule(*CONVOLUTIONS)
    def convolution(node: Tensor) -> Tensor | None:
        whole = _run_whole(node, convolves)
        if whole is None:
            return _by_slices(node)
        return None if whole is node else whole

    def in_loop(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        loop = scan.attrs["loop"]
        found = [x for x in walk.with_bodies([scan]) if x.op in (SOLVE, *CONVOLUTIONS)]
        if not found:
            return results_of(walk.remake(scan, inputs))
        results = decompose(loop.results)
        on_engine = any(x.op is not SOLVE and _run_whole(x, convolves) is not None for x in found)
        if on_engine and not is_kernel(loop.with_results(simplify(results))):
            results = decompose(loop.results, convolves)
        return _with_plain_weights(loop.with_results(results), inputs, scan.attrs["length"])

    return map_loops(outputs, in_loop, Rewriter([_general_system, convolution]).visit)


@rule(SOLVE)
def _general_system(node: Tensor) -> Tensor | None:
    return by_factors(*node.inputs) if node.attrs["kind"] == "general" else None


def is_direct(node: Tensor) -> bool:
    """Whether a convolution is one product of its input's windows, with no padding to add."""
    return node.op is not CONV_INPUT and node.attrs["groups"] == 1 and not is_padded(node)


def _run_whole(node: Tensor, convolves: Callable[[Tensor], bool]) -> Tensor | None:
    """The value of a convolution, by one that the target `convolves`; None if there is none."""
    if convolves(node):
        return node
    whole, value = _padding_apart(node)
    if convolves(whole):
        return value
    forward = _input_gradient_as_convolution(node) if node.op is CONV_INPUT else None
    return None if forward is None else _run_whole(forward, convolves)


def _input_gradient_as_convolution(node: Tensor) -> Tensor | None:
    """With no stride, it is the convolution of the cotangent with the filters reversed."""
    (filters, cotangent), attrs = node.inputs, node.attrs
    spans = [(n - 1) * d for n, d in zip(filters.dims, attrs["dilation"], strict=False)]
    before, after = (
        tuple(span - n for span, n in zip(spans, attrs[side], strict=True))
        for side in ("before", "after")
    )
    fits = all(map(sizes.is_nonnegative, before + after))
    if attrs["groups"] > 1 or max(attrs["strides"]) > 1 or not fits:
        return None
    for axis in range(len(spans)):
        filters = FLIP(filters, axis=axis)
    return CONV(cotangent, swap(filters, -1, -2), **attrs | {"before": before, "after": after})


def _padding_apart(node: Tensor) -> tuple[Tensor, Tensor]:
    """The same convolution with no padding of its own, and the value of `node` from that one."""
    x, rank = parts(node)[INPUT], len(node.attrs["dims"])
    axes = range(x.ndim - rank - 1, x.ndim - 1)
    margins = list(zip(axes, node.attrs["before"], node.attrs["after"], strict=True))
    attrs = node.attrs | {"before": (0,) * rank, "after": (0,) * rank}
    if node.op is not CONV_INPUT:
        for axis, before, after in margins:
            x = extend(x, axis, before, after, (0, 0))
        whole = node.op(x, node.inputs[1], **attrs)
        return whole, whole
    space = tuple(before + x.dims[axis] + after for axis, before, after in margins)
    value = whole = CONV_INPUT(*node.inputs, **attrs | {"dims": space})
    for axis, before, _ in margins:
        value = narrow(value, axis, before, x.dims[axis])
    return whole, value


def _with_plain_weights(loop: Loop, inputs: Sequence[Tensor], length: Dim) -> Results[Tensor]:
    """Run `loop`, but arrange its weights before it, and the sums of their gradients after it.

    A kernel packs only the weights that are arguments, and defers only totals that are products.
    """
    given, order = dict(zip(loop.arguments, inputs, strict=True)), walk.body(loop)
    outside = {x: given[x] for x in loop.invariants}
    lifted: dict[Tensor, Tensor] = {}
    for node in order:
        arranges = node.op is LU or (node.op.view and node.op is not BROADCAST)
        if arranges and node.inputs[0] in outside:
            outside[node] = walk.remake(node, [outside[node.inputs[0]]])
            lifted[node] = argument(node.dims, node.dtype)
    # These are linear, so they can as well be applied to the sums.
    others = {x for x in order if x.op not in (RESHAPE, TRANSPOSE, ADD, CONCAT, PAD)}
    terms = tuple(x for x in walk.toposort(loop.totals, others) if x in others)
    new = replace(loop, invariants=(*loop.invariants, *lifted.values()), totals=terms)
    new = new.with_results(walk.transform(new.results, known=dict(lifted)))
    finals, stacks, sums = run_loop(new, [*inputs, *(outside[x] for x in lifted)], length)
    totals = walk.transform(loop.totals, known=dict(zip(terms, sums, strict=True)))
    return Results(finals, stacks, totals)


def _by_slices(node: Tensor) -> Tensor:
    """A convolution as slices and products, or an adjoint as the gradient of that form."""
    unknown = argument(node.dims, node.dtype)
    x, w, y = (unknown if part is node else part for part in parts(node))
    # The gradient of each slice is a whole padded array, so that by the input has few.
    at_once = x is not unknown and sizes.estimate(w.dims[:-2]) <= _FEW_TAPS
    result = _convolved(x, w, y.dims, node.attrs, at_once)
    if node.op is CONV:
        return result
    (adjoint,) = backpropagate([(result, y)], [unknown])
    assert adjoint is not None
    return adjoint


def _convolved(x: Tensor, w: Tensor, dims: Dims, attrs: Mapping[str, Any], at_once: bool) -> Tensor:
    """Patches are copied `at_once`, or axis by axis, which takes more memory and less code."""
    (*size, each, out), groups = w.dims, attrs["groups"]
    rank, rows, cells = len(size), x.ndim - len(size) - 1, sizes.product(size)

    def padded(x: Tensor, i: int) -> Tensor:
        return extend(x, rows + i, attrs["before"][i], attrs["after"][i], (0, 0))

    def taps(x: Tensor, i: int) -> list[Tensor]:
        """For each cell of the window along spatial axis `i`, what it sees at every output."""
        starts = range(0, w.shape[i] * attrs["dilation"][i], attrs["dilation"][i])
        return [narrow(x, rows + i, at, dims[rows + i], attrs["strides"][i]) for at in starts]

    def all_taps(x: Tensor) -> list[Tensor]:
        seen = [functools.reduce(padded, range(rank), x)]
        for i in range(rank):
            seen = [tap for part in seen for tap in taps(part, i)]
        return seen

    def patches(x: Tensor) -> Tensor:
        if at_once:
            return concatenate(all_taps(x), -1)
        # From the last axis back, so that the channels end up in the order of the filters' cells.
        for i in reversed(range(rank)):
            x = concatenate(taps(padded(x, i), i), -1)
        return x

    if groups == 1:
        return DOT(patches(x), reshape(w, (cells * each, out)))
    made = sizes.floordiv(out, groups)
    if each == 1:  # depthwise: a product would have nothing to add up
        seen = all_taps(x)
        weights = split(reshape(w, (cells, groups, made)), cells)
        if made == 1:
            terms = [a * drop_axes(b, [0, 2]) for a, b in zip(seen, weights, strict=True)]
        else:
            terms = [expand_dims(a, -1) * b for a, b in zip(seen, weights, strict=True)]
        return reshape(functools.reduce(ADD, terms), dims)
    # A product for each group is quicker, since its weights can be packed. It takes more nodes.
    if groups * (sizes.estimate((cells,)) + 4) <= costs.SPARE_NODES:
        pairs = zip(split(x, groups, -1), split(w, groups, -1), strict=True)
        return concatenate(
            [DOT(patches(a), reshape(b, (cells * each, made))) for a, b in pairs], -1
        )
    # One batch of products, over rows and groups. Rows keep their own axes, for loops to follow.
    lead, places = dims[:rows], sizes.product(dims[rows:-1])
    order = [*range(rows), rows + 2, rows, rows + 1, rows + 3]
    left = transpose(reshape(patches(x), (*lead, places, cells, groups, each)), order)
    right = transpose(reshape(w, (cells * each, groups, made)), [1, 0, 2])
    left = reshape(left, (*lead, groups, places, cells * each))
    product = MATMUL(left, broadcast(right, lead + right.dims))
    return reshape(restore(product, [*range(rows), rows + 1, rows, rows + 2]), dims)
