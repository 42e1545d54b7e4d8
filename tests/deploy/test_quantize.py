"""`Model.quantize`, against the same graphs on weights that NumPy has rounded."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file

from odin import backend as K, cli, config, deploy, nnet as N
from odin.backend.compile.int8 import factored
from odin.utils import tensorfile
from tests.deploy.c.building import CC, SECOND_CC, each_build, exported

FIXTURE = Path(__file__).parent / "fixtures" / "quantized_v2.safetensors"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rounded(array, within):
    scale = np.abs(array).max(within, keepdims=True) / 127
    return np.rint(array / np.where(scale == 0, 1, scale)) * scale


def pair(build, time=None):
    """The quantized model of `build(weight)`, and one whose weights were rounded beforehand."""

    def model(round_first):
        rng = np.random.default_rng(0)

        def weight(shape, within, stored_as=None, dtype="float32"):
            """Its channels differ in size, so that a scale along another axis shows. One is 0."""
            gains = 2.0 ** rng.uniform(-6, 0, np.zeros(shape).sum(within, keepdims=True).shape)
            gains.flat[1 % gains.size] *= gains.size == 1
            array = (rng.normal(0, 0.3, shape) * gains).astype(dtype)
            array = rounded(array, within) if round_first else array
            return K.variable(array.reshape(stored_as or shape), dtype)

        return exported(*build(weight), time=time)

    return model(False).quantize(), model(True)


def outside_loops(weight):
    x, ids = K.placeholder((None, 6, 34)), K.placeholder((None, 3), "int64")
    table, tied, wide = weight((40, 34), 1), weight((34, 70), 0), weight((50, 48), 0)
    long = K.tile(x, (1, 1, 17))
    outputs = {
        "plain": x @ weight((34, 150), 0),
        "transposed": x @ weight((33, 34), 1).T,
        "sliced": x @ wide[16:, 1::2] + x[..., :16] @ wide[:16, :24],
        "flat": x @ K.reshape(weight((34, 40), 0, stored_as=(34 * 40,)), (34, 40)),
        "merged": x @ K.reshape(weight((2, 17, 4, 10), (0, 1)), (34, 40)),
        "picked": x @ weight((2, 34, 20), 1)[1],
        "joined": x @ K.concatenate([weight((34, 32), 0), -weight((34, 33), 0) * 2], 1),
        "looked_up": table[ids],
        "tied_table": x @ table.T,
        "tied_matrix": K.tanh(x @ tied) @ tied.T,
        "on_the_left": weight((36, 34), 1) @ K.transpose(x, (0, 2, 1)),
        "heads": K.einsum("btk,tkn->btn", x, weight((6, 34, 9), 1)),
        "long": long @ weight((578, 5), 0),
        "one_column": K.tile(long, (1, 1, 2)) @ weight((1156, 1), 0),
        "conv": K.conv(x, weight((3, 34, 12), (0, 1)), dilation=2),
        "groups": K.conv(x, weight((3, 17, 24), (0, 1)), groups=2),
        "depthwise": K.conv(x, weight((31, 1, 34), (0, 1)), pad="same", groups=34),
        "spread": K.conv_transpose(x, weight((3, 34, 12), (0, 1)), strides=2),
    }
    return {"x": x, "ids": ids}, outputs


def inside_loops(weight):
    xs, ids = K.placeholder((None, None, 21)), K.placeholder((None, None), "int64")
    joined, left, inner = weight((61, 40), 0), weight((40, 40), 1), weight((40, 40), 0)
    table, out = weight((30, 40), 1), weight((40, 70), 0)

    def step(h, given):
        x, token = given
        h = K.tanh(K.concatenate([x, h], -1) @ joined + (left @ h.T).T + table[token])
        h, _ = K.scan(lambda g, _: (K.tanh(g @ inner + h), None), h, K.zeros((9,)))
        return h, (h @ out, h @ table.T)

    _, (ys, logits) = K.scan(step, K.zeros((K.shape(xs)[1], 40)), (xs, ids))
    return {"x": xs, "ids": ids}, {"y": ys, "logits": logits}


def arrays_for(build, rows):
    rng = np.random.default_rng(1)
    x, ids = ((rows, 6, 34), (rows, 3)) if build is outside_loops else ((5, rows, 21), (5, rows))
    return {"x": rng.normal(size=x).astype("float32"), "ids": rng.integers(30, size=ids)}


def assert_agree(found, expected):
    """The bound is each channel's own, and far below the step of int8."""
    for name, y in found.items():
        bound = 1e-4 * np.abs(expected[name]).max(tuple(range(y.ndim - 1)))
        assert (np.abs(y - expected[name]) <= bound).all(), name


def large_floats(arrays):
    return [x.shape for x in arrays if x.dtype.kind == "f" and x.size >= 500]


def floats_in_c(model, shapes):
    """The length of each array of floats in a model's C."""
    model.to_c("model.c", shapes)
    bodies = re.findall(r"const f32 weights.*?\*/(.*?)};", Path("model.c").read_text(), re.DOTALL)
    return [body.count(",") + 1 for body in bodies]


@pytest.fixture(scope="module", params=[outside_loops, inside_loops])
def case(request):
    """How the graph is built, its quantized model, and the reference. Neither has kernels."""
    with config.override(fusion=False):
        return request.param, *pair(request.param, {} if request.param is outside_loops else None)


def test_the_file_holds_int8_and_runs_on_each_engine(case, engine):
    build, model, reference = case
    model.save("model.safetensors")
    assert not large_floats(load_file("model.safetensors").values())
    arrays = arrays_for(build, 7)
    assert_agree(deploy.Model("model.safetensors", engine)(**arrays), reference(**arrays))


def test_kernels_read_int8(case, monkeypatch):
    from odin.native.cpu.runtime import Resources

    packed, packer = [], Resources.packer
    monkeypatch.setattr(Resources, "packer", lambda *xs: packed.append(xs[-1]) or packer(*xs))
    build, model, reference = case
    model = pickle.loads(pickle.dumps(model))
    for rows in (1, 2):
        arrays = arrays_for(build, rows)
        assert_agree(model(**arrays), reference(**arrays))
        assert_agree(model.stream()(**arrays), reference(**arrays))
    assert set(packed) == {"int8"}


@pytest.mark.parametrize("threads", [1, 2])
def test_products_of_any_size_in_a_loop(threads):
    """More terms than one pass adds, and columns for several panels, threads and a tail."""

    def build(weight):
        xs, W = K.placeholder((None, None, 1101)), weight((1101, 333), 0)
        h = K.zeros((K.shape(xs)[1], 1))
        _, ys = K.scan(lambda h, x: (K.tanh((x + h) @ W)[:, :1], (x + h) @ W), h, xs)
        return {"x": xs}, {"y": ys}

    with config.override(fusion=False):
        model, reference = pair(build)
    config.update(threads=threads)
    model = pickle.loads(pickle.dumps(model))
    for rows in (1, 2, 5, 13):
        x = np.random.default_rng(0).normal(size=(6, rows, 1101))
        assert_agree(model(x=x), reference(x=x))


def test_a_matrix_state_reads_int8_in_each_of_its_lines():
    def build(weight):
        xs, W = K.placeholder((None, None, 34, 12)), weight((34, 40), 0)

        def step(S, x):
            return S / 2 + x[..., None] * W[:, None], K.sum(S, (2, 3)) @ W

        return {"x": xs}, {"y": K.scan(step, K.zeros((K.shape(xs)[1], 34, 12, 40)), xs)[1]}

    with config.override(fusion=False):
        model, reference = pair(build)
    model, x = pickle.loads(pickle.dumps(model)), np.random.default_rng(0).random((3, 2, 34, 12))
    assert_agree(model(x=x), reference(x=x))


def test_products_take_the_whole_range_of_floats():
    """The rows of a call differ in size, and the last panel is narrow."""

    def build(weight):
        xs, W, tied = K.placeholder((None, None, 37)), weight((37, 150), 0), weight((37, 30), 1)

        def step(h, x):
            return h * 0.5, ((x * h) @ W, (x * h) @ tied)

        _, (ys, zs) = K.scan(step, K.ones((K.shape(xs)[1], 1)), xs)
        return {"x": xs}, {"table": tied[K.cast(xs[..., 0] > 0, "int64")], "y": ys, "z": zs}

    model, reference = pair(build)
    sizes = np.array([1e-30, 1, 1e19, 1e27, 1e37, 0, 1e30])[:, None]
    x = (np.random.default_rng(0).normal(size=(3, 7, 37)) * sizes).astype("float32")
    x[:, 5, -1] = -3e38
    sizes[5] = 3e38
    in_c = each_build(model, [{"x": x}], [CC, [*CC, "-DODIN_PLAIN"]])
    with config.override(fusion=False):
        expected = pickle.loads(pickle.dumps(reference))(x=x)
    for found in (model(x=x), *(found for ((_, found),) in in_c)):
        for name in "yz":
            np.testing.assert_allclose(found[name] / sizes, expected[name] / sizes, atol=1e-5)


def test_c_holds_int8(case):
    build, model, reference = case
    arrays = arrays_for(build, 1 if build is outside_loops else 3)
    floats = floats_in_c(model, {name: x.shape for name, x in arrays.items()})
    assert max(floats) < 500 and len(floats) < 31  # the taps of the depthwise filter
    for ((status, found),) in each_build(model, [arrays], [[*CC, "-DODIN_PLAIN"], SECOND_CC]):
        assert status == 0
        assert_agree(found, reference(**arrays))


def in_onnx(model, arrays):
    model.to_onnx("model.onnx")
    graph = onnx.load("model.onnx").graph
    assert not large_floats(map(onnx.numpy_helper.to_array, graph.initializer))
    results = onnxruntime.InferenceSession("model.onnx").run(None, arrays)
    return dict(zip(model.outputs, results, strict=True)), {x.op_type for x in graph.node}


def test_onnx_holds_int8(case):
    build, model, reference = case
    arrays = arrays_for(build, 3)
    assert_agree(in_onnx(model, arrays)[0], reference(**arrays))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_onnx_keeps_its_stock_cells_and_comes_back(name):
    config.update(fusion=False)
    x = K.placeholder((None, None, 16))
    model = exported({"x": x}, {"y": getattr(N, name)(32)(x)}).quantize()
    arrays = {"x": np.random.default_rng(0).normal(size=(2, 9, 16)).astype("float32")}
    found, ops = in_onnx(model, arrays)
    assert name in ops and "Loop" not in ops
    assert_agree(found, model(**arrays))
    assert_agree(deploy.from_onnx("model.onnx").quantize()(**arrays), found)


def test_float64_stays_float64():
    def build(weight):
        x = K.placeholder((2, 40), "float64")
        return {"x": x}, {"y": x @ weight((40, 30), 0, dtype="float64")}

    model, reference = pair(build)
    arrays = {"x": np.random.default_rng(0).normal(size=(2, 40))}
    (((_, in_c),),) = each_build(model, [arrays], [CC])
    for found in (model(**arrays), in_c, in_onnx(model, arrays)[0]):
        np.testing.assert_allclose(found["y"], reference(**arrays)["y"], atol=1e-13)


def test_a_pytorch_module_with_weight_norm():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(16, 32, 3))
            self.gru, self.out = torch.nn.GRU(32, 32, batch_first=True), torch.nn.Linear(32, 40)

        def forward(self, x):
            return self.out(self.gru(self.conv(x).mT)[0])

    config.update(fusion=False)
    torch.manual_seed(0)
    model, x = deploy.from_torch(Net(), {"x": (1, 16, 8)}), torch.randn(1, 16, 8).numpy()
    small = model.quantize()
    np.testing.assert_allclose(
        in_onnx(small, {"x": x})[0]["output_0"], model(x=x)["output_0"], 0, 0.01
    )
    assert max(floats_in_c(small, {})) < 500


def dense_model():
    config.update(fusion=False)
    K.set_seed(0)
    x, net = K.placeholder((None, 40)), N.Sequence([N.Dense(32, "tanh"), N.Dense(2)])
    basis = K.constant(np.random.default_rng(0).normal(size=(40, 40)), "float32")
    return exported({"x": x}, {"y": net(x @ basis)}, metadata={"rates": [1]})


def test_the_copy_is_independent_and_a_second_one_changes_nothing():
    model, x = dense_model(), np.ones((1, 40))
    before, small = model(x=x)["y"], model.quantize()
    small.metadata["rates"].append(2)
    np.testing.assert_array_equal(model(x=x)["y"], before)
    small.save("once.safetensors")
    for tensor in model._tensors.values():
        if hasattr(tensor, "set_value"):
            tensor.set_value(tensor.get_value() + 1)
    small.quantize().save("twice.safetensors")
    assert Path("once.safetensors").read_bytes() == Path("twice.safetensors").read_bytes()
    assert model.metadata == {"rates": [1]} and small._tensors.keys() == model._tensors.keys()


def test_its_layer_has_the_rounded_weights_as_float_parameters():
    model, x = dense_model(), np.ones((1, 40), "float32")
    layer = model.quantize().to_layer()
    described = [
        [(p.name, p.shape, p.roles) for p in y.parameters] for y in (layer, model.to_layer())
    ]
    assert described[0] == described[1]
    np.testing.assert_allclose(K.eval(layer(x)), model.quantize()(x=x)["y"], rtol=1e-6)


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_refused(number):
    x, W = K.placeholder((1, 40)), np.ones((40, 40))
    W[3, 4] = number
    with pytest.raises(ValueError, match="weight 'W' holds NaN or infinity"):
        exported({"x": x}, {"y": x @ K.variable(W, name="W")}).quantize()


def test_what_no_product_applies_stays_as_it_is():
    config.update(fusion=False)
    x, ids = K.placeholder((40, 40)), K.placeholder((None,), "int64")
    values = np.random.default_rng(0).normal(size=(40, 40))
    mask = K.constant(np.where(values > 0, values, -np.inf), "float32")
    outputs = {"added": x + K.variable(values), "small": x @ K.variable(values[:, :9])}
    outputs |= {"mask": mask[ids], "curved": x @ K.exp(K.variable(values))}
    outputs |= {"scores": K.variable(np.where(values > 0, values, -1e4))[ids]}
    outputs |= {"counts": K.constant(np.rint(values * 9), "float32")[ids]}
    model = exported({"x": x, "ids": ids}, outputs)
    np.testing.assert_equal(model.quantize()(x=values, ids=[1, 2]), model(x=values, ids=[1, 2]))
    model.quantize().save("model.safetensors")
    assert tensorfile.read_header("model.safetensors")[0]["version"] == 1


def test_scores_beside_a_mask_are_not_taken_for_int8():
    config.update(fusion=False)
    x, ids = K.placeholder((2, 40)), K.placeholder((2,), "int64")
    values = np.random.default_rng(0).normal(size=(40, 40))
    W, masked = K.variable(values), K.variable(np.where(values > 0, values, -1e9))
    outputs = {"y": x @ W, "stored": masked[ids], "made": K.where(values > 0, W, -1e9)[ids]}
    model = exported({"x": x, "ids": ids}, outputs).quantize()
    arrays = {"x": np.eye(2, 40, dtype="float32"), "ids": np.array([1, 2])}
    model.to_onnx("model.onnx")
    from_runtime = onnxruntime.InferenceSession("model.onnx").run(None, arrays)
    (((_, in_c),),) = each_build(model, [arrays], [CC])
    for found in (from_runtime, in_c.values()):
        np.testing.assert_allclose([*found], [*model(**arrays).values()], rtol=1e-6)


def test_only_multiples_are_factored():
    rng = np.random.default_rng(0)
    levels, scale = rng.integers(-50, 50, (3, 20, 9)), rng.uniform(0, 1e-20, (3, 1, 9))
    array = (levels * scale).astype("float32")
    np.testing.assert_allclose(np.multiply(*factored(array)), array, rtol=1e-6)
    array[2, 5, 5] += 1e-3 * scale[2, 0, 5]
    assert factored(array) is None
    counts = np.tile(np.arange(10, dtype="float32"), (7, 1))
    assert (found := factored(counts)) is None or (np.multiply(*found) == counts).all()


def test_a_stored_file_opens_and_tells_an_older_odin_to_upgrade():
    found = deploy.Model(FIXTURE)(x=np.eye(32))["y"]
    expected = rounded(np.sin(np.arange(1024.0)).reshape(32, 32), 0)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(deploy.FormatError, match=r"version 2, but this ODIN reads up .* Upgrade"):
        tensorfile.read(FIXTURE, "model", 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"levels": "0"', '"levels": "1"'),
        ('"scale": "1"', '"scale": "0"'),
        ("[32, 32]", "[32, 33]"),
    ],
)
def test_a_damaged_file_is_refused(old, new):
    document, arrays = tensorfile.read(FIXTURE, "model", 2)
    text = json.dumps({key: x for key, x in document.items() if key not in ("kind", "version")})
    assert old in text
    tensorfile.write("bad.safetensors", "model", 2, json.loads(text.replace(old, new)), arrays)
    with pytest.raises(deploy.FormatError, match="not a valid model"):
        deploy.Model("bad.safetensors")


def test_the_command_writes_a_third_of_the_bytes(capsys):
    config.update(fusion=False)
    x = K.placeholder((None, None, 32))
    deploy.export("model.safetensors", {"x": x}, {"y": N.GRU(64)(x)})
    for extra in ([], ["--int8"]):
        assert cli.main(["convert", "model.safetensors", "m.c", "--shape", "x=1,1,32", *extra]) == 0
    printed = capsys.readouterr().out.replace(",", "")
    floats, int8 = map(int, re.findall(r"weights +(\d+) bytes", printed))
    assert int8 < floats / 3
    assert len(set(re.findall(r"\d+ multiply-adds", printed))) == 1
