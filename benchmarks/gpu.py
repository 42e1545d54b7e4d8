"""Forward and gradient in float32 on a GPU, beside cuDNN, `lax.scan` and a PyTorch loop.

The input, the weights and the gradients stay on the device. A call ends when it has the loss.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks.cells import CELLS, SIZES, Cell, Size
from benchmarks.contenders import lax_gradients, odin_graph, torch_layer_on
from benchmarks.timing import assert_agree, in_turns
from odin import backend as K, config

PLATFORM = "cuda"  # of PyTorch and JAX
SECONDS = 7 * 60  # after which no case is begun
ROUNDING = "cuDNN with TF32"  # PyTorch's default


def _min_gru(ops, x, states, weights):
    (h,), (W, b) = states, weights
    gate, new = ops.split(x @ W + b, 2, axis=-1)
    return (h + ops.sigmoid(gate) * (new - h),)


GPU_CELLS = CELLS | {
    "minGRU": Cell(
        _min_gru, lambda s: [(s.features, 2 * s.hidden), (2 * s.hidden,)], lambda s: [(s.hidden,)]
    )
}
CASES = [("LSTM", Size(32, 100, units, units)) for units in (64, 128, 256, 1024)]
CASES += [(name, SIZES[size]) for size in ("small", "medium") for name in list(GPU_CELLS)[1:]]


class Side(NamedTuple):
    """`run` does the work and waits for it. `results` gives the loss and gradients on the host."""

    run: Callable[[], object]
    results: Callable[[], list[np.ndarray]]


def odin_function(cell: Cell, size: Size) -> tuple[K.Function, list[K.Variable]]:
    """The function that gives the loss, and the variables in which it leaves the gradients."""
    with config.override(backend="numpy", device="gpu", floatx="float32", fusion=True):
        loss, *gradients = odin_graph(cell, size, K.variable(cell.data(size)[0]))
        kept = [K.variable(np.zeros(g.shape)) for g in gradients]
        return K.function([], loss, list(zip(kept, gradients, strict=True))), kept


def _odin(cell: Cell, size: Size) -> tuple[Side, str]:
    function, kept = odin_function(cell, size)
    account = function.explain()
    if "engine loop" in account:
        sys.exit(f"There are no kernels to time:\n{account}")
    mapping = account.splitlines()[1].split(": ")[1].partition(";")[0]
    return Side(function, lambda: [function(), *(x.get_value() for x in kept)]), mapping


def _in_torch(work: Callable, tf32: bool = False) -> Side:
    import torch

    def run() -> list[torch.Tensor]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            results = work()
        results[0].item()  # which waits for the gradients too, since they are in its stream
        return results

    return Side(run, lambda: [y.numpy(force=True) for y in run()])


def _torch_loop(cell: Cell, size: Size) -> Side:
    import torch

    names = ["tanh", "sigmoid", "mean", "sqrt", "sum", "concatenate"]
    ops = SimpleNamespace(**{name: getattr(torch, name) for name in names})
    ops.split, ops.softmax = lambda z, n, axis: z.chunk(n, axis), lambda z: z.softmax(-1)
    x, values = cell.data(size)
    x = torch.tensor(x, device=PLATFORM)
    weights = [torch.tensor(w, device=PLATFORM, requires_grad=True) for w in values]

    def work() -> list[torch.Tensor]:
        states, outputs = [x.new_zeros(size.batch, *shape) for shape in cell.states(size)], []
        for x_t in x.unbind(1):
            states = cell.step(ops, x_t, states, weights)
            outputs.append(states[0])
        loss = torch.stack(outputs).pow(2).mean()
        return [loss, *torch.autograd.grad(loss, weights)]

    return _in_torch(work)


def _lax_scan(cell: Cell, size: Size) -> Side:
    import jax

    gradients = lax_gradients(cell, size)
    x, weights = jax.device_put(cell.data(size), jax.devices(PLATFORM)[0])

    def run() -> list[jax.Array]:
        with jax.default_matmul_precision("highest"):
            return jax.block_until_ready(jax.tree.leaves(gradients(weights, x)))

    return Side(run, lambda: list(map(np.asarray, run())))


def measure(name: str, size: Size, rounds: int = 5) -> Iterator[str]:
    """Check that each peer agrees with ODIN, and then give a line of the table for it."""
    cell = GPU_CELLS[name]
    ours, mapping = _odin(cell, size)
    peers = {"`lax.scan`": _lax_scan(cell, size), "PyTorch loop": _torch_loop(cell, size)}
    if name in ("LSTM", "GRU"):
        layer = torch_layer_on(PLATFORM, cell, size)
        peers |= {"cuDNN": _in_torch(layer), ROUNDING: _in_torch(layer, tf32=True)}
    for peer, side in peers.items():
        error = 2e-2 if peer == ROUNDING else 2e-3
        assert_agree(ours.results(), side.results(), f"{name} {size} in {peer}", error)
    seconds = in_turns({key: side.run for key, side in ({"ODIN": ours} | peers).items()}, rounds)
    for peer in peers:
        a, b = seconds["ODIN"] * 1e3, seconds[peer] * 1e3
        yield f"| {name} {tuple(size)} | {mapping} | {a:.3g} | {peer} | {b:.3g} | {b / a:.2f} |"


def main() -> None:
    start = time.monotonic()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # three libraries share the memory
    os.environ["CUPY_TF32"] = "0"
    try:
        import jax
        import torch

        from odin.native.cuda.device import gpu_named

        jax.devices(PLATFORM), torch.zeros(1, device=PLATFORM)
        print(gpu_named("gpu:0").identity())
    except (ImportError, RuntimeError, AssertionError) as error:
        sys.exit(f"This needs a GPU, CuPy, and the CUDA builds of JAX and PyTorch: {error}")
    torch.set_float32_matmul_precision("highest")
    cudnn = torch.backends.cudnn.version()
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, cuDNN {cudnn}")
    print(f"Sizes are (batch, time, features, units). TF32 is off, except in '{ROUNDING}'.")
    print("\n| Cell | Mapping | ODIN, ms | Peer | Peer, ms | Ratio |\n|---|---|---|---|---|---|")
    for name, size in CASES:
        if time.monotonic() - start > SECONDS:
            print(f"Out of time: {name} {tuple(size)} was left out.")
        else:
            print(*measure(name, size), sep="\n", flush=True)
