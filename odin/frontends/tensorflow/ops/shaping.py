"""Ops that create arrays, or move their elements without looking at them."""

import itertools
import math
from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array

from odin import backend as K
from odin.frontends.core.folding import from_sizes, known, shape_of
from odin.frontends.core.loops import take
from odin.frontends.core.report import refuse_unless
from odin.frontends.tensorflow.ops.operands import (
    MOST_PARTS,
    dims_of,
    if_equal,
    if_valid,
    library,
    number_in,
    numbers_in,
    sizes_in,
)
from odin.frontends.tensorflow.registry import op, op_and_rule, rule, table
from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_axis
from odin.graph.primitives.elementwise import require
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


@op("Const")
def const(*, value: Array) -> Array:
    return value


@op_and_rule("IdentityN")
def identities(*operands: Any, custom_gradient: bool = False) -> Any:
    """`tf.custom_gradient` hangs a gradient on this op. It is Python, so no graph holds it."""
    return operands


@op_and_rule("PlaceholderWithDefault", "EnsureShape")
def ensure_shape(x: Any, *, shape: list[int | None] | None) -> Any:
    if shape is None:
        return x
    message = f"the shape must be {shape}"
    x = if_equal(x, x.ndim, len(shape), message)
    dims = [have if want is None else want for have, want in zip(dims_of(x), shape, strict=True)]
    for have, want in zip(dims_of(x), dims, strict=True):
        x = if_equal(x, have, want, message)
    return library(x).reshape(x, dims)


def _range_length(start: Any, limit: Any, delta: Any) -> int:
    if delta == 0 or (start > limit if delta > 0 else start < limit):
        raise ValueError(f"steps of {delta} do not lead from {start} to {limit}")
    return math.ceil(abs((limit - start) / delta))


@op("Range")
def arange(start: Array, limit: Array, delta: Array) -> Array:
    count = _range_length(start, limit, delta)
    if start.dtype.kind != "f":
        return np.arange(start.item(), limit.item(), delta.item())
    return start + np.arange(count, dtype=start.dtype) * delta


@rule("Range")
def range_rule(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    values = [known(x) for x in (start, limit, delta)]
    if start.dtype in FLOATS and all(x is not None and x.dtype != object for x in values):
        return start + K.arange(_range_length(*values), dtype=start.dtype) * delta
    step = number_in(delta)
    first, last = sizes_in(start), sizes_in(limit)
    terms = [step, *sizes.terms_of(first).values(), *sizes.terms_of(last).values()]
    refuse_unless(all(n == int(n) for n in terms), "its length must follow from whole sizes")
    first, last = (sizes_in(K.cast(x, "int64")) for x in (start, limit))
    span = last - first if step > 0 else first - last
    leads = Requirement(0, span, False, f"steps of {step} do not lead to the end of a range")
    return require(K.arange(first, last, int(step)), leads)


@rule("LinSpace")
def linspace(start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    steps, last = K.arange(sizes_in(count)), K.maximum(count - 1, 1)
    return K.where(K.equal(steps, last), stop, start + steps * ((stop - start) / last))


@op_and_rule("Squeeze")
def squeeze(x: Any, *, squeeze_dims: list[int]) -> Any:
    refuse_unless(squeeze_dims or None not in x.shape, "a free axis may or may not have size 1")
    return library(x).squeeze(x, tuple(squeeze_dims) or None)


@op_and_rule("Pack")
def pack(*parts: Any, axis: int) -> Any:
    return library(parts[0]).stack(parts, axis)


def _cut(x: Any, axis: int, start: Dim, count: Dim) -> Any:
    """`count` entries of `axis`, from `start`, all of which must be there."""
    if isinstance(x, Tensor):
        return narrow(x, axis, start, count)
    if not 0 <= start <= start + count <= x.shape[axis]:  # type: ignore[operator]
        raise ValueError(f"a slice of size {count} from {start} is out of range")
    return x[(slice(None),) * axis + (slice(start, start + count),)]


def _split(x: Any, axis: int, counts: list[Dim]) -> list[Any]:
    x = if_equal(x, sum(counts), dims_of(x)[axis], "the parts add up to {}, and not to {}")
    starts = itertools.accumulate(counts, initial=0)
    return [_cut(x, axis, start, count) for start, count in zip(starts, counts, strict=False)]


def _parts(x: Any, count: int) -> range:
    refuse_unless(count <= MOST_PARTS or library(x) is np, f"it has over {MOST_PARTS} parts")
    return range(count)


@op_and_rule("Unpack")
def unpack(x: Any, *, axis: int, num: int) -> list[Any]:
    x = if_equal(x, dims_of(x)[axis], num, "the axis has size {}, not {}")
    before = (slice(None),) * as_axis(axis, x.ndim)
    return [x[(*before, i)] for i in _parts(x, num)]


@op_and_rule("Split")
def split(axis: Any, x: Any, *, num_split: int) -> list[Any]:
    along = as_axis(number_in(axis), x.ndim)
    return _split(x, along, [dims_of(x)[along] // num_split for _ in _parts(x, num_split)])


@op_and_rule("SplitV")
def split_sizes(x: Any, counts: Any, axis: Any, *, num_split: int) -> list[Any]:
    along, given = as_axis(number_in(axis), x.ndim), sizes_in(counts)
    rest = dims_of(x)[along] - sum(given) - 1
    return _split(x, along, [rest if count == -1 else count for count in given])


@op_and_rule("Slice")
def slice_(x: Any, begin: Any, size: Any) -> Any:
    bounds = zip(sizes_in(begin), sizes_in(size), dims_of(x), strict=True)
    for axis, (start, count, length) in enumerate(bounds):
        x = _cut(x, axis, start, length - start if count == -1 else count)
    return x


@op_and_rule("StridedSlice")
def strided_slice(
    x: Any,
    begin: Any,
    end: Any,
    strides: Any,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Any:
    index: list[Any] = []
    for position, step in enumerate(numbers_in(strides)):
        bit = 1 << position
        if ellipsis_mask & bit:
            index.append(...)
        elif new_axis_mask & bit:
            index.append(None)
        elif shrink_axis_mask & bit:
            index.append(begin[position])
        else:
            start = None if begin_mask & bit else sizes_in(begin[position])
            index.append(slice(start, None if end_mask & bit else sizes_in(end[position]), step))
    return _indexed(x, index) if isinstance(x, Tensor) else x[tuple(index)]


def _indexed(x: Tensor, index: list[Any]) -> Tensor:
    """`x[index]`. Single entries are taken first, so that a loop sees which it reads."""
    rest: list[Any] = []
    for position, item in enumerate(index):
        if not isinstance(item, Tensor):
            rest.append(item)
        elif any(earlier is ... for earlier in rest):
            x = take(x, item, x.ndim - sum(later is not None for later in index[position:]))
        else:
            x = take(x, item, sum(earlier is not None for earlier in rest))
    return x[tuple(rest)]


@op_and_rule("Pad", "PadV2")
def pad(x: Any, paddings: Any, value: Any = None) -> Any:
    if value is None:
        value = b"" if x.dtype == object else 0
    return library(x).pad(x, sizes_in(paddings), constant_values=value) if x.ndim else x


@op_and_rule("MirrorPad")
def mirror_pad(x: Any, paddings: Any, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Any:
    return library(x).pad(x, sizes_in(paddings), "reflect" if mode == "REFLECT" else "symmetric")


@op_and_rule("ReverseSequence")
def reverse_sequence(x: Any, lengths: Any, *, seq_dim: int, batch_dim: int) -> Any:
    xp, rows, steps = library(x), dims_of(x)[batch_dim], dims_of(x)[seq_dim]
    (count,) = dims_of(lengths)
    lengths = if_equal(lengths, count, rows, "it has {} lengths for {} rows")
    longest = size_tensor(steps) if xp is K else steps
    lengths = if_valid(lengths, (lengths >= 0) & (lengths <= longest), "a length is out of range")

    def along(vector: Any, axis: int) -> Any:
        return xp.expand_dims(vector, [i for i in range(x.ndim) if i != axis % x.ndim])

    time, ends = along(xp.arange(steps), seq_dim), along(lengths, batch_dim)
    return xp.take_along_axis(x, xp.where(time < ends, ends - 1 - time, time), seq_dim)


@op_and_rule("Roll")
def roll(x: Any, shift: Any, axis: Any) -> Any:
    xp, axes = library(x), np.ravel(numbers_in(axis)).tolist()
    return xp.roll(x, list(xp.reshape(shift, len(axes))), axes)


@rule("BroadcastArgs")
def broadcast_shapes(a: Tensor, b: Tensor) -> Tensor:
    both = K.zeros(sizes_in(a)) + K.zeros(sizes_in(b))
    return require(from_sizes(both.dims), *walk.requirements(walk.toposort([both])))


table(
    op_and_rule,
    {
        # A variable is frozen into its value, so reading it changes nothing.
        "Identity Snapshot ReadVariableOp": lambda x: x,
        "Rank": lambda x: x.ndim,
        "Fill": lambda shape, value: library(value).full(sizes_in(shape), value),
        "ZerosLike": lambda x: (
            library(x).zeros_like(x) if x.dtype != object else np.full_like(x, b"")
        ),
        "OnesLike": lambda x: library(x).ones_like(x),
        "Reshape": lambda x, shape: library(x).reshape(x, sizes_in(shape)),
        "ExpandDims": lambda x, axis: library(x).expand_dims(x, number_in(axis)),
        "BroadcastTo": lambda x, shape: library(x).broadcast_to(x, sizes_in(shape)),
        "Transpose": lambda x, order: library(x).transpose(x, numbers_in(order)),
        "ConcatV2": lambda *xs: library(xs[0]).concatenate(xs[:-1], number_in(xs[-1])),
        "Tile": lambda x, multiples: library(x).tile(x, sizes_in(multiples)),
        "ReverseV2": lambda x, axes: library(x).flip(x, numbers_in(axes)),
    },
)
table(
    rule,
    {
        "StopGradient": K.stop_gradient,
        "Shape VariableShape": shape_of,
        "ShapeN": lambda *tensors: list(map(shape_of, tensors)),
        "Size": lambda x: size_tensor(sizes.product(x.dims)),
        "ConjugateTranspose": lambda x, order: K.transpose(x, numbers_in(order)),
    },
)
table(
    op,
    {
        "StopGradient": lambda x: x,
        "Shape VariableShape": lambda x: np.array(x.shape),
        "ShapeN": lambda *arrays: [x.shape for x in arrays],
        "Size": lambda x: x.size,
        "LinSpace": lambda start, stop, count: np.linspace(start, stop, count.item()),
        "BroadcastArgs": lambda a, b: np.array(np.broadcast_shapes(a.tolist(), b.tolist())),
        "ConjugateTranspose": lambda x, order: x.transpose(order.tolist()).conj(),
    },
)
