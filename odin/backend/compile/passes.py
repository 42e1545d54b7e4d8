"""The passes between a user's graph and the private copy that runs, in their order."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from odin.config.settings import ConfigError, suggest
from odin.graph import walk
from odin.graph.passes import normal_form
from odin.graph.passes.decompose import decompose
from odin.graph.passes.flags import Flag, extract_flags
from odin.graph.passes.hoist import for_engine, for_kernel, with_late_sums
from odin.graph.passes.prune import merge_loops, prune
from odin.graph.passes.recompute import recomputed
from odin.graph.passes.rewrite import map_loops
from odin.graph.passes.simplify import simplify
from odin.graph.passes.tiny_steps import with_flat_matrices
from odin.graph.passes.transposes import after_loops
from odin.graph.primitives.scan import SCAN, Loop, Results
from odin.graph.tensor import Tensor
from odin.graph.text import as_text
from odin.native.loop.coverage import not_covered
from odin.native.lower.fourier import loop_with_butterflies, step_with_butterflies

if TYPE_CHECKING:
    from odin.native.cuda.mappings import Mappings


@dataclass
class Target:
    """What the passes must know of where a graph will run. They add to its `flags`.

    Attributes:
        no_kernels: the reason why no loop may be a kernel, if there is one.
        convolves: whether it runs a convolution whole.
        keeps: whether it runs a composite op by its name, and not by its definition.
        own_loops: gives the results of each loop, if it has a better form for some.
        has_registers: whether its kernels can keep the states of a short step in registers.
        flags: one for each check on values. Their counts follow the graph's own outputs.
    """

    no_kernels: str | None
    convolves: Callable[[Tensor], bool] = lambda node: False
    keeps: Callable[[Tensor], bool] = lambda node: False
    gpu: "Mappings | None" = None
    own_loops: Callable[[Tensor, list[Tensor]], Results[Tensor]] | None = None
    has_registers: bool = False
    flags: list[Flag] = field(default_factory=list)

    def refusal(self, loop: Loop) -> str | None:
        """Why `loop` cannot be a kernel; None if it can."""
        if reason := self.no_kernels or not_covered(step_with_butterflies(loop)[0]):
            return reason
        return self.gpu.refusal(loop) if self.gpu else None

    def engine_runs(self, scan: Tensor) -> str | None:
        """The `refusal` of a loop after `hoist`. That may be new, but an engine has no totals."""
        loops = (x.attrs["loop"] for x in walk.with_bodies([scan]) if x.op is SCAN)
        return None if any(x.totals for x in loops) else self.refusal(scan.attrs["loop"])


def _heads(graph: list[Tensor], target: Target) -> list[Tensor]:
    return graph if target.no_kernels else normal_form.PASSES["heads"](graph)


def _decompose(graph: list[Tensor], target: Target) -> list[Tensor]:
    return decompose(graph, target.convolves, lambda loop: not target.refusal(loop))


def _checks(graph: list[Tensor], target: Target) -> list[Tensor]:
    graph, target.flags = extract_flags(graph)
    return [*graph, *(flag.failures for flag in target.flags)]


def _recompute(graph: list[Tensor], target: Target) -> list[Tensor]:
    if not _has_loops(graph):
        return graph
    return recomputed(prune(graph), for_kernels=target.no_kernels is None and not target.gpu)


def _own_loops(graph: list[Tensor], target: Target) -> list[Tensor]:
    return prune(map_loops(prune(graph), target.own_loops)) if target.own_loops else graph


def _hoist(graph: list[Tensor], target: Target) -> list[Tensor]:
    def prepared(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        if target.refusal(scan.attrs["loop"]):
            return for_engine(scan, inputs)
        return target.gpu.prepared(scan, inputs) if target.gpu else for_kernel(scan, inputs)

    if not _has_loops(graph):
        return graph
    if target.has_registers:
        graph = map_loops(map_loops(after_loops(graph), with_late_sums), with_flat_matrices)
    return prune(simplify(map_loops(graph, prepared)))


def _butterflies(graph: list[Tensor], target: Target) -> list[Tensor]:
    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        copy = walk.remake(node, inputs)
        new = loop_with_butterflies(copy) if node.op is SCAN else copy
        return copy if new is copy or target.engine_runs(copy) else new

    return walk.transform(graph, visit)


def _has_loops(graph: Sequence[Tensor]) -> bool:
    return any(node.op is SCAN for node in walk.toposort(graph))


def _for_any_target(run: normal_form.Pass) -> Callable[[list[Tensor], Target], list[Tensor]]:
    return lambda graph, _: run(graph)


def _for_registers(run: normal_form.Pass) -> Callable[[list[Tensor], Target], list[Tensor]]:
    return lambda graph, target: run(graph) if target.has_registers else graph


PASSES: dict[str, Callable[[list[Tensor], Target], list[Tensor]]] = {
    "written": lambda graph, _: graph,
    **{name: _for_any_target(run) for name, run in normal_form.PASSES.items()},
    "expand": lambda graph, target: normal_form.expand(graph, target.keeps),  # keeps its place
    "heads": _heads,
    **{name: _for_registers(run) for name, run in normal_form.FOR_REGISTERS.items()},
    "merge": lambda graph, _: merge_loops(graph),
    "decompose": _decompose,
    "simplify": lambda graph, _: prune(simplify(graph)),
    "checks": _checks,
    "recompute": _recompute,
    "own_loops": _own_loops,
    "hoist": _hoist,
    "butterflies": _butterflies,
}


def run_passes(outputs: Sequence[Tensor], target: Target, dump: str | None = None) -> list[Tensor]:
    """The graph after all `PASSES`. It is printed after the one named `dump`, or after "all"."""
    if dump not in (None, "all", *PASSES):
        raise ConfigError(
            f"dump cannot be {dump!r}. Valid values: none, all, {', '.join(PASSES)}."
            f"{suggest(str(dump), PASSES)}"
        )
    graph = list(outputs)
    for name, run in PASSES.items():
        graph = run(graph, target)
        if dump in (name, "all"):
            print(f"odin: the graph after the pass {name!r}\n{as_text(graph)}", file=sys.stderr)
    return graph
