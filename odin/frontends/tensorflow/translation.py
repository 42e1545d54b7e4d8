"""Translates an imported graph into ODIN's own, by the rule of each op."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.core.folding import folded, folding, keep_size_checks, known, with_size_checks
from odin.frontends.core.report import Report, refuse_unless
from odin.frontends.core.weights import as_statistic, constant, weight
from odin.frontends.pairs import PARTS, Complex, cast
from odin.frontends.specs import Spec
from odin.frontends.tensorflow import ops  # noqa: F401  (fills the table)
from odin.frontends.tensorflow.graph import COPIES, Graph, Node, origins, with_bodies
from odin.frontends.tensorflow.ops.complex_pairs import COMPLEX
from odin.frontends.tensorflow.ops.operands import if_valid
from odin.frontends.tensorflow.registry import REGISTERED, RULES
from odin.frontends.tensorflow.weights import Weight
from odin.graph.dtypes import DTYPES
from odin.graph.ops.coerce import as_tensor
from odin.graph.origins import UNKNOWN, inheriting
from odin.graph.passes.unroll import without_single_steps
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.utils import nest

# A constant of a dtype that ODIN lacks stays an array. It may be handed on, cast, or be a message.
_HAND_ON = {*COPIES, "If", "StatelessIf", "While", "StatelessWhile"}
_TAKE_ARRAYS = {*_HAND_ON, "Assert", "Cast"}
# What a rule raises for inputs that it does not take. A damaged file can give it any inputs.
_REFUSALS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


class _ReportedError(Exception):
    """A graph has no outputs, and the report says why."""


def translate(
    graph: Graph, inputs: Mapping[str, Spec], weights: Mapping[str, Weight]
) -> tuple[list[Tensor], list[Tensor]]:
    """The placeholders and the outputs, or else NotImplementedError with the ops in the way.

    A call for which these would not give TensorFlow's result raises. Such is one in which a free
    axis has size 1 and is to be broadcast.
    """
    report = Report()
    _note_obstacles(graph, inputs, report)
    _raise_if_any(report)
    placeholders = [K.placeholder(x.shape or (), x.dtype, name) for name, x in inputs.items()]
    outputs = []
    with folding(), inheriting() as inherit, contextlib.suppress(_ReportedError):
        inherit(UNKNOWN)  # no line of the user's wrote these nodes
        outputs = _outputs(_Body(graph, weights, report), placeholders)
    _raise_if_any(report)
    # A stream would carry the state of such a loop, which TensorFlow starts again at each call.
    return placeholders, without_single_steps(outputs)


def _raise_if_any(report: Report) -> None:
    names = ", ".join(sorted({op for op, _ in report.places}))
    report.raise_if_any(f"imported TensorFlow ops ({names})")


def _lacks(dtype: str | None) -> str:
    return f"ODIN has no dtype {dtype}"


def _note_obstacles(graph: Graph, inputs: Mapping[str, Spec], report: Report) -> None:
    """All that can be told from the names of ops and dtypes."""
    for name, spec in inputs.items():
        if spec.shape is None:
            report.add("Placeholder", name, "the number of its axes is not known")
        if spec.dtype not in DTYPES:
            report.add("Placeholder", name, _lacks(spec.dtype))
    nodes = list(with_bodies(graph.nodes))
    results = {name for node in nodes for body in node.bodies for name in body.outputs}
    read = results.union(*(node.inputs for node in nodes))
    copied = origins(graph.nodes)
    returned = {*graph.outputs, *map(copied.get, graph.outputs)}
    for node in nodes:
        if node.op in REGISTERED:
            report.add(node.op, node.name, "it is a function that register_op added")
        elif node.op not in RULES and node.op not in COMPLEX and node.op != "Const":
            report.add(node.op, node.name, "only the interpreter has this op")
        for name, dtype in zip(node.outputs, node.dtypes, strict=True):
            is_computed = name in read and node.op not in _HAND_ON and node.op != "Const"
            is_pair = dtype in PARTS and node.op in COMPLEX
            if dtype not in (*DTYPES, None) and ((is_computed and not is_pair) or name in returned):
                report.add(node.op, node.name, _lacks(dtype))


def _outputs(body: "_Body", inputs: list[Tensor]) -> list[Tensor]:
    """The outputs of a whole model, each with its assertions and all that it requires of sizes."""
    outputs, asserted = body(*inputs)
    for name, y in zip(body.graph.outputs, outputs, strict=True):
        if not isinstance(y, Tensor):
            body.report.add("Identity", name, "this output is no tensor")
            raise _ReportedError
    if asserted:
        holds = functools.reduce(K.logical_and, asserted)
        outputs = [if_valid(y, holds, "an assertion of the model failed") for y in outputs]
    return with_size_checks(outputs)


class _Body:
    """A graph as a function of tensors. It gives its outputs, and the flags that it asserts."""

    def __init__(self, graph: Graph, weights: Mapping[str, Weight], report: Report) -> None:
        self.graph, self.weights, self.report = graph, weights, report

    def __call__(self, *inputs: Any) -> tuple[list[Any], list[Tensor]]:
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        asserted: list[Tensor] = []
        is_whole = True
        for node in self.graph.nodes:
            if not all(name in values for name in node.inputs):
                continue
            try:
                operands = [values[name] for name in node.inputs]
                results = [self._stored(node)] if node.op == "Const" else self._rule(node, operands)
                values.update(zip(node.outputs, results[: len(node.dtypes)], strict=True))
                asserted += [x for x in results[len(node.dtypes) :] if not _is_known_true(x)]
            except _ReportedError:
                is_whole = False
            except _REFUSALS as error:
                self.report.add(node.op, node.name, str(error))
                is_whole = False
        if not is_whole:
            raise _ReportedError
        return [values[name] for name in self.graph.outputs], asserted

    def _stored(self, node: Node) -> Any:
        value, (dtype,) = node.attrs["value"], node.dtypes
        if dtype not in DTYPES:
            return value
        value = value.astype(dtype, copy=False)
        if node.name not in self.weights:
            return constant(value)
        name, is_trained = self.weights[node.name]
        x = weight(name, value)
        if isinstance(x, Variable) and value.flags.c_contiguous and value.flags.aligned:
            value.flags.writeable = False
            x.storage = value  # which the interpreter has too
        return x if is_trained else as_statistic(x)

    def _rule(self, node: Node, operands: list[Any]) -> list[Any]:
        if _is_complex(node, operands):
            return [_complex_rule(node, operands)]
        has_array = any(isinstance(x, np.ndarray) for x in operands)
        refuse_unless(node.op in _TAKE_ARRAYS or not has_array, "ODIN lacks an input's dtype")
        attrs = nest.map_leaves(self._attribute, node.attrs)
        function, is_factory = RULES[node.op]
        results = function(**attrs)(*operands) if is_factory else function(*operands, **attrs)
        results = list(results) if isinstance(results, list | tuple) else [results]
        for i, dtype in enumerate(node.dtypes):
            if dtype in DTYPES:
                results[i] = _finished(results[i], dtype)
        return results

    def _attribute(self, value: Any) -> Any:
        return _Body(value, {}, self.report) if isinstance(value, Graph) else value


def _is_complex(node: Node, operands: list[Any]) -> bool:
    """Whether `node` takes or computes a complex value."""
    computes = node.op not in _HAND_ON and any(dtype in PARTS for dtype in node.dtypes)
    return computes or node.op not in RULES or any(isinstance(x, Complex) for x in operands)


def _complex_rule(node: Node, operands: list[Any]) -> Any:
    refuse_unless(node.op in COMPLEX, "only the interpreter has this op for complex numbers")
    operands = [cast(x, x.dtype.name) if isinstance(x, np.ndarray) else x for x in operands]
    result, (dtype,) = COMPLEX[node.op](*operands, **node.attrs), node.dtypes
    assert dtype is not None
    return nest.map_leaves(lambda x: _finished(x, x.dtype), cast(result, dtype))


def _finished(value: Any, dtype: str) -> Tensor:
    x = as_tensor(value if isinstance(value, Tensor) else np.asarray(value, dtype), dtype)
    keep_size_checks(x)  # it may be folded, or read only for its shape
    return folded(x)


def _is_known_true(flag: Tensor) -> bool:
    value = known(flag)
    return value is not None and value.dtype == bool and bool(value.all())
