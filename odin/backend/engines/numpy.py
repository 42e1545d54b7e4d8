"""The NumPy engine: each primitive's own implementation, and a Python loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from odin.backend.engines.base import Binder, Engine, Runner, Segment
from odin.backend.schedule import Bind, SizeOf, Step, numpy_step, schedule
from odin.graph import walk
from odin.graph.primitives.layout import without_broadcasts
from odin.graph.primitives.loop import RESULT, SCAN
from odin.graph.sizes import Size
from odin.graph.tensor import Tensor


def node_step(node: Tensor, operands: Sequence[Tensor]) -> Step:
    """The step that computes `node` from the values of `operands`."""
    if node.op is SCAN:
        return Step(_loop(node), operands, [node], single=True)
    if node.op is RESULT:
        index = node.attrs["index"]
        return Step(lambda _: lambda results: results[index], operands, [node], single=True)
    return numpy_step(node, operands, node)


def _program(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Bind:
    given = set(inputs)
    nodes = (node for node in walk.toposort(outputs, given) if node not in given)
    steps = [node_step(node, without_broadcasts(node, given)) for node in nodes]
    return schedule(steps, inputs, outputs)


def _loop(scan: Tensor) -> Bind:
    loop = scan.attrs["loop"]
    body = _program(loop.arguments, loop.results)
    a, b = len(loop.carries), len(loop.carries) + len(loop.sequences)

    def bind(size_of: SizeOf) -> Callable[..., list[Any]]:
        step, length = body(size_of), size_of(scan.attrs["length"])
        types = [((length, *map(size_of, y.dims)), y.dtype) for y in loop.outputs]

        def run(*inputs: Any) -> list[Any]:
            carries, sequences, invariants = list(inputs[:a]), inputs[a:b], inputs[b:]
            stacks = [np.empty(*kind) for kind in types]
            for t in reversed(range(length)) if loop.reverse else range(length):
                results = step(*carries, *[x[t] for x in sequences], *invariants)
                carries = results[:a]
                for stack, y in zip(stacks, results[a:], strict=True):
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
