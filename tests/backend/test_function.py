"""`K.function` and `K.eval`: inputs, structures, updates, ownership, noise and settings."""

import threading

import numpy as np
import pytest

from odin import backend as K, config, nnet as N


def aligned(*shape):
    """Ones at a multiple of 64 bytes, which engines use in place rather than copy."""
    size = int(np.prod(shape))
    memory = np.ones(size + 16, "float32")
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)


def test_results_have_the_structure_of_the_outputs():
    x = K.placeholder(())
    result = K.function([x], {"a": (x + 1, [x, 5]), "b": None})(2)
    assert result == {"a": (3, [2, 5]), "b": None}
    assert type(K.function(x, x * 2)(2)) is np.ndarray
    assert K.function([], [])() == [] and K.function([], None)() is None


def test_inputs_go_by_position_or_by_name():
    a, b = K.placeholder((), name="a"), K.placeholder((), name="b")
    function = K.function([a, b], a - b)
    assert function(5, 3) == function(5, b=3) == function(b=3, a=5) == 2
    for args, kwargs in [((5,), {}), ((5, 3, 1), {}), ((), {"b": 3})]:
        with pytest.raises(TypeError, match=r"takes 2 input\(s\) \(input 'a', input 'b'\)"):
            function(*args, **kwargs)
    with pytest.raises(TypeError, match="unexpected or repeated input 'a'"):
        function(5, a=3)


def test_inputs_are_cast_without_loss():
    x, i = K.placeholder((None,), name="x"), K.placeholder((None,), "int32", name="i")
    function = K.function([x, i], [x, i])
    assert [y.dtype for y in function(np.arange(2), [True])] == ["float32", "int32"]
    with pytest.raises(TypeError, match="input 'i' must be int32, but it holds floats"):
        function([1], [1.0])
    for arrays in [([1], [2**31]), ([1e300], [1])]:
        with pytest.raises(ValueError, match="overflow"):
            function(*arrays)
    with pytest.raises(ValueError, match=r"'x' must have shape \(None,\), but got \(1, 1\)"):
        function([[1]], [1])


def test_an_inner_tensor_or_a_variable_may_be_an_input():
    x, w = K.placeholder((None,)), K.variable(2.0)
    inner = K.concatenate([x, x])
    assert K.function([inner, w], K.mean(inner) * w)([1, 2, 3, 6], 10) == 30
    assert w.get_value() == 2


@pytest.mark.parametrize(
    ("inputs", "updates", "error", "message"),
    [
        (lambda x: [], lambda w: None, ValueError, "need <placeholder 'x'.*missing"),
        (lambda x: [x, x], lambda w: None, ValueError, "listed twice"),
        (lambda x: [x, np.ones(2)], lambda w: None, TypeError, "inputs are tensors"),
        (lambda x: [x], lambda w: (w, w + 1), TypeError, "pairs"),
        (lambda x: [x], lambda w: [(w + 1, w)], TypeError, "pairs"),
        (lambda x: [x], lambda w: [(w, w), (w, w)], ValueError, "updated twice"),
        (lambda x: [x], lambda w: {w: w[:1]}, ValueError, r"with a value of shape \(1,\)"),
        (lambda x: [x], lambda w: {w: w / 2}, TypeError, "with float32 values"),
    ],
)
def test_a_wrong_definition_raises(inputs, updates, error, message):
    x, w = K.placeholder((), name="x"), K.variable([1, 2])
    with pytest.raises(error, match=message):
        K.function(inputs(x), x + 1, updates(w))


def test_updates_are_applied_all_at_once_or_not_at_all(mode):
    a, b, i = K.variable([1.0, 2.0]), K.variable([3.0, 4.0]), K.placeholder((None,), "int64")
    total, _ = K.scan(lambda total, i: (total + a[i], None), 0.0, i)
    function = K.function([i], total, [(a, b), (b, a)])
    assert function([0, 1, -1]) == 5
    for bad, error in [([0, 2], IndexError), ([[0]], ValueError)]:
        with pytest.raises(error):
            function(bad)
    assert (a.get_value().tolist(), b.get_value().tolist()) == ([3, 4], [1, 2])


def test_nothing_shares_memory_with_a_result_or_an_input(mode):
    x, steps = K.placeholder((None, 16)), K.placeholder((), "int64")
    w, constant = K.variable(np.ones((2, 16))), K.constant(np.ones((2, 16)))
    final, history = K.scan(lambda h, _: (h + 1, x), x, length=steps)
    doubled = 2 * x
    values = [x, x.T.T, x + 0, K.concatenate([x]), K.sum(x[None], 0), K.cast(x, "float32")]
    values += [final, doubled, doubled, doubled[::-1], w, constant, K.ones((2, 16))]
    variables = [K.variable(np.zeros((2, 16))) for _ in values]
    outputs = [*values, history, K.arange(3)]
    function = K.function([x, steps], outputs, list(zip(variables, values, strict=True)))
    for n in (0, 1, 1):
        given = aligned(2, 16)
        results = function(given, n)
        expected = [1] * 6 + [1 + n, 2, 2, 2, 1, 1, 1]
        assert (given == 1).all() and results[-1].tolist() == [0, 1, 2]
        given[...] = 7
        for result, value in zip(results, [*expected, 1], strict=False):
            assert (result == value).all()
            result[...] = 7
        results[-1][...] = 7
        assert [np.unique(v.get_value()).item() for v in variables] == expected


def test_large_results_outlive_later_calls(mode):
    x = K.placeholder((None, 64, 64))
    function = K.function([x], K.scan(lambda h, x: (h + x, h + x), K.zeros((64, 64)), x)[1])
    views = [function(np.full((8, 64, 64), k))[-1, ::2] for k in range(4)]
    assert [np.unique(view).item() for view in views] == [0, 8, 16, 24]


def test_a_variable_copies_what_it_is_given_and_gives():
    value = np.ones(2, "float32")
    first, second = K.variable(value), K.variable(np.zeros(2))
    second.set_value(value)
    value[:] = first.get_value()[:] = 5
    assert first.get_value().tolist() == second.get_value().tolist() == [1, 1]
    first.set_value(second * 3)
    assert first.get_value().tolist() == [3, 3] and len(first) == 2


def test_a_loop_sees_each_new_value_of_its_weights(mode):
    U = K.variable(np.eye(4))
    final, _ = K.scan(lambda h, _: (h @ U, None), K.ones((1, 4)), length=2)
    function = K.function([], final[0, 0], [(U, 2 * U)])
    assert [function(), function()] == [1, 4]
    U.set_value(3 * np.eye(4))
    assert function() == 9


def test_a_function_keeps_its_settings():
    x = K.placeholder((None,))
    total, _ = K.scan(lambda total, x: (total + x, None), 0.0, x)
    with config.override(fusion=False):
        function = K.function([x], total, backend="tf")
    assert function([1, 2]) == 3
    assert "engine: tensorflow" in function.explain()
    assert "engine loop, because fusion is off" in function.explain()


def test_a_function_keeps_its_seed_until_set_seed():
    def draws(seed):
        with config.override(seed=seed):
            function = K.function([], K.random_normal((3,)))
        return function, function().tolist()

    (_, other), (_, first), (function, again) = draws(6), draws(5), draws(5)
    assert first == again != other
    K.set_seed(6)
    assert function().tolist() == other


def test_a_block_with_a_seed_leaves_the_stream_around_it_alone():
    expected = [K.random_normal(()).eval() for _ in range(2)]
    K.set_seed(0)
    first = K.random_normal(()).eval()
    with config.override(seed=9):
        K.random_normal(()).eval()
    assert [first, K.random_normal(()).eval()] == expected


def noisy_run(seed):
    K.set_seed(seed)
    w = K.variable(N.init.normal((4,)))
    _, in_loop = K.scan(lambda c, _: (c, K.random_uniform((4,))), 0.0, length=2)
    noise = [K.random_normal((4,)), K.random_binomial((4,), 0.5), K.random_categorical(K.zeros(9))]
    function = K.function([], [w, in_loop, *noise])
    return [[y.tolist() for y in function()] for _ in range(2)]


def test_a_seed_gives_the_same_fresh_draws_on_every_engine(mode):
    first, second = noisy_run(0)
    assert first[1] != second[1] and first[2] != second[2]
    with config.override(backend="numpy", fusion=False):
        assert noisy_run(0) == [first, second] != noisy_run(1)


@pytest.mark.parametrize("seed", [-1, 1.5, None, True])
def test_a_bad_seed_raises(seed):
    with pytest.raises(ValueError, match="the seed must be an integer"):
        K.set_seed(seed)


def test_the_training_flag_is_read_while_the_graph_is_built():
    x = K.ones((100,))
    assert not K.is_training()
    with K.training():
        dropped = N.dropout(x, 0.5)
        with K.training(False):
            kept = N.dropout(x, 0.5)
        assert K.is_training() and (kept.eval() == 1).all()
    assert not K.is_training() and (dropped.eval() == 0).any()


def test_the_training_flag_belongs_to_its_thread():
    thread = threading.Thread(target=K.set_training, args=[True])
    thread.start()
    thread.join()
    assert not K.is_training()
    K.set_training(True)
    assert K.is_training()


def test_eval_takes_nests_and_feeds_by_tensor_or_by_name():
    x = K.placeholder((None,), name="x")
    inner = 2 * x
    total = K.sum(inner)
    assert K.eval({"total": total}, {x: [1, 2]}) == K.eval({"total": total}, {"x": [1, 2]})
    assert (total.eval({x: [1, 2]}), total.eval({inner: [1, 2]})) == (6, 3)
    with pytest.raises(ValueError, match="feed names 'y'"):
        total.eval({"y": [1]})
    with pytest.raises(TypeError, match="feed must be a dict"):
        total.eval([1, 2])


def test_a_function_runs_on_one_device():
    cells = [N.DeviceWrapper(N.RNNCell(2), device) for device in ("cpu", "gpu")]
    outputs = [cell(K.ones((1, 2)), K.ones((1, 2)))[0] for cell in cells]
    with pytest.raises(ValueError, match="cpu and gpu:0"):
        K.function([], outputs)
    with pytest.raises(config.ConfigError, match="no GPU"):
        K.function([], outputs[1])


def test_an_integer_input_is_a_size_only_in_the_functions_that_use_it_as_one(engine):
    n = K.placeholder((), "int64")
    before = K.function([n], n + 1)
    zeros = K.function([n], K.zeros((n,)))
    assert before(-3) == K.function([n], n + 1)(-3) == -2
    assert [zeros(size).shape for size in (2, 3)] == [(2,), (3,)]
    with pytest.raises(ValueError, match="used as a size"):
        zeros(-3)
