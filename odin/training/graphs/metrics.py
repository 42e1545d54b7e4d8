"""Metrics that are no means, and so need all outputs at once."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from odin import backend as K
from odin.nnet.core.arguments import one_of
from odin.training.argument_checks import accepts, takes
from odin.training.data.batches import joined
from odin.training.graphs.forward import Forward, leading
from odin.utils import nest

Arguments: TypeAlias = tuple[dict[str, Any], list[Any]]  # by name, and an array for each leaf


class EpochMetric:
    """A metric of a whole validation or `evaluate`: `function(output, target)`, on arrays.

    They hold all unmasked elements in order, with batch and time as one axis. A parameter
    `sample_weight` gets their weights, and scikit-learn's `(y_true, y_pred)` are given in that
    order. A function with parameters `mask` and `target_mask` gets padded rows and their masks
    instead. `mode`, "max" or "min", tells callbacks which way is better; by default the name does.
    """

    def __init__(self, function: Callable[..., Any], mode: str | None = None) -> None:
        self.function = function
        self.mode = None if mode is None else one_of(mode, ["max", "min"], "EpochMetric: mode")
        rows = callable(function) and takes(function, "target_mask")
        masks = dict.fromkeys(["mask", "target_mask"] if rows else [])
        if not callable(function) or not accepts(function, 0, 0, **masks):
            raise TypeError(
                "EpochMetric takes a function of (output, target), or of (output, target, mask, "
                f"target_mask); got {function!r}"
            )


def arguments(metric: EpochMetric, forward: Forward) -> Arguments:
    """The tensors that the function gets from a batch, and for each a mask of what to keep."""
    output, rows = forward.output, K.ones(forward.placeholders[0].dims[:1], "bool")
    if takes(metric.function, "target_mask"):
        target, mask, target_mask = forward.own_targets()
        mask = K.ones(nest.flatten(output)[0].dims[:2], "bool") if mask is None else mask
        given = {"output": output, "target": target, "mask": mask, "target_mask": target_mask}
        return given, [rows] * len(nest.flatten(given))
    given, masks = {"output": output, "target": forward.targets()[0]}, []
    by_output: dict[Any, Any] = dict(zip(nest.flatten(output), forward.masks, strict=True))
    for (leaf, _), (target, mask) in zip(forward.pairs, forward.fitted, strict=True):
        mask = forward.weighted(rows if mask is None else mask, target.ndim)
        by_output[leaf] = _over(mask, target.dims[: max(mask.ndim, leading(leaf, target))])
        masks.append(by_output[leaf])
    masks = [rows if by_output[x] is None else by_output[x] for x in nest.flatten(output)] + masks
    if takes(metric.function, "sample_weight") and masks[0].dtype != "bool":
        given["sample_weight"] = masks[0]
        masks.append(masks[0])
    return given, masks


def _over(mask: Any, dims: Any) -> Any:
    return K.broadcast_to(mask[(..., *[None] * (len(dims) - mask.ndim))], dims)


def unmasked(batch: Arguments, rows: np.ndarray) -> Arguments:
    """The elements to keep of a batch's `arguments`, and for each the number of its row."""
    given, masks = batch
    places = [np.nonzero(mask) for mask in masks]
    kept = [values[place] for values, place in zip(nest.flatten(given), places, strict=True)]
    return nest.unflatten(given, kept), [rows[place[0]] for place in places]


def compute(name: str, metric: EpochMetric, batches: Sequence[Arguments]) -> float:
    """The figure, from what is `unmasked` of each batch."""
    values = zip(*(nest.flatten(given) for given, _ in batches), strict=True)
    rows = zip(*(numbers for _, numbers in batches), strict=True)
    given = nest.unflatten(batches[0][0], map(joined, values, rows))
    pair = given.pop("output"), given.pop("target")
    truth_first = next(iter(inspect.signature(metric.function).parameters)) == "y_true"
    value = metric.function(*(pair[::-1] if truth_first else pair), **given)
    if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
        raise ValueError(f"the metric {name!r} must return one number, got {value!r:.60}")
    return float(value)
