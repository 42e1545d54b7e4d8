"""`odin.save` and `odin.load`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import odin
from odin import config, nnet as N
from odin.utils import tensorfile
from tests.training.damage import damaged_copies

X = np.arange(6.0).reshape(2, 3)


def model(units=4, built=True):
    layer = N.Sequence([N.Dense(units), N.BatchNorm(), N.Dense(2)])
    if built:
        layer(X)
    return layer


def values(layer):
    return [value.tolist() for value in layer.get_weights()]


@pytest.fixture
def saved(tmp_path):
    layer, rng = model(), np.random.default_rng(0)
    layer.set_weights([rng.uniform(1, 2, value.shape) for value in layer.get_weights()])
    odin.save(tmp_path / "weights", layer)
    return tmp_path / "weights", layer


@pytest.mark.parametrize("built", [True, False])
def test_a_loaded_layer_gives_the_same_output(saved, built):
    path, original = saved
    odin.load(path, layer := model(built=built))
    np.testing.assert_array_equal(layer(X).eval(), original(X).eval())
    assert values(layer) == values(original)


def test_the_file_is_safetensors_by_path_and_loads_at_another_precision(saved):
    path, original = saved
    np.testing.assert_array_equal(load_file(path)["layers.2.W"], original[2].W.get_value())
    with config.override(floatx="float64"):
        odin.load(path, layer := model())
    assert values(layer) == values(original)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (lambda: model(5).layers, r"'layers.0.W' has shape \(3, 4\), but needs \(3, 5\)"),
        (lambda: model().layers[:2], "'layers.2.W' is extra"),
        (lambda: [*model().layers, N.Dense(1)], "'layers.3.W' is missing"),
    ],
)
def test_the_weights_of_another_model_change_nothing(saved, layers, words):
    layer = N.Sequence(layers())
    layer(X)
    before = values(layer)
    with pytest.raises(ValueError, match=words):
        odin.load(saved[0], layer)
    assert values(layer) == before


def test_saving_needs_a_built_layer_and_its_arguments_in_order(saved):
    path, layer = saved
    content = path.read_bytes()
    with pytest.raises(ValueError, match="not built yet"):
        odin.save(path, model(built=False))
    with pytest.raises(TypeError, match=r"odin.save\(path, layer\)"):
        odin.save(layer, path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "cut off"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + bytes(4)), "has changed since"),
        (lambda path: path.write_text("epoch,loss\n1,0.5\n"), "not an ODIN file"),
        (lambda path: save_file({"W": X}, path), "another program"),
        (lambda path: tensorfile.write(path, "model", 1, {}, {"W": X}), "of kind 'model'"),
        (lambda path: tensorfile.write(path, "weights", 2, {}, {"W": X}), "Upgrade"),
    ],
)
def test_a_wrong_file_is_named(saved, spoil, words):
    spoil(saved[0])
    with pytest.raises(ValueError, match=words):
        odin.load(saved[0], model())


def test_a_damaged_file_is_refused_and_changes_nothing(saved):
    (path, original), layer = saved, model()
    initial = layer.get_weights()
    for content in damaged_copies(path.read_bytes(), 400):
        path.write_bytes(content)
        layer.set_weights(initial)
        try:
            odin.load(path, layer)
        except ValueError as error:
            assert str(path) in str(error)
            assert values(layer) == [value.tolist() for value in initial]
        else:  # No value was hit.
            assert values(layer) == values(original)


def test_version_1_still_loads():
    layer = N.Sequence([N.Dense(2)])
    odin.load(Path(__file__).parent / "fixtures" / "weights_v1.safetensors", layer)
    assert layer(np.ones((1, 3))).eval().tolist() == [[0 + 2 + 4 + 0.5, 1 + 3 + 5 + 0.5]]


def test_the_package_imports_its_parts_on_first_use():
    code = (
        "import sys, odin; assert 'odin.backend' not in sys.modules; "
        "print(odin.save.__name__, odin.training.Adam.__name__, hasattr(odin, 'other'))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "save Adam False\n"
