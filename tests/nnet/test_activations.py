"""Activations and dropout."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from odin import backend as K, nnet as N

X = np.array([[-4.0, -1.0, 0.5, 2.0, 1000.0]])


def antirectified(x):
    x = x - x.mean()
    return np.maximum(np.hstack([x, -x]) / np.linalg.norm(x), 0)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("elu", lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0))),
        ("gelu", lambda x: x * special.ndtr(x)),
        ("silu", lambda x: x * special.expit(x)),
        ("softsign", lambda x: x / (1 + abs(x))),
        ("hard_sigmoid", lambda x: np.clip(x + 3, 0, 6) / 6),
        ("antirectify", antirectified),
    ],
)
def test_values_and_gradients(name, reference):
    assert_allclose(getattr(N, name)(X), reference(X), atol=1e-12)
    x = K.variable(X, "float64")
    y = N.Dense(5, name, W_init=np.eye(5))(x)
    slopes = [(reference(X + d) - reference(X - d)).sum() / 2e-5 for d in np.eye(5) * 1e-5]
    assert_allclose(K.gradients(K.sum(y), x).eval()[0], slopes, atol=1e-6)


def test_randrectify_outside_training(mode):
    x = K.placeholder((None,))
    assert_allclose(K.function([x], N.randrectify(x))([-1, 2]), [-0.55, 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("shared_axes", "varying"),
    [("auto", [1]), ("channels", [2]), ("all", []), (1, [0, 2]), ((0, -1), [1]), ((), [0, 1, 2])],
)
def test_randrectify_shares_its_slopes(shared_axes, varying):
    x = K.placeholder((None, None, None))
    with K.training():
        slopes = N.randrectify(x, shared_axes=shared_axes).eval({x: -np.ones((3, 4, 5))}) * -1
    assert [axis for axis in range(3) if np.ptp(slopes, axis).any()] == varying
    assert ((slopes >= 0.3) & (slopes <= 0.8)).all()


def test_randrectify_learns_its_bounds():
    bounds = [K.variable(0.2), K.variable(0.4)]
    layer = N.RandomizedRectifier(*bounds)
    with K.training():
        y = K.sum(layer([[-1.0, 2.0]]))
    value, (by_lower, by_upper) = K.eval([y, K.gradients(y, bounds)])
    assert layer.parameters == N.ComputationGraph(y).find(N.roles.ACTIVATION_PARAMETER) == bounds
    assert by_lower + by_upper == pytest.approx(-1)
    assert value == pytest.approx(2 + 0.2 * by_lower + 0.4 * by_upper)
    for reversed_bounds in (bounds[::-1], (0.9, 0.1)):
        with pytest.raises(ValueError, match="lower .* greater than upper"):
            N.randrectify(X, *reversed_bounds)


def test_dropout_and_noise_act_only_in_training():
    ones = np.ones((100, 3, 100))
    assert (N.dropout(ones, 0.5) == 1).all()
    assert (N.Noise(1.0)(ones).eval() == 1).all()
    with K.training():
        dropped, noisy = K.eval([N.Dropout(0.75, shared_axes=1)(ones), N.Noise(2.0)(ones)])
    assert set(dropped.flat) == {0, 4}
    assert not np.ptp(dropped, 1).any()
    assert (dropped.mean(), noisy.mean(), noisy.std()) == pytest.approx((1, 1, 2), abs=0.06)
    with pytest.raises(ValueError, match="less than 1; got 1"):
        N.Dropout(1)
