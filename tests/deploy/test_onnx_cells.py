"""Loops in ONNX: stock cells become its own ops, and anything near them stays a `Loop`."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

from odin import backend as K, deploy, nnet as N
from tests.deploy.test_onnx import ERRORS, Converted, _in_a_new_folder, converted
from tests.helpers import normal

__all__ = ["_in_a_new_folder"]
F, H = 3, 4
SIZES = [(H, 6), (1, 1), (2, 0), (0, 3)]  # as many rows as units, to catch a mix-up of axes
sigmoid, tanh = K.sigmoid, K.tanh


def nodes(graph):
    for node in graph.node:
        yield node
        yield from (x for a in node.attribute if a.HasField("g") for x in nodes(a.g))


def loop_ops(path="model.onnx"):
    found = Counter(node.op_type for node in nodes(onnx.load(path).graph))
    return {op: found[op] for op in ("LSTM", "GRU", "RNN", "Loop") if found[op]}


def weights(*shapes):
    rng = np.random.default_rng(0)
    return [K.constant(rng.normal(size=shape) / 2, "float32") for shape in shapes]


def check_sizes(model, sizes=SIZES):
    """With gaps in the mask, a row of only padding, and NaN in the padding."""
    for rows, steps in sizes:
        arrays = {"x": normal(rows, steps, F)}
        if "mask" in model.model.inputs:
            arrays["mask"] = np.random.default_rng(1).random((rows, steps)) < 0.6
            arrays["mask"][1:2] = False
            arrays["x"][~arrays["mask"]] = np.nan
        if "h" in model.model.inputs:
            arrays["h"] = normal(rows, H)
        model.check(**arrays)


def randomised(layer):
    layer(np.zeros((1, 1, F), "float32"))
    for i, parameter in enumerate(layer.parameters):
        parameter.set_value(np.random.default_rng(i).normal(size=parameter.shape) / 2)
    return layer


def stack():
    cells = [N.LSTMCell(H), N.ResidualWrapper(N.GRUCell(H)), N.RNNCell(5)]
    return N.RNN(N.OutputProjectionWrapper(N.MultiRNNCell(cells), 2))


LAYERS = {
    "lstm": (lambda: N.LSTM(H, learn_state=True), {"LSTM": 1}),
    "peepholes": (lambda: N.LSTM(H, peepholes=True, backwards=True), {"LSTM": 1}),
    "last output": (lambda: N.GRU(H, learn_state=True, return_sequences=False), {"GRU": 1}),
    "both ways": (lambda: N.Bidirectional(N.GRU(H, reset_after=True)), {"GRU": 2}),
    "relu": (lambda: N.RNN(N.RNNCell(H, "relu")), {"RNN": 1}),
    "layers": (lambda: N.Sequence([N.LSTM(H), N.LSTM(2)]), {"LSTM": 2}),
    "cells in one loop": (stack, {"LSTM": 1, "GRU": 1, "RNN": 1}),
    "layer norm": (lambda: N.LSTM(H, layer_norm=True), {"Loop": 1}),
    "clipped": (lambda: N.LSTM(H, cell_clip=0.3), {"Loop": 1}),
    "projected": (lambda: N.LSTM(H, projection=H), {"Loop": 1}),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, masked):
    make, ops = LAYERS[name]
    inputs = {"x": K.placeholder((None, None, F))}
    inputs |= {"mask": K.placeholder((None, None), "bool")} if masked else {}
    model = converted(inputs, {"y": randomised(make())(**inputs)})
    assert loop_ops() == ops
    check_sizes(model)


def gru(x, h, update, hidden=lambda r, h, U: r * (h @ U + 0.5), gate=sigmoid):
    W, Ur, Uz, Un = weights((F, 3 * H), *[(H, H)] * 3)
    r, z, n = K.split(x @ W, 3, -1)
    r, z = sigmoid(r + h @ Ur), gate(z + h @ Uz - 1)
    return update(z, h, tanh(n + hidden(r, h, Un)))


def blend(z, h, n):
    return z * h + (1 - z) * n


def lstm(x, h, c, new_c=lambda f, c, i, g: f * c + i * g, shown=lambda old, new: tanh(new)):
    (W,) = weights((4 * H, H + F))
    gates = K.reshape((W @ K.concatenate([h, x], -1).T).T, (-1, H, 4))  # interleaved
    g, o, f, i = (gates[..., k] for k in range(4))
    new = new_c(sigmoid(f + 1), c, sigmoid(2 * i), tanh(g))
    return shown(c, new) * sigmoid(-o), new


def rnn(x, h):
    W, U = weights((F, H), (H, H))
    return tanh(x @ W + h @ U)


STEPS = {
    "gru": ("GRU", lambda x, h, c: (gru(x, h, blend), c)),
    "as a difference": ("GRU", lambda x, h, c: (gru(x, h, lambda z, h, n: (h - n) * z + n), c)),
    "the other gate": ("GRU", lambda x, h, c: (gru(x, h, lambda z, h, n: blend(z, n, h)), c)),
    "reset first": ("GRU", lambda x, h, c: (gru(x, h, blend, lambda r, h, U: (h * r) @ U), c)),
    "lstm": ("LSTM", lstm),
    "scaled state": ("RNN", lambda x, h, c: (rnn(K.sin(x), h * K.arange(4.0)), c)),
    "leaky": ("Loop", lambda x, h, c: (0.1 * h + 0.9 * rnn(x, h), c)),
    "reversed state": (
        "Loop",
        lambda x, h, c: (gru(x, h, lambda z, h, n: blend(z, h[:, ::-1], n)), c),
    ),
    "gates short of 1": (
        "Loop",
        lambda x, h, c: (gru(x, h, lambda z, h, n: blend(z, h, n * 0.99)), c),
    ),
    "tanh gate": ("Loop", lambda x, h, c: (gru(x, h, blend, gate=tanh), c)),
    "no reset": ("Loop", lambda x, h, c: (gru(x, h, blend, lambda r, h, U: h @ U), c)),
    "half reset": (
        "Loop",
        lambda x, h, c: (gru(x, h, blend, lambda r, h, U: r * (h @ U) + h @ U), c),
    ),
    "reset twice": (
        "Loop",
        lambda x, h, c: (gru(x, h, blend, lambda r, h, U: r * ((r * h) @ U)), c),
    ),
    "old c shown": ("Loop", lambda x, h, c: lstm(x, h, c, shown=lambda old, new: tanh(old))),
    "plain c shown": ("Loop", lambda x, h, c: lstm(x, h, c, shown=lambda old, new: new)),
    "c decays": ("Loop", lambda x, h, c: lstm(x, h, c, lambda f, c, i, g: 0.9 * f * c + i * g)),
    "h for c": ("Loop", lambda x, h, c: lstm(x, h, c, lambda f, c, i, g: f * h + i * g)),
    "a second memory": ("Loop", lambda x, h, c: (rnn(x, h), c + h)),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_are_judged_by_their_algebra(name):
    op, step = STEPS[name]
    x, h = K.placeholder((None, None, F)), K.placeholder((None, H))
    mask = K.placeholder((None, None), "bool")
    run = N.rnn_decorator(step, sequences="x", states=["h", "c"])
    histories = run(x, h, K.cos(h), mask=mask, backwards=len(name) % 2 == 0)
    outputs = {"y": histories[0], "last_h": histories.final[0], "last_c": histories.final[1]}
    model = converted({"x": x, "mask": mask, "h": h}, outputs)
    assert loop_ops() == {op: 1}
    check_sizes(model, SIZES[:3])


def test_what_the_ops_cannot_give_stays_a_loop():
    x, h = K.placeholder((H, None, F)), K.placeholder((H, H))
    mask = K.placeholder((H, None), "bool")
    run = N.rnn_decorator(lstm, sequences="x", states=["h", "c"])
    W, U, own = weights((F, H), (H, H), (H, H))

    def by_hand(step):
        return K.scan(step, h, (K.transpose(K.where(mask[..., None], x, 0), (1, 0, 2)), mask.T))[1]

    def shows_masked_rows(h, given):
        new = rnn(given[0], h)
        return K.where(given[1][:, None], new, h), new

    outputs = {
        "history of c": run(x, h, h, mask=mask)[1],
        "reset": run(x, h, h, mask=mask, reset=~mask)[0],
        "until": run(x, h, h, mask=mask, until=lambda h, c: h[:, 0] > 0)[0],
        "masked rows": by_hand(shows_masked_rows),
        "mask of units": by_hand(lambda h, v: (K.where(v[1], rnn(v[0], h), h),) * 2),
        "old state": by_hand(lambda h, v: (rnn(v[0], h), h)),
        "mixed rows": by_hand(lambda h, v: (rnn(v[0], h[::-1]),) * 2),
        "bias of a row": by_hand(lambda h, v: (tanh(v[0] @ W + h @ U + own),) * 2),
        "given weights": by_hand(lambda g, v: (tanh(v[0] @ W + g @ h),) * 2),
    }
    model = converted({"x": x, "mask": mask, "h": h}, outputs)
    assert loop_ops() == {"Loop": len(outputs)}
    check_sizes(model, SIZES[:1])


@pytest.mark.parametrize("rows", [None, 1])
def test_inputs_that_are_projected_or_looked_up(rows):
    x, ids = K.placeholder((rows, None, F)), K.placeholder((rows, None), "int64")
    W, U, b = weights((F, H), (H, H), (H,))
    run = N.rnn_decorator(lambda z, h: tanh(z + h @ U), sequences="z", states="h")
    embedded = N.RNN(N.EmbeddingWrapper(N.LSTMCell(H), 5, 2))
    outputs = {
        "y": run(x @ W + b, K.ones((K.shape(x)[0], H)))[0],
        "z": embedded(ids, mask=ids < 9),
    }
    model = converted({"x": x, "ids": ids}, outputs)
    assert loop_ops() == {"RNN": 1, "LSTM": 1}
    model.check(x=normal(1, 4, F), ids=[[9, 1, 9, 4]])
    with pytest.raises(ERRORS, match="out of range"):
        model(x=normal(1, 4, F), ids=[[9, 1, 7, 4]])


def test_steps_along_the_columns_of_a_product():
    v, (W, U) = K.placeholder((F,)), weights((F, 20), (H, H))
    last, _ = K.scan(lambda h, x: (tanh(x + h @ U), None), K.ones((2, H)), v @ W)
    converted({"v": v}, {"last": last}).check(v=normal(F))


def test_weights_on_the_left_of_any_sizes():
    x, (W,) = K.placeholder((None, F, None)), weights((H, F))
    model = converted({"x": x}, {"y": W @ x, "z": W @ K.sum(x, 0)})
    for rows, columns in SIZES:
        model.check(x=normal(rows, F, columns))


def test_a_state_with_other_rows_is_an_error():
    deploy.export_layer("model.safetensors", randomised(N.GRU(H)), (None, None, F))
    for rows in (1, 3):
        with pytest.raises(ERRORS):
            Converted()(x=normal(2, 5, F), gru_0=normal(rows, H))


class Wide(N.Cell):
    """It cuts, transposes and scales its weights within the step, and has a loop of its own."""

    def build(self, shape):
        self.W = self.parameter("W", (shape[-1] + self.units, 2 * self.units))
        self.V = self.parameter("V", (self.units, self.units))

    def call(self, x, h):
        gate, new = K.split(K.concatenate([x, h], -1) @ self.W, 2, -1)
        for _ in range(30):  # more nodes than a short loop may have
            new = K.softplus(new) - 1
        new, _ = K.scan(lambda v, _: (0.5 * (new + K.sin(v @ self.V)), None), new, length=20)
        h = sigmoid(gate) * h + ((0.5 * self.V) @ tanh(new).T).T
        h = K.mean((0.9 * self.V) @ K.stack([h, K.sin(h)], -1), -1)
        return h, h


@pytest.mark.parametrize(
    ("cell", "steps", "rnn_ops", "ops"),
    [
        (Wide, 1, True, {}),
        (Wide, None, True, {"Loop": 2}),
        (N.LSTMCell, None, True, {"LSTM": 1}),
        (N.GRUCell, 1, False, {}),
    ],
)
def test_the_quantizer_reaches_every_matrix(cell, steps, rnn_ops, ops):
    layer, x = N.RNN(cell(16)), normal(1, steps or 5, 16, dtype="float32")
    expected = layer(x).eval()
    deploy.export_layer("model.safetensors", layer, (1, steps, 16))
    model = deploy.Model("model.safetensors")
    model.to_onnx("model.onnx", rnn_ops=rnn_ops)
    assert loop_ops() == ops
    quantize_dynamic("model.onnx", "int8.onnx", extra_options={"EnableSubgraph": "Loop" in ops})
    arrays = map(onnx.numpy_helper.to_array, onnx.load("int8.onnx").graph.initializer)
    assert max(array.size for array in arrays if array.dtype == "float32") < 16 * 16
    feed = {"x": x} | {name: np.zeros((1, 16), "float32") for name in model.states}
    y, *_ = onnxruntime.InferenceSession("int8.onnx").run(None, feed)
    np.testing.assert_allclose(y, expected, atol=0.05)
