"""Leaves, and tensors made from nothing. These always return tensors."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from odin.graph import sizes
from odin.graph.arrays import as_array, as_dtype, floatx
from odin.graph.context import forbid_in_step
from odin.graph.ops.coerce import DECLARED, as_dims, as_size, as_tensor, broadcast_operand
from odin.graph.primitives import leaves
from odin.graph.primitives.elementwise import EQUAL, cast
from odin.graph.primitives.movement import broadcast, reshape
from odin.graph.roles import Role, add_role
from odin.graph.sizes import Symbol
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable


def placeholder(shape: Sequence[int | None], dtype: Any = None, name: str | None = None) -> Tensor:
    """An input of a function. `None` in `shape` marks an axis whose size is free."""
    if not isinstance(shape, list | tuple) or not all(
        size is None or (hasattr(size, "__index__") and size >= 0) for size in shape
    ):
        raise TypeError(
            f"a placeholder's shape is a tuple of sizes, with None for a free axis; got {shape!r}"
        )
    symbols = [Symbol(None, axis) for axis in range(len(shape))]
    dims = tuple(
        sizes.of_atom(symbol) if size is None else operator.index(size)
        for size, symbol in zip(shape, symbols, strict=True)
    )
    node = leaves.PLACEHOLDER(dims=dims, dtype=as_dtype(dtype))
    node.name = name
    for symbol in symbols:
        symbol.source = node
    return node


def variable(
    value: Any,
    dtype: Any = None,
    name: str | None = None,
    role: Role | Iterable[Role] | None = None,
) -> Variable:
    """A tensor that keeps a copy of `value` between calls. Floats default to `floatx`."""
    forbid_in_step("a variable" if name is None else f"the variable {name!r}")
    if isinstance(value, Tensor):
        value = value.eval()
    node = Variable(_initial(value, dtype, "a variable's value"))
    node.name = name
    if role is not None:
        add_role(node, role)
    return node


def _initial(value: Any, dtype: Any, what: str) -> np.ndarray:
    return as_array(value, None if dtype is None else as_dtype(dtype), what)


def constant(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A tensor that holds a copy of `value`. Floats default to `floatx`."""
    array = _initial(value, dtype, "a constant")
    node = as_tensor(array, array.dtype.name)
    node.name, node.tags[DECLARED] = name, True
    return node


def shape(x: Any) -> tuple[Any, ...]:
    """The size of each axis: an int where it is fixed, else an int64 tensor with no axes."""
    dims = x.dims if isinstance(x, Tensor) else np.shape(x)
    return tuple(size if isinstance(size, int) else leaves.size_tensor(size) for size in dims)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """A tensor of `shape` filled with `fill_value`, whose dtype it has by default."""
    value = as_tensor(fill_value, None if dtype is None else as_dtype(dtype))
    return broadcast_operand("full", value, as_dims(shape))


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, as_dtype(dtype))


def ones(shape: Any, dtype: Any = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, as_dtype(dtype))


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    """Zeros with the shape and, by default, the dtype of `x`."""
    x = as_tensor(x)
    return zeros(x.dims, x.dtype if dtype is None else dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    """Ones with the shape and, by default, the dtype of `x`."""
    x = as_tensor(x)
    return ones(x.dims, x.dtype if dtype is None else dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """Evenly spaced values in `[start, stop)`. Integer bounds may be sizes from `K.shape`."""
    if stop is None:
        start, stop = 0, start
    if isinstance(step, Tensor) or step == 0:
        raise ValueError(f"arange needs a fixed step other than 0, got {step!r}")
    if any(isinstance(bound, float | np.floating) for bound in (start, stop, step)):
        values = np.arange(start, stop, step).astype(floatx() if dtype is None else as_dtype(dtype))
        return constant(values, values.dtype)
    first, last, step = as_size(start), as_size(stop), operator.index(step)
    span = last - first if step > 0 else first - last
    count = sizes.maximum(sizes.floordiv(span + (abs(step) - 1), abs(step)), 0)
    result = leaves.IOTA(size=count)
    if step != 1:
        result = result * step
    if first != 0:
        result = result + leaves.size_tensor(first)
    return result if dtype is None else cast(result, as_dtype(dtype))


def eye(n: Any, m: Any = None, k: int = 0, dtype: Any = None) -> Tensor:
    """An `(n, m)` matrix with ones on its `k`-th diagonal."""
    dims = as_dims((n, n if m is None else m))
    rows = reshape(leaves.IOTA(size=dims[0]) + k, (dims[0], 1))
    on_diagonal = EQUAL(broadcast(rows, dims), broadcast(leaves.IOTA(size=dims[1]), dims))
    return cast(on_diagonal, as_dtype(dtype))
