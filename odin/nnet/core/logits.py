"""The logits under a final softmax or sigmoid, so that a loss never squashes an output twice.

Only the graph decides whether a tensor holds probabilities. Their logarithm is taken right after
the op that made them, where `graph/passes/stable.py` keeps it from overflowing.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from odin import backend as K
from odin.graph import walk
from odin.graph.dtypes import FLOATS
from odin.graph.passes.stable import is_sigmoid, is_softmax, only_moves
from odin.graph.primitives.elementwise import CAST, CHECK, WHERE
from odin.graph.primitives.leaves import CONSTANT, argument
from odin.graph.primitives.movement import CONCAT
from odin.graph.primitives.scan import RESULT, Loop, run_loop
from odin.graph.tensor import Tensor

Inverse: TypeAlias = Callable[[Tensor], Tensor]
Sources: TypeAlias = frozenset[str]  # of "sigmoid" and "softmax"; none for a number from 0 to 1


def class_logits(output: Tensor) -> Tensor:
    """Logits with one class for each entry of the last axis: `output`, or what it was made from."""
    sources = _sources([output]).get(output)
    if not sources:
        return output
    return _inverted([output], K.log if "softmax" in sources else _log_odds)[0]


def binary_logits(output: Tensor) -> Tensor:
    """Logits of which each is its own yes or no: `output`, or what it was made from."""
    return _inverted([output], _log_odds)[0] if _sources([output]).get(output) else output


def _log_odds(p: Tensor) -> Tensor:
    odds: Tensor = K.log(p) - K.log(1 - p)
    return odds


def _passed_on(node: Tensor) -> Sequence[Tensor]:
    """The inputs from which `node` only selects elements; none if it computes something."""
    if node.op is WHERE:
        return node.inputs[1:]
    if node.op is CONCAT:
        return node.inputs
    passes = only_moves(node) or node.op in (CAST, CHECK)
    return node.inputs[:1] if passes and node.inputs[0].dtype in FLOATS else ()


class _Computed(Container[Tensor]):
    """The nodes at which a walk back through selections ends."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Tensor) and not _passed_on(node)


def _sources(outputs: Sequence[Tensor], states: Container[Tensor] = ()) -> dict[Tensor, Sources]:
    """The nodes near `outputs` that hold probabilities, taking those `states` of a loop to."""
    found: dict[Tensor, Sources] = {}
    for node in walk.toposort(outputs, _Computed()):
        if is_softmax(node) or is_sigmoid(node):
            found[node] = frozenset(["softmax" if is_softmax(node) else "sigmoid"])
        elif node in states or _is_fixed_probability(node):
            found[node] = frozenset()
        elif node.op is RESULT:
            loop, index = node.inputs[0].attrs["loop"], node.attrs["index"]
            inside = _sources([loop.results[index]], _probable_states(loop))
            if inside.get(loop.results[index]) and index < len(loop.nexts + loop.outputs):
                found[node] = inside[loop.results[index]]
        elif (parts := _passed_on(node)) and all(x in found for x in parts):
            found[node] = frozenset().union(*(found[x] for x in parts))
    return found


def _is_fixed_probability(node: Tensor) -> bool:
    if node.op is not CONSTANT:
        return False
    return bool(np.all((node.attrs["value"] >= 0) & (node.attrs["value"] <= 1)))


def _probable_states(loop: Loop) -> dict[Tensor, Tensor]:
    """The carries that each step sets to probabilities or leaves alone, with their next values."""
    states = dict(zip(loop.carries, loop.nexts, strict=True))
    while True:
        found = _sources(list(states.values()), states)
        remaining = {carry: new for carry, new in states.items() if found.get(new)}
        if len(remaining) == len(states):
            return states
        states = remaining


def _inverted(
    outputs: Sequence[Tensor], inverse: Inverse, states: Mapping[Tensor, Tensor] = {}
) -> list[Tensor]:
    """`inverse` of each of `outputs`. `states` holds that of some carries of a loop."""
    found, done = _sources(outputs, states), dict(states)
    direct: set[Tensor] = set()  # A stable form looks through all that lies between.
    for node in (node for node in found if node not in states):
        parts = _passed_on(node)
        if not found[node]:
            done[node] = _inverted_number(node, inverse)
        elif node.op is RESULT:
            done[node] = _inverted_result(node, inverse)
        elif not parts or (only_moves(node) and parts[0] in direct):
            done[node] = inverse(node)
            direct.add(node)
        else:
            done[node] = walk.remake(node, [done[x] if x in parts else x for x in node.inputs])
    return [done[x] for x in outputs]


def _inverted_number(p: Tensor, inverse: Inverse) -> Tensor:
    """For a value that no logit stands under, such as the zeros of padding. It stays finite."""
    limits = np.finfo(p.dtype)
    return inverse(K.clip(p, float(limits.tiny), 1 - float(limits.epsneg)))


def _inverted_result(result: Tensor, inverse: Inverse) -> Tensor:
    """A result of a loop, from a copy of that loop which keeps logits beside probabilities."""
    (scan,), index = result.inputs, result.attrs["index"]
    loop: Loop = scan.attrs["loop"]
    following = _probable_states(loop)
    twins = {carry: argument(carry.dims, carry.dtype) for carry in following}
    wanted, *nexts = _inverted([loop.results[index], *following.values()], inverse, twins)
    given = loop.named_inputs(scan.inputs)
    firsts = dict(zip(loop.carries, given.states, strict=True))
    states = [*given.states, *(_inverted_number(firsts[carry], inverse) for carry in twins)]
    wider = replace(
        loop,
        carries=(*loop.carries, *twins.values()),
        nexts=(*loop.nexts, *nexts),
        outputs=(wanted,),
    )
    results = run_loop(wider, given._replace(states=states).flat(), scan.attrs["length"])
    if index >= len(loop.carries):
        return results.stacks[0]
    return results.finals[wider.carries.index(twins[loop.carries[index]])]
