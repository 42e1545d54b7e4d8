"""Walk the nodes of an ONNX model, and apply the rule or the definition of each op."""

import functools
import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from odin.frontends.core.folding import UnknownValueError, folded
from odin.frontends.core.lists import TensorList
from odin.frontends.core.loops import ShortStack
from odin.frontends.core.report import Report, refuse_unless
from odin.frontends.core.weights import constant
from odin.frontends.onnx import files, functions
from odin.frontends.onnx.ops import BY_DEFINITION, RULES
from odin.frontends.onnx.stored import StoredArrays
from odin.graph.primitives.elementwise import cast
from odin.graph.tensor import Tensor
from odin.utils.tensorfile import FormatError

MISSING: Any = object()
"""Stands for the result of a node that could not be translated."""
# What a rule, or an op of `K`, raises for a node that makes no sense.
_MISFITS: Any = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError)
_MISFITS += files.ONNX_ERRORS
_SHORT = (
    "if a loop keeps something from each step, their number must follow from constants and "
    "shapes, unless only a Gather on axis 0 reads what it keeps"
)
_signature = functools.cache(inspect.signature)


class _IncompleteError(Exception):
    """A result of a subgraph is `MISSING`, for a reason that is in the report."""


class _Scope(NamedTuple):
    """What the nodes of a graph or of a function see.

    Attributes:
        values: tensors and lists by name. A stored array of a foreign dtype stays an array.
        attributes: those of the call, inside a function.
        caller: the node of the file, inside ONNX's own definition of its op.
    """

    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] | None = None
    caller: Any = None


class Translation:
    """The translation of one model. What cannot be translated goes into `report`."""

    def __init__(self, model: Any, folder: Path | None, report: Report) -> None:
        self.model, self.folder, self.report = model, folder, report
        self.functions = functions.local_functions(model)
        self.stored = StoredArrays(model)
        self.surveyed: set[Any] = set()

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        """The outputs of the model, from the values of its inputs."""
        try:
            return self.graph(self.model.graph, _Scope(ChainMap(), files.opsets(self.model)), given)
        except RecursionError as error:
            raise FormatError("the model's functions and graphs are nested too deeply") from error

    def graph(self, graph: Any, outer: _Scope, given: Mapping[str, Any]) -> list[Any]:
        values = dict(given)
        for tensor in graph.initializer:
            if tensor.name not in given:
                array = files.array_of(tensor, self.folder)
                values[tensor.name] = self.stored.initializer(tensor.name, array)
        for tensor in graph.sparse_initializer:
            self.report.add("initializer", repr(tensor.values.name), "it is sparse")
            values[tensor.values.name] = MISSING
        scope = outer._replace(values=outer.values.new_child(values))
        results = self.nodes(graph.node, scope, [y.name for y in graph.output])
        for i, y in enumerate(results):
            if isinstance(y, ShortStack):
                self.report.add("output", repr(graph.output[i].name), _SHORT)
                results[i] = MISSING
        return results

    def subgraph(self, graph: Any, scope: _Scope, *arguments: Any) -> list[Any]:
        if len(arguments) != len(graph.input):
            raise ValueError(f"its graph takes {len(graph.input)} inputs, not {len(arguments)}")
        given = {x.name: value for x, value in zip(graph.input, arguments, strict=True)}
        results = self.graph(graph, scope, given)
        if any(y is MISSING for y in results):
            raise _IncompleteError
        return [constant(y) if isinstance(y, np.ndarray) else y for y in results]

    def nodes(self, nodes: Iterable[Any], scope: _Scope, outputs: Sequence[str]) -> list[Any]:
        for node in nodes:
            inputs = [_look_up(name, scope) if name else None for name in node.input]
            results = self.attempt(node, inputs, scope)
            for name, y in zip(node.output, results, strict=False):
                if name in scope.values.maps[0]:
                    raise FormatError(f"the ONNX model defines {name!r} twice")
                if name:
                    scope.values[name] = y
        return [_look_up(name, scope) for name in outputs]

    def attempt(self, node: Any, inputs: list[Any], scope: _Scope) -> Sequence[Any]:
        """The results of `node`, which are `MISSING` if it cannot be translated."""
        blamed = node if scope.caller is None else scope.caller
        try:
            if self.is_known(node, scope.opsets) and not any(x is MISSING for x in inputs):
                return self.translate(functions.resolved(node, scope.attributes), inputs, scope)
        except UnknownValueError as error:
            advice = "`constants` fixes an input, and `shapes` a size"
            self.report.add(_op_name(blamed), _place(blamed), f"{error}; {advice}")
        except NotImplementedError as error:
            self.report.add(_op_name(blamed), _place(blamed), str(error))
        except _IncompleteError:
            pass
        except FormatError:
            raise
        except _MISFITS as error:
            raise FormatError(
                f"{_op_name(blamed)!r} at {_place(blamed)} does not fit its inputs: {error}"
            ) from error
        self.survey(node, scope.opsets, scope.caller)
        return [MISSING] * len(node.output)

    def is_known(self, node: Any, opsets: Mapping[str, int]) -> bool:
        if functions.key_of(node) in self.functions:
            return True
        is_standard = not files.domain_of(node) and "" in opsets
        return is_standard and (node.op_type in RULES or node.op_type in BY_DEFINITION)

    def survey(self, node: Any, opsets: Mapping[str, int], caller: Any = None) -> None:
        """Report the unknown ops of a node that is not translated, and of the nodes inside it."""
        if caller is not None and not self.is_known(node, opsets):
            self.report.add(_op_name(caller), _place(caller), f"it needs {_op_name(node)}")
        elif not self.is_known(node, opsets):
            self.report.add(_op_name(node), _place(node))
        for inner in functions.inner_nodes(node):
            self.survey(inner, opsets, caller)
        key = functions.key_of(node)
        if key in self.functions and key not in self.surveyed:
            self.surveyed.add(key)
            for inner in self.functions[key].node:
                self.survey(inner, files.opsets(self.functions[key]))

    def translate(self, node: Any, inputs: list[Any], scope: _Scope) -> Sequence[Any]:
        function = self.functions.get(functions.key_of(node))
        if function is not None:
            return self.call(function, node, inputs, function.attribute_proto, scope.caller)
        schema = functions.schema_of(node.op_type, scope.opsets[""])
        for x in inputs if node.op_type != "Cast" else ():
            if isinstance(x, np.ndarray):
                raise NotImplementedError(f"ODIN has no dtype {x.dtype.name}")
        takes_steps = node.op_type == "Gather" and not any(x.i for x in node.attribute)
        others = inputs[1:] if takes_steps else inputs
        refuse_unless(not any(isinstance(x, ShortStack) for x in others), _SHORT)
        if node.op_type == "ScatterND" and getattr(inputs[1], "dtype", None) == "int32":
            inputs[1] = cast(inputs[1], "int64")  # PyTorch writes these, against ONNX's rules
        types = [_type_of(x) for x in inputs]
        if scope.caller is None:
            functions.verify(schema, node, types)
        if node.op_type in BY_DEFINITION:
            function = functions.definition(schema, node, types, scope.opsets[""])
            caller = node if scope.caller is None else scope.caller
            return self.call(function, node, inputs, functions.defaults(schema), caller)
        results = self.apply(RULES[node.op_type], node, schema.since_version, inputs, scope)
        if isinstance(results, np.ndarray):  # that of a `Constant`
            is_in_function = scope.attributes is not None
            return [self.stored.constant_node(node.output[0], results, is_in_function)]
        results = [results] if isinstance(results, Tensor | TensorList) else list(results)
        refuse_unless(not any(node.output[len(results) :]), "one of its outputs is not supported")
        return [folded(y) if isinstance(y, Tensor) else y for y in results]

    def apply(self, rule: Any, node: Any, version: int, inputs: list[Any], scope: _Scope) -> Any:
        parameters = _signature(rule).parameters
        options = {x.name: self.attribute(x, scope) for x in node.attribute}
        for name in options:
            refuse_unless(name in parameters, f"its attribute {name!r} is not supported")
        facts = {"version": version, "outputs": len(node.output)}
        options |= {name: fact for name, fact in facts.items() if name in parameters}
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        return rule(*inputs, **options)

    def attribute(self, attribute: Any, scope: _Scope) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == onnx.AttributeProto.GRAPH:
            return functools.partial(self.subgraph, value, scope)
        if attribute.type == onnx.AttributeProto.TENSOR:
            return files.array_of(value, self.folder)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [item.decode() for item in value]
        return value.decode() if attribute.type == onnx.AttributeProto.STRING else value

    def call(
        self, function: Any, node: Any, inputs: list[Any], defaults: Iterable[Any], caller: Any
    ) -> list[Any]:
        if len(inputs) > len(function.input) or len(node.output) > len(function.output):
            raise ValueError("it has more inputs or outputs than its function")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        attributes = {x.name: x for x in (*defaults, *node.attribute)}
        scope = _Scope(ChainMap(values), files.opsets(function), attributes, caller)
        wanted = {i: function.output[i] for i, name in enumerate(node.output) if name}
        results = dict(
            zip(wanted, self.nodes(function.node, scope, [*wanted.values()]), strict=True)
        )
        return [results.get(i) for i in range(len(node.output))]


def _look_up(name: str, scope: _Scope) -> Any:
    if name not in scope.values:
        raise FormatError(f"the ONNX model reads {name!r}, which nothing before it defines")
    return scope.values[name]


def _type_of(x: Any) -> Any:
    if isinstance(x, TensorList | ShortStack):
        return None
    return onnx.TypeProto() if x is None else functions.tensor_type(x.dtype, x.shape)


def _op_name(node: Any) -> str:
    return f"{files.domain_of(node)}.{node.op_type}".removeprefix(".")


def _place(node: Any) -> str:
    if node.name or not node.output:
        return f"node {node.name!r}"
    return f"the node that gives {node.output[0]!r}"
