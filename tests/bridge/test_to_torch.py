"""Functions, steps and layers written with `K`, under PyTorch's autograd."""

import copy

import numpy as np
import pytest
import torch

from odin import backend as K, nnet as N
from odin.bridge import to_torch
from odin.native.loop.kernel import LoopKernel
from tests.bridge.reference import Cell, assert_close, gradients, python_loop, randn


@N.rnn_decorator(sequences="x", states="h")
def step(x, h, W, U):
    return K.tanh(x @ W + h @ U)


def test_a_step_matches_its_python_loop_at_any_size(monkeypatch):
    run, W, U = to_torch(step), randn(4, 6), randn(6, 6)
    cell = Cell(lambda m, x, h: torch.tanh(x @ W + h @ U))
    for batch, time in [(3, 5), (2, 7), (1, 1), (4, 6)]:
        x, h = randn(batch, time, 4), randn(batch, 6)
        (ours,) = run(x, h, W, U, backwards=True)
        theirs, _ = python_loop(cell, x, h, backwards=True)
        assert_close(*([y, *gradients(y, [x, h, W, U])] for y in (ours, theirs)))
        monkeypatch.setattr(LoopKernel, "__init__", None)
    assert run.explain().count("native kernel") == 2


def test_nests_options_and_integers():
    @to_torch
    def f(parts, scale=1):
        total = parts["a"] * scale + parts["b"]
        return {"total": total, "best": K.argmax(total, -1), "same": parts["a"]}

    a, b = randn(2, 3), randn(3)
    for scale in (2, 3):
        result = f({"a": a, "b": b}, scale=scale)
        expected = [a * scale + b, (a * scale + b).argmax(-1), a]
        assert_close(result.values(), expected)
        assert_close(gradients(result, [a, b]), gradients(expected, [a, b]))
    assert result["same"].data_ptr() != a.data_ptr()


def test_a_function_that_needs_its_sizes_gets_them():
    flat, add = to_torch(lambda x: x / x.shape[0]), to_torch(K.add)
    for rows in (2, 3):
        x = randn(rows, 4, 5)
        assert_close([flat(x), add(x[:1], x)], [x / rows, x[:1] + x])
    with pytest.raises(ValueError, match="broadcast"):
        add(randn(2, 3), randn(2, 4))


def test_derivatives_of_any_order_and_custom_ones():
    f = to_torch(lambda x, y: K.sum(K.sin(x) * y, -1) ** 2)
    inputs = randn(2, 3, dtype=torch.float64), randn(2, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(f, inputs) and torch.autograd.gradgradcheck(f, inputs)
    through = to_torch(K.custom_gradient(lambda x: (K.round(x), lambda g: 2 * g)))
    assert torch.autograd.grad(through(inputs[0]).sum(), inputs[0])[0].eq(2).all()


def built():
    layer = N.Sequence([N.Dense(5), N.BatchNorm(), N.GRU(6), N.Dense(2)])
    layer(K.placeholder((None, None, 4)))
    return layer


def test_a_layer_becomes_a_module_with_its_values_and_gradients(_unfused):
    layer, x, mask = built(), torch.randn(3, 5, 4), torch.rand(3, 5) < 0.7
    module, original = to_torch(layer), layer.get_weights()
    named = layer.named_variables()
    assert module.state_dict().keys() == named.keys()
    with K.training():
        loss = K.sum(layer(x.numpy(), mask=mask.numpy()) ** 2)
    parameters, updates = dict(module.named_parameters()), N.ComputationGraph(loss).updates
    expected = K.eval(
        [loss, K.gradients(loss, [named[k] for k in parameters]), [y for _, y in updates]]
    )
    ours = module(x, mask=mask).pow(2).sum()
    ours.backward()
    found = [ours.detach(), *(p.grad for p in parameters.values()), *module.buffers()]
    for a, b in zip(found, [expected[0], *expected[1], *expected[2]], strict=True):
        np.testing.assert_allclose(a.numpy(), b, atol=1e-4)

    torch.optim.SGD(module.parameters(), 0.1).step()
    np.testing.assert_equal(layer.get_weights(), original)
    layer.set_named_weights({k: v.numpy() for k, v in module.state_dict().items()})
    for other, dtype in [(module, torch.float32), (copy.deepcopy(module).double(), torch.float64)]:
        y = other.eval()(x.to(dtype))
        assert y.dtype == dtype
        np.testing.assert_allclose(y.detach().numpy(), layer(x.numpy()).eval(), atol=1e-5)


def test_frozen_layers_and_dropout():
    layer = N.Sequence([N.Dense(50), N.Dropout(0.5)])
    layer(K.placeholder((None, 4)))
    layer.trainable = False
    module, x = to_torch(layer), torch.randn(3, 4)
    assert [p.requires_grad for p in module.parameters()] == [False, False]
    draws = [(torch.manual_seed(seed), module(x))[1] for seed in (1, 1, 2)]
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    assert module.eval()(x).ne(0).all()


@pytest.mark.parametrize("layer", [N.Dense(3), N.GRU(3), N.Sequence([N.Dense(3)])])
def test_a_layer_must_be_built(layer):
    with pytest.raises(ValueError, match="not built"):
        to_torch(layer)


def test_weights_that_pytorch_cannot_train_are_pointed_out():
    W = K.variable(np.ones((4, 2)), name="W", role=N.roles.WEIGHT)
    with pytest.warns(UserWarning, match="cannot train.*'W'"):
        assert to_torch(lambda x: x @ W)(torch.ones(3, 4)).eq(4).all()
    with pytest.raises(TypeError, match="TorchRNN"):
        to_torch(torch.nn.GRUCell(2, 2))
