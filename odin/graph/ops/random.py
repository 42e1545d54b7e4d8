"""Random tensors: fresh at every call, and at every step if made inside a loop.

Shapes may hold sizes from `K.shape`. Parameters may be tensors, which broadcast to the shape.
"""

import math
from typing import Any

import numpy as np

from odin.graph.arrays import as_dtype
from odin.graph.dtypes import FLOATS
from odin.graph.ops.arithmetic import maximum
from odin.graph.ops.coerce import (
    as_dims,
    as_float,
    as_tensor,
    broadcast_operand,
    known_value,
    literal,
    promote,
)
from odin.graph.ops.reductions import argmax
from odin.graph.primitives.elementwise import LOG, cast
from odin.graph.primitives.leaves import NOISE
from odin.graph.tensor import Tensor, next_serial


def noise(kind: str, shape: Any, dtype: Any = None, *, each_step: bool = True) -> Tensor:
    """Draws that are "uniform" on [0, 1) or standard "normal".

    Without `each_step`, noise made inside a step is drawn once per call and shared by all steps.
    """
    dims, dtype = as_dims(shape), as_dtype(dtype)
    return NOISE(dims=dims, dtype=dtype, kind=kind, key=next_serial(), each_step=each_step)


def _parameters(name: str, dtype: Any, *values: Any) -> list[Tensor]:
    """`values` in the dtype of the result: `dtype`, else that of their tensors, else `floatx`."""
    if dtype is None:
        return promote(*values, at_least="float")
    if (dtype := as_dtype(dtype)) not in FLOATS:
        raise TypeError(f"{name} draws floats, not {dtype}. Use K.cast on its result.")
    return [as_tensor(value, dtype) for value in values]


def _check_range(name: str, what: str, x: Tensor, low: float, high: float) -> None:
    value = known_value(x)
    if value is not None and not ((low <= value) & (value <= high)).all():
        raise ValueError(f"{name}: {what} must lie in [{low}, {high}], got {value!s}")


def _is(x: Tensor, number: float) -> bool:
    value = literal(x)
    return value is not None and not value.ndim and value == number


def _scaled(name: str, kind: str, shape: Any, offset: Tensor, scale: Tensor) -> Tensor:
    x = noise(kind, shape, offset.dtype)
    if not _is(scale, 1):
        x = x * broadcast_operand(name, scale, x.dims)
    return x if _is(offset, 0) else x + broadcast_operand(name, offset, x.dims)


def random_uniform(shape: Any, low: Any = 0, high: Any = 1, dtype: Any = None) -> Tensor:
    """Floats drawn evenly between `low` and `high`, which receive gradients."""
    low, high = _parameters("random_uniform", dtype, low, high)
    first, last = literal(low), literal(high)
    width = high - low if first is None or last is None else as_tensor(last - first, low.dtype)
    _check_range("random_uniform", "high - low", width, 0, math.inf)
    return _scaled("random_uniform", "uniform", shape, low, width)


def random_normal(shape: Any, mean: Any = 0, std: Any = 1, dtype: Any = None) -> Tensor:
    """Floats drawn from a normal distribution. `mean` and `std` receive gradients."""
    mean, std = _parameters("random_normal", dtype, mean, std)
    _check_range("random_normal", "std", std, 0, math.inf)
    return _scaled("random_normal", "normal", shape, mean, std)


def random_binomial(shape: Any, p: Any, dtype: Any = None) -> Tensor:
    """1 with probability `p`, else 0; as `floatx` by default."""
    p = as_float(p)
    _check_range("random_binomial", "p", p, 0, 1)
    draws = noise("uniform", shape, p.dtype)
    return cast(draws < broadcast_operand("random_binomial", p, draws.dims), as_dtype(dtype))


def random_categorical(logits: Any, dtype: Any = "int64") -> Tensor:
    """For logits `(..., classes)`, a class `(...)` from each softmax. -inf is never drawn."""
    logits = as_float(logits)
    if not logits.ndim:
        raise ValueError("random_categorical: logits need a last axis of classes, got a scalar")
    # Gumbel's trick. A draw of exactly 0 would tie with the classes that are ruled out.
    tiny = float(np.finfo(logits.dtype).tiny)
    draws = maximum(noise("uniform", logits.dims, logits.dtype), tiny)
    return cast(argmax(logits - LOG(-LOG(draws)), -1), as_dtype(dtype))
