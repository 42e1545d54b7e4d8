"""`K.linalg` in kernels and on each engine, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from scipy import linalg

from odin import backend as K, deploy, nnet as N
from tests.helpers import normal


def everything(a, b):
    """Each op once, on general matrices `a` and right-hand sides `b`."""
    lower = K.linalg.cholesky(a @ a.mT)
    triangles = [K.linalg.solve_triangular(lower, b, True), K.linalg.solve_triangular(lower.mT, b)]
    return [lower, *triangles, K.linalg.solve(a, b), K.linalg.inv(a), *K.linalg.slogdet(a)]


def in_torch(a, b):
    lower, solve = torch.linalg.cholesky(a @ a.mT), torch.linalg.solve_triangular
    triangles = [solve(lower, b, upper=False), solve(lower.mT, b, upper=True)]
    general = [torch.linalg.solve(a, b), torch.linalg.inv(a), *torch.linalg.slogdet(a)]
    return [lower, *triangles, *general]


def systems(n, k, dtype="float64"):
    """Two steps of three well conditioned matrices, whose rows are shuffled so that they pivot."""
    a = normal(2, 3, n, n) / n**0.5 + 4 * np.eye(n)
    order = np.argsort(normal(2, 3, n, 1), axis=2)
    return np.take_along_axis(a, order, 2).astype(dtype), normal(2, 3, n, k, dtype=dtype)


def stepwise(function, *xs):
    """`function` at each step. A state of ones keeps the work from leaving the loop."""

    def step(ones, items):
        return ones * ones, function(items[0] * ones, *items[1:])

    first = xs[0][0]  # the ones depend on it, so that the backward loop has a state too
    return K.scan(step, K.where(K.isnan(first), 1, 1 + 0 * first), xs)[1]


def compare_with_torch(build, a, b, shapes, order, tolerance):
    xs = [K.placeholder(shape, a.dtype) for shape in shapes]
    outputs = newest = build(*xs)
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (a, b)]
    expected = latest = in_torch(*inputs)
    for _ in range(order):
        newest = K.gradients(sum(K.sum(K.sin(y)) for y in newest), xs)
        latest = torch.autograd.grad(sum(y.sin().sum() for y in latest), inputs, create_graph=True)
        outputs, expected = [*outputs, *newest], [*expected, *latest]
    function = K.function(xs, outputs)
    for result, wanted in zip(function(a, b), expected, strict=True):
        assert result.dtype == a.dtype
        np.testing.assert_allclose(result, wanted.detach(), tolerance, tolerance)
    return function.explain()


@pytest.mark.parametrize(("n", "k"), [(1, 1), (4, 8), (16, 32), (35, 19)])
def test_kernels_agree_with_pytorch(n, k):
    a, b = systems(n, k, "float32")
    account = compare_with_torch(
        lambda *xs: stepwise(everything, *xs), a, b, [a.shape, b.shape], 1, 1e-4
    )
    assert account.count("native kernel, rows split") == 2


def test_kernels_of_any_size_and_vector_width(target):
    xs = [K.placeholder((None,) * 4, "float64") for _ in range(2)]
    function = K.function(xs, stepwise(everything, *xs))
    assert "native kernel" in function.explain()
    for n, k in (0, 2), (1, 1), (3, 0), (8, 8), (21, 13):
        a, b = systems(n, k)
        expected = in_torch(torch.tensor(a), torch.tensor(b))
        for result, wanted in zip(function(a, b), expected, strict=True):
            np.testing.assert_allclose(result, wanted, 1e-10, 1e-10)


def test_second_derivatives_in_kernels_agree_with_pytorch():
    a, b = systems(3, 2)
    account = compare_with_torch(
        lambda *xs: stepwise(everything, *xs), a, b, [a.shape, b.shape], 2, 1e-9
    )
    assert "engine loop" not in account


@pytest.mark.parametrize("n", [5, 40])
def test_engines_agree_with_pytorch(engine, n):
    compare_with_torch(everything, *systems(n, 3), [(None,) * 4] * 2, 1, 1e-9)


def test_cholesky_reads_the_lower_triangle_and_has_the_gradient_of_pytorch():
    a = systems(4, 1)[0] @ systems(4, 1)[0].mT
    x = K.variable(np.where(np.tri(4), a, np.nan), "float64")
    given = torch.tensor(a, requires_grad=True)
    torch.linalg.cholesky(given).sin().sum().backward()
    for lower in K.linalg.cholesky(x), stepwise(K.linalg.cholesky, x):
        np.testing.assert_allclose(lower.eval(), np.linalg.cholesky(a), atol=1e-12)
        gradient = K.gradients(K.sum(K.sin(lower)), x).eval()
        np.testing.assert_allclose(gradient, given.grad, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_matrix_with_no_answer_gives_nan_in_its_own_result(mode, dtype):
    good = np.array([[4, 1, 0], [1, 3, 1], [0, 1, 2]])
    twice, hollow = [[41, 3, 7], [41, 3, 7], [1, 0, 0]], [[1, 0, 2], [0, 0, 0], [2, 0, 1]]
    a = np.array([[good, np.zeros((3, 3)), twice, hollow, np.full((3, 3), np.nan), good]], dtype)

    def ops(a):
        b, module = np.ones(3), K.linalg
        solved = [module.solve(a, b), module.solve_triangular(a, b), module.inv(a)]
        return [module.cholesky(a), *solved, *module.slogdet(a)]

    x, ones = K.constant(a, dtype), np.ones(3)
    expected = [np.linalg.cholesky(good), np.linalg.solve(good, ones)]
    expected += [linalg.solve_triangular(good, ones), np.linalg.inv(good)]
    for *results, sign, logarithm in K.eval([ops(x), stepwise(ops, x)]):
        for result, wanted in zip(results, expected, strict=True):
            assert np.isnan(result[0, 1:5]).all()
            np.testing.assert_allclose(result[0, ::5], [wanted, wanted], atol=1e-6)
        np.testing.assert_array_equal(sign[0], [1, 0, 0, 0, np.nan, 1])
        np.testing.assert_array_equal(logarithm[0, 1:5], [-np.inf] * 3 + [np.nan])


def test_a_masked_singular_row_leaves_no_trace(mode):
    scale, shared = K.variable(1.5, "float64"), K.variable(systems(3, 1)[0][0, 0], "float64")

    @N.rnn_decorator(sequences="a", states="h")
    def step(a, h):
        lower, *solved, inverse, _, size = everything(a * scale, h)
        new = K.linalg.solve(shared, sum(solved) + (lower + inverse) @ h)
        return K.tanh(new * size[:, None, None])

    def run(a, mask):
        x, start = K.constant(a, "float64"), K.constant(np.ones((len(a), 3, 2)), "float64")
        loss = K.sum(step(x, start, mask=mask).final[0] ** 2)
        function = K.function([], K.gradients(loss, [scale, shared, x]))
        assert "weaker guard" not in function.explain()
        return function()

    a, mask = systems(3, 1)[0], np.array([[1, 0, 1], [1, 1, 0]], bool)
    *weights, to_x = run(a * mask[..., None, None], mask)
    *expected, to_valid = run(a[mask].reshape(2, 2, 3, 3), None)
    for result, wanted in zip(weights, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-12)
    np.testing.assert_allclose(to_x[mask], to_valid.reshape(4, 3, 3), atol=1e-12)
    assert not to_x[~mask].any()


def test_an_exported_file_keeps_them(tmp_path):
    a, b = systems(3, 2)
    xs = [K.placeholder((None, None, 3, k), "float64") for k in (3, 2)]
    outputs = {f"y{i}": y for i, y in enumerate(stepwise(everything, *xs))}
    deploy.export(tmp_path / "m.odin", {"a": xs[0], "b": xs[1]}, outputs)
    results = deploy.Model(tmp_path / "m.odin")(a=a, b=b)
    for name, wanted in zip(outputs, everything(a, b), strict=True):
        np.testing.assert_allclose(results[name], wanted, atol=1e-12)
