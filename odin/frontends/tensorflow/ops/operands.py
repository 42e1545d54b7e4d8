"""What lets one function be both an op on arrays and its rule on tensors."""

import functools
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.core.folding import folding, known, known_array
from odin.frontends.core.report import refuse_unless
from odin.frontends.tensorflow.registry import Kernel
from odin.graph.dtypes import DTYPES
from odin.graph.ops.coerce import as_tensor, compute_now
from odin.graph.primitives.elementwise import CHECK, require
from odin.graph.primitives.leaves import CONSTANT
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim, Dims, estimate
from odin.graph.tensor import Tensor

MOST_PARTS = 4096
"""The limit on the cells, pieces or sizes of one op, each of which becomes a node."""


def library(x: Any) -> Any:
    """`K` for a tensor, and NumPy for an array. They give their functions the same names."""
    return K if isinstance(x, Tensor) else np


def dims_of(x: Any) -> Dims:
    """The sizes of an array or a tensor."""
    return x.dims if isinstance(x, Tensor) else tuple(x.shape)


def sizes_in(x: Any) -> Any:
    """`x.tolist()`, for an operand that gives sizes. In a tensor they may be free."""
    value = known(_short(x)) if isinstance(x, Tensor) else x
    if value is None:
        raise NotImplementedError("the shape of its result depends on the values of inputs")
    return value.tolist()


def numbers_in(x: Any) -> Any:
    """`x.tolist()`, for an operand that gives axes or other settings."""
    if isinstance(x, Tensor):
        x = known_array(_short(x), "its axes and settings")
    return x.tolist()


def _short(x: Tensor) -> Tensor:
    refuse_unless(estimate(x.dims) <= MOST_PARTS, f"it has over {MOST_PARTS} sizes or axes")
    return x


def number_in(x: Any) -> Any:
    """The one setting in `x`."""
    return np.asarray(numbers_in(x)).item()


def if_equal(x: Any, left: Dim, right: Dim, message: str) -> Any:
    """`x`, if two sizes are equal. They fill the `{}` in the error's `message`."""
    return require(x, Requirement(left, right, True, message, (left, right)))


def if_valid(x: Any, valid: Any, message: str) -> Any:
    """`x`, if all is `valid`, which broadcasts to it."""
    if isinstance(x, Tensor):
        return CHECK(x, K.broadcast_to(valid, x.dims), message=message, size=0)
    if not valid.all():
        raise ValueError(message)
    return x


def through_graph(rule: Kernel) -> Kernel:
    """Let a rule take arrays too. It then builds its nodes on constants, and computes them."""

    @functools.wraps(rule)
    def kernel(*operands: Any, **attrs: Any) -> Any:
        if isinstance(operands[0], Tensor):
            return rule(*operands, **attrs)
        constants = [
            CONSTANT(value=x) if x.dtype.name in DTYPES else as_tensor(x) for x in operands
        ]
        with folding():
            results = rule(*constants, **attrs)
        return compute_now(results if isinstance(results, list) else [results])

    return kernel
