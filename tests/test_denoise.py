"""The noise suppressor of examples/, on made-up voices, and the files that it reads."""

import os
import re

import numpy as np
import pytest
import soundfile

from examples import denoise
from odin import config, deploy
from tests.deploy.c.building import runs


def voice(seconds, rate, pitch=150):
    """Syllables of a few harmonics, whose pitch glides."""
    t = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * pitch * (t + 0.02 * np.sin(5 * t))
    return sum(np.sin(k * phase) / k for k in range(1, 9)) * np.maximum(np.sin(13 * t), 0) / 4


def test_it_learns_and_its_c_gives_the_stream(tmp_path, monkeypatch):
    config.update(fusion=False, threads=1)
    monkeypatch.setattr(denoise, "CLIP_SECONDS", 0.512)
    for i in range(10):
        soundfile.write(tmp_path / f"{i}.wav", voice(2.1, 8000, 110 + 15 * i), 8000)
    out = tmp_path / "out"
    assert denoise.main([str(tmp_path), "--steps", "100", "--out", str(out)]) > 5
    clean, noisy, denoised = (
        soundfile.read(out / f"{name}.wav")[0][None] for name in ("clean", "noisy", "denoised")
    )
    assert denoise.si_sdr(denoised, clean) > denoise.si_sdr(noisy, clean) + 3
    assert (out / "spectrograms.png").stat().st_size
    assert len(denoise.read_speech(tmp_path, out)[0]) == 10

    model, start = deploy.Model(out / "denoise.odin"), noisy[:, :1024]
    in_c = [y["y"] for _, y in runs(model, [{"x": x} for x in np.split(start, 8, 1)])]
    np.testing.assert_allclose(np.concatenate(in_c, 1), model(x=start)["y"], atol=1e-5)


def test_every_kind_of_wav_file_gives_the_same_speech(tmp_path):
    kinds = {"PCM_U8": 16000, "PCM_24": 44100, "PCM_32": 48000, "FLOAT": 22050, "ULAW": 16000}
    for channels, (kind, rate) in enumerate(kinds.items(), 1):
        sound = np.tile(voice(0.5, rate)[:, None], channels)
        soundfile.write(tmp_path / f"{kind}.WAV", sound, rate, kind)
    for name, samples in {"empty": [], "one": [0.5], "silent": [0] * 99}.items():
        soundfile.write(tmp_path / f"{name}.wav", np.array(samples, float), 8000)
    (tmp_path / "._FLOAT.wav").write_bytes(b"what macOS leaves in an archive")
    files, rate = denoise.read_speech(tmp_path, tmp_path / "out")
    assert (len(files), rate) == (5, 16000)
    wanted = voice(0.5, 16000)
    for samples in files:
        np.testing.assert_allclose(samples, wanted * denoise.LOUDNESS / wanted.std(), atol=0.005)


def test_long_recordings_with_awkward_names(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(denoise, "MOST_SECONDS", 2)
    (tmp_path / "takes.wav").mkdir()
    for name in "takes.wav/1.wav", os.fsdecode(b"caf\xe9.wav"):
        with (tmp_path / name).open("wb") as file:
            soundfile.write(file, voice(3, 8000), 8000, format="WAV")
    soundfile.write(tmp_path / "pause.wav", np.zeros(9), 8000)
    assert [len(x) for x in denoise.read_speech(tmp_path, tmp_path / "out")[0]] == [1600, 1600]
    assert re.search("left out: 1, such as .*pause.wav", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "cannot read .*b.wav: Format not recognised"),
        (np.full(9, np.nan), "b.wav holds NaN"),
        (np.zeros(0), "2 WAV files, of which 1 are not empty or silent"),
        (voice(0.1, 8000), "hold under 2 s of speech"),
    ],
    ids=["no bytes", "nan", "no samples", "short"],
)
def test_a_useless_folder_is_explained(tmp_path, capsys, content, words):
    soundfile.write(tmp_path / "a.wav", voice(3, 8000), 8000)
    if isinstance(content, bytes):
        (tmp_path / "b.wav").write_bytes(content)
    else:
        soundfile.write(tmp_path / "b.wav", content, 8000, "FLOAT")
    with pytest.raises(SystemExit):
        denoise.main([str(tmp_path), "--out", str(tmp_path / "out")])
    assert re.search(words, capsys.readouterr().err)
