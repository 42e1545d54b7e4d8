"""The cells that are timed. Each step is written once, plainly, over any library's functions.

A step is `step(ops, x, states, weights) -> states`, and the loss is `mean(states[0] ** 2)` over
all steps. Gradients are taken for every entry of `weights`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Size(NamedTuple):
    batch: int
    time: int
    features: int
    hidden: int


SIZES = {
    "small": Size(16, 100, 32, 64),
    "medium": Size(32, 100, 128, 256),
    "large": Size(64, 50, 256, 512),
    "odd": Size(24, 80, 50, 150),
}
POSITIONS = 30  # that the decoder attends to


@dataclass(frozen=True)
class Cell:
    """`weights(size)` and `states(size)` give shapes; those of states leave out the batch."""

    step: Callable
    weights: Callable[[Size], list[tuple[int, ...]]]
    states: Callable[[Size], list[tuple[int, ...]]]

    def data(self, size: Size) -> tuple[np.ndarray, list[np.ndarray]]:
        """An input and weights, of a scale that keeps the recurrence well conditioned."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal(size[:3], "float32")
        scales = {1: 0.5, 2: 0.5 / size.hidden**0.5, 3: 0.5}
        return x, [rng.standard_normal(s, "float32") * scales[len(s)] for s in self.weights(size)]


def _gated(ops, z, c):
    i, f, g, o = ops.split(z, 4, axis=-1)
    return ops.sigmoid(o), ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)


def lstm(ops, x, states, weights):
    (h, c), (W, U, b) = states, weights
    o, c = _gated(ops, x @ W + h @ U + b, c)
    return o * ops.tanh(c), c


def gru(ops, x, states, weights):
    (h,), (W, U, b, b_hidden) = states, weights
    xr, xu, xn = ops.split(x @ W + b, 3, axis=-1)
    hr, hu, hn = ops.split(h @ U + b_hidden, 3, axis=-1)
    r, u = ops.sigmoid(xr + hr), ops.sigmoid(xu + hu)
    return (u * h + (1 - u) * ops.tanh(xn + r * hn),)


def _normalised(ops, z, gain):
    z = z - ops.mean(z, axis=-1, keepdims=True)
    return z / ops.sqrt(ops.mean(z * z, axis=-1, keepdims=True) + 1e-2) * gain


def layer_norm_lstm(ops, x, states, weights):
    (h, c), (W, U, b, gain, cell_gain) = states, weights
    o, c = _gated(ops, _normalised(ops, x @ W + h @ U, gain) + b, c)
    return o * ops.tanh(_normalised(ops, c, cell_gain)), c


def minimal_gated(ops, x, states, weights):
    (h,), (gate, update) = states, weights
    f = ops.sigmoid(ops.concatenate([x, h], axis=-1) @ gate)
    return ((1 - f) * h + f * ops.tanh(ops.concatenate([x, f * h], axis=-1) @ update),)


def attention_decoder(ops, x, states, weights):
    (h, c), (W, U, b, V, query, score, keys, memory) = states, weights
    scores = ops.tanh(keys + (h @ query)[:, None, :]) @ score
    context = ops.sum(ops.softmax(scores)[:, :, None] * memory, axis=1)
    o, c = _gated(ops, x @ W + h @ U + context @ V + b, c)
    return o * ops.tanh(c), c


def matrix_memory(ops, x, states, weights):
    (h, memory), (W, U, read) = states, weights
    key, value, query, forget = ops.split(ops.tanh(x @ W + h @ U), 4, axis=-1)
    memory = ops.sigmoid(forget)[:, :, None] * memory + value[:, :, None] * key[:, None, :]
    return ops.tanh((memory @ query[:, :, None])[:, :, 0] @ read), memory


def _gates(size: Size, count: int) -> list[tuple[int, ...]]:
    width = count * size.hidden
    return [(size.features, width), (size.hidden, width), (width,)]


def _vectors(count: int) -> Callable[[Size], list[tuple[int, ...]]]:
    return lambda size: [(size.hidden,)] * count


def _attention_weights(size: Size) -> list[tuple[int, ...]]:
    n, per_row = size.hidden, (size.batch, POSITIONS, size.hidden)
    return [*_gates(size, 4), (n, 4 * n), (n, n), (n,), per_row, per_row]


def _memory_weights(size: Size) -> list[tuple[int, ...]]:
    side = size.hidden // 4
    return [(size.features, 4 * side), (size.hidden, 4 * side), (side, size.hidden)]


CELLS = {
    "LSTM": Cell(lstm, lambda s: _gates(s, 4), _vectors(2)),
    "GRU": Cell(gru, lambda s: [*_gates(s, 3), (3 * s.hidden,)], _vectors(1)),
    "layer-norm LSTM": Cell(
        layer_norm_lstm, lambda s: [*_gates(s, 4), (4 * s.hidden,), (s.hidden,)], _vectors(2)
    ),
    "concatenating cell": Cell(
        minimal_gated, lambda s: [(s.features + s.hidden, s.hidden)] * 2, _vectors(1)
    ),
    "attention decoder": Cell(attention_decoder, _attention_weights, _vectors(2)),
    "matrix memory": Cell(
        matrix_memory, _memory_weights, lambda s: [(s.hidden,), (s.hidden // 4,) * 2]
    ),
}
