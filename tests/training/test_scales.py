"""`lr_scale`, and gradients that the user gives."""

import numpy as np
import pytest
import torch

from odin import backend as K, nnet as N, training as T
from tests.helpers import normal

X = normal(5, 3, dtype="float32")


def descend(parameters, gradients):
    return [(p, p - 0.5 * g) for p, g in zip(parameters, gradients, strict=True)]


@pytest.mark.parametrize("name", ["SGD", "RMSProp", "Adagrad", "Adadelta", "Adam", "AdamW"])
def test_factors_act_like_pytorchs_groups(name):
    layer = N.Dense(2, b_init=0.5)
    optimizer = getattr(T, name)(0.1, lr_scale={layer: 0.25})
    loss = K.mean((layer(X) * (gain := K.variable(1.5, role=N.roles.WEIGHT))) ** 2)
    W, b, g = (torch.tensor(v.get_value(), requires_grad=True) for v in [*layer.variables, gain])
    groups = [{"params": [W, b], "lr": 0.025}, {"params": [g]}]
    theirs = getattr(torch.optim, name.replace("Prop", "prop"))(groups, 0.1)
    step = K.function([], loss, optimizer.updates(loss))
    for _ in range(3):
        step()
        theirs.zero_grad()
        (((torch.tensor(X) @ W + b) * g) ** 2).mean().backward()
        theirs.step()
    for ours, expected in zip([*layer.variables, gain], [W, b, g], strict=True):
        np.testing.assert_allclose(ours.get_value(), expected.detach(), atol=1e-5)


@pytest.mark.parametrize("collected", [False, True])
@pytest.mark.parametrize("universal", [False, True])
def test_the_narrowest_key_decides(collected, universal):
    base = N.Sequence([N.Dense(2), N.Dense(2)])
    model = N.Sequence([base, N.Dense(1)])
    model(X)
    graph = N.ComputationGraph(sum(K.sum(p) for p in model.parameters))
    graph = N.collect_parameters(graph, model.parameters) if collected else graph
    scales = {base[1].b: 0, base[1]: 3, N.roles.BIAS: 5, base: 2, N.roles.PARAMETER: 4}
    optimizer = T.universal(descend, lr_scale=scales) if universal else T.SGD(0.5, lr_scale=scales)
    before = model.get_weights()
    K.function([], [], optimizer.updates(graph.outputs[0]))()
    for old, new, factor in zip(before, model.get_weights(), [2, 2, 3, 0, 4, 5], strict=True):
        np.testing.assert_allclose(old - new, factor / 2, atol=1e-6)


def test_a_key_that_stands_for_nothing_warns_unless_it_is_frozen():
    model = N.Sequence([N.Dense(2), N.Dense(1)])
    model[0].trainable = False
    T.SGD(lr_scale={model[0]: 0.1}).updates(K.sum(model(X)))
    for key in (N.Dense(2), N.roles.EMBEDDING):
        with pytest.warns(UserWarning, match="has no effect"):
            T.SGD(lr_scale={key: 0.1}).updates(K.sum(model(X)))


@pytest.mark.parametrize("scales", [0.1, {"dense": 0.1}, {N.roles.BIAS: -1}])
def test_mistaken_scales(scales):
    with pytest.raises((TypeError, ValueError), match="lr_scale"):
        T.Adam(lr_scale=scales)


@pytest.mark.parametrize("form", ["list", "unfrozen", "default", "dict"])
def test_given_gradients_are_clipped_and_applied(form):
    model = N.Sequence([N.Dense(1, W_init=0), N.Dense(1, W_init=0)])
    loss, g = K.sum(model(X)), K.placeholder((1, 1))
    model[0].trainable = False
    arguments = {
        "list": (loss, model, [None, None, g, [4]]),
        "unfrozen": (None, model, [g, [4]]),
        "default": (loss, None, [g, [4]]),
        "dict": (None, None, {model[1].b: [4], model[1].W: g, model[0].b: [9]}),
    }[form]
    K.function([g], [], T.SGD(1, clip_norm=1).updates(*arguments))([[3]])
    values = np.concatenate([w.ravel() for w in model.get_weights()])
    assert values == pytest.approx([0, 0, 0, 0, -0.6, -0.8])


def test_mistaken_gradients():
    layer = N.Dense(2)
    loss = K.sum(layer(X))
    for gradients, words in [
        ([layer.W], "1 gradients for 2 parameters"),
        ([layer.b, layer.W], r"has shape \(2,\)"),
        ({layer.W: layer.W}, "has none for"),
    ]:
        with pytest.raises(ValueError, match=words):
            T.SGD().updates(loss, layer, gradients=gradients)
