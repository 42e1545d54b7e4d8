"""Losses: `(output, target, mask=None)` gives the mean over unmasked elements, with role `COST`.

A mask covers the leading axes; a float mask weights the elements. Masked outputs and targets may
hold anything, and with everything masked the mean is 0. Losses never broadcast.
"""

from typing import Any

from odin import backend as K
from odin.graph import roles
from odin.graph.ops.coerce import as_float, as_tensor, op, promote
from odin.graph.primitive import INTEGERS
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.primitives.indexing import GATHER, checked_indices
from odin.graph.tensor import Tensor
from odin.nnet.arguments import with_dims
from odin.nnet.masks import clear, spread

__all__ = ["absolute_error", "accuracy", "binary_cross_entropy", "cross_entropy", "squared_error"]


@op
def cross_entropy(output: Any, target: Any, mask: Any = None) -> Tensor:
    """`-log(softmax(output)[target])`, for logits `(..., classes)` and integer labels `(...)`."""
    logits, labels = _with_labels("cross_entropy", output, target, mask)
    return _mean("cross_entropy", -GATHER(K.log_softmax(logits), labels, batch=labels.ndim), mask)


@op
def binary_cross_entropy(output: Any, target: Any, mask: Any = None) -> Tensor:
    """The cross-entropy of `sigmoid(output)`, for logits and targets in [0, 1] of one shape."""
    logits, target = _alike("binary_cross_entropy", output, target, mask)
    return _mean("binary_cross_entropy", K.softplus(logits) - logits * target, mask)


@op
def squared_error(output: Any, target: Any, mask: Any = None) -> Tensor:
    """`(output - target) ** 2`."""
    output, target = _alike("squared_error", output, target, mask)
    return _mean("squared_error", K.square(output - target), mask)


@op
def absolute_error(output: Any, target: Any, mask: Any = None) -> Tensor:
    """`abs(output - target)`."""
    output, target = _alike("absolute_error", output, target, mask)
    return _mean("absolute_error", K.abs(output - target), mask)


@op
def accuracy(output: Any, target: Any, mask: Any = None) -> Tensor:
    """The share of right answers, for logits `(..., classes)` and integer labels `(...)`.

    With a target of the same shape as the logits, each is a yes or no: yes if it is positive.
    """
    if as_tensor(output).ndim == as_tensor(target).ndim:
        logits, target = _alike("accuracy", output, target, mask)
        right = K.equal(logits > 0, target > 0.5)
    else:
        logits, labels = _with_labels("accuracy", output, target, mask)
        right = K.equal(K.argmax(logits, -1), labels)
    return _mean("accuracy", K.cast(right, logits.dtype), mask)


def _alike(name: str, output: Any, target: Any, mask: Any) -> tuple[Tensor, Tensor]:
    """Output and target as floats of one shape, with zeros where masked."""
    output, target = promote(output, target, at_least="float")
    message = (
        f"{name}: the output has shape {{}}, but the target has shape {{}}. Losses never "
        "broadcast: reshape one to match, as in target[..., None]."
    )
    target = with_dims(target, output.dims, message, output.dims, target.dims)
    return clear(output, mask, name), clear(target, mask, name)


def _with_labels(name: str, output: Any, target: Any, mask: Any) -> tuple[Tensor, Tensor]:
    """Logits, and labels that are in range, with zeros where masked."""
    logits, labels = as_float(output), as_tensor(target)
    if labels.dtype not in INTEGERS:
        raise TypeError(
            f"{name}: labels must be integers, got {labels.dtype}. Convert them with "
            ".astype(int), or with K.argmax(target, -1) if they are one-hot."
        )
    if not logits.ndim:
        raise ValueError(f"{name}: logits need a last axis of classes, got a scalar")
    message = (
        f"{name}: the logits have shape {{}} and the labels {{}}. The labels must have the "
        "logits' shape without its last axis."
    )
    labels = with_dims(labels, logits.dims[:-1], message, logits.dims, labels.dims)
    message = (
        f"{name}: a label is out of range for the output's {{}} classes. Labels count from 0; "
        "mask those that are padding."
    )
    labels = checked_indices(clear(labels, mask, name), logits.dims[-1], message, wrap=False)
    return clear(logits, mask, name), labels


def _mean(name: str, values: Tensor, mask: Any) -> Tensor:
    if mask is None:
        mean = K.mean(values)
    else:
        weights = K.broadcast_to(K.cast(spread(mask, values, name), values.dtype), values.dims)
        total = K.sum(weights)
        mean = K.sum(values * weights) / K.where(total, total, 1)
    cost = IDENTITY(mean)
    cost.name = name
    return roles.add_role(cost, roles.COST)
