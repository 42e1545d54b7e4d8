"""`delay=True`: a model that looks a bounded way ahead streams, and its outputs come late."""

import pickle
import re

import numpy as np
import pytest

from odin import backend as K, config, deploy, nnet as N
from tests.deploy.c.building import exported, layer_model, runs
from tests.deploy.test_export_layer import (
    REFUSED,
    SUMMARIES,
    causal,
    exported as with_layer,
    frames,
    overlap_add,
    pad,
    running_mean,
    settle,
    sign,
)
from tests.helpers import assert_same, normal

FREE = (None, None, 4)


def same(size=3, **options):
    return N.Conv(4, size, pad="same", **options)


def looked_up(x):
    """Its index is out of range for what lies outside the sequence."""
    ids = K.cast(K.pool(K.ones_like(x[..., :1]) + 0 * x[..., :1], 3, "avg", 1) * 3, "int64")
    return K.take(K.constant(normal(1, 4), x.dtype), ids[..., 0] - 3, 0) + x[:, 2:]


def not_a_number_outside(x):
    return pad(x[:, 2:], 0, 2) * x / x


# With the delay of each, in its own steps. Each keeps four features.
AHEAD = {
    "same": (lambda: [same(5)], 2),
    "stack": (lambda: [same(activation="tanh"), same(4, dilation=3), causal()], 6),
    "valid": (lambda: [N.Conv(4, 3), N.LSTM(4, learn_state=True)], 2),
    "between loops": (lambda: [N.GRU(4), same(), N.LSTM(4, learn_state=True), same()], 2),
    "strided": (lambda: [same(5, strides=2), same()], 2),
    "residual": (lambda: [N.Merge("sum", [same(5), N.GRU(4), lambda x: x])], 2),
    "max pool": (lambda: [lambda x: x - 9, N.Pool(3, strides=1, pad="same")], 1),
    "mean pool": (lambda: [same(), N.Pool(4, "avg", strides=2, pad="same")], 1),
    "advance": (lambda: [lambda x: pad(x[:, 2:], 0, 2, constant_values=0.5) * x], 2),
    "dropped": (lambda: [lambda x: x[:, :-2], same()], 3),
    "longer": (lambda: [lambda x: pad(x, 1, 2), N.GRU(4)], 0),
    "from first": (lambda: [lambda x: K.concatenate([x[:, :1], x], 1), N.Conv(4, 3)], 1),
    "running mean": (lambda: [same(), running_mean], 1),
    "transposed": (lambda: [N.ConvTranspose(4, 4, 2, "same"), same()], 2),
    "full": (lambda: [N.ConvTranspose(4, 3, 2)], 0),
    "frames": (lambda: [lambda x: overlap_add(K.tanh(frames(x, 5, 2)), 2)], 4),
    "window": (lambda: [same(), N.MultiHeadAttention(2, causal=True, window=4)], 1),
    "window of one": (lambda: [not_a_number_outside, N.MultiHeadAttention(2, True, window=1)], 2),
    "repeat": (lambda: [same(), lambda x: K.repeat(x, 3, 1)], 3),
    "folded": (lambda: [same(), lambda x: K.reshape(K.tanh(K.reshape(x, (-1, 4))), K.shape(x))], 1),
    "inner loop": (lambda: [same(), settle, sign], 1),
    "not a number": (lambda: [lambda x: x / x * x, same(), N.GRU(4)], 1),
    "checked": (lambda: [looked_up], 2),
}


@pytest.fixture(autouse=True)
def _exact_and_quick():
    config.update(floatx="float64", fusion=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.safetensors"


def through(stream, x, ends):
    """The output of each chunk of `x`, and that of the flush."""
    return [stream(x=chunk)["y"] for chunk in np.split(x, ends, 1)] + [stream.flush()["y"]]


@pytest.mark.parametrize("name", AHEAD)
def test_late_outputs_and_the_flush_are_the_whole_sequence(name, path):
    make, delay = AHEAD[name]
    model, live = with_layer(path, N.Sequence(make()))
    with pytest.raises(ValueError, match="delay=True" + f".* delay of {delay}" * bool(delay)):
        model.stream()
    stream = model.stream(delay=True)
    assert stream.delay == delay
    for x, ends in (normal(2, 18, 4), [2, 4, 10, 12]), (normal(1, 6, 4), []):
        pieces = through(stream, x, ends)
        assert_same(np.concatenate(pieces, 1), live(x), 1e-10)


@pytest.mark.parametrize("name", SUMMARIES)
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_a_summary_is_complete_at_the_flush(name, padding, path):
    model, live = with_layer(path, N.Sequence([N.Conv(4, 3, pad=padding), *SUMMARIES[name]()]))
    x = normal(2, 9, 4)
    assert_same(through(model.stream(delay=True), x, [3, 6])[-1], live(x), 1e-10)


@pytest.mark.parametrize("name", ["backwards", "attention", "centred", "scaled", "flip", "roll"])
def test_no_delay_is_enough_for_the_whole_sequence(name, path):
    make, message = REFUSED[name]
    model, _ = with_layer(path, N.Sequence([same(), *make()]))
    with pytest.raises(ValueError, match="cannot stream") as refusal:
        model.stream()
    assert "delay=True" not in str(refusal.value)
    for use in (
        model.stream,
        lambda delay: model.to_c(path.parent / "m.c", {"x": (1, 4, 4)}, delay=delay),
    ):
        with pytest.raises(ValueError, match=message.split("*")[-1]):
            use(delay=True)


def test_the_first_calls_give_fewer_steps(path):
    model, _ = with_layer(path, N.Sequence([same(5), N.GRU(4)]))
    pieces = through(model.stream(delay=True), normal(1, 4, 4), [1, 2, 3])
    assert [y.shape[1] for y in pieces] == [0, 0, 1, 1, 2]
    assert [y.shape[1] for y in through(model.stream(delay=True), normal(1, 1, 4), [])] == [0, 1]
    assert not model.stream(delay=True).flush()["y"].size


def test_a_model_that_needs_no_delay_has_none(path):
    model, live = with_layer(path, N.Sequence([causal(dilation=9), N.GRU(4)]))
    stream, x = model.stream(delay=True), normal(2, 5, 4)
    assert_same(np.concatenate(through(stream, x, [2]), 1), live(x), 1e-10)
    assert stream.delay == model.stream().delay == 0
    with pytest.raises(ValueError, match="delay=True"):
        model.stream().flush()
    with pytest.raises(TypeError, match="True or False"):
        model.stream(delay=2)


def test_states_other_inputs_and_outputs_at_two_rates():
    x, h, voice = K.placeholder(FREE), K.placeholder((None, 4)), K.placeholder((None, 4))
    y, last = N.GRU(4).run(same()(x) + voice[:, None], state=h)
    outputs = {"y": y, "slow": same(5)(N.Pool(2)(x)), "last": last}
    model = exported({"x": x, "h": h, "voice": voice}, outputs, states={"h": "last"})
    data, first, given = normal(2, 12, 4), normal(2, 4), normal(2, 4, seed=1)
    stream, whole = model.stream(delay=True, h=first), model(x=data, h=first, voice=given)
    pieces = [stream(x=data[:, :2], voice=given)]
    with pytest.raises(ValueError, match="multiple of 2"):
        stream(x=data[:, :3], voice=given)
    stream = pickle.loads(pickle.dumps(stream))
    pieces += [stream(x=data[:, 2:], voice=given), stream.flush()]
    assert stream.delay == 4
    assert all(list(piece) == list(outputs) for piece in pieces)
    assert_same(pieces[-1]["last"], whole["last"], 1e-10)
    for name in ("y", "slow"):
        assert_same(np.concatenate([piece[name] for piece in pieces], 1), whole[name], 1e-10)


def test_saved_states_go_on_in_another_stream(path):
    model, live = with_layer(path, N.Sequence([same(7), N.GRU(4)]))
    stream, other, x = model.stream(delay=True), model.stream(delay=True), normal(2, 6, 4)
    first = stream(x=x[:, :2])["y"]
    other.states = stream.states
    with pytest.raises(ValueError, match="needs a chunk"):
        other.flush()
    assert_same(np.concatenate([first, *through(other, x[:, 2:], [0, 2])], 1), live(x), 1e-10)


def test_a_row_that_starts_again_begins_with_zeros(path):
    model, live = with_layer(path, N.Sequence([same(), N.LSTM(4, learn_state=True), same()]))
    stream, x = model.stream(delay=True), normal(2, 9, 4)
    first = stream(x=x[:, :4])["y"]
    stream.reset([1])
    rest = np.concatenate(through(stream, x[:, 4:], [1]), 1)
    assert_same(np.concatenate([first, rest], 1)[0], live(x)[0], 1e-10)
    assert_same(rest[1], np.pad(live(x[:, 4:])[1], [(2, 0), (0, 0)]), 1e-10)


def test_states_that_are_put_back_take_the_stream_back(path):
    model, live = with_layer(path, N.Sequence([same(5), N.GRU(4)]))
    stream, x = model.stream(delay=True), normal(2, 6, 4)
    stream(x=x[:, :1])
    saved = stream.states
    stream(x=x[:, 1:])
    stream.states = saved
    assert_same(np.concatenate(through(stream, x[:, 1:], [2]), 1), live(x), 1e-10)

    stream = with_layer(path, N.GRU(4, return_sequences=False))[0].stream(delay=True)
    stream(x=x)
    saved = stream.states
    stream(x=x)
    stream.states = saved
    with pytest.raises(ValueError, match="needs a chunk"):
        stream.flush()


def test_rows_that_start_again_within_the_delay_keep_their_place(path):
    model, live = with_layer(path, same(5))
    stream, x = model.stream(delay=True), normal(2, 6, 4)
    stream(x=x[:, :1])
    stream.reset([0, 1])
    expected = np.pad(live(x), [(0, 0), (1, 0), (0, 0)])
    assert_same(np.concatenate(through(stream, x, [1]), 1), expected, 1e-10)


def test_in_c_the_first_outputs_are_zeros(path):
    config.update(floatx="float32")
    model, live = with_layer(path, N.Sequence([N.Conv(4, 3), N.GRU(4), same(dilation=9)]))
    with pytest.raises(ValueError, match="delay=True.* delay of 11"):
        model.to_c(path.parent / "m.c", {"x": (1, 1, 4)})
    model.to_c(path.parent / "m.c", {"x": (1, 1, 4)}, delay=True)
    assert re.search(r"#define m_DELAY 11\n", (path.parent / "m.h").read_text())
    x = normal(1, 50, 4)
    found = runs(model, [{"x": chunk} for chunk in np.split(x, 50, 1)], delay=True)
    late = np.pad(live(x), [(0, 0), (11, 0), (0, 0)])[:, :50]
    assert_same(np.concatenate([outputs["y"] for _, outputs in found], 1), late, 1e-4)


def test_what_no_delay_can_serve_says_what_to_do():
    layer = same()
    layer(normal(1, 4, 4))
    with pytest.raises(ValueError, match="None for the size of time"):
        layer_model(layer, (1, 4, 4)).stream(delay=True)
    both = N.Sequence([layer, N.GRU(4), N.GRU(4, backwards=True)])
    both(normal(1, 4, 4))
    with pytest.raises(ValueError, match="runs backwards"):
        layer_model(both, FREE).stream(delay=True)
    x, total = K.placeholder(FREE), K.placeholder((None, 4))
    y = same()(N.GRU(4)(layer(x), state=total))
    for new in total + K.sum(x, 1), y[:, -1]:
        model = exported({"x": x, "total": total}, {"y": y, "new": new}, states={"total": "new"})
        with pytest.raises(ValueError, match="'total' by hand"):
            model.stream(delay=True)


def test_a_state_may_be_called_delay(path):
    x, delay = K.placeholder((None, 1)), K.placeholder((None, 1))
    deploy.export(path, {"x": x, "delay": delay}, {"y": x + delay}, {"delay": "y"})
    assert deploy.Model(path).stream(delay=[[2]])(x=[[1]])["y"] == 3
