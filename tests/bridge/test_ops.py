"""Every op in the table, against PyTorch: values, dtypes and gradients, at kinks and ties too."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from odin.bridge import TorchRNN
from odin.frontends.torch.aten import OPS
from odin.frontends.torch.recording import Recorder
from odin.frontends.torch.tracer import plain_ops
from tests.bridge.reference import Cell, check

KINKS = torch.tensor([0.0, 1, -1, 0.5, -0.5, 3, -3, 6, 1, 0, 25, 2.5], dtype=torch.float64)
linalg = torch.linalg


def rows(x):
    return torch.arange(len(x))


def ids(x, count=3):
    """`(batch, count)` distinct positions on the last axis."""
    return x.argsort(dim=-1, stable=True)[:, :count]


def matrices(x):
    a = x.tanh().view(-1, 3, 4)
    return a @ a.mT + torch.eye(3, dtype=x.dtype)


def image(x):
    return torch.stack([x, x.sin(), x.cos(), -x], 1).view(-1, 2, 4, 6)


def changed(x, change):
    """A copy of `x` after `change`, and a view of it that was taken before."""
    y = x * 1
    view = y[:, 1:]
    change(y)
    return y, view


def put(x, key, value):
    return changed(x, lambda y: y.__setitem__(key, value))


def double(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module.double()


def frozen_batch_norm():
    norm = double(nn.BatchNorm1d(2)).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(1, 2)
    return norm


# Each takes two tensors of shape (batch, 12).
CASES = {
    "arithmetic": lambda x, y: [
        x + y,
        x - 2,
        2 - x,
        -x * y,
        x / (y * y + 1),
        3 / (x * x + 1),
        x.sub(y, alpha=2),
        x.add(y, alpha=3),
    ],
    "rounded division": lambda x, y: [
        x % 0.7,
        x.detach() // 0.7,
        x.div(0.7, rounding_mode="floor"),
        x.div(-0.7, rounding_mode="trunc"),
        x.long().div(2, rounding_mode="trunc"),
        x.long() / 2,
        x.long() % -2,
    ],
    "powers": lambda x, y: [
        x**2,
        x**3,
        x**0,
        2**x,
        (x.abs() + 0.1) ** y.tanh(),
        (x * x + 1).rsqrt(),
        (x * x + 1).sqrt(),
    ],
    "three operands": lambda x, y: [
        x.addcmul(x, y, value=2),
        x.addcdiv(y, x * x + 1),
        x.lerp(y, 0.3),
        x.lerp(y, x.sigmoid()),
    ],
    "exponentials": lambda x, y: [x.exp(), x.exp2(), x.expm1(), x.sinh(), x.cosh(), x.logaddexp(y)],
    "logarithms": lambda x, y: [
        f(x.abs() + 0.1) for f in (torch.log, torch.log2, torch.log10, torch.log1p)
    ],
    "inverses of gates": lambda x, y: [(x / 30).atanh(), (x / 30).sigmoid().logit(), y.logit(0.1)],
    "angles": lambda x, y: [x.sin(), x.cos(), x.tan(), x.atan(), x.atan2(y + 0.1), x.erf()],
    "steps": lambda x, y: [x.sign(), x.sgn(), x.floor(), x.ceil(), x.round(), x.trunc(), x.abs()],
    "not finite": lambda x, y: [
        (z := x.detach() / y.detach()).isnan(),
        z.isinf(),
        z.isfinite(),
        z.nan_to_num(1, 2, 3),
        x.nan_to_num(),
    ],
    "bounds": lambda x, y: [
        x.clamp(-1, 1),
        x.clamp(max=0),
        x.clamp_min(0),
        x.clamp_max(1),
        x.clamp(min=y),
        x.clamp(y, y + 1),
        x.clamp(1, -1),
        x.maximum(y),
        torch.min(x, y),
    ],
    "rectifiers": lambda x, y: [
        x.relu(),
        F.relu6(x),
        F.hardtanh(x),
        F.leaky_relu(x, 0.2),
        F.threshold(x, 0.5, 2),
        F.softshrink(x),
        F.hardshrink(x),
        x.detach().heaviside(y.detach() + 0.5),
        F.prelu(x, y[0, :1]),
    ],
    "hard gates": lambda x, y: [F.hardsigmoid(x), F.hardswish(x)],
    "smooth": lambda x, y: [
        x.tanh(),
        x.sigmoid(),
        F.elu(x, 0.5),
        F.selu(x),
        F.celu(x, 2),
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.silu(x),
        F.mish(x),
        F.softplus(x),
        F.softplus(x, 2, 5),
        F.logsigmoid(x),
        F.softsign(x),
        F.glu(x),
    ],
    "comparisons": lambda x, y: [
        x == y,
        x != 1,
        x < y,
        x <= 0,
        x > y,
        x >= 1,
        torch.where(x > y, x, 0.3),
        x.masked_fill(y > 0, -2),
        (x > 0).double() * y,
    ],
    "logic": lambda x, y: [
        (a := x > 0) & (b := y > 0),
        a | b,
        a ^ b,
        ~a,
        a.logical_and(y),
        a.logical_or(b),
        a.logical_xor(b),
        x.logical_not(),
        a + b,
        a.any(1),
        b.all(-1, keepdim=True),
    ],
    "copies": lambda x, y: [
        x.clone(),
        x.detach() * y,
        x.data * y,
        x * torch.Tensor([0.5]),
        x.float(),
        x.int(),
        x[...],
        x.t().contiguous().t(),
        x * torch.tensor([0.1] * 12, dtype=x.dtype),
    ],
    "sums": lambda x, y: [
        x.sum(1),
        x.mean(-1, keepdim=True),
        x.prod(1),
        x.logsumexp(1),
        x.cumsum(1),
        x.cumprod(1),
        (x > 0).sum(1),
        x.var(1),
        x.std(1, unbiased=False),
        *torch.var_mean(x, 1, correction=0),
        *torch.std_mean(x, -1, keepdim=True),
        *(x + F.mse_loss(x, y, reduction=how) for how in ("none", "mean", "sum")),
        x.float().sum(1, dtype=x.dtype),
    ],
    "over the batch": lambda x, y: [
        x - x.mean(0),
        x / x.max(),
        x + y.min(),
        x * y.sum() / len(x),
        x @ y.t() @ x,
        x.flip(0),
        x[:1] + y,
        x + x.std(),
    ],
    "extremes": lambda x, y: [
        (z := x.clamp(-1, 1)).amax(1),
        z.amin(1),
        *z.max(1),
        *z.min(1, keepdim=True),
        z.argmax(1),
        z.argmin(-1),
    ],
    "order": lambda x, y: [
        *x.sort(stable=True),
        *x.sort(descending=True, stable=True),
        *(z := x + 1e-3 * torch.arange(12)).topk(3),
        *z.topk(2, largest=False),
    ],
    "lengths": lambda x, y: [
        x.norm(dim=1),
        x.norm(1, 1, True),
        (x * 0).norm(dim=1),
        linalg.vector_norm(x.view(-1, 3, 4), 3, (1, 2)),
        F.normalize(x),
        F.cosine_similarity(x, y),
    ],
    "softmax": lambda x, y: [
        x.softmax(1),
        x.log_softmax(-1),
        x.masked_fill(y > 0.5, -math.inf).softmax(1),
    ],
    "products": lambda x, y: [
        (a := x.view(-1, 3, 4)) @ (b := y.view(-1, 4, 3)),
        torch.einsum("bi,bj->bij", x, y),
        torch.einsum("bij,bjk->bk", a, b),
        torch.baddbmm(a @ b, a, b, beta=0.5, alpha=2),
        x @ y[0],
        torch.vdot(x[0], y[0]) * x,
        x * (y[0] @ x[0]),
        torch.addmv(x[:, 0], x, y[0]),
    ],
    "attention": lambda x, y: [
        F.scaled_dot_product_attention(q := x.view(-1, 1, 3, 4), k := y.view(-1, 1, 3, 4), k),
        F.scaled_dot_product_attention(q, k, q, is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(q, k, q, k[..., :3] < 1),
        F.scaled_dot_product_attention(q[:, 0], k[:, 0], q[:, 0, :, :2]),
    ],
    "solving": lambda x, y: [
        linalg.solve(a := matrices(x), b := y.view(-1, 3, 4)),
        linalg.solve(a, y[:, :3]),
        linalg.solve(a, b.mT, left=False),
        a.inverse(),
        *linalg.slogdet(-a),
        a.det(),
        a.logdet(),
        x * a[0].trace(),
    ],
    "triangular": lambda x, y: [
        c := linalg.cholesky(a := matrices(x)),
        linalg.cholesky(a, upper=True),
        (b := y.view(-1, 3, 4)).cholesky_solve(c),
        linalg.solve_triangular(a, b, upper=True),
        linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
        b.tril(),
        b.triu(1),
        b.diagonal(0, 1, 2),
        x.diag_embed(),
    ],
    "inverses": lambda x, y: [
        (x / 50).asin(),
        (y / 50).acos(),
        x.asinh(),
        (y * y + 2).acosh(),
        x.erfc(),
    ],
    "complex parts": lambda x, y: [x.angle(), torch.complex(x, y).conj().imag],
    "windows": lambda x, y: [
        x * torch.hann_window(12, dtype=x.dtype),
        x * torch.hamming_window(12, False, 0.6, 0.4, dtype=x.dtype),
        x * torch.blackman_window(12, dtype=x.dtype),
        x * torch.bartlett_window(12, False, dtype=x.dtype),
        x * torch.kaiser_window(12, True, 3, dtype=x.dtype),
        x * torch.fft.fftfreq(12, 0.3, dtype=x.dtype),
        x * torch.fft.rfftfreq(23, dtype=x.dtype),
        torch.ops.aten.unfold_backward(y.view(-1, 3, 4), (len(y), 11), 1, 4, 3),
    ],
    "whole images": lambda x, y: [
        F.conv_transpose2d(z := image(x), torch.ones(2, 3, 2, 3).double().cumsum(1), None, 2, 1, 1),
        F.max_pool3d(z, (1, 2, 2), dilation=(1, 1, 2), ceil_mode=True),
        F.avg_pool3d(z, 2, 2, 1, ceil_mode=True),
        *[pool(z, 3) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d)],
        *[pool(z, 3) for pool in (F.adaptive_avg_pool3d, F.adaptive_max_pool3d)],
        *[F.pad(z, (1,) * 6, mode) for mode in ("reflect", "replicate")],
        F.pixel_shuffle(z.transpose(1, 2), 2),
        z.unfold(3, 3, 2),
        F.fold(torch.cat([x, y, x * y], 1).view(-1, 12, 3), (3, 5), (2, 3), (2, 1), (0, 1), 2),
        F.fold(x.view(-1, 2, 6), (5, 4), (1, 2), 1, 0, (3, 1)),
    ],
    "interpolation": lambda x, y: [
        F.interpolate(z, scale_factor=1.5, mode=mode)
        for z, smooth in [
            (x[:, None], "linear"),
            (image(x), "bicubic"),
            (image(y), "bilinear"),
            (image(x)[:, None], "trilinear"),
        ]
        for mode in ("nearest", "nearest-exact", smooth)
    ],
    "pooling": lambda x, y: [
        F.max_pool2d(z := image(x), 2),
        F.max_pool2d(z, 3, 2, 1),
        F.avg_pool2d(z, (2, 3)),
        F.avg_pool2d(z, 3, 1, 1, count_include_pad=False),
        F.max_pool1d(x[:, None], 3),
    ],
    "shapes": lambda x, y: [
        x.view(len(x), 3, -1).permute(0, 2, 1).flatten(1),
        x.unsqueeze(1).squeeze(),
        x[:, None].expand(-1, 2, -1),
        x[:, :, None].squeeze(-1).squeeze(1),
        x.repeat(1, 2),
        x.repeat_interleave(2, 1),
        x.roll(2, 1),
        x.flip(1),
    ],
    "parts": lambda x, y: [
        x[:, 2],
        x[:, -1],
        x[:, 1:-1:2],
        x[:, 5:],
        *x.chunk(5, 1),
        *x.split([5, 7], 1),
        *x[:, :0].unbind(1),
        *x.unsafe_chunk(2, 1),
        *x.view(-1, 2, 6).unbind(1),
        torch.cat([x, y], 1),
        torch.stack([x, y], -1),
    ],
    "padding": lambda x, y: [
        F.pad(x, (2, -1), value=3),
        *(
            F.pad(z, (1, 2) * (z.ndim - 2), mode)
            for z in (x[:, None], image(x))
            for mode in ("reflect", "replicate", "circular")
        ),
    ],
    "reading at indices": lambda x, y: [
        x[:, [3, 3, -1]],
        x[rows(x), y.argmax(1)],
        x.gather(1, ids(y)),
        x.index_select(1, torch.tensor([2, 0])),
        F.one_hot(y.argmax(1), 12),
        x.view(-1, 3, 4)[:, [0, 2], [1, 3]],
    ],
    "writing at indices": lambda x, y: [
        x.scatter(1, ids(y), y[:, 3:6]),
        x.scatter(1, ids(y), 2.0),
        x.scatter_add(1, ids(y) // 2, y[:, :3]),
        x.index_add(1, torch.tensor([1, 1]), y[:, :2], alpha=2),
        *put(x, (rows(x), y.argmax(1)), y[:, 0]),
        *put(x, (slice(None), [4, 1]), y[:, :2]),
        x.index_put((rows(x), y.argmin(1)), y[:, 1], accumulate=True),
    ],
    "writing to views": lambda x, y: [
        *put(x, (slice(None), 2), y[:, 0]),
        *put(x, (..., slice(1, 9, 3)), 7),
        *put(x.long(), (..., 0), 7),
        *put(x > 0, (..., 3), True),
        *changed(x, lambda z: z.view(-1, 3, 4).mT[:, 1].mul_(2).add_(y[:, :3])),
        *changed(x, lambda z: z.view(-1, 3, 4).diagonal(0, 1, 2).zero_()),
        *changed(x, lambda z: z.t().relu_()),
    ],
    "writing under a mask": lambda x, y: [
        *put(x, y > 0, 2),
        *put(x, y > 0, y[y > 0].log() * x[y > 0]),
        *put(x, y[:, 0] > 0, 0),
        *changed(x, lambda z: z.masked_fill_(y < 0, 1)),
    ],
    "in place": lambda x, y: [
        *changed(x, lambda z: z.add_(y).clamp_(-1, 2).sigmoid_()),
        (x * 1).unsqueeze_(1),
        (x * 1).fill_(2) * y,
        (x * 1).copy_(y[0]),
        torch.add(x.detach(), 1, out=torch.empty_like(x)),
        (x * 1).detach_() * y,
    ],
    "creation": lambda x, y: [
        torch.zeros(len(x), 2),
        torch.ones(x.shape),
        torch.full((len(x),), 0.1, dtype=x.dtype),
        torch.zeros_like(x),
        torch.ones_like(x, dtype=torch.int64),
        torch.full_like(x, 0.1),
        x.new_zeros(len(x)),
        x.new_ones(len(x), 1),
        x.new_full((len(x),), 2),
        x.new_empty(x.shape).copy_(y),
        torch.empty(len(x)).fill_(1),
        x * torch.linspace(0, 1, 12, dtype=x.dtype),
        x * torch.arange(1, 7, 0.5),
        x @ torch.eye(12, 3, dtype=x.dtype),
    ],
    "distributions": lambda x, y: torch.distributions.Normal(x, y.sigmoid(), True).log_prob(y),
}

# A module, and how it is called.
MODULES = {
    "Linear": (lambda: nn.Linear(12, 3), lambda f, x, y: [f(x), f(torch.stack([x, y], 1))]),
    "Bilinear": (lambda: nn.Bilinear(12, 12, 3), lambda f, x, y: f(x, y)),
    "weight norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(12, 3)),
        lambda f, x, y: f(x),
    ),
    "LayerNorm": (lambda: nn.LayerNorm((3, 4)), lambda f, x, y: f(x.view(-1, 3, 4))),
    "RMSNorm": (lambda: nn.RMSNorm(12), lambda f, x, y: f(x)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), lambda f, x, y: f(x.view(-1, 4, 3))),
    "InstanceNorm": (
        lambda: nn.InstanceNorm1d(2, affine=True),
        lambda f, x, y: f(x.view(-1, 2, 6)),
    ),
    "BatchNorm": (
        lambda: nn.BatchNorm1d(2, track_running_stats=False),
        lambda f, x, y: f(x.view(-1, 2, 6)),
    ),
    "BatchNorm in eval": (frozen_batch_norm, lambda f, x, y: f(x.view(-1, 2, 6))),
    "Embedding": (lambda: nn.Embedding(12, 3, padding_idx=2), lambda f, x, y: f(ids(x))),
    "Conv1d": (lambda: nn.Conv1d(2, 3, 3, 2, 2, 2), lambda f, x, y: f(x.view(-1, 2, 6))),
    "Conv2d": (lambda: nn.Conv2d(2, 3, (3, 1), padding="same"), lambda f, x, y: f(image(x))),
    "grouped Conv2d": (
        lambda: nn.Conv2d(2, 4, 2, groups=2, bias=False),
        lambda f, x, y: f(image(x)),
    ),
    "MultiheadAttention": (
        lambda: nn.MultiheadAttention(4, 2, batch_first=True),
        lambda f, x, y: f(x.view(-1, 3, 4), k := y.view(-1, 3, 4), k),
    ),
}

# Each gets a tensor of 0.25 and draws one of its shape.
NOISES = {
    "rand": lambda x: torch.rand(x.shape),
    "randn": lambda x: torch.randn(x.shape),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "uniform": lambda x: torch.empty_like(x).uniform_(-2, 1),
    "normal": lambda x: torch.normal(x, 2 * x),
    "normal in place": lambda x: torch.empty_like(x).normal_(1, 2),
    "bernoulli": torch.bernoulli,
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout as on a GPU": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "dropout of channels": lambda x: F.dropout1d(x[..., None], 0.3)[..., 0],
    "exponential": lambda x: torch.empty_like(x).exponential_(2),
    "gumbel": lambda x: F.gumbel_softmax(x.cumsum(1), hard=True) * torch.arange(12),
    "multinomial": lambda x: torch.multinomial(x.cumsum(1), 12, True).double(),
    "Categorical": lambda x: (
        x * torch.distributions.Categorical(logits=x.cumsum(1)).sample()[:, None]
    ),
}
LOOPS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}  # which dispatch shows only by their parts
CUDA_ONLY = {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "_fused_rms_norm"}


def operands(batch=3):
    x, y = torch.randn(2, batch, 2, 12, dtype=torch.float64)
    x[0, 0], x[-1, 1], y[0, 0] = KINKS, KINKS, KINKS
    return x.requires_grad_(), y.requires_grad_()


def cell_of(name):
    if name in CASES:
        return Cell(lambda m, xy, h: (CASES[name](*xy), h))
    make, call = MODULES[name]
    return Cell(lambda m, xy, h: (call(m.f, *xy), h), f=double(make()))


@pytest.mark.parametrize("name", [*CASES, *MODULES])
def test_values_and_gradients(name, _unfused):
    rnn = TorchRNN(cell_of(name))
    for batch in (3, 5):
        # PyTorch's hard gates multiply by a float32 sixth.
        xy = tuple(x.float() if name == "hard gates" else x for x in operands(batch))
        check(rnn, xy, torch.zeros(batch, 1))
        assert "batch size" not in rnn.explain()


@pytest.mark.parametrize("name", NOISES)
def test_noise_has_the_distribution_of_pytorchs(name, _unfused):
    x = torch.full((100, 100, 12), 0.25)
    ours = TorchRNN(Cell(lambda m, x, h: (NOISES[name](x), h)))(x, torch.zeros(100, 1))[0]
    theirs = NOISES[name](x.flatten(0, 1))
    assert ours.dtype == theirs.dtype
    assert not ours[:, 0].equal(ours[:, 1]) and not ours[0].equal(ours[1])
    levels = theirs.quantile(torch.linspace(0.05, 0.95, 10, dtype=theirs.dtype)) + 1e-4
    below = [(y.reshape(-1, 1) <= levels).double().mean(0) for y in (ours, theirs)]
    torch.testing.assert_close(*below, rtol=0, atol=0.025)


def test_every_op_in_the_table_has_a_case():
    x, y = (leaf[:, 0] for leaf in operands())
    cells = [cell_of(name) for name in (*CASES, *MODULES)]
    recorder = Recorder([x, y])
    with recorder, plain_ops():
        for cell in cells:
            cell((x, y), None)
        for draw in NOISES.values():
            draw(torch.full((3, 12), 0.25))
    assert OPS.keys() - {step.name for step in recorder.steps} == CUDA_ONLY | LOOPS
