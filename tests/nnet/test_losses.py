"""Losses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from odin import backend as K, nnet as N
from odin.nnet import losses

rng = np.random.default_rng(0)
OUTPUT, LABELS, TARGET = (
    rng.normal(size=(2, 4, 3)),
    rng.integers(0, 3, (2, 4)),
    rng.random((2, 4, 3)),
)
WEIGHTS = np.array([[1, 0.5, 0, 0], [0, 2, 1, 0]])
P = special.expit(OUTPUT)
CASES = [
    ("cross_entropy", LABELS, -(special.log_softmax(OUTPUT, -1) * np.eye(3)[LABELS]).sum(-1)),
    ("binary_cross_entropy", TARGET, -(TARGET * np.log(P) + (1 - TARGET) * np.log(1 - P)).mean(-1)),
    ("squared_error", TARGET, ((OUTPUT - TARGET) ** 2).mean(-1)),
    ("absolute_error", TARGET, abs(OUTPUT - TARGET).mean(-1)),
    ("accuracy", LABELS, OUTPUT.argmax(-1) == LABELS),
    ("accuracy", TARGET.round(), (P.round() == TARGET.round()).mean(-1)),
]


@pytest.mark.parametrize(("name", "target", "each"), CASES, ids=[case[0] for case in CASES])
def test_a_loss_is_a_weighted_mean_whatever_the_padding_holds(name, target, each):
    loss = getattr(losses, name)
    assert_allclose(loss(OUTPUT, target), each.mean())
    assert loss(OUTPUT, target, 0 * WEIGHTS) == 0
    output, target = OUTPUT.copy(), target.copy()
    output[WEIGHTS == 0], target[WEIGHTS == 0] = np.nan, -100 if target.ndim == 2 else np.inf
    output = K.variable(output, "float64")
    cost = loss(output, target, K.constant(WEIGHTS))
    value, gradient = K.eval([cost, K.gradients(cost, output)])
    assert_allclose(value, np.average(each, weights=WEIGHTS))
    assert np.isfinite(gradient).all()
    assert not gradient[WEIGHTS == 0].any()
    assert N.has_roles(cost, N.roles.COST)


def test_huge_logits_padding_and_bad_labels(mode):
    logits, labels = K.placeholder((None, 2)), K.placeholder((None,), "int64")
    loss = losses.cross_entropy(logits, labels)
    binary = losses.binary_cross_entropy(logits, K.ones_like(logits))
    f = K.function([logits, labels], [loss, binary, K.gradients(loss + binary, logits)])
    value, binary_value, gradient = f([[1e4, -1e4]], [1])
    assert (value, binary_value, gradient.tolist()) == (2e4, 5e3, [[1, -1.5]])
    for label in (2, -1):
        with pytest.raises(IndexError, match="label is out of range for the output's 2 classes"):
            f([[0, 0]], [label])
    errors, mask = K.placeholder((None,)), K.placeholder((None,))
    g = K.function([errors, mask], losses.absolute_error(errors, K.zeros_like(errors), mask))
    assert g([2, 9, 4], [1, 0, 1]) == g([2, 9, 4, np.nan, 7], [1, 0, 1, 0, 0]) == 3


def test_losses_never_broadcast():
    column, free = K.placeholder((None, 1)), K.placeholder((None, None))
    with pytest.raises(ValueError, match=r"\(None, 1\).*\(None,\).*never broadcast"):
        losses.squared_error(column, K.placeholder((None,)))
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2, 3\).*never broadcast"):
        losses.squared_error(column, free).eval({column: np.ones((2, 1)), free: np.ones((2, 3))})
    with pytest.raises(ValueError, match="without its last axis"):
        losses.cross_entropy(OUTPUT, LABELS[:, :1])
    with pytest.raises(ValueError, match="mask of shape"):
        losses.cross_entropy(OUTPUT, LABELS, WEIGHTS[:1])
    with pytest.raises(TypeError, match="labels must be integers"):
        losses.cross_entropy(OUTPUT, TARGET)
