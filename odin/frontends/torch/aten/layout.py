"""Rules for views, copies and indexing."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.torch.aten.rules import Rule, require, scaled, table
from odin.graph import sizes
from odin.graph.ops.coerce import as_dims, as_size, as_tensor
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.movement import narrow
from odin.graph.tensor import Tensor


def _at(x: Tensor, dim: int, index: Any) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (index,)]


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    endless = isinstance(end, int) and end >= 1 << 62
    return _at(x, dim, slice(start, None if endless else end, step))


def _split(x: Tensor, lengths: Any, dim: int = 0) -> list[Tensor]:
    if isinstance(lengths, tuple):
        return K.split(x, list(itertools.accumulate(lengths[:-1])), dim)
    count = sizes.floordiv(x.dims[dim], as_size(lengths))
    count += count * as_size(lengths) != x.dims[dim]
    if not isinstance(count, int):
        raise NotImplementedError("the number of parts depends on a free size")
    return K.split(x, [lengths * i for i in range(1, count)], dim)


def _squeeze(x: Tensor, dim: Any = None) -> Tensor:
    axes = range(x.ndim) if dim is None else np.atleast_1d(dim).tolist()
    return K.squeeze(x, [axis for axis in axes if x.ndim and x.dims[axis] == 1])


def _expand(x: Tensor, shape: Sequence[Any]) -> Tensor:
    own = (1,) * (len(shape) - x.ndim) + x.dims
    return K.broadcast_to(
        x, [m if as_size(n) == -1 else n for m, n in zip(own, shape, strict=True)]
    )


def _pad(mode: str) -> Rule:
    def rule(x: Tensor, widths: Sequence[int], value: Any = 0) -> Tensor:
        pairs = [(0, 0)] * x.ndim + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
        pairs = pairs[-x.ndim :]
        for axis, (before, after) in enumerate(map(as_dims, pairs)):
            start, cut = sizes.maximum(-before, 0), sizes.maximum(-after, 0)
            x = narrow(x, axis, start, x.dims[axis] - start - cut)
        added = [[sizes.maximum(n, 0) for n in as_dims(pair)] for pair in pairs]
        return K.pad(x, added, mode, constant_values=value)

    return rule


def _embedding(
    weights: Tensor, ids: Tensor, padding: int = -1, scales: bool = False, sparse: bool = False
) -> Tensor:
    require(not scales and not sparse, "scale_grad_by_freq or sparse gradients")
    rows = K.take(weights, _unsigned(ids, weights, 0), 0)
    if padding < 0:
        return rows
    return K.where(K.equal(ids, padding)[..., None], K.stop_gradient(rows), rows)


def _unsigned(indices: Tensor, x: Tensor, dim: int) -> Tensor:
    """For the ops in which a negative index is an error, and does not count from the end."""
    require(x.ndim, "indices into a tensor without axes")
    return K.where(indices < 0, size_tensor(x.dims[dim]), indices)


def _gather(x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    require(not sparse_grad, "sparse gradients")
    return K.take_along_axis(_corner(x, indices, dim), _unsigned(indices, x, dim), dim)


def _corner(x: Tensor, like: Tensor, whole: int | None = None) -> Tensor:
    """`x` cut to the sizes of `like`, but for the axis `whole`."""
    for axis, (have, want) in enumerate(zip(x.dims, like.dims, strict=True)):
        if have != want and whole not in (axis, axis - x.ndim):
            x = _at(x, axis, slice(want))
    return x


def _scatter(write: Rule) -> Rule:
    def rule(x: Tensor, dim: int, indices: Tensor, source: Any) -> Tensor:
        if isinstance(source, Tensor) and source.ndim:
            source = _corner(source, indices)
        is_whole = _corner(x, indices, dim).shape == x.shape
        require(is_whole, "indices that are smaller on the other axes")
        source = K.broadcast_to(as_tensor(source, x.dtype), indices.dims)
        return write(x, _unsigned(indices, x, dim), source, dim)

    return rule


def _index(x: Tensor, indices: Sequence[Any]) -> Tensor:
    return x[tuple(slice(None) if i is None else i for i in indices)]


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, adds: bool = False) -> Tensor:
    write, values = (
        K.scatter_add if adds else K.scatter,
        K.broadcast_to(values, _index(x, indices).dims),
    )
    axes = [axis for axis, i in enumerate(indices) if i is not None]
    require(axes[-1] - axes[0] < len(axes), "a write at indices that a slice separates")
    if (
        axes == [0, 1]
        and indices[0].op is IOTA
        and indices[0].dims == indices[1].dims == x.dims[:1]
    ):
        # x[arange(batch), i] keeps the rows apart, which loops need to see.
        return write(x, K.expand_dims(indices[1], range(1, x.ndim)), values[:, None], 1)
    return write(x, tuple(indices[axis] for axis in axes), values, axes[0])


def _diagonal_matrix(x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Tensor:
    require(
        (offset, first % (x.ndim + 1), second % (x.ndim + 1)) == (0, x.ndim - 1, x.ndim),
        "an offset or other axes than the last",
    )
    return K.where(K.eye(x.dims[-1]) > 0, x[..., None], 0)


RULES = table(
    {
        "view _unsafe_view": K.reshape,
        "t": K.transpose,
        "transpose": K.swapaxes,
        "diag_embed": _diagonal_matrix,
        "permute": K.transpose,
        "unsqueeze": K.expand_dims,
        "squeeze": _squeeze,
        "expand": _expand,
        "select": _at,
        "slice": _slice,
        "split split_with_sizes unsafe_split": _split,
        "unbind": lambda x, dim=0: [_at(x, dim, i) for i in range(x.shape[dim])],
        "cat": lambda xs, dim=0: K.concatenate([x for x in xs if x.dims != (0,)] or xs, dim),
        "repeat": K.tile,
        "roll": lambda x, shifts, dims=(): K.roll(x, shifts if dims else shifts[0], dims or None),
        "constant_pad_nd": _pad("constant"),
        "reflection_pad1d reflection_pad2d reflection_pad3d": _pad("reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": _pad("edge"),
        "copy fill": lambda x, value, blocking=False: K.broadcast_to(
            as_tensor(value, x.dtype), x.dims
        ),
        "index": _index,
        "index_put": _index_put,
        "index_add": lambda x, dim, i, source, alpha=1: K.scatter_add(
            x, _unsigned(i, x, dim), scaled(source, alpha), dim
        ),
        "scatter": _scatter(K.scatter),
        "scatter_add": _scatter(K.scatter_add),
        "index_select": lambda x, dim, i: K.take(x, K.reshape(_unsigned(i, x, dim), (-1,)), dim),
        "gather": _gather,
        "embedding": _embedding,
    },
    "stack flip tril triu diagonal",
)
