"""Forms that would overflow as they are written keep their values and gradients."""

import numpy as np
import pytest

from odin import backend as K, nnet as N
from tests.helpers import Case, check_all, normal

# A form, its argument, and its value and gradient there.
FORMS = {
    "softmax": (lambda x: -K.log(K.softmax(x))[0], [0, 104], 104, [-1, 1]),
    "index": (lambda x: -K.log(K.softmax(x)[0]), [0, 104], 104, [-1, 1]),
    "take": (lambda x: -K.log(K.take(K.softmax(x), [0]))[0], [0, 104], 104, [-1, 1]),
    "take along": (
        lambda x: -K.log(K.take_along_axis(K.softmax(x[None]), K.constant([[0]])))[0, 0],
        *([0, 104], 104, [-1, 1]),
    ),
    "own softmax": (lambda x: K.log(K.exp(x) / K.sum(K.exp(x)))[0], [0, 104], -104, [1, -1]),
    "1 - sigmoid": (lambda x: K.log(1 - K.sigmoid(x)), 17, -17, -1),
    "1 - indexed": (lambda x: K.log(1 - K.sigmoid(x)[1]), [0, 17], -17, [0, -1]),
    "log1p(-sigmoid)": (lambda x: K.log1p(-K.sigmoid(x)), 17, -17, -1),
    "sigmoid": (lambda x: K.log(K.sigmoid(x)), -200, -200, 1),
    "1 + exp": (lambda x: K.log(1 + K.exp(x)), 200, 200, 1),
    "exp + 1": (lambda x: K.log(K.exp(x) + 1), 200, 200, 1),
    "log1p(exp)": (lambda x: K.log1p(K.exp(x)), 200, 200, 1),
    "sum": (lambda x: K.log(K.sum(K.exp(x))), [0, 200], 200, [0, 1]),
    "mean": (lambda x: K.log(K.mean(K.exp(x))), [200, 200], 200, [0.5, 0.5]),
    "two": (lambda x: K.log(K.exp(x[0]) + K.exp(x[1])), [-400, -200], -200, [0, 1]),
    "own sigmoid": (lambda x: 1 / (1 + K.exp(-x)), -100, 0, 0),
    "exp over": (lambda x: K.exp(x) / (1 + K.exp(x)), 100, 1, 0),
    "swish": (lambda x: x / (1 + K.exp(-x)), -100, 0, 0),
    "log of own": (lambda x: K.log(1 / (1 + K.exp(-x))), -200, -200, 1),
    "1 - own": (lambda x: K.log(1 - 1 / (1 + K.exp(-x))), 200, -200, -1),
}


def assert_right(results):
    for (name, (*_, value, gradient)), (y, g) in zip(FORMS.items(), results, strict=True):
        np.testing.assert_allclose(y, value, 1e-6, 1e-30, err_msg=name)
        np.testing.assert_allclose(g, gradient, 1e-6, 1e-30, err_msg=name)


def arguments():
    return [K.variable(np.array(argument, "float32")) for _, argument, *_ in FORMS.values()]


def applied(xs):
    return [form(x) for (form, *_), x in zip(FORMS.values(), xs, strict=True)]


def test_values_and_gradients(mode):
    xs = arguments()
    ys = applied(xs)
    assert_right(K.eval(list(zip(ys, K.gradients(sum(ys), xs), strict=True))))


def test_inside_a_step(mode):
    xs = arguments()
    _, ys = K.scan(lambda states, _: ([2 * h for h in states], applied(states)), xs, length=1)
    ys = [y[0] for y in ys]
    function = K.function([], list(zip(ys, K.gradients(sum(ys), xs), strict=True)))
    assert ("native kernel" in function.explain()) == mode.fusion
    assert_right(function())


@pytest.mark.parametrize("name", FORMS)
def test_fused_on_arrays(name):
    form, argument, wanted, _ = FORMS[name]
    np.testing.assert_allclose(K.fuse(form)(np.array(argument, "float32")), wanted, 1e-6, 1e-30)


def test_in_the_ordinary_range_each_is_what_was_written():
    """On arrays each op computes by itself, so nothing is rewritten."""
    forms = {name: form for name, form in FORMS.items() if name != "take along"}
    check_all(
        [Case(f, f, [normal(*np.shape(x))], name=n, order=2) for n, (f, x, *_) in forms.items()]
    )


def test_the_value_in_between_can_be_fed_replaced_and_differentiated_for():
    x = K.variable([0.0, np.log(3)])
    p = K.softmax(x)
    loss = -K.log(p)[0]
    by_p, by_x = K.eval(K.gradients(loss, [p, x]))
    np.testing.assert_allclose([by_p, by_x], [[-4, 0], [-0.75, 0.75]], 1e-6)
    assert loss.eval({p: [0.5, 0.5]}) == pytest.approx(np.log(2))
    replaced = N.ComputationGraph(loss).replace({p: K.constant([0.1, 0.9])})
    assert replaced.outputs[0].eval() == pytest.approx(np.log(10))


def test_a_layers_softmax_and_a_masked_step():
    x = K.constant([[[0.0, 104.0], [np.nan, np.nan]]])
    step = N.rnn_decorator(lambda x, h: h - K.log(K.softmax(x))[:, 0], sequences="x", states="h")
    masked = step(x, K.zeros((1,)), mask=[[1, 0]]).final[0][0]
    layered = -K.log(N.Sequence([K.softmax])(x[:, 0]))[0, 0]
    for loss in (masked, layered):
        value, gradient = K.eval([loss, K.gradients(loss, x)])
        assert value == 104 and gradient.tolist() == [[[-1, 1], [0, 0]]]


def test_a_written_out_log_softmax_keeps_the_digits_of_a_likely_class(mode):
    x = K.variable(np.array([[0, 18], [3, 3]], "float32"))
    shifted = x - K.max(x, 1, keepdims=True)
    y = shifted - K.log(K.sum(K.exp(shifted), 1, keepdims=True))
    values, slopes = K.eval([y, K.gradients(K.sum(y[:, 0]), x)])
    np.testing.assert_allclose(values, [[-18, -np.exp(-18)], [-np.log(2)] * 2], 1e-6)
    np.testing.assert_allclose(slopes, [[1, -1], [0.5, -0.5]], 1e-6)
