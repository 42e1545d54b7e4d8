"""Turns a ``GraphDef`` into a `Graph`: calls inlined, variables frozen, dead nodes dropped."""

import graphlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from odin.frontends.tensorflow import ops  # noqa: F401  (fills the table)
from odin.frontends.tensorflow.graph import DTYPES, Graph, Node, needed, origins, tensor_name
from odin.frontends.tensorflow.registry import BUILTIN, REGISTERED, handled_attributes

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
# Attributes that say how to compute a result, or what its shape is, but never change it.
_HINTS = {
    *("a_is_sparse", "b_is_sparse", "grad_a", "grad_b", "grad_x", "grad_y", "sparse_gradient"),
    *("output_shapes", "parallel_iterations", "use_cudnn_on_gpu", "validate_indices"),
}


def convert(
    graph_def: Any, inputs: list[str], outputs: list[str], constants: dict[str, np.ndarray | None]
) -> Graph:
    """Convert the part from the placeholders `inputs` to the tensors `outputs`.

    `constants` gives the values of the other placeholders: captured tensors and variables.
    """
    nodes = [_constant(name, value) for name, value in constants.items()]
    scope = {name: name for name in (*inputs, *constants)}
    _Converter(graph_def).add([n for n in graph_def.node if n.name not in scope], scope, "", nodes)
    outputs = [scope[name.removesuffix(":0")] for name in outputs]
    live = needed(nodes, outputs, set())
    # A write matters only if the outputs read that variable (unlike, say, an unused random seed).
    read = {node.name for node in live}
    return Graph(inputs, live + [n for n, target in _writes(nodes) if target in read], outputs)


def _constant(name: str, value: np.ndarray | None) -> Node:
    if value is None:  # not an op, so that it is reported if anything needs it
        return Node(name, "CapturedResource", [], [None], {})
    dtype = "string" if value.dtype == object else value.dtype.name
    return Node(name, "Const", [], [dtype], {"value": _plain(value)})


def _plain(array: np.ndarray) -> np.ndarray:
    """`array` in a dtype of NumPy's own, which bfloat16 is not."""
    return np.asarray(array, DTYPES.get(array.dtype.name))


def op_def(name: str) -> Any:
    """TensorFlow's declaration of an op, or None for one that is not built into it."""
    try:
        return tf.compat.v1.get_default_graph().op_def_for_type(name)
    except RuntimeError:
        return None


def _writes(nodes: list[Node]) -> Iterable[tuple[Node, str]]:
    """Each node that changes a variable, with the name of the tensor that is the variable."""
    origin = origins(nodes)
    for node in nodes:
        if node.inputs and _is_write(node):
            yield node, origin.get(node.inputs[0], node.inputs[0])
        elif writes := [w for body in node.bodies for w, _ in _writes(body.nodes)]:
            # Which variable a loop or a branch changes is not traced, so any may be the one.
            for name in node.inputs:
                yield writes[0], origin.get(name, name)


def _is_write(node: Node) -> bool:
    if node.dtypes:  # a write to one of TensorFlow 1's variables gives that variable as its result
        return any(arg.is_ref for arg in getattr(op_def(node.op), "output_arg", ()))
    return node.op.startswith(("Assign", "Resource"))


class _Converter:
    def __init__(self, graph_def: Any) -> None:
        self.functions = {f.signature.name: f for f in graph_def.library.function}
        self.active: list[str] = []

    def add(self, protos: Any, scope: dict[str, str], prefix: str, nodes: list[Node]) -> None:
        """Append `protos` to `nodes`. `scope` maps TensorFlow's references to tensor names."""
        for proto in _in_order(protos):
            inputs = [scope[name.removesuffix(":0")] for name in _data_inputs(proto)]
            callee = proto.attr["f"].func.name if proto.op in _CALLS else proto.op
            if callee in self.functions:
                results = self.call(callee, inputs, f"{prefix}{proto.name}/", nodes)
                groups = [("output", len(results))]
                if proto.op not in _CALLS:
                    groups = [(arg.name, 1) for arg in self.functions[callee].signature.output_arg]
            else:
                node, groups = self.node(proto, prefix + proto.name, inputs, protos)
                nodes.append(node)
                results = node.outputs
            # A graph refers to a result as "node:1", and a function as "node:group:1".
            grouped = [f"{group}:{i}" for group, count in groups for i in range(count)]
            for index, (key, result) in enumerate(zip(grouped, results, strict=True)):
                scope[tensor_name(proto.name, index)] = result
                scope[f"{proto.name}:{key}".removesuffix(":0")] = result

    def call(self, name: str, inputs: list[str], prefix: str, nodes: list[Node]) -> list[str]:
        if name in self.active:
            raise ValueError(f"the TensorFlow function {name!r} calls itself; write it as a loop.")
        function = self.functions[name]
        signature = function.signature
        scope = {arg.name: tensor for arg, tensor in zip(signature.input_arg, inputs, strict=True)}
        self.active.append(name)
        self.add(function.node_def, scope, prefix, nodes)
        self.active.pop()
        return [scope[function.ret[arg.name].removesuffix(":0")] for arg in signature.output_arg]

    def body(self, name: str) -> Graph:
        inputs = [arg.name for arg in self.functions[name].signature.input_arg]
        nodes: list[Node] = []
        outputs = self.call(name, inputs, "", nodes)
        # Writes stay, so that they are reported.
        writes = [node for node, _ in _writes(nodes)]
        return Graph(inputs, needed(nodes, outputs, set()) + writes[:1], outputs)

    def node(
        self, proto: Any, name: str, inputs: list[str], siblings: Any
    ) -> tuple[Node, list[tuple[str, int]]]:
        """Return the node, and the name and length of each group of its results."""
        declared = op_def(proto.op)
        attrs = {key: value for key, value in proto.attr.items() if not key.startswith("_")}
        if declared is None:
            groups = _used_groups(proto.name, siblings)
            dtypes: list[str | None] = [None] * sum(count for _, count in groups)
        else:
            attrs = _defaults(declared) | attrs
            types = {arg.name: _arg_dtypes(arg, attrs) for arg in declared.output_arg}
            groups = [(group, len(members)) for group, members in types.items()]
            dtypes = [dtype for members in types.values() for dtype in members]
            if proto.op in BUILTIN and proto.op not in REGISTERED:
                attrs = _significant(declared, attrs)
        values = {key: self.attribute(value) for key, value in sorted(attrs.items())}
        if proto.op == "IdentityN" and "_gradient_op_type" in proto.attr:
            values["custom_gradient"] = True
        return Node(name, proto.op, inputs, dtypes, values), groups

    def attribute(self, proto: Any) -> Any:
        kind = proto.WhichOneof("value")
        if kind == "list":
            return [self.value(f.name, v) for f, items in proto.list.ListFields() for v in items]
        return None if kind is None else self.value(kind, getattr(proto, kind))

    def value(self, kind: str, value: Any) -> Any:
        match kind:
            case "s":
                return value.decode(errors="surrogateescape")
            case "type":
                return tf.as_dtype(value).name
            case "shape":
                return None if value.unknown_rank else tf.TensorShape(value).as_list()
            case "tensor":
                return _plain(np.asarray(tf.make_ndarray(value)))
            case "func":
                return self.body(value.name) if value.name else None
        return value


def _data_inputs(proto: Any) -> list[str]:
    # A lowered loop has a cycle. Without this edge, its ops can be reported like any others.
    return [] if proto.op == "NextIteration" else [n for n in proto.input if n[:1] != "^"]


def _in_order(protos: Any) -> list[Any]:
    by_name = {proto.name: proto for proto in protos}
    edges = {
        proto.name: [name.lstrip("^").partition(":")[0] for name in proto.input]
        for proto in protos
        if proto.op != "NextIteration"
    }
    order = graphlib.TopologicalSorter(dict.fromkeys(by_name, ()) | edges).static_order()
    return [by_name[name] for name in order if name in by_name]


def _used_groups(name: str, siblings: Any) -> list[tuple[str, int]]:
    """The results of an op that TensorFlow does not know, judged by how they are used."""
    used = [ref.partition(":") for proto in siblings for ref in proto.input]
    indices = [int(index) for node, _, index in used if node == name and index.isdigit()]
    return [("output", 1 + max(indices, default=0))]


def _defaults(declared: Any) -> dict[str, Any]:
    return {
        attr.name: attr.default_value for attr in declared.attr if attr.HasField("default_value")
    }


def _arg_dtypes(arg: Any, attrs: dict[str, Any]) -> list[str | None]:
    if arg.type_list_attr:
        types = list(attrs[arg.type_list_attr].list.type)
    else:
        count = attrs[arg.number_attr].i if arg.number_attr else 1
        types = [attrs[arg.type_attr].type if arg.type_attr else arg.type] * count
    names = [tf.as_dtype(dtype).name for dtype in types]
    return [None if name in ("resource", "variant") else name for name in names]


def _significant(declared: Any, attrs: dict[str, Any]) -> dict[str, Any]:
    """Drop the attributes that a built-in op may ignore; it must handle all that remain."""
    handled, defaults = handled_attributes(declared.name), _defaults(declared)
    implied = {arg.number_attr for arg in declared.input_arg}
    implied |= {attr.name for attr in declared.attr if "type" in attr.type}
    return {
        key: value
        for key, value in attrs.items()
        if key in handled or not (key in implied or key in _HINTS or value == defaults.get(key))
    }
