"""The products in C, at sizes that cross each block, and how threads share them."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch

from odin import backend as K, config, nnet as N
from odin.backend.cpu import native_products
from odin.native.cpu import loop_kernel, runtime, work_split
from odin.native.cpu.runtime import Resources
from tests.graph.test_convolution import in_torch, leaves, with_derivatives
from tests.helpers import normal


def rounded(x):
    return torch.tensor(x).bfloat16().double().numpy()


@pytest.fixture
def bfloat16(monkeypatch):
    """Where the instruction is missing or slow, the tile emulates it."""
    monkeypatch.setattr(runtime, "gains_from_bfloat16", lambda: True)
    with config.override(matmul_precision="bfloat16"):
        yield


@pytest.mark.parametrize("form", ["float32", "float64", "bfloat16"])
def test_products_of_any_size_and_strides(target, form):
    dtype, exact = ("float32", rounded) if form == "bfloat16" else (form, np.float64)
    resources = Resources(3, form == "bfloat16")
    resources.memory.allocator = lambda shape, kind: lambda: np.full(shape, np.nan, kind)
    resources.load([], [resources.products(dtype)])
    layouts = [np.asarray, np.asfortranarray, lambda x: np.repeat(x, 2, axis=1)[:, ::2]]
    sizes = [(m, 5, n) for m in range(1, 14) for n in (1, 16, 40, 67)]
    sizes += [(1700, 301, 9), (7, 600, 200), (40, 35, 1601), (3, 0, 4), (0, 3, 4)]
    for m, k, n in sizes:
        a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype, seed=1)
        for left, right in itertools.product(layouts, repeat=2):
            (result,) = resources.multiplier(m, k, n, dtype)(left(a), right(b))
            margin = np.finfo(dtype).eps * 4 * k
            np.testing.assert_allclose(result, exact(a) @ exact(b), rtol=0, atol=margin)


def test_bfloat16_keeps_what_is_not_finite_in_its_place(target):
    resources = Resources(1, bfloat16=True)
    resources.load([], [resources.products("float32")])
    a, b = np.ones((4, 3), "float32"), np.ones((3, 5), "float32")
    a[1, 0], a[2, 2], b[2, 4] = np.uint32(0x7FFFFFFF).view("float32"), -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[..., None] * b).sum(1)
    np.testing.assert_array_equal(resources.multiplier(4, 3, 5, "float32")(a, b)[0], expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_or_two_rows_get_the_bits_that_they_have_among_more(target, dtype):
    w, x = normal(1031, 300, dtype=dtype), normal(7, 1031, dtype=dtype, seed=1)
    start, W = K.placeholder((None, 1031), dtype), K.variable(w, dtype)
    with config.override(threads=1):  # the second step takes the panels backwards
        function = K.function([start], K.scan(lambda h, _: (-h, h @ W), start, length=2)[1])
    many = function(x)
    np.testing.assert_allclose(many, [x @ w, -x @ w], rtol=0, atol=np.finfo(dtype).eps * 4000)
    for rows in (1, 2):
        np.testing.assert_array_equal(function(x[:rows]), many[:, :rows])


@pytest.mark.parametrize("rows", [1, 7])
def test_a_kernel_rounds_the_operands_of_its_products_and_nothing_else(target, bfloat16, rows):
    """Each product sees values that are given, so that no rounding can fall the other way."""
    shapes = [(1031, 70), (rows, 1031), (1, rows, 70)]
    w, h, g = (normal(*shape, dtype="float32", seed=i) for i, shape in enumerate(shapes))
    W, start = K.variable(w), K.variable(h)
    _, y = K.scan(lambda h, _: (h * h, h @ W), start, length=1)
    with config.override(threads=2):
        function = K.function([], [y[0], *K.gradients(K.sum(y * g), [start, W])])
    assert "float32 products: bfloat16 in kernels" in function.explain()
    w, h, g = map(rounded, (w, h, g[0]))
    for result, wanted in zip(function(), [h @ w, g @ w.T, h.T @ g], strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-4)


def test_bfloat16_leaves_float64_alone(bfloat16):
    a, b = normal(100, 90), normal(90, 80)
    for dtype, exact, margin in ("float64", np.float64, 1e-12), ("float32", rounded, 1e-4):
        left, right = a.astype(dtype), b.astype(dtype)
        result = (K.variable(left, dtype) @ K.variable(right, dtype)).eval()
        np.testing.assert_allclose(result, exact(left) @ exact(right), rtol=0, atol=margin)


@pytest.mark.parametrize(("fusion", "why"), [(True, "this processor gains"), (False, "fusion is")])
def test_products_stay_full_where_bfloat16_gains_nothing(monkeypatch, fusion, why):
    monkeypatch.setattr(runtime, "gains_from_bfloat16", lambda: False)
    a = normal(100, 100, dtype="float32")
    with config.override(matmul_precision="bfloat16", fusion=fusion):
        function = K.function([], K.variable(a) @ a)
    assert f"float32 products: full, because {why}" in function.explain()
    np.testing.assert_allclose(function(), a.astype(float) @ a, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float64", 1e-13)])
def test_convolutions_that_cross_blocks_of_windows_cells_and_filters(
    target, monkeypatch, dtype, error
):
    monkeypatch.setattr(native_products, "BLOCKED_SUM", 1000)
    for shape, filters, *options in [
        ((3, 25, 24, 31), (3, 3, 31, 70), 1, "same"),
        ((2, 40, 5), (3, 5, 131), 2, "causal", 3),
    ]:
        x, w = normal(*shape, dtype=dtype), normal(*filters, dtype=dtype) / 20
        xs, given = [K.variable(x, dtype), K.variable(w, dtype)], leaves(x, w)
        with config.override(threads=3):
            results = K.eval(with_derivatives(K.conv(*xs, *options), xs, 1))
        expected = with_derivatives(in_torch(*given, *options), given, 1)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=0, atol=error * np.abs(wanted).max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_gradient_of_a_large_table(target, dtype):
    ids = np.random.default_rng(0).integers(-50, 20, (30, 40)) * 7
    table, g = K.variable(np.zeros((400, 37)), dtype), normal(30, 40, 37, dtype=dtype)
    expected = np.zeros((400, 37))
    np.add.at(expected, ids, g)
    with config.override(threads=3):
        result = K.gradients(K.sum(table[K.constant(ids)] * g), table).eval()
    np.testing.assert_allclose(result, expected, rtol=np.finfo(dtype).eps, atol=1e-13)


def lstm_gradients(units, threads, dtype="float32"):
    K.set_seed(0)
    x = K.placeholder((None, None, 8), dtype)
    with config.override(threads=threads, floatx=dtype):
        loss = K.sum(N.LSTM(units, W_init=N.init.glorot_uniform)(x) ** 2)
        return K.function([x], K.gradients(loss, N.ComputationGraph(loss).parameters))


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_one_row_is_split_by_columns_with_the_bits_of_one_thread(monkeypatch, threads):
    x, made = normal(1, 40, 8, dtype="float32"), []
    expected = lstm_gradients(330, 1)(x)
    monkeypatch.setattr(
        loop_kernel, "divide", lambda *a: made.append(work_split.divide(*a)) or made[-1]
    )
    function = lstm_gradients(330, threads)
    for _ in range(3):
        for result, wanted in zip(function(x), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
    assert made == [(1, threads)] * 2


def test_memory_does_not_grow_with_threads_times_weights():
    def peak(threads):
        function = lstm_gradients(1024, threads)
        tracemalloc.start()
        try:
            function(normal(64, 2, 8, dtype="float32"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(32) < 1.5 * peak(1)
