"""Kernels that keep their states in registers, on generated steps with tiny states."""

import os
import random
import threading
from dataclasses import replace

import numpy as np
import pytest

from examples.cells import BiquadCell
from odin import backend as K, config, nnet as N
from odin.graph import costs
from odin.native.cpu import runtime
from odin.native.cpu.register_kernels import RegisterKernel, RegisterKernels
from tests.graph.loops import programs
from tests.graph.loops.test_generated import generated

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "3"))
OPS = ["tanh", "sigmoid", "softplus", "sin", "softmax", "normalise", "prod", "cumsum", "flip"]
OPS += ["stop", "add", "subtract", "multiply", "divide", "outer", "bias", "bias", "scalar"]
OPS += ["choose", "custom", "vector", "singular", "fold", "relu", "max"]
OPS += ["dot", "dot", "tied", "batched", "cholesky", "inverse", "solve", "substitute", "pick"]
OPS += ["cholesky", "inverse", "slogdet", "solve", "substitute", "triangle", "argmax", "batched"]


@pytest.fixture
def chosen(monkeypatch):
    """The kernels that calls have chosen."""
    kernels, cheapest = [], RegisterKernels.cheapest

    def noting(*arguments):
        kernels.append(cheapest(*arguments))
        return kernels[-1]

    monkeypatch.setattr(RegisterKernels, "cheapest", noting)
    return kernels


def tiny_program(rng):
    width = rng.choice([1, 1, 2, 3, 5, 17])
    ops = [(rng.choice(OPS), rng.randint(0, 5), rng.randint(0, 9), width) for _ in range(3)]
    return replace(
        programs.vector_program(rng),
        batch=rng.choice([1, 2, 15, 16, 17, 40]),
        time=rng.choice([1, 33, 70, 300]),
        features=rng.choice([width] * 5 + [4]),
        states=[width] * rng.randint(1, 2),
        ops=ops[: 1 if width > 5 else 3],
        diagonal=True,
        recompute=False,
        tape=False,
        until=rng.random() < 1 / 10,
        second_order=rng.random() < 1 / 20,
        threads=rng.choice([1, 2, 3]),
    )


def in_any_layout(array, rng):
    if array.ndim < 2:
        return array
    time_major = np.ascontiguousarray(array.swapaxes(0, 1)).swapaxes(0, 1)
    strided = np.repeat(array, 2, axis=1)[:, ::2]
    return rng.choice([array, time_major, strided, array[:, ::-1].copy()[:, ::-1]])


@pytest.mark.parametrize("rows_in_lanes", [False, True])
def test_generated_steps_match_a_numpy_loop(rows_in_lanes, monkeypatch):
    used = []

    def forced(kernels, *_):
        kernel = kernels.in_lanes if rows_in_lanes else kernels.by_rows
        is_right = kernel is not None and kernel.steps.step.is_valid
        used.append(is_right)
        return kernel if is_right else None

    if os.environ.keys().isdisjoint(["CC", "ODIN_TEST_PROGRAMS"]):
        monkeypatch.setenv("CC", "cc -O0")
    monkeypatch.setattr(RegisterKernels, "cheapest", forced)
    monkeypatch.setattr(costs, "BUILD_WORK", 0)
    monkeypatch.setattr(runtime, "_WORK_PER_TASK", 1)

    @generated(COUNT, tiny_program)
    def check(program):
        def compiled(dtype, fusion):
            with config.override(fusion=fusion, threads=program.threads):
                return K.function(*programs.graph(program, programs.looped, dtype, program.free))

        arrays, rng = programs.data(program), random.Random(program.seed)
        expected = compiled("float64", False)(*arrays)
        arrays = [x.astype(program.dtype) if x.dtype.kind == "f" else x for x in arrays]
        results = compiled(program.dtype, True)(*(in_any_layout(x, rng) for x in arrays))
        error = {"float32": 2e-4, "float64": 1e-10}[program.dtype]
        rounded = compiled(program.dtype, False)(*arrays)  # shows what the dtype alone spoils
        for result, wanted, own in zip(results, expected, rounded, strict=True):
            assert np.isfinite([wanted, own]).all()
            allowed = error * np.abs(wanted).max() + 4 * np.abs(own - wanted).max() + error**3
            np.testing.assert_allclose(result, wanted, 0, allowed)

    check()
    print(f"{sum(used)} of {len(used)} kernels had their states in registers")
    assert sum(used) > len(used) / 5  # about half do, but a short run varies


def test_rows_reach_their_lanes_from_any_layout(target, monkeypatch):
    monkeypatch.setattr(RegisterKernels, "cheapest", lambda kernels, *_: kernels.in_lanes)
    monkeypatch.setattr(costs, "BUILD_WORK", 0)
    built, is_built = [], RegisterKernel.is_built
    monkeypatch.setattr(
        RegisterKernel, "is_built", lambda *x: built.append(is_built(*x)) or built[-1]
    )
    xs, flags = K.placeholder((None, None, 3), "float32"), K.placeholder((None, None, 1), "bool")

    def step(h, inputs):
        return (h := K.where(inputs[1], h / 2 + inputs[0], -h)), h

    with config.override(threads=1):
        function = K.function([xs, flags], K.scan(step, K.zeros_like(xs[0]), (xs, flags))[1])
    rng = random.Random(0)
    for rows in [3, 16, 37] * 8:
        x = np.random.default_rng(rows).standard_normal((300, rows, 3), "float32")
        valid, h, expected = x[..., :1] < 1, 0 * x[0], []
        for inputs in zip(x, valid, strict=True):
            expected.append(h := np.where(inputs[1], h / 2 + inputs[0], -h))
        result = function(in_any_layout(x, rng), in_any_layout(valid, rng))
        np.testing.assert_array_equal(result, expected)
    assert built and all(built)


def test_costs_choose_the_kernel_and_long_totals_stay_accurate(chosen):
    x, cell = K.placeholder((None, None, 1), "float32"), BiquadCell()
    loss = K.sum(N.RNN(cell)(x))
    with config.override(threads=1):
        function = K.function([x], K.gradients(loss, cell.b))
    function(np.ones((2, 5, 1), "float32"))
    assert chosen == []
    for rows, steps, rows_in_lanes in (1, 2_000_000, False), (37, 100_000, True):
        db = function(np.ones((rows, steps, 1), "float32"))
        assert [kernel.steps.rows_in_lanes for kernel in chosen[-1:]] == [rows_in_lanes]
        np.testing.assert_allclose(db, rows * steps / (1 + cell.a.get_value().sum()), rtol=5e-5)


def test_transposed_steps_need_no_large_stack(chosen, monkeypatch):
    def step(h, inputs):
        return h + sum(inputs), [h + x for x in inputs]

    monkeypatch.setenv("CC", "cc -O0")
    xs = [K.placeholder((None, None), "float64") for _ in range(30)]
    with config.override(threads=1):
        function = K.function(xs, K.scan(step, xs[0][0], xs)[1])
    arrays, results = np.ones((30, 300, 37)), []
    function(*arrays)
    assert chosen[-1].steps.transposed == 60
    thread = threading.Thread(target=lambda: results.extend(function(*arrays)))
    usual = threading.stack_size(1 << 17)
    thread.start()
    threading.stack_size(usual)
    thread.join()
    np.testing.assert_array_equal(results[-1], np.cumsum(30 * arrays[0], 0) - 28)
