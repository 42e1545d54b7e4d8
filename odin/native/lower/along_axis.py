"""Lower the primitives that go along one axis, an element at a time."""

from odin.graph import sizes
from odin.graph.long_sums import accumulator
from odin.graph.primitives.definition import resized
from odin.graph.primitives.reductions import CUMSUM, MAX, PROD, SUM
from odin.graph.sizes import Dim, Size
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Expression, Statement, apply, variable
from odin.native.lower.nests import (
    COMBINE,
    Elements,
    Place,
    Storage,
    cast,
    identity,
    indices,
    loops,
)

_MOST_COUNTED = 2048  # up to this length, comparing all pairs in vectors beats a heap
K, J = variable("k"), variable("j")


def lower_cumulative(storage: Storage, node: Tensor) -> list[Statement]:
    """A running sum or product."""
    line, reduction = _AxisLine(storage, node), SUM if node.op is CUMSUM else PROD
    work = Elements(storage)
    total = ir.Value("total", accumulator(node.dtype, line.length if reduction is SUM else 0))
    new = apply(COMBINE[reduction], total, cast(line.item(work, K), total.dtype))
    step = [*work.once(), ir.Assign(total, new), ir.Store(line.slot(K), 1, cast(total, node.dtype))]
    start = ir.Define(total, ir.Number(identity(reduction, node.dtype), total.dtype))
    return line.each([start, ir.For("axis", K, 0, line.length, 1, step)])


def lower_argmax(storage: Storage, node: Tensor) -> list[Statement]:
    """The position of the first NaN, or else of the first largest element."""
    line, work = _AxisLine(storage, node), Elements(storage)
    item = line.item(work, K)
    best = ir.Value("best", item.dtype)
    found = ir.Value("found", "int64")
    better = ir.Value("better", "bool")
    greater = apply("not", apply("less_equal", item, best))  # as NaN is
    step = [
        *work.once(),
        ir.Define(better, apply("and", apply("equal", best, best), greater)),
        ir.Assign(best, apply("where", better, item, best)),
        ir.Assign(found, apply("where", better, ir.Number(K, "int64"), found)),
    ]
    body: list[Statement] = [
        ir.Define(best, ir.Number(identity(MAX, item.dtype), item.dtype)),
        ir.Define(found, ir.Number(0, "int64")),
        ir.For("axis", K, 0, line.length, 1, step),
        ir.Store(line.slot(0), 1, found),
    ]
    return line.each(body)


def lower_argsort(storage: Storage, node: Tensor) -> list[Statement]:
    """A stable sort of each line along the axis, with NaN last. It needs no memory of its own."""
    line = _SortedLine(storage, node)
    is_long = sizes.maximum(line.length - _MOST_COUNTED, 0)
    if isinstance(is_long, int):
        body = line.by_heap() if is_long else line.by_counting()
    else:
        body = [ir.If(is_long, line.by_heap(), line.by_counting())]
    return line.each(body)


def _in_order(a: Expression, b: Expression) -> Expression:
    """Whether `a` may come before `b`."""
    return apply("or", apply("less_equal", a, b), apply("not", apply("equal", b, b)))


class _AxisLine:
    """One line along the axis of `node`, through its input and its result."""

    def __init__(self, storage: Storage, node: Tensor) -> None:
        self.storage, self.node, self.axis = storage, node, node.attrs["axis"]
        self.dims = storage.dims(node.inputs[0])
        self.length = self.dims[self.axis]
        self.outer = resized(indices(self.dims), self.axis, 0)

    def item(self, work: Elements, i: Dim) -> Expression:
        """An element of the input."""
        return work.value(self.node.inputs[0], resized(self.outer, self.axis, i))

    def slot(self, i: Dim) -> ir.Address:
        """Where an element of the result goes."""
        return self.storage.places[self.node].at(resized(self.outer, self.axis, i))

    def each(self, body: list[Statement]) -> list[Statement]:
        """`body` for every line."""
        return loops(self.outer, self.dims, body)


class _SortedLine(_AxisLine):
    def put(self, slot: Dim, position: Dim) -> Statement:
        return ir.Store(self.slot(slot), 1, ir.Number(position, "int64"))

    def read(self, name: str, slot: Dim) -> ir.Position:
        return ir.Position(variable(name), ir.Load(self.slot(slot), 1, "int64"), self.length)

    def by_counting(self) -> list[Statement]:
        """An element's place is the number of elements that come before it."""
        count, rank = Place(ir.Buffer("count", "int32"), 0, ()), variable("rank")
        body: list[Statement] = [ir.Local(count.buffer, 1), ir.Fill(count.at(()), 1, 0)]
        for is_earlier, start, size in (True, 0, K), (False, K + 1, self.length - K - 1):
            work = Elements(self.storage)
            own, other = self.item(work, K), self.item(work, start + J)
            ahead = _in_order(other, own) if is_earlier else apply("not", _in_order(own, other))
            work.write(count, (), cast(ahead, "int32"), SUM)
            body += work.over([J], [size])
        body += [ir.Position(rank, ir.Load(count.at(()), 1, "int32"), self.length)]
        return [ir.For("ranks", K, 0, self.length, 1, [*body, self.put(rank, K)])]

    def by_heap(self) -> list[Statement]:
        """Heapsort of the positions. Equal keys are ordered by position, which makes it stable."""
        n, half = self.length, self.length // 2
        first, last = self.read("largest", 0), self.read("last", n - 1 - K)
        swap = [first, last, self.put(0, last.variable), self.put(n - 1 - K, first.variable)]
        return [
            ir.For("axis", K, 0, n, 1, [self.put(K, K)]),
            ir.For("sequence", K, 0, half, 1, self._sift(half - 1 - K, n)),
            ir.For("sequence", K, 0, n - 1, 1, [*swap, *self._sift(0, n - 1 - K)]),
        ]

    def _sift(self, root: Dim, size: Dim) -> list[Statement]:
        """Move the entry at `root` down a heap of `size`, for as many levels as it can have."""
        cursor, at = ir.Address(ir.Buffer("cursor", "int64"), 0), variable("at")
        level, child = variable("level"), 2 * at + 1 + variable("second")
        left = self.read("left", 2 * at + 1)
        right = self.read("right", sizes.minimum(2 * at + 2, size - 1))
        upper, lower = self.read("upper", at), self.read("lower", child)
        swap = [self.put(at, lower.variable), self.put(child, upper.variable)]
        step: list[Statement] = [
            *(left, right, *self._precedes("second", left.variable, right.variable)),
            *(upper, lower, *self._precedes("sinks", upper.variable, lower.variable)),
            ir.If(variable("sinks"), swap),
            ir.Store(cursor, 1, ir.Number(size + variable("sinks") * (child - size), "int64")),
        ]
        each: list[Statement] = [
            ir.Position(at, ir.Load(cursor, 1, "int64"), size + 1),
            ir.If(sizes.maximum(size - 2 * at - 1, 0), step),
        ]
        return [
            ir.Local(cursor.buffer, 1),
            ir.Store(cursor, 1, ir.Number(root, "int64")),
            ir.For("sequence", level, 1, size, level, each),  # `level` doubles
        ]

    def _precedes(self, name: str, i: Size, j: Size) -> list[Statement]:
        """Let `name` be 1 if position `i` sorts before position `j`, else 0."""
        work = Elements(self.storage, name)
        a, b = self.item(work, i), self.item(work, j)
        is_earlier = ir.Number(sizes.maximum(j - i, 0), "int32")
        wins_tie = apply("or", cast(is_earlier, "bool"), apply("not", _in_order(b, a)))
        result = cast(apply("and", _in_order(a, b), wins_tie), "int32")
        return [*work.once(), ir.Position(variable(name), result, 2)]
