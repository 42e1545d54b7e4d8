import os

import numpy as np
import pytest

from odin import config
from odin.config.settings import usable_cores


@pytest.mark.parametrize(
    ("key", "given", "normal"),
    [
        ("backend", "tf", "tensorflow"),
        (" Backend", " PyTensor ", "theano"),
        ("device", "GPU : 01", "gpu:1"),
        ("floatx", np.float64, "float64"),
        ("floatx", np.dtype("float32"), "float32"),
        ("seed", 0, 0),
        ("seed", "12", 12),
        ("seed", np.int64(3), 3),
        ("seed", None, None),
        ("fusion", "False", False),
        ("fusion", True, True),
        ("threads", "3", 3),
    ],
)
def test_values_are_normalised(key, given, normal):
    value = config.parse(key, given)
    assert (value, type(value)) == (normal, type(normal))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("backend", "tensorflwo", "Did you mean 'tensorflow'"),
        ("bakend", "jax", "Did you mean 'backend'"),
        ("device", "cuda:0", "Did you mean 'gpu'"),
        ("device", "gpu:-1", "gpu:N"),
        ("floatx", "float16", "float32, float64"),
        ("seed", -1, "from 0 up"),
        ("seed", True, "from 0 up"),
        ("seed", 1.5, "from 0 up"),
        ("fusion", "maybe", "true, false"),
        ("threads", 0, "from 1 up"),
        ("threads", [2], "from 1 up"),
    ],
)
def test_bad_values_say_what_is_valid(key, value, message):
    with pytest.raises(config.ConfigError, match=message):
        config.parse(key, value)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_cores_follow_affinity_and_container_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(str(tmp_path)) == cores


@pytest.mark.parametrize(
    ("openmp", "slurm", "threads"),
    [("1", "", 1), ("", "1", 1), ("4,2", "6", 4), ("4", " 3 ", 3), ("64", "", 8), ("0", "x", 8)],
)
def test_default_threads_follow_openmp_and_slurm(project, monkeypatch, openmp, slurm, threads):
    monkeypatch.setattr("odin.config.settings.usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    assert (config.get("threads"), config.source("threads")) == (threads, "default")
    monkeypatch.setenv("ODIN", "threads=5")
    assert config.get("threads") == 5
