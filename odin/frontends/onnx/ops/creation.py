"""Ops that make a tensor from attributes and sizes."""

from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.core.folding import from_sizes, known, known_array, known_sizes, shape_of
from odin.frontends.core.weights import constant
from odin.frontends.onnx.ops.table import expect, own_dtype, rule
from odin.graph.dtypes import INTEGERS
from odin.graph.ops.coerce import as_axis
from odin.graph.primitives.movement import reshape
from odin.graph.tensor import Tensor


@rule("Constant")
def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> np.ndarray:
    arrays = [np.array(x, "float32") for x in (value_float, value_floats) if x is not None]
    arrays += [np.array(x, "int64") for x in (value_int, value_ints) if x is not None]
    return np.asarray(arrays[0] if value is None else value)


@rule("ConstantOfShape")
def _constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    fill = np.zeros((), "float32") if value is None else value.reshape(())
    return K.full(known_sizes(shape, "its shape"), constant(fill))


@rule("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return shape_of(x)[start:end]


@rule("Size")
def _size(x: Tensor) -> Any:
    return K.prod(shape_of(x))


@rule("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Any:
    step = known_array(delta, "its step").item()
    expect(step != 0, "its step is 0")
    start, span = reshape(start, ()), reshape(limit - start, ())
    if start.dtype in INTEGERS:
        offsets = K.arange(0, known_sizes(span, "its length")[0], step)
    else:
        (count,) = known_sizes(K.cast(K.ceil(span / step), "int64"), "its length")
        offsets = K.cast(K.arange(count), start.dtype) * step
    first = known(start)
    offsets = K.cast(offsets, start.dtype)
    return offsets if first is not None and first.item() == 0 else start + offsets


@rule("EyeLike")
def _eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.dims
    return K.eye(rows, columns, k, x.dtype if dtype is None else own_dtype(dtype))


@rule("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Any:
    """An index that is out of range sets no element."""
    (count,) = known_sizes(K.cast(depth, "int64"), "its depth")
    axis = as_axis(axis, indices.ndim + 1)
    indices = K.expand_dims(K.cast(indices, "int64"), axis)
    indices = K.where(indices < 0, indices + K.squeeze(from_sizes([count])), indices)
    positions = K.reshape(K.arange(count), (count, *[1] * (indices.ndim - axis - 1)))
    return K.where(K.equal(indices, positions), values[1], values[0])


@rule("RandomUniformLike")
def _uniform(x: Tensor, *, dtype: int | None = None, low: float = 0, high: float = 1) -> Tensor:
    return K.random_uniform(x.dims, low, high, x.dtype if dtype is None else own_dtype(dtype))


@rule("RandomNormalLike")
def _normal(x: Tensor, *, dtype: int | None = None, mean: float = 0, scale: float = 1) -> Tensor:
    return K.random_normal(x.dims, mean, scale, x.dtype if dtype is None else own_dtype(dtype))
