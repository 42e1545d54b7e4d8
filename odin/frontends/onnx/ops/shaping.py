"""Ops that rearrange, join, cut and pad tensors."""

import itertools
from typing import Any

from odin import backend as K
from odin.frontends.core.folding import known_for_good, known_sizes
from odin.frontends.onnx.ops.table import RULES, chosen, dims_in, expect, integers, rule
from odin.graph import sizes
from odin.graph.ops.coerce import as_axes, as_axis, broadcast_dims
from odin.graph.ops.tiling import extend
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

RULES.update(
    Identity=lambda x: x,
    Concat=lambda *xs, axis: K.concatenate(xs, axis),
    Transpose=lambda x, perm=None: K.transpose(x, perm),
    Unsqueeze=lambda x, axes: K.expand_dims(x, integers(axes, "its axes")),
)


@rule("Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Any:
    dims = known_sizes(shape, "its shape")
    return K.reshape(x, [x.dims[i] if n == 0 and not allowzero else n for i, n in enumerate(dims)])


@rule("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(x, (sizes.product(x.dims[:axis]), sizes.product(x.dims[axis:])))


@rule("Squeeze")
def _squeeze(x: Tensor, axes: Any = None) -> Any:
    named = [] if axes is None else integers(axes, "its axes")
    if named:
        return K.squeeze(x, named)
    message = (
        "a Squeeze without axes would drop a free axis of shape {}. Import the model again, with "
        "`shapes` that fix these sizes"
    )
    free = [size for size in x.dims if not isinstance(size, int)]
    return K.squeeze(require(x, *(Requirement(2, n, False, message, (x.dims,)) for n in free)))


@rule("Expand")
def _expand(x: Tensor, shape: Tensor) -> Any:
    return K.broadcast_to(x, broadcast_dims("Expand", known_sizes(shape, "its shape"), x.dims))


@rule("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Any:
    counts = known_sizes(repeats, "its repeats")
    expect(len(counts) == x.ndim, "it needs one count for each axis")
    return K.tile(x, counts)


def cut_into(x: Tensor, axis: int, lengths: list[Dim]) -> list[Tensor]:
    """The parts of `x` that have these `lengths` on `axis`, which they must fill."""
    total = sum(lengths)
    message = f"parts with a total of {{}} do not fill axis {axis} of shape {{}}"
    x = require(x, Requirement(total, x.dims[axis], True, message, (total, x.dims)))
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, lengths, strict=False)]


@rule("Split")
def _split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> Any:
    axis = as_axis(axis, x.ndim)
    if split is not None:
        lengths = list(dims_in(split, "its lengths"))
    elif num_outputs is None:
        return K.split(x, outputs, axis)
    else:
        expect(num_outputs == outputs, f"it has {outputs} outputs, not {num_outputs}")
        size = sizes.floordiv(x.dims[axis] + outputs - 1, outputs)
        lengths = [*[size] * (outputs - 1), x.dims[axis] - size * (outputs - 1)]
    expect(len(lengths) == outputs, f"it has {outputs} outputs, not {len(lengths)}")
    return cut_into(x, axis, lengths)


@rule("Pad")
def _pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Any:
    """A negative width cuts the axis. Other modes than "constant" copy only from what is left."""
    chosen(dict.fromkeys(("constant", "reflect", "edge", "wrap")), mode, "mode")
    padded = as_axes(None if axes is None else integers(axes, "its axes"), x.ndim)
    widths = dims_in(pads, "its pads")
    expect(len(widths) == 2 * len(padded), "it needs two widths for each axis")
    if isinstance(value, Tensor):
        fill = known_for_good(value)
        value = None if fill is not None and not fill.any() else reshape(value, ())
    value = 0 if value is None else value
    for axis, before, after in zip(padded, widths, widths[len(padded) :], strict=False):
        added = sizes.maximum(before, 0), sizes.maximum(after, 0)
        start, size = sizes.maximum(-before, 0), before + x.dims[axis] + after
        if mode == "constant":
            x = narrow(extend(x, axis, *added, (value, value)), axis, start, size)
        else:
            pairs = [added if other == axis else (0, 0) for other in range(x.ndim)]
            x = K.pad(narrow(x, axis, start, size - sum(added)), pairs, mode)
    return x


@rule("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.dims
    depth = sizes.floordiv(channels, blocksize**2)
    layouts = {
        "DCR": ((blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)),
    }
    parts, order = chosen(layouts, mode, "mode")
    blocks = K.transpose(reshape(x, (batch, *parts, height, width)), order)
    return reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@rule("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, *space = x.dims
    height, width = (sizes.floordiv(size, blocksize) for size in space)
    order = chosen({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    blocks = K.transpose(reshape(x, (batch, channels, height, blocksize, width, blocksize)), order)
    return reshape(blocks, (batch, channels * blocksize**2, height, width))


@rule("Trilu")
def _triangle(x: Tensor, k: Any = 0, *, upper: int = 1) -> Any:
    *_, rows, columns = x.dims
    above = K.arange(columns) - K.arange(rows)[:, None]
    return K.where(above >= k if upper else above <= k, x, K.zeros((), x.dtype))
