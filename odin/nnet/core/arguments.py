"""Checks on the arguments and the inputs of layers."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from odin.config.settings import suggest
from odin.graph.arrays import as_array, floatx
from odin.graph.primitives.elementwise import require
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

Shape: TypeAlias = tuple[Any, ...]  # ints, and None for a free axis
Initializer: TypeAlias = float | np.ndarray | Callable[[Shape], Any]


def positive(value: Any, what: str) -> int:
    """`value` as an integer that is at least 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{what} must be at least 1, got {value}")
    return operator.index(value)


def one_of(value: Any, choices: Collection[str], what: str) -> str:
    """`value`, which must be among `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    hint = suggest(str(value).lower(), choices)
    raise ValueError(f"{what} must be one of {', '.join(choices)}; got {value!r}.{hint}")


def initial_value(init: Initializer, shape: Shape, what: str) -> np.ndarray:
    """The `floatx` array of `shape` that a number, an array or a function of the shape gives."""
    value = init(shape) if callable(init) else init
    if callable(init) and isinstance(value, Tensor):  # as from K.ones
        value = value.eval()
    if isinstance(value, str | Tensor | None):
        raise TypeError(
            f"the initialiser of {what} must be a number, an array or a function of the shape, "
            f"such as N.init.glorot_uniform; got {value!r}"
        )
    array = as_array(value, floatx(), f"the initial value of {what}")
    if array.ndim and array.shape != shape:
        raise ValueError(f"{what} has shape {shape}, but its initialiser gave {array.shape}")
    return np.broadcast_to(array, shape)


def as_column(init: Initializer) -> Initializer:
    """`init` for a vector of weights. A function, which may need a matrix, makes one column."""
    if not callable(init):
        return init
    return lambda shape: initial_value(init, (*shape, 1), "a vector of weights")[..., 0]


def with_dims(x: Tensor, dims: Sequence[Dim | None], message: str, *shown: Dim | Dims) -> Tensor:
    """`x`, required to have `dims`, of which None is any size. `shown` fills each `{}`."""
    pairs = [(x.ndim, len(dims)), *zip(x.dims, dims, strict=False)]
    return require(x, *[Requirement(a, b, True, message, shown) for a, b in pairs if b is not None])


def with_features(layer: object, x: Tensor, size: Any) -> Tensor:
    """`x`, required to have the `size` features that `layer` was built for."""
    message = f"{layer!r} was built for {size} features, but its input has shape {{}}"
    return with_dims(x, (*x.dims[:-1], size), message, x.dims)
