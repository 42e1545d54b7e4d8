"""A cell's loss and gradients in ODIN and in each peer, as callables that return NumPy arrays."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from benchmarks.cells import CELLS, Cell, Size
from odin import backend as K, config, nnet as N

Work = Callable[[], list[np.ndarray]]


def odin(cell: Cell, size: Size, masked: bool = False, **settings: object) -> Work:
    """Through `K.function`, with free batch and time axes."""
    x, values = cell.data(size)
    weights = [K.variable(value) for value in values]

    @N.rnn_decorator(sequences="x", states="states")
    def step(x, states):
        return cell.step(K, x, states, weights)

    inputs = [K.placeholder((None, None, size.features))]
    inputs += [K.placeholder((None, None), "bool")] * masked
    initial = tuple(K.zeros(shape) for shape in cell.states(size))
    (states,) = step(
        inputs[0], initial, repeat_states=["states"], mask=inputs[-1] if masked else None
    )
    loss = K.mean(states[0] ** 2)
    with config.override(**settings):
        function = K.function(inputs, [loss, *K.gradients(loss, weights)])
        assert ("engine loop" in function.explain()) != config.get("fusion"), function.explain()
    arrays = [x] + [np.ones(size[:2], bool)] * masked
    return lambda: function(*arrays)


def torch_layer(cell: Cell, size: Size, dtype: str = "float32") -> Work:
    """`torch.nn.LSTM` or `torch.nn.GRU`, with its weights and input in `dtype`."""
    import torch

    x, values = cell.data(size)
    kind = torch.nn.LSTM if cell is CELLS["LSTM"] else torch.nn.GRU
    layer, inputs = kind(size.features, size.hidden, batch_first=True), torch.from_numpy(x)
    layer, inputs = layer.to(getattr(torch, dtype)), inputs.to(getattr(torch, dtype))
    parameters = list(layer.parameters())[: len(values)]
    with torch.no_grad():
        layer.bias_hh_l0.zero_()
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(torch.from_numpy(value.T))

    def work() -> list[np.ndarray]:
        loss = layer(inputs)[0].pow(2).mean()
        gradients = torch.autograd.grad(loss, parameters)
        return [loss.detach().float().numpy(), *(g.float().numpy().T for g in gradients)]

    return work


def lax_scan(cell: Cell, size: Size) -> Work:
    """`lax.scan` and `value_and_grad` under `jit`."""
    import jax
    import jax.numpy as jnp

    names = ["split", "tanh", "mean", "sqrt", "sum", "concatenate"]
    ops = SimpleNamespace(**{name: getattr(jnp, name) for name in names})
    ops.sigmoid, ops.softmax = jax.nn.sigmoid, jax.nn.softmax
    x, values = cell.data(size)

    def loss(weights, x):
        def step(states, x_t):
            states = cell.step(ops, x_t, states, weights)
            return states, states[0]

        initial = tuple(jnp.zeros((size.batch, *shape)) for shape in cell.states(size))
        return jnp.mean(jax.lax.scan(step, initial, x.swapaxes(0, 1))[1] ** 2)

    gradients, weights = jax.jit(jax.value_and_grad(loss)), jax.device_put(values)
    return lambda: [np.asarray(result) for result in jax.tree.leaves(gradients(weights, x))]


def keras_cell(cell: Cell, size: Size) -> Work:
    """A custom cell in `keras.layers.RNN`, on TensorFlow under `tf.function`."""
    import keras
    import tensorflow as tf

    x, values = cell.data(size)
    weights = [tf.Variable(value) for value in values]

    class Custom(keras.layers.Layer):
        state_size = tuple(shape[0] for shape in cell.states(size))
        output_size = size.hidden

        def call(self, inputs, states):
            states = cell.step(keras.ops, inputs, states, weights)
            return states[0], list(states)

    layer = keras.layers.RNN(Custom(), return_sequences=True)

    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(x) ** 2)
        return [loss, *tape.gradient(loss, weights)]

    return lambda: [np.asarray(result) for result in gradients(x)]
