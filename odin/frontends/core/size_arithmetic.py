"""The primitives on arrays of sizes, some of which are free.

A truth value is the size 0 or 1. Exporters also pass sizes through floats, as in `ceil(n / 2)`.
Such a float is a size with fractions for coefficients, and is followed only where nothing rounds.
"""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.movement import CONCAT, PAD
from odin.graph.primitives.reductions import MAX, PROD, SUM
from odin.graph.sizes import Dim, Size, SizeFunction
from odin.graph.tensor import Tensor

_MOST_FACTORS = 256  # of one size, written out. Squaring doubles them.
_FINEST = 256  # floats are taken to be exact if they are whole multiples of one over this


class SizeArithmetic:
    """Computes on object arrays of sizes, and keeps a list of those that cannot be negative."""

    def __init__(self) -> None:
        self.least: dict[Dim, int] = {}  # for a size without its constant term
        self.rules: dict[Any, Callable[..., Dim]] = {
            e.ADD: operator.add,
            e.SUBTRACT: operator.sub,
            e.MULTIPLY: operator.mul,
            e.NEGATIVE: operator.neg,
            e.NOT: lambda a: -1 - a,
            e.CAST: lambda a: a,
            e.FLOOR_DIVIDE: sizes.floordiv,
            e.MOD: self.remainder,
            e.MAXIMUM: self.maximum,
            e.MINIMUM: self.minimum,
            e.ABS: lambda a: self.maximum(a, -a),
            e.SIGN: lambda a: self.less(0, a) - self.less(a, 0),
            e.LESS: self.less,
            e.LESS_EQUAL: lambda a, b: self.less(a, b + 1),
            e.EQUAL: lambda a, b: 1 - self.differ(a, b),
            e.WHERE: self.chosen,
        }
        self.logic: dict[Any, Callable[..., Dim]] = {
            e.AND: lambda a, b: a if a == b else a * b,
            e.OR: lambda a, b: a + b - a * b,
            e.XOR: lambda a, b: a + b - 2 * a * b,
            e.NOT: lambda a: 1 - a,
            e.CAST: lambda a: self.differ(a, 0),
        }
        self.on_floats: dict[Any, Callable[..., Any]] = {
            **{op: self.rules[op] for op in (e.ADD, e.SUBTRACT, e.MULTIPLY, e.NEGATIVE)},
            e.DIVIDE: lambda a, b: a * (1 / Fraction(b)),
            e.FLOOR: _floor,
            e.CEIL: lambda a: -_floor(-a),
            e.LESS: lambda a, b: self.less(_floor(a - b), 0),
            e.LESS_EQUAL: lambda a, b: self.less(-1, _floor(b - a)),
            e.CAST: self.truncated,
        }

    def note_nonnegative(self, size: Dim) -> None:
        """Remember that `size`, such as the `n - 2` after a convolution, is not negative."""
        if not self.is_nonnegative(size):
            offset = _constant_term(size)
            self.least[size - offset] = -offset

    def is_nonnegative(self, size: Dim) -> bool:
        """Whether `size` is known to be 0 or more."""
        offset = _constant_term(size)
        least = self.least.get(size - offset)
        return sizes.is_nonnegative(size) or (least is not None and least + offset >= 0)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if self.is_nonnegative(a - b):
            return a
        larger = b if self.is_nonnegative(b - a) else sizes.maximum(a, b)
        self.note_nonnegative(larger - b)
        return larger

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if self.is_nonnegative(a - b):
            return b
        return a if self.is_nonnegative(b - a) else sizes.minimum(a, b)

    def remainder(self, a: Dim, b: Dim) -> Dim:
        rest = a - sizes.floordiv(a, b) * b if b != 0 else 0
        if self.is_nonnegative(a) and self.is_nonnegative(b):
            self.note_nonnegative(rest)
        return rest

    def chosen(self, flag: Dim, a: Dim, b: Dim) -> Dim:
        result = b + flag * (a - b)
        if self.is_nonnegative(a) and self.is_nonnegative(b):
            self.note_nonnegative(result)
        return result

    def less(self, a: Dim, b: Dim) -> Dim:
        return self.minimum(self.maximum(b - a, 0), 1)

    def differ(self, a: Dim, b: Dim) -> Dim:
        return self.less(a, b) + self.less(b, a)

    def truncated(self, a: Dim) -> Dim:
        if _denominator(a) == 1 or sizes.is_nonnegative(a):
            return _floor(a)
        return self.maximum(_floor(a), 0) - self.maximum(_floor(-a), 0)

    def compute(self, node: Tensor, operands: Sequence[np.ndarray]) -> np.ndarray | None:
        """The value of `node`, or None if that is no array of sizes."""
        if not all(x.dtype == object or np.isfinite(x).all() for x in operands):
            return None
        exact = [_as_sizes(x) for x in operands]
        is_float = node.inputs[-1].dtype in FLOATS
        if node.op in (e.IDENTITY, e.STOP_GRADIENT) or (node.op is e.CAST and node.dtype in FLOATS):
            result = exact[0]
        elif node.op.view or node.op in (CONCAT, PAD):
            assert node.op.compute is not None
            result = node.op.compute(*exact, **node.attrs)
        elif node.op is GATHER and operands[1].dtype != object:
            assert node.op.compute is not None
            result = node.op.compute(*operands, **node.attrs)
        elif node.op in (SUM, PROD, MAX) and len(node.attrs["axes"]) == 1 and not is_float:
            combine = {SUM: operator.add, PROD: operator.mul, MAX: self.maximum}[node.op]
            reduce = np.frompyfunc(combine, 2, 1).reduce
            result = reduce(exact[0], node.attrs["axes"], keepdims=True)
        elif rule := self._float_rule(node, exact) if is_float else self._rule(node):
            result = np.frompyfunc(rule, len(exact), 1)(*exact)
        else:
            return None
        result = np.asarray(result, object)
        if not any(isinstance(size, Size) for size in result.flat):
            return result.astype("float64" if node.dtype in FLOATS else "int64").astype(node.dtype)
        return result if max(map(factors, result.flat)) <= _MOST_FACTORS else None

    def _rule(self, node: Tensor) -> Callable[..., Dim] | None:
        if node.dtype == "bool" and node.op in self.logic:
            return self.logic[node.op]
        return self.rules.get(node.op)

    def _float_rule(self, node: Tensor, operands: list[np.ndarray]) -> Callable[..., Any] | None:
        """A quotient such as `n / 3` is rounded, but never across a whole number."""
        rounds = node.op in (e.FLOOR, e.CEIL) or (node.op is e.CAST and node.dtype != "bool")
        is_exact = all(_FINEST % _denominator(size) == 0 for x in operands for size in x.flat)
        divisors = operands[1].flat if node.op is e.DIVIDE else ()
        if any(isinstance(size, Size) or size == 0 for size in divisors):
            return None
        is_followed = rounds or (is_exact and node.op is not e.CAST)
        return self.on_floats.get(node.op) if is_followed else None


def whole_roots(squares: np.ndarray) -> np.ndarray | None:
    """The square roots of free sizes, rounded down; None unless all are whole and not negative."""
    if any(_denominator(size) != 1 or not sizes.is_nonnegative(size) for size in squares.flat):
        return None
    return np.asarray(np.frompyfunc(lambda a: sizes.root(_floor(a), 0), 1, 1)(squares), object)


def _as_sizes(array: np.ndarray) -> np.ndarray:
    if array.dtype == object:
        return array
    convert = np.frompyfunc(Fraction if array.dtype.kind == "f" else int, 1, 1)
    return np.asarray(convert(array), object)


def _denominator(size: Dim) -> int:
    return math.lcm(*(factor.denominator for factor in sizes.terms_of(size).values()))


def _floor(size: Any) -> Dim:
    """A size whose coefficients may be fractions, rounded down."""
    if not isinstance(size, Size):
        return math.floor(Fraction(size))
    below = _denominator(size)
    return sizes.floordiv(Size({key: int(c * below) for key, c in size.terms.items()}), below)


def _constant_term(size: Dim) -> int:
    return sizes.terms_of(size).get(frozenset(), 0)


def factors(size: Dim) -> int:
    """The length of the formula of `size`."""
    return sum(
        power * (1 + factors(atom.left) + factors(atom.right))
        if isinstance(atom, SizeFunction)
        else power
        for monomial in sizes.terms_of(size)
        for atom, power in monomial
    )


def nesting(size: Dim) -> int:
    """How many functions lie inside each other in the formula of `size`."""
    deepest = 0
    for monomial in sizes.terms_of(size):
        for atom, _ in monomial:
            if isinstance(atom, SizeFunction):
                deepest = max(deepest, 1 + nesting(atom.left), 1 + nesting(atom.right))
    return deepest
