"""Lower factors and triangular systems to the IR. Lanes run along the rows of a matrix.

Each copies its operand to the place of its result, and works there on whole rows, so that no sum
runs across lanes.
"""

import math
from collections.abc import Callable, Sequence

from odin.graph import costs
from odin.graph.sizes import Dim, Size
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Expression, Statement, Value, apply, variable
from odin.native.lower.nests import Elements, Storage, along, cast, indices, loops

# A row, another row, and the column of the first lane.
THIS, OTHER, COLUMN = map(variable, ("current", "other", "column"))


def where(condition: Expression, a: Expression, b: Expression) -> Expression:
    return apply("where", condition, a, b)


def _each(index: Size, start: Dim, stop: Dim, body: Sequence[Statement]) -> Statement:
    return ir.For("sequence", index, start, stop, 1, body)


class _Matrix:
    """One matrix of the result of `node`."""

    def __init__(self, storage: Storage, node: Tensor) -> None:
        self.storage, self.place, self.dtype = storage, storage.places[node], node.dtype
        *self.leading, self.height, self.width = storage.dims(node)
        self.index = tuple(0 if n == 1 else variable(f"m{i}") for i, n in enumerate(self.leading))
        self.by_numbers = costs.takes_numbers(self.width)
        # Its code then has no branch, so that each row of the batch can take a lane.
        self.is_straight = self.by_numbers and costs.takes_numbers(storage.dims(node.inputs[0])[-1])

    def for_each(self, source: Tensor, body: Sequence[Statement]) -> list[Statement]:
        """Run `body` on each matrix, which starts as a copy of that of `source`."""
        work, dims = Elements(self.storage), self.storage.dims(source)[-2:]
        index = (*self.index, *indices(dims))
        work.write(self.place, index, work.value(source, index))
        own = index[-2:]
        copy = loops(own, dims, work.once()) if self.by_numbers else work.over(own, dims)
        return loops(self.index, self.leading, [*copy, *body])

    def number(self, value: float | Dim) -> Expression:
        return ir.Number(value, self.dtype)

    def entry(self, row: Dim, column: Dim) -> ir.Load:
        return ir.Load(self.place.at((*self.index, row, column)), 1, self.dtype)

    def lanes(self, row: Dim, used: Dim) -> ir.Load:
        address = self.place.at((*self.index, row, COLUMN))
        return ir.Load(address._replace(stride=0 if self.by_numbers else 1), used, self.dtype)

    def along(self, body: Callable[[Dim], list[Statement]]) -> list[Statement]:
        """`body(lanes in use)` for each vector of a row."""
        if self.by_numbers:
            return [_each(COLUMN, 0, self.width, body(1))]
        return along(COLUMN, 0, self.width, body)

    def fail_unless(self, good: Expression) -> Statement:
        """Fill the matrix with NaN, unless `good` is true."""
        if self.is_straight:
            entry = self.entry(THIS, COLUMN)
            choose = _set(entry, where(good, entry, self.number(math.nan)))
            return _each(THIS, 0, self.height, self.along(lambda used: [choose]))
        fill = self.along(lambda used: [_set(self.lanes(THIS, used), self.number(math.nan))])
        test = ir.Position(variable("good"), cast(good, "int32"), 2)
        return ir.Scope("", [test, ir.If(test.variable, [], [_each(THIS, 0, self.height, fill)])])


def _set(target: ir.Load, x: Expression) -> Statement:
    return ir.Store(target.address, target.used, x)


def _less_multiple(x: Expression, factor: Expression, y: Expression) -> Expression:
    return apply("subtract", x, apply("multiply", factor, y))


def lower_cholesky(storage: Storage, node: Tensor) -> list[Statement]:
    """Each row loses its share of the rows above, and is divided by the root of its diagonal."""
    u, sound = _Matrix(storage, node), Value("sound", "bool")
    rest, root = Value("remainder", u.dtype), Value("root", u.dtype)

    def reduced(used: Dim) -> list[Statement]:
        term = _less_multiple(rest, u.entry(OTHER, THIS), u.lanes(OTHER, used))
        return [
            ir.Define(rest, u.lanes(THIS, used)),
            _each(OTHER, 0, THIS, [ir.Assign(rest, term)]),
            _set(u.lanes(THIS, used), rest),
        ]

    def scaled(used: Dim) -> list[Statement]:
        row = apply("divide", u.lanes(THIS, used), root)
        return [_set(u.lanes(THIS, used), where(ir.FirstLanes(THIS - COLUMN), u.number(0), row))]

    row = [
        *u.along(reduced),
        ir.Define(root, apply("sqrt", u.entry(THIS, THIS))),
        *u.along(scaled),
        ir.Assign(sound, apply("and", sound, apply("less", u.number(0), u.entry(THIS, THIS)))),
    ]
    start = ir.Define(sound, ir.Number(1, "bool"))
    return u.for_each(node.inputs[0], [start, _each(THIS, 0, u.width, row), u.fail_unless(sound)])


def lower_lu(storage: Storage, node: Tensor) -> list[Statement]:
    """Gaussian elimination, with the roundings of the primitive's own code."""
    m, best = _Matrix(storage, node), variable("best")
    largest, found, size, pivot, factor, kept = (
        Value(name, m.dtype) for name in ("largest", "found", "size", "pivot", "factor", "kept")
    )
    n, is_larger = m.width, apply("less", largest, size)

    def exchange(a: ir.Load, b: ir.Load) -> list[Statement]:
        is_best = apply("equal", found, m.number(best))
        new = (where(is_best, b, a), where(is_best, kept, b)) if m.is_straight else (b, kept)
        return [ir.Scope("", [ir.Define(kept, a), _set(a, new[0]), _set(b, new[1])])]

    def eliminated(used: Dim) -> list[Statement]:
        old = m.lanes(OTHER, used)
        new = _less_multiple(old, factor, m.lanes(THIS, used))
        new = where(ir.FirstLanes(THIS + 1 - COLUMN), factor, new)
        return [_set(old, where(ir.FirstLanes(THIS - COLUMN), old, new))]

    search: list[Statement] = [
        ir.Define(size, apply("abs", m.entry(OTHER, THIS))),
        ir.Assign(found, where(is_larger, m.number(OTHER), found)),
        ir.Assign(largest, apply("maximum", largest, size)),
    ]
    swap = m.along(lambda used: exchange(m.lanes(THIS, used), m.lanes(best, used)))
    swap += exchange(m.entry(n, THIS), m.entry(n, best))
    branch = [ir.Position(best, cast(found, "int32"), n), ir.If(best - THIS, swap)]
    below = [ir.Define(factor, apply("divide", m.entry(OTHER, THIS), pivot)), *m.along(eliminated)]
    diagonal = m.entry(THIS, THIS)
    column = [
        ir.Define(largest, apply("abs", diagonal)),
        ir.Define(found, m.number(THIS)),
        _each(OTHER, THIS + 1, n, search),
        *([_each(best, THIS + 1, n, swap)] if m.is_straight else branch),
        ir.Define(pivot, where(apply("equal", diagonal, m.number(0)), m.number(1), diagonal)),
        _each(OTHER, THIS + 1, n, below),
    ]
    order = _each(THIS, 0, n, [_set(m.entry(n, THIS), m.number(THIS))])
    return m.for_each(node.inputs[0], [order, _each(THIS, 0, n - 1, column)])


def lower_solve(storage: Storage, node: Tensor) -> list[Statement]:
    """Substitution. A row takes the newest row last, so that several rows can be under way."""
    x, (a, b), unit = _Matrix(storage, node), node.inputs, node.attrs["unit"]
    rest, sound = Value("remainder", x.dtype), Value("sound", "bool")
    this, other = (i if node.attrs["kind"] == "lower" else x.height - 1 - i for i in (THIS, OTHER))
    on_diagonal, beside = Elements(storage, "diagonal"), Elements(storage, "beside")
    pivot = on_diagonal.value(a, (*x.index, this, this))
    factor = beside.value(a, (*x.index, this, other))

    def solved(used: Dim) -> list[Statement]:
        term = ir.Assign(rest, _less_multiple(rest, factor, x.lanes(other, used)))
        return [
            ir.Define(rest, x.lanes(this, used)),
            _each(OTHER, 0, THIS, [*beside.once(), term]),
            _set(x.lanes(this, used), rest if unit else apply("divide", rest, pivot)),
        ]

    if unit:
        return x.for_each(b, [_each(THIS, 0, x.height, x.along(solved))])
    check = ir.Assign(sound, apply("and", sound, apply("less", x.number(0), apply("abs", pivot))))
    rows = _each(THIS, 0, x.height, [*on_diagonal.once(), check, *x.along(solved)])
    return x.for_each(b, [ir.Define(sound, ir.Number(1, "bool")), rows, x.fail_unless(sound)])
