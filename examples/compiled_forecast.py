"""Train the CfC of the package ncps on the weekly CO2 at Mauna Loa, with and without odin.compile.

python examples/compiled_forecast.py [--steps N]

From the changes of the weeks so far, the model predicts the change over the next quarter.
"""

import argparse
import copy
import time

import torch
from ncps.torch import CfC
from statsmodels.datasets import co2

import odin

WEEKS, AHEAD, SETTLING = 156, 13, 52  # of a sequence; to predict; that the loss leaves out
BATCH_SIZE, UNITS = 16, 16
TRAINING_WEEKS = 1800


def sequences():
    """Inputs and targets, `(sequences, WEEKS, 1)`: from the earlier years, then the later ones."""
    levels = torch.tensor(co2.load_pandas().data["co2"].interpolate().to_numpy()).float()
    changes = levels.diff()[:-AHEAD]
    coming = levels[1 + AHEAD :] - levels[1:-AHEAD]
    pairs = torch.stack([changes / changes.std(), coming / coming.std()], 1)
    parts = pairs[:TRAINING_WEEKS], pairs[TRAINING_WEEKS:]
    return [part.unfold(0, WEEKS, 1).transpose(1, 2).chunk(2, -1) for part in parts]


def loss_of(model, x, y):
    return torch.nn.functional.mse_loss(model(x)[0][:, SETTLING:], y[:, SETTLING:])


def train(name, model, steps):
    """Gives the loss on the later years, as a share of their variance."""
    (x, y), held_out = sequences()
    batches = torch.randint(len(x), (steps, BATCH_SIZE), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    times = []
    for batch in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss_of(model, x[batch], y[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(time.perf_counter() - start)
    loss = (loss_of(model, *held_out) / held_out[1].var()).item()
    print(f"{name}: loss {loss:.4f}, {sorted(times)[steps // 2] * 1e3:.1f} ms a step")
    return loss


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args(arguments).steps
    torch.manual_seed(0)
    plain = CfC(1, UNITS, proj_size=1, backbone_units=32)
    compiled = odin.compile(copy.deepcopy(plain))
    losses = train("PyTorch", plain, steps), train("odin.compile", compiled, steps)
    print(compiled.explain())
    return losses


if __name__ == "__main__":
    main()
