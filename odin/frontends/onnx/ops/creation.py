"""Ops that make a tensor from attributes and sizes."""

import math
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.core.folding import from_sizes, known_array, known_sizes, shape_of
from odin.frontends.core.weights import constant
from odin.frontends.onnx.ops.table import expect, own_dtype, rule
from odin.graph import sizes
from odin.graph.dtypes import INTEGERS
from odin.graph.ops.coerce import as_axis
from odin.graph.primitives.elementwise import CAST
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_FLOAT = 1  # ONNX's code for float32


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
    return K.squeeze(from_sizes([sizes.product(x.dims)]), 0)


def _whole_number(x: Tensor) -> Dim | None:
    """The integer or the free size that a bound of a range holds, also as a float."""
    if x.op is CAST and x.inputs[0].dtype in INTEGERS:
        x = x.inputs[0]
    if x.dtype in INTEGERS:
        return known_sizes(x, "its bounds")[0]
    value = known_array(x, "its bounds").item()
    return int(value) if value.is_integer() and abs(value) <= 2**24 else None


@rule("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = _FLOAT) -> Any:
    step = known_array(delta, "its step")
    expect(step != 0, "its step is 0")
    begin, end, stride = (_whole_number(x) for x in (start, limit, delta))
    if None not in (begin, end, stride):
        return K.arange(begin, end, stride, start.dtype)
    first, last = (known_array(x, "its bounds") for x in (start, limit))
    count = max(math.ceil((last - first).item() / step.item()), 0)
    return constant(first.reshape(())) + K.arange(count, dtype=start.dtype) * step.item()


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
