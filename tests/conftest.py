"""Fixtures that run a test on each engine, from known settings and a known seed."""

import contextlib
import functools
import gc
import os
import sys
from pathlib import Path

import pytest

# Idle threads of OpenMP and OpenBLAS would spin on the core of another worker. Both read this as
# they are loaded.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from odin import config
from odin.backend.engines import ENGINES
from odin.graph import context, randomness
from odin.native.cpu import compiler, runtime

# These test what a graph means, on tiny arrays, and would spend most of their time in the optimiser
# of the C compiler. The tests of kernels, the gallery, examples and releases keep it, and so do
# the long runs of generated programs.
_UNOPTIMISED = "bridge", "cuda", "deploy", "frontends", "graph", "nnet", "training"
_OPTIMISED_FILES = "test_example.py", "test_long_sums.py", "test_published.py"
# The same for XLA, which keeps its defaults in the tests of its own values and rounding.
_QUICK_XLA = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_DEFAULT_XLA_FILES = (
    "test_engines.py",
    "test_long_sums.py",
    "test_primitives.py",
    "test_recomputation.py",
    "test_stable.py",
)
_JAX_ENGINE = "odin.backend.engines.jax"


def pytest_configure(config):
    gc.set_threshold(2000, 20, 200)
    # xdist would hand out the files with the fewest tests last, and those are the slowest.
    config.option.loadscopereorder = False


@pytest.fixture(autouse=True, scope="module")
def _own_garbage():
    """The libraries hold millions of objects, which each full collection would go through."""
    gc.freeze()
    yield
    gc.collect()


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


@pytest.fixture(autouse=True)
def _quick_xla(request, monkeypatch):
    is_quick = (
        request.path.name not in _DEFAULT_XLA_FILES and "ODIN_TEST_PROGRAMS" not in os.environ
    )
    if is_quick and (_JAX_ENGINE in sys.modules or "jax" in request.node.name):
        monkeypatch.setattr(f"{_JAX_ENGINE}._COMPILER_OPTIONS", _quick_xla_options())


@functools.cache
def _quick_xla_options():
    """The engine's own, with those of `_QUICK_XLA` that this version of XLA has."""
    import jax

    from odin.backend.engines.jax import _COMPILER_OPTIONS

    options = dict(_COMPILER_OPTIONS)
    for name, value in _QUICK_XLA.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(abs, compiler_options={name: value})(1)
            options[name] = value
    return options


@pytest.fixture(params=list(ENGINES))
def engine(request):
    with config.override(backend=request.param):
        yield request.param


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def mode(request, engine):
    with config.override(fusion=request.param):
        yield config.current()
