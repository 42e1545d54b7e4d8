"""Kinks, infinities and other values at which toolkits go wrong."""

import numpy as np
import pytest

from odin import backend as K
from tests.helpers import Case, check_all

INF = np.inf


def _slope(op):
    return lambda x: K.gradients(K.sum(op(x)), x)


def _known(rows):
    return [
        Case(op, lambda x, y=y: np.array(y, x.dtype), [np.asarray(x)], name=name, order=0)
        for name, (op, x, y) in rows.items()
    ]


def test_known_faults_of_other_toolkits(mode):
    column = np.float32([1, 2, 3]).reshape(1, 3, 1)
    rows = {
        "correlation": (lambda x: K.conv(x, [[[1]], [[0]], [[-1]]]), column, [[[-2]]]),
        "softmax": (K.softmax, np.float32([100, 0]), [1, 0]),
        "cross-entropy": (lambda x: -K.log_softmax(x)[1], np.float32([1e4, 0]), 1e4),
        "its gradient": (_slope(lambda x: -K.log_softmax(x)[1]), np.float32([1e4, 0]), [1, -1]),
        "average": (lambda x: K.pool(x, 3, "avg", 1, "same"), column, [[[1.5], [2], [2.5]]]),
        "maximum": (lambda x: (K.maximum(x, 1) - 1) * 2**40, 1 + 2**-40, 1),
    }
    check_all(_known(rows))


def test_gradients_at_kinks_and_infinities():
    half = np.log(0.5)
    masked = [[0, -INF, 0], [-INF, -INF, -INF]]
    rows = {
        "relu": (_slope(K.relu), [-1.0, 0, 1], [0, 0, 1]),
        "leaky relu": (_slope(lambda x: K.relu(x, 0.25)), [-1.0, 0, 1], [0.25, 0.25, 1]),
        "clip": (_slope(lambda x: K.clip(x, 0, 1)), [-1.0, 0, 1, 2], [0, 1, 1, 0]),
        "min": (_slope(K.min), [1.0, 2, 1], [0.5, 0, 0.5]),
        "std": (_slope(K.std), [2.0, 2], [0, 0]),
        "stop_gradient": (_slope(lambda x: x * K.stop_gradient(x)), [3.0], [3]),
        "softplus": (_slope(K.softplus), [-INF, -1e4, 0, 1e4, INF], [0, 0, 0.5, 1, 1]),
        "pool": (_slope(lambda x: K.pool(x[None, :, None], 3)), [1.0, 2, 2], [0, 1, 0]),
        "softmax": (K.softmax, masked, [[0.5, 0, 0.5], [0, 0, 0]]),
        "softmax'": (_slope(lambda x: K.softmax(x)[:, 0]), masked, [[0.25, 0, -0.25], [0, 0, 0]]),
        "log_softmax": (K.log_softmax, masked, [[half, -INF, half], [-INF] * 3]),
        "log_softmax'": (
            _slope(lambda x: K.log_softmax(x)[0, 0]),
            masked,
            [[0.5, 0, -0.5], [0] * 3],
        ),
        "logsumexp": (lambda x: K.logsumexp(x, 1), masked, [-half, -INF]),
        "logsumexp'": (_slope(lambda x: K.logsumexp(x, 1)), masked, [[0.5, 0, 0.5], [0, 0, 0]]),
    }
    check_all(_known(rows))


def test_a_declared_constant_is_never_folded_away():
    two, zero, index = K.constant(2.0), K.constant(0.0), K.constant([0])
    loss = K.constant(3.0) ** two + K.random_normal((), mean=zero)
    np.testing.assert_allclose(K.eval(K.gradients(loss, [two, zero])), [9 * np.log(3), 1], 1e-6)
    assert K.constant([5, 6])[index].eval({index: [-1]}).tolist() == [6]


def test_empty_axes():
    assert np.isnan(K.mean(np.zeros(0)))
    assert K.logsumexp(np.zeros(0)) == -INF
    x = K.placeholder((None, None, 2))
    results = [K.conv(x, np.ones((3, 2, 4)), 2, pad) for pad in ("same", "causal")]
    results += [K.pool(x, 2, mode, pad="same") for mode in ("max", "mean")]
    shapes = [y.shape for y in K.function([x], results)(np.zeros((5, 0, 2)))]
    assert shapes == [(5, 0, 4)] * 2 + [(5, 0, 2)] * 2


def test_integer_edges(mode):
    a, b = K.placeholder((3,), "int32"), K.placeholder((3,), "int32")
    lowest = np.iinfo("int32").min
    results = K.function([a, b], [a // b, a % b])([7, lowest, -7], [0, -1, 2])
    assert [y.tolist() for y in results] == [[0, lowest, -4], [0, 0, 1]]
    with pytest.raises(ValueError, match="negative integer"):
        K.function([a, b], a**b)([1, 2, 3], [2, -1, 0])
