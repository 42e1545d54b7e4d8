"""The rules of `simplify`. None changes more than the sign of a zero."""

import numpy as np

from odin.graph.ops.coerce import broadcast_dims
from odin.graph.passes.rewrite import rule
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.definition import Primitive, resized
from odin.graph.primitives.leaves import CONSTANT, scalar
from odin.graph.primitives.movement import (
    BROADCAST,
    CONCAT,
    FLIP,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    broadcast,
    offsets,
    reshape,
    unbroadcast,
)
from odin.graph.primitives.reductions import SUM
from odin.graph.tensor import Tensor

# For each primitive, the operands that may be dropped when they hold this number.
_NEUTRAL = {e.ADD: (0, (0, 1)), e.SUBTRACT: (0, (1,)), e.MULTIPLY: (1, (0, 1)), e.DIVIDE: (1, (1,))}


def is_scalar(x: Tensor) -> bool:
    """Whether `x` is a constant with no axes."""
    return x.op is CONSTANT and not x.dims


def _holds(x: Tensor, number: int) -> bool:
    return is_scalar(unbroadcast(x)) and unbroadcast(x).attrs["value"] == number


def _is_arithmetic(op: Primitive) -> bool:
    return op.elementwise and op is not e.CHECK


@rule(TRANSPOSE)
def _transpose_that_moves_nothing(node: Tensor) -> Tensor | None:
    order = node.attrs["order"]
    return node.inputs[0] if list(order) == sorted(order) else None


@rule(TRANSPOSE)
def _two_transposes(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    if x.op is not TRANSPOSE:
        return None
    return TRANSPOSE(x.inputs[0], order=tuple(x.attrs["order"][i] for i in node.attrs["order"]))


@rule(TRANSPOSE)
def _transpose_before_broadcast(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    source = unbroadcast(x)
    if x.op is not BROADCAST or not source.dims:
        return None
    aligned = reshape(source, (1,) * (x.ndim - source.ndim) + source.dims)
    return broadcast(TRANSPOSE(aligned, **node.attrs), node.dims)


@rule(RESHAPE, BROADCAST)
def _to_the_same_shape(node: Tensor) -> Tensor | None:
    return node.inputs[0] if node.dims == node.inputs[0].dims else None


@rule(RESHAPE, BROADCAST)
def _two_of_a_kind(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    return node.op(x.inputs[0], dims=node.dims) if x.op is node.op else None


@rule(FLIP)
def _two_flips(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    return x.inputs[0] if x.op is FLIP and x.attrs == node.attrs else None


@rule(SLICE)
def _part_of_a_concatenation(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    if x.op is not CONCAT or (x.attrs["axis"], 1) != (node.attrs["axis"], node.attrs["step"]):
        return None
    for start, part in zip(offsets(x), x.inputs, strict=True):
        if start == node.attrs["start"] and part.dims == node.dims:
            return part
    return None


@rule(where=lambda op: op.view)
def _view_of_one_number(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    if x.op is not BROADCAST or any(size != 1 for size in unbroadcast(x).dims):
        return None
    return broadcast(reshape(unbroadcast(x), ()), node.dims)


@rule(BROADCAST)
def _broadcast_of_one_number(node: Tensor) -> Tensor | None:
    (x,) = node.inputs
    return broadcast(x.inputs[0], node.dims) if x.op is RESHAPE and not x.inputs[0].dims else None


@rule(e.CHECK)
def _check_that_cannot_fail(node: Tensor) -> Tensor | None:
    return node.inputs[0] if _holds(node.inputs[1], 1) else None


@rule(where=lambda op: _is_arithmetic(op) and op not in (e.ERF, e.POWER))
def _arithmetic_on_constants(node: Tensor) -> Tensor | None:
    if not all(map(is_scalar, node.inputs)):
        return None
    assert node.op.compute is not None
    with np.errstate(all="ignore"):
        value = node.op.compute(*[x.attrs["value"] for x in node.inputs], **node.attrs)
    return scalar(value, node.dtype)


@rule(where=_is_arithmetic)
def _arithmetic_before_broadcast(node: Tensor) -> Tensor | None:
    if any(x.op is not BROADCAST for x in node.inputs):
        return None
    sources = [unbroadcast(x) for x in node.inputs]
    small = broadcast_dims(node.op.name, *[x.dims for x in sources])
    if len(small) == node.ndim and small.count(1) <= node.dims.count(1):
        return None
    return broadcast(node.op(*[broadcast(x, small) for x in sources], **node.attrs), node.dims)


@rule(*_NEUTRAL)
def _neutral_operand(node: Tensor) -> Tensor | None:
    number, places = _NEUTRAL[node.op]
    return next((node.inputs[1 - i] for i in places if _holds(node.inputs[i], number)), None)


@rule(e.ADD)
def _sum_under_one_mask(node: Tensor) -> Tensor | None:
    """`where(c, a, 0) + where(c, b, 0)` is `where(c, a + b, 0)`."""
    if not all(x.op is e.WHERE and _holds(x.inputs[2], 0) for x in node.inputs):
        return None
    (condition, a, zero), (other, b, _) = (x.inputs for x in node.inputs)
    return e.WHERE(condition, e.ADD(a, b), zero) if condition is other else None


@rule(e.WHERE)
def _constant_condition(node: Tensor) -> Tensor | None:
    condition, chosen, other = node.inputs
    if not is_scalar(unbroadcast(condition)):
        return None
    return chosen if _holds(condition, 1) else other


@rule(e.WHERE)
def _same_choice_twice(node: Tensor) -> Tensor | None:
    _, chosen, other = node.inputs
    return chosen if chosen is other else None


@rule(e.WHERE)
def _same_condition_twice(node: Tensor) -> Tensor | None:
    condition, chosen, other = node.inputs
    is_repeated = chosen.op is e.WHERE and chosen.inputs[0] is condition
    return e.WHERE(condition, chosen.inputs[1], other) if is_repeated else None


@rule(e.WHERE)
def _mask_before_concatenation(node: Tensor) -> Tensor | None:
    """Each part is masked by itself, so that it can meet a mask that it has already."""
    condition, chosen, other = node.inputs
    if not (chosen.op is CONCAT and _holds(other, 0) and condition.op is BROADCAST):
        return None
    axis, flags = chosen.attrs["axis"], unbroadcast(condition)
    if flags.ndim != node.ndim or flags.dims[axis] != 1:
        return None
    parts = []
    for part in chosen.inputs:
        dims = resized(node.dims, axis, part.dims[axis])
        parts.append(e.WHERE(broadcast(flags, dims), part, broadcast(unbroadcast(other), dims)))
    return CONCAT(*parts, axis=axis)


@rule(e.WHERE)
def _zeros_in_place_of_zeros(node: Tensor) -> Tensor | None:
    """`where(any(x != 0, axes), x, 0)` is `x`."""
    condition, x, other = node.inputs
    flags = unbroadcast(condition)
    if not (_holds(other, 0) and flags.op is e.LESS and _holds(flags.inputs[0], 0)):
        return None
    source = flags.inputs[1]
    for op in (SUM, e.CAST, e.NOT):
        if source.op is not op:
            return None
        (source,) = source.inputs
    is_test = source.op is e.EQUAL and source.inputs[0] is x and _holds(source.inputs[1], 0)
    return x if is_test else None


VIEWS = (
    _transpose_that_moves_nothing,
    _two_transposes,
    _transpose_before_broadcast,
    _to_the_same_shape,
    _two_of_a_kind,
    _two_flips,
    _part_of_a_concatenation,
    _view_of_one_number,
    _broadcast_of_one_number,
)
RULES = (
    *VIEWS,
    _check_that_cannot_fail,
    _arithmetic_on_constants,
    _arithmetic_before_broadcast,
    _neutral_operand,
    _sum_under_one_mask,
    _constant_condition,
    _same_choice_twice,
    _same_condition_twice,
    _mask_before_concatenation,
    _zeros_in_place_of_zeros,
)
