"""An imported graph as plain data, and its form in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from odin.graph.serialize.validation import expect, field

# The NumPy dtype in which callers, files and registered ops see each of TensorFlow's.
DTYPES = {
    name: np.dtype({"string": "object", "bfloat16": "float32"}.get(name, name))
    for name in (
        *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128", "string"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}

COPIES = ("Identity", "ReadVariableOp")


@dataclass
class Node:
    """One op. Its results are named ``name``, ``name:1``, ``name:2`` and so on.

    `dtypes` has one entry per result; ``None`` marks one that is no array (a tensor list).
    """

    name: str
    op: str
    inputs: list[str]
    dtypes: list[str | None]
    attrs: dict[str, Any]

    @property
    def outputs(self) -> list[str]:
        return [tensor_name(self.name, index) for index in range(len(self.dtypes))]

    @property
    def bodies(self) -> list["Graph"]:
        """The graphs that this node runs: a loop's condition and body, or branches."""
        values = [v for a in self.attrs.values() for v in (a if isinstance(a, list) else [a])]
        return [value for value in values if isinstance(value, Graph)]


@dataclass
class Graph:
    """Nodes in running order, from the tensors named `inputs` to those named `outputs`."""

    inputs: list[str]
    nodes: list[Node]
    outputs: list[str]


def tensor_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node


def with_bodies(nodes: list[Node]) -> Iterator[Node]:
    """`nodes`, and those inside their loops and branches."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from with_bodies(body.nodes)


def origins(nodes: list[Node], also: Sequence[str] = ()) -> dict[str, str]:
    """For each tensor that is a copy, or is made by one of the ops `also`, the one under it."""
    found: dict[str, str] = {}
    for node in nodes:
        if node.op in (*COPIES, *also) and node.inputs:
            found[node.name] = found.get(node.inputs[0], node.inputs[0])
    return found


def needed(
    nodes: list[Node], targets: list[str], given: set[str], checks: bool = True
) -> list[Node]:
    """The nodes, in order, that compute `targets` when the tensors in `given` are known."""
    wanted, result = set(targets) - given, []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs) or (checks and is_check(node)):
            result.append(node)
            wanted.update(set(node.inputs) - given)
    return result[::-1]


def is_check(node: Node) -> bool:
    """Whether the node must run even if nothing uses its results."""
    return any(inner.op in ("Assert", "CheckNumerics") for inner in with_bodies([node]))


def encode(graph: Graph, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the graph as JSON data, adding its constants to `arrays`."""
    nodes = [
        vars(node) | {"attrs": {key: _encode_attr(v, arrays) for key, v in node.attrs.items()}}
        for node in graph.nodes
    ]
    return {"inputs": graph.inputs, "nodes": nodes, "outputs": graph.outputs}


def decode(data: Any, arrays: dict[str, np.ndarray]) -> Graph:
    """Rebuild a graph from untrusted JSON data; references must point backwards."""
    inputs = field(data, "inputs", list[str], "a graph")
    outputs = field(data, "outputs", list[str], "a graph")
    known, nodes = set(inputs), []
    for entry in field(data, "nodes", list, "a graph"):
        name = field(entry, "name", str, "a node")
        place = f"node {name!r}"
        attrs = field(entry, "attrs", dict, place)
        node = Node(
            name,
            field(entry, "op", str, place),
            field(entry, "inputs", list[str], place),
            field(entry, "dtypes", list[str | None], place),
            {key: _decode_attr(value, arrays, place) for key, value in attrs.items()},
        )
        _check_known(node.inputs, known, place)
        if known.intersection(node.outputs):
            raise ValueError(f"{place} is defined twice")
        known.update(node.outputs)
        nodes.append(node)
    _check_known(outputs, known, "a graph's output")
    return Graph(inputs, nodes, outputs)


def _check_known(names: list[str], known: set[str], place: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{place} refers to {name!r}, which is not defined before it")


def _encode_attr(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_encode_attr(item, arrays) for item in value]
    if isinstance(value, Graph):
        return {"graph": encode(value, arrays)}
    if not isinstance(value, np.ndarray):
        return value
    # safetensors holds neither strings nor complex128.
    if value.dtype == object:
        return {
            "strings": [item.decode("latin-1") for item in value.flat],
            "shape": list(value.shape),
        }
    key = str(len(arrays))
    if value.dtype == np.complex128:
        arrays[key] = np.stack([value.real, value.imag], axis=-1)
        return {"complex": key}
    arrays[key] = value
    return {"array": key}


def _decode_attr(value: Any, arrays: dict[str, np.ndarray], place: str) -> Any:
    if isinstance(value, list):
        return [_decode_attr(item, arrays, place) for item in value]
    if not isinstance(value, dict):
        return value
    if "graph" in value:
        return decode(value["graph"], arrays)
    if "strings" in value:
        items = [item.encode("latin-1") for item in field(value, "strings", list[str], place)]
        return np.array(items, object).reshape(field(value, "shape", list[int], place))
    key = expect(value.get("array", value.get("complex")), str, f"an array's name in {place}")
    if key not in arrays:
        raise ValueError(f"{place} refers to the array {key!r}, which the file lacks")
    if "array" in value:
        return arrays[key]
    if arrays[key].dtype != np.float64 or arrays[key].shape[-1:] != (2,):
        raise ValueError(f"{place} needs the array {key!r} to hold float64 pairs")
    return arrays[key].view(np.complex128)[..., 0]
