"""`STFT` and `InverseSTFT`: their values, streams, masks and padding."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import get_window

from odin import backend as K, config, nnet as N, training as T
from tests.deploy.c.building import layer_model, runs
from tests.helpers import Case, check_all, normal

OPTIONS = [(8, 2, "hann"), (7, 3, ("kaiser", 4)), (4, 4, "boxcar"), (3, 1, [1, -2, 0]), (1, 1, [2])]


@pytest.fixture(autouse=True)
def _no_kernels():
    with config.override(fusion=False):
        yield


def reference(x, size, hop, window):
    window = window if isinstance(window, list) else get_window(window, size)
    longer = np.pad(x, [(0, 0), (size, 0)])
    frames = [longer[:, end : end + size] for end in range(hop, x.shape[1] + 1, hop)]
    spectra = np.fft.rfft(np.stack(frames, 1) * window)
    return np.stack([spectra.real, spectra.imag], -1)


def late(x, size, hop):
    return np.pad(x, [(0, 0), (size - hop, 0)])[:, : x.shape[1] // hop * hop]


def test_frames_are_causal_and_the_pair_gives_the_signal_late():
    cases, x = [], normal(2, 13)
    for options in [*OPTIONS, (3, 5, "hamming")]:
        cases.append(Case(N.STFT(*options), lambda x, o=options: reference(x, *o), [x]))
    for options in OPTIONS:
        pair = N.Sequence([N.STFT(*options), N.InverseSTFT(*options)])
        cases.append(Case(pair, lambda x, o=options: late(x, *o[:2]), [x]))
    check_all(cases)


def test_a_signal_shorter_than_a_hop_has_no_frames():
    spectra = N.STFT(8, 4)(K.constant(np.ones((2, 3))))
    assert spectra.eval().shape == (2, 0, 5, 2)
    assert N.InverseSTFT(8, 4)(spectra).eval().shape == (2, 0)


def suppressor(size=10, hop=4):
    K.set_seed(0)
    mix = N.Sequence(
        [N.Reshape((-1, size + 2)), N.GRU(size + 2), N.Reshape((-1, size // 2 + 1, 2))]
    )
    model = N.Sequence([N.STFT(size, hop), mix, N.InverseSTFT(size, hop)])
    model(K.placeholder((None, None)))
    return model


def test_streams_give_the_whole_signal_in_python_and_in_c():
    model, x = layer_model(suppressor(), (None, None)), normal(1, 32, dtype="float32")
    whole, stream = model(x=x)["y"], model.stream()
    pieces = [stream(x=piece)["y"] for piece in np.split(x, [4, 16, 24], 1)]
    assert_allclose(np.concatenate(pieces, 1), whole, atol=1e-5)
    in_c = runs(model, [{"x": piece} for piece in np.split(x, 8, 1)])
    assert_allclose(np.concatenate([y["y"] for _, y in in_c], 1), whole, atol=1e-5)
    with pytest.raises(ValueError, match="multiple of 4"):
        stream(x=x[:, :3])


def test_under_a_mask_each_row_gets_what_it_would_alone():
    model, x = suppressor(), normal(5, 23, dtype="float32")
    starts, stops = np.array([[0, 0, 3, 6, 9], [23, 14, 23, 19, 9]])
    mask = (np.arange(23) >= starts[:, None]) & (np.arange(23) < stops[:, None])
    given, flags = K.placeholder((None, None)), K.placeholder((None, None), "bool")
    y = model(given, mask=flags)
    outputs = [y, model.output_mask(flags), K.gradients(K.sum(y**2), given)]
    masked, valid, gradient = K.function([given, flags], outputs)(np.where(mask, x, np.nan), mask)
    alone = K.function([given], model(given))
    for i, row in enumerate(x):
        assert_allclose(masked[i, valid[i]], alone(row[None, mask[i]])[0], atol=1e-5)
    assert not masked[~valid].any() and not gradient[~mask].any() and np.isfinite(gradient).all()


def test_a_frame_has_the_mean_weight_of_its_hop():
    assert N.STFT(4, 2).output_mask(np.array([[0, 1, 3, 2, 2, 5, 0.0]])).tolist() == [[2, 2, 0]]


class Unmasked(N.Layer):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def call(self, x):
        return self.model(x)


def test_rows_of_unequal_lengths_have_the_loss_that_they_have_alone():
    model, rows = suppressor(), [normal(n, dtype="float32") for n in (21, 8, 14)]
    targets = [row[: len(row) // 4 * 4] for row in rows]
    alone = np.concatenate([model(K.constant(row[None])).eval()[0] for row in rows])
    loss = T.Trainer(model, N.losses.squared_error, T.SGD()).evaluate(rows, targets)["loss"]
    assert_allclose(loss, np.mean((alone - np.concatenate(targets)) ** 2), rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda model: model, Unmasked])
def test_a_trainer_pads_signals_of_unequal_lengths(wrap):
    model, rows = suppressor(), [normal(n, dtype="float32") for n in (21, 8, 14)]
    trainer = T.Trainer(wrap(model), N.losses.squared_error, T.SGD())
    for row, y in zip(rows, trainer.predict(rows), strict=True):
        assert_allclose(y, model(K.constant(row[None])).eval()[0], atol=1e-5)


@pytest.mark.parametrize("window", [("kaiser", 4), np.arange(1.0, 7)])
def test_a_window_is_kept(window):
    layer, x = N.STFT(6, 2, window), K.constant(normal(1, 8))
    for copy in pickle.loads(pickle.dumps(layer)), N.STFT.from_config(layer.get_config()):
        assert_allclose(copy(x).eval(), layer(x).eval())


def test_a_complex_window_is_refused():
    with pytest.raises(TypeError, match="STFT: window must hold real numbers"):
        N.STFT(2, 1, [1, 1j])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: N.InverseSTFT(8, 8), "cannot be inverted.*smaller hop"),
        (lambda: N.InverseSTFT(4, 5, "boxcar"), "cannot be inverted"),
        (lambda: N.InverseSTFT(2, 1, [0, 0]), "cannot be inverted"),
        (lambda: N.STFT(8, 0), "hop must be at least 1"),
        (lambda: N.STFT(8, 2, "han n"), "window"),
        (lambda: N.STFT(8, 2, np.ones(7)), "or 8 finite numbers"),
        (lambda: N.STFT(8, 2, None), "or 8 finite numbers"),
        (lambda: N.STFT(8, 2)(K.zeros((1, 8, 1))), r"takes \(batch, samples\)"),
        (lambda: N.InverseSTFT(8, 2)(K.zeros((1, 3, 4, 2))), r"takes \(batch, frames, 5, 2\)"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(ValueError, match=words):
        call()
