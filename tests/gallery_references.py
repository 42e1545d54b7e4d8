"""The gallery's cells as PyTorch loops over one sequence, with no batch axis and no mask.

Each takes the cell (for its options), its weights and the inputs, and yields the outputs. Where a
textbook has another form than the cell's, such as one with no stabiliser, that form is used.
"""

import itertools

import torch
from torch import exp, sigmoid, tanh
from torch.nn import functional as F


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float64)


def liquid(cell, w, xs):
    h, dt = zeros(cell.units), 1 / cell.substeps
    for x in xs:
        for _ in range(cell.substeps):
            f = sigmoid(x @ w.W + h @ w.U + w.b)
            h = (h + dt * f * w.A) / (1 + dt / exp(w.log_tau) + dt * f)
        yield h


def pondering(cell, w, xs):
    """The output, the number of steps and the remainder for each input."""
    s = zeros(cell.units)
    for x in xs:
        states, halts = [], []
        for n in itertools.count(1):
            s = tanh(x @ w.W + s @ w.U + w.b + (w.first if n == 1 else 0))
            states.append(s)
            halts.append(sigmoid(s @ w.w_halt + w.b_halt))
            if n == cell.max_steps or sum(halts) >= 1 - cell.epsilon:
                break
        remainder = 1 - sum(halts[:-1], zeros())
        s = torch.stack([*halts[:-1], remainder]) @ torch.stack(states)
        yield s, n, remainder


def adaptive(cell, w, xs):
    return (s for s, _, _ in pondering(cell, w, xs))


def kalman(cell, w, xs):
    identity = torch.eye(cell.units, dtype=torch.float64)
    mean, P = zeros(cell.units), identity
    for y in xs:
        mean, P = w.F @ mean, w.F @ P @ w.F.T + exp(w.log_q).diag()
        S = w.H @ P @ w.H.T + exp(w.log_r).diag()
        yield torch.distributions.MultivariateNormal(w.H @ mean, S).log_prob(y)[None]
        gain = P @ w.H.T @ S.inverse()
        mean, P = mean + gain @ (y - w.H @ mean), (identity - gain @ w.H) @ P


def biquad(cell, w, xs):
    x1 = x2 = y1 = y2 = 0
    for x in xs:
        y = w.b[0] * x + w.b[1] * x1 + w.b[2] * x2 - w.a[0] * y1 - w.a[1] * y2
        x1, x2, y1, y2 = x, x1, y, y1
        yield y


def by_head(cell, gates, count):
    """The gates as (count, heads, size)."""
    return gates.view(cell.heads, count, cell.size).transpose(0, 1)


def slstm(cell, w, xs):
    h, c, n = zeros(cell.units), 0, 0
    for x in xs:
        z, i, f, o = by_head(cell, x @ w.W + h @ torch.block_diag(*w.R) + w.b, 4)
        c, n = sigmoid(f) * c + exp(i) * tanh(z), sigmoid(f) * n + exp(i)
        yield (h := (sigmoid(o) * c / n).flatten())


def mlstm(cell, w, xs):
    C, n = [0] * cell.heads, [0] * cell.heads
    for x in xs:
        q, k, v, o = by_head(cell, x @ w.W, 4)
        k, i, f = k / cell.size**0.5, exp(x @ w.W_i + w.b_i), sigmoid(x @ w.W_f + w.b_f)
        read = []
        for j in range(cell.heads):
            C[j], n[j] = f[j] * C[j] + i[j] * v[j].outer(k[j]), f[j] * n[j] + i[j] * k[j]
            read.append(sigmoid(o[j]) * (C[j] @ q[j]) / (n[j] @ q[j]).abs().clamp(min=1))
        yield torch.cat(read)


def deltanet(cell, w, xs):
    S, identity = [zeros(cell.size, cell.size)] * cell.heads, torch.eye(cell.size)
    for x in xs:
        q, k, v = by_head(cell, x @ w.W, 3)
        q, k = (a / (a.norm(dim=1, keepdim=True) ** 2 + 1e-6).sqrt() for a in (q, k))
        alpha, beta = sigmoid(x @ w.W_alpha + w.b_alpha), sigmoid(x @ w.W_beta)
        for j in range(cell.heads):
            forget = alpha[j] * (identity - beta[j] * k[j].outer(k[j]))
            S[j] = S[j] @ forget + beta[j] * v[j].outer(k[j])
        yield torch.cat([S[j] @ q[j] for j in range(cell.heads)])


def lru(cell, w, xs):
    h, eigenvalues = 0, exp(-exp(w.log_nu) + 1j * exp(w.log_theta))
    B, C = torch.complex(w.B_re, w.B_im), torch.complex(w.C_re, w.C_im)
    for x in xs:
        h = eigenvalues * h + (1 - eigenvalues.abs() ** 2).sqrt() * ((x + 0j) @ B)
        yield (h @ C).real + w.D * x


def conv_lstm(cell, w, xs):
    filters = torch.cat([w.W, w.U], 2).permute(3, 2, 0, 1)
    h = c = zeros(cell.units, *xs[0].shape[:2])
    for x in xs:
        both = torch.cat([x.permute(2, 0, 1), h])
        i, f, g, o = F.conv2d(both, filters, w.b, padding="same").chunk(4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        yield h.permute(1, 2, 0)


def stack(cell, w, xs):
    values = []
    for x in xs:
        values = (values[:-2] if x[0] < 0 else values)[: cell.slots - 2]
        values.append(tanh(x @ w.W + (values[-1] @ w.U if values else 0)))
        yield values[-1]


def spiking(cell, w, xs):
    v = s = zeros(cell.units)
    for x in xs:
        v = cell.decay * v + x @ w.W + s @ w.U - s
        smooth = (v - 1) / (1 + 10 * (v - 1).abs())
        yield (s := (v > 1).double() + (smooth - smooth.detach()))


def cfc(cell, w, xs):
    h = zeros(cell.units)
    for x in xs:
        z = 1.7159 * tanh(0.666 * (torch.cat([x, h]) @ w.W + w.b))
        early, late, rate, offset = (z @ w.V + w.c).chunk(4)
        yield (h := torch.lerp(tanh(early), tanh(late), sigmoid(rate * x[-1] + offset)))


def ntm(cell, w, xs):
    n, slots = cell.width, range(cell.slots)

    def address(focus, controls):
        shifts, (strength, gate, sharpness), key = controls.split([3, 3, n])
        rows = torch.cat([memory, tanh(key)[None]])
        rows = rows / (rows.square().sum(1, keepdim=True) + 1e-6).sqrt()
        content = (F.softplus(strength) * rows[:-1] @ rows[-1]).softmax(0)
        focus = sigmoid(gate) * content + (1 - sigmoid(gate)) * focus
        sources = torch.tensor([[(i + 1 - j) % cell.slots for j in range(3)] for i in slots])
        focus = (focus[sources] @ shifts.softmax(0) + 1e-6) ** (1 + F.softplus(sharpness))
        return focus / focus.sum()

    memory, read = zeros(cell.slots, n) + 0.01, zeros(n)
    writing = reading = torch.eye(cell.slots, dtype=torch.float64)[0]
    for x in xs:
        yield (h := tanh(torch.cat([x, read]) @ w.W + w.b))
        erase, add, to_write, to_read = (h @ w.V + w.c).split([n, n, n + 6, n + 6])
        writing = address(writing, to_write)
        memory = memory * (1 - writing.outer(sigmoid(erase))) + writing.outer(tanh(add))
        reading = address(reading, to_read)
        read = reading @ memory
