"""Whole training steps of published models under `odin.compile`, beside PyTorch's own ways.

`torch.compile` writes out every step of a loop, which takes minutes for each model. So it is timed
only with the option `--torch-compile`: python -m benchmarks.compiled [--torch-compile] [NAME ...]
Three of the models then get about a third of their steps.
The name `floor` stands for the tiny models that have nothing to gain.
"""

import copy
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.loops import milliseconds
from benchmarks.processes import BEST_FOR_PEERS
from benchmarks.timing import row

# At these lengths, torch.compile already takes five minutes for each.
SHORTER = {"neuralhydrology MC-LSTM": 120, "neuralhydrology LSTM with SHM": 120}
SHORTER |= {"transformers RWKV": 96}


def training(name: str, wrap: Callable, steps: int | None = None) -> Callable[[], list[np.ndarray]]:
    """The loss, its gradients and a step of Adam, whose rate of 0 keeps all contenders alike."""
    import torch

    from benchmarks.published import MODELS

    make, units, batch, length = MODELS[name]
    torch.manual_seed(0)
    model, inputs, output = make(units)
    args, run = inputs(batch, steps or length), wrap(model)
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(parameters, 0.0, fused=True)
    target = None

    def work() -> list[np.ndarray]:
        nonlocal target
        optimizer.zero_grad()
        y = output(run(*args))
        target = torch.randn(y.shape, generator=torch.Generator()) if target is None else target
        loss = torch.nn.functional.mse_loss(y, target)
        loss.backward()
        optimizer.step()
        return [loss.detach().numpy(), parameters[0].grad.numpy()]

    return work


def speeds(names: Sequence[str], with_torch_compile: bool) -> Iterator[dict]:
    import torch

    import odin

    wraps = {"PyTorch": copy.copy, "ODIN": odin.compile}
    wraps |= {"torch.compile": torch.compile} if with_torch_compile else {}
    for name in names:
        steps = SHORTER.get(name) if with_torch_compile else None
        ms = milliseconds({key: training(name, wrap, steps) for key, wrap in wraps.items()}, 3)
        ours = ms.pop("ODIN")
        for peer, theirs in ms.items():
            yield row(f"odin.compile({name})", ours, peer, theirs, "ms")


def _seconds(run: Callable, x: Any, optimizer: Any) -> float:
    start = time.perf_counter()
    y = run(x)
    if optimizer is not None:
        optimizer.zero_grad()
        y.square().mean().backward()
        optimizer.step()
    return time.perf_counter() - start


def floors() -> Iterator[dict]:
    """Tiny models that have nothing to gain, or only just: a training step, and a call alone."""
    import torch

    import odin
    from benchmarks.tiny_models import MODELS

    for (name, (make, shape)), trains in itertools.product(MODELS.items(), (True, False)):
        model, x = make(), torch.randn(shape)
        optimizer = torch.optim.Adam(model.parameters(), 0.0, fused=True) if trains else None
        runs = odin.compile(model), model
        with torch.set_grad_enabled(trains):
            is_quick = min(_seconds(model, x, optimizer) for _ in range(3)) < 1e-3
            # ODIN looks again at every 256th call, which counts too: a round has all of those.
            rounds, calls = (4, 256) if is_quick else (30, 1)
            times = [[_seconds(run, x, optimizer) for run in runs] for _ in range(rounds * calls)]
        ours, theirs = 1e6 * np.reshape(times, (rounds, calls, 2)).min(0).mean(0)
        label = f"odin.compile({name}), {'a training step' if trains else 'a call'}"
        yield row(label, ours, "PyTorch", theirs, "us")


def _start(name: str, is_compiled: bool) -> tuple[float, float]:
    """The seconds of a process's first step, and the most megabytes that it holds in two steps."""
    import torch

    import odin

    wraps = {True: odin.compile, False: copy.copy}  # so ODIN's code is loaded in either case
    work = training(name, wraps[is_compiled])
    torch.ones(1, requires_grad=True).backward(torch.ones(1))  # autograd imports on its first use
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    work()
    status = Path("/proc/self/status").read_text()  # ru_maxrss starts from the parent's peak
    return seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024


def starts(names: Sequence[str]) -> Iterator[dict]:
    """Each in a new process, with the allocator that users have."""
    for name in names:
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ODIN_CACHE=cache):
            for key in BEST_FOR_PEERS:
                os.environ.pop(key, None)
            with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
                cold, warm, plain = pool.map(_start, [name] * 3, [True, True, False])
        yield row(f"odin.compile({name}), first step", cold[0], "", 0, "s")
        yield row(f"odin.compile({name}), first step with a warm cache", warm[0], "", 0, "s")
        yield row(f"odin.compile({name}), peak memory", warm[1], "PyTorch", plain[1], "MB")


def measure(words: Sequence[str] = (), with_torch_compile: bool = False) -> Iterator[dict]:
    from benchmarks.published import MODELS

    names = [name for name in MODELS if not words or any(word in name for word in words)]
    yield from floors() if not words or "floor" in words else ()
    yield from speeds(names, with_torch_compile)
    yield from () if with_torch_compile else starts(names)


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    for result in measure(words, "--torch-compile" in sys.argv):
        print("{label}: {odin:.3g} {unit}; {peer} {peer_value:.3g}".format(**result), flush=True)
