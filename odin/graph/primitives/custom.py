"""The primitives of a custom gradient. They change no value, and no engine ever sees them."""

import numpy as np

from odin.graph import walk
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.definition import Primitive, Type
from odin.graph.primitives.movement import unbroadcast
from odin.graph.primitives.scan import Loop
from odin.graph.requirements import Rule
from odin.graph.tensor import Tensor


def _infer_custom(rule: Rule, *inputs: Tensor, loop: Loop) -> Type:
    stated = loop.arguments + loop.outputs
    rule.check(not (loop.carries or loop.totals) and len(inputs) >= len(stated), "bad inputs")
    for x, like in zip(inputs, stated, strict=False):
        rule.dtype([like.dtype], x)
        rule.same_dims(x.dims, like.dims)
    return (), "float32"


def _infer_result(rule: Rule, y: Tensor, hub: Tensor, *, index: int) -> Type:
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


def is_linear(hub: Tensor) -> bool:
    """Whether the gradient of a `CUSTOM` is seen only to scale its cotangents, or to zero some."""
    rule: Loop = hub.attrs["loop"]
    fixed = dict(zip(rule.invariants, hub.inputs[len(rule.sequences) :], strict=False))

    def scales(node: Tensor) -> bool:
        given = [fixed.get(x) for x in node.inputs]
        if node.op is e.WHERE:
            others = [unbroadcast(x).attrs.get("value", 1) for x in given[1:] if x is not None]
            return given[0] is not None and not any(map(np.any, others))
        if node.op in (e.MULTIPLY, e.DIVIDE):
            return given[1] is not None or (node.op is e.MULTIPLY and given[0] is not None)
        return not given or node.op.view or node.op in (e.NEGATIVE, e.IDENTITY, e.STOP_GRADIENT)

    return fixed.keys().isdisjoint(rule.outputs) and all(map(scales, walk.body(rule)))
