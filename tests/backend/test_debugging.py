"""`check_nan`, `debug_print`, and the lines that errors name."""

import inspect
import pickle
import re

import numpy as np
import pytest

from odin import backend as K, config, deploy, nnet as N
from odin.graph.dtypes import DTYPES
from odin.utils import nest
from tests.graph.primitive_cases import TABLE, cases_of
from tests.helpers import assert_same, normal


@pytest.fixture
def checked():
    with config.override(check_nan=True):
        yield


def failure(inputs, outputs, *arrays, **options):
    with pytest.raises(FloatingPointError) as caught:
        K.function(inputs, outputs, **options)(*arrays)
    return str(caught.value)


def line(function, text):
    """How a message names the line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    number, found = next((n, x) for n, x in enumerate(lines, first) if text in x)
    return f"at {__file__}:{number} (`{found.strip()}`)"


def ones(*shape, at=(), value=1):
    x = np.ones(shape, "float32")
    x[at] = value
    return x


def cell(x, h):
    new = K.sqrt(x)
    return 0.5 * h + new


step = N.rnn_decorator(sequences="x", states="h")(cell)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_step_is_located_forward_and_backward(mode, checked, backwards):
    x, mask, reset = K.placeholder((None, None, 2)), *(K.placeholder((None, None)) for _ in "mr")
    (h,) = step(x, h=K.zeros((2,)), repeat_states=True, mask=mask, reset=reset, backwards=backwards)
    f = K.function([x, mask, reset], [h, K.gradients(K.sum(h), x)])
    flags = ones(3, 5, at=(0, 1), value=0), 1 - ones(3, 5, at=(2, 2), value=0)
    data = ones(3, 5, 2, at=(0, 1), value=np.nan)
    assert all(np.isfinite(y).all() for y in f(data, *flags))

    place = f"in loop 'cell' at time step 3, row 2, index (2, 1), {line(cell, 'sqrt')}."
    for value, what in [
        (-4, "output 0 is not finite: sqrt made NaN from -4 in the forward pass"),
        (0, "output 1 is not finite: the gradient of sqrt made inf in the backward pass"),
    ]:
        data[2, 3, 1] = value
        with pytest.raises(FloatingPointError, match=re.escape(f"{what}, {place}")):
            f(data, *flags)


@pytest.mark.parametrize("length", [4, None])
def test_nested_loops_give_both_times(mode, checked, length):
    def inner(h, _):
        return h - 1, K.sqrt(h)

    def outer(total, x):
        return total + K.sum(K.scan(inner, x, length=K.shape(xs)[0])[1], 0), None

    xs = K.placeholder((length, None, 2))
    total, _ = K.scan(outer, K.zeros_like(xs[0]), xs)
    place = "in loop 'outer' at time step 1, loop 'inner' at time step 3, row 2, index (2, 0), "
    for y, start, what in [(total, 2, "forward"), (K.gradients(K.sum(total), xs), 3, "backward")]:
        message = failure([xs], y, 9 * ones(4, 3, 2, at=(1, 2, 0), value=start / 9))
        assert f"{what} pass, {place}{line(inner, 'sqrt')}" in message


def test_loops_that_stop_early(mode, checked):
    def shrink(x):
        return x - 1 + 0 * K.log(x)

    x = K.placeholder((None,))
    y = K.while_loop(lambda x: x > 0, shrink, x, 1000)
    assert K.function([x], y)([2, 100]).tolist() == [0, 0]
    assert "divide made inf from 1 and 0" in failure([x], 1 / y, [2, 100])
    y = K.while_loop(lambda x: x > -1, shrink, x, 1000)
    assert "in loop 'shrink' at time step 70, row 1," in failure([x], y, [100, 70])


def test_nothing_is_updated(mode, checked):
    x, w, count = K.placeholder((2,)), K.variable([1.0, 2.0], name="w"), K.variable(0)
    message = failure([x], x, [1, 0], updates=[(count, count + 1), (w, w / x)])
    assert re.match("the update of .*'w'.* is not finite: divide made inf from 2 and 0", message)
    assert w.get_value().tolist() == [1, 2] and count.get_value() == 0


def test_it_is_off_by_default_and_a_function_keeps_it():
    x = K.placeholder(())
    before = K.function([x], K.log(x))
    with config.override(check_nan="on"):
        assert np.isnan(before(-1))
        after, declared = K.function([x], K.log(x)), K.signature(x=())(lambda x: K.log(x))
        with pytest.raises(FloatingPointError, match="log made NaN"):
            K.fuse(lambda a: K.log(a))(-np.ones(3))
    for f in (after, declared):
        with pytest.raises(FloatingPointError, match="log made NaN from -1"):
            f(-1)


def test_what_is_discarded_does_not_count(checked):
    x = K.placeholder((None,))
    kept = K.where(x > 0, K.log(x), 0) + K.softmax(K.where(x > 0, x, -np.inf))
    assert np.isfinite(K.function([x], kept)([-1, 0, 2])).all()
    assert "divide made inf" in failure([x], kept + 1 / (x - 2), [-1, 0, 2])
    # Of one op's elements, too, it is the one that arrives.
    assert "from -3 in the forward pass, index (2,)" in failure(
        [x], K.sum(K.log(x)[1:]), [-1, 1, -3]
    )
    square = K.reshape(K.log(x), (2, 2)) @ np.ones((2, 2))
    assert "from -3 in" in failure([x], square[1], [-1, 1, -3, 1])
    assert "the gradient of log made NaN" in failure([x], K.gradients(K.sum(kept), x), [0, 2])


def test_a_reset_discards_a_state(checked):
    x = K.placeholder((None, None, 1))
    h = step(x, h=K.zeros((1,)), repeat_states=True, reset=[[0, 0, 1, 0]]).final
    assert "from -2 in the forward pass, in loop 'cell' at time step 3" in failure(
        [x], h, [[[-1], [1], [1], [-2]]]
    )


def test_inputs_variables_and_constants_are_named(checked):
    x, w = K.placeholder((None, 2), name="x"), K.variable([1, np.inf], name="w")
    message = failure([x], K.tanh(x), ones(3, 2, at=(2, 1), value=np.nan))
    assert message == "output 0 is not finite: input 'x' holds NaN at index (2, 1)."
    assert "<variable 'w' float32 (2,)> holds inf at index (1,)" in failure([x], x + w, ones(1, 2))
    assert "a constant holds -inf" in failure([x], K.where(x > 1, x, -np.inf), ones(1, 2))
    inner = 2 * x
    assert "input 0 holds inf" in failure([inner], inner + 1, np.inf * ones(1, 2))


def test_a_nan_is_followed_back_to_its_infinity(checked):
    x = K.placeholder(())
    large = K.exp(x)
    message = failure([x], large - large, 100)
    assert re.search("exp made inf from 100 .*; then subtract made NaN from inf and inf", message)


def test_the_replay_has_the_stable_forms_and_the_noise_of_the_call(checked):
    x = K.placeholder((2,))
    assert "divide made" in failure([x], K.log(K.softmax(x)) + 1 / x, [0, 200])
    unused, noise = K.random_normal((3,)), K.random_normal((50,))
    K.set_seed(1)
    drawn = K.function([], [unused, noise])()[1]
    K.set_seed(1)
    first = np.flatnonzero(drawn < 0)[0]
    message = failure([], [unused, K.sqrt(noise)])
    assert f"from {drawn[first]:.6g} in the forward pass, index ({first},)" in message


def test_a_custom_gradient_names_its_own_line(checked):
    @K.custom_gradient
    def spike(x):
        def backward(dy):
            return dy / x

        return K.cast(x > 0, x.dtype), backward

    xs = K.placeholder((None, 2))
    total, _ = K.scan(lambda h, x: (h + spike(x), None), K.zeros((2,)), xs)
    message = failure([xs], K.gradients(K.sum(total), xs), ones(3, 2, at=(1, 1), value=0))
    assert "the gradient of spike made inf in the backward pass" in message
    assert "time step 1" in message and line(spike, "dy / x") in message


def test_a_sum_over_the_steps_can_be_what_overflows(checked):
    w, xs = K.variable([0.0]), K.placeholder((None, 1))
    total, _ = K.scan(lambda h, x: (h + w * x, None), K.zeros((1,)), xs)
    message = failure([xs], K.gradients(K.sum(total), w), 2e38 * ones(3, 1))
    assert "the gradient of multiply made inf in the backward pass" in message


def test_a_layer_is_named(checked):
    x = K.placeholder((None, 2))
    y = (layer := N.Dense(1))(x)
    layer.set_weights([[[2], [2]], [0]])
    assert re.search(
        r"matmul made inf .* in Dense.call, at .*N.Dense", failure([x], y, [[3e38] * 2])
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_interpreter_agrees_with_the_engine_on_every_primitive(dtype):
    cases = [c for name, row in TABLE.items() if dtype in row[0] for c in cases_of(name, dtype)]
    for case in cases:
        xs = [K.placeholder(x.shape, x.dtype) for x in case.inputs]
        ys = nest.flatten(case.op(*xs))
        with config.override(fusion=False):
            wanted = K.function(xs, ys)(*case.inputs)
            printed = K.function(xs, [K.debug_print("y", y) for y in ys])(*case.inputs)
        for a, b in zip(printed, wanted, strict=True):
            assert_same(a, b, 1e-6)
        if not all(np.isfinite(y).all() for y in wanted):
            with config.override(fusion=False, check_nan=True):
                assert re.search(" (made|holds) ", failure(xs, ys, *case.inputs)), case.name


def test_debug_print_shows_each_step_once_and_changes_no_result(mode, capsys):
    def run(show):
        @N.rnn_decorator(sequences="x", states="h")
        def cell(x, h):
            return K.tanh(show("h", h) @ w + x)

        x, w = K.placeholder((None, None, 2)), K.variable(normal(2, 2))
        flags = {"mask": [[1, 1, 0], [1, 1, 1]], "reset": [[0, 0, 0], [0, 0, 1]]}
        (h,) = cell(x, h=K.zeros((2,)), repeat_states=True, **flags)
        f = K.function([x], h, updates=[(w, w - K.gradients(K.sum(h * h), w))])
        return f, [f(normal(2, 3, 2)), f(normal(2, 3, 2)), w.get_value()]

    f, results = run(K.debug_print)
    text = capsys.readouterr().out
    assert re.findall(r"h in loop 'cell' at time step (\d):", text) == [*"012"] * 2
    assert f"time step 1:\n{results[0][:, 0]}\n" in text
    assert "loop 'cell': interpreted slowly, because of debug_print" in f.explain()
    for actual, expected in zip(results, run(lambda _, x: x)[1], strict=True):
        assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize("length", [2, None])
def test_an_inner_loop_prints_once_and_a_backward_prints_too(capsys, length):
    @K.custom_gradient
    def watched(x):
        return x, lambda dy: K.debug_print("dh", dy)

    def inner(h, _):
        return K.debug_print("h", h * h), None

    def outer(h, _):
        return K.scan(inner, watched(h), length=length or n)[0], None

    x, n = K.placeholder(()), K.placeholder((), "int64")
    y, _ = K.scan(outer, x, length=n)
    assert K.function([x, n], [y, K.gradients(y, x)])(1, 2) == [1, 16]
    assert capsys.readouterr().out.splitlines() == [
        *(
            f"h in loop 'outer' at time step {t}, loop 'inner' at time step {s}: 1.0"
            for t in (0, 1)
            for s in (0, 1)
        ),
        "dh in loop 'outer' at time step 1: 4.0",
        "dh in loop 'outer' at time step 0: 16.0",
    ]
    assert "debug_print" not in K.function([x], watched(x)).explain()


def test_only_the_steps_that_are_taken_print_and_recomputing_adds_none(capsys):
    def double(x):
        return K.debug_print("x", 2 * x)

    x = K.placeholder(())
    stopped = K.while_loop(lambda x: x < 8, double, x, 1000)
    whole, _ = K.scan(lambda h, _: (K.sin(double(h)), None), x, length=3, recompute=2)
    for y in (stopped, whole):
        K.function([x], [y, K.gradients(y, x)])(1)
        assert re.findall(r"time step (\d+):", capsys.readouterr().out) == [*"012"]


def test_a_print_does_not_hide_a_stable_form(capsys):
    x = K.placeholder((2,))
    y = -K.log(K.debug_print("p", K.softmax(x)))[0]
    value, gradient = K.function([x], [y, K.gradients(y, x)])([0, 200])
    assert value == 200 and gradient.tolist() == [-1, 1]
    assert capsys.readouterr().out == "p: [0. 1.]\n"


def test_debug_print_on_arrays_and_its_errors(capsys):
    assert K.debug_print("a", np.arange(3)).tolist() == [0, 1, 2]
    assert capsys.readouterr().out == "a: [0 1 2]\n"
    i = K.placeholder((), "int64")
    with pytest.raises(TypeError, match="a label and then a value"):
        K.debug_print(i, "i")
    with pytest.raises(IndexError, match="out of range"):
        K.function([i], K.arange(3)[K.debug_print("i", i)])(7)
    assert capsys.readouterr().out == "i: 7\n"


def test_a_print_is_exported_and_no_line_is_saved(tmp_path, capsys):
    x = K.placeholder((None, 2), name="x")
    y = K.debug_print("twice", 2 * x)
    deploy.export(tmp_path / "model", {"x": x}, {"y": y})
    deploy.Model(tmp_path / "model")(x=ones(1, 2))
    assert capsys.readouterr().out == "twice: [[2. 2.]]\n"
    for saved in (pickle.dumps(y), (tmp_path / "model").read_bytes()):
        assert b"test_debugging" not in saved and b"origins" not in saved


def test_a_shape_error_at_the_call_names_the_step_and_the_line():
    def mix(x, h):
        return h + x @ w

    x, w = K.placeholder((None, None, None)), K.placeholder((None, 3))
    recurrent = N.rnn_decorator(sequences="x", states="h")(mix)
    (h,) = recurrent(x, h=K.zeros((3,)), repeat_states=True, mask=K.ones(K.shape(x)[:2]))
    for y in (h, K.gradients(K.sum(h), w)):
        with pytest.raises(ValueError, match="4 columns, but the second has 5 rows") as caught:
            K.function([x, w], y)(ones(2, 6, 4), ones(5, 3))
        assert f"It was written in step 'mix', {line(mix, '@')}." in str(caught.value)
    with pytest.raises(ValueError, match=r"It was written at .*K.function\(\[w, v"):
        K.function([w, v := K.placeholder((None, 3))], w + v)(ones(2, 3), ones(4, 3))
