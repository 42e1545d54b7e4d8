"""Time the spellings of several cells against each other: loss and gradients, on one core."""

import argparse
import functools
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from benchmarks.processes import least_seconds, on_one_core
from benchmarks.respelling import Cell, Spelling, Writer, any_spelling, single_changes
from benchmarks.spelt_cells import CELLS, TINY_CELLS, heads
from benchmarks.timing import assert_agree, row
from odin import backend as K, config
from odin.graph.text import as_text

BATCH, STEPS, TINY_STEPS, MIXTURES = 16, 100, 2000, 4
HEADS = {f"heads of {size}": size for size in (16, 4)}
NAMES = [*CELLS, *TINY_CELLS, *HEADS]
Calls = dict[str, Callable[[], list[np.ndarray]]]


def respelt(cell: Cell, spellings: Iterable[Spelling], steps: int = STEPS) -> Calls:
    """A call for each of `spellings` that gives a graph of its own."""
    calls, seen = {}, set()
    for spelling in spellings:
        writer = Writer(cell, spelling, own=True)
        inputs, outputs = writer.graph()
        if (text := as_text(outputs)) not in seen:
            seen.add(text)
            function = K.function(inputs, outputs)
            calls[str(spelling)] = functools.partial(function, *writer.data(BATCH, steps))
    return calls


def tiny(name: str) -> Calls:
    cell, calls = TINY_CELLS[name], {}
    xs, weights = K.placeholder((None, None, cell.features)), list(map(K.variable, cell.weights))
    data = np.random.default_rng(0).standard_normal((TINY_STEPS, BATCH, cell.features), "float32")
    for label, run in cell.spellings.items():
        loss = K.mean(run(xs, *weights) ** 2)
        function = K.function([xs], [loss, *K.gradients(loss, weights)])
        calls[label] = functools.partial(function, data)
    return calls


def milliseconds(name: str) -> dict[str, float]:
    """The time of each spelling. More heads take fewer steps, and count as 16 heads of `STEPS`."""
    calls, shares = {}, {}
    with config.override(threads=1, backend="numpy", floatx="float32"):
        if name in HEADS:
            for count in 16, 17, 32, 64:
                label, steps = f"{count} heads", 16 * STEPS // count
                calls[label] = respelt(heads(count, HEADS[name]), [Spelling()], steps)["plain"]
                shares[label] = 16 * STEPS / (count * steps)
        elif name in TINY_CELLS:
            calls = tiny(name)
        else:
            rng = random.Random(name)
            mixtures = [any_spelling(rng) for _ in range(MIXTURES)]
            calls = respelt(CELLS[name], [*single_changes(), *mixtures])
    losses = {label: call()[:1] for label, call in calls.items()}
    for label in calls if not shares else ():
        assert_agree(losses[label], next(iter(losses.values())), f"{name}, {label}", 1e-4)
    seconds = least_seconds(calls, seconds_a_round=0.02)
    return {label: 1e3 * value * shares.get(label, 1) for label, value in seconds.items()}


def measure() -> Iterator[dict]:
    with on_one_core() as process:
        for name in NAMES:
            times = process.submit(milliseconds, name).result()
            label = f"{name}, the slowest of {len(times)} spellings"
            yield row(label, max(times.values()), "the quickest", min(times.values()), "ms")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spellings", description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the cells whose name has it")
    parser.add_argument("--all", action="store_true", help="show each spelling")
    options = parser.parse_args()
    print("| Cell | Spellings | Quickest | Slowest over quickest | The slowest |")
    print("|---|---|---|---|---|")
    with on_one_core() as process:
        for name in (name for name in NAMES if options.word in name):
            times = process.submit(milliseconds, name).result()
            least, worst = min(times.values()), max(times, key=times.__getitem__)
            figures = f"{len(times)} | {least:.3g} ms | {times[worst] / least:.2f}"
            print(f"| {name} | {figures} | {worst} |", flush=True)
            for label, value in times.items() if options.all else ():
                print(f"    {value / least:5.2f}  {label}")


if __name__ == "__main__":
    main()
