"""What an imported model gains as a graph of ODIN's, and when the interpreter runs it instead."""

import pickle

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers as L
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import odin
from odin import backend as K, deploy, nnet as N, training as T
from odin.frontends.tensorflow import registry
from odin.graph import walk
from odin.graph.primitives.scan import SCAN
from odin.utils import tensorfile
from tests.deploy.c.building import runs
from tests.frontends.tensorflow.cases import floats, ints, real
from tests.frontends.tensorflow.paths import imported, translated

pytestmark = [
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]
X, LABELS = real(3, 8, 4), np.arange(24).reshape(3, 8) % 2
MASKED = X * (np.arange(8) < np.c_[[8, 3, 5]])[..., None]


@pytest.fixture(autouse=True)
def _no_kernels():
    with odin.config.override(fusion=False):
        yield


def sequential(*layers, steps=None):
    live = keras.Sequential([keras.Input((steps, 4), name="x"), *layers])
    rng = np.random.default_rng(0)
    for weight in live.weights:
        weight.assign(rng.uniform(0.5 if "variance" in weight.name else -0.7, 0.7, weight.shape))
    return live


@pytest.fixture(scope="module")
def tagger():
    """A Keras model that does not look ahead, and its import."""
    live = sequential(
        L.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="gelu"),
        L.BatchNormalization(),
        L.LSTM(5, return_sequences=True),
        L.GRU(3, return_sequences=True),
        L.Dense(2, "softmax"),
    )
    with odin.config.override(fusion=False):
        return live, deploy.from_tensorflow(live)


def in_c(model, chunks):
    results = runs(model, [{"x": x} for x in chunks])
    assert not any(status for status, _ in results)
    return [outputs["output_0"] for _, outputs in results]


def test_a_keras_model_streams_and_runs_frame_by_frame_in_c(tagger):
    live, model = tagger
    assert model.outputs == {"output_0": ((None, None, 2), "float32")}
    frames, stream = np.split(X, 8, 1), model.stream()
    for results in (in_c(model, frames), [stream(x=x)["output_0"] for x in frames]):
        np.testing.assert_allclose(np.concatenate(results, 1), live(X).numpy(), atol=1e-5)


def test_a_masked_bidirectional_model_goes_to_c_and_onnx(tmp_path):
    live = sequential(L.Masking(), L.Bidirectional(L.LSTM(3, return_sequences=True)), L.GRU(2))
    model, expected = deploy.from_tensorflow(live), live(MASKED).numpy()
    np.testing.assert_allclose(in_c(model, [MASKED])[0], expected, atol=1e-5)
    model.to_onnx(tmp_path / "model.onnx")
    (result,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": MASKED})
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_loop_is_as_long_as_its_input(tagger):
    """Not by a longer formula of the same value, for which each result would be copied."""
    inputs, outputs = tagger[1]._program.translation.graph
    lengths = [x.attrs["length"] for x in walk.toposort(outputs.values()) if x.op is SCAN]
    assert lengths == [inputs["x"].dims[1]] * 2


@pytest.mark.parametrize("steps", [1, 2])
def test_with_a_fixed_number_of_steps_each_call_stands_alone(steps):
    live = sequential(L.SimpleRNN(3, return_sequences=True), L.SimpleRNN(2), steps=steps)
    stream = translated(deploy.from_tensorflow(live)).stream()
    for x in np.split(X[:, : 2 * steps], 2, 1):
        np.testing.assert_allclose(stream(x=x)["output_0"], live(x).numpy(), atol=1e-5)


def test_it_runs_on_every_engine(tagger, engine, tmp_path):
    live, model = tagger
    model.save(tmp_path / "model")
    loaded = deploy.Model(tmp_path / "model", engine)
    np.testing.assert_allclose(loaded(x=X)["output_0"], live(X).numpy(), atol=1e-5)


def test_fine_tuning_takes_the_step_that_keras_would(tagger):
    live, model = tagger
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(LABELS, live(X)))
    gradients = tape.gradient(loss, live.trainable_weights)
    expected = {w.path: w.numpy() for w in live.weights}
    for weight, gradient in zip(live.trainable_weights, gradients, strict=True):
        expected[weight.path] -= gradient.numpy()
    layer = pickle.loads(pickle.dumps(model)).to_layer()
    T.Trainer(layer, N.losses.cross_entropy, T.SGD(1.0)).fit(X, LABELS)
    assert layer.named_variables().keys() == expected.keys()
    for name, variable in layer.named_variables().items():
        np.testing.assert_allclose(variable.get_value(), expected[name], atol=1e-5)


def test_a_refused_stream_names_a_remedy_that_an_import_has():
    smooth = tf.function(lambda x: tf.nn.conv1d(x, tf.ones((3, 4, 1)), 1, "SAME"))
    free, fixed = (
        deploy.from_tensorflow(smooth, [tf.TensorSpec([None, steps, 4], name="x")])
        for steps in (None, 8)
    )
    with pytest.raises(ValueError, match="looks ahead.* fix that axis in input_signature"):
        free.stream()
    np.testing.assert_allclose(fixed.stream()(x=X)["output_0"], smooth(X), atol=1e-5)


def test_a_frozen_keras_layer_stays_frozen(tmp_path):
    live = sequential(L.Dense(3), L.Dense(2))
    live.layers[0].trainable = False
    live.export(tmp_path, verbose=False)
    for source in (live, tmp_path):
        layer = deploy.from_tensorflow(source).to_layer()
        assert {x.name for x in layer.parameters} == {w.path for w in live.layers[1].weights}
        assert len(layer.variables) == 4


def test_a_custom_gradient_is_not_trained_as_a_plain_one():
    def imported(function):
        traced = tf.function(lambda x: tf.map_fn(function, x))
        model = deploy.from_tensorflow(traced, [tf.TensorSpec([None], name="x")])
        return pickle.loads(pickle.dumps(model))

    rounds = imported(tf.grad_pass_through(tf.round))
    assert rounds(x=[0.75])["output_0"] == 1
    for model in (rounds, pickle.loads(pickle.dumps(rounds.quantize()))):
        with pytest.raises(ValueError, match=r"tf.custom_gradient at \['.* tf.stop_gradient"):
            model.to_layer()
    x = K.constant([0.0])
    for function, slope in [(tf.nn.silu, 0.5), (lambda x: x + tf.stop_gradient(x // 1 - x), 1)]:
        assert K.gradients(K.sum(imported(function).to_layer()(x)), x).eval() == slope


def shapes(weights):
    return sorted(tuple(weight.shape) for weight in weights)


def test_a_file_that_lists_no_weights_has_the_same_parameters(tagger, tmp_path):
    """Releases up to dc7bf0c wrote such files."""
    live, model = tagger
    model.save(tmp_path / "model")
    document, arrays = tensorfile.read(tmp_path / "model", "model", 1)
    del document["kind"], document["version"], document["weights"]
    tensorfile.write(tmp_path / "model", "model", 1, document, arrays)
    layer = deploy.Model(tmp_path / "model").to_layer()
    assert shapes(layer.variables) == shapes(live.weights)
    statistics = [x.get_value().tolist() for x in layer.variables if x not in layer.parameters]
    assert sorted(statistics) == sorted(w.numpy().tolist() for w in live.non_trainable_weights)


def test_the_weights_of_a_frozen_graph():
    live = sequential(L.Dense(3), L.BatchNormalization())
    function = tf.function(live).get_concrete_function(tf.TensorSpec([None, None, 4]))
    frozen = convert_variables_to_constants_v2(function).graph.as_graph_def()
    layer = deploy.from_tensorflow(frozen).to_layer()
    assert shapes(layer.parameters) == shapes(live.trainable_weights)


def halving(x):
    return tf.while_loop(lambda x, n: tf.reduce_max(x) > 1, lambda x, n: (x / 2, n + 1), (x, 0))


def nested(x):
    return tf.map_fn(lambda row: tf.scan(lambda a, b: a * 0.5 + b, row, 0.0), x)


def reading_back(x):
    n = tf.shape(x)[0]
    return tf.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h * x[n - 1 - i] + 1), (1, x[0]))


def keeping_the_last(x):
    items = tf.TensorArray(x.dtype, 1, dynamic_size=True)
    n, step = tf.size(x), lambda i, items: (i + 1, items.write(0, x[i]))
    _, items = tf.while_loop(lambda i, _: i < n, step, (0, items))
    return items.stack(), items.size()


def guarded_lookup(x, i):
    return tf.cond(i < tf.size(x), lambda: tf.gather(x, i), lambda: -x[0])


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (halving, [[floats(3, 40)], [floats(0.5)]]),
        (nested, [[real(2, 5)], [real(0, 3)], [real(3, 0)]]),
        (reading_back, [[real(4, 2)], [real(1, 2)]]),
        (keeping_the_last, [[real(3)], [real(1)]]),
        (guarded_lookup, [[real(3), np.int32(i)] for i in (1, 7)]),
        (lambda x, y: [x // y, x % y, tf.truncatediv(x, y)], [[ints(7, -7), ints(-2, 2)]]),
        (lambda x: tf.reshape(x, [tf.size(x) // tf.shape(x)[1], -1]), [[real(3, 2)]]),
    ],
)
def test_the_graph_itself_gives_tensorflows_result(function, calls):
    graph = translated(imported(function, *calls[0])[0])
    for arrays in calls:
        results = graph(**dict(zip(graph.inputs, arrays, strict=True))).values()
        expected = tf.nest.flatten(
            tf.function(function, autograph=False)(*map(tf.constant, arrays))
        )
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda a, b: a + b, (real(1, 2), real(3, 1))),
        (lambda a, b: tf.shape(a + b), (real(1), real(3))),
        (lambda a, b: tf.zeros_like(a * b), (real(1), real(3))),
        (lambda x: tf.reduce_max(x, 1), (real(2, 0),)),
        (lambda x: tf.nn.softmax(x), (real(2, 0),)),
        (lambda x: x[:1], (real(0),)),
    ],
)
def test_a_call_that_the_graph_refuses_is_interpreted(function, arrays):
    model, inputs = imported(function, *arrays)
    with pytest.raises((ValueError, IndexError)):
        translated(model)(**inputs)
    np.testing.assert_allclose(model(**inputs)["output_0"], function(*arrays), strict=True)


def asserted(x):
    with tf.control_dependencies([tf.debugging.assert_positive(x)]):
        return x + 1


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, i: tf.gather(x, i), (real(3), ints(2)), (real(3), ints(-1))),
        (lambda x, i: tf.gather_nd(x, i[:, :1]), (real(3), ints([2])), (real(3), ints([3]))),
        (lambda x, y: x // y, (ints(1), ints(1)), (ints(1), ints(0))),
        (lambda x: tf.linalg.inv(tf.reshape(x, [1, 1])), (floats(2),), (floats(0),)),
        (asserted, (floats(1),), (floats(1, -1),)),
        (lambda x: [tf.debugging.check_numerics(1 / x, ""), x][1], (floats(1),), (floats(0),)),
    ],
)
def test_the_graph_itself_refuses_what_tensorflow_does(function, good, bad):
    model, inputs = imported(function, *good)
    graph = translated(model)
    np.testing.assert_allclose(graph(**inputs)["output_0"], function(*good))
    with pytest.raises(ValueError):
        graph(**dict(zip(inputs, bad, strict=True)))


def backwards(x):
    n, items = tf.size(x), tf.TensorArray(x.dtype, tf.size(x))
    step = lambda i, items: (i + 1, items.write(n - 1 - i, x[i]))  # noqa: E731
    return tf.while_loop(lambda i, _: i < n, step, (0, items))[1].stack()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.math.lgamma(x)[x > 0], r"ops \(Lgamma, Where\).*\n- Lgamma \(Lgamma\): only"),
        (lambda x: tf.cast(tf.cast(x, "int8") * 2, "float32"), "Mul .*no dtype int8"),
        (lambda x: tf.zeros([tf.cast(x[0], "int32")]), "Fill .*depends on the values"),
        (lambda x: tf.squeeze(x[None]), "Squeeze .*free axis"),
        (backwards, "TensorListSetItem .*in order"),
    ],
)
def test_the_ops_in_the_way_are_named(function, message, tmp_path):
    model, inputs = imported(function, floats(2, 3))
    np.testing.assert_allclose(model(**inputs)["output_0"], function(floats(2, 3)), atol=1e-6)
    model.save(tmp_path / "model")
    for refused in (
        lambda: model.to_c(tmp_path / "model.c", {"x0": (2,)}),
        lambda: model.to_onnx(tmp_path / "model.onnx"),
        lambda: deploy.Model(tmp_path / "model", backend="jax"),
        model.to_layer,
    ):
        with pytest.raises(ValueError, match=message):
            refused()


def test_a_registered_op_replaces_a_rule_too(monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "Tanh", np.negative)
    model, inputs = imported(lambda x: tf.tanh(x), floats(2))
    assert model(**inputs)["output_0"] == -2


def test_importing_computes_no_large_constant():
    model, _ = imported(lambda x: x + tf.reduce_sum(tf.fill([2**20, 2**20], 1.0)), floats(1))
    with pytest.raises(ValueError, match="Fill .*beyond the limit"):
        model.to_layer()


def test_inner_tensors_of_a_translated_model_pickle():
    model, inputs = imported(lambda x: tf.square(x, name="inner") + 1, floats(3))
    assert pickle.loads(pickle.dumps(model["inner"])).eval(inputs) == 9


def test_noise_translates_unless_it_has_a_seed():
    tf.random.set_seed(None)
    model, inputs = imported(lambda x: x * tf.random.normal([4000]), floats(2))
    assert 1.9 < model(**inputs)["output_0"].std() < 2.1
    model, inputs = imported(lambda x: tf.random.uniform(tf.shape(x)), real(4000))
    assert 0.48 < translated(model)(**inputs)["output_0"].mean() < 0.52
    with pytest.raises(ValueError, match="RandomUniform .*seed"):
        imported(lambda x: tf.random.uniform(tf.shape(x), seed=1), real(2))[0].to_layer()


def suppressed(x):
    spectra = tf.signal.stft(x, 12, 4)
    gains = tf.cast(tf.sigmoid(tf.abs(spectra)), tf.complex64)
    return tf.signal.inverse_stft(spectra * gains, 12, 4), tf.math.imag(spectra[:, 1:] * 1j)


def transformed(x):
    z = tf.signal.ifft(tf.signal.fft2d(tf.complex(x, x**2)) / (2 + 1j))
    half = tf.signal.rfft2d(x, [3, 8])
    return tf.math.real(z), tf.signal.irfft2d(tf.math.conj(half), [2, 7]), tf.signal.dct(x[:, :8])


@pytest.mark.parametrize("function", [suppressed, transformed])
def test_fourier_transforms_translate(function):
    x = real(2, 50)
    model, inputs = imported(function, x, free=function is suppressed)
    for result, wanted in zip(translated(model)(**inputs).values(), function(x), strict=True):
        np.testing.assert_allclose(result, wanted, atol=2e-5)
