"""The models of `frames.py` in PyTorch, for one frame a call, exported and run by ONNX Runtime."""

import itertools
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from scipy.signal import get_window
from torch.nn import functional as F

from examples.denoise import Suppressor
from odin import nnet as N

Call = Callable[[np.ndarray], np.ndarray]


class Frame(torch.nn.Module):
    """`step(x, *states)` gives the output and the next states."""

    def __init__(self, step: Callable) -> None:
        super().__init__()
        self.step = step

    def forward(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.step(*arrays)


def in_onnx_runtime(step: Callable, shapes: list[tuple[int, ...]], dynamo: bool = False) -> Call:
    """The states go back and forth between two sets of arrays."""
    names = [f"in{i}" for i in range(len(shapes))]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path, zeros = Path(folder, "peer.onnx"), tuple(map(torch.zeros, shapes))
        torch.onnx.export(
            Frame(step).eval(), zeros, path, input_names=names, dynamo=dynamo, verbose=False
        )
        session = onnxruntime.InferenceSession(path, options)
    x, y = np.zeros((2, *shapes[0]), "float32")
    states = [[np.zeros(shape, "float32") for shape in shapes[1:]] for _ in range(2)]
    bindings, wrap = [], onnxruntime.OrtValue.ortvalue_from_numpy
    for old, new in states, states[::-1]:
        bindings.append(binding := session.io_binding())
        for name, array in zip(names, [x, *old], strict=True):
            binding.bind_ortvalue_input(name, wrap(array))
        for output, array in zip(session.get_outputs(), [y, *new], strict=True):
            binding.bind_ortvalue_output(output.name, wrap(array))
    turns = itertools.cycle(zip(bindings, states, strict=True))  # it keeps the arrays alive
    flat = x.reshape(-1)

    def call(frame: np.ndarray) -> np.ndarray:
        flat[:] = frame
        session.run_with_iobinding(next(turns)[0])
        return y

    return call


def tensor(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


def suppressors(layer: Suppressor) -> dict[str, Call]:
    """With `torch.fft`, and with the transforms as matrices."""
    hop, cell = layer.hop, layer.gains.cell
    names = "listen", "mix", "decide", "mix_bias", "bias", "trust"
    listen, mix, decide, mix_bias, bias, trust = (
        tensor(getattr(cell, n).get_value()) for n in names
    )
    window = get_window("cosine", 2 * hop)
    inverse = window / (window**2 + np.roll(window, hop) ** 2)
    taper, basis, bins = tensor(window), np.fft.rfft(np.diag(window)), np.eye(hop + 1)
    analysis = tensor(np.hstack([basis.real, basis.imag]))
    synthesis = tensor(np.fft.irfft(np.vstack([bins, 1j * bins])) * inverse)
    last_taper = tensor(inverse)

    def gains(power: torch.Tensor, memory: torch.Tensor, floor: torch.Tensor) -> tuple:
        level = torch.log(power + 1e-6) / 4
        above = level - floor
        floor = floor + torch.where(above < 0, 0.2, 0.03) * above
        heard = torch.relu(torch.cat([level, above], -1) @ listen)
        gate, new = (torch.cat([heard, memory], -1) @ mix + mix_bias).chunk(2, -1)
        memory = memory + torch.sigmoid(gate) * (torch.tanh(new) - memory)
        return torch.sigmoid(memory @ decide + trust * above + bias), memory, floor

    def by_fft(
        x: torch.Tensor, past: torch.Tensor, tail: torch.Tensor, *state: torch.Tensor
    ) -> tuple:
        pairs = torch.view_as_real(torch.fft.rfft(torch.cat([past, x], -1) * taper))
        gain, *new = gains((pairs * pairs).sum(-1), *state)
        frame = torch.fft.irfft(torch.view_as_complex(pairs * gain[..., None])) * last_taper
        return frame[:, :hop] + tail, x + 0, frame[:, hop:], *new

    def by_matrices(
        x: torch.Tensor, past: torch.Tensor, tail: torch.Tensor, *state: torch.Tensor
    ) -> tuple:
        parts = (torch.cat([past, x], -1) @ analysis).view(2, hop + 1)
        gain, *new = gains((parts * parts).sum(0, keepdim=True), *state)
        frame = (parts * gain).view(1, -1) @ synthesis
        return frame[:, :hop] + tail, x + 0, frame[:, hop:], *new

    shapes = [*[(1, hop)] * 3, (1, cell.units), (1, hop + 1)]
    return {
        "torch.fft": in_onnx_runtime(by_fft, shapes, dynamo=True),
        "matrices": in_onnx_runtime(by_matrices, shapes),
    }


def stacks(layer: N.Sequence) -> dict[str, Call]:
    """With `conv1d`, and with the channels last and a product of the three steps that it reads."""
    parts = [
        (conv.W.get_value(), tensor(conv.b.get_value()), conv.dilation) for conv in layer.layers
    ]
    channels = parts[0][0].shape[-1]

    def by_conv1d(x: torch.Tensor, *pasts: torch.Tensor) -> tuple:
        new = []
        for (W, b, dilation), past in zip(parts, pasts, strict=True):
            joined = torch.cat([past, x], 2)
            new.append(joined[:, :, 1:])
            x = torch.tanh(F.conv1d(joined, tensor(W.T), b, dilation=dilation))
        return x, *new

    def by_products(x: torch.Tensor, *pasts: torch.Tensor) -> tuple:
        new = []
        for (W, b, dilation), past in zip(parts, pasts, strict=True):
            new.append(torch.cat([past[1:], x]))
            seen = torch.cat([past[::dilation], x]).view(1, -1)
            x = torch.tanh(seen @ tensor(W.reshape(-1, channels)) + b)
        return x, *new

    lengths = [1, *(2 * dilation for _, _, dilation in parts)]
    return {
        "conv1d": in_onnx_runtime(by_conv1d, [(1, channels, n) for n in lengths]),
        "products": in_onnx_runtime(by_products, [(n, channels) for n in lengths]),
    }
