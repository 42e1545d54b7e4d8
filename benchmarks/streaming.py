"""Latency of a streamed, exported LSTM at batch 1, beside ONNX Runtime's LSTM op.

Both sides carry the state from call to call, have the same weights, and are timed in turns.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import in_turns, row
from odin import backend as K, deploy, nnet as N

FEATURES, UNITS = 32, 128
ROUNDS = 15


def lstm_weights(units: int) -> list[np.ndarray]:
    """Input weights, recurrent weights and bias, with the gates in the order i, f, g, o."""
    rng = np.random.default_rng(0)
    shapes = [(FEATURES, 4 * units), (units, 4 * units), (4 * units,)]
    return [rng.uniform(-0.1, 0.1, shape).astype("float32") for shape in shapes]


def export_lstm(path: Path, units: int = UNITS) -> None:
    """Export an LSTM that is written as a user would write it."""
    W, U, b = (K.variable(value, "float32") for value in lstm_weights(units))

    @N.rnn_decorator(sequences="x", states=["h", "c"])
    def step(x, h, c):
        i, f, g, o = K.split(x @ W + h @ U + b, 4, axis=-1)
        c = K.sigmoid(f) * c + K.sigmoid(i) * K.tanh(g)
        return K.sigmoid(o) * K.tanh(c), c

    inputs = {"x": K.placeholder((None, None, FEATURES), "float32")}
    inputs |= {name: K.placeholder((None, units), "float32") for name in "hc"}
    run = step(**inputs)
    outputs = {"y": run[0], "next_h": run.final[0], "next_c": run.final[1]}
    deploy.export(path, inputs, outputs, states={"h": "next_h", "c": "next_c"})


def onnx_gates(array: np.ndarray) -> np.ndarray:
    """An LSTM's weights in the order and layout of ONNX."""
    i, f, g, o = np.split(array, 4, axis=-1)
    return np.concatenate([i, o, f, g], axis=-1).T[None]


def onnx_session(nodes: list, inputs: dict, outputs: dict, weights: dict, threads: int) -> Any:
    """`inputs` and `outputs` give the shape of each name."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def typed(shapes: dict) -> list:
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    arrays = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "peer", typed(inputs), typed(outputs), arrays)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def onnx_lstm(threads: int, units: int = UNITS) -> Any:
    """A session from `x` of (time, 1, features), `h` and `c` to `y`, `next_h` and `next_c`."""
    from onnx import helper

    W, U, b = map(onnx_gates, lstm_weights(units))
    weights = {"W": W, "U": U, "b": np.concatenate([b, np.zeros_like(b)], axis=1)}
    state = [1, 1, units]
    node = helper.make_node(
        "LSTM", ["x", *weights, "", "h", "c"], ["y", "next_h", "next_c"], hidden_size=units
    )
    inputs = {"x": ["time", 1, FEATURES], "h": state, "c": state}
    outputs = {"y": ["time", *state], "next_h": state, "next_c": state}
    return onnx_session([node], inputs, outputs, weights, threads)


def onnx_stream(threads: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function from (time, 1, features) to (time, 1, 1, units) that carries its state."""
    session = onnx_lstm(threads)
    h = c = np.zeros((1, 1, UNITS), "float32")

    def call(x: np.ndarray) -> np.ndarray:
        nonlocal h, c
        y, h, c = session.run(None, {"x": x, "h": h, "c": c})
        return y

    return call


def compare(model: deploy.Model, steps: int) -> dict:
    x = np.random.default_rng(1).standard_normal((1, steps, FEATURES), "float32")
    time_major, stream = x.swapaxes(0, 1).copy(), model.stream()
    # The peer gets the better of one thread and its own default.
    peers = {f"threads={n}": functools.partial(onnx_stream(n), time_major) for n in (1, 0)}
    for _ in range(3):
        ours = stream(x=x)["y"].ravel()
        for peer in peers.values():
            np.testing.assert_allclose(ours, peer().ravel(), atol=1e-5)
    seconds = in_turns({"ODIN": functools.partial(stream, x=x), **peers}, ROUNDS)
    label = f"streamed LSTM {FEATURES} to {UNITS}, batch 1, steps a call: {steps}"
    best = min(seconds[name] for name in peers)
    return row(label, seconds["ODIN"] * 1e6, "ONNX Runtime", best * 1e6, "us")


def measure() -> list[dict]:
    """One row for one step a call, and one for 100."""
    with tempfile.TemporaryDirectory() as folder:
        export_lstm(Path(folder, "lstm"))
        model = deploy.Model(Path(folder, "lstm"))
    return [compare(model, steps) for steps in (1, 100)]


def show(rows: list[dict]) -> None:
    line = "{label}: ODIN {odin:.4g} {unit}, {peer} {peer_value:.4g} {unit}"
    print("\n".join(line.format(**figures) for figures in rows))


if __name__ == "__main__":
    show(measure())
