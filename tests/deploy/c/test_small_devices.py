"""What a microcontroller needs of the C, as far as the host can tell. See `make cortex-m4`."""

import re

import numpy as np
import pytest

from examples.cortex_m4 import run as cortex_m4
from odin import backend as K, config, nnet as N
from odin.deploy.targets import c
from odin.native.cpu.c_weights import ConstantArrays
from tests.deploy.c.building import CLANG, command, exported, run, runs
from tests.helpers import normal

FOR_M4 = ["-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp", "-O1", "-g0"]


@pytest.fixture(autouse=True)
def _only_the_exported_c_is_built():
    config.update(fusion=False)


def cost(outputs_of, shape, folder):
    x = K.placeholder(shape)
    return c.write(exported({"x": x}, {"y": outputs_of(x)})._program, folder / "model.c", {})


def dense(depth):
    return N.Sequence([N.Dense(32, "tanh") for _ in range(depth)])


def deep_cell(depth):
    def outputs_of(xs):
        net = dense(depth)
        net(xs[0])
        return K.scan(lambda h, x: (net(h + x), None), xs[0], xs)[0]

    return outputs_of


@pytest.mark.parametrize("layers", [dense, deep_cell])
def test_sixteen_layers_need_the_scratch_of_two(layers, tmp_path):
    two, sixteen = (cost(layers(n), (10, 4, 32), tmp_path).scratch_bytes for n in (2, 16))
    assert sixteen < 1.1 * two


def test_equal_constants_are_stored_once(tmp_path):
    W = normal(32, 32).astype("float32")

    def outputs_of(x):
        for other in (W, W.copy(), -W):
            x = K.tanh(x @ K.variable(other)) + K.constant(W[0]) * K.constant(W[:1])
        return x

    assert cost(outputs_of, (1, 32), tmp_path).weight_bytes == 2 * W.nbytes + W[0].nbytes


def test_constants_share_only_the_same_bits_of_the_same_dtype():
    arrays, zeros = ConstantArrays(), np.zeros(8, "float32")
    given = zeros, -zeros, zeros.astype("int32"), zeros[:5], np.zeros(9, "float32")
    assert [arrays.add(x, packed=False)[-1] for x in given] == [*"01203"]


def with_long_sums():
    """A quantized layer, sums of many terms, a stream's running mean, and floats as int64."""
    x = K.placeholder((1, None, 300))
    outputs = {
        "layer": N.GRU(8)(x),
        "mean": N.GlobalPool()(x),
        "running": K.cumsum(x, 2),
        "total": K.sum(K.tile(x, (1, 1, 10)), 2),
        "whole": K.cast(x * 1e7 * x * x * x, "int64"),
    }
    return exported({"x": x}, outputs, time={"x": 1}).quantize()


def test_an_object_for_the_cortex_m4_needs_no_doubles_no_heap_and_little_stack(tmp_path):
    with_long_sums().to_c(tmp_path / "model.c", {"x": (1, 1, 300)})
    limits = ["-fno-sanitize=all", "-Wframe-larger-than=512", "-Werror"]
    command(*CLANG, *FOR_M4, *limits, "-c", "model.c", "-o", "model.o", folder=tmp_path)
    symbols = re.findall(r"\0(\w+)(?=\0)", (tmp_path / "model.o").read_text("latin-1"))
    assert {"model_run", "tanhf"} <= set(symbols)
    assert not cortex_m4.Report(0, 0, 0, 0, 0, symbols).failures()


def test_long_sums_without_doubles_do_not_drift():
    model = with_long_sums()
    frames = (normal(2000, 1, 1, 300) * 0.01 + 7.1).astype("float32")
    frames[:, ..., 1] *= -1
    frames[5, ..., 299] = np.inf
    status, found = runs(model, [{"x": x} for x in frames], "-DODIN_NO_DOUBLE")[-1]
    wide, x = frames.astype("float64"), frames[-1]
    assert status == 0
    np.testing.assert_allclose(found["mean"], wide.mean((0, 2)), rtol=2e-7)
    np.testing.assert_allclose(found["running"], wide[-1].cumsum(2), rtol=1e-7)
    np.testing.assert_allclose(found["total"], 10 * wide[-1].sum(2), rtol=1e-5)
    np.testing.assert_array_equal(found["whole"], (x * 1e7 * x * x * x).astype("int64"))


def test_clang_may_not_reorder_a_sum_in_two_floats():
    x = K.placeholder((2,))
    large, small = K.cast(x[0], "float64"), K.cast(x[1], "float64")
    y = K.cast(large + small + K.cast(-x[0], "float64"), "float32")
    flags = ["-O1", "-DODIN_NO_DOUBLE", "-fassociative-math", "-fno-signed-zeros"]
    model = exported({"x": x}, {"y": y})
    found = run(model, {"x": [1, 2**-30]}, *flags, compiler=CLANG)
    assert found["y"] == 2**-30


def test_doubles_that_the_caller_sees_stay_doubles():
    x, total = K.placeholder((3,)), K.placeholder((3,), "float64")
    model = exported({"x": x, "total": total}, {"y": total + K.cast(x, "float64")})
    found = run(model, {"x": [1, 2, 3], "total": [0.1] * 3}, "-DODIN_NO_DOUBLE")
    assert found["y"].tolist() == [1.1, 2.1, 3.1]


def test_the_report_fails_on_each_limit():
    symbols = ["expf", "__aeabi_l2f", "__aeabi_dadd", "__aeabi_f2d", "_malloc_r"]
    error = cortex_m4.largest_error([1.0, np.nan], [1.0, 2.0])
    assert len(cortex_m4.Report(201, 0, 1024, 0, error, symbols).failures(200)) == 6


def test_missing_tools_are_named(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit):
        cortex_m4.main([])
    assert "apt install gcc-arm-none-eabi" in capsys.readouterr().err
