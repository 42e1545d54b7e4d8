"""`K.custom_gradient`: exact values, the user's gradient, and the same inside loops and files."""

import numpy as np
import pytest

from odin import backend as K, deploy, nnet as N
from tests.helpers import normal


@K.custom_gradient
def spike(v, threshold):
    def backward(dy):
        slope = dy / (1 + abs(v - threshold)) ** 2
        return slope, -K.sum(slope, 0)

    return K.cast(v > threshold, v.dtype), backward


def smooth(v, threshold):
    """The same values and gradients from ordinary ops."""
    soft = N.softsign(v - threshold)
    return K.cast(v > threshold, v.dtype) + (soft - K.stop_gradient(soft))


@K.custom_gradient
def clipped_together(a, b):
    def backward(dy):
        norm = K.sqrt(K.sum(dy["a"] ** 2) + K.sum(dy["b"] ** 2))
        return dy["a"] / norm, dy["b"] / norm

    return {"a": a, "b": b}, backward


def network(fire, x, mask=None):
    W, threshold = K.variable(normal(3, 3), "float64"), K.variable(normal(3) / 4, "float64")
    N.add_role(W, N.roles.WEIGHT), N.add_role(threshold, N.roles.BIAS)

    @N.rnn_decorator(sequences="x", states=["v", "s"])
    def step(x, v, s):
        v = 0.8 * v * (1 - s) + x + s @ W
        return v, fire(v, threshold)

    zeros = K.zeros((3,), "float64")
    _, spikes = step(x, zeros, zeros, repeat_states=True, mask=mask)
    return K.sum(spikes * np.arange(3)), [W, threshold]


def test_a_surrogate_in_a_masked_loop_to_second_order(mode):
    mask = np.tri(4, 6, 2, bool)
    x = K.constant(np.where(mask[..., None], normal(4, 6, 3), np.nan), "float64")
    results = []
    for fire in (spike, smooth):
        loss, weights = network(fire, x, mask)
        first = K.gradients(loss, [x, *weights])
        function = K.function([], [loss, *first, *K.gradients(K.sum(first[1] ** 2), weights)])
        assert ("engine loop" in function.explain()) != mode.fusion
        results.append(function())
    for ours, wanted in zip(*results, strict=True):
        assert np.abs(wanted).max() > 0
        np.testing.assert_allclose(ours, wanted, 1e-10, 1e-12)


@pytest.mark.parametrize(
    ("backward", "linear"),
    [
        (lambda w, dy: K.clip(dy, -0.1, 0.1), False),
        (lambda w, dy: K.where(w > 0, dy, 1), False),
        (lambda w, dy: dy * dy / (1 + abs(dy)), False),
        (lambda w, dy: w, False),
        (lambda w, dy: dy + w, False),
        (lambda w, dy: dy @ dy, False),
        (lambda w, dy: w / dy, False),
        (lambda w, dy: K.cast(K.cast(9 * dy, "int32"), "float64"), False),
        (lambda w, dy: K.concatenate([dy[:1], w[1:]], 0), False),
        (lambda w, dy: w[K.argmax(dy, axis=0)], False),
        (lambda w, dy: K.where(abs(w) < 1, -dy * w / 2, 0), True),
        (lambda w, dy: dy @ w - K.mean(dy, 0) + K.cumsum(dy, 1)[K.argmax(w, axis=0)], True),
    ],
)
def test_on_a_weight_inside_a_step_it_applies_at_each_step(backward, linear):
    binary = K.custom_gradient(lambda w: (K.sign(w), lambda dy: backward(w, dy)))
    W, xs = K.variable(normal(3, 3), "float64"), K.constant(normal(5, 2, 3), "float64")

    def step(h, x):
        return K.tanh(x + h @ binary(W) / 3), None

    looped, h = K.scan(step, xs[0], xs)[0], xs[0]
    for x in xs:
        h, _ = step(h, x)
    function = K.function([], [K.gradients(K.sum(y), W) for y in (looped, h)])
    np.testing.assert_allclose(*function(), 1e-10)
    assert function.explain().count("rows split") == 1 + linear  # so it still leaves the loop


@pytest.mark.parametrize("place", ["step", "inner loop", "gradient in a step", "file"])
def test_a_second_derivative_through_a_loop_refuses_a_rule_that_is_not_linear(place, tmp_path):
    @K.custom_gradient
    def clipped(h):
        return h, lambda dy: K.clip(dy, -0.1, 0.1)

    def run(h, length):
        return K.scan(lambda h, _: (K.tanh(clipped(h * h)), None), h, length=length)[0]

    def slope(h, forward):
        return K.gradients(K.sum(forward(h) ** 2), h)

    def repeated(step, h):
        return K.scan(lambda h, _: (step(h), None), h, length=2)[0]

    h = K.placeholder((3,))
    if place == "inner loop":
        first = slope(h, lambda h: repeated(lambda h: run(h, 20), h))
    elif place == "gradient in a step":
        first = repeated(lambda h: slope(h, lambda h: run(h, 2)), h)
    else:
        first = slope(h, lambda h: run(h, 20))
    if place == "file":
        deploy.export(tmp_path / "model", {"h": h}, {"first": first})
        h, first = deploy.Model(tmp_path / "model").get("h", "first")
    with pytest.raises(NotImplementedError, match="`backward` of clipped is not seen to be linear"):
        K.gradients(K.sum(first), h)


def test_it_trains_further_after_loading(tmp_path):
    x = K.placeholder((None, None, 3), "float64")
    loss, weights = network(spike, x)
    deploy.export(tmp_path / "model", {"x": x}, {"loss": loss})
    model = deploy.Model(tmp_path / "model")
    loaded = N.ComputationGraph(model.get("loss"))
    data = normal(2, 5, 3)
    ours = K.eval(K.gradients(model.get("loss"), loaded.parameters), {model.get("x"): data})
    wanted = K.eval(K.gradients(loss, weights), {x: data})
    for a, b in zip(sorted(ours, key=np.ndim), wanted[::-1], strict=True):
        np.testing.assert_array_equal(a, b)


def test_the_cotangents_of_a_nest_arrive_together(engine):
    a, b = K.variable([1.0]), K.variable([2.0])
    y = clipped_together(a, b)
    both = K.gradients(K.sum(3 * y["a"] + 4 * y["b"]), [a, b])
    one = K.gradients(K.sum(3 * y["a"]), [a, b])
    np.testing.assert_allclose(K.eval([both, one]), [[[0.6], [0.8]], [[1], [0]]], 1e-6)


def test_values_are_exact_and_none_means_no_gradient():
    @K.custom_gradient
    def rounded(x, other, scale=1):
        return K.round(x) + 0 * other, lambda dy: (scale * dy, None)

    x, other = K.variable([1e8, -0.4]), K.variable([1.0, 1.0])
    y = rounded(x, other, scale=2)
    values, dx, do = K.eval([y, *K.gradients(K.sum(y), [x, other])])
    assert (values.tolist(), dx.tolist(), do.tolist()) == ([1e8, 0], [2, 2], [0, 0])
    assert rounded(np.array([1.6]), np.ones(1)).tolist() == [2]


def test_what_it_closes_over_gets_no_silent_zero():
    def scaled_by(w):
        return K.custom_gradient(lambda x: (x * w, lambda dy: dy * w))

    weight, plain, x = K.variable(2.0, role=N.roles.WEIGHT), K.placeholder(()), K.variable(1.0)
    for w in (weight, K.exp(weight)):
        with pytest.raises(TypeError, match="closes over .* Pass it as an argument"):
            scaled_by(w)(x)
    assert K.gradients(scaled_by(K.stop_gradient(weight))(x), x).eval() == 2
    assert K.gradients(scaled_by(plain)(x), x).eval({plain: 3}) == 3
    with pytest.raises(TypeError, match="closes over"):
        K.gradients(scaled_by(plain)(x), plain)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda a, b: a + b, r"must return \(y, backward\)"),
        (lambda a, b: (a + b, lambda dy: dy), "one gradient for each of its 2"),
        (lambda a, b: (a + b, lambda dy: (dy, dy)), r"shape \(2, 3\) for argument 1"),
    ],
)
def test_mistakes_are_named(fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        K.custom_gradient(fn)(K.ones((2, 3)), K.ones((3,)))
