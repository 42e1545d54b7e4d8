"""`debug_print`: see a value while it is computed."""

from typing import Any

from odin.graph.ops.coerce import as_tensor, op
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.primitives.printing import DEBUG_PRINT
from odin.graph.tensor import Tensor


@op
def debug_print(label: str, x: Any) -> Tensor:
    """`x`, which is printed after `label` whenever it is computed, with its time step in a loop.

    Use the result in place of `x`: one that nothing needs is not computed. A function that prints
    runs op by op in NumPy, whatever its engine.
    """
    if not isinstance(label, str):
        raise TypeError(
            f"debug_print takes a label and then a value, as in K.debug_print('h', h); "
            f"got {label!r:.60} for the label"
        )
    x = as_tensor(x)
    return DEBUG_PRINT(x, IDENTITY(x), label=label)  # the copy tells this print from any other
