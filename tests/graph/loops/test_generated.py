"""Try to make the loop compiler wrong. ODIN_TEST_PROGRAMS and ODIN_TEST_SEED give a longer run."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from odin.backend.engines import ENGINES, load_engine
from odin.native import runtime
from tests.graph.loops import scans
from tests.graph.loops.programs import IllConditionedError, check, programs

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


def check_programs(count, backend):
    """Only a few programs may be left out, or a fault could hide among them."""
    left_out = []

    @generated(count, programs())
    def check_one(program):
        try:
            check(program, *({"backend": backend, "fusion": fusion} for fusion in (True, False)))
        except IllConditionedError:
            left_out.append(program)

    check_one()
    print(f"{len(left_out)} of {count} programs were left out on {backend}")
    assert len(left_out) <= round(0.03 * count), left_out


@pytest.mark.parametrize("backend", ENGINES)
def test_kernels_and_engine_loops_match_an_unrolled_loop(backend):
    engine = load_engine(backend)  # PyTensor changes the recursion limit, which Hypothesis watches
    check_programs(COUNT if engine.on_host else max(4, COUNT // 20), backend)


@generated(COUNT, scans.programs)
def test_scans_with_no_batch_axis_match_an_unrolled_loop(program):
    scans.check(*program)
