"""Rules for new tensors and random draws."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.torch.aten.rules import Check, Rule, require, table
from odin.graph.dtypes import FLOATS
from odin.graph.ops.coerce import as_tensor
from odin.graph.tensor import Tensor


def _constant(data: bytes | Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    if isinstance(data, Tensor):  # it changes from call to call
        return data
    return as_tensor(np.frombuffer(data, dtype).reshape(shape), dtype)


def _arange(start: Any, end: Any = None, step: Any = 1, *, dtype: str) -> Tensor:
    fractions = [x for x in (start, end, step) if isinstance(x, float) and not x.is_integer()]
    require(dtype in FLOATS or not fractions, "a range of integers with fractions for its bounds")
    return K.arange(start, end, step, dtype)


def _linspace(start: Any, end: Any, count: int, dtype: str) -> Any:
    require(dtype in FLOATS, "evenly spaced integers")
    return np.linspace(start, end, count)


def _normal(mean: Any = 0, std: Any = 1, shape: Any = None) -> Tensor:
    """PyTorch passes no gradient through these draws."""
    mean, std = (K.stop_gradient(x) if isinstance(x, Tensor) else x for x in (mean, std))
    return mean + std * K.random_normal((mean + std).dims if shape is None else shape)


def bernoulli(x: Tensor, p: Any = None) -> Tensor:
    """Draws in the shape of `x` that are true with probability `p`, by default `x`."""
    return K.random_uniform(x.dims) < (x if p is None else p)


def _multinomial(p: Tensor, count: int, replacement: bool = False) -> Tensor:
    require(count == 1 or replacement, "several draws without replacement")
    logits = K.broadcast_to(K.log(p)[..., None, :], (*p.dims[:-1], count, p.dims[-1]))
    return K.random_categorical(K.stop_gradient(logits))


def _no_probability(x: Tensor, p: Any = None) -> Check | None:
    p = x if p is None else p
    if not isinstance(p, Tensor):
        return None
    return ~((p >= 0) & (p <= 1)), RuntimeError, "a probability is not between 0 and 1"


def _no_weights(p: Tensor, *args: Any) -> Check:
    valid = K.all((p >= 0) & K.isfinite(p), -1) & K.any(p > 0, -1)
    return ~valid, RuntimeError, "the weights of a draw are negative, not finite, or all zero"


DRAWS = table(
    {
        "rand": K.random_uniform,
        "randn": K.random_normal,
        "rand_like uniform": lambda x, low=0, high=1: K.random_uniform(x.dims, low, high),
        "randn_like": lambda x: K.random_normal(x.dims),
        "normal": _normal,
        "normal_": lambda x, mean=0, std=1: _normal(mean, std, x.dims),
        "exponential": lambda x, rate=1: -K.log1p(-K.random_uniform(x.dims)) / rate,
        "bernoulli": bernoulli,
        "bernoulli_": lambda x, p=0.5: bernoulli(x, p),
        "multinomial": _multinomial,
    }
)
RULES = table(
    {
        "constant": _constant,
        # NaN, so that it shows if code that is no ATen op was to fill the tensor.
        "empty": lambda shape: K.full(shape, math.nan),
        "empty_like": lambda x: K.full(x.dims, math.nan),
        "new_empty": lambda x, shape: K.full(shape, math.nan),
        "zeros_like zero": K.zeros_like,
        "new_zeros": lambda x, shape: K.zeros(shape),
        "new_ones": lambda x, shape: K.ones(shape),
        "new_full": lambda x, shape, value: K.full(shape, value),
        "full_like": lambda x, value: K.full(x.dims, value),
        "scalar_tensor": lambda value: value,
        "arange": _arange,
        "linspace": _linspace,
        **DRAWS,
    },
    "zeros ones ones_like full eye",
)


TAKE_DTYPE = ("constant", "arange", "linspace")  # their rules get the dtype of the result
FAILURES: dict[str, Rule] = {
    "bernoulli": _no_probability,
    "bernoulli_": lambda x, p=0.5: _no_probability(x, p),
    "multinomial": _no_weights,
}
