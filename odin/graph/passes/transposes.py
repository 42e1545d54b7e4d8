"""Move each transpose of a step past the work that reads it, so that transposes meet and cancel."""

import math
from collections.abc import Container, Sequence
from typing import Any

from odin.graph import sizes, walk
from odin.graph.loops.tracing import mask_applied_by
from odin.graph.passes import algebra
from odin.graph.passes.rewrite import Rewriter, Rule, rule
from odin.graph.primitives.definition import along_other_axes, resized
from odin.graph.primitives.elementwise import CHECK, IDENTITY, MULTIPLY
from odin.graph.primitives.movement import BROADCAST, RESHAPE, TRANSPOSE, reshape, transpose
from odin.graph.primitives.scan import RESULT
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor


def transposes_last(varying: Container[Tensor]) -> list[Rule]:
    """The rules. A transpose of what is not `varying` is free, since it leaves the loop."""

    @rule(where=lambda op: op.ties is along_other_axes or (op.elementwise and op is not CHECK))
    def past_work(node: Tensor) -> Tensor | None:
        full = [x for x in node.inputs if x in varying and not _is_outer(x)]
        if not full or any(x.op is not TRANSPOSE for x in full):
            return None
        if mask_applied_by(node) is not None or (node.op is IDENTITY and node.attrs):
            return None  # the pass `guard` looks for these
        order, attrs = full[0].attrs["order"], dict(node.attrs)
        if "axis" in attrs:
            attrs["axis"] = order[attrs["axis"]]
        if "axes" in attrs:
            attrs["axes"] = tuple(sorted(order[axis] for axis in attrs["axes"]))
        back = [order.index(axis) for axis in range(node.ndim)]
        inputs = [transpose(x, back) for x in node.inputs]
        return TRANSPOSE(node.op(*inputs, **attrs), order=order)

    return [
        past_work,
        *algebra.VIEWS,
        _without_renaming,
        _into_outer_product,
        _past_ones,
        _past_reshape,
    ]


def after_loops(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Apply the rules to the work on a loop's outputs, if their last axis has been moved."""
    order = walk.toposort(outputs)
    moved = (x for x in order if x.op is TRANSPOSE and x.ndim > 2)
    sources = (x.inputs[0] for x in moved if x.attrs["order"][-1] != x.ndim - 1)
    stacks = [x for x in sources if x.op is RESULT and x.dims[0] == x.inputs[0].attrs["length"]]
    after = walk.dependents(order, stacks)
    rewriter = Rewriter(transposes_last(_AlongTime(stacks)))
    return walk.transform(outputs, rewriter.visit, {x: x for x in order if x not in after})


class _AlongTime(walk.Dependents):
    """What is made from some stacks, and still has their length."""

    def __init__(self, stacks: Sequence[Tensor]) -> None:
        super().__init__(stacks)
        self._lengths = {x.dims[0] for x in stacks}

    def __contains__(self, node: Any) -> bool:
        return not self._lengths.isdisjoint(node.dims) and super().__contains__(node)


def with_others_in_place(order: Sequence[int], ndim: int) -> list[int]:
    """An order of `ndim` axes that has some of them in `order`, and moves none of the others."""
    moved = iter(order)
    return [next(moved) if axis in order else axis for axis in range(ndim)]


def _is_outer(x: Tensor, depth: int = 3) -> bool:
    """Whether `x` is a product of a few broadcasts, and so costs the same in any order."""
    if x.op is MULTIPLY and depth:
        return all(_is_outer(factor, depth - 1) for factor in x.inputs)
    return x.op is BROADCAST


@rule(RESHAPE, BROADCAST)
def _without_renaming(node: Tensor) -> Tensor | None:
    """Inputs have their own names for one free size. A view from one to another hides its axes."""
    (x,) = node.inputs
    if node.op is BROADCAST:
        return x if x.shape == node.shape else None
    fixed = {math.prod(size for size in y.shape if size is not None) for y in (x, node)}
    if len(fixed) > 1 or 0 in fixed or not x.shape.count(None) == node.shape.count(None) == 1:
        return None
    dims = resized(node.dims, node.shape.index(None), x.dims[x.shape.index(None)])
    return None if dims == node.dims else reshape(x, dims)


@rule(TRANSPOSE)
def _into_outer_product(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    if x.op is not MULTIPLY or not _is_outer(x):
        return None
    return MULTIPLY(*(TRANSPOSE(factor, **node.attrs) for factor in x.inputs))


@rule(TRANSPOSE)
def _past_ones(node: Tensor) -> Tensor | None:
    """To move an axis of size 1 is to reshape."""
    moves_one = any(
        node.dims[new] == 1 for new, old in enumerate(node.attrs["order"]) if new != old
    )
    return _reshaped_first(node, node.dims) if moves_one else None


@rule(RESHAPE)
def _past_reshape(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    return _reshaped_first(x, node.dims) if x.op is TRANSPOSE else None


def _reshaped_first(transposed: Tensor, dims: Dims) -> Tensor | None:
    """`reshape(transposed, dims)` with the transpose last; None if that cannot be."""
    (x,), new = transposed.inputs, [axis for axis, size in enumerate(dims) if size != 1]
    long = [axis for axis, size in enumerate(x.dims) if size != 1]
    runs: list[list[int]] = []  # of the axes of `x` that stay next to each other
    for axis in (axis for axis in transposed.attrs["order"] if axis in long):
        if not runs or long.index(axis) != long.index(runs[-1][-1]) + 1:
            runs.append([])
        runs[-1].append(axis)
    becomes: dict[int, list[int]] = {}  # for the first axis of each run, its axes among `dims`
    for run in runs:
        size, own = sizes.product(x.dims[axis] for axis in run), becomes.setdefault(run[0], [])
        while new and sizes.product(dims[axis] for axis in own) != size:
            own.append(new.pop(0))
        if sizes.product(dims[axis] for axis in own) != size:
            return None
    if new:
        return None
    back = with_others_in_place(
        [axis for key in sorted(becomes) for axis in becomes[key]], len(dims)
    )
    before = reshape(x, tuple(dims[axis] for axis in back))
    return transpose(before, [back.index(axis) for axis in range(len(dims))])
