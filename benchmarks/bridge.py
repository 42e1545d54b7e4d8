"""Training steps of PyTorch cells through `TorchRNN`, beside PyTorch's own ways to run them."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.cells import CELLS, SIZES, Size
from benchmarks.contenders import Work, odin
from benchmarks.loops import milliseconds
from benchmarks.timing import row
from odin import backend as K, nnet as N

CUSTOM = Size(32, 100, 32, 64)


def custom_cells() -> dict[str, tuple]:
    """For each: the cell, the number of its states, and its further arguments."""
    import snntorch as snn
    import torch
    from ncps.torch import CfCCell, LTCCell
    from ncps.wirings import AutoNCP

    class Spiking(torch.nn.Module):
        def __init__(self, neuron):
            super().__init__()
            self.synapses, self.neuron = torch.nn.Linear(features, units), neuron

        def forward(self, x, state):
            results = self.neuron(self.synapses(x), *state)  # spikes and voltage
            return results[0], results[-len(state) :]

    features, units = CUSTOM[2:]
    liquid = LTCCell(AutoNCP(units, 8), features, implicit_param_constraints=True)
    return {
        "ncps LTCCell": (liquid, None, {}),
        "ncps CfCCell": (CfCCell(features, units), None, {"ts": 1.0}),
        "snnTorch Leaky": (Spiking(snn.Leaky(0.9, learn_beta=True)), 1, {}),
        "snnTorch RLeaky": (Spiking(snn.RLeaky(0.9, linear_features=units)), 2, {}),
    }


def python_loop(cell: Callable) -> Callable:
    import torch

    def run(x, state, **options):
        outputs = []
        for x_t in x.unbind(1):
            output, state = cell(x_t, state, **options)
            outputs.append(output)
        return torch.stack(outputs, 1), state

    return run


def training(module, run: Callable, *args: object, updates: bool = True, **options: object) -> Work:
    """The loss, its gradients and a step of Adam, whose rate of 0 keeps all contenders alike."""
    import torch

    parameters = [p for p in module.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(parameters, 0.0, fused=True)

    def work() -> list[np.ndarray]:
        optimizer.zero_grad()
        loss = run(*args, **options)[0].pow(2).mean()
        loss.backward()
        if updates:
            optimizer.step()
        return [loss.detach().numpy(), *(p.grad.numpy() for p in parameters)]

    return work


def custom() -> Iterator[dict]:
    import torch

    from odin.bridge import TorchRNN

    x, zeros = torch.randn(CUSTOM[:3]), torch.zeros(CUSTOM.batch, CUSTOM.hidden)
    for label, (cell, count, options) in custom_cells().items():
        runs = {
            "its Python loop": python_loop(cell),
            "torch.compile of the cell": python_loop(torch.compile(cell)),
            "ODIN": TorchRNN(cell),
        }
        state = [zeros] * count if count else zeros
        ms = milliseconds(
            {k: training(cell, run, x, state, **options) for k, run in runs.items()}, 3
        )
        ours = ms.pop("ODIN")
        for peer, theirs in ms.items():
            yield row(f"TorchRNN({label})", ours, peer, theirs, "ms")


def lstm() -> Iterator[dict]:
    import torch

    from odin.bridge import TorchRNN

    for name, size in SIZES.items():
        layer = torch.nn.LSTM(size.features, size.hidden, batch_first=True)
        rnn, x = TorchRNN(torch.nn.LSTMCell(size.features, size.hidden)), torch.randn(size[:3])
        rnn.cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
        ms = milliseconds({"peer": training(layer, layer, x), "ODIN": training(rnn, rnn, x)}, 5)
        yield row("TorchRNN(nn.LSTMCell)", ms["ODIN"], "torch.nn.LSTM", ms["peer"], "ms", size=name)


def overhead() -> Iterator[dict]:
    """An LSTM's gradients: from a loss that each side computes, and from a given cotangent."""
    import torch

    from odin.bridge import TorchRNN

    size = SIZES["medium"]
    x, (W, U, b) = CELLS["LSTM"].data(size)
    rnn = TorchRNN(torch.nn.LSTMCell(size.features, size.hidden))
    for parameter, value in zip(rnn.parameters(), (W.T, U.T, b, 0 * b), strict=True):
        parameter.data.copy_(torch.from_numpy(value))
    bridged = training(rnn, rnn, torch.from_numpy(x), updates=False)
    works = {"ODIN": lambda: [y.T for y in bridged()[:4]]}
    ms = milliseconds(works | {"peer": odin(CELLS["LSTM"], size, backend="numpy")})
    yield row("TorchRNN(nn.LSTMCell) and a loss", ms["ODIN"], "K.function", ms["peer"], "ms")

    weights = [K.variable(value) for value in (W, U, b)]

    @N.rnn_decorator(sequences="x", states="states")
    def step(x, states):
        return CELLS["LSTM"].step(K, x, states, weights)

    xs, dh = (K.placeholder((None, None, width)) for width in size[2:])
    ((h, _),) = step(xs, (K.zeros((size.hidden,)),) * 2, repeat_states=True)
    function = K.function([xs, dh], [h, *K.gradients(K.sum(h * dh), weights)], backend="numpy")
    cotangent = torch.randn(size.batch, size.time, size.hidden)

    def alone() -> list[np.ndarray]:
        outputs, _ = rnn(torch.from_numpy(x))
        gradients = torch.autograd.grad(outputs, list(rnn.parameters()), cotangent)
        return [outputs.detach().numpy(), *(g.numpy().T for g in gradients[:3])]

    ms = milliseconds({"ODIN": alone, "peer": lambda: function(x, cotangent.numpy())})
    yield row("TorchRNN(nn.LSTMCell) alone", ms["ODIN"], "K.function", ms["peer"], "ms")


def measure() -> Iterator[dict]:
    import torch

    torch.manual_seed(0)
    yield from custom()
    yield from lstm()
    yield from overhead()
