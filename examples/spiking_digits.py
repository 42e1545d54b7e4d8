"""Classify scikit-learn's 8x8 digits with spiking neurons, in an ordinary PyTorch training loop.

python examples/spiking_digits.py [--epochs N] [--steps N]
"""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from odin.bridge import TorchRNN

BATCH_SIZE, UNITS = 32, 96


class Spike(torch.autograd.Function):
    """A step, whose gradient is that of a smooth curve: a surrogate gradient."""

    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (excess,) = ctx.saved_tensors
        return gradient / (1 + 5 * excess.abs()) ** 2


class LeakyCell(nn.Module):
    """Recurrent leaky integrate-and-fire neurons. The state is their last spikes and voltages."""

    def __init__(self, inputs, units):
        super().__init__()
        self.synapses = nn.Linear(inputs, units)
        self.recurrent = nn.Linear(units, units, bias=False)
        self.retention = nn.Parameter(torch.full((units,), 2.0))

    def forward(self, x, state):
        spikes, voltage = state
        voltage = self.retention.sigmoid() * voltage * (1 - spikes.detach())
        voltage = voltage + self.synapses(x) + self.recurrent(spikes)
        spikes = Spike.apply(voltage - 1)
        return spikes, (spikes, voltage)


class Classifier(nn.Module):
    """Each pixel fires at random as often as it is bright, and firing rates give the class."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.rnn = TorchRNN(LeakyCell(64, UNITS))  # the one line that is ODIN's
        self.readout = nn.Linear(UNITS, 10)

    def forward(self, pixels):
        x = torch.bernoulli(pixels[:, None].expand(-1, self.steps, -1))
        rest = torch.zeros(len(x), UNITS)
        spikes, _ = self.rnn(x, (rest, rest))
        return self.readout(spikes.mean(1))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=15, help="(default: 15)")
    parser.add_argument("--steps", type=int, default=40, help="for each image (default: 40)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    options = parser.parse_args(arguments)
    if min(options.epochs, options.steps) < 1:
        parser.error("--epochs and --steps must be 1 or more")

    digits = load_digits()
    parts = train_test_split(digits.data.astype("float32") / 16, digits.target, random_state=0)
    x, held_x, y, held_y = map(torch.from_numpy, parts)
    torch.manual_seed(options.seed)
    model = Classifier(options.steps)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    for epoch in range(options.epochs):
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()
        with torch.no_grad():
            accuracy = model(held_x).argmax(1).eq(held_y).float().mean().item()
        print(f"epoch {epoch + 1}: accuracy on {len(held_x)} held-out images {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
