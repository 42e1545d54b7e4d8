"""One form for each product of a step with its weights: `DOT(data, weights)`.

A kernel packs such weights, and computes the product for many steps at once if it can. Users also
write `(W @ x.T).T`, an `einsum`, `sum(W * x[:, None], -1)`, or one product for many heads.
"""

import itertools
import string
from collections.abc import Sequence
from typing import NamedTuple

from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.loops.tracing import mask_applied_by
from odin.graph.passes import algebra
from odin.graph.passes.rewrite import Rule, rewrite, rule
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.elementwise import ADD, CHECK, IDENTITY, MULTIPLY, require
from odin.graph.primitives.movement import (
    BROADCAST,
    CONCAT,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    narrow,
    reshape,
    transpose,
)
from odin.graph.primitives.products import DOT, MATMUL, product_of
from odin.graph.primitives.reductions import MAX, SUM
from odin.graph.primitives.scan import Loop
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

# With more heads, or smaller matrices, one batch of products is quicker than one for each head.
_MOST_HEADS, _LEAST_SIDE = 16, 8


def normal_products(loop: Loop) -> list[Tensor]:
    """The results of `loop`, with its products in their one form."""
    varying = walk.Dependents(loop.carries + loop.sequences)
    rules = [_weights_on_the_right(varying), _transpose_last(varying)]
    rules += [*algebra.TRANSPOSES, _transpose_of_ones]
    return split_products(loop.with_results(rewrite(loop.results, rules)))


class _Operand(NamedTuple):
    """A tensor with a letter for each of its `axes` whose size is not 1, in their order."""

    x: Tensor
    axes: dict[str, int]
    requirements: tuple[Requirement, ...] = ()

    def size(self, letter: str) -> Dim:
        return self.x.dims[self.axes[letter]]

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with one axis for each group of letters."""
        order = [self.axes[letter] for group in groups for letter in group]
        x = transpose(self.x, _with_others_in_place(order, self.x.ndim))
        return reshape(x, tuple(sizes.product(map(self.size, group)) for group in groups))


def _with_others_in_place(order: Sequence[int], ndim: int) -> list[int]:
    """An order of `ndim` axes that has some of them in `order`, and moves none of the others."""
    moved = iter(order)
    return [next(moved) if axis in order else axis for axis in range(ndim)]


def _operand(x: Tensor, letters: str) -> _Operand:
    """`x`, whose axes have `letters`, from before it was transposed, broadcast or labelled."""
    axes = {letter: axis for axis, letter in enumerate(letters) if x.dims[axis] != 1}
    requirements: tuple[Requirement, ...] = ()
    while x.op in (TRANSPOSE, BROADCAST, RESHAPE) or _only_labels(x):
        (source,) = x.inputs
        assert x.op.ties is not None
        (ties,) = x.op.ties(x)
        named = {axis: letter for letter, axis in axes.items()}
        real = [axis for axis, size in enumerate(source.dims) if size != 1]
        if any(ties[axis] not in named for axis in real):
            break
        axes = {named[ties[axis] or 0]: axis for axis in real}
        x, requirements = source, requirements + x.requirements
    return _Operand(x, axes, requirements)


def _only_labels(x: Tensor) -> bool:
    return x.op is IDENTITY and x.attrs.keys() <= {"requirements"}


def _as_einsum(node: Tensor) -> tuple[_Operand, _Operand, list[str | None]] | None:
    """The two operands of a sum of products, and the letter of each axis of its result."""
    if node.op.product:
        left, right, result = product_of(node)
        return _operand(node.inputs[0], left), _operand(node.inputs[1], right), list(result)
    (terms,), letters = node.inputs, string.ascii_letters[: node.ndim]
    if terms.op is not MULTIPLY or node.dtype not in FLOATS:
        return None
    a, b = (_operand(x, letters) for x in terms.inputs)
    kept = [None if axis in node.attrs["axes"] else c for axis, c in enumerate(letters)]
    return a._replace(requirements=a.requirements + terms.requirements), b, kept


def _weights_on_the_right(varying: walk.Dependents) -> Rule:
    @rule(DOT, MATMUL, SUM)
    def replacement(node: Tensor) -> Tensor | None:
        if node.op is DOT and node.inputs[1] not in varying:
            return None
        if (found := _as_einsum(node)) is None:
            return None
        data, weights, result = found
        if weights.x in varying:
            data, weights = weights, data
        if weights.x in varying or data.x not in varying or None in weights.x.shape:
            return None
        last_letter = next(reversed(data.axes), None)
        if node.op is MATMUL and last_letter in result:
            return None  # to transpose each matrix of the data would cost more than is gained
        if (product := _against(data, weights, result, node.op is DOT)) is None:
            return None
        letters = [c for c in result if c in product.axes]
        if sizes.product(map(product.size, letters)) != sizes.product(node.dims):
            return None  # the result repeats along an axis, or has other names for its sizes
        stated = (*data.requirements, *weights.requirements, *node.requirements)
        return require(reshape(product.grouped(*letters), node.dims), *stated)

    return replacement


def _against(
    data: _Operand, weights: _Operand, result: Sequence[str | None], at_any_size: bool
) -> _Operand | None:
    """The product of `data` with `weights`, as one `DOT` for each head, if that is quicker."""
    inner = [c for c in data.axes if c not in result]
    heads = [c for c in data.axes if c in result and c in weights.axes]
    columns = [c for c in weights.axes if c not in data.axes]
    if not set(inner) <= set(weights.axes) or not set(columns) <= set(result) or len(heads) > 1:
        return None
    if any(data.size(c) != weights.size(c) for c in inner + heads):
        return None
    matrices = weights.grouped(heads, inner, columns)
    count, *sides = (size or 0 for size in matrices.shape)  # all are fixed
    if count > _MOST_HEADS or not (at_any_size or min(sides) >= _LEAST_SIDE):
        return None
    if heads and data.axes[heads[0]] == 0:
        return None  # these may be a matrix for each row of the batch
    rows = [c for c in data.axes if c in result]
    # The first axis stays, even if its size is 1: it may be the batch, which loops follow.
    first: list[list[str]] = [[]] if 0 not in data.axes.values() else []
    x = data.grouped(*first, *rows, inner)
    axis = len(first) + rows.index(heads[0]) if heads else None
    parts = [
        DOT(
            x if axis is None else narrow(x, axis, head, 1),
            reshape(narrow(matrices, 0, head, 1), tuple(sides)),
        )
        for head in range(count)
    ]
    joined = parts[0] if axis is None else CONCAT(*parts, axis=axis)
    y = reshape(joined, (*joined.dims[:-1], *map(weights.size, columns)))
    return _Operand(y, {c: axis for axis, c in enumerate(rows + columns, len(first))})


def _transpose_last(varying: walk.Dependents) -> Rule:
    """Move each transpose past the work that reads it, so that transposes meet and cancel."""

    @rule(SLICE, CONCAT, SUM, MAX, where=lambda op: op.elementwise and op is not CHECK)
    def replacement(node: Tensor) -> Tensor | None:
        full = [x for x in node.inputs if x in varying and x.op is not BROADCAST]
        orders = {x.attrs["order"] for x in full if x.op is TRANSPOSE}
        if len(orders) != 1 or any(x.op is not TRANSPOSE for x in full):
            return None
        if mask_applied_by(node) is not None or (node.op is IDENTITY and not _only_labels(node)):
            return None  # the pass `guard` looks for these
        (order,), attrs = orders, dict(node.attrs)
        if "axis" in attrs:
            attrs["axis"] = order[attrs["axis"]]
        if "axes" in attrs:
            attrs["axes"] = tuple(sorted(order[axis] for axis in attrs["axes"]))
        back = [order.index(axis) for axis in range(node.ndim)]
        inputs = [x.inputs[0] if x in full else transpose(x, back) for x in node.inputs]
        return TRANSPOSE(node.op(*inputs, **attrs), order=order)

    return replacement


@rule(TRANSPOSE)
def _transpose_of_ones(node: Tensor) -> Tensor | None:
    """To move only axes of size 1 is to reshape."""
    moved = [axis for axis, size in zip(node.attrs["order"], node.dims, strict=True) if size != 1]
    return reshape(node.inputs[0], node.dims) if moved == sorted(moved) else None


def split_products(loop: Loop) -> list[Tensor]:
    """The results of `loop`, with `x @ W[:n] + h @ W[n:]` for `concatenate([x, h]) @ W`.

    The first half needs no state, so it can leave the step. The same goes for a convolution.
    """
    stateful = walk.Dependents(loop.carries)
    varying = walk.Dependents(loop.carries + loop.sequences)

    @rule(DOT, CONV)
    def replacement(node: Tensor) -> Tensor | None:
        (joined, weights), stated = node.inputs, list[Requirement]()
        while _only_labels(joined):
            joined, stated = joined.inputs[0], [*joined.requirements, *stated]
        if joined.op is not CONCAT or joined.attrs["axis"] != joined.ndim - 1:
            return None
        groups = [list(xs) for _, xs in itertools.groupby(joined.inputs, stateful.__contains__)]
        if len(groups) == 1 or weights in varying or node.attrs.get("groups", 1) > 1:
            return None
        if joined.dims[-1] != weights.dims[-2]:  # the product must stay, to compare the sizes
            return None
        if node.op is CONV:  # its result has the spatial sizes of its attributes, not of each part
            stated = [*joined.requirements, *stated]
        total = None
        start: Dim = 0
        for group in groups:
            part = CONCAT(*group, **joined.attrs) if len(group) > 1 else group[0]
            own = narrow(weights, weights.ndim - 2, start, part.dims[-1])
            product = node.op(require(part, *stated), own, **node.attrs)
            total = product if total is None else ADD(total, product)
            start = start + part.dims[-1]
        assert total is not None
        return total if total.shape == node.shape else None

    return rewrite(loop.results, [replacement])
