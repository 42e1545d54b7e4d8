"""Long sequences and long steps: what recomputing saves and costs, and the time to build."""

import tempfile
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.costs import peak_megabytes
from benchmarks.processes import least_seconds, on_one_core
from benchmarks.timing import assert_agree, row
from odin import backend as K, config, nnet as N

BATCH, STEPS, FEATURES, UNITS = 4, 100_000, 32, 128
OPS = 250, 500, 1000


def lstm_gradient(recompute: bool) -> K.Function:
    K.set_seed(0)
    x, layer = K.placeholder((None, None, FEATURES)), N.LSTM(UNITS, recompute=recompute)
    _, (h, _) = layer.run(x)
    loss = K.mean(h**2)
    return K.function([x], [loss, *K.gradients(loss, layer.parameters)], backend="numpy")


def recomputing() -> list[dict]:
    """The memory leaves out the input, which the caller holds."""
    x = np.random.default_rng(0).standard_normal((BATCH, STEPS, FEATURES), "float32")
    with config.override(floatx="float32", threads=1):
        again, stored = lstm_gradient(True), lstm_gradient(False)
    assert_agree(again(x[:, :1000]), stored(x[:, :1000]), "recompute")
    works = {"again": lambda: again(x), "stored": lambda: stored(x)}
    memory = {name: peak_megabytes(work) for name, work in works.items()}
    seconds = least_seconds(works, rounds=3, seconds_a_round=2)
    label = f"LSTM through {STEPS:,} steps with `recompute=True`"
    return [
        row(f"{label}: {what}", figures["again"], "`recompute=False`", figures["stored"], unit)
        for what, figures, unit in [("memory", memory, "MB"), ("time", seconds, "s")]
    ]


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


def building() -> Iterator[dict]:
    for ops in OPS:
        with tempfile.TemporaryDirectory() as cache, on_one_core(ODIN_CACHE=cache) as process:
            seconds = process.submit(build_seconds, ops).result()
        label = f"building steps of {' / '.join(map(str, OPS))} ops with gradients, empty cache"
        yield row(label, seconds, "", 0, "s")


def measure() -> Iterator[dict]:
    with on_one_core() as process:
        yield from process.submit(recomputing).result()
    yield from building()
