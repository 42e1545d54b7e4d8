"""Put numbers in place of a plan's integers, and drop the loops, tests and names left idle."""

from collections.abc import Mapping, Sequence
from typing import Any

from odin.graph import sizes
from odin.graph.sizes import Size, Symbol
from odin.native import ir
from odin.native.ir import Statement

_NAMING = (ir.Define, ir.Let, ir.Position, ir.Local)


def fixed(
    body: Sequence[Statement], integers: Mapping[str, int], names: Mapping[str, str]
) -> list[Statement]:
    """`body` for these `integers`, and with no `Poll`. Buffers get their new `names`."""

    def renamed(x: Any) -> Any:
        if not isinstance(x, ir.Buffer | ir.Value):
            return x
        buffer, *rest = x.name.partition("_")  # a value is named after the buffer it is from
        return x._replace(name="".join([names.get(buffer, buffer), *rest]))

    known = {_symbol(ir.variable(name)): value for name, value in integers.items()}
    simpler: list[Statement] = _Pass(body).block(ir.rewritten(body, renamed), known)
    while _length(simpler) < _length(body):
        body, simpler = simpler, _Pass(simpler).block(simpler, {})
    return simpler


def _symbol(variable: Size) -> Symbol:
    (symbol,) = sizes.symbols(variable)
    return symbol


def _length(body: Sequence[Statement]) -> int:
    return sum(1 for _ in ir.find(body, Statement))


def _read(item: Any) -> set[Symbol]:
    """The variables that `item` needs, other than to change them."""
    if isinstance(item, ir.Let | ir.Set):
        return sizes.symbols(item.value) - {_symbol(item.variable)}
    if isinstance(item, Size):
        return sizes.symbols(item)
    return set().union(*map(_read, item)) if isinstance(item, tuple | list) else set()


def _put(item: Any, known: Mapping[Symbol, int]) -> Any:
    """A part of a statement, with the `known` numbers."""
    return ir.rewritten(item, lambda x: sizes.substitute(x, known) if isinstance(x, Size) else x)


class _Pass:
    def __init__(self, body: Sequence[Statement]) -> None:
        self.read = _read(body)
        self.changing = {x.variable for x in ir.find(body, ir.Set)}

    def block(self, body: Sequence[Statement], outer: Mapping[Symbol, int]) -> list[Statement]:
        known, found = dict(outer), list[Statement]()
        for x in body:
            match x:
                case ir.Poll():
                    pass
                case ir.Let(variable) | ir.Set(variable) if _symbol(variable) not in self.read:
                    pass
                case ir.Let(variable, value) | ir.Position(variable, value):
                    value = _put(value, known)
                    known.pop(_symbol(variable), None)
                    if isinstance(value, int) and variable not in self.changing:
                        known[_symbol(variable)] = value
                    else:
                        found.append(_put(x, known))
                case ir.For():
                    found += self._loop(x, known)
                case ir.If(test, inner, otherwise):
                    if isinstance(test := _put(test, known), int):
                        found += _scoped(self.block(inner if test else otherwise, known))
                    else:
                        found.append(ir.If(test, *(self.block(y, known) for y in x[1:])))
                case ir.Scope(_, inner, outlined):
                    inner = self.block(inner, known)
                    found += [x._replace(body=inner)] if outlined and inner else _scoped(inner)
                case _:
                    found.append(_put(x, known))
        return found

    def _loop(self, loop: ir.For, known: Mapping[Symbol, int]) -> list[Statement]:
        start, stop, step = _put([loop.start, loop.stop, loop.step], known)
        own = _symbol(loop.variable)
        if isinstance(span := stop - start, int) and span <= 0:
            return []
        if all(isinstance(n, int) for n in (start, stop, step)) and span <= step:
            return _scoped(self.block(loop.body, {**known, own: start}))
        body = self.block(loop.body, {key: n for key, n in known.items() if key is not own})
        return [loop._replace(start=start, stop=stop, step=step, body=body)] if body else []


def _scoped(body: list[Statement]) -> list[Statement]:
    """`body`, in a block of its own if it gives any names."""
    return [ir.Scope("", body)] if any(isinstance(x, _NAMING) for x in body) else body
