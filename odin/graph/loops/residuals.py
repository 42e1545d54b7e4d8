"""Choose which values of a step are saved for its gradient. The rest are computed again."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

from odin.graph import costs, sizes, walk
from odin.graph.primitives.custom import CUSTOM, CUSTOM_RESULT
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.movement import CONCAT, PAD
from odin.graph.primitives.reductions import MAX, SUM
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.tensor import Tensor

Network = dict[Hashable, dict[Hashable, float]]


def _is_cheap(node: Tensor) -> bool:
    # A maximum is compared with its operand, which an engine may round differently the second
    # time. So it is taken again with that operand, never saved beside it.
    if node.op is SUM:
        terms = sizes.product(node.inputs[0].dims[axis] for axis in node.attrs["axes"])
        return costs.takes_numbers(terms)
    return (
        node.op.elementwise
        or node.op.view
        or node.op in (CONCAT, PAD, GATHER, SCATTER_ADD, MAX, CUSTOM, CUSTOM_RESULT)
    )


def choose_saved(loop: Loop, needed: Sequence[Tensor]) -> list[Tensor]:
    """The fewest elements from which `needed` follows without a product or a sum.

    That is a minimum cut between what cannot be recomputed and `needed`. Of equal cuts, the one
    nearest to `needed` recomputes least: an LSTM saves its gates, not their arguments.
    """
    order = walk.toposort(needed)
    network: Network = defaultdict(lambda: defaultdict(float))
    for node in order:
        if node.op is SCAN:
            continue
        size = (
            math.inf if node.op is CUSTOM else max(sizes.estimate(node.dims), 1)
        )  # it has no value
        network[node, "in"][node, "out"] = size
        if node in loop.carries or (node.inputs and not _is_cheap(node)):
            network["source"][node, "in"] = math.inf
        else:
            for x in node.inputs:
                network[x, "out"][node, "in"] = math.inf
    for node in needed:
        network[node, "out"]["sink"] = math.inf
    for start, ends in list(network.items()):
        for end in list(ends):
            network[end].setdefault(start, 0)

    while "source" in (onward := _paths_to_sink(network)):
        path: list[tuple[Hashable, Hashable]] = [("source", onward["source"])]
        while (end := path[-1][1]) != "sink":
            path.append((end, onward[end]))
        flow = min(network[a][b] for a, b in path)
        for a, b in path:
            network[a][b] -= flow
            network[b][a] += flow
    return [node for node in order if (node, "out") in onward and (node, "in") not in onward]


def _paths_to_sink(network: Network) -> dict[Hashable, Hashable]:
    """For each vertex that can still send flow to the sink, the next vertex on a shortest way."""
    onward: dict[Hashable, Hashable] = {"sink": "sink"}
    queue: deque[Hashable] = deque(["sink"])
    while queue and "source" not in onward:
        end = queue.popleft()
        for start in network[end]:
            if start not in onward and network[start][end] > 0:
                onward[start] = end
                queue.append(start)
    return onward
