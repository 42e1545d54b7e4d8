"""cuDNN's LSTM and GRU, which Keras puts in a graph that it traces while a GPU is visible."""

from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array

from odin import backend as K
from odin.frontends.core.recurrent import gru_step, lstm_step, run_cell
from odin.frontends.tensorflow.ops.nn import sigmoid
from odin.frontends.tensorflow.ops.operands import library
from odin.frontends.tensorflow.registry import op, rule
from odin.graph.tensor import Tensor


def _weights(params: Any, features: Any, units: Any, rnn_mode: str) -> list[Any]:
    """What `params` holds: the input weights, the recurrent weights, and a bias for each."""
    xp, width = library(params), units * (4 if rnn_mode == "lstm" else 3)
    W, U, biases = xp.split(params, [width * features, width * (features + units)])
    return [xp.reshape(W, (width, -1)).T, xp.reshape(U, (width, -1)).T, *xp.split(biases, 2)]


@op("CudnnRNNV3")
def recurrent(
    x: Array,
    h: Array,
    c: Array,
    params: Array,
    lengths: Array,
    *,
    rnn_mode: Literal["lstm", "gru"],
    time_major: bool,
    is_training: bool,
) -> list[Any]:
    """One forward layer without dropout: its outputs, zero past `lengths`, and its last states."""
    layers = 0 if time_major else 1
    x, h = x.swapaxes(0, layers), h.squeeze(layers)
    c = c.squeeze(layers) if rnn_mode == "lstm" else h
    units = h.shape[-1]
    W, U, b_W, b_U = _weights(params, x.shape[-1], units, rnn_mode)
    outputs = np.zeros((len(x), *h.shape), x.dtype)
    for t, driven in enumerate(x @ W + b_W):
        fed_back, running = h @ U + b_U, (t < lengths)[:, None]
        if rnn_mode == "lstm":
            i, f, g, o = np.split(driven + fed_back, 4, -1)
            c = np.where(running, sigmoid(f) * c + sigmoid(i) * np.tanh(g), c)
            new = sigmoid(o) * np.tanh(c)
        else:
            r, z, _ = np.split(sigmoid(driven + fed_back), 3, -1)
            new = z * h + (1 - z) * np.tanh(driven[:, -units:] + r * fed_back[:, -units:])
        h, outputs[t] = np.where(running, new, h), np.where(running, new, 0)
    last_c = np.expand_dims(c, layers) if rnn_mode == "lstm" else 0
    return [outputs.swapaxes(0, layers), np.expand_dims(h, layers), last_c, (), ()]


@rule("CudnnRNNV3")
def recurrent_loop(
    *inputs: Tensor, rnn_mode: str, time_major: bool, is_training: bool
) -> list[Any]:
    x, h, c, params, lengths = inputs
    layers = 0 if time_major else 1
    W, U, b_W, b_U = _weights(params, x.dims[-1], h.dims[-1], rnn_mode)

    def step(x: Tensor, h: Tensor, c: Tensor | None = None) -> Any:
        return gru_step(x, h, W, U, b_W, b_U) if c is None else lstm_step(x, h, c, W, U, b_W + b_U)

    x = K.swapaxes(x, 0, layers)
    states = [K.squeeze(state, layers) for state in ([h, c] if rnn_mode == "lstm" else [h])]
    mask = K.arange(x.dims[0])[:, None] < lengths
    outputs, finals = run_cell(step, x, states, name=rnn_mode, mask=mask)
    last_h, *last_c = (K.expand_dims(state, layers) for state in finals)
    return [K.swapaxes(outputs, 0, layers), last_h, *(last_c or [0]), (), ()]
