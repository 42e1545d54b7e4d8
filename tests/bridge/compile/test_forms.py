"""Loops that must be kernels, and leave behind all that Python would."""

import collections
import dataclasses
import functools
import math
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.bridge.compile.comparing import explained, is_native

pytestmark = pytest.mark.usefixtures("_unbuilt")
CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def names_read_after_the_loop(x):
    h = x[0]
    for t in range(len(x)):
        before = h
        h = torch.tanh(x[t])
        twice, later = 2 * h, t + 1
    return before, h, twice, t, later


@case
def a_line_of_delays(x):
    line = collections.deque([x[0] * i for i in range(3)], maxlen=3)
    for x_t in x:
        line.append(x_t + 0.5 * line[0] - 0.1 * line[2])
    return list(line)


@case
def the_last_output_as_the_state(x):
    ys, zs = [x[0]], [x[1]]
    for t in range(len(x)):
        ys.append(torch.sin(ys[-1]) + x[t])
        zs.append(zs[t] * 0.5 + ys[-1])
    return torch.stack(ys), zs


@case
def two_items_for_each_step(x):
    ys = []
    for x_t in x:
        ys.extend([x_t * 2, None, x_t.sum(), x])
    return ys


@case
def items_changed_afterwards(x):
    ys = []
    for x_t in x:
        ys.append(x_t + 1)
    ys[7] *= 3
    return torch.stack(ys, -1), torch.cat(ys[::2])


@case
def counters(x):
    h, i, clock = x[0], 0, 0.0
    for _ in range(len(x)):
        h = 0.5 * h + x[i] * math.sin(clock) + float(i)
        i += 1
        clock += 0.1
    return h, i, clock


@case
def numbers_in_the_header(x):
    h, rates = x[0], [0.9**i for i in range(len(x))]
    for t, time in enumerate(np.linspace(0, 1, len(x))):
        h = h * rates[t] + np.cos(time) * x[-t - 1] + torch.tensor([t]) - (t - x[max(t - 1, 0)])
    return h


@case
def lengths_compared_with_the_time(x):
    h, lengths = x[0], torch.tensor([[9], [30], [0], [17]])
    for t in range(len(x)):
        h = torch.where(t < lengths, h + x[t], h)
    return h


@case
def branches_on_the_time(x):
    ys, h = [], None
    for t in range(len(x)):
        if t == 0:
            first = h = x[t]
        elif t < 3:
            h = h * 2
        elif t == len(x) - 1:
            h = h + spare  # noqa: F821
        else:
            spare = h * first  # noqa: F841
            h = torch.tanh(h + x[t])
        ys.append(h)
    return ys


@case
def truncation(x):
    h = x[0]
    for t in range(len(x)):
        if t == 20:
            h = h.detach()
        h = torch.sin(h) + x[t]
    return h


@case
def an_end_at_a_fixed_time(x):
    h = x[0]
    for t in range(10**12):
        if t == 30:
            break
        h = 0.9 * h + x[t]
    else:
        h = None
    return h


@case
def windows(x):
    out = torch.zeros_like(x)
    for t in range(0, len(x) - 4, 2):
        out[t : t + 2] = x[t : t + 4].cumsum(0)[2:] + x[t + 1, :1]
    return out


@case
def a_filter_on_its_own_output(x):
    y = x.clone()
    for t in range(2, len(x)):
        y[t] = y[t] + 0.5 * y[t - 1] - 0.2 * y[t - 2]
    return y


@case
def a_write_behind_the_read(x):
    y = x.clone()
    for t in range(len(x) - 1):
        y[t, :, 1:] = 0.5 * y[t + 1, :, :2]
    return y


@case
def a_last_chunk_that_is_shorter(x):
    total = torch.zeros(())
    for part in x.split(3):
        total += part.pow(2).sum()
    return total


@case
def a_state_with_two_names(x):
    h = torch.zeros(4, 3)
    same = [h]
    for x_t in x:
        h += x_t
    return same[0], same[0] is h


@case
def an_item_that_is_also_read_by_position(x):
    h, parts = x[0], x.unbind()
    for x_t in parts:
        h = 0.5 * h + x_t * parts[1]
    return h


@dataclasses.dataclass
class Belief:
    mean: torch.Tensor
    weight: float = 0.5


@case
def objects_as_states_and_outputs(x):
    belief, beliefs, evidence = Belief(x[0]), [], 0
    for x_t in x:
        normal = torch.distributions.Normal(belief.mean, 1 + x_t.exp())
        evidence = evidence + normal.log_prob(x_t)
        belief = Belief(belief.weight * normal.mean + x_t)
        beliefs.append(belief)
    return [item.mean for item in beliefs], evidence


@case
def a_closure_with_a_state(x):
    total = x[0]

    def add(y):
        nonlocal total
        total = 0.5 * total + y

    for x_t in x:
        add(x_t)
    return total


@case
def a_branch_that_always_goes_one_way(x):
    h = x[0]
    for t in range(len(x)):
        if (x[t] > -100).all() and t:
            kept = h * 2
        h = torch.cos(h) + x[t]
    return h, kept


@case
def a_branch_that_turns_at_the_last_step(x):
    h, flags = x[0], torch.arange(len(x)) < len(x) - 1
    for t in range(len(x)):
        if flags[t]:
            kept, when = h * 2, t
        h = torch.cos(h) + x[t]
    return h, kept, when


@case
def a_loop_over_layers_around_it(x):
    for scale in range(1, 6):
        h, ys = x[0], []
        for x_t in x:
            h = torch.tanh(h / scale + x_t)
            ys.append(h)
        x = torch.stack(ys)
    return x


@case
def a_solver_inside_it(x):
    h = x[0]
    for x_t in x:
        for k in range(6):
            h = h + 0.1 * k * (x_t - h)
    return h


@case
def attention_over_all_of_the_input(x):
    h = x[0]
    for t in range(len(x)):
        h = ((x * h).sum(-1, keepdim=True).softmax(0) * x).sum(0) + x[t]
    return h


@case
def a_complex_state(x):
    h, rate = torch.zeros(4, 3, dtype=torch.complex64), torch.polar(x[0].sigmoid(), x[1])
    ys = []
    for x_t in x:
        h = rate * h + x_t
        ys.append(h)
    return torch.stack(ys)


@case
def gradients_off_in_a_part(x):
    h, trace = x[0], torch.zeros(4, 3)
    for x_t in x:
        h = torch.tanh(h + x_t * trace.clone())
        with torch.no_grad():
            trace.mul_(0.9).add_(h)
    return h, trace


@case
def hooks_that_collect(x):
    layer, seen = nn.Tanh(), []
    layer.register_forward_hook(lambda module, args, y: seen.append(y))
    h = x[0]
    for x_t in x:
        h = layer(h + x_t)
    return seen


@case
def older_spellings(x):
    h = x[:1]
    for t in range(len(x)):
        part = x[[t]]
        part.mul_(torch.Tensor([0.5]))
        h = torch.tanh(h * torch.autograd.Variable(x[0]) + part)
    return h


@case
def inputs_that_are_changed_afterwards(x):
    y, shift, h = x * 2, torch.ones(3), x[0]
    for t in range(len(y)):
        h = torch.tanh(h + y[t] + shift)
    y += h
    shift += 1
    return y


@case
def a_dict_that_is_changed_and_then_copied(x):
    state = {"v": x[0]}
    for x_t in x:
        state["v"] = 0.9 * state["v"] + x_t
        state = state.copy()
        state["v"] = torch.sin(state["v"])
    return state


@case
def empty_lists_in_the_outputs(x):
    records = []
    for x_t in x:
        records.append({"y": x_t * 2, "notes": []})
    records[5]["notes"].append("seen")
    return [len(record["notes"]) for record in records]


@case
def parts_of_one_tensor_as_outputs(x):
    lefts, rights = [], []
    for x_t in x:
        left, right = (x_t * 2).split([1, 2], -1)
        lefts.append(left)
        rights.append(right)
    return torch.cat(lefts), torch.cat(rights)


@case
def items_whose_data_is_replaced(x):
    ys = []
    for x_t in x:
        ys.append(x_t * 2)
    ys[9].data = ys[9].data.clamp(-1, 1)
    return torch.stack(ys)


@case
def items_transposed_in_inference_mode(x):
    ys = []
    with torch.inference_mode():
        for x_t in x:
            ys.append(x_t[:3] * 2)
        ys[9].t_()
        return torch.stack(ys)


class Neuron:
    def __init__(self, v):
        self.v = v


@case
def states_behind_sets_and_references(x):
    neurons = [Neuron(y) for y in x[:4]]
    one, table = {neurons[0]}, types.MappingProxyType({neurons[1]: 0.9})
    reference, proxy = weakref.ref(neurons[2]), weakref.proxy(neurons[3])
    for x_t in x:
        for neuron in (*one, *table, reference()):
            neuron.v = 0.9 * neuron.v + x_t
        proxy.v = 0.5 * proxy.v + x_t
        del neuron
    return [y.v for y in neurons]


@case
def a_generator_that_is_not_advanced(x):
    h, spare = x[0], (y * 2 for y in x)
    for x_t in x:
        h = 0.5 * h + (next(spare) if x_t is None else x_t)
    return h, next(spare)


@functools.cache
def _only_neuron():
    return Neuron(None)


@case
def an_object_from_a_cache(x):
    _only_neuron().v, ys = x[0], []
    for x_t in x:
        _only_neuron().v = 0.5 * _only_neuron().v + x_t
        ys.append((x_t * 2, _only_neuron()))
    return _only_neuron().v, [neuron is _only_neuron() for _, neuron in ys]


def _note(y):
    from tests.bridge.compile import comparing

    comparing.notes.append(y)


@case
def a_list_in_a_module_that_a_step_imports(x):
    from tests.bridge.compile import comparing

    comparing.notes = []
    for x_t in x:
        _note(x_t * 2)
    return vars(comparing).pop("notes")


@pytest.mark.parametrize("function", CASES, ids=lambda f: f.__name__)
def test_the_loop_is_a_kernel(function):
    explanation = explained(function, torch.randn(40, 4, 3, requires_grad=True))
    assert is_native(explanation), explanation
    assert len(explanation.splitlines()) == 1
