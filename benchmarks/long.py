"""The time to build long steps."""

import tempfile
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.processes import on_one_core
from benchmarks.timing import row
from odin import backend as K

OPS = 250, 500, 1000


def build_seconds(ops: int) -> float:
    """From tracing a step of `ops` element-wise ops to its first gradient."""
    start = time.perf_counter()
    gain = K.variable(np.full(64, 0.5))

    def step(h, x):
        for i in range(ops // 5):
            h = K.tanh(h * gain + x) * (1 - 1 / (i + 2)) - h
        return h, h

    x = K.placeholder((None, None, 64))
    loss = K.mean(K.scan(step, K.zeros(K.shape(x)[1:]), x)[1] ** 2)
    function = K.function([x], [loss, K.gradients(loss, gain)], backend="numpy")
    function(np.zeros((2, 4, 64)))
    assert "engine loop" not in function.explain(), function.explain()
    return time.perf_counter() - start


def measure() -> Iterator[dict]:
    for ops in OPS:
        with tempfile.TemporaryDirectory() as cache, on_one_core(ODIN_CACHE=cache) as process:
            seconds = process.submit(build_seconds, ops).result()
        label = f"building steps of {' / '.join(map(str, OPS))} ops with gradients, empty cache"
        yield row(label, seconds, "", 0, "s")
