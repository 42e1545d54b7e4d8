"""Time to the first gradient, and how time and memory grow with the length and the batch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.cells import CELLS, SIZES, Size
from benchmarks.contenders import odin
from benchmarks.timing import in_turns, row

FIRST_GRADIENT = """
from benchmarks.cells import CELLS, SIZES
from benchmarks.contenders import odin
odin(CELLS["LSTM"], SIZES["small"], backend="numpy")()
"""


def first_gradient() -> Iterator[dict]:
    def seconds(cache: str) -> float:
        start, environment = time.perf_counter(), os.environ | {"ODIN_CACHE": cache}
        command = [sys.executable, "-c", FIRST_GRADIENT]
        subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, check=True)
        return time.perf_counter() - start

    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            runs.append([seconds(cache), seconds(cache)])
    empty, warm = map(statistics.median, zip(*runs, strict=True))
    yield row("first LSTM gradient, empty cache", empty, "", 0, "s")
    yield row("first LSTM gradient, warm cache", warm, "", 0, "s")


def peak_megabytes(work: Callable[[], object]) -> float:
    """The most memory that the first call of `work` holds, workspaces included."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def scaling() -> Iterator[dict]:
    base: Size = SIZES["medium"]
    sizes = {"base": base, "length": base._replace(time=10 * base.time)}
    sizes["batch"] = base._replace(batch=10 * base.batch)
    works = {name: odin(CELLS["LSTM"], size, backend="numpy") for name, size in sizes.items()}
    memory = {name: peak_megabytes(work) for name, work in works.items()}
    ms = {name: seconds * 1e3 for name, seconds in in_turns(works).items()}
    for name in ("length", "batch"):
        for what, figures, unit in ("time", ms, "ms"), ("memory", memory, "MB"):
            label, linear = f"ten times the {name}: {what}", 10 * figures["base"]
            yield row(label, figures[name], "10 times medium", linear, unit)
