"""Build the gradient of each loop, where `K.gradients` has only asked for it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from odin.graph import walk
from odin.graph.autodiff import backpropagate
from odin.graph.primitives.deferred import GRADIENT_RESULT, LOOP_GRADIENT
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import filled
from odin.graph.primitives.scan import RESULT, SCAN, Results, results_of, with_loop
from odin.graph.tensor import Tensor


def build_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Declare each loop normal. The gradient of such a loop is built as soon as it is asked for."""

    def declared(scan: Tensor) -> Tensor:
        loop = scan.attrs["loop"]
        return scan if loop.is_normal else with_loop(scan, replace(loop, is_normal=True))

    return replace_loops(outputs, declared)


class _LoopGraph(NamedTuple):
    """A loop or its gradient, as a graph from `leaves`, one for each operand, to `results`.

    `values` has the operand that each leaf stands for, and all that was computed from them.
    """

    leaves: list[Tensor]
    results: dict[int, Tensor]
    values: dict[Tensor, Tensor]


def replace_loops(
    outputs: Sequence[Tensor], change: Callable[[Tensor], Tensor | Results[Tensor]]
) -> list[Tensor]:
    """Put `change(scan)` in place of each `scan`: a loop with the same results, or those results.

    Where the gradient of a loop is asked for, it is taken again, through the new one.
    """
    asked = _asked(walk.toposort(outputs))
    calls: dict[Tensor, _LoopGraph] = {}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is SCAN:
            leaves = _leaves_for(inputs) if node in asked else inputs
            on_leaves = walk.remake(node, leaves)
            new = change(on_leaves)
            if new is on_leaves and not (node in asked and node.attrs["loop"].is_normal):
                return walk.remake(node, inputs) if node in asked else on_leaves
            results = dict(enumerate((results_of(new) if isinstance(new, Tensor) else new).flat()))
            calls[node] = _LoopGraph(leaves, results, dict(zip(leaves, inputs, strict=True)))
            return node
        if node.op is LOOP_GRADIENT and node.inputs[0] in calls:
            subject = calls[node.inputs[0]]
            calls[node] = _gradient(subject, node.attrs["given"], inputs[1:], asked[node])
            return node
        if node.op in (RESULT, GRADIENT_RESULT) and node.inputs[0] in calls:
            _, results, values = calls[node.inputs[0]]
            return walk.transform([results[node.attrs["index"]]], known=values)[0]
        return walk.remake(node, inputs)

    return walk.transform(outputs, visit)


def _asked(order: Sequence[Tensor]) -> dict[Tensor, set[int]]:
    """For each loop that is differentiated, and each such gradient, the results that are needed."""
    asked: dict[Tensor, set[int]] = defaultdict(set)
    for node in order:
        if node.op is GRADIENT_RESULT:
            asked[node.inputs[0]].add(node.attrs["index"])
        elif node.op is LOOP_GRADIENT:
            asked[node.inputs[0]].update(node.attrs["given"])
    return asked


def _leaves_for(values: Sequence[Tensor]) -> list[Tensor]:
    """Stand-ins that keep `values` apart, even where one is another, or is computed from it."""
    return [argument(x.dims, x.dtype) for x in values]


def _gradient(
    subject: _LoopGraph, given: Sequence[int], cotangents: Sequence[Tensor], wanted: set[int]
) -> _LoopGraph:
    leaves = _leaves_for(cotangents)
    subject.values.update(zip(leaves, cotangents, strict=True))
    seeds = [(subject.results[i], leaf) for i, leaf in zip(given, leaves, strict=True)]
    targets = {i: subject.leaves[i] for i in sorted(wanted)}
    found = backpropagate(seeds, list(targets.values()))
    results = {
        i: filled(0, x.dims, x.dtype) if g is None else g
        for (i, x), g in zip(targets.items(), found, strict=True)
    }
    return _LoopGraph(subject.leaves + leaves, results, subject.values)
