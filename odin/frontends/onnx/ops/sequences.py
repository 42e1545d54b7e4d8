"""Ops on what ONNX calls sequences: lists of tensors."""

from typing import Any

from odin import backend as K
from odin.frontends.core.folding import known, known_sizes
from odin.frontends.core.lists import TensorList
from odin.frontends.core.loops import take
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.shaping import cut_into
from odin.frontends.onnx.ops.table import RULES, expect, rule
from odin.graph import sizes
from odin.graph.ops.coerce import as_axis
from odin.graph.ops.gathering import place
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

Stacks = tuple[Tensor, ...]
RULES.update(
    SequenceEmpty=lambda dtype=None: TensorList(),
    SequenceConstruct=lambda *xs: TensorList(tuple(K.expand_dims(x, 0) for x in xs)),
    SequenceLength=lambda items: size_tensor(items.length()),
)


def _parted(items: TensorList, position: Dim) -> tuple[Stacks, Stacks]:
    """The stacks of the elements before `position`, and those of the others."""
    if isinstance(position, int) and position < 0:
        position = position + items.length()
    stacks = items.runs()
    for i, stack in enumerate(stacks):
        rest = stack.dims[0] - position
        if (isinstance(rest, int) and rest > 0) or (i == len(stacks) - 1 and rest != 0):
            head = (narrow(stack, 0, 0, position),) if position != 0 else ()
            return (*stacks[:i], *head), (narrow(stack, 0, position, rest), *stacks[i + 1 :])
        refuse_unless(sizes.is_nonnegative(-rest), "its position depends on the length of a loop")
        position = -rest
    expect(position == 0, "its position is out of range")
    return stacks, ()


@rule("SequenceInsert")
def _insert(items: TensorList, x: Tensor, position: Tensor | None = None) -> TensorList:
    if position is None:
        return items.appended(x)
    head, tail = _parted(items, *known_sizes(position, "its position"))
    return TensorList((*head, K.expand_dims(x, 0), *tail))


@rule("SequenceErase")
def _erase(items: TensorList, position: Tensor | None = None) -> TensorList:
    (index,) = (-1,) if position is None else known_sizes(position, "its position")
    head, (first, *tail) = _parted(items, index)
    rest = [narrow(first, 0, 1, first.dims[0] - 1)] if first.dims[0] != 1 else []
    return TensorList((*head, *rest, *tail))


@rule("SequenceAt")
def _element(items: TensorList, position: Tensor) -> Tensor:
    if len({stack.dims[1:] for stack in items.runs()}) > 1 or (
        known(position) is not None and isinstance(items.length(), int)
    ):
        _, (first, *_) = _parted(items, *known_sizes(position, "its position"))
        return first[0]
    return take(items.stacked(), reshape(position, ()), 0)


@rule("ConcatFromSequence")
def _join(items: TensorList, *, axis: int, new_axis: int = 0) -> Tensor:
    if new_axis:
        stack = items.stacked()
        return place(stack, 1, as_axis(axis, stack.ndim))
    refuse_unless(items.runs(), "the list is empty, so its elements have no shape")
    return items.concatenated(as_axis(axis, items.stacks[0].ndim - 1))


@rule("SplitToSequence")
def _split(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    axis = as_axis(axis, x.ndim)
    lengths = (1,) if split is None else known_sizes(split, "its lengths")
    if split is not None and split.ndim:
        return TensorList(tuple(K.expand_dims(y, 0) for y in cut_into(x, axis, list(lengths))))
    (size,) = lengths
    if size == 1 and not keepdims:
        return TensorList((K.transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)]),))
    expect(not isinstance(size, int) or size > 0, f"its parts have size {size}")
    count = sizes.floordiv(x.dims[axis], size)
    rest = x.dims[axis] - count * size
    refuse_unless(isinstance(rest, int), "the size of its last part must follow from fixed sizes")
    whole, last = cut_into(x, axis, [count * size, rest])
    parts = reshape(whole, (*x.dims[:axis], count, size, *x.dims[axis + 1 :]))
    items = TensorList((K.transpose(parts, [axis, *range(axis), *range(axis + 1, parts.ndim)]),))
    return items.appended(last) if rest else items
