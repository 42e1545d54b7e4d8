"""Fixtures that run a test on each engine, from known settings and a known seed."""

import os
from pathlib import Path

import pytest

from odin import config
from odin.backend.engines import ENGINES
from odin.graph import context, randomness
from odin.native.cpu import compiler, runtime

# These test what a graph means, on tiny arrays, and would spend most of their time in the optimiser
# of the C compiler. The tests of kernels, the gallery, examples and releases keep it, and so do
# the long runs of generated programs.
_UNOPTIMISED = "bridge", "cuda", "deploy", "frontends", "graph", "nnet", "training"
_OPTIMISED_FILES = "test_example.py", "test_long_sums.py", "test_published.py"

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(autouse=True)
def _fresh_state():
    randomness.set_seed(0)
    yield
    config.reset()
    context.set_training(False)


@pytest.fixture(autouse=True)
def _no_silent_fallback(request, monkeypatch):
    """ODIN goes on without a kernel that fails to build. A test does so only if it says so."""

    def build(*arguments):
        try:
            return compiler.build(*arguments)
        except compiler.BuildError as error:
            pytest.fail(f"a kernel was not built: {error}")

    if request.node.get_closest_marker("without_kernels") is None:
        monkeypatch.setattr(runtime, "build", build)


@pytest.fixture(autouse=True)
def _quick_builds(request, monkeypatch):
    folder = request.path.relative_to(Path(__file__).parent).parts[0]
    is_quick = folder in _UNOPTIMISED and request.path.name not in _OPTIMISED_FILES
    if is_quick and os.environ.keys().isdisjoint(["CC", "ODIN_TEST_PROGRAMS"]):
        monkeypatch.setenv("CC", "cc -O0")


@pytest.fixture(params=list(ENGINES))
def engine(request):
    with config.override(backend=request.param):
        yield request.param


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def mode(request, engine):
    with config.override(fusion=request.param):
        yield config.current()
