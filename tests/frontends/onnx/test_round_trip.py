"""Out to ONNX and back in. ODIN_TEST_PROGRAMS and ODIN_TEST_SEED give a longer run."""

import os
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from odin import backend as K, config, deploy, nnet as N
from odin.graph.primitives.definition import PRIMITIVES
from odin.utils import nest
from tests.deploy.test_generated import streamable
from tests.graph.loops.test_generated import check_exported_programs
from tests.graph.primitive_cases import TABLE, cases_of
from tests.helpers import TOLERANCES, assert_same, normal

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "24")) // 8


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    config.update(fusion=False)
    monkeypatch.chdir(tmp_path)


def back(model):
    model.to_onnx("model.onnx")
    return deploy.from_onnx("model.onnx")


def there_and_back(inputs, outputs):
    named = {f"x{i}": x for i, x in enumerate(inputs)}
    deploy.export("model.safetensors", named, {f"y{i}": y for i, y in enumerate(outputs)})
    model = deploy.Model("model.safetensors")
    imported = back(model)
    assert imported.inputs == model.inputs
    return lambda *arrays: imported(**dict(zip(named, arrays, strict=True))).values()


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive(name):
    dtypes = TABLE[name][0]
    cases = [case for dtype in dtypes[: 1 + COUNT // 4] for case in cases_of(name, dtype)]
    for case in cases + [replace(case, free=False) for case in cases if COUNT > 3]:
        inputs = case.placeholders()
        imported = there_and_back(inputs, nest.flatten(case.op(*inputs)))
        if name in ("cholesky", "lu", "solve") and case.free and case.inputs[0].shape[-1] == 0:
            # These become loops, whose step needs a row even if it never runs.
            with pytest.raises(ValueError, match="empty"):
                imported(*case.inputs)
            continue
        results = imported(*case.inputs)
        with np.errstate(all="ignore"):
            wanted = map(np.asarray, nest.flatten(case.reference(*case.inputs)))
        for result, expected in zip(results, wanted, strict=True):
            single = any(x.dtype == "float32" for x in (*case.inputs, expected))
            assert_same(result, expected, TOLERANCES["float32" if single else "float64"][0])


def test_generated_programs_with_their_gradients():
    check_exported_programs(COUNT, lambda xs, ys, arrays: there_and_back(xs, ys)(*arrays))


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_generated_layer_comes_back_with_its_states_and_streams(seed):
    _, model, unit, _ = streamable(seed)
    imported, x = back(model), normal(2, 3 * unit, 4, dtype="float32")
    assert imported.states == model.states
    stream = imported.stream()
    pieces = [stream(x=chunk)["y"] for chunk in np.split(x, [unit], axis=1)]
    assert_same(np.concatenate(pieces, 1), model(x=x)["y"], 1e-4)


def test_a_loop_with_histories_stops_early_and_comes_back():
    x = K.placeholder((None, None, 1))
    run = N.rnn_decorator(lambda x, h: h + x, sequences="x", states="h")
    (history,) = run(x, K.zeros((K.shape(x)[0], 1)), until=lambda h: h[:, 0] > 2.5)
    imported = there_and_back([x], [history])

    file = onnx.load("model.onnx")
    (loop,) = (node for node in file.graph.node if node.op_type == "Loop")
    file.graph.output.add(name=loop.output[-1])
    session = onnxruntime.InferenceSession(file.SerializeToString())
    for time in (0, 2, 3, 4, 50):
        data = np.ones((2, time, 1), "float32") * np.float32([1, 2])[:, None, None]
        found, steps = session.run(None, {"x0": data})
        assert len(steps) == min(time, 4)
        for result in (found, *imported(data)):
            assert_same(result, history.eval({x: data}), 1e-6)


def test_masks_directions_limits_and_noise_at_any_length():
    x, mask = K.placeholder((None, None, 4)), K.placeholder((None, None), "bool")
    outputs = [
        N.Bidirectional(N.GRU(3))(x, mask=mask),
        N.Bidirectional(N.LSTM(3))(x),
        N.LSTM(3, return_sequences=False)(x, mask=mask),
        N.Conv(4, 3, strides=2, pad="same", groups=2)(x),
        K.while_loop(lambda h: h > 1, lambda h: h / 2, 9 * K.sum(x, (1, 2)), 10**12),
    ]
    noise = [K.random_uniform((4000,), 2, 3), K.random_normal((4000,), 5, 2)]
    imported, original = there_and_back([x, mask], outputs + noise), K.function([x, mask], outputs)
    for time in (0, 1, 6):
        arrays = normal(3, time, 4), normal(3, time) > -0.5
        *results, uniform, gaussian = imported(*arrays)
        for result, wanted in zip(results, original(*arrays), strict=True):
            assert_same(result, wanted, 1e-5)
    found = [uniform.min(), uniform.max(), gaussian.mean(), gaussian.std()]
    np.testing.assert_allclose(found, [2, 3, 5, 2], atol=0.15)
