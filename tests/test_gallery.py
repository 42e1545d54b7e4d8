"""Each cell of examples/cells against a plain PyTorch loop: its outputs and all its gradients."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.linalg import solve_discrete_are

from examples import cells
from examples.cells import GALLERY
from odin import backend as K, config, deploy, nnet as N
from odin.utils import nest
from tests import gallery_references as references
from tests.helpers import assert_same, normal

BATCH, TIME = 4, 9
MASK = np.array(
    [[1] * 9, [1, 1, 1, 1, 1, 0, 0, 0, 0], [0, 1, 1, 0, 0, 1, 1, 1, 1], [0] * 9], dtype=bool
)
RESET = np.zeros((BATCH, TIME), bool)
RESET[[0, 1, 1, 2, 2], [6, 0, 2, 3, 7]] = True  # that of row 2 at step 3 is masked, so ignored

each_cell = pytest.mark.parametrize("name", GALLERY)


@pytest.fixture
def _quick_build(monkeypatch):
    """The optimiser of the C compiler has its turn with each cell in float32."""
    monkeypatch.setenv("CC", os.environ.get("CC", "cc -O0"))


def segments(mask, reset):
    """The row and the steps of each run that starts from the initial state."""
    for row, valid in enumerate(mask):
        steps = np.flatnonzero(valid)
        parts = np.split(steps, np.flatnonzero(reset[row, steps]))
        yield from ((row, part) for part in parts if part.size)


class Trial:
    """A cell with random weights: `outputs` are tensors, and `check` takes their values."""

    def __init__(self, name, cut=True, dtype="float64"):
        """With `cut`, the batch has a mask, with NaN for padding, and resets."""
        config.update(floatx=dtype)
        self.name, self.dtype, self.cell = name, dtype, GALLERY[name].make()
        features = GALLERY[name].features
        self.arrays = {"x": normal(BATCH, TIME, *features, dtype=dtype)}
        self.inputs = {"x": K.placeholder((None, None, *features))}
        if cut:
            self.arrays["x"][~MASK] = np.nan
            self.arrays |= {"mask": MASK, "reset": RESET}
            self.inputs |= {key: K.placeholder((None, None), "bool") for key in ("mask", "reset")}
        y, self.final = N.RNN(self.cell).run(**self.inputs)
        for seed, variable in enumerate(self.cell.variables):
            variable.set_value(variable.get_value() + 0.3 * normal(*variable.shape, seed=seed))
        self.cotangent = normal(*y.shape[2:], dtype=dtype, seed=1)
        wrt = {"x": self.inputs["x"], **self.cell.named_variables()}
        gradients = K.gradients(K.sum(K.sin(y + self.cotangent)), wrt)
        self.outputs = {"y": y} | {f"d_{key}": gradients[key] for key in wrt}

    def in_torch(self):
        """The input and the weights, by name."""
        values = {key: v.get_value() for key, v in self.cell.named_variables().items()}
        values["x"] = self.arrays["x"]
        return {key: torch.tensor(a).double().requires_grad_() for key, a in values.items()}

    def expected(self):
        leaves, reference = self.in_torch(), getattr(references, self.name)
        mask = self.arrays.get("mask", np.ones_like(MASK))
        y = references.zeros(BATCH, TIME, *self.cotangent.shape)
        for row, steps in segments(mask, self.arrays.get("reset", np.zeros_like(RESET))):
            outputs = reference(self.cell, SimpleNamespace(**leaves), leaves["x"][row, steps])
            y[row, steps] = torch.stack(list(outputs))
        (y + torch.tensor(self.cotangent)).sin().sum().backward()
        return {"y": y.detach().numpy()} | {f"d_{k}": v.grad.numpy() for k, v in leaves.items()}

    def check(self, results):
        expected = self.expected()
        assert results.keys() == expected.keys()
        for key, value in expected.items():
            scale = np.abs(value).max()
            assert 0 < scale < np.inf, f"{key} tests nothing"
            assert results[key].dtype == self.dtype and results[key].shape == value.shape
            tolerance = {"float64": 1e-11, "float32": 2e-5}[self.dtype] * scale
            np.testing.assert_allclose(results[key], value, rtol=0, atol=tolerance, err_msg=key)

    def run(self):
        """Check a compiled function, and give what it says of each outer loop."""
        function = K.function(list(self.inputs.values()), self.outputs)
        self.check(function(*self.arrays.values()))
        lines = function.explain().splitlines()
        loops = [line for line in lines if line.startswith("loop ") and ": inside " not in line]
        assert len(loops) >= 2
        return loops


def rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def all_native(loops):
    return all("native kernel" in line for line in loops)


def test_every_file_is_in_the_gallery_and_in_the_manual():
    folder = Path(cells.__file__).parent
    assert {path.stem for path in folder.glob("[!_]*.py")} == set(GALLERY)
    page = (folder.parents[1] / "docs/gallery.md").read_text(encoding="utf-8")
    assert [name for name in GALLERY if f"examples/cells/{name}.py" not in page] == []


@each_cell
def test_a_kernel_in_float32(name):
    loops = Trial(name, cut=False, dtype="float32").run()
    assert all_native(loops), loops


@each_cell
@pytest.mark.usefixtures("_quick_build")
def test_a_kernel_with_a_mask_and_resets(name):
    loops = Trial(name).run()
    assert all_native(loops), loops


@each_cell
def test_unfused(name):
    config.update(fusion=False)
    assert all("engine loop" in line for line in Trial(name).run())


@each_cell
@pytest.mark.usefixtures("_quick_build")
def test_an_exported_file(name, tmp_path):
    trial = Trial(name)
    deploy.export(tmp_path / "cell.safetensors", trial.inputs, trial.outputs)
    trial.check(deploy.Model(tmp_path / "cell.safetensors")(**trial.arrays))


@pytest.mark.parametrize("name", ["adaptive", "kalman", "stack", "spiking"])
def test_every_engine(name, mode):
    assert all_native(Trial(name).run()) == mode.fusion


@each_cell
def test_the_final_state_carries_a_sequence_on(name):
    config.update(fusion=False)
    trial = Trial(name, cut=False)
    x, rnn = trial.inputs["x"], N.RNN(trial.cell)
    first, state = rnn.run(x[:, :4])
    second, final = rnn.run(x[:, 4:], state=state)
    y, final, whole = K.eval(
        [K.concatenate([first, second], 1), final, trial.final], {x: trial.arrays["x"]}
    )
    assert_same(y, trial.expected()["y"], 1e-10)
    for a, b in zip(nest.flatten(final), nest.flatten(whole), strict=True):
        assert_same(a, b, 1e-10)


def test_the_ponder_cost_and_its_gradient():
    trial = Trial("adaptive", cut=False)
    cell, leaves, (_, cost) = trial.cell, trial.in_torch(), trial.final
    rows = [list(references.pondering(cell, SimpleNamespace(**leaves), x)) for x in leaves["x"]]
    assert {n for row in rows for _, n, _ in row} >= {2, 3, cell.max_steps}
    expected = torch.stack([sum(n + remainder for _, n, remainder in row) for row in rows])
    expected.sum().backward()
    outputs = [cost, K.gradients(K.sum(cost), cell.named_variables())]
    cost, gradients = K.eval(outputs, {trial.inputs["x"]: trial.arrays["x"]})
    assert_same(cost, expected.detach().numpy(), 1e-11)
    for key, gradient in gradients.items():
        assert_same(gradient, leaves[key].grad.numpy(), 1e-11)


@pytest.mark.parametrize("name", ["slstm", "mlstm"])
def test_an_exponential_gate_does_not_overflow(name):
    trial = Trial(name, cut=False, dtype="float32")
    trial.arrays["x"] *= 100
    y = trial.outputs["y"].eval({trial.inputs["x"]: trial.arrays["x"]})
    expected = trial.expected()["y"]
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-3 * np.abs(expected).max())


@each_cell
def test_ten_thousand_steps_stay_finite(name):
    features = GALLERY[name].features
    x = K.placeholder((None, None, *features))
    y, final = N.RNN(GALLERY[name].make()).run(x)
    y, final = K.eval([y, final], {x: normal(2, 10_000, *features, dtype="float32")})
    assert all(np.isfinite(array).all() for array in [y, *nest.flatten(final)])
    assert np.abs(y[:, -100:]).max() > 0


def test_a_kalman_filter_of_an_unstable_system_keeps_its_precision():
    cell, x = cells.KalmanCell(2), K.placeholder((None, None, 1))
    y, (_, covariance) = N.RNN(cell).run(x)
    function, data = K.function([x], [y, covariance]), normal(1, 10_000, 1, dtype="float32")
    H, Q = np.array([[1.0, 0]]), np.exp(-2) * np.eye(2)
    cell.H.set_value(H)
    for F in [1.05 * rotation(0.3), 1.5 * rotation(2), np.array([[1.1, 1], [0, 1.1]])]:
        cell.F.set_value(F)
        log_likelihoods, P = function(data)
        assert np.isfinite(log_likelihoods).all()
        steady = solve_discrete_are(F.T, H.T, Q, np.eye(1))  # before an observation
        np.testing.assert_allclose(F @ P[0] @ F.T + Q, steady, rtol=1e-4)
