"""Imported Keras models against Keras, at sizes that they were not traced with."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from odin import deploy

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
    for batch, length in [(1, 5), (3, 8)]:
        data = sample(rng, shape, batch, length)
        np.testing.assert_allclose(model(x=data)["output_0"], live(data).numpy(), atol=1e-4)


def test_saved_model_folder(tmp_path):
    live = keras.Sequential([keras.Input(SEQUENCE, name="x"), L.LSTM(3)])
    live.export(str(tmp_path / "saved"), verbose=False)
    model = deploy.from_tensorflow(tmp_path / "saved")
    data = sample(np.random.default_rng(0), SEQUENCE, 2, 5)
    np.testing.assert_allclose(model(x=data)["output_0"], live(data).numpy(), atol=1e-5)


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
