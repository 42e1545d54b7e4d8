"""A PyTorch cell in its own Python loop, and one helper that compares the bridge with it."""

import torch

from odin.bridge import TorchRNN
from odin.utils import nest


class Cell(torch.nn.Module):
    """`step(self, x, state)` as a module, with `parts` for attributes."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, state):
        return self.step(self, x, state)


def python_loop(cell, x, state, mask=None, reset=None, backwards=False, reset_to=None, **options):
    def choose(flags, a, b):
        pairs = zip(nest.flatten(a), nest.flatten(b), strict=True)
        rows = [torch.where(flags.view(-1, *[1] * (q.ndim - 1)), p, q) for p, q in pairs]
        return nest.unflatten(b, rows)

    start, times, outputs = state if reset_to is None else reset_to, nest.flatten(x)[0].shape[1], {}
    for t in reversed(range(times)) if backwards else range(times):
        old = state
        if reset is not None:
            state = choose(reset[:, t], start, state)
        result = cell(nest.map_leaves(lambda leaf, t=t: leaf[:, t], x), state, **options)
        only_state = len(nest.flatten(result)) == len(nest.flatten(state))
        output, state = (nest.flatten(result)[0], result) if only_state else result
        if mask is not None:
            state = choose(mask[:, t], state, old)
            output = choose(mask[:, t], output, nest.map_leaves(torch.zeros_like, output))
        outputs[t] = nest.flatten(output)
    columns = zip(*(outputs[t] for t in range(times)), strict=True)
    return nest.unflatten(output, [torch.stack(column, 1) for column in columns]), state


def gradients(results, wrt):
    """Of a sum of `results` with fixed random weights."""
    generator = torch.Generator().manual_seed(1)
    reals = [torch.view_as_real(y.clone()) if y.is_complex() else y for y in nest.flatten(results)]
    floats = [y for y in reals if y.is_floating_point()]
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in floats)
    if not (torch.is_tensor(loss) and loss.requires_grad):
        return [None] * len(wrt)
    return torch.autograd.grad(loss, wrt, allow_unused=True)


def assert_close(ours, theirs):
    """To rounding, at the scale of each tensor. A gradient of None must be None."""
    for a, b in zip(ours, theirs, strict=True):
        assert (a is None) == (b is None)
        if a is not None and b.is_complex():
            assert_close([a.real, a.imag], [b.real, b.imag])
        elif a is not None:
            scale = b.detach().double().nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
            error = 1e-10 if b.dtype == torch.float64 else 5e-5
            torch.testing.assert_close(a, b, rtol=0, atol=error * max(scale, 0.01), equal_nan=True)


def check(rnn, x, state, **options):
    """Compare outputs, final states and every gradient with those of the Python loop."""
    rnn = rnn if isinstance(rnn, TorchRNN) else TorchRNN(rnn)
    leaves = [*nest.flatten([x, state, options]), *rnn.parameters()]
    wrt = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    ours, theirs = rnn(x, state, **options), python_loop(rnn.cell, x, state, **options)
    assert nest.describe(ours) == nest.describe(theirs)
    assert_close(nest.flatten(ours), nest.flatten(theirs))
    assert_close(gradients(ours, wrt), gradients(theirs, wrt))
    return rnn


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)
