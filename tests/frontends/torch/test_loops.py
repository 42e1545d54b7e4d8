"""A module's own loops, in all their forms, at other sizes than those of the recording."""

import collections
import math

import pytest
import torch
from torch import nn

from odin.bridge import TorchRNN
from tests.frontends.torch.modules import (
    SIZES,
    Net,
    assert_same,
    check,
    check_stream,
    expected,
    imported,
)

State = collections.namedtuple("State", "h total")


def appended(self, x):
    h, ys = x.new_zeros(len(x), 4), []
    for t in range(x.shape[1]):
        h = self.cell(x[:, t], h)
        ys.append(h)
    return torch.stack(ys, 1), h


def from_none(self, x):
    h, ys = None, []
    for frame in x.transpose(0, 1):
        h = self.cell(frame, h)
        ys.append(h[:, None])
    return torch.cat(ys, 1)


def written(self, x):
    out, h = torch.empty(x.size(0), x.size(1), 4), torch.zeros(x.size(0), 4)
    for t, frame in enumerate(x.unbind(1)):
        out[:, t, :] = h = self.cell(frame, h)
    return out


def written_in_parts(self, x):
    out, h = x.new_ones(len(x), x.shape[1], 5), x.new_zeros(len(x), 4)
    for t in range(x.shape[1]):
        h = self.cell(x[:, t], h)
        out[:, t, :2] = h[:, :2]
        out[:, t, 3] += h[:, 3]
    return out


def first_step_apart(self, x):
    level, ys = None, []
    for t in range(x.shape[1]):
        level = x[:, 0] if t == 0 else 0.5 * level + self.mix(x[:, t] - x[:, t - 1])
        y = torch.tanh(level)
        ys.append(y)
    return torch.stack(ys, 1), y


def reads_what_it_wrote(self, x):
    out = torch.zeros_like(x)
    for t in range(x.shape[1]):
        out[:, t] = x[:, t] if t == 0 else torch.tanh(self.mix(out[:, t - 1]) + x[:, t])
    return out


def in_place(self, x):
    h, ys = x.new_zeros(len(x), 2, 3), []
    for piece in x.split(1, dim=1):
        h[:, 0] *= 0.5
        h += piece
        ys.append(h[:, 0] - h[:, 1])
    return torch.stack(ys, dim=1), h


def attributes(self, x):
    self.mem, kept = None, collections.defaultdict(list)
    for piece in x.chunk(x.shape[1], 1):
        if self.mem is None:
            self.mem = torch.zeros_like(piece)
        self.mem = 0.9 * self.mem + piece
        kept["mem"].append(self.mem)
        kept["spike"].append(self.mem > 0.5)
    return torch.cat(kept["mem"], 1), torch.cat(kept["spike"], 1)


def frames(x):
    for t in range(len(x[0])):
        yield x[:, t]


def helper_and_zip(self, x):
    state, ys = State(x.new_zeros(len(x), 4), 0), []
    for t, (a, b) in enumerate(zip(frames(x), x.sin().unbind(1), strict=True), 1):
        h = self.cell(a * b, state.h)
        state = State(h, state.total + h)
        ys.append(state.total / t)
    return torch.stack(ys, 1)


def layers(self, x):
    hs, ys = [x.new_zeros(len(x), 3)] * 3, []
    for t in range(x.shape[1]):
        y = x[:, t : t + 1].squeeze(1)
        for i in range(len(hs)):
            hs[i] = y = torch.tanh(self.mix(hs[i]) + y)
        ys.append(y)
    return torch.stack(ys).transpose(0, 1)


def list_after_list(self, x):
    inputs = list(x.unbind(1))
    for _ in range(2):
        h, outputs = x.new_zeros(len(x), 3), []
        for frame in inputs:
            h = torch.tanh(self.mix(h) + frame)
            outputs.append((h, frame))
        inputs = [a * b for a, b in outputs]
    return torch.stack(inputs, 1)


def second_order(self, x):
    ys = [x.new_zeros(len(x), 3)] * 2
    for t in range(x.shape[1]):
        ys.append(x[:, t] + 0.5 * ys[-1] - 0.2 * ys[-2])
    return torch.stack(ys[2:], 1)


def before_the_step(self, x):
    h, ys = x.new_ones(len(x), 4), []
    for t in range(x.shape[1]):
        ys.append(h)
        h = self.cell(x[:, t], h)
    return torch.stack(ys, 1)


def one_step_of_an_lstm(self, x):
    state, ys = None, []
    for t in range(x.shape[1]):
        y, state = self.lstm(x[:, t : t + 1], state)
        ys.append(y)
    return torch.cat(ys, 1), state


def complex_states(self, x):
    h, ys = torch.zeros(len(x), 3, dtype=torch.cfloat), []
    for t in range(x.shape[1]):
        h = h * torch.exp(self.pole - 1) + x[:, t]
        ys.append(h)
    return torch.stack(ys, 1), h.real


def torch_rnn(self, x):
    return self.rnn(x, mask=x[..., 0] > -1, reset=x[..., 1] > 1)


def backwards(self, x):
    h, ys, out = x.new_zeros(len(x), 4), [], torch.zeros_like(x)
    for t in reversed(range(x.shape[1])):
        h = self.cell(x[:, t] * t, h)
        ys.insert(0, h)
        out[:, t] = h[:, 1:]
    return torch.stack(ys, 1), out, self.rnn(x, backwards=True)


def from_the_second(self, x):
    hs = [x[:, 0]]
    for t in range(1, x.shape[1]):
        hs.append(torch.tanh(self.mix(hs[t - 1]) + x[:, t] - x[:, t - 1]))
    return torch.stack(hs, 1), hs[-1], hs[0]


def one_row_more(self, x):
    out = x.new_ones(len(x), 3, x.shape[1] + 1)
    for t in range(x.shape[1]):
        out[:, :, t + 1] = torch.tanh(out[:, :, t] + x[:, t])
    return out


def wraps_round(self, x):
    return torch.stack([x[:, t - 1] * x[:, -1 - t] for t in range(x.shape[1])], 1)


def totals(self, x):
    loss, ys = 0.0, []
    for t in range(x.shape[1] - 1, -1, -2):
        loss += (x[:, t] ** 2).mean() * math.exp(-t / 5)
        ys.append(x[:, t] + torch.tensor(float(t)))
    return loss / x.shape[1], sum(ys) / len(ys), torch.stack(ys[::-1])


def windows(self, x):
    padded = nn.functional.pad(x, (0, 0, 2, 0))
    return torch.stack([padded[:, t : t + 3].amax(1) for t in range(x.shape[1])], 1)


def ring(self, x):
    held, ys = x.new_zeros(len(x), 5, 3), []
    for t in range(x.shape[1]):
        held[:, t % 5] = x[:, t]
        ys.append(held.sum(1))
    return torch.stack(ys, 1)


def the_last_of_a_list(self, x):
    ys, _ = [], None
    for frame in x.unbind(1):
        ys.append(self.mix(frame))
    return torch.stack(ys[-30:], 1), torch.stack([ys[t] * t for t in range(len(ys))])


def last_step_apart(self, x):
    h, ys, length = x.new_zeros(len(x), 3), [], x.shape[1]
    for t, (a, b) in enumerate(zip(x.unbind(1), frames(x), strict=True)):
        h = torch.tanh(self.mix(h) + a) if t < length - 1 else h + b
        ys.append(h + (x[:, t + 1] if t + 1 != length else 0))
    return torch.stack(ys, 1)


def over_the_batch(self, x):
    return torch.stack([self.mix(row).mean(0) for row in x])


STREAMS = [appended, from_none, written, written_in_parts, first_step_apart, reads_what_it_wrote]
STREAMS += [in_place, attributes, helper_and_zip, layers, list_after_list, second_order]
STREAMS += [before_the_step, one_step_of_an_lstm, complex_states, torch_rnn, ring]
OTHERS = [backwards, from_the_second, one_row_more, wraps_round, totals, windows]
OTHERS += [the_last_of_a_list, last_step_apart, over_the_batch]


def net(function):
    return Net(
        function,
        lstm=nn.LSTM(3, 4, batch_first=True),
        pole=nn.Parameter(torch.randn(3, dtype=torch.cfloat) / 4),
        rnn=TorchRNN(nn.LSTMCell(3, 4)),
    )


@pytest.mark.parametrize("function", STREAMS + OTHERS, ids=lambda x: x.__name__)
def test_a_loop_keeps_its_length_free(function):
    module = net(function)
    model = check(module)
    assert "scan" in model.describe()
    if function in (written, written_in_parts, reads_what_it_wrote, one_row_more):
        assert "scatter" not in model.describe()  # so the whole tensor is not carried
    if function in STREAMS:
        check_stream(module, model)


def test_a_loop_over_pieces_needs_whole_ones():
    module = Net(lambda m, x: torch.cat([piece.cumsum(1) for piece in x.split(4, 1)], 1))
    model = check(module, [(1, 4), (3, 40)])
    check_stream(module, model, pieces=(4, 8))
    with pytest.raises(ValueError, match="reshape"):
        model(x=torch.ones(1, 6, 3).numpy())


def test_a_few_first_steps_may_differ():
    def function(self, x):
        out = torch.zeros_like(x)
        for t in range(x.shape[1]):
            out[:, t] = x[:, t] + 0.5 * out[:, t - 3] if t >= 3 else t
        return out

    model = check(Net(function), [(1, 3), (2, 4), (3, 40)])
    with pytest.raises((ValueError, IndexError)):
        model(x=torch.ones(1, 2, 3).numpy())


def test_a_loop_along_a_long_fixed_axis_stays_a_loop():
    module = net(appended)
    model = imported(module, {"x": (None, 200, 3)})
    check(module, [(1, 200), (3, 200)], model)
    assert len(model.describe().splitlines()) < 150


def test_such_a_loop_is_written_out_if_its_steps_differ():
    module = Net(lambda self, x: sum(x[:, t] * (t % 3 == 0 or 2) for t in range(20)))
    check(module, [(2, 20)], imported(module, {"x": (None, 20, 3)}))


RNNS = {
    "lstm": lambda: nn.LSTM(3, 4, batch_first=True),
    "deep": lambda: nn.LSTM(3, 5, 2, batch_first=True, dropout=0.5, proj_size=2),
    "both ways": lambda: nn.LSTM(3, 5, 2, bias=False, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, batch_first=True),
    "gru both ways": lambda: nn.GRU(3, 4, 2, bidirectional=True, batch_first=True),
    "tanh": lambda: nn.RNN(3, 4, 2, batch_first=True, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RNNS)
def test_pytorchs_own_rnns(name):
    module = RNNS[name]()
    model = check(module, SIZES)
    if not module.bidirectional:
        check_stream(module, model)


def test_states_that_the_caller_passes():
    module = nn.LSTM(3, 4, 2)
    shapes = {"input": (None, None, 3), "hx": [(2, None, 4)] * 2}
    model = imported(module, shapes, states={"hx_0": "output_1", "hx_1": "output_2"})
    x, h, c = torch.randn(6, 5, 3), torch.randn(2, 5, 4), torch.randn(2, 5, 4)
    stream = model.stream(hx_0=h.numpy(), hx_1=c.numpy())
    stream(input=x[:2].numpy())
    whole = expected(module, x, (h, c))
    assert_same(stream(input=x[2:].numpy()), whole | {"output_0": whole["output_0"][2:]})
