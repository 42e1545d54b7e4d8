"""The gallery's cells in PyTorch, each in its fastest form: chunked or parallel where there is one.

Each takes the ODIN cell (for its options), its weights by name and `x` as (time, batch, ...).
"""

import math
from types import SimpleNamespace

import torch
from torch.nn import functional as F

from benchmarks import matrix_states_torch as chunked

CHUNK = 32  # steps; faster here than 16, 64 or 128


def work(form, cell, weights, x):
    """The mean square of what `form` gives, and its gradients."""
    named = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    x = torch.from_numpy(x).transpose(0, 1).contiguous()

    def call():
        loss = form(cell, SimpleNamespace(**named), x).square().mean()
        gradients = torch.autograd.grad(loss, list(named.values()))
        return [loss.detach().numpy(), *(g.numpy() for g in gradients)]

    return call


def liquid(cell, w, x):
    """A loop."""
    dt = 1 / cell.substeps
    target, leak = dt * w.A, 1 + dt * torch.exp(-w.log_tau)
    h, outputs = torch.zeros(x.shape[1], cell.units), []
    for drive in x @ w.W + w.b:
        for _ in range(cell.substeps):
            f = torch.addmm(drive, h, w.U).sigmoid_()
            h = torch.addcmul(h, f, target) / torch.add(leak, f, alpha=dt)
        outputs.append(h)
    return torch.stack(outputs)


def adaptive(cell, w, x):
    """A loop with an early break."""
    s, outputs = torch.zeros(x.shape[1], cell.units), []
    for drive in x @ w.W + w.b:
        mean, left = torch.zeros_like(s), torch.ones(len(s))
        for n in range(cell.max_steps):
            s = torch.addmm(drive if n else drive + w.first, s, w.U).tanh_()
            halt = torch.addmv(w.b_halt, s, w.w_halt).sigmoid_()
            goes_on = (left - halt > cell.epsilon) & (n + 1 < cell.max_steps)
            p = torch.where(goes_on, halt, left)  # a finished row has nothing left
            mean, left = torch.addcmul(mean, p[:, None], s), left - p
            if not goes_on.any():
                break
        outputs.append(s := mean)
    return torch.stack(outputs)


def kalman(cell, w, x):
    """A loop."""
    n, batch = cell.units, x.shape[1]
    Q, R, Ft, Ht = w.log_q.exp().diag(), w.log_r.exp().diag(), w.F.T, w.H.T
    mean, P, errors, factors = torch.zeros(batch, n), torch.eye(n).repeat(batch, 1, 1), [], []
    for y in x:
        P = 0.5 * (P + P.mT)
        mean, P = mean @ Ft, (P @ Ft).mT @ Ft + Q
        HP = (P @ Ht).mT
        L, _ = torch.linalg.cholesky_ex(HP @ Ht + R)
        both = torch.cat([HP, torch.addmm(y, mean, Ht, alpha=-1)[..., None]], -1)
        G, error = torch.linalg.solve_triangular(L, both, upper=False).split([n, 1], -1)
        mean, P = mean + (error * G).sum(1), torch.baddbmm(P, G.mT, G, alpha=-1)
        errors.append(error)
        factors.append(L)
    error, diagonal = torch.stack(errors)[..., 0], torch.stack(factors).diagonal(0, 2, 3)
    return -0.5 * (error**2 + 2 * diagonal.log() + math.log(2 * math.pi)).sum(-1)


def biquad(cell, w, x):
    """An FFT."""
    size = 1024 * (len(x) // 1024 + 2)  # enough for a response that dies out in 1,024 steps
    response = torch.fft.rfft(w.b, size) / torch.fft.rfft(F.pad(w.a, (1, 0), value=1), size)
    spectrum = torch.fft.rfft(x.flatten(1).T, size)
    return torch.fft.irfft(spectrum * response, size)[:, : len(x)]


def slstm(cell, w, x):
    """A loop."""
    h = c = n = m = torch.zeros(cell.heads, x.shape[1], cell.size)
    outputs = []
    for drive in (x @ w.W + w.b).unflatten(-1, (cell.heads, -1)).transpose(1, 2):
        z, log_i, f, o = torch.baddbmm(drive, h, w.R).chunk(4, -1)
        log_f = F.logsigmoid(f) + m
        m = torch.maximum(log_f, log_i).detach()  # h does not depend on it
        i, f = (log_i - m).exp_(), (log_f - m).exp_()
        c, n = torch.addcmul(f * c, i, z.contiguous().tanh()), torch.addcmul(i, f, n)
        outputs.append(h := o.sigmoid() * c / n)
    return torch.stack(outputs)


def _in_chunks(cell, x):
    """A function that projects `x` to (chunks, batch * heads, CHUNK, size) by the given weights."""
    x = x.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()

    def project(W, b=None):
        y = F.linear(x, W.T, b)
        return y.unflatten(-1, (cell.heads, -1)).transpose(2, 3).flatten(1, 2)

    return project


def _parts(cell, W, count):
    return [part.flatten(1) for part in W.unflatten(1, (cell.heads, count, -1)).unbind(2)]


def mlstm(cell, w, x):
    """Chunks."""
    project, (Wq, Wk, Wv, Wo) = _in_chunks(cell, x), _parts(cell, w.W, 4)
    q, k, v, o = map(project, (Wq, Wk / cell.size**0.5, Wv, Wo))
    log_decay, log_gain = F.logsigmoid(project(w.W_f, w.b_f)), project(w.W_i, w.b_i)
    return o.sigmoid() * chunked.mlstm(q, k, v, log_decay, log_gain)


def deltanet(cell, w, x):
    """Chunks."""
    project = _in_chunks(cell, x)
    q, k, v = map(project, _parts(cell, w.W, 3))
    q, k = (a * (a.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for a in (q, k))
    log_decay = F.logsigmoid(project(w.W_alpha, w.b_alpha))
    return chunked.deltanet(q, k, v, log_decay, project(w.W_beta).sigmoid())


class _DiagonalScan(torch.autograd.Function):
    """h[t] = a * h[t - 1] + u[t], by an associative scan in place. Its gradient is another."""

    @staticmethod
    def scan(a, h, reverse=False):
        """The length of `h` is a power of 2."""
        if len(h) > 1:
            early, late = (h[1::2], h[::2]) if reverse else (h[::2], h[1::2])
            _DiagonalScan.scan(a * a, late.addcmul_(early, a), reverse)
            (early[:-1] if reverse else early[1:]).addcmul_(late[1:] if reverse else late[:-1], a)
        return h

    @staticmethod
    def forward(context, a, u):
        h = _DiagonalScan.scan(a, u.clone())
        context.save_for_backward(a, h)
        return h

    @staticmethod
    def backward(context, dh):
        a, h = context.saved_tensors
        du = _DiagonalScan.scan(a.conj().resolve_conj(), dh.clone(), reverse=True)
        return (du[1:] * h[:-1].conj()).sum((0, 1)), du


def lru(cell, w, x):
    """An associative scan."""
    radius = (-w.log_nu.exp()).exp()
    B = torch.stack([w.B_re, w.B_im], -1) * (1 - radius**2).sqrt()[:, None]
    drive = torch.view_as_complex((x @ B.flatten(1)).unflatten(-1, (-1, 2)))
    h = _DiagonalScan.apply(torch.polar(radius, w.log_theta.exp()), drive)
    C = torch.stack([w.C_re, -w.C_im], 1).flatten(0, 1)
    return torch.addcmul(torch.view_as_real(h).flatten(2) @ C, w.D, x)


def conv_lstm(cell, w, x):
    """A loop, channels last."""
    W, U = (f.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) for f in (w.W, w.U))
    drives = F.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), W, w.b, padding="same")
    h, c, outputs = None, 0, []
    for gates in drives.permute(0, 2, 3, 1).unflatten(0, x.shape[:2]):
        if h is not None:
            gates = gates + F.conv2d(h.permute(0, 3, 1, 2), U, padding="same").permute(0, 2, 3, 1)
        i, f, g, o = gates.chunk(4, -1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.contiguous().tanh())
        outputs.append(h := o.sigmoid() * c.tanh())
    return torch.stack(outputs)


def stack(cell, w, x):
    """A loop over a list."""
    outputs, U = [], w.U.T
    for row in x.unbind(1):
        memory = [torch.zeros(cell.units)]  # a list, so that a write copies nothing
        for drive, pop in zip(row @ w.W, (row[:, 0] < 0).tolist(), strict=True):
            del memory[min(max(len(memory) - 2 * pop, 1), cell.slots - 1) :]
            memory.append(torch.addmv(drive, U, memory[-1]).tanh_())
            outputs.append(memory[-1])
    return torch.stack(outputs)


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, v):
        context.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(context, dy):
        return dy / context.saved_tensors[0].abs().mul_(10).add_(1).square_()


def spiking(cell, w, x):
    """A loop."""
    v = s = torch.zeros(x.shape[1], cell.units)
    outputs = []
    for drive in x @ w.W:
        v = torch.addmm(torch.add(drive, v, alpha=cell.decay), s, w.U) - s
        outputs.append(s := _Spike.apply(v - 1))
    return torch.stack(outputs)


def cfc(cell, w, x):
    """A loop."""
    W, U = (0.666 * w.W).split([x.shape[-1], cell.units])
    V, h, outputs = 1.7159 * w.V, torch.zeros(x.shape[1], cell.units), []
    for drive, elapsed in zip(x @ W + 0.666 * w.b, x[..., -1:], strict=True):
        both, gates = torch.addmm(w.c, torch.addmm(drive, h, U).tanh_(), V).chunk(2, -1)
        rate, offset = gates.chunk(2, -1)
        gate = torch.addcmul(offset, rate, elapsed).sigmoid_()
        outputs.append(h := torch.lerp(*both.contiguous().tanh().chunk(2, -1), gate))
    return torch.stack(outputs)


def ntm(cell, w, x):
    """A loop. The memory has its slots last, where they fill the vectors."""
    (_, batch, features), n = x.shape, cell.width

    def address(memory, focus, controls):
        shifts, strength, gate, sharpness, key = controls.split([3, 1, 1, 1, n], -1)
        key, shifts = key.tanh(), shifts.softmax(-1).split(1, -1)
        key = key * F.softplus(strength) * (key.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        scores = (key[:, None] @ memory)[:, 0] * (memory.square().sum(1) + 1e-6).rsqrt()
        focus = torch.lerp(focus, scores.softmax(-1), gate.sigmoid())
        focus = shifts[0] * focus.roll(-1, 1) + shifts[1] * focus + shifts[2] * focus.roll(1, 1)
        return ((focus + 1e-6).log() * (1 + F.softplus(sharpness))).softmax(-1)

    writing = reading = torch.eye(cell.slots)[0].expand(batch, -1)
    memory, read, outputs = torch.full((batch, n, cell.slots), 0.01), torch.zeros(batch, n), []
    W, U = w.W.split([features, n])
    for drive in x @ W + w.b:
        outputs.append(h := torch.addmm(drive, read, U).tanh_())
        erase, add, to_write, to_read = torch.addmm(w.c, h, w.V).split([n, n, n + 6, n + 6], -1)
        writing = address(memory, writing, to_write)
        change = torch.addcmul(add.tanh()[..., None], erase.sigmoid()[..., None], memory, value=-1)
        memory = torch.addcmul(memory, writing[:, None], change)
        reading = address(memory, reading, to_read)
        read = (memory @ reading[..., None])[..., 0]
    return torch.stack(outputs)
