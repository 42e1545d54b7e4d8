import pytest

from odin import config
from odin.bridge import autograd, step_kernels


@pytest.fixture
def _unbuilt(monkeypatch):
    """For tests of how loops are understood: their graphs run on the engine, as if in kernels."""
    monkeypatch.setattr(step_kernels, "_families", {})
    monkeypatch.setattr(autograd.Operation, "why_not_native", lambda self: None)
    with config.override(fusion=False):
        yield
