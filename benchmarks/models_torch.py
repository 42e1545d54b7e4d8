"""A list of ODIN's layers as PyTorch's own, with the same weights and in their fastest layout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from odin import backend as K, nnet as N


class Apply(nn.Module):
    """`function(module(x))`."""

    def __init__(self, function: Callable[[Any], torch.Tensor], module: Any = None) -> None:
        super().__init__()
        self.function, self.module = function, module or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(self.module(x))


def loaded(module: nn.Module, *values: np.ndarray) -> nn.Module:
    with torch.no_grad():
        for parameter, value in zip(module.parameters(), values, strict=True):
            parameter.copy_(torch.from_numpy(value.copy()))
    return module


def lstm(*directions: N.LSTM) -> nn.Module:
    values = [[x.get_value().T for x in (d.cell.W, d.cell.U, d.cell.b)] for d in directions]
    units, features = values[0][1].shape[1], values[0][0].shape[1]
    module = nn.LSTM(features, units, batch_first=True, bidirectional=len(directions) > 1)
    loaded(module, *(x for W, U, b in values for x in (W, U, b, 0 * b)))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not name.startswith("bias_hh"))  # one bias, as in ours
    return Apply(lambda y: y[0] if directions[0].return_sequences else y[1][0][0], module)


def convolution(layer: N.Conv) -> list[nn.Module]:
    """Channels are last in memory throughout, so a sequence is an image of one line."""
    W, b = layer.W.get_value(), layer.b.get_value()
    filters = W.reshape((1,) * (4 - W.ndim) + W.shape).transpose(3, 2, 0, 1)
    out, channels, *size = filters.shape
    conv = loaded(nn.Conv2d(channels, out, size, padding=[n // 2 for n in size]), filters, b)
    modules = [conv.to(memory_format=torch.channels_last)]
    modules += [nn.ReLU(inplace=True)] * (layer.activation is K.relu)
    if W.ndim == 4:
        return modules
    return [Apply(lambda x: x.mT[:, :, None]), *modules, Apply(lambda x: x[:, :, 0].mT)]


def twins(layer: Any) -> list[nn.Module]:
    match layer:
        case N.Embedding():
            return [loaded(nn.Embedding(*layer.W.shape), layer.W.get_value())]
        case N.Dense():
            return [loaded(nn.Linear(*layer.W.shape), layer.W.get_value().T, layer.b.get_value())]
        case N.LSTM():
            return [lstm(layer)]
        case N.Bidirectional():
            return [lstm(layer.forward, layer.backward)]
        case N.Conv():
            return convolution(layer)
        case N.BatchNorm():
            return [nn.BatchNorm2d(layer.gamma.shape[0])]
        case N.Pool():
            return [nn.MaxPool2d(layer.size)]
        case N.Dropout():
            return [nn.Dropout(layer.rate)]
        case N.Flatten():
            return [Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))]
    assert layer is K.relu
    return [nn.ReLU(inplace=True)]


def training_step(
    layers: Sequence[Any], x: np.ndarray, y: np.ndarray, rate: float
) -> Callable[[], float]:
    """A function that takes one step of fused Adam, and returns the loss before it."""
    model = nn.Sequential(*(module for layer in layers for module in twins(layer)))
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], rate, fused=True
    )
    inputs, labels = torch.from_numpy(x), torch.from_numpy(y).flatten()
    inputs = inputs.permute(0, 3, 1, 2) if x.ndim == 4 else inputs

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
