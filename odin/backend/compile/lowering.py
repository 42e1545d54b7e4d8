"""From a user's graph to the private copy that runs, with the decision for each loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from odin.backend.compile import int8
from odin.backend.compile.passes import Target, run_passes
from odin.graph import walk
from odin.graph.loops.analysis import STEP, Analysis
from odin.graph.passes.flags import Flag
from odin.graph.primitives.convolution import CONVOLUTIONS
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.tensor import Tensor
from odin.native.cpu.loop_kernel import LoopKernel
from odin.utils.notices import if_slow

_WEAK_GUARD = (
    "; its step may mix rows, so the mask has the weaker guard: only the sequences are zeroed, and "
    "the step and its gradient must stay finite on zeros"
)


@dataclass(frozen=True)
class Lowered:
    """A graph that is ready to run. `outputs` ends with the failure count of each of `flags`."""

    outputs: list[Tensor]
    flags: list[Flag]
    kernels: dict[Tensor, Any]  # each is a `LoopKernel`, or its like for a GPU
    report: list[str]
    refusals: list[str]  # for each loop that the engine runs, why


@if_slow("optimising a large graph.")
def lower(outputs: Sequence[Tensor], target: Target, dump: str | None = None) -> Lowered:
    """Run the passes, and make a kernel of each loop that `target` takes as one."""
    results, gpu = run_passes(outputs, target, dump), target.gpu
    results = int8.for_program(results, lambda loop: not gpu and not target.refusal(loop))
    kernels, report, refusals = {}, [], []
    for scan in (node for node in walk.toposort(results) if node.op is SCAN):
        loop = scan.attrs["loop"]
        if why := target.engine_runs(scan):
            how = f"engine loop, because {why}"
            refusals.append(why)
        else:
            kernel = kernels[scan] = gpu.kernel(loop) if gpu else LoopKernel(loop)
            how = kernel.mapping
        report += _account(loop, how)
    return Lowered(results, target.flags, kernels, report, refusals)


def _account(loop: Loop, how: str) -> list[str]:
    """A line for `loop`, and one for each loop in its step."""
    inner = [x.attrs["loop"] for x in walk.body(loop) if x.op is SCAN]
    note = _WEAK_GUARD if loop.weak_guard else ""
    recomputes = False
    # The parts of one loop share its name: the chunks of `recompute`, or a long `while_loop`.
    while parts := [x for x in inner if x.name == loop.name and x.limit is not None]:
        recomputes |= len(inner) > 1
        loop = parts[-1]
        inner = [x.attrs["loop"] for x in walk.body(loop) if x.op is SCAN]
    if recomputes:
        note += "; it recomputes its states"
    known = Analysis(loop)
    products = (x for x in known.order if x.op.product or x.op in CONVOLUTIONS)
    count = sum(known.phase[x] == STEP for x in products)
    line = f"loop {loop.name!r}: {how}; {count} product{'' if count == 1 else 's'} per step{note}"
    return [line, *(text for x in inner for text in _account(x, f"inside {loop.name!r}"))]
