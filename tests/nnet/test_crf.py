"""The CRF beside a count of all rows of tags."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

import odin
from odin import backend as K, config, nnet as N
from tests.helpers import check, normal

MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]], bool)
TAGS = np.where(MASK, np.arange(20).reshape(5, 4) ** 2 % 7 % 3, -1)
WEIGHTS = [normal(3, 3), normal(3), normal(3, seed=1)]


def all_paths(scores, transitions, start, end):
    if not len(scores):
        return {(): 0.0}
    return {
        path: scores[range(len(path)), path].sum()
        + sum(transitions[pair] for pair in itertools.pairwise(path))
        + (start[path[0]] + end[path[-1]])
        for path in itertools.product(range(3), repeat=len(scores))
    }


def costs(scores, *weights):
    paths = [all_paths(row[valid], *weights) for row, valid in zip(scores, MASK, strict=True)]
    rows = zip(paths, TAGS, MASK, strict=True)
    return np.array([logsumexp(list(p.values())) - p[tuple(tags[at])] for p, tags, at in rows])


def built(weights=WEIGHTS):
    crf = N.CRF(3)
    crf.set_named_weights(dict(zip(["transitions", "start", "end"], weights, strict=True)))
    return crf


def test_the_loss_and_its_gradients(mode):
    def loss(scores, *weights):
        with config.override(floatx="float64"):
            graph = N.ComputationGraph((crf := N.CRF(3)).loss(scores, TAGS, MASK))
        return graph.replace(dict(zip(crf.parameters, weights, strict=True))).outputs[0]

    scores = np.where(MASK[..., None], normal(5, 4, 3), np.nan)
    check(loss, lambda *arrays: costs(*arrays).mean(), scores, *WEIGHTS, free=False)


def test_weights_of_rows_and_no_mask():
    scores, weights = normal(5, 4, 3), np.array([1, 2, 0, 0.5, 0])
    each, crf = costs(scores, *WEIGHTS), built()
    loss = crf.loss(K.constant(scores, "float64"), TAGS, MASK * weights[:, None]).eval()
    assert loss == pytest.approx(np.average(each, weights=weights), rel=1e-5)
    assert crf.loss(scores[:1], TAGS[:1]).eval() == pytest.approx(each[0], rel=1e-5)


def test_a_transition_may_be_forbidden():
    weights = [np.where(np.arange(9).reshape(3, 3) == 6, -np.inf, WEIGHTS[0]), *WEIGHTS[1:]]
    crf, scores = built(weights), normal(5, 4, 3)
    loss = crf.loss(scores[:2], TAGS[:2], MASK[:2])
    assert loss.eval() == pytest.approx(costs(scores, *weights)[:2].mean(), rel=1e-5)
    assert np.isfinite(K.gradients(loss, crf.transitions).eval()).all()


def test_decoding_finds_the_best_tags_and_survives_saving(tmp_path):
    scores, mask = normal(40, 4, 3), np.tile(MASK, (8, 1))
    rows = [row[valid] for row, valid in zip(scores, mask, strict=True)]
    expected = [list(max(paths := all_paths(row, *WEIGHTS), key=paths.get)) for row in rows]
    crf = built()
    assert crf.decode(scores, mask) == expected
    assert expected != [row.argmax(1).tolist() for row in rows]
    odin.save(tmp_path / "crf", crf)
    odin.load(tmp_path / "crf", again := N.Layer.from_config(crf.get_config()))
    assert again.decode(rows) == expected
    np.testing.assert_allclose(again(scores).eval(), scores, rtol=1e-6)


def test_mistakes():
    with pytest.raises(ValueError, match=r"N.Dense\(3\)"):
        N.CRF(3)(normal(1, 2, 4))
    with pytest.raises(ValueError, match="3 tags"):
        N.CRF(3).decode(normal(1, 2, 1))
    with pytest.raises(ValueError, match="out of range"):
        N.CRF(3).loss(normal(5, 4, 3), TAGS).eval()
