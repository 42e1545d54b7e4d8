"""A whole training step of the character model beside PyTorch, and `K.fuse` beside NumPy."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.timing import assert_agree, in_turns, row
from examples.char_rnn import CharModel
from odin import backend as K, config, nnet as N, training as T

VOCABULARY, EMBEDDING, UNITS, BATCH, LENGTH = 65, 64, 256, 32, 100


def character_model() -> Iterator[dict]:
    import torch

    text = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, LENGTH + 1))
    x, y = text[:, :-1].copy(), text[:, 1:].copy()
    model = CharModel(VOCABULARY, EMBEDDING, UNITS)
    inputs = [K.placeholder((None, None), "int64") for _ in "xy"]
    loss = N.losses.cross_entropy(model(inputs[0]), inputs[1])
    train = K.function(inputs, loss, updates=T.Adam(3e-3, clip_norm=5).updates(loss))

    embed, readout = torch.nn.Embedding(VOCABULARY, EMBEDDING), torch.nn.Linear(UNITS, VOCABULARY)
    lstm = torch.nn.LSTM(EMBEDDING, UNITS, batch_first=True)
    parameters = [embed.weight, *list(lstm.parameters())[:3], *readout.parameters()]
    ours = [*model.embed.parameters, model.W, model.U, model.b, *model.readout.parameters]
    with torch.no_grad():
        lstm.bias_hh_l0.zero_()
        for parameter, variable in zip(parameters, ours, strict=True):
            value = variable.get_value()
            parameter.copy_(torch.from_numpy(value if parameter is embed.weight else value.T))
    optimizer = torch.optim.Adam(parameters, 3e-3, fused=True)
    ids, labels = torch.from_numpy(x), torch.from_numpy(y).flatten()

    def torch_step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(readout(lstm(embed(ids))[0]).flatten(0, 1), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5)
        optimizer.step()
        return loss.item()

    for _ in range(5):
        assert_agree([train(x, y)], [torch_step()], "the loss")
    seconds = in_turns({"ODIN": lambda: train(x, y), "PyTorch": torch_step}, 11)
    ms = {name: value * 1e3 for name, value in seconds.items()}
    label = "character model, whole step"
    yield row(label, ms["ODIN"], "PyTorch", ms["PyTorch"], "ms", chart=True)


def fused_sum() -> Iterator[dict]:
    a, b, c = arrays = np.random.default_rng(0).random((3, 10_000_000), "float32")
    fused = K.fuse(lambda a, b, c: K.sum((a - b) ** 2 * c))
    calls = {"ODIN": lambda: fused(a, b, c), "NumPy": lambda: np.sum((a - b) ** 2 * c)}
    assert_agree([calls["ODIN"]()], [calls["NumPy"]()], "the sum")
    threads = config.get("threads")
    parts = np.array_split(arrays.ravel(), threads)
    with ThreadPoolExecutor(threads) as pool:
        calls["reading"] = lambda: list(pool.map(np.max, parts))
        ours, theirs, floor = (seconds * 1e3 for seconds in in_turns(calls, 21).values())
    yield row("K.fuse, 10 million floats", ours, "NumPy", theirs, "ms")
    yield row("K.fuse, 10 million floats", ours, "reading the arrays once", floor, "ms")
