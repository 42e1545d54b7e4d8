"""Sizes of axes: integers, or polynomials over the free axes of placeholders.

Arithmetic keeps a normal form, so `2 * n - n == n`, and a constant result is a plain `int`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from odin import _moved


@dataclass(eq=False)
class Symbol:
    """An unknown: axis `axis` of the placeholder `source`, or its value if `axis` is None."""

    source: Any
    axis: int | None = None


@dataclass(frozen=True)
class SizeFunction:
    """A function that polynomials cannot express: one of `FUNCTIONS`."""

    function: str
    left: Dim
    right: Dim


Atom: TypeAlias = Symbol | SizeFunction
Monomial: TypeAlias = frozenset[tuple[Atom, int]]


class Size:
    """A sum of products of atoms, each with an integer coefficient. Never constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _normal(terms)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Size):
            return _normal({monomial: factor * other for monomial, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                monomial = frozenset((Counter(dict(left)) + Counter(dict(right))).items())
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _normal(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __repr__(self) -> str:
        return "None"  # how a free axis reads in a shape


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[Dim, ...]
_ONE: Monomial = frozenset()


def of_atom(atom: Atom) -> Size:
    """The size that is just `atom`."""
    return Size({frozenset({(atom, 1)}): 1})


def terms_of(size: Dim) -> dict[Monomial, int]:
    """The coefficient of each product of atoms in `size`."""
    return size.terms if isinstance(size, Size) else {_ONE: size}


def _normal(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: c for monomial, c in terms.items() if c}
    return terms.get(_ONE, 0) if terms.keys() <= {_ONE} else Size(terms)


def product(sizes: Iterable[Dim]) -> Dim:
    """The product of `sizes`; 1 if there are none."""
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def is_nonnegative(size: Dim) -> bool:
    """Whether `size` is at least zero, whatever its symbols are. False may mean "unknown"."""
    return all(
        coefficient >= 0 and all(_atom_is_nonnegative(atom) for atom, _ in monomial)
        for monomial, coefficient in terms_of(size).items()
    )


def _atom_is_nonnegative(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return True
    combine = any if atom.function == "max" else all
    return combine(map(is_nonnegative, (atom.left, atom.right)))


def floordiv(a: Dim, b: Dim) -> Dim:
    """`a // b`, and 0 if `b` is 0."""
    if isinstance(b, int) and (isinstance(a, int) or b == 0):
        return a // b if b else 0
    if len(terms_of(b)) == 1:
        ((divisor, factor),) = terms_of(b).items()
        powers, terms = Counter(dict(divisor)), terms_of(a).items()
        if all(c % factor == 0 and Counter(dict(m)) >= powers for m, c in terms):
            return _normal(
                {frozenset((Counter(dict(m)) - powers).items()): c // factor for m, c in terms}
            )
    return of_atom(SizeFunction("floordiv", a, b))


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger of two sizes."""
    if is_nonnegative(a - b):
        return a
    return b if is_nonnegative(b - a) else of_atom(SizeFunction("max", a, b))


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of two sizes."""
    if is_nonnegative(a - b):
        return b
    return a if is_nonnegative(b - a) else of_atom(SizeFunction("min", a, b))


def root(a: Dim, least: Dim) -> Dim:
    """The square root of `a`, rounded down, and at least `least`."""
    if isinstance(a, int) and isinstance(least, int):
        return max(math.isqrt(a), least)
    return of_atom(SizeFunction("root", a, least))


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floordiv": floordiv,
    "max": maximum,
    "min": minimum,
    "root": root,
}


def substitute(size: Dim, values: Mapping[Any, Dim]) -> Dim:
    """Put `values` in place of symbols. With every symbol given as an int, the result is an int."""
    if not isinstance(size, Size):
        return size
    total: Dim = 0
    for monomial, coefficient in size.terms.items():
        term: Dim = coefficient
        for atom, power in monomial:
            if isinstance(atom, SizeFunction) and atom not in values:
                operands = substitute(atom.left, values), substitute(atom.right, values)
                value = FUNCTIONS[atom.function](*operands)
            else:
                value = values[atom] if atom in values else of_atom(atom)
            term = term * product([value] * power)
        total = total + term
    return total


def evaluate(size: Dim, values: Mapping[Symbol, int]) -> int:
    """The value of `size`, given all of its symbols."""
    value = substitute(size, values)
    assert isinstance(value, int)
    return value


def symbols(size: Dim) -> set[Symbol]:
    """The symbols that `size` depends on."""
    found: set[Symbol] = set()
    for monomial in terms_of(size):
        for atom, _ in monomial:
            found |= (
                {atom} if isinstance(atom, Symbol) else symbols(atom.left) | symbols(atom.right)
            )
    return found


def estimate(dims: Dims) -> int:
    """A guess at the number of elements, for choosing between plans that are both right."""
    return math.prod(size if isinstance(size, int) else 32 for size in dims)


def solve(equal: Iterable[tuple[Dim, Dim]], known: dict[Any, int]) -> None:
    """Add to `known` each atom that is the one unknown of a linear equation, in the order given."""
    differences, before = [left - right for left, right in equal], -1
    while before < len(known):
        before = len(known)
        for difference in differences:
            terms = dict(terms_of(substitute(difference, known)))
            rest = -terms.pop(_ONE, 0)
            if len(terms) == 1:
                ((monomial, factor),) = terms.items()
                (atom, power), *others = monomial
                if power == 1 and not others and rest // factor >= 0:
                    known[atom] = rest // factor


_moved.keep_names(__name__)
