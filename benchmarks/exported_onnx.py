"""Stock recurrent layers in ONNX Runtime: ODIN's file beside PyTorch's, on one thread.

Batch and time are free axes unless a row says otherwise. Both take the first states and
give the last, but for the bidirectional and the masked ones, which start from zeros. PyTorch's file
is that of its TorchScript exporter, which writes ONNX's own cells.
"""

import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

from benchmarks.timing import in_turns, row
from odin import backend as K, deploy, nnet as N

FEATURES, UNITS = 32, 128
CELLS = {
    "LSTM": N.LSTMCell,
    "GRU": functools.partial(N.GRUCell, reset_after=True),
    "RNN": N.RNNCell,
}


class Case(NamedTuple):
    kind: str
    form: str = ""
    rows: int = 1
    steps: int = 100

    @property
    def layers(self) -> int:
        return 2 if self.form == "stacked" else 1

    @property
    def free_axes(self) -> list[int]:
        return {"fixed sizes": [], "fixed batch": [1]}.get(self.form, [0, 1])

    @property
    def states(self) -> list[str]:
        if self.form in ("bidirectional", "masked"):
            return []
        return ["h", "c"] if self.kind == "LSTM" else ["h"]


class Peer(torch.nn.Module):
    def __init__(self, case: Case):
        super().__init__()
        self.is_masked, both = case.form == "masked", case.form == "bidirectional"
        make = getattr(torch.nn, case.kind)
        self.rnn = make(FEATURES, UNITS, case.layers, batch_first=True, bidirectional=both)

    def forward(self, x, *others):
        if self.is_masked:
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, others[0], True, False)
            return torch.nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], True)[0]
        if not others:
            return self.rnn(x)[0]
        return self.rnn(x, others if len(others) > 1 else others[0])


def timed(path: Path, feed: dict[str, np.ndarray]) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return functools.partial(onnxruntime.InferenceSession(path, options).run, None, feed)


def theirs(case: Case, x: np.ndarray, lengths: np.ndarray, folder: Path) -> Callable[[], object]:
    feed = {"x": x} | ({"lengths": lengths} if case.form == "masked" else {})
    feed |= {name: np.zeros((case.layers, case.rows, UNITS), "float32") for name in case.states}
    free = {"x": case.free_axes} | (
        {"lengths": [0], "h": [1], "c": [1]} if 0 in case.free_axes else {}
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Peer(case),
            tuple(map(torch.from_numpy, feed.values())),
            folder / "theirs.onnx",
            input_names=list(feed),
            dynamic_axes={key: free.get(key, []) for key in feed},
            dynamo=False,
        )
    return timed(folder / "theirs.onnx", feed)


def ours(case: Case, x: np.ndarray, lengths: np.ndarray, folder: Path) -> Callable[[], object]:
    net = N.Sequence([N.RNN(CELLS[case.kind](UNITS)) for _ in range(case.layers)])
    net = N.Bidirectional(net[0]) if case.form == "bidirectional" else net
    shape = [None if axis in case.free_axes else size for axis, size in enumerate(x.shape)]
    inputs, feed = {"x": K.placeholder(shape)}, {"x": x}
    if case.form == "masked":
        inputs["mask"] = K.placeholder((None, None), "bool")
        feed["mask"] = np.arange(case.steps) < lengths[:, None]
    deploy.export(folder / "model", inputs, {"y": net(**inputs)})
    if case.states:
        deploy.export_layer(folder / "model", net, shape)
    model = deploy.Model(folder / "model")
    model.to_onnx(folder / "ours.onnx")
    feed |= {name: np.zeros((case.rows, UNITS), "float32") for name in model.states}
    call = timed(folder / "ours.onnx", feed)
    np.testing.assert_allclose(call()[0], model(**feed)["y"], atol=1e-4)
    return call


def calls(case: Case) -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((case.rows, case.steps, FEATURES), "float32")
    lengths = np.linspace(case.steps, case.steps // 2, case.rows).astype("int64")
    with tempfile.TemporaryDirectory() as folder:
        return {side.__name__: side(case, x, lengths, Path(folder)) for side in (ours, theirs)}


def cases() -> list[Case]:
    found = [Case("RNN")]
    for kind in ("LSTM", "GRU"):
        found += [Case(kind), Case(kind, rows=32), Case(kind, "bidirectional")]
        found += [Case(kind, "stacked"), Case(kind, "masked", rows=32)]
        found += [Case(kind, form, steps=1) for form in ("fixed sizes", "fixed batch", "")]
    return found


def measure() -> list[dict]:
    rows = []
    for case in cases():
        seconds = in_turns(calls(case), rounds=5)
        name = ", ".join(filter(None, [case.kind, case.form, f"{case.rows} x {case.steps} steps"]))
        times = seconds["ours"] * 1e6, "PyTorch's export", seconds["theirs"] * 1e6
        rows.append(row(f"in ONNX Runtime: {name}", *times, "us"))
    return rows
