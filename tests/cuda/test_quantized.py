"""A quantized model keeps its kernels on a GPU, which gets the weights as floats."""

from odin import backend as K, config, nnet as N
from tests.deploy.c.building import exported
from tests.helpers import assert_same, normal


def test_a_quantized_loop_is_a_kernel():
    x, data = K.placeholder((None, None, 16)), normal(2, 3, 16, dtype="float32")
    with config.override(device="cpu", fusion=False):
        model = exported({"x": x}, {"y": N.GRU(24)(x)}).quantize()
    function = K.function([model["x"]], model["y"])
    assert_same(function(data), model(x=data)["y"], 1e-5)
    assert "engine loop" not in function.explain() and "quantized" in model.describe()
