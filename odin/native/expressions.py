"""Element-wise primitives as C expressions on vectors. No text of the user's ever reaches them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from odin.graph.dtypes import FLOATS
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.indexing import SCATTER_ADD
from odin.graph.primitives.reductions import CUMSUM, MAX, PROD, SUM
from odin.graph.tensor import Tensor
from odin.native.runtime import C_TYPES, c_text

_OPERATORS = {
    e.ADD: "{} + {}",
    e.SUBTRACT: "{} - {}",
    e.MULTIPLY: "{} * {}",
    e.DIVIDE: "{} / {}",
    e.NEGATIVE: "-{}",
    e.LESS: "truth({} < {})",
    e.LESS_EQUAL: "truth({} <= {})",
    e.EQUAL: "truth({} == {})",
    e.AND: "{} & {}",
    e.OR: "{} | {}",
    e.XOR: "{} ^ {}",
    e.NOT: "~{}",
    e.IDENTITY: "{}",
}
# These are functions in vector.h and math.h, named after the primitive and the type.
_FUNCTIONS = {
    *(e.FLOOR_DIVIDE, e.MOD, e.POWER, e.MAXIMUM, e.MINIMUM, e.SIGN, e.ABS, e.SQRT),
    *(e.EXP, e.EXPM1, e.LOG, e.LOG1P, e.SIN, e.COS, e.TANH, e.SIGMOID, e.ERF),
    *(e.FLOOR, e.CEIL, e.ROUND),
}
ELEMENTWISE = {*_OPERATORS, *_FUNCTIONS, e.WHERE, e.CAST}
COMBINE = {SUM: "add", PROD: "multiply", MAX: "maximum"}


def expression(node: Tensor, operands: Sequence[str]) -> str:
    """The vector that `node` computes from the vectors named by `operands`."""
    c_type = C_TYPES[node.dtype]
    if node.op in _OPERATORS:
        return _OPERATORS[node.op].format(*operands)
    if node.op is not e.CAST:
        name = "select" if node.op is e.WHERE else node.op.name
        return f"{name}_{c_type}({', '.join(operands)})"
    if node.dtype == "bool":
        return f"truth({operands[0]} != 0)"
    sign = "-" if node.inputs[0].dtype == "bool" else ""  # a true lane holds -1
    return f"convert({sign}{operands[0]}, {c_type}v)"


def literal(value: Any, dtype: str) -> str:
    """A number as an exact C constant."""
    if dtype not in FLOATS:
        return f"(i64){int(value) % 2**64}ull" if abs(int(value)) >= 2**31 else str(int(value))
    if math.isnan(value):
        return '__builtin_nan("")'
    if math.isinf(value):
        return "__builtin_inf()" if value > 0 else "-__builtin_inf()"
    return repr(float(value))


def identity(reduction: Primitive, dtype: str) -> Any:
    """The value that `reduction` starts from."""
    if reduction is MAX:
        return -math.inf if dtype in FLOATS else np.iinfo(dtype).min
    return int(reduction is PROD)


def prelude(nodes: Iterable[Tensor]) -> str:
    """The definitions that the expressions of `nodes` need."""
    # A sum that is merely kept in float64 does not halve the lanes of all other work.
    computed = (node for node in nodes if node.op not in (e.CAST, SUM, CUMSUM, SCATTER_ADD))
    floats = sorted({np.dtype(node.dtype).itemsize for node in computed if node.dtype in FLOATS})
    parts = [c_text("base.h"), f"#define REAL_BYTES {max(floats, default=8)}", c_text("vector.h")]
    return "\n".join(parts + [f"#define MATH_BYTES {size}\n{c_text('math.h')}" for size in floats])


def block(header: str, lines: Iterable[str]) -> list[str]:
    """`lines`, indented between braces."""
    return [f"{header} {{".lstrip(), *(f"    {line}" for line in lines), "}"]
