"""Try to make the loop compiler wrong. ODIN_TEST_PROGRAMS and ODIN_TEST_SEED give a longer run."""

import os
import random

import numpy as np
import pytest

from odin.backend.engines import ENGINES
from odin.native.cpu import runtime
from tests.graph.loops import programs, scans
from tests.graph.loops.programs import IllConditionedError, any_program, check

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "24"))


def generated(count, draw):
    """Make a test of one case run on `count` cases, each from `draw(random.Random)`."""

    def decorate(test):
        def run():
            rng = random.Random(int(os.environ.get("ODIN_TEST_SEED", "0")))
            for case in (draw(rng) for _ in range(count)):
                try:
                    test(case)
                except BaseException as error:
                    error.add_note(f"in {case}")
                    raise

        return run

    return decorate


@pytest.fixture(autouse=True)
def _threads_for_any_work(monkeypatch):
    monkeypatch.setattr(runtime, "_WORK_PER_TASK", 1)


def check_programs(count, backend, draw=any_program):
    """Only a few programs may be left out, or a fault could hide among them."""
    left_out = []

    @generated(count, draw)
    def check_one(program):
        try:
            check(program, *({"backend": backend, "fusion": fusion} for fusion in (True, False)))
        except IllConditionedError:
            left_out.append(program)

    check_one()
    print(f"{len(left_out)} of {count} programs were left out on {backend}")
    assert len(left_out) <= round(0.03 * count), left_out


def check_exported_programs(count, run):
    """The same for `run(inputs, outputs, arrays)`, which computes a graph in another format."""
    left_out = []

    @generated(count, any_program)
    def check_one(program):
        try:
            expected = programs.expectations(program)
        except IllConditionedError:
            left_out.append(program)
            return
        inputs, outputs = programs.graph(program, programs.looped, program.dtype, program.free)
        results = run(inputs, outputs, programs.data(program))
        for result, (wanted, allowed) in zip(results, expected, strict=True):
            assert result.dtype == program.dtype and result.shape == wanted.shape
            wrong = ~(np.abs(result - wanted) <= allowed)
            assert not wrong.any(), (result[wrong], wanted[wrong], allowed[wrong])

    check_one()
    assert len(left_out) <= round(0.03 * count), left_out


@pytest.mark.parametrize("backend", ENGINES)
def test_kernels_and_engine_loops_match_an_unrolled_loop(backend):
    check_programs(COUNT if backend == "numpy" else max(4, COUNT // 20), backend)


def test_matrix_states_match_an_unrolled_loop():
    check_programs(COUNT // 6, "numpy", programs.matrix_program)


@generated(COUNT, scans.any_scan)
def test_scans_with_no_batch_axis_match_an_unrolled_loop(program):
    scans.check(*program)
