"""Compare a compiled model with the plain one, in its results and gradients."""

import torch

import odin
from odin.utils import nest


def outcome(function, args, weights=()):
    """The leaves of the result, and the gradients of a fixed random sum of them."""
    args = nest.map_leaves(_copied, args)
    leaves = nest.flatten(function(*args))
    generator = torch.Generator().manual_seed(0)
    terms = [
        (y * torch.randn(y.shape, generator=generator, dtype=y.dtype)).sum().real
        for y in leaves
        if torch.is_tensor(y) and y.requires_grad
    ]
    inputs = [x for x in (*nest.flatten(args), *weights) if torch.is_tensor(x) and x.requires_grad]
    gradients = torch.autograd.grad(sum(terms), inputs, allow_unused=True) if terms else []
    return [*leaves, *gradients]


def _copied(x):
    return x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x


def assert_same(ours, theirs, error=2e-5):
    for a, b in zip(ours, theirs, strict=True):
        if not torch.is_tensor(b):
            assert (type(a), a) == (type(b), b)
            continue
        assert a.requires_grad == b.requires_grad
        scale = float(b.detach().abs().nan_to_num().max()) if b.is_floating_point() else 1
        torch.testing.assert_close(a, b, rtol=0, atol=error * max(scale, 1e-3), equal_nan=True)


def assert_agrees(compiled, model, *args):
    weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    assert_same(outcome(compiled, args, weights), outcome(model, args, weights))


def explained(model, *args, strict=False):
    """What `explain()` says after two calls, which must both agree with the plain model."""
    compiled = odin.compile(model, strict=strict)
    for _ in range(2):
        assert_agrees(compiled, model, *args)
    return compiled.explain()


def is_native(explanation):
    return all(line.endswith(": native kernel") for line in explanation.splitlines())
