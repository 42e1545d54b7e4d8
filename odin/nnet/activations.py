"""Activations and dropout. Like `K` ops, they compute at once when given only arrays."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from odin import backend as K
from odin.graph import roles
from odin.graph.ops.coerce import as_float, known_value, op, promote
from odin.graph.ops.random import noise
from odin.graph.rewrites import checked_rate, drop, shared_dims
from odin.graph.tensor import Tensor
from odin.graph.training_marks import mark_training_noise
from odin.graph.variable import Variable
from odin.nnet.core.arguments import one_of

Activation: TypeAlias = str | Callable[[Tensor], Tensor] | None


@op
def randrectify(
    x: Any,
    lower: Any = 0.3,
    upper: Any = 0.8,
    shared_axes: Any = "auto",
    name: str | None = None,
) -> Tensor:
    """Scale negative inputs: in training by a draw from U(lower, upper), else by the bounds' mean.

    `shared_axes` have one draw in common: "auto" (all but axis 1), "channels" (all but the last),
    "all", an int or a tuple. Bounds that are variables get `ACTIVATION_PARAMETER` and gradients.
    """
    adopt_bounds(lower, upper)
    x, lower, upper = promote(x, lower, upper, at_least="float")
    if isinstance(shared_axes, str):
        own = {"auto": 1, "channels": x.ndim - 1, "all": None}
        kept = own[one_of(shared_axes, own, "randrectify: shared_axes, unless axes,")]
        shared_axes = [axis for axis in range(x.ndim) if axis != kept]
    dims = shared_dims(x, shared_axes)
    position = mark_training_noise(noise("uniform", dims, x.dtype), x) if K.is_training() else 0.5
    result: Tensor = K.relu(x, lower + (upper - lower) * position)
    result.name = name
    return result


def adopt_bounds(lower: Any, upper: Any) -> None:
    """Check the order of a random rectifier's bounds, and give those that are variables a role."""

    def value(bound: Any) -> Any:
        if isinstance(bound, Variable):
            return bound.get_value()
        return known_value(bound) if isinstance(bound, Tensor) else bound

    low, high = value(lower), value(upper)
    if low is not None and high is not None and np.any(np.greater(low, high)):
        raise ValueError(f"randrectify: lower ({low}) must not be greater than upper ({high})")
    for bound in (lower, upper):
        if isinstance(bound, Variable):
            roles.add_role(bound, roles.ACTIVATION_PARAMETER)


@op
def antirectify(x: Any) -> Tensor:
    """Centre the last axis and scale it to length 1, then join `relu(x)` and `relu(-x)` on it."""
    x = as_float(x)
    x = x - K.mean(x, -1, keepdims=True)
    x = x / K.sqrt(K.maximum(K.sum(x * x, -1, keepdims=True), 1e-12))
    return K.concatenate([K.relu(x), K.relu(-x)], -1)


@op
def elu(x: Any, alpha: Any = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    x = as_float(x)
    # The inner `where` keeps an overflow that is not chosen out of the gradient.
    return K.where(x > 0, x, alpha * K.expm1(K.where(x > 0, 0, x)))


@op
def gelu(x: Any) -> Tensor:
    """`x * Φ(x)`, with the exact normal distribution function."""
    x = as_float(x)
    return 0.5 * x * (1 + K.erf(x * math.sqrt(0.5)))


@op
def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    x = as_float(x)
    return x * K.sigmoid(x)


@op
def softsign(x: Any) -> Tensor:
    """`x / (1 + abs(x))`."""
    x = as_float(x)
    return x / (1 + K.abs(x))


@op
def hard_sigmoid(x: Any) -> Tensor:
    """`clip(x / 6 + 0.5, 0, 1)`."""
    return K.clip(as_float(x) / 6 + 0.5, 0, 1)


@op
def dropout(x: Any, rate: float, shared_axes: Any = ()) -> Tensor:
    """In training, zero each element with probability `rate` and scale the rest by 1 / (1 - rate).

    `shared_axes` have one draw in common: with 1, a sequence loses the same features at each step.
    """
    x, rate = as_float(x), checked_rate(rate)
    return mark_training_noise(drop(x, rate, shared_axes), x) if rate and K.is_training() else x


def linear(x: Tensor) -> Tensor:
    """`x` itself."""
    return x


_BY_NAME: dict[str, Callable[[Tensor], Tensor]] = {
    function.__name__: function
    for function in (
        *(linear, K.relu, K.tanh, K.sigmoid, K.softplus, K.mish, K.softmax, K.log_softmax),
        *(elu, gelu, silu, softsign, hard_sigmoid, randrectify, antirectify),
    )
}


def as_activation(activation: Activation) -> Callable[[Tensor], Tensor]:
    """The function that `activation` is or names. None is the identity."""
    if callable(activation):
        return activation
    name = "linear" if activation is None else activation
    return _BY_NAME[one_of(name, _BY_NAME, "an activation that is not a function")]
