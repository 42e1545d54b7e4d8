"""`K.scan`: structures, directions, errors, and derivatives of every order."""

import numpy as np
import pytest

from odin import backend as K, config
from tests.helpers import check, normal


def python_scan(fn, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[t] = fn(carry, xs[t])
    return carry, np.stack(ys)


def running_sum(total, x):
    return total + x, total + x


def check_both(program, *inputs, order):
    """`program(scan, xp, *inputs)` must agree in ODIN and as a Python loop over NumPy."""
    check(
        lambda *xs: program(K.scan, K, *xs),
        lambda *xs: program(python_scan, np, *xs),
        *inputs,
        order=order,
    )


def test_results_are_in_input_order(mode):
    xs = K.placeholder((None,))
    both = [K.scan(running_sum, 0.0, xs, reverse=reverse) for reverse in (False, True)]
    results = K.function([xs], both)([1, 2, 3])
    assert [(c.tolist(), ys.tolist()) for c, ys in results] == [(6, [1, 3, 6]), (6, [6, 5, 3])]


def test_carries_inputs_and_outputs_may_be_nested():
    def step(carry, x):
        n, (total,) = carry["n"], carry["total"]
        return {"total": (total + x[0] * x[1]["b"],), "n": n + 1}, [n, {"big": x[0] > 1}, None]

    init, xs = {"n": 0, "total": (0.0,)}, (np.array([1.0, 2.0]), {"b": np.array([10, 20])})
    carry, (counts, flags, nothing) = K.eval(K.scan(step, init, xs))
    assert carry == {"n": 2, "total": (50,)} and carry["n"].dtype == "int64"
    assert (counts.tolist(), flags["big"].tolist(), nothing) == ([0, 1], [False, True], None)


def test_length_stands_in_for_xs_and_may_be_an_input():
    n = K.placeholder((), "int64")
    function = K.function([n], K.scan(lambda y, x: (2 * y, y), 1.0, length=n))
    assert [[y.tolist() for y in function(k)] for k in (3, 0)] == [[8, [1, 2, 4]], [1, []]]
    with pytest.raises(ValueError, match="cannot be negative"):
        function(-1)


def test_a_scan_without_a_carry_is_a_map():
    carry, ys = K.scan(lambda _, x: (None, x * x), None, [1.0, 2.0])
    assert carry is None and ys.eval().tolist() == [1, 4]


def test_carries_that_swap_or_stay_keep_their_values():
    def step(carry, _):
        a, b, c = carry
        return (b, a, c), a + c

    final, ys = K.eval(K.scan(step, (1.0, 2.0, 10.0), length=3))
    assert (final, ys.tolist()) == ((2, 1, 10), [11, 12, 11])


def test_a_carry_widens_to_the_float_that_the_step_gives():
    w = K.variable(1 + 2**-40, "float64")
    final, _ = K.scan(lambda c, _: (c * w, None), K.ones(()), length=1)
    assert final.dtype == "float64" and final.eval() == 1 + 2**-40


def test_noise_made_outside_is_shared_by_the_steps():
    outside = K.random_normal((3,))
    _, ys = K.scan(lambda c, _: (c, (outside, K.random_normal((3,)))), 0.0, length=4)
    shared, fresh = K.eval(ys)
    assert (len(np.unique(shared)), len(np.unique(fresh))) == (3, 12)


def test_noise_in_an_inner_loop_is_new_at_every_step_of_both():
    def inner(carry, _):
        return K.scan(lambda c, _: (c, K.random_uniform(())), carry, length=3)

    assert len(np.unique(K.scan(inner, 0.0, length=4)[1].eval())) == 12


def test_second_derivatives(mode):
    def program(scan, xp, h, xs, U):
        return scan(lambda h, x: (xp.tanh(h @ U + x), h * x), h, xs, reverse=True)

    check_both(program, normal(2, 2), normal(3, 2, 2), normal(2, 2, seed=1), order=2)


@pytest.mark.parametrize("fusion", [True, False])
def test_second_derivatives_of_nested_loops(fusion):
    def program(scan, xp, h, xs, w):
        return scan(lambda h, x: scan(lambda c, y: (xp.sin(c * w + y), c * h), h, x), h, xs)

    with config.override(fusion=fusion):
        check_both(program, normal(2), normal(2, 3, 2), normal(2, seed=1), order=2)


def test_a_step_may_take_gradients():
    target = K.variable(3.0)

    def descend(w, _):
        return w - 0.25 * K.gradients((w - target) ** 2, w), None

    final, _ = K.scan(descend, 1.0, length=2)
    assert K.eval([final, K.gradients(final, target)]) == [2.5, 0.75]


def test_a_step_may_be_a_chain_of_5000_additions():
    def step(h, x):
        for _ in range(5000):
            h = h + x
        return h, None

    xs = K.placeholder((None,))
    final, _ = K.scan(step, 0.0, xs)
    value, gradient = K.function([xs], [final, K.gradients(final, xs)])([1, 2])
    assert (value, gradient.tolist()) == (15000, [5000, 5000])


@pytest.mark.parametrize(
    ("fn", "arguments", "error", "message"),
    [
        (running_sum, {}, ValueError, "needs xs or length"),
        (running_sum, {"xs": 1.0}, ValueError, "needs an axis"),
        (running_sum, {"length": -1}, ValueError, "length cannot be negative"),
        (running_sum, {"xs": np.ones(3), "length": 2}, ValueError, "lengths 2 and 3 differ"),
        (running_sum, {"xs": np.ones((3, 2))}, ValueError, r"shape \(2,\), but it started as \(\)"),
        (lambda c, x: c, {"length": 2}, ValueError, r"must return \(carry, y\), got tensor"),
        (lambda c, x: ((c, c), c), {"length": 2}, ValueError, "structure of its carry"),
        (lambda c, x: (c > 0, c), {"length": 2}, TypeError, "as bool, but it started as float32"),
    ],
)
def test_a_wrong_scan_raises(fn, arguments, error, message):
    with pytest.raises(error, match=message):
        K.scan(fn, 0.0, **arguments)


def test_free_lengths_are_compared_at_the_call():
    a, b = K.placeholder((None,)), K.placeholder((None,))
    final, _ = K.scan(lambda c, x: (c + x[0] * x[1], None), 0.0, (a, b))
    with pytest.raises(ValueError, match="lengths 2 and 3 differ"):
        final.eval({a: np.ones(2), b: np.ones(3)})
