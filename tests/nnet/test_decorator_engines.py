"""Small loops with known values, on every engine, as kernels and as the engine's own loops."""

import numpy as np

from odin import backend as K, nnet as N, training as T
from odin.backend.engines.base import Translator
from odin.native.cpu import compiler
from tests.helpers import normal
from tests.nnet.steps import accumulate, lists, row, run

FROM_ZERO = {"h": 0.0, "repeat_states": True}


def with_final(histories):
    return [*histories, *histories.final]


def test_a_custom_cell_trains(mode):
    W = K.variable(N.init.glorot_uniform((8, 32)), name="W", role=N.roles.WEIGHT)
    U = K.variable(N.init.orthogonal((32, 32)), name="U", role=N.roles.WEIGHT)

    @N.rnn_decorator(sequences="x", states="h")
    def step(x, h):
        return K.tanh(x @ W + h @ U)

    x = K.placeholder((None, None, 8), name="x")
    (h,) = step(x, h=K.zeros((32,)), repeat_states=True)
    loss = K.mean((h[:, -1] - 1) ** 2)
    train = K.function([x], loss, updates=T.Adam(1e-2).updates(loss))
    state = np.zeros(32)
    for _ in range(10):
        state = np.tanh(np.ones(8) @ W.get_value() + state @ U.get_value())
    losses = [train(np.ones((4, 10, 8))) for _ in range(20)]
    assert h.shape == (None, None, 32)
    np.testing.assert_allclose(losses[0], np.mean((state - 1) ** 2), rtol=1e-5)
    assert losses[-1] < losses[0] / 10
    assert mode.backend in train.explain()
    assert train.explain().count("native kernel" if mode.fusion else "engine loop") == 2


def test_both_directions(mode):
    def build(x):
        return [with_final(accumulate(x, backwards=back, **FROM_ZERO)) for back in (False, True)]

    assert lists(run(build, row(1, 2, 3))) == [[[[1, 3, 6]], [6]], [[[6, 5, 3]], [6]]]


def test_backwards_over_padding(mode):
    def build(x, mask):
        return with_final(accumulate(x, mask=mask, backwards=True, **FROM_ZERO))

    assert lists(run(build, row(1, 2, 3, 9, 9), row(1, 1, 1, 0, 0))) == [[[6, 5, 3, 0, 0]], [6]]


def test_a_masked_step_keeps_the_state(mode):
    x, mask = K.placeholder((None, None)), K.placeholder((None, None))
    h = K.placeholder((None,))
    function = K.function([x, mask, h], with_final(accumulate(x, h, mask=mask)))
    assert function([[1, 2, 3]], [[1, 0, 1]], [0])[0].tolist() == [[1, 1, 4]]
    assert function(np.ones((2, 3)), [[1, 1, 1], [0, 0, 0]], [0, 7])[1].tolist() == [3, 7]


def test_a_masked_step_gives_zero_for_outputs(mode):
    @N.rnn_decorator(sequences="x", states=["count", "y"])
    def step(x, count):
        return count + 1, 10 * x

    def build(x, mask):
        histories = step(x, count=0, mask=mask, repeat_states=True)
        return [histories[1], histories.final[0]]

    assert lists(run(build, row(1, 2, 3), row(1, 1, 0))) == [[[10, 20, 0]], [2]]


def test_nan_in_the_padding_reaches_no_gradient(mode):
    w = K.variable(2.0)
    step = N.rnn_decorator(lambda x, h: w * h + x, sequences="x", states="h")

    def build(x, mask):
        (final,) = step(x, mask=mask, **FROM_ZERO).final
        return [final, *K.gradients(K.sum(final), [w, x])]

    results = run(build, row(1, 2, np.nan, np.nan), row(1, 1, 0, 0))
    assert lists(results) == [[4], 1, [[2, 1, 0, 0]]]


def test_no_state_crosses_a_reset(mode):
    def build(x, reset):
        ahead, back = (accumulate(x, reset=reset, backwards=b, **FROM_ZERO) for b in (False, True))
        return [ahead[0], K.gradients(K.sum(ahead.final[0]), x), back[0]]

    results = run(build, row(1, 2, 3, 4), row(0, 0, 1, 0))
    assert lists(results) == [[[1, 3, 3, 7]], [[0, 0, 1, 1]], [[3, 2, 7, 4]]]


def test_a_loop_continues_from_a_final_state(mode):
    def build(a, b):
        first = accumulate(a, **FROM_ZERO)
        return [*first, *accumulate(b, h=first.final[0])]

    assert lists(run(build, row(1, 2), row(3, 4))) == [[[1, 3]], [[6, 10]]]


def test_a_loop_without_a_sequence(mode):
    double = N.rnn_decorator(lambda y: 2 * y, states="y")
    (y,) = double(y=1.0, n_steps=4, batch_size=1, repeat_states=True)
    assert y.eval().tolist() == [[2, 4, 8, 16]]


def test_a_dict_state_keeps_its_structure_and_dtypes(mode):
    @N.rnn_decorator(sequences="x", states="state")
    def step(x, state):
        return {"count": state["count"] + 1, "matrix": state["matrix"] + x[:, None, None]}

    def build(x, mask):
        start = {"matrix": K.zeros((1, 2, 2)), "count": K.zeros((), "int32")}
        return step(x, start, mask=mask, repeat_states=True).final[0]

    final = run(build, np.ones((2, 3), "float32"), np.array([[1, 1, 1], [1, 0, 0]]))
    assert lists(final) == {"matrix": [[[3, 3]] * 2, [[1, 1]] * 2], "count": [3, 1]}
    assert (final["matrix"].dtype, final["count"].dtype) == ("float32", "int32")


def test_scalars_and_masks_do_not_widen_a_state(mode):
    step = N.rnn_decorator(lambda x, h: h + x * np.float64(0.5), sequences="x", states="h")
    (h,) = run(lambda x, m: step(x, mask=m, **FROM_ZERO), row(1, 2, 3), row(1, 1, 1, dtype="int64"))
    np.testing.assert_array_equal(h, row(0.5, 1.5, 3), strict=True)


def test_zero_steps(mode):
    def build(x, h):
        histories = accumulate(x, h)
        return [*with_final(histories), *K.gradients(K.sum(histories.final[0]), [x, h])]

    history, final, dx, dh = run(build, np.zeros((2, 0), "float32"), np.float32([5, 7]))
    assert history.shape == dx.shape == (2, 0)
    assert lists([final, dh]) == [[5, 7], [1, 1]]


def test_only_the_recurrent_product_stays_in_the_loop(mode):
    W, U, V = (normal(*shape, dtype="float32") / 5 for shape in [(3, 24), (24, 24), (24, 5)])

    @N.rnn_decorator(sequences="x", states=["h", "y"])
    def step(x, h):
        h = K.tanh(x @ W + h @ U)
        return h, K.softmax(h @ V)

    x, data = K.placeholder((None, None, 3)), normal(2, 6, 3)
    function = K.function([x], step(x, h=K.zeros((24,)), repeat_states=True)[1])
    assert "; 1 product per step" in function.explain()
    h = np.zeros((2, 24))
    for t, y in enumerate(function(data).swapaxes(0, 1)):
        h = np.tanh(data[:, t] @ W + h @ U)
        np.testing.assert_allclose(y, np.exp(h @ V) / np.exp(h @ V).sum(1)[:, None], atol=1e-5)


def test_one_build_and_one_trace_serve_every_length(mode, monkeypatch):
    x = K.placeholder((None, None))
    function = K.function([x], accumulate(x, **FROM_ZERO)[0])
    function(np.ones((2, 1)))
    assert ("native kernel" in function.explain()) == mode.fusion
    monkeypatch.setattr(compiler, "find_compiler", None)  # every build starts there
    lengths = range(1, 101)
    if mode.backend == "jax" and not mode.fusion:
        lengths = (1, 2, 100)  # XLA compiles for each shape
    elif mode.backend != "jax":
        monkeypatch.setattr(Translator, "outputs", None)
    for length in lengths:
        assert function(np.ones((2, length))).tolist() == [list(range(1, length + 1))] * 2


def test_dropout_in_a_step_is_new_at_each_step_and_call(mode):
    step = N.rnn_decorator(lambda x, h: h + N.dropout(x, 0.5), sequences="x", states="h")
    x = K.placeholder((None, None, 64))
    with K.training():
        histories = step(x, h=K.zeros((64,)), repeat_states=True)
    function = K.function([x], [histories[0], K.gradients(K.sum(histories.final[0]), x)])
    (h, gradient), (again, _) = (function(np.ones((1, 5, 64))) for _ in range(2))
    masks = np.diff(h, axis=1, prepend=0)
    assert set(masks.flat) == {0, 2}
    assert len(np.unique(masks[0], axis=0)) == 5
    np.testing.assert_array_equal(gradient, masks)
    assert (h != again).any()
