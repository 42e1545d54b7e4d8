"""Which settings exist, their defaults, and the values that each accepts."""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from odin.utils.macos import sysctl


class ConfigError(ValueError):
    """A bad configuration file, key or value."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every setting at one moment, in its normal spelling."""

    backend: str = "numpy"  # one of ENGINES
    device: str = "cpu"  # or "gpu" or "gpu:N"
    floatx: str = "float32"  # or "float64"
    seed: int | None = None  # None: drawn from the operating system
    fusion: bool = True
    threads: int = 1  # `defaults` works it out
    check_nan: bool = False
    matmul_precision: str = "full"  # or "bfloat16"
    dump: str | None = None  # "all", or the name of a pass, which the compiler checks


KEYS = tuple(field.name for field in dataclasses.fields(Settings))

ENGINES = {"numpy": "numpy", "tensorflow": "tensorflow", "theano": "pytensor", "jax": "jax"}
"""The library behind each value of `backend`, whose module in `backend.engines` has that name."""

_FLAGS = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(
    ("false", "off", "no", "0"), False
)

# For each key, the words that it takes and what they stand for.
WORDS: dict[str, dict[str, Any]] = {
    "backend": {name: name for name in ENGINES} | {"tf": "tensorflow", "pytensor": "theano"},
    "device": {"cpu": "cpu", "gpu": "gpu"},
    "floatx": {"float32": "float32", "float64": "float64"},
    "seed": {"none": None, "unset": None},
    "fusion": _FLAGS,
    "threads": {},
    "check_nan": _FLAGS,
    "matmul_precision": {"full": "full", "bfloat16": "bfloat16"},
    "dump": {"none": None, "off": None, "false": None},
}
_SMALLEST = {"seed": 0, "threads": 1}
# What an error lists for a key that takes more than its words.
_VALID = {
    "device": "cpu, gpu, gpu:N (such as gpu:0)",
    "seed": "an integer from 0 up, or none",
    "threads": "an integer from 1 up",
    "dump": "none, all, or the name of a pass",
}


def parse(key: str, value: object) -> Any:
    """Check one value and return its normal form: `parse("backend", " TF ")` is `"tensorflow"`.

    Raises `ConfigError` with the valid choices.
    """
    key = parse_key(key)
    # A scalar type, such as numpy.float64, stands for its name.
    text = (value.__name__ if isinstance(value, type) else str(value)).strip().lower()
    if text in WORDS[key]:
        return WORDS[key][text]
    if key == "device" and (match := re.fullmatch(r"gpu\s*:\s*([0-9]+)", text)):
        return f"gpu:{int(match[1])}"
    if key == "dump" and text.isalpha():
        return text
    if key in _SMALLEST and isinstance(value, str | numbers.Integral):
        with contextlib.suppress(ValueError):
            if int(text) >= _SMALLEST[key]:
                return int(text)
    hint = suggest("gpu" if text.startswith("cuda") else text, WORDS[key])
    normal_forms = dict.fromkeys(str(x).lower() for x in WORDS[key].values())
    valid = _VALID.get(key, ", ".join(normal_forms))
    raise ConfigError(f"{key} cannot be {value!r}. Valid values: {valid}.{hint}")


def parse_key(key: str) -> str:
    """Return the normal spelling of a setting's name, or raise `ConfigError`."""
    name = str(key).strip().lower()
    if name not in KEYS:
        raise ConfigError(
            f"unknown setting {key!r}. Valid settings: {', '.join(KEYS)}.{suggest(name, KEYS)}"
        )
    return name


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, naming the choice closest to `word`, if any is close."""
    import difflib

    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def defaults() -> dict[str, Any]:
    """The value of each setting that no source gives."""
    # What the user or a scheduler allows each process. OpenMP's may be a list, outermost first.
    names = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")
    words = [os.environ.get(name, "").partition(",")[0].strip() for name in names]
    limits = [int(word) for word in words if word.isdecimal() and int(word)]
    return vars(Settings(threads=min([usable_cores(), *limits])))


def usable_cores(cgroup: str = "/sys/fs/cgroup") -> int:
    """How many cores the process may use, given its affinity and its container's CPU quota.

    A Mac's efficiency cores are left out: work is divided evenly, so they would hold it up.
    """
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = int(sysctl("hw.perflevel0.logicalcpu") or os.cpu_count() or 1)
    return min(cores, _cpu_quota(cgroup) or cores)


@functools.cache
def _cpu_quota(cgroup: str) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with contextlib.suppress(OSError, ValueError):  # No such files, or a quota of "max".
            words = " ".join(Path(cgroup, name).read_text("ascii") for name in names).split()
            quota, period = map(int, words)
            if quota > 0:
                return math.ceil(quota / period)
    return None
