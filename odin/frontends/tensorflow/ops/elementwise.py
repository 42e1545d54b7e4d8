"""Arithmetic, comparisons, special functions and casts."""

import functools
from typing import Any

import numpy as np
from numpy import ndarray as Array

from odin import backend as K
from odin.frontends.core import formulas
from odin.frontends.core.folding import known
from odin.frontends.tensorflow.ops.operands import dims_of, if_valid, library
from odin.frontends.tensorflow.registry import Kernel, op, op_and_rule, rule, table
from odin.graph.primitives.elementwise import require
from odin.graph.requirements import Requirement
from odin.graph.tensor import Tensor

_BY_ZERO = "integer division by zero"


def _special(name: str) -> Kernel:
    def kernel(*arrays: Array) -> Any:
        import scipy.special  # slow to import, and most models never need it

        return getattr(scipy.special, name)(*arrays)

    return kernel


def _is_integer(x: Any) -> bool:
    return np.dtype(x.dtype).kind in "iu"


def _divisor(y: Any) -> Any:
    """`y`, which must not be an integer zero. A size stays one, so that its quotients are sizes."""
    if not _is_integer(y):
        return y
    value = known(y) if isinstance(y, Tensor) else y
    if value is not None and value.dtype == object:
        return require(y, *(Requirement(1, size, False, _BY_ZERO) for size in value.flat))
    if value is not None and value.all():
        return y
    return if_valid(y, library(y).not_equal(y, 0), _BY_ZERO)


def _dividing(function: Kernel) -> Kernel:
    return lambda x, y: function(x, _divisor(y))


def _remainder(x: Any, y: Any) -> Any:
    return formulas.fmod(x, y) if isinstance(x, Tensor) else np.fmod(x, y)


def truncating_divide(x: Any, y: Any) -> Any:
    """Divide, rounding integers toward zero as C does."""
    return (x - _remainder(x, y)) // y if _is_integer(x) else x / y


def _whole_quotient(x: Any, y: Any) -> Any:
    quotient, xp = truncating_divide(x, y), library(x)
    if _is_integer(x):
        return quotient
    return xp.where(quotient < 0, xp.ceil(quotient), xp.floor(quotient))


def _zero_where_zero(position: int, function: Kernel) -> Kernel:
    """`function(x, y)`, but 0 where the operand at `position` is, with no NaN in the gradient."""

    def kernel(x: Any, y: Any) -> Any:
        xp = library(x)
        is_zero = xp.equal((x, y)[position], 0)
        return xp.where(is_zero, 0, function(x, xp.where(is_zero, 1, y)))

    return kernel


@op("Cast")
def cast(x: Array, *, DstT: str) -> Array:
    return x.real if x.dtype.kind == "c" and not DstT.startswith("complex") else x


@op("StringToNumber")
def string_to_number(x: Array, *, out_type: str) -> Array:
    parse = int if "int" in out_type else float
    return np.array([parse(item) for item in x.flat], out_type).reshape(x.shape)


@op("Equal")
def equal(x: Array, y: Array, *, incompatible_shape_error: bool) -> Any:
    try:
        return x == y
    except ValueError:
        if incompatible_shape_error:
            raise
        return False


@op("NotEqual")
def not_equal(x: Array, y: Array, *, incompatible_shape_error: bool) -> Any:
    return np.logical_not(equal(x, y, incompatible_shape_error=incompatible_shape_error))


@op_and_rule("Select")
def select(condition: Any, x: Any, y: Any) -> Any:
    """Unlike SelectV2, a vector condition chooses along the first axis."""
    xp, ones = library(x), (1,) * (x.ndim - condition.ndim)
    return xp.where(xp.reshape(condition, dims_of(condition) + ones), x, y)


# NumPy and `K` have these under one name, and with TensorFlow's meaning.
_NAMESAKES = {
    "Add AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Pow": "power",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Neg": "negative",
    "Atan": "arctan",
    "Atan2": "arctan2",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "LessEqual": "less_equal",
    "GreaterEqual": "greater_equal",
    "LogicalAnd": "logical_and",
    "LogicalOr": "logical_or",
    "LogicalNot": "logical_not",
    **{name: name.lower() for name in ("Abs", "Sign", "Square", "Sqrt", "Ceil", "Floor", "Invert")},
    **{name: name.lower() for name in ("Exp", "Expm1", "Log", "Log1p", "Cos", "Sin", "Tanh")},
    **{name: name.lower() for name in ("Less", "Greater", "IsFinite", "IsInf", "IsNan")},
}
table(op, {names: getattr(np, function) for names, function in _NAMESAKES.items()})
table(rule, {names: getattr(K, function) for names, function in _NAMESAKES.items()})
table(
    op_and_rule,
    {
        "AddN": lambda *terms: functools.reduce(library(terms[0]).add, terms),
        "Div RealDiv": _dividing(truncating_divide),
        "TruncateDiv": _dividing(_whole_quotient),
        "FloorDiv": _dividing(lambda x, y: x // y if _is_integer(x) else library(x).floor(x / y)),
        "Mod TruncateMod": _dividing(_remainder),
        "FloorMod": _dividing(lambda x, y: x % y),
        "MulNoNan": lambda x, y: library(x).where(library(x).equal(y, 0), 0, x * y),
        "DivNoNan": _zero_where_zero(1, lambda x, y: x / y),
        "Xdivy": _zero_where_zero(0, lambda x, y: x / y),
        "Xlogy": _zero_where_zero(0, lambda x, y: x * library(x).log(y)),
        "Xlog1py": _zero_where_zero(0, lambda x, y: x * library(x).log1p(y)),
        "ClipByValue": lambda x, low, high: library(x).maximum(library(x).minimum(x, high), low),
        "Rsqrt": lambda x: 1 / library(x).sqrt(x),
        "Round Rint": lambda x: library(x).round(x),
        "SelectV2": lambda condition, x, y: library(x).where(condition, x, y),
    },
)
table(
    rule,
    {
        "Cast": lambda x, DstT: x,
        "Equal": lambda x, y, incompatible_shape_error: K.equal(x, y),
        "NotEqual": lambda x, y, incompatible_shape_error: K.not_equal(x, y),
        "SquaredDifference": lambda x, y: K.square(x - y),
        "Inv Reciprocal": lambda x: 1 / x,
        "Tan": formulas.tan,
        "Acos": formulas.acos,
        "Asin": formulas.asin,
        "Cosh": formulas.cosh,
        "Sinh": formulas.sinh,
        "Acosh": formulas.acosh,
        "Asinh": formulas.asinh,
        "Atanh": formulas.atanh,
        "Erf": K.erf,
        "Erfc": formulas.erfc,
    },
)
table(
    op,
    {
        "ComplexAbs": np.abs,
        "SquaredDifference": lambda x, y: (x - y) * (x - y).conj(),
        "Inv Reciprocal": np.reciprocal,
        "Tan": np.tan,
        "Acos": np.arccos,
        "Asin": np.arcsin,
        "Cosh": np.cosh,
        "Sinh": np.sinh,
        "Acosh": np.arccosh,
        "Asinh": np.arcsinh,
        "Atanh": np.arctanh,
        "Lgamma": _special("gammaln"),
        "Digamma": _special("psi"),
        "Erf": _special("erf"),
        "Erfc": _special("erfc"),
        "Erfinv": _special("erfinv"),
        "Ndtri": _special("ndtri"),
        "Igamma": _special("gammainc"),
        "Igammac": _special("gammaincc"),
        "Zeta": _special("zeta"),
        "Polygamma": _special("polygamma"),
        "Betainc": _special("betainc"),
        "Complex": lambda re, im: np.stack(np.broadcast_arrays(re, im), -1).view(
            np.result_type(re, np.complex64)
        )[..., 0],
        "Conj": np.conjugate,
        "Real": lambda x: x.real,
        "Imag": lambda x: x.imag,
        "Angle": lambda x: np.angle(x),
        "LeftShift": lambda x, y: x << np.clip(y, 0, 8 * x.itemsize - 1),
        "RightShift": lambda x, y: x >> np.clip(y, 0, 8 * x.itemsize - 1),
    },
)
