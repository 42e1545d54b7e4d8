"""Work on large arrays that the NumPy engine takes row by row, against plain NumPy."""

import numpy as np
import pytest

from odin import backend as K, config, nnet as N
from odin.backend import partition
from odin.graph.passes import rowwise
from odin.native.cpu import runtime
from tests.graph.loops import scans
from tests.graph.loops.test_generated import COUNT, generated
from tests.helpers import normal


@pytest.fixture
def loops(monkeypatch):
    """The loops that have been made."""
    made = []

    def as_loop(*arguments):
        made.append(rowwise.as_loop(*arguments))
        return made[-1]

    monkeypatch.setattr(partition, "as_loop", as_loop)
    return made


def assert_as_unfused(inputs, outputs, *arrays):
    with config.override(threads=3):
        results = K.function(inputs, outputs)(*arrays)
    with config.override(fusion=False):
        expected = K.function(inputs, outputs)(*arrays)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-10, atol=1e-12)


def test_softmax_with_its_loss_and_gradient(loops):
    logits, labels = K.placeholder((None, None, 2100), "float64"), K.placeholder((None, None), int)
    x, y = normal(7, 9, 2100), np.arange(63).reshape(7, 9) * 31
    x[..., 1::31] = -np.inf
    loss = N.losses.cross_entropy(logits, labels, mask=np.tri(7, 9))
    assert_as_unfused([logits, labels], [loss, K.gradients(loss, logits)], x, y)
    assert len(loops) == 1


@pytest.mark.without_kernels
def test_it_needs_no_compiler(loops, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    x = K.placeholder((None, 300), "float64")
    y = K.softmax(x)
    assert_as_unfused([x], [y, K.sum(y, axis=0)], normal(500, 300))
    assert loops


@pytest.mark.parametrize("side", [32, 33])
def test_normalisation_activation_and_pooling(loops, side):
    x = K.placeholder((None, side, side, 19), "float64")
    with K.training(), config.override(floatx="float64"):
        y = N.Sequence([N.BatchNorm(), K.relu, N.Pool(2)])(x)
    gradients = K.gradients(K.sum(K.sin(y)), [x, *N.ComputationGraph(y).parameters])
    assert_as_unfused([x], [y, *gradients], np.round(normal(7, side, side, 19), 1))  # with ties
    assert loops


def test_generated_graphs(loops, monkeypatch):
    for name in ("_LEAST_BY_ROWS", "_LEAST_ROWS"):
        monkeypatch.setattr(partition, name, 2)
    monkeypatch.setattr(rowwise, "_LONG_ROW", 3)
    monkeypatch.setattr(runtime, "_WORK_PER_TASK", 1)

    @generated(COUNT, scans.any_scan)
    def check(case):
        element, others, ops, gives_values, seed = case
        rng, weights = np.random.default_rng(seed), []

        def weight(*shape):
            weights.append(K.variable(rng.normal(0, 0.5, shape), "float64"))
            return weights[-1]

        values = [weight(*shape) for shape in (*others, (5, *element[:2]))]
        for name, i, j, axis, size in ops:
            a, b = values[-1 - i % 2 % len(values)], values[j % len(values)]
            values.append(scans.apply(name, a, b, axis, size, weight))
        gradients = K.gradients(sum(K.mean(K.sin(y)) for y in values[-2:]), weights)
        assert_as_unfused([], values[-2:] * gives_values + gradients)

    check()
    assert len(loops) > COUNT / 2
