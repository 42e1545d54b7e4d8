"""The chunked forms of the cells of `matrix_states`, which turn many steps into matrix products.

Each input is (chunks, batch * heads, steps of a chunk, width), which is the layout they like best.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch


def _starts(kept, written):
    """The state at the start of each chunk, where a chunk makes `kept * S + written` of it."""
    states = [torch.zeros_like(written[0])]
    for decay, change in zip(kept[:-1], written, strict=False):
        states.append(torch.addcmul(change, decay, states[-1]))
    return torch.stack(states)


def _one_decay(q, k, v, decay):
    """`decay` is the running sum of the logarithms, with one number for a step."""
    between, last = (decay - decay.mT).tril().exp().tril(), decay[:, :, -1:]
    states = _starts(last.exp().expand(len(q), -1, -1, -1), (k * (last - decay).exp()).mT @ v)
    return (q @ k.mT * between) @ v + (q * decay.exp()) @ states


def retnet(q, k, v):
    logs = torch.log1p(-(2.0 ** (-5 - torch.arange(4)))).repeat(q.shape[1] // 4)
    return _one_decay(q, k, v, (logs[:, None] * torch.arange(1, q.shape[2] + 1))[None, ..., None])


def mamba2(q, k, v, log_decay):
    return _one_decay(q, k, v, log_decay.cumsum(2))


def gla(q, k, v, log_decay):
    """It divides by the decay, which is quickest, and safe only while that does not underflow."""
    decay = log_decay.cumsum(2).exp()
    q, k, kept = q * decay, k / decay, decay[:, :, -1:].mT
    return (q @ k.mT).tril() @ v + q @ _starts(kept, kept * (k.mT @ v))


def _inverse(lower):
    """Of the identity plus what `lower` has under its diagonal."""
    eye = torch.eye(lower.shape[-1])
    return torch.linalg.solve_triangular(lower, eye, upper=False, unitriangular=True)


def deltanet(q, k, v, log_decay, beta):
    decay = log_decay.cumsum(2)
    between, last = (decay - decay.mT).tril().exp().tril(), decay[:, :, -1:]
    mixing = _inverse(beta * between * (k @ k.mT)) * beta.mT
    values, keys = mixing @ v, (mixing * decay.exp().mT) @ k
    S, states, errors = torch.zeros(q.shape[1], q.shape[-1], v.shape[-1]), [], []
    for value, key, written, kept in zip(
        values, keys, k * (last - decay).exp(), last.exp(), strict=True
    ):
        states.append(S)
        errors.append(torch.baddbmm(value, key, S, alpha=-1))
        S = torch.baddbmm(kept * S, written.mT, errors[-1])
    return (q * decay.exp()) @ torch.stack(states) + (q @ k.mT * between) @ torch.stack(errors)


def rwkv7(q, k, v, log_decay, a, b):
    """It divides by the decay, as `gla` does."""
    total = log_decay.cumsum(2)
    decay, kept = total.exp(), total[:, :, -1:].mT.exp()
    q, a, k, b = q * decay, a * (total - log_decay).exp(), k / decay, b / decay
    mixing = _inverse(-(a @ b.mT))
    values, keys = mixing @ ((a @ k.mT).tril(-1) @ v), mixing @ a
    S, states, reads = torch.zeros(q.shape[1], q.shape[-1], v.shape[-1]), [], []
    for value, key, written, column, keep in zip(values, keys, k.mT @ v, b, kept, strict=True):
        states.append(S)
        reads.append(torch.baddbmm(value, key, S))
        S = keep * torch.baddbmm(S + written, column.mT, reads[-1])
    return q @ torch.stack(states) + (q @ k.mT).tril() @ v + (q @ b.mT).tril() @ torch.stack(reads)


def mlstm(q, k, v, log_decay, log_gain):
    decay = log_decay.cumsum(2)
    gain = log_gain - decay
    with torch.no_grad():  # the stabiliser, less the decay; the result does not depend on it
        peak, m = gain.cummax(2).values, torch.zeros(len(decay) + 1, q.shape[1], 1, 1)
        for j in range(len(decay)):
            peak[j].clamp_(min=m[j])
            m[j + 1] = peak[j, :, -1:] + decay[j, :, -1:]
    to_end = decay[:, :, -1:] - m[1:]
    m = m[:-1]
    written, kept = k * (gain + to_end).exp(), (m + to_end).exp()
    C, n = _starts(kept, written.mT @ v), _starts(kept, written.sum(2)[..., None])
    scores, carried = (q @ k.mT) * (gain.mT - peak).tril().exp().tril(), (m - peak).exp()
    divisor = scores.sum(-1, keepdim=True) + carried * (q @ n)
    divisor = torch.maximum(divisor.abs(), (-peak - decay).exp())
    return (scores / divisor) @ v + (q * (carried / divisor)) @ C


FORMS = {
    "RetNet": retnet,
    "Mamba-2": mamba2,
    "GLA": gla,
    "gated DeltaNet": deltanet,
    "RWKV-7": rwkv7,
    "mLSTM": mlstm,
}


def work(name: str, arrays: list[np.ndarray], chunk: int) -> Callable[[], Iterator]:
    """The mean square of a form's outputs, and its gradients. To arrange them is not timed."""
    batch, _, heads, _ = arrays[0].shape
    inputs = [
        torch.from_numpy(x).unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4).flatten(1, 2)
        for x in arrays
    ]
    inputs = [x.contiguous().requires_grad_() for x in inputs]

    def call() -> Iterator[np.ndarray]:
        loss = FORMS[name](*inputs).square().mean()
        return map(arranged, [loss.detach(), *torch.autograd.grad(loss, inputs)])

    def arranged(x: torch.Tensor) -> np.ndarray:
        if x.ndim:
            x = x.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
        return x.numpy()

    return call
