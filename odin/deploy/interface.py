"""What a `Model` needs from the graph that it runs, whether exported or imported."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

Run = Callable[[Sequence[Any]], Sequence[np.ndarray]]


class Spec(NamedTuple):
    """The type of an input or output. None stands for a free axis, or for a shape not known."""

    shape: tuple[int | None, ...] | None
    dtype: str

    def __str__(self) -> str:
        return self.dtype if self.shape is None else f"{self.dtype} {self.shape}"


class Line(NamedTuple):
    """One node in a description: the names that it defines and reads, and its text."""

    defines: list[str]
    reads: list[str]
    text: str


class Streaming(NamedTuple):
    """What `export_layer` found: the lengths that a chunk of `x` may have, or why none will do."""

    stride: int = 1
    least: int = 0
    problem: str | None = None

    def check_chunk(self, shape: Sequence[int]) -> None:
        """Raise unless a stream can take an `x` of `shape`."""
        if len(shape) > 1 and (shape[1] % self.stride or shape[1] < self.least):
            fitting = -(-max(shape[1], self.least) // self.stride) * self.stride
            needs = [f"a multiple of {self.stride}, for its strides"] * (self.stride > 1)
            needs += [f"at least {self.least}"] * (shape[1] < self.least)
            raise ValueError(
                f"x has {shape[1]} steps, but a chunk of this model needs {', and '.join(needs)}. "
                f"Collect {fitting} steps before the call."
            )


class Program(Protocol):
    """A graph with named inputs and outputs. `states` maps an input to the output that feeds it."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    states: dict[str, str]
    tensors: dict[str, Any]
    streaming: Streaming | None

    def compile(self, backend: str) -> tuple[Run, Run]:
        """Functions from the inputs to the outputs, in order: for any call, and for streams."""

    def zero_states(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Zeros for each state that `given` lacks, sized to suit the inputs that it holds."""

    def stream_problem(self) -> str | None:
        """Why a stream of pieces would not give what the whole gives, and the remedy, if known."""

    def encode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The program's entries in a file's document, and its arrays."""

    def lines(self) -> tuple[list[Line], list[str]]:
        """The nodes in running order, and the names under which they define the outputs."""
