"""An ODIN graph behind the interface that `Model` runs."""

import functools
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from odin.backend.one_call import OneCallFunction
from odin.deploy.interface import Line, Run, Spec, Streaming
from odin.graph import serialize, sizes, walk
from odin.graph.arrays import as_array
from odin.graph.primitives.elementwise import WHERE
from odin.graph.primitives.leaves import PLACEHOLDER
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.serialize.validation import field
from odin.graph.tensor import Tensor

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class ExportedProgram:
    """Named input placeholders and output tensors. `states` maps input names to output names."""

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        states: Mapping[str, str],
        streaming: Streaming | None = None,
    ) -> None:
        self.streaming = streaming
        _check_interface(inputs, outputs)
        _check_states(inputs, outputs, states)
        self._inputs, self._outputs, self.states = dict(inputs), dict(outputs), dict(states)
        self.inputs = {name: Spec(x.shape, x.dtype) for name, x in inputs.items()}
        self.outputs = {name: Spec(x.shape, x.dtype) for name, x in outputs.items()}
        self._nodes = walk.toposort([*inputs.values(), *outputs.values()])
        inner = [(node.name, node) for node in self._nodes if node.name and node.op is not SCAN]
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
        program = cls(named[0], named[1], states, _decode_streaming(document))
        for name, x in named[0].items():
            x.name = name  # so that an error about an input uses the name that the caller knows
        return program

    def encode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        graph, arrays = serialize.encode([*self._inputs.values()], [*self._outputs.values()])
        names = {"inputs": list(self.inputs), "outputs": list(self.outputs), "states": self.states}
        extras = {} if self.streaming is None else {"stream": self.streaming._asdict()}
        return {**names, **extras, "graph": graph}, arrays

    def compile(self, backend: str) -> tuple[Run, Run]:
        function = OneCallFunction([*self._inputs.values()], [*self._outputs.values()], backend)
        return function.run, function.run_whole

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
        return {name: np.zeros(shape, self.inputs[name].dtype) for name, shape in missing}

    def _state_shapes(self, given: Shapes) -> Shapes:
        known, shapes = self.solve_sizes(given), []
        for name in sorted(self.states.keys() - dict(given).keys()):
            state = self._inputs[name]
            shape: list[Any] = [sizes.substitute(size, known) for size in state.dims]
            if not all(isinstance(size, int) for size in shape):
                raise ValueError(
                    f"state {name!r} has shape {state.shape}, and the other inputs do not settle "
                    f"its free axes. Give its first value, as in model.stream({name}=...)."
                )
            shapes.append((name, tuple(shape)))
        return tuple(shapes)

    def solve_sizes(self, given: Shapes) -> dict[sizes.Symbol, int]:
        """The sizes of the `given` inputs, and those that the graph requires to equal them."""
        equal: list[tuple[sizes.Dim, sizes.Dim]] = []
        for name, shape in given:
            x = self._inputs[name]
            if len(shape) != x.ndim:
                raise ValueError(f"input {name!r} must have shape {x.shape}, but got {shape}")
            equal += zip(x.dims, shape, strict=True)
        nodes = walk.with_bodies(self._nodes)
        equal += [(r.left, r.right) for node in nodes for r in node.requirements if r.exact]
        for name, output in self.states.items():
            equal += zip(self._inputs[name].dims, self._outputs[output].dims, strict=True)
        known: dict[sizes.Symbol, int] = {}
        sizes.solve(equal, known)
        return known

    def stream_problem(self) -> str | None:
        for scan in (node for node in self._nodes if node.op is SCAN):
            loop = scan.attrs["loop"]
            if self.states and not loop.sequences:
                continue  # it iterates within a call, and does not run along an input
            after = walk.dependents(self._nodes, [scan])
            fed = [
                self._inputs[name] for name, y in self.states.items() if self._outputs[y] in after
            ]
            carried = walk.dependents(self._nodes, fed)
            starts = dict(zip(loop.carries, scan.inputs, strict=False))
            states = _recurrent(loop)
            lost = [carry for carry in states if starts[carry] not in carried]
            if len(lost) < len(states):  # a masked RNN also holds its last output, by `where` alone
                lost = [carry for carry in lost if not _is_only_held(carry, loop)]
            if states and loop.reverse:
                return (
                    f"the loop {loop.name!r} runs backwards, so its state cannot be carried "
                    "forward in time. Call the model on the whole sequence."
                )
            if lost:
                return (
                    f"a state of the loop {loop.name!r} restarts at each call. Start the loop "
                    "from a placeholder, and export that and the final state with "
                    'states={"input name": "output name"}.'
                )
        return None

    def lines(self) -> tuple[list[Line], list[str]]:
        names = {node: name for name, node in reversed(self.tensors.items())}
        return _lines(self._nodes, names, "%"), [names[x] for x in self._outputs.values()]


def _decode_streaming(document: dict[str, Any]) -> Streaming | None:
    if "stream" not in document:
        return None
    data, place = field(document, "stream", dict, "the model"), "the model's stream"
    stride, least = (field(data, key, int, place) for key in ("stride", "least"))
    if stride < 1:
        raise ValueError(f"{place} has a stride of {stride}")
    return Streaming(stride, least, field(data, "problem", str | None, place))


def _recurrent(loop: Loop) -> list[Tensor]:
    """The carries that steps read. The others only keep the last value of an output."""
    read = set(walk.toposort(loop.outputs + loop.totals))
    return [carry for carry in loop.carries if carry in read]


def _is_only_held(carry: Tensor, loop: Loop) -> bool:
    return all(x is carry or x.op is WHERE for x in walk.dependents(walk.body(loop), [carry]))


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
        sizes_agree = old.ndim == new.ndim and all(
            None in pair or pair[0] == pair[1] for pair in zip(old.shape, new.shape, strict=True)
        )
        if old.dtype != new.dtype or not sizes_agree:
            raise ValueError(
                f"state {name!r} is {old.dtype} {old.shape}, but the output {output!r} that feeds "
                f"it is {new.dtype} {new.shape}. For a loop, export the state from `.final`"
            )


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


def _lines(nodes: list[Tensor], named: Mapping[Tensor, str], mark: str) -> list[Line]:
    names = {node: named.get(node) or node.name or f"{mark}{n}" for n, node in enumerate(nodes)}
    lines = []
    for node, name in names.items():
        reads = [names[x] for x in node.inputs]
        text = f"{name} = {node.op.name}({', '.join(reads)})"
        if node.op is SCAN:
            loop = node.attrs["loop"]
            inside = "\n".join(line.text for line in _lines(walk.body(loop), {}, mark + "%"))
            text += f"  {loop.name}\n{textwrap.indent(inside, '  ')}"
        else:
            text += f"  {Spec(node.shape, node.dtype)} {' '.join(map(str, node.roles))}".rstrip()
        lines.append(Line([name], reads, text))
    return lines
