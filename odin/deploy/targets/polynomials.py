"""The columns of a step's value as a polynomial, which is the same however the step spells it."""

import itertools
import math
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import numpy as np

from odin.graph.primitives.elementwise import ADD, MULTIPLY, NEGATIVE, SUBTRACT
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

_MOST_TERMS, _MOST_DEPTH = 32, 40  # far beyond any cell that is looked for


class MismatchError(Exception):
    """A step does not have the form that is looked for."""


class Columns(NamedTuple):
    """Some elements of each row of `node`, by their `positions` in the flattened row."""

    node: Tensor
    positions: tuple[int, ...]

    def of(self, node: Tensor) -> "Columns":
        """The same positions of another node."""
        return Columns(node, self.positions)


Monomial = tuple[Columns, ...]
Polynomial = dict[Monomial, np.ndarray]  # a coefficient has a number for each column


def monomial(*factors: Columns) -> Monomial:
    """The product of `factors`, in their one order."""
    return tuple(sorted(factors, key=lambda factor: (factor.node.serial, factor.positions)))


def collected(terms: Iterable[tuple[Monomial, np.ndarray]]) -> Polynomial:
    """The sum of `terms`."""
    total: Polynomial = {}
    for factors, coefficient in terms:
        total[factors] = total.get(factors, 0) + coefficient
    if len(total) > _MOST_TERMS:
        raise MismatchError
    return {factors: coefficient for factors, coefficient in total.items() if coefficient.any()}


class Expansion:
    """Multiplies out the values of a step that has so many `rows`, on the first axis of each.

    `known` gives the array of a node that no input changes, and None for any other. The nodes in
    `whole` stay factors, as does all that is no sum, no product of elements and no view of a row.
    """

    def __init__(
        self, rows: Dim, known: Callable[[Tensor], np.ndarray | None], whole: Container[Tensor]
    ) -> None:
        self.rows, self.known, self.whole = rows, known, whole
        self._found: dict[Columns, Polynomial] = {}

    def row_shape(self, dims: Dims) -> tuple[int, ...]:
        """The shape of a value with `dims`, if the step had one row."""
        shape = dims if self.rows == 1 else (1, *dims[1:])
        fixed = tuple(size for size in shape if isinstance(size, int))
        if fixed != shape:
            raise MismatchError
        return fixed

    def all_of(self, node: Tensor) -> Columns:
        """Every column of `node`."""
        return Columns(node, tuple(range(math.prod(self.row_shape(node.dims)))))

    def __call__(self, columns: Columns, depth: int = 0) -> Polynomial:
        if columns.node in self.whole:
            return _factor(columns)
        if columns not in self._found:
            self._found[columns] = self.definition(columns, depth)
        return self._found[columns]

    def definition(self, columns: Columns, depth: int = 0) -> Polynomial:
        """The polynomial of `columns`, even if their node is to stay `whole` elsewhere."""
        node = columns.node
        if depth > _MOST_DEPTH:
            raise MismatchError
        if (array := self.known(node)) is not None:
            return collected([((), self._shared_row(array, node)[list(columns.positions)])])
        if node.op.view and self._keeps_rows(node):
            return self(self._viewed(columns), depth + 1)
        if node.op not in (ADD, SUBTRACT, NEGATIVE, MULTIPLY):
            return _factor(columns)
        *first, last = (self(columns.of(x), depth + 1).items() for x in node.inputs)
        if node.op is MULTIPLY:
            pairs = itertools.product(*first, last)
            return collected((monomial(*a, *b), x * y) for (a, x), (b, y) in pairs)
        sign = 1 if node.op is ADD else -1
        return collected(itertools.chain(*first, ((factors, sign * x) for factors, x in last)))

    def _shared_row(self, array: np.ndarray, node: Tensor) -> np.ndarray:
        try:
            return np.broadcast_to(array, self.row_shape(node.dims)).ravel()
        except ValueError:  # each row has numbers of its own
            raise MismatchError from None

    def _keeps_rows(self, view: Tensor) -> bool:
        assert view.op.ties is not None
        return self.rows == 1 or list(view.op.ties(view)[0][:1]) == [0]

    def _viewed(self, columns: Columns) -> Columns:
        """Where the `columns` of a view lie in its input. The view itself tells, run on numbers."""
        view, (x,) = columns.node, columns.node.inputs
        shape = self.row_shape(x.dims)
        own = {"dims": self.row_shape(view.dims)} if "dims" in view.attrs else view.attrs
        assert view.op.compute is not None
        sources = view.op.compute(np.arange(math.prod(shape)).reshape(shape), **own).ravel()
        return Columns(x, tuple(sources[list(columns.positions)].tolist()))


def _factor(columns: Columns) -> Polynomial:
    return {(columns,): np.ones(len(columns.positions), "float32")}
