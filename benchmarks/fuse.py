"""`K.fuse` beside NumPy."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.timing import assert_agree, in_turns, row
from odin import backend as K, config


def measure() -> Iterator[dict]:
    a, b, c = arrays = np.random.default_rng(0).random((3, 10_000_000), "float32")
    fused = K.fuse(lambda a, b, c: K.sum((a - b) ** 2 * c))
    calls = {"ODIN": lambda: fused(a, b, c), "NumPy": lambda: np.sum((a - b) ** 2 * c)}
    assert_agree([calls["ODIN"]()], [calls["NumPy"]()], "the sum")
    threads = config.get("threads")
    parts = np.array_split(arrays.ravel(), threads)
    with ThreadPoolExecutor(threads) as pool:
        calls["reading"] = lambda: list(pool.map(np.max, parts))
        ours, theirs, floor = (seconds * 1e3 for seconds in in_turns(calls, 21).values())
    yield row("K.fuse, 10 million floats", ours, "NumPy", theirs, "ms")
    yield row("K.fuse, 10 million floats", ours, "reading the arrays once", floor, "ms")
