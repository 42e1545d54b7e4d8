"""One form for each product of a step: an `einsum`, `(W @ x.T).T`, `sum(W * x[:, None], -1)`.

With weights it is `DOT(data, weights)`: a kernel packs those, and computes the product for many
steps at once if it can. With a row's own matrix it is a `MATMUL` of that matrix as it lies in
memory. An outer product is a `MULTIPLY` of broadcasts.
"""

import itertools
import string
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from odin.graph import costs, sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.loops.rows import row_axes
from odin.graph.loops.tracing import mask_applied_by
from odin.graph.ops.coerce import broadcast_dims
from odin.graph.passes.algebra import is_scalar
from odin.graph.passes.prune import needed_part
from odin.graph.passes.rewrite import Rule, rewrite, rule
from odin.graph.passes.transposes import transposes_last, with_others_in_place
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.elementwise import ADD, EXP, MAXIMUM, MULTIPLY, SIGMOID, SUBTRACT
from odin.graph.primitives.movement import (
    BROADCAST,
    CONCAT,
    RESHAPE,
    TRANSPOSE,
    broadcast,
    narrow,
    offsets,
    reshape,
    transpose,
    unbroadcast,
)
from odin.graph.primitives.products import DOT, MATMUL, letter_sizes, product_of
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import Loop
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


class _Heads(Enum):
    """The forms of a product in which each head has its own weights."""

    TOGETHER = auto()  # a `MATMUL` with the heads for its batch, which an engine runs as one op
    PACKED = auto()  # a `DOT` for each head
    BY_ROWS = auto()  # a `MATMUL` for which the weights repeat along the rows


def normal_products(loop: Loop, heads: _Heads = _Heads.TOGETHER) -> list[Tensor]:
    """The results of `loop`, with its products in their one form, unless that hides its rows."""
    varying = walk.Dependents(loop.carries + loop.sequences)
    rules = [_one_form(varying, heads), *transposes_last(varying), _small_factors_first]
    new = loop.with_results(rewrite(loop.results, rules))
    new = new.with_results(_joined_products(new.with_results(split_products(new)), varying))
    return list((loop if _loses_masked_rows(new) and not _loses_masked_rows(loop) else new).results)


def _loses_masked_rows(loop: Loop) -> bool:
    """Whether the rows that a mask selects cannot be followed, as the pass `guard` must."""
    masked = [y for y in loop.nexts if mask_applied_by(y) is not None and y.dims[0] != 1]
    return bool(masked) and row_axes(loop, masked) is None


def heads_for_kernels(loop: Loop) -> list[Tensor]:
    """The results of `loop`, with a product for each head if the step can have that many."""
    order, varying = walk.body(loop), walk.Dependents(loop.carries + loop.sequences)
    if all(x in varying for node in order if node.op is MATMUL for x in node.inputs):
        return list(loop.results)
    packed = normal_products(loop, _Heads.PACKED)
    if len(walk.toposort(packed)) - len(order) <= costs.SPARE_NODES:
        return packed
    return normal_products(loop, _Heads.BY_ROWS)


class _Operand(NamedTuple):
    """A tensor with a letter for each of its `axes` whose size is not 1, in their order."""

    x: Tensor
    axes: dict[str, int]

    def size(self, letter: str) -> Dim:
        return self.x.dims[self.axes[letter]] if letter in self.axes else 1

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with one axis for each group of letters. Those that it lacks have size 1."""
        order = [self.axes[letter] for group in groups for letter in group if letter in self.axes]
        x = transpose(self.x, with_others_in_place(order, self.x.ndim))
        return reshape(x, tuple(sizes.product(map(self.size, group)) for group in groups))

    def spread(self, letters: Sequence[str], size: Mapping[str, Dim]) -> Tensor:
        """The tensor with an axis for each of `letters`, along which it repeats if it lacks it."""
        dims = tuple(self.size(c) if c in self.axes else size.get(c, 1) for c in letters)
        return broadcast(self.grouped(*letters), dims)


def _operand(x: Tensor, letters: str) -> _Operand:
    """`x`, whose axes have `letters`, from before it was transposed or broadcast."""
    axes = {letter: axis for axis, letter in enumerate(letters) if x.dims[axis] != 1}
    while x.op in (TRANSPOSE, BROADCAST, RESHAPE):
        (source,) = x.inputs
        assert x.op.ties is not None
        (ties,) = x.op.ties(x)
        named = {axis: letter for letter, axis in axes.items()}
        real = [axis for axis, size in enumerate(source.dims) if size != 1]
        if any(ties[axis] not in named for axis in real):
            break
        axes = {named[ties[axis] or 0]: axis for axis in real}
        x = source
    return _Operand(x, axes)


def _as_einsum(node: Tensor) -> tuple[_Operand, _Operand, list[str]] | None:
    """The two operands of a sum of products, and the letter of each axis of its result.

    That is "" for an axis of size 1. Each other letter is in two of the three, or in all.
    """
    if node.op.product:
        left, right, letters = product_of(node)
        a, b = _operand(node.inputs[0], left), _operand(node.inputs[1], right)
        terms = {c for c, n in letter_sizes(node).items() if n != 1}
    elif node.inputs[0].op is MULTIPLY and node.dtype in FLOATS:
        letters = string.ascii_letters[: node.ndim]
        a, b = (_operand(x, letters) for x in node.inputs[0].inputs)
        terms = {c for c, n in zip(letters, node.inputs[0].dims, strict=True) if n != 1}
    else:
        return None
    result = ["" if size == 1 else c for c, size in zip(letters, node.dims, strict=True)]
    is_plain = terms == {*a.axes, *b.axes} and a.axes.keys() ^ b.axes.keys() <= set(result)
    return (a, b, result) if is_plain else None


def _one_form(varying: walk.Dependents, heads: _Heads) -> Rule:
    @rule(DOT, MATMUL, SUM)
    def replacement(node: Tensor) -> Tensor | None:
        if node.op is DOT and node.inputs[1] not in varying:
            return None
        if node not in varying or (found := _as_einsum(node)) is None:
            return None
        a, b, result = found
        data, weights = (a, b) if a.x in varying else (b, a)
        product = None
        if weights.x not in varying and None not in weights.x.shape:
            if node.op is SUM and weights.axes.keys() <= data.axes.keys():
                return None  # weights that scale the terms of a sum are no matrix
            product = _against(data, weights, result, node, heads)
        if product is None and node.op is not DOT:
            product = _between(a, b, result, node)
        y = node if product is None else product.grouped(*result)
        return y if y is not node and y.shape == node.shape else None

    return replacement


def _against(
    data: _Operand, weights: _Operand, result: Sequence[str], node: Tensor, form: _Heads
) -> _Operand | None:
    """The product of `data` with `weights`, as a `DOT` or in the `form` for heads."""
    inner = [c for c in data.axes if c not in result]
    heads = [c for c in data.axes if c in result and c in weights.axes]
    rows = [c for c in data.axes if c in result]
    columns = [c for c in weights.axes if c not in data.axes]
    if len(heads) > 1 or any(data.size(c) != weights.size(c) for c in inner + heads):
        return None
    if node.op is not DOT and not (inner and columns):
        return None
    if node.op is not DOT and len(rows) > 1 and [*data.axes][-1] in rows:
        return None  # to transpose each matrix of the data would cost more than is gained
    if heads and (form is _Heads.TOGETHER or data.axes[heads[0]] == 0):
        return None  # on the first axis, they may be the rows of the batch
    # The first axis stays, even if its size is 1: it may be the batch, which loops follow.
    first = [""] if 0 not in data.axes.values() else []
    x, matrices = data.grouped(*first, *rows, inner), weights.grouped(heads, inner, columns)
    count, *sides = (size or 0 for size in matrices.shape)  # all are fixed
    axis = len(first) + rows.index(heads[0]) if heads else 0
    if not heads:
        y = DOT(x, reshape(matrices, tuple(sides)))
    elif form is _Heads.PACKED and 0 < count <= costs.SPARE_NODES:
        each = (reshape(narrow(matrices, 0, head, 1), tuple(sides)) for head in range(count))
        y = CONCAT(*(DOT(narrow(x, axis, i, 1), own) for i, own in enumerate(each)), axis=axis)
    elif node.op is MATMUL and node.dims[-2] == 1:  # it has the form below
        return _Operand(node, {c: axis for axis, c in enumerate(result) if c})
    else:
        matrices = weights.grouped(*(c if c in heads else "" for c in rows), inner, columns)
        vectors = data.grouped(*first, *rows, "", inner)
        y = MATMUL(vectors, broadcast(matrices, (*x.dims[:-1], *sides)))
    y = reshape(y, (*x.dims[:-1], *map(weights.size, columns)))
    return _Operand(y, {c: axis for axis, c in enumerate(rows + columns, len(first))})


def _between(a: _Operand, b: _Operand, result: Sequence[str], node: Tensor) -> _Operand | None:
    """A batch of products of matrices or vectors. None if `node` has that form already."""
    larger, smaller = sorted((a, b), key=lambda x: -len(x.axes))
    size = {c: x.size(c) for x in (smaller, larger) for c in x.axes}
    first = [""] if 0 not in larger.axes.values() else []
    inner = [c for c in larger.axes if c not in result]
    if not inner or a.axes.keys() == b.axes.keys():  # an outer product, or one of two vectors
        letters = [*first, *larger.axes] if inner else result
        terms = MULTIPLY(a.spread(letters, size), b.spread(letters, size))
        y = SUM(terms, axes=tuple(map(letters.index, inner))) if inner else terms
        kept = {c: axis for axis, c in enumerate(letters) if c and c in result}
        return _Operand(y, kept) if node.op is MATMUL else None

    def side(x: _Operand, other: _Operand) -> tuple[int, str]:
        """1 if `x` lies in memory as a right operand does, -1 as a left one; and its own letter."""
        own = [c for c in x.axes if c not in other.axes]
        return (0, "") if not own else (1 if x.axes[own[-1]] > x.axes[inner[-1]] else -1, own[-1])

    left, right = (b, a) if side(a, b)[0] > side(b, a)[0] else (a, b)
    (_, row), (_, column) = side(left, right), side(right, left)
    batch = [c for c in larger.axes | smaller.axes if c not in (*inner, row, column)]
    leading = [*first, *batch]
    letters = [*leading, row, column]
    written = [*filter(None, result[:-2]), *result[-2:]]
    is_done = node.op is MATMUL and left is a and written == [*batch, row, column]
    if is_done or len(inner) > 1 or not leading:
        return None
    y = MATMUL(
        left.spread([*leading, row, *inner], size), right.spread([*leading, *inner, column], size)
    )
    return _Operand(y, {c: axis for axis, c in enumerate(letters) if c})


@rule(MULTIPLY)
def _small_factors_first(node: Tensor) -> Tensor | None:
    """`c * outer(a, b)` is `outer(c * a, b)`, if `c * a` is the smaller and cannot overflow."""
    outer, scale = node.inputs
    if outer.op is BROADCAST:
        outer, scale = scale, outer
    if outer.op is not MULTIPLY or any(x.op is not BROADCAST for x in (scale, *outer.inputs)):
        return None
    for a, b in outer.inputs, outer.inputs[::-1]:
        sources = unbroadcast(a), unbroadcast(scale)
        dims = broadcast_dims(node.op.name, *(x.dims for x in sources))
        if sizes.estimate(dims) < sizes.estimate(node.dims) and _is_fraction(scale):
            return MULTIPLY(broadcast(MULTIPLY(*(broadcast(x, dims) for x in sources)), a.dims), b)
    return None


def _is_fraction(x: Tensor) -> bool:
    """Whether `x` is seen to lie between 0 and 1, as `exp(a - maximum(a, b))` does."""
    while x.op.view:
        (x,) = x.inputs
    if x.op is EXP and x.inputs[0].op is SUBTRACT:
        power, bound = x.inputs[0].inputs
        return bound.op is MAXIMUM and power in bound.inputs
    return x.op is SIGMOID or (is_scalar(x) and 0 <= x.attrs["value"] <= 1)


def _joined_products(loop: Loop, varying: walk.Dependents) -> list[Tensor]:
    """The results of `loop`, with one product for small weights that have the same data.

    Only those that the same results need are joined, so that none runs earlier or more often.
    """
    alike: dict[Hashable, list[Tensor]] = defaultdict(list)
    for x in walk.body(loop):
        if x.op in (DOT, MATMUL) and x.inputs[1] not in varying:
            data, weights = x.inputs
            if weights.op is not BROADCAST and costs.is_worth_joining(weights.shape):
                alike[x.op, _view_key(data)].append(x)
    if all(len(products) == 1 for products in alike.values()):
        return list(loop.results)
    needs = [set(walk.toposort(needed_part(loop, [i]).results)) for i in range(len(loop.results))]
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for key, products in alike.items():
        for x in products:
            groups[key, *(x in nodes for nodes in needs)].append(x)
    group_of = {x: group for group in groups.values() if len(group) > 1 for x in group}
    parts: dict[Tensor, Tensor] = {}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node in group_of and node not in parts:
            weights = CONCAT(*(x.inputs[1] for x in group_of[node]), axis=inputs[1].ndim - 1)
            whole = node.op(inputs[0], weights)
            for x, start in zip(group_of[node], offsets(weights), strict=True):
                parts[x] = narrow(whole, x.ndim - 1, start, x.dims[-1])
        return parts[node] if node in parts else walk.remake(node, inputs)

    return walk.transform(loop.results, visit)


def _view_key(x: Tensor) -> Hashable:
    """What is equal for equal views of one tensor."""
    return (x.op, *x.attrs.items(), _view_key(x.inputs[0])) if x.op.view else x


def split_products(loop: Loop) -> list[Tensor]:
    """The results of `loop`, with `x @ W[:n] + h @ W[n:]` for `concatenate([x, h]) @ W`.

    The first half needs no state, so it can leave the step. The same goes for a convolution.
    """
    stateful = walk.Dependents(loop.carries)
    varying = walk.Dependents(loop.carries + loop.sequences)

    @rule(DOT, CONV)
    def replacement(node: Tensor) -> Tensor | None:
        joined, weights = node.inputs
        if joined.op is not CONCAT or joined.attrs["axis"] != joined.ndim - 1:
            return None
        groups = [list(xs) for _, xs in itertools.groupby(joined.inputs, stateful.__contains__)]
        if len(groups) == 1 or weights in varying or node.attrs.get("groups", 1) > 1:
            return None
        if joined.dims[-1] != weights.dims[-2]:  # the product must stay, to compare the sizes
            return None
        total = None
        start: Dim = 0
        for group in groups:
            part = CONCAT(*group, **joined.attrs) if len(group) > 1 else group[0]
            own = narrow(weights, weights.ndim - 2, start, part.dims[-1])
            product = node.op(part, own, **node.attrs)
            total = product if total is None else ADD(total, product)
            start = start + part.dims[-1]
        assert total is not None
        return total if total.shape == node.shape else None

    return rewrite(loop.results, [replacement])
