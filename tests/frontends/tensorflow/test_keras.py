"""Imported Keras models against Keras, at sizes that they were not traced with."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from odin import deploy
from tests.frontends.tensorflow.paths import interpreted, translated

pytestmark = [
    # Keras says this of its own recurrent layers, which do use the mask.
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]
SEQUENCE, IMAGE, TOKENS = (None, 4), (None, None, 4), (None,)


def chain(*layers):
    return lambda x: keras.Sequential(layers)(x)


def transformer(tokens):
    x = L.Embedding(9, 4, mask_zero=True)(tokens)
    x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
    return L.Dense(3, "gelu")(L.GroupQueryAttention(3, 4, 2)(x, x))


def attention(x):
    x = L.Masking()(x)
    return L.AdditiveAttention()([x, L.Attention(use_scale=True)([x, x], use_causal_mask=True)])


def activations(x):
    names = "relu6 leaky_relu elu selu celu silu softsign hard_sigmoid mish log_softmax glu"
    return L.Concatenate()([L.Activation(name)(x) for name in names.split()] + [L.PReLU()(x)])


MODELS = {
    "lstm": (SEQUENCE, lambda: chain(L.LSTM(5, return_sequences=True, dropout=0.5), L.Dense(2))),
    "masked bidirectional gru": (
        TOKENS,
        lambda: (
            lambda x: L.Bidirectional(L.GRU(3, return_sequences=True))(
                L.Embedding(9, 4, mask_zero=True)(x)
            )
        ),
    ),
    "masked last step": (SEQUENCE, lambda: lambda x: L.SimpleRNN(3)(L.Masking()(x))),
    "cnn with batch norm": (
        IMAGE,
        lambda: chain(
            L.Conv2D(4, 3, padding="same", activation="relu"),
            L.BatchNormalization(),
            L.DepthwiseConv2D(2, dilation_rate=2, padding="same"),
            L.SeparableConv2D(4, 2, strides=2),
            L.Conv2D(4, 2, groups=2, padding="same"),
            L.Conv2DTranspose(2, 3, strides=2, padding="same"),
            L.MaxPooling2D(padding="same"),
            L.UpSampling2D(interpolation="bilinear"),
            L.Dropout(0.5),
            L.GlobalAveragePooling2D(),
            L.Dense(3, "softmax"),
        ),
    ),
    "dilated": (
        SEQUENCE,
        lambda: chain(
            L.Conv1D(4, 3, dilation_rate=2, padding="causal"),
            L.Conv1DTranspose(4, 2, dilation_rate=2),
            L.AveragePooling1D(3, padding="same"),
            L.RMSNormalization(),
            L.GroupNormalization(2),
        ),
    ),
    "transformer": (TOKENS, lambda: transformer),
    "attention": (SEQUENCE, lambda: attention),
    "activations": ((4,), lambda: activations),
}


def sample(rng, shape, batch, length):
    shape = (batch, *(length if size is None else size for size in shape))
    x = (
        rng.integers(1, 9, shape)
        if len(shape) == 2 and shape[1] == length
        else rng.normal(size=shape)
    )
    x[0, -2:] = x[-1, 1] = 0  # masked, at the end and in the middle
    return x.astype("int32" if x.dtype.kind == "i" else "float32")


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_keras(name, tmp_path):
    shape, make = MODELS[name]
    x = keras.Input(shape, dtype="int32" if shape == TOKENS else "float32", name="x")
    live, rng = keras.Model(x, make()(x)), np.random.default_rng(0)
    for weight in live.weights:  # so that no bias is zero, and no variance one
        low = 0.5 if "variance" in weight.name else -0.7
        weight.assign(rng.uniform(low, 0.7, weight.shape))
    deploy.from_tensorflow(live).save(tmp_path / "model")
    model = deploy.Model(tmp_path / "model")
    if name == "dilated":  # without AVX-512, TensorFlow transposes such a convolution only in XLA
        live = tf.function(live, jit_compile=True)
    graph = translated(model)
    for batch, length in [(1, 5), (3, 8)]:
        data = sample(rng, shape, batch, length)
        expected = live(data).numpy()
        for result in (graph(x=data)["output_0"], *interpreted(model, {"x": data})):
            np.testing.assert_allclose(result, expected, atol=1e-4)


def test_saved_model_folder_and_keras_file(tmp_path):
    live = keras.Sequential([keras.Input(SEQUENCE, name="x"), L.LSTM(3)])
    live.export(str(tmp_path / "saved"), verbose=False)
    live.save(tmp_path / "model.keras")
    data = sample(np.random.default_rng(0), SEQUENCE, 2, 5)
    for name in ("saved", "model.keras"):
        model = translated(deploy.from_tensorflow(tmp_path / name))
        np.testing.assert_allclose(model(x=data)["output_0"], live(data).numpy(), atol=1e-5)
        assert [x.name.split("/")[-1] for x in model.to_layer().parameters].count("kernel") == 1


@pytest.mark.parametrize("structure", [lambda b, a: [b, a], lambda b, a: {"b": b, "a": a}])
@pytest.mark.parametrize("with_signature", [False, True])
def test_several_inputs_and_outputs(structure, with_signature):
    b, a = keras.Input((2,), name="b"), keras.Input((2,), name="a")
    live = keras.Model(structure(b, a), {"difference": b - a, "double": a * 2})
    signature = [tf.TensorSpec([None, 2], name=name) for name in "ba"] if with_signature else None
    results = deploy.from_tensorflow(live, signature)(a=[[1, 2]], b=[[5, 5]])
    assert {k: v.tolist() for k, v in results.items()} == {
        "difference": [[4, 3]],
        "double": [[2, 4]],
    }


def test_a_stateful_layer_is_refused():
    live = keras.Sequential([keras.Input((2, 1), batch_size=1), L.SimpleRNN(1, stateful=True)])
    with pytest.raises(deploy.UnknownOperationError, match="AssignVariableOp"):
        deploy.from_tensorflow(live)


def test_a_model_without_inputs_needs_a_signature():
    with pytest.raises(ValueError, match="input_signature"):
        deploy.from_tensorflow(keras.Sequential([L.Dense(1)]))


def test_time_distributed_on_a_free_axis_is_refused():
    """Keras's trace of it gives the batch size as the number of steps."""
    live = keras.Sequential([keras.Input(SEQUENCE, name="x"), L.TimeDistributed(L.Dense(3))])
    with pytest.raises(ValueError, match=r"eager call.*not \(3, 5, 3\).*TimeDistributed"):
        deploy.from_tensorflow(live)
    data = sample(np.random.default_rng(0), SEQUENCE, 4, 5)
    model = deploy.from_tensorflow(live, [tf.TensorSpec([None, 5, 4], name="x")])
    np.testing.assert_allclose(model(x=data)["output_0"], live(data).numpy(), atol=1e-5)


def test_wrongly_traced_values_are_refused():
    layers = [L.TimeDistributed(L.Dense(3)), L.Lambda(lambda h: tf.reduce_sum(h, 1))]
    with pytest.raises(ValueError, match="'output_0' has other values"):
        deploy.from_tensorflow(keras.Sequential([keras.Input(SEQUENCE), *layers]))


def test_noise_and_a_least_input_size_are_no_disagreement():
    noise = L.Lambda(lambda h: h + tf.random.normal(tf.shape(h)))
    live = keras.Sequential([keras.Input(SEQUENCE, name="x"), L.Conv1D(2, 9), noise])
    assert deploy.from_tensorflow(live)(x=np.ones((1, 10, 4)))["output_0"].shape == (1, 2, 2)


def show_a_gpu(monkeypatch):
    """Keras takes cuDNN's kernel whenever this listing has a GPU."""
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: ["GPU:0"])
    build = tf.sysconfig.get_build_info() | {"is_cuda_build": True}
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build)


def recurrent_model(kind, sequences):
    x = keras.Input(SEQUENCE, name="x")
    rnn = kind(3, return_sequences=sequences, return_state=True, bias_initializer="random_normal")
    return keras.Model(x, L.Bidirectional(rnn)(L.Masking()(x)))


@pytest.mark.parametrize("kind", [L.LSTM, L.GRU])
def test_a_recurrent_layer_imports_while_a_gpu_is_visible(kind, monkeypatch):
    live, data = recurrent_model(kind, True), sample(np.random.default_rng(0), SEQUENCE, 3, 6)
    expected = live(data)  # with a masked step in the middle, which cuDNN refuses
    show_a_gpu(monkeypatch)
    for result, wanted in zip(deploy.from_tensorflow(live)(x=data).values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted.numpy(), atol=1e-5)
    assert live.layers[-1].forward_layer.use_cudnn == "auto"


@pytest.mark.parametrize("kind", [L.LSTM, L.GRU])
def test_a_graph_that_was_traced_for_cudnn_imports(kind, monkeypatch):
    rng, live = (
        np.random.default_rng(0),
        keras.Sequential([L.Masking(), kind(3, return_sequences=True)]),
    )
    both, data = recurrent_model(kind, False), rng.normal(size=(3, 6, 4)).astype("float32")
    data[0, -2:] = 0
    expected = [live(data).numpy() * data.any(-1, keepdims=True), *both(data)]
    show_a_gpu(monkeypatch)
    function = tf.function(lambda x: [live(x), *both(x)], autograph=False)
    model = deploy.from_tensorflow(function, [tf.TensorSpec([None, *SEQUENCE], name="x")])
    assert "CudnnRNNV3" in model.describe()
    for results in (translated(model)(x=data).values(), interpreted(model, {"x": data})):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, np.asarray(wanted), atol=1e-5)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantized_model(mode):
    layers = [L.Dense(8, "relu"), L.EinsumDense("abc,cd->abd", (None, 4))]
    live = keras.Sequential([keras.Input(SEQUENCE, name="x"), *layers], name="quantized")
    live.quantize(mode)
    data = sample(np.random.default_rng(0), SEQUENCE, 3, 5)
    result = deploy.from_tensorflow(live)(x=data)["output_0"]
    np.testing.assert_allclose(result, live(data).numpy(), atol=1e-5)


@pytest.mark.parametrize(("dtype", "spacing"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_mixed_precision(dtype, spacing, tmp_path):
    keras.utils.set_random_seed(0)
    layers = [kind(8, dtype=f"mixed_{dtype}") for kind in (L.Dense, L.LSTM)]
    live = keras.Sequential([keras.Input(SEQUENCE, name="x"), *layers])
    deploy.from_tensorflow(live).save(tmp_path / "model")
    data = sample(np.random.default_rng(0), SEQUENCE, 3, 5)
    result = deploy.Model(tmp_path / "model")(x=data)["output_0"]
    assert result.dtype == ("float16" if dtype == "float16" else "float32")
    np.testing.assert_allclose(result, live(data).numpy().astype("float32"), atol=2 * spacing)
