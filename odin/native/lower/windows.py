"""A convolution as one product, on a view of its input that holds each window."""

from odin.graph import sizes
from odin.graph.following import window
from odin.graph.ops.arithmetic import minimum
from odin.graph.ops.tiling import extend
from odin.graph.passes.rewrite import rule
from odin.graph.primitives.convolution import CONV
from odin.graph.primitives.definition import Primitive, resized
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import IOTA, argument, size_tensor
from odin.graph.primitives.movement import narrow, reshape, swap
from odin.graph.primitives.products import DOT
from odin.graph.primitives.scan import Loop, run_loop
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor

_MOST_COPIED, _COPIED_A_STEP = 2**20, 2**15  # elements of windows

# (*rows, *space, in) -> `dims`, which are (*rows, *counts, *size, in).
WINDOWS = Primitive(
    "windows",
    lambda rule, x, *, dims, strides, dilation: (dims, x.dtype),
    view=True,
    over_time=None,
    listed=False,
)


def seen_by(view: Tensor, index: Dims) -> Dims:
    """The index into the input of a `WINDOWS` node that its element `index` comes from."""
    strides, dilation = view.attrs["strides"], view.attrs["dilation"]
    rank = len(strides)
    rows = len(index) - 2 * rank - 1
    axes = zip(index[rows : rows + rank], strides, index[rows + rank : -1], dilation, strict=True)
    return (*index[:rows], *(at * s + cell * d for at, s, cell, d in axes), index[-1])


@rule(CONV)
def by_windows(node: Tensor) -> Tensor | None:
    """Slices would make the code grow with the size of a window."""
    if node.attrs["groups"] != 1:
        return None
    (x, w), attrs = node.inputs, node.attrs
    first = x.ndim - w.ndim + 1
    for axis, sides in enumerate(zip(attrs["before"], attrs["after"], strict=True), first):
        x = extend(x, axis, *sides, (0, 0))
    matrix = reshape(w, (sizes.product(w.dims[:-1]), w.dims[-1]))
    copied = sizes.product(node.dims[:-1]) * matrix.dims[0]
    if isinstance(copied, int) and copied > _MOST_COPIED and None not in x.shape:
        return _by_slabs(node, x, matrix, first, copied)
    return _product(node, x, matrix, node.dims[:-1])


def _product(conv: Tensor, x: Tensor, matrix: Tensor, places: Dims) -> Tensor:
    """The outputs of `conv` at so many `places` of a padded `x`."""
    spacing = {key: tuple(conv.attrs[key]) for key in ("strides", "dilation")}
    windows = WINDOWS(x, dims=places + conv.inputs[1].dims[:-1], **spacing)
    return DOT(reshape(windows, (*places, matrix.dims[0])), matrix)


def _by_slabs(conv: Tensor, x: Tensor, matrix: Tensor, axis: int, copied: int) -> Tensor:
    """A loop over slabs of the first spatial `axis`, so that few windows are in memory at once."""
    count, slid = conv.shape[axis], window(conv, axis)
    assert count is not None and slid is not None
    each = max(1, count * _COPIED_A_STEP // copied)
    steps = -(-count // each)
    starts = IOTA(size=steps) * (each * slid.step)
    given = [swap(x, 0, axis), IOTA(size=(each - 1) * slid.step + slid.reach), matrix]

    start = argument((), "int64")
    table, offsets, weights = invariants = tuple(argument(y.dims, y.dtype) for y in given)
    positions = minimum(start + offsets, size_tensor(table.dims[0] - 1))  # the last may be short
    slab = swap(GATHER(table, positions, batch=0), 0, axis)
    part = _product(conv, slab, weights, resized(conv.dims[:-1], axis, each))
    loop = Loop((), (start,), invariants, (), (swap(part, 0, axis),), name="conv")

    (parts,) = run_loop(loop, [starts, *given], steps).stacks
    whole = reshape(parts, (steps * each, *parts.dims[2:]))
    return swap(narrow(whole, 0, 0, count), 0, axis)
