"""Initialisers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from odin import backend as K, config
from odin.nnet import init


@pytest.mark.parametrize(
    ("function", "variance"),
    [
        (init.zeros, 0),
        (init.normal, 0.05**2),
        (init.uniform, 0.1**2 / 12),
        (init.glorot_uniform, 2 / (9 * 40 + 9 * 80)),
        (init.he_normal, 2 / (9 * 40)),
        (init.orthogonal, 1 / (9 * 40)),
    ],
)
def test_variance_dtype_and_seed(function, variance):
    first = function((3, 3, 40, 80))
    assert (first.shape, first.dtype) == ((3, 3, 40, 80), "float32")
    assert np.mean(first**2) == pytest.approx(variance, rel=0.03)
    K.set_seed(0)
    with config.override(floatx="float64"):
        again = function((3, 3, 40, 80))
    assert again.dtype == "float64"
    assert_array_equal(again.astype("float32"), first)


@pytest.mark.parametrize("shape", [(5, 5), (7, 3), (3, 7)])
def test_orthogonal(shape):
    assert_allclose(np.linalg.svd(init.orthogonal(shape, gain=2))[1], 2, rtol=1e-5)


@pytest.mark.parametrize("shape", [(2049, 2049), (2050, 2304), (2304, 2050)])
def test_a_large_orthogonal_matrix_needs_no_factorisation(shape, monkeypatch):
    monkeypatch.delattr(np.linalg, "qr")
    q = init.orthogonal(shape, gain=2)
    assert (q.shape, q.dtype) == (shape, "float32")
    rows = q if shape[0] <= shape[1] else q.T
    probe = np.random.default_rng(0).normal(size=(len(rows), 4))
    assert_allclose(rows @ (rows.T @ probe), 4 * probe, atol=1e-5)
    z = q * np.sqrt(max(shape)) / 2  # standard normal, as in a uniform draw
    assert_allclose([z.mean(), np.mean(z**4)], [0, 3], atol=0.05)
    assert abs(np.trace(q)) < 10
