"""What defines an op: a function in the model, or ONNX's schema, which may hold a function too."""

import functools
import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.files import domain_of
from odin.utils.tensorfile import FormatError

MOST_NODES = 2**20
"""The limit on the nodes that the calls of a model's functions stand for."""
_OLDEST = 7  # before this opset, broadcasting and much else had other meanings
# Keras writes these TensorFlow ops as they are, in opsets that lack them.
_LIKE_EXP = ("Erfc", "Expm1", "Log1p")
Key = tuple[str, str, str]


def key_of(node: Any) -> Key:
    """Which of the model's functions `node` would call."""
    return domain_of(node), node.op_type, node.overload


def inner_nodes(node: Any) -> Iterator[Any]:
    """The nodes of the graphs among the attributes of `node`."""
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield from attribute.g.node


def all_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """`nodes`, and those of the graphs inside them."""
    for node in nodes:
        yield node
        yield from all_nodes(inner_nodes(node))


def _keys(nodes: Iterable[Any]) -> Iterator[Key]:
    return map(key_of, all_nodes(nodes))


def local_functions(model: Any) -> dict[Key, Any]:
    """The functions of `model`. It raises if they call themselves, or stand for too many nodes."""
    functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
    calls = {key: list(_keys(function.node)) for key, function in functions.items()}
    counts: dict[Key, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            counts[key] = min(1 + sum(counts[x] for x in calls.get(key, ())), MOST_NODES + 1)
    except graphlib.CycleError as error:
        raise FormatError("a function of the ONNX model calls itself") from error
    if sum(counts[key] for key in _keys(model.graph.node) if key in functions) > MOST_NODES:
        raise FormatError(f"the model's functions stand for over {MOST_NODES:,} nodes, the limit")
    return functions


def resolved(node: Any, given: Mapping[str, Any] | None) -> Any:
    """`node`, with the attributes `given` to the function around it in place of references."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    del copy.attribute[:]
    for attribute in node.attribute:
        value = (given or {}).get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if value is not None:
            is_passed_graph = value is not attribute and value.type == onnx.AttributeProto.GRAPH
            refuse_unless(not is_passed_graph, "its graph is an attribute of a function")
            copy.attribute.append(value)
            copy.attribute[-1].name = attribute.name
    return copy


@functools.lru_cache(1024)
def schema_of(op: str, opset: int) -> Any:
    """ONNX's description of a standard op."""
    try:
        schema = onnx.defs.get_schema("Exp" if op in _LIKE_EXP else op, opset)
    except onnx.defs.SchemaError as error:
        raise FormatError(f"the ONNX model has opset {opset}, which has no op {op}") from error
    is_outdated = opset < _OLDEST and schema.since_version < schema_of(op, _OLDEST).since_version
    refuse_unless(not is_outdated, f"it is supported only from opset {_OLDEST}")
    refuse_unless(not schema.deprecated, f"ONNX has withdrawn its form of opset {opset}")
    return schema


def tensor_type(dtype: Any, shape: Sequence[int | None]) -> Any:
    """The `TypeProto` of a tensor."""
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def verify(schema: Any, node: Any, types: Sequence[Any]) -> None:
    """Have ONNX check the attributes of `node`, and the number, dtypes and shapes of its inputs.

    It cannot for lists, whose types are None, nor for graphs, which read values from outside.
    PyTorch writes an `STFT` that breaks the rule on its shape, and ONNX Runtime takes that.
    """
    has_graphs = any(x.HasField("g") for x in node.attribute)
    if not (any(x is None for x in types) or has_graphs or node.op_type == "STFT"):
        onnx.shape_inference.infer_node_outputs(
            schema, node, dict(zip(node.input, types, strict=True))
        )


def defaults(schema: Any) -> list[Any]:
    """The attributes that a node of this op has unless it says otherwise."""
    return [x.default_value for x in schema.attributes.values() if x.default_value.name]


def definition(schema: Any, node: Any, types: Sequence[Any], opset: int) -> Any:
    """The function by which ONNX defines the op of `node`, in other ops."""
    fixed = schema.function_opset_versions
    versions = fixed or schema.context_dependent_function_opset_versions
    refuse_unless(versions, f"it is supported only from a later opset than {opset}")
    if fixed:
        body = schema.get_function_with_opset_version(min(versions))
    else:
        body = schema.get_context_dependent_function_with_opset_version(
            min(versions), node.SerializeToString(), [x.SerializeToString() for x in types]
        )
    refuse_unless(body, "ONNX does not define this use of it")
    return onnx.FunctionProto.FromString(body)
