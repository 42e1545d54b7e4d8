"""A graph from TensorFlow behind the interface that `Model` runs."""

import functools
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from odin.deploy.exported import ExportedProgram
from odin.deploy.interface import Cut, DescribedNode, ModelProgram, RunFunction, Streaming
from odin.frontends.specs import Spec
from odin.frontends.tensorflow.calling import as_input, compile_model, run_on_arrays, tensor_specs
from odin.frontends.tensorflow.graph import (
    Graph,
    Node,
    decode,
    encode,
    needed,
    with_bodies,
)
from odin.frontends.tensorflow.interpreter import compile_graph
from odin.frontends.tensorflow.translation import translate
from odin.frontends.tensorflow.weights import Weight, custom_gradients, guessed_weights
from odin.graph.primitives.elementwise import IDENTITY, LOST_GRADIENT
from odin.graph.serialize.validation import field


@dataclass(frozen=True, eq=False)
class ImportedTensor:
    """A tensor of an imported graph. It can be evaluated and fed, but not built upon."""

    program: "ImportedProgram"
    name: str
    spec: Spec

    def eval(self, feed: Mapping[Any, Any] | None = None) -> np.ndarray:
        """Compute this tensor. `feed` maps tensors, or their names, to arrays to use for them."""
        program, values, dtypes = self.program, {}, {}
        for key, value in (feed or {}).items():
            tensor = program.tensors.get(key) if isinstance(key, str) else key
            if not isinstance(tensor, ImportedTensor) or tensor.program is not program:
                raise ValueError(f"cannot feed {key!r}: it is not a tensor of this model.")
            values[tensor.name] = as_input(tensor.name, value, tensor.spec)
            dtypes[tensor.name] = tensor.spec.dtype
        nodes = needed(program.graph.nodes, [self.name], set(values), checks=False)
        read = {self.name}.union(*(node.inputs for node in nodes)) - set(values)
        inputs = zip(program.inputs, program.graph.inputs, strict=True)
        if missing := [name for name, tensor in inputs if tensor in read]:
            raise ValueError(f"{self.name!r} needs a value for {missing}: add them to the feed.")
        runner = compile_graph(Graph(list(values), nodes, [self.name]), list(dtypes.values()))
        return run_on_arrays(runner, list(values.values()), [self.spec])[0]

    def __repr__(self) -> str:
        return f"<imported tensor {self.name!r} {self.spec}>"


class ImportedProgram:
    """TensorFlow's graph, which files hold, and its translation, which runs if there is one.

    `inputs` and `outputs` give the graph's inputs and outputs, in order, their public names.
    `weights` has the constants that were variables, if those are known.
    """

    streaming: Streaming | None = None
    weights: Mapping[str, Weight] = {}  # for a released pickle, which has none

    def __init__(
        self,
        graph: Graph,
        inputs: dict[str, Spec],
        outputs: list[str],
        weights: Mapping[str, Weight],
    ) -> None:
        specs = tensor_specs(graph, inputs)
        self.graph, self.inputs, self.weights = graph, inputs, weights
        self.states: dict[str, str] = {}
        inner = {name: ImportedTensor(self, name, spec) for name, spec in specs.items()}
        results = {key: inner[name] for key, name in zip(outputs, graph.outputs, strict=True)}
        fed = {key: inner[name] for key, name in zip(inputs, graph.inputs, strict=True)}
        self.outputs = {key: tensor.spec for key, tensor in results.items()}
        self.tensors = inner | results | fed
        if not isinstance(self.translation, str):
            self.outputs = self.translation.outputs  # which have shapes

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "translation"}

    @functools.cached_property
    def translation(self) -> ExportedProgram | str:
        """The same model in ODIN's own graph, or else the ops in the way, in words."""
        weights = self.weights or guessed_weights(self.graph)
        try:
            inputs, outputs = translate(self.graph, self.inputs, weights)
        except NotImplementedError as error:
            return str(error)
        for place in custom_gradients(self.graph):  # so that `to_layer` of any copy knows
            outputs[0] = IDENTITY(outputs[0], kind=LOST_GRADIENT)
            outputs[0].name = place
        named_inputs = dict(zip(self.inputs, inputs, strict=True))
        return ExportedProgram(named_inputs, dict(zip(self.outputs, outputs, strict=True)), {})

    @classmethod
    def decode(cls, document: dict[str, Any], arrays: dict[str, np.ndarray]) -> "ImportedProgram":
        """Rebuild what `encode` gave, from an untrusted file."""
        graph = decode(document["tensorflow"], arrays)
        inputs = {}
        for name, entry in field(document, "inputs", dict, "the model").items():
            shape = field(entry, "shape", list[int | None] | None, f"input {name!r}")
            dtype = field(entry, "dtype", str, f"input {name!r}")
            inputs[name] = Spec(None if shape is None else tuple(shape), dtype)
        outputs = field(document, "outputs", list[str], "the model")
        distinct = len(set(outputs)) == len(outputs) == len(graph.outputs)
        if len(inputs) != len(graph.inputs) or not distinct:
            raise ValueError("the model's inputs and outputs do not match those of its graph")
        weights = {}
        for key, entry in field({"weights": {}} | document, "weights", dict, "the model").items():
            name = field(entry, "name", str, f"weight {key!r}")
            weights[key] = Weight(name, field(entry, "trainable", bool, f"weight {key!r}"))
        return cls(graph, inputs, outputs, weights)

    def encode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays: dict[str, np.ndarray] = {}
        document = {
            "inputs": {
                name: {"shape": None if shape is None else list(shape), "dtype": dtype}
                for name, (shape, dtype) in self.inputs.items()
            },
            "outputs": list(self.outputs),
            "tensorflow": encode(self.graph, arrays),
            "weights": {key: weight._asdict() for key, weight in self.weights.items()},
        }
        return document, arrays

    def compile(self, backend: str) -> tuple[RunFunction, RunFunction]:
        interpret = compile_model(self.graph, self.inputs, self.outputs.values())
        if isinstance(self.translation, str):
            if backend != "numpy":
                raise ValueError(
                    f"this model runs only with backend='numpy', not {backend!r}, since its "
                    f"{self.translation}"
                )
            return interpret, interpret

        def or_interpreted(function: RunFunction) -> RunFunction:
            def run(arrays: Sequence[Any]) -> Sequence[np.ndarray]:
                try:
                    return function(arrays)
                except (ValueError, IndexError):  # for these TensorFlow has a result, or an error
                    pass
                return interpret(arrays)

            return run

        for_calls, for_streams = self.translation.compile(backend)
        return or_interpreted(for_calls), or_interpreted(for_streams)

    def zero_states(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {}

    def cut(self) -> Cut:
        if not isinstance(self.translation, str):
            cut = self.translation.cut()
            if cut.streaming.problem:
                advice = "from_tensorflow takes no `time`: there, fix that axis in input_signature"
                return Cut(self, Streaming(problem=f"{cut.streaming.problem}. {advice}"), cut.time)
            return cut._replace(program=self) if cut.program is self.translation else cut
        loops = (n for n in with_bodies(self.graph.nodes) if n.op.endswith(("While", "RNNV3")))
        if (loop := next(loops, None)) is None:
            return Cut(self)
        problem = (
            f"the state of the loop {loop.name!r} would restart at each call, as the interpreter "
            "carries no states. Import it with its states as inputs and outputs, and pass them on "
            "from one call of the model to the next"
        )
        return Cut(self, Streaming(problem=problem))

    def lines(self) -> tuple[list[DescribedNode], list[str]]:
        nodes = self.graph.nodes
        return [
            DescribedNode(node.outputs, node.inputs, _text(node)) for node in nodes
        ], self.graph.outputs


def _text(node: Node) -> str:
    results = f"{', '.join(node.outputs)} = " if node.dtypes else ""
    inside = (_text(inner) for body in node.bodies for inner in body.nodes)
    head = f"{results}{node.op}({', '.join(node.inputs)})"
    return "\n".join([head, *(textwrap.indent(text, "  ") for text in inside)])


def translated(program: ModelProgram, refusal: Callable[[list[str]], Exception]) -> ExportedProgram:
    """`program` in ODIN's own graph. If it has none, this raises the `refusal` of the reasons."""
    found = program.translation if isinstance(program, ImportedProgram) else program
    if isinstance(found, str):
        raise refusal([found])
    assert isinstance(found, ExportedProgram)
    return found
