"""One of two processes: `distributed.py RANK FILE` trains under DistributedDataParallel."""

import copy
import sys

import torch
from torch import distributed

import odin
from odin.bridge import TorchRNN
from tests.bridge.reference import assert_close, python_loop

rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
cell = torch.nn.GRUCell(4, 6)


class Looped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = copy.deepcopy(cell)

    def forward(self, x):
        h, outputs = None, []
        for x_t in x.unbind(1):
            h = self.cell(x_t, h)
            outputs.append(h)
        return torch.stack(outputs, 1), h


ours = [TorchRNN(copy.deepcopy(cell)), odin.compile(Looped(), strict=True)]
models = list(map(torch.nn.parallel.DistributedDataParallel, ours))
optimizer = torch.optim.SGD(torch.nn.ModuleList([cell, *models]).parameters(), 0.5)
for x in torch.randn(3, 8, 7, 4):
    optimizer.zero_grad()
    for model in models:
        model(x[rank::2])[0].pow(2).mean().backward()
    python_loop(cell, x, torch.zeros(8, 6))[0].pow(2).mean().backward()
    optimizer.step()
for model in models:
    assert_close(list(model.parameters()), list(cell.parameters()))
distributed.destroy_process_group()
print("agreed")
