"""What an engine must do: translate a graph of primitives, and exchange arrays with the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from odin.graph import walk
from odin.graph.primitives.layout import without_broadcasts
from odin.graph.sizes import Size
from odin.graph.tensor import Tensor

Runner: TypeAlias = Callable[..., Sequence[Any]]
Binder: TypeAlias = Callable[[Mapping[Size, int]], Runner]


@dataclass(frozen=True)
class Segment:
    """A pure part of a graph, from `inputs` (any nodes) to `outputs`.

    Its other leaves are `CONSTANT`, `SIZE` and `IOTA`. It holds no `CHECK`, `IDENTITY` or
    `STOP_GRADIENT`, its loops have no totals, its indices are in range and its sizes agree.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        """Every free size among the attributes of its nodes, loop bodies included."""
        given = set(self.inputs)
        nodes = [node for node in walk.toposort(self.outputs, given) if node not in given]
        found = (size for node in walk.with_bodies(nodes) for size in walk.free_sizes(node))
        return tuple(dict.fromkeys(found))


class Engine(ABC):
    """A library that runs segments."""

    @abstractmethod
    def compile(self, segment: Segment, device: str) -> Binder:
        """Translate `segment` for `device`: "cpu", or one of `gpus()`.

        The result is called once per shape signature, with the value of each of `segment.sizes`,
        and gives a function from the inputs to a list of the outputs. An input is an array of any
        engine, perhaps a read-only or strided NumPy array, and must not be changed. An output
        has exactly the dtype and shape of its node, and nothing changes it afterwards.
        """

    def fetch(self, value: Any) -> np.ndarray:
        """An array of any engine on the host, once it is computed. It may share memory."""
        return np.asarray(value)

    def gpus(self) -> list[str]:
        """The GPUs that this engine can use, as "gpu:N"."""
        return []


def translate(
    outputs: Sequence[Tensor],
    values: dict[Tensor, Any],
    rule: Callable[[Tensor, list[Any]], Any],
) -> list[Any]:
    """Translate a graph in order, given the `values` of its inputs or of a loop's arguments.

    `rule(node, operands)` gives the value of a node; for a `SCAN`, the list of its results. The
    operands of an element-wise node come without their explicit broadcasts wherever NumPy's
    implicit broadcasting gives the same result, and a broadcast that is then unused is skipped.
    """
    given = set(values)
    operands: dict[Tensor, Sequence[Tensor]] = {}
    needed = set(outputs)
    for node in reversed(walk.toposort(outputs, given)):
        if node in needed and node not in given:
            operands[node] = without_broadcasts(node, given)
            needed.update(operands[node])
    for node in reversed(operands):
        values[node] = rule(node, [values[x] for x in operands[node]])
    return [values[node] for node in outputs]
