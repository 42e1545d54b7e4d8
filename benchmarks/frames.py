"""One frame of a live model, beside ONNX Runtime on PyTorch's export of the same.

Each side runs 10,000 frames, in turns of 100, and every frame is timed. The peer is the quickest
of its spellings in `frames_torch.py`, on one thread and on arrays that are bound beforehand.
"""

import ctypes
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from benchmarks.timing import assert_agree, row
from examples.denoise import Suppressor
from odin import backend as K, deploy, nnet as N
from odin.native.cpu.compiler import find_compiler

FRAMES, TURN, ATTEMPTS = 10_000, 100, 10
CHANNELS = 64
DILATIONS = {top: [max(top >> (9 - i), 1) for i in range(10)] for top in (1, 512, 4096)}
DRIVER = """
#include <time.h>
#include "model.h"
static model_state s;
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}
void start(void) { model_reset(&s); }
void frames(long count, const float *x, float *y, double *seconds) {
    for (long t = 0; t < count; t++) {
        const double before = now();
        model_run(&s, x + t * model_INPUT0_SIZE, y);
        seconds[t] = now() - before;
    }
}
"""
Run = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From some frames to the seconds that each took, and the output of the last."""


def each_timed(call: Callable[[np.ndarray], np.ndarray]) -> Run:
    def run(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        seconds = np.empty(len(frames))
        for t, frame in enumerate(frames):
            before = time.perf_counter()
            y = call(frame)
            seconds[t] = time.perf_counter() - before
        return seconds, y.ravel().copy()

    return run


def exported(layer: N.Layer, shape: tuple[int | None, ...]) -> deploy.Model:
    layer(K.placeholder(shape))
    with tempfile.TemporaryDirectory() as folder:
        deploy.export_layer(Path(folder, "model"), layer, shape)
        return deploy.Model(Path(folder, "model"))


def in_python(model: deploy.Model) -> Run:
    stream = model.stream()
    return each_timed(lambda frame: stream(x=frame)["y"])


def in_c(model: deploy.Model, shape: tuple[int, ...]) -> Run:
    compiler = find_compiler()
    assert compiler is not None, "this benchmark needs a C compiler"
    with tempfile.TemporaryDirectory() as folder:
        model.to_c(Path(folder, "model.c"), {"x": shape})
        Path(folder, "driver.c").write_text(DRIVER)
        program, *own = compiler.command
        flags = ["-O2", "-march=native", *own, "-shared", "-fPIC"]
        command = [program, *flags, "driver.c", "model.c", "-o", "model.so", "-lm"]
        subprocess.run(command, cwd=folder, check=True)
        library = ctypes.CDLL(str(Path(folder, "model.so")))
    library.start()

    def run(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        seconds, y = np.empty(len(frames)), np.empty(frames[0].size, "float32")
        library.frames(ctypes.c_long(len(frames)), frames.ctypes, y.ctypes, seconds.ctypes)
        return seconds, y

    return run


def signal(shape: tuple[int, ...]) -> np.ndarray:
    return 0.1 * np.random.default_rng(0).standard_normal((TURN, *shape), "float32")


def undisturbed(run: Run, frames: np.ndarray) -> np.ndarray:
    """The seconds of one turn. It is taken again if the system gave the core to another process."""
    for _ in range(ATTEMPTS):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
        seconds, _ = run(frames)
        if resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw == before:
            break
    return seconds


def microseconds(
    runs: Mapping[str, Run], frames: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The time of every frame, after a first turn that builds kernels and fills the caches."""
    count = 1 + FRAMES // TURN
    turns = [{name: undisturbed(runs[name], frames[name]) for name in runs} for _ in range(count)]
    return {name: 1e6 * np.concatenate([turn[name] for turn in turns[1:]]) for name in runs}


def beside_peers(
    what: str, ours: Mapping[str, Run], peers: Mapping[str, Run], x: np.ndarray
) -> list[dict]:
    trials = {name: run(np.concatenate([x] * 25)) for name, run in {**ours, **peers}.items()}
    for name in (name for name in trials if "int8" not in name):
        assert_agree([trials[name][1]], [trials["Python"][1]], f"{what}, {name}")
    runs = {**ours, "peer": peers[min(peers, key=lambda name: np.median(trials[name][0]))]}
    times = microseconds(runs, dict.fromkeys(runs, x))
    best = times["peer"]
    return [
        row(f"{what} in {name}, {kind}", figure(times[name]), "ONNX Runtime", figure(best), "us")
        for name in ours
        for kind, figure in [("median frame", np.median), ("slowest frame", np.max)]
    ]


def stack(dilations: list[int]) -> N.Layer:
    return N.Sequence(
        [N.Conv(CHANNELS, 3, pad="causal", dilation=d, activation="tanh") for d in dilations]
    )


def suppressor() -> list[dict]:
    from benchmarks import frames_torch

    layer = Suppressor(512)
    model, shape = exported(layer, (None, None)), (1, layer.hop)
    ours = {"Python": in_python(model), "C": in_c(model, shape)}
    ours["int8 C"] = in_c(model.quantize(), shape)
    peers = {name: each_timed(call) for name, call in frames_torch.suppressors(layer).items()}
    return beside_peers("noise suppressor", ours, peers, signal(shape))


def convolutions() -> list[dict]:
    from benchmarks import frames_torch

    shape, layers = (1, 1, CHANNELS), {top: stack(each) for top, each in DILATIONS.items()}
    models = {top: exported(layer, (None, None, CHANNELS)) for top, layer in layers.items()}
    runs = {
        top: {"Python": in_python(model), "C": in_c(model, shape)} for top, model in models.items()
    }
    peers = {name: each_timed(call) for name, call in frames_torch.stacks(layers[512]).items()}
    rows = beside_peers("ten dilated convolutions", runs[512], peers, signal(shape))
    for place in ("Python", "C"):
        each = {str(top): run[place] for top, run in runs.items()}
        times = microseconds(each, dict.fromkeys(each, signal(shape)))
        plain = np.median(times.pop("1"))
        for top, own in times.items():
            label = f"ten convolutions in {place}, dilations up to {top}"
            rows.append(row(label, np.median(own), "dilation 1", plain, "us"))
    return rows


def silence() -> list[dict]:
    """With no bias, the state of a GRU fades in silence through the subnormal numbers."""
    shape, rows = (1, 1, CHANNELS), []
    model = exported(N.Sequence([N.GRU(128), N.Dense(CHANNELS)]), (None, None, CHANNELS))
    for place, start in ("Python", in_python), ("C", lambda model: in_c(model, shape)):
        runs = {"signal": start(model), "silence": start(model)}
        runs["silence"](signal(shape))
        times = microseconds(runs, {"signal": signal(shape), "silence": 0 * signal(shape)})
        quiet, loud = np.median(times["silence"]), np.median(times["signal"])
        rows.append(
            row(f"a GRU in {place}, silence after a signal", quiet, "the signal", loud, "us")
        )
    return rows


def measure() -> list[dict]:
    return [*suppressor(), *convolutions(), *silence()]
