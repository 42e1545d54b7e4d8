"""`TorchRNN` behaves as a PyTorch module does."""

import collections
import copy
import functools
import io
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from odin.bridge import TorchRNN
from odin.bridge.cell_loop import CellLoop
from odin.frontends.torch.tracer import Tracer
from odin.native.cpu import runtime
from odin.native.cpu.loop_kernel import LoopKernel
from odin.utils import nest
from tests.bridge.reference import Cell, assert_close, check, gradients, python_loop, randn

SCALE = 1.0


def plain(m, x, h):
    return torch.tanh(m.W(x) + m.drop(h) @ m.U)


def make(step=plain, p=0.0, **parts):
    U = nn.Parameter(torch.randn(6, 6) / 3)
    return TorchRNN(Cell(step, W=nn.Linear(4, 6), U=U, drop=nn.Dropout(p), **parts))


def data(batch=3, time=5, dtype=torch.float32):
    return randn(batch, time, 4, dtype=dtype), randn(batch, 6, dtype=dtype)


@pytest.fixture
def launched(monkeypatch):
    """The loop of each kernel that runs."""
    loops, bind = [], LoopKernel.bind

    def counting(kernel, *args):
        run = bind(kernel, *args)
        return lambda *arrays: (loops.append(kernel.loop), run(*arrays))[1]

    monkeypatch.setattr(LoopKernel, "bind", counting)
    return loops


def test_a_new_batch_size_or_length_builds_nothing(monkeypatch):
    rnn = check(make(lambda m, x, h: plain(m, x.view(len(x), 2, 2).flatten(1), h)), *data(1, 1))
    monkeypatch.setattr(LoopKernel, "__init__", None)
    for batch, time in [(2, 9), (6, 4), (1, 3), (4, 1)]:
        check(rnn, *data(batch, time))
    for batch, time in [(0, 3), (2, 0)]:
        x, h = data(batch, time)
        outputs, final = rnn(x, h)
        assert outputs.shape == (batch, time, 6) and final.equal(h)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, h: plain(m, x, h) / len(x) ** 0.5,
        lambda m, x, h: plain(m, x, h) * (2 if len(x) in (1, 9) else 1),
        lambda m, x, h: plain(m, x, h) + len(x) // 2,
        lambda m, x, h: plain(m, x, h) * x[:, None].squeeze().ndim,
    ],
)
def test_a_cell_that_depends_on_its_batch_size_is_right_for_each(step, _unfused):
    rnn, notes = make(step), ""
    for batch in (3, 9, 1, 4):
        notes += check(rnn, *data(batch)).explain()
    assert "depends on its batch size" in notes


def test_each_loop_runs_once_and_no_grad_stores_nothing(launched):
    rnn, (x, h) = TorchRNN(nn.LSTMCell(4, 6)), data()
    rnn(x)[0].sum().backward()
    assert [loop.name for loop in launched] == ["LSTMCell", "gradient of LSTMCell"]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            outputs, _ = rnn(x * 1, (h, h))
        assert not outputs.requires_grad and len(launched[-1].outputs) == 1
        assert_close([outputs], [python_loop(rnn.cell, x, (h, h))[0]])


def test_inputs_reach_the_kernel_without_a_copy(monkeypatch):
    seen, bind = [], runtime.convention.bind

    def spying(start, *args):
        return bind(lambda words, arrays: (seen.extend(arrays), start(words, arrays))[1], *args)

    monkeypatch.setattr(runtime.convention, "bind", spying)
    rnn, (x, h) = make(), data()
    with torch.no_grad():
        outputs, _ = rnn(x, h)
    shared = {y.data_ptr() for y in (x, outputs, *rnn.parameters())}
    assert shared <= {array.ctypes.data for array in seen}


@pytest.mark.parametrize("backwards", [False, True])
def test_masks_and_directions(backwards):
    (x, h), mask = data(), torch.tensor([[1, 1, 0, 0, 0], [0, 1, 1, 0, 1], [0] * 5]) > 0
    rnn = check(make(), x, h, mask=mask, backwards=backwards)
    padded = x.masked_fill(~mask[..., None], torch.nan)
    clean, dirty = (rnn(y, h, mask, backwards=backwards) for y in (x, padded))
    wrt = [x, h, *rnn.parameters()]
    assert_close([*dirty, *gradients(dirty, wrt)], [*clean, *gradients(clean, wrt)])


def test_resets(_unfused):
    rnn, reset = make(), torch.rand(3, 5) < 0.4
    for start in (None, randn(3, 6), randn(6)):
        check(rnn, *data(), reset=reset, reset_to=start)


def test_changed_weights_are_always_seen():
    rnn, (x, h) = make(), data()
    for change in (
        lambda: rnn.cell.U.data.mul_(-1),
        lambda: rnn.cell.U.detach().numpy().fill(0.1),
        lambda: setattr(rnn.cell.U, "data", torch.randn(6, 6).t()),
        lambda: setattr(rnn.cell, "U", nn.Parameter(torch.randn(6, 6))),
        lambda: rnn.load_state_dict(make().state_dict(), assign=True),
    ):
        change()
        check(rnn, x, h)
    other = make()
    replaced = torch.func.functional_call(rnn, dict(other.named_parameters()), (x, h))
    assert_close(replaced, python_loop(other.cell, x, h))


def test_a_weight_that_changes_before_backward_raises():
    rnn = make()
    outputs, _ = rnn(*data())
    rnn.cell.U.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs.sum().backward()


def test_outputs_may_be_changed_in_place():
    rnn, (x, h) = make(), data()
    found = [
        gradients(y[0].relu_(), [x, rnn.cell.U]) for y in (rnn(x, h), python_loop(rnn.cell, x, h))
    ]
    assert_close(*found)


class Spike(torch.autograd.Function):
    slope = 2.0

    @staticmethod
    def forward(x, threshold):
        return (x > threshold).to(x.dtype), x.argmax(1), x * 2

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g, _, doubled):
        x, threshold = ctx.saved_tensors
        g = g / (1 + Spike.slope * (x - threshold).abs())
        return g + doubled / 2, -g  # PyTorch sums the second over the batch


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x.round_())
        return x

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.1, 0.1), None


class Settings(dict):
    gain = 1


spike = Spike.apply


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, h: spike(plain(m, x, h), m.W.bias)[0],
        lambda m, x, h: sum(spike(plain(m, x, h), m.W.bias)[::2]).mul_(0.5),
        lambda m, x, h: Clip.apply(plain(m, x, h), False),
        lambda m, x, h: Clip.apply(plain(m, x, h) * 3, True),
        lambda m, x, h: functools.partial(Clip.apply, plain(m, x, h) * 3)(True) * 2,
        lambda m, x, h: torch.tanh(m.W(x) + h @ Clip.apply(m.U, False)),
        lambda m, x, h: plain(m, x, h) * torch.no_grad()(plain)(m, x, h),
        lambda m, x, h: torch.no_grad()(torch.Tensor.round_)(plain(m, x, h) * 3),
        lambda m, x, h: plain(m, x, h) * (h * 1).detach().relu_() + h @ m.U.data,
        lambda m, x, h: checkpoint(plain, m, x, h, use_reentrant=False),
    ],
)
def test_gradients_that_are_not_the_derivative(step, _unfused):
    check(make(step), *data())


def test_whatever_else_the_cell_reads_may_change(monkeypatch, _unfused):
    closed = torch.ones(6)

    def step(m, x, h):
        h = plain(m, x, h) * m.gain * m.settings.rates["a"] * SCALE * closed * m.rows
        return spike(h if m.switch else -h, m.W.bias)[0] + h

    settings = types.SimpleNamespace(rates={"a": 1})
    rnn = check(
        make(step, gain=1, settings=settings, switch=torch.tensor(1), rows=torch.ones(6)), *data()
    )

    def rebind():
        nonlocal closed
        closed = randn(6)

    for change in (
        lambda: setattr(rnn.cell, "gain", 0.5),
        lambda: settings.rates.update(a=2),
        lambda: monkeypatch.setitem(globals(), "SCALE", 0.7),
        lambda: monkeypatch.setattr(Spike, "slope", 9.0),
        lambda: rnn.cell.switch.data.zero_(),
        lambda: setattr(rnn.cell, "rows", torch.rand(3, 6)),
        lambda: rnn.cell.W.register_forward_hook(lambda module, args, y: -y),
        rebind,
    ):
        change()
        check(rnn, *data())


# How the cell reads a value, and a change of it.
HIDDEN = {
    "an option of PyTorch's": (
        lambda m, h: m.conv(h[:, None])[:, 0],
        lambda m: vars(m.conv).update(padding=(2,), dilation=(2,)),
    ),
    "a computed name": (
        lambda m, h: getattr(m, f"act{h.ndim}")(h),
        lambda m: setattr(m, "act2", torch.cos),
    ),
    "a large array": (lambda m, h: h * torch.tensor(m.array)[:6], lambda m: m.array.fill(0.5)),
    "on a dict": (lambda m, h: h * m.settings.gain, lambda m: setattr(m.settings, "gain", 0.5)),
    "in a UserDict": (lambda m, h: h * m.table["a"], lambda m: m.table.update(a=0.5)),
    "on a tensor": (lambda m, h: h * getattr(m.U, "gain", 1), lambda m: setattr(m.U, "gain", 2)),
    "a weak reference": (lambda m, h: h * m.parent().gain, lambda m: setattr(m.kept, "gain", 2)),
    "a cached tensor": (
        lambda m, h: h * m.cached(),
        lambda m: (m.cached.cache_clear(), m.cached()),
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_change_in_a_far_corner_is_seen(name, _unfused):
    read, change = HIDDEN[name]
    kept, cached = Settings(), functools.cache(lambda: torch.rand(6))
    cached()
    rnn = make(
        lambda m, x, h: read(m, plain(m, x, h)),
        conv=nn.Conv1d(1, 1, 3, padding=1),
        act2=torch.sin,
        array=np.ones(50_000, "float32"),
        settings=Settings(),
        table=collections.UserDict(a=1),
        kept=kept,
        parent=weakref.ref(kept),
        cached=cached,
    )
    check(rnn, *data())
    change(rnn.cell)
    check(rnn, *data())


def test_the_default_dtype_is_seen(_unfused):
    rnn = make(lambda m, x, h: plain(m, x, h) * torch.tensor(1 / 3)).double()
    check(rnn, *data(dtype=torch.float64))
    torch.set_default_dtype(torch.float64)
    try:
        check(rnn, *data(dtype=torch.float64))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_float64_without_axes_widens_nothing(_unfused):
    level = torch.tensor(0.1, dtype=torch.float64)
    check(make(lambda m, x, h: plain(m, x, h) + (torch.full_like(h, 0.1) > level)), *data())


@pytest.mark.parametrize("constrain", [parametrizations.orthogonal, parametrizations.weight_norm])
def test_cached_parametrisations_are_fresh_at_each_call(constrain, _unfused):
    rnn = make()
    constrain(rnn.cell, "U")
    optimizer = torch.optim.SGD(wrt := list(rnn.parameters()), 0.1)
    for _ in range(2):
        x, h = data()
        with parametrize.cached():
            ours = rnn(x, h)
        theirs = python_loop(rnn.cell, x, h)
        assert_close([*ours, *gradients(ours, wrt)], [*theirs, *gradients(theirs, wrt)])
        rnn.cell.U[0].sum().backward()
        optimizer.step()


def test_a_mask_of_bytes(_unfused):
    rnn, (x, h), mask = make(), data(), torch.rand(3, 5) < 0.6
    assert_close(rnn(x, h, mask.byte()), python_loop(rnn.cell, x, h, mask))


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, h: plain(m, x, h) * m.gain + (h > m.gain),
        lambda m, x, h: plain(m, x, h).lerp(h, m.gain) * torch.tensor([m.gain] * 6),
        lambda m, x, h: spike(plain(m, x, h), m.W.bias)[0].add(h, alpha=int(20 * m.gain)),
        lambda m, x, h: plain(m, x, h) / (len(x) * int(20 * m.gain)),
    ],
)
def test_a_number_that_keeps_changing_is_compiled_no_more(step, monkeypatch, _unfused):
    rnn = make(step)
    for count, rnn.cell.gain in enumerate([0.2, 0.3, 0.7, 0.1, 0.2]):
        monkeypatch.setattr(Spike, "slope", rnn.cell.gain)
        check(rnn, *data())
        if count == 1:
            monkeypatch.setattr(CellLoop, "__init__", None)


def test_a_size_that_keeps_changing_warns(_unfused):
    rnn = make(lambda m, x, h: h + torch.ones(m.width).sum())
    with pytest.warns(UserWarning, match="compiled Cell 16 times"):
        for rnn.cell.width in range(16):
            rnn(*data())


def test_frozen_parameters_and_float64():
    rnn = make()
    rnn.cell.U.requires_grad_(False)
    x, h = data()
    check(rnn, x.detach(), h.detach())
    rnn.cell.U.requires_grad_(True)
    check(rnn.double(), *data(dtype=torch.float64))
    assert not rnn.requires_grad_(False)(x.detach().double(), h.detach().double())[0].requires_grad


def test_an_unused_output_gives_no_gradient_and_no_nan(_unfused):
    rnn = make(lambda m, x, h: (m.head(h.relu().sqrt()), plain(m, x, h)), head=nn.Linear(6, 2))
    (x, h), wrt = data(), list(rnn.parameters())
    found = [gradients(y[1], wrt) for y in (rnn(x, h), python_loop(rnn.cell, x, h))]
    assert_close(*found)
    rnn.cell.step = lambda m, x, h: (m.head(((h * 0) ** 2).sqrt()), plain(m, x, h))
    assert_close(gradients(rnn(x, h)[1], wrt), found[1])
    assert found[0][-1] is None


def test_dropout_follows_the_mode_and_the_seed():
    rnn, (x, h) = make(p=0.5), data()

    def run(seed):
        torch.manual_seed(seed)
        return rnn(x, h)[0]

    assert run(1).equal(run(1)) and not run(1).equal(run(2))
    assert not rnn(x, h)[0].equal(rnn(x, h)[0])
    before = torch.get_rng_state()
    rnn.eval()(x, h)
    assert torch.get_rng_state().equal(before)
    check(rnn, x, h)
    assert not rnn.train()(x, h)[0].equal(rnn.eval()(x, h)[0])


def test_first_and_second_derivatives_see_the_noise_of_the_forward_pass(_unfused):
    rnn = make(p=0.3).double()

    def run(x, h):
        torch.manual_seed(0)
        return rnn(x, h)

    inputs = data(2, 3, torch.float64)
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def test_a_gradient_penalty_works_or_raises(_unfused):
    def penalty(run):
        (slope,) = torch.autograd.grad(run(x, h)[0].sum(), x, create_graph=True)
        return gradients(slope**2, [x, h, *rnn.parameters()])

    rnn, (x, h) = make(), data()
    assert_close(penalty(rnn), penalty(lambda *args: python_loop(rnn.cell, *args)))
    with pytest.raises(NotImplementedError, match="second derivative.*Clip"):
        penalty(make(lambda m, x, h: Clip.apply(plain(m, x, h), False)))


def test_two_calls_before_one_backward_which_may_repeat():
    rnn, (x, h), (more, _) = make(), data(), data(time=7)
    found = []
    for run in (rnn, lambda *args: python_loop(rnn.cell, *args)):
        first, middle = run(x, h)
        loss = first.sum() + run(more, middle)[0].pow(2).sum()
        wrt = [x, more, h, *rnn.parameters()]
        found.append([torch.autograd.grad(loss, wrt, retain_graph=True) for _ in range(2)])
    assert_close(*map(nest.flatten, found))


def test_copies_and_files():
    rnn = check(make(), *data())
    assert list(rnn.state_dict()) == ["cell.U", "cell.W.weight", "cell.W.bias"]
    torch.save(rnn, file := io.BytesIO())
    for other in (copy.deepcopy(rnn), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert other.cell.U.equal(rnn.cell.U)
        other.cell.U.data.neg_()
        check(other, *data())
    check(rnn, *data())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: torch.compile(f, backend="aot_eager"),
        lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
    ],
    ids=["compile", "checkpoint"],
)
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # PyTorch's compiler reads it
def test_inside_other_transforms(wrap):
    rnn, (x, h) = make(), data()
    ours = wrap(lambda x, h: rnn(x * 2, h)[0].sin())(x, h)
    theirs = python_loop(rnn.cell, x * 2, h)[0].sin()
    wrt = [x, h, *rnn.parameters()]
    assert_close([ours, *gradients(ours, wrt)], [theirs, *gradients(theirs, wrt)])


def test_a_compiled_cell_is_traced_as_the_plain_one(_unfused):
    cell, (x, h) = make().cell, data()
    ours, theirs = (
        TorchRNN(torch.compile(cell, backend=lambda *_: None))(x, h),
        python_loop(cell, x, h),
    )
    assert_close(*([*y, *gradients(y, [x, h, cell.U])] for y in (ours, theirs)))


def test_known_calls_are_not_traced(monkeypatch, _unfused):
    rnn = make()
    rnn(*data())
    monkeypatch.setattr(Tracer, "trace", None)
    rnn.cell.U = nn.Parameter(torch.randn(6, 6))
    check(rnn, *data(time=9))
