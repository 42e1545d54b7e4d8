"""The whole table of rules against PyTorch's own samples: values and gradients, at edges too.

A run takes a few seeded samples of each op. ODIN_TEST_SAMPLES=1000 takes them all, in minutes.
"""

import contextlib
import itertools
import os
import random

import pytest
import torch

from odin.frontends.torch.aten import COMPLEX, ELEMENTWISE, OPS
from odin.frontends.torch.tracer import plain_ops

COUNT = int(os.environ.get("ODIN_TEST_SAMPLES", "1"))
# No sample of PyTorch's gives these a result that can be compared. See test_ops.py and tests/cuda.
WITHOUT_SAMPLES = """rand rand_like randn randn_like uniform normal normal_ exponential bernoulli
    bernoulli_ multinomial native_dropout empty_like new_empty _weight_norm_interface _is_all_true
    _thnn_fused_lstm_cell _thnn_fused_gru_cell _fused_rms_norm alias _neg_view
    lstm gru rnn_tanh rnn_relu hann_window hamming_window blackman_window bartlett_window
    kaiser_window fft_fftfreq fft_rfftfreq unfold_backward col2im"""
FROM_REAL = (
    "complex",
    "polar",
    "view_as_complex",
    "_fft_r2c",
)  # samples in real dtypes reach these
SEVERAL_RULES = ("__getitem__", "nn.functional.pad")  # which only some of their samples reach
WIDEST = torch.float64, torch.complex128
OPEN_TIES = ("topk", "sort", "msort", "argsort")  # PyTorch does not say in which order they come


def as_real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def evaluate(function, tensors):
    """The results, and the gradients of a fixed sum of them if PyTorch has any."""
    from tests.bridge.samples import results_of

    results = results_of(function, [x.clone() for x in tensors])
    wrt, generator = [x for x in tensors if x.requires_grad], torch.Generator().manual_seed(1)
    floats = [y for y in map(as_real, results) if y.is_floating_point()]
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in floats)
    if not (torch.is_tensor(loss) and loss.requires_grad):
        return results, [torch.zeros_like(x) for x in wrt]
    try:
        return results, torch.autograd.grad(loss, wrt, materialize_grads=True)
    except RuntimeError as error:
        if "is not implemented" not in str(error):
            raise
        return results, []


def assert_agree(ours, theirs, where=True, by_element=False, exact_kind=True):
    """To rounding. Without `exact_kind`, an infinity and a NaN count as the same."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    same = ours == theirs
    if as_real(theirs).is_floating_point() and theirs.numel():
        error = 1e-7 if as_real(theirs).dtype is torch.float64 else 2e-4
        largest = as_real(theirs.detach()).nan_to_num(0, 0, 0).abs().max().item()
        scale = 1 if by_element else max(1, largest)
        same = torch.isclose(ours, theirs, error, error * scale, equal_nan=True)
        if not exact_kind:
            same |= ~ours.isfinite() & ~theirs.isfinite()
    wrong = ~same & where
    assert not wrong.any(), f"{ours[wrong][:4].tolist()} for {theirs[wrong][:4].tolist()}"


def spoilt_lines(name, options, y):
    """Whether each line of a Fourier transform, or each plane, holds an infinity or a NaN."""
    if name == "stft":
        axes = -2 if y.is_complex() else (-3, -1)
    else:
        rank = {"2": 2, "n": len(options.get("s") or y.shape)}.get(name[-1], 1)
        axes = options.get("dim", tuple(range(-rank, 0)))
    return (~y.isfinite()).any(axes, keepdim=True)


def compare(name, function, run, tensors, at_edges):
    """`run` gives what `function` gives, or raises its LinAlgError."""
    try:
        # At infinities PyTorch's fused kernels disagree with its plain ops.
        with plain_ops() if at_edges else contextlib.nullcontext():
            values, gradients = evaluate(function, tensors)
    except torch.linalg.LinAlgError:
        with pytest.raises(torch.linalg.LinAlgError):
            run(*tensors)
        return
    except (RuntimeError, IndexError, ValueError):
        assert at_edges  # which have made an argument invalid
        return
    our_values, our_gradients = evaluate(run, tensors)
    if name in OPEN_TIES and (at_edges or not tensors[0].is_floating_point()):
        values, gradients = values[: name != "argsort"], []
    if name == "linalg.slogdet":  # with an infinity, the order of elimination decides on a NaN
        our_values[0] = our_values[0].where(~values[1].isnan(), values[0])
    if name.endswith(("fft", "fft2", "fftn")) or name == "stft":
        # In a line with an infinity, the order of the butterflies decides which results it spares.
        spoilt = spoilt_lines(name, function.options, values[0])
        assert torch.equal(spoilt_lines(name, function.options, our_values[0]), spoilt)
        finite = our_values[0].isfinite() & values[0].isfinite()
        our_values[0] = our_values[0].where(finite | ~spoilt, values[0])
    for ours, theirs in zip(our_values, values, strict=False):
        assert_agree(ours, theirs, exact_kind=not at_edges)
    if not at_edges or all(x.isfinite().all() for x in (*tensors, *values)):
        for ours, theirs in zip(our_gradients, gradients, strict=False):
            assert_agree(ours, theirs, theirs.isfinite() | (not at_edges), exact_kind=False)


def compare_on_grid(function, tensors):
    """An op that works element by element, at every combination of edge values."""
    from tests.bridge import samples

    grid = samples.grid(len(tensors), tensors[0].dtype, finite=False)
    grid = [x.requires_grad_(y.requires_grad) for x, y in zip(grid, tensors, strict=True)]
    try:
        values, gradients = evaluate(function, grid)
    except (RuntimeError, IndexError, ValueError):  # it divides by zero, or needs other shapes
        return
    if any(y.shape != grid[0].shape for y in values):  # it works so only on some shapes
        return
    our_values, our_gradients = evaluate(samples.translated(function, grid)[1], grid)
    for ours, theirs in zip(our_values, values, strict=True):
        assert_agree(ours, theirs, by_element=True)
    defined = ~torch.stack([*grid, *values]).isnan().any(0)
    finite = torch.stack(grid).isfinite().all(0)
    for ours, theirs in zip(our_gradients, gradients, strict=False):
        where = defined & (finite | theirs.isfinite())
        assert_agree(ours, theirs, where, by_element=True, exact_kind=False)


def check(op, function, tensors, dtype):
    """Compare one sample in all ways, and return the names of the rules that it has used."""
    from tests.bridge import samples

    tensors = samples.own_copies(function, tensors)
    names, run = samples.translated(function, tensors)
    compare(op.name, function, run, tensors, at_edges=False)
    if dtype in (torch.float32, torch.complex64):  # edge values would show mostly its rounding
        return names
    for finite in (True, False) if dtype.is_floating_point else (True,):
        edges = [samples.at_edges(x, finite) if x.dtype is dtype else x for x in tensors]
        compare(op.name, function, run, edges, at_edges=True)
    by_element = names <= {*ELEMENTWISE, "scalar_tensor", "constant"} and not dtype.is_complex
    if by_element and names and 0 < len(tensors) <= 3 and all(x.dtype is dtype for x in tensors):
        compare_on_grid(function, tensors)
    return names


def check_op(op, dtype, covered):
    """Compare COUNT samples that the bridge takes, and those that reach rules not yet `covered`.

    False if the op needs a rule that the table lacks.
    """
    from tests.bridge import samples

    rest, compared = samples.samples(op, dtype), 0
    first = list(itertools.islice(rest, 12 * COUNT))
    random.shuffle(first)
    for function, tensors in itertools.chain(first, itertools.islice(rest, 200)):
        try:
            names = check(op, function, tensors, dtype)
        except samples.RefusedError as error:
            if error.lacks_rule and not compared and COUNT == 1:
                return False
            continue
        compared += names <= covered
        covered |= names
        if compared >= COUNT and not (op.name in SEVERAL_RULES and dtype in WIDEST):
            break
    return True


@pytest.mark.filterwarnings("ignore")  # samples use what PyTorch has deprecated
def test_every_rule_agrees_with_pytorch_or_refuses(_unfused):
    from tests.bridge import samples

    covered, wrong = set(), []
    for number, op in enumerate(op for op in samples.op_db if "empty" not in op.name):
        others = samples.DTYPES[1:] if COUNT > 1 else [samples.DTYPES[1 + number % 4]]
        for dtype in [x for x in (torch.float64, *others) if x in op.supported_dtypes("cpu")]:
            torch.manual_seed(number)
            random.seed(number)
            try:
                if not check_op(op, dtype, covered):
                    break
            except (Exception, pytest.fail.Exception) as error:
                wrong.append(f"{op.full_name} in {dtype}: {error!r:.150}")
    assert not wrong, "\n".join(wrong)
    by_rank = {name for name in OPS if "upsample" in name and COUNT == 1}  # one sample has one rank
    assert OPS.keys() - covered <= {*WITHOUT_SAMPLES.split(), *by_rank}


@pytest.mark.filterwarnings("ignore")
def test_every_complex_rule_agrees_with_pytorch_or_refuses(_unfused):
    from tests.bridge import samples

    covered, wrong = set(), []
    dtypes = [torch.complex128, torch.complex64] if COUNT > 1 else [torch.complex128]
    for number, op in enumerate(op for op in samples.op_db if "empty" not in op.name):
        for dtype in [x for x in dtypes if x in op.supported_dtypes("cpu")]:
            torch.manual_seed(number)
            random.seed(number)
            try:
                check_op(op, dtype, covered)
            except (Exception, pytest.fail.Exception) as error:
                wrong.append(f"{op.full_name} in {dtype}: {error!r:.150}")
    assert not wrong, "\n".join(wrong)
    assert COMPLEX.keys() - covered <= {*WITHOUT_SAMPLES.split(), *FROM_REAL}
