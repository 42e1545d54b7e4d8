"""A compiled model among PyTorch's other tools, and over many calls."""

import concurrent.futures
import copy
import gc
import inspect
import io
import pickle
import runpy
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import odin
from odin import config
from odin.bridge import kernel_runs, step_kernels
from tests.bridge.compile.comparing import assert_agrees, assert_same, explained, is_native, outcome

pytestmark = pytest.mark.usefixtures("_unbuilt")


class Spike(torch.autograd.Function):
    slope = 2.0

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + Spike.slope * ctx.saved_tensors[0].abs())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix, self.drop = nn.Linear(3, 6), nn.Linear(6, 6), nn.Dropout(0.0)
        self.register_buffer("activity", torch.zeros(()))
        self.leak, self.spikes, self.activation = 0.5, False, torch.tanh

    def forward(self, x, scale=1.0):
        batch, length, _ = x.shape
        x, ys = self.first(x), []
        self.__h = x.new_zeros(batch, 6)
        for t in range(length):
            v = self.leak * self.mix(self.__h) + self.drop(x[:, t]) * scale / length
            self.__h = Spike.apply(v) * v if self.spikes else self.activation(v)
            self.activity += self.__h.detach().mean()
            ys.append(self.__h.view(batch, 2, 3))
        return torch.stack(ys, 1)

    def describe(self):
        return f"leak {self.leak}"


def data(batch=4, length=30):
    return torch.randn(batch, length, 3, requires_grad=True)


def test_it_follows_each_change_to_the_model(monkeypatch):
    model = Net()
    compiled = odin.compile(model, strict=True)
    changes = [
        lambda: model.mix.weight.data.mul_(2),
        lambda: setattr(model, "leak", 0.25),
        lambda: setattr(compiled, "activation", torch.sin),
        lambda: setattr(model, "mix", nn.Linear(6, 6, bias=False)),
        lambda: model.mix.register_forward_hook(lambda module, args, y: -y),
        lambda: setattr(model, "spikes", True),
        lambda: monkeypatch.setattr(Spike, "slope", 9.0),
        lambda: model.mix.requires_grad_(False),
        lambda: setattr(model.drop, "p", 0.5) or compiled.eval(),
    ]
    for change in changes:
        change()
        assert_agrees(compiled, model, data())
    assert not model.training


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attributes_and_buffers_are_those_of_pytorch(mode):
    model = Net()
    plain, compiled, x = copy.deepcopy(model), odin.compile(model, strict=True), data()
    for _ in range(2):
        with mode():
            assert_same([compiled(x, scale=2.0)], [plain(x, scale=2.0)])
        assert_same([model._Net__h, model.activity], [plain._Net__h, plain.activity])


@pytest.fixture
def recordings(monkeypatch):
    """It gains an item for each step that is recorded."""
    found, describe = [], kernel_runs.described
    monkeypatch.setattr(kernel_runs, "described", lambda *args: found.append(1) or describe(*args))
    return found


def test_new_sizes_and_tensors_build_nothing(recordings):
    model = Net()
    compiled = odin.compile(model, strict=True)
    for size in [(6, 30), (5, 30), (3, 17), (9, 41)]:  # 6 is the number of units too
        assert_agrees(compiled, model, data(*size))
    assert [len(family.kernels) for family in step_kernels._families.values()] == [1]

    def summed(x):
        h, weight = x[:, 0], x.mean(1)
        for t in range(x.shape[1]):
            h = torch.tanh(h * weight + x[:, t])
        return h

    compiled = odin.compile(summed)
    recordings.clear()
    for length in (20, 31, 47):
        assert_agrees(compiled, summed, data(4, length))
    assert len(recordings) == 1


@pytest.mark.parametrize("size", [(1, 30), (0, 30), (4, 1), (4, 4), (4, 5)])
def test_sizes_at_the_edges(size):
    model = Net()
    compiled = odin.compile(model)
    compiled(data())
    x = data(*size)
    torch.testing.assert_close(compiled(x), model(x))


def test_a_third_batch_size_or_number_is_not_recorded(recordings):
    model = Net()
    model.spikes, compiled = True, odin.compile(model, strict=True)
    calls = [(4, 30, 0.5), (5, 21, 0.7), (6, 17, 0.3), (9, 30, -2.0), (1, 8, 0.1), (2, 6, 1.0)]
    for count, (batch, length, scale) in enumerate(calls, 1):
        assert_agrees(compiled, model, data(batch, length), scale)
        assert len(recordings) == min(count, 2)


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: h + x if len(x) != 3 else h - x,
        lambda h, x: h + x / min(len(x), 6),
        lambda h, x: h + x[:6].mean(0),
        lambda h, x: h + x.roll(len(x) // 2, 0),
        lambda h, x: h + x.squeeze().softmax(0),
        lambda h, x: h + nn.functional.kl_div(x, x.sin(), reduction="batchmean", log_target=True),
        lambda h, x: h + x.new_ones(len(x) ** 2).sum() * x,
        lambda h, x: h + (y := x * 1).T.reshape(-1).mul_(2).sum() * y,
    ],
)
def test_sizes_at_which_a_step_does_something_else(step):
    def scan(x):
        h = x[:, 0]
        for x_t in x.unbind(1):
            h = step(0.5 * h, x_t)
        return h

    compiled = odin.compile(scan, strict=True)
    for batch in (4, 5, 8, 3, 1):
        assert_agrees(compiled, scan, data(batch, 6))


def test_noise_is_fresh_at_each_step_and_follows_the_seed():
    def noisy(x):
        return torch.stack(collected(x))

    def collected(x):
        ys = []
        for x_t in x:
            ys.append(nn.functional.dropout(x_t, 0.25))
        return ys

    compiled, x = odin.compile(noisy), torch.ones(50, 200, requires_grad=True)
    first, second = [torch.manual_seed(1) and compiled(x) for _ in range(2)]
    assert is_native(compiled.explain())
    assert torch.equal(first, second)
    assert len(first.unique(dim=0)) == 50
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    for is_reentrant in (True, False):
        y, x.grad = checkpoint(compiled, x, use_reentrant=is_reentrant), None
        y.sum().backward()
        assert torch.equal(x.grad, y)


@pytest.mark.parametrize("bad", [1, 2, 20, 29])
def test_errors_are_raised_as_in_python(bad):
    def checked(x, ids, ys):
        for t in range(len(x)):
            assert (x[t] < 5).all(), f"step {t}"
            ys.append(x[0][ids[t]] * x[t])

    compiled, ids = odin.compile(checked, strict=True), torch.zeros(30, 2, dtype=torch.long)
    x, ys = torch.rand(30, 2), []
    with pytest.raises(AssertionError, match=f"step {bad}"):
        compiled(x + 9 * (torch.arange(30) == bad)[:, None], ids, ys)
    assert len(ys) == bad
    with pytest.raises(IndexError):
        odin.compile(checked)(x, ids + 9 * (torch.arange(30) == bad)[:, None], [])
    assert not torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    assert sys.getprofile() is None
    compiled(x, ids, [])
    assert is_native(compiled.explain())


@pytest.mark.parametrize("period", [2, 99])
def test_tensors_are_freed_without_the_garbage_collector(period):
    def scan(x):
        h, ys = x[0], []
        for t in range(len(x)):
            h = torch.tanh(h + x[t]) if t % period else h * 2
            ys.append(h)
        return torch.stack(ys)

    compiled = odin.compile(scan)
    if period > 2:
        compiled(data(30))  # the first call may leave garbage
    gc.disable()
    try:
        x = data(30) * 2
        compiled(x).sum().backward()
        alive = weakref.ref(x)
        del x
        assert alive() is None
    finally:
        gc.enable()
    assert is_native(compiled.explain()) == (period > 2)


def test_threads_get_their_own_results():
    def scan(x, rate):
        h, ys = x[:, 0], []
        for x_t in x.unbind(1):
            h = torch.tanh(rate * h + x_t)
            ys.append(h)
        return torch.stack(ys)

    compiled, code = odin.compile(scan, strict=True), scan.__code__

    def work(seed):
        with config.override(fusion=False):
            for i in range(6):
                assert_agrees(compiled, scan, data(2 + seed, 20 + i), 0.3 * (seed + i % 2))
                assert scan.__code__ is code

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


def test_it_is_the_model_in_all_else():
    model = Net()
    attributes = set(vars(model))
    compiled = odin.compile(model)
    assert "first call" in compiled.explain()
    assert isinstance(compiled, Net) and type(model) is Net and set(vars(model)) == attributes
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert list(map(id, compiled.parameters())) == list(map(id, model.parameters()))
    assert compiled.describe() == "leak 0.5"
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert odin.compile(nn.Sequential(nn.ReLU(), nn.Tanh()))[:1](-torch.ones(1)) == 0
    with pytest.raises(TypeError, match="Module or a function"):
        odin.compile(Net)


def test_a_library_may_wrap_forward_and_put_it_back():
    model, x = Net(), data()
    compiled = odin.compile(model)
    earlier = compiled.forward
    compiled.forward = lambda x: -earlier(x)
    assert_same([compiled(x)], [-Net.forward(model, x)])
    compiled.forward = earlier
    assert_same([compiled(x)], [Net.forward(model, x)])
    assert is_native(compiled.explain())


def _saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, _saved, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_compiled_and_has_its_own_weights(copied, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, sys.modules[__name__])
    compiled, x = odin.compile(Net()), data()
    with torch.no_grad():
        expected = compiled(x)
        other = copied(compiled)
        compiled.mix.weight.zero_()
        assert_same([other(x)], [expected])
    assert is_native(other.explain())


def test_hooks_and_clipping_outside_the_loop():
    def trained(wrap):
        torch.manual_seed(0)
        model, seen = nn.Sequential(Net(), nn.Linear(3, 1)), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = wrap(model)
        run.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        model[0].register_forward_hook(lambda module, args, y: seen.append(y))
        model[0].first.register_full_backward_hook(lambda module, _, dy: seen.append(dy[0]))
        for _ in range(2):
            run(data()).pow(2).sum().backward()
            seen.append(nn.utils.clip_grad_norm_(run.parameters(), 0.5))
            optimizer.step()
        return [*seen, *model.parameters()]

    assert_same(
        trained(lambda model: odin.compile(model, strict=True)), trained(lambda model: model)
    )


def test_second_derivatives_and_pytorchs_tracers():
    model, x = Net(), data(2, 8)
    compiled = odin.compile(model)

    def penalty(run):
        return lambda x: torch.autograd.grad(run(x).pow(2).sum(), x, create_graph=True)

    assert_same(*[outcome(penalty(run), [x], model.parameters()) for run in (compiled, model)])
    assert is_native(compiled.explain())
    pure = odin.compile(nn.GRU(3, 2))
    assert_same(
        torch.func.vjp(pure, x.transpose(0, 1).repeat(5, 1, 1))[0],
        pure(x.transpose(0, 1).repeat(5, 1, 1)),
    )


def test_a_probe_of_a_collected_tensor_raises():
    def states(x):
        hs = [x[0]]
        for x_t in x:
            hs.append(torch.tanh(hs[-1] + x_t))
        return hs

    hs = odin.compile(states)(torch.randn(20, 2, requires_grad=True))
    hs[10].retain_grad()
    with pytest.raises(NotImplementedError, match="retain_grad"):
        torch.stack(hs).sum().backward()


@pytest.mark.parametrize("shape", [(20, 2), (20,)])
def test_the_gradient_by_a_collected_tensor_raises_and_all_else_works(shape, tmp_path):
    def states(x):
        hs = [x[0]]
        for x_t in x:
            hs.append(torch.tanh(hs[-1] + x_t))
        return hs

    def slopes(x, states=states):
        hs = states(x)
        return torch.autograd.grad(torch.stack(hs).sum(), inputs=hs)

    x, compiled = torch.randn(shape, requires_grad=True), odin.compile(states, strict=True)
    with pytest.raises(NotImplementedError, match="Call the plain model"):
        slopes(x, compiled)
    with pytest.raises(NotImplementedError, match="Call the plain model"):
        odin.compile(slopes, strict=True)(x)

    ours, theirs = compiled(x), states(x)
    torch.save(ours, tmp_path / "states.pt")
    torch.testing.assert_close(torch.load(tmp_path / "states.pt"), theirs)
    assert repr(ours[10]).startswith("tensor(") and type(ours[10] * 2) is torch.Tensor
    torch.testing.assert_close(*(torch.autograd.grad(hs[10].sum(), x) for hs in (ours, theirs)))


def test_nan_from_the_steps_of_unused_items_raises():
    def states(x):
        hs = [x[0]]
        for x_t in x:
            hs.append(torch.tanh(hs[-1] + x_t))
        return hs[10]

    x, compiled = torch.randn(20, 2, requires_grad=True), odin.compile(states, strict=True)
    assert_agrees(compiled, states, x)
    with pytest.raises(NotImplementedError, match="items of a list are not used"):
        compiled(x.index_fill(0, torch.tensor(15), torch.nan)).sum().backward()


def test_the_garbage_collector_is_no_part_of_a_step():
    def last(x):
        h = x[0]
        for x_t in x:
            h = torch.tanh(h + x_t)
        return h

    def callback(phase, details):
        return len(details)

    thresholds = gc.get_threshold()
    gc.callbacks.append(callback)
    gc.set_threshold(5, 10**6, 10**6)
    try:
        assert is_native(explained(last, torch.rand(20, 2))) and gc.isenabled()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)


def test_a_file_that_was_edited_is_not_believed(tmp_path):
    path = tmp_path / "edited.py"
    text = "def f(x):\n    h = x[0]\n    for x_t in x:\n        h = h + x_t\n    return h\n"
    path.write_text(text)
    function = runpy.run_path(str(path))["f"]
    path.write_text(text.replace("+", "*"))
    assert "source of its function" in explained(function, torch.rand(20, 2))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.GRU(3, 4, 2, batch_first=True, dropout=0.5, bidirectional=True),
        lambda: nn.LSTM(3, 4, 2, proj_size=2, bias=False).double(),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_pytorchs_own_loops(layer):
    model = layer()
    compiled, x = odin.compile(model), data(20, 20).to(model.weight_hh_l0.dtype)
    ours, theirs = [
        torch.manual_seed(0) and outcome(f, [x], model.parameters()) for f in (compiled, model)
    ]
    assert_same(ours, theirs)
    assert is_native(compiled.explain())
    compiled(x[:3, :3])
    assert "PyTorch's own loop" in compiled.explain()


def test_odin_compile_is_loaded_when_it_is_asked_for():
    code = "import sys; from odin import *; assert 'torch' not in sys.modules, compile"
    subprocess.run([sys.executable, "-c", code], check=True)
