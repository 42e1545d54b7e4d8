"""The sizes of a padded graph, and what they would be for one row alone.

A row has `LEAD` padded steps, then its own, then more padding. `GAPS` counts the masked steps among
its own. `UNLIKE` is zero if all rows of the batch have the same mask.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.primitives.leaves import size_tensor
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Symbol
from odin.graph.tensor import Tensor


def unknown() -> Dim:
    """A size of its own."""
    return sizes.of_atom(Symbol(None))


LEAD, GAPS, UNLIKE = unknown(), unknown(), unknown()
LAYOUTS = ANYWHERE, AT_END, IN_FRONT = "anywhere", "at the end", "in front"
_SAMPLES = 4096


def evaluate(size: Dim, values: Mapping[Any, Any]) -> Any:
    """`size` for many rows at once, from an array or a tensor for each of its symbols."""

    def of(atom: sizes.Atom) -> Any:
        if isinstance(atom, Symbol):
            return values[atom]
        a, b = evaluate(atom.left, values), evaluate(atom.right, values)
        if atom.function == "floordiv":
            return a // b if isinstance(b, int) else a // (b + (b < 1)) * (b > 0)
        return a + (b - a) * (b > a if atom.function == "max" else b < a)

    total = 0
    for monomial, term in sizes.terms_of(size).items():
        factors = (of(atom) for atom, power in monomial for _ in range(power))
        total = total + math.prod(factors, start=term)
    return total


def as_tensors(size: Dim) -> dict[Any, Tensor]:
    """A tensor for each symbol of `size`, to `evaluate` it with."""
    return {symbol: size_tensor(sizes.of_atom(symbol)) for symbol in sizes.symbols(size)}


def symbol_of(size: Dim) -> Symbol | None:
    """The symbol that `size` is, if it is nothing more."""
    return next((x for x in sizes.symbols(size) if sizes.of_atom(x) == size), None)


@functools.cache
def _draws(number: int) -> np.ndarray:
    """Counts from 0 to 16 million, of which half are small."""
    generator = np.random.default_rng(number)
    highest = generator.choice([2, 3, 5, 10, 24], _SAMPLES)
    return (2 ** generator.uniform(0, highest)).astype(np.int64) - 1


class Lengths:
    """The `padded` lengths, each a symbol, with the padding in one of the `LAYOUTS`.

    `aliases` says which other symbols are known to equal a size. Sizes are piecewise linear in the
    lengths, so a claim about them is tried on some thousands of rows of all lengths.
    """

    def __init__(self, padded: Sequence[Dim], aliases: Mapping[Any, Dim], layout: str) -> None:
        self.aliases = aliases
        self.real: dict[Any, Dim] = {symbol_of(size): unknown() for size in padded}
        self.canonical = functools.cache(lambda size: sizes.substitute(size, aliases))
        self.alone = functools.cache(lambda size: sizes.substitute(size, self.real))
        lead = _draws(0) * (layout != AT_END)
        self._rows = {
            symbol_of(LEAD): lead,
            symbol_of(GAPS): _draws(1) * (layout == ANYWHERE),
            symbol_of(UNLIKE): _draws(2),
        }
        for total, real in self.real.items():
            own, trail = _draws(len(self._rows)) + 1, _draws(len(self._rows) + 1)
            self._rows[symbol_of(real)] = own
            self._rows[total] = lead + own + trail * (layout != IN_FRONT)
        self._runs_alone = np.ones(_SAMPLES, bool)
        behind = [self.padding(size) - LEAD for size in padded]
        self.zero_in_layout = {ANYWHERE: [], AT_END: [GAPS, LEAD], IN_FRONT: [GAPS, *behind]}[
            layout
        ]

    def vary(self, *given: Dim) -> bool:
        """Whether any of these sizes depends on a padded length."""
        return any(self.alone(size) != size for size in map(self.canonical, given))

    def padding(self, size: Dim) -> Dim:
        """How much larger padding makes `size`."""
        return size - self.alone(size)

    def _values(self, size: Dim) -> Any:
        for other in sizes.symbols(size).difference(self._rows):
            self._rows[other] = _draws(len(self._rows)) % 8 + 1
        return evaluate(size, self._rows)

    def is_zero(self, size: Dim) -> bool:
        """Whether `size` is zero for every row that can run alone."""
        return size == 0 or not np.any(self._values(size) * self._runs_alone)

    def survives_padding(self, requirement: Requirement) -> bool:
        """Whether a padded row meets `requirement` if it does alone.

        A row that is too short for it, as for a window, is left out of all later claims.
        """
        slack = self.canonical(requirement.right - requirement.left)
        if not self.vary(slack) or not sizes.symbols(slack) <= self.real.keys():
            return True
        padded, alone = self._values(slack), self._values(self.alone(slack))
        if requirement.exact:
            return not np.any((alone == 0) & (padded != 0))
        survives = not np.any((alone >= 0) & (padded < 0))
        if survives and not requirement.is_index and np.any(self._runs_alone & (alone >= 0)):
            self._runs_alone = self._runs_alone & (alone >= 0)
        return survives
