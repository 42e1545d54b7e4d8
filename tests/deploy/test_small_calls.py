"""A stream runs a small model in one native call."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from odin import backend as K, config, deploy, nnet as N
from odin.backend import small_calls
from odin.native.cpu import runtime
from tests.deploy.c.building import exported, layer_model
from tests.helpers import assert_same, normal


def python_calls(function, **arrays):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(**arrays)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def reference(tensors, feed):
    with config.override(fusion=False):
        return K.eval(tensors, feed)


def test_chunks_of_any_size_take_one_build_and_few_python_calls(monkeypatch):
    parts = [N.Conv(16, 64, 8, "causal"), N.Conv(16, 3, 2, "causal", activation="relu"), N.GRU(16)]
    layer, x = N.Sequence([*parts, N.Dense(1)]), K.placeholder((None, None, 1))
    data = normal(3, 160, 1, dtype="float32")
    expected, model = reference(layer(x), {x: data}), layer_model(layer, x.shape)
    built, build = set(), runtime.build
    monkeypatch.setattr(runtime, "build", lambda *a: built.add(tuple(a[0])) or build(*a))
    stream, chunks = model.stream(), np.split(data, [16, 48, 96, 112], axis=1)
    assert_same(np.concatenate([stream(x=chunk)["y"] for chunk in chunks], 1), expected, 1e-5)
    assert len(built) == 1
    assert python_calls(stream, x=chunks[0]) < 50

    def own_stream(row):
        stream = model.stream()
        return np.concatenate([stream(x=x)["y"] for x in np.split(data[[row]], 10, 1)], 1)

    with ThreadPoolExecutor(3) as pool:
        assert_same(np.concatenate(list(pool.map(own_stream, range(3)))), expected, 1e-5)


@pytest.fixture
def lookup():
    """A model with a check, packed weights, weights made from others, and sizes as values."""
    ids, h = K.placeholder((None,), "int64"), K.placeholder((16,))
    table = K.variable(normal(5, 16), name="table")
    new = K.tanh(
        K.mean(table[ids] * K.cast(K.arange(K.shape(ids)[0]) + 1, h.dtype)[:, None], 0) + h
    )
    outputs = {"y": new @ K.exp(table).T, "total": K.sum(new), "next": new}
    return exported({"ids": ids, "h": h}, outputs, states={"h": "next"})


def assert_as_usual(model, stream, ids):
    expected, results = model(ids=ids, **stream.states), stream(ids=ids)
    for name, value in expected.items():
        assert type(results[name]) is np.ndarray
        assert_same(results[name], value, 1e-5)
    return results


def test_it_sees_new_weights_and_any_layout(lookup):
    stream = lookup.stream()
    kept = assert_as_usual(lookup, stream, [1, 2])["y"]
    before = kept.copy()
    lookup["table"].set_value(normal(5, 16, seed=1))
    assert_as_usual(lookup, stream, [1, 2])
    assert_as_usual(lookup, stream, np.arange(5)[::-2])
    assert_as_usual(lookup, stream, np.broadcast_to(np.int32(3), 4))
    assert (kept == before).all()


def test_a_failed_call_raises_as_usual_and_changes_nothing(lookup):
    stream = lookup.stream()
    state = stream(ids=[1])["next"]
    with pytest.raises(IndexError, match="out of range for an axis of size 5"):
        stream(ids=[5])
    with pytest.raises(ValueError, match=r"input 'ids' must have shape \(None,\)"):
        stream(ids=[[1]])
    assert (stream.states["h"] == state).all()


def test_frames_of_one_shape_take_still_fewer_calls_and_miss_no_change(lookup):
    stream, state, kept = lookup.stream(), np.zeros(16), []
    for t in range(60):
        ids = np.array([t % 5, 1] if t != 45 else [3])
        if t == 15:
            assert python_calls(stream, ids=ids) < 25
            state = lookup(ids=ids, h=state)["next"]
            with pytest.raises(IndexError, match="out of range"):
                stream(ids=np.array([5, 1]))
            with pytest.raises(TypeError, match="holds floats"):
                stream(ids=np.array([0.5, 1]))
        if t == 20:
            lookup["table"].set_value(normal(5, 16, seed=1))
        if t == 32:
            stream.states["h"][:] = state[:] = 1
        kept.append((stream(ids=ids), lookup(ids=ids, h=state)))
        state = kept[-1][1]["next"].copy()
    for results, expected in kept:
        for name, value in expected.items():
            assert type(results[name]) is np.ndarray
            assert_same(results[name], value, 1e-5)


def test_a_large_call_runs_as_usual(lookup, monkeypatch):
    monkeypatch.setattr(small_calls, "MOST_FOR_ONE_KERNEL", 10_000)
    stream = lookup.stream()
    for count, is_whole in (1, True), (1000, False):
        ids = np.ones(count, "int64")
        assert_as_usual(lookup, stream, ids), stream(ids=ids)
        usual = python_calls(lookup, ids=ids, **stream.states)
        assert (python_calls(stream, ids=ids) < usual) == is_whole


def test_noise_and_check_nan_still_work(accumulator):
    x = K.placeholder((4,))
    stream = exported({"x": x}, {"y": x + K.random_normal((4,))}).stream()
    assert (stream(x=np.zeros(4))["y"] != stream(x=np.zeros(4))["y"]).all()
    with config.override(check_nan=True):
        model = deploy.Model(accumulator())
    with pytest.raises(FloatingPointError):
        model.stream()(x=[[[np.nan]]])


@pytest.mark.without_kernels
def test_it_needs_no_compiler(accumulator, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    stream = deploy.Model(accumulator()).stream()
    assert [stream(x=[[[2]]])["y"].item() for _ in range(2)] == [2, 4]
