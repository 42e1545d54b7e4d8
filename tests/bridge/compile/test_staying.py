"""Loops that must stay in Python: they give PyTorch's results, and `explain()` says why."""

import array
import contextvars
import io
import itertools
import logging
import queue
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import odin
from tests.bridge.compile.comparing import explained

pytestmark = pytest.mark.usefixtures("_unbuilt")
CASES = []


def because(reason):
    return lambda function: CASES.append(pytest.param(function, reason, id=function.__name__))


@because("branches on a value")
def a_branch_on_values(x):
    h = x[0]
    for t, x_t in enumerate(x):
        h = h + x_t if (x_t * 0 + t).sum() < 200 else h * x_t
    return h


@because("leaves the loop")
def an_end_on_values(x):
    h = x[0] * 0
    for x_t in x:
        h = h + x_t.abs()
        if h.mean() > 15:
            break
    return h


@because("reads a tensor's value in Python")
def a_value_as_a_number(x):
    h = x[0]
    for x_t in x:
        h = h * min(x_t.abs().max().item(), 0.1) + x_t
    return h


@because("branch keeps changing")
def every_other_step(x):
    h = x[0]
    for t in range(len(x)):
        h = h + x[t] if t % 2 else h * 0.5
    return h


@because("slice whose length changes")
def all_of_the_past(x):
    ys = []
    for t in range(1, len(x)):
        ys.append(x[:t].mean(0))
    return ys


@because("needs the step's number itself")
def the_time_as_a_size(x):
    h = x[0]
    for t in range(len(x)):
        h = h + torch.ones(t, 3).sum(0) * (type(t) is int)
    return h


@because("does not keep its form")
def a_growing_state(x):
    past = x[:1]
    for x_t in x:
        past = torch.cat([past, (x_t + past.mean(0))[None]])
    return past


@because("more than the last items")
def the_length_of_a_list(x):
    ys = []
    for x_t in x:
        ys.append(x_t * 2 if len(ys) < 20 else -x_t)
    return ys


@because("more than the last items")
def an_early_item_of_a_list(x):
    ys = [x[0], x[1]]
    for x_t in x:
        ys.append(x_t + ys[-2])
    return ys


@because("something else at each step")
def all_of_a_list(x):
    ys = [x[0]]
    for x_t in x:
        ys.append(x_t + sum((*ys,)) / 50)
    return ys


@because("origin it cannot tell")
def a_list_that_is_unpacked(x):
    ys = [x[0], x[1]]
    for x_t in x:
        older = (*ys,)[-2]
        ys.append(x_t + older)
    return ys


@because("`holder.count` changes")
def a_counter_in_an_attribute(x):
    h, holder = x[0], nn.Module()
    holder.count = 0
    for x_t in x:
        holder.count += 1
        h = h + x_t if holder.count != 25 else -h
    return h, holder.count


@because("`rate` changes")
def a_number_that_decays(x):
    h, rate = x[0], 1.0
    for x_t in x:
        h = h + rate * x_t
        rate *= 0.9
    return h, rate


@because("`count` changes")
def a_counter_in_an_array(x):
    h, count = x[0], np.zeros(1)
    for x_t in x:
        h = h + x_t
        count[0] += 1
    return h, int(count[0])


@because("collects Python values")
def times_in_a_list(x):
    h, times = x[0], []
    for t in range(len(x)):
        h = h + x[t]
        times.append(t)
    return h, times


@because("also kept elsewhere")
def one_tensor_appended_again_and_again(x):
    h, ys = torch.zeros(4, 3), []
    for x_t in x:
        h += x_t
        ys.append(h)
    return ys


@because("also kept elsewhere")
def an_output_that_the_next_step_changes(x):
    h, ys = torch.zeros(4, 3), []
    for x_t in x:
        h.mul_(0.5)
        h = h + x_t
        ys.append(h)
    return ys


@because("also reads in another way")
def a_view_of_what_is_written(x):
    out = torch.zeros_like(x)
    tenth, h = out[10], x[0]
    for t in range(len(x)):
        h = 0.5 * h + x[t] + tenth
        out[t] = h
    return out


@because("also reads in another way")
def a_header_that_is_written(x):
    y = x.detach().clone()
    for t, y_t in enumerate(y[:-1]):
        y[t + 1] += 0.5 * y_t
    return y


@because("at times other than")
def a_long_delay_in_what_is_written(x):
    y = x.clone()
    for t in range(5, len(x)):
        y[t] += 0.5 * y[t - 5]
    return y


@because("iterator")
def an_iterator_in_the_body(x):
    h, parts = x[0], (y * 2 for y in x)
    for _ in range(len(x) - 1):
        h = h + next(parts)
    return h, next(parts)


@because("not known beforehand")
def a_helper_that_reads_the_state(x):
    h = x[0]

    def inputs():
        for x_t in x:
            yield x_t * h

    for x_t in inputs():
        h = torch.tanh(x_t + 1)
    return h


@because("`while` loop")
def a_while_loop(x):
    h, t = x[0], 0
    while t < len(x):
        h, t = h + x[t], t + 1
    return h


@because("`random`")
def draws_from_python(x):
    random.seed(0)
    h = x[0]
    for x_t in x:
        h = h + x_t if random.random() < 0.95 else h * x_t
    return h, random.random()


@because("Generator")
def draws_from_its_own_generator(x):
    h, generator = x[0], torch.Generator().manual_seed(0)
    for x_t in x:
        h = h + x_t * torch.rand(3, generator=generator)
    return h


@because("no rule for the op")
def an_op_without_a_rule(x):
    h = x[0]
    for x_t in x:
        try:
            h = torch.special.bessel_j0(h.detach()) + x_t
        except:  # noqa: E722
            h = x_t
    return h


@because("parameter or buffer in place")
def running_statistics(x):
    norm, ys = nn.BatchNorm1d(3), []
    for x_t in x:
        ys.append(norm(x_t))
    return ys, norm.running_mean, norm.num_batches_tracked


@because("hook")
def a_hook_on_each_state(x):
    h = x[0]
    for x_t in x:
        h = torch.tanh(h + x_t)
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


@because("gradients of single tensors")
def gradients_by_the_states(x):
    h, hs = x[0], []
    for x_t in x:
        h = torch.tanh(h + x_t)
        hs.append(h)
    return torch.autograd.grad(h.sum(), hs[30], retain_graph=True)


@because("autocast")
def under_autocast(x):
    h = x[0]
    with torch.autocast("cpu"):
        for x_t in x:
            h = (h + x_t) @ x[0, :3].tanh() / 3
    return h.float()


@because("seeds a generator")
def the_same_noise_at_each_step(x):
    h = x[0]
    for x_t in x:
        torch.manual_seed(3)
        h = h + x_t * torch.rand(3)
    return h


@because("not a dense one")
def sparse_matrices(x):
    h = x[0]
    for t, matrix in enumerate([torch.eye(4).to_sparse()] * len(x)):
        h = matrix @ h + x[t]
    return h


@because("`x.count` changes")
def a_counter_on_a_tensor(x):
    h, x.count = x[0], 0
    for t in range(len(x)):
        h = h + x[t]
        x.count += 1
    return h, x.count


@because("does not keep its form")
def a_dict_that_is_changed_after_it_was_appended(x):
    states = [{"v": x[0]}]
    for x_t in x:
        states[-1]["v"] = 0.9 * states[-1]["v"] + x_t
        states.append(states[-1].copy())
    return states


@because("does not keep its form")
def dicts_that_take_turns(x):
    a, b = both = {"v": x[0]}, {"v": x[1]}
    for x_t in x:
        a["v"] = b["v"] * 0.9 + x_t
        a, b = b, a
    return both


@because("does not keep its form")
def a_dict_that_is_handed_on(x):
    first = {"v": x[0]}
    state = x[0], [first]
    for x_t in x:
        state[1][0]["v"] = 0.9 * state[1][0]["v"] + state[0]
        state = x_t * 2, state[1]
    return first


@because("not alike")
def items_that_are_changed(x):
    records, h = [{"x": x_t} for x_t in x], x[0]
    for record in records:
        record["h"] = h = h + record["x"]
    return [record["h"] for record in records]


@because("needs the step's number itself")
def the_time_as_a_key(x):
    found, seen = {}, set()
    for t in range(len(x)):
        found[t] = x[t] * 2
        seen.add(t)
    return [*found, *sorted(seen)], sorted(locals())


@because("not known beforehand")
def a_generator_that_goes_on_after_a_break(x):
    h, parts = x[0], (y * 2 for y in x)
    count = 0
    for part in parts:
        h, count = h + part, count + 1
        if count == 20:
            break
    return h, list(parts)


@because("branches on a value")
def noise_and_a_branch(x):
    torch.manual_seed(0)
    h = x[0]
    for t, x_t in enumerate(x):
        h = h + torch.rand(3) if (x_t * 0 + t).sum() < 200 else h * x_t
    return h


@because("iterator `filtered`")
def a_generator_with_a_state(x):
    def smoothed(h):
        while True:
            h = 0.5 * h + (yield h)

    filtered, ys = smoothed(x[0]), []
    next(filtered)
    for x_t in x:
        ys.append(filtered.send(x_t))
    return ys


@because("iterator `count`")
def a_counter_in_an_iterator(x):
    h, count = x[0], itertools.count()
    for x_t in x:
        h = h + x_t if sum(itertools.islice(count, 1)) < 20 else h * 0.5
    return h


@because("StringIO, whose state is hidden")
def numbers_from_a_file(x):
    h, file = x[0], io.StringIO("\n".join(map(str, range(99))))
    for x_t in x:
        h = h + x_t * float(file.readline())
    return h


@because("SimpleQueue, whose state is hidden")
def outputs_in_a_queue(x):
    ys = queue.SimpleQueue()
    for x_t in x:
        ys.put(x_t * 2)
    return ys.qsize()


@because("`count` changes")
def a_counter_in_a_plain_array(x):
    h, count = x[0], array.array("i", [0])
    for x_t in x:
        h = h + x_t
        count[0] += 1
    return h, count[0]


@because("`state` changes")
def a_state_in_a_context(x):
    state = contextvars.ContextVar("state", default=x[0])
    for x_t in x:
        state.set(state.get() * 0.9 + x_t)
    return state.get()


@because("origin it cannot tell")
def a_state_that_no_snapshot_finds(x):
    h = x[0]
    np.odin_state = h  # ODIN does not look into a library
    for x_t in x:
        np.odin_state = np.odin_state * 0.9 + x_t
    return vars(np).pop("odin_state")


@because("np.random")
def normal_draws_which_come_in_pairs(x):
    np.random.seed(0)
    h = x[0]
    for x_t in x:
        h = h + x_t * np.random.randn()
    return h


class Memory:
    def __init__(self):
        self.items = []

    def __len__(self):
        return len(self.items)


@because("more than the last items")
def the_length_of_a_list_in_a_special_method(x):
    memory = Memory()
    for x_t in x:
        memory.items.append(x_t * 2 if len(memory) < 20 else -x_t)
    return memory.items


@because("also reads in another way")
def a_branch_on_all_that_was_written(x):
    out, h = torch.zeros(x.shape), x[0]
    for t in range(len(x)):
        h = h.abs() + 1 if out.max() < 15 else h * 0.5
        out[t] = h.detach()
    return out


@because("also reads in another way")
def a_value_from_a_view_of_the_state(x):
    h, y = torch.zeros(4, 3), x[0]
    corner = h[0, 0]
    for x_t in x:
        h += x_t.detach().abs()
        y = y + 1 if corner.item() < 15 else y * 0.5
    return y


@because("shares its memory")
def views_of_what_is_changed_afterwards(x):
    y, rows = x.detach().clone(), []
    for t in range(len(y)):
        rows.append(y[t])
    y.mul_(2)
    return rows


@because("shares its memory")
def a_tensor_and_its_view(x):
    wholes, rows = [], []
    for x_t in x:
        wholes.append(x_t * 2)
        rows.append(wholes[-1][0])
    wholes[7].zero_()
    return rows


@because("shares its memory")
def a_state_before_and_after_each_step(x):
    h, olds, news = x[0], [], []
    for x_t in x:
        olds.append(h)
        h = 0.5 * h + x_t
        news.append(h)
    news[7].zero_()
    return olds


@because("gradient of their own")
def leaves_for_a_gradient(x):
    probes = []
    for x_t in x:
        probes.append(torch.zeros_like(x_t, requires_grad=True))
    return probes


@because("origin it cannot tell")
def parameters_in_a_list(x):
    ys = []
    for x_t in x:
        ys.append(nn.Parameter(x_t.detach() * 2))
    return ys


@because("with `is`")
def a_tensor_that_stands_for_a_gap(x):
    h, gap = x[0], torch.zeros(4, 3, requires_grad=True)
    for x_t in [*x[:20], gap, *x[20:]]:
        h = h * 0 if x_t is gap else h + x_t
    return h


class Fading(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, t):
        ctx.t = t
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.t), None


@because("uses the step's number")
def the_time_in_a_backward(x):
    ys = []
    for t in range(len(x)):
        ys.append(Fading.apply(x[t], t))
    return ys


@because("a library holds")
def outputs_that_no_snapshot_finds(x):
    np.odin_outputs = []
    for x_t in x:
        np.odin_outputs.append(x_t * 2)
    return vars(np).pop("odin_outputs")


@because("more than the last items")
def the_length_of_a_longer_list(x):
    prompt, ys = [x[0]], []
    for x_t in x:
        ys.append(x_t * 2 if len(prompt + ys) < 20 else -x_t)
    return ys


def _running_sum(x):
    h = x[0]
    for x_t in x:
        h = torch.tanh(h + x_t)
    return h


@because("checkpoint")
def under_checkpoint(x):
    return checkpoint(_running_sum, x, use_reentrant=False)


@pytest.mark.parametrize(("function", "reason"), CASES)
def test_the_loop_stays_in_python(function, reason):
    x = torch.randn(40, 4, 3, requires_grad=True)
    explanation = explained(function, x)
    assert explanation.startswith(f"{__file__}:")
    assert reason in explanation.partition(": Python, because ")[2], explanation
    with pytest.raises(NotImplementedError, match="odin.compile cannot make a kernel"):
        odin.compile(function, strict=True)(x)


@pytest.mark.parametrize("say", [print, logging.getLogger("a model").warning])
def test_each_step_prints_once(say, capsys, monkeypatch):
    monkeypatch.setattr(
        logging.getLogger("a model"), "handlers", [logging.StreamHandler(sys.stdout)]
    )

    def function(x):
        h = x[0]
        for x_t in x:
            h = h + x_t
            say("a step")
        return h

    compiled = odin.compile(function)
    compiled(torch.ones(20, 2))
    assert capsys.readouterr().out == "a step\n" * 20
    assert "prints" in compiled.explain()
