"""From PyTorch to C and to ONNX: a module of our own, published ones, and generated ones."""

import importlib.util
import os

import numpy as np
import onnxruntime
import pytest
import torch

import odin
from benchmarks import published
from odin.utils import nest
from tests.bridge.compile.programs import program
from tests.deploy.c.building import runs
from tests.frontends.torch.modules import assert_same, expected, imported
from tests.frontends.torch.test_loops import first_step_apart, net

PROGRAMS = int(os.environ.get("ODIN_TEST_PROGRAMS", "3"))
SEED = int(os.environ.get("ODIN_TEST_SEED", "0"))


def test_a_model_that_was_trained_through_compile_goes_to_c():
    module = odin.compile(net(first_step_apart), strict=True)
    x, optimizer = torch.randn(2, 30, 3), torch.optim.SGD(module.parameters(), 0.1)
    module(x)[0].square().mean().backward()
    optimizer.step()
    assert "native kernel" in module.explain()

    frames = runs(imported(module), [{"x": frame.numpy()} for frame in x.split(1, 1)])
    ours = np.concatenate([outputs["output_0"] for _, outputs in frames], 1)
    assert_same({"output_0": ours, "output_1": frames[-1][1]["output_1"]}, expected(module, x))


def in_onnx_runtime(model, arrays, folder):
    model.to_onnx(folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return dict(zip(model.outputs, session.run(list(model.outputs), arrays), strict=True))


@pytest.mark.filterwarnings("ignore")  # those of the packages
@pytest.mark.parametrize("name", published.MODELS)
def test_published_models(name, tmp_path):
    module, inputs, _ = published.MODELS[name][0](8)
    (given,) = inputs(5, 7)
    leaves = nest.flatten(given)
    shapes = [np.array([None if n in (5, 7) else n for n in x.shape]) for x in leaves]
    shapes = nest.map_leaves(tuple, nest.unflatten(given, shapes))
    model = imported(module, {"x": shapes}, dtypes={"x": given.dtype} if len(leaves) == 1 else {})
    for batch, length in [(1, 1), (3, 40)]:
        (given,) = inputs(batch, length)
        arrays = dict(zip(model.inputs, (x.numpy() for x in nest.flatten(given)), strict=True))
        theirs = expected(module, given)
        assert_same(model(**arrays), theirs)
    assert_same(in_onnx_runtime(model, arrays, tmp_path), theirs)
    if "RWKV" not in name:  # its cache makes it treat the first step of each call apart
        stream, axis = model.stream(), 0 if "snnTorch" in name else 1
        parts = [
            stream(**{key: x[:, piece] if x.ndim == 3 else x for key, x in arrays.items()})
            for piece in (slice(1), slice(1, 25), slice(25, None))
        ]
        first = next(iter(theirs))
        whole = np.concatenate([part[first] for part in parts], axis)
        assert_same({first: whole}, {first: theirs[first]})


@pytest.mark.parametrize("seed", range(SEED, SEED + PROGRAMS))
def test_generated_loops(seed, tmp_path):
    path = tmp_path / "generated.py"
    path.write_text(program(seed))
    spec = importlib.util.spec_from_file_location("generated", path)
    spec.loader.exec_module(source := importlib.util.module_from_spec(spec))
    module = source.Model()
    model = imported(module, {"x": (None, None, 3), "y": (None, 3, None)})
    for batch, length in [(1, 4), (3, 25)]:
        x, y = torch.randn(batch, length, 3), torch.randn(batch, 3, length)
        assert_same(model(x=x.numpy(), y=y.numpy()), expected(module, x, y), 1e-4)
