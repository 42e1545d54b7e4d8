"""`K.linalg` against NumPy."""

import functools

import numpy as np
import pytest

from odin import backend as K
from tests.helpers import Case, check_all, check_eager, normal

VECTOR_ORDERS = [None, 0, 1, 2, 3, 0.5, -1, np.inf, -np.inf]
MATRIX_ORDERS = [None, "fro", 1, -1, np.inf, -np.inf]
ONE_OPERAND = ["inv", "slogdet"]
OPTIONS = [{}, {"keepdims": True}]
OPTIONS += [{"ord": order, "axis": 1} for order in VECTOR_ORDERS]
OPTIONS += [{"ord": order, "axis": (2, 0), "keepdims": True} for order in MATRIX_ORDERS]
CASES = [
    Case(
        functools.partial(K.linalg.norm, **options),
        functools.partial(np.linalg.norm, **options),
        [normal(2, 3, 4)],
        name=str(options),
    )
    for options in OPTIONS
]


def test_norms(engine):
    check_all(CASES)


def test_norms_of_arrays():
    for case in CASES:
        check_eager(case)


def test_the_gradient_at_zero_is_zero(mode):
    x = K.variable([[0.0, 0.0], [3.0, 4.0]])
    stepwise = K.scan(lambda _, row: (None, K.linalg.norm(row)), None, x)[1]
    for norms in (K.linalg.norm(x, axis=1), stepwise):
        np.testing.assert_allclose(K.gradients(K.sum(norms), x).eval(), [[0, 0], [0.6, 0.8]], 1e-6)
    orders = [K.sum(K.linalg.norm(x, order, axis=1)) for order in VECTOR_ORDERS]
    assert not any(g[0].any() for g in K.eval([K.gradients(y, x) for y in orders]))


@pytest.mark.parametrize(
    ("shape", "order", "message"),
    [((2, 2), 2, '"fro", 1'), ((2,), "fro", "a number"), ((2, 2, 2), 1, "give axis=")],
)
def test_what_has_no_norm_raises(shape, order, message):
    with pytest.raises(ValueError, match=message):
        K.linalg.norm(np.ones(shape), order)


def _triangular(a, b, lower):
    return np.linalg.solve(np.tril(a) if lower else np.triu(a), b)


@pytest.mark.parametrize(
    ("leading", "sides"),
    [((), (3,)), ((2,), (3,)), ((), (2, 2, 3, 2)), ((2,), (3, 3)), ((2, 1), (2, 3, 1))],
)
def test_systems_broadcast_as_in_numpy(leading, sides):
    inputs = [normal(*leading, 3, 3) + 4 * np.eye(3), normal(*sides)]
    cases = [Case(K.linalg.solve, np.linalg.solve, inputs, order=2)]
    for lower in (False, True):
        pair = (functools.partial(f, lower=lower) for f in (K.linalg.solve_triangular, _triangular))
        cases.append(Case(*pair, inputs))
    cases += [Case(getattr(K.linalg, f), getattr(np.linalg, f), inputs[:1]) for f in ONE_OPERAND]
    check_all(cases)
    for case in cases:
        check_eager(case)


def test_slogdet_names_its_results():
    result = K.linalg.slogdet([[0, 2], [1, 0]])
    assert (result.sign, result.logabsdet) == (-1, pytest.approx(np.log(2)))


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("cholesky", [(3,)], r"cholesky takes square .* \(3,\)"),
        ("inv", [(2, 3)], r"inv takes square .* \(2, 3\)"),
        ("solve", [(5, 3, 3), (5, 3)], r"b must be \(3,\) or .* b\[..., None\]"),
        ("solve_triangular", [(3, 3), ()], "solve_triangular: .* b must be"),
        ("solve", [(2, 3, 3), (4, 3, 1)], "leading axes"),
    ],
)
def test_bad_shapes_raise(name, shapes, message):
    with pytest.raises(ValueError, match=message):
        getattr(K.linalg, name)(*map(np.ones, shapes))
