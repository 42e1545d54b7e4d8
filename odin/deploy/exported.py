"""An ODIN graph behind the interface that `Model` runs."""

import functools
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from odin.backend.small_calls import SingleKernelFunction
from odin.deploy.interface import Cut, DescribedNode, RunFunction, Streaming
from odin.deploy.names import check_names
from odin.frontends.specs import Spec
from odin.graph import serialize, sizes, walk
from odin.graph.arrays import as_array
from odin.graph.ops.creation import constant, placeholder
from odin.graph.passes.normal_form import only_primitives
from odin.graph.primitives.deferred import COMPOSITE
from odin.graph.primitives.leaves import PLACEHOLDER
from odin.graph.primitives.movement import BROADCAST
from odin.graph.primitives.scan import SCAN, SEVERAL
from odin.graph.serialize.validation import field
from odin.graph.streaming.axes import Linked, equations, hides_time, named_axes, time_candidates
from odin.graph.streaming.delaying import Delay
from odin.graph.streaming.stream import stream_graph
from odin.graph.streaming.timing import UnstreamableError
from odin.graph.streaming.user_states import totals
from odin.graph.substitution import substitute
from odin.graph.tensor import Tensor

Shapes = Mapping[str, tuple[int | None, ...]]
_FIXED_TIME = (
    "a causal convolution runs along an axis of a fixed size, so no state can carry its past. "
    "Export the model with None for the size of time, or with time={} if each call stands alone"
)


class ExportedProgram:
    """Named input placeholders and output tensors. `states` maps input names to output names.

    With `streaming`, the graph is that of a chunk already. `time` is as in `export`.
    """

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        states: Mapping[str, str],
        streaming: Streaming | None = None,
        time: Mapping[str, int] | None = None,
    ) -> None:
        self.streaming = streaming
        _check_interface(inputs, outputs)
        _check_states(inputs, outputs, states)
        self.time = None if time is None else _checked_time(time, inputs, states)
        self._inputs, self._outputs, self.states = dict(inputs), dict(outputs), dict(states)
        self.inputs = {name: Spec(x.shape, x.dtype) for name, x in inputs.items()}
        self.outputs = {name: Spec(x.shape, x.dtype) for name, x in outputs.items()}
        self._nodes = walk.toposort([*inputs.values(), *outputs.values()])
        inner = [(node.name, node) for node in self._nodes if node.name and node.dtype != SEVERAL]
        self.tensors = _by_distinct_names([*inputs.items(), *outputs.items(), *inner])
        self._cached_state_shapes = functools.lru_cache(self._state_shapes)

    @classmethod
    def decode(cls, document: dict[str, Any], arrays: dict[str, np.ndarray]) -> "ExportedProgram":
        """Rebuild what `encode` gave, from an untrusted file."""
        graph = serialize.decode(field(document, "graph", dict, "the model"), arrays)
        named = []
        for key, tensors in zip(("inputs", "outputs"), graph, strict=True):
            names = field(document, key, list[str], "the model")
            if not len(set(names)) == len(names) == len(tensors):
                raise ValueError(f"the model needs a distinct name for each of its {key}")
            named.append(dict(zip(names, tensors, strict=True)))
        states = field(document, "states", dict[str, str], "the model")
        time = field(document, "time", dict[str, int], "the model") if "time" in document else None
        program = cls(named[0], named[1], states, _decode_streaming(document), time)
        for name, x in named[0].items():
            x.name = name  # so that an error about an input uses the name that the caller knows
        return program

    def encode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        graph, arrays = serialize.encode([*self._inputs.values()], [*self._outputs.values()])
        names = {"inputs": list(self.inputs), "outputs": list(self.outputs), "states": self.states}
        extras: dict[str, Any] = {} if self.time is None else {"time": self.time}
        if self.streaming is not None:
            extras["stream"] = self.streaming._asdict()
        return {**names, **extras, "graph": graph}, arrays

    def compile(self, backend: str) -> tuple[RunFunction, RunFunction]:
        function = SingleKernelFunction(
            [*self._inputs.values()], [*self._outputs.values()], backend
        )
        return function.run, function.run_as_one_kernel

    @property
    def graph(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The inputs and the outputs, by name."""
        return self._inputs, self._outputs

    def zero_states(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        shapes = tuple(
            (name, as_array(value, self.inputs[name].dtype, f"input {name!r}").shape)
            for name, value in given.items()
        )
        missing = self._cached_state_shapes(shapes)
        return {name: np.zeros(shape, self.inputs[name].dtype) for name, shape in missing.items()}

    def _state_shapes(self, given: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, Any]:
        shapes = self.input_shapes(dict(given))
        missing = {name: shapes[name] for name in sorted(self.states.keys() - dict(given).keys())}
        for name, shape in missing.items():
            if None in shape:
                raise ValueError(
                    f"state {name!r} has shape {shape}, and the other inputs do not settle its "
                    f"free axes. Give its first value, as in model.stream({name}=...)."
                )
        return missing

    def input_shapes(self, given: Shapes) -> Shapes:
        """The shape of each input, as far as it follows from those that are `given`."""
        equal: list[tuple[sizes.Dim, sizes.Dim]] = []
        for name, shape in given.items():
            x = self._inputs[name]
            if len(shape) != x.ndim:
                raise ValueError(f"input {name!r} must have shape {x.shape}, but got {shape}")
            equal += [(size, n) for size, n in zip(x.dims, shape, strict=True) if n is not None]
        equal += equations(self._nodes)
        for name, output in self.states.items():
            equal += zip(self._inputs[name].dims, self._outputs[output].dims, strict=True)
        known: dict[Any, int] = {}
        sizes.solve(equal, known)
        sizes.solve([*equal, *((size, 1) for size in self._spread_state_axes)], known)

        def solved(x: Tensor) -> tuple[int | None, ...]:
            dims = (sizes.substitute(size, known) for size in x.dims)
            return tuple(size if isinstance(size, int) else None for size in dims)

        return {name: given.get(name) or solved(x) for name, x in self._inputs.items()}

    @functools.cached_property
    def _spread_state_axes(self) -> list[sizes.Dim]:
        """The free axes of states over which an input's axis of size 1 is broadcast.

        Any size would do there. A batch of one row means a state of one row.
        """
        states = [self._inputs[name] for name in self.states]
        free = {size for x in states for size in x.dims if not isinstance(size, int)}
        fed = walk.dependents(self._nodes, set(self._inputs.values()).difference(states))
        spreads = (x for x in self._nodes if x.op is BROADCAST and x in fed)
        pairs = (
            pair
            for x in spreads
            for pair in zip(x.inputs[0].dims[::-1], x.dims[::-1], strict=False)
        )
        return [size for source, size in pairs if source == 1 and size in free]

    def graph_for(self, shapes: Shapes) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """A copy of the `graph`, whose inputs have these `shapes`."""
        new = {name: placeholder(shapes[name], x.dtype, name) for name, x in self._inputs.items()}
        replacements = {x: new[name] for name, x in self._inputs.items()}
        outputs = substitute([*self._outputs.values()], replacements)
        return new, dict(zip(self.outputs, outputs, strict=True))

    def changed(
        self,
        constants: Mapping[str, Any],
        states: Mapping[str, str],
        time: Mapping[str, int] | None,
    ) -> "ExportedProgram":
        """A copy that has `constants` in place of some inputs, more `states`, and that `time`."""
        check_names(constants, [name for name in self.inputs if name not in self.states], "input")
        if time is not None and self.streaming is not None:
            raise ValueError("this model is from export_layer, so its time is axis 1 already")
        values = {}
        for name, value in constants.items():
            x = self._inputs[name]
            array = as_array(value, x.dtype, f"the constant {name!r}")
            array = array if array.ndim else array.reshape((1,) * x.ndim)
            if not _may_be_equal(array.shape, x.shape):
                raise ValueError(
                    f"the constant {name!r} must have shape {x.shape}, got {np.shape(value)}"
                )
            values[x] = constant(array, x.dtype)
        inputs = {name: x for name, x in self._inputs.items() if name not in constants}
        outputs = dict(
            zip(self.outputs, substitute([*self._outputs.values()], values), strict=True)
        )
        time = self.time if time is None else time
        return ExportedProgram(inputs, outputs, {**self.states, **states}, self.streaming, time)

    def cut(self) -> Cut:
        if self.streaming is not None:  # `export_layer` has cut it
            x = self._inputs.get("x")
            return Cut(self, self.streaming, (("x", 1),) if x is not None and x.ndim > 1 else ())
        states = {self._inputs[x]: self._outputs[y] for x, y in self.states.items()}
        if self.time is not None:
            axes = {self._inputs[name]: axis for name, axis in self.time.items()}
            return self._cut_along(named_axes(axes, self._nodes))
        nodes = walk.toposort(only_primitives([*self._inputs.values(), *self._outputs.values()]))
        inputs = self._inputs.values()
        candidates, is_certain = time_candidates(inputs, states, totals(states), nodes)
        if not candidates and hides_time(states, nodes):
            given = ((name, x) for name, x in self._inputs.items() if name not in self.states)
            likely = tuple((name, 1) for name, x in given if x.ndim > 2)
            return Cut(self, Streaming(problem=_FIXED_TIME), likely[:1])
        cuts = [self._cut_along(time) for time in candidates or [{}]]
        if not is_certain and states and any(cut.streaming.problem for cut in cuts):
            return self._cut_along({})  # the states show that each call is a frame
        if len(cuts) == 1:
            return cuts[0]
        if all(cut.program is self and cut.streaming == Streaming() for cut in cuts):
            return Cut(self)
        choices = tuple(cut.time[0] for cut in cuts)
        problem = (
            "its graph leaves open which axis is time. Export it with "
            + " or ".join(f"time={{{name!r}: {axis}}}" for name, axis in choices)
            + ", or with time={} if each call is one frame"
        )
        return Cut(self, Streaming(problem=problem), choices)

    def _cut_along(self, time: Linked) -> Cut:
        names = {x: name for name, x in self._inputs.items()}
        axes = tuple((names[symbol.source], symbol.axis or 0) for symbol in time)[:1]
        try:
            chunk, _ = self.chunk_program(time)
        except UnstreamableError as error:
            problem = error.problem
            if axes:
                problem += ". If each call is one frame, export it with time={}"
            return Cut(self, Streaming(problem=problem), axes)
        assert chunk.streaming is not None
        return Cut(self if chunk.states == self.states else chunk, chunk.streaming, axes)

    def chunk_program(
        self, time: Linked, label: Callable[[Tensor], str] | None = None, delays: bool = False
    ) -> tuple["ExportedProgram", Delay]:
        """The program for one chunk along `time`, or else it raises `UnstreamableError`.

        Each state that it adds is named after the `label` of its node, and fed by `next_NAME`.
        If it `delays` its outputs, it has one more input, which tells that the sequence has ended.
        """
        inputs, states = dict(self._inputs), dict(self.states)
        positions = {inputs[x]: list(self.outputs).index(y) for x, y in states.items()}
        names, ended = _StateNames(label or _label, [*self.inputs, *self.outputs]), None
        if delays:
            ended = inputs[names.numbered("ended")] = placeholder((), "bool")
        graph = stream_graph([*self._outputs.values()], time, positions, names, ended)
        outputs = dict(zip(self.outputs, graph.outputs, strict=True))
        for state, new in graph.states.items():
            name = str(state.name)
            inputs[name] = state
            states[name] = f"next_{name}"
            outputs[states[name]] = new
        streaming = Streaming(graph.stride, graph.least)
        return ExportedProgram(inputs, outputs, states, streaming), graph.delay

    def lines(self) -> tuple[list[DescribedNode], list[str]]:
        names = {node: name for name, node in reversed(self.tensors.items())}
        return _lines(self._nodes, names, "%"), [names[x] for x in self._outputs.values()]


class _StateNames:
    """Names for a stream's states: `steps`, and a count after `label(node)`, as in `lstm_0`."""

    def __init__(self, label: Callable[[Tensor], str], taken: Iterable[str]) -> None:
        self.label, self.taken = label, set(taken)
        self.counts: Counter[str] = Counter()

    def __call__(self, node: Tensor | None) -> str:
        if node is None:
            return self.numbered("steps", "steps")
        return self.numbered(re.sub(r"\W", "_", self.label(node)))

    def numbered(self, label: str, name: str | None = None) -> str:
        """`name` if it is free, or else `label` with a count."""
        while name is None or not self.taken.isdisjoint([name, f"next_{name}"]):
            name = f"{label}_{self.counts[label]}"
            self.counts[label] += 1
        self.taken.add(name)
        return name


def _label(node: Tensor) -> str:
    return str(node.attrs["loop"].name if node.op is SCAN else node.op.name)


def _checked_time(
    time: Any, inputs: Mapping[str, Tensor], states: Mapping[str, str]
) -> dict[str, int]:
    if not isinstance(time, Mapping) or not all(
        isinstance(axis, int | np.integer) for axis in time.values()
    ):
        raise TypeError(f'time must map names of inputs to axes, as in {{"x": 1}}, not {time!r}')
    for name, axis in time.items():
        if name not in inputs or name in states:
            valid = [key for key in inputs if key not in states]
            raise ValueError(f"time names {name!r}, but must name some of the inputs {valid}")
        shape = inputs[name].shape
        if not -len(shape) <= axis < len(shape) or shape[axis] is not None:
            raise ValueError(
                f"time names axis {axis} of {name!r}, whose shape is {shape}, but time must be a "
                "free axis. Give the placeholder None there"
            )
    return {name: int(axis) % inputs[name].ndim for name, axis in time.items()}


def _decode_streaming(document: dict[str, Any]) -> Streaming | None:
    if "stream" not in document:
        return None
    data, place = field(document, "stream", dict, "the model"), "the model's stream"
    stride, least = (field(data, key, int, place) for key in ("stride", "least"))
    if stride < 1:
        raise ValueError(f"{place} has a stride of {stride}")
    return Streaming(stride, least, field(data, "problem", str | None, place))


def _check_interface(inputs: Any, outputs: Any) -> None:
    for what, tensors in (("inputs", inputs), ("outputs", outputs)):
        if not isinstance(tensors, Mapping):
            given = type(tensors).__name__
            raise TypeError(f"{what} must be a dict from names to tensors, not a {given}")
        for name, x in tensors.items():
            if not isinstance(name, str) or not isinstance(x, Tensor):
                given = f"{name!r} to a {type(x).__name__}"
                raise TypeError(f"{what} must map strings to tensors, but maps {given}")
    if not outputs:
        raise ValueError("a model needs at least one output")
    counts = Counter(inputs.values())
    for name, x in inputs.items():
        if x.op is not PLACEHOLDER:
            raise ValueError(f"input {name!r} is {x!r}, but must be a K.placeholder")
        if counts[x] > 1:
            raise ValueError(f"input {name!r} is {x!r}, which is also given under another name")
    if missing := [x for x in walk.placeholders(outputs.values()) if x not in counts]:
        raise ValueError(
            f"the outputs need {', '.join(map(repr, missing))}: add each to the inputs"
        )


def _check_states(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], states: Any) -> None:
    if not isinstance(states, Mapping) or not all(isinstance(v, str) for v in states.values()):
        raise TypeError(f"states must map names of inputs to names of outputs, not {states!r}")
    for name, output in states.items():
        if name not in inputs or output not in outputs:
            raise ValueError(
                f"states maps {name!r} to {output!r}, but must map one of the inputs "
                f"{list(inputs)} to one of the outputs {list(outputs)}"
            )
        old, new = inputs[name], outputs[output]
        if old.dtype != new.dtype or not _may_be_equal(old.shape, new.shape):
            raise ValueError(
                f"state {name!r} is {old.dtype} {old.shape}, but the output {output!r} that feeds "
                f"it is {new.dtype} {new.shape}. For a loop, export the state from `.final`"
            )


def _may_be_equal(a: tuple[int | None, ...], b: tuple[int | None, ...]) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(None in (m, n) or m == n for m, n in pairs)


def _by_distinct_names(pairs: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Further tensors of one name become ``name:1``, ``name:2`` and so on."""
    result: dict[str, Tensor] = {}
    repeats: Counter[str] = Counter()
    for name, tensor in dict.fromkeys(pairs):
        key = name
        while key in result:
            repeats[name] += 1
            key = f"{name}:{repeats[name]}"
        result[key] = tensor
    return result


def _lines(nodes: list[Tensor], named: Mapping[Tensor, str], mark: str) -> list[DescribedNode]:
    names = {node: named.get(node) or node.name or f"{mark}{n}" for n, node in enumerate(nodes)}
    lines = []
    for node, name in names.items():
        reads = [names[x] for x in node.inputs]
        text = f"{name} = {node.op.name}({', '.join(reads)})"
        if node.op in (SCAN, COMPOSITE):
            loop = node.attrs["loop"]
            inside = "\n".join(line.text for line in _lines(walk.body(loop), {}, mark + "%"))
            text += f"  {loop.name}\n{textwrap.indent(inside, '  ')}"
        else:
            text += f"  {Spec(node.shape, node.dtype)} {' '.join(map(str, node.roles))}".rstrip()
        lines.append(DescribedNode([name], reads, text))
    return lines
