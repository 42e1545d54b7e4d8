"""The primitive of `debug_print`. No engine ever sees it: the interpreter runs its function."""

import numpy as np

from odin.graph.primitives.definition import Primitive, Type
from odin.graph.requirements import ShapeRule
from odin.graph.tensor import Tensor


def _infer(rule: ShapeRule, x: Tensor, shown: Tensor, *, label: str) -> Type:
    return rule.same_dims(x.dims, shown.dims), x.dtype


def show(x: np.ndarray, shown: np.ndarray, *, label: str) -> np.ndarray:
    """Print `shown` after `label`, and return `x`."""
    text = str(np.asarray(shown))
    print(f"{label}:", text, sep="\n" if "\n" in text else " ", flush=True)
    return x


# Gives `x` and prints `shown`. They start out equal, but a stable form may pass another `x`.
# It is not marked as element-wise, so a loop's gradient never computes it again.
DEBUG_PRINT = Primitive(
    "debug_print",
    _infer,
    show,
    lambda node, g, i: None if i else g,
    lambda node: [range(node.ndim)] * 2,
    over_time=None,
)
