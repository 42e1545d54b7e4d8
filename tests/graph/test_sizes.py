"""Arithmetic on sizes agrees with that on integers, and simplifies what it can."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from odin import backend as K
from odin.graph import sizes

SYMBOLS = sizes.Symbol(None), sizes.Symbol(None)
M, N = map(sizes.of_atom, SYMBOLS)
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.floordiv, lambda a, b: a // b if b else 0),
    (sizes.maximum, max),
    (sizes.minimum, min),
]
expressions = st.recursive(
    st.sampled_from([*SYMBOLS, -2, 0, 1, 2, 3]),
    lambda parts: st.tuples(st.sampled_from(OPERATIONS), parts, parts),
    max_leaves=8,
)


def both_ways(expression, values):
    """The expression as a size, and as an integer at `values`; None after a division by zero."""
    if isinstance(expression, tuple):
        (symbolic, plain), *operands = expression
        (a, x), (b, y) = (both_ways(operand, values) for operand in operands)
        undefined = None in (x, y) or (symbolic is sizes.floordiv and y == 0)
        return symbolic(a, b), None if undefined else plain(x, y)
    if isinstance(expression, int):
        return expression, expression
    return sizes.of_atom(expression), values[expression]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(expressions, st.integers(0, 9), st.integers(0, 9))
def test_sizes_compute_what_integers_do(expression, m, n):
    values = dict(zip(SYMBOLS, (m, n), strict=True))
    size, expected = both_ways(expression, values)
    if expected is not None:
        assert sizes.evaluate(size, values) == expected
        assert expected >= 0 or not sizes.is_nonnegative(size)


def test_equal_sizes_have_one_form():
    assert 2 * N - N == N and hash(M * N) == hash(N * M)
    assert (M + 1) * (M - 1) == M * M - 1
    assert (6 * M * N) // (2 * N) == 3 * M
    assert sizes.maximum(N + 1, N) == N + 1 and sizes.minimum(N, 0) == 0
    assert type((N + 3) - N) is int


def test_symbols_are_found_and_replaced_inside_calls():
    size = sizes.maximum(M // 2, N)
    assert sizes.symbols(size) == set(SYMBOLS)
    assert sizes.substitute(size, {SYMBOLS[0]: 2 * N}) == N


def test_a_shape_needs_no_value():
    x = K.placeholder((None, 3))
    y = K.concatenate([x, K.log(x)[1:]])
    assert y.shape == (None, 3) and K.shape(y)[1] == 3
    assert K.shape(y)[0].eval({x: np.zeros((4, 3))}) == 7


def test_a_free_axis_of_size_one_does_not_broadcast():
    a, b = K.placeholder((None,)), K.placeholder((None,))
    with pytest.raises(ValueError, match="3 and 1"):
        (a + b).eval({a: np.ones(3), b: np.ones(1)})
