"""The primitives on arrays of sizes, some of which are free. A truth value is the size 0 or 1."""

import operator
from collections.abc import Callable, Sequence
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


class SizeArithmetic:
    """Computes on object arrays of sizes, and knows that no axis it was shown is negative."""

    def __init__(self) -> None:
        self.least: dict[Dim, int] = {}  # for a size without its constant term
        self.rules: dict[Any, Callable[..., Dim]] = {
            e.ADD: operator.add,
            e.SUBTRACT: operator.sub,
            e.MULTIPLY: operator.mul,
            e.NEGATIVE: operator.neg,
            e.NOT: lambda a: -1 - a,
            e.FLOOR_DIVIDE: sizes.floordiv,
            e.MOD: lambda a, b: a - sizes.floordiv(a, b) * b if b != 0 else 0,
            e.MAXIMUM: self.maximum,
            e.MINIMUM: self.minimum,
            e.ABS: lambda a: self.maximum(a, -a),
            e.SIGN: lambda a: self.less(0, a) - self.less(a, 0),
            e.LESS: self.less,
            e.LESS_EQUAL: lambda a, b: self.less(a, b + 1),
            e.EQUAL: lambda a, b: 1 - self.differ(a, b),
            e.WHERE: lambda flag, a, b: b + flag * (a - b),
        }
        self.logic: dict[Any, Callable[..., Dim]] = {
            e.AND: operator.mul,
            e.OR: lambda a, b: a + b - a * b,
            e.XOR: lambda a, b: a + b - 2 * a * b,
            e.NOT: lambda a: 1 - a,
            e.CAST: lambda a: self.differ(a, 0),
        }

    def note_axis(self, size: Dim) -> None:
        """Remember that `size`, such as the `n - 2` after a convolution, is not negative."""
        offset = _constant_term(size)
        self.least[size - offset] = max(self.least.get(size - offset, -offset), -offset)

    def is_nonnegative(self, size: Dim) -> bool:
        """Whether `size` is known to be 0 or more."""
        offset = _constant_term(size)
        least = self.least.get(size - offset)
        return sizes.is_nonnegative(size) or (least is not None and least + offset >= 0)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if self.is_nonnegative(a - b):
            return a
        return b if self.is_nonnegative(b - a) else sizes.maximum(a, b)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if self.is_nonnegative(a - b):
            return b
        return a if self.is_nonnegative(b - a) else sizes.minimum(a, b)

    def less(self, a: Dim, b: Dim) -> Dim:
        return self.minimum(self.maximum(b - a, 0), 1)

    def differ(self, a: Dim, b: Dim) -> Dim:
        return self.less(a, b) + self.less(b, a)

    def compute(self, node: Tensor, operands: Sequence[np.ndarray]) -> np.ndarray | None:
        """The value of `node`, or None if that is no array of sizes."""
        if node.dtype in FLOATS:
            return None
        first = operands[0]
        rule = self.logic.get(node.op) if node.dtype == "bool" else None
        rule = rule or self.rules.get(node.op)
        if rule is not None:
            result = np.frompyfunc(rule, len(operands), 1)(*map(_as_sizes, operands))
        elif node.op in (e.CAST, e.IDENTITY, e.STOP_GRADIENT):
            result = first
        elif node.op in (SUM, PROD, MAX) and len(node.attrs["axes"]) == 1 and first.size:
            combine = {SUM: operator.add, PROD: operator.mul, MAX: self.maximum}[node.op]
            result = np.frompyfunc(combine, 2, 1).reduce(first, node.attrs["axes"], keepdims=True)
        elif node.op.view or node.op in (CONCAT, PAD):
            assert node.op.compute is not None
            result = node.op.compute(*map(_as_sizes, operands), **node.attrs)
        elif node.op is GATHER and operands[1].dtype != object:
            assert node.op.compute is not None
            result = node.op.compute(*operands, **node.attrs)
        else:
            return None
        result = np.asarray(result, object)
        if not any(isinstance(size, Size) for size in result.flat):
            return result.astype(np.int64).astype(node.dtype)
        return result if max(map(_factors, result.flat)) <= _MOST_FACTORS else None


def _as_sizes(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == object else array.astype(np.int64).astype(object)


def _constant_term(size: Dim) -> int:
    return sizes.terms_of(size).get(frozenset(), 0)


def _factors(size: Dim) -> int:
    return sum(
        power * (1 + _factors(atom.left) + _factors(atom.right))
        if isinstance(atom, SizeFunction)
        else power
        for monomial in sizes.terms_of(size)
        for atom, power in monomial
    )
