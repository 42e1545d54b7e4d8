"""A graph holds what was written, and the passes give it one normal form."""

import numpy as np
import onnx
import onnxruntime
import pytest

from odin import backend as K, deploy, nnet as N, training as T
from odin.graph import serialize, walk
from odin.graph.passes.normal_form import normal_form
from odin.graph.passes.simplify import simplify
from tests.helpers import normal

UNITS = 8
W = K.variable(normal(UNITS, UNITS) / 3, "float64")  # (out, in), as PyTorch has it
BIAS = K.variable(normal(UNITS, seed=1), "float64")
XS = K.placeholder((None, None, UNITS), "float64")
DATA = normal(5, 3, UNITS, seed=2)


def ops(*outputs):
    return [x.op.name for x in walk.with_bodies(walk.toposort(outputs))]


def last_state(step, xs=XS):
    return K.scan(lambda h, x: (step(h, x), None), K.zeros_like(xs[0]), xs)[0]


def work_of_step(y):
    """What the loop under `y` does in a step, without the views that cost nothing."""
    (scan,) = (x for x in walk.toposort(simplify(normal_form([y]))) if x.op.name == "scan")
    body = walk.toposort(scan.attrs["loop"].nexts)
    return sorted(x.op.name for x in body if x.inputs and x.op.name not in ("reshape", "broadcast"))


SPELLINGS = {
    "transposed": lambda h, x: K.tanh((W @ h.T).T + x + BIAS),
    "columns": lambda h, x: K.tanh(W @ h.T + x.T + BIAS[:, None]).T,
    "einsum": lambda h, x: K.tanh(K.einsum("oi,bi->bo", W, h) + x + BIAS),
    "einsum by columns": lambda h, x: K.tanh(K.einsum("oi,bi->ob", W, h).T + x + BIAS),
    "sum over the last axis": lambda h, x: K.tanh(K.sum(W * h[:, None], -1) + x + BIAS),
    "sum over the middle": lambda h, x: K.tanh(K.sum(h[:, :, None] * W.T, 1) + x + BIAS),
    "a batch of columns": lambda h, x: K.tanh((W @ h[:, :, None])[:, :, 0] + x + BIAS),
    "a batch of rows": lambda h, x: K.tanh((h[:, None] @ W.T[None])[:, 0] + x + BIAS),
}


@pytest.mark.parametrize("rows", [None, 1, 3])
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_spellings_of_a_product_have_one_form_and_one_gradient(name, rows):
    xs, data = K.placeholder((None, rows, UNITS), "float64"), DATA[:, :rows]
    plain = last_state(lambda h, x: K.tanh(h @ W.T + x + BIAS), xs)
    spelt = last_state(SPELLINGS[name], xs)
    assert work_of_step(spelt) == work_of_step(plain) == ["add", "add", "dot", "tanh"]
    both = [[y, *K.gradients(K.sum(y * y), [W, BIAS, xs])] for y in (spelt, plain)]
    for actual, expected in zip(*K.function([xs], both)(data), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-12, 1e-12)


def test_gates_that_are_cut_from_columns_lose_their_transposes():
    both = K.concatenate([W, W * 2])

    def step(h, x):
        z = both @ h.T
        return (K.sigmoid(z[:UNITS]) * K.tanh(z[UNITS:] + x.T) / K.sum(z * z + 1, 0)).T

    h = np.zeros(DATA.shape[1:])
    for x in DATA:
        z = h @ both.eval().T
        h = np.tanh(z[:, UNITS:] + x) / (1 + np.exp(-z[:, :UNITS])) / (z * z + 1).sum(1)[:, None]
    np.testing.assert_allclose(last_state(step).eval({XS: DATA}), h, 1e-12)
    assert "transpose" not in work_of_step(last_state(step))


@pytest.mark.parametrize("seed", range(40))
def test_any_product_with_weights_keeps_its_value(seed):
    random = np.random.default_rng(seed)
    size = dict(zip("bhkjnm", random.choice([1, 2, 8, 9], 6).tolist(), strict=True))

    def some(always, perhaps):
        chosen = [*always, *(c for c in perhaps if random.random() < 0.5)]
        return "".join(random.permutation(chosen))

    left, right = some("bk", "hjm"), some("kn", "hjm")
    result = some("bn", sorted({"h", "m"} & {*left, *right}))
    data, weights = normal(2, *map(size.get, left)), normal(*map(size.get, right), seed=1)
    xs, w = K.placeholder(data.shape, "float64"), K.variable(weights, "float64")
    letters = "".join(dict.fromkeys(result + left + right))

    def aligned(x, own):
        x = K.transpose(x, [own.index(c) for c in letters if c in own])
        return K.reshape(x, [size[c] if c in own else 1 for c in letters])

    def step(_, x):
        summed = K.sum(aligned(x, left) * aligned(w, right), range(len(result), len(letters)))
        return (), (K.einsum(f"{right},{left}->{result}", w, x), summed)

    for y in K.function([xs], K.scan(step, (), xs)[1], backend="numpy")(data):
        expected = np.einsum(f"t{left},{right}->t{result}", data, weights)
        np.testing.assert_allclose(y, expected, 1e-12, 1e-12)


def masked_loss(x, mask):
    @N.rnn_decorator(sequences=["x"], states=["h"])
    def step(x, h):
        h = K.log(K.sigmoid((W @ h.T).T + K.sqrt(x)))
        return K.scan(lambda h, _: (K.sin(h), None), h, length=3)[0]

    (h,) = step(x=x, h=K.zeros_like(x[:, 0]), mask=mask).final
    return K.sum(h * h)


def test_a_saved_graph_holds_what_was_written():
    mask = K.placeholder((None, None), "bool")
    gradient = K.gradients(masked_loss(XS, mask), W)
    data, arrays = serialize.encode([XS, mask], [gradient])
    inputs, (loaded,) = serialize.decode(data, arrays)
    written = ops(loaded)
    counts = [written.count(name) for name in ("scan", "log", "log1p", "sin", "loop_gradient")]
    assert counts == [2, 1, 0, 1, 1]
    normal_ops = ops(*normal_form([loaded]))
    assert {"log1p", "cos"} <= set(normal_ops) and not {"log", "loop_gradient"} & set(normal_ops)

    flags = np.arange(3) < np.array([3, 1, 2, 3, 2])[:, None]
    padded = np.where(flags[:, :, None], abs(DATA), -1)  # its root is NaN
    by_row = K.function([XS], K.gradients(masked_loss(XS, None), W))
    expected = sum(by_row(row[None, :n]) for row, n in zip(padded, flags.sum(1), strict=True))
    np.testing.assert_allclose(K.function(inputs, loaded)(padded, flags), expected, 1e-10)


def test_a_masked_step_may_end_in_a_transpose():
    @N.rnn_decorator(sequences="x", states=["h", "y"])
    def step(x, h, y=None):
        return h, (W @ K.log(x).T).T

    data, mask = abs(normal(UNITS, 2, UNITS)), np.arange(2) < np.arange(UNITS)[:, None] % 3
    _, y = step(x=np.where(mask[..., None], data, 0), h=K.zeros((UNITS, 1), "float64"), mask=mask)
    value, slope = K.eval([y, K.gradients(K.sum(y), W)])
    logs = np.log(data) * mask[..., None]
    np.testing.assert_allclose(value, logs @ W.get_value().T, 1e-12)
    np.testing.assert_allclose(slope, np.tile(logs.sum((0, 1)), (UNITS, 1)), 1e-12)


def test_a_loop_that_takes_one_tensor_twice_gives_each_use_its_gradient():
    other = K.placeholder(XS.shape, "float64")
    total = K.scan(lambda h, xy: (h + K.sum(xy[0] * xy[1] ** 2), None), 0.0 * BIAS[0], (XS, other))
    graph = N.ComputationGraph(K.gradients(total[0], [XS, other])).replace({other: XS})
    first, second = K.function([XS], graph.outputs)(DATA)
    np.testing.assert_allclose([first, second], [DATA**2, 2 * DATA**2], 1e-12)


def test_a_second_derivative_runs_each_loop_once():
    loss = K.sum(last_state(lambda h, x: K.tanh(K.concatenate([x, h], 1) @ K.tile(W, (2, 1)))))
    slope = K.gradients(loss, XS)
    penalty = loss + K.sum(slope * slope)
    function = K.function([XS], [penalty, K.gradients(penalty, W)])
    assert function.explain().count("loop '<lambda>'") == 1
    assert function.explain().count("loop '") == 5  # and one back through each use of the others


def mish(x):
    return x * np.tanh(np.logaddexp(0, x))


def test_a_composite_op_keeps_its_name_and_runs_by_its_definition(engine):
    y = K.mish(XS)
    inside = last_state(lambda h, x: K.mish(h + x))
    assert y.attrs["loop"].name == "mish" and y.inputs == (XS,)
    assert "composite" in ops(inside) and "composite" not in ops(*normal_form([y, inside]))
    slopes = [K.gradients(K.sum(z), XS) for z in (y, inside)]
    value, state, slope, last_slope = K.function([XS], [y, inside, *slopes])(DATA[:1])
    np.testing.assert_allclose([value[0], state, K.mish(DATA[0])], [mish(DATA[0])] * 3, 1e-12)
    difference = (mish(DATA[:1] + 1e-6) - mish(DATA[:1] - 1e-6)) / 2e-6
    np.testing.assert_allclose([slope, last_slope], [difference] * 2, atol=1e-8)


def test_a_composite_op_is_saved_streamed_and_known_to_onnx(tmp_path):
    layer = N.Sequence([N.Dense(4, "mish"), N.GRU(4), N.Dense(2, "mish")])
    x = DATA.astype("float32")
    expected = layer(x).eval()
    deploy.export_layer(tmp_path / "model.odin", layer, (None, None, UNITS))
    stream = deploy.Model(tmp_path / "model.odin").stream()
    pieces = [stream(x=x[:, :1])["y"], stream(x=x[:, 1:])["y"]]
    np.testing.assert_allclose(np.concatenate(pieces, 1), expected, 1e-5, 1e-6)

    given = K.placeholder((None, None, UNITS))
    deploy.export(tmp_path / "op.odin", {"x": given}, {"y": K.mish(given)})
    deploy.Model(tmp_path / "op.odin").to_onnx(tmp_path / "op.onnx")
    assert onnx.load(tmp_path / "op.onnx").graph.node[0].op_type == "Mish"
    (y,) = onnxruntime.InferenceSession(tmp_path / "op.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, mish(x), 1e-5, 1e-6)


def test_a_model_with_a_composite_op_keeps_its_padded_batches():
    model = N.Sequence([N.Dense(4, "mish"), N.GRU(4), N.Dense(UNITS, "mish")])
    rows = [DATA[i, : 1 + i % 3].astype("float32") for i in range(5)]
    trainer = T.Trainer(model, N.losses.squared_error, T.SGD(0.1))
    alone = [np.square(model(row[None]).eval() - row).mean(-1).ravel() for row in rows]
    np.testing.assert_allclose(trainer.evaluate(rows, rows)["loss"], np.hstack(alone).mean(), 1e-5)
