"""Other people's cells, unchanged, against their own Python loops."""

import copy

import pytest
import snntorch as snn
import torch
from ncps.torch import CfCCell, LTCCell
from ncps.wirings import AutoNCP
from snntorch import surrogate
from torch import nn

from odin.bridge import TorchRNN
from tests.bridge.reference import Cell, assert_close, check, python_loop, randn

FEATURES, UNITS = 5, 8


def spiking(neuron):
    return Cell(
        lambda m, x, v: m.neuron(m.W(x) * 3, v), W=nn.Linear(FEATURES, UNITS), neuron=neuron
    )


def with_two_states(neuron):
    def step(m, x, state):
        spikes, *state = m.neuron(m.W(x) * 3, *state)
        return spikes, tuple(state)

    return Cell(step, W=nn.Linear(FEATURES, UNITS), neuron=neuron)


def recurrent_spiking():
    neuron = snn.RLeaky(0.9, linear_features=UNITS, learn_beta=True, reset_mechanism="zero")
    return Cell(
        lambda m, x, s: m.neuron(m.W(x) * 3, *s), W=nn.Linear(FEATURES, UNITS), neuron=neuron
    )


# The cell, its number of states, and its further arguments.
CELLS = {
    "LSTMCell": (lambda: nn.LSTMCell(FEATURES, UNITS), 2, {}),
    "GRUCell": (lambda: nn.GRUCell(FEATURES, UNITS), 1, {}),
    "LTCCell": (
        lambda: LTCCell(AutoNCP(UNITS, 2), FEATURES, implicit_param_constraints=True),
        1,
        {},
    ),
    "CfCCell": (lambda: CfCCell(FEATURES, UNITS, backbone_units=12), 1, {"ts": 0.7}),
    "Leaky": (lambda: spiking(snn.Leaky(0.9, learn_beta=True, learn_threshold=True)), 1, {}),
    "RLeaky": (recurrent_spiking, 2, {}),
    "Synaptic": (lambda: with_two_states(snn.Synaptic(0.8, 0.9, reset_mechanism="zero")), 2, {}),
}


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_trains_as_in_its_own_loop(name):
    make, count, options = CELLS[name]
    cell = make()
    rnn = TorchRNN(copy.deepcopy(cell))
    runs = [rnn, lambda *args, **options: python_loop(cell, *args, **options)]
    optimizers = [torch.optim.SGD(m.parameters(), 0.05, momentum=0.9) for m in (rnn, cell)]
    for batch, time in [(3, 6), (5, 4), (1, 7), (3, 6)]:
        x, state = randn(batch, time, FEATURES), tuple(randn(batch, UNITS) for _ in range(count))
        seen = []
        for run, optimizer, module in zip(runs, optimizers, (rnn, cell), strict=True):
            outputs, final = run(x, state if count > 1 else state[0], **options)
            final = final if count > 1 else (final,)
            for leaf in (x, *state, *module.parameters()):
                leaf.grad = None
            ((outputs - 0.3).pow(2).mean() + final[-1].mean()).backward()
            seen.append([outputs, *final, *(p.grad for p in (x, *state, *module.parameters()))])
            optimizer.step()
        assert_close(*seen)
        assert x.grad.abs().max() > 0
        assert rnn.explain().count("native kernel") == 2 and "batch size" not in rnn.explain()
    assert_close(list(rnn.parameters()), list(cell.parameters()))


def test_a_cell_may_call_an_lstm_layer_on_one_step(_unfused):
    def step(m, x, state):
        y, state = m.lstm(x[None], tuple(s[None] for s in state))
        return y[0], tuple(s[0] for s in state)

    cell = Cell(step, lstm=nn.LSTM(FEATURES, UNITS))
    check(cell, randn(3, 6, FEATURES), (randn(3, UNITS), randn(3, UNITS)))
    assert torch.backends.mkldnn.enabled


SURROGATES = {
    "atan": surrogate.atan(),
    "fast_sigmoid": surrogate.fast_sigmoid(),
    "sigmoid": surrogate.sigmoid(3),
    "triangular": surrogate.triangular(),
    "straight_through": surrogate.straight_through_estimator(),
    "heaviside": surrogate.heaviside(),
    "spike_rate_escape": surrogate.spike_rate_escape(slope=1),
    "SFS": surrogate.SFS(B=-1),
    "SSO": surrogate.SSO(mean=0.3, variance=0),
    "custom": surrogate.custom_surrogate(lambda x, g, spikes: g * (1 + spikes) / (1 + x * x)),
}


@pytest.mark.parametrize("name", SURROGATES)
def test_every_surrogate_gradient_is_honoured(name, _unfused):
    cell = spiking(snn.Leaky(0.9, spike_grad=SURROGATES[name]))
    check(cell, randn(3, 6, FEATURES), randn(3, UNITS), mask=torch.rand(3, 6) < 0.8)


@pytest.mark.parametrize(
    "options",
    [
        {"reset_delay": False},
        {"reset_delay": False, "reset_mechanism": "zero"},
        {"inhibition": True},
    ],
)
@pytest.mark.filterwarnings("ignore:Inhibition is an unstable feature")
def test_the_options_of_a_leaky_neuron(options, _unfused):
    check(spiking(snn.Leaky(0.9, **options)), randn(3, 6, FEATURES), randn(3, UNITS))


def test_a_cfc_cell_takes_the_time_between_steps_from_x(_unfused):
    cell = Cell(
        lambda m, x, h: m.cfc(x["value"], h, x["gap"]), cfc=CfCCell(FEATURES, UNITS, "pure")
    )
    check(cell, {"value": randn(3, 6, FEATURES), "gap": torch.rand(3, 6, 1)}, randn(3, UNITS))
