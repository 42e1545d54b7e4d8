"""Attention to a window of the latest steps."""

import math

from odin.graph import sizes
from odin.graph.ops.activations import softmax
from odin.graph.ops.arithmetic import minimum
from odin.graph.ops.composite import composite
from odin.graph.ops.gathering import gather
from odin.graph.ops.logic import where
from odin.graph.ops.tiling import extend
from odin.graph.primitives.deferred import COMPOSITE
from odin.graph.primitives.leaves import IOTA, size_tensor
from odin.graph.primitives.movement import narrow, reshape, swap
from odin.graph.tensor import Tensor

_LEAST_BLOCK = 16  # steps; smaller products would mostly be overhead


@composite
def window_attention(queries: Tensor, keys: Tensor, values: Tensor, valid: Tensor) -> Tensor:
    """Step `t` of `queries`, `(batch, time, heads, size)`, sees `window` steps from `t` on.

    So `keys` and `values` are `window - 1` steps longer, as is the bool `valid`, `(batch, steps)`.
    The queries go in blocks, and each block meets only the keys that some of it sees.
    """
    batch, time, *features = queries.dims
    past = keys.dims[1] - time
    block = sizes.maximum(sizes.minimum(time, sizes.maximum(past, _LEAST_BLOCK)), 1)
    count = sizes.floordiv(time + block - 1, block)
    queries = extend(queries, 1, 0, count * block - time, (0, 0))
    queries = reshape(queries, (batch, count, block, *features))

    offsets = IOTA(size=block + past)
    positions = IOTA(size=count)[:, None] * size_tensor(block) + offsets
    positions = minimum(positions, size_tensor(time + past - 1))  # the last block may be short
    keys, values = (swap(gather(x, positions, 1), 2, 3) for x in (keys, values))
    distance = offsets - IOTA(size=block)[:, None]
    seen = (distance >= 0) & (distance <= size_tensor(past))
    seen = seen & gather(valid, positions, 1)[:, :, None, None]

    weights = softmax(where(seen, swap(queries, 2, 3) @ keys.mT, -math.inf))
    heads = reshape(swap(weights @ values, 2, 3), (batch, count * block, *features))
    return narrow(heads, 1, 0, time)


def is_window_attention(node: Tensor) -> bool:
    """Whether `node` is that op, which a stream takes whole."""
    return node.op is COMPOSITE and node.attrs["loop"].name == window_attention.__name__
