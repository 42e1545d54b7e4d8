"""From a user's graph to the private copy that runs, with the decision for each loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from odin.graph import walk
from odin.graph.passes.decompose import decompose
from odin.graph.passes.flags import Flag, extract_flags
from odin.graph.passes.hoist import for_engine, for_kernel
from odin.graph.passes.prune import map_loops, merge_loops, prune
from odin.graph.passes.simplify import simplify
from odin.graph.primitives.scan import SCAN, Loop, Results
from odin.graph.stable import stabilise
from odin.graph.tensor import Tensor
from odin.native.loop.coverage import not_covered
from odin.native.loop.kernel import LoopKernel

_WEAK_GUARD = (
    "; its step may mix rows, so the mask has the weaker guard: only the sequences are zeroed, and "
    "the step and its gradient must stay finite on zeros"
)


@dataclass(frozen=True)
class Lowered:
    """A graph that is ready to run. `outputs` ends with the failure count of each of `flags`."""

    outputs: list[Tensor]
    flags: list[Flag]
    kernels: dict[Tensor, LoopKernel]
    report: list[str]


def lower(outputs: Sequence[Tensor], no_kernels: str | None) -> Lowered:
    """Optimise a graph. `no_kernels` is the reason why no C may be used, if there is one."""

    def reason(loop: Loop) -> str | None:
        return no_kernels or not_covered(loop)

    def prepare(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        return (for_engine if reason(scan.attrs["loop"]) else for_kernel)(scan, inputs)

    results, flags = extract_flags(prune(simplify(decompose(merge_loops(stabilise(outputs))))))
    results += [flag.failures for flag in flags]
    if any(node.op is SCAN for node in walk.toposort(results)):
        results = prune(simplify(map_loops(prune(results), prepare)))

    order = walk.toposort(results)
    outermost, kernels, report = set(order), {}, []
    for scan in (node for node in walk.with_bodies(order) if node.op is SCAN):
        loop = scan.attrs["loop"]
        why = reason(loop) if scan in outermost else no_kernels or "it is inside another loop"
        if why:
            products = sum(
                bool(x.op.product) and x.op.weights(x) is not None for x in walk.body(loop)
            )
            how = f"engine loop, because {why}"
        else:
            kernel = kernels[scan] = LoopKernel(loop)
            products = kernel.products_per_step
            split = "rows split over threads" if kernel.splits_rows else "on one thread"
            how = f"native kernel, {split}"
        plural = "" if products == 1 else "s"
        caution = _WEAK_GUARD * loop.weak_guard
        report.append(f"loop {loop.name!r}: {how}; {products} product{plural} per step{caution}")
    return Lowered(results, flags, kernels, report)
