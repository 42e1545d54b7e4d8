"""Small modules from functions, and one helper that compares an imported model with its module."""

import numpy as np
import torch
from torch import nn

from odin import config, deploy
from odin.frontends.torch.importing.interface import as_real, named_outputs

SEQUENCE = {"x": (None, None, 3)}
SIZES = [(1, 1), (2, 2), (5, 7), (3, 40)]  # batch and length


class Net(nn.Module):
    """`function(self, *inputs)` as a module, with some layers at hand, and `parts`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.cell, self.mix = nn.GRUCell(3, 4), nn.Linear(3, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def imported(module, shapes=SEQUENCE, **options):
    """A model that waits for no C compiler."""
    with config.override(fusion=False):
        return deploy.from_torch(module, shapes, **options)


def expected(module, *inputs):
    with torch.no_grad():
        return {k: as_real(y).numpy() for k, y in named_outputs(module.eval()(*inputs)).items()}


def assert_same(ours, theirs, error=2e-5):
    assert list(ours) == list(theirs)
    for name, y in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(ours[name], y, rtol=0, atol=error * max(1, abs(y).max()))


def check(module, sizes=SIZES, model=None, features=3):
    """For a module of one `(batch, time, features)`. Returns the model."""
    model = model or imported(module, {"x": (None, None, features)})
    for batch, length in sizes:
        x = torch.randn(batch, length, features)
        assert_same(model(x=x.numpy()), expected(module, x.clone()))
    return model


def check_stream(module, model, pieces=(1, 1, 5, 2), features=3, name="output_0"):
    x = torch.randn(2, sum(pieces), features)
    stream = model.stream()
    parts = [stream(x=piece.numpy())[name] for piece in x.split(pieces, 1)]
    assert_same({name: np.concatenate(parts, 1)}, {name: expected(module, x)[name]})
