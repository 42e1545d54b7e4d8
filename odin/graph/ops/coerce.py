"""What all ops share: arrays as tensors, common dtypes, broadcasting, axes and sizes."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec

import numpy as np

from odin.graph import sizes, walk
from odin.graph.arrays import as_array, floatx, frozen_copy, real_array
from odin.graph.context import holding
from odin.graph.dtypes import FLOATS, INTEGERS, KINDS
from odin.graph.primitives import elementwise, leaves
from odin.graph.primitives.elementwise import cast
from odin.graph.primitives.movement import CONCAT, broadcast, reshape
from odin.graph.sizes import Dim, Dims, Size, Symbol
from odin.graph.tensor import Tensor
from odin.utils import nest

Arguments = ParamSpec("Arguments")
DECLARED = "declared"  # the tag of the constants that users make
_eager = ContextVar("eager", default=False)


def op(function: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """Make a function that builds tensors compute at once when it is given no tensor."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        if _holds_tensor(args) or _holds_tensor(kwargs.values()):
            return function(*args, **kwargs)
        with holding(_eager, True):
            result = function(*args, **kwargs)
        return nest.unflatten(result, compute_now(nest.flatten(result)))

    return wrapper


def _holds_tensor(values: Iterable[Any]) -> bool:
    return any(
        isinstance(value, Tensor) or (isinstance(value, list | tuple) and _holds_tensor(value))
        for value in values
    )


def compute_now(outputs: list[Any]) -> list[np.ndarray]:
    """The values of tensors that depend only on constants and noise. Arrays pass through."""
    values: dict[Tensor, Any] = {}
    with np.errstate(all="ignore"):
        for node in walk.toposort(x for x in outputs if isinstance(x, Tensor)):
            if node.op is leaves.NOISE:
                values[node] = leaves.draw(node, node.attrs["dims"])
            else:
                assert node.op.compute is not None
                values[node] = node.op.compute(*[values[x] for x in node.inputs], **node.attrs)
    arrays = [np.asarray(values[x] if isinstance(x, Tensor) else x) for x in outputs]
    return [array if array.flags.writeable else array.copy() for array in arrays]


def as_tensor(value: Any, dtype: str | None = None) -> Tensor:
    """`value` if it is a tensor, else a constant. Without `dtype`, floats become `floatx`."""
    if isinstance(value, Tensor):
        return value if dtype is None else cast(value, dtype)
    if isinstance(value, list | tuple) and _holds_tensor(value):
        return as_tensor(stacked(promote(*value), 0), dtype)
    if dtype is None and _keeps_width(value):
        dtype = value.dtype.name
    return leaves.CONSTANT(value=frozen_copy(as_array(value, dtype, "an operand")))


def stacked(parts: Sequence[Tensor], axis: Any) -> Tensor:
    """`parts`, which have one dtype, joined along a new axis."""
    fixed = [set(column) - {None} for column in zip(*(x.shape for x in parts), strict=False)]
    if len({x.ndim for x in parts}) > 1 or any(len(found) > 1 for found in fixed):
        shapes = ", ".join(str(x.shape) for x in parts)
        raise ValueError(f"stack: all shapes must be the same, got {shapes}")
    axis = as_axis(axis, parts[0].ndim + 1, "stack")
    parts = [reshape(x, (*x.dims[:axis], 1, *x.dims[axis:])) for x in parts]
    return parts[0] if len(parts) == 1 else CONCAT(*parts, axis=axis)


def _keeps_width(value: Any) -> bool:
    """Computed at once, a float array keeps its precision, as it would in NumPy."""
    is_array = isinstance(value, np.ndarray | np.generic)
    return is_array and _eager.get() and value.dtype.name in FLOATS


def known_value(x: Tensor) -> np.ndarray | None:
    """The array that `x` holds if it is a constant, which an op can check where it is written."""
    return x.attrs["value"] if x.op is leaves.CONSTANT else None


def literal(x: Tensor) -> np.ndarray | None:
    """The array that `x` holds if it was written as an array or a number, so an op may fold it.

    A `K.constant` stays in the graph: its owner may differentiate for it, feed it or replace it.
    """
    return None if DECLARED in x.tags else known_value(x)


def as_float(value: Any) -> Tensor:
    """`value` as a float tensor: integers and booleans become `floatx`."""
    return promote(value, at_least="float")[0]


def promote(*values: Any, at_least: str = "bool") -> list[Tensor]:
    """`values` as tensors of one dtype, whose kind is `at_least` "bool", "int" or "float".

    Only tensors decide the width of a float, and Python numbers never decide a width.
    """
    operands: list[Any] = [
        as_tensor(v) if isinstance(v, list | tuple) and _holds_tensor(v) else v for v in values
    ]
    kinds, widths = {at_least}, set()
    for value in operands:
        if isinstance(value, Tensor):
            dtype = value.dtype
            widths.add(dtype)
        elif type(value) in (bool, int, float):
            dtype = type(value).__name__
        else:
            array = real_array(value, "an operand")
            dtype = {"b": "bool", "f": "float"}.get(array.dtype.kind, "int")
            if array.ndim and _keeps_width(value):
                widths.add(array.dtype.name)
            elif array.ndim and dtype == "int":
                widths.add("int32" if array.dtype == "int32" else "int64")
        kinds.add(KINDS.get(dtype, dtype))
    if "float" in kinds:
        scalars = [value.dtype.name for value in operands if _keeps_width(value)]
        dtype = max(widths.intersection(FLOATS) or scalars or [floatx()])
    else:
        dtype = max(widths.intersection(INTEGERS), default="int64") if "int" in kinds else "bool"
    return [as_tensor(value, dtype) for value in operands]


def broadcast_dims(name: str, *shapes: Dims) -> Dims:
    """The shape that `shapes` broadcast to. Only an axis known to be 1 broadcasts."""
    rank = max(map(len, shapes))
    dims: list[Dim] = []
    for column in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        fixed = {size for size in column if isinstance(size, int) and size != 1}
        if len(fixed) > 1:
            raise ValueError(
                f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast. "
                "Aligned from the last axis, sizes must be equal or 1."
            )
        dims.append(next(iter(fixed), next((size for size in column if size != 1), 1)))
    return tuple(dims)


def broadcast_together(name: str, *operands: Tensor) -> list[Tensor]:
    """`operands` with one shape. Free sizes that meet are compared at the call."""
    dims = broadcast_dims(name, *(x.dims for x in operands))

    def fits(x: Tensor) -> bool:
        pairs = zip(x.dims, dims, strict=False)
        return x.ndim == len(dims) and all(have != 1 or want == 1 for have, want in pairs)

    return [x if fits(x) else broadcast(x, dims) for x in operands]


def broadcast_operand(name: str, x: Tensor, dims: Dims) -> Tensor:
    """`x` broadcast to exactly `dims`, for the op `name`."""
    pairs = zip(x.dims[::-1], dims[::-1], strict=False)
    clash = any(isinstance(a - b, int) and a not in (1, b) for a, b in pairs)
    if clash or x.ndim > len(dims):
        raise ValueError(f"{name}: cannot broadcast shape {x.shape} to {dims}")
    return broadcast(x, dims)


def as_axis(axis: Any, ndim: int, name: str = "axis") -> int:
    """`axis`, counted from zero. `name` is the op, for errors."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"{name}: an axis must be an integer, got {axis!r}")
    if not -ndim <= axis < ndim:
        raise ValueError(f"{name}: axis {axis} is out of range for a tensor with {ndim} axes")
    return operator.index(axis) % ndim


def as_axes(axes: Any, ndim: int, name: str = "axis") -> tuple[int, ...]:
    """An axis or several, counted from zero and in the order given. None means all."""
    if axes is None:
        return tuple(range(ndim))
    result = tuple(as_axis(axis, ndim, name) for axis in as_tuple(axes))
    if len(set(result)) < len(result):
        raise ValueError(f"{name}: axes {axes} name an axis twice")
    return result


_SIZE_ARITHMETIC: dict[Any, Callable[..., Dim]] = {
    elementwise.ADD: operator.add,
    elementwise.SUBTRACT: operator.sub,
    elementwise.MULTIPLY: operator.mul,
    elementwise.NEGATIVE: operator.neg,
    elementwise.FLOOR_DIVIDE: sizes.floordiv,
    elementwise.MOD: lambda a, b: a - sizes.floordiv(a, b) * b,
    elementwise.MAXIMUM: sizes.maximum,
    elementwise.MINIMUM: sizes.minimum,
    elementwise.CAST: lambda size: size,
    elementwise.IDENTITY: lambda size: size,
}


def size_of(value: Tensor, placeholders: bool = True) -> Dim | None:
    """The size that a tensor holds, if it is integer arithmetic on sizes and constants.

    With `placeholders`, integer placeholders with no axes count as sizes too.
    """
    if value.dims or value.dtype not in INTEGERS:
        return None
    known: dict[Tensor, Dim] = {}
    for node in walk.toposort([value]):
        if node.dims or node.dtype not in INTEGERS:
            return None
        if node.op is leaves.SIZE:
            known[node] = node.attrs["size"]
        elif node.op is leaves.CONSTANT:
            known[node] = int(node.attrs["value"])
        elif node.op is leaves.PLACEHOLDER and placeholders:
            known[node] = sizes.of_atom(node.tags.setdefault("symbol", Symbol(node)))
        elif node.op in _SIZE_ARITHMETIC:
            known[node] = _SIZE_ARITHMETIC[node.op](*[known[x] for x in node.inputs])
        else:
            return None
    return known[value]


def as_size(value: Any) -> Dim:
    """An integer, or an entry of `K.shape(x)` or arithmetic on them, as a size."""
    if isinstance(value, Size):
        return value
    if isinstance(value, Tensor):
        if (size := size_of(value)) is not None:
            return size
        raise TypeError(
            f"{value!r} cannot be a size: sizes may not depend on the values of tensors. "
            "Use integers, K.shape(x), integer placeholders with no axes, and + - * // on them."
        )
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        hint = ". For the size of a free axis use K.shape(x), not x.shape" if value is None else ""
        raise TypeError(f"a size must be an integer, got {value!r}{hint}")
    return operator.index(value)


def as_dims(shape: Any) -> Dims:
    """A size or a sequence of sizes, as a shape."""
    return tuple(map(as_size, as_tuple(shape)))


def is_several(value: Any) -> bool:
    """Whether an argument that may be one item or a sequence of them is a sequence."""
    return isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def as_tuple(value: Any) -> tuple[Any, ...]:
    """One item or a sequence of them, as a tuple."""
    return tuple(value) if is_several(value) else (value,)
