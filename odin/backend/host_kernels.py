"""Speed up a segment of the NumPy engine with kernels, wherever its arrays are large enough.

Element-wise nodes of one shape share a kernel, with the reductions that read them. Large products
use the same threads as loops do, so that two pools never spin against each other.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odin.backend.actions import Action, SizeOf, schedule
from odin.backend.engines.base import Segment
from odin.backend.engines.numpy import node_action, quietly
from odin.graph import walk
from odin.graph.primitives.movement import unbroadcast, without_broadcasts
from odin.graph.primitives.products import CONTRACT, DOT
from odin.graph.tensor import Tensor
from odin.native.compiler import BuildError
from odin.native.expressions import COMBINE, ELEMENTWISE
from odin.native.maps import MOST_OPERANDS, MapKernel
from odin.native.runtime import Resources

# Below these, NumPy is about as fast, and a kernel would never repay its compilation.
_LEAST_ELEMENTS = 1 << 12
_LEAST_RESULTS = 1 << 17
_LEAST_PRODUCT = 1 << 19
_MOST_NODES = 400


def fused_step(segment: Segment, resources: Resources) -> Action:
    """The step that runs `segment`. Which parts use kernels is decided for each shape signature."""
    given, order = set(segment.inputs), segment.nodes
    readers = walk.consumers(order)
    units = _units(order, readers)
    kernels: dict[Tensor, MapKernel] = {}
    for unit in filter(lambda unit: _is_fusable(unit[0]), units):
        inside = set(unit)
        results = [x for x in unit if x in segment.outputs or not inside.issuperset(readers[x])]
        outside = (x for node in unit for x in node.inputs if x not in inside)
        kernel = MapKernel(results, {x if x in given else unbroadcast(x) for x in outside})
        if len(kernel.operands) + len(results) <= MOST_OPERANDS and len(unit) <= _MOST_NODES:
            kernels[unit[0]] = kernel
    products = [x for x in order if x.op in (DOT, CONTRACT)]
    programs: dict[frozenset[Tensor], Callable[[SizeOf], Any]] = {}

    def program(native: frozenset[Tensor]) -> Callable[[SizeOf], Any]:
        steps: list[Action] = []
        for unit in units:
            if unit[0] not in native:
                steps += [node_action(x, without_broadcasts(x, given)) for x in unit]
            elif unit[0] in kernels:
                steps.append(map_step(kernels[unit[0]], resources))
            else:
                steps.append(_product_step(unit[0], resources))
        return schedule(steps, segment.inputs, segment.outputs)

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        maps = {x: kernel for x, kernel in kernels.items() if _is_large_map(kernel, size_of)}
        large = [x for x in products if _is_large_product(x, size_of)]
        native: frozenset[Tensor] = frozenset()
        with contextlib.suppress(BuildError):  # NumPy gives the same values
            resources.load(list(maps.values()), {x.dtype for x in large})
            native = frozenset([*maps, *large])
        if native not in programs:
            programs[native] = program(native)
        return quietly(programs[native](size_of))

    return Action(bind, segment.inputs, segment.outputs)


def map_step(kernel: MapKernel, resources: Resources) -> Action:
    """The step that runs a loaded kernel."""
    return Action(lambda size_of: kernel.bind(size_of, resources), kernel.operands, kernel.results)


def _is_fusable(node: Tensor) -> bool:
    return node.op in ELEMENTWISE or node.op in COMBINE


def _units(order: Sequence[Tensor], readers: dict[Tensor, list[Tensor]]) -> list[list[Tensor]]:
    """`order` in groups that can run one after another: a kernel's nodes, or any other node.

    Each node is put as late as it can be, so that it joins the work that reads it.
    """

    def joins(x: Tensor, reader: Tensor) -> bool:
        return x.op in ELEMENTWISE and _is_fusable(reader)

    lead: dict[Tensor, int] = {}
    group = {x: x for x in order}

    def find(x: Tensor) -> Tensor:
        while group[x] is not x:
            group[x] = group[group[x]]
            x = group[x]
        return x

    for x in reversed(order):
        lead[x] = max((lead[y] + (not joins(x, y)) for y in readers[x]), default=0)
        for y in readers[x]:
            if joins(x, y) and lead[y] == lead[x]:
                group[find(y)] = find(x)
    units: dict[Tensor, list[Tensor]] = defaultdict(list)
    for x in order:
        units[find(x)].append(x)
    return sorted(units.values(), key=lambda unit: -lead[unit[0]])


def _is_large_map(kernel: MapKernel, size_of: SizeOf) -> bool:
    elements = math.prod(map(size_of, kernel.dims))
    return elements >= _LEAST_ELEMENTS and elements * kernel.operations >= _LEAST_RESULTS


def _is_large_product(node: Tensor, size_of: SizeOf) -> bool:
    *leading, inner = map(size_of, node.inputs[0].dims)
    sides = math.prod(leading), inner, size_of(node.dims[-1])
    return min(sides) >= 4 and math.prod(sides) >= _LEAST_PRODUCT


def _product_step(node: Tensor, resources: Resources) -> Action:
    def bind(size_of: SizeOf) -> Callable[..., np.ndarray]:
        allocate = resources.memory.allocator(tuple(map(size_of, node.dims)), node.dtype)

        def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            result = allocate()
            a, b, rows = (x.reshape(-1, x.shape[-1]) for x in (a, b, result))
            resources.multiply(a.T if node.op is CONTRACT else a, b, rows)
            return result

        return run

    return Action(bind, node.inputs, [node], single=True)
