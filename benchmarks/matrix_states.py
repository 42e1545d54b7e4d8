"""Cells whose state is a matrix, written as plain steps, beside their chunked forms in PyTorch.

The work is the mean square of the outputs, and its gradient for every input, on one core.
python -m benchmarks.matrix_states [--alone] [NAME ...]
"""

import sys
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.processes import least_seconds, on_one_core
from benchmarks.timing import assert_agree, row
from odin import backend as K, config

HEADS, SIDE = 4, 64
SIZES = (4, 512), (1, 2048)  # batch, steps
CHUNKS = 16, 32, 64, 128


def outer(k, v):
    return K.einsum("bhk,bhv->bhkv", k, v)


def read(S, q):
    return K.einsum("bhk,bhkv->bhv", q, S)


def retnet(S, q, k, v):
    decay = 1 - 2.0 ** (-5 - np.arange(HEADS, dtype="float32"))
    S = decay[:, None, None] * S + outer(k, v)
    return S, read(S, q)


def mamba2(S, q, k, v, log_decay):
    S = K.exp(log_decay)[..., None] * S + outer(k, v)
    return S, read(S, q)


def deltanet(S, q, k, v, log_decay, beta):
    S = K.exp(log_decay)[..., None] * S
    S = S + outer(k, beta * (v - read(S, k)))
    return S, read(S, q)


def rwkv7(S, q, k, v, log_decay, a, b):
    S = K.exp(log_decay)[..., None] * S + outer(b, read(S, a)) + outer(k, v)
    return S, read(S, q)


def mlstm(state, q, k, v, log_decay, log_gain):
    C, n, m = state
    new_m = K.maximum(log_decay + m, log_gain)
    gain, decay = K.exp(log_gain - new_m), K.exp(log_decay + m - new_m)
    C = decay[..., None] * C + gain[..., None] * outer(k, v)
    n = decay * n + gain * k
    divisor = K.maximum(abs(K.sum(n * q, axis=-1, keepdims=True)), K.exp(-new_m))
    return (C, n, new_m), read(C, q) / divisor


class Case(NamedTuple):
    step: Callable
    inputs: dict[str, int]  # after q, k and v, each with its width
    small_states: tuple[int, ...] = ()  # the widths of the states beside the matrix


CASES = {
    "RetNet": Case(retnet, {}),
    "Mamba-2": Case(mamba2, {"log_decay": 1}),
    "GLA": Case(mamba2, {"log_decay": SIDE}),  # the same step, with a decay for each key
    "gated DeltaNet": Case(deltanet, {"log_decay": 1, "beta": 1}),
    "RWKV-7": Case(rwkv7, {"log_decay": SIDE, "a": SIDE, "b": SIDE}),
    "mLSTM": Case(mlstm, {"log_decay": 1, "log_gain": 1}, (SIDE, 1)),
}


def data(name: str, batch: int, length: int) -> list[np.ndarray]:
    """The inputs of a case, each as (batch, time, heads, width)."""
    rng, arrays = np.random.default_rng(0), []
    for key, width in ({"q": SIDE, "k": SIDE, "v": SIDE} | CASES[name].inputs).items():
        x = rng.standard_normal((batch, length, HEADS, width), "float32")
        arrays.append({"log_decay": -0.1 * abs(x), "beta": 1 / (1 + x * x)}.get(key, x / 8))
    return arrays


def function(name: str) -> K.Function:
    case = CASES[name]
    inputs = [K.placeholder((None, None, *x.shape[2:])) for x in data(name, 1, 1)]
    batch = K.shape(inputs[0])[0]
    matrix = K.zeros((batch, HEADS, SIDE, SIDE))
    others = [K.zeros((batch, HEADS, width)) for width in case.small_states]
    _, ys = K.scan(
        lambda state, xs: case.step(state, *xs),
        (matrix, *others) if others else matrix,
        [K.transpose(x, (1, 0, 2, 3)) for x in inputs],
    )
    loss = K.mean(K.transpose(ys, (1, 0, 2, 3)) ** 2)
    return K.function(inputs, [loss, *K.gradients(loss, inputs)], backend="numpy")


def measured(name: str, size: tuple[int, int], alone: bool) -> tuple[dict[str, float], float]:
    """The milliseconds of ODIN and of each chunk size, and the megabytes that ODIN adds."""
    arrays = data(name, *size)
    with config.override(floatx="float32", threads=1):
        ours = function(name)
    ours(*(x[:, :2] for x in arrays))
    tracemalloc.start()
    expected = ours(*arrays)
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    calls = {"ODIN": lambda: ours(*arrays)}
    for chunk in () if alone else CHUNKS:
        from benchmarks.matrix_states_torch import work

        calls[f"PyTorch, chunks of {chunk}"] = call = work(name, arrays, chunk)
        assert_agree(expected, call(), f"{name} in chunks of {chunk}")
    return {side: 1e3 * s for side, s in least_seconds(calls, 3).items()}, megabytes


def measure(names: Iterable[str] = CASES, alone: bool = False) -> Iterator[dict]:
    with on_one_core() as process:
        for name in names:
            for size in SIZES:
                times, megabytes = process.submit(measured, name, size, alone).result()
                ours, peer = times.pop("ODIN"), min(times, key=times.get, default="")
                yield row(f"{name} {size}, one core", ours, peer, times.get(peer, 0), "ms")
                yield row(f"{name} {size}, peak memory", megabytes, "", 0, "MB")


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    chosen = [name for name in CASES if not words or any(word in name for word in words)]
    for result in measure(chosen, "--alone" in sys.argv):
        print("{label}: {odin:.3g} {unit}; {peer} {peer_value:.3g}".format(**result), flush=True)
