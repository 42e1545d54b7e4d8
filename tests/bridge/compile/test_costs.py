"""A call that has nothing to gain is left alone, and a later one that has is not."""

import pytest
import torch
from torch import nn

import odin
from odin.bridge import compiling, step_kernels
from tests.bridge.compile.comparing import assert_agrees, is_native

pytestmark = pytest.mark.usefixtures("_unbuilt")


@pytest.fixture
def _any_length():
    """Here the limits are the real ones."""


class Repeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.calls, self.options = 0, 0, {"steps": 0}

    def forward(self, x, steps=0):
        self.calls += 1
        h = x[0]
        for _ in range(len(x) + steps + self.steps + self.options["steps"]):
            h = torch.tanh(h + 1)
        return h


@pytest.mark.parametrize("length", [1, 6, 20])
def test_a_short_loop_builds_nothing_and_is_seldom_looked_at(length, monkeypatch):
    looks, handling = [], compiling.handling
    monkeypatch.setattr(compiling, "handling", lambda *args: looks.append(1) or handling(*args))
    model, x = Repeated(), torch.randn(length, 2)
    model.calls, compiled = 2**20, odin.compile(model)
    for _ in range(300):
        compiled(x)
    assert len(looks) < 12
    assert not step_kernels._families
    assert ("too few steps" if length > 1 else "no loop") in compiled.explain()


@pytest.mark.parametrize("way", ["shape", "argument", "attribute", "elsewhere"])
def test_a_later_long_loop_is_a_kernel(way):
    model, x = Repeated(), torch.randn(20, 2, requires_grad=True)
    model.calls, compiled = 2**20, odin.compile(model)
    for _ in range(40):
        compiled(x)
    x = x.repeat(10, 1) if way == "shape" else x
    model.steps = 200 if way == "attribute" else 0
    if way == "elsewhere":
        model.options["steps"] = 200
        for _ in range(40):
            compiled(x)
    assert_agrees(compiled, model, x, 200 if way == "argument" else 0)
    assert is_native(compiled.explain())
