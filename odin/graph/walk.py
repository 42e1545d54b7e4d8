"""Walk and copy graphs. Only the nesting of loops recurses, never the length of a chain."""

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from odin.graph import origins, sizes
from odin.graph.primitives.leaves import PLACEHOLDER
from odin.graph.primitives.scan import Loop
from odin.graph.requirements import Requirement
from odin.graph.sizes import Size
from odin.graph.tensor import Tensor


def toposort(outputs: Iterable[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """The nodes that `outputs` need, each after its inputs. The bodies of loops are left out.

    Nodes in `stop` are listed, but not walked through.
    """
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    path: list[Tensor] = []
    unvisited = [iter(outputs)]  # the outputs, and the inputs of each node of `path`
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                unvisited.append(iter(() if node in stop else node.inputs))
                break
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
    return order


def body(loop: Loop) -> list[Tensor]:
    """The nodes of a loop's body in order, starting with all of its arguments."""
    return toposort(loop.arguments + loop.results)


def with_bodies(nodes: Iterable[Tensor]) -> Iterator[Tensor]:
    """`nodes`, with the nodes of each loop's body before that loop."""
    for node in nodes:
        if "loop" in node.attrs:
            yield from with_bodies(body(node.attrs["loop"]))
        yield node


def requirements(nodes: Iterable[Tensor]) -> list[Requirement]:
    """What `nodes` require of sizes: each requirement once, with its first origin."""
    first: dict[Requirement, Tensor] = {}
    for node in nodes:
        for requirement in node.requirements:
            first.setdefault(requirement, node)
    return [r if r.origin else replace(r, origin=node.origin) for r, node in first.items()]


def dependents(order: Iterable[Tensor], sources: Iterable[Tensor]) -> set[Tensor]:
    """`sources`, and the nodes of the sorted list `order` that depend on them."""
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


class Dependents:
    """The set of `sources` and all that depends on them, even if it is made later."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self._known = dict.fromkeys(sources, True)

    def __contains__(self, node: Any) -> bool:
        for x in () if node in self._known else toposort([node], self._known):
            self._known.setdefault(x, any(map(self._known.get, x.inputs)))
        return self._known[node]


def consumers(order: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For each node of `order`, the nodes of `order` that read it."""
    readers: dict[Tensor, list[Tensor]] = {node: [] for node in order}
    for node in order:
        for x in dict.fromkeys(node.inputs):
            if x in readers:
                readers[x].append(node)
    return readers


def free_sizes(node: Tensor) -> list[Size]:
    """The sizes among the attributes of `node` that are not known until the call."""
    items = (item for v in node.attrs.values() for item in (v if isinstance(v, tuple) else (v,)))
    return [item for item in items if isinstance(item, Size)]


def map_sizes(attrs: Mapping[str, Any], function: Callable[[Size], Any]) -> dict[str, Any]:
    """`attrs`, with `function` applied to each free size."""

    def convert(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        return function(value) if isinstance(value, Size) else value

    return {key: convert(value) for key, value in attrs.items()}


def placeholders(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The placeholders whose values or sizes `outputs` need, in the order that they were made."""
    found: set[Tensor] = set()
    for node in with_bodies(toposort(outputs)):
        if node.op is PLACEHOLDER:
            found.add(node)
        found.update(symbol.source for size in free_sizes(node) for symbol in sizes.symbols(size))
    return sorted(found, key=lambda node: node.serial)


def remake(node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """`node` on other inputs; `node` itself if they are the same."""
    if len(inputs) == len(node.inputs) and all(map(operator.is_, inputs, node.inputs)):
        return node
    copy = node.op(*inputs, **node.attrs)
    copy.origin = node.origin
    return copy


def transform(
    outputs: Sequence[Tensor],
    visit: Callable[[Tensor, list[Tensor]], Tensor] = remake,
    known: dict[Tensor, Tensor] | None = None,
) -> list[Tensor]:
    """Copy a graph from the leaves up: `visit(node, its new inputs)` gives each new node.

    `known` holds replacements that are already decided, and gains an entry for each node.
    Whatever `visit` makes has the origin of the node that it visits.
    """
    known = {} if known is None else known
    with origins.inheriting() as inherit:
        for node in toposort(outputs, stop=known):
            if node not in known:
                inherit(node.origin or origins.UNKNOWN)
                known[node] = visit(node, [known[x] for x in node.inputs])
    return [known[node] for node in outputs]


def map_body(loop: Loop, copy: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> Loop:
    """The loop whose arguments and results are `copy` of those of `loop`."""
    new = iter(copy(loop.arguments + loop.results))
    parts = ("carries", "sequences", "invariants", "nexts", "outputs", "totals")
    fields: dict[str, Any] = {part: tuple(next(new) for _ in getattr(loop, part)) for part in parts}
    limit = None if loop.limit is None else loop.limit_in(fields["carries"])
    return replace(loop, limit=limit, **fields)
