import pytest

from odin import config


@pytest.fixture(autouse=True)
def _no_kernels():
    """These tests are about how ops are composed, which a C build would only slow down."""
    with config.override(fusion=False):
        yield
