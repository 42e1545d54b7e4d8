"""`python -m benchmarks gpu`: NVRTC builds its kernels, and its contenders agree."""

import os
from unittest import mock

import pytest

from benchmarks import gpu
from benchmarks.cells import SIZES, Size
from tests.cuda import nvrtc, stand_in
from tests.cuda.mappings import taken

LIMITS = {"sm_80": stand_in.A100, "sm_90": stand_in.H100}
# One for each mapping. ODIN_TEST_NVRTC=1 builds all.
MAPPINGS = {
    ("minGRU", SIZES["medium"]): "elements",
    ("LSTM", Size(32, 100, 256, 256)): "blocks",
    ("attention decoder", SIZES["medium"]): "graph",
}


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
@pytest.mark.parametrize("case", gpu.CASES if nvrtc.BUILDS_ALL else MAPPINGS, ids=str)
def test_its_kernels_fit_a_real_gpu_and_spill_nothing(case, architecture, log):
    """The stand-in refuses a kernel that asks for more shared memory than its `limits` have."""
    log.limits, (name, size) = LIMITS[architecture], case
    function, _ = gpu.odin_function(gpu.GPU_CELLS[name], size)
    forward, backward = taken(function.explain())
    assert case in gpu.CASES and forward == backward == MAPPINGS.get(case, forward)
    for source in log.sources:
        if nvrtc.BUILDS_ALL or "odin_map" not in source:
            assert not any(x.spilled_bytes for x in nvrtc.build(source, architecture).values())


def test_it_checks_agreement_and_prints_its_table(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "PLATFORM", "cuda" if stand_in.IS_REAL else "cpu")
    monkeypatch.setattr(gpu, "CASES", [("LSTM", Size(2, 3, 4, 5))])
    monkeypatch.setattr(gpu, "in_turns", lambda calls, rounds: dict.fromkeys(calls, 1.0))
    with mock.patch.dict(os.environ):
        gpu.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [row[3] for row in rows] == ["`lax.scan`", "PyTorch loop", "cuDNN", gpu.ROUNDING]
