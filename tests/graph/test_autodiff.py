"""`K.gradients`: structures, what does and does not get a gradient, and errors."""

import numpy as np
import pytest

from odin import backend as K
from tests.helpers import check, normal


def test_the_result_has_the_structure_of_wrt():
    a, b = K.variable(2.0), K.variable([3.0, 4.0])
    loss = K.sum(a * b)
    assert K.gradients(loss, a).eval() == 7
    assert type(K.gradients(loss, [a])) is list and K.gradients(loss, []) == []
    named = K.eval(K.gradients(loss, {"a": a, "b": (b, b)}))
    assert named["a"] == 7 and [g.tolist() for g in named["b"]] == [[2, 2], [2, 2]]


def test_gradients_differentiate_again(engine):
    x = K.placeholder(())
    orders = [x**4]
    for _ in range(5):
        orders.append(K.gradients(orders[-1], x))
    assert K.function([x], orders)(2) == [16, 32, 48, 48, 24, 0]


def test_an_inner_tensor_has_a_gradient_and_passes_it_on():
    x = K.variable(3.0)
    y = 2 * x
    assert K.eval(K.gradients(y * y + x, [y, x])) == [12, 25]


def test_what_does_not_affect_the_loss_gets_zeros():
    x, unused = K.placeholder((None,)), K.variable(np.ones((2, 3)), "float64")
    loss = K.sum(K.stop_gradient(x) + K.cast(K.cast(x, "int32"), "float32") + (x > 0))
    dx, du = K.eval(K.gradients(loss, [x, unused]), {x: [1.5, 2.5]})
    assert dx.tolist() == [0, 0]
    np.testing.assert_array_equal(du, np.zeros((2, 3)), strict=True)


def test_a_gradient_has_the_dtype_of_its_tensor():
    a, b = K.variable(2.0, "float32"), K.variable(3.0, "float64")
    gradients = K.eval(K.gradients(a * b, [a, b]))
    assert [(g.item(), g.dtype) for g in gradients] == [(3, "float32"), (2, "float64")]


@pytest.mark.parametrize(
    "cuts",
    [
        [(0, 2), (2, 6)],
        [(0, 2), (2, 6), (0, 2), (2, 6)],
        [(0, 3), (2, 6)],
        [(0, 2), (3, 6)],
        [(0, 0), (0, 4), (4, 4), (4, 6), (0, 6)],
    ],
)
@pytest.mark.parametrize("free", [True, False])
def test_slices_that_tile_overlap_or_leave_gaps(cuts, free):
    def slices(x):
        return [x[:, a:b] ** 2 for a, b in cuts] + [x[:1] * 2, x[1:] * 3]

    check(slices, slices, normal(2, 6), order=2, free=free)


def test_a_chain_of_5000_additions():
    x = y = K.placeholder(())
    for _ in range(5000):
        y = y + x
    assert K.function([x], [y, K.gradients(y, x)])(2) == [10002, 5001]


def test_a_gradient_alone_still_checks_the_sizes_of_its_loss():
    a, b = K.placeholder((None,)), K.placeholder((None,))
    function = K.function([a, b], K.gradients(K.sum(a + b), a))
    with pytest.raises(ValueError, match="2 and 3"):
        function(np.ones(2), np.ones(3))


def test_a_gradient_sees_the_draw_of_its_forward_pass(engine):
    w = K.variable(np.ones(5))
    y = w * K.random_normal((5,))
    np.testing.assert_array_equal(*K.eval([y, K.gradients(K.sum(y), w)]))


def test_bad_losses_and_targets_raise():
    w = K.variable([1.0, 2.0])
    with pytest.raises(ValueError, match=r"shape is \(2,\). Reduce it"):
        K.gradients(w, w)
    with pytest.raises(TypeError, match="the loss must be a float tensor"):
        K.gradients(K.argmax(w), w)
    for target in (K.variable(1), np.ones(2)):
        with pytest.raises(TypeError, match="only for float tensors"):
            K.gradients(K.sum(w), target)


def test_a_value_of_a_step_has_no_gradient_outside_it():
    leaked = []

    def step(h, _):
        leaked.append(2 * h)
        return leaked[-1], None

    final, _ = K.scan(step, 1.0, length=2)
    with pytest.raises(ValueError, match="computed inside a step"):
        K.gradients(final, leaked[0])
