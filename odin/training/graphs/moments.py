"""Batch norm over a whole batch, when its rows run in several groups.

Each group gives the sums behind its own mean and variance, and is fed those of all groups.
"""

from typing import Any, NamedTuple

from odin import backend as K
from odin.graph import walk
from odin.graph.tensor import Tensor
from odin.nnet.layers.normalization import MOMENT
from odin.utils import nest


class Moments(NamedTuple):
    """For each of so many `calls` of batch norm: the count, the sums and the sums of squares.

    `own` are a group's, and `total` is the placeholder for those of the batch. While that holds
    zeros for a call, the group uses its own. Each pass over the groups settles one more call.
    """

    calls: int
    own: Tensor
    total: Tensor


def none_shared() -> Moments:
    """For a graph in which each batch norm sees its whole batch."""
    return Moments(0, K.zeros((0,), "float64"), K.placeholder((0,), "float64"))


def with_shared_moments(values: Any) -> tuple[Any, Moments]:
    """The nest `values`, with each batch norm's statistics taken from the total of the moments."""
    tensors = nest.flatten(values)
    marked = {x.tags[MOMENT]: x for x in walk.toposort(tensors) if MOMENT in x.tags}
    widths = {call: len(x) for (call, name), x in marked.items() if name == "mean"}
    if not widths:
        return values, none_shared()
    total = K.placeholder((sum(1 + 2 * width for width in widths.values()),), "float64")
    shared: dict[tuple[int, str], Tensor] = {}
    start = 0
    for call, width in widths.items():
        count, end = total[start], start + 1 + 2 * width
        mean, square = K.split(total[start + 1 : end] / K.maximum(count, 1), 2)
        variance = K.maximum(square - K.square(mean), 0)
        shared |= {(call, "count"): count, (call, "mean"): mean, (call, "variance"): variance}
        start = end

    own: dict[tuple[int, str], Tensor] = {}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        new = walk.remake(node, inputs)
        if (key := node.tags.get(MOMENT)) is None:
            return new
        own[key] = K.cast(new, "float64")
        return K.where(shared[key[0], "count"] > 0, K.cast(shared[key], node.dtype), new)

    results = walk.transform(tensors, visit)
    sums = []
    for call in widths:
        count, mean, variance = (own[call, name] for name in ("count", "mean", "variance"))
        sums += [count[None], count * mean, count * (variance + K.square(mean))]
    return nest.unflatten(values, results), Moments(len(widths), K.concatenate(sums), total)
