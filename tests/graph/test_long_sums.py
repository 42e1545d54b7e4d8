"""The error of a float32 sum does not grow with the number of its terms."""

import numpy as np
import pytest

from odin import backend as K, config, nnet as N

TENTH = float(np.float32(0.1))


def tenths(*shape):
    return np.full(shape, TENTH, "float32")


def free(array):
    return K.placeholder((None,) * array.ndim, array.dtype)


def assert_close(result, wanted):
    assert result.dtype == "float32"
    np.testing.assert_allclose(result, wanted, rtol=1e-5)


# An op, its arrays, and the value of every element of its result.
CASES = {
    "mean": (lambda x: K.mean(x, 0), [np.ones((20_000_000, 2), "float32")], 1),
    "std": (lambda x: K.std(x, 0), [np.full((10**4, 2), 100.1, "float32")], 0),
    "all axes": (K.sum, [tenths(10**6, 2)], 2e6 * TENTH),
    "outer axes": (lambda x: K.sum(x, (0, 2)), [tenths(10**5, 2, 3)], 3e5 * TENTH),
    "first axes": (lambda x: K.sum(x, (0, 1)), [tenths(1001, 300, 2)], 300_300 * TENTH),
    "wide rows": (lambda x: K.sum(x, 0), [tenths(4000, 70)], 4000 * TENTH),
    "view": (lambda x: K.sum(x[:, :2].T, 1), [tenths(10**6, 3)], 1e6 * TENTH),
    "cumsum": (lambda x: K.cumsum(x)[-1], [tenths(10**6)], 100_000),
    "logsumexp": (lambda x: K.exp(K.logsumexp(x, 0)), [tenths(10**6, 2)], 1e6 * np.exp(TENTH)),
    "scatter": (
        lambda x, i, table: K.scatter_add(table, i, x)[1],
        [tenths(10**6), np.ones(10**6, "int64"), np.zeros(3, "float32")],
        1e6 * TENTH,
    ),
    "thin product": (
        lambda a, b: K.matmul(a.T, b),
        [tenths(10**6 + 7, 2)] * 2,
        (10**6 + 7) * TENTH**2,
    ),
    "wide product": (lambda a, b: K.matmul(a.T, b), [tenths(200_001, 32)] * 2, 200_001 * TENTH**2),
    "batched product": (K.matmul, [tenths(2, 3, 10**5), tenths(2, 10**5, 1)], 1e5 * TENTH**2),
}


def test_on_every_engine(mode):
    for name, (op, arrays, wanted) in CASES.items():
        inputs = [free(x) for x in arrays]
        result = K.function(inputs, op(*inputs))(*arrays)
        np.testing.assert_allclose(result, wanted, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_on_plain_arrays(name):
    op, arrays, wanted = CASES[name]
    assert_close(op(*arrays), wanted)


@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize("name", [name for name in CASES if name != "mean"])
def test_inside_a_step(name, fusion):
    op, arrays, wanted = CASES[name]
    inputs = [free(x[None]) for x in arrays]
    _, ys = K.scan(lambda h, xs: (2 * h, op(xs[0] + h, *xs[1:])), 0.0, inputs)
    with config.override(fusion=fusion):
        function = K.function(inputs, ys)
    assert ("native kernel" in function.explain()) == fusion
    assert_close(function(*(x[None] for x in arrays)), wanted)


def test_a_hundred_million_terms():
    x = np.broadcast_to(np.float32(0.1), (10**8, 1))
    assert_close(K.fuse(lambda x: K.sum(x * 1.0, 0))(x), 1e8 * TENTH)


def test_a_product_in_pieces_keeps_each_term(engine):
    a, b = (
        np.random.default_rng(i).integers(-3, 4, (2, 1100, 3)).astype("float32") for i in (0, 1)
    )
    p, q, w = free(a), free(b), K.variable(np.zeros((3, 3)))
    outputs = [K.transpose(p, (0, 2, 1)) @ q, p[0].T @ q[0], K.gradients(K.sum((p @ w) * q), w)]
    batched, plain, contracted = K.function([p, q], outputs)(a, b)
    np.testing.assert_array_equal(batched, a.swapaxes(1, 2) @ b)
    np.testing.assert_array_equal(plain, a[0].T @ b[0])
    np.testing.assert_array_equal(contracted, batched.sum(0))


def test_batch_norm_on_a_long_batch(mode):
    x = np.tile(np.float32([999, 1001])[:, None], (32, 8000, 2))
    given = K.placeholder((None, None, 2))
    with K.training():
        y = K.function([given], N.BatchNorm(epsilon=1e-9)(given))(x)
    assert_close(y, x - 1000)


def rnn_gradients(batch, steps, mixed=False):
    """Of the mean state, for the bias, a matrix, a gain and a value that each row has."""
    W, V = K.variable(np.zeros((4, 4))), K.variable(np.zeros((4, 4)))
    b, gain, own = K.variable(np.zeros(4)), K.variable(0.0), K.variable(np.zeros((batch, 4)))

    def step(h, _):
        h = K.tanh(h @ W + b + own + (h + 1) @ V + gain * (h + 1))
        return (h + 0 * K.mean(h, 0) if mixed else h), h

    _, states = K.scan(step, K.zeros((batch, 4)), length=steps)
    with config.override(threads=1):
        results = K.function([], K.gradients(K.mean(states), [b, V, gain, own]))()
    for result, wanted in zip(results, [0.25, 0.25, 1, 0.25 / batch], strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize(("batch", "steps"), [(4096, 10_000), (3, 300_000), (300_000, 3)])
def test_a_kernels_totals(batch, steps):
    rnn_gradients(batch, steps)


def test_the_totals_of_a_step_that_mixes_rows():
    rnn_gradients(30_000, 7, mixed=True)


def test_an_engine_loops_totals(engine):
    with config.override(fusion=False):
        rnn_gradients(3, 7000)
