"""A frame of Silero VAD: the C that `odin convert` writes, beside ONNX Runtime on one thread.

The C is built with `-O2 -march=native` and called from C. ONNX Runtime is called from Python on
arrays that are bound beforehand, which is its fastest way from there.
"""

import contextlib
import ctypes
import importlib.metadata
import io
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from scipy import signal

from benchmarks.timing import in_turns, row
from odin import cli
from odin.native.cpu.compiler import find_compiler

Detector = Callable[[], np.ndarray]  # gives the probability of speech in each frame
VOWELS = [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)]  # formants, Hz
DRIVER = """
#include "vad.h"
void detect(int frames, const float *x, float *y) {
    static vad_state s;
    vad_reset(&s);
    for (int t = 0; t < frames; t++) vad_run(&s, x + t * vad_INPUT0_SIZE, y + t);
}
"""


def installed(package: str, path: str) -> str:
    """A file of a package, which is not imported: its own dependencies may be missing."""
    return str(importlib.metadata.distribution(package).locate_file(path))


def speech(rate: int) -> np.ndarray:
    """Eight synthetic syllables, with a second of faint noise before and after them."""
    time, syllables = np.arange(rate // 4) / rate, []
    for i in range(8):
        pitch = 130 - 3 * i + 25 * np.sin(2 * np.pi * (1.5 * time + i / 3))
        sound = signal.lfilter([1], [1, -0.95], np.diff(np.cumsum(pitch) // rate, prepend=0))
        for formant in VOWELS[i % len(VOWELS)]:
            pole = np.exp((2j * formant - 90) * np.pi / rate)
            sound = signal.lfilter([1], np.poly([pole, pole.conjugate()]).real, sound)
        sound = np.diff(sound, prepend=0) * np.sqrt(np.hanning(len(time)))
        syllables.append(0.4 * sound / abs(sound).max())
    whole = np.pad(np.concatenate(syllables), rate)
    return (whole + np.random.default_rng(0).normal(0, 1e-3, len(whole))).astype("float32")


def frames(rate: int) -> np.ndarray:
    """`speech` as the model takes it: 32 ms at a time, behind the 4 ms that came before."""
    hop = rate * 32 // 1000
    windows = np.lib.stride_tricks.sliding_window_view(speech(rate), hop + hop // 8)
    return windows[::hop].copy()


def in_c(model: str, rate: int, xs: np.ndarray) -> Detector:
    compiler = find_compiler()
    assert compiler is not None, "this benchmark needs a C compiler"
    options = f"--state state=stateN --constant sr={rate} --shape input=1,{xs.shape[1]}"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["convert", model, f"{folder}/vad.c", *options.split()]) == 0
        Path(folder, "driver.c").write_text(DRIVER)
        program, *own = compiler.command
        flags = ["-O2", "-march=native", *own, "-shared", "-fPIC"]
        command = [program, *flags, "driver.c", "vad.c", "-o", "vad.so", "-lm"]
        subprocess.run(command, cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/vad.so")
    ys = np.zeros(len(xs), "float32")

    def detect() -> np.ndarray:
        library.detect(len(xs), xs.ctypes, ys.ctypes)
        return ys

    return detect


def in_onnx_runtime(model: str, rate: int, xs: np.ndarray) -> Detector:
    """The state goes back and forth between two arrays."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, bindings = onnxruntime.InferenceSession(model, options), []
    ys, states = np.zeros((len(xs), 1, 1), "float32"), np.zeros((2, 2, 1, 128), "float32")
    view, sr = onnxruntime.OrtValue.ortvalue_from_numpy, np.array(rate)
    for t, x in enumerate(xs):
        bindings.append(binding := session.io_binding())
        for name, array in {"input": x[None], "sr": sr, "state": states[t % 2]}.items():
            binding.bind_ortvalue_input(name, view(array))
        for name, array in {"output": ys[t], "stateN": states[1 - t % 2]}.items():
            binding.bind_ortvalue_output(name, view(array))

    def detect(_kept_alive: object = (xs, sr)) -> np.ndarray:
        states[0] = 0
        for binding in bindings:
            session.run_with_iobinding(binding)
        return ys.ravel()

    return detect


def detectors(rate: int) -> dict[str, Detector]:
    model, xs = installed("silero-vad", "silero_vad/data/silero_vad.onnx"), frames(rate)
    return {"ODIN": in_c(model, rate, xs), "ONNX Runtime": in_onnx_runtime(model, rate, xs)}


def measure() -> list[dict]:
    rows = []
    for rate in (16000, 8000):
        calls = detectors(rate)
        ours, theirs = (detect() for detect in calls.values())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
        times = [seconds * 1e6 / len(ours) for seconds in in_turns(calls).values()]
        label = f"a frame of Silero VAD at {rate // 1000} kHz, converted to C"
        rows.append(row(label, times[0], "ONNX Runtime", times[1], "us"))
    return rows
