"""The passes that every target shares, from the graph as it was written to its **normal form**.

That has only primitives, one spelling of each product in a step, and all of its gradients.
"""

from collections.abc import Callable, Mapping, Sequence

from odin.graph import walk
from odin.graph.autodiff import JOINT_GRADIENTS, backpropagate
from odin.graph.loops.closure import without_invariant_work
from odin.graph.loops.gradient import request
from odin.graph.passes.gradients import build_gradients, replace_loops
from odin.graph.passes.guard import guard
from odin.graph.passes.layout import batch_first, fuller_vectors, separate_states
from odin.graph.passes.products import heads_for_kernels, normal_products
from odin.graph.passes.stable import stabilise
from odin.graph.passes.tiny_steps import without_tiny_products
from odin.graph.passes.unroll import unroll
from odin.graph.primitives.deferred import (
    COMPOSITE,
    DEFINITIONS,
    GRADIENT_RESULT,
    LOOP_GRADIENT,
    operands,
)
from odin.graph.primitives.elementwise import IDENTITY, require
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.scan import SCAN, Loop, Results, results_of, with_loop
from odin.graph.tensor import Tensor

Pass = Callable[[Sequence[Tensor]], list[Tensor]]


def _each_loop(outputs: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Put `change(scan)`, whose inputs mean the same, in place of each that is not yet normal."""

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        copy = walk.remake(node, inputs)
        return change(copy) if node.op is SCAN and not node.attrs["loop"].is_normal else copy

    return walk.transform(outputs, visit)


def _in_steps(change: Callable[[Loop], Sequence[Tensor]]) -> Pass:
    """The pass that gives each step the results `change(loop)`."""

    def changed(scan: Tensor) -> Tensor:
        return _with_results(scan, change(scan.attrs["loop"]))

    return lambda outputs: _each_loop(outputs, changed)


def _with_results(node: Tensor, results: Sequence[Tensor]) -> Tensor:
    loop: Loop = node.attrs["loop"]
    return node if tuple(results) == loop.results else with_loop(node, loop.with_results(results))


def expand(
    outputs: Sequence[Tensor],
    keeps: Callable[[Tensor], bool] = lambda node: False,
    copies: dict[Tensor, Tensor] | None = None,
) -> list[Tensor]:
    """Write out each composite op, but for those outside loops that the target `keeps`.

    A loop inside another one gets all of the passes here, before the outer one does.
    """

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        copy = walk.remake(node, inputs)
        if "loop" not in node.attrs or (node.op is COMPOSITE and keeps(node)):
            return copy
        loop: Loop = node.attrs["loop"]
        if node.op is COMPOSITE:
            given = dict(zip(loop.arguments, inputs, strict=True))
            return walk.transform(expand(loop.outputs), known=given)[0]
        if not loop.is_normal and any("loop" in x.attrs for x in walk.body(loop)):
            return _with_results(copy, normal_form(loop.results))
        return copy

    return walk.transform(outputs, visit, copies)


def _stable(outputs: Sequence[Tensor]) -> list[Tensor]:
    return _in_steps(lambda loop: stabilise(loop.results))(stabilise(outputs))


def _requirements_outside(scan: Tensor) -> Tensor:
    """`scan`, with what its step requires of sizes on its first input, where no rule drops it."""
    loop: Loop = scan.attrs["loop"]
    stated = walk.requirements(walk.with_bodies(walk.body(loop)))
    if not stated or not scan.inputs:
        return scan

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        is_label = node.op is IDENTITY and node.attrs.keys() == {"requirements"}
        return inputs[0] if is_label else walk.remake(node, inputs)

    first, *rest = scan.inputs
    loop = loop.with_results(walk.transform(loop.results, visit))
    return SCAN(require(first, *stated), *rest, **scan.attrs | {"loop": loop})


def _with_any_inputs(change: Callable[[Tensor], Tensor | Results[Tensor]]) -> Pass:
    """The pass that puts `change(scan)` in place of each loop that is not yet normal."""
    return lambda outputs: replace_loops(
        outputs, lambda scan: scan if scan.attrs["loop"].is_normal else change(scan)
    )


PASSES: dict[str, Pass] = {
    "expand": expand,
    "unroll": _in_steps(unroll),
    "stable": _stable,
    "requirements": lambda outputs: _each_loop(outputs, _requirements_outside),
    "states": _with_any_inputs(separate_states),
    "products": _in_steps(normal_products),
    "batch": _with_any_inputs(batch_first),
    "turn": list,
    "heads": _in_steps(heads_for_kernels),
    "tiny": list,
    "invariants": _with_any_inputs(without_invariant_work),
    "guard": lambda outputs: _each_loop(outputs, guard),
    "gradients": build_gradients,
}


# For a CPU's loop kernels, these take the places that `PASSES` keeps for them.
FOR_REGISTERS: dict[str, Pass] = {
    "turn": _with_any_inputs(fuller_vectors),
    "tiny": _in_steps(without_tiny_products),
}


def normal_form(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The graph after all `PASSES`."""
    graph = list(outputs)
    for run in PASSES.values():
        graph = run(graph)
    return graph


def only_primitives(
    outputs: Sequence[Tensor], keeps: Callable[[Tensor], bool] = lambda node: False
) -> list[Tensor]:
    """For an analysis: the graph with no request for a gradient, and no composite op to expand."""
    used = {node.op for node in walk.with_bodies(walk.toposort(outputs))}
    if LOOP_GRADIENT in used:
        return normal_form(outputs)
    if COMPOSITE not in used:
        return list(outputs)
    copies: dict[Tensor, Tensor] = {}
    results = expand(outputs, keeps, copies)
    for old, new in copies.items():
        if new not in copies:  # its labels and its age tell which layer made it
            new.name, new.roles, new.tags, new.serial = old.name, old.roles, old.tags, old.serial
    return results


def _normal_on_leaves(
    subject: Tensor, values: Sequence[Tensor]
) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """The normal form of the `values` of `subject`, and the leaf in it for each operand of that."""
    leaves = {x: argument(x.dims, x.dtype) for x in operands(subject)}
    return normal_form(walk.transform(values, known=dict(leaves))), leaves


def _definition(node: Tensor) -> list[Tensor]:
    """The normal form of `node`, or of each result of a loop. Its operands stay as they are."""
    values = results_of(node).flat() if node.op is SCAN else [node]
    normal, leaves = _normal_on_leaves(node, values)
    return walk.transform(normal, known={leaf: x for x, leaf in leaves.items()})


def _second_derivative(
    gradient: Tensor, cotangents: Mapping[int, Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Ask for the gradient of a `LOOP_GRADIENT`. A trial shows where there is one, or raises."""
    values = [GRADIENT_RESULT(gradient, index=i) for i in cotangents]
    trial, leaves = _normal_on_leaves(gradient, values)
    pairs = list(zip(operands(gradient), wanted, strict=True))
    targets = [leaves[x] for x, want in pairs if want]
    found = backpropagate(zip(trial, cotangents.values(), strict=True), targets)
    reached = {x for x, g in zip(targets, found, strict=True) if g is not None}
    return request(gradient, cotangents, [want and leaves[x] in reached for x, want in pairs])


JOINT_GRADIENTS[LOOP_GRADIENT] = _second_derivative
DEFINITIONS.update(dict.fromkeys((COMPOSITE, SCAN, GRADIENT_RESULT), _definition))
