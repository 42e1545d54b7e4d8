"""Models from their installed packages, with no line changed, and the tools that train them."""

import copy

import pytest
import torch

import odin
from benchmarks.published import MODELS, cfc
from odin.bridge import step_kernels
from tests.bridge.compile.comparing import assert_same, is_native, outcome

# What those packages do when they are imported is their own affair.
pytestmark = pytest.mark.filterwarnings("ignore:::(neuralhydrology|transformers|pytorch_lightning)")


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_runs_as_kernels(name, monkeypatch):
    monkeypatch.setattr(step_kernels, "_families", {})
    model, inputs, output = MODELS[name][0](8)
    compiled = odin.compile(model)
    for size in [(3, 20), (5, 13)]:
        args, weights = inputs(*size), list(model.parameters())
        ours, theirs = (
            outcome(lambda *x, f=f: output(f(*x)), args, weights) for f in (compiled, model)
        )
        assert_same(ours, theirs, 1e-4)
        assert is_native(compiled.explain().splitlines()[-1]), compiled.explain()
    assert [len(family.kernels) for family in step_kernels._families.values()] == [1]


@pytest.mark.usefixtures("_unbuilt")
@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_predicts_as_before(name):
    model, inputs, output = MODELS[name][0](8)
    compiled, args = odin.compile(model).eval(), inputs(1, 9)
    with torch.no_grad():
        assert_same([output(compiled(*args))], [output(model(*args))])
    assert is_native(compiled.explain().splitlines()[-1]), compiled.explain()


def test_lightning_trains_a_compiled_module():
    import pytorch_lightning as lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = cfc(8).model

        def forward(self, x):
            return self.net(x)[0]

        def training_step(self, x):
            return self(x).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    plain, batches = Task(), list(torch.randn(3, 3, 20, 16))
    before, compiled = copy.deepcopy(plain), odin.compile(copy.deepcopy(plain))
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    for task in (plain, compiled):
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", gradient_clip_val=0.1, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None))
    assert is_native(compiled.explain())
    assert_same(list(compiled.parameters()), list(plain.parameters()))
    assert not any(map(torch.equal, before.parameters(), compiled.parameters()))
