"""Primitives with no inputs."""

import math
from typing import Any

import numpy as np

from odin.graph import randomness
from odin.graph.arrays import frozen_copy
from odin.graph.dtypes import DTYPES, FLOATS, INT8
from odin.graph.primitives.definition import Primitive, Type
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor


def _declared(rule: ShapeRule, *, dims: Dims, dtype: str) -> Type:
    rule.check(dtype in (*DTYPES, INT8), f"unknown dtype {dtype!r}")
    return rule.valid(dims), dtype


PLACEHOLDER = Primitive("placeholder", _declared)
VARIABLE = Primitive("variable", _declared)
ARGUMENT = Primitive("argument", _declared)  # what the body of a loop receives
CONSTANT = Primitive(
    "constant",
    lambda rule, *, value: _declared(rule, dims=value.shape, dtype=value.dtype.name),
    lambda *, value: value,
)
SIZE = Primitive(
    "size", lambda rule, *, size: ((), "int64"), lambda *, size: np.array(size, np.int64)
)
IOTA = Primitive(
    "iota",
    lambda rule, *, size: (rule.valid((size,)), "int64"),
    lambda *, size: np.arange(size, dtype=np.int64),
)


def _infer_quantized(
    rule: ShapeRule, *, levels: np.ndarray, scale: np.ndarray, dims: Dims, kind: str
) -> Type:
    rule.check(scale.dtype.name in FLOATS, f"a scale cannot be {scale.dtype}")
    pairs = zip(scale.shape, levels.shape, strict=False)
    rule.check(scale.ndim == levels.ndim and all(m in (1, n) for m, n in pairs), "a bad scale")
    rule.check(all(isinstance(n, int) for n in dims) and math.prod(dims) == levels.size, "bad dims")
    rule.check(kind in (VARIABLE.name, CONSTANT.name), f"unknown kind {kind!r}")
    return rule.valid(dims), scale.dtype.name


# Floats that are stored as int8 `levels`, times a `scale` that broadcasts, reshaped to `dims`.
# `kind` names the primitive that they were rounded from.
QUANTIZED = Primitive(
    "quantized",
    _infer_quantized,
    lambda *, levels, scale, dims, kind: (levels * scale).reshape(dims),
)


def _infer_noise(
    rule: ShapeRule, *, dims: Dims, dtype: str, kind: str, key: int, each_step: bool
) -> Type:
    rule.check(dtype in FLOATS, f"random numbers are floats, not {dtype}")
    rule.check(kind in ("uniform", "normal"), f"unknown distribution {kind!r}")
    return rule.valid(dims), dtype


# Uniform on [0, 1) or standard normal, filled by the driver. `key` tells noises apart and orders
# them. With `each_step`, noise made inside a step becomes a sequence of the loop.
NOISE = Primitive("noise", _infer_noise)


def draw(node: Tensor, shape: tuple[int, ...], key: tuple[int, ...] | None = None) -> np.ndarray:
    """The value of a noise node, from the generator of `key`."""
    generator = randomness.generator(key)
    if node.attrs["kind"] == "uniform" and node.dtype == "float32":
        # The numbers of `generator.random`, which takes twice as long over them.
        words = generator.bit_generator.random_raw((math.prod(shape) + 1) // 2)
        halves = words.astype("<u8", copy=False).view("<u4")[: math.prod(shape)]
        numbers = (halves >> 8).view(np.int32).astype(np.float32).reshape(shape)
        return np.multiply(numbers, 2.0**-24, out=numbers)
    sample: Any = generator.random if node.attrs["kind"] == "uniform" else generator.standard_normal
    return np.asarray(sample(shape, dtype=node.dtype))


def scalar(value: Any, dtype: str) -> Tensor:
    """A constant with no axes."""
    return CONSTANT(value=frozen_copy(np.array(value, dtype)))


def size_tensor(size: Dim) -> Tensor:
    """The int64 tensor that holds `size`."""
    return scalar(size, "int64") if isinstance(size, int) else SIZE(size=size)


def argument(dims: Dims, dtype: str) -> Tensor:
    """A new argument for the body of a loop."""
    return ARGUMENT(dims=dims, dtype=dtype)
