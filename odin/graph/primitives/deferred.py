"""Primitives that stand for a graph which a pass builds. No engine or kernel ever sees them."""

from collections.abc import Callable

from odin.graph.dtypes import FLOATS
from odin.graph.primitives.definition import Primitive, Type
from odin.graph.primitives.scan import SCAN, SEVERAL, Loop
from odin.graph.requirements import ShapeRule
from odin.graph.tensor import Tensor

DEFINITIONS: dict[Primitive, Callable[[Tensor], list[Tensor]]] = {}
"""Gives the normal form of each result of a node. `passes/normal_form.py` fills it."""


def _infer_composite(rule: ShapeRule, *inputs: Tensor, loop: Loop) -> Type:
    is_function = loop.arguments == loop.invariants and loop.results == loop.outputs
    rule.check(is_function and len(loop.outputs) == 1, "its definition is not a function")
    rule.check(len(inputs) == len(loop.invariants), "the inputs do not match the arguments")
    for x, argument in zip(inputs, loop.invariants, strict=True):
        rule.dtype([argument.dtype], x)
        rule.same_dims(x.dims, argument.dims)
    return loop.outputs[0].dims, loop.outputs[0].dtype


# An op by its name, `loop.name`. Its definition goes from the invariants of `loop` to its output.
COMPOSITE = Primitive("composite", _infer_composite, over_time=None)


def operands(node: Tensor) -> tuple[Tensor, ...]:
    """The values that `node` reads. The gradient of a loop reads those of that loop, too."""
    if node.op not in (LOOP_GRADIENT, GRADIENT_RESULT):
        return node.inputs
    subject, *cotangents = node.inputs
    return (*operands(subject), *cotangents)


def _values_like(subject: Tensor) -> tuple[Tensor, ...]:
    """For each result of a loop or of its gradient, a value of that rank and dtype."""
    return subject.attrs["loop"].results if subject.op is SCAN else operands(subject.inputs[0])


def _infer_gradient(
    rule: ShapeRule, subject: Tensor, *cotangents: Tensor, given: tuple[int, ...]
) -> Type:
    rule.check(subject.op in (SCAN, LOOP_GRADIENT), "the input is not a loop")
    results = _values_like(subject)
    is_result = all(0 <= index < len(results) for index in given)
    rule.check(is_result and len(set(given)) == len(cotangents), "bad cotangents")
    for index, cotangent in zip(given, cotangents, strict=True):
        rule.dtype(FLOATS, results[index], cotangent)
    return (), SEVERAL


# The gradient of its first input, which is a `SCAN` or another of its own kind. The other inputs
# are the cotangents of the results whose indices are `given`.
LOOP_GRADIENT = Primitive("loop_gradient", _infer_gradient, over_time=None)


def _infer_gradient_result(rule: ShapeRule, gradient: Tensor, *, index: int) -> Type:
    rule.check(gradient.op is LOOP_GRADIENT, "the input is not the gradient of a loop")
    values = _values_like(gradient)
    rule.check(0 <= index < len(values), f"the loop has no input {index}")
    return values[index].dims, rule.dtype(FLOATS, values[index])


# The cotangent of the operand `index` of what a `LOOP_GRADIENT` differentiates.
GRADIENT_RESULT = Primitive("gradient_result", _infer_gradient_result, over_time=None)
