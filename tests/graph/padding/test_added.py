"""Padding that `Trainer` adds: what the graph shows to be harmless, and what it must not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from odin import backend as K, config, nnet as N, training as T
from odin.training.data.batches import Dataset
from odin.training.graphs.forward import Forward
from tests.graph.padding.models import PARTS, SKIPPING, WINDOWS, Ignoring, With
from tests.helpers import normal

ROWS = [normal(n, 2, seed=n) for n in (5, 9)]
IDS = [np.array([2, 3, 1]), np.array([1, 2, 3, 3, 1])]


@pytest.fixture(autouse=True)
def _without_kernels():
    with config.override(fusion=False):
        yield


def hidden(*parts):
    """`parts`, in a layer that takes no mask."""
    return With(lambda x, part: part(x), N.Sequence(parts))


def trainer(model, loss=N.losses.squared_error):
    return T.Trainer(model, loss, T.SGD(0.1))


def is_harmless(model, x=ROWS):
    with K.training():
        return Forward(model, Dataset(x, None).signature).is_harmless([])


@K.custom_gradient
def spike(v):
    return K.cast(v > 0, v.dtype), lambda dy: dy / (1 + 10 * abs(v)) ** 2


@K.custom_gradient
def centred_gradient(v):
    return v, lambda dy: dy - K.mean(dy, 1, keepdims=True)


@K.custom_gradient
def gradient_across_rows(v):
    return v, lambda dy: dy - K.sum(dy, 0, keepdims=True)


def along_time(step):
    """`step(h, v)` for each time."""

    def run(x):
        _, ys = K.scan(lambda h, v: (step(h, v),) * 2, K.zeros_like(x[:, 0]), K.swapaxes(x, 0, 1))
        return K.swapaxes(ys, 0, 1)

    return run


def repeated(step):
    """`step(h, x)` on whole sequences, in a loop that runs along something else."""
    return lambda x: K.scan(lambda h, _: (step(h, x), None), K.zeros_like(x), length=20)[0]


HARMLESS = {
    **{name: PARTS[name] for name in [*SKIPPING, *WINDOWS, "global max", "global last", "sum"]},
    **{name: PARTS[name] for name in ["merged", "delay", "same", "cumsum back", "stacked rows"]},
    **{name: PARTS[name] for name in ["position", "causal attention", "prepend", "first"]},
    "valid windows": lambda: N.Sequence([N.Conv(2, 2, 2), N.Pool(2, "avg"), N.GlobalPool()]),
    "training": lambda: N.Sequence([N.BatchNorm(), N.Dropout(0.5), N.Noise(), N.LayerNorm()]),
    "images": lambda: N.Sequence(
        [lambda x: x[..., None], N.Conv(2, 3, 2, "same"), N.Pool(2, "avg", pad="same")]
    ),
    "causal": lambda: hidden(
        N.Conv(2, 3, pad="causal"), N.LSTM(2, layer_norm=True), N.MultiHeadAttention(1, True)
    ),
    "activations": lambda: hidden(
        N.Dense(2), N.gelu, N.softsign, N.elu, K.softplus, N.antirectify, K.softmax, K.log
    ),
    "a surrogate gradient": lambda: hidden(N.Dense(2), spike),
    "a surrogate gradient in a step": lambda: along_time(lambda h, v: spike(h + v)),
    "another loop": lambda: repeated(lambda h, x: K.tanh(h + x)),
    "rows that mix once time is gone": lambda: lambda x: x + K.sum(K.sum(x, 1), 0),
    "a difference": lambda: N.Sequence([lambda x: x[:, 1:] - x[:, :-1], N.GRU(2)]),
}
HARMFUL = {
    **{name: PARTS[name] for name in ["mean", "last", "max", "flip", "length", "roll", "append"]},
    **{name: PARTS[name] for name in ["forgotten", "ignored", "final", "scan back", "strided"]},
    "a window after a bias": lambda: hidden(N.Dense(2), N.Conv(2, 3, pad="same")),
    "statistics": lambda: hidden(N.BatchNorm()),
    "unmasked attention": lambda: hidden(N.MultiHeadAttention(1)),
    "a mean over rows": lambda: lambda x: x - K.sum(x, 0),
    "rows that mix in another loop": lambda: repeated(lambda h, x: x + K.sum(h, 0)),
    "a loop along the rows": lambda: lambda x: K.scan(lambda h, v: (h + v,) * 2, 0 * x[0], x)[1],
    "rows that mix after a loop": lambda: hidden(N.GRU(2), lambda x: x - K.sum(x, 0)),
    "rows that mix after a composite op": lambda: lambda x: x - K.sum(K.mish(x), 0),
    "each row with each": lambda: lambda x: K.einsum("btf,ctf->bc", x, x),
    "a gradient across rows": lambda: gradient_across_rows,
    "a gradient across rows in a step": lambda: along_time(lambda h, v: gradient_across_rows(v)),
    "a fixed position": lambda: lambda x: x[:, 3],
    "0 / 0 in a gradient": PARTS["unit"],
    "a root at 0": lambda: With(lambda x, dense: K.sqrt(abs(dense(x))), N.Dense(2, b_init=None)),
    "a gradient across time": lambda: hidden(N.Dense(2), centred_gradient),
    "an index in the padding": lambda: hidden(
        lambda x: K.cast(abs(x) > 0, "int64") - 1, N.Embedding(2, 2)
    ),
    "two time axes": lambda: lambda x: x @ x.mT,
    "flattened": N.Flatten,
}


@pytest.mark.parametrize("name", [*HARMLESS, *HARMFUL])
def test_what_the_graph_shows(name):
    model = N.Sequence([N.Dense(2), (HARMLESS | HARMFUL)[name]()])
    assert is_harmless(model) == (name in HARMLESS)


def test_rows_of_one_length_need_no_proof():
    assert is_harmless(hidden(PARTS["mean"]()), normal(2, 3, 2))


def test_translation_and_the_losses_of_whole_rows_keep_their_batches(monkeypatch):
    verdicts, judge = [], Forward.is_harmless
    monkeypatch.setattr(Forward, "is_harmless", lambda *a: verdicts.append(judge(*a)) or True)
    crf = N.CRF(4)
    trainer(N.Seq2Seq(4, 4, 2), N.losses.cross_entropy).fit((IDS, IDS[::-1]), IDS[::-1])
    trainer(N.Sequence([N.Embedding(4, 4), crf]), crf.loss).fit(IDS, IDS)
    trainer(N.Dense(4), N.losses.ctc).fit(ROWS, IDS)
    trainer(N.Dense(2)).fit(ROWS, ROWS, weights=[np.ones(5), np.arange(9.0)])
    assert verdicts == [True] * 4


def test_a_mean_and_a_forgotten_mask():
    ones = [np.ones((2, 1)), np.ones((5, 1))]
    assert trainer(N.Sequence([lambda h: K.mean(h, 1)])).predict(ones).tolist() == [[1], [1]]
    for wrap in (With, Ignoring):  # a new GRU rests on zeros, so the input is moved off them
        block = wrap(lambda x, rnn: rnn(x + 1), N.Bidirectional(N.GRU(2)))
        for found, row in zip(trainer(block).predict(iter([ROWS])), ROWS, strict=True):
            assert_allclose(found, block(row[None]).eval()[0], atol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, target, mask=None: K.mean((y - target) ** 2),
        lambda y, target, mask=None: K.mean((y - target) ** 2 * mask[..., None]),
    ],
)
def test_a_loss_that_would_count_the_padding(loss):
    targets = [row + 1 for row in ROWS]
    figures = trainer(N.Sequence([K.tanh]), loss).evaluate([(ROWS, targets)])
    errors = np.tanh(np.concatenate(ROWS)) - np.concatenate(targets)
    assert figures["loss"] == pytest.approx((errors**2).mean(), 1e-5)


class Towers(N.Layer):
    """It uses the first input's mask for both."""

    def __init__(self):
        self.rnn = N.GRU(2, return_sequences=False)

    def call(self, a, b, mask=None):
        return self.rnn(a, mask=mask) - self.rnn(b, mask=mask)


class Joined(N.Layer):
    def call(self, a, b, mask=None):
        return K.concatenate([a, b], -1)


def test_a_second_input_has_lengths_of_its_own():
    merged = N.Merge("sum", [N.GRU(2, return_sequences=False) for _ in range(2)])
    pairs = list(zip(ROWS, ROWS[::-1], strict=True))
    expected = [merged([a[None], b[None]]).eval()[0] for a, b in pairs]
    assert_allclose(trainer(merged).predict((ROWS, ROWS[::-1])), expected, atol=1e-6)
    assert is_harmless(merged, (ROWS, ROWS[::-1]))
    towers = Towers()
    expected = [towers(a[None], K.constant(b[None], "floatx")).eval()[0] for a, b in pairs]
    assert_allclose(trainer(towers).predict((ROWS, ROWS[::-1])), expected, atol=1e-6)


def test_inputs_that_are_joined_step_by_step_must_be_as_long():
    assert is_harmless(Joined(), (ROWS, ROWS))
    with pytest.raises(ValueError, match="differ in length"):
        trainer(Joined()).predict(iter([(ROWS, ROWS[::-1])]))


def test_a_step_that_mixes_rows_meets_no_padding():
    step = N.rnn_decorator(lambda x, h: h + K.mean(x, 0), sequences="x", states="h")
    model = N.Sequence([lambda x, mask: step(x, K.zeros_like(x[:, 0]), mask=mask)[0]])
    for found, row in zip(trainer(model).predict(iter([ROWS])), ROWS, strict=True):
        assert_allclose(found, row.cumsum(0), atol=1e-6)


def test_a_mask_follows_a_window_that_was_changed():
    conv, mask = N.Conv(1, 3), np.ones((1, 5), bool)
    conv.pad = "same"
    assert conv.output_mask(mask).shape == (1, 5)


@pytest.mark.parametrize(
    "masked",
    [
        lambda s, mask, fill: K.where(mask, s, fill),
        lambda s, mask, fill: s + (1 - K.cast(mask, s.dtype)) * fill,
        lambda s, mask, fill: s - -fill * (1 - K.cast(mask, s.dtype)),
    ],
)
def test_a_fill_of_minus_a_billion_masks_a_softmax_or_a_maximum(masked):
    class Attending(N.Layer):
        def __init__(self, fill):
            self.fill, self.score = fill, N.Dense(2)

        def call(self, x, mask=None):
            scores = masked(self.score(x), mask[..., None], self.fill)
            return K.sum(K.softmax(scores, 1) * x, 1) + K.max(scores, 1)

    assert is_harmless(Attending(-1e9)) and not is_harmless(Attending(-10))
    model = Attending(-1e9)
    alone = [model(x[None], mask=K.ones((1, len(x)), "bool")).eval()[0] for x in ROWS]
    assert_allclose(trainer(model).predict(ROWS), alone, rtol=1e-5)
