"""`Model.to_layer`: the same values as the model, and a layer like any other."""

import copy
import json
import pickle

import numpy as np
import pytest

import odin
from odin import backend as K, deploy, nnet as N, training as T
from tests.deploy.c.building import exported, layer_model
from tests.helpers import normal

X, Y = normal(4, 6, 3, dtype="float32"), normal(4, 6, 2, dtype="float32")
LENGTHS = [6, 2, 5, 3]


@pytest.fixture(autouse=True)
def _no_kernels():
    with odin.config.override(fusion=False):
        yield


def built(*layers):
    net = N.Sequence(layers)
    net(X)
    return net


def whole(net):
    x = K.placeholder((None, None, 3))
    return exported({"x": x}, {"y": net(x)})


def streaming_net():
    return built(N.Conv(4, 2, pad="causal"), N.GRU(3, learn_state=True), N.Dense(2))


def fitted(layer, x=X, y=Y, **options):
    T.Trainer(layer, N.losses.squared_error, T.SGD(0.5)).fit(
        x, y, epochs=2, shuffle=False, **options
    )
    return layer


def test_it_trains_as_its_source_does_and_leaves_the_model_alone(engine):
    net = streaming_net()
    model = layer_model(net, (None, None, 3))
    before, layer = model(x=X)["y"], model.to_layer()
    np.testing.assert_allclose(fitted(layer)(X).eval(), fitted(net)(X).eval(), atol=1e-5)
    assert not np.allclose(layer(X).eval(), before, atol=1e-3)
    np.testing.assert_array_equal(model(x=X)["y"], before)


def test_truncated_training():
    net = streaming_net()
    layer = layer_model(net, (None, None, 3)).to_layer()
    ours, theirs = (fitted(x, truncate=2)(X).eval() for x in (layer, net))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("make", [streaming_net, lambda: built(N.Bidirectional(N.GRU(1)))])
def test_padding_reaches_no_gradient(make):
    net = make()
    layer = whole(net).to_layer()
    rows, targets = ([a[:n] for a, n in zip(array, LENGTHS, strict=True)] for array in (X, Y))
    ours, theirs = (fitted(x, rows, targets)(X).eval() for x in (layer, net))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_mask_goes_to_the_input_of_that_name_or_else_is_checked():
    net, mask = built(N.Bidirectional(N.GRU(1))), np.arange(6) < np.c_[LENGTHS]
    x, flags = K.placeholder((None, None, 3)), K.placeholder((None, None), "bool")
    layer = exported({"x": x, "mask": flags}, {"y": net(x, mask=flags)}).to_layer()
    np.testing.assert_allclose(N.Sequence([layer])(X, mask=mask).eval(), net(X, mask=mask).eval())
    with pytest.raises(ValueError, match="takes no mask"):
        N.Sequence([whole(net).to_layer()])(X, mask=mask).eval()


def test_parameters_have_their_names_and_statistics_stay():
    net = built(N.Dense(3), N.BatchNorm(), N.Dense(2))
    layer = whole(net).to_layer()
    names = {"W", "b", "W:1", "b:1", "gamma", "beta"}
    assert {x.name for x in layer.parameters} == names
    assert layer.named_variables().keys() == names | {"mean", "stdev"}
    assert (fitted(layer).named_variables()["stdev"].get_value() == 1).all()
    layer.trainable = False
    assert layer.parameters == []


def test_without_any_role_the_float_variables_are_the_parameters():
    x, table = K.placeholder((None,), "int32"), K.variable(np.eye(3))
    layer = exported({"x": x}, {"y": table[x + K.variable(1, name="shift")]}).to_layer()
    assert [x.shape for x in layer.parameters] == [(3, 3)]
    assert layer([0, 1]).eval().tolist() == [[0, 1, 0], [0, 0, 1]]
    with pytest.raises(TypeError, match="input 'x' .* must be int32"):
        layer([0.5])


def test_inputs_outputs_and_states(accumulator):
    model = deploy.Model(accumulator(gain=2.0))
    layer, x, h = model.to_layer(), X[..., :1], X[:, 0, :1]
    expected = model(x=x, h=h)
    for outputs in (layer(x, h), layer(h=h, x=x), layer((x, h)), layer({"h": h, "x": x})):
        assert list(outputs) == ["y", "last"]
        for name, value in K.eval(outputs).items():
            np.testing.assert_allclose(value, expected[name])
    np.testing.assert_allclose(layer(x).eval(), model(x=x)["y"])
    for args, kwargs, error, message in [
        ((x, h, h), {}, TypeError, "once"),
        ((x, h), {"h": h}, TypeError, "once"),
        ((x,), {"c": h}, TypeError, "unknown input 'c'"),
        (({"h": h},), {}, TypeError, "missing input 'x'"),
        ((X,), {}, ValueError, r"input 'x' .* must have shape \(None, None, 1\)"),
    ]:
        with pytest.raises(error, match=message):
            layer(*args, **kwargs)


def test_names_that_python_lacks_and_fixed_sizes():
    a, b = K.placeholder((1, 2)), K.placeholder((None, 2))
    layer = exported({"in.0": a, "for": b}, {"y": a * K.variable(2.0) + b}).to_layer()
    free = K.placeholder((None, 2))
    f = K.function([free], layer({"in.0": free, "for": np.ones((3, 2))}))
    assert f([[1, 2]]).tolist() == [[3, 5]] * 3
    with pytest.raises(ValueError, match=r"'in.0' .* must have shape \(1, 2\), but got \(3, 2\)"):
        f(np.ones((3, 2)))


def test_a_float64_input_is_not_rounded():
    x = K.placeholder((None,), "float64")
    assert exported({"x": x}, {"y": x - 1e9}).to_layer()(np.array([1e9 + 1])).eval() == 1


def test_an_int32_input_does_not_wrap_round():
    x = K.placeholder((None,), "int32")
    layer = exported({"x": x}, {"y": x + 1}).to_layer()
    assert layer(np.array([7])).eval() == 8
    with pytest.raises(ValueError, match="input 'x'.*int32 cannot hold"):
        layer(np.array([2**32 + 7])).eval()


def test_padded_ids_for_an_int32_input_keep_their_batches():
    net, ids = N.Sequence([N.Embedding(5, 3), N.GRU(3)]), K.placeholder((None, None), "int32")
    layer, given = (
        exported({"x": ids}, {"y": net(ids)}).to_layer(),
        K.placeholder((None, None), "int64"),
    )
    y = N.Sequence([layer])(given, mask=[[1, 1, 0], [1, 1, 1]])
    expected = net(np.array([[1, 2]])).eval()
    np.testing.assert_allclose(y.eval({given: [[1, 2, 0], [3, 4, 1]]})[:1, :2], expected, atol=1e-6)


def test_inside_a_step():
    net = built(N.GRU(3))
    layer, x = whole(net).to_layer(), K.constant(X)
    results = []
    for part in (layer, net):
        y, _ = K.scan(lambda h, _, part=part: (part(part(h)), None), x, length=2)
        results.append(K.eval([y, K.gradients(K.sum(y), x)]))
    np.testing.assert_allclose(*results, atol=1e-5)


def test_each_call_and_each_step_has_its_own_noise():
    x = K.placeholder((None,))
    layer = exported({"x": x}, {"y": x + K.random_normal(())}).to_layer()
    _, steps = K.scan(lambda _, x: ((), layer(x)), (), np.zeros((3, 1)))
    assert len(set(K.concatenate([layer([0]), layer([0]), steps[:, 0]]).eval())) == 5


def test_it_saves_copies_pickles_and_exports(tmp_path):
    model = whole(streaming_net())
    layer = fitted(model.to_layer())
    expected = layer(X).eval()
    odin.save(tmp_path / "weights", layer)
    loaded = [model.to_layer(), N.Layer.from_config(json.loads(json.dumps(layer.get_config())))]
    for other in loaded:
        odin.load(tmp_path / "weights", other)
    for other in (*loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert set(other.variables).isdisjoint(layer.variables)
        np.testing.assert_allclose(other(X).eval(), expected, atol=1e-6)
    stream = layer_model(layer, (None, None, 3)).stream()
    pieces = [stream(x=X[:, t : t + 2])["y"] for t in (0, 2, 4)]
    np.testing.assert_allclose(np.concatenate(pieces, 1), expected, atol=1e-5)


def test_a_deep_graph_pickles():
    x = y = K.placeholder((None,))
    for _ in range(1500):
        y = -y
    layer = pickle.loads(pickle.dumps(exported({"x": x}, {"y": y}).to_layer()))
    assert layer([2.0]).eval() == 2
