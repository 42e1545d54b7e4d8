"""`x[key]`, with NumPy's rules."""

from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.ops.coerce import as_size, as_tensor, broadcast_operand, known_value, size_of
from odin.graph.ops.gathering import as_indices, flat_indices, place
from odin.graph.ops.slicing import cut, pick
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import IOTA
from odin.graph.primitives.movement import reshape, transpose
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Size
from odin.graph.tensor import Tensor


def getitem(x: Tensor, key: Any) -> Tensor:
    """Index with integers, slices, None, Ellipsis, integer arrays or tensors, and fixed masks."""
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    # In NumPy, integers count among the index arrays, and anything between two of those (even an
    # empty Ellipsis) sends their axes to the front.
    advanced = [i for i, item in enumerate(items) if isinstance(item, Tensor | Size | int)]
    adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)
    x, items = _one_item_per_axis(x, items)
    for axis, item in enumerate(item for item in items if item is not None):
        if isinstance(item, Size | int):
            x = pick(x, axis, item)
    dims: list[Dim] = []
    arrays: dict[int, Tensor] = {}
    axis = 0
    for item in items:
        if isinstance(item, slice):
            x = cut(x, axis, item)
        elif isinstance(item, Tensor):
            arrays[len(dims)] = item
        if not isinstance(item, Size | int):
            dims.append(1 if item is None else x.dims[axis])
        axis += item is not None
    x = reshape(x, tuple(dims))
    return _index_with_arrays(x, arrays, min(arrays) if adjacent else 0) if arrays else x


def _as_item(item: Any) -> Any:
    """An entry of a key as None, Ellipsis, a slice, a size or a tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice | Size):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return as_size(item)
    if not isinstance(item, Tensor | np.ndarray | list | tuple | range):
        raise TypeError(
            f"cannot index a tensor with {item!r}: use integers, slices, None, ... "
            "and integer arrays or tensors"
        )
    tensor = as_tensor(item, "int64" if isinstance(item, list) and not item else None)
    if tensor.dtype == "bool" and (known_value(tensor) is None or not tensor.ndim):
        raise TypeError(
            "cannot index with a boolean tensor, since the shape of the result would depend on "
            "its values. Select with K.where(mask, x, 0) instead."
        )
    size = size_of(tensor, placeholders=False)
    return tensor if size is None else size


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == "bool"


def _one_item_per_axis(x: Tensor, items: list[Any]) -> tuple[Tensor, list[Any]]:
    """Spell out the Ellipsis, and turn each mask into the positions that it selects."""
    ellipses = sum(item is Ellipsis for item in items)
    used = sum(item.ndim if _is_mask(item) else item is not None for item in items) - ellipses
    if ellipses > 1:
        raise IndexError("an index may hold only one ellipsis (...)")
    if used > x.ndim:
        raise IndexError(f"too many indices: {used} for a tensor of shape {x.shape}")
    spelled: list[Any] = []
    for item in items if ellipses else [*items, Ellipsis]:
        if item is Ellipsis:
            spelled += [slice(None)] * (x.ndim - used)
        elif _is_mask(item):
            covered = x.dims[sum(done is not None for done in spelled) :][: item.ndim]
            message = "a mask of shape {} cannot index axes of sizes {}"
            for pair in zip(item.dims, covered, strict=True):
                x = require(x, Requirement(*pair, True, message, (item.dims, covered), True))
            spelled += map(as_tensor, np.nonzero(item.attrs["value"]))
        else:
            spelled.append(item)
    return x, spelled


def _index_with_arrays(x: Tensor, arrays: dict[int, Tensor], start: int) -> Tensor:
    """Index the axes in `arrays` together, and put the axes of the indices at `start`."""
    x = transpose(x, [*arrays, *(axis for axis in range(x.ndim) if axis not in arrays)])
    indices, count = list(arrays.values()), len(arrays)
    rows = indices[0]
    if count == 2 and rows.op is IOTA and rows.dims == x.dims[:1] != (1,) and indices[1].ndim == 1:
        # x[arange(batch), i] reads each row on its own, which loops need to see.
        columns = broadcast_operand(
            "indexing", as_indices("indexing", indices[1], x.dims[1]), rows.dims
        )
        return place(GATHER(x, columns, batch=1), 1, start)
    flat = flat_indices("indexing", indices, x.dims[:count])
    table = reshape(x, (sizes.product(x.dims[:count]), *x.dims[count:]))
    return place(GATHER(table, flat, batch=0), flat.ndim, start)
