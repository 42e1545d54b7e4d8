"""`export_layer`: a stream in any chunks gives what the layer gives for the whole, or raises."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from examples.cells import GALLERY
from odin import backend as K, config, deploy, nnet as N
from odin.utils import tensorfile
from tests.helpers import assert_same, normal

FREE = (None, None, 4)
COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "24")) // 2


def pad(x, before, after=0, **options):
    return K.pad(x, [(0, 0), (before, after), (0, 0)], **options)


def causal(size=3, **options):
    return N.Conv(4, size, pad="causal", **options)


def by_hand(x):
    past = pad(x, 4, constant_values=0.5)
    return past[:, :-4] - 2 * past[:, 2:-2] + past[:, 4:]


def running_mean(x):
    return K.cumsum(x, 1) / K.cast(K.arange(K.shape(x)[1]) + 1, x.dtype)[:, None]


def settle(x):
    return K.scan(lambda h, k: (K.tanh(h + x * k), h), K.zeros_like(x), np.linspace(0, 1, 20))[0]


def halve(x):
    rows = K.while_loop(
        lambda h: K.max(abs(h), 1) > 0.3, lambda h: h / 2, K.reshape(x, (-1, 4)), 20
    )
    return K.reshape(rows, K.shape(x))


@K.custom_gradient
def sign(x):
    return K.sign(x), lambda dy: dy * K.cos(x)


@N.rnn_decorator(sequences="x", states="h")
def leaky(x, h):
    return 0.8 * h + x


def frame_indices(steps, size, hop):
    return K.arange((steps - size) // hop + 1)[:, None] * hop + np.arange(size)


def frames(x, size, hop):
    """`(batch, frames, size, 4)`."""
    return x[:, frame_indices(K.shape(x)[1], size, hop)]


def overlap_add(parts, hop):
    batch, count, size, _ = K.shape(parts)
    steps = (count - 1) * hop + size
    return K.scatter_add(K.zeros((batch, steps, 4)), frame_indices(steps, size, hop), parts, 1)


def through_frames(x, size=5, hop=2):
    parts = K.tanh(frames(pad(x, size - hop), size, hop) * normal(size, 1))
    return overlap_add(parts, hop)[:, : hop - size]


def end_to_end(x):
    x = pad(x, 2)
    indices = K.reshape(frame_indices(K.shape(x)[1], 4, 2), (-1,))
    return K.scatter_add(K.zeros_like(x), indices, K.tanh(x[:, indices]), 1)[:, :-2]


def taps(x):
    return K.max(pad(x, 9)[:, K.arange(K.shape(x)[1]) + np.array([[9], [0], [4]])], 1)


def by_hops(x):
    hops = K.reshape(pad(x, 2), (K.shape(x)[0], -1, 8))
    parts = K.tanh(hops[:, :-1] - 2 * hops[:, 1:])
    return K.reshape(pad(parts, 0, 1) + pad(parts * parts, 1), (K.shape(x)[0], -1, 4))[:, :-2]


def bands(*parts):
    """`parts` on an image of two bands."""
    return [
        lambda x: K.reshape(x, (*K.shape(x)[:2], 2, 2)),
        *parts,
        lambda x: K.sum(x, 2),
    ]


class Masked(N.Layer):
    """It finds its mask and its resets in its input."""

    def __init__(self, **options):
        self.rnn = N.LSTM(4, learn_state=True, **options)

    def call(self, x):
        return self.rnn(x, mask=x[..., 0] > -0.5, reset=x[..., 1] > 1)


def nested():
    inner = N.MultiRNNCell([N.GRUCell(4, learn_state=True), N.RNNCell(4)])
    cells = [N.LSTMCell(4, learn_state=True), N.ResidualWrapper(inner)]
    return N.RNN(N.DropoutWrapper(N.MultiRNNCell(cells), 0.5))


# Each keeps four features, so that any may follow any other.
SEQUENCES = {
    "lstm": lambda: [N.LSTM(4, learn_state=True)],
    "gru": lambda: [N.GRU(4)],
    "nested": lambda: [nested()],
    "masked": lambda: [Masked()],
    "per step": lambda: [N.Dense(4), N.BatchNorm(), N.LayerNorm(), N.Dropout(0.5), K.softmax],
    "causal": lambda: [causal()],
    "dilated": lambda: [causal(2, dilation=5, groups=2)],
    "strided": lambda: [causal(5, strides=2, dilation=2)],
    "frames": lambda: [N.Conv(4, 3, strides=3)],
    "sparse": lambda: [N.Conv(4, 1, strides=2, pad="same")],
    "pool": lambda: [N.Pool(2)],
    "same pool": lambda: [N.Pool(2, "avg", pad="same"), N.Pool(2, pad="same")],
    "causal max": lambda: [N.Pool(3, strides=1, pad="causal")],
    "causal avg": lambda: [N.Pool(4, "avg", strides=2, pad="causal")],
    "branches": lambda: [N.Merge("sum", [causal(), N.GRU(4), lambda x: x])],
    "padded": lambda: [lambda x: pad(x, 2), N.Conv(4, 3)],
    "padded twice": lambda: [lambda x: pad(pad(x, 1), 3), N.Conv(4, 3), N.Conv(4, 3)],
    "chomp": lambda: [lambda x: pad(x, 2, 2), N.Conv(4, 3), K.tanh, lambda x: x[:, :-2]],
    "by hand": lambda: [by_hand],
    "delay": lambda: [lambda x: K.concatenate([K.ones_like(x[:, :1]), x[:, :-1] * 2], 1)],
    "difference": lambda: [lambda x: pad(sign(x[:, 1:] - x[:, :-1]) + 3, 1)],
    "delayed same": lambda: [N.Conv(4, 3, pad="same"), lambda x: pad(x, 1)[:, :-1]],
    "first": lambda: [lambda x: x - x[:, :1]],
    "from first": lambda: [lambda x: leaky(x, x[:, 0])[0]],
    "running mean": lambda: [running_mean],
    "cumprod": lambda: [lambda x: K.cumprod(K.cos(x), 1)],
    "decimate": lambda: [lambda x: x[:, 1::2]],
    "repeat": lambda: [lambda x: K.repeat(x, 2, 1)],
    "stack frames": lambda: [lambda x: K.reshape(x, (K.shape(x)[0], -1, 8)), N.Dense(4)],
    "folded": lambda: [lambda x: K.reshape(K.tanh(K.reshape(x, (-1, 4)) + 1), K.shape(x))],
    "time first": lambda: [lambda x: K.swapaxes(K.cumsum(K.swapaxes(x, 0, 1), 0), 0, 1)],
    "inner loop": lambda: [settle],
    "inner while": lambda: [halve],
    "transposed": lambda: [N.ConvTranspose(4, 5, 2, "causal", groups=2)],
    "transposed dilated": lambda: [N.ConvTranspose(4, 3, 1, "causal", 4), N.Pool(2)],
    "transposed both": lambda: [N.Pool(2), N.ConvTranspose(4, 2, 2, "causal", 3)],
    "transposed sparse": lambda: [N.Pool(3), N.ConvTranspose(4, 2, 3, "causal")],
    "transposed image": lambda: bands(N.ConvTranspose(4, (3, 2), (1, 2), "causal")),
    "transposed chomp": lambda: [N.ConvTranspose(4, 4, 2), K.tanh, lambda x: x[:, :-2]],
    "framed": lambda: [through_frames],
    "end to end": lambda: [end_to_end],
    "by hops": lambda: [by_hops],
    "taps": lambda: [taps],
    "window": lambda: [N.MultiHeadAttention(2, causal=True, window=3)],
    "long window": lambda: [N.MultiHeadAttention(1, causal=True, window=12)],
    "long past": lambda: [causal(3, dilation=9)],
}
SUMMARIES = {
    "last state": lambda: [N.LSTM(4, return_sequences=False), N.Dense(2)],
    "last valid": lambda: [Masked(return_sequences=False)],
    "last": lambda: [N.GlobalPool("last")],
    "avg": lambda: [N.GlobalPool("avg")],
    "max": lambda: [lambda x: x - 9, N.GlobalPool("max")],
    "prod": lambda: [lambda x: K.prod(1 + K.tanh(x) / 9, 1)],
}
# With what the error must say.
REFUSED = {
    "same": (lambda: [N.Conv(4, 3, pad="same", name="wide"), N.GRU(4)], "'wide'.*looks ahead"),
    "valid": (lambda: [causal(), N.Conv(4, 2), K.tanh], r"'conv'> \(layers.1\).*looks ahead"),
    "pool": (lambda: [N.Pool(3, strides=2, pad="same")], "Pool.*looks ahead"),
    "backwards": (lambda: [N.GRU(4, backwards=True)], "GRU.*runs backwards"),
    "both ways": (lambda: [N.Bidirectional(N.GRU(2))], "gru_backward.*Bidirectional"),
    "attention": (lambda: [N.MultiHeadAttention(2, causal=True)], "MultiHeadAttention"),
    "centred": (lambda: [lambda x: x - K.mean(x, 1, keepdims=True)], "lambda.*whole sequence"),
    "scaled": (lambda: [lambda x: x / K.shape(x)[1]], "whole sequence"),
    "from last": (lambda: [lambda x: leaky(x, x[:, -1])[0]], "leaky.*whole sequence"),
    "until": (lambda: [lambda x: leaky(x, x[:, 0], until=lambda h: h[:, 0] > 2)[0]], "stop early"),
    "second": (lambda: [lambda x: x - x[:, 1, None]], "looks ahead"),
    "advance": (lambda: [lambda x: pad(x, 0, 1)[:, 1:]], "looks ahead"),
    "longer": (lambda: [lambda x: pad(x, 1), N.GRU(4)], "out of step"),
    "flip": (lambda: [lambda x: x[:, ::-1]], "flip"),
    "roll": (lambda: [lambda x: K.roll(x, 1, 1)], "mixes"),
    "reflect": (lambda: [lambda x: pad(x, 2, mode="reflect"), N.Conv(4, 3)], "op of pad"),
    "half": (lambda: [lambda x: x[:, : K.shape(x)[1] // 2]], "mixes"),
    "twice": (lambda: [lambda x: K.concatenate([x, x], 1)], "mixes"),
    "tile": (lambda: [lambda x: K.tile(x, (1, 2, 1))], "mixes"),
    "sort": (lambda: [lambda x: K.take_along_axis(x, K.argsort(x, 1), 1)], "argsort"),
    "scrambled": (
        lambda: [lambda x: K.reshape(K.swapaxes(x, 1, 2), K.shape(x))],
        "mixes",
    ),
    "across rows": (
        lambda: [lambda x: K.reshape(K.cumsum(K.reshape(x, (-1, 4)), 0), K.shape(x))],
        "cumsum",
    ),
    "inner delay": (
        lambda: [lambda x: K.scan(lambda h, _: (pad(h, 1)[:, :-1], None), x, length=20)[0]],
        "loop",
    ),
}


@pytest.fixture(autouse=True)
def _exact_and_quick():
    config.update(floatx="float64", fusion=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.safetensors"


def exported(path, layer, shape=FREE, dtype=None):
    """The model, and the live layer as a function. Its weights are random, initial states too."""
    x = K.placeholder((shape[0], None, *shape[2:]), dtype)
    y = layer(x)
    for seed, variable in enumerate(layer.variables):
        variable.set_value(variable.get_value() + 0.3 * normal(*variable.shape, seed=seed))
    deploy.export_layer(path, layer, shape, dtype)
    return deploy.Model(path), K.function([x], y)


def check_stream(model, live, features=(4,), summary=False, seed=0, chunks=None):
    stride, least, _ = model._program.streaming
    counts = np.random.default_rng(seed).permutation([1, 1, 1, 2, 3, 7])
    ends = np.cumsum(chunks or np.maximum(counts, -(-least // stride)) * stride)
    x, stream, pieces = normal(2, ends[-1], *features, seed=seed), model.stream(), []
    assert_same(model(x=x)["y"], live(x), 1e-10)
    for start, end in zip([0, *ends], ends, strict=False):
        pieces.append(stream(x=x[:, start:end])["y"])
        if summary:
            assert_same(pieces[-1], live(x[:, :end]), 1e-10)
    if not summary:
        assert_same(np.concatenate(pieces, 1), live(x), 1e-10)


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_stream_gives_the_whole_sequence(name, path):
    model, live = exported(path, N.Sequence(SEQUENCES[name]()))
    check_stream(model, live)
    assert model._program.streaming.least <= model._program.streaming.stride <= 4
    if name not in ("stack frames", "by hops"):  # a whole sequence need not fit the strides
        assert_same(model(x=normal(3, 11, 4))["y"], live(normal(3, 11, 4)), 1e-10)


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_summary_is_that_of_the_sequence_so_far(name, path):
    layer = N.Sequence([causal(strides=2), *SUMMARIES[name]()])
    check_stream(*exported(path, layer), summary=True)


@pytest.mark.parametrize("name", GALLERY)
def test_the_gallery(name, path):
    features = GALLERY[name].features
    model, live = exported(path, N.RNN(GALLERY[name].make()), (None, None, *features))
    check_stream(model, live, features)


@pytest.mark.parametrize("seed", range(COUNT))
def test_compositions(seed, path):
    rng = np.random.default_rng(seed)
    makers = [*rng.choice([*SEQUENCES.values()], 3), *rng.choice([*SUMMARIES.values()], seed % 2)]
    layer = N.Sequence([part for make in makers for part in make()])
    check_stream(*exported(path, layer), summary=seed % 2, seed=seed)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_stream_still_runs_and_names_the_part(name, path):
    make, message = REFUSED[name]
    model, live = exported(path, N.Sequence(make()))
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
    assert_same(model(x=normal(2, 6, 4))["y"], live(normal(2, 6, 4)), 1e-10)
    for start in (model.stream, pickle.loads(pickle.dumps(model)).stream):
        with pytest.raises(ValueError, match=f"cannot stream: .*{message}"):
            start()


def test_in_kernels_in_float32_with_integer_inputs(path):
    config.update(floatx="float32", fusion=True)
    layer = N.Sequence([N.Embedding(9, 4), causal(), N.LSTM(4, learn_state=True)])
    model, live = exported(path, layer, (None, None), "int64")
    ids, stream = np.arange(18).reshape(2, 9) % 7, model.stream()
    pieces = [stream(x=ids[:, t : t + 1])["y"] for t in range(9)]
    assert_same(np.concatenate(pieces, 1), live(ids), 1e-5)


def test_images_in_time(path):
    layer = N.Sequence([N.Conv(3, (3, 2), (2, 1), "causal"), N.Pool((1, 2)), N.GlobalPool()])
    check_stream(*exported(path, layer, (None, None, None, 2)), features=(5, 2), summary=True)


def test_empty_chunks_change_nothing(path):
    layer = N.Sequence([causal(), N.Pool(2, strides=1, pad="causal"), nested()])
    check_stream(*exported(path, layer), chunks=[0, 2, 0, 3])


def test_a_fixed_shape_is_the_chunk(path):
    model, live = exported(path, N.Sequence([causal(strides=2), nested()]), (2, 4, 4))
    assert model.inputs["x"].shape == (2, 4, 4) and model.outputs["y"].shape == (2, 2, 4)
    assert not any(None in spec.shape for spec in model.inputs.values())
    x, stream = normal(2, 12, 4), model.stream()
    pieces = [stream(x=chunk)["y"] for chunk in np.split(x, 3, 1)]
    assert_same(np.concatenate(pieces, 1), live(x), 1e-10)


@pytest.mark.parametrize(
    ("parts", "shape"),
    [
        (lambda: [N.GRU(2), N.Flatten(), N.Dense(2)], (None, 5, 4)),
        (lambda: [lambda x: x + np.arange(5.0)[:, None]], (None, 5, 4)),
        (lambda: [lambda x: x / x.shape[1]], (None, 5, 4)),
        (lambda: [N.Dense(2)], (None, 5)),
        (lambda: [N.Dense(2)], (2,)),
    ],
)
def test_a_layer_for_one_length_runs_but_does_not_stream(parts, shape, path):
    layer, x = N.Sequence(parts()), normal(2, *shape[1:])
    y = layer(x).eval()
    deploy.export_layer(path, layer, shape)
    assert_same(deploy.Model(path)(x=x)["y"], y, 1e-10)
    with pytest.raises(ValueError, match="cannot stream"):
        deploy.Model(path).stream()


def test_a_chunk_that_does_not_fit_raises_and_changes_nothing(path):
    model, live = exported(path, N.Sequence([causal(strides=2), N.Pool(3), N.GRU(4)]))
    x, stream = normal(2, 12, 4), model.stream()
    for start in (0, 6):
        with pytest.raises(ValueError, match="x has 4 steps.*multiple of 6.*Collect 6"):
            stream(x=x[:, :4])
        y = stream(x=x[:, start : start + 6])["y"]
    assert_same(y, live(x)[:, 1:], 1e-10)
    with pytest.raises(ValueError, match="state '.*_0' has shape"):
        stream(x=x[:1])
    results = model(x=x[:, :7])
    with pytest.raises(ValueError, match="multiple of 6"):  # the graph itself checks too
        model(x=x, **{name: results[output] for name, output in model.states.items()})


def test_a_chunk_that_is_too_short_raises(path):
    layer = N.Sequence([lambda x: pad(x[:, :-3], 3)])
    model, live = exported(path, layer)
    check_stream(model, live)
    assert_same(model(x=normal(1, 2, 4))["y"], live(normal(1, 2, 4)))
    with pytest.raises(ValueError, match="at least 3"):
        model.stream()(x=normal(1, 2, 4))


def test_the_interface_and_a_state_that_is_given(path):
    layer, x, h = N.GRU(4, learn_state=True), normal(2, 3, 4), normal(2, 4)
    exported(path, layer)
    with K.training():
        deploy.export_layer(path, N.Sequence([layer, N.Dropout(0.5)]), FREE, metadata={"a": 1})
    model = deploy.Model(path)
    assert model.states == {"steps": "next_steps", "gru_0": "next_gru_0"}
    assert model.metadata == {"a": 1}
    assert_same(model.stream(gru_0=h)(x=x)["y"], layer(x, state=h).eval(), 1e-10)


def test_weights_that_wait_for_the_first_call_are_exported(path):
    trained, loaded, x = N.Sequence([N.GRU(4)]), N.Sequence([N.GRU(4)]), normal(2, 3, 4)
    y = trained(x).eval()
    loaded.set_named_weights({key: v.get_value() for key, v in trained.named_variables().items()})
    deploy.export_layer(path, loaded, FREE)
    assert_same(deploy.Model(path)(x=x)["y"], y, 1e-10)


def test_mistakes_leave_no_file(path):
    with pytest.raises(ValueError, match="not built"):
        deploy.export_layer(path, N.Sequence([N.LSTM(4, learn_state=True)]), FREE)
    with pytest.raises(TypeError, match="takes a layer"):
        deploy.export_layer(path, K.tanh, FREE)
    with pytest.raises(TypeError, match="one tensor"):
        deploy.export_layer(path, N.Sequence([lambda x: (x, x)]), FREE)
    assert not path.exists()


@pytest.mark.parametrize("stream", [[], {"stride": 0, "least": 0, "problem": None}, {"stride": 1}])
def test_a_file_with_an_unsound_stream_is_refused(stream, path):
    exported(path, N.GRU(4))
    document, arrays = tensorfile.read(path, "model", 1)
    del document["kind"], document["version"]
    tensorfile.write(path, "model", 1, document | {"stream": stream}, arrays)
    with pytest.raises(deploy.FormatError, match="stream"):
        deploy.Model(path)


def test_a_stored_file_still_streams():
    """It holds the running sum of `Pool(3, strides=2, pad="causal")`."""
    stream = deploy.Model(Path(__file__).parent / "fixtures/layer_v1.safetensors").stream()
    pieces = [stream(x=np.reshape(x, (1, 2, 1)))["y"].item() for x in ([-1, 5], [2, 0], [1, 9])]
    assert pieces == [-1, 4, 6]
    with pytest.raises(ValueError, match="multiple of 2"):
        stream(x=np.zeros((1, 1, 1)))


def random_part(rng):
    a, b, c = (int(n) for n in rng.integers(0, 4, 3))
    padding = str(rng.choice(["causal", "same", "valid"]))
    parts = [
        *[lambda: lambda x: pad(x, a, b // 2, constant_values=c % 2)] * 3,
        *[lambda: lambda x: x[:, a // 2 : -b or None : 1 + c // 3]] * 2,
        lambda: lambda x: pad(x[:, a : -b or None], a + b),
        lambda: lambda x: pad(x, a, max(c - a, b))[:, c : c + K.shape(x)[1]] + x,
        lambda: N.Conv(4, a + 1, b // 2 + 1, padding, c // 2 + 1),
        lambda: N.Pool(a + 1, "avg" if c % 2 else "max", b + 1, padding),
        lambda: N.Sequence(rng.choice([*SEQUENCES.values()])()),
    ]
    return parts[rng.integers(len(parts))]()


def test_any_padding_and_slicing_streams_rightly_or_raises(path):
    streamed = 0
    for seed in range(4 * COUNT):
        rng, summary = np.random.default_rng(seed), seed % 3 == 0
        parts = [random_part(rng) for _ in range(rng.integers(1, 5))]
        layer = N.Sequence(parts + rng.choice([*SUMMARIES.values()])() * summary)
        model, live = exported(path, layer)
        stride, least, problem = model._program.streaming
        if problem is None:
            streamed += 1
            try:
                check_stream(model, live, summary=summary, seed=seed)
            except (ValueError, IndexError):  # a chunk that the layer itself is too wide for
                with pytest.raises((ValueError, IndexError)):
                    live(normal(2, max(1, -(-least // stride)) * stride, 4))
    assert streamed >= COUNT // 2
