"""Spell a plan in C, on the vectors of `c/vector.h`. No text of the user's ever reaches it."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from odin.graph.dtypes import FLOATS, INTEGERS
from odin.graph.sizes import Size
from odin.native import ir
from odin.native.cpu.convention import C_TYPES, c_text, fields, struct
from odin.native.ir import text

_OPERATORS = {
    "add": "({} + {})",
    "subtract": "({} - {})",
    "multiply": "({} * {})",
    "divide": "({} / {})",
    "negative": "-{}",
    "less": "truth({} < {})",
    "less_equal": "truth({} <= {})",
    "equal": "truth({} == {})",
    "and": "({} & {})",
    "or": "({} | {})",
    "xor": "({} ^ {})",
    "not": "~{}",
    "identity": "{}",
}
# These are functions in vector.h and math.h, named after the primitive and the type.
_FUNCTIONS = {
    *("floor_divide", "mod", "power", "maximum", "minimum", "sign", "abs", "sqrt", "where"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf"),
    *("floor", "ceil", "round", "arctan2"),
}
_WRAPPING = {"add", "subtract", "multiply", "negative"}  # so are these, for integers
OPS = {*_OPERATORS, *_FUNCTIONS, "cast"}  # besides which a plan may ask for "fma"


def source(plan: ir.Plan) -> str:
    """C that defines a `task_function` for each part between barriers: `odin_part0` and so on."""
    members = fields(plan.interface)
    lines = [*preamble(plan), "int odin_lanes(void) { return LANES; }", struct("call", members)]
    groups = itertools.groupby(plan.body, lambda statement: isinstance(statement, ir.Barrier))
    for number, part in enumerate(list(group) for is_barrier, group in groups if not is_barrier):
        lines += function(f"void odin_part{number}", members, part, ["task", "tasks"])
    return "\n".join(lines)


def preamble(plan: ir.Plan) -> tuple[str, str]:
    """The C of the basic types, and that of the vectors and functions which `plan` computes on."""
    widths = sorted(np.dtype(dtype).itemsize for dtype in plan.floats)
    real = max(widths, default=8)
    lines = [f"#define REAL_BYTES {real}", c_text("vector.h")]
    lines += [f"#define MATH_BYTES {width}\n{c_text('math.h')}" for width in widths]
    lines += [c_text("lanes.h")] if any(ir.find(plan.body, ir.Transpose)) else []
    return f"#define MOST_BYTES {plan.lanes * real}\n{c_text('base.h')}", "\n".join(lines)


def function(
    name: str, members: Mapping[str, str], body: Sequence[ir.Statement], integers: list[str]
) -> list[str]:
    """The lines of a function of a `struct call` with `members`, and of `integers`."""
    known = {member: f"{kind} const {member} = call->{member};" for member, kind in members.items()}
    known |= {x.buffer.name: _line(x) for x in body if isinstance(x, ir.Carve)}
    printer = _Functions(known, own={})
    own = printer.statements([x for x in body if not isinstance(x, ir.Carve)], integers)
    printer.define(f"{name}(const void *job{''.join(f', i64 {x}' for x in integers)})", own)
    return printer.lines


def spelled(body: Sequence[ir.Statement], own: Mapping[type, Callable[[Any], str]]) -> list[str]:
    """The lines of `body` in a dialect of C, which spells some statements its `own` way."""
    return _Functions({}, own).statements(body, [])


def declarations(known: Mapping[str, str], body: Sequence[str]) -> list[str]:
    """The lines that declare those of the `known` names which `body` needs."""
    used = _words(body)
    used |= _words(line for name, line in known.items() if name in used)
    return [line for name, line in known.items() if name in used]


class _Functions:
    """Appends functions to `lines`. Each starts with those of the `known` names that it uses."""

    def __init__(self, known: Mapping[str, str], own: Mapping[type, Callable[[Any], str]]) -> None:
        self.known, self.own = known, own
        self.lines: list[str] = []

    def define(self, header: str, body: list[str]) -> None:
        head = ["const struct call *const call = job;", *declarations(self.known, body)]
        self.lines += [*_braces(header, [*head, "", *body]), ""]

    def statements(self, body: Sequence[ir.Statement], integers: list[str]) -> list[str]:
        """The lines of `body`, in which the variables `integers` have values."""
        lines = []
        for statement in body:
            match statement:
                case ir.For(_, variable, start, stop, step, inner, unroll):
                    i = text(variable)
                    header = (
                        f"for (i64 {i} = {text(start)}; {i} < {text(stop)}; {i} += {text(step)})"
                    )
                    if unroll:
                        lines.append(f"#pragma GCC unroll {unroll}")
                    lines += _braces(header, self.statements(inner, [*integers, i]))
                case ir.If(test, inner, otherwise):
                    lines += _braces(f"if ({text(test)} != 0)", self.statements(inner, integers))
                    if otherwise:
                        lines += _braces("else", self.statements(otherwise, integers))
                case ir.Scope(_, inner, True):
                    own, name = self.statements(inner, integers), f"stage{len(self.lines)}"
                    passed = sorted((_words(own) | {"task"}).intersection(integers))
                    parameters = "".join(f", i64 {x}" for x in passed)
                    self.define(f"APART void {name}(const void *job{parameters})", own)
                    lines.append(f"{name}({', '.join(['job', *passed])});")
                case ir.Scope(remark, inner):
                    lines += _braces(
                        f"/* {remark} */" if remark else "", self.statements(inner, integers)
                    )
                case _:
                    lines.append(self.own.get(type(statement), _line)(statement))
            if isinstance(statement, ir.Let | ir.Position):
                integers = [*integers, text(statement.variable)]
        return lines


def _words(lines: Iterable[str]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(lines)))


def _braces(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *(f"    {line}" for line in lines), "}"]


def literal(value: Any, dtype: str) -> str:
    """A number in C."""
    if isinstance(value, Size):
        return text(value)
    if dtype not in FLOATS:
        return f"(i64){int(value) % 2**64}ull" if abs(int(value)) >= 2**31 else str(int(value))
    if math.isnan(value):
        return '__builtin_nan("")'
    if math.isinf(value):
        return "__builtin_inf()" if value > 0 else "-__builtin_inf()"
    return repr(float(value))


def _pointer(address: ir.Address) -> str:
    return address.buffer.name + (f" + {text(address.offset)}" if address.offset != 0 else "")


def _element(address: ir.Address) -> str:
    return f"{address.buffer.name}[{text(address.offset)}]"


def _expression(x: ir.Expression) -> str:
    kind = C_TYPES[x.dtype]
    match x:
        case ir.Value(name):
            return name
        case ir.Number(number):
            return f"splat_{kind}({literal(number, x.dtype)})"
        case ir.Load(ir.Address(stride=0) as address):
            return f"splat_{kind}({_element(address)})"
        case ir.Load(ir.Address(stride=1) as address, used):
            return f"load_{kind}({_pointer(address)}, {text(used)})"
        case ir.Load(address, used):
            return f"gather_{kind}({_pointer(address)}, {text(address.stride)}, {text(used)})"
        case ir.Reduce(op, operand):
            return f"fold_lanes({op}, {kind}, {_expression(operand)})"
        case ir.FirstLanes(used):
            return f"first_lanes({text(used)})"
        case ir.Apply("cast", [operand], "bool"):
            return f"truth({_expression(operand)} != 0)"
        case ir.Apply("cast", [operand]) if operand.dtype == "bool":
            return f"where_{kind}({_expression(operand)}, splat_{kind}(1), splat_{kind}(0))"
        case ir.Apply("cast", [operand]):
            return f"convert({_expression(operand)}, {kind}v)"
    assert isinstance(x, ir.Apply)
    operands = list(map(_expression, x.operands))
    if x.op in _OPERATORS and not (x.op in _WRAPPING and x.dtype in INTEGERS):
        return _OPERATORS[x.op].format(*operands)
    return f"{x.op}_{kind}({', '.join(operands)})"


def _line(statement: ir.Statement) -> str:
    match statement:
        case ir.Define(value, x):
            return f"{C_TYPES[value.dtype]}v {value.name} = {_expression(x)};"
        case ir.Assign(value, x):
            return f"{value.name} = {_expression(x)};"
        case ir.Store(ir.Address(stride=0) as address, _, x):
            return f"{_element(address)} = lane_{C_TYPES[x.dtype]}({_expression(x)}, 0);"
        case ir.Store(address, used, x):
            kind, rest = C_TYPES[x.dtype], f"{_expression(x)}, {text(used)}"
            if address.stride == 1:
                return f"store_{kind}({_pointer(address)}, {rest});"
            return f"scatter_{kind}({_pointer(address)}, {text(address.stride)}, {rest});"
        case ir.Fill(address, length, 0):
            size = f"({text(length)}) * sizeof *{address.buffer.name}"
            return f"__builtin_memset({_pointer(address)}, 0, {size});"
        case ir.Fill(address, length, number):
            each = f"({_pointer(address)})[f] = {literal(number, address.buffer.dtype)}"
            return f"for (i64 f = 0; f < {text(length)}; f++) {each};"
        case ir.Let(variable, value):
            return f"i64 {text(variable)} = {text(value)};"
        case ir.Set(variable, value):
            return f"{text(variable)} = {text(value)};"
        case ir.Position(variable, x, limit):
            index = f"lane_{C_TYPES[x.dtype]}({_expression(x)}, 0)"
            return f"const i64 {text(variable)} = within({index}, {text(limit)});"
        case ir.Carve(buffer, whole, offset):
            kind, start = C_TYPES[buffer.dtype], f"(b8 *){whole.name} + {text(offset)}"
            return f"{kind} *const {buffer.name} = ({kind} *)({start});"
        case ir.Choose(buffer, test, taken, otherwise):
            start = f"{text(test)} != 0 ? {_pointer(taken)} : {_pointer(otherwise)}"
            return f"{C_TYPES[buffer.dtype]} *const {buffer.name} = {start};"
        case ir.Local(buffer, length):
            return f"{C_TYPES[buffer.dtype]} {buffer.name}[{length}] __attribute__((aligned(64)));"
        case ir.Gemm(m, n, k, a, b, c, adds, backwards):
            kind, shape = C_TYPES[b.buffer.dtype], ", ".join(map(text, (m, n, k)))
            left, right, result = (f"{_pointer(x)}, {text(x.stride)}" for x in (a, b, c))
            if adds:
                return f"accumulate_{kind}(host, {shape}, {left}, {right}, {result});"
            operands = f"{left}, {_pointer(b)}, {result}"
            return f"product_{kind}(host, {shape}, {operands}, {text(backwards)});"
        case ir.Transpose(lanes, rows, used, steps, step, width, ahead, back):
            name = f"{'from' if back else 'to'}_lanes_{C_TYPES[lanes.dtype]}"
            layout = ", ".join(map(text, (rows.stride, used, steps, step, width, ahead)))
            return f"{name}({lanes.name}, {_pointer(rows)}, {layout});"
    assert isinstance(statement, ir.Poll)
    return "if (host->stopped(host)) return;"
