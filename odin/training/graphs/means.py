"""Figures that do not depend on how the rows are cut into batches or shared between processes.

A figure is a sum of terms. Each is a mean over its own count: of targets, of rows, of weights.
"""

from collections.abc import Iterable, Mapping
from typing import Self, TypeAlias

import numpy as np

from odin import backend as K
from odin.graph import walk
from odin.graph.primitives.elementwise import (
    ADD,
    CAST,
    DIVIDE,
    IDENTITY,
    MULTIPLY,
    NEGATIVE,
    SUBTRACT,
)
from odin.graph.tensor import Tensor
from odin.nnet.core.costs import count_of

Terms: TypeAlias = list[tuple[Tensor, Tensor]]  # each term, and its count


def terms_of(figure: Tensor, count: Tensor) -> Terms:
    """`figure`, split where it adds up multiples of ODIN's losses. Any other part has `count`."""
    found: dict[Tensor, Terms] = {}
    for node in walk.toposort([figure]):
        if (own := count_of(node)) is not None:
            found[node] = [(node, K.cast(own, "float64"))]
        elif not node.ndim and (places := [i for i, x in enumerate(node.inputs) if x in found]):
            if node.op in (ADD, SUBTRACT):
                left, right = (found.get(x, [(x, count)]) for x in node.inputs)
                found[node] = left + [(x if node.op is ADD else -x, n) for x, n in right]
            elif node.op in (MULTIPLY, DIVIDE, NEGATIVE, CAST, IDENTITY) and (
                places == [0] or (places == [1] and node.op is MULTIPLY)
            ):
                inner = node.inputs[places[0]]
                found[node] = [
                    (walk.remake(node, [term if x is inner else x for x in node.inputs]), n)
                    for term, n in found[inner]
                ]
    return found.get(figure, [(figure, count)])


def tally(figures: Mapping[str, Terms], weight: Tensor) -> Tensor:
    """A vector that adds up over batches: `weight`, then each term's sum and count."""
    parts = [weight]
    for term, count in (pair for terms in figures.values() for pair in terms):
        parts += [K.where(count > 0, K.cast(term, "float64") * count, 0), count]
    result: Tensor = K.stack(parts)
    return result


class Means:
    """Figures by name, gathered batch by batch.

    Attributes:
        terms: for each name, an array with the sum and the count of each of its terms.
        weight: the count of targets so far.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.terms, self.weight = {name: np.zeros((0, 2)) for name in names}, 0.0

    @classmethod
    def from_tally(cls, figures: Mapping[str, Terms], vector: np.ndarray) -> Self:
        """What the value of a `tally` of these `figures` holds."""
        means, pairs = cls(()), vector[1:].astype("float64").reshape(-1, 2)
        means.weight = float(vector[0])
        for name, terms in figures.items():
            means.terms[name], pairs = pairs[: len(terms)], pairs[len(terms) :]
        return means

    def add(self, other: "Means") -> None:
        """Add the batches of `other`."""
        for name, new in other.terms.items():
            old = self.terms[name]
            if len(old) == len(new):
                self.terms[name] = old + new
            elif len(old) and len(
                new
            ):  # Only the whole figure is common to both, as after an edit.
                total = self.sums()[name] + other.sums()[name]
                self.terms[name] = np.array([[total, self.weight + other.weight]])
            elif len(new):
                self.terms[name] = new
        self.weight += other.weight

    def result(self, empty: float = np.nan) -> dict[str, float]:
        """The figures so far; `empty` while nothing has been counted."""
        return {
            name: sum((total / n for total, n in terms.tolist() if n), 0.0)
            if self.weight
            else empty
            for name, terms in self.terms.items()
        }

    def sums(self) -> dict[str, float]:
        """Each figure times `weight`."""
        return {name: figure * self.weight for name, figure in self.result(0.0).items()}
