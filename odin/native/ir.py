"""The kernel IR: plain records in which everything is decided, so that a printer only spells them.

An expression is a vector of `LANES` elements, and a single number is one with all lanes equal.
Integers are polynomials over `variable`s: the kernel's own, `task`, `tasks` and `LANES`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from odin.graph import sizes
from odin.graph.sizes import Dim, Size, Symbol


@functools.cache
def variable(name: str) -> Size:
    """The integer variable `name`."""
    return sizes.of_atom(Symbol(name))


LANES, TASK, TASKS = map(variable, ("LANES", "task", "tasks"))
MOST_LANES = 16  # every printer's LANES divides this


class Buffer(NamedTuple):
    """Memory with a name."""

    name: str
    dtype: str


class Address(NamedTuple):
    """Lane `k` is element `offset + k * stride` of `buffer`. For a matrix, row `k` starts there."""

    buffer: Buffer
    offset: Dim
    stride: Dim = 0


class Value(NamedTuple):
    """What a `Define` has named."""

    name: str
    dtype: str


class Number(NamedTuple):
    """A number, or an integer polynomial, in every lane."""

    number: Any
    dtype: str


class Load(NamedTuple):
    """The first `used` lanes from memory."""

    address: Address
    used: Dim
    dtype: str


class Apply(NamedTuple):
    """The element-wise primitive named `op`."""

    op: str
    operands: Sequence[Expression]
    dtype: str


class Reduce(NamedTuple):
    """All lanes of `operand`, combined by `op`."""

    op: str
    operand: Expression
    dtype: str


class FirstLanes(NamedTuple):
    """True in the first `used` lanes."""

    used: Dim
    dtype: str = "bool"


Expression: TypeAlias = Value | Number | Load | Apply | Reduce | FirstLanes


class Define(NamedTuple):
    """Name a value, for the rest of the scope."""

    value: Value
    expression: Expression


class Assign(NamedTuple):
    """Change a value."""

    value: Value
    expression: Expression


class Store(NamedTuple):
    """Write the first `used` lanes to memory."""

    address: Address
    used: Dim
    expression: Expression


class Fill(NamedTuple):
    """Set `length` adjacent elements."""

    address: Address
    length: Dim
    number: Any


class Let(NamedTuple):
    """Give an integer variable its value, for the rest of the scope."""

    variable: Size
    value: Dim


class Set(NamedTuple):
    """Change an integer variable. A loop that stops at it then ends earlier."""

    variable: Size
    value: Dim


class Position(NamedTuple):
    """A `Let` for an index from data. One outside `[0, limit)` becomes 0."""

    variable: Size
    expression: Expression
    limit: Dim


class Carve(NamedTuple):
    """Let `buffer` start `offset` bytes into `whole`."""

    buffer: Buffer
    whole: Buffer
    offset: Dim


class Choose(NamedTuple):
    """Let `buffer` start at `taken` if `test` is not zero, else at `otherwise`."""

    buffer: Buffer
    test: Dim
    taken: Address
    otherwise: Address


class Local(NamedTuple):
    """A short buffer of the task's own."""

    buffer: Buffer
    length: int


class Gemm(NamedTuple):
    """`c = a @ b` for `(m, k)` and a packed `(k, n)`; with `adds`, `c += a.T @ b` for `(k, m)`.

    If `backwards` is 1, it takes the packed columns from the last, which the cache may still hold.
    """

    m: Dim
    n: Dim
    k: Dim
    a: Address
    b: Address
    c: Address
    adds: bool = False
    backwards: Dim = 0


class Transpose(NamedTuple):
    """Fill `lanes` from `used` `rows`, or with `back` the other way round.

    A row has `steps` runs of `width` elements, `step` apart. Each element gets a vector in `lanes`.
    The memory that lies `ahead` of these elements will be needed soon.
    """

    lanes: Buffer
    rows: Address
    used: Dim
    steps: Dim
    step: Dim
    width: int
    ahead: Dim
    back: bool


class For(NamedTuple):
    """Run `body` for `variable` in `range(start, stop, step)`. `over` says what that counts.

    The turns of a loop over an "axis" or "lanes" meet only where they store to the same address or
    assign a value from outside. Those over "ranks" never meet, and those of any other loop may.
    """

    over: str
    variable: Size
    start: Dim
    stop: Dim
    step: Dim
    body: Sequence[Statement]
    unroll: int = 0


class If(NamedTuple):
    """Run `body` if `test` is not zero, else `otherwise`."""

    test: Dim
    body: Sequence[Statement]
    otherwise: Sequence[Statement] = ()


class Scope(NamedTuple):
    """Statements whose names are their own, with a remark for the reader.

    One that is `outlined` changes no variable or value from outside, and is a function of its own:
    compilers take more than twice as long over a function of twice the length.
    """

    remark: str
    body: Sequence[Statement]
    outlined: bool = False


class Poll(NamedTuple):
    """End the task if the caller has asked to stop."""


class Barrier(NamedTuple):
    """At the top level: all tasks finish what came before. No name reaches past it.

    In a kernel for a GPU: all threads of the task do.
    """


Statement: TypeAlias = (
    Define | Assign | Store | Fill | Let | Set | Position | Carve | Choose | Local
    | Gemm | Transpose | For | If | Scope | Poll | Barrier
)  # fmt: skip


class Array(NamedTuple):
    """An array that the caller passes.

    Attributes:
        strides: the integers that get the stride of an axis, in elements; 0 for the axis None.
        contiguous: the axis, if any, whose stride must be 1.
        alignment: the buffer starts at the array's first multiple of this many bytes.
    """

    buffer: Buffer
    strides: Mapping[str, int | None] = {}
    contiguous: int | None = None
    alignment: int = 1


class Interface(NamedTuple):
    """All that a kernel gets from its caller. `products` lists the dtypes of its products."""

    integers: Sequence[str]
    arrays: Sequence[Array]
    products: Sequence[str] = ()


class Plan(NamedTuple):
    """A kernel. Each of its tasks runs `body`. It computes in `floats`, on at most `lanes`."""

    interface: Interface
    floats: Sequence[str]
    body: Sequence[Statement]
    lanes: int = MOST_LANES


def find(item: Any, kinds: Any) -> Iterator[Any]:
    """The records of `kinds` anywhere in `item`, outermost first."""
    waiting = [item]
    while waiting:
        if isinstance(item := waiting.pop(), (tuple, list)):
            if isinstance(item, kinds):
                yield item
            waiting += item[::-1]


def rewritten(item: Any, change: Callable[[Any], Any]) -> Any:
    """`item` with `change` applied from the inside out. A statement may become a list of them."""
    if hasattr(item, "_fields"):
        return change(type(item)(*(rewritten(field, change) for field in item)))
    if not isinstance(item, (tuple, list)):
        return change(item)
    new = (rewritten(x, change) for x in item)
    return [y for x in new for y in (x if isinstance(x, list) else [x])]


def apply(op: str, *operands: Expression) -> Expression:
    """An element-wise primitive, with the dtype that its operands imply."""
    compares = op in ("less", "less_equal", "equal")
    return Apply(op, operands, "bool" if compares else operands[-1].dtype)


def remainder(a: Dim, b: Dim) -> Dim:
    """`a % b`."""
    return a - sizes.floordiv(a, b) * b


def stride(offset: Dim, index: Size) -> Dim:
    """How far `offset` moves when the variable `index` grows by one."""
    (factor,) = index.terms
    terms = sizes.terms_of(offset).items()
    return Size({monomial - factor: c for monomial, c in terms if factor <= monomial}) + 0


def text(value: Dim) -> str:
    """A polynomial in the notation of C, in which `/` rounds down and `min` is a function."""
    parts = []
    for monomial, factor in sizes.terms_of(value).items():
        names = sorted(_atom(atom) for atom, power in monomial for _ in range(power))
        if abs(factor) != 1 or not names:
            names.append(str(abs(factor)))
        product = " * ".join(names)
        parts.append(f"{'-' if factor < 0 else '+'} {product}")
    return " ".join(sorted(parts, key=lambda part: part[0] == "-")).removeprefix("+ ")


def _atom(atom: sizes.Atom) -> str:
    if isinstance(atom, Symbol):
        return str(atom.source)
    left, right = text(atom.left), text(atom.right)
    if atom.function != "floordiv":
        return f"{atom.function}({left}, {right})"
    return "({} / {})".format(*(f"({side})" if " " in side else side for side in (left, right)))


def dump(plan: Plan) -> str:
    """A plan's statements, one a line."""

    def show(item: Any) -> str:
        match item:
            case Size():
                return text(item)
            case Value(name) | Buffer(name):
                return name
            case tuple(fields) | list(fields):
                shown = (
                    show(x)
                    for x in fields
                    if not isinstance(x, str) or x != getattr(item, "dtype", None)
                )
                return f"{type(item).__name__ * hasattr(item, '_fields')}({', '.join(shown)})"
        return str(item)

    def lines(body: Sequence[Statement], margin: str) -> Iterator[str]:
        for statement in body:
            own = statement._asdict()
            inner, otherwise = own.pop("body", ()), own.pop("otherwise", ())
            yield f"{margin}{type(statement).__name__} {', '.join(map(show, own.values()))}"
            yield from lines(inner, margin + "  ")
            yield from [f"{margin}Else", *lines(otherwise, margin + "  ")] if otherwise else ()

    return "\n".join(lines(plan.body, ""))
