"""Whole training steps beside PyTorch's own layers: forward, cross-entropy, gradient and Adam."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import assert_agree, in_turns, row
from odin import backend as K, nnet as N, training as T

RATE = 1e-3
CHART = "Whole training steps, beside PyTorch's own layers"


class Model(NamedTuple):
    label: str
    layers: Callable[[], list[N.Layer]]
    shape: tuple[int, ...]  # of the input


def image_layers() -> list[N.Layer]:
    blocks = [
        [N.Conv(filters, 3, pad="same"), N.BatchNorm(), K.relu, N.Pool(2)]
        for filters in (32, 64, 128)
    ]
    return [*(layer for block in blocks for layer in block), N.Flatten(), N.Dense(10)]


MODELS = {
    "characters": Model(
        "characters", lambda: [N.Embedding(65, 64), N.LSTM(256), N.Dense(65)], (32, 100)
    ),
    "words": Model(
        "words",
        lambda: [N.Embedding(10_000, 200), N.LSTM(200), N.LSTM(200), N.Dense(10_000)],
        (20, 35),
    ),
    "tagger": Model(
        "tagger",
        lambda: [
            N.Embedding(30_000, 100),
            N.Dropout(0.5),
            N.Bidirectional(N.LSTM(100)),
            N.Dense(17),
        ],
        (32, 40),
    ),
    "speech": Model(
        "speech",
        lambda: [
            N.Conv(128, 5, pad="same", activation="relu"),
            N.Conv(128, 5, pad="same", activation="relu"),
            N.LSTM(128),
            N.Dense(40),
        ],
        (16, 300, 40),
    ),
    "one_row": Model("one row", lambda: [N.LSTM(512), N.Dense(10)], (1, 200, 64)),
    "pixels": Model(
        "pixel by pixel", lambda: [N.LSTM(100, return_sequences=False), N.Dense(10)], (32, 784, 1)
    ),
    "images": Model("images", image_layers, (64, 32, 32, 3)),
}


def prepare(name: str, **options: Any) -> tuple[list[N.Layer], Callable[[], Any], Any, Any]:
    """A model's built layers, its training step, and its batch of inputs and labels."""
    K.set_seed(0)
    (_, make, shape), rng = MODELS[name], np.random.default_rng(0)
    layers = make()
    if isinstance(layers[0], N.Embedding):
        x = rng.integers(layers[0].vocabulary, size=shape)
    else:
        x = rng.standard_normal(shape, "float32")
    free = 1 if len(shape) == 4 else 2
    given = K.placeholder((None,) * free + shape[free:], x.dtype)
    with K.training():
        output = N.Sequence(layers)(given)
    labels = K.placeholder(output.shape[:-1], "int64")
    y = rng.integers(output.shape[-1], size=shape[: labels.ndim])
    loss = N.losses.cross_entropy(output, labels)
    train = K.function([given, labels], loss, updates=T.Adam(RATE).updates(loss), **options)
    return layers, lambda: train(x, y), x, y


def measure(names: Iterable[str] = MODELS) -> Iterator[dict]:
    from benchmarks.models_torch import training_step

    for name in names:
        layers, ours, x, y = prepare(name, backend="numpy")
        theirs = training_step(layers, x, y, RATE)
        for _ in range(3):
            losses = ours(), theirs()
            if not any(isinstance(layer, N.Dropout) for layer in layers):  # each draws its own
                assert_agree(*([loss] for loss in losses), f"the loss of {name}")
        seconds = in_turns({"ODIN": ours, "PyTorch": theirs}, 11)
        ms = [1e3 * value for value in seconds.values()]
        yield row(f"{MODELS[name].label}, whole step", ms[0], "PyTorch", ms[1], "ms", chart=CHART)
