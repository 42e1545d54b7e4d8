"""Decoding agrees with teacher forcing, and a wide beam with trying every output."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from odin import backend as K, nnet as N

rng = np.random.default_rng(0)
MASK = np.arange(4) < np.array([[4], [2], [3], [1]])
SOURCE = np.where(MASK, rng.integers(0, 5, MASK.shape), -1)
END = 1


@pytest.fixture(scope="module")
def model():
    """A model with weights large enough to make searching matter, and its log-probabilities."""
    model = N.Seq2Seq(5, 3, 4)
    source, target = K.placeholder((None, None), "int64"), K.placeholder((None, None), "int64")
    mask = K.placeholder((None, None), "bool")
    logits = K.function([source, target, mask], model(source, target, mask))
    draw = np.random.default_rng(3).normal
    model.set_weights([draw(0, 1.2, v.shape) for v in model.variables])
    return model, lambda target: log_softmax(logits(SOURCE, target, MASK), -1)


def score(log_p, tokens):
    live = np.cumsum(tokens == END, 1) - (tokens == END) == 0
    return (np.take_along_axis(log_p(tokens), tokens[..., None], -1)[..., 0] * live).sum(1)


def test_greedy_decoding_follows_the_teacher_forced_logits(model, engine):
    model, log_p = model
    tokens, lengths, scores, attention = model.decode(SOURCE, MASK, 6)
    live = np.arange(6) < lengths[:, None]
    assert_array_equal(tokens, np.where(live, log_p(tokens).argmax(-1), END))
    assert_array_equal(lengths, [[*row[:-1], END].index(END) + 1 for row in tokens])
    assert_allclose(scores, score(log_p, tokens), atol=1e-5)
    assert_allclose((attention * MASK[:, None]).sum(-1), live, atol=1e-6)


def test_a_wide_beam_finds_the_best_output(model):
    model, log_p = model
    every = [score(log_p, np.tile(t, (4, 1))) for t in itertools.product(range(3), repeat=3)]
    tokens, _, scores, _ = model.decode(SOURCE, MASK, 3, beam=30)
    assert_allclose(scores, np.max(every, 0), atol=1e-5)
    assert_allclose(scores, score(log_p, tokens), atol=1e-5)
    assert (scores > model.decode(SOURCE, MASK, 3).scores + 1e-3).any()


def test_a_row_decodes_as_it_does_alone_and_after_pickling(model):
    model, _ = model
    together = model.decode(SOURCE, MASK, 5, beam=2)
    alone = pickle.loads(pickle.dumps(model)).decode(SOURCE[1:2, :2], None, 5, beam=2)
    assert_array_equal(together.tokens[1], alone.tokens[0])
    assert_allclose(together.attention[1, :, :2], alone.attention[0], atol=1e-6)


def test_feature_vectors_deep_cells_and_loading_before_the_first_decode():
    features = np.where(MASK[..., None], rng.normal(size=(4, 4, 2)), np.nan)
    trained, fresh = (N.Seq2Seq(None, 3, 2, cell="gru", layers=2) for _ in range(2))
    expected = trained.decode(features, MASK, 3)
    assert trained.built
    fresh.set_named_weights({k: v.get_value() for k, v in trained.named_variables().items()})
    assert_allclose(fresh.decode(features, MASK, 3).scores, expected.scores, equal_nan=False)


def test_a_target_mask_reaches_the_loss_and_hides_its_padding(model):
    model, log_p = model
    target, masks = np.array([[2, 1, -9]] * 4), (MASK, np.array([[1, 1, 0]] * 4))
    loss = N.losses.cross_entropy(model(SOURCE, target, masks), target, model.output_mask(masks))
    assert_allclose(loss.eval(), -score(log_p, target[:, :2]).mean() / 2, rtol=1e-5)
    assert model.output_mask(MASK) is None
