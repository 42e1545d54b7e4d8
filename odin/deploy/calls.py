"""How a model and its streams call a program: by names, on rings, or pinned to their memory."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from odin.backend.small_calls import Feed, SingleKernelFunction
from odin.deploy import cutting
from odin.deploy.exported import ExportedProgram
from odin.deploy.interface import Cut, ModelProgram, RunFunction, Streaming
from odin.deploy.names import check_names
from odin.deploy.ring_buffers import COPIES, RingBuffers
from odin.graph.arrays import as_array
from odin.graph.streaming.rings import Past


class Compiled:
    """A program and its function, called by names."""

    def __init__(self, program: ModelProgram, function: RunFunction) -> None:
        self.program, self.function = program, function
        self.inputs, self.outputs = tuple(program.inputs), tuple(program.outputs)

    def run(self, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        if arrays.keys() != self.program.inputs.keys():
            arrays = with_zero_states(self.program, arrays)
        results = self.function([arrays[name] for name in self.inputs])
        return dict(zip(self.outputs, results))  # noqa: B905  (on the path of every call)


def with_zero_states(program: ModelProgram, arrays: dict[str, Any]) -> dict[str, Any]:
    """All the inputs of `program`. Only states may be missing from `arrays`."""
    required = (name for name in program.inputs if name not in program.states)
    check_names(arrays, program.inputs, "input", required)
    return program.zero_states(arrays) | arrays


class SharedByStreams(Compiled):
    """What the streams of the program `own` share. A call needs the inputs in `given`.

    Its `program` is that of the `cut`, but with a ring for each of `pasts`.
    """

    def __init__(
        self,
        own: ModelProgram,
        cut: Cut,
        compiled: Callable[[ModelProgram], RunFunction],
        has_rings: bool,
    ) -> None:
        program = cut.program
        self.pasts: dict[str, Past] = {}
        if has_rings and isinstance(program, ExportedProgram):
            program, self.pasts = cutting.ringed(own, cut, COPIES)
        super().__init__(program, compiled(program))
        self.own, self.cut, self.feeds = own, cut, tuple(program.states.items())
        self.given = cut.program.inputs.keys() - cut.program.states.keys()
        self.shown_pasts = {cut.program.states[name] for name in self.pasts} & own.outputs.keys()
        self.checks_length = cut.streaming != Streaming()

    def own_outputs(self, results: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Those of `results` that the model has, with None for any that feeds a ring."""
        return {y: None if y in self.shown_pasts else results[y] for y in self.own.outputs}

    @functools.cached_property
    def row_axes(self) -> dict[str, int | None]:
        return cutting.row_axes(self.own, self.cut)


class PinnedCall(NamedTuple):
    """A stream's call for one set of shapes, on memory of its own. It changes states in place."""

    inputs: dict[str, np.ndarray]
    start: Callable[[], bool]
    outputs: dict[str, Any]
    rings: RingBuffers | None  # if the outputs show them
    added: dict[str, np.ndarray]

    @classmethod
    def of(
        cls,
        chunks: SharedByStreams,
        arrays: Mapping[str, Any],
        carried: dict[str, np.ndarray],
        rings: RingBuffers | None,
    ) -> "PinnedCall | None":
        """The call for `arrays` like these, if they run as one kernel."""
        function, specs = getattr(chunks.function, "__self__", None), chunks.program.inputs
        if not isinstance(function, SingleKernelFunction):
            return None
        inputs = {name: np.empty(np.shape(x), specs[name].dtype) for name, x in arrays.items()}
        feeds = [
            Feed(chunks.inputs.index(name), chunks.outputs.index(output), name in chunks.pasts)
            for name, output in chunks.cut.program.states.items()
        ]
        found = function.pinned([(inputs | carried)[name] for name in chunks.inputs], feeds)
        if found is None:
            return None
        results = dict(zip(chunks.outputs, found[1], strict=True))
        shown = rings if chunks.shown_pasts else None
        return cls(inputs, found[0], chunks.own_outputs(results), shown, results)

    def run(self, arrays: Mapping[str, Any]) -> dict[str, Any] | None:
        """The outputs; or None, with nothing changed, if the call has to go the usual way."""
        inputs, start, outputs, rings, added = self
        if arrays.keys() != inputs.keys():
            return None
        for name, own in inputs.items():
            x = arrays[name]
            if type(x) is not np.ndarray or x.dtype is not own.dtype:
                x = as_array(x, own.dtype.name, f"input {name!r}")
            if x.shape != own.shape:
                return None
            own[...] = x
        if rings is not None:
            rings.make_room()
        if not start():
            return None
        results = {name: y if y is None else y.copy() for name, y in outputs.items()}
        return results if rings is None else rings.as_outputs(results, added)
