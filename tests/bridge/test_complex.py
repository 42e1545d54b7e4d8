"""Complex inputs, states, parameters and outputs, against the cell's own Python loop."""

import pytest
import torch
from torch import nn

from odin.bridge import TorchRNN, to_torch
from tests.bridge.compile.comparing import explained
from tests.bridge.reference import Cell, check, randn


def weight(*shape, dtype=torch.complex64):
    return nn.Parameter(torch.randn(shape, dtype=dtype) * 0.3)


def diagonal_ssm(self, x, h):
    """Discretised in the step, with one bank of modes for each channel."""
    a = -torch.exp(self.log_real) + 1j * self.imag
    step = torch.exp(self.log_step)[:, None] * a
    h = torch.exp(step) * h + (torch.exp(step) - 1) / a * x[..., None]
    return 2 * torch.einsum("hn,bhn->bh", torch.view_as_complex(self.c), h).real, h


def linear_recurrent_unit(self, x, h):
    decay = torch.polar(torch.exp(-torch.exp(self.nu)), torch.exp(self.theta))
    h = decay * h + torch.sqrt(1 - decay.abs() ** 2) * (x.to(torch.cfloat) @ self.b)
    return (h @ self.c.mH).real, h


def test_a_diagonal_state_space_model_runs_as_a_kernel():
    shapes = {"log_real": (3, 8), "imag": (3, 8), "log_step": (3,), "c": (3, 8, 2)}
    cell = Cell(diagonal_ssm, **{k: weight(*v, dtype=torch.float32) for k, v in shapes.items()})
    rnn = check(cell, randn(2, 9, 3), randn(2, 3, 8, dtype=torch.complex64))
    check(rnn, randn(5, 4, 3), randn(5, 3, 8, dtype=torch.complex64))
    assert "native kernel" in rnn.explain()
    assert "batch size" not in rnn.explain()


def test_masks_and_resets_carry_both_parts(_unfused):
    reals = {name: weight(6, dtype=torch.float32) for name in ("nu", "theta")}
    cell = Cell(linear_recurrent_unit, b=weight(3, 6), c=weight(2, 6), **reals)
    options = {"mask": torch.rand(4, 7) < 0.7, "reset": torch.rand(4, 7) < 0.3}
    start, other = (randn(4, 6, dtype=torch.complex64) for _ in range(2))
    check(cell, randn(4, 7, 3), start, reset_to=other, **options)
    check(cell, randn(4, 7, 3), start.conj(), backwards=True)


class Conjugating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z * 1j

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].conj()


def in_place(x, h):
    z = x + h.conj()
    z[:, 2] = h[:, 0].conj()
    z.conj().add_(1j * x)
    z[x.real > 0.8] = 0.25j
    return z


def through_real_views(self, x, h):
    z = x * h
    z.real.mul_(0.5)
    z.imag[:, 0] = x.real[:, 1]
    z.conj()[:, 3] += 1j * x[:, 0]
    parts = torch.view_as_real(z).clone()
    torch.view_as_complex(parts)[:, 1:3] *= 1 - 2j
    return torch.view_as_complex(torch.tanh(parts))


STEPS = {
    "in place": in_place,
    "real view": lambda x, h: torch.view_as_complex(torch.view_as_real(x * h.conj()).tanh()),
    "modrelu": lambda x, h: torch.relu((x + h).abs() - 0.7) * torch.sgn(x + h),
    "from zeros": lambda x, h: x + (h - h).abs() + (h - h).angle() + torch.sgn(h - h),
    "constants": lambda x, h: x * torch.tensor([1j, 2, -1, 0.5 + 1j]) + h * (0.3 - 0.2j),
    "mixed widths": lambda x, h: (x.to(torch.complex64) * 0 + h * torch.tensor(2.0)) / 3 + x,
    "detached": lambda x, h: x * h.detach() + 0.5 * h.conj().imag,
    "function": lambda x, h: Conjugating.apply(x + 0.5 * h),
    "masks": lambda x, h: torch.where(x.imag > 0, x.real + 0j, h) * (h.real > -1),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_steps_on_complex_inputs(step, _unfused):
    cell = Cell(lambda self, x, h: step(x, h))
    check(cell, randn(3, 4, 4, dtype=torch.complex128), randn(3, 4, dtype=torch.complex128))


def test_writes_through_views_of_the_parts(_unfused):
    x, h = randn(3, 4, 4, dtype=torch.complex128), randn(3, 4, dtype=torch.complex128)
    with torch.no_grad():
        check(Cell(through_real_views), x, h)


def test_a_complex_number_that_changes_is_seen(_unfused):
    cell = Cell(lambda self, x, h: h * self.turn + x * torch.tensor(self.turn))
    rnn = TorchRNN(cell)
    for cell.turn in (0.5j, 0.25 + 0.5j, -0.5j):
        check(rnn, randn(2, 3, 4), randn(2, 4, dtype=torch.complex64))


def test_complex_noise_has_a_variance_of_one(_unfused):
    rnn = TorchRNN(Cell(lambda self, x, h: torch.randn_like(h)))
    noise, _ = rnn(torch.zeros(10, 20, 1), torch.zeros(10, 100, dtype=torch.complex64))
    assert noise.real.var() == pytest.approx(0.5, abs=0.03)
    assert noise.imag.var() == pytest.approx(0.5, abs=0.03)
    assert abs((noise.real * noise.imag).mean()) < 0.03


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda h: torch.cumprod(h, 1), "cumprod"),
        (lambda h: torch.linalg.inv(h[:, None] + torch.eye(4))[:, 0], "linalg_inv_ex"),
        (torch.rand_like, "rand_like"),
    ],
)
def test_an_op_without_a_complex_rule_is_refused_by_name(step, name):
    rnn = TorchRNN(Cell(lambda self, x, h: step(h)))
    with pytest.raises(NotImplementedError, match=name):
        rnn(randn(2, 3, 4), randn(2, 4, dtype=torch.complex64))


def test_odins_own_ops_take_no_complex_tensor():
    with pytest.raises((TypeError, ValueError), match="complex64"):
        to_torch(lambda z: z * 2)(torch.ones(2, dtype=torch.complex64))


class DiagonalStateSpace(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay, self.angle = (nn.Parameter(torch.randn(5)) for _ in range(2))
        self.into = weight(3, 5)
        self.out = weight(5, 2)

    def forward(self, x):
        poles = torch.exp(-self.decay.exp() + 1j * self.angle)
        h, ys = torch.zeros(len(x), 5, dtype=torch.cfloat), []
        for t in range(x.shape[1]):
            h = poles * h + x[:, t].to(torch.cfloat) @ self.into
            ys.append((h @ self.out).real)
        return torch.stack(ys, 1), h


def test_a_diagonal_state_space_loop_compiles_to_a_kernel():
    x = torch.randn(4, 40, 3, requires_grad=True)
    explanation = explained(DiagonalStateSpace(), x, strict=True)
    assert explanation.endswith(": native kernel"), explanation


def test_a_step_with_fourier_transforms_is_a_kernel():
    def step(self, x, h):
        h = torch.fft.irfft(torch.fft.rfft(h + x) * self.response, 6).tanh()
        return torch.stft(h, 4, 2, window=torch.hann_window(4), return_complex=True).abs(), h

    assert (
        "native kernel"
        in check(Cell(step, response=weight(4)), randn(2, 5, 6), randn(2, 6)).explain()
    )


def test_an_stft_raises_where_pytorchs_does():
    def step(self, x, h):
        return torch.stft(x, 4, window=torch.ones(5), return_complex=True).abs(), h

    with pytest.raises(RuntimeError, match="window"):
        TorchRNN(Cell(step))(randn(2, 3, 6), randn(2, 6))
