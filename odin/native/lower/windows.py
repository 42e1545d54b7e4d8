"""A convolution as one product, on a view of its input that holds each window."""

from odin.graph import sizes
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
    spacing = {key: tuple(attrs[key]) for key in ("strides", "dilation")}
    matrix = reshape(w, (sizes.product(w.dims[:-1]), w.dims[-1]))

    def product(x: Tensor, matrix: Tensor, places: Dims) -> Tensor:
        windows = WINDOWS(x, dims=places + w.dims[:-1], **spacing)
        return DOT(reshape(windows, (*places, matrix.dims[0])), matrix)

    places = node.dims[:-1]
    copied, count = sizes.product(places) * matrix.dims[0], places[first]
    is_fixed = isinstance(copied, int) and isinstance(count, int) and None not in x.shape
    if not is_fixed or copied <= _MOST_COPIED:
        return product(x, matrix, places)

    # A loop over slabs of the first spatial axis, so that only a few windows are copied at once.
    each = max(1, count * _COPIED_A_STEP // copied)
    steps, stride = -(-count // each), spacing["strides"][0]
    span = (each - 1) * stride + (w.dims[0] - 1) * spacing["dilation"][0] + 1
    x = swap(x, 0, first)
    starts, offsets = IOTA(size=steps) * (each * stride), IOTA(size=span)
    start = argument((), "int64")
    table, inner_offsets, inner_matrix = (argument(y.dims, y.dtype) for y in (x, offsets, matrix))
    slab = GATHER(table, minimum(start + inner_offsets, size_tensor(x.dims[0] - 1)), batch=0)
    part = product(swap(slab, 0, first), inner_matrix, resized(places, first, each))
    loop = Loop((), (start,), (table, inner_offsets, inner_matrix), (), (swap(part, 0, first),))
    (parts,) = run_loop(loop, [starts, x, offsets, matrix], steps).stacks
    whole = reshape(parts, (steps * each, *parts.dims[2:]))
    return swap(narrow(whole, 0, 0, count), 0, first)
