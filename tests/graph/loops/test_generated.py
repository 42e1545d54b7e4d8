"""Try to make the loop compiler wrong. ODIN_TEST_PROGRAMS and ODIN_TEST_SEED give a longer run."""

import os

import pytest
from hypothesis import HealthCheck, Phase, assume, given, seed, settings

from odin.backend.engines import load_engine
from odin.native import runtime
from tests.graph.loops import scans
from tests.graph.loops.programs import check, is_ill_conditioned, programs

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "24"))


def generated(count, strategy):
    def decorate(test):
        limits = settings(
            max_examples=count,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        return seed(int(os.environ.get("ODIN_TEST_SEED", "0")))(limits(given(strategy)(test)))

    return decorate


@pytest.fixture(autouse=True)
def _threads_for_any_work(monkeypatch):
    monkeypatch.setattr(runtime, "_WORK_PER_TASK", 1)


@generated(COUNT, programs())
def test_kernels_and_python_loops_match_an_unrolled_loop(program):
    assume(not is_ill_conditioned(program))
    check(program, {"backend": "numpy", "fusion": True}, {"backend": "numpy", "fusion": False})


@generated(COUNT, scans.programs)
def test_scans_with_no_batch_axis_match_an_unrolled_loop(program):
    scans.check(*program)


@pytest.fixture(scope="module", params=["tensorflow", "theano", "jax"])
def backend(request):
    load_engine(request.param)  # PyTensor changes the recursion limit, which Hypothesis watches
    return request.param


@generated(max(4, COUNT // 20), programs())
def test_the_other_engines_match_an_unrolled_loop(backend, program):
    assume(not is_ill_conditioned(program))
    check(program, {"backend": backend, "fusion": True}, {"backend": backend, "fusion": False})
