"""Write one step of one row as straight code, in which values take the place of memory."""

from collections import ChainMap
from collections.abc import Container, Hashable, Sequence
from typing import Any

from odin.graph import costs, sizes
from odin.graph.sizes import Dim, Size
from odin.native import ir
from odin.native.ir import Expression, Load, Statement, Value

MOST_STATEMENTS = 3000  # bounds the time that this and the C compiler take


class NotStraightError(Exception):
    """The step is too long, or its way depends on what only a call knows."""


def put(size: Dim, variable: Size, value: Dim) -> Dim:
    """`size`, with `value` for `variable`."""
    return sizes.substitute(size, dict.fromkeys(sizes.symbols(variable), value))


def moves_with(address: ir.Address, variable: Size) -> bool:
    """Whether `address` depends on `variable`."""
    return sizes.symbols(variable) <= sizes.symbols(address.offset)


class StraightStep:
    """The body of `loop`, a loop over time, for vectors of `lanes`. A `Load` names its memory.

    `states` are the buffers that outlast the loop, and `now` says which of a state's two copies a
    step reads.

    Attributes:
        statements: these only load and store what moves with time.
        entering: the value that stands for each other piece of memory as the step starts.
        leaving: for those that the step changes, their value as the next one starts.
        is_valid: False if memory rearranged the lanes of a value, which these values do not.
        instructions, accesses: about how many it takes, and how often `loop` goes to memory.
        calls: its operations that go lane by lane.
        chain: the most instructions between two steps' states that wait for each other.
    """

    def __init__(self, loop: ir.For, lanes: int, states: Container[ir.Buffer], now: Size) -> None:
        self._time, self._lanes, self._now = loop.variable, lanes, now
        self._written = {x.address.buffer for x in ir.find(loop, (ir.Store, ir.Fill))}
        self._memory: dict[Load, Expression] = {}
        self._owners: dict[Hashable, Load] = {}
        self._depth: dict[Expression, int] = {}
        self._varying: set[Value] = set()
        self._locals: set[ir.Buffer] = set()
        self._negated: dict[Value, Expression] = {}
        self.statements: list[Statement] = []
        self.entering: dict[Load, Value] = {}
        self.leaving: dict[Load, Expression] = {}
        self.is_valid = True
        self.instructions = self.accesses = self.calls = self.chain = 0
        self._states = states
        self._run(loop.body, dict.fromkeys(sizes.symbols(ir.LANES), lanes), ChainMap())
        for piece, value in self._memory.items():
            if piece.address.buffer in states or piece in self.entering:
                address = piece.address._replace(offset=put(piece.address.offset, now, 1 - now))
                self._enter(self._piece(address, piece.used, {}))
                self.leaving[piece._replace(address=address)] = value
            if piece.address.buffer in states:
                self.chain = max([self.chain, *self._waits([value])])

    def _run(self, body: Sequence[Statement], outer: dict[Any, Dim], named: ChainMap) -> None:
        integers, values = dict(outer), named.new_child()

        def number(size: Dim) -> int:
            if not isinstance(size := sizes.substitute(size, integers), int):
                raise NotStraightError
            return size

        for statement in body:
            if len(self.statements) + self.accesses > MOST_STATEMENTS:
                raise NotStraightError
            match statement:
                case ir.Let(variable, size) if variable != self._now:
                    (symbol,) = sizes.symbols(variable)
                    integers[symbol] = sizes.substitute(size, integers)
                case ir.Let():
                    pass
                case ir.Local(buffer):
                    self._locals.add(buffer)
                case ir.For("rows", body=inner) | ir.Scope(body=inner):
                    self._run(inner, integers, values)
                case ir.For("axis" | "lanes" | "sequence", variable, start, stop, step, inner):
                    for i in range(number(start), number(stop), number(step)):
                        self._run([ir.Let(variable, i), *inner], integers, values)
                case ir.If(test, inner, otherwise):
                    self._run(inner if number(test) else otherwise, integers, values)
                case ir.Define(name, x):
                    values[name] = self._value(x, integers, values)
                case ir.Assign(name, x):
                    owner = next(scope for scope in values.maps if name in scope)
                    owner[name] = self._value(x, integers, values)
                case ir.Store(address, used, x):
                    value = self._value(x, integers, values)
                    self._store(self._piece(address, used, integers), value)
                case ir.Fill(address, length, fill):
                    for i in range(0, number(length), self._lanes):
                        part = ir.Address(address.buffer, address.offset + i, int(length != 1))
                        piece = self._piece(part, min(self._lanes, number(length) - i), integers)
                        self._store(piece, ir.Number(fill, piece.dtype))
                case _:
                    raise NotStraightError

    def _piece(self, address: ir.Address, used: Dim, integers: dict[Any, Dim]) -> Load:
        buffer = address.buffer
        offset, stride, used = (sizes.substitute(x, integers) for x in (*address[1:], used))
        if self._lanes == 1 or stride == 0:
            stride, used = 0, 1
        if not isinstance(used, int):
            raise NotStraightError
        piece = Load(ir.Address(buffer, offset, stride), used, buffer.dtype)
        if buffer in self._written:
            elements = ((buffer, offset + lane * stride) for lane in range(used))
            self.is_valid &= {self._owners.setdefault(x, piece) for x in elements} == {piece}
        return piece

    def _store(self, piece: Load, value: Expression) -> None:
        self.accesses += 1
        self._memory[piece] = value
        self.is_valid &= piece.address.stride != 0 or not self._varies(value)
        if moves_with(piece.address, self._time):
            self.statements.append(ir.Store(piece.address, piece.used, value))

    def _enter(self, piece: Load) -> Value:
        name = f"{piece.address.buffer.name}_in{len(self.entering)}"
        value = self.entering.setdefault(piece, Value(name, piece.dtype))
        self._varying.update([value] if piece.address.stride != 0 else [])
        if piece.address.buffer in self._states:
            self._depth[value] = 0
        return value

    def _sign_moved(self, a: Expression, b: Expression) -> list[Expression]:
        """The factors of a product. A sign goes to one that does not wait for the states."""
        for late, early in (a, b), (b, a):
            if isinstance(late, Value) and late in self._negated and not self._waits([early]):
                return [self._negated[late], ir.apply("negative", early)]
        return [a, b]

    def _varies(self, x: Expression) -> bool:
        """Whether the lanes of `x` may differ."""
        match x:
            case Value():
                return x in self._varying
            case Load(address):
                return address.stride != 0
            case ir.Apply(_, operands):
                return any(map(self._varies, operands))
        return isinstance(x, ir.FirstLanes)

    def _waits(self, operands: Sequence[Expression]) -> list[int]:
        """For those that follow from the states, after how many instructions."""
        return [self._depth[x] for x in operands if isinstance(x, Value) and x in self._depth]

    def _value(self, x: Expression, integers: dict[Any, Dim], values: ChainMap) -> Expression:
        operands: Sequence[Expression] = ()
        match x:
            case Value():
                known: Expression = values[x]
                return known
            case ir.Number(number) | ir.FirstLanes(number):
                number = sizes.substitute(number, integers)
                if isinstance(number, Size):
                    raise NotStraightError
                if isinstance(x, ir.Number):
                    return ir.Number(number, x.dtype)
                # With one lane, each lane of the result stands for that lane of another row.
                return ir.Number(number > 0, "bool") if self._lanes == 1 else ir.FirstLanes(number)
            case Load(address, used):
                self.accesses += 1
                x = self._piece(address, used, integers)
                if x in self._memory:
                    return self._memory[x]
                if address.buffer in self._locals:  # lanes that nothing will use
                    return ir.Number(0, x.dtype)
                if not moves_with(x.address, self._time):
                    return self._enter(x)
                name, length = address.buffer.name, 0
            case ir.Reduce(name, operand):
                operands = [self._value(operand, integers, values)]
                if self._lanes == 1:
                    return operands[0]
                x, length = x._replace(operand=operands[0]), 2 * (self._lanes.bit_length() - 1)
            case ir.Apply(name):
                operands = [self._value(operand, integers, values) for operand in x.operands]
                if name == "multiply":
                    operands = self._sign_moved(*operands)
                x, length = x._replace(operands=operands), costs.INSTRUCTIONS.get(name, 1)
                self.calls += name in costs.CALLS
        value = Value(f"{name}_{len(self.statements)}", x.dtype)
        if name == "negative":
            (self._negated[value],) = operands
        self.statements.append(ir.Define(value, x))
        self._varying.update([value] if self._varies(x) else [])
        self.instructions += length
        if waits := self._waits(operands):
            self._depth[value] = max(waits) + length
        return value
