"""Ops that move blocks of an image into its batch axis or its channels, and back."""

import math
from typing import Any, Literal

from odin import backend as K
from odin.frontends.tensorflow.ops.operands import dims_of, library, numbers_in, sizes_in
from odin.frontends.tensorflow.registry import op_and_rule
from odin.graph import sizes
from odin.graph.primitives.convolution import CONV, is_padded
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.primitives.movement import RESHAPE
from odin.graph.tensor import Tensor

_SPREAD = "spread"  # tags the result of a SpaceToBatchND, with its image, block and paddings


def _rearranged(x: Any, parts: list[Any], order: list[int], dims: list[Any]) -> Any:
    """`x` with its axes cut into `parts`, which are put in `order` and joined into `dims`."""
    xp = library(x)
    return xp.reshape(xp.transpose(xp.reshape(x, parts), order), dims)


@op_and_rule("SpaceToBatchND")
def space_to_batch(image: Any, block: Any, paddings: Any) -> Any:
    block, paddings = numbers_in(block), sizes_in(paddings)
    rank, others = len(block), image.ndim - len(block) - 1
    x = library(image).pad(image, [(0, 0), *paddings, *[(0, 0)] * others])
    batch, *lengths = dims_of(x)
    counts = [length // n for length, n in zip(lengths, block, strict=False)]
    parts = [batch, *(n for pair in zip(counts, block, strict=True) for n in pair), *lengths[rank:]]
    end = 2 * rank + 1
    order = [*range(2, end, 2), 0, *range(1, end, 2), *range(end, end + others)]
    y = _rearranged(x, parts, order, [batch * math.prod(block), *counts, *lengths[rank:]])
    if isinstance(y, Tensor):
        y = IDENTITY(y)
        y.tags[_SPREAD] = image, block, paddings
    return y


@op_and_rule("BatchToSpaceND")
def batch_to_space(x: Any, block: Any, crops: Any) -> Any:
    block, crops = numbers_in(block), sizes_in(crops)
    if isinstance(x, Tensor) and (y := _as_dilated(x, block, crops)) is not None:
        return y
    rank, (rows, *counts) = len(block), dims_of(x)
    batch = rows // math.prod(block)
    lengths = [count * n for count, n in zip(counts, block, strict=False)]
    pairs = [axis for i in range(rank) for axis in (rank + 1 + i, i)]
    order = [rank, *pairs, *range(2 * rank + 1, rank + x.ndim)]
    y = _rearranged(x, [*block, batch, *counts], order, [batch, *lengths, *counts[rank:]])
    kept = (slice(start, n - end) for n, (start, end) in zip(lengths, crops, strict=True))
    return y[:, *kept]


def _under_reshapes(x: Tensor) -> Tensor:
    while x.op in (RESHAPE, IDENTITY) and _SPREAD not in x.tags:
        (x,) = x.inputs
    return x


def _as_dilated(y: Tensor, block: list[int], crops: list[Any]) -> Tensor | None:
    """The dilated convolution that TensorFlow spells as a plain one between these two ops.

    In that spelling time is mixed into the batch, so it could not stream. A convolution along one
    axis has a further one of size 1 there.
    """
    conv = _under_reshapes(y)
    if conv.op is not CONV or is_padded(conv):
        return None
    x, filters = conv.inputs
    spread, added = _under_reshapes(x), conv.ndim - y.ndim
    if _SPREAD not in spread.tags or {*conv.attrs["strides"], *conv.attrs["dilation"]} != {1}:
        return None
    image, own_block, paddings = spread.tags[_SPREAD]
    for inner, outer in ((x, spread), (conv, y)):
        if inner.dims != (outer.dims[0], *[1] * added, *outer.dims[1:]):
            return None
    if own_block != block or len(block) != y.ndim - 2:
        return None
    widths = [(a - c, b - d) for (a, b), (c, d) in zip(paddings, crops, strict=True)]
    if not all(sizes.is_nonnegative(width) for pair in widths for width in pair):
        return None
    image = K.cast(K.pad(image, [(0, 0), *widths, (0, 0)]), x.dtype)
    filters = K.reshape(filters, filters.dims[added:])
    dilated: Tensor = K.conv(image, filters, dilation=block, groups=conv.attrs["groups"])
    return dilated


@op_and_rule("SpaceToDepth")
def space_to_depth(x: Any, *, block_size: int, data_format: Literal["NHWC", "NCHW"]) -> Any:
    n = block_size
    batch, height, width, depth = (dims_of(x)[data_format.index(axis)] for axis in "NHWC")
    height, width = height // n, width // n
    if data_format == "NHWC":
        parts, dims = [batch, height, n, width, n, depth], [batch, height, width, n * n * depth]
        return _rearranged(x, parts, [0, 1, 3, 2, 4, 5], dims)
    parts, dims = [batch, depth, height, n, width, n], [batch, n * n * depth, height, width]
    return _rearranged(x, parts, [0, 3, 5, 1, 2, 4], dims)


@op_and_rule("DepthToSpace")
def depth_to_space(x: Any, *, block_size: int, data_format: Literal["NHWC", "NCHW"]) -> Any:
    n = block_size
    batch, height, width, depth = (dims_of(x)[data_format.index(axis)] for axis in "NHWC")
    depth = depth // (n * n)
    if data_format == "NHWC":
        parts, dims = [batch, height, width, n, n, depth], [batch, height * n, width * n, depth]
        return _rearranged(x, parts, [0, 1, 3, 2, 4, 5], dims)
    parts, dims = [batch, n, n, depth, height, width], [batch, depth, height * n, width * n]
    return _rearranged(x, parts, [0, 3, 4, 1, 5, 2], dims)
