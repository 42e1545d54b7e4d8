"""Reverse-mode differentiation. Gradients are ordinary graphs, so they differentiate again."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from odin.graph import origins, sizes, walk
from odin.graph.context import current_step
from odin.graph.dtypes import FLOATS
from odin.graph.passes.stable import stable_form
from odin.graph.primitives.custom import CUSTOM, CUSTOM_RESULT
from odin.graph.primitives.deferred import COMPOSITE, DEFINITIONS, GRADIENT_RESULT, operands
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.elementwise import ADD, IDENTITY, STOP_GRADIENT, WHERE
from odin.graph.primitives.leaves import ARGUMENT
from odin.graph.primitives.movement import CONCAT, PAD, filled
from odin.graph.primitives.scan import RESULT, SEVERAL
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor, next_serial
from odin.utils import nest

JOINT_GRADIENTS: dict[Primitive, Callable[..., Sequence[Tensor | None]]] = {}
"""For a primitive with several results: `(node, their cotangents by index, wanted inputs)`."""

HISTORY = "history"  # tags what a decorated step returns for each of its states


def gradients(loss: Tensor, wrt: Any) -> Any:
    """The gradient of the scalar `loss` for each tensor in `wrt`, in the structure of `wrt`.

    The gradient for a tensor that does not affect `loss` is zero.
    """
    if not isinstance(loss, Tensor) or loss.dtype not in FLOATS:
        raise TypeError(f"the loss must be a float tensor, got {loss!r}")
    if sizes.product(loss.dims) != 1:
        raise ValueError(
            f"the loss must be a scalar, but its shape is {loss.shape}. "
            "Reduce it with K.mean or K.sum."
        )
    targets = nest.flatten(wrt)
    for target in targets:
        if not isinstance(target, Tensor) or target.dtype not in FLOATS:
            raise TypeError(
                f"gradients exist only for float tensors, got {target!r}. "
                "Hold a weight in a K.variable of floats, and build the loss from that."
            )
    order = walk.toposort([loss])
    _refuse_values_of_steps(targets, set(order))
    _refuse_unread_histories(targets, set(order))
    found = backpropagate([(loss, filled(1, loss.dims, loss.dtype))], targets)
    # A gradient may leave out the nodes whose sizes had to match, so it carries their requirements.
    stated = tuple(walk.requirements(walk.with_bodies(order)))
    results = [
        IDENTITY(filled(0, x.dims, x.dtype) if g is None else g, requirements=stated)
        for x, g in zip(targets, found, strict=True)
    ]
    return nest.unflatten(wrt, results)


def _refuse_values_of_steps(targets: Sequence[Tensor], reached: set[Tensor]) -> None:
    for target in targets:
        outside = target not in reached and current_step() is None
        if outside and any(node.op is ARGUMENT for node in walk.toposort([target])):
            raise ValueError(
                f"{target!r} was computed inside a step, so it has no single gradient. "
                "Add a zero sequence to it in the step, and differentiate for that sequence."
            )


def _refuse_unread_histories(targets: Sequence[Tensor], reached: set[Tensor]) -> None:
    """Zeros for the history of a loop that the loss uses would pass for a vanishing gradient."""
    for target in targets:
        pending = [target]
        while pending:
            if (node := pending.pop()) in reached:
                continue
            if HISTORY in node.tags and _loop_of(node) in reached:
                raise ValueError(
                    f"{target!r} is the history of a state, and the loss reads only other results "
                    "of that loop, such as .final, so this gradient would be zero. For what flows "
                    "back through the steps, use histories.gradients(loss)."
                )
            pending += node.inputs if node.op.view or node.op in (IDENTITY, CONCAT) else ()


def _loop_of(history: Tensor) -> Tensor | None:
    while history.op.view or history.op is WHERE:
        history = history.inputs[1 if history.op is WHERE else 0]
    return history.inputs[0] if history.op is RESULT else None


def carries_gradient(node: Tensor) -> bool:
    """Whether a cotangent of `node` can reach its inputs."""
    return (node.dtype in FLOATS and node.op is not STOP_GRADIENT) or node.dtype == SEVERAL


def backpropagate(
    seeds: Iterable[tuple[Tensor, Tensor]], targets: Sequence[Tensor]
) -> list[Tensor | None]:
    """Carry `(tensor, cotangent)` pairs back to `targets`. None means that nothing arrives."""
    arriving: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node, cotangent in seeds:
        arriving[node].append(cotangent)
    order, stand_ins = _with_stand_ins(walk.toposort(arriving), set(targets))
    active = walk.dependents(filter(carries_gradient, order), targets)
    for_results: dict[Tensor, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    totals: dict[Tensor, Tensor] = {}
    with origins.inheriting() as inherit:
        for node in reversed(order):
            if node in arriving or node in for_results:
                inherit((node.origin or origins.UNKNOWN).backward(node.op.name))
            wanted = [x in active for x in operands(node)]
            passed: Sequence[Tensor | None] = ()
            if node in for_results and any(wanted):
                cotangents = {index: _add(parts) for index, parts in for_results[node].items()}
                passed = _joint_gradient(node, cotangents, wanted)
            elif node in arriving and node in active:
                g = totals[node] = _add(arriving[node])
                if node in stand_ins:
                    arriving[stand_ins[node]].append(g)
                elif node.op in (RESULT, CUSTOM_RESULT, GRADIENT_RESULT):
                    for_results[node.inputs[-1]][node.attrs["index"]].append(g)
                elif (rule := node.op.gradient) is not None:
                    passed = [rule(node, g, i) if want else None for i, want in enumerate(wanted)]
            for x, part in zip(operands(node), passed, strict=False):
                if part is not None:
                    arriving[x].append(part)
    return [totals.get(target) for target in targets]


def _with_stand_ins(
    written: Sequence[Tensor], targets: set[Tensor]
) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """`written` with each stable form or definition before the node that it stands in for."""
    order: dict[Tensor, None] = {}
    stand_ins = {}
    with origins.inheriting() as inherit:
        for node in written:
            inherit(node.origin or origins.UNKNOWN)
            is_composite = node.op is COMPOSITE
            form = DEFINITIONS[COMPOSITE](node)[0] if is_composite else stable_form(node, targets)
            if form is not None:
                stand_ins[node] = form
                order |= dict.fromkeys(walk.toposort([form], order))
            order[node] = None
    return list(order), stand_ins


def _joint_gradient(
    node: Tensor, cotangents: dict[int, Tensor], wanted: list[bool]
) -> Sequence[Tensor | None]:
    first = next_serial()
    passed = JOINT_GRADIENTS[node.op](node, cotangents, wanted)
    if node.op is CUSTOM:  # these are copies of the user's own `backward`, and keep its lines
        for x in walk.toposort(
            (g for g in passed if g is not None), {*node.inputs, *cotangents.values()}
        ):
            if x.serial > first and x.origin is not None:
                x.origin = x.origin.backward(node.attrs["loop"].name)
    return passed


def _add(parts: Sequence[Tensor]) -> Tensor:
    """The sum of cotangents. Those of slices that cover an axis become one concatenation."""
    rest = list(parts)
    for axis in range(parts[0].ndim if len(parts) > 1 else 0):
        while tiles := _tiles(rest, axis):
            for tile in tiles:
                rest.remove(tile)
            rest.append(CONCAT(*[tile.inputs[0] for tile in tiles], axis=axis))
    return functools.reduce(ADD, rest)


def _tiles(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Paddings among `parts` that cover `axis` from end to end without overlap, if any do."""
    starting = {
        part.attrs["start"]: part
        for part in parts
        if part.op is PAD and part.attrs["axis"] == axis and part.attrs["step"] == 1
    }
    tiles: list[Tensor] = []
    position: Dim = 0
    while position in starting:
        tiles.append(starting.pop(position))
        position = position + tiles[-1].inputs[0].dims[axis]
        if position == tiles[-1].dims[axis]:
            return tiles
    return []
