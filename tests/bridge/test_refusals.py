"""What the bridge cannot honour raises at the call, with all of it and the user's lines."""

import copy
import functools
import random
import sys
import time

import numpy as np
import pytest
import snntorch as snn
import torch
from torch import nn

import odin
from odin.bridge import TorchRNN
from tests.bridge.reference import Cell, randn


class Troubled(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.previous = nn.Linear(4, 4), 0

    def forward(self, x, h):
        h = torch.lgamma(self.W(x))
        if h.sum() > 0:
            h = h * 2
        h.register_hook(torch.neg)
        h = h + self.previous
        self.previous = torch.digamma(h)
        return h


def refusal(cell, **options):
    with pytest.raises(NotImplementedError) as caught:
        TorchRNN(cell)(randn(3, 5, 4), randn(3, 4), **options)
    return str(caught.value)


def test_all_problems_are_named_at_once_with_their_lines():
    cell = Troubled()
    cell.W.register_full_backward_hook(lambda module, given, got: None)
    message = refusal(cell)
    first = Troubled.forward.__code__.co_firstlineno
    for offset, words in enumerate(["lgamma", "branch", "hook", "cell.previous", "digamma"]):
        line = first + offset + 1 + (offset > 1)
        found = [x for x in message.split("\n- ") if x.startswith(f"{__file__}:{line} ")]
        assert any(words in problem.splitlines()[1] for problem in found)
    assert "register_full_backward_hook" in message and "on cell.W" in message
    assert cell.previous == 0


def counting(m, x, h):
    m.t += 1
    return h + x * (m.t > 100)


def logging(m, x, h):
    m.history.append(h)
    return h + x


def through_data(m, x, h):
    h = h + x
    h.data.clamp_(-1, 1)
    return h


def assigning_data(m, x, h):
    m.W.weight.data = m.W.weight.data.sign()
    return m.W(h)


def on_a_node(m, x, h):
    h = h * x
    h.grad_fn.register_prehook(lambda gradients: None)
    return h


def retaining(m, x, h):
    h.retain_grad()
    return h + x


class Stale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sign()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.x


class Strange(Stale):
    @staticmethod
    def backward(ctx, g):
        return g * ctx.x.lgamma() if g.sum() > 0 else g * ctx.x.digamma()


class Penalty(Stale):
    @staticmethod
    def backward(ctx, g):
        return g + ctx.x


TIME = 0


def counting_globally(m, x, h):
    global TIME
    TIME += 1
    return h + x * (TIME > 100)


def counting_in_memory(m, x, h):
    m.count.numpy()[0] += 1
    return h + m.count


def rounding_what_is_saved(m, x, h):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
        return h * x


def updating_statistics(m, x, h):
    mean = torch.zeros(4)
    return nn.functional.batch_norm(x, mean, torch.ones(4), training=True) + mean


def stale(m, x, h):
    h = h + x
    return Stale.apply(h) + h.mul_(2)


STEPS = {
    "item": (lambda m, x, h: h * x.max().item(), "value"),
    "tolist": (lambda m, x, h: h * x.tolist()[0][0], "value"),
    "numpy": (lambda m, x, h: h * torch.from_numpy(x.detach().numpy()), "value"),
    "array": (lambda m, x, h: h * np.asarray(x.detach()).sum(), "value"),
    "tensor of tensors": (lambda m, x, h: h * torch.tensor([x.detach()[0, 0]]), "value"),
    "legacy tensor": (lambda m, x, h: h * torch.Tensor([x.detach().max()]), "value"),
    "one_hot": (lambda m, x, h: h * nn.functional.one_hot(x.argmax(1)).sum(), "value"),
    "a branch on a weight": (lambda m, x, h: h if m.W.bias[0] > 0 else x, "branch"),
    "a branch on noise": (lambda m, x, h: h if torch.rand(()) > 0.5 else x, "branch"),
    "a counter": (counting, "carries cell.t "),
    "a global counter": (counting_globally, "changes what TIME holds"),
    "a penalty in a backward": (lambda m, x, h: Penalty.apply(h + x), "zero gradient"),
    "a history": (logging, "carries cell.history "),
    "a hidden neuron": (lambda m, x, h: h + m.neuron(x), "carries cell.neuron.mem "),
    "batch norm": (lambda m, x, h: m.norm(h + x), "in place, so it carries state"),
    "statistics that the step holds": (updating_statistics, "batch norm in eval"),
    "a generator of NumPy's": (lambda m, x, h: h if m.rng.random() < 2 else x, "cell.rng"),
    "a generator of Python's": (lambda m, x, h: h if m.own.gauss() < 99 else x, "`random`"),
    "a draw from C": (lambda m, x, h: h if m.draw() < 2 else x, "cell.draw"),
    "an iterator": (lambda m, x, h: h * next(m.numbers), "changes what cell.numbers holds"),
    "a clock": (lambda m, x, h: h * time.perf_counter(), "something else at each call"),
    "a tensor's memory": (counting_in_memory, "changes what a buffer holds"),
    "random": (lambda m, x, h: h if random.random() < 0.999 else x, "Python's `random`"),
    "np.random": (lambda m, x, h: h if np.random.rand() < 0.999 else x, "np.random"),
    "generator": (lambda m, x, h: h * torch.rand(4, generator=torch.Generator()), "generator"),
    "through data": (through_data, "autograd does not see"),
    "assigning data": (assigning_data, r"assigns to a tensor's .data"),
    "a hook on a node": (on_a_node, "hook"),
    "a hook on saved tensors": (rounding_what_is_saved, "hook"),
    "retain_grad": (retaining, "hook"),
    "autograd": (
        lambda m, x, h: torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
        "autograd itself",
    ),
    "half": (lambda m, x, h: (h.bfloat16() * 2).float(), "bfloat16"),
    "a stale backward": (stale, "changed in place"),
    "an op in a backward": (lambda m, x, h: Strange.apply(h), "digamma"),
    "a mask as an index": (lambda m, x, h: h * x[x > 0].sum(), "torch.where"),
    "an option": (
        lambda m, x, h: torch.diag_embed(h, offset=1)[:, 0, 1:],
        "an offset",
    ),
    "indices": (
        lambda m, x, h: h * nn.functional.max_pool1d(x[:, None], 1, return_indices=True)[1][:, 0],
        "further result",
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_problem_is_named_and_leaves_the_cell_as_it_was(name):
    step, words = STEPS[name]
    parts = {"W": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "numbers": iter(range(99))}
    parts |= {"rng": np.random.default_rng(0), "own": random.Random(0)}
    parts |= {"draw": functools.partial(parts["own"].random), "unused": random.SystemRandom()}
    cell = Cell(
        step,
        count=torch.zeros(1),
        t=0,
        history=[],
        neuron=snn.Leaky(0.9, init_hidden=True),
        **parts,
    )
    before = copy.deepcopy(cell.state_dict())
    message = refusal(cell)
    assert words in message and "tests/bridge/" in message
    torch.testing.assert_close(cell.state_dict(), before, rtol=0, atol=0)
    assert (cell.t, cell.history, cell.neuron.mem.shape) == (0, [], (0,))


@pytest.mark.parametrize("keeps_all", [False, True])
def test_a_hook_that_collects_values_would_not_get_those_of_the_steps(keeps_all):
    cell, seen = Cell(lambda m, x, h: m.W(h), W=nn.Linear(4, 4)), {}
    cell.W.register_forward_hook(lambda module, args, y: seen.update({len(seen) * keeps_all: y}))
    assert "cell.W._forward_hooks" in refusal(cell)


def test_a_parametrisation_without_a_rule_gets_the_way_out():
    W = nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))
    assert "parametrize.cached()" in refusal(Cell(lambda m, x, h: m.W(h), W=W))


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_that_comes_later_is_noticed(everywhere, _unfused):
    rnn = TorchRNN(nn.GRUCell(4, 4))
    rnn(randn(3, 5, 4))
    register = nn.modules.module.register_module_full_backward_pre_hook
    register = register if everywhere else rnn.cell.register_full_backward_pre_hook
    with register(lambda module, gradients: None), pytest.raises(NotImplementedError, match="hook"):
        rnn.forward(randn(3, 5, 4))
    rnn(randn(3, 5, 4))


X, H = torch.zeros(3, 5, 4), torch.zeros(3, 4)


@pytest.mark.parametrize(
    ("cell", "args", "error", "words"),
    [
        (torch.tanh, (X, H), TypeError, "takes a torch.nn.Module"),
        (nn.GRU(4, 4), (X, H), TypeError, "such as nn.LSTMCell"),
        (nn.GRUCell(4, 4), (X.numpy(), H), TypeError, "x must be a tensor"),
        (nn.GRUCell(4, 4), (X[0, 0], H), ValueError, r"x must be \(batch, time"),
        (nn.GRUCell(4, 4), (X, H[:2]), ValueError, r"state has shape \(2, 4\)"),
        (nn.GRUCell(4, 4), (X, H, torch.ones(3, 4)), ValueError, r"mask has shape \(3, 4\)"),
        (nn.GRUCell(4, 4), (X.half(), H), TypeError, "float16"),
        (nn.GRUCell(4, 4), (X.to("meta"), H), TypeError, "CPU"),
        (nn.GRUCell(5, 4), (X, H), RuntimeError, "input_size"),
        (Cell(lambda m, x, h: h), (X,), TypeError, "needs the first state"),
        (Cell(lambda m, x, h: (x, h, h)), (X, H), ValueError, r"must return \(output, state\)"),
        (Cell(lambda m, x, h: h[:, :2]), (X, H), ValueError, r"returned one of \(3, 2\)"),
        (Cell(lambda m, x, h: m.W(h), W=nn.LazyLinear(4)), (X, H), ValueError, "lazy"),
    ],
)
def test_bad_input_is_explained(cell, args, error, words):
    with pytest.raises(error, match=words):
        TorchRNN(cell)(*args)


def test_an_index_out_of_range_raises_at_any_step(_unfused):
    rnn = TorchRNN(Cell(lambda m, x, h: h + m.table(x), table=nn.Embedding(5, 4)))
    for bad in (5, -1):
        ids = torch.tensor([[0, 1, 2, bad]] * 3)
        with pytest.raises(IndexError):
            rnn(ids, H)
        rnn(ids.flip(1), H, mask=ids.flip(1) != bad)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    assert "cell.W:\n  TorchScript" in refusal(
        Cell(lambda m, x, h: m.W(h), W=torch.jit.script(nn.Linear(4, 4)))
    )


def test_without_pytorch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"\.\[torch\]"):
        odin.bridge.to_torch(abs)


def test_a_failed_import_gives_its_cause(monkeypatch):
    monkeypatch.delitem(sys.modules, "odin.bridge.rnn")
    monkeypatch.delattr(torch.compiler, "disable")
    with pytest.raises(ImportError, match="TorchRNN failed to load: .*'disable'"):
        from odin.bridge import TorchRNN  # noqa: F401
