"""A cell's loss and gradients in ODIN and in each peer, as callables that return NumPy arrays."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from benchmarks.cells import CELLS, Cell, Size
from odin import backend as K, config, nnet as N

Work = Callable[[], list[np.ndarray]]


def odin_graph(cell: Cell, size: Size, x: K.Tensor, mask: K.Tensor | None = None) -> list[K.Tensor]:
    """The loss and its gradients."""
    weights = [K.variable(value) for value in cell.data(size)[1]]

    @N.rnn_decorator(sequences="x", states="states")
    def step(x, states):
        return cell.step(K, x, states, weights)

    initial = tuple(K.zeros(shape) for shape in cell.states(size))
    (states,) = step(x, initial, repeat_states=["states"], mask=mask)
    loss = K.mean(states[0] ** 2)
    return [loss, *K.gradients(loss, weights)]


def odin(cell: Cell, size: Size, masked: bool = False, **settings: object) -> Work:
    """Through `K.function`, with free batch and time axes."""
    inputs = [K.placeholder((None, None, size.features))]
    inputs += [K.placeholder((None, None), "bool")] * masked
    outputs = odin_graph(cell, size, *inputs)
    with config.override(**settings):
        function = K.function(inputs, outputs)
        assert ("engine loop" in function.explain()) != config.get("fusion"), function.explain()
    arrays = [cell.data(size)[0]] + [np.ones(size[:2], bool)] * masked
    return lambda: function(*arrays)


def torch_layer_on(device: str, cell: Cell, size: Size, dtype: str = "float32") -> Callable:
    """`torch.nn.LSTM` or `torch.nn.GRU`, with its weights and input in `dtype`. Gives tensors."""
    import torch

    x, values = cell.data(size)
    kind = torch.nn.LSTM if cell is CELLS["LSTM"] else torch.nn.GRU
    layer, inputs = kind(size.features, size.hidden, batch_first=True), torch.from_numpy(x)
    layer, inputs = (y.to(device, getattr(torch, dtype)) for y in (layer, inputs))
    parameters = list(layer.parameters())[: len(values)]
    with torch.no_grad():
        layer.bias_hh_l0.zero_()
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(torch.from_numpy(value.T))

    def work() -> list[torch.Tensor]:
        loss = layer(inputs)[0].pow(2).mean()
        return [loss.detach(), *(g.t() for g in torch.autograd.grad(loss, parameters))]

    return work


def torch_layer(cell: Cell, size: Size, dtype: str = "float32") -> Work:
    work = torch_layer_on("cpu", cell, size, dtype)
    return lambda: [result.float().numpy() for result in work()]


def lax_gradients(cell: Cell, size: Size) -> Callable:
    """`lax.scan` and `value_and_grad` under `jit`, as a function of the weights and the input."""
    import jax
    import jax.numpy as jnp

    names = ["split", "tanh", "mean", "sqrt", "sum", "concatenate"]
    ops = SimpleNamespace(**{name: getattr(jnp, name) for name in names})
    ops.sigmoid, ops.softmax = jax.nn.sigmoid, jax.nn.softmax

    def loss(weights, x):
        def step(states, x_t):
            states = cell.step(ops, x_t, states, weights)
            return states, states[0]

        initial = tuple(jnp.zeros((size.batch, *shape)) for shape in cell.states(size))
        return jnp.mean(jax.lax.scan(step, initial, x.swapaxes(0, 1))[1] ** 2)

    return jax.jit(jax.value_and_grad(loss))


def lax_scan(cell: Cell, size: Size) -> Work:
    import jax

    x, values = cell.data(size)
    gradients, weights = lax_gradients(cell, size), jax.device_put(values)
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
