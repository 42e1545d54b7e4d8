"""Generated models, cut into random chunks in every way, against the whole sequence."""

import os

import numpy as np
import pytest

from odin import backend as K, config, nnet as N, training as T
from odin.deploy import cutting
from odin.graph.ops.convolution import PADS
from odin.graph.streaming import rings
from tests.deploy.c.building import exported, layer_model, runs
from tests.deploy.test_delay import AHEAD
from tests.deploy.test_export_layer import SEQUENCES, random_part
from tests.deploy.test_streams import BY_HAND, in_onnx
from tests.helpers import assert_same, normal

COUNT = int(os.environ.get("ODIN_TEST_PROGRAMS", "24")) // 4
FIRST = int(os.environ.get("ODIN_TEST_SEED", "0")) * 10**6
ROWS = 2
SANITIZED = ("-fsanitize=address",) if "ODIN_TEST_CC" not in os.environ else ()


@pytest.fixture(autouse=True)
def _short_pasts_are_rings_too(seed, monkeypatch):
    if seed % 3:
        monkeypatch.setattr(rings, "_LEAST_COUNT", 1)
        monkeypatch.setattr(rings, "_gains", lambda *_: True)


class Generated(N.Layer):
    """Parts that keep four features. A loop or a context may take its state from `given`."""

    def __init__(self, rng):
        makers = [
            lambda: N.Sequence(rng.choice([*SEQUENCES.values()])()),
            lambda: N.Sequence([random_part(rng)]),
            lambda: N.GRU(4),
            lambda: N.LSTM(4),
            lambda: rng.choice(BY_HAND),
        ]
        self.parts = [rng.choice(makers)() for _ in range(rng.integers(2, 5))]
        self.readout = N.Dense(4)

    def call(self, x):
        return self.run(x, lambda shape: None)[0]

    def run(self, x, given):
        """The output, and the next value of each state that `given(shape)` made."""
        nexts = {}

        def start(*shape):
            state = given(shape)
            return K.zeros((K.shape(x)[0], *shape)) if state is None else state

        for part in self.parts:
            if isinstance(part, N.LSTM):
                h, c = start(4), start(4)
                x, (nexts[h], nexts[c]) = part.run(x, state=(h, c))
            elif isinstance(part, N.GRU):
                x, nexts[h] = part.run(x, state=(h := start(4)))
            elif isinstance(part, N.Layer):
                x = part(x)
            elif (state := given((2, 1))) is not None:
                y, nexts[state] = part(K.tanh(x[..., :1]), state)
                x = x + y
        return self.readout(x), nexts


def with_states(layer, share, rng):
    """The model from `export`, in which about that `share` of the states is the user's."""
    x, states = K.placeholder((None, None, 4)), {}

    def given(shape):
        if rng.random() < share:
            return states.setdefault(f"s{len(states)}", K.placeholder((None, *shape)))
        return None

    y, nexts = layer.run(x, given)
    outputs = {"y": y} | {f"new_{name}": nexts[state] for name, state in states.items()}
    feeds = {name: f"new_{name}" for name in states}
    return exported({"x": x} | states, outputs, states=feeds, time={"x": 1})


def unit_of(model):
    """The shortest chunk of which all multiples fit, or None if the model cannot stream."""
    stride, least, problem = model._program.cut().streaming
    return None if problem else stride * max(-(-least // stride), 1)


def check_stream(model, unit, rng):
    ends = np.cumsum(rng.permutation([1, 1, 2, 3])) * unit
    x, stream = normal(ROWS, ends[-1], 4, seed=unit), model.stream()
    chunks = np.split(x, ends[:-1], 1)
    assert_same(np.concatenate([stream(x=c)["y"] for c in chunks], 1), model(x=x)["y"], 1e-9)
    stream.reset([1])
    y = stream(x=x)["y"]
    assert_same(y[0], model(x=np.tile(x, (1, 2, 1)))["y"][0, -len(y[0]) :], 1e-9)
    assert_same(y[1], model(x=x)["y"][1], 1e-9)


def streamable(seed):
    """The first layer from `seed` on that streams, its model, and its shortest chunk."""
    rng = np.random.default_rng(FIRST + seed)
    while True:
        layer = Generated(rng)
        layer(K.placeholder((None, None, 4)))
        for i, variable in enumerate(layer.variables):
            variable.set_value(variable.get_value() + 0.2 * normal(*variable.shape, seed=i))
        model = layer_model(layer, (None, None, 4))
        if unit := unit_of(model):
            return layer, model, unit * -(-8 // unit), rng  # long enough for every window
        with pytest.raises(ValueError, match="cannot stream"):
            with_states(layer, 0, rng).stream()


@pytest.mark.parametrize("seed", range(COUNT))
def test_every_way_to_cut_time_gives_the_whole_sequence(seed, tmp_path):
    config.update(floatx="float64", fusion=False)
    layer, whole, unit, rng = streamable(seed)
    models = [whole, *(with_states(layer, share, rng) for share in (0, 0.5, 1))]
    for model in models:
        check_stream(model, unit, rng)

    x, model = normal(ROWS, 3 * unit, 4), models[seed % 4]
    frames, expected = [{"x": chunk} for chunk in np.split(x, 3, 1)], model(x=x)["y"]
    if seed % 2:
        in_c = [outputs["y"] for _, outputs in runs(model, frames)]
        assert_same(np.concatenate(in_c, 1), expected, 1e-9)
    in_file = [outputs["y"] for outputs in in_onnx(model, frames, tmp_path)]
    assert_same(np.concatenate(in_file, 1), expected, 1e-6)

    for part in (N.Dropout, N.BatchNorm, N.DropoutWrapper):
        if any(isinstance(each.owner, part) for each in N.core.tree.sublayers(layer)):
            return  # training gives other results on purpose
    trainer = T.Trainer(N.Sequence([layer, N.GRU(1)]), N.losses.squared_error, T.SGD(0))
    y = trainer.model(x).eval()
    assert trainer.fit(x, y, truncate=unit)["loss"][0] < 1e-18


def late_model(rng):
    """A model that streams with `delay=True`, its layer as a function, and its shortest chunk."""
    makers = [
        lambda: rng.choice([*SEQUENCES.values()])(),
        lambda: rng.choice([make for make, _ in AHEAD.values()])(),
        lambda: [random_part(rng)],
        lambda: [N.MultiHeadAttention(2, causal=True, window=int(rng.integers(1, 20)))],
        lambda: [N.ConvTranspose(4, *map(int, rng.integers(1, 4, 2)), rng.choice(PADS), 2)],
        lambda: [N.Conv(4, *map(int, rng.integers(1, 4, 2)), rng.choice(PADS), rng.integers(1, 7))],
    ]
    while True:
        layer = N.Sequence([x for make in rng.choice(makers, rng.integers(2, 5)) for x in make()])
        x = K.placeholder((None, None, 4))
        y = layer(x)
        for i, variable in enumerate(layer.variables):
            variable.set_value(variable.get_value() + 0.2 * normal(*variable.shape, seed=i))
        model = layer_model(layer, x.shape) if rng.random() < 0.5 else exported({"x": x}, {"y": y})
        stride, least, problem = cutting.delayed_cut(model._program).cut.streaming
        if not problem:
            return model, K.function([x], y), stride * max(-(-least // stride), 1)


@pytest.mark.parametrize("seed", range(COUNT))
def test_late_streams_whose_rows_start_again_give_the_whole_sequence(seed):
    config.update(floatx="float64", fusion=seed % 6 == 5)
    rng = np.random.default_rng([FIRST + seed, 1])
    model, live, unit = late_model(rng)
    stream, units = model.stream(delay=True), max(-(-120 // unit), 12)
    again = int(rng.integers(1, units))
    x = normal(ROWS, (again + units) * unit, 4, seed=seed)
    first, second = live(x), live(x[:, again * unit :])
    before = first.shape[1] - second.shape[1]  # the outputs for the steps before the reset
    expected = np.pad(first, [(0, 0), (stream.delay, 0), (0, 0)])
    expected[1, before:] = np.pad(second[1], [(stream.delay, 0), (0, 0)])

    cuts = {again, *rng.integers(1, again + units, 6), *range(again, again + 12)}
    pieces, ends = [], sorted(cuts)
    for start, chunk in zip([0, *ends], np.split(x, np.multiply(ends, unit), 1), strict=True):
        if start == again:
            stream.reset([1])
        pieces.append(stream(x=chunk)["y"])
    y = np.concatenate([*pieces, stream.flush()["y"]], 1)
    assert_same(y, expected[:, stream.delay :], 1e-9)

    each = next(n for n in (3, 2, 1) if again % n == 0)
    frames = [
        {"x": x[:, t * unit : (t + each) * unit]} for t in range(0, units + again - each, each)
    ]
    found = runs(model, frames, *SANITIZED, delay=True, resets={again // each: 1})
    y = np.concatenate([outputs["y"] for _, outputs in found], 1)
    assert_same(y, expected[:, : y.shape[1]], 1e-9)
