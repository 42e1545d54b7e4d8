"""A masked step adds nothing to any value or gradient, whatever it computes from its padding."""

import numpy as np
import pytest

from odin import backend as K, config, nnet as N
from tests.helpers import normal

MASK = np.array([[1, 0, 1, 0], [0, 1, 1, 1], [0, 0, 0, 0]], bool)
SHAPES = {"W": (3, 3), "b": (3,), "s": (), "table": (5, 3)}


def inner_loop(x, h, p):
    return K.scan(lambda c, _: (K.tanh(c @ p["W"] + K.log(x) * p["s"]), None), h, length=2)[0]


# Each is infinite, NaN or out of range where `x` is zero and `i` is 99.
STEPS = {
    "log": lambda x, i, h, p: K.tanh(K.log(x) @ p["W"] + h @ p["W"] + p["b"]),
    "0/0": lambda x, i, h, p: h * p["s"] + x / K.sum(x, -1, keepdims=True) * p["b"],
    "bias": lambda x, i, h, p: h + K.log(x) * K.exp(p["b"]) + K.sqrt(x * p["s"] ** 2),
    "zero state": lambda x, i, h, p: K.sqrt(h * h * x + x) * p["s"],
    "index": lambda x, i, h, p: K.tanh(h * p["table"][i] / x),
    "nested": lambda x, i, h, p: inner_loop(x, h, p),
}


def results(body, batch, data, mask=None):
    """The final state, then the gradients of a loss for `x` and for the shared weights."""
    p = {name: K.variable(normal(*shape)) for name, shape in SHAPES.items()}

    @N.rnn_decorator(sequences=["x", "i"], states=["h", "y"])
    def step(x, i, h):
        h = body(x, i, h, p)
        return h, h * p["b"] / x

    x, i = K.placeholder((batch, None, 3)), K.placeholder((batch, None), "int64")
    histories = step(x, i, K.zeros((3,)), mask=mask, repeat_states=True)
    loss = K.sum(histories.final[0]) + K.sum(histories[1])
    return K.function([x, i], [histories.final[0], *K.gradients(loss, [x, *p.values()])])(*data)


@pytest.mark.parametrize(("batch", "fusion"), [(None, True), (None, False), (1, True), (1, False)])
@pytest.mark.parametrize("name", STEPS)
def test_padding_changes_nothing(name, batch, fusion):
    mask = MASK[:batch]
    x = np.where(mask[..., None], np.exp(normal(len(mask), 4, 3) / 2), 0)
    i = np.where(mask, np.arange(4), 99)
    with config.override(floatx="float64", fusion=False):
        # Each row alone, with its padding cut out, needs no mask.
        rows = [results(STEPS[name], 1, (x[None, r, m], i[None, r, m])) for r, m in enumerate(mask)]
        with config.override(fusion=fusion):
            final, dx, *shared = results(STEPS[name], batch, (x, i), mask)
    finals, dxs, *parts = zip(*rows, strict=True)
    close = {"rtol": 1e-10, "atol": 1e-12, "equal_nan": False}
    np.testing.assert_allclose(final, np.concatenate(finals), **close)
    np.testing.assert_allclose(dx[mask], np.concatenate(dxs, 1)[0], **close)
    assert (dx[~mask] == 0).all()
    for gradient, part in zip(shared, parts, strict=True):
        np.testing.assert_allclose(gradient, sum(part), **close)


def test_a_bad_index_raises_only_on_a_valid_step(mode):
    table = K.variable([1.0, 2.0])
    step = N.rnn_decorator(lambda i, h: h + table[i], sequences="i", states="h")
    i, mask = K.placeholder((None, None), "int64"), K.placeholder((None, None), "bool")
    (final,) = step(i, 0.0, mask=mask, repeat_states=True).final
    function = K.function([i, mask], [final, K.gradients(K.sum(final), table)])
    assert [y.tolist() for y in function([[1, 7]], [[1, 0]])] == [[2], [0, 1]]
    with pytest.raises(IndexError, match="out of range"):
        function([[1, 7]], [[1, 1]])
