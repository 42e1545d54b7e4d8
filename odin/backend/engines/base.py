"""What an engine must do: translate a graph of primitives, and exchange arrays with the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np

from odin.backend.actions import Bind
from odin.graph import walk
from odin.graph.passes.rewrite import Rule
from odin.graph.passes.workarounds import rewrite_with_loops
from odin.graph.primitives.definition import Primitive
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import without_broadcasts
from odin.graph.primitives.scan import RESULT, SCAN, Loop
from odin.graph.sizes import Dim, Size
from odin.graph.tensor import Tensor

Runner: TypeAlias = Callable[..., Sequence[Any]]

_WORTH_A_CALL = 64  # nodes


@dataclass(frozen=True)
class Segment:
    """A pure part of a graph, from `inputs` (any nodes) to `outputs`.

    Its other leaves are `CONSTANT`, `SIZE` and `IOTA`. It holds no `CHECK`, `IDENTITY` or
    `STOP_GRADIENT`, its loops have no totals, its indices are in range and its sizes agree.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def nodes(self) -> list[Tensor]:
        """The nodes that it computes, each after its inputs."""
        given = set(self.inputs)
        return [node for node in walk.toposort(self.outputs, given) if node not in given]

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        """Every free size among the attributes of its nodes, loop bodies included.

        The sizes of what a loop stacks are there too, since a loop of no steps cannot see them.
        """
        found: list[Dim] = []
        for node in walk.with_bodies(self.nodes):
            found += walk.free_sizes(node)
            if node.op is SCAN:
                found += [size for x in node.attrs["loop"].outputs for size in x.dims]
        return tuple(dict.fromkeys(size for size in found if isinstance(size, Size)))

    def rewritten(self, rules: Sequence[Rule]) -> "Segment":
        """A copy to which none of `rules` applies. They cannot see what lies behind its inputs."""
        inputs = tuple(argument(x.dims, x.dtype) for x in self.inputs)
        known = dict(zip(self.inputs, inputs, strict=True))
        return Segment(inputs, tuple(rewrite_with_loops(self.outputs, rules, known)))

    def parts(self) -> list["Segment"]:
        """What free sizes bear on, and then the rest, such as an optimizer, if that is long."""
        free = [
            x
            for x in self.nodes
            if x.op is RESULT or walk.free_sizes(x) or any(None in y.shape for y in x.inputs)
        ]
        needed = walk.toposort(free, set(self.inputs))
        early = {x for x in needed if x.inputs and not x.op.view}.union(free) - set(self.inputs)
        last = tuple(x for x in self.outputs if x not in early)
        known = early.union(self.inputs)
        passed = tuple(x for x in walk.toposort(last, known) if x in known)
        first = tuple(dict.fromkeys(x for x in (*self.outputs, *passed) if x in early))
        read = set(needed)
        parts = [Segment(tuple(x for x in self.inputs if x in read), first), Segment(passed, last)]
        return parts if first and len(parts[1].nodes) >= _WORTH_A_CALL else [self]


class Engine(ABC):
    """A library that runs segments."""

    on_host = False
    """Whether its arrays are NumPy's and it has no compiler, so that kernels may serve any op."""

    compiles_each_shape = False
    """Whether each new set of sizes costs it a compilation."""

    @abstractmethod
    def compile(self, segment: Segment, device: str) -> Bind:
        """Translate `segment` for `device`: "cpu", or one of `gpus()`.

        The result is called once per shape signature, with the value of each size,
        and gives a function from the inputs to a list of the outputs. An input is an array of any
        engine, perhaps a read-only or strided NumPy array, and must not be changed. An output
        has exactly the dtype and shape of its node, and nothing changes it afterwards. Only a
        view or a loop's result may share an input's memory, and no input is read after the return.
        """

    def convolves(self, node: Tensor) -> bool:
        """Whether it has a rule for this convolution. If not, it gets slices and products."""
        return False

    def fetch(self, value: Any) -> np.ndarray:
        """An array of any engine on the host, once it is computed. It may share memory."""
        return np.asarray(value)

    def gpus(self) -> list[str]:
        """The GPUs that this engine can use, as "gpu:N"."""
        return []

    def upload(self, value: Any, device: str) -> Any:
        """An array of any engine as one of this engine on the GPU `device`."""
        raise NotImplementedError

    def shares(self, value: Any, device: str) -> bool:
        """Whether `value` is its own array on the GPU `device`, and DLPack can pass it."""
        return False

    def to_dlpack(self, value: Any) -> Any:
        """What `cupy.from_dlpack` takes, for an array that it `shares`."""
        return value

    def from_dlpack(self, array: Any) -> Any:
        """An input for a segment, from a finished array of CuPy's in C order."""
        raise NotImplementedError


def pick_device(device: str, devices: Callable[[str], Sequence[Any]]) -> Any:
    """A library's own form of "cpu" or "gpu:N", given its list of the `devices` of a kind."""
    kind, _, index = device.partition(":")
    return devices(kind)[int(index or 0)]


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


class Translator(ABC):
    """Builds a segment from the ops of a library, given the library's value for each free size."""

    rules: ClassVar[Mapping[Primitive, Callable[..., Any]]]
    """For each primitive, a function that is called like its `compute`."""

    def __init__(self, segment: Segment, sizes: Sequence[Any]) -> None:
        self.segment = segment
        self.sizes = dict(zip(segment.sizes, sizes, strict=True))

    def outputs(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of the segment."""
        given = dict(zip(self.segment.inputs, inputs, strict=True))
        return translate(self.segment.outputs, given, self.value)

    def value(self, node: Tensor, operands: list[Any]) -> Any:
        """The value of one node."""
        if node.op is RESULT:
            return operands[0][node.attrs["index"]]
        attrs = walk.map_sizes(node.attrs, self.sizes.__getitem__)
        if node.op is not SCAN:
            return self.rules[node.op](*operands, **attrs)
        return self.scan(attrs["loop"], attrs["length"], *attrs["loop"].named_inputs(operands))

    def step(self, loop: Loop, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The new states and the outputs of one step of `loop`."""
        given = dict(zip(loop.arguments, arguments, strict=True))
        results = loop.named_results(translate(loop.results, given, self.value))
        return results.finals, results.stacks

    def shape(self, node: Tensor) -> list[Any]:
        """The sizes of one of the outputs of a loop's step."""
        return [size if isinstance(size, int) else self.sizes[size] for size in node.dims]

    @abstractmethod
    def scan(
        self, loop: Loop, length: Any, states: list[Any], sequences: list[Any], fixed: list[Any]
    ) -> list[Any]:
        """The final states and the stacked outputs of `loop`, whose invariants are `fixed`."""
