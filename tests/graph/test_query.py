"""Finding the parts of a graph, and rewriting them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from odin import backend as K, nnet as N
from odin.nnet import roles as R

DATA = np.arange(6, dtype="float32").reshape(3, 2)


@pytest.fixture
def x():
    return K.placeholder((None, 2), name="x")


def test_find_by_role_name_and_layer(x):
    first, second = N.Dense(3, name="first"), N.Dense(1)
    model = N.Sequence([first, second])
    y = model(x)
    graph = N.ComputationGraph(y)
    assert graph.outputs == [y]
    assert graph.placeholders == graph.find(name="x") == [x]
    assert graph.parameters == [first.W, first.b, second.W, second.b]
    assert graph.find(R.WEIGHT) == graph.find(R.WEIGHT, layer=model) == [first.W, second.W]
    assert graph.find(name="b", layer="first") == [first.b]
    assert [t.shape for t in graph.find([R.INPUT, R.OUTPUT], layer=second)] == [
        (None, 3),
        (None, 1),
    ]
    assert graph.find(R.OUTPUT, layer=model) == [y]
    assert N.get_roles(x) == []
    with pytest.raises(ValueError, match="'frist'.*dense, first, sequence"):
        graph.find(layer="frist")


def test_replace_reaches_the_variables_of_loops_and_keeps_the_old_graph():
    w, inner = K.variable(2.0, role=R.WEIGHT), []

    @N.rnn_decorator(sequences="x", states="h")
    def step(x, h):
        inner.append(w * h)
        return inner[-1] + x

    graph = N.ComputationGraph(step(np.ones((1, 3)), np.zeros(1)))
    assert graph.parameters == [w]
    assert_allclose(graph.replace({w: w + 1}).outputs[0].eval(), [[1, 4, 13]])
    assert_allclose(graph.outputs[0].eval(), [[1, 3, 7]])
    with pytest.raises(ValueError, match="inside a step"):
        graph.replace({inner[0]: inner[0] * 2})
    with pytest.raises(ValueError, match="not in this graph"):
        graph.replace({K.variable(1.0): 0})
    with pytest.raises(ValueError, match="shape and the kind"):
        graph.replace({w: np.ones(2)})


def test_replacements_built_on_their_targets_all_take_effect(x):
    a = x + 1
    b = a * 2
    graph = N.ComputationGraph([b + a, b]).replace({b: b + 100, a: a * 10, x: -x})
    expected = (1 - DATA) * 10
    assert_allclose(K.function([x], graph.outputs)(DATA), [3 * expected + 100, 2 * expected + 100])


def test_replacements_are_simultaneous():
    a, b = K.variable(1.0), K.variable(5.0)
    assert N.ComputationGraph(a - b).replace({a: b, b: a}).outputs[0].eval() == 4


def test_a_replaced_placeholder_gives_up_its_sizes(x):
    other = K.placeholder((None, 2))
    h = x + K.ones(K.shape(x))
    graph = N.ComputationGraph(K.mean(h)).replace({x: other, h: h / K.shape(x)[0]})
    assert graph.placeholders == [other]
    assert_allclose(graph.outputs[0].eval({other: DATA}), (DATA.mean() + 1) / 3)


def test_auxiliaries_follow_rewrites(x):
    w = K.variable(3.0)
    h = N.add_auxiliary(x * w, K.sum(x * w))
    N.add_auxiliary(w, w * w)
    graph = N.ComputationGraph(h + 1)
    assert graph.auxiliaries[::-1] == graph.find(R.AUXILIARY)
    doubled = graph.replace({w: w * 2})
    assert_allclose(K.function([x], doubled.auxiliaries)(DATA), [36, 90])
    assert_allclose(K.function([x], doubled.replace({x: -x}).auxiliaries)(DATA), [36, -90])
    assert_allclose(K.function([x], graph.auxiliaries)(DATA), [9, 45])


def test_an_auxiliary_cannot_leave_a_step():
    with pytest.raises(TypeError, match="cannot leave a loop"):
        K.scan(lambda h, x: (N.add_auxiliary(h + x, h), None), 0.0, np.ones(3))


def test_batch_norm_updates_follow_rewrites(x):
    norm = N.BatchNorm(momentum=0.5)
    with K.training():
        y = norm(x)
    graph = N.ComputationGraph(y).replace({x: x * 10})
    for updates in (graph.updates, N.ComputationGraph(graph.outputs).updates):
        assert_allclose(dict(updates)[norm.mean].eval({x: DATA}), 5 * DATA.mean(0))


def test_a_shared_batch_norm_updates_once_per_call(x):
    norm = N.BatchNorm(momentum=0.5)
    with K.training():
        graph = N.ComputationGraph([norm(x), norm(x + 8)])
    K.function([x], [], updates=graph.updates)(DATA)
    assert_allclose(norm.mean.get_value(), 0.75 * DATA.mean(0) + 4)


def test_dropout_on_each_layer_input_compounds():
    model = N.Sequence([N.Dropout(0), N.Dropout(0)])
    graph = N.ComputationGraph(model(np.ones(20_000)))
    targets = [graph.find(R.INPUT, layer=layer)[0] for layer in model.layers]
    dropped = N.apply_dropout(graph, targets, 0.5)
    y = dropped.outputs[0].eval()
    assert len(dropped.find(R.DROPOUT)) == 2
    assert set(y) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.05)


def test_noise_on_weights():
    w = K.variable(np.ones(20_000))
    y = N.apply_noise(N.ComputationGraph(w * 2), [w], 0.5).outputs[0].eval()
    assert (y.mean(), y.std()) == pytest.approx((2, 1), abs=0.03)


def test_rewrites_refuse_integers_and_bad_rates(x):
    ids = K.placeholder((3,), "int64", "ids")
    with pytest.raises(TypeError, match="float tensors.*ids"):
        N.apply_dropout(N.ComputationGraph(ids + 1), ids, 0.5)
    with pytest.raises(ValueError, match="less than 1; got 1.5"):
        N.apply_dropout(N.ComputationGraph(x), x, 1.5)


def test_training_a_collector_trains_the_layer(engine, x):
    layer = N.Dense(1, W_init=1.0)
    y = layer(x)
    graph = N.collect_parameters(N.ComputationGraph(K.sum(y)), layer.parameters)
    (collector,), (loss,) = graph.parameters, graph.outputs
    assert N.get_roles(collector) == [R.COLLECTOR]
    assert [t.shape for t in graph.find(R.COLLECTED)] == [(2, 1), (1,)]
    step = K.function([x], loss, updates=[(collector, collector - K.gradients(loss, collector))])
    assert step(DATA) == 15
    assert_array_equal(layer.get_weights()[0], [[-5], [-8]])
    assert_allclose(K.function([x], y)(DATA), DATA @ [[-5], [-8]] - 3)
    layer.set_weights([[[1], [2]], [3]])
    assert_array_equal(collector.get_value(), [1, 2, 3])
    assert step(DATA) == 33


def test_replacing_an_inner_tensor_frees_the_graph_of_the_input_behind_it():
    x, stand_in = K.placeholder((None, 3)), K.placeholder((None, 3))
    inner = x * 2
    graph = N.ComputationGraph(K.mean(inner)).replace({inner: stand_in})
    assert graph.placeholders == [stand_in]
    assert K.function([stand_in], graph.outputs[0])(np.full((4, 3), 5)) == 5
