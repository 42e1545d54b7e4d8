"""Speed up a segment of the NumPy engine with kernels, wherever its arrays are large enough.

Element-wise nodes of one shape share a kernel, with the reductions that read them. Large products
use the same threads as loops do, so that two pools never spin against each other.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from odin.backend.actions import Action, Bind, SizeOf, schedule
from odin.backend.engines.base import Segment
from odin.backend.engines.numpy import node_action, quietly
from odin.graph import walk
from odin.graph.primitives.movement import BROADCAST, unbroadcast, without_broadcasts
from odin.graph.primitives.products import extents, product_of
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor
from odin.native.compiler import BuildError
from odin.native.fuser import Fuser, Nest, Write
from odin.native.maps import MOST_OPERANDS, MapKernel
from odin.native.nests import COMBINE
from odin.native.runtime import Resources

# Below these, NumPy is about as fast, and a kernel would never repay its compilation.
_LEAST_ELEMENTS = 1 << 12
_LEAST_RESULTS = 1 << 17
_LEAST_PRODUCT = 1 << 19
_MOST_NODES = 400


class _Stages(Fuser):
    """Element-wise nodes and broadcasts are lazy. NumPy takes the other views, at no cost."""

    def __init__(self, segment: Segment) -> None:
        inside = set(segment.nodes)
        returned = [y for y in segment.outputs if y in inside and y.op is not BROADCAST]
        returned += [unbroadcast(y) for y in segment.outputs if unbroadcast(y) in inside]
        super().__init__(segment.nodes, dict.fromkeys(inside, 0), in_memory=returned)
        self.kept = set(returned)  # the values that outlive their stage
        for position, read in self.reads.items():
            self.kept.update(x for x in read if position not in self.written[x])

    def shape(self, node: Tensor) -> Dims:
        return node.dims

    def is_lazy(self, node: Tensor) -> bool:
        return node.op.elementwise or node.op is BROADCAST

    def writes(self, node: Tensor) -> list[Write] | None:
        return [Write(node.inputs[0], node, node.op)] if node.op in COMBINE else None

    def rank(self, item: Write | Tensor) -> float:
        """Single numbers go first, so that none cuts a nest in two."""
        return super().rank(item) - 0.5 * (isinstance(item, Write) and not item.source.dims)

    def may_join(self, position: tuple[int, int], nest: Nest, loads: Iterable[Tensor]) -> bool:
        """Only work on the same arrays gains from sharing a kernel."""
        present = self.reads[position].union(write.target for write in nest.writes)  # type: ignore[arg-type]
        return (
            any(x.dims and x in present for x in loads)
            and len(present.union(loads)) < MOST_OPERANDS
        )


def with_kernels(segment: Segment, resources: Resources, any_size: bool = False) -> Action:
    """The action that runs `segment`. Each shape signature decides which parts use kernels."""
    fused, given = _Stages(segment), set(segment.inputs)
    stages: list[tuple[list[Tensor], MapKernel | None]] = []
    for position, stage in enumerate(fused.stages[0]):
        if isinstance(stage, Tensor):
            stages.append(([stage], None))
            continue
        made = [write.target for write in stage.writes if isinstance(write.target, Tensor)]
        kernel = MapKernel(
            [y for y in made if y in fused.kept], fused.reads[0, position].difference(made)
        )
        fits = (
            len(kernel.operands + kernel.results) <= MOST_OPERANDS
            and kernel.operations <= _MOST_NODES
        )
        stages.append((kernel.results, kernel if fits else None))
    products = [x for x in segment.nodes if x.op.product]

    @functools.cache
    def program(native: frozenset[Tensor | MapKernel]) -> Bind:
        actions: list[Action] = []
        done = set(given)

        def by_numpy(nodes: Iterable[Tensor]) -> None:
            new = [x for x in walk.toposort(nodes, done) if x not in done]
            actions.extend(node_action(x, without_broadcasts(x, given)) for x in new)
            done.update(new)

        for results, kernel in stages:
            if kernel is not None and kernel in native:
                bind = functools.partial(kernel.bind, resources=resources)
                actions.append(Action(bind, kernel.operands, results))
            elif results[0] in native:
                by_numpy(results[0].inputs)
                actions.append(_product(results[0], resources))
            else:
                by_numpy(results)
            done.update(results)
        by_numpy(segment.outputs)
        return schedule(actions, segment.inputs, segment.outputs)

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        maps = [x for _, x in stages if x and (any_size or _is_large_map(x, size_of))]
        large = [x for x in products if _is_large_product(x, size_of)]
        native: frozenset[Tensor | MapKernel] = frozenset()
        with contextlib.suppress(BuildError):  # NumPy gives the same values
            resources.load(maps, {x.dtype for x in large})
            native = frozenset([*maps, *large])
        return quietly(program(native)(size_of))

    return Action(bind, segment.inputs, segment.outputs)


def _is_large_map(kernel: MapKernel, size_of: SizeOf) -> bool:
    elements = math.prod(map(size_of, kernel.dims))
    return elements >= _LEAST_ELEMENTS and elements * kernel.operations >= _LEAST_RESULTS


def _is_large_product(node: Tensor, size_of: SizeOf) -> bool:
    product, (_, *sides) = product_of(node), extents(node, size_of)
    is_one = product.is_against_matrix or product.is_sum_of_outer
    return is_one and min(sides) >= 4 and math.prod(sides) >= _LEAST_PRODUCT


def _product(node: Tensor, resources: Resources) -> Action:
    def bind(size_of: SizeOf) -> Callable[..., np.ndarray]:
        (_, m, k, n), shape = extents(node, size_of), tuple(map(size_of, node.dims))
        multiply = resources.multiplier(m, k, n, node.dtype)
        if product_of(node).is_against_matrix:
            return lambda a, b: multiply(a.reshape(m, k), b)[0].reshape(shape)
        return lambda a, b: multiply(a.reshape(k, m).T, b.reshape(k, n))[0]

    return Action(bind, node.inputs, [node], single=True)
