"""Spell in pads, slices and reshapes the other ways to frame a sequence, and to overlap frames."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from odin.graph import sizes, walk
from odin.graph.dtypes import INTEGERS
from odin.graph.following import window
from odin.graph.ops.arranging import concatenate, expand_dims
from odin.graph.ops.coerce import stacked
from odin.graph.ops.fourier import ZEROS, hops_in
from odin.graph.ops.gathering import gather
from odin.graph.ops.tiling import extend
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.convolution import CONV, CONV_INPUT
from odin.graph.primitives.definition import resized
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD, unchecked
from odin.graph.primitives.leaves import CONSTANT, IOTA
from odin.graph.primitives.movement import (
    BROADCAST,
    PAD,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    broadcast,
    narrow,
    reshape,
    swap,
    transpose,
)
from odin.graph.sizes import Dim
from odin.graph.streaming.timing import Timings
from odin.graph.tensor import Tensor, next_serial


def respelled(node: Tensor, inputs: Sequence[Tensor], timings: Timings) -> Tensor | None:
    """The value of `node` on `inputs` in those simpler primitives, if it has such a form."""
    if node.op is CONV_INPUT and timings.vary(node.attrs["dims"]):
        return _spread(walk.remake(node, inputs), timings)
    if node.op not in (GATHER, SCATTER_ADD) or node.attrs["batch"]:
        return None
    table = node.inputs[0] if node.op is GATHER else node
    indices = unchecked(node.inputs[1])
    while indices.op is e.IDENTITY or (indices.op is RESHAPE and indices.ndim == 1):
        (indices,) = indices.inputs  # the frames may have been laid end to end
    axes = timings.axes(indices)
    if len(axes) != 1 or not timings.vary(table.dims[:1]):
        return None
    (axis,) = axes
    if (found := _progression(indices, timings)) is None or found.hop < 1:
        return None
    if not found.offsets.size or found.offsets.min() < 0:
        return None
    dims = (indices.dims[axis], *indices.dims[:axis], *indices.dims[axis + 1 :])
    order = [axis, *(a for a in range(indices.ndim + table.ndim - 1) if a != axis)]
    offsets = found.offsets.ravel().tolist()
    if node.op is GATHER:
        frames = reshape(_framed(inputs[0], dims[0], found.hop, offsets), dims + table.dims[1:])
        return reshape(transpose(frames, np.argsort(order).tolist()), node.dims)
    if offsets != list(range(offsets[0], offsets[0] + len(offsets))):
        return None
    frames = transpose(reshape(inputs[0], indices.dims + table.dims[1:]), order)
    frames = reshape(frames, (dims[0], len(offsets), *table.dims[1:]))
    added = _overlapped(frames, 0, found.hop, 1, table.dims[0] - offsets[0])
    return extend(added, 0, offsets[0], 0, ZEROS)


class _Progression(NamedTuple):
    """Integers that are `offsets` at step 0, and grow by `hop`. Time has size 1 in `offsets`."""

    hop: int
    offsets: np.ndarray


def _progression(x: Tensor, timings: Timings) -> _Progression | None:
    """`x` as such, if it is made from `arange` by sums and by products with numbers."""
    known: dict[Tensor, _Progression] = {}
    for node in walk.toposort([x]):
        if (found := _combined(node, [known[y] for y in node.inputs], timings)) is None:
            return None
        known[node] = found
    return known[x]


def _combined(x: Tensor, parts: list[_Progression], timings: Timings) -> _Progression | None:
    shape: list[Any] = [1 if timings.vary([size]) else size for size in x.dims]
    if not all(isinstance(size, int) for size in shape) or len(timings.axes(x)) > 1:
        return None
    if x.op is IOTA:
        return _Progression(len(timings.axes(x)), np.arange(shape[0]))
    if x.op is CONSTANT:
        return _Progression(0, x.attrs["value"])
    if x.dtype not in INTEGERS or not parts:
        return None
    a, b = parts[0], parts[-1]
    if x.op in (e.IDENTITY, e.STOP_GRADIENT, e.CAST) and a.offsets.dtype.kind == "i":
        return a
    if x.op is TRANSPOSE:
        return a._replace(offsets=a.offsets.transpose(x.attrs["order"]))
    if x.op is BROADCAST:
        return a._replace(offsets=np.broadcast_to(a.offsets, shape))
    if x.op is RESHAPE and [n for n in x.dims if n != 1] == [n for n in x.inputs[0].dims if n != 1]:
        return a._replace(offsets=a.offsets.reshape(shape))
    if x.op is e.ADD:
        return _Progression(a.hop + b.hop, a.offsets + b.offsets)
    if x.op is e.SUBTRACT:
        return _Progression(a.hop - b.hop, a.offsets - b.offsets)
    if x.op is e.MULTIPLY:
        for factor, other in (a, b), (b, a):
            if not factor.hop and len(numbers := np.unique(factor.offsets)) == 1:
                return _Progression(other.hop * numbers.item(), other.offsets * numbers.item())
    return None


def _framed(x: Tensor, count: Dim, hop: int, offsets: list[int]) -> Tensor:
    """`(count, len(offsets), ...)`, where frame `t` has `x[t * hop + offsets]`."""
    hops = hops_in(max(offsets) - min(offsets) + 1, hop)
    if len(offsets) <= hops:
        return stacked([narrow(x, 0, start, count, hop) for start in offsets], 1)
    # Whole hops, which end where a frame does, so that nothing later is read.
    start = max(offsets) + 1 - hops * hop
    x = narrow(extend(x, 0, max(-start, 0), 0, ZEROS), 0, max(start, 0), (count + hops - 1) * hop)
    x = reshape(x, (count + hops - 1, hop, *x.dims[1:]))
    frames: Tensor = concatenate([narrow(x, 0, i, count) for i in range(hops)], 1)
    if offsets == list(range(offsets[0], offsets[0] + len(offsets))):
        return narrow(frames, 1, offsets[0] - start, len(offsets))
    return gather(frames, CONSTANT(value=np.array(offsets, "int64") - start), 1)


def _overlapped(frames: Tensor, axis: int, hop: int, gap: int, length: Dim) -> Tensor:
    """The first `length` sums, with `frames[t, k]` at `t * hop + k * gap`. `t` is on `axis`."""
    count, size = frames.dims[axis : axis + 2]
    assert isinstance(size, int)
    if hop > 1 and gap > 1:
        size = (size - 1) * gap + 1
        frames, gap = PAD(frames, axis=axis + 1, start=0, step=gap, size=size), 1
    frames = extend(frames, axis + 1, 0, -size % hop, ZEROS)
    pieces = [narrow(frames, axis + 1, start, hop) for start in range(0, size, hop)]
    tail, excess = (len(pieces) - 1) * gap, length - count * hop
    if isinstance(excess, int):
        tail = min(tail, max(hops_in(excess, hop), 0))
    pieces = [extend(piece, axis, 0, tail, ZEROS) for piece in pieces]

    def with_later(later: Tensor, piece: Tensor) -> Tensor:
        return narrow(extend(later, axis, gap, 0, ZEROS), axis, 0, count + tail) + piece

    total, made = functools.reduce(with_later, reversed(pieces)), (count + tail) * hop
    total = reshape(total, (*frames.dims[:axis], made, *frames.dims[axis + 2 :]))
    return narrow(extend(total, axis, 0, sizes.maximum(length - made, 0), ZEROS), axis, 0, length)


def _spread(node: Tensor, timings: Timings) -> Tensor | None:
    """A transposed convolution along time: each step makes a frame, and the frames overlap."""
    (filters, x), attrs = node.inputs, node.attrs
    first, groups = node.ndim - 1 - len(attrs["dims"]), attrs["groups"]
    axis, *more = timings.axes(node)
    i = axis - first
    if more or timings.vary([attrs["before"][i]]):
        return None
    # Time becomes an axis of rows, and the cells of the filters along it become channels.
    alone = {"strides": 1, "dilation": 1, "before": 0, "after": 0, "dims": 1}
    own = {key: resized(attrs[key], i, value) for key, value in alone.items()}
    *size, made, given = filters.dims
    filters = swap(expand_dims(filters, -3), i, -3)
    filters = reshape(filters, (*resized(tuple(size), i, 1), size[i] * made, given))
    y = CONV_INPUT(filters, swap(expand_dims(x, first), first, axis + 1), groups=groups, **own)
    y = swap(reshape(y, (*y.dims[:-1], groups, 1, size[i], made)), -2, axis + 1)
    frames = reshape(y, (*y.dims[:-4], groups * made))
    others = [a for a in range(frames.ndim) if a != first]
    frames = transpose(frames, [*others[:axis], first, *others[axis:]])
    start, length = attrs["before"][i], node.dims[axis]
    added = _overlapped(frames, axis, attrs["strides"][i], attrs["dilation"][i], start + length)
    return narrow(added, axis, start, length)


def without_unused_tails(outputs: Sequence[Tensor], timings: Timings) -> list[Tensor]:
    """`outputs`, in which a convolution's last steps are not computed only to be cut off.

    That is how PyTorch's users make one causal. A chunk would pay for all of that padding.
    """
    readers = walk.consumers(walk.toposort(outputs))
    shared = {x for x, nodes in readers.items() if len(nodes) > 1}.union(outputs)
    known: dict[Tensor, Tensor] = {}

    def shorter(node: Tensor, axis: int, cut: Dim) -> Tensor | None:
        """`node` without the last `cut` elements, if they come from padding."""
        size, attrs = node.dims[axis] - cut, node.attrs
        if node.op is BROADCAST and not timings.vary(node.inputs[0].dims):
            return broadcast(known[node.inputs[0]], resized(node.dims, axis, size))
        if node in shared or not node.inputs:
            return None
        inputs = [known[x] for x in node.inputs]
        slid = window(node, axis)
        if slid and node.op is PAD and sizes.is_nonnegative(slid.after - cut):
            return PAD(*inputs, **attrs | {"size": size})
        i = axis + 1 + len(attrs.get("dims", ())) - node.ndim
        if node.op is CONV_INPUT and 0 <= i < len(attrs["dims"]):
            after = resized(attrs["after"], i, attrs["after"][i] + cut)
            return CONV_INPUT(
                *inputs, **attrs | {"after": after, "dims": resized(attrs["dims"], i, size)}
            )
        if slid and node.op is CONV and slid.step == 1:
            attrs = attrs | {"dims": resized(attrs["dims"], i, size)}
            if sizes.is_nonnegative(slid.after - cut):
                return CONV(
                    *inputs, **attrs | {"after": resized(attrs["after"], i, slid.after - cut)}
                )
            x = shorter(node.inputs[0], axis, cut) if slid.after == 0 else None
            return None if x is None else CONV(x, inputs[1], **attrs)
        if node.op is not TRANSPOSE and (not node.op.elementwise or node.op is e.CHECK):
            return None
        inner = attrs["order"][axis] if node.op is TRANSPOSE else axis
        parts = [y for x in node.inputs if (y := shorter(x, inner, cut)) is not None]
        return walk.remake(node, parts) if len(parts) == len(inputs) else None

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is SLICE and (node.attrs["start"], node.attrs["step"]) == (0, 1):
            axis, (x,) = node.attrs["axis"], node.inputs
            cut = x.dims[axis] - node.dims[axis]
            cuts_time = isinstance(cut, int) and timings.vary([x.dims[axis]])
            if cuts_time and (y := shorter(x, axis, cut)) is not None:
                return y
        return walk.remake(node, inputs)

    return walk.transform(outputs, keeping_labels(visit), known)


Visit = Callable[[Tensor, list[Tensor]], Tensor]


def keeping_labels(visit: Visit) -> Visit:
    """`visit`, whose new nodes get the labels and the age that tell which layer made them."""

    def labelling(node: Tensor, inputs: list[Tensor]) -> Tensor:
        first = next_serial()
        new = visit(node, inputs)
        if new.serial > first:
            new.name, new.roles, new.tags = node.name, node.roles, node.tags
        made = [new]
        while made:
            if (x := made.pop()).serial > first:
                x.serial = node.serial
                made += x.inputs
        return new

    return labelling
