"""Batches from a loader such as PyTorch's, which turns each tuple in its examples into a list.

Anywhere else a list holds rows: `[a, b]` is two sequences, and not two inputs.
"""

import warnings
from typing import Any

import numpy as np

from odin.utils import nest


def is_collated(loader: Any, batch: Any, targets: bool) -> bool:
    """Whether the lists in `batch`, the first of `loader`, stand for tuples."""
    if not isinstance(batch, list):
        return False
    collate = getattr(loader, "collate_fn", None)
    if getattr(collate, "__name__", None) == "default_collate":
        return True
    leaves = nest.flatten(batch)
    shapes = {tuple(getattr(leaf, "shape", ())) for leaf in leaves}
    if len(batch) > 3 or () in shapes or len({shape[0] for shape in shapes}) != 1:
        return False  # These are not the parts of one batch.
    if targets:  # An array among the parts shows that their common length counts rows.
        plain = any(hasattr(part, "shape") or isinstance(part, dict) for part in batch)
    else:  # Sequences of one length would have one shape.
        plain = len(shapes) > 1
    if plain or (collate is None and not any(isinstance(leaf, np.ndarray) for leaf in leaves)):
        return True
    warnings.warn(
        "a batch holds a list of arrays of one length, which is taken as the rows of one array. "
        "If so, stack them with numpy.stack. Give several inputs or targets as a tuple, and give "
        "predict its inputs alone.",
        stacklevel=2,
    )
    return False


def with_tuples(batch: Any) -> Any:
    """A collated batch in the structure that its examples had."""
    return tuple(tuple(part) if isinstance(part, list) else part for part in batch)
