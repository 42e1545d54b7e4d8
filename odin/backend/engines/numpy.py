"""The NumPy engine: each primitive's own implementation, and a Python loop."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from odin.backend.actions import Action, Bind, SizeOf, numpy_action, schedule
from odin.backend.engines.base import Engine, Runner, Segment
from odin.graph import walk
from odin.graph.passes.rewrite import Rule
from odin.graph.passes.workarounds import rewrite_node
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.movement import without_broadcasts
from odin.graph.primitives.scan import RESULT, SCAN, Loop
from odin.graph.tensor import Tensor


class Library(NamedTuple):
    """A module like NumPy, with what replaces each primitive whose own code does not run on it."""

    xp: Any
    rules: Mapping[Primitive, Callable[..., Any]]
    workarounds: Sequence[Rule] = ()


NUMPY = Library(np, {})


def node_action(node: Tensor, operands: Sequence[Tensor], library: Library = NUMPY) -> Action:
    """The action that computes `node` from the values of `operands`."""
    if node.op is SCAN:
        return Action(_loop(node, library), operands, [node], single=True)
    if node.op is RESULT:
        index = node.attrs["index"]
        return Action(lambda _: lambda results: results[index], operands, [node], single=True)
    if library.workarounds and (new := rewrite_node(node, library.workarounds)) is not node:
        return Action(_program(operands, [new], library), operands, [node])
    return numpy_action(node, operands, node, library.rules)


def _program(inputs: Sequence[Tensor], outputs: Sequence[Tensor], library: Library) -> Bind:
    given = set(inputs)
    nodes = (node for node in walk.toposort(outputs, given) if node not in given)
    actions = [node_action(node, without_broadcasts(node, given), library) for node in nodes]
    return schedule(actions, inputs, outputs)


def run_steps(
    loop: Loop,
    step: Runner,
    length: int,
    shapes: Sequence[Sequence[int]],
    *inputs: Any,
    xp: Any = np,
) -> list[Any]:
    """The results of a loop on arrays, whose outputs have `shapes`."""
    states, sequences, invariants = loop.named_inputs(inputs)
    new, count = xp.empty if loop.limit is None else xp.zeros, len(states)
    stacks = [new((length, *shape), y.dtype) for y, shape in zip(loop.outputs, shapes, strict=True)]
    end = length
    if loop.limit is not None:
        limits = loop.limit_in(states)
        end = min(length, int(limits.max())) if limits.size else 0
    for t in reversed(range(end)) if loop.reverse else range(end):
        if loop.limit is not None and t >= loop.limit_in(states).max():
            break
        results = step(*states, *[x[t] for x in sequences], *invariants)
        states = list(results[:count])
        for stack, y in zip(stacks, results[count:], strict=True):
            stack[t] = y
    return states + stacks


def _loop(scan: Tensor, library: Library) -> Bind:
    loop = scan.attrs["loop"]
    body = _program(loop.arguments, loop.results, library)

    def bind(size_of: SizeOf) -> Callable[..., list[Any]]:
        shapes = [tuple(map(size_of, y.dims)) for y in loop.outputs]
        return functools.partial(
            run_steps, loop, body(size_of), size_of(scan.attrs["length"]), shapes, xp=library.xp
        )

    return bind


def quietly(run: Runner) -> Runner:
    """`run` without NumPy's warnings: NaN and infinity propagate silently, as on every engine."""
    return np.errstate(all="ignore")(run)


class NumpyEngine(Engine):
    """Runs a segment op by op."""

    on_host, library = True, NUMPY

    def compile(self, segment: Segment, device: str) -> Bind:
        program = _program(segment.inputs, segment.outputs, self.library)
        return lambda size_of: quietly(program(size_of))

    def gpus(self) -> list[str]:
        try:
            from cupy import cuda
        except ImportError:
            return []
        count = cuda.runtime.getDeviceCount() if cuda.is_available() else 0
        return [f"gpu:{index}" for index in range(count)]


ENGINE = NumpyEngine()
