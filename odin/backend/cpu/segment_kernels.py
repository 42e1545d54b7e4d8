"""Run a segment on a CPU as the partitioner has decided."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from odin.backend.actions import Action, Bind, SizeOf
from odin.backend.cpu.blas_threads import with_blas_threads
from odin.backend.cpu.native_products import build_for, product_action
from odin.backend.engines.base import Engine, Segment
from odin.backend.engines.numpy import ENGINE as NUMPY, quietly
from odin.backend.partition import GroupKind, NodeGroup, Partition, is_worth_compiling, partitioner
from odin.graph.primitives.scan import SCAN
from odin.native.cpu.compiler import BuildError
from odin.native.cpu.loop_kernel import LoopKernel
from odin.native.cpu.maps import MapKernel
from odin.native.cpu.runtime import Resources

SMALL_ON_HOST = "around the kernels: NumPy for small work of free sizes, to spare compilations"


def with_kernels(segment: Segment, resources: Resources, any_size: bool = False) -> Action:
    """The action that runs a segment of the NumPy engine, with kernels for its large work."""
    partition_for = partitioner(segment, any_size)

    @functools.cache
    def kernel_of(group: NodeGroup) -> MapKernel | LoopKernel:
        if group.kind is GroupKind.MAP:
            return MapKernel(group.results, set(group.operands))
        return LoopKernel(group.nodes[0].attrs["loop"])

    @functools.cache
    def program(partition: Partition) -> Bind:
        groups = partition.groups
        kernels = {x: kernel_of(x) for x in groups if x.kind in (GroupKind.MAP, GroupKind.LOOP)}
        products = {x: x.nodes[0] for x in groups if x.kind is GroupKind.PRODUCT}
        libraries = [build_for(node, resources) for node in products.values()]
        try:
            resources.load(list(kernels.values()), libraries)
        except BuildError:  # NumPy gives the same values, but cannot run the totals of new loops
            return Partition(segment, ()).schedule({})
        native = {x: _kernel_action(x, kernel, resources) for x, kernel in kernels.items()}
        native |= {x: product_action(node, resources) for x, node in products.items()}
        return partition.schedule(native)

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        return quietly(program(partition_for(size_of))(size_of))

    return Action(bind, segment.inputs, segment.outputs)


def _kernel_action(
    group: NodeGroup, kernel: MapKernel | LoopKernel, resources: Resources
) -> Action:
    if isinstance(kernel, MapKernel):
        bind_map = functools.partial(kernel.bind, resources=resources)
        return Action(bind_map, kernel.operands, kernel.results)
    (scan,) = group.nodes
    given = dict(zip(kernel.loop.arguments, scan.inputs, strict=True))

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        every = dict.fromkeys(range(len(kernel.loop.results)), True)
        return kernel.bind(size_of, size_of(scan.attrs["length"]), every, resources, flushes=False)

    return Action(bind, [given[x] for x in kernel.arguments], [scan], single=True)


def small_on_host(action: Action, segment: Segment, engine: Engine) -> Action:
    """`action`, or NumPy where `segment` is small. Only shapes decide, so that runs repeat."""
    is_free = segment.sizes or any(None in x.shape for x in segment.inputs)
    if not is_free or any(x.op is SCAN for x in segment.nodes):
        return action
    binder = functools.cache(lambda: NUMPY.compile(segment, "cpu"))

    def bind_small(size_of: SizeOf) -> Callable[..., Any]:
        run = binder()(size_of)
        return lambda *inputs: run(*map(engine.fetch, inputs))

    # Idle threads of BLAS would spin on the cores that the kernels need.
    small = with_blas_threads(replace(action, bind=bind_small), segment, 1)

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        return (action if is_worth_compiling(segment, size_of) else small).bind(size_of)

    return replace(action, bind=bind)
