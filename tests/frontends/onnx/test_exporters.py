"""What PyTorch's two exporters and Keras write, with the batch and the length free."""

import os
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from odin import config, deploy
from tests.frontends.onnx.building import trained
from tests.helpers import assert_same, normal

IS_LONG = int(os.environ.get("ODIN_TEST_PROGRAMS", "24")) > 24


def check(path, reference, streams):
    config.update(fusion=False)
    model = deploy.from_onnx(path)
    assert model.inputs["x"].shape == (None, None, 4)
    for batch, length in (1, 6), (2, 11):
        x = normal(batch, length, 4, dtype="float32")
        x[0, -2:] = 0
        (y,) = model(x=x).values()
        assert_same(y, reference(x), 1e-5)
    if streams:
        stream = model.stream()
        pieces = [piece for part in np.split(x, [4], 1) for piece in stream(x=part).values()]
        assert_same(np.concatenate(pieces, 1), y, 1e-5)
    return model


def from_pytorch(module, path, streams=False, dynamo=False):
    free = {0: "batch", 1: "time"}
    axes = {"dynamic_shapes": (free,)} if dynamo else {"dynamic_axes": {"x": free}}
    example = (torch.zeros(3, 9, 4),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), example, path, input_names=["x"], dynamo=dynamo, **axes)
    return check(path, lambda x: module(torch.from_numpy(x)).detach().numpy(), streams)


class Causal(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.conv = nn.Conv1d(4, 6, 3, padding=4, dilation=2)
        self.gru = nn.GRU(6, 6, batch_first=True) if recurrent else None
        self.norm = nn.LayerNorm(6)
        self.gain = nn.Parameter(torch.tensor(0.3))
        self.log_gain = nn.Parameter(torch.tensor(0.2))
        self.power = nn.Parameter(torch.tensor([1.5]))
        self.register_buffer("offsets", torch.arange(6.0))

    def forward(self, x):
        x = nn.functional.gelu(self.conv(x.transpose(1, 2))[..., :-4]).transpose(1, 2)
        x = (x * self.gain + 2).pow(self.power) * self.log_gain.exp() / 7 + self.offsets
        return self.norm(x if self.gru is None else self.gru(x)[0])


class Spectra(nn.Module):
    def forward(self, x):
        window = torch.tensor([0.5, 1, 1, 0.25])
        return torch.stft(x.flatten(1), 4, 3, window=window, return_complex=False)


def test_the_stft_that_pytorch_writes(tmp_path):
    from_pytorch(Spectra(), tmp_path / "model.onnx")


class LookingAhead(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.lstm = nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True) if recurrent else None
        self.down = nn.Sequential(nn.Conv1d(4, 6, 3, 2, 1), nn.MaxPool1d(2, ceil_mode=True))
        self.up = nn.Sequential(nn.BatchNorm1d(6), nn.ConvTranspose1d(6, 4, 4, 2, 1), nn.PReLU())

    def forward(self, x):
        x = x if self.lstm is None else self.lstm(x)[0]
        x = nn.functional.interpolate(
            self.up(self.down(x.transpose(1, 2))), scale_factor=1.5, mode="linear"
        ).transpose(1, 2)
        x = x + torch.arange(x.shape[1], dtype=torch.float32)[:, None].sin()
        return torch.softmax((x @ x.transpose(1, 2)).triu(), -1) @ x[:, : x.shape[1]]


class OwnLoops(nn.Module):
    def __init__(self, looks_ahead):
        super().__init__()
        self.input = nn.Linear(4, 3)
        self.state = nn.Linear(3, 3)
        self.looks_ahead = looks_ahead

    def forward(self, x):
        h, ys = torch.zeros(x.size(0), 3), []
        for frame in x.unbind(1):
            h = torch.tanh(self.input(frame) + self.state(h))
            ys.append(h)
        y = torch.stack(ys, 1)
        return self.backwards(y) if self.looks_ahead else y

    def backwards(self, y):
        z = torch.zeros_like(y)
        for t in range(y.size(1) - 1, -1, -1):
            if t == 0:
                z[:, t] = y[:, t]
            else:
                z[:, t] = y[:, t - 1] + y[:, t : t + 1].sum(1)
        while z.abs().max() > 0.1:
            z = z / 2
        return z


def test_pytorchs_tracing_exporter(tmp_path):
    torch.manual_seed(0)
    model = from_pytorch(Causal(recurrent=True), tmp_path / "a.onnx", streams=True)
    assert {"conv.weight", "gain", "log_gain", "power"} < trained(model)
    from_pytorch(LookingAhead(recurrent=True), tmp_path / "b.onnx")


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_loops_from_torchscript(tmp_path, looks_ahead):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        script = torch.jit.script(OwnLoops(looks_ahead))
    from_pytorch(script, tmp_path / "model.onnx", streams=not looks_ahead)


def test_pytorchs_dynamo_exporter(tmp_path):
    torch.manual_seed(0)
    model = from_pytorch(Causal(recurrent=IS_LONG), tmp_path / "a.onnx", streams=True, dynamo=True)
    own = {name for name in trained(model) if not name.startswith(("conv.", "norm."))}
    assert {"gain", "exp", "power"} <= own and "offsets" not in own
    assert IS_LONG or len(own) == 3
    if IS_LONG:  # this exporter takes seconds for each
        from_pytorch(LookingAhead(recurrent=False), tmp_path / "b.onnx", dynamo=True)


def test_keras_on_tensorflow(tmp_path):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    with warnings.catch_warnings(action="ignore"):
        x = keras.Input((None, 4), name="x")
        y = layers.GRU(4, return_sequences=True)(layers.Masking()(x))
        z = layers.LSTM(4, return_sequences=True)(layers.Conv1D(4, 3, padding="causal")(x))
        z = layers.Activation("gelu")(z)
        model = keras.Model(x, layers.Dense(3, activation="softmax")(y + z))
        model(np.ones((1, 2, 4)))
        model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
        check(tmp_path / "model.onnx", lambda x: model(x).numpy(), streams=True)
