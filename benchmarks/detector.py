"""A frame of a voice detector, streamed from Python, beside ONNX Runtime's Conv and LSTM ops.

The shape is that of a pretrained detector: a spectrum by a strided convolution 256 wide, four
small convolutions and an LSTM of 128. The weights are random, and the same on both sides.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.streaming import onnx_gates, onnx_session
from benchmarks.timing import in_turns, row
from odin import backend as K, deploy, nnet as N

SAMPLES, WINDOW, HOP, BINS, UNITS = 640, 256, 128, 129, 128
ENCODER = [(128, 1), (64, 2), (64, 2), (128, 1)]  # channels and stride


class Detector(N.Layer):
    def __init__(self):
        super().__init__()
        self.spectrum = N.Conv(2 * BINS, WINDOW, HOP, b_init=None)
        self.encoder = [
            N.Conv(channels, 3, stride, "same", activation="relu", b_init=0.1)
            for channels, stride in ENCODER
        ]
        self.rnn, self.readout = N.RNN(N.LSTMCell(UNITS, forget_bias=0)), N.Dense(1)

    def call(self, x, h, c):
        real, imaginary = K.split(self.spectrum(x[..., None]), 2, axis=-1)
        x = K.sqrt(real * real + imaginary * imaginary)
        for convolution in self.encoder:
            x = convolution(x)
        y, (h, c) = self.rnn.run(x, state=(h, c))
        return {"y": K.sigmoid(self.readout(K.relu(y))), "next_h": h, "next_c": c}


def exported(detector: Detector) -> deploy.Model:
    inputs = {"x": K.placeholder((None, SAMPLES), "float32")}
    inputs |= {name: K.placeholder((None, UNITS), "float32") for name in "hc"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "detector")
        deploy.export(path, inputs, detector(*inputs.values()), {"h": "next_h", "c": "next_c"})
        return deploy.Model(path)


def onnx_stream(detector: Detector, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function of (1, 1, samples) that carries its state."""
    from onnx.helper import make_node

    cell = detector.rnn.cell
    W, U, b = (onnx_gates(x.get_value()) for x in (cell.W, cell.U, cell.b))
    weights = {"W": W, "U": U, "b": np.concatenate([b, np.zeros_like(b)], axis=1)}
    weights |= {"V": detector.readout.W.get_value(), "d": detector.readout.b.get_value()}
    weights |= {"basis": detector.spectrum.W.get_value().T, "halves": np.array([BINS, BINS])}
    nodes = [
        make_node("Conv", ["x", "basis"], ["spectrum"], strides=[HOP]),
        make_node("Mul", ["spectrum", "spectrum"], ["squares"]),
        make_node("Split", ["squares", "halves"], ["real", "imaginary"], axis=1),
        make_node("Add", ["real", "imaginary"], ["power"]),
        make_node("Sqrt", ["power"], ["x0"]),
    ]
    for i, (layer, (_, stride)) in enumerate(zip(detector.encoder, ENCODER, strict=True)):
        weights |= {f"W{i}": layer.W.get_value().T, f"b{i}": layer.b.get_value()}
        operands, spacing = [f"x{i}", f"W{i}", f"b{i}"], {"auto_pad": "SAME_UPPER"}
        nodes.append(make_node("Conv", operands, [f"sum{i}"], strides=[stride], **spacing))
        nodes.append(make_node("Relu", [f"sum{i}"], [f"x{i + 1}"]))
    operands = ["steps", "W", "U", "b", "", "h", "c"]
    nodes += [
        make_node("Transpose", [f"x{len(ENCODER)}"], ["steps"], perm=[2, 0, 1]),
        make_node("LSTM", operands, ["", "next_h", "next_c"], hidden_size=UNITS),
        make_node("Relu", ["next_h"], ["positive"]),
        make_node("MatMul", ["positive", "V"], ["product"]),
        make_node("Add", ["product", "d"], ["logit"]),
        make_node("Sigmoid", ["logit"], ["y"]),
    ]
    state = [1, 1, UNITS]
    inputs = {"x": [1, 1, SAMPLES], "h": state, "c": state}
    outputs = {"y": [1, 1, 1], "next_h": state, "next_c": state}
    session = onnx_session(nodes, inputs, outputs, weights, threads)
    h = c = np.zeros(state, "float32")

    def call(x: np.ndarray) -> np.ndarray:
        nonlocal h, c
        y, h, c = session.run(None, {"x": x, "h": h, "c": c})
        return y

    return call


def calls() -> dict[str, Callable[[], object]]:
    """One frame on each side, once they are seen to agree."""
    x, detector = np.random.default_rng(1).standard_normal((1, SAMPLES), "float32"), Detector()
    stream = exported(detector).stream()
    # The peer gets the better of one thread and its own default.
    peers = {f"threads={n}": functools.partial(onnx_stream(detector, n), x[None]) for n in (1, 0)}
    for _ in range(3):
        ours = stream(x=x)["y"]
        for peer in peers.values():
            np.testing.assert_allclose(ours, peer(), atol=1e-5)
    return {"ODIN": functools.partial(stream, x=x), **peers}


def measure() -> list[dict]:
    seconds = in_turns(calls())
    label, ours = "a frame of a voice detector, streamed from Python", seconds.pop("ODIN")
    return [row(label, ours * 1e6, "ONNX Runtime", min(seconds.values()) * 1e6, "us")]
