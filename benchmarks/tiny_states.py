"""Time a biquad and one spiking neuron beside C written by hand, on one core.

Each side takes the input and the gradient by the output, both (rows, steps) in float32. It gives
the output, and the gradient by each weight.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.processes import least_seconds, on_one_core
from benchmarks.timing import assert_agree, row
from examples.cells import BiquadCell
from examples.cells.spiking import spike
from odin import backend as K, config, nnet as N

STEPS = 48_000


class NeuronCell(N.Cell):
    """A leaky integrate-and-fire neuron that learns its decay and its gain."""

    def build(self, shape):
        self.decay = self.parameter("decay", (), 0.9)
        self.gain = self.parameter("gain", (), 0.5)

    def initial_state(self, batch):
        return K.zeros((batch, 1)), K.zeros((batch, 1))

    def call(self, x, state):
        v, s = state
        v = self.decay * v + self.gain * x - s
        s = spike(v - 1)
        return s, (v, s)


CELLS = {"biquad": BiquadCell, "neuron": lambda: NeuronCell(1)}


def by_hand(name: str, x: np.ndarray, dy: np.ndarray, weights: np.ndarray) -> Callable[[], list]:
    """The work in tiny_states.c."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"-O3 -march=native -ffp-contract=fast -shared -fPIC -w -DROWS={len(x)}".split()
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "tiny.so")
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(str(library))[name]
    room = np.empty(2 * x.size + 16, "float32")
    y, saved = room[-room.ctypes.data % 64 // 4 :][: 2 * x.size].reshape(2, *x.shape)

    def work() -> list[np.ndarray]:
        dw = np.zeros(len(weights))
        function(ctypes.c_long(STEPS), *(a.ctypes for a in (x, dy, weights, saved, y, dw)))
        return [y, dw]

    return work


def prepare(name: str) -> tuple[K.Function, np.ndarray]:
    """The work in ODIN, and the weights."""
    with config.override(floatx="float32", threads=1):
        cell = CELLS[name]()
        x, dy = (K.placeholder((None, None, 1)) for _ in range(2))
        y = N.RNN(cell)(x)
        gradients = K.gradients(K.sum(y * dy), cell.variables)
        function = K.function([x, dy], [y, *gradients], backend="numpy")
    return function, np.hstack([v.get_value() for v in cell.variables])


def nanoseconds(name: str, rows: int) -> dict[str, float]:
    """The time that each side takes for one step of one row."""
    function, weights = prepare(name)
    x, dy = np.random.default_rng(0).standard_normal((2, rows, STEPS, 1), "float32")
    work = by_hand(name, x, dy, weights)
    y, *gradients = function(x, dy)
    assert_agree([y, np.hstack(gradients)], work(), name)
    seconds = least_seconds({"ODIN": lambda: function(x, dy), "C": work})
    return {side: 1e9 * value / x.size for side, value in seconds.items()}


def measure() -> Iterator[dict]:
    with on_one_core() as process:
        for name in CELLS:
            for rows in 1, 16:
                times = process.submit(nanoseconds, name, rows).result()
                label = f"{name} ({rows}, {STEPS}), a step of a row"
                yield row(label, times["ODIN"], "C written by hand", times["C"], "ns")


if __name__ == "__main__":
    for line in measure():
        ours, theirs = line["odin"], line["peer_value"]
        print(f"{line['label']}: ODIN {ours:.3g} ns, C {theirs:.3g} ns; {ours / theirs:.2f} times")
