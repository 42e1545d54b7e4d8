"""Masks. One covers the leading axes of a tensor, usually `(batch, time)`; zero marks padding."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odin import backend as K
from odin.graph.ops.coerce import as_tensor, op
from odin.graph.tensor import Tensor
from odin.nnet.core.arguments import with_dims
from odin.nnet.core.layer import Layer
from odin.nnet.loops.decorator import rnn_decorator

_DECORATED = rnn_decorator(lambda: None).__code__  # all decorated steps run this code


def accepts_mask(layer: Callable[..., Any]) -> bool:
    """Whether a layer or a function takes `mask=`, as every decorated step does."""
    function = layer.call if isinstance(layer, Layer) else layer
    if getattr(function, "__code__", None) is _DECORATED:
        return True
    try:
        return "mask" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False


def spread(mask: Any, x: Tensor, place: str) -> Tensor:
    """`mask`, with an axis of size 1 for each axis of `x` that it does not cover."""
    mask = as_tensor(mask)
    message = (
        f"{place}: a mask of shape {{}} does not match the leading axes of shape {{}}. "
        "A mask is usually (batch, time)."
    )
    mask = with_dims(mask, x.dims[: mask.ndim], message, mask.dims, x.dims)
    return K.reshape(mask, (*mask.dims, *[1] * (x.ndim - mask.ndim)))


def unmasked(mask: Any, x: Tensor, place: str) -> Tensor:
    """Whether each element of `x` is real, as bools that broadcast to it. With no mask, all are."""
    if mask is None:
        return K.ones(x.dims, "bool")
    return K.cast(spread(mask, x, place), "bool")


def clear(x: Tensor, mask: Any, place: str, fill: float = 0) -> Tensor:
    """`x` with `fill` for its padding. It selects, so NaN there reaches no value or gradient."""
    if mask is None:
        return x
    return K.where(unmasked(mask, x, place), x, as_tensor(fill, x.dtype))


@op
def intersection(masks: Sequence[Any]) -> Tensor:
    """A mask that is valid where all of `masks` are. It has the mean of their weights, if any."""
    tensors = [as_tensor(mask) for mask in masks]
    valid: Tensor = functools.reduce(K.logical_and, tensors)
    if not (weights := [mask for mask in tensors if mask.dtype != "bool"]):
        return valid
    total = functools.reduce(K.add, weights)
    return K.where(valid, K.cast(total / len(weights), total.dtype), 0)


def unpadded(place: str, scores: Any, mask: Any) -> list[np.ndarray]:
    """The unmasked steps of each row, for a decoder. `scores` is an array, or a list of rows."""
    if isinstance(scores, Tensor) or isinstance(mask, Tensor):
        raise TypeError(f"{place} takes arrays, not tensors. Use predict or eval() first.")
    rows = [np.asarray(row, "float64") for row in scores]
    if bad := [row.shape for row in rows if row.ndim != 2]:
        raise ValueError(f"{place} takes (batch, time, classes), but a row has shape {bad[0]}")
    if mask is not None:
        flags = [np.asarray(row) != 0 for row in mask]
        if [row.shape for row in flags] != [row.shape[:1] for row in rows]:
            raise ValueError(
                f"{place}: the mask must be (batch, time), with an entry for each step"
            )
        rows = [row[valid] for row, valid in zip(rows, flags, strict=True)]
    for number, row in enumerate(rows):
        if not (row < np.inf).all():
            raise ValueError(
                f"{place}: row {number} holds NaN or infinity. Mask it if it is padding."
            )
    return rows
