"""Time and peak memory from the start of a new process to its first prediction.

One LSTM is run from ODIN's export, from ODIN's import of the Keras model, and by TensorFlow from
a SavedModel. Time includes starting Python. Files are in the operating system's cache.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.streaming import FEATURES, UNITS, export_lstm, lstm_weights, show
from benchmarks.timing import row
from odin import deploy

ROUNDS = 3

SCRIPT = """
import json, resource, sys, time
import numpy as np
x = np.ones((1, 20, {features}), "float32")
{predict}
last = np.asarray(y)[0, -1].tolist()
done = time.time()
try:  # on Linux, ru_maxrss starts from the parent's peak
    peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
except OSError:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([done, peak, last]))
"""
ODIN = "from odin import deploy\ny = deploy.Model({!r})(x=x)[{!r}]"
TENSORFLOW = "import tensorflow as tf\nmodel = tf.saved_model.load('saved')\ny = model.serve(x)"


def write_models(folder: Path) -> None:
    import keras

    export_lstm(folder / "exported")
    layers = [
        keras.Input((None, FEATURES), name="x"),
        keras.layers.LSTM(UNITS, return_sequences=True),
    ]
    model = keras.Sequential(layers)
    model.set_weights(lstm_weights(UNITS))
    model.export(str(folder / "saved"), verbose=False)
    deploy.from_tensorflow(model).save(folder / "imported")


def first_prediction(predict: str, folder: Path, cache: str) -> tuple[float, float, list[float]]:
    """Seconds, megabytes and the prediction, from a new process whose kernel cache is `cache`."""
    script = SCRIPT.format(features=FEATURES, predict=predict)
    environment = os.environ | {"ODIN_CACHE": str(folder / cache)}
    start = time.time()
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    done, peak, prediction = json.loads(process.stdout.splitlines()[-1])
    return done - start, peak / 1e6, prediction


def measure() -> list[dict]:
    """A row of time and a row of memory for each way that ODIN starts."""
    exported = ODIN.format("exported", "y")
    imported = ODIN.format("imported", "output_0")
    ways = {
        "TensorFlow": (TENSORFLOW, "warm"),
        "exported LSTM, warm kernel cache": (exported, "warm"),
        "exported LSTM, empty kernel cache": (exported, "empty{}"),
        "imported Keras LSTM, warm kernel cache": (imported, "warm"),
        "imported Keras LSTM, empty kernel cache": (imported, "imported{}"),
    }
    runs: dict[str, list] = {label: [] for label in ways}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_models(folder)
        expected = first_prediction(exported, folder, "warm")[2]
        first_prediction(imported, folder, "warm")
        for turn in range(ROUNDS):
            for label, (predict, cache) in ways.items():
                *figures, prediction = first_prediction(predict, folder, cache.format(turn))
                np.testing.assert_allclose(prediction, expected, atol=1e-5)
                runs[label].append(figures)
    medians = {label: [*map(statistics.median, zip(*runs[label], strict=True))] for label in ways}
    peer = medians.pop("TensorFlow")
    return [
        row(
            f"{what} to the first prediction, {label}",
            ours[i],
            "TensorFlow",
            peer[i],
            unit,
        )
        for i, (what, unit) in enumerate([("time", "s"), ("peak memory", "MB")])
        for label, ours in medians.items()
    ]


if __name__ == "__main__":
    show(measure())
