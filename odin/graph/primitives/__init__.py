"""The primitives. Each keeps its shape rule, NumPy implementation and gradient side by side.

They are strict: operands have equal dtypes, only `BROADCAST` broadcasts, and axes count from
zero. The ops in `odin.graph.ops` give them NumPy's manners.
"""

from odin.graph.primitives import (
    convolution,
    custom,
    deferred,
    elementwise,
    fourier,
    indexing,
    leaves,
    linalg,
    movement,
    printing,
    products,
    reductions,
    scan,
)

__all__ = [
    "convolution",
    "custom",
    "deferred",
    "elementwise",
    "fourier",
    "indexing",
    "leaves",
    "linalg",
    "movement",
    "printing",
    "products",
    "reductions",
    "scan",
]
