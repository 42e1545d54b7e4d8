"""`ReduceLROnPlateau`, `SaveBest` and `TensorBoard`, in one run and over a resume."""

import pickle
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import odin
from odin import nnet as N, training as T
from tests.training.models import At, Scale, mean_output

LOSSES = [5, 3, 3, 4, 4, 4, 2, 6, 6]
DATA = (np.ones((2, 1)),) * 2


class Script(T.Callback):
    def on_epoch_end(self, run, logs):
        logs["val_loss"], logs["rate"] = LOSSES[run.epoch - 1], run.optimizer.lr.get_value()


def fit(*callbacks, epochs=9, **options):
    """Two steps an epoch, each of which takes the rate off `w`."""
    trainer = T.Trainer(Scale(), mean_output, T.SGD(1))
    return trainer.fit(*DATA, epochs, batch_size=1, callbacks=callbacks, **options)


def saved(path):
    odin.load(path, model := Scale())
    return model(1.0).eval()


def logged(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }


def by_epoch(history):
    return {name: list(enumerate(values, 1)) for name, values in history.items()}


@pytest.mark.parametrize("stops", [[], [6, 7, 11, 16]])
def test_a_run_in_one_go_or_in_parts(tmp_path, stops):
    for stop in [*stops, None]:
        callbacks = [
            T.TensorBoard(tmp_path / "log"),
            Script(),
            T.ReduceLROnPlateau(factor=0.5, patience=2, min_lr=0.1875),
            T.SaveBest(tmp_path / "new" / "best"),
        ]
        history = fit(*callbacks, At(stop), checkpoint=tmp_path / "run")
    assert history["rate"] == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.25]
    assert saved(tmp_path / "new" / "best") == 1 - 2 * sum(history["rate"][:7])
    assert logged(tmp_path / "log") == by_epoch(history)
    assert [type(pickle.loads(pickle.dumps(c))) for c in callbacks] == list(map(type, callbacks))


def test_the_rate_stops_at_its_floor():
    history = fit(Script(), T.ReduceLROnPlateau("val_loss", 0.25, 1, min_lr=0.125), epochs=6)
    assert history["rate"] == [1, 1, 1, 0.25, 0.125, 0.125]


def test_epochs_after_the_checkpoint_are_logged_once(tmp_path):
    fit(T.TensorBoard(tmp_path / "log"), epochs=2, checkpoint=tmp_path / "run")
    older = (tmp_path / "run" / "checkpoint.safetensors").read_bytes()
    with pytest.raises(ZeroDivisionError):
        fit(T.TensorBoard(tmp_path / "log"), At(9, lambda _: 1 / 0), checkpoint=tmp_path / "run")
    assert len(logged(tmp_path / "log")["loss"]) == 4
    (tmp_path / "run" / "checkpoint.safetensors").write_bytes(older)
    history = fit(T.TensorBoard(tmp_path / "log"), epochs=3, checkpoint=tmp_path / "run")
    assert logged(tmp_path / "log") == by_epoch(history)


@pytest.mark.parametrize(("mode", "w"), [("max", 0), ("min", -2)])
def test_an_epoch_metric_says_which_way_is_better(tmp_path, mode, w):
    metrics = {"figure": T.EpochMetric(lambda output, target: output.mean(), mode)}
    trainer = T.Trainer(Scale(), mean_output, T.SGD(1), metrics)
    callbacks = [T.SaveBest(tmp_path / "best", "val_figure"), T.EarlyStopping("val_figure")]
    history = trainer.fit(*DATA, 3, validation=DATA, callbacks=callbacks)
    assert history["val_figure"] == [0, -1, -2] and "figure" not in history
    assert saved(tmp_path / "best") == trainer.model.w.get_value() == w


def test_mistakes_are_found_before_training(tmp_path, monkeypatch):
    for optimizer, callback, words in [
        (T.SGD(lambda step: 0.1), T.ReduceLROnPlateau("loss"), "a fixed rate"),
        (T.SGD(), T.ReduceLROnPlateau(), "ReduceLROnPlateau monitors 'val_loss'"),
        (T.SGD(), T.SaveBest(tmp_path / "best", "lost"), "SaveBest monitors 'lost'"),
        (T.SGD(), T.SaveBest(tmp_path, "loss"), "is a folder"),
    ]:
        trainer = T.Trainer(N.Dense(1), mean_output, optimizer)
        with pytest.raises((TypeError, ValueError, OSError), match=words):
            trainer.fit(*DATA, callbacks=[T.TensorBoard(tmp_path), callback])
        assert optimizer.step.get_value() == 0
    with pytest.raises(ValueError, match="factor must be"):
        T.ReduceLROnPlateau(factor=10)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match=r"odin-nn\[tensorboard\]"):
        T.TensorBoard(tmp_path)
