"""What training needs to know of an imported graph: its weights, and where gradients differ."""

from collections.abc import Iterator
from typing import NamedTuple

from odin.frontends.tensorflow.graph import Graph, origins

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")


class Weight(NamedTuple):
    """What a `Const` node was in the source: a variable with this `name`."""

    name: str
    trainable: bool


def guessed_weights(graph: Graph) -> dict[str, Weight]:
    """The weights of a graph that came without a list of them, by the names of their nodes.

    They are what it reads as variables or, if it is frozen, its constants that have an axis.
    """
    constants = {node.name: node.attrs.get("value") for node in graph.nodes if node.op == "Const"}
    names = _read_as_variables(graph).intersection(constants)
    names = names or {name for name, value in constants.items() if getattr(value, "ndim", 0)}
    statistics = _statistics(graph)
    return {name: Weight(name, name not in statistics) for name in names}


def _read_as_variables(graph: Graph) -> set[str]:
    names: set[str] = set()
    for node in graph.nodes:
        names.update(node.inputs[:1] if node.op in _READS else ())
        for body in node.bodies:
            inside = _read_as_variables(body)
            # A body takes the last inputs of its node.
            pairs = zip(reversed(node.inputs), reversed(body.inputs), strict=False)
            names.update(name for name, argument in pairs if argument in inside)
    return names


def _statistics(graph: Graph) -> set[str]:
    """The statistics of batch norms, fused or as `mean * (rsqrt(variance + e) * scale)`."""
    copied = origins(graph.nodes, also=("Cast", "Reshape"))
    inputs = {node.name: [copied.get(x, x) for x in node.inputs] for node in graph.nodes}
    found: list[str] = []
    gains: set[str] = set()
    for node in graph.nodes:
        first, *rest = inputs[node.name] or [""]
        if node.op.startswith("FusedBatchNorm"):
            found += rest[2:]
        elif node.op == "Rsqrt":
            found += inputs.get(first, [])[:1]
            gains.add(node.name)
        elif node.op == "Mul" and first in gains:
            gains.add(node.name)
        elif node.op == "Mul" and gains.intersection(rest):
            found.append(first)
    return set(found)


def custom_gradients(graph: Graph) -> Iterator[str]:
    """The nodes that have a gradient of their own, but for that of `x * sigmoid(y)`.

    TensorFlow's SiLU has one only to save memory.
    """
    made = {node.name: node for node in graph.nodes}
    sigmoids = {node.name for node in graph.nodes if node.op == "Sigmoid"}
    for node in graph.nodes:
        for body in node.bodies:
            yield from custom_gradients(body)
        if node.attrs.get("custom_gradient"):
            result = made.get(node.inputs[0])
            if result is None or result.op != "Mul" or sigmoids.isdisjoint(result.inputs):
                yield node.name
