"""Whole models: their layers with free sizes, their interface, and where they go from here."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from odin import backend as K, deploy
from tests.frontends.torch.modules import (
    SIZES,
    Net,
    assert_same,
    check,
    check_stream,
    expected,
    imported,
)


def over_time(*layers):
    """Layers of `(batch, channels, time)`."""
    return Net(lambda m, x: m.layers(x.transpose(1, 2)).mT, layers=nn.Sequential(*layers))


def batch_norm(channels):
    norm = nn.BatchNorm1d(channels)
    norm.running_mean.normal_(), norm.running_var.uniform_(1, 2)
    return norm


def attention(self, x):
    length = x.size(1)
    angles = torch.arange(length)[:, None] * torch.tensor([1, 0.1, 0.01])
    y = self.up(x + angles.sin() + self.table[:length])
    hidden = torch.ones(length, length, dtype=torch.bool).triu(1)
    y = self.block(y, src_mask=hidden) / math.sqrt(length)
    return F.scaled_dot_product_attention(y, y, y, is_causal=True)[:, -1]


def by_sizes(self, x):
    batch, length, _ = x.shape
    y = F.pad(x, (0, 0, 0, -length % 4)).reshape(batch, -1, 12)
    head = x[:, : int(length / 2) + math.ceil(length / 8)].sum(1) * length**-0.5
    y = y + x[:, length - 1 :, :1] * x[:, -1:, :1] + torch.eye(length, dtype=x.dtype).sum()
    tail = x[:, -5:].flatten(1) / min(length, 5)
    return y, head, tail, x.view(-1, 3).unsqueeze_(0)[0].roll(batch)


def over_all_steps(self, x):
    y = x.mT * torch.linspace(-1, 2, x.shape[1])
    pooled = F.max_pool1d(y, y.size(2)), F.avg_pool1d(y, kernel_size=y.shape[2])
    return *pooled, F.adaptive_avg_pool1d(y, 1), F.interpolate(y[:, None], None, (1, 1.25))


def overhanging(self, x):
    y = self.conv(x.transpose(1, 2))[..., :-4]
    return F.relu(y, inplace=True).transpose(1, 2)


MODULES = {
    "convolutions": lambda: over_time(
        nn.Conv1d(3, 6, 3, padding=1, groups=3),
        batch_norm(6),
        nn.ReLU(inplace=True),
        nn.Conv1d(6, 4, 4, 2, padding=2, padding_mode="replicate"),
        nn.GroupNorm(2, 4),
        nn.ConvTranspose1d(4, 2, 3, 2, 1, output_padding=1, groups=2),
        nn.Dropout(),
    ),
    "pooling": lambda: over_time(
        nn.MaxPool1d(3, 2, 1, ceil_mode=True),
        nn.Upsample(scale_factor=2.5, mode="linear"),
        nn.AvgPool1d(2, ceil_mode=True),
        nn.Upsample(scale_factor=1.5),
        nn.AdaptiveAvgPool1d(3),
    ),
    "attention": lambda: Net(
        attention,
        up=nn.Linear(3, 8),
        table=nn.Buffer(torch.randn(64, 3)),
        block=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    ),
    "all steps": lambda: Net(over_all_steps),
    "sizes": lambda: Net(by_sizes),
}
CAUSAL = {
    "padded": lambda: over_time(
        nn.ConstantPad1d((4, 0), 0), nn.Conv1d(3, 4, 3, dilation=2), batch_norm(4)
    ),
    "cut": lambda: Net(overhanging, conv=nn.Conv1d(3, 2, 5, padding=4)),
}


@pytest.mark.parametrize("name", MODULES | CAUSAL)
def test_layers_keep_their_sizes_free(name):
    module = (MODULES | CAUSAL)[name]()
    model = check(module)
    if name in CAUSAL:
        check_stream(module, model)


def test_a_module_that_needs_long_inputs():
    check(over_time(nn.Conv1d(3, 2, 400, 160), nn.InstanceNorm1d(2)), [(1, 900), (2, 1601)])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, 4), batch_norm(4)
        self.rnn = nn.GRU(4, 4, batch_first=True)

    def forward(self, data, unused=None, scale=1):
        y, h = self.rnn(self.table(data["ids"]) * data["mask"][..., None])
        self.latest = y
        return {"y": y * scale.real, "last": {"h": self.norm(h[0])}, "none": None}


def test_names_dtypes_and_weights():
    module = Tagger()
    module.rnn.eval()
    shapes = {"data": {"ids": (None, None), "mask": (None, None)}, "scale": ()}
    dtypes = {"data_ids": torch.int64, "data_mask": "bool", "scale": torch.cfloat}
    before = torch.get_rng_state()
    model = imported(module, shapes, dtypes=dtypes)
    assert torch.equal(before, torch.get_rng_state())
    assert [x.training for x in module.modules()] == [True, True, True, False]
    assert not hasattr(module, "latest")

    ids, mask = torch.randint(10, (3, 6)), torch.rand(3, 6) < 0.7
    theirs = expected(module, {"ids": ids, "mask": mask}, None, torch.tensor(2 + 3j))
    assert list(theirs) == ["y", "last_h"]
    nn.init.zeros_(module.table.weight)  # the model has its own copy
    assert_same(model(data_ids=ids.numpy(), data_mask=mask.numpy(), scale=[2, 3]), theirs)
    layer = model.to_layer()
    assert {x.name for x in layer.parameters} == set(dict(module.named_parameters()))
    assert "norm.running_var" in layer.named_variables()


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


def spiking(self, x):
    v, total = 0, 0
    for frame in x.unbind(1):
        v = 0.8 * v + self.mix(frame)
        spike = Spike.apply(v - 0.3)
        v, total = v - spike.detach(), total + spike
    return total


def test_the_graph_has_the_gradients_of_the_module():
    module, x = Net(spiking), torch.randn(4, 9, 3)
    layer = imported(module).to_layer()
    weight = layer.named_variables()["mix.weight"]
    gradient = K.gradients(K.sum(layer(K.constant(x.numpy())) ** 2), weight)
    (module(x) ** 2).sum().backward()
    np.testing.assert_allclose(K.eval(gradient), module.mix.weight.grad, rtol=1e-4, atol=1e-4)


def test_a_module_from_torch_compile():
    module = Net(lambda m, x: sum(frame > 0 for frame in x.unbind(1)))
    check(module, model=imported(torch.compile(module, backend="eager")))


def test_a_model_is_saved_whole(tmp_path):
    module = MODULES["attention"]()
    imported(module).save(tmp_path / "model.safetensors")
    check(module, model=deploy.Model(tmp_path / "model.safetensors"))


def test_a_frozen_parameter_stays_frozen():
    module = Net(lambda m, x: m.mix(x))
    module.mix.weight.requires_grad_(False)
    assert [x.name for x in imported(module).to_layer().parameters] == ["mix.bias"]


def suppressor(self, x):
    window = torch.hann_window(36)
    spectra = torch.stft(x[..., 0], 40, 12, 36, window, return_complex=True)
    gains = torch.sigmoid(spectra.abs() - 1)
    whole = torch.istft(spectra * gains, 40, 12, 36, window, length=x.shape[1])
    return whole, torch.istft(spectra, 40, 12, 36, window, normalized=True)


def transforms(self, x):
    mixed = torch.fft.fft2(x, norm="ortho")
    again = torch.fft.irfft(torch.fft.rfft(x, 2 * x.shape[1], 1) ** 2, dim=1)
    windows = torch.kaiser_window(3, False, 2) + torch.hamming_window(3) + torch.blackman_window(3)
    windows = windows + torch.bartlett_window(3) + torch.fft.fftfreq(3) + torch.fft.rfftfreq(4, 2)
    cepstrum = torch.fft.ifft(x, dim=1).real  # the inverse of a real signal is a conjugate view
    return mixed, torch.fft.ifft(mixed, 5).real[..., 2:] * windows, again, cepstrum


@pytest.mark.parametrize(
    ("function", "sizes"), [(suppressor, [(1, 24), (3, 101)]), (transforms, SIZES)]
)
def test_fourier_transforms_keep_sizes_free(function, sizes):
    check(Net(function), sizes)


def overlap_add(self, x):
    frames = F.pad(x.flatten(1), (4, 0)).unfold(1, 7, 3).tanh()
    length = 3 * frames.shape[1] + 4
    return F.fold(frames.mT, (1, length), (1, 7), stride=(1, 3))[:, 0, 0, :-4]


def test_fold_adds_frames_and_streams():
    module = Net(overlap_add)
    check_stream(module, check(module))
