"""A Keras LSTM or GRU after `from_tensorflow`, beside ODIN's own layer with the same weights.

Both run as a `Model` on whole sequences, and are timed in turns. Each masks the steps whose
features are all zero, as Keras's `Masking` does.
"""

import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.streaming import show
from benchmarks.timing import assert_agree, in_turns, row
from odin import backend as K, deploy, nnet as N

FEATURES, UNITS, STEPS = 32, 128, 100
BATCHES, ROUNDS = (1, 32), 5
FORMS = ("plain", "last step", "masked", "bidirectional", "masked bidirectional")


def in_keras(kind: str, form: str) -> Any:
    import keras

    rnn = getattr(keras.layers, kind)(UNITS, return_sequences=form != "last step")
    layers = [keras.layers.Masking()] if "masked" in form else []
    layers.append(keras.layers.Bidirectional(rnn) if "bidirectional" in form else rnn)
    return keras.Sequential([keras.Input((None, FEATURES), name="x"), *layers])


def in_odin(kind: str, form: str, weights: list[np.ndarray]) -> deploy.Model:
    """ODIN's own layer, with `weights` from Keras, whose biases are those of a new layer."""
    options = {"reset_after": True, "gate_bias": 0.0} if kind == "GRU" else {}
    rnn = getattr(N, kind)(UNITS, return_sequences=form != "last step", **options)
    layer = N.Bidirectional(rnn) if "bidirectional" in form else rnn
    x = K.placeholder((None, None, FEATURES), "float32")
    y = layer(x, mask=K.any(K.not_equal(x, 0), -1) if "masked" in form else None)
    cells = [layer.forward.cell, layer.backward.cell] if layer is not rnn else [rnn.cell]
    for i, cell in enumerate(cells):
        for variable, value in zip((cell.W, cell.U), weights[3 * i :], strict=False):
            blocks = np.split(value, value.shape[1] // UNITS, 1)
            if kind == "GRU":  # Keras has the update gate first
                blocks[:2] = blocks[1::-1]
            variable.set_value(np.hstack(blocks))
    with tempfile.TemporaryDirectory() as folder:
        deploy.export(Path(folder, "model"), {"x": x}, {"output_0": y})
        return deploy.Model(Path(folder, "model"))


def measure() -> list[dict]:
    """A row for each layer, form and batch size."""
    rng, rows = np.random.default_rng(0), []
    for kind, form in itertools.product(("LSTM", "GRU"), FORMS):
        live = in_keras(kind, form)
        models = {"imported": deploy.from_tensorflow(live)}
        models["own"] = in_odin(kind, form, live.get_weights())
        for batch in BATCHES:
            valid = np.arange(STEPS) < rng.integers(STEPS // 2, STEPS, (batch, 1))
            x = rng.normal(size=(batch, STEPS, FEATURES)).astype("float32") * valid[..., None]
            ours, theirs = (model(x=x)["output_0"] for model in models.values())
            if form == "masked":  # in the padding, Keras repeats the last output
                ours, theirs = ours[valid], theirs[valid]
            assert_agree([ours], [theirs], f"{form} {kind}", 1e-4)
            calls = {name: functools.partial(model, x=x) for name, model in models.items()}
            ms = {name: 1e3 * seconds for name, seconds in in_turns(calls, ROUNDS).items()}
            label = f"imported Keras {kind}, {form}, batch {batch}"
            rows.append(row(label, ms["imported"], "ODIN's own layer", ms["own"], "ms"))
    return rows


if __name__ == "__main__":
    show(measure())
