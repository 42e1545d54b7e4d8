"""Fused maps and loops in C, at sizes that cross each block, against NumPy."""

import platform

import numpy as np
import pytest

from odin import backend as K, config, nnet as N
from odin.backend import partition
from odin.backend.compile.lowering import lower
from odin.backend.compile.passes import Target
from odin.graph.primitives.reductions import CUMSUM
from odin.native import ir
from odin.native.cpu import compiler
from odin.native.loop import coverage
from tests.graph.loops.programs import Program, check
from tests.helpers import assert_same, normal


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_loop_that_crosses_blocks_of_rows_steps_and_columns(target, dtype):
    ops = [("joined", 0, 0, 530), ("normalise", 0, 0, 1), ("split", 0, 0, 37), ("attend", 0, 0, 1)]
    program = Program(101, 7, 19, [70], ops, dtype, True, True, True, True, 2, False, 255)
    check(program, {"backend": "numpy", "fusion": True})


def test_the_numpy_engine_gives_the_same_with_fused_maps(target, monkeypatch):
    for limit in ("_LEAST_ELEMENTS", "_LEAST_RESULTS", "_LEAST_PRODUCT"):
        monkeypatch.setattr(partition, limit, 0)
    x, W = K.placeholder((None, None, 21), "float64"), K.variable(normal(21, 35), "float64")
    y = K.log_softmax(K.tanh(x @ W + W[0]).T, axis=1)
    loss = K.mean(y * y) + K.sum(K.max(y, axis=(0, 2))) + K.sum(K.prod(x, axis=0))
    outputs = [y, loss, K.sum(x > 0, axis=1), *K.gradients(loss, [x, W])]
    fused = K.function([x], outputs)
    with config.override(fusion=False):
        plain = K.function([x], outputs)
    for array in (normal(9, 30, 21), normal(1, 1, 21), normal(21, 700, 2).T):
        for result, expected in zip(fused(array), plain(array), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-10, atol=1e-12)


def test_a_long_float32_sum_keeps_its_precision():
    x = K.placeholder((None,), "float32")
    total = K.function([x], K.sum(x * x))(np.full(20_000_000, 0.1, "float32"))
    np.testing.assert_allclose(total, 200_000, rtol=1e-6)


def test_sums_over_many_lines_of_a_step_keep_their_precision():
    values = np.random.default_rng(0).uniform(0.1, 1, 40).astype("float32")
    tall, wide = K.placeholder((None, 40, 2048, 2)), K.placeholder((None, None, 100, 40))
    bias = K.variable(np.zeros(40, "float32"))
    h, _ = K.scan(lambda h, x: (K.sum(K.maximum(x, h[:, None, None]), (1, 2)), None), bias, tall)
    _, ys = K.scan(lambda h, x: (0 * h * h + (x + bias) * x,) * 2, 0 * wide[0], wide)
    with config.override(threads=1):
        function = K.function([tall, wide], [h, K.gradients(K.sum(ys), bias)])
    terms = np.broadcast_to(values[:, None, None], (1, 40, 2048, 2))
    sums = function(terms, np.broadcast_to(values, (256, 1, 100, 40)))
    np.testing.assert_allclose(sums, [4096.0 * values, 25600.0 * values], rtol=1e-5)


def test_changed_weights_are_packed_again():
    W = K.variable(np.eye(3))
    step = N.rnn_decorator(lambda x, h: (x + h) @ W.T, sequences="x", states="h")
    x = K.placeholder((None, None, 3))
    final = step(x, K.zeros((3,)), repeat_states=True).final[0]
    read, double = K.function([x], final), K.function([], [], updates=[(W, 2 * W)])
    ones = np.ones((1, 1, 3))
    seen = [read(ones)[0, 0], read(ones)[0, 0]]
    double()
    seen.append(read(ones)[0, 0])
    W.set_value(5 * np.eye(3))
    assert [*seen, read(ones)[0, 0]] == [1, 1, 2, 5]


def test_a_primitive_that_kernels_lack_sends_its_loop_to_the_engine(monkeypatch):
    """Today they lack none, but a new one starts out so."""
    monkeypatch.setattr(coverage, "_COVERED", coverage._COVERED - {CUMSUM})
    final, _ = K.scan(lambda h, _: (K.cumsum(h), None), K.ones((3,)), length=2)
    function = K.function([], final)
    assert "engine loop, because its step uses cumsum" in function.explain()
    assert function().tolist() == [1, 3, 6]


def test_rows_are_split_by_position_and_never_by_size():
    """With as many rows as columns, a transposed state looks the same but mixes the rows."""
    x, start = normal(5, 4, 4), normal(4, 4)
    for turn, split in (lambda h: h, True), (lambda h: h.T, False):
        final, _ = K.scan(lambda h, v, turn=turn: (K.tanh(turn(h) + v), None), start, x)
        function, expected = K.function([], final), start
        for v in x:
            expected = np.tanh(turn(expected) + v)
        assert ("rows split" in function.explain()) == split
        np.testing.assert_allclose(function(), expected, atol=1e-6)


def test_a_result_whose_batch_axis_is_last():
    x = normal(3, 5, 7)
    xs = K.constant(x)
    _, ys = K.scan(lambda h, v: (h + v, (h + v).T), K.zeros((5, 7)), xs)
    np.testing.assert_allclose(ys.eval(), np.cumsum(x, 0).swapaxes(1, 2), atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_sorting_in_a_kernel_is_stable_at_any_length(target, dtype):
    def step(ones, v):
        v = v * ones  # so that the sort needs the state
        return ones * ones, [K.argsort(v, axis=1), K.argsort(v, axis=2), K.top_k(v, 1, axis=2)[1]]

    xs = K.placeholder((None, None, 3, None), dtype)
    function = K.function([xs], K.scan(step, K.ones(K.shape(xs)[1:], dtype), xs)[1])
    assert "native kernel, rows split" in function.explain()
    values = [-0.0, 0, *range(-40, 40)] + [np.nan, np.inf, -np.inf] * (dtype != "int64")
    for length in (1, 2, 16, 37, 2049, 2200):
        x = np.random.default_rng(length).choice(np.array(values, dtype), (2, 2, 3, length))
        expected = [x.argsort(2, "stable"), x.argsort(3, "stable"), x.argmax(3, keepdims=True)]
        for result, wanted in zip(function(x), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="others are not slow on subnormals")
def test_a_state_decays_to_zero_and_not_through_subnormals(target):
    start = K.placeholder((None, 16))
    _, states = K.scan(lambda h, _: (h / 2, h), start, length=140)
    with config.override(threads=2):
        result = K.function([start], states)(np.ones((4, 16)))
    assert (result[126] == 2.0**-126).all() and not result[127:].any()
    tiny = np.full(1 << 17, 2.0**-126, "float32")  # the caller's mode, and the pool's, is as it was
    assert (tiny / 2).all() and K.fuse(lambda x: x / 2)(tiny).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag is for x86-64")
def test_the_compiler_is_asked_to_keep_wide_vectors_whole():
    command = compiler._command(compiler.Compiler(("clang", "-march=icelake-server")))
    assert command[-2:] == ["-mprefer-vector-width=512", "-march=icelake-server"]


def stack_machine(slots, masked):
    """The loss and gradients of a step that reads one slot of a large state and writes another."""
    W, x = K.variable(normal(4, 4), "float64"), K.variable(normal(2, 6, 4), "float64")
    places = np.random.default_rng(0).integers(0, 3, (2, 6))

    @N.rnn_decorator(sequences=["x", "at"], states=["tape", "y"])
    def step(x, at, tape):
        rows = K.arange(K.shape(tape)[0])
        y = K.tanh(tape[rows, at] @ W + x)
        return K.scatter(tape, (rows, 2 - at), y), y

    y = step(
        x, places, K.zeros((2, slots, 4), "float64"), mask=np.tri(2, 6, 3) if masked else None
    )[1]
    return [y, *K.gradients(K.sum(y * y), [W, x])]


@pytest.mark.parametrize("masked", [False, True])
def test_a_write_into_a_state_touches_only_what_it_writes(masked):
    outputs = stack_machine(1000, masked)
    for kernel in lower(outputs, Target(None)).kernels.values():
        steps = ir.dump(kernel.plan).partition("The work in the steps")[2].partition("The final")[0]
        assert "Position" in steps and "1000, 1" not in steps and kernel.splits_rows
    with config.override(fusion=False):
        expected = K.eval(stack_machine(3, masked))
    for result, wanted in zip(K.eval(outputs), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-12, 1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_inner_loops_heads_tiles_and_a_tape(target, dtype):
    ops = [(name, 0, 0, 5) for name in ("heads", "tiled", "dot", "while", "inner", "custom", "set")]
    program = Program(5, 4, 3, [4], ops, dtype, True, True, False, False, 2, False, 255, tape=True)
    check(program, {"backend": "numpy", "fusion": True})


@pytest.mark.parametrize(
    "product",
    [
        lambda h, R: K.einsum("bhd,hde->bhe", h, R),
        lambda h, R: (h[:, :, None] @ R)[:, :, 0],
        lambda h, R: (R.mT @ h[..., None])[..., 0],
    ],
)
def test_weights_by_head_are_packed_however_they_are_spelt(product):
    R, x = K.variable(normal(3, 8, 8) / 3, "float64"), K.variable(normal(4, 5, 3, 8), "float64")
    h = start = K.zeros((5, 3, 8), "float64")
    for v in x:
        h = K.tanh(product(h, R) + v)
    final, _ = K.scan(lambda h, v: (K.tanh(product(h, R) + v), None), start, x)
    ours, plain = (K.gradients(K.sum(y), R) for y in (final, h))
    kernels = lower([ours], Target(None)).kernels.values()
    assert [(len(kernel.packed), kernel.splits_rows) for kernel in kernels] == [(3, True)] * 2
    np.testing.assert_allclose(ours.eval(), plain.eval(), 1e-11)


def test_a_long_step_is_compiled_in_parts():
    gain, x = K.variable(normal(5), "float64"), K.variable(normal(3, 2, 5), "float64")

    def step(h, v):
        for i in range(70):
            h = K.tanh(h * gain + v) / (i + 2) - h
        return h, None

    gradients = K.gradients(K.sum(K.scan(step, x[0], x)[0]), [gain, x])
    assert all(
        "void stage" in kernel.source for kernel in lower(gradients, Target(None)).kernels.values()
    )
    with config.override(fusion=False):
        expected = K.eval(gradients)
    for result, wanted in zip(K.eval(gradients), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-10, 1e-14)


def test_padded_slices_are_added_in_one_place_whichever_is_ready_first():
    def step(h, x):
        both = K.tanh(K.concatenate([h, x], 1))
        parts = [both[:, i : i + 18] for i in (0, 9, 20)]
        a, b, c = (K.pad(part, [(0, 0), (i, 2 - i)]) for i, part in enumerate(parts))
        return a + b + c + K.tanh(parts[0] @ W), h

    xs, W = K.placeholder((None, None, 20), "float64"), K.variable(normal(18, 20) / 4, "float64")
    outputs = K.scan(step, xs[0], xs)[1]
    results = []
    for fusion in True, False:
        with config.override(fusion=fusion):
            results.append(K.function([xs], outputs)(normal(4, 3, 20)))
    assert_same(*results, 1e-12)


def test_a_product_of_padded_slices_meets_the_state_of_its_own_step():
    def step(h, x):
        neighbours = K.pad(x[:, :-1], [(0, 0), (1, 0)]) + K.pad(x[:, 1:], [(0, 0), (0, 1)])
        return K.tanh(h + x), (neighbours @ W) * h

    xs, W = K.placeholder((None, None, 20), "float64"), K.variable(normal(20, 20), "float64")
    outputs = K.scan(step, xs[0], xs)[1]
    results = []
    for fusion in True, False:
        with config.override(fusion=fusion):
            results.append(K.function([xs], outputs)(normal(9, 3, 20)))
    assert_same(*results, 1e-12)
