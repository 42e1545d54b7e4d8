import pytest

from odin import config
from odin.bridge import autograd, costs, step_kernels


@pytest.fixture(autouse=True)
def _any_length(monkeypatch):
    """A loop becomes a kernel though it is too short to gain. test_costs.py has the real limits."""
    monkeypatch.setattr(costs, "fewest_steps", lambda *args: 0)


@pytest.fixture
def _unbuilt(monkeypatch):
    """For tests of how loops are understood: their graphs run on the engine, as if in kernels."""
    monkeypatch.setattr(step_kernels, "_families", {})
    monkeypatch.setattr(autograd.Operation, "why_not_native", lambda self: None)
    with config.override(fusion=False):
        yield
