"""Checks on the arguments that layers share."""

import difflib
import operator
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from odin.graph.arrays import as_array, floatx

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
    close = difflib.get_close_matches(str(value).lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"{what} must be one of {', '.join(choices)}; got {value!r}.{hint}")


def initial_value(init: Initializer, shape: Shape, what: str) -> np.ndarray:
    """The `floatx` array of `shape` that a number, an array or a function of the shape gives."""
    value = init(shape) if callable(init) else init
    if isinstance(value, str | None):
        raise TypeError(
            f"the initialiser of {what} must be a number, an array or a function of the shape, "
            f"such as N.init.glorot_uniform; got {value!r}"
        )
    array = as_array(value, floatx(), f"the initial value of {what}")
    if array.ndim and array.shape != shape:
        raise ValueError(f"{what} has shape {shape}, but its initialiser gave {array.shape}")
    return np.broadcast_to(array, shape)
