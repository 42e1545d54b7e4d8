"""What `to_c` promises of its two files, and what it refuses."""

import re
from pathlib import Path

import numpy as np
import pytest

from odin import backend as K, cli, config, deploy, nnet as N
from tests.deploy.c.building import (
    CLANG,
    STRICT,
    command,
    exported,
    layer_model,
    numbered,
    run,
    runs,
)
from tests.helpers import assert_same, normal
from tests.test_docs import FENCED, ROOT


@pytest.fixture(autouse=True)
def _only_the_exported_c_is_built():
    config.update(fusion=False)


def built(layer, shape, dtype=None):
    x = K.placeholder(shape, dtype)
    y = layer(x)
    return layer_model(layer, shape, dtype), lambda array: y.eval({x: array})


def characters():
    layer = N.Sequence([N.Embedding(7, 5), N.LSTM(21), N.Dense(7), K.softmax])
    return built(layer, (None, None), "int64")


@pytest.mark.parametrize("flags", [["-O2", "-march=native"], ["-DODIN_PLAIN"]], ids=" ".join)
def test_products_of_every_tile_and_tail(flags):
    sides = [(1, 3, 1), (1, 33, 17), (1, 5, 150), (2, 7, 300), (7, 1030, 140), (4, 2, 16)]
    kinds = [(*side, "float32") for side in sides] + [(3, 9, 11, "float64")] * (len(flags) == 1)
    arrays = [normal(m, k, dtype=dtype) for m, k, _, dtype in kinds]
    weights = [normal(k, n, dtype=dtype) / k**0.5 for _, k, n, dtype in kinds]
    xs = [K.placeholder(x.shape, x.dtype) for x in arrays]
    ys = [x @ K.variable(w, w.dtype) for x, w in zip(xs, weights, strict=True)]
    results = run(exported(numbered("x", xs), numbered("y", ys)), numbered("x", arrays), *flags)
    for y, x, w in zip(results.values(), arrays, weights, strict=True):
        assert_same(y, (x.astype("float64") @ w).astype(x.dtype), 50 * np.finfo(x.dtype).eps)


def test_convolutions_stream_and_a_wide_one_is_short(tmp_path):
    parts = [N.Conv(6, 64, 4, "causal"), N.Conv(5, 3, 2, "causal", activation="relu")]
    parts += [N.Conv(5, 2, 1, "causal", 3, groups=5), N.Conv(4, 3, 1, "causal", 2), N.GRU(3)]
    (model, live), x = built(N.Sequence(parts), (None, None, 2)), normal(1, 96, 2, dtype="float32")
    found = runs(model, [{"x": part} for part in np.split(x, 6, 1)])
    assert_same(np.concatenate([y["y"] for _, y in found], 1), live(x), 1e-5)
    model.to_c(tmp_path / "a.c", {"x": (1, 16, 2)})
    assert (tmp_path / "a.c").read_text().partition("* The model *")[2].count("\n") < 1000
    with pytest.raises(ValueError, match="x has 12 steps.*a multiple of 8"):
        model.to_c(tmp_path / "b.c", {"x": (1, 12, 2)})


def test_a_convolution_of_images():
    model, live = built(N.Conv(3, (2, 3), (2, 1), "same", (1, 2)), (None, 5, 6, 2))
    x = normal(2, 5, 6, 2, dtype="float32")
    assert_same(run(model, {"x": x}, "-O2", "-march=native")["y"], live(x), 1e-5)


def test_a_failed_run_changes_no_state_and_no_output():
    model, live = characters()
    found = runs(model, [{"x": [[a, b]]} for a, b in [(1, 2), (3, 7), (-99, 0), (4, 5)]])
    assert [status for status, _ in found] == [0, 1, 1, 0]
    first, *failed, last = (y["y"] for _, y in found)
    assert all((y == first).all() for y in failed)
    assert_same(np.concatenate([first, last], 1), live([[1, 2, 4, 5]]), 1e-5)


def test_weights_keep_their_bits():
    bits = np.random.default_rng(0).integers(-(2**63), 2**63, 500)
    arrays = [bits, bits.view("int32"), bits.view("float32"), bits.view("float64")]
    arrays += [bits.reshape(20, 25), bits.view("float32").reshape(10, 20, 5)]
    model = exported({}, numbered("y", [K.variable(x, x.dtype) for x in arrays]))
    for y, x in zip(run(model, {}).values(), arrays, strict=True):
        np.testing.assert_array_equal(y, x, strict=True)


MAIN = r"""
#include <stdio.h>
#include "once.h"
#include "twice.h"
#include "once.h"
int main() {
    static once_state a, copy;
    static twice_state b;
    float x[once_INPUT0_SIZE] = {1, 2};
    once_reset(&a), twice_reset(&b);
    once_run(&a, x, x);
    copy = a;
    twice_run(&b, x, x), once_run(&copy, x, x);
    printf("%g %g %g %g", x[0], x[1], a.state0[0], copy.state0[0]);
}
"""


def test_two_models_work_in_place_in_one_cpp_program(accumulator, tmp_path):
    for name, gain in ("once", 1.0), ("twice", 2.0):
        deploy.Model(accumulator(gain)).to_c(tmp_path / name, {"x": (1, 2, 1)})
        command("cc", *STRICT, "-c", f"{name}.c", folder=tmp_path)
    (tmp_path / "main.cpp").write_text(MAIN)
    command(*CLANG, "-O1", "-Wall", "-Werror", "-c", "main.cpp", "-o", "main.o", folder=tmp_path)
    command("cc", "main.o", "once.o", "twice.o", "-lm", "-o", "main", folder=tmp_path)
    assert command("./main", folder=tmp_path) == b"5 13 3 13"


def test_it_has_no_mutable_globals_a_small_stack_and_needs_only_libm(tmp_path):
    characters()[0].to_c(tmp_path / "model.c", {"x": (2, 30)})
    for flags in [], ["-DODIN_PLAIN"]:
        limits = ["-Wframe-larger-than=2048", "-Wvla", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]
        command("cc", "-O2", *STRICT, *limits, *flags, "-c", "model.c", folder=tmp_path)
        listing = command("nm", "-P", "model.o", folder=tmp_path).decode()
        kinds = dict(line.lstrip("_").split()[:2] for line in listing.splitlines())
        assert {name for name, kind in kinds.items() if kind == "T"} == {"model_reset", "model_run"}
        assert not set(kinds.values()) & set("bBdDC")
        needed = {name for name, kind in kinds.items() if kind == "U"}
        assert needed <= {"memcpy", "memmove", "memset", "expf", "tanhf", "logf"}


def test_fast_math_is_an_error_and_not_a_wrong_result():
    with pytest.raises(AssertionError, match="-fno-fast-math"):
        run(characters()[0], {"x": [[1]]}, "-ffast-math")


def test_no_name_or_metadata_becomes_code(tmp_path):
    names = ["*/ evil(); /*", "a\n#evil", "??/\r\nevil\\", "int", "{0}é\0"]
    xs = [K.placeholder((2,), name=name) for name in names]
    total = sum(xs) * K.variable([1.0, 2.0], name=names[0])
    outputs = {names[0]: total, names[1]: total + 1}
    options = {"states": {names[2]: names[1]}, "metadata": {names[0]: names[1]}}
    model = exported(dict(zip(names, xs, strict=True)), outputs, **options)
    model.to_c(tmp_path / "model.c")
    assert "evil" not in (tmp_path / "model.c").read_text()
    assert "evil" not in re.sub(r"/\*.*?\*/", "", (tmp_path / "model.h").read_text())
    found = runs(model, [{name: [1, 1] for name in names if name != names[2]}] * 2)
    assert [y[names[0]].tolist() for _, y in found] == [[4, 8], [9, 26]]


def test_all_refusals_come_at_once_and_old_files_stay(tmp_path):
    x, n, h = K.placeholder((None, 2)), K.placeholder((), "int64"), K.placeholder((None, 2))
    noisy = x + K.random_normal(K.shape(x))
    outputs = {"y": noisy + K.sum(K.ones((n,))), "more": K.concatenate([h, x])}
    (tmp_path / "model.h").write_text("old")
    with pytest.raises(ValueError, match=r"(?s)'x' has free axes.*'h' has.*'n' is used.*noise"):
        exported({"x": x, "n": n, "h": h}, outputs).to_c(tmp_path / "model.c")
    growing = exported({"x": x, "h": h}, outputs | {"y": noisy}, states={"h": "more"})
    with pytest.raises(ValueError, match=r"(?s)'h' changes its shape.*\(3, 2\) to \(4, 2\).*noise"):
        growing.to_c(tmp_path / "model.c", {"x": (1, 2), "h": (3, 2)})
    imported = deploy.Model(Path(__file__).parents[1] / "fixtures/imported_v1.safetensors")
    with pytest.raises(ValueError, match=r"imported TensorFlow ops \(\w+, "):
        imported.to_c(tmp_path / "model.c")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.h": "old"}


@pytest.mark.parametrize(
    ("name", "shapes", "error", "message"),
    [
        ("my-model.c", {"x": (1, 1, 1)}, ValueError, "'my-model.c' will not do"),
        ("model.cpp", {"x": (1, 1, 1)}, ValueError, "'model.cpp' will not do"),
        ("none/model.c", {"x": (1, 1, 1)}, FileNotFoundError, "none"),
        ("model.c", {"y": (1, 1, 1)}, TypeError, "unknown input 'y'"),
        ("model.c", None, ValueError, "made:\n- input 'x' has free axes.*$"),
        ("model.c", (1, 1, 1), TypeError, "shapes must map names"),
        ("model.c", {"x": (1, None, 1)}, TypeError, "tuples of integers"),
        ("model.c", {"x": (1, -1, 1)}, ValueError, r"cannot have the shape \(1, -1, 1\)"),
        ("model.c", {"x": (1, 1)}, ValueError, r"must have shape \(None, None, 1\)"),
        ("model.c", {"x": (1, 1, 2)}, ValueError, r"must have shape \(None, None, 1\)"),
        ("model.c", {"x": (2, 1, 1), "h": (3, 1)}, ValueError, "the batch has 2 rows"),
    ],
)
def test_bad_arguments(accumulator, tmp_path, name, shapes, error, message):
    model, folder = deploy.Model(accumulator()), tmp_path / "out"
    folder.mkdir()
    with pytest.raises(error, match=message):
        model.to_c(folder / name, shapes)
    assert list(folder.iterdir()) == []


def test_the_manual_goes_from_a_trainer_to_a_running_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python, c, shell = (code for _, code in FENCED.findall((ROOT / "docs/c.md").read_text())[:3])
    exec(python, {})
    Path("main.c").write_text(c)
    printed = command("sh", "-c", shell, folder=tmp_path).split()
    np.testing.assert_allclose(list(map(float, printed)), [0, 1, -1, 0.5], atol=0.1)
    source = Path("echo.c").read_text()
    cli.main(["convert", "echo.safetensors", "echo.c", "--shape", "x=1,1,1"])
    assert Path("echo.c").read_text() == source


def scratch_bytes(model, folder):
    model.to_c(folder / "model.c")
    return int(re.search(r"scratch\[(\d+)\]", (folder / "model.h").read_text())[1])


def test_scratch_memory_does_not_grow_with_depth(tmp_path):
    x = K.placeholder((64, 64))
    sizes = []
    for depth in (4, 16):
        y = N.Sequence([N.Dense(64, "tanh") for _ in range(depth)])(x)
        sizes.append(scratch_bytes(exported({"x": x}, {"y": y}), tmp_path))
    assert sizes[1] < 1.5 * sizes[0]


def test_a_large_convolution_copies_its_windows_in_parts(tmp_path, monkeypatch):
    image = K.placeholder((1, 200, 200, 8))
    model = exported({"x": image}, {"y": N.Conv(8, 9)(image)})
    assert scratch_bytes(model, tmp_path) < 192 * 192 * 9 * 9 * 8 * 4 / 8

    monkeypatch.setattr("odin.native.lower.windows._MOST_COPIED", 0)
    monkeypatch.setattr("odin.native.lower.windows._COPIED_A_STEP", 100)
    x = K.placeholder((2, 11, 3, 2))
    outputs = {
        "strided": N.Conv(3, 2, strides=(2, 1), dilation=(3, 1), pad="same")(x),
        "line": N.Conv(1, 3, pad="causal")(x[:, :, 0]),
        "spread": N.ConvTranspose(2, 3, 2, "same")(x),
    }
    model, data = exported({"x": x}, outputs), normal(2, 11, 3, 2)
    for name, y in run(model, {"x": data}).items():
        np.testing.assert_allclose(y, model(x=data)[name], atol=1e-5)
