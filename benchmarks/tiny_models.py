"""PyTorch models whose calls are so short that any cost of `odin.compile` shows."""

import torch
from torch import nn


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 16) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for i in range(len(self.layers)):
            value, gate = self.layers[i](x).chunk(2, -1)
            x = x + value * gate.sigmoid()
        return x


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input, self.state = nn.Linear(8, 8), nn.Linear(8, 8)

    def step(self, x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.input(x) + self.state(h))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h, ys = x[:, 0], []
        for t in range(x.shape[1]):
            h = self.step(x[:, t], h)
            ys.append(h)
        return torch.stack(ys)


class Branching(Recurrent):
    def step(self, x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
        return super().step(x, h) / max(h.abs().max().item(), 1)


class Leaky(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.decay = nn.Parameter(torch.rand(8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = x[:, 0]
        for x_t in x.unbind(1):
            h = self.decay * h + x_t
        return h


class Stock(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[0]


# How to make each, and the shape of its input. The longer loops are just long enough for a kernel.
MODELS = {
    "one layer": (lambda: nn.Linear(8, 8), (4, 8)),
    "an MLP": (lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), (4, 8)),
    "a loop over layers": (Gated, (4, 8)),
    "nn.LSTM, 8 steps": (lambda: Stock(8, 8), (8, 4, 8)),
    "a loop that stays in Python": (Branching, (4, 50, 8)),
    **{f"an RNN, {n} steps": (Recurrent, (4, n, 8)) for n in (4, 16, 44, 90)},
    **{f"a leaky sum, {n} steps": (Leaky, (4, n, 8)) for n in (16, 110, 230)},
}
