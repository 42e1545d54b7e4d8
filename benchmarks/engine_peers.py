"""An LSTM written the ordinary way with each engine's own scan and gradient.

Each function takes `x` (batch, time, input), `W` (input, 4 * hidden), `U` (hidden, 4 * hidden) and
`b` (4 * hidden,). The gates are i, f, g, o, and the state starts at zero. It returns a callable
that gives the loss `mean(h ** 2)` over all steps and its gradients for `W`, `U` and `b`, as NumPy
arrays. As in training, the weights stay in the engine and `x` is passed at each call.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Work: TypeAlias = Callable[[], list[np.ndarray]]


def _cell(gates: Any, c: Any, sigmoid: Any, tanh: Any) -> tuple[Any, Any]:
    i, f, g, o = gates
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def tensorflow_lstm(x: np.ndarray, W: np.ndarray, U: np.ndarray, b: np.ndarray) -> Work:
    """`tf.scan` and a gradient tape, under `tf.function`."""
    import tensorflow as tf

    weights = [tf.Variable(w) for w in (W, U, b)]

    def step(state: Any, x_t: Any) -> Any:
        (h, c), (W, U, b) = state, weights
        return _cell(tf.split(x_t @ W + h @ U + b, 4, axis=1), c, tf.sigmoid, tf.tanh)

    @tf.function(input_signature=[tf.TensorSpec([None, None, len(W)], x.dtype)], autograph=False)
    def gradients(x: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            zeros = tf.zeros([tf.shape(x)[0], len(U)], x.dtype)
            h, _ = tf.scan(step, tf.transpose(x, [1, 0, 2]), (zeros, zeros))
            loss = tf.reduce_mean(h**2)
        return [loss, *tape.gradient(loss, weights)]

    return lambda: [np.asarray(result) for result in gradients(x)]


def theano_lstm(x: np.ndarray, W: np.ndarray, U: np.ndarray, b: np.ndarray) -> Work:
    """`pytensor.scan` and `pytensor.grad`, in the default mode, which is slow to compile."""
    import pytensor
    import pytensor.tensor as pt

    hidden, weights = len(U), [pytensor.shared(w) for w in (W, U, b)]

    def step(x_t: Any, h: Any, c: Any, W: Any, U: Any, b: Any) -> Any:
        z = x_t @ W + h @ U + b
        gates = [z[:, k * hidden : (k + 1) * hidden] for k in range(4)]
        return _cell(gates, c, pt.sigmoid, pt.tanh)

    inputs = pt.tensor3(dtype=x.dtype)
    zeros = pt.zeros([inputs.shape[0], hidden], x.dtype)
    sequence = inputs.transpose(1, 0, 2)
    h, _ = pytensor.scan(step, sequence, [zeros, zeros], weights, return_updates=False)
    loss = pt.mean(h**2)
    gradients = pytensor.function([inputs], [loss, *pytensor.grad(loss, weights)])
    return lambda: gradients(x)


def jax_lstm(x: np.ndarray, W: np.ndarray, U: np.ndarray, b: np.ndarray) -> Work:
    """`lax.scan` and `jax.value_and_grad`, under `jax.jit`."""
    import jax
    import jax.numpy as jnp

    def loss(weights: Any, x: Any) -> Any:
        W, U, b = weights

        def step(state: Any, x_t: Any) -> Any:
            h, c = state
            h, c = _cell(jnp.split(x_t @ W + h @ U + b, 4, axis=1), c, jax.nn.sigmoid, jnp.tanh)
            return (h, c), h

        zeros = jnp.zeros((len(x), len(U)), x.dtype)
        _, h = jax.lax.scan(step, (zeros, zeros), x.transpose(1, 0, 2))
        return jnp.mean(h**2)

    gradients, weights = jax.jit(jax.value_and_grad(loss)), jax.device_put([W, U, b])
    return lambda: [np.asarray(result) for result in jax.tree.leaves(gradients(weights, x))]


PEERS = {"tensorflow": tensorflow_lstm, "theano": theano_lstm, "jax": jax_lstm}
"""The function for each value of the `backend` setting."""
