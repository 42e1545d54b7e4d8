"""What `Trainer` costs: a step of the character model, beside a bare `K.function` loop.

Both sides train the same kind of model on the same batches, and are timed in turns.
"""

import statistics
import time

import numpy as np

from benchmarks.streaming import show
from benchmarks.timing import row
from examples.char_rnn import CharModel
from odin import backend as K, nnet as N, training as T

VOCABULARY, BATCH, LENGTH = 65, 32, 100
ROUNDS, STEPS_A_ROUND = 9, 12


def measure() -> list[dict]:
    """One row: the median time of a step."""
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(STEPS_A_ROUND * BATCH, LENGTH + 1))
    x, y = ids[:, :-1], ids[:, 1:]
    trainer = T.Trainer(CharModel(VOCABULARY), N.losses.cross_entropy, T.Adam(3e-3, clip_norm=5))

    inputs = [K.placeholder((None, LENGTH), "int64") for _ in range(2)]
    loss = N.losses.cross_entropy(CharModel(VOCABULARY)(inputs[0]), inputs[1])
    step = K.function(inputs, loss, updates=T.Adam(3e-3, clip_norm=5).updates(loss))

    def bare_loop() -> None:
        for start in range(0, len(x), BATCH):
            step(x[start : start + BATCH], y[start : start + BATCH])

    sides = [lambda: trainer.fit(x, y, batch_size=BATCH, progress=False), bare_loop]
    times: list[list[float]] = [[], []]
    for _ in range(1 + ROUNDS):
        for side, own in zip(sides, times, strict=True):
            start = time.perf_counter()
            side()
            own.append((time.perf_counter() - start) / STEPS_A_ROUND * 1e3)
    with_trainer, bare = (statistics.median(own[1:]) for own in times)  # The first round compiles.
    label, peer = "character model, a step of Trainer.fit", "a bare K.function loop"
    return [row(label, with_trainer, peer, bare, "ms")]


if __name__ == "__main__":
    show(measure())
