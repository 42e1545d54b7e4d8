"""From untrusted JSON data to a graph."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from odin.graph import walk
from odin.graph.dtypes import DTYPES, INT8
from odin.graph.ops.creation import placeholder
from odin.graph.primitives.deferred import GRADIENT_RESULT, LOOP_GRADIENT
from odin.graph.primitives.definition import PRIMITIVES
from odin.graph.primitives.leaves import ARGUMENT, NOISE, PLACEHOLDER, VARIABLE
from odin.graph.primitives.scan import RESULT, SEVERAL, Loop
from odin.graph.requirements import Requirement
from odin.graph.roles import Role, add_role
from odin.graph.serialize import schema
from odin.graph.serialize.size_table import SizeTable
from odin.graph.serialize.validation import expect, field, pick
from odin.graph.tensor import Tensor, next_serial
from odin.graph.variable import Variable

_DTYPE: Any = Literal[DTYPES]


def decode(data: Any, arrays: Mapping[str, np.ndarray]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the inputs and outputs of the graph that `encode` described, as new tensors.

    Raises `ValueError`, naming the place, for anything that is not a sound graph.
    """
    entries = field(data, "placeholders", list, "the graph")
    inputs = [_placeholder(entry, f"placeholder {n}") for n, entry in enumerate(entries)]
    decoder = _Decoder(data, arrays, inputs)
    entries = field(data, "nodes", list, "the graph")
    decoder.spend(len(entries))
    for entry in entries:
        decoder.add(entry)
    outputs = _values(decoder.nodes, data, "outputs", "the graph")
    if any(node.op is ARGUMENT for node in walk.toposort(outputs)):
        raise ValueError("an output of the graph uses the argument of a loop outside that loop")
    return inputs, list(outputs)


def _placeholder(entry: Any, place: str) -> Tensor:
    shape = field(entry, "shape", list[int | None], place)
    if len(shape) > schema.MAX_RANK or any(size is not None and size < 0 for size in shape):
        raise ValueError(f"{place} has a negative size, or more than {schema.MAX_RANK} axes")
    return _label(placeholder(shape, field(entry, "dtype", _DTYPE, place)), entry, place)


def _label(node: Tensor, entry: dict[str, Any], place: str) -> Tensor:
    node.name = expect(entry.get("name"), str | None, f"the name of {place}")
    lineages = expect(entry.get("roles", []), list[list[str]], f"the roles of {place}")
    for names in [*lineages, lineages] if lineages else ():
        if not 0 < len(names) <= schema.MAX_ROLES or "" in names:
            raise ValueError(f"{place} has an empty role, or over {schema.MAX_ROLES} of them")
    for names in lineages:
        role = Role(names[0])
        for name in names[1:]:
            role = Role(name, role)
        add_role(node, role)
    return node


def _values(nodes: Sequence[Tensor], data: Any, key: str, place: str) -> tuple[Tensor, ...]:
    found = tuple(
        pick(nodes, n, f"one of the {key} of {place}") for n in field(data, key, list, place)
    )
    if any(node.dtype == SEVERAL for node in found):
        raise ValueError(f"one of the {key} of {place} is a loop, not one of its results")
    return found


def _integer(value: Any, place: str) -> int:
    number: int = expect(value, int, place)
    if abs(number) > schema.MAX_ELEMENTS:
        raise ValueError(f"{place} is beyond the limit of {schema.MAX_ELEMENTS}")
    return number


class _StoredBody(NamedTuple):
    """A loop's body, with those of the loops inside it."""

    size: int
    depth: int
    arguments: set[Tensor]


class _Decoder:
    def __init__(self, data: Any, arrays: Mapping[str, np.ndarray], inputs: list[Tensor]) -> None:
        self.arrays = arrays
        self.taken: set[str] = set()
        self.nodes = inputs.copy()
        self.bodies: dict[Loop, _StoredBody] = {}
        self.count = 0
        self.sizes = SizeTable(field(data, "atoms", list, "the graph"), inputs)
        for x in inputs:
            self.sizes.check_shape(x.dims)
        noises = field(data, "noises", int, "the graph")
        self.spend(len(inputs) + max(noises, 0))
        # New keys, in the old order, keep this graph's noise apart from that of other graphs.
        self.noise_keys = [next_serial() for _ in range(noises)]

    def spend(self, nodes: int) -> None:
        self.count += nodes
        if self.count > schema.MAX_NODES:
            raise ValueError(f"the graph has more than {schema.MAX_NODES} nodes")

    def add(self, entry: Any) -> None:
        """Append a node. It sees only earlier ones, so no cycle can be written."""
        try:
            self.nodes.append(_label(self.node(entry), entry, "it"))
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(f"node {len(self.nodes)}: {error}") from None

    def node(self, entry: Any) -> Tensor:
        name = field(entry, "op", str, "it")
        if name not in schema.OPS:
            raise ValueError(f"the op {name[:40]!r} is unknown")
        op = PRIMITIVES[name]
        if op in (RESULT, LOOP_GRADIENT, GRADIENT_RESULT):
            inputs = [pick(self.nodes, n, "an input") for n in field(entry, "inputs", list, name)]
        else:
            inputs = list(_values(self.nodes, {"inputs": []} | entry, "inputs", name))
        encoded = expect(entry.get("attrs", {}), dict, f"the attributes of {name}")
        if op is VARIABLE:
            return self.variable(encoded, inputs)
        attrs = {key: self.attribute(key, value) for key, value in encoded.items()}
        self.sizes.charge_operands([x.dims for x in inputs])
        node = op(*inputs, **attrs)
        self.sizes.check_shape(node.dims)
        if node.dtype == INT8:
            raise ValueError(f"unknown dtype {INT8!r}")
        if op is LOOP_GRADIENT:
            self.spend_on_gradient(node)
        return node

    def spend_on_gradient(self, gradient: Tensor) -> None:
        """Count the nodes that a pass will build. Each order of derivative about triples them."""
        subject, factor = gradient, 1
        while subject.op is LOOP_GRADIENT:
            subject, factor = subject.inputs[0], factor * 3
        self.spend(factor * self.bodies[subject.attrs["loop"]].size)

    def variable(self, attrs: dict[str, Any], inputs: list[Tensor]) -> Variable:
        key = field(attrs, "value", str, "a variable")
        # Each variable copies its array, so sharing one would multiply the memory needed.
        if inputs or len(attrs) > 1 or key in self.taken:
            raise ValueError("a variable has only a value, which no other variable has")
        self.taken.add(key)
        return Variable(self.array(key))

    def array(self, key: Any, dtypes: Any = _DTYPE) -> np.ndarray:
        if expect(key, str, "an array's name") not in self.arrays:
            raise ValueError(f"the file lacks the array {key[:40]!r}")
        array = self.arrays[key]
        expect(array.dtype.name, dtypes, f"the dtype of array {key[:40]!r}")
        self.sizes.check_shape(array.shape)
        view = array.view()
        view.flags.writeable = False
        return view

    def attribute(self, key: str, value: Any) -> Any:
        place = f"attribute {key[:40]!r}"
        match schema.ATTRIBUTES.get(key):
            case "integer":
                return _integer(value, place)
            case "integers":
                return tuple(_integer(item, place) for item in expect(value, list, place))
            case "size":
                return self.sizes.shape([value], place)[0]
            case "shape":
                return self.sizes.shape(value, place)
            case "text":
                return expect(value, str, place)
            case "flag":
                return expect(value, bool, place)
            case "device":
                if value is None or re.fullmatch(r"cpu|gpu(:\d{1,4})?", expect(value, str, place)):
                    return value
                raise ValueError(f"{place} must be cpu, gpu or gpu:N")
            case "noise":
                return pick(self.noise_keys, value, place)
            case "loop":
                return self.loop(value)
            case "requirements":
                self.sizes.spend(len(expect(value, list, place)) ** 2)  # compared pair by pair
                return tuple(map(self.requirement, value))
            case "array":
                return self.array(value)
            case "levels":
                return self.array(value, Literal[INT8])
        raise ValueError(f"{place} is unknown")

    def loop(self, data: Any) -> Loop:
        name = field(data, "name", str, "a loop")
        place = f"loop {name[:40]!r}"
        parts: dict[str, Any] = {p: _values(self.nodes, data, p, place) for p in schema.LOOP_PARTS}
        if "limit" in data:
            parts["limit"] = pick(self.nodes, data["limit"], f"the limit of {place}")
        if (interval := expect(data.get("recompute"), bool | int | None, place)) is not None:
            parts["recompute"] = (
                interval if isinstance(interval, bool) else max(_integer(interval, place), 1)
            )
        parts["nonlinear"] = expect(data.get("nonlinear"), str | None, place)
        loop = Loop(**parts, reverse=field(data, "reverse", bool, place), name=name)
        body = walk.body(loop)
        leaves = {node for node in body if node.op in (ARGUMENT, PLACEHOLDER, VARIABLE, NOISE)}
        arguments = {node for node in loop.arguments if node.op is ARGUMENT}
        if leaves != arguments or len(arguments) != len(loop.arguments):
            raise ValueError(f"the body of {place} must start from its own, distinct arguments")
        inner = [self.bodies[node.attrs["loop"]] for node in body if "loop" in node.attrs]
        # Loops may share bodies, so a short file could stand for a huge graph.
        size = len(body) + sum(nested.size for nested in inner)
        self.spend(size)
        depth = 1 + max((nested.depth for nested in inner), default=0)
        if depth > schema.MAX_LOOP_DEPTH:
            raise ValueError(f"loops nest more than {schema.MAX_LOOP_DEPTH} deep")
        taken = [argument for nested in inner for argument in nested.arguments]
        if not arguments.isdisjoint(taken):
            raise ValueError(f"{place} shares an argument with a loop inside it")
        self.bodies[loop] = _StoredBody(size, depth, arguments.union(taken))
        return loop

    def requirement(self, data: Any) -> Requirement:
        place = "a requirement"

        def size(item: Any) -> Any:
            return None if item is None else self.sizes.size(item, place)

        return Requirement(
            size(field(data, "left", int | dict, place)),
            size(field(data, "right", int | dict, place)),
            field(data, "exact", bool, place),
            field(data, "message", str, place),
            tuple(
                tuple(map(size, item)) if isinstance(item, list) else size(item)
                for item in field(data, "shown", list, place)
            ),
            field(data, "is_index", bool, place),
        )
