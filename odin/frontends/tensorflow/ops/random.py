"""Random ops. They have TensorFlow's distributions, but not its streams of numbers."""

import functools

import numpy as np
from numpy import ndarray as Array

from odin.frontends.core.report import refuse_unless
from odin.frontends.tensorflow.ops.operands import sizes_in
from odin.frontends.tensorflow.registry import Kernel, op, rule
from odin.graph.ops.random import noise
from odin.graph.tensor import Tensor

_SEEDED = "it has a seed of its own, and the noise of a graph has none"


def _enter(name: str, draw: Kernel) -> None:
    @op(name, factory=True)
    def seeded(*, seed: int, seed2: int) -> Kernel:
        """As in TensorFlow, a seeded op gives the same series of draws in each new process."""
        return functools.partial(draw, _generator(seed, seed2))


def _generator(seed: int, seed2: int) -> "np.random.Generator":
    return np.random.default_rng([seed % 2**64, seed2 % 2**64] if seed or seed2 else None)


@op("RandomUniform", factory=True)
def uniform(*, seed: int, seed2: int, dtype: str) -> Kernel:
    generator = _generator(seed, seed2)
    # Whole multiples of the dtype's spacing, so that no draw is rounded up to 1.
    steps = 2 ** {"bfloat16": 7, "float16": 10, "float32": 23}.get(dtype, 52)
    return lambda shape: generator.integers(steps, size=shape.tolist()) / steps


@rule("RandomUniform")
def uniform_noise(shape: Tensor, *, seed: int, seed2: int, dtype: str) -> Tensor:
    refuse_unless(not (seed or seed2), _SEEDED)
    return noise("uniform", sizes_in(shape), dtype)


@rule("RandomStandardNormal")
def normal_noise(shape: Tensor, *, seed: int, seed2: int) -> Tensor:
    refuse_unless(not (seed or seed2), _SEEDED)
    return noise("normal", sizes_in(shape), "float64")  # its dtype is not among its attributes


def _truncated_normal(generator: "np.random.Generator", shape: Array) -> Array:
    result = generator.standard_normal(shape.tolist())
    while (outside := np.abs(result) >= 2).any():
        result[outside] = generator.standard_normal(outside.sum())
    return result


_enter("RandomStandardNormal", lambda generator, shape: generator.standard_normal(shape.tolist()))
_enter("TruncatedNormal", _truncated_normal)
_enter("RandomUniformInt", lambda g, shape, low, high: g.integers(low, high, shape.tolist()))
_enter("RandomShuffle", lambda generator, x: generator.permutation(x) if x.ndim else x)
