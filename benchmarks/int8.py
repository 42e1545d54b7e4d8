"""Quantized models beside the same ones in float32: the C object, a frame, and the results.

The C is built with `-O2 -march=native` and called from C.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import special

from benchmarks import voice
from benchmarks.timing import in_turns, row
from examples import char_rnn
from odin import backend as K, deploy, nnet as N, training as T
from odin.native.cpu.compiler import find_compiler

DRIVER = """
#include "model.h"
void run(int frames, const char *x, long x_bytes, float *y) {
    static model_state s;
    model_reset(&s);
    for (int t = 0; t < frames; t++)
        model_run(&s, (const void *)(x + t * x_bytes), y + t * model_OUTPUT0_SIZE);
}
"""


def in_c(model: deploy.Model, name: str, frames: np.ndarray) -> tuple[Callable[[], None], int]:
    """A function that runs all `frames`, and the bytes of the model's object."""
    compiler = find_compiler()
    assert compiler is not None, "this benchmark needs a C compiler"
    program, *own = compiler.command
    command = [program, "-O2", "-march=native", *own, "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        model.to_c(Path(folder, "model.c"), {name: frames.shape[1:]})
        Path(folder, "driver.c").write_text(DRIVER)
        subprocess.run([*command, "-c", "model.c"], cwd=folder, check=True)
        linked = ["-shared", "driver.c", "model.o", "-o", "model.so", "-lm"]
        subprocess.run([*command, *linked], cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/model.so")
        size = Path(folder, "model.o").stat().st_size
    first, *_ = model.stream()(**{name: frames[0]}).values()
    ys = np.zeros((len(frames), *first.shape), "float32")

    def run() -> None:
        library.run(len(frames), frames.ctypes, ctypes.c_long(frames[0].nbytes), ys.ctypes)

    run()
    np.testing.assert_allclose(ys[0], first, atol=1e-4)
    return run, size


def in_python(model: deploy.Model, name: str, frames: np.ndarray) -> Callable[[], object]:
    stream = model.stream()
    return lambda: [stream(**{name: frame}) for frame in frames]


def compare(title: str, model: deploy.Model, name: str, frames: np.ndarray) -> list[dict]:
    models = {"int8": model.quantize(), "float32": model}
    built = {key: in_c(x, name, frames) for key, x in models.items()}
    ours, theirs = (size / 1000 for _, size in built.values())
    rows = [row(f"{title} in int8: the C object", ours, "float32", theirs, "KB")]
    places = {
        "in C": {key: run for key, (run, _) in built.items()},
        "in a Python stream": {key: in_python(x, name, frames) for key, x in models.items()},
    }
    for place, calls in places.items():
        ours, theirs = (seconds * 1e6 / len(frames) for seconds in in_turns(calls, 5).values())
        rows.append(row(f"{title} in int8: a frame {place}", ours, "float32", theirs, "us"))
    return rows


def silero() -> list[dict]:
    path, frames = (
        voice.installed("silero-vad", "silero_vad/data/silero_vad.onnx"),
        voice.frames(16000),
    )
    options = {"constants": {"sr": 16000}, "states": {"state": "stateN"}}
    model = deploy.from_onnx(path, shapes={"input": (1, frames.shape[1])}, **options)
    return compare("Silero VAD at 16 kHz", model, "input", frames[:, None])


def characters() -> list[dict]:
    """The model of examples/char_rnn.py, trained as that trains it."""
    alphabet, ids = char_rnn.encode(char_rnn.load_text())
    split = round(len(ids) * (1 - char_rnn.HELD_OUT))
    K.set_seed(0)
    layer = char_rnn.CharModel(len(alphabet))
    trainer = T.Trainer(layer, N.losses.cross_entropy, T.Adam(3e-3, clip_norm=5))
    trainer.fit(char_rnn.RandomPieces(ids[:split], 700, 32, 100))
    with tempfile.TemporaryDirectory() as folder:
        deploy.export_layer(Path(folder, "model"), layer, (None, None), "int64")
        model = deploy.Model(Path(folder, "model"))
    inputs, targets = char_rnn.consecutive_pieces(ids[split:], 100)

    def loss(model: deploy.Model) -> float:
        scores = special.log_softmax(model(x=inputs)["y"].astype("float64"), -1)
        return -np.take_along_axis(scores, targets[..., None], -1).mean()

    title, rise = "the character model", loss(model.quantize()) - loss(model)
    rows = compare(title, model, "x", inputs[0].astype("int64")[:, None, None])
    return [*rows, row(f"{title} in int8: the rise of its validation loss", rise, "", 0, "nats")]


def measure() -> list[dict]:
    return [*silero(), *characters()]
