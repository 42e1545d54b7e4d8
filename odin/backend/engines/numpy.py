"""The NumPy engine: each primitive's own implementation, and a Python loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from odin.backend.actions import Action, Bind, SizeOf, numpy_action, schedule
from odin.backend.engines.base import Binder, Engine, Runner, Segment
from odin.graph import walk
from odin.graph.primitives.movement import without_broadcasts
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.sizes import Size
from odin.graph.tensor import Tensor


def node_action(node: Tensor, operands: Sequence[Tensor]) -> Action:
    """The action that computes `node` from the values of `operands`."""
    if node.op is SCAN:
        return Action(_loop(node), operands, [node], single=True)
    if node.op is RESULT:
        index = node.attrs["index"]
        return Action(lambda _: lambda results: results[index], operands, [node], single=True)
    return numpy_action(node, operands, node)


def _program(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Bind:
    given = set(inputs)
    nodes = (node for node in walk.toposort(outputs, given) if node not in given)
    actions = [node_action(node, without_broadcasts(node, given)) for node in nodes]
    return schedule(actions, inputs, outputs)


def _loop(scan: Tensor) -> Bind:
    loop = scan.attrs["loop"]
    body = _program(loop.arguments, loop.results)
    count = len(loop.carries)

    def bind(size_of: SizeOf) -> Callable[..., list[Any]]:
        step, length = body(size_of), size_of(scan.attrs["length"])
        types = [((length, *map(size_of, y.dims)), y.dtype) for y in loop.outputs]

        def run(*inputs: Any) -> list[Any]:
            carries, sequences, invariants = loop.named_inputs(inputs)
            stacks = [np.empty(*kind) for kind in types]
            for t in reversed(range(length)) if loop.reverse else range(length):
                results = step(*carries, *[x[t] for x in sequences], *invariants)
                carries = results[:count]
                for stack, y in zip(stacks, results[count:], strict=True):
                    stack[t] = y
            return carries + stacks

        return run

    return bind


def quietly(run: Runner) -> Runner:
    """`run` without NumPy's warnings: NaN and infinity propagate silently, as on every engine."""
    return np.errstate(all="ignore")(run)


class NumpyEngine(Engine):
    """Runs a segment op by op."""

    on_host = True

    def compile(self, segment: Segment, device: str) -> Binder:
        program = _program(segment.inputs, segment.outputs)

        def bind(sizes: Mapping[Size, int]) -> Runner:
            return quietly(program(lambda size: size if isinstance(size, int) else sizes[size]))

        return bind


ENGINE = NumpyEngine()
