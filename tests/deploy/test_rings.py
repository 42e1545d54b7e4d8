"""A long past is kept in a ring buffer, which no user of a stream's states can tell."""

import copy
import ctypes
import pickle
import platform
import tracemalloc

import numpy as np
import pytest

from odin import backend as K, config, deploy, nnet as N
from tests.deploy.c.building import CC, command, exported, layer_model, runs
from tests.deploy.test_export_layer import pad
from tests.helpers import assert_same, normal

WIDTH = 32
FREE = (None, None, WIDTH)


def dilated(dilation, size=3, **options):
    return N.Conv(WIDTH, size, pad="causal", dilation=dilation, activation="tanh", **options)


def channels_first(x):
    return K.swapaxes(K.pad(K.swapaxes(x, 1, 2), [(0, 0), (0, 0), (20, 0)]), 1, 2)


def long_pasts():
    """With six rings."""
    chomped = [lambda x: pad(x, 12, 12), N.Conv(WIDTH, 2, dilation=12), lambda x: x[:, :-12]]
    return N.Sequence(
        [
            dilated(7),
            N.GRU(WIDTH),
            *(channels_first, N.Conv(WIDTH, 3, dilation=10, groups=WIDTH)),
            *chomped,
            lambda x: x + pad(x, 9)[:, :-9],
            N.MultiHeadAttention(2, causal=True, window=11),
        ]
    )


def model_of(layer, by_layer=True):
    x = K.placeholder(FREE)
    y = layer(x)
    return layer_model(layer, FREE) if by_layer else exported({"x": x}, {"y": y})


def joined(stream, x, ends=()):
    return np.concatenate([stream(x=chunk)["y"] for chunk in np.split(x, ends, 1)], 1)


@pytest.fixture(params=[False, True])
def model(request):
    config.update(fusion=request.param)
    K.set_seed(0)
    return model_of(N.Sequence([dilated(5), N.GRU(WIDTH, learn_state=True), dilated(8, 2)]))


X = normal(2, 120, WIDTH, dtype="float32")


@pytest.mark.parametrize("fusion", [False, True])
def test_chunks_of_any_length_and_a_row_that_starts_again(fusion):
    with config.override(fusion=fusion):
        model = model_of(long_pasts(), by_layer=fusion)
    stream, ends = model.stream(), [1, 1, 2, 9, 60, *range(61, 100, 3)]
    whole = joined(model.stream(), np.concatenate([X, X], 1))
    assert len(model._chunks.pasts) == 6
    assert_same(whole[:, :120], model(x=X)["y"], 1e-4)
    assert_same(joined(stream, X, ends), whole[:, :120], 1e-4)
    stream.reset([1])
    assert_same(joined(stream, X, ends), np.stack([whole[0, 120:], whole[1, :120]]), 1e-4)


def test_in_c():
    with config.override(fusion=False):
        model = model_of(N.Sequence([long_pasts(), dilated(6, strides=2)]), by_layer=False)
    found = runs(model, [{"x": chunk} for chunk in np.split(X, 60, 1)])
    assert_same(np.concatenate([y["y"] for _, y in found], 1), model(x=X)["y"], 1e-4)


@pytest.mark.parametrize("chomps", [False, True])
def test_a_frame_neither_copies_its_past_nor_computes_its_padding(chomps, tmp_path):
    config.update(fusion=False)
    parts = [lambda x: pad(x, 9000, 9000), N.Conv(WIDTH, 2, dilation=9000), lambda x: x[:, :-9000]]
    model = model_of(N.Sequence(parts) if chomps else dilated(4500))
    stream = model.stream()
    stream(x=X[:, :1])
    tracemalloc.start()
    for _ in range(5):
        outputs = stream(x=X[:, :1])
        stream.reset([])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300_000 < outputs[[*model.states.values()][-1]].nbytes
    cost = deploy.targets.c.write(model._program, tmp_path / "m.c", {"x": (1, 1, WIDTH)})
    assert cost.scratch_bytes < 5000 and cost.multiply_adds <= 3 * WIDTH**2


def test_outputs_that_feed_states_are_whole_and_the_callers_own(model):
    stream, states, kept, expected = model.stream(), {}, [], []
    for t in range(40):
        kept.append(stream(x=X[:, t : t + 1]))
        expected.append(model(x=X[:, t : t + 1], **states))
        states = {name: expected[-1][output].copy() for name, output in model.states.items()}
        if t in (20, 21):
            stream.reset(t - 20)
            for value in states.values():
                value[t - 20] = 0
    readers = [dict, lambda d: {**d}, lambda d: dict(d.items()), copy.copy, lambda d: {} | d]
    for t, (outputs, wanted) in enumerate(zip(kept, expected, strict=True)):
        plain = readers[t % len(readers)](outputs)
        assert isinstance(outputs, dict) and list(plain) == list(model.outputs)
        for name, value in plain.items():
            assert_same(value, wanted[name], 1e-5)
            value[...] = 9
    assert_same(stream(x=X)["y"], model(x=X, **states)["y"], 1e-5)
    for read in readers:
        assert all(isinstance(y, np.ndarray) for y in read(stream(x=X)).values())


def test_states_can_be_read_changed_given_and_copied(model):
    stream = model.stream()
    joined(stream, X[:, :47], range(20, 47))
    forks = [copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))]
    saved, rest = stream.states, model(x=X)["y"][:, 47:]
    for other in (stream, *forks, model.stream(**saved)):
        assert_same(joined(other, X[:, 47:], [1]), rest, 1e-5)
    assert_same(stream(x=X[:, 47:], **saved)["y"], rest, 1e-5)
    stream.states = saved
    assert_same(joined(stream, X[:, 47:], [1]), rest, 1e-5)
    for value in stream.states.values():
        value[...] = 0
    assert_same(joined(stream, X, [1]), model(x=X)["y"], 1e-5)


def test_a_failed_call_changes_nothing():
    layer = N.Sequence([N.Embedding(5, WIDTH), dilated(4)])
    ids = np.arange(30)[None] ** 2 % 5
    whole, model = layer(ids).eval(), layer_model(layer, (None, None), "int64")
    stream, pieces = model.stream(), []
    for chunk in np.split(ids, 30, 1):
        pieces.append(stream(x=chunk)["y"])
        for bad in {"x": [[5]]}, {"x": [[1], [1]]}, {"x": [[1]], "conv_0": np.ones((1, 3, WIDTH))}:
            with pytest.raises(ValueError, match="out of range|rows|must have shape"):
                stream(**bad)
    assert_same(np.concatenate(pieces, 1), whole, 1e-5)
    found = runs(model, [{"x": x} for chunk in np.split(ids, 30, 1) for x in (chunk, [[5]])])
    assert [status for status, _ in found] == [0, 1] * 30
    assert_same(np.concatenate([y["y"] for _, y in found[::2]], 1), whole, 1e-5)


def test_reset_goes_back_to_the_first_states_on_whichever_axis_has_the_rows():
    config.update(fusion=False)
    x, h = K.placeholder(FREE), K.placeholder((2, None, WIDTH))
    y, (new_h, new_c) = N.LSTM(WIDTH).run(dilated(4)(x), state=(h[0], h[1]))
    model = exported(
        {"x": x, "h": h}, {"y": y, "new": K.stack([new_h, new_c])}, states={"h": "new"}
    )
    first = normal(2, 2, WIDTH)
    stream, whole = model.stream(h=first), model(x=X, h=first)["y"]
    stream.reset([0])
    for rows, fresh in ([1], [1]), (-2, [0]), (np.array([True, False]), [0]), (None, [0, 1]):
        stream(x=X[:, :3])
        stream.reset(rows)
        is_same = np.isclose(stream(x=X)["y"], whole, atol=1e-5).all((1, 2))
        assert np.flatnonzero(is_same).tolist() == fresh
    with pytest.raises(IndexError, match="2 rows"):
        stream.reset([0, 2])


def test_reset_takes_its_rows_in_any_form():
    config.update(fusion=False)
    model = model_of(N.Sequence([dilated(5), N.GRU(WIDTH)]))
    x = X[:, :12]
    first, later = np.split(joined(model.stream(), np.concatenate([x, x], 1)), 2, 1)
    for rows in iter([1]), np.nonzero([0, 1]), np.array(-1), [False, True], {1}:
        stream = model.stream()
        outputs = stream(x=x)
        stream.reset(rows)
        stream.reset([])
        assert_same(stream(x=x)["y"], np.stack([later[0], first[1]]), 1e-5)
    assert type(outputs)(outputs.items()).keys() == type(outputs)(outputs).copy().keys()


def test_reset_refuses_a_state_that_has_no_rows():
    x, count = K.placeholder((None, 1)), K.placeholder(())
    outputs = {"y": x + count, "new": count + 1}
    stream = exported({"x": x, "count": count}, outputs, states={"count": "new"}).stream()
    stream(x=[[0], [0]])
    with pytest.raises(ValueError, match="which axis of the state 'count'"):
        stream.reset([0])
    stream.reset()
    assert not stream(x=[[0]])["y"].any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow on subnormals")
def test_a_fading_state_becomes_zero_and_the_caller_keeps_its_mode(tmp_path):
    x, h = K.placeholder((1, 1)), K.placeholder((1, 1))
    model = exported({"x": x, "h": h}, {"y": h + 0, "new": 0.75 * h + x}, states={"h": "new"})
    model.to_c(tmp_path / "m.c")
    command(*CC[:1], "-O2", "-shared", "-fPIC", "m.c", "-o", "m.so", folder=tmp_path)
    library, memory = ctypes.CDLL(tmp_path / "m.so"), ctypes.create_string_buffer(4096)
    stream, y = model.stream(), ctypes.c_float()
    for value in [1e-30, *[0] * 200]:
        in_python = stream(x=[[value]])["y"]
        library.m_run(memory, ctypes.byref(ctypes.c_float(value)), ctypes.byref(y))
    assert in_python == y.value == 0
    assert np.float32(1e-38) * np.float32(0.01) > 0
