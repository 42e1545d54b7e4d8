"""Fixtures that run a test on each engine, from known settings and a known seed."""

import os

import pytest

from odin import config
from odin.backend.engines import ENGINES
from odin.graph import state, streams

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(autouse=True)
def _fresh_state():
    streams.set_seed(0)
    yield
    config.reset()
    state.set_training(False)


@pytest.fixture(params=list(ENGINES))
def engine(request):
    with config.override(backend=request.param):
        yield request.param


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def mode(request, engine):
    with config.override(fusion=request.param):
        yield config.current()
