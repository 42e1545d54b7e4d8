"""`rewrite(graph, rules)`: the one way in which a pass puts other nodes in place of some."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from odin.graph import walk
from odin.graph.primitives.deferred import LOOP_GRADIENT
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.scan import RESULT, SCAN, Results
from odin.graph.tensor import Tensor

Replacement: TypeAlias = Callable[[Tensor], Tensor | None]


class Rule(NamedTuple):
    """For a node of a primitive that it `matches`, `replacement` gives an equal value, or None."""

    matches: Callable[[Primitive], bool]
    replacement: Replacement


def rule(
    *ops: Primitive, where: Callable[[Primitive], bool] = lambda op: False
) -> Callable[[Replacement], Rule]:
    """Make a function a `Rule` for these `ops`, and for any other primitive `where` it says so."""
    return lambda replacement: Rule(lambda op: op in ops or where(op), replacement)


def rewrite(outputs: Sequence[Tensor], rules: Sequence[Rule]) -> list[Tensor]:
    """A copy of a graph to which none of `rules` applies any more.

    It goes from the leaves up, so a rule sees inputs that are rewritten already. The first rule
    that gives something wins, and what it gives is rewritten in turn. The bodies of loops stay as
    they are: `map_loops` reaches those.
    """
    return walk.transform(outputs, Rewriter(rules).visit)


class Rewriter:
    """Applies `rules` to one node at a time. `finished` holds those to which none applies."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.finished: set[Tensor] = set()
        self._by_op: dict[Primitive, list[Replacement]] = {}

    def visit(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        """What `node` becomes, on `inputs` that are finished."""
        self.finished.update(inputs)
        return self.replaced(walk.remake(node, inputs))

    def replaced(self, node: Tensor) -> Tensor:
        """What the first rule that applies makes of `node`, finished; or else `node`."""
        if node.op not in self._by_op:
            self._by_op[node.op] = [r.replacement for r in self.rules if r.matches(node.op)]
        for replacement in self._by_op[node.op]:
            if (new := replacement(node)) is not None:
                return self._finish(new)
        return node

    def _finish(self, new: Tensor) -> Tensor:
        done: dict[Tensor, Tensor] = {}
        for node in walk.toposort([new], self.finished):
            if node in self.finished:
                done[node] = node
            else:
                done[node] = self.visit(node, [done[x] for x in node.inputs])
        return done[new]


def map_loops(
    outputs: Sequence[Tensor],
    rewrite_loop: Callable[[Tensor, list[Tensor]], Results[Tensor]],
    visit: Callable[[Tensor, list[Tensor]], Tensor] = walk.remake,
    known: dict[Tensor, Tensor] | None = None,
) -> list[Tensor]:
    """Copy a graph, with `rewrite_loop(scan, its new inputs)` giving each loop's results."""
    results: dict[Tensor, list[Tensor]] = {}

    def visit_any(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is SCAN:
            results[node] = rewrite_loop(node, inputs).flat()
            return node
        if node.op is RESULT:
            return results[node.inputs[0]][node.attrs["index"]]
        assert node.op is not LOOP_GRADIENT, "it would go on reading the old loop"
        return visit(node, inputs)

    return walk.transform(outputs, visit_any, known)
