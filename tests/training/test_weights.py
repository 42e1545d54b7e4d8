"""Weights, targets of their own length, and figures that do not depend on the batches."""

import numpy as np
import pytest
from sklearn.metrics import r2_score

from odin import backend as K, nnet as N, training as T
from odin.training.data.batches import Dataset, Table, pieces_of
from tests.training import tasks
from tests.training.models import At, classifier, table, tagger, weights
from tests.training.tasks import LABELS, ROW_WEIGHTS, STEP_WEIGHTS, TAGS, X


def padded(rows):
    width = max(map(len, rows))
    return np.array([np.pad(x, [(0, width - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in rows])


def mask_of(rows):
    return padded([np.ones(len(row), bool) for row in rows])


def directly(name, trainer):
    """The figures, from the model's output without any weights."""
    rows = trainer.predict(X)
    output, mask, tags = padded(rows), mask_of(X), padded(TAGS)
    if name == "several":
        arrays = output, padded(LABELS), mask, mask_of(LABELS)
        return {"loss": tasks.both(*arrays).eval(), "ctc": N.losses.ctc(*arrays)}
    each = {"classes": mask, "steps": padded(STEP_WEIGHTS)}.get(name, mask * ROW_WEIGHTS[:, None])
    if name == "ctc":
        losses = [N.losses.ctc(x[None], y[None]) for x, y in zip(rows, LABELS, strict=True)]
        figure = tasks.decoded(output, padded(LABELS), each, mask_of(LABELS) * each[:, :1])
        return {"loss": np.average(losses, weights=ROW_WEIGHTS), "decoded": figure}
    loss = trainer.model[-1].loss if name == "crf" else tasks.BALANCED
    return {
        "loss": loss(K.constant(output), tags, each).eval(),
        "accuracy": np.average(output.argmax(-1) == tags, weights=each),
        "f1": tasks.f1(output[mask], tags[mask], each[mask]),
    }


@pytest.mark.parametrize("name", tasks.NAMES)
def test_figures_are_the_same_at_any_batch_size(name):
    trainer, data, given = tasks.make(name, lr=0)
    expected = {key: float(value) for key, value in directly(name, trainer).items()}
    for size in (1, 4, 32):
        figures = trainer.evaluate(*data, batch_size=size, weights=given)
        assert figures == pytest.approx(expected, rel=1e-5)
    history = trainer.fit(*data, batch_size=3, weights=given, validation=(*data, given))
    assert history["loss"] == [pytest.approx(expected["loss"], rel=1e-5)]
    assert {name: history[f"val_{name}"][0] for name in expected} == pytest.approx(figures, 1e-5)


def trained(name, **options):
    trainer, data, given = tasks.make(name)
    history = trainer.fit(*data, epochs=2, weights=given, **options)
    return np.append(weights(trainer), history["loss"])


@pytest.mark.parametrize(("name", "truncate"), [*((n, None) for n in tasks.NAMES), ("steps", 4)])
def test_accumulated_batches_are_one_batch(name, truncate):
    expected = trained(name, batch_size=6, truncate=truncate)
    actual = trained(name, batch_size=2, accumulate=3, truncate=truncate)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)


def test_the_same_on_each_engine(engine):
    expected = trained("ctc", batch_size=11)
    np.testing.assert_allclose(trained("ctc", batch_size=6, accumulate=2), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("truncate", [None, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_accumulating_streams_and_truncated_batches(truncate, stream):
    results = []
    for size, accumulate in [(6, 1), (2, 3)]:
        K.set_seed(0)
        batches = [(X[i : i + size], TAGS[i : i + size]) for i in range(0, len(X), size)]
        options = {"batch_size": size, "accumulate": accumulate, "truncate": truncate}
        trainer = tagger(T.SGD(0.5))
        trainer.fit(*([batches] if stream else [X, TAGS]), **options)
        results.append(np.append(weights(trainer), trainer.optimizer.step.get_value()))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_batch_norm_moves_once_for_each_update_whatever_the_weights():
    norm, x = N.BatchNorm(momentum=0.5), np.arange(8.0).reshape(8, 1)
    trainer = T.Trainer(norm, N.losses.squared_error, T.SGD(0))
    trainer.fit(x, x, batch_size=3, accumulate=3, shuffle=False, weights=x[:, 0] > 5)
    assert norm.mean.get_value() == pytest.approx([3.5 / 2])


@pytest.mark.parametrize(("name", "truncate"), [("steps", 4), ("several", None)])
def test_a_run_resumes_to_the_same_bits(tmp_path, name, truncate):
    options = {"batch_size": 2, "accumulate": 2, "truncate": truncate}
    whole = trained(name, **options)
    trained(name, **options, checkpoint=tmp_path, callbacks=[At(1)])
    with pytest.raises(ValueError, match="'accumulate' is 2 there"):
        trained(name, **options | {"accumulate": 1}, checkpoint=tmp_path)
    assert trained(name, **options, checkpoint=tmp_path).tobytes() == whole.tobytes()


def test_a_run_resumes_with_a_loss_of_other_terms(tmp_path):
    def twice(output, target, mask=None):
        return sum(N.losses.squared_error(output, target, mask) / 2 for _ in range(2))

    x = np.arange(7.0)[:, None]
    for loss, callbacks in [(N.losses.squared_error, [At(1)]), (twice, [])]:
        trainer = T.Trainer(N.Dense(1, W_init=0), loss, T.SGD(0))
        history = trainer.fit(x, x, batch_size=3, checkpoint=tmp_path, callbacks=callbacks)
    assert history["loss"] == [pytest.approx(13)]


@pytest.mark.parametrize("ragged", [False, True])
def test_weights_of_steps_follow_truncation(ragged):
    trainer, given = tagger(T.SGD(0)), STEP_WEIGHTS if ragged else padded(STEP_WEIGHTS)
    history = trainer.fit(X, TAGS, batch_size=4, truncate=2, weights=given)
    assert history["loss"] == [pytest.approx(trainer.evaluate(X, TAGS, weights=given)["loss"])]
    expected = N.losses.cross_entropy(padded(trainer.predict(X)), padded(TAGS), padded(given))
    assert history["loss"] == [pytest.approx(expected)]


def test_a_weight_of_two_is_a_row_twice():
    (x, y), counts, results = table(12), np.arange(12) % 3, []
    for data, given in [((x, y), counts), ((x.repeat(counts, 0), y.repeat(counts)), None)]:
        K.set_seed(0)
        trainer = T.Trainer(N.Dense(2), N.losses.cross_entropy, T.SGD(1))
        trainer.fit(*data, epochs=2, weights=given)
        results.append(weights(trainer))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_weights_join_the_users_mask_and_cover_time_without_one():
    def total(output, target, mask=None):
        assert mask.ndim == 2
        return K.sum(mask)

    trainer, mask = T.Trainer(N.Sequence([N.Dense(2)]), total, T.SGD()), mask_of(X)
    for x, steps in [(padded(X), 12), ({"x": padded(X), "mask": mask}, mask.sum(1))]:
        figures = trainer.evaluate(x, padded(TAGS), weights=ROW_WEIGHTS)
        assert figures["loss"] == pytest.approx(np.sum(steps * ROW_WEIGHTS))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("steps", {"weights": ROW_WEIGHTS[1:]}, "weights has 10"),
        ("steps", {"weights": STEP_WEIGHTS[::-1]}, "the lengths and leading axes of y"),
        ("steps", {"weights": np.ones((11, 1))}, "the lengths and leading axes of y"),
        ("steps", {"weights": ROW_WEIGHTS - np.eye(11)[6]}, "0 or more. See row 6 of x"),
        ("steps", {"validation": (X, TAGS, [1])}, "validation: .*weights has 1"),
        ("steps", {"accumulate": 0}, "accumulate must be"),
        ("ctc", {"weights": STEP_WEIGHTS}, "one number for each row"),
        ("ctc", {"truncate": 4}, "targets of their own length"),
    ],
)
def test_mistakes(name, options, words):
    trainer, data, _ = tasks.make(name)
    with pytest.raises(ValueError, match=words):
        trainer.fit(*data, **options)


def test_weights_are_never_ignored():
    with pytest.raises(TypeError, match="weights needs y"):
        classifier().fit([table()], weights=np.ones(40))
    trainer = T.Trainer(N.Dense(1), lambda output, target: K.mean(output), T.SGD())
    with pytest.raises(TypeError, match="weighted.*takes no mask"):
        trainer.fit(*table(), weights=np.ones(40))


def test_an_accumulated_batch_that_is_not_finite_stops_the_update():
    (x, y), trainer = table(8), classifier()
    x[5, 0] = np.nan
    with pytest.raises(FloatingPointError, match="at step 1.*input 'x'"):
        trainer.fit(x, y, batch_size=4, accumulate=2, shuffle=False)
    assert np.isfinite(weights(trainer)).all() and trainer.optimizer.step.get_value() == 0


def test_a_row_with_too_few_frames_is_named():
    trainer, labels = tasks.make("ctc")[0], [*LABELS[:4], [1, 1, 2], *LABELS[5:]]
    for call in (trainer.fit, trainer.evaluate):
        with pytest.raises(ValueError, match="too few frames.*zero_infinity=True. See row 4 of x"):
            call(X, labels, batch_size=3)


@pytest.mark.parametrize("x", [X, [row[:3] for row in X]], ids=["ragged", "dense"])
@pytest.mark.parametrize("y", [[y[:2] for y in LABELS], [[1, 2]] * 11], ids=["ragged", "dense"])
def test_targets_of_their_own_length_in_any_form(x, y):
    trainer = T.Trainer(N.Sequence([N.Dense(3)]), N.losses.ctc, T.SGD())
    rows = zip(trainer.predict(x), y, strict=True)
    expected = np.mean([N.losses.ctc(row[None], np.array(labels)[None]) for row, labels in rows])
    for data in [(x, y), ([(x[:4], y[:4]), (x[4:], y[4:])],)]:
        assert trainer.evaluate(*data)["loss"] == pytest.approx(expected)


def test_such_targets_are_not_padded_to_the_width_of_the_inputs():
    data = Dataset([np.ones((n, 1)) for n in (90, 200)], [[1], [1, 2]], own_lengths=True)
    (piece,) = pieces_of(Table(data, 2))
    assert [x.shape[1] for x in piece.arrays()] == [200, 200, 8, 8]


def test_each_width_of_the_inputs_has_one_width_of_such_targets():
    x, y = ([np.ones((n, 1)) for n in sizes] for sizes in [(50, 50, 200, 200), (2, 12, 3, 40)])
    pieces = pieces_of(Table(Dataset(x, y, own_lengths=True), 1))
    assert {(a.shape[1], b.shape[1]) for a, _, b, _ in (p.arrays() for p in pieces)} == {
        (50, 16),
        (200, 64),
    }


def test_a_loss_gets_the_outputs_mask_only_by_its_name():
    def loss(output, target, target_mask):
        return N.losses.cross_entropy(output, target, target_mask)

    model = tagger().model
    with pytest.raises(TypeError, match=r"Write it as f\(output, target, mask=None\)"):
        T.Trainer(model, loss, T.SGD()).evaluate(X, TAGS)
    with pytest.raises(TypeError, match=r"\(output, target, mask=None\).*the mask by that name"):
        T.Trainer(model, lambda output, target, m: loss(output, target, m), T.SGD())


def test_attention_as_the_model_with_only_its_memory_padded():
    layer, x = N.MultiHeadAttention(1), np.ones((11, 12, 2)) * np.arange(12)[:, None]
    rows = T.Trainer(layer, N.losses.squared_error, T.SGD()).predict((x, X))
    np.testing.assert_allclose(rows[1], layer(x[1:2], X[1][None]).eval()[0], atol=1e-5)


@pytest.mark.parametrize("form", ["ragged", "dense", "stream"])
def test_an_epoch_metric_gets_the_elements_in_order(form):
    x, seen = [row[:3] for row in X] if form == "dense" else X, []
    y = [2 * row + 1 for row in x]
    metrics = {
        "keep": T.EpochMetric(lambda *pair: seen.extend(pair) or 0),
        "r2": T.EpochMetric(r2_score),
    }
    trainer = T.Trainer(N.Sequence([K.negative]), N.losses.squared_error, T.SGD(), metrics)
    data = ([(x[:5], y[:5]), (x[5:], y[5:])],) if form == "stream" else (x, y)
    figures = trainer.evaluate(*data, batch_size=4)
    np.testing.assert_array_equal(seen, [-np.concatenate(x), np.concatenate(y)])
    assert figures["r2"] == pytest.approx(r2_score(seen[1], seen[0]))


def test_an_epoch_metric_of_several_outputs():
    class Two(N.Layer):
        def call(self, x, mask=None):
            return {"steps": x, "rows": x[:, 0]}

    def loss(output, target, mask=None):
        return N.losses.cross_entropy(output["steps"], target["steps"], mask)

    seen = []
    metric = T.EpochMetric(lambda *pair: seen.extend(pair) or 0)
    y = {"rows": np.arange(11), "steps": TAGS}
    T.Trainer(Two(), loss, T.SGD(), metric).evaluate(X, y, batch_size=4, weights=STEP_WEIGHTS)
    kept = np.concatenate(STEP_WEIGHTS) > 0
    np.testing.assert_array_equal(seen[0]["steps"], np.concatenate(X)[kept])
    np.testing.assert_array_equal(seen[1]["steps"], np.concatenate(TAGS)[kept])
    np.testing.assert_array_equal(seen[0]["rows"], [row[0] for row in X])
    np.testing.assert_array_equal(seen[1]["rows"], y["rows"])


def test_mistakes_with_epoch_metrics():
    with pytest.raises(ValueError, match="mode must be one of max, min"):
        T.EpochMetric(tasks.f1, mode="highest")
    with pytest.raises(TypeError, match=r"function of \(output, target\)"):
        T.EpochMetric("f1")
    with pytest.raises(TypeError, match="a loss or a metric is a function"):
        T.Trainer(N.Dense(2), T.EpochMetric(tasks.f1), T.SGD())
    trainer = T.Trainer(N.Dense(2), N.losses.cross_entropy, T.SGD(), T.EpochMetric(lambda a, b: b))
    with pytest.raises(ValueError, match="must return one number"):
        trainer.evaluate(*table())
