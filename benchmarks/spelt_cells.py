"""Cells for a `Writer` to respell, and tiny ones that are written in matrices and in scalars."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.respelling import Cell, Writer, unstacked
from odin import backend as K
from odin.graph.tensor import Tensor

Step = tuple[list[Tensor], Tensor]


def lstm(w: Writer, states: list[Tensor], inputs: list[Tensor]) -> Step:
    (h, c), (x,) = states, inputs
    i, f, g, o = w.gates("gates", 4, {"bi": x, "bu": h}, "bo")
    c = K.sigmoid(f) * c + K.sigmoid(i) * K.tanh(g)
    h = K.sigmoid(o) * K.tanh(c)
    return [h, c], h


def normalised_gru(w: Writer, states: list[Tensor], inputs: list[Tensor]) -> Step:
    (h,), (x,), units = states, inputs, w.axis("bu", "u")
    z, r = map(K.sigmoid, w.gates("gates", 2, {"bi": x, "bu": h}, "bo"))
    (new,) = w.gates("new", 1, {"bi": x, "bu": r * h}, "bo")
    new = new - K.mean(new, units, keepdims=True)
    new = new / K.sqrt(w.spread(w.product("bu,bu->b", new, new), "b", "bu") + 1)
    h = (1 - z) * h + z * K.tanh(new * w.parameter("gain", "u", "bu"))
    return [h], h


def with_heads(w: Writer, states: list[Tensor], inputs: list[Tensor]) -> Step:
    """Each head has its own recurrent weights."""
    (h, c), (x,) = states, inputs
    f, g = w.gates("gates", 2, {"bi": x, "bhu": h}, "bho")
    c = K.sigmoid(f) * c + K.tanh(g)
    h = K.tanh(c)
    return [h, c], h


def oscillators(w: Writer, states: list[Tensor], inputs: list[Tensor]) -> Step:
    """No product in the step."""
    (y, z), (x,) = states, inputs
    z = 0.9 * z + 0.1 * (K.tanh(w.parameter("w", "u", "bu") * y + x) - y)
    y = y + K.sigmoid(w.parameter("rate", "u", "bu")) * z
    return [y, z], y


def delta_rule(w: Writer, states: list[Tensor], inputs: list[Tensor]) -> Step:
    (S,), (q, k, v, decay) = states, inputs
    k = K.tanh(k) / math.sqrt(w.cell.sizes["k"])
    S = w.spread(K.sigmoid(decay), "bh", "bhkv") * S
    S = S + w.product("bhk,bhv->bhkv", k, v - w.product("bhk,bhkv->bhv", k, S))
    return [S], w.product("bhk,bhkv->bhv", q, S)


def fast_weights(w: Writer, states: list[Tensor], inputs: list[Tensor]) -> Step:
    """A vector state that writes to a matrix and reads from it."""
    (h, A), (x,) = states, inputs
    q, k, v = map(K.tanh, w.gates("gates", 3, {"bi": x, "bu": h}, "bo"))
    A = 0.9 * A + 0.1 * w.product("bk,bv->bkv", k, v)
    h = K.tanh(q + w.product("bk,bkv->bv", q, A))
    return [h, A], h


def heads(count: int, size: int) -> Cell:
    return Cell(with_heads, ["bhu"] * 2, ["bi"], "bhu", {"i": 32, "h": count, "u": size, "o": size})


CELLS = {
    "LSTM, 64 units": Cell(lstm, ["bu"] * 2, ["bi"], "bu", {"i": 32, "u": 64, "o": 64}),
    "normalised GRU, 100 units": Cell(
        normalised_gru, ["bu"], ["bi"], "bu", {"i": 50, "u": 100, "o": 100}
    ),
    "4 heads of 24 units": heads(4, 24),
    "oscillators, 128 units": Cell(oscillators, ["bu"] * 2, ["bu"], "bu", {"u": 128}),
    "delta rule, 4 heads of 32 by 32": Cell(
        delta_rule, ["bhkv"], ["bhk", "bhk", "bhv", "bh"], "bhv", {"h": 4, "k": 32, "v": 32}
    ),
    "fast weights, 32 by 32": Cell(
        fast_weights, ["bu", "bkv"], ["bi"], "bu", dict.fromkeys("iuokv", 32)
    ),
}


def dot(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, map(operator.mul, a, b))


def kalman(ys: Tensor, F: Tensor, H: Tensor, Q: Tensor, R: Tensor, gain: str) -> Tensor:
    """The errors of a Kalman filter's predictions. It finds its `gain` by "solve" or "inv"."""

    def step(state: tuple[Tensor, Tensor], y: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        mean, P = state[0] @ F.T, F @ state[1] @ F.T + Q
        error, HP = y - mean @ H.T, H @ P
        S = HP @ H.T + R
        G = K.linalg.inv(S) @ HP if gain == "inv" else K.linalg.solve(S, HP)
        return (mean + K.einsum("bi,bij->bj", error, G), P - G.mT @ HP), error

    batch, n = K.shape(ys)[1], F.shape[0]
    start = K.zeros((batch, n), ys.dtype), K.broadcast_to(K.eye(n, dtype=ys.dtype), (batch, n, n))
    return K.scan(step, start, ys)[1]


def kalman_in_scalars(ys: Tensor, *weights: Tensor) -> Tensor:
    """The same for 2 states, with lists of lists for matrices, and Cramer's rule for the gain."""
    F, H, Q, R = ([unstacked(row, 0) for row in unstacked(x, 0)] for x in weights)

    def times(a: list, b: list) -> list:
        return [[dot(row, column) for column in turned(b)] for row in a]

    def each(function: Callable, a: list, b: list) -> list:
        return [list(map(function, *rows)) for rows in zip(a, b, strict=True)]

    def turned(a: list) -> list:
        return list(zip(*a, strict=True))

    def inverse(matrix: list) -> list:
        if len(matrix) == 1:
            return [[1 / matrix[0][0]]]
        (a, b), (c, d) = matrix
        scale = 1 / (a * d - b * c)
        return [[d * scale, -b * scale], [-c * scale, a * scale]]

    plus, minus = (functools.partial(each, op) for op in (operator.add, operator.sub))

    def step(state: tuple[list, list], y: Tensor) -> tuple[tuple[list, list], Tensor]:
        mean, P = times(state[0], turned(F)), plus(times(times(F, state[1]), turned(F)), Q)
        error, HP = minus([unstacked(y, 1)], times(mean, turned(H))), times(H, P)
        G = times(inverse(plus(times(HP, turned(H)), R)), HP)
        return (plus(mean, times(error, G)), minus(P, times(turned(G), HP))), K.stack(error[0], 1)

    zero = K.zeros_like(ys[0, :, 0])
    return K.scan(step, ([[zero, zero]], [[zero + 1, zero], [zero, zero + 1]]), ys)[1]


def kalman_weights(seen: int) -> list[np.ndarray]:
    F, H = np.array([[0.9, 0.1], [-0.1, 0.8]]), np.array([[1, 0.3], [0.2, 0.7]])
    return [F, H[:seen], 0.1 * np.eye(2), np.eye(seen)]


def pendulum(xs: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """Three states that are turned, driven and kept near a sphere."""

    def step(z: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        z = z @ A + x @ B
        z = z / K.sqrt(1 + K.sum(z * z, -1, keepdims=True))
        return z, z

    return K.scan(step, K.zeros((K.shape(xs)[1], 3), xs.dtype), xs)[1]


def pendulum_in_scalars(xs: Tensor, A: Tensor, B: Tensor) -> Tensor:
    weights = [unstacked(column, 0) for column in unstacked(K.concatenate([A, B]), 1)]

    def step(z: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        terms = [*z, *unstacked(x, 1)]
        z = [dot(terms, own) for own in weights]
        norm = K.sqrt(1 + z[0] * z[0] + z[1] * z[1] + z[2] * z[2])
        z = [entry / norm for entry in z]
        return z, K.stack(z, 1)

    return K.scan(step, [K.zeros_like(xs[0, :, 0])] * 3, xs)[1]


class TinyCell(NamedTuple):
    """Each of `spellings` takes inputs of (time, batch, `features`), and then the weights."""

    spellings: dict[str, Callable[..., Tensor]]
    weights: list[np.ndarray]
    features: int


_KALMAN = {"scalars": kalman_in_scalars}
_KALMAN |= {f"matrices, {gain}": functools.partial(kalman, gain=gain) for gain in ("inv", "solve")}
TINY_CELLS = {
    "Kalman filter, 2 states, 1 seen": TinyCell(_KALMAN, kalman_weights(1), 1),
    "Kalman filter, 2 states, 2 seen": TinyCell(_KALMAN, kalman_weights(2), 2),
    "3 states on a sphere": TinyCell(
        {"scalars": pendulum_in_scalars, "matrices": pendulum},
        np.split(np.random.default_rng(0).normal(size=(5, 3)) / 2, [3]),
        2,
    ),
}
