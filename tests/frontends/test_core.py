"""What the importers share: known values, branches and loops."""

import numpy as np
import pytest

from odin import backend as K, config
from odin.deploy import FormatError
from odin.frontends.core import folding as F
from odin.frontends.core.branches import branch
from odin.frontends.core.lists import TensorList
from odin.frontends.core.loops import StepResult, loop, take
from odin.frontends.core.report import Report
from odin.frontends.core.weights import constant, weight
from odin.graph import sizes, walk
from odin.graph.primitives.indexing import GATHER
from tests.helpers import normal

TRUE = constant(np.array(True))


@pytest.fixture(autouse=True)
def _importing():
    with F.folding(), config.override(fusion=False):
        yield


ARITHMETIC = [
    lambda s: s[::-1] * 2 - 5,
    lambda s: (s - 4) // 3 + (s - 4) % 3,
    lambda s: K.where((s < 3) | K.equal(s, 5), abs(s - 4), K.sign(s - 2)),
    lambda s: K.concatenate([K.prod(s, keepdims=True), K.min(s - 2, keepdims=True)]),
    lambda s: K.cast(K.cast(s - 2, "bool") ^ ~(s <= 1), "int32"),
    lambda s: K.cast(K.ceil(K.cast(s - 4, "float32") / -3), "int64"),
    lambda s: K.cast(1.5 * K.cast(s, "float32") - 3.25, "int32"),
    lambda s: (K.cast(s, "float32") / 2 < 1.5) ^ (K.floor(K.cast(s, "float64") / 3) <= 1),
    lambda s: K.cast(K.sqrt(K.cast(3 * s, "float64")), "int64"),
    lambda s: K.take(K.pad(s, 1), [3, 0, 1]),
]


@pytest.mark.parametrize("compute", ARITHMETIC)
def test_arithmetic_on_free_sizes_is_that_on_numbers(compute):
    x = K.placeholder((None, 7, None))
    found = F.known_sizes(compute(F.shape_of(x)), "it")
    symbols = [next(iter(sizes.symbols(x.dims[i]))) for i in (0, 2)]
    for a, b in np.ndindex(7, 7):
        values = [sizes.evaluate(n, dict(zip(symbols, (a, b), strict=True))) for n in found]
        assert values == compute(K.constant([a, 7, b])).eval().tolist()


def test_a_size_is_not_followed_through_floats_that_round():
    size = K.cast(F.shape_of(K.placeholder((None,))), "float32")
    for rounded in (size * 0.1, size / 3 * 3, size / size, size * np.inf):
        assert F.known(K.cast(rounded, "int64")) is None


def test_a_folded_size_does_not_depend_on_the_other_sizes_of_its_shape():
    x = K.placeholder((None, None))[:, 1:]
    assert F.known(K.equal(F.shape_of(x), -1)).tolist() == [False, False]
    assert walk.free_sizes(F.folded(F.shape_of(x)[0])) == [x.dims[0]]


def test_a_weight_is_known_but_never_folded():
    doubled = 2 * weight("w", np.ones(1, "float32"))
    assert F.known(doubled).tolist() == [2]
    assert F.folded(doubled) is doubled


def test_the_limit_counts_one_value_and_all_that_is_computed():
    with pytest.raises(FormatError, match="67,108,864"):
        F.folded(K.zeros((2**13, 2**13 + 1)))
    with pytest.raises(FormatError, match="67,108,864"):
        F.known(K.sum(K.ones((2**20, 2**20))))


def test_squaring_a_size_again_and_again_stays_quick():
    size = F.shape_of(K.placeholder((None,))) + 1
    for _ in range(50):
        size = F.folded(size * size)
    assert F.known(size) is None


def test_the_side_that_is_not_taken_leaves_no_trace():
    x, i, flag = K.placeholder((3,)), K.placeholder((), "int64"), K.placeholder((), "bool")
    w = weight("w", np.ones(3, "float32"))

    def risky():
        total, _ = K.scan(lambda total, _: (total + K.take(x, i), None), K.zeros(()), length=2)
        endless = K.while_loop(lambda n: K.not_equal(n, 0), lambda n: n - 1, i - 1, 2**40)
        return [K.sqrt(x * w) + total + K.cast(endless, "float32")]

    (y,) = branch(flag, risky, lambda: [2 * x * w])
    run = K.function([x, i, flag], [y, *K.gradients(K.sum(y), [x, w])])
    np.testing.assert_array_equal(run([-1, 0, 4], -9, False), [[-2, 0, 8], [2, 2, 2], [-2, 0, 8]])
    np.testing.assert_array_equal(run([1, 9, 4], 2, True)[0], [9, 11, 10])
    with pytest.raises(IndexError):
        run([1, 9, 4], 3, True)


@pytest.mark.parametrize("backward", [False, True])
def test_a_while_over_a_counter_becomes_a_loop_over_a_sequence(backward):
    xs, w = K.placeholder((2, None, 3)), weight("w", np.full(3, 0.5, "float32"))
    n = F.folded(F.shape_of(xs, "int32")[1])

    def step(_, carried):
        i, n, w, h, kept = carried
        h = h * w + take(xs, n - 1 - i if backward else i, 1)
        return StepResult([i + 1, n, w, h, kept.appended(h)], [], i + 1 < n)

    initial = [constant(np.array(0, "int32")), n, w, K.zeros((2, 3)), TensorList()]
    (count, _, same, _, kept), _ = loop(step, initial, n > 0, None, "loop")
    assert same is w
    assert F.known_sizes(count, "it") == kept.stacked().dims[:1] == xs.dims[1:2]
    assert GATHER not in {x.op for x in walk.with_bodies(walk.toposort(kept.stacks))}
    run = K.function([xs], kept.stacked())
    for length in (0, 1, 4):
        given, h, expected = normal(2, length, 3), 0, np.zeros((length, 2, 3))
        for t in range(length):
            h = expected[t] = h / 2 + given[:, length - 1 - t if backward else t]
        np.testing.assert_allclose(run(given), expected, 1e-5)


def test_a_loop_that_tests_after_its_step_takes_at_least_one():
    xs = K.placeholder((None,))
    n = F.folded(F.shape_of(xs)[0])

    def step(t, carried):
        by_two, doubling = carried
        return StepResult([by_two + 2, doubling * 2], [t], t + 1 <= n - 1)

    run = K.function([xs], loop(step, [constant(np.array(3))] * 2, TRUE, 4, "loop"))
    for length, steps in {0: 1, 1: 1, 3: 3, 9: 4}.items():
        last, (times,) = run(np.zeros(length))
        assert (*last, times.tolist()) == (3 + 2 * steps, 3 * 2**steps, list(range(steps)))


@pytest.mark.parametrize("rate", [1, 2, 3])
@pytest.mark.parametrize("test", [K.less, K.less_equal])
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_loop_takes_the_steps_of_pythons_while(rate, test, dtype):
    xs = K.placeholder((None,))
    n = K.cast(F.shape_of(xs)[0], dtype)

    def step(_, carried):
        (i,) = carried
        return StepResult([i + rate], [i], test(K.cast(i + rate, dtype), n))

    start = constant(np.array(2))
    _, (counts,) = loop(step, [start], test(K.cast(start, dtype), n), None, "loop")
    run = K.function([xs], counts)
    for length in range(9):
        wanted = [i for i in range(2, 20, rate) if test(i, length)]
        assert run(np.zeros(length)).tolist() == wanted


def test_values_may_end_a_loop_that_keeps_nothing():
    x = K.placeholder(())

    def halve(t, carried, keeps=False):
        y, count = carried
        return StepResult([y / 2, count + 1], [y] if keeps else [], y / 2 > 1)

    initial = [x, constant(np.array(0))]
    run = K.function([x], loop(halve, initial, x > 1, None, "halve")[0])
    assert [*run(12), *run(1)] == [0.75, 4, 1, 0]
    with pytest.raises(NotImplementedError, match="keeps something from each step"):
        loop(lambda *given: halve(*given, keeps=True), initial, x > 1, None, "halve")


def test_a_report_lists_each_problem_once_and_prints_no_control_codes():
    report = Report()
    report.raise_if_any("the model")
    for place in "aabcde":
        report.add("One", place)
    report.add("Two\x1b", "f", "a reason")
    with pytest.raises(NotImplementedError) as caught:
        report.raise_if_any("the model")
    assert str(caught.value).splitlines()[1:] == [
        "- One (a, b, c and 2 more): ODIN has no such op",
        "- Two\\x1b (f): a reason",
    ]
