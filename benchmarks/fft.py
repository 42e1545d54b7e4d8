"""A real FFT in the C of `to_c`, beside pocketfft in SciPy.

Ours is called from C, once for each signal. pocketfft gets all the signals in one call, so Python
costs it nothing. That is its best case: it then takes several signals at once in its vectors.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import scipy.fft

from benchmarks.timing import assert_agree, in_turns, row
from odin import backend as K, deploy
from odin.native.cpu.compiler import find_compiler

SIGNALS = 128  # in one timed call; they stay in the second cache
DRIVER = f"""
#include "fft.h"
static fft_state s;
void each(const float *x, float *y) {{
    for (int i = 0; i < {SIGNALS}; i++)
        fft_run(&s, x + i * fft_INPUT0_SIZE, y + i * fft_OUTPUT0_SIZE);
}}
"""
BUILDS = {"": ["-march=native"], ", 16-byte vectors": [], ", no vectors": ["-DODIN_PLAIN"]}


def library(n: int, flags: list[str]) -> ctypes.CDLL:
    compiler = find_compiler()
    assert compiler is not None, "this benchmark needs a C compiler"
    x = K.placeholder((n,))
    with tempfile.TemporaryDirectory() as folder:
        deploy.export(Path(folder, "model"), {"x": x}, {"y": K.stack(K.fft.rfft(x))})
        deploy.Model(Path(folder, "model")).to_c(Path(folder, "fft.c"))
        Path(folder, "driver.c").write_text(DRIVER)
        command = [compiler.command[0], "-O2", *flags, "-shared", "-fPIC", "driver.c", "fft.c"]
        subprocess.run([*command, "-o", "fft.so", "-lm"], cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, "fft.so")))


def compare(n: int, builds: dict[str, list[str]]) -> list[dict]:
    x = np.random.default_rng(0).standard_normal((SIGNALS, n), "float32")
    y, wanted = np.zeros((SIGNALS, 2, n // 2 + 1), "float32"), scipy.fft.rfft(x)
    calls = {}
    for name, flags in builds.items():
        calls[name] = functools.partial(library(n, flags).each, x.ctypes, y.ctypes)
        calls[name]()
        assert_agree([y[:, 0], y[:, 1]], [wanted.real, wanted.imag], f"an FFT of {n}", 1e-5)
    calls["batch"] = functools.partial(scipy.fft.rfft, x)
    times = {name: seconds * 1e6 / SIGNALS for name, seconds in in_turns(calls, 3).items()}
    peer = "pocketfft, on a batch"
    return [
        row(
            f"a real FFT of {n} points in exported C{name}", times[name], peer, times["batch"], "us"
        )
        for name in builds
    ]


def measure() -> list[dict]:
    native = {"": BUILDS[""]}
    return [*compare(512, BUILDS), *(x for n in (400, 960, 4096, 514) for x in compare(n, native))]
