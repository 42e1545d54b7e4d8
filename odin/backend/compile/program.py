"""A graph compiled for one engine and device: pure, from the values of its sources to outputs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from odin.backend.actions import Action, schedule
from odin.backend.compile.lowering import Lowered, lower
from odin.backend.compile.passes import Target
from odin.backend.compile.regions import Regions, viewed
from odin.backend.cpu.blas_threads import with_blas_threads
from odin.backend.cpu.native_products import build_for
from odin.backend.cpu.segment_kernels import SMALL_ON_HOST, small_on_host, with_kernels
from odin.backend.engines.base import Engine, Segment
from odin.backend.engines.residents import uploading
from odin.config import Settings
from odin.graph import walk
from odin.graph.passes.decompose import is_direct
from odin.graph.primitives.convolution import CONVOLUTIONS
from odin.graph.primitives.leaves import NOISE, PLACEHOLDER, VARIABLE, draw
from odin.graph.primitives.scan import RESULT
from odin.graph.tensor import Tensor
from odin.native.cpu import runtime
from odin.native.cpu.compiler import BuildError
from odin.native.cpu.runtime import Resources
from odin.utils.notices import if_slow


class Program:
    """`bind(size_of)` gives a function of `inputs`, `variables` and `noises`, in that order.

    It returns the outputs, then the failure count of each of `flags`. With `any_size`, the NumPy
    engine uses kernels for small arrays too. `no_kernels` is a reason to use none.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        settings: Settings,
        engine: Engine,
        device: str,
        any_size: bool = False,
        no_kernels: str | None = None,
    ) -> None:
        resources = Resources(settings.threads)
        prepare = functools.partial(_lowered, outputs, engine, resources, settings)
        lowered, sources = self._lower(prepare, inputs, no_kernels)
        is_native = engine.on_host and self.no_kernels is None
        spares_engine = engine.compiles_each_shape and device == "cpu" and bool(lowered.kernels)
        if spares_engine:
            lowered.report.append(SMALL_ON_HOST)

        def run_segment(segment: Segment) -> Action:
            if is_native:
                action = with_kernels(segment, resources, any_size)
            else:
                action = engine_action(engine, segment, device)
                action = small_on_host(action, segment, engine) if spares_engine else action
            return with_blas_threads(action, segment, settings.threads)

        regions = Regions(lowered, sources, engine, resources, run_segment, engine.fetch)
        upload = functools.partial(engine.upload, device=device)
        sent = {x: uploading(x, upload) for x in self.variables if device != "cpu"}
        given: list[Hashable] = [sent[x].inputs[0] if x in sent else x for x in sources]
        self.bind = schedule([*sent.values(), *regions.actions], given, regions.outputs)

    def draw(self, node: Tensor, shape: tuple[int, ...], key: tuple[int, ...]) -> Any:
        """The value of one of `noises`."""
        return draw(node, shape, key)

    def _lower(
        self, prepare: Callable[[str | None], Lowered], inputs: Sequence[Tensor], why: str | None
    ) -> tuple[Lowered, list[Tensor]]:
        """The graph to run and its sources, after noting what the driver needs to know of it.

        `prepare` lowers it and builds its kernels, unless it is given a reason `why` not to.
        """
        try:
            lowered, self.no_kernels = prepare(why), why
        except BuildError as error:
            lowered, self.no_kernels = prepare(str(error)), str(error)
        order = walk.toposort(lowered.outputs)
        self.nodes, self.flags, self.report = order, lowered.flags, lowered.report
        self.refusals = lowered.refusals
        self.variables = [x for x in order if x.op is VARIABLE]
        self.noises = [x for x in order if x.op is NOISE]
        self.missing = [x for x in order if x.op is PLACEHOLDER and x not in inputs]
        # For each output: the node whose new memory holds it, or None if it may be an input's.
        self.owners: list[Tensor | None] = []
        for source in map(viewed, lowered.outputs):
            passed_on = source.op is RESULT and source.inputs[0] not in lowered.kernels
            self.owners.append(source if source.inputs and not passed_on else None)
        return lowered, [*inputs, *self.variables, *self.noises, *self.missing]


def engine_action(engine: Engine, segment: Segment, device: str) -> Action:
    """The action that leaves all of `segment` to `engine`."""
    with if_slow("translating a large graph for the engine."):
        return Action(engine.compile(segment, device), segment.inputs, segment.outputs)


def _lowered(
    outputs: Sequence[Tensor],
    engine: Engine,
    resources: Resources,
    settings: Settings,
    no_kernels: str | None,
) -> Lowered:
    """The graph as it is to run, with the C that it cannot do without loaded into `resources`."""
    is_native = engine.on_host and no_kernels is None
    convolves = is_direct if is_native else engine.convolves
    target = Target(no_kernels, convolves, has_registers=no_kernels is None)
    lowered = lower(outputs, target, settings.dump)
    if settings.matmul_precision == "bfloat16":
        resources.bfloat16 = no_kernels is None and runtime.gains_from_bfloat16()
        where = "in kernels" + (" and for large matrices around them" if is_native else "")
        why = no_kernels or "this processor gains nothing from bfloat16"
        how = f"bfloat16 {where}" if resources.bfloat16 else f"full, because {why}"
        lowered.report.append(f"float32 products: {how}")
    nodes = walk.toposort(lowered.outputs) if is_native else []
    convolutions = [build_for(x, resources) for x in nodes if x.op in CONVOLUTIONS]
    resources.load(list(lowered.kernels.values()), convolutions)
    return lowered
