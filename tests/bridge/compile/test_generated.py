"""Random loops against plain PyTorch. ODIN_TEST_PROGRAMS and ODIN_TEST_SEED give a longer run."""

import os
import runpy

import pytest
import torch

import odin
from tests.bridge.compile.comparing import assert_agrees, is_native
from tests.bridge.compile.programs import program

FIRST = int(os.environ.get("ODIN_TEST_SEED", "0")) * 10_000


def kernels_among(seeds, folder):
    """Check each program at two lengths and three batch sizes, and count those in kernels."""
    count = 0
    for seed in seeds:
        path = folder / f"program{seed}.py"
        path.write_text(program(seed))
        model = runpy.run_path(str(path))["Model"]()
        compiled, verdicts = odin.compile(model), []
        for batch, length in [(4, 12), (4, 21), (5, 21), (3, 12)]:
            x, y = torch.randn(batch, length, 3, requires_grad=True), torch.randn(batch, 3, length)
            try:
                assert_agrees(compiled, model, x, y)
            except Exception as error:
                error.add_note(f"in program {seed}:\n{path.read_text()}")
                raise
            verdicts.append(compiled.explain())
        count += all(map(is_native, verdicts))
        print(seed, *set(verdicts))
    return count


def test_random_loops_agree_with_pytorch_in_kernels(tmp_path):
    count = int(os.environ.get("ODIN_TEST_PROGRAMS", "2"))
    assert kernels_among(range(FIRST, FIRST + count), tmp_path) >= 0.95 * count


@pytest.mark.usefixtures("_unbuilt")
def test_more_random_loops_are_understood(tmp_path):
    assert kernels_among(range(FIRST + 5000, FIRST + 5024), tmp_path) == 24
