"""`export`: a stream, its C and its ONNX carry all that the graph recalls, and nothing twice."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from odin import backend as K, config, deploy, nnet as N
from tests.deploy.c.building import exported, layer_model, runs
from tests.deploy.test_export_layer import SEQUENCES, SUMMARIES, causal, exported as with_layer, pad
from tests.helpers import assert_same, normal


@pytest.fixture(autouse=True)
def _quick():
    config.update(fusion=False)


@N.rnn_decorator(sequences="x", states="h")
def add(x, h):
    return h + x


def sequence(features=1):
    return K.placeholder((None, None, features))


def state(*shape):
    return K.placeholder((None, *shape))


def zeros(x):
    return K.zeros((K.shape(x)[0], x.shape[-1]))


def pairs(x):
    return N.Conv(1, 2, pad="causal", W_init=1)(x)


def streamed(model, ends, axis=1, **arrays):
    """The results of each chunk. Arrays with one axis more than a state's are cut."""
    stream = model.stream()
    return [
        stream(**{k: v.take(range(a, b), axis) if v.ndim > 2 else v for k, v in arrays.items()})
        for a, b in zip([0, *ends], ends, strict=False)
    ]


def assert_streams(model, ends=(1, 3, 4, 9), axis=1, **arrays):
    whole, chunks = model(**arrays), streamed(model, ends, axis, **arrays)
    assert list(chunks[0]) == list(model.outputs)
    assert_same(np.concatenate([chunk["y"] for chunk in chunks], axis), whole["y"], 1e-5)
    for name in model.states.values():
        assert_same(chunks[-1][name], whole[name], 1e-5)


def added_states(model, **arrays):
    stream = model.stream()
    stream(**arrays)
    return stream.states.keys() - model.states.keys()


def in_onnx(model, chunks, folder):
    """The outputs for each chunk, with the states that the file lists fed from zeros."""
    model.to_onnx(folder / "m.onnx")
    session = onnxruntime.InferenceSession(folder / "m.onnx")
    feeds = json.loads(session.get_modelmeta().custom_metadata_map.get("odin.states", "{}"))
    rows, types = len(chunks[0]["x"]), {"float": "f4", "double": "f8", "int64": "i8", "bool": "?"}
    states = {
        x.name: np.zeros([n if isinstance(n, int) else rows for n in x.shape], types[x.type[7:-1]])
        for x in session.get_inputs()
        if x.name in feeds
    }
    names, results = [y.name for y in session.get_outputs()], []
    for chunk in chunks:
        results.append(dict(zip(names, session.run(None, states | chunk), strict=True)))
        states = {name: results[-1][output] for name, output in feeds.items()}
    return results


ONE = np.ones((1, 1, 1), "float32")
X = normal(2, 9, 1, dtype="float32")


@pytest.mark.parametrize("states", [{"h": "last"}, None])
def test_a_convolution_before_a_loop(states, tmp_path):
    x, h = sequence(), state(1)
    run = add(pairs(x), h if states else zeros(x))
    inputs = {"x": x, "h": h} if states else {"x": x}
    options = {"states": states} if states else {"time": {"x": 1}}
    model = exported(inputs, {"y": run[0], "last": run.final[0]}, **options)
    assert (list(model.inputs), model.states) == (list(inputs), states or {})
    stream, frames = model.stream(), [{"x": ONE}] * 3
    assert [stream(x=ONE)["y"].item() for _ in frames] == [1, 3, 5]
    assert [y["y"].item() for _, y in runs(model, frames)] == [1, 3, 5]
    assert [y["y"].item() for y in in_onnx(model, frames, tmp_path)] == [1, 3, 5]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("carried", ["", "h", "c", "hc"])
def test_a_state_that_is_left_out_is_carried(carried, masked):
    inputs = {"x": sequence(), "h": state(2), "c": state(2)}
    mask = inputs["x"][..., 0] > 0 if masked else None
    y, (h, c) = N.LSTM(2).run(inputs["x"], mask, (inputs["h"], inputs["c"]))
    model = exported(inputs, {"y": y, "h": h, "c": c}, states={name: name for name in carried})
    firsts = {name: normal(2, 2, dtype="float32") for name in "hc" if name not in carried}
    assert_streams(model, x=X, **firsts)
    assert bool(added_states(model, x=X, **firsts)) == (carried != "hc")


def test_one_state_that_starts_two_carries_and_two_loops():
    x, h = sequence(), state(2)
    y, (last, _) = N.LSTM(2).run(x, state=(h, h))
    model = exported({"x": x, "h": h}, {"y": N.GRU(2)(y, state=h), "h": last}, states={"h": "h"})
    assert_streams(model, x=X)


def test_another_first_state_in_a_later_call_is_used():
    x, h = sequence(), state(1)
    stream = exported({"x": x, "h": h}, {"y": add(x, h)[0]}).stream()
    assert [stream(x=ONE, h=[[first]])["y"].item() for first in (5, 5, 20, 0)] == [6, 7, 21, 1]


@pytest.mark.parametrize("name", ["running mean", "causal avg", "by hand", "delay", "lstm"])
def test_it_needs_no_states_and_no_loop(name):
    x = sequence(4)
    model = exported({"x": x}, {"y": N.Sequence(SEQUENCES[name]())(x)})
    assert_streams(model, (2, 6, 8), x=normal(2, 8, 4))


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_pooling_alone_shows_which_axis_is_time(mode):
    x = sequence()
    model = exported({"x": x}, {"y": N.GlobalPool(mode)(N.Dense(2)(x))})
    for end, chunk in zip((2, 3, 9), streamed(model, (2, 3, 9), x=X), strict=True):
        assert_same(chunk["y"], model(x=X[:, :end])["y"], 1e-5)
    with pytest.raises(ValueError, match="whole sequence.*time=\\{\\}"):
        exported({"x": x}, {"y": K.softmax(x, 1)}).stream()


@pytest.mark.parametrize("term", [lambda x: K.sum(x, 1), lambda x: zeros(x) + K.shape(x)[1]])
def test_a_total_shows_that_a_pooled_axis_is_time(term):
    x, total = sequence(), state(1)
    outputs = {"y": N.GlobalPool("avg")(x), "new": total + term(x)}
    model = exported({"x": x, "total": total}, outputs, states={"total": "new"})
    whole = model(x=X)
    for name, value in streamed(model, (2, 3, 9), x=X)[-1].items():
        assert_same(value, whole[name], 1e-5)


def test_several_sequences_with_a_mask_and_resets():
    x, extra, flags, voice = sequence(), sequence(2), K.placeholder((None, None, 2)), state(3)
    both = K.concatenate([pairs(x), extra], -1) + voice[:, None]
    y = N.LSTM(2, learn_state=True)(both, mask=flags[..., 0] > -0.5, reset=flags[..., 1] > 1)
    model = exported({"voice": voice, "flags": flags, "x": x, "extra": extra}, {"y": y})
    arrays = {"extra": normal(2, 9, 2), "flags": normal(2, 9, 2, seed=1), "voice": normal(2, 3)}
    assert_streams(model, x=X, **arrays)
    with pytest.raises(ValueError, match="has 9 steps.* 8|has 8 steps.* 9"):
        model.stream()(x=X[:, :8], **arrays)


def test_sequences_at_two_rates():
    slow, fast = sequence(), sequence()
    y = add(slow + N.Conv(1, 3, 2, "causal")(fast), zeros(slow))[0]
    model = exported({"slow": slow, "fast": fast}, {"y": y})
    stream, samples = model.stream(), normal(2, 18, 1)
    chunks = [stream(slow=X[:, t : t + 3], fast=samples[:, 2 * t : 2 * t + 6]) for t in (0, 3, 6)]
    whole = model(slow=X, fast=samples)["y"]
    assert_same(np.concatenate([chunk["y"] for chunk in chunks], 1), whole, 1e-5)


@pytest.mark.parametrize("axis", [0, 2])
def test_time_on_another_axis(axis):
    x = K.placeholder((None, None, 1) if axis == 0 else (None, 1, None))
    order = (1, 0, 2) if axis == 0 else (0, 2, 1)
    rows = K.transpose(x, order)
    model = exported({"x": x}, {"y": K.transpose(add(pairs(rows), zeros(rows) + 1)[0], order)})
    assert_streams(model, axis=axis, x=X.transpose(order))


def test_time_is_asked_for_where_the_graph_leaves_it_open():
    x, images = K.placeholder((None, None, None, 1)), normal(2, 9, 9, 1)
    inputs, outputs = {"x": x}, {"y": N.Conv(1, 2, pad="causal")(x)}
    with pytest.raises(ValueError, match=r"time=\{'x': 1\} or time=\{'x': 2\}"):
        exported(inputs, outputs).stream()
    for axis in (1, -2):
        model = pickle.loads(pickle.dumps(exported(inputs, outputs, time={"x": axis})))
        assert_streams(model, axis=axis, x=images)
    assert not added_states(exported(inputs, outputs, time={}), x=images)


@pytest.mark.parametrize(
    ("time", "error", "words"),
    [
        (1, TypeError, "must map names"),
        ({"x": 1.0}, TypeError, "must map names"),
        ({"z": 1}, ValueError, r"some of the inputs \['x'\]"),
        ({"x": 2}, ValueError, "must be a free axis"),
        ({"x": 3}, ValueError, "must be a free axis"),
    ],
)
def test_a_wrong_time(time, error, words, tmp_path):
    x = sequence()
    with pytest.raises(error, match=words):
        deploy.export(tmp_path / "m", {"x": x}, {"y": x}, time=time)
    assert not list(tmp_path.iterdir())


AHEAD = {
    "same": lambda x, h: add(N.Conv(1, 3, pad="same")(x), h),
    "backwards": lambda x, h: add(x, h, backwards=True),
    "after a context": lambda x, h: add(
        context(N.Conv(1, 3, pad="same")(x), pad(h[:, None], 1))[0], h
    ),
    "centred": lambda x, h: add(x - K.mean(x, 1, keepdims=True), h),
}


@pytest.mark.parametrize("name", AHEAD)
def test_what_looks_ahead_is_refused_unless_it_runs_whole(name, tmp_path):
    x, h = sequence(), state(1)
    run = AHEAD[name](x, h)
    inputs, outputs = {"x": x, "h": h}, {"y": run[0], "last": run.final[0]}
    with_states, plain = exported(inputs, outputs, states={"h": "last"}), exported(inputs, outputs)
    for model, steps in [(with_states, 9), (plain, 1)]:
        with pytest.raises(ValueError, match="cannot stream.*looks ahead"):
            model.stream()
        with pytest.raises(ValueError, match="looks ahead"):
            model.to_c(tmp_path / "m.c", {"x": (1, steps, 1), "h": (1, 1)})
        assert not list(tmp_path.iterdir())
    plain.to_c(tmp_path / "m.c", {"x": (1, 9, 1), "h": (1, 1)})
    assert "each run stands alone" in (tmp_path / "m.h").read_text()


def test_steps_that_are_picked_by_position_are_not_taken_from_each_chunk():
    x = sequence()
    model = exported({"x": x}, {"y": K.take(K.cumsum(x, 1), [1, 4], 1)})
    with pytest.raises(ValueError, match="cannot stream.*mixes the steps"):
        model.stream()


def test_strides_under_a_mask_are_refused_with_the_remedy():
    x, mask = K.placeholder((None, None)), K.placeholder((None, None), "bool")
    model = exported({"x": x, "mask": mask}, {"y": N.STFT(8, 4)(x, mask=mask)})
    with pytest.raises(ValueError, match="without the mask"):
        model.stream()


def test_c_of_whole_sequences_stands_alone(tmp_path):
    x, free, ahead = K.placeholder((None, 9, 1)), sequence(), N.Conv(1, 3, pad="same")
    ahead(x)
    for model in [
        exported({"x": x}, {"y": add(pairs(x), zeros(x))[0]}),
        exported({"x": free}, {"y": add(N.Pool(2)(free), zeros(free))[0]}),
        layer_model(ahead, free.shape),
    ]:
        model.to_c(tmp_path / "m.c", {"x": (1, 9, 1)})
        assert "each run stands alone" in (tmp_path / "m.h").read_text()
    with pytest.raises(ValueError, match="looks ahead"):
        model.to_c(tmp_path / "m.c", {"x": (1, 1, 1)})


def test_a_chunk_that_does_not_fit_the_strides_is_a_whole_sequence():
    x = sequence()
    model = exported({"x": x}, {"y": N.Conv(1, 3, 2, "causal")(x)})
    stream = model.stream()
    assert_same(stream(x=X)["y"], model(x=X)["y"], 1e-5)
    with pytest.raises(ValueError, match="ended this stream.*multiple of 2"):
        stream(x=X[:, :2])
    stream.reset([0])
    with pytest.raises(ValueError, match="ended this stream"):
        stream(x=X[:, :2])
    stream.reset()
    stream(x=X[:, :2])
    with pytest.raises(ValueError, match="Collect 4"):
        stream(x=X[:, :3])


def test_a_frame_of_one_step_carries_its_loops():
    x = K.placeholder((1, 1, 1))
    stream = exported({"x": x}, {"y": add(x, zeros(x) + 1)[0]}).stream()
    assert [stream(x=ONE)["y"].item() for _ in range(3)] == [2, 3, 4]


def test_a_loop_that_generates_within_a_call_starts_from_the_call():
    @N.rnn_decorator(states=["h", "count"])
    def generate(h, count):
        return h + count + 0 * K.random_normal(K.shape(h)), count + 1

    h = state(1)
    for options in ({}, {"until": lambda h, count: count[:, 0] > 1}):
        run = generate(h, K.zeros_like(h) + 1, n_steps=1 if options else 2, **options)
        stream = exported({"h": h}, {"last": run.final[0]}, states={"h": "last"}).stream(h=[[0]])
        assert [stream()["last"].item() for _ in range(2)] == ([1, 2] if options else [3, 6])


def context(x, s):
    joined = K.concatenate([s, x], 1)
    return N.Conv(1, 3)(joined), joined[:, -2:]


def framed(x, s):
    joined = K.concatenate([s, x], 1)
    windows = joined[:, K.arange(K.shape(x)[1])[:, None] + np.arange(3)]
    return K.max(windows, 2), joined[:, -2:]


def window_attention(x, s):
    keys, steps = K.concatenate([s, x], 1), K.shape(x)[1]
    distance = K.arange(steps)[:, None] + 2 - K.arange(steps + 2)
    scores = K.where((distance >= 0) & (distance <= 2), x @ keys.mT, -1e9)
    return K.softmax(scores) @ keys, keys[:, -2:]


def overlap_add(x, s):
    full = pad(x, 0, 2) + 2 * pad(x, 1, 1) + 3 * pad(x, 2) + pad(s, 0, K.shape(x)[1])
    return full[:, : K.shape(x)[1]], full[:, -2:]


def spread(x, s):
    full = K.conv_transpose(x, np.array([1.0, -2, 3]).reshape(3, 1, 1).astype(x.dtype))
    full = full + pad(s, 0, K.shape(x)[1])
    return full[:, : K.shape(x)[1]], full[:, -2:]


def positions(x, s):
    steps = K.shape(x)[1]
    return x * K.sin(s[:, :1] + K.cast(K.arange(steps), x.dtype)[:, None]), s + steps


def running_sum(x, s):
    y = s[:, :1] + K.cumsum(x, 1)
    return y, K.tile(y[:, -1:], (1, 2, 1))


def total(x, s):
    return s[:, :1] + K.cumsum(x, 1), s + K.sum(x, 1, keepdims=True)


def loop_from_zeros(x, s):
    run = add(x, zeros(x))
    return s[:, :1] + run[0], s + run.final[0][:, None]


BY_HAND = [
    *(context, framed, window_attention, overlap_add, spread),
    *(positions, running_sum, total, loop_from_zeros),
]


@pytest.mark.parametrize("part", BY_HAND)
@pytest.mark.parametrize("among_others", [False, True])
def test_what_the_user_carries_by_hand_is_not_carried_twice(part, among_others):
    x, s = sequence(), state(2, 1)
    y, new = part(pairs(x) if among_others else x, s)
    y = N.GRU(2)(y) if among_others else y
    model = exported({"x": x, "s": s}, {"y": y, "new": new}, states={"s": "new"})
    assert_streams(model, x=X)
    assert bool(added_states(model, x=X)) == among_others


def test_a_cache_that_grows():
    x, h, cache = sequence(), state(1), sequence()
    run, known = add(x, h), K.shape(cache)[1]
    keys = K.concatenate([cache, run[0]], 1)
    visible = K.arange(K.shape(x)[1])[:, None] + known >= K.arange(K.shape(keys)[1])
    y = K.softmax(K.where(visible, run[0] @ keys.mT, -1e9)) @ keys
    outputs = {"y": y, "h": run.final[0], "cache": keys}
    model = exported({"x": x, "h": h, "cache": cache}, outputs, states={"h": "h", "cache": "cache"})
    stream = model.stream(cache=X[:, :0])
    chunks = [stream(x=chunk)["y"] for chunk in np.split(X, [1, 4], 1)]
    assert_same(np.concatenate(chunks, 1), model(x=X, cache=X[:, :0])["y"], 1e-5)
    with pytest.raises(ValueError, match="'cache' has changed its shape"):
        stream.reset([0])


SUMMING_UP = {
    "last state": lambda x: N.GRU(2, return_sequences=False)(pairs(x)),
    "both ways": lambda x: K.mean(N.Bidirectional(N.GRU(1))(N.Conv(1, 3, 2, "same")(x)), 1),
    "last step": lambda x: N.GRU(2)(x)[:, -1],
}


@pytest.mark.parametrize("name", SUMMING_UP)
@pytest.mark.parametrize("as_loop", [False, True])
def test_a_state_that_moves_once_a_call_sums_up_each_call(name, as_loop):
    x, h = sequence(), state(2)
    word = SUMMING_UP[name](x)
    new = N.GRU(2).run(word[:, None], state=h)[1] if as_loop else K.tanh(word + h / 2)
    model = exported({"x": x, "h": h}, {"word": word, "new": new}, states={"h": "new"})
    stream, expected = model.stream(), {"new": np.zeros((2, 2))}
    for chunk in np.split(X, [2, 5], 1):
        expected = model(x=chunk, h=expected["new"])
        for output, value in stream(x=chunk).items():
            assert_same(value, expected[output], 1e-5)


def test_a_decoder_attends_to_all_that_each_call_encodes():
    x, h = sequence(), state(2)
    memory = N.Bidirectional(N.GRU(1))(N.Conv(1, 3, pad="same")(x))
    weights = K.softmax(K.tanh(memory + h[:, None]), axis=1)
    new = K.sum(weights * memory, 1)
    model = exported({"x": x, "h": h}, {"new": new}, states={"h": "new"})
    stream = model.stream()
    first = stream(x=X)["new"]
    assert_same(stream(x=X)["new"], model(x=X, h=first)["new"], 1e-5)


def test_a_loop_goes_on_though_only_a_state_of_calls_reads_it():
    x, h, smooth = sequence(), state(1), state(1)
    last = add(pairs(x), h).final[0]
    outputs, states = {"last": last, "y": (smooth + last) / 2}, {"h": "last", "smooth": "y"}
    stream = exported({"x": x, "h": h, "smooth": smooth}, outputs, states=states).stream()
    assert [stream(x=ONE)["y"].item() for _ in range(3)] == [0.5, 1.75, 3.375]


def test_a_draw_from_a_last_state_is_fresh_in_each_call():
    x = sequence()
    y = add(x, zeros(x)).final[0] + K.random_normal((K.shape(x)[0], 1))
    stream = exported({"x": x}, {"y": y}).stream()
    assert stream(x=0 * ONE)["y"] != stream(x=0 * ONE)["y"]


def test_added_states_can_be_saved_and_given_and_never_hide_a_name():
    x, steps = sequence(), state(1)
    model = exported(
        {"x": x, "steps": steps}, {"next_conv_0": K.cumsum(pairs(x), 1) * steps[:, None]}
    )
    arrays = {"x": ONE, "steps": ONE[0]}
    stream = model.stream()
    stream(**arrays)
    others = [model.stream(**stream.states), pickle.loads(pickle.dumps(stream))]
    others.append(deploy.Ensemble([model]).stream(**stream.states))
    assert [each(**arrays)["next_conv_0"].item() for each in (stream, *others)] == [3] * 4


def test_stored_files_stream():
    """Both hold `add(pairs(x), h)`. The first is from a release whose streams forgot the pair."""
    for name in ("convolution_v1", "time_v1"):
        stream = deploy.Model(Path(__file__).parent / f"fixtures/{name}.safetensors").stream()
        assert [stream(x=ONE)["y"].item() for _ in range(3)] == [1, 3, 5]


def test_a_layer_that_insists_on_its_rows_streams():
    layer = N.Sequence([lambda x: K.cumsum(K.reshape(x, (2, -1, 1)), 1)])
    layer(X)
    assert_streams(layer_model(layer, (2, None, 1)), x=X)


def with_table(x):
    return x + K.constant(normal(20, 4), x.dtype)[K.arange(K.shape(x)[1])]


def by_feature(x):
    rows = K.reshape(K.swapaxes(x, 1, 2), (K.shape(x)[0] * 4, K.shape(x)[1], 1))
    y = K.reshape(add(rows, zeros(rows) + 1)[0], (K.shape(x)[0], 4, K.shape(x)[1]))
    return K.swapaxes(y, 1, 2)


RESTARTED = {
    **{name: SEQUENCES[name] for name in ("lstm", "running mean", "causal avg", "causal max")},
    **{name: SEQUENCES[name] for name in ("time first", "difference", "first", "cumprod")},
    **{name: SUMMARIES[name] for name in ("avg", "last valid")},
    "positions": lambda: [with_table, causal()],
    "merged rows": lambda: [by_feature],
}


@pytest.mark.parametrize("name", RESTARTED)
@pytest.mark.parametrize("rows", [None, 2])
def test_zeros_in_one_row_of_the_states_restart_that_row(name, rows, tmp_path):
    model, live = with_layer(tmp_path / "m", N.Sequence(RESTARTED[name]()), (rows, None, 4))
    x, stream = normal(2, 8, 4), model.stream()
    stream(x=x[:, :4])
    other = copy.copy(stream)
    other.reset([1])
    for value in stream.states.values():
        value[1] = 0
    y = stream(x=x[:, 4:])["y"]
    assert_same(other(x=x[:, 4:])["y"], y)
    assert_same(y[0], live(x)[0][-len(y[0]) :], 1e-5)
    assert_same(y[1], live(x[:, 4:])[1], 1e-5)


def test_a_count_that_rows_share_inside_a_loop_raises_once_they_differ():
    x = sequence()
    _, y = K.scan(lambda n, item: (n + 1, item * n), 1.0, K.swapaxes(x, 0, 1))
    model = exported({"x": x}, {"y": K.swapaxes(y, 0, 1)})
    assert_streams(model, x=X)
    stream = model.stream()
    stream(x=X)
    for value in stream.states.values():
        value[1] = 0
    with pytest.raises(ValueError, match="began at different times"):
        stream(x=X)


@pytest.mark.parametrize(("steps", "with_loop"), [(1, True), (4, True), (1, False)])
def test_a_causal_convolution_along_a_fixed_axis_never_forgets(tmp_path, steps, with_loop):
    x, h = K.placeholder((1, steps, 1)), K.placeholder((1, 1))
    run = add(pairs(x), h)
    graph = ({"x": x, "h": h}, {"y": run[0], "last": run.final[0]}, {"h": "last"})
    graph = graph if with_loop else ({"x": x}, {"y": pairs(x)})
    deploy.export(tmp_path / "fixed", *graph)
    model = deploy.Model(tmp_path / "fixed")
    for use in (model.stream, lambda: model.to_c(tmp_path / "fixed.c")):
        with pytest.raises(ValueError, match="causal convolution.*fixed size.*None"):
            use()
    deploy.export(tmp_path / "frames", *graph, time={})
    assert deploy.Model(tmp_path / "frames").stream()(x=np.ones(x.shape))["y"][0, 0] == 1
