"""What a graph cannot hold for all sizes is refused, also where it would show only far out."""

import collections
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from odin import deploy
from tests.frontends.torch.modules import Net, check, imported


def loop(step):
    """A module whose step is `h = step(t, frame, h)`."""

    def function(self, x):
        h = x.new_zeros(len(x), 3)
        for t in range(x.shape[1]):
            h = step(t, x[:, t], h)
        return h

    return function


def counts_by_itself(self, x):
    h, n = 0, 0
    for frame in x.unbind(1):
        n = n + 1
        h = frame + (h if n < 500 else 0)
    return h


def counts_in_a_tensor(self, x):
    h, n = 0, torch.zeros(())
    for frame in x.unbind(1):
        n = n + 1
        h = frame + (h if n < 500 else 0)
    return h


def counts_unseen(self, x):
    seen = []
    return torch.stack(
        [frame * (seen.append(frame) or len([*map(id, seen)]) < 70) for frame in x.unbind(1)]
    )


def counts_by(take, items):
    def function(self, x):
        count = items()
        return torch.stack([frame * (take(count) < 5000) for frame in x.unbind(1)])

    return function


def counts_by_next(self, x):
    count = itertools.count()
    return torch.stack([frame * (next(count) < 5000) for frame in x.unbind(1)])


def zips_a_list(self, x):
    return torch.stack([frame * n for frame, n in zip(x.unbind(1), [1] * 5000, strict=False)])


def counts_in_a_closure(self, x):
    n = 0

    def gain():
        nonlocal n
        n += 1
        return n < 5000

    return torch.stack([frame * gain() for frame in x.unbind(1)])


def counts_in_an_array(self, x):
    h, n = 0, np.zeros(1)
    for frame in x.unbind(1):
        n += 1
        h = frame + (h if n[0] < 5000 else 0)
    return h


def catches(self, x):
    try:
        return x[:, 60]
    except IndexError:
        return x[:, 0]


def grows(self, x):
    out = x[:, :0]
    for piece in x.split(1, 1):
        out = torch.cat([out, piece], 1)
    return out


def stops_early(self, x):
    for t in range(x.shape[1]):
        if t == 2:
            break
    return x[:, t]


def counts_up(self, x):
    h, t = 0, 0
    while t < x.shape[1]:
        h, t = h + x[:, t], t + 1
    return h


def delayed_by_a_list(self, x):
    line, ys = [x.new_zeros(len(x), 3)] * 300, []
    for frame in x.unbind(1):
        line.append(frame)
        ys.append(frame + line.pop(0))
    return torch.stack(ys, 1)


def delayed_by_a_queue(self, x):
    line, ys = collections.deque(maxlen=300), []
    for frame in x.unbind(1):
        line.append(frame)
        ys.append(frame - line[0])
    return torch.stack(ys, 1)


def trims_a_list(self, x):
    line, ys = [], []
    for frame in x.unbind(1):
        line.append(frame)
        if len(line) > 300:
            line.pop(0)
        ys.append(frame - line[0])
    return torch.stack(ys, 1)


def changes_what_it_kept(self, x):
    h, ys = x.new_zeros(len(x), 3), []
    for frame in x.unbind(1):
        h = h.mul_(0.5) + frame
        ys.append(h)
    return torch.stack(ys, 1)


def packs(self, x):
    return nn.utils.rnn.pack_padded_sequence(x, torch.ones(len(x)), batch_first=True).data


def changes_a_buffer(self, x):
    return self.seen.add_(1) * x


REFUSED = {
    "a long input": (lambda m, x: x * 2 if x.shape[1] > 5000 else x, r"other way for .*5001"),
    "one length": (lambda m, x: x * 2 if x.shape[1] == 777 else x, "777"),
    "one row": (lambda m, x: x * 2 if len(x) == 1 else x, r"\(1, 11, 3\)"),
    "one long row": (lambda m, x: -x if len(x) == 1 and x.shape[1] > 99 else x, r"\(1, 100, 3"),
    "a branch in an op": (lambda m, x: x.tensor_split(2, 1)[0], "tensor_split.*branches"),
    "odd lengths": (lambda m, x: x[:, 1:] if x.shape[1] % 2 else x, "branches on a free size"),
    "two sizes": (lambda m, x: -x if len(x) < x.shape[1] else x, "branches on a free size"),
    "numpy": (lambda m, x: x * torch.from_numpy(np.hanning(x.shape[1]))[:, None], "free size"),
    "a list of a size": (lambda m, x: torch.stack([x] * len(x)), "plain number"),
    "an op's plain size": (lambda m, x: torch.kron(x, x.new_ones(2)), "plain number"),
    "a size in a tensor": (lambda m, x: x * torch.arange(len(x)).max().item(), "value"),
    "a value": (lambda m, x: x if x.sum() > 0 else -x, "torch.where"),
    "a mask": (lambda m, x: x[x > 0], "torch.where"),
    "a late step": (loop(lambda t, x, h: x + h if t < 500 else x), "branches on a free size"),
    "a warm-up": (loop(lambda t, x, h: x + h if t > 6 else x), "number of a step|free size"),
    "every so many steps": (loop(lambda t, x, h: x + h if t % 500 else x), "number of a step"),
    "a table of numbers": (loop(lambda t, x, h: h + x * ([1] * 500 + [2])[t]), "plain number"),
    "a growing size": (loop(lambda t, x, h: h + x.repeat(1, t + 2).sum()), "from step to step"),
    "loops in loops": (loop(lambda t, x, h: h + sum(row for row in x)), "inside another"),
    "a counter": (counts_by_itself, "`n` changes"),
    "a counting tensor": (counts_in_a_tensor, "torch.where"),
    "a hidden counter": (counts_unseen, "results differ"),
    "an iterator": (counts_by_next, "Python iterator"),
    "a special method": (counts_by(lambda x: x.__next__(), itertools.count), "Python iterator"),
    "a slice of a generator": (
        counts_by(lambda x: sum(itertools.islice(x, 1)), lambda: (n for n in range(9999))),
        "Python iterator",
    ),
    "a zipped list": (zips_a_list, "Python iterator"),
    "a closure": (counts_in_a_closure, "`gain.n` changes"),
    "an array": (counts_in_an_array, "`n` changes"),
    "noise": (lambda m, x: counts_unseen(m, x + torch.randn_like(x)), "results differ"),
    "text": (lambda m, x: x * 2 if f"{x.shape[1]}" == "21" else x, "as text"),
    "try": (catches, "catches the error"),
    "a growing tensor": (grows, "x.split.*keep its shape"),
    "break": (stops_early, "early|number of a step"),
    "while": (counts_up, "branches on a free size"),
    "a delay line": (delayed_by_a_list, "several steps"),
    "a queue": (delayed_by_a_queue, "several steps"),
    "a trimmed list": (trims_a_list, "branches on a free size"),
    "shared memory": (changes_what_it_kept, "results differ"),
    "a list as a result": (lambda m, x: [frame * 2 for frame in x], "Stack the list"),
    "packing": (packs, "PackedSequence"),
    "a buffer": (changes_a_buffer, "buffer in place"),
    "an object": (lambda m, x: (x, "text"), "only tensors"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    function, reason = REFUSED[name]
    module = Net(function, seen=nn.Buffer(torch.zeros(())))
    with pytest.raises(NotImplementedError, match=reason):
        imported(module)
    assert module.seen == 0


def test_one_error_lists_every_op_with_its_line():
    def function(self, x):
        y = torch.digamma(x)
        z = torch.diag_embed(y, offset=1)
        return torch.lgamma(z), torch.cumprod(z * 1j, 1)

    with pytest.raises(NotImplementedError) as caught:
        imported(Net(function))
    lines = str(caught.value).splitlines()[1:]
    for line, op in zip(lines, ["digamma", "diag_embed", "lgamma", "cumprod"], strict=True):
        assert f"aten.{op}" in line
        assert f"torch.{op}(" in line


def test_a_loop_without_source():
    scope = {}
    exec("def f(m, x):\n for t in range(x.shape[1]): m = x[:, t]\n return m", scope)
    with pytest.raises(NotImplementedError, match="Define it in a file"):
        imported(Net(scope["f"]))


def test_a_branch_is_fine_if_the_axis_is_fixed():
    module = Net(lambda m, x: x * 2 if x.shape[1] > 5 else x)
    check(module, [(1, 7), (3, 7)], imported(module, {"x": (None, 7, 3)}))


def test_iterators_that_go_along_or_stand_still_are_fine():
    def function(self, x):
        h, frames, spare = 0, iter(x.unbind(1)), (n for n in range(9))
        for _ in range(x.shape[1]):
            h = 0.5 * h + next(frames if self else spare)
        return h

    check(Net(function))


def test_a_short_cut_for_one_step_is_fine():
    check(Net(lambda m, x: x if x.shape[1] == 1 else x.cumsum(1)))


def test_a_size_may_be_shown():
    def function(self, x):
        torch._assert(x.shape[2] == 3, f"got {x.shape}")
        return -x

    check(Net(function))


def test_noise_stays_in_a_module_that_is_compared_without_it():
    def step(t, frame, h):
        return F.dropout(h) + frame + torch.randn_like(h) * torch.rand(3).bernoulli()

    y = imported(Net(loop(step)))(x=np.zeros((500, 20, 3)))["output_0"]
    assert y.std() > 0.3


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda m, x: x[..., 0].squeeze().softmax(0), (2, 1), (1, 4), "drop a free axis"),
        (lambda m, x: x[:, 2:].squeeze(1).cumsum(1), (1, 4), (2, 3), "drop a free axis"),
        (lambda m, x: x.new_ones(len(x.reshape(-1, 2))), (1, 2), (1, 3), "reshape"),
        (lambda m, x: x.new_ones(len(x[..., 0] + x[..., 0].T)), (2, 2), (2, 1), "size"),
        (lambda m, x: F.interpolate(x[None], None, (257 / 256, 1)), (2, 40), (2, 200), "layout"),
    ],
)
def test_sizes_at_which_pytorch_does_something_else(function, good, bad, message):
    module = Net(function)
    model, x = imported(module), torch.randn(*good, 3)
    y = model(x=x.numpy())["output_0"]
    np.testing.assert_allclose(y.squeeze(), module(x).squeeze(), atol=1e-6)
    with pytest.raises(ValueError, match=message):
        model(x=np.zeros((*bad, 3)))


def test_the_checks_of_the_module_become_those_of_the_model():
    def function(self, x):
        assert x.shape[1] <= 100
        if torch.isnan(x).any():
            raise ValueError("NaN")
        total = 0
        for frame in x.unbind(1):
            total = total + frame
            assert (total < 1000).all()
        return total

    model = check(Net(function))
    stream = model.stream()
    stream(x=np.full((1, 2, 3), 400))
    with pytest.raises(ValueError, match="< 1000"):
        stream(x=np.full((1, 1, 3), 400))
    with pytest.raises(ValueError, match="<= 100"):
        model(x=np.zeros((1, 101, 3)))
    with pytest.raises(ValueError, match="isnan"):
        model(x=np.full((1, 2, 3), np.nan))
    with pytest.raises(ValueError, match="< 1000"):
        model(x=[[[2000, 0, 0], [-2000, 0, 0]]])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"module": torch.relu}, TypeError, "torch.nn.Module"),
        ({"module": nn.LazyLinear(2)}, ValueError, "lazy"),
        ({"shapes": [(None, 3)]}, TypeError, "name the arguments"),
        ({"shapes": {"x": 3}}, TypeError, "tuple of sizes"),
        ({"shapes": {"x": (None, 5)}}, ValueError, "cannot be multiplied"),
        ({"dtypes": {"y": "int64"}}, ValueError, r"\['y'\]"),
        ({"states": {"x": "y"}}, ValueError, "output_0"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        deploy.from_torch(**{"module": nn.Linear(3, 3), "shapes": {"x": (None, 3)}} | arguments)
