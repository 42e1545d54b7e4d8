"""Figures that are no means do not depend on the batch size, and nor do their gradients."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from odin import backend as K, config, nnet as N, training as T
from odin.nnet.losses import squared_error

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(2, 7, 2))
LENGTHS = [3, 9, 1, 4, 9, 2, 20]
XS, YS = ([rng.normal(size=(n, 2)) for n in LENGTHS] for _ in range(2))


def rmse(output, target, mask=None):
    return K.sqrt(squared_error(output, target, mask))


def r2(output, target):
    return 1 - K.sum((output - target) ** 2) / K.sum((target - K.mean(target, 0)) ** 2)


def precision(output, target):
    return K.sum((output > 0) & (target > 0)) / K.sum(output > 0) + 0 * K.sum(output)


def median(output, target):
    errors = K.abs(output - target)[:, 0]
    return K.take(errors, K.argsort(errors))[K.shape(errors)[0] // 2]


def contrastive(output, target):
    return N.losses.cross_entropy(output @ target.T, K.arange(K.shape(output)[0]))


def log_softmax(z):
    return z - np.log(np.exp(z).sum(1, keepdims=True))


FIGURES = {
    "rmse": (rmse, np.sqrt(np.mean((X - Y) ** 2))),
    "r2": (r2, 1 - np.sum((X - Y) ** 2) / np.sum((Y - Y.mean(0)) ** 2)),
    "precision": (precision, np.sum((X > 0) & (Y > 0)) / np.sum(X > 0)),
    "median": (median, np.median(abs(X - Y)[:, 0])),
    "contrastive": (contrastive, -np.diag(log_softmax(X @ Y.T)).mean()),
    "sum": (lambda o, t: K.sum(K.abs(o - t)), abs(X - Y).sum()),
    "largest": (lambda o, t: K.max(K.abs(o - t)), abs(X - Y).max()),
    "deviation": (lambda o, t: K.std(o - t, ddof=1), np.std(X - Y, ddof=1)),
    "covariance": (lambda o, t: K.sum((o.T @ t) ** 2), np.sum((X.T @ Y) ** 2)),
    "neighbours": (
        lambda o, t: K.mean((o[1:] - t[:-1]) ** 2),
        np.mean((X[1:] - Y[:-1]) ** 2),
    ),
    "by place": (
        lambda o, t: K.sum(o[:, 0] * K.arange(K.shape(o)[0])),
        X[:, 0] @ np.arange(7),
    ),
    "flattened": (lambda o, t: K.mean(K.reshape(o - t, (-1,))) ** 2, np.mean(X - Y) ** 2),
}


@pytest.fixture(autouse=True)
def _in_float64():
    with config.override(floatx="float64"):
        yield


def identity(loss, metrics=(), *more, **options):
    model = N.Sequence([N.Dense(2, W_init=np.eye(2)), *more])
    return T.Trainer(model, loss, T.SGD(0.1), metrics, **options)


def test_the_root_of_a_mean_square():
    trainer = T.Trainer(N.Sequence([]), rmse, T.SGD())
    found = trainer.evaluate([[0.0], [4.0]], np.zeros((2, 1)), batch_size=1)
    assert found["loss"] == pytest.approx(8**0.5)


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_evaluation_and_validation_give_the_figure_of_all_rows(batch_size):
    trainer = identity(lambda o, t: 0 * K.mean(o), {k: f for k, (f, _) in FIGURES.items()})
    expected = {"loss": 0} | {name: value for name, (_, value) in FIGURES.items()}
    assert trainer.evaluate(X, Y, batch_size=batch_size) == pytest.approx(expected)
    batches = [(X[i : i + batch_size], Y[i : i + batch_size]) for i in range(0, 7, batch_size)]
    history = trainer.fit(X, Y, validation=batches)
    assert {name: history[f"val_{name}"][0] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("name", FIGURES)
def test_batches_that_make_one_update_count_as_one(name):
    def decayed(graph):
        return N.ComputationGraph(graph.outputs[0] * (1 + K.sum(graph.parameters[0] ** 2)))

    found = []
    for batch_size, accumulate in [(7, 1), (2, 4)]:
        trainer = identity(FIGURES[name][0], [r2], transform=decayed)
        history = trainer.fit(X, Y, 2, batch_size, False, accumulate=accumulate)
        found.append([*trainer.model.get_weights(), history["loss"], history["r2"]])
    for one, several in zip(*found, strict=True):
        assert_allclose(several, one, rtol=1e-9, atol=1e-12)


def worst(output, target, mask):
    return K.max(K.where(mask[..., None], -K.abs(output - target), -np.inf))


def spread(output, target, mask):
    errors, count = K.where(mask[..., None], output - target, 0), 2 * K.sum(mask)
    return K.sum(K.where(mask[..., None], errors - K.sum(errors) / count, 0) ** 2) / count


@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_sequences_of_unequal_length(batch_size):
    errors = np.concatenate(XS) - np.concatenate(YS)
    found = identity(rmse, [worst, spread]).evaluate(XS, YS, batch_size=batch_size)
    expected = [np.sqrt(np.mean(errors**2)), -abs(errors).min(), errors.var()]
    assert list(found.values()) == pytest.approx(expected)
    trainers = identity(spread), identity(spread)
    trainers[0].fit(XS, YS, batch_size=7)
    trainers[1].fit(XS, YS, batch_size=batch_size, accumulate=7)
    assert_allclose(*(trainer.model.get_weights()[0] for trainer in trainers))


def test_both_passes_of_an_update_see_the_same_noise():
    """Each kept output is 2 and its target 0, so the slope of the root mean square is known."""
    model = N.Sequence([N.Dense(1, W_init=1), N.Dropout(0.5)])
    trainer = T.Trainer(model, rmse, T.SGD(1), parameters=[model[0]])
    (loss,) = trainer.fit(np.ones((64, 1)), np.zeros((64, 1)), batch_size=16, accumulate=4)["loss"]
    assert model.get_weights()[0].item() == pytest.approx(1 - loss)


def test_a_stream_whose_batches_have_a_mask_only_at_times():
    def own(output, target, mask=None):
        errors = K.mean((output - target) ** 2, -1)
        return K.mean(errors) if mask is None else K.sum(errors * mask) / K.maximum(K.sum(mask), 1)

    batches = [([XS[1], XS[4]], [YS[1], YS[4]]), (XS[2:4], YS[2:4])]
    x, y = ([row for batch in batches for row in batch[i]] for i in range(2))
    assert identity(own, [rmse]).evaluate(batches) == pytest.approx(
        identity(own, [rmse]).evaluate(x, y)
    )
    trainers = identity(own), identity(own)
    trainers[0].fit(x, y)
    trainers[1].fit(batches, accumulate=2)
    assert_allclose(*(trainer.model.get_weights()[0] for trainer in trainers))
    with pytest.raises(ValueError, match="'loss' is no mean.*one form"):
        identity(lambda o, t, mask=None: K.sqrt(own(o, t, mask))).evaluate(batches)


def test_batches_of_several_lengths_without_a_mask_are_never_padded():
    batches = [(x[None], y[None]) for x, y in zip(XS, YS, strict=True)]
    errors = np.concatenate(XS) - np.concatenate(YS)
    assert identity(rmse).evaluate(batches)["loss"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    with pytest.raises(ValueError, match="'loss' (needs all outputs|is no mean).*mask"):
        identity(lambda o, t: K.std(o - t)).evaluate(batches)


TAGS = [(row[:, 0] > 0).astype(int) for row in YS]


@pytest.mark.parametrize(
    ("loss", "metrics", "data"),
    [
        (rmse, [precision, N.losses.absolute_error], (X, Y)),
        (rmse, [], (XS, YS)),
        (N.losses.cross_entropy, [N.losses.accuracy, N.CRF(2).loss], (XS, TAGS)),
        (N.losses.ctc, [], (XS, [[1]] * 6 + [[1, 1]])),
    ],
)
def test_sums_are_pooled_without_keeping_any_row(loss, metrics, data):
    trainer = identity(loss, {str(i): metric for i, metric in enumerate(metrics)})
    trainer.evaluate(*data)
    (evaluation,) = trainer._programs._programs.values()
    parts = [x for pooling in evaluation.poolings.values() for x in pooling.parts.values()]
    assert all(None not in x.shape for x in parts)


JOB = """
import numpy as np
from odin import backend as K, nnet as N, training as T
from tests.training.test_pooling import XS, Y, median, r2, rmse

def loss(output, target):
    return rmse(output, target) + median(output, target)

model = N.Sequence([N.Dense(2, W_init=np.eye(2)), lambda h: K.mean(h, 1)])
trainer = T.Trainer(model, loss, T.SGD(0.1), [r2])
history = trainer.fit(XS, Y, 2, 7, False, validation=(XS, Y))
if trainer.rank == 0:
    print(*np.ravel([*history.values()]), *model.get_weights()[0].ravel())
"""


def test_the_shares_of_two_processes_count_as_one_batch():
    places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"ODIN": "fusion=off,floatx=float64"}
    printed = [
        subprocess.check_output(
            [*launcher, sys.executable, "-c", JOB],
            cwd=Path(__file__).parents[2],
            env=environment,
            timeout=120,
        ).split()
        for launcher in ([], [shutil.which("mpiexec", path=places), "-n", "2"])
    ]
    assert len(printed[0]) == 12
    assert_allclose(*np.array(printed, float), rtol=1e-9)
