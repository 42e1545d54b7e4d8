"""`K.linalg` against NumPy."""

import functools

import numpy as np
import pytest

from odin import backend as K
from tests.helpers import Case, check_all, check_eager, normal

VECTOR_ORDERS = [None, 0, 1, 2, 3, 0.5, -1, np.inf, -np.inf]
MATRIX_ORDERS = [None, "fro", 1, -1, np.inf, -np.inf]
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
