import pytest

from odin import config


@pytest.fixture(autouse=True)
def _no_compiler():
    """Most of these tests are not about kernels, and each would wait for a C compiler."""
    with config.override(fusion=False):
        yield
