"""From a graph to JSON data and named arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from odin.graph import sizes, walk
from odin.graph.primitives.leaves import NOISE
from odin.graph.requirements import Requirement
from odin.graph.roles import Role
from odin.graph.serialize.schema import ATTRIBUTES, LOOP_PARTS
from odin.graph.sizes import Atom, Dim, Symbol
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable


def encode(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the graph as JSON data, and the values of its variables and constants.

    `inputs` are distinct placeholders, among them all that `outputs` need.
    """
    # Bodies go in the same list, since the compiler merges loops by the nodes that they share.
    order = list(dict.fromkeys([*inputs, *walk.with_bodies(walk.toposort(outputs))]))
    encoder = _Encoder(inputs, order)
    placeholders = [{"shape": list(x.shape), "dtype": x.dtype, **_labels(x)} for x in inputs]
    nodes = [encoder.node(node) for node in order[len(inputs) :]]
    data = {
        "placeholders": placeholders,
        "atoms": encoder.atoms,
        "noises": len(encoder.noise_keys),
        "nodes": nodes,
        "outputs": [encoder.numbers[x] for x in outputs],
    }
    return data, encoder.arrays


def _labels(node: Tensor) -> dict[str, Any]:
    labels = {"name": node.name, "roles": [_lineage(role) for role in node.roles]}
    return {key: value for key, value in labels.items() if value}


def _lineage(role: Role | None) -> list[str]:
    return [] if role is None else [*_lineage(role.parent), role.name]


class _Encoder:
    def __init__(self, inputs: Sequence[Tensor], order: Sequence[Tensor]) -> None:
        self.inputs = set(inputs)
        self.numbers = {node: number for number, node in enumerate(order)}
        self.arrays: dict[str, np.ndarray] = {}
        self.scalars: dict[tuple[str, bytes], str] = {}
        self.atoms: list[dict[str, Any]] = []
        self.atom_numbers: dict[Atom, int] = {}
        self.sort_keys: dict[Atom, tuple[Any, ...]] = {}
        keys = sorted({node.attrs["key"] for node in order if node.op is NOISE})
        self.noise_keys = {key: rank for rank, key in enumerate(keys)}

    def node(self, node: Tensor) -> dict[str, Any]:
        if isinstance(node, Variable):
            attrs = {"value": self.store(node.get_value(), node.name)}
        else:
            attrs = {key: self.attribute(key, value) for key, value in node.attrs.items()}
        parts = {"inputs": [self.numbers[x] for x in node.inputs], "attrs": attrs}
        return {"op": node.op.name, **{k: v for k, v in parts.items() if v}, **_labels(node)}

    def attribute(self, key: str, value: Any) -> Any:
        match ATTRIBUTES[key]:
            case "integer":
                return int(value)
            case "integers":
                return [int(item) for item in value]
            case "size":
                return self.size(value)
            case "shape":
                return [self.size(item) for item in value]
            case "noise":
                return self.noise_keys[value]
            case "loop":
                parts = {p: [self.numbers[x] for x in getattr(value, p)] for p in LOOP_PARTS}
                extras = {"limit": self.numbers.get(value.limit), "recompute": value.recompute}
                extras["nonlinear"] = value.nonlinear
                extras = {key: item for key, item in extras.items() if item is not None}
                return {"name": value.name, "reverse": value.reverse, **parts, **extras}
            case "requirements":
                return [self.requirement(item) for item in value if self.can_check(item)]
            case "array" | "levels":
                return self.constant(value)
        return value

    def store(self, array: np.ndarray, name: str | None = None) -> str:
        key = f"{len(self.arrays)}.{name}" if name else str(len(self.arrays))
        self.arrays[key] = array
        return key

    def constant(self, array: np.ndarray) -> str:
        if array.ndim:
            return self.store(array)
        content = array.dtype.name, array.tobytes()
        if content not in self.scalars:
            self.scalars[content] = self.store(array)
        return self.scalars[content]

    def can_check(self, requirement: Requirement) -> bool:
        """False if it compares with a placeholder that is no input, which no call will give."""
        symbols = sizes.symbols(requirement.left) | sizes.symbols(requirement.right)
        return all(symbol.source in self.inputs for symbol in symbols)

    def requirement(self, requirement: Requirement) -> dict[str, Any]:
        def shown(item: Any) -> Any:
            if isinstance(item, tuple):
                return [shown(size) for size in item]
            known = all(symbol.source in self.inputs for symbol in sizes.symbols(item))
            return self.size(item) if known else None

        return {
            "left": self.size(requirement.left),
            "right": self.size(requirement.right),
            "exact": requirement.exact,
            "message": requirement.message,
            "shown": [shown(item) for item in requirement.shown],
            "is_index": requirement.is_index,
        }

    def size(self, size: Dim) -> Any:
        if not isinstance(size, sizes.Size):
            return int(size)
        return {"terms": [[factor, *map(self.atom, atoms)] for factor, atoms in self.terms(size)]}

    def terms(self, size: Dim) -> list[tuple[int, list[Atom]]]:
        """The terms in an order that depends on their content alone, unlike that of a set."""
        terms = [
            (factor, sorted((atom for atom, n in monomial for _ in range(n)), key=self.sort_key))
            for monomial, factor in sizes.terms_of(size).items()
        ]
        return sorted(terms, key=lambda term: [*map(self.sort_key, term[1])])

    def sort_key(self, atom: Atom) -> tuple[Any, ...]:
        if isinstance(atom, Symbol):
            return "", self.numbers[atom.source], atom.axis or 0
        if atom not in self.sort_keys:
            self.sort_keys[atom] = (
                atom.function,
                *(
                    [(factor, [*map(self.sort_key, atoms)]) for factor, atoms in self.terms(side)]
                    for side in (atom.left, atom.right)
                ),
            )
        return self.sort_keys[atom]

    def atom(self, atom: Atom) -> int:
        if atom not in self.atom_numbers:
            entry: dict[str, Any]
            if isinstance(atom, Symbol):
                entry = {"placeholder": self.numbers[atom.source], "axis": atom.axis}
            else:
                left, right = self.size(atom.left), self.size(atom.right)
                entry = {"function": atom.function, "left": left, "right": right}
            self.atom_numbers[atom] = len(self.atoms)
            self.atoms.append(entry)
        return self.atom_numbers[atom]
