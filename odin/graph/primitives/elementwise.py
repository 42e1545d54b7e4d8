"""Primitives that work element by element, on operands of one shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odin.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS
from odin.graph.primitives.definition import Primitive, Ties, Type
from odin.graph.primitives.movement import MISMATCH, filled
from odin.graph.requirements import Requirement, ShapeRule
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

BITS = ("bool", *INTEGERS)


def _common_dims(rule: ShapeRule) -> Dims:
    dims = rule.inputs[0].dims
    for x in rule.inputs[1:]:
        if x.dims != dims:
            dims = rule.same_dims(dims, x.dims, MISMATCH)
    return dims


def _ties(node: Tensor) -> Ties:
    return [range(node.ndim)] * len(node.inputs)


def _define(name: str, infer: Callable[..., Type], compute: Any, gradient: Any = None) -> Primitive:
    return Primitive(name, infer, compute, gradient, _ties, elementwise=True)


def _row(
    name: str,
    compute: Callable[..., Any],
    dtypes: Sequence[str],
    *derivatives: Callable[..., Tensor] | None,
    result: str | None = None,
) -> Primitive:
    """A table row, with one derivative per operand: `(cotangent, result, *operands)`, or None."""

    def infer(rule: ShapeRule, *operands: Tensor) -> Type:
        rule.check(len(operands) == len(derivatives), f"takes {len(derivatives)} operands")
        dtype = rule.dtype(dtypes, *operands)
        return _common_dims(rule), result or dtype

    def gradient(node: Tensor, g: Tensor, i: int) -> Tensor | None:
        derivative = derivatives[i]
        return None if derivative is None else derivative(g, node, *node.inputs)

    return _define(name, infer, compute, gradient)


def select(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    """`WHERE`, where one of the choices may be a number."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    choices = (x if isinstance(x, Tensor) else filled(x, like.dims, like.dtype) for x in (a, b))
    return WHERE(condition, *choices)


def cast(x: Tensor, dtype: str) -> Tensor:
    """`x` as `dtype`; `x` itself if it is."""
    return x if x.dtype == dtype else CAST(x, dtype=dtype)


def is_zero(x: Tensor) -> Tensor:
    """Where `x` is zero."""
    return EQUAL(x, filled(0, x.dims, x.dtype))


def _erf(x: np.ndarray) -> Any:
    from scipy.special import erf

    return erf(x)


def _to_winner(g: Tensor, wins: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The cotangent goes to the operand that was chosen; a tie halves it."""
    return select(wins, g, select(EQUAL(a, b), g * 0.5, 0))


def _power_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * b * POWER(select(is_zero(a) & is_zero(b), 1, a), b - 1)


def _power_exponent(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * y * LOG(select(is_zero(a), 1, a))


def _over_radius(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`x / (a * a + b * b)`, and 0 at the origin, where an angle has no slope."""
    square = a * a + b * b
    return x / select(is_zero(square), 1, square)


ADD = _row("add", np.add, NUMBERS, lambda g, y, a, b: g, lambda g, y, a, b: g)
SUBTRACT = _row("subtract", np.subtract, NUMBERS, lambda g, y, a, b: g, lambda g, y, a, b: -g)
MULTIPLY = _row(
    "multiply", np.multiply, NUMBERS, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a
)
DIVIDE = _row(
    "divide", np.divide, FLOATS, lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y
)
FLOOR_DIVIDE: Primitive = _row("floor_divide", np.floor_divide, NUMBERS, None, None)
MOD = _row("mod", np.mod, NUMBERS, lambda g, y, a, b: g, lambda g, y, a, b: -g * FLOOR_DIVIDE(a, b))
POWER: Primitive = _row("power", np.power, NUMBERS, _power_base, _power_exponent)
MAXIMUM = _row(
    "maximum",
    np.maximum,
    NUMBERS,
    lambda g, y, a, b: _to_winner(g, a > b, a, b),
    lambda g, y, a, b: _to_winner(g, b > a, a, b),
)
MINIMUM = _row(
    "minimum",
    np.minimum,
    NUMBERS,
    lambda g, y, a, b: _to_winner(g, a < b, a, b),
    lambda g, y, a, b: _to_winner(g, b < a, a, b),
)
NEGATIVE = _row("negative", np.negative, NUMBERS, lambda g, y, x: -g)
SIGN = _row("sign", np.sign, NUMBERS, None)
ABS = _row("abs", np.abs, NUMBERS, lambda g, y, x: g * SIGN(x))
EXP: Primitive = _row("exp", np.exp, FLOATS, lambda g, y, x: g * y)
EXPM1 = _row("expm1", np.expm1, FLOATS, lambda g, y, x: g * EXP(x))
LOG: Primitive = _row("log", np.log, FLOATS, lambda g, y, x: g / x)
LOG1P = _row("log1p", np.log1p, FLOATS, lambda g, y, x: g / (1 + x))
SQRT = _row("sqrt", np.sqrt, FLOATS, lambda g, y, x: g * 0.5 / y)
SIN: Primitive = _row("sin", np.sin, FLOATS, lambda g, y, x: g * COS(x))
COS: Primitive = _row("cos", np.cos, FLOATS, lambda g, y, x: -g * SIN(x))
ARCTAN2 = _row(
    "arctan2",
    np.arctan2,
    FLOATS,
    lambda g, y, a, b: g * _over_radius(b, a, b),
    lambda g, y, a, b: -g * _over_radius(a, a, b),
)
TANH = _row("tanh", np.tanh, FLOATS, lambda g, y, x: g * (1 - y * y))
SIGMOID = _row("sigmoid", lambda x: 1 / (1 + np.exp(-x)), FLOATS, lambda g, y, x: g * (y * (1 - y)))
ERF = _row("erf", _erf, FLOATS, lambda g, y, x: g * (2 / math.sqrt(math.pi)) * EXP(-x * x))
FLOOR = _row("floor", np.floor, FLOATS, None)
CEIL = _row("ceil", np.ceil, FLOATS, None)
ROUND = _row("round", np.rint, FLOATS, None)  # halves go to the even neighbour

LESS = _row("less", np.less, NUMBERS, None, None, result="bool")
LESS_EQUAL = _row("less_equal", np.less_equal, NUMBERS, None, None, result="bool")
EQUAL = _row("equal", np.equal, DTYPES, None, None, result="bool")
AND = _row("and", np.bitwise_and, BITS, None, None)
OR = _row("or", np.bitwise_or, BITS, None, None)
XOR = _row("xor", np.bitwise_xor, BITS, None, None)
NOT = _row("not", np.invert, BITS, None)
STOP_GRADIENT = _row("stop_gradient", lambda x: x, DTYPES, None)


def _infer_where(rule: ShapeRule, condition: Tensor, a: Tensor, b: Tensor) -> Type:
    rule.dtype(["bool"], condition)
    return _common_dims(rule), rule.dtype(DTYPES, a, b)


WHERE = _define(
    "where",
    _infer_where,
    np.where,
    lambda node, g, i: select(node.inputs[0], *((g, 0) if i == 1 else (0, g))),
)


def _infer_cast(rule: ShapeRule, x: Tensor, *, dtype: str) -> Type:
    rule.check(dtype in DTYPES, f"unknown dtype {dtype!r}")
    return x.dims, dtype


CAST = _define(
    "cast",
    _infer_cast,
    lambda x, *, dtype: x.astype(dtype),
    lambda node, g, _: cast(g, node.inputs[0].dtype),
)


MASK, DRAWN, CUSTOM_ARGUMENT = "mask", "drawn", "custom_argument"
LOST_GRADIENT = "lost_gradient"  # an output of an import that lacks a gradient of its source
_IDENTITY_KINDS = None, MASK, DRAWN, CUSTOM_ARGUMENT, LOST_GRADIENT


def _infer_identity(
    rule: ShapeRule,
    x: Tensor,
    *,
    requirements: tuple[Requirement, ...] = (),
    device: str | None = None,
    kind: str | None = None,
) -> Type:
    rule.check(kind in _IDENTITY_KINDS, f"unknown kind {kind!r}")
    rule.check(kind != MASK or (x.dtype, x.ndim) == ("bool", 1), "a mask is one flag for each row")
    for requirement in requirements:
        rule.add(requirement)
    return x.dims, x.dtype


# A copy that can carry labels, requirements on sizes, or a request for a device. Its `kind` tells
# the pass `guard` that it is the `MASK` of a step, noise `DRAWN` for one, or a `CUSTOM_ARGUMENT`.
IDENTITY = _define("identity", _infer_identity, lambda x, **_: x, lambda node, g, _: g)


def require(x: Tensor, *requirements: Requirement) -> Tensor:
    """Return `x`, tied to requirements on sizes that are checked now or else at the call."""
    open_ones = tuple(r for r in requirements if not r.settled())
    return IDENTITY(x, requirements=open_ones) if open_ones else x


class OutOfRangeError(IndexError, ValueError):
    """An index or a label lies outside the axis that it points into."""


_ERRORS = {"range": OutOfRangeError, "row": OutOfRangeError, "finite": FloatingPointError}
SEE_ROW = " See row "


def _infer_check(
    rule: ShapeRule, x: Tensor, valid: Tensor, *, message: str, size: Dim, kind: str = "range"
) -> Type:
    rule.dtype(["bool"], valid)
    rule.check(kind in _ERRORS and (kind != "row" or x.ndim == 1), f"unknown kind {kind!r}")
    return _common_dims(rule), x.dtype


def failure(count: int, message: str, size: int, kind: str = "range") -> Exception:
    """The error of a failed `CHECK`. For one by row, `count` rows remain from the first bad one."""
    message += f"{SEE_ROW}{size - count} of the batch." if kind == "row" else ""
    return _ERRORS[kind](message.replace("{}", str(size)))


def _compute_check(x: np.ndarray, valid: np.ndarray, **attributes: Any) -> np.ndarray:
    if not valid.all():
        raise failure(valid.size - int(valid.argmin()), **attributes)
    return x


# Passes `x` on, and makes the call fail with `message` (with `size` for its `{}`) unless all of
# `valid` is true. Compiled code finishes first, so `x` must be harmless either way.
# `kind` decides the type of the exception. "row" is for `size` rows, and names the first bad one.
CHECK = _define("check", _infer_check, _compute_check, lambda node, g, _: g)
