"""One of two processes: `distributed.py RANK FILE` trains under DistributedDataParallel."""

import copy
import sys

import torch
from torch import distributed

from odin.bridge import TorchRNN
from tests.bridge.reference import assert_close, python_loop

rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
cell = torch.nn.GRUCell(4, 6)
model = torch.nn.parallel.DistributedDataParallel(TorchRNN(copy.deepcopy(cell)))
optimizer = torch.optim.SGD([*model.parameters(), *cell.parameters()], 0.5)
for x in torch.randn(3, 8, 5, 4):
    optimizer.zero_grad()
    model(x[rank::2])[0].pow(2).mean().backward()
    python_loop(cell, x, torch.zeros(8, 6))[0].pow(2).mean().backward()
    optimizer.step()
assert_close(list(model.parameters()), list(cell.parameters()))
distributed.destroy_process_group()
print("agreed")
