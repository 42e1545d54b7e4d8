"""The gallery's cells as `lax.scan`, with all that needs no state taken out of the loop.

Each takes the ODIN cell (for its options), its weights by name and `x` as (time, batch, ...).
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import log_sigmoid, sigmoid


def work(form, cell, weights, x):
    """The mean square of what `form` gives, and its gradients, under `jit`."""

    def loss(values, x):
        named = SimpleNamespace(**dict(zip(weights, values, strict=True)))
        return jnp.mean(form(cell, named, x) ** 2)

    gradients = jax.jit(jax.value_and_grad(loss))
    arguments = jax.device_put((list(weights.values()), x.swapaxes(0, 1)))
    return lambda: [np.asarray(result) for result in jax.tree.leaves(gradients(*arguments))]


def liquid(cell, w, x):
    dt = 1 / cell.substeps
    target, leak = dt * w.A, 1 + dt * jnp.exp(-w.log_tau)

    def step(h, drive):
        for _ in range(cell.substeps):
            f = sigmoid(drive + h @ w.U)
            h = (h + f * target) / (leak + dt * f)
        return h, h

    return lax.scan(step, jnp.zeros((x.shape[1], cell.units)), x @ w.W + w.b)[1]


def adaptive(cell, w, x):
    """`lax.while_loop` has no reverse gradient, so this skips the steps that no row needs."""
    enough = 1 - cell.epsilon

    def step(s, drive):
        def ponder(carry, n):
            s, mean, spent = carry
            s = jnp.tanh(drive + (n == 0) * w.first + s @ w.U)
            halt = sigmoid(s @ w.w_halt + w.b_halt)
            p = jnp.where((spent + halt >= enough) | (n + 1 == cell.max_steps), 1 - spent, halt)
            p = jnp.where(spent < enough, p, 0)
            return s, mean + p[:, None] * s, spent + p

        def if_needed(carry, n):
            return lax.cond(jnp.any(carry[2] < enough), ponder, lambda c, _: c, carry, n), None

        start = s, jnp.zeros_like(s), jnp.zeros(len(s))
        (_, mean, _), _ = lax.scan(jax.checkpoint(if_needed), start, jnp.arange(cell.max_steps))
        return mean, mean

    return lax.scan(step, jnp.zeros((x.shape[1], cell.units)), x @ w.W + w.b)[1]


def kalman(cell, w, x):
    n, batch = cell.units, x.shape[1]
    Q, R = jnp.diag(jnp.exp(w.log_q)), jnp.diag(jnp.exp(w.log_r))

    def step(state, y):
        mean, P = state
        P = 0.5 * (P + P.mT)
        mean, P = mean @ w.F.T, w.F @ P @ w.F.T + Q
        HP = w.H @ P
        L = jnp.linalg.cholesky(HP @ w.H.T + R)
        both = jnp.concatenate([HP, (y - mean @ w.H.T)[..., None]], -1)
        both = jax.scipy.linalg.solve_triangular(L, both, lower=True)
        G, error = both[..., :n], both[..., n]
        state = mean + jnp.einsum("bo,bon->bn", error, G), P - G.mT @ G
        return state, (error, jnp.diagonal(L, axis1=1, axis2=2))

    start = jnp.zeros((batch, n)), jnp.tile(jnp.eye(n), (batch, 1, 1))
    error, diagonal = lax.scan(step, start, x)[1]
    return -0.5 * jnp.sum(error**2 + 2 * jnp.log(diagonal) + jnp.log(2 * jnp.pi), -1)


def biquad(cell, w, x):
    padded = jnp.pad(x, [(2, 0), (0, 0), (0, 0)])
    drive = w.b[0] * x + w.b[1] * padded[1:-1] + w.b[2] * padded[:-2]
    a1, a2 = w.a

    def step(state, drive):
        y = drive - a1 * state[0] - a2 * state[1]
        return (y, state[0]), y

    return lax.scan(step, (jnp.zeros(x.shape[1:]),) * 2, drive)[1]


def _heads(cell, projected):
    return projected.reshape(*projected.shape[:2], cell.heads, -1)


def slstm(cell, w, x):
    def step(state, drive):  # heads come first, as a batched product wants them
        h, c, n, m = state
        z, log_i, f, o = jnp.split(drive + h @ w.R, 4, -1)
        log_f = log_sigmoid(f) + m
        m = lax.stop_gradient(jnp.maximum(log_f, log_i))  # h does not depend on it
        i, f = jnp.exp(log_i - m), jnp.exp(log_f - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / n
        return (h, c, n, m), h

    start = (jnp.zeros((cell.heads, x.shape[1], cell.size)),) * 4
    return lax.scan(step, start, _heads(cell, x @ w.W + w.b).swapaxes(1, 2))[1]


def mlstm(cell, w, x):
    def step(state, inputs):
        (C, n, m), (q, k, v, log_i, log_f) = state, inputs
        new_m = lax.stop_gradient(jnp.maximum(log_f + m, log_i))
        f, k = jnp.exp(log_f + m - new_m)[..., None], jnp.exp(log_i - new_m)[..., None] * k
        C, n = f[..., None] * C + v[..., None] * k[..., None, :], f * n + k
        divisor = jnp.maximum(abs(jnp.sum(n * q, -1)), jnp.exp(-new_m))
        return (C, n, new_m), jnp.einsum("bhvk,bhk->bhv", C, q) / divisor[..., None]

    q, k, v, o = jnp.split(_heads(cell, x @ w.W), 4, -1)
    inputs = q, k / cell.size**0.5, v, x @ w.W_i + w.b_i, log_sigmoid(x @ w.W_f + w.b_f)
    start = jnp.zeros((*q.shape[1:], cell.size)), jnp.zeros(q.shape[1:]), jnp.zeros(q.shape[1:3])
    return sigmoid(o) * lax.scan(step, start, inputs)[1]


def deltanet(cell, w, x):
    def step(S, inputs):
        q, k, v, alpha, beta = inputs
        error = beta[..., None] * (v - alpha[..., None] * jnp.einsum("bhvk,bhk->bhv", S, k))
        S = alpha[..., None, None] * S + error[..., None] * k[..., None, :]
        return S, jnp.einsum("bhvk,bhk->bhv", S, q)

    q, k, v = jnp.split(_heads(cell, x @ w.W), 3, -1)
    q, k = (a * lax.rsqrt(jnp.sum(a * a, -1, keepdims=True) + 1e-6) for a in (q, k))
    inputs = q, k, v, sigmoid(x @ w.W_alpha + w.b_alpha), sigmoid(x @ w.W_beta)
    return lax.scan(step, jnp.zeros((*q.shape[1:], cell.size)), inputs)[1]


def lru(cell, w, x):
    radius, theta = jnp.exp(-jnp.exp(w.log_nu)), jnp.exp(w.log_theta)
    a, b, gamma = radius * jnp.cos(theta), radius * jnp.sin(theta), jnp.sqrt(1 - radius**2)

    def step(state, drive):
        re, im = state
        state = a * re - b * im + drive[0], a * im + b * re + drive[1]
        return state, state

    start = (jnp.zeros((x.shape[1], cell.units)),) * 2
    re, im = lax.scan(step, start, (x @ (gamma * w.B_re), x @ (gamma * w.B_im)))[1]
    return re @ w.C_re - im @ w.C_im + w.D * x


def conv_lstm(cell, w, x):
    def conv(images, filters):
        axes = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(images, filters, (1, 1), "SAME", dimension_numbers=axes)

    def step(state, drive):
        i, f, g, o = jnp.split(drive + conv(state[0], w.U), 4, -1)
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    drive = conv(x.reshape(-1, *x.shape[2:]), w.W).reshape(*x.shape[:-1], -1) + w.b
    start = (jnp.zeros((*x.shape[1:-1], cell.units)),) * 2
    return lax.scan(step, start, drive, unroll=True)[1]  # in a loop, it takes 20 times as long


def stack(cell, w, x):
    """A step writes the value of the step before, then reads: XLA does that in place."""
    batch = x.shape[1]
    rows = jnp.arange(batch)

    def step(state, inputs):
        (memory, top, value), (drive, pop) = state, inputs
        memory = memory.at[rows, top].set(value, unique_indices=True)
        top = jnp.clip(top - 2 * pop, 0, cell.slots - 2)
        value = jnp.tanh(drive + memory[rows, top] @ w.U)
        return (memory, top + 1, value), value

    memory = jnp.zeros((batch, cell.slots, cell.units))
    return lax.scan(step, (memory, 0 * rows, memory[:, 0]), (x @ w.W, x[..., 0] < 0))[1]


@jax.custom_vjp
def _spike(v):
    return (v > 0).astype(v.dtype)


_spike.defvjp(lambda v: (_spike(v), v), lambda v, dy: (dy / (1 + 10 * abs(v)) ** 2,))


def spiking(cell, w, x):
    def step(state, drive):
        v, s = state
        v = cell.decay * v + drive + s @ w.U - s
        s = _spike(v - 1)
        return (v, s), s

    return lax.scan(step, (jnp.zeros((x.shape[1], cell.units)),) * 2, x @ w.W)[1]


def cfc(cell, w, x):
    features = x.shape[-1]

    def step(h, inputs):
        drive, elapsed = inputs
        z = 1.7159 * jnp.tanh(0.666 * (drive + h @ w.W[features:]))
        early, late, rate, offset = jnp.split(z @ w.V + w.c, 4, -1)
        gate = sigmoid(rate * elapsed + offset)
        h = (1 - gate) * jnp.tanh(early) + gate * jnp.tanh(late)
        return h, h

    inputs = x @ w.W[:features] + w.b, x[..., -1:]
    return lax.scan(step, jnp.zeros((x.shape[1], cell.units)), inputs)[1]


def ntm(cell, w, x):
    """The memory has its slots last, where they fill the vectors."""
    _, batch, features = x.shape

    def address(memory, focus, controls):
        key, shifts = jnp.tanh(controls[:, 6:]), jax.nn.softmax(controls[:, :3])
        strength, gate, sharpness = jnp.split(controls[:, 3:6], 3, -1)
        key = key * jax.nn.softplus(strength) * lax.rsqrt(jnp.sum(key * key, -1)[:, None] + 1e-6)
        scores = jnp.einsum("bws,bw->bs", memory, key) * lax.rsqrt(jnp.sum(memory**2, 1) + 1e-6)
        focus = focus + sigmoid(gate) * (jax.nn.softmax(scores) - focus)
        focus = sum(shifts[:, i : i + 1] * jnp.roll(focus, i - 1, 1) for i in range(3))
        return jax.nn.softmax(jnp.log(focus + 1e-6) * (1 + jax.nn.softplus(sharpness)))

    def step(state, drive):
        memory, writing, reading, read = state
        h = jnp.tanh(drive + read @ w.W[features:])
        n = cell.width
        erase, add, to_write, to_read = jnp.split(h @ w.V + w.c, [n, 2 * n, 3 * n + 6], -1)
        writing = address(memory, writing, to_write)
        change = jnp.tanh(add)[..., None] - sigmoid(erase)[..., None] * memory
        memory = memory + writing[:, None] * change
        reading = address(memory, reading, to_read)
        return (memory, writing, reading, jnp.einsum("bs,bws->bw", reading, memory)), h

    first = jnp.zeros((batch, cell.slots)).at[:, 0].set(1)
    memory = jnp.full((batch, cell.width, cell.slots), 0.01)
    start = memory, first, first, jnp.zeros((batch, cell.width))
    return lax.scan(jax.checkpoint(step), start, x @ w.W[:features] + w.b)[1]
