import pytest
import torch

from odin import config


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _unfused():
    """For tests of the translation alone, which need not wait for a C compiler."""
    with config.override(fusion=False):
        yield
