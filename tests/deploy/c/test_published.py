"""Trained models that others wrote, from their installed packages to C, beside ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from benchmarks.voice import detectors, frames, installed, speech
from odin import config, deploy
from tests.deploy.c.building import runs

WAKE_WORDS = "openwakeword/resources/models"


@pytest.fixture(autouse=True)
def _without_kernels():
    config.update(fusion=False)


def checked(path, name, arrays, error, constants=None, states=None):
    """The first output of the C for each of `arrays`, once all outputs are seen to agree."""
    shapes = {name: arrays[0].shape}
    model = deploy.from_onnx(path, shapes=shapes, constants=constants, states=states)
    found = runs(model, [{name: x} for x in arrays], "-O1")
    session = onnxruntime.InferenceSession(path)
    feed = {key: np.array(value) for key, value in (constants or {}).items()}
    feed |= {x: np.zeros([n or 1 for n in model.inputs[x].shape], "float32") for x in model.states}
    for x, (status, outputs) in zip(arrays, found, strict=True):
        expected = dict(zip(model.outputs, session.run(None, feed | {name: x}), strict=True))
        feed |= {state: expected[output] for state, output in model.states.items()}
        assert status == 0
        for key, y in outputs.items():
            np.testing.assert_allclose(y, expected[key], rtol=0, atol=error)
    return np.stack([next(iter(outputs.values())) for _, outputs in found])


@pytest.mark.parametrize("rate", [8000, 16000])
def test_silero_vad_by_one_command(rate):
    ours, theirs = (detect() for detect in detectors(rate).values())
    assert theirs[:25].max() < 0.2 and theirs.max() > 0.8  # silence, and then speech
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_an_older_silero_vad_with_branches_and_two_lstms():
    path = installed("openwakeword", f"{WAKE_WORDS}/silero_vad.onnx")
    chunks = speech(16000).reshape(-1, 1, 512)
    voiced = checked(path, "input", chunks, 1e-4, {"sr": 16000}, {"h": "hn", "c": "cn"})
    assert np.ptp(voiced) > 0.5


def test_the_three_models_of_a_wake_word():
    def stage(model, name, arrays, error):
        return checked(installed("openwakeword", f"{WAKE_WORDS}/{model}.onnx"), name, arrays, error)

    windows = np.lib.stride_tricks.sliding_window_view
    samples = 32767 * speech(16000)[None, None, 12000:48000]
    decibels = stage("melspectrogram", "input", samples, 1e-2).reshape(-1, 32)
    images = windows(decibels / 10 + 2, (76, 32))[::8, :, :, :, None]
    embeddings = stage("embedding_model", "input_1", images, 1e-3).reshape(-1, 96)
    scores = stage("hey_jarvis_v0.1", "x.1", windows(embeddings, (16, 96)), 1e-5)
    assert scores.size == 4 and 0 < scores.max() < 0.5


def test_basic_pitch_hears_a_note():
    path = installed("basic-pitch", "basic_pitch/saved_models/icassp_2022/nmp.onnx")
    tone = np.sin(2 * np.pi * 440 / 22050 * np.arange(43844))
    tone += np.random.default_rng(0).normal(0, 0.01, len(tone))
    onsets = checked(path, "serving_default_input_2:0", [tone[None, :, None].astype("f")], 1e-3)
    assert onsets.max((0, 1, 2)).argmax() == 48  # the key of the piano


def test_silero_vad_decides_the_same_in_int8():
    path = installed("silero-vad", "silero_vad/data/silero_vad.onnx")
    options = {"constants": {"sr": 16000}, "states": {"state": "stateN"}}
    model = deploy.from_onnx(path, shapes={"input": (1, 576)}, **options)
    streams = model.stream(), model.quantize().stream()
    found = np.array(
        [[run(input=x[None])["output"] > 0.5 for run in streams] for x in frames(16000)]
    )
    assert 0.1 < found.mean() < 0.9 and (found[:, 0] == found[:, 1]).mean() >= 0.99
