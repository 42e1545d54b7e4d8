"""The primitives of a custom gradient. They change no value, and no engine ever sees them."""

from collections.abc import Sequence

import numpy as np

from odin.graph import walk
from odin.graph.dtypes import FLOATS
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.convolution import CONV, CONV_FILTERS, CONV_INPUT
from odin.graph.primitives.definition import Primitive, Type
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.movement import CONCAT, PAD, unbroadcast
from odin.graph.primitives.reductions import CUMSUM, SUM
from odin.graph.primitives.scan import Loop
from odin.graph.requirements import ShapeRule
from odin.graph.tensor import Tensor


def _infer_custom(rule: ShapeRule, *inputs: Tensor, loop: Loop) -> Type:
    stated = loop.arguments + loop.outputs
    rule.check(not (loop.carries or loop.totals) and len(inputs) >= len(stated), "bad inputs")
    for x, like in zip(inputs, stated, strict=False):
        rule.dtype([like.dtype], x)
        rule.same_dims(x.dims, like.dims)
    return (), "float32"


def _infer_result(rule: ShapeRule, y: Tensor, hub: Tensor, *, index: int) -> Type:
    rule.check(hub.op is CUSTOM and 0 <= index < len(hub.attrs["loop"].sequences), "bad inputs")
    rule.dtype([hub.inputs[index].dtype], y)
    rule.same_dims(y.dims, hub.inputs[index].dims)
    return y.dims, y.dtype


# Holds the gradient as a closed graph, `loop`, from the cotangents of the results (its sequences)
# and other values (its invariants) to outputs. Its inputs are the results, those values, what the
# outputs are the gradients for, and last whatever else the results depend on.
CUSTOM = Primitive("custom", _infer_custom, lambda *inputs, loop: 0)
# Its first input, whose cotangent goes to result `index` of the second.
CUSTOM_RESULT = Primitive(
    "custom_result",
    _infer_result,
    lambda y, hub, *, index: y,
    ties=lambda node: [range(node.ndim), []],
)


_ADDITIVE = e.ADD, e.SUBTRACT, e.NEGATIVE, e.IDENTITY, e.STOP_GRADIENT, CONCAT, PAD, SUM, CUMSUM


def is_linear(hub: Tensor) -> bool:
    """Whether the gradient of a `CUSTOM` is seen to be linear in its cotangents.

    Only then may it be applied to parts of them, or to their sum, with the same result.
    """
    rule: Loop = hub.attrs["loop"]
    fixed = dict(zip(rule.invariants, hub.inputs[len(rule.sequences) :], strict=False))

    def are_terms(xs: Sequence[Tensor]) -> bool:
        values = (unbroadcast(fixed[x]).attrs.get("value", 1) for x in xs if x in fixed)
        return not any(map(np.any, values))

    def keeps(node: Tensor) -> bool:
        if node.op is e.WHERE:
            return node.inputs[0] in fixed and are_terms(node.inputs[1:])
        if node.op is e.MULTIPLY or node.op.product or node.op in (CONV, CONV_INPUT, CONV_FILTERS):
            return sum(x not in fixed for x in node.inputs) == 1
        if node.op in (e.DIVIDE, GATHER, SCATTER_ADD):
            return node.inputs[1] in fixed
        if node.op is e.CAST:
            return node.dtype in FLOATS
        is_additive = node.op.view or node.op in _ADDITIVE
        return not node.inputs or (is_additive and are_terms(node.inputs))

    return are_terms(rule.outputs) and all(map(keeps, walk.body(rule)))
