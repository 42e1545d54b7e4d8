"""Python's slices and integer indices along one axis, on sizes that may be free."""

import itertools
from typing import Any

from odin.graph import sizes
from odin.graph.ops.arranging import flip
from odin.graph.ops.coerce import as_axis, as_size, as_tensor, is_several, op
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.movement import narrow
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def _from_start(position: Dim, length: Dim) -> Dim:
    """`position`, plus `length` if it is negative."""
    if sizes.is_nonnegative(position):
        return position
    is_negative = sizes.minimum(sizes.maximum(-position, 0), 1)
    return position + is_negative * length


def pick(x: Tensor, axis: int, index: Dim) -> Tensor:
    """Element `index` of an axis, which stays, with size 1. Out of range, it raises IndexError."""
    length = x.dims[axis]
    message = f"index {{}} is out of range for axis {axis} of shape {{}}"
    bounds = [
        Requirement(needed, length, False, message, (index, x.dims), is_index=True)
        for needed in (index + 1, -index)
    ]
    return narrow(require(x, *bounds), axis, _from_start(index, length), 1)


def cut(x: Tensor, axis: int, window: slice) -> Tensor:
    """`window` of an axis, clamped to it as in NumPy.

    On a free axis `:1` and `-1:` need an element, so that their size is known to be 1.
    """
    length = x.dims[axis]
    start, stop, step = (
        None if bound is None else as_size(bound)
        for bound in (window.start, window.stop, window.step)
    )
    step = 1 if step is None else step
    if not isinstance(step, int) or step == 0:
        raise ValueError(f"a slice needs a fixed step other than 0, got {window.step!r}")
    if x.shape[axis] is None and (start or 0, stop, step) in ((0, 1, 1), (-1, None, 1)):
        return pick(x, axis, start or 0)

    def position(bound: Dim) -> Dim:
        """Where `bound` lies, counted in the direction of travel."""
        forward = _from_start(bound, length)
        return forward if step > 0 else length - 1 - forward

    first = 0 if start is None else sizes.maximum(position(start), 0)
    end = length if stop is None else sizes.minimum(position(stop), length)
    count = steps_within(sizes.maximum(end - first, 0), abs(step))
    source = x if step > 0 else flip(x, axis)
    return narrow(source, axis, sizes.minimum(first, length), count, abs(step))


def steps_within(length: Dim, step: int) -> Dim:
    """How many of the positions 0, `step`, `2 * step`... lie before `length`."""
    return sizes.floordiv(length + (step - 1), step)


@op
def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cut `x` along `axis`: into that many equal parts, or at each of a list of positions."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim, "split")
    if is_several(indices_or_sections):
        edges = itertools.pairwise([None, *indices_or_sections, None])
        return [cut(x, axis, slice(start, stop)) for start, stop in edges]
    count = as_size(indices_or_sections)
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"split needs a fixed number of parts, 1 or more; got {count}")
    size = sizes.floordiv(x.dims[axis], count)
    message = f"split: axis {axis} of shape {{}} does not divide into {count} equal parts"
    x = require(x, Requirement(size * count, x.dims[axis], True, message, (x.dims,)))
    return [narrow(x, axis, part * size, size) for part in range(count)]
