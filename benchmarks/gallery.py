"""Time the cells of examples/cells beside `lax.scan` and PyTorch, each on one core.

The work is the mean square of all outputs, and its gradient for every weight, in float32.
"""

import argparse
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.processes import least_seconds, on_one_core
from benchmarks.timing import assert_agree, row
from examples import cells
from odin import backend as K, config, nnet as N

CHART = "Published cells, beside the faster of lax.scan and PyTorch"


class Case(NamedTuple):
    label: str
    make: Callable[[], N.Cell]
    shape: tuple[int, ...]  # of the input: batch, time, features
    products: Mapping[tuple[int, int, int], int] = {}  # how often it multiplies (m, k) by (k, n)


CASES = {
    "liquid": Case("liquid time-constant, 64 units", lambda: cells.LiquidCell(64), (16, 100, 32)),
    "adaptive": Case(
        "adaptive computation, 128 units", lambda: cells.AdaptiveCell(128), (16, 50, 32)
    ),
    "kalman8": Case("Kalman filter, 8 states", lambda: cells.KalmanCell(8), (16, 200, 4)),
    "kalman32": Case("Kalman filter, 32 states", lambda: cells.KalmanCell(32), (16, 200, 16)),
    "biquad": Case("biquad filter", cells.BiquadCell, (4, 48_000, 1)),
    "slstm": Case("sLSTM, 4 heads of 64", lambda: cells.SLSTMCell(4, 64), (16, 128, 64)),
    "mlstm": Case("mLSTM, 4 heads of 64", lambda: cells.MLSTMCell(4, 64), (8, 256, 64)),
    "deltanet": Case(
        "gated DeltaNet, 4 heads of 64", lambda: cells.DeltaNetCell(4, 64), (4, 256, 64)
    ),
    "lru": Case("diagonal complex, 128 states", lambda: cells.LRUCell(128), (8, 512, 32)),
    "conv_lstm": Case(
        "ConvLSTM, 32 channels",
        lambda: cells.ConvLSTMCell(32),
        (4, 10, 32, 32, 32),
        # The two convolutions of a step, their gradients by the filters, and that by the state.
        {(4096, 288, 128): 20, (288, 4096, 128): 20, (4096, 128, 288): 10},
    ),
    "stack": Case("stack of 4,096 slots of 16", lambda: cells.StackCell(16, 4096), (1, 500, 16)),
    "spiking": Case("spiking neurons, 128 units", lambda: cells.SpikingCell(128), (16, 200, 32)),
    "cfc": Case("CfC, 64 units", lambda: cells.CfCCell(64), (16, 100, 32)),
    "ntm": Case("neural Turing machine, 128 slots of 20", lambda: cells.NTMCell(100), (16, 40, 8)),
}


def prepare(name: str) -> tuple[N.Cell, K.Function, np.ndarray]:
    """A case's cell, the function that gives its loss and gradients, and the input."""
    K.set_seed(0)
    cell, shape = CASES[name].make(), CASES[name].shape
    x = K.placeholder((None, None, *shape[2:]))
    loss = K.mean(N.RNN(cell)(x) ** 2)
    function = K.function([x], [loss, *K.gradients(loss, cell.variables)], backend="numpy")
    return cell, function, np.random.default_rng(0).standard_normal(shape, "float32")


def peers(cell: N.Cell, x: np.ndarray) -> dict[str, Callable[[], list[np.ndarray]]]:
    """The same work in each peer, whose form has the name of the cell's file."""
    weights = {name: v.get_value() for name, v in cell.named_variables().items()}
    works = {}
    for peer, module in ("`lax.scan`", "gallery_jax"), ("PyTorch", "gallery_torch"):
        forms = importlib.import_module(f"benchmarks.{module}")
        form = getattr(forms, type(cell).__module__.rpartition(".")[2])
        works[peer] = forms.work(form, cell, weights, x)
    return works


def multipliers(m: int, k: int, n: int) -> dict[str, Callable[[], object]]:
    """One product in each library."""
    import jax
    import torch

    a, b = (np.random.default_rng(0).standard_normal(s, "float32") for s in ((m, k), (k, n)))
    c = a @ b
    inputs = [K.placeholder(x.shape, "float32") for x in (a, b)]
    with config.override(threads=1):
        in_odin = K.function(inputs, inputs[0] @ inputs[1], backend="numpy")
    left, right, result = map(torch.from_numpy, (a, b, c))
    in_jax, on_device = jax.jit(jax.numpy.matmul), jax.device_put((a, b))
    return {
        "ODIN": lambda: in_odin(a, b),
        "NumPy": lambda: np.matmul(a, b, out=c),
        "PyTorch": lambda: torch.mm(left, right, out=result),
        "JAX": lambda: in_jax(*on_device).block_until_ready(),
    }


def beside_products(name: str) -> tuple[float, float]:
    """The milliseconds of ODIN, and of its products alone, each in the quickest library."""
    with config.override(floatx="float32", threads=1):
        _, function, x = prepare(name)
    counts = CASES[name].products
    calls = {f"{sides} in {y}": f for sides in counts for y, f in multipliers(*sides).items()}
    seconds = least_seconds({"ODIN": lambda: function(x), **calls}, 10, seconds_a_round=0.03)
    least = [min(t for key, t in seconds.items() if str(sides) in key) for sides in counts]
    return 1e3 * seconds["ODIN"], 1e3 * float(np.dot(least, list(counts.values())))


def milliseconds(name: str, alone: bool) -> tuple[dict[str, float], str]:
    """The time of ODIN and of each peer, and how ODIN runs its loops."""
    with config.override(floatx="float32", threads=1):
        cell, function, x = prepare(name)
    ours, others = function(x), {} if alone else peers(cell, x)
    for peer, work in others.items():
        assert_agree(ours, work(), f"{name} in {peer}")
    seconds = least_seconds({"ODIN": lambda: function(x), **others})
    return {side: 1e3 * value for side, value in seconds.items()}, function.explain()


def measure(names: Iterable[str] = CASES) -> Iterator[dict]:
    with on_one_core() as process:
        for name in names:
            times, _ = process.submit(milliseconds, name, False).result()
            ours, peer = times.pop("ODIN"), min(times, key=times.get)
            label = f"{CASES[name].label} {CASES[name].shape[:2]}, one core"
            yield row(label, ours, peer, times[peer], "ms", chart=CHART)
            if CASES[name].products:
                ours, least = process.submit(beside_products, name).result()
                yield row(label, ours, "its products alone", least, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gallery", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--explain", action="store_true", help="say how each loop runs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"unknown cell {unknown.pop()!r}; choose from {', '.join(CASES)}")
    with on_one_core() as process:
        for name in options.names or CASES:
            times, explanation = process.submit(milliseconds, name, options.alone).result()
            line = f"{name}: " + ", ".join(f"{side} {ms:.4g} ms" for side, ms in times.items())
            ours = times.pop("ODIN")
            print(line + (f"; ratio {min(times.values()) / ours:.2f}" if times else ""), flush=True)
            if CASES[name].products and not options.alone:
                ours, least = process.submit(beside_products, name).result()
                print(f"{name}: its products alone {least:.4g} ms; ODIN {ours / least:.2f} times")
            if options.explain:
                print(explanation, flush=True)


if __name__ == "__main__":
    main()
