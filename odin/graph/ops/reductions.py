"""Ops that summarise or order the elements along axes. `axis=None` means all of them."""

from typing import Any

from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.ops.arranging import along, drop_axes, flip
from odin.graph.ops.coerce import as_axes, as_axis, as_float, as_size, as_tensor, op, promote
from odin.graph.ops.gathering import take_along_axis
from odin.graph.ops.logic import truth
from odin.graph.primitives import reductions as p
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.elementwise import SQRT, STOP_GRADIENT, cast, is_zero, require, select
from odin.graph.primitives.leaves import size_tensor
from odin.graph.primitives.movement import narrow, reshape
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


def _reduce(name: str, primitive: Primitive, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = as_axes(axis, x.ndim, name)
    if longer := tuple(sorted(a for a in axes if x.dims[a] != 1)):
        x = primitive(x, axes=longer)
    return x if keepdims else drop_axes(x, axes)


def _wide(x: Any) -> Tensor:
    """`x` in the dtype that its sums have: int64 unless it is a float."""
    x = as_tensor(x)
    return x if x.dtype in FLOATS else cast(x, "int64")


@op
def sum(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis`. Integers and booleans give int64."""
    return _reduce("sum", p.SUM, _wide(x), axis, keepdims)


@op
def prod(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product over `axis`. Integers and booleans give int64."""
    return _reduce("prod", p.PROD, _wide(x), axis, keepdims)


@op
def cumsum(x: Any, axis: int | None = None) -> Tensor:
    """The running sum along `axis`. None flattens `x` first."""
    x, axis = along("cumsum", _wide(x), axis)
    return p.CUMSUM(x, axis=axis)


@op
def cumprod(x: Any, axis: int | None = None) -> Tensor:
    """The running product along `axis`. None flattens `x` first. Zeros get their true gradient."""
    x, axis = along("cumprod", _wide(x), axis)
    return p.CUMPROD(x, axis=axis)


def _count(name: str, x: Tensor, axis: Any) -> Dim:
    return sizes.product(x.dims[a] for a in as_axes(axis, x.ndim, name))


def _divide(total: Tensor, count: Dim) -> Tensor:
    if count == 1:
        return total
    return total / (count if isinstance(count, int) else size_tensor(count))


@op
def mean(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`; NaN if it is empty."""
    x = as_float(x)
    return _divide(_reduce("mean", p.SUM, x, axis, keepdims), _count("mean", x, axis))


@op
def var(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance over `axis`: the sum of squared deviations, over their number less `ddof`."""
    x = as_float(x)
    count = sizes.maximum(_count("var", x, axis) - as_size(ddof), 0)
    # The second mean takes out the rounding of the first, so equal elements give exactly 0.
    near = x - STOP_GRADIENT(mean(x, axis, keepdims=True))
    deviations = near - mean(near, axis, keepdims=True)
    return _divide(sum(deviations**2, axis, keepdims=keepdims), count)


@op
def std(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. Where all elements are equal its gradient is 0."""
    variance = var(as_float(x), axis, ddof=ddof, keepdims=keepdims)
    flat = is_zero(variance)
    return select(flat, 0, SQRT(select(flat, 1, variance)))


def _reversed_order(x: Tensor) -> Tensor:
    """A map that reverses order and undoes itself. Negation would overflow at the least integer."""
    return -x if x.dtype in FLOATS else ~x


def _ordered(x: Any) -> Tensor:
    return promote(x, at_least="int")[0]


def _require_elements(name: str, x: Tensor, axis: Any) -> Tensor:
    message = name + ": axis {} of shape {} is empty"
    axes = as_axes(axis, x.ndim, name)
    return require(x, *(Requirement(1, x.dims[a], False, message, (a, x.dims)) for a in axes))


def _largest(name: str, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    numbers = _require_elements(name, _ordered(x), axis)
    return cast(_reduce(name, p.MAX, numbers, axis, keepdims), x.dtype)


@op
def max(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`. NaN propagates, and ties share the gradient equally."""
    return _largest("max", as_tensor(x), axis, keepdims)


@op
def min(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`. NaN propagates, and ties share the gradient equally."""
    return _reversed_order(_largest("min", _reversed_order(as_tensor(x)), axis, keepdims))


@op
def any(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is not zero."""
    return _reduce("any", p.SUM, _wide(truth(x)), axis, keepdims) > 0


@op
def all(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element over `axis` is zero."""
    return is_zero(_reduce("all", p.SUM, _wide(~truth(x)), axis, keepdims))


def _first_largest(name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    line, used = along(name, _require_elements(name, x, axis), axis)
    found = p.ARGMAX(line, axis=used)
    if not keepdims:
        return drop_axes(found, [used])
    return reshape(found, (1,) * x.ndim) if axis is None else found


@op
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or first NaN. None flattens `x` first."""
    return _first_largest("argmax", _ordered(x), axis, keepdims)


@op
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or first NaN. None flattens `x` first."""
    return _first_largest("argmin", _reversed_order(_ordered(x)), axis, keepdims)


@op
def argsort(x: Any, axis: int | None = -1) -> Tensor:
    """The positions that sort `axis` in ascending order. It is stable, and NaN comes last."""
    x, axis = along("argsort", _ordered(x), axis)
    return p.ARGSORT(x, axis=axis)


@op
def top_k(x: Any, k: Any, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis`, largest first, and their positions.

    Ties keep their order, and NaN counts as the largest.
    """
    x, k = as_tensor(x), as_size(k)
    axis = as_axis(axis, x.ndim, "top_k")
    length = x.dims[axis]
    message = f"top_k: k is {{}}, but must lie between 0 and the size of axis {axis} of shape {{}}"
    bounds = ((0, k), (k, length))
    x = require(x, *(Requirement(a, b, False, message, (k, x.dims)) for a, b in bounds))
    from_end = flip(argsort(flip(x, axis), axis), axis)
    positions = size_tensor(length - 1) - narrow(from_end, axis, 0, k)
    return take_along_axis(x, positions, axis), positions
