"""`to_onnx`, through ONNX Runtime. ODIN_TEST_PROGRAMS and ODIN_TEST_SEED give a longer run."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from examples.cells import GALLERY
from odin import backend as K, cli, config, deploy, nnet as N
from odin.graph.primitives.definition import PRIMITIVES
from odin.utils import nest
from tests.deploy.test_export_layer import SEQUENCES, exported, leaky, sign
from tests.graph.loops.test_generated import check_exported_programs
from tests.graph.primitive_cases import TABLE, cases_of
from tests.helpers import TOLERANCES, assert_same, normal
from tests.test_gallery import Trial

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "24")) // 8
ERRORS = Fail, InvalidArgument


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    config.update(fusion=False)
    monkeypatch.chdir(tmp_path)


def domains(graph):
    for node in graph.node:
        yield node.domain
        yield from (d for a in node.attribute if a.HasField("g") for d in domains(a.g))


class Converted:
    """The model in model.safetensors: `model` is ODIN's, and a call runs ONNX Runtime's."""

    def __init__(self):
        self.model = deploy.Model("model.safetensors")
        self.model.to_onnx("model.onnx")
        onnx.checker.check_model("model.onnx", full_check=True)
        assert set(domains(onnx.load("model.onnx").graph)) == {""}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession("model.onnx", options)

    def __call__(self, **arrays):
        feed = {k: np.asarray(v, self.model.inputs[k].dtype) for k, v in arrays.items()}
        return dict(zip(self.model.outputs, self.session.run(None, feed), strict=True))

    def check(self, **arrays):
        for actual, expected in zip(
            self(**arrays).values(), self.model(**arrays).values(), strict=True
        ):
            assert_same(actual, expected, 1e-5)


def converted(inputs, outputs, **options):
    deploy.export("model.safetensors", inputs, outputs, **options)
    return Converted()


def run(inputs, outputs, arrays):
    names = [f"x{i}" for i in range(len(inputs))]
    results = {f"y{i}": y for i, y in enumerate(outputs)}
    model = converted(dict(zip(names, inputs, strict=True)), results)
    return model(**dict(zip(names, arrays, strict=True))).values()


def check_cases(cases):
    inputs, outputs, arrays, wanted = [], [], [], []
    for case in cases:
        inputs += (own := case.placeholders())
        outputs += nest.flatten(case.op(*own))
        arrays += case.inputs
        with np.errstate(all="ignore"):
            wanted += [(case, np.asarray(y)) for y in nest.flatten(case.reference(*case.inputs))]
    for actual, (case, expected) in zip(run(inputs, outputs, arrays), wanted, strict=True):
        single = any(x.dtype == "float32" for x in (*case.inputs, expected))
        try:
            assert_same(actual, expected, TOLERANCES["float32" if single else "float64"][0])
        except AssertionError as error:
            error.add_note(case.name)
            raise


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_in_all_of_its_dtypes(name):
    cases = [case for dtype in TABLE[name][0] for case in cases_of(name, dtype)]
    check_cases(cases + [replace(case, free=False) for case in cases_of(name, TABLE[name][0][0])])


@pytest.mark.parametrize("name", GALLERY)
def test_the_gallery_with_a_mask_and_resets(name):
    trial = Trial(name, dtype="float32")
    model = converted(trial.inputs, {"y": trial.outputs["y"]})
    assert_same(model(**trial.arrays)["y"], trial.expected()["y"].astype("float32"), 2e-5)
    for part in np.s_[:1, :1], np.s_[:, :0], np.s_[:0]:
        model.check(**{key: x[part] for key, x in trial.arrays.items()})


def test_a_gradient_that_recomputes_its_states_takes_any_length():
    xs = K.placeholder((None, 3))
    h, _ = K.scan(lambda h, x: (K.tanh(h + x), None), K.zeros(3), xs, recompute=True)
    model = converted({"xs": xs}, {"slope": K.gradients(K.sum(h), xs)})
    for length in (1, 2, 8, 9, 10, 37):
        model.check(xs=normal(length, 3, dtype="float32"))


def test_generated_programs():
    check_exported_programs(COUNT, run)


@pytest.mark.parametrize("name", ["lstm", "strided", "causal avg", "difference", "inner while"])
def test_a_layer_streams_from_zero_states(name):
    layer, x = N.Sequence(SEQUENCES[name]()), normal(2, 12, 4, dtype="float32")
    _, live = exported("model.safetensors", layer)
    model, pieces = Converted(), []
    specs = {key: model.model.inputs[key] for key in model.model.states}
    states = {
        key: np.zeros([n or 2 for n in shape], dtype) for key, (shape, dtype) in specs.items()
    }
    model.check(x=x[:, :7], **states)
    for chunk in np.split(x, [2, 8], axis=1):
        results = model(x=chunk, **states)
        states = {key: results[output] for key, output in model.model.states.items()}
        pieces.append(results["y"])
    assert_same(np.concatenate(pieces, 1), live(x), 1e-5)
    if name == "strided":
        with pytest.raises(ERRORS, match="multiple of 2"):
            model(x=x[:, :3], **states)


@pytest.mark.parametrize("time", [0, 1, 6])
def test_masks_directions_limits_and_windows_at_any_length(time):
    x, mask = K.placeholder((None, None, 4)), K.placeholder((None, None), "bool")
    zeros = K.zeros((K.shape(x)[0], 4))
    stopping = leaky(x, zeros, until=lambda h: h[:, 0] > 0.5, mask=mask)
    outputs = {
        "both": N.Bidirectional(N.GRU(3))(x, mask=mask),
        "last": N.LSTM(3, return_sequences=False)(x, mask=mask),
        "until": stopping[0],
        "lengths": stopping.lengths,
        "backwards": leaky(x, zeros, until=lambda h: h[:, 0] > 0.5, backwards=True)[0],
        "slope": K.gradients(K.sum(K.sin(stopping[0])), x),
        "same": N.Conv(4, 3, strides=2, pad="same", groups=2)(x),
        "causal": N.Conv(2, (3, 2), pad="causal", dilation=(2, 1))(x[..., None]),
        "spread": N.ConvTranspose(6, 3, strides=2, pad="same", groups=2)(x, mask=mask),
        "sparse": N.ConvTranspose(2, (2, 3), (3, 1), "causal", dilation=(1, 2))(x[..., None]),
        "printed": K.debug_print("x", sign(x)),
    }
    model = converted({"x": x, "mask": mask}, outputs)
    model.check(x=normal(3, time, 4), mask=normal(3, time) > -0.5)


def test_a_while_loop_ends_when_its_rows_do():
    x = K.placeholder((None,))
    y = K.while_loop(lambda h: h > 1, lambda h: h / 2, x, 10**12)
    assert converted({"x": x}, {"y": y})(x=[0.5, 3, 1024])["y"].tolist() == [0.5, 0.75, 1]


@pytest.mark.parametrize("place", ["outside", "in a loop", "in an inner loop"])
def test_an_index_out_of_range_is_an_error(place):
    ids, embed = K.placeholder((None,), "int64"), N.Embedding(5, 2)
    y = embed(ids)

    def outer(h, i):
        inner = K.while_loop(lambda g: K.sum(g) < 1e9, lambda g: g + embed(i), h, 20)
        return (h + embed(i) if place == "in a loop" else inner), None

    model = converted(
        {"ids": ids}, {"y": y if place == "outside" else K.scan(outer, K.zeros(2), ids)[0]}
    )
    model.check(ids=[0, 4])
    for bad in (5, -1):  # ONNX itself would count -1 from the end
        with pytest.raises(ERRORS, match="out of range"):
            model(ids=[0, bad])


def test_shapes_that_the_model_refuses_are_errors():
    a, b, n = K.placeholder((None,)), K.placeholder((None,)), K.placeholder((), "int32")
    model = converted({"a": a, "b": b, "n": n}, {"y": (a + b)[2], "z": K.ones((n, 2))})
    model.check(a=[1, 2, 3], b=[4, 5, 6], n=3)
    for a, b, n in ([1, 2, 3], [4], 3), ([1, 2], [4, 5], 3), ([1, 2, 3], [4, 5, 6], -1):
        with pytest.raises(ERRORS):
            model(a=a, b=b, n=n)


def test_singular_matrices_and_large_integers():
    a, i = K.placeholder((None, 2, 2)), K.placeholder((None, 2), "int64")
    outputs = [K.linalg.inv(a), K.linalg.cholesky(a), *K.linalg.slogdet(a)]
    outputs += [K.max(i, 1), K.argmax(i, 1), K.argsort(i), K.sum(i, 1), K.sign(i), abs(i)]
    outputs += [op(i[:, 0], i[:, 1]) for op in (K.maximum, K.minimum, K.mod, K.floor_divide)]
    model = converted({"a": a, "i": i}, {f"y{n}": y for n, y in enumerate(outputs)})
    pairs = [[2**31 + 1, 5], [7, 2**32 - 1], [2**62, 2**62 + 1], [-(2**31) - 9, -3]] * 9
    model.check(a=[[[1, 2], [2, 4]], [[2, 1], [1, 2]], [[0, 0], [0, 0]]], i=pairs)


def test_noise_is_drawn_afresh():
    x = K.placeholder((None,))
    a, b = (K.random_normal(K.shape(x), 1, 2) for _ in range(2))
    model = converted({"x": x}, {"a": a, "b": b, "twice": a + a})
    first, second = (model(x=np.zeros(10000)) for _ in range(2))
    assert abs(first["a"].mean() - 1) < 0.2 and abs(first["a"].std() - 2) < 0.2
    assert_same(first["twice"], 2 * first["a"])
    assert (first["a"] != first["b"]).mean() > 0.9 < (first["a"] != second["a"]).mean()


def test_names_free_axes_metadata_and_present_weights():
    x, h, gain = K.placeholder((None, None, 4)), K.placeholder((None, 4)), K.variable(1.0, name="g")
    result = leaky(x * gain, h)
    model = converted(
        {"g_0": x, "état": h, "unused": K.placeholder((), "bool")},
        {"y": result[0], "last": result.final[0], "again": result[0], "gain": gain},
        states={"état": "last"},
        metadata={"rate": 16000, "title": "voice", "labels": ["a", None]},
    )
    found = {x.name: x.shape for x in model.session.get_inputs() + model.session.get_outputs()}
    assert list(found) == [*model.model.inputs, *model.model.outputs]
    assert found["g_0"] == found["y"] == ["g_0_0", "g_0_1", 4]
    assert found["état"] == found["last"] == ["g_0_0", 4]
    texts = model.session.get_modelmeta().custom_metadata_map
    assert texts.pop("title") == "voice"
    assert {key: json.loads(text) for key, text in texts.items()} == {
        "rate": 16000,
        "labels": ["a", None],
        "odin.states": {"état": "last"},
    }
    model.model["g"].set_value(3)
    model.model.to_onnx("model.onnx")
    (stored,) = (x for x in onnx.load("model.onnx").graph.initializer if x.name.startswith("g_"))
    assert onnx.numpy_helper.to_array(stored) == 3


def test_refusals_come_at_once_and_leave_no_file(monkeypatch):
    monkeypatch.setattr("odin.deploy.targets.onnx._MOST_BYTES", 100)
    x = K.placeholder((None, 40))
    deploy.export("model.safetensors", {"h": x}, {"h": N.Dense(2)(x), "": x})
    with pytest.raises(ValueError, match="(?s)'h' names both.*empty name.*2 GiB"):
        deploy.Model("model.safetensors").to_onnx("model.onnx")
    with pytest.raises(ValueError, match="imported TensorFlow ops"):
        deploy.Model(Path(__file__).parent / "fixtures/imported_v1.safetensors").to_onnx("a.onnx")
    assert os.listdir() == ["model.safetensors"]


def test_the_command(capsys, monkeypatch):
    exported("model.safetensors", N.GRU(4))
    for arguments, message in [
        (["out.txt"], "must end in .onnx or .c"),
        (["out.onnx", "--shape", "x=1,1,4"], "only for C"),
        (["out.c", "--shape", "x=1,1,4", "--shape", "x=1,2,4"], "twice"),
        (["out.c", "--shape", "z=1,1,4"], "unknown input 'z'"),
        (["nowhere/out.onnx"], "nowhere/out.onnx: No such file"),
    ]:
        assert cli.main(["convert", "model.safetensors", *arguments]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main(["convert", "model.safetensors", "out.c", "--shape", "1,1,4"])
    assert os.listdir() == ["model.safetensors"]

    assert cli.main(["convert", "model.safetensors", "out.c", "--shape", "x=1,1,4"]) == 0
    assert "out_run(" in Path("out.h").read_text()
    assert cli.main(["convert", "model.safetensors", "out.onnx"]) == 0
    assert [x.name for x in onnx.load("out.onnx").graph.output] == ["y", "next_gru_0"]

    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "odin.deploy.targets.onnx")
    monkeypatch.delattr("odin.deploy.targets.onnx")
    assert cli.main(["convert", "model.safetensors", "out.onnx"]) == 1
    assert "pip install 'odin-nn[onnx]'" in capsys.readouterr().err
