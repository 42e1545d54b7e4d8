"""`matmul` and `einsum`.

A product against a matrix becomes `DOT`, which loops pack, hoist and defer. Neither op merges
an operand's first axis with another if it can be kept, since loops follow the batch axis.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.ops.arranging import drop_axes, expand_dims
from odin.graph.ops.coerce import broadcast_dims, op, promote
from odin.graph.ops.creation import eye
from odin.graph.ops.logic import where
from odin.graph.ops.subscripts import parse
from odin.graph.primitives.elementwise import cast, require
from odin.graph.primitives.movement import broadcast, reshape, transpose
from odin.graph.primitives.products import DOT, MATMUL
from odin.graph.primitives.reductions import SUM
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


@op
def matmul(a: Any, b: Any) -> Tensor:
    """`a @ b`: products of the last two axes. Leading axes broadcast; a vector loses its axis."""
    a, b = promote(a, b)
    if not a.ndim or not b.ndim:
        raise ValueError(
            f"matmul: operands need an axis, got shapes {a.shape} and {b.shape}; use *"
        )
    inner = b.dims[max(b.ndim - 2, 0)]
    message = "matmul: shapes {} and {} do not fit: {} columns meet {} rows"
    fits = Requirement(a.dims[-1], inner, True, message, (a.dims, b.dims, a.dims[-1], inner))
    if not fits.settled() and (a.dtype not in FLOATS or b.ndim == 1):
        a = require(a, fits)  # DOT and MATMUL say as much themselves
    if b.ndim == 1:
        return drop_axes(_matrix_product(a, expand_dims(b, 1)), [a.ndim - 1])
    if a.ndim == 1 and b.ndim > 2:
        return drop_axes(_matrix_product(expand_dims(a, 0), b), [b.ndim - 2])
    return _matrix_product(a, b)


def _matrix_product(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim > 2:
        leading = broadcast_dims("matmul (leading axes)", a.dims[:-2], b.dims[:-2])
        a, b = (broadcast(x, leading + x.dims[-2:]) for x in (a, b))
    if a.dtype in FLOATS:
        return DOT(a, b) if b.ndim == 2 else MATMUL(a, b)
    # The engines' products take only floats, which would round large integers.
    (terms,) = promote(
        expand_dims(a, -1) * (b if b.ndim == 2 else expand_dims(b, -3)), at_least="int"
    )
    return cast(drop_axes(SUM(terms, axes=(terms.ndim - 2,)), [terms.ndim - 2]), a.dtype)


class _Term(NamedTuple):
    """An operand of `einsum`, with a letter for each axis."""

    x: Tensor
    labels: str

    def dims(self, labels: str) -> tuple[Dim, ...]:
        return tuple(self.x.dims[self.labels.index(label)] for label in labels)

    def ordered(self, labels: str) -> Tensor:
        """The tensor with its axes in the order of `labels`, and size 1 for those that it lacks."""
        x = transpose(self.x, [self.labels.index(c) for c in labels if c in self.labels])
        return expand_dims(x, [axis for axis, c in enumerate(labels) if c not in self.labels])

    def grouped(self, *groups: str) -> Tensor:
        """The tensor with one axis for each group of labels."""
        dims = tuple(sizes.product(self.dims(group)) for group in groups)
        return reshape(self.ordered("".join(groups)), dims)

    def summed(self, axes: Sequence[int], add: bool = True) -> "_Term":
        """The term without `axes`, which are added up unless they have size 1 already."""
        x = SUM(self.x, axes=tuple(axes)) if axes and add else self.x
        labels = "".join(label for axis, label in enumerate(self.labels) if axis not in axes)
        return _Term(drop_axes(x, axes), labels)

    def keeping(self, labels: str) -> "_Term":
        return self.summed([axis for axis, label in enumerate(self.labels) if label not in labels])


@op
def einsum(subscripts: str, *operands: Any) -> Tensor:
    """Sums of products in Einstein's notation, such as `"btd,bd->bt"`, as in NumPy."""
    tensors = promote(*operands)
    inputs, output = parse(subscripts, [x.shape for x in tensors])
    numbers = promote(*tensors, at_least="int")
    terms = [_diagonal(term) for term in _matched(subscripts, list(map(_Term, numbers, inputs)))]
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: _result_size(terms, pair, output))
        needed = _needed(terms, (i, j), output)
        terms[i] = _contract(terms[i], terms.pop(j), needed)
    return cast(terms[0].keeping(output).ordered(output), tensors[0].dtype)


def _matched(subscripts: str, terms: list[_Term]) -> list[_Term]:
    """Require one size for each label, and drop the axes of size 1 that broadcast."""
    known: dict[str, Dim] = {}
    for x, labels in terms:
        known |= {c: size for c, size in zip(labels, x.dims, strict=True) if size != 1}
    matched = []
    for x, labels in terms:
        ones = []
        for axis, (label, size) in enumerate(zip(labels, x.dims, strict=True)):
            if size == 1 and label in known and labels.count(label) == 1:
                ones.append(axis)
                continue
            shown = repr(label) if label.isascii() else "an axis of ..."
            message = f"einsum {subscripts!r}: {shown} has both size {{}} and size {{}}"
            other = known.get(label, 1)
            x = require(x, Requirement(size, other, True, message, (size, other)))
        matched.append(_Term(x, labels).summed(ones, add=False))
    return matched


def _diagonal(term: _Term) -> _Term:
    """The term with each repeated label once."""
    for label in dict.fromkeys(term.labels):
        while (last := term.labels.rindex(label)) != (first := term.labels.index(label)):
            others = [axis for axis in range(term.x.ndim) if axis not in (first, last)]
            mask = expand_dims(eye(term.x.dims[first], term.x.dims[last], dtype="bool"), others)
            term = _Term(where(mask, term.x, 0), term.labels).summed([last])
    return term


def _needed(terms: list[_Term], pair: tuple[int, int], output: str) -> str:
    """The labels that outlive the product of a pair of terms, those of the output first."""
    return output + "".join(term.labels for i, term in enumerate(terms) if i not in pair)


def _result_size(terms: list[_Term], pair: tuple[int, int], output: str) -> int:
    needed = _needed(terms, pair, output)
    dims = {c: terms[i].dims(c)[0] for i in pair for c in terms[i].labels if c in needed}
    return sizes.estimate(tuple(dims.values()))


def _only(labels: str, *, outside: str) -> str:
    return "".join(label for label in labels if label not in outside)


def _contract(a: _Term, b: _Term, needed: str) -> _Term:
    """The product of two terms, summed over the labels that are not `needed`."""
    a, b = a.keeping(needed + b.labels), b.keeping(needed + a.labels)
    if _rank_as_rows(b, needed) > _rank_as_rows(a, needed):
        a, b = b, a
    inner = _only(a.labels, outside=needed)
    rows, columns = _only(a.labels, outside=b.labels), _only(b.labels, outside=a.labels)
    batch = _only(a.labels, outside=inner + rows)
    if not inner or a.x.dtype not in FLOATS:
        labels = a.labels + columns
        return _Term(a.ordered(labels) * b.ordered(labels), labels).keeping(needed)
    if not batch:
        product = DOT(a.grouped(*rows, inner), b.grouped(inner, columns))
        return _Term(reshape(product, a.dims(rows) + b.dims(columns)), rows + columns)
    if len(rows) > 1 and rows[0] == a.labels[0]:
        # Repeat `b` along the first axis of `a`, rather than merge that axis with the other rows.
        repeated = broadcast(b.x, a.x.dims[:1] + b.x.dims)
        return _contract(a, _Term(repeated, rows[0] + b.labels), needed)
    product = MATMUL(a.grouped(*batch, rows, inner), b.grouped(*batch, inner, columns))
    dims = product.dims[:-2] + a.dims(rows) + b.dims(columns)
    return _Term(reshape(product, dims), batch + rows + columns)


def _rank_as_rows(term: _Term, needed: str) -> tuple[bool, bool]:
    """How much a term looks like data, not weights: it has a free axis, or leads the result."""
    return None in term.x.shape, bool(needed) and needed[0] in term.labels
