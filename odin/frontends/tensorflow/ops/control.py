"""Loops, branches, assertions, and the tensor lists that loops read and write."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray as Array

from odin.frontends.tensorflow.registry import op, table

Body = Callable[..., list[Any]]


def _is_true(x: Array) -> bool:
    """TensorFlow takes an array for true if it is not empty."""
    return x.size > 0 if x.ndim else bool(x)


@op("While", "StatelessWhile")
def while_loop(*state: Any, cond: Body, body: Body) -> list[Any]:
    values = list(state)
    while _is_true(*cond(*values)):
        values = body(*values)
    return values


@op("If", "StatelessIf")
def branch(condition: Array, *inputs: Any, then_branch: Body, else_branch: Body) -> list[Any]:
    return (then_branch if _is_true(condition) else else_branch)(*inputs)


@op("Case", "StatelessCase")
def case(index: Array, *inputs: Any, branches: list[Body]) -> list[Any]:
    return branches[int(index) if 0 <= index < len(branches) else -1](*inputs)


@op("Assert")
def assert_true(condition: Array, *data: Array, summarize: int) -> None:
    if not condition:
        shown = (item.ravel()[: summarize if summarize >= 0 else None].tolist() for item in data)
        raise ValueError(f"assertion failed: {' '.join(map(str, shown))}")


@op("CheckNumerics")
def check_numerics(x: Array, *, message: str) -> Array:
    if not np.isfinite(x).all():
        raise ValueError(f"{message}: found NaN or infinity")
    return x


class TensorList:
    """A list that never seems to change. An item not yet set is None, and reads as zeros.

    So that a write takes constant time, it hands the items on to the new list, and notes how to
    undo itself. Only an old list that is read again has to copy them.
    """

    def __init__(self, items: list[Array | None], declared: Array) -> None:
        self._items = items
        self._undo: tuple[TensorList, int, dict[int, Array | None]] | None = None
        self.declared = declared  # an item's shape, with -1 for an unknown size, or the scalar -1

    @property
    def items(self) -> list[Array | None]:
        if self._undo is not None:
            size, newest, writes = self._undo[1], self, []
            while newest._undo is not None:
                newest, _, overwritten = newest._undo
                writes.append(overwritten)
            items = newest._items.copy()
            for overwritten in reversed(writes):
                for index, item in overwritten.items():
                    items[index] = item
            self._items, self._undo = items[:size], None
        return self._items

    def written(self, writes: Iterable[tuple[int, Array]], size: int) -> "TensorList":
        """The list with these items at these indices, grown to at least `size`."""
        old_size, changes = len(self.items), dict(writes)
        # Notes keep overwritten items alive, and Keras overwrites a list of one at every step.
        is_short = old_size < 32
        new = TensorList(self.items.copy() if is_short else self.items, self.declared)
        new._items += [None] * (size - old_size)
        overwritten = {index: new._items[new.position(index)] for index in changes}
        for index, item in changes.items():
            new._items[index] = item
        self._undo = None if is_short else (new, old_size, overwritten)
        return new

    def item_shape(self, declared: Array) -> list[int]:
        for item in self.items:
            if item is not None:
                return list(item.shape)
        known = [shape for shape in (self.declared, declared) if shape.ndim]
        if not known or (np.max(known, 0) < 0).any():
            raise ValueError("the shape of the list's items is not known")
        return np.max(known, 0).tolist()

    def stack(self, items: Sequence[Array | None], declared: Array) -> Array:
        shape = self.item_shape(declared)
        if not items:
            return np.zeros((0, *shape))
        zeros = np.zeros(shape, bool)  # which widens no other dtype
        return np.stack([zeros if item is None else item for item in items])

    def position(self, index: Any) -> int:
        if not 0 <= index < len(self.items):
            raise IndexError(f"index {index} is out of range for a list of {len(self.items)}")
        return int(index)


@op("TensorListGetItem")
def get_item(tensors: TensorList, index: Array, shape: Array) -> Array:
    item = tensors.items[tensors.position(index.item())]
    return np.zeros(tensors.item_shape(shape)) if item is None else item


@op("TensorListSetItem")
def set_item(
    tensors: TensorList, index: Array, item: Array, *, resize_if_index_out_of_bounds: bool
) -> TensorList:
    size = index.item() + 1 if resize_if_index_out_of_bounds else 0
    return tensors.written([(index.item(), item)], size)


@op("TensorListStack")
def stack(tensors: TensorList, shape: Array, *, num_elements: int) -> Array:
    if num_elements not in (-1, len(tensors.items)):
        raise ValueError(f"the list has {len(tensors.items)} items, not {num_elements}")
    return tensors.stack(tensors.items, shape)


@op("TensorListGather")
def gather(tensors: TensorList, indices: Array, shape: Array) -> Array:
    return tensors.stack(tuple(tensors.items[tensors.position(i)] for i in indices), shape)


@op("TensorListScatterIntoExistingList")
def scatter(tensors: TensorList, x: Array, indices: Array) -> TensorList:
    return tensors.written(
        zip(indices.tolist(), _rows(x), strict=True), indices.max(initial=-1) + 1
    )


def _rows(x: Array) -> list[Any]:
    return [x[index, ...] for index in range(len(x))]


table(
    op,
    {
        "TensorListReserve": lambda shape, size: TensorList([None] * size.item(), shape),
        "TensorListFromTensor": lambda x, shape: TensorList(_rows(x), np.array(x.shape[1:], int)),
        "TensorListLength": lambda tensors: len(tensors.items),
    },
)
