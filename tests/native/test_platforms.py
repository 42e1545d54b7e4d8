"""What differs on Arm and on macOS, as far as this machine can show it."""

import os
import platform
import shlex
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from odin import backend as K, config, nnet as N
from odin.backend.compile.lowering import lower
from odin.backend.compile.passes import Target
from odin.config import settings
from odin.native.cpu import compiler
from odin.utils import macos
from tests.deploy.c.building import CLANG, exported, run
from tests.helpers import assert_same

# Plain `char` is unsigned on Arm Linux.
UNSIGNED_CHAR = [*CLANG, "-funsigned-char", "-fno-sanitize=all"]
GIVEN = np.arange(3 * 3 * 19).reshape(3, 3, 19)
ARRAYS = {"x": GIVEN + 0.5, "chosen": GIVEN % 5 < 2}


def selections(dtype):
    """The inputs of a loop that reads booleans from memory, its outputs, and their values."""

    def step(state, elements):
        (total, before), (x, chosen) = state, elements
        total = total + K.where(before, x, -x)
        return (total, chosen), (total, K.equal(before, x > 20), K.cast(~before, dtype))

    inputs = {"x": K.placeholder((3, 3, 19), dtype), "chosen": K.placeholder((3, 3, 19), "bool")}
    start = K.zeros((3, 19), dtype), inputs["chosen"][-1]
    _, stacks = K.scan(step, start, list(inputs.values()))
    x, before = ARRAYS["x"].astype(dtype), np.roll(ARRAYS["chosen"], 1, 0)
    expected = np.where(before, x, -x).cumsum(0), before == (x > 20), (~before).astype(dtype)
    names = "total", "same", "others"
    return inputs, dict(zip(names, stacks, strict=True)), dict(zip(names, expected, strict=True))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_kernel_reads_booleans_where_char_is_unsigned(dtype, tmp_path, monkeypatch):
    clang = tmp_path / "clang"
    clang.write_text(f'#!/bin/sh\nexec {shlex.join(UNSIGNED_CHAR)} "$@"\n')
    clang.chmod(0o700)
    monkeypatch.setenv("CC", shlex.quote(str(clang)))
    monkeypatch.setenv("ODIN_CACHE", str(tmp_path))
    inputs, outputs, expected = selections(dtype)
    function = K.function(list(inputs.values()), outputs)
    assert "native kernel" in function.explain()
    for name, result in function(*ARRAYS.values()).items():
        assert_same(result, expected[name])


def test_exported_c_reads_booleans_where_char_is_unsigned():
    inputs, outputs, expected = selections("float32")
    results = run(exported(inputs, outputs), ARRAYS, compiler=UNSIGNED_CHAR)
    for name, value in expected.items():
        assert_same(results[name], value)


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", "4s"), ("float64", "2d")])
def test_a_kernel_for_a_mac_fuses_its_multiply_adds(dtype, lanes, tmp_path):
    step = N.rnn_decorator(lambda x, h: K.tanh(x + h), sequences="x", states="h")
    (h,) = step(K.placeholder((2, 3, 8), dtype), K.zeros((2, 8), dtype))
    (kernel,) = lower([h], Target(no_kernels=None)).kernels.values()
    (tmp_path / "kernel.c").write_text(kernel.source)
    command = [*CLANG, "-target", "aarch64-macos", "-O2", "-ffp-contract=off", "-S", "kernel.c"]
    subprocess.run([*command, "-o", "kernel.s"], cwd=tmp_path, check=True, capture_output=True)
    lines = (tmp_path / "kernel.s").read_text(errors="replace").splitlines()
    assert any("fmla" in line and lanes in line for line in lines)


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """A Mac of ten cores. Gives the values that its `sysctl` knows, for the test to fill in."""
    known = {}

    def sysctl(command, **options):
        return SimpleNamespace(stdout=known.get(command[-1], "") + "\n")

    monkeypatch.setattr(macos, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(macos, "subprocess", SimpleNamespace(run=sysctl))
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(settings, "_cpu_quota", lambda cgroup: None)
    for limit in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"):
        monkeypatch.delenv(limit, raising=False)
    monkeypatch.setattr(compiler, "Path", lambda path: tmp_path / "missing")
    macos.sysctl.cache_clear()
    yield known
    macos.sysctl.cache_clear()


@pytest.mark.parametrize(("answer", "threads"), [("4", 4), ("", 10)], ids=["Arm", "Intel"])
def test_a_macs_efficiency_cores_get_no_threads(mac, answer, threads):
    mac["hw.perflevel0.logicalcpu"] = answer
    assert config.get("threads") == threads


def test_a_macs_builds_are_kept_by_its_processor_and_not_its_network(mac, monkeypatch):
    def key(processor, host):
        mac["machdep.cpu.brand_string"] = processor
        macos.sysctl.cache_clear()
        monkeypatch.setattr(platform, "node", lambda: host)
        return compiler._processor.__wrapped__()

    assert key("Apple M2", "home") == key("Apple M2", "office") != key("Apple M4", "home")
