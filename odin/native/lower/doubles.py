"""Let a fixed plan run with no arithmetic in double, on a processor that has only float32.

What would need it becomes a function of `c/doubles.h`, which has a form for such processors.
"""

from collections.abc import Sequence
from typing import Any

from odin.native import ir
from odin.native.ir import Statement

# By the op, the dtype of its last operand, and that of its result.
_TRUNCATION = {("cast", "float32", "int64"): "truncated"}
_LONG_SUMS = {
    ("cast", "float32", "float64"): "as_sum",
    ("cast", "float64", "float32"): "from_sum",
    ("add", "float64", "float64"): "add_sums",
    ("where", "float64", "float64"): "where",
    ("identity", "float64", "float64"): "identity",
}


def without_doubles(body: Sequence[Statement], has_doubles: bool) -> list[Statement]:
    """`body` with those functions. Its sums stay if it `has_doubles` as weights or from outside."""
    names = _TRUNCATION | (_LONG_SUMS if not has_doubles and _only_adds(body) else {})

    def renamed(x: Any) -> Any:
        return x._replace(op=names.get(_kind(x), x.op)) if isinstance(x, ir.Apply) else x

    changed: list[Statement] = ir.rewritten(body, renamed)
    return changed


def _kind(x: ir.Apply) -> tuple[str, str, str]:
    return x.op, x.operands[-1].dtype, x.dtype


def _only_adds(body: Sequence[Statement]) -> bool:
    kinds = {_kind(x) for x in ir.find(body, ir.Apply) if "float64" in _kind(x)}
    numbers = [x.number for x in ir.find(body, ir.Number) if x.dtype == "float64"]
    multiplies = any(x.c.buffer.dtype == "float64" for x in ir.find(body, ir.Gemm))
    return kinds <= _LONG_SUMS.keys() and all(n == 0 for n in numbers) and not multiplies
