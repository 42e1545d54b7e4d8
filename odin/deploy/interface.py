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


class Program(Protocol):
    """A graph with named inputs and outputs. `states` maps an input to the output that feeds it."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    states: dict[str, str]
    tensors: dict[str, Any]

    def compile(self, backend: str) -> Run:
        """Return the function from the inputs, in order, to the outputs, in order."""

    def zero_states(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Zeros for each state that `given` lacks, sized to suit the inputs that it holds."""

    def stream_problem(self) -> str | None:
        """Why a stream of pieces would not give what the whole gives, and the remedy, if known."""

    def encode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The program's entries in a file's document, and its arrays."""

    def lines(self) -> tuple[list[Line], list[str]]:
        """The nodes in running order, and the names under which they define the outputs."""
