"""`eval`: the values of tensors, without keeping a function."""

from collections.abc import Mapping
from typing import Any

from odin.backend.function import Function
from odin.graph import walk
from odin.graph.tensor import Tensor
from odin.utils import nest


def eval(tensors: Any, feed: Mapping[Any, Any] | None = None) -> Any:
    """Compute a tensor, or a nest of them. It compiles each time: for repeated use see `function`.

    `feed` maps tensors (inner ones too), or the names of placeholders, to their arrays.
    """
    if not isinstance(feed, Mapping | None):
        raise TypeError(f"feed must be a dict from tensors to arrays, got {type(feed).__name__}")
    feed = feed or {}
    inputs = [_named(key, tensors) if isinstance(key, str) else key for key in feed]
    return Function(inputs, tensors)(*feed.values())


def _named(name: str, tensors: Any) -> Tensor:
    known = walk.placeholders(x for x in nest.flatten(tensors) if isinstance(x, Tensor))
    matches = [x for x in known if x.name == name]
    if len(matches) != 1:
        raise ValueError(
            f"feed names {name!r}, but {len(matches)} of the placeholders have that name: {known}"
        )
    return matches[0]


Tensor.evaluator = staticmethod(eval)
