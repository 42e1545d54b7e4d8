"""Large states run head by head, and their sweeps keep sums in registers."""

import tracemalloc

import numpy as np
import pytest

from odin import backend as K, config, nnet as N
from odin.backend.compile.lowering import lower
from odin.backend.compile.passes import Target


def memory(heads, keys, values, shared, dtype="float64"):
    """Inputs, and a masked memory's outputs and gradients. The heads may share `q` and `k`."""
    own = (1 if shared else heads, keys)
    q, k = (K.placeholder((None, None, *own), dtype) for _ in range(2))
    v, mask = K.placeholder((None, None, heads, values), dtype), K.placeholder((None, None), "bool")
    shape = (heads, keys, values if shared else 1)
    decay = K.variable(np.linspace(0.5, 1, np.prod(shape), dtype=dtype).reshape(shape))
    gain = K.variable(np.asarray(0.7, dtype))

    @N.rnn_decorator(sequences=["q", "k", "v"], states=["S", "y"])
    def step(q, k, v, S):
        S = decay * S + gain * k[..., None] * v[:, :, None]
        return S, K.sum(q[..., None] * S, 2)

    histories = step(q, k, v, K.zeros((K.shape(v)[0], heads, keys, values), dtype), mask=mask)
    ys, last = histories[1], histories.final[0]
    loss = K.sum(K.sin(ys)) + K.sum(last**2)
    return [q, k, v, mask], [ys, *K.gradients(loss, [q, k, v, decay, gain])]


def arrays(inputs, length, batch):
    rng = np.random.default_rng(0)
    mask = rng.random((batch, length)) < 0.8
    values = [rng.standard_normal((batch, length, *x.shape[2:])) / 4 for x in inputs[:-1]]
    padded = (np.where(mask[..., None, None], x, np.nan).astype(inputs[0].dtype) for x in values)
    return [*padded, mask]


@pytest.mark.parametrize(
    ("heads", "keys", "values", "shared", "pieces"),
    [(3, 40, 48, False, 3), (6, 33, 17, True, 2), (1, 48, 80, False, 2)],
)
def test_heads_run_by_themselves_and_agree(heads, keys, values, shared, pieces):
    inputs, outputs = memory(heads, keys, values, shared)
    kernels = lower(outputs, Target(no_kernels=None)).kernels.values()
    assert [x._body.heads_a_row for x in kernels] == [pieces, pieces]
    with config.override(fusion=False):
        plain = K.function(inputs, outputs, backend="numpy")
    with config.override(threads=3):
        native = K.function(inputs, outputs, backend="numpy")
    for length, batch in (0, 2), (37, 1), (64, 2):
        data = arrays(inputs, length, batch)
        for ours, expected in zip(native(*data), plain(*data), strict=True):
            np.testing.assert_allclose(ours, expected, 1e-9, 1e-11, equal_nan=False)


def test_a_gradient_for_the_query_keeps_few_states():
    inputs, outputs = memory(2, 64, 64, shared=False, dtype="float32")
    function, data = K.function(inputs, outputs, backend="numpy"), arrays(inputs, 512, 1)
    tracemalloc.start()
    function(*data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 512 * 2 * 64 * 64 * 4 / 3


def test_one_product_for_all_inputs_keeps_the_heads_apart():
    rng = np.random.default_rng(0)
    W, b = (K.variable(rng.standard_normal(shape) / 4, "float64") for shape in [(5, 291), (291,)])
    x = K.placeholder((None, None, 5), "float64")

    def step(S, x):
        z = x @ W + b
        q, k, v = (K.reshape(z[:, i : i + 96], (-1, 3, 32)) for i in (0, 96, 192))
        S = K.sigmoid(z[:, 288:, None, None]) * S + k[..., None] * v[:, :, None]
        return S, K.sum(q[..., None] * S, 2)

    _, ys = K.scan(step, K.zeros((K.shape(x)[1], 3, 32, 32), "float64"), x)
    outputs = K.gradients(K.sum(K.sin(ys)), [x, W, b])
    kernels = lower(outputs, Target(no_kernels=None)).kernels.values()
    assert [kernel._body.heads_a_row for kernel in kernels] == [3, 3]
    data = rng.standard_normal((37, 2, 5))
    with config.override(fusion=False):
        expected = K.function([x], outputs, backend="numpy")(data)
    for ours, plain in zip(K.function([x], outputs, backend="numpy")(data), expected, strict=True):
        np.testing.assert_allclose(ours, plain, 1e-9, 1e-11)
