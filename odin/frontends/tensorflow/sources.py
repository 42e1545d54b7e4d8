"""Reads each form that a TensorFlow model takes into one imported graph."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from odin.frontends.specs import Spec
from odin.frontends.tensorflow import probe
from odin.frontends.tensorflow.calling import ImportedGraph
from odin.frontends.tensorflow.convert import convert, op_def
from odin.frontends.tensorflow.graph import Graph
from odin.frontends.tensorflow.interpreter import compile_graph
from odin.frontends.tensorflow.weights import Weight

_SOURCES = (
    "a tf.function, a Keras model or its .keras file, a SavedModel folder, or a frozen GraphDef "
    "or its file"
)


def import_graph(source: Any, signature: Any) -> ImportedGraph:
    """Import `source`; `signature` is None, or ``tf.TensorSpec`` objects for its arguments."""
    if isinstance(signature, tf.TensorSpec | dict):
        signature = [signature]
    specs = None if signature is None else tf.nest.flatten(signature)
    if specs is not None and not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        raise TypeError(f"input_signature must hold only tf.TensorSpec objects, not {signature!r}.")
    if isinstance(source, str | os.PathLike):
        source = _load(Path(source).expanduser())
    if isinstance(source, tf.Graph):
        source = source.as_graph_def()
    if isinstance(source, tf.compat.v1.GraphDef):
        return _from_graph_def(source, specs)
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return _from_concrete(source, specs)
    if hasattr(source, "signatures"):
        return _from_concrete(*_from_saved_model(source, signature), source)
    if not callable(source):
        raise TypeError(f"from_tensorflow takes {_SOURCES}, not {type(source).__name__}.")
    if isinstance(source, tf.keras.Layer):
        return _from_keras(source, signature)
    return _from_concrete(_trace(source, signature), specs)  # an earlier, wider trace may be reused


def _load(path: Path) -> Any:
    if path.is_dir():
        if not tf.saved_model.contains_saved_model(path):
            raise ValueError(f"{path} is not a SavedModel: it has no saved_model.pb.")
        return tf.saved_model.load(str(path))
    if path.suffix == ".keras" and path.exists():
        try:
            return tf.keras.models.load_model(path, compile=False, safe_mode=True)
        except Exception as error:  # it depends on the damage, and on the model's own layers
            raise ValueError(
                f"Keras cannot open {path}, and it is not a GraphDef. If it has your own layers or "
                f"lambdas, pass what keras.saving.load_model gives in its place. {error}"
            ) from error
    try:
        return tf.compat.v1.GraphDef.FromString(path.read_bytes())
    except DecodeError:
        raise ValueError(f"{path} is not a GraphDef. from_tensorflow takes {_SOURCES}.") from None


def _from_saved_model(loaded: Any, signature: Any) -> tuple[Any, list[Any] | None]:
    functions = loaded.signatures
    if "serving_default" in functions or len(functions) == 1:
        name = "serving_default" if "serving_default" in functions else next(iter(functions))
        return functions[name], None if signature is None else tf.nest.flatten(signature)
    if not functions and callable(loaded):
        return _trace(loaded, signature), None
    raise ValueError(
        f"the SavedModel has the signatures {sorted(functions)} and no 'serving_default'. Choose "
        "one: from_tensorflow(loaded.signatures[name]), with loaded = tf.saved_model.load(path)."
    )


def _trace(source: Any, signature: Any) -> Any:
    if not hasattr(source, "get_concrete_function"):
        source = tf.function(source)
    if signature is not None:
        return source.get_concrete_function(*signature)
    try:
        return source.get_concrete_function()
    except TypeError as error:
        if source.input_signature is not None:
            raise
        raise ValueError(
            "the function's input shapes are not known. Pass them, with None for a free axis: "
            'input_signature=[tf.TensorSpec([None, 8], name="x")].'
        ) from error


def _from_keras(model: Any, signature: Any) -> ImportedGraph:
    call, signature = _keras_function(model, signature)
    with _without_cudnn(model):
        imported = _from_concrete(_trace(call, signature), None, model)
        probe.compare(imported, call, signature)
    return imported


@contextlib.contextmanager
def _without_cudnn(model: Any) -> Iterator[None]:
    """Keras's own loop takes any mask, and gives the same import with a GPU and without."""
    choices = [(x, x.use_cudnn) for x in model._flatten_layers() if hasattr(x, "use_cudnn")]
    try:
        for layer, _ in choices:
            layer.use_cudnn = False
        yield
    finally:
        for layer, choice in choices:
            layer.use_cudnn = choice


def _keras_function(model: Any, signature: Any) -> tuple[Any, Any]:
    if tf.keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"Keras runs on {tf.keras.backend.backend()}; set KERAS_BACKEND=tensorflow to import."
        )
    inputs = getattr(model, "input", None) if isinstance(model, tf.keras.Model) else None
    if inputs is None and len(getattr(model, "inputs", ())) == 1:  # a Sequential
        inputs = model.inputs[0]
    if signature is None:
        if inputs is None:
            raise ValueError(
                f"the Keras model {model.name!r} has no keras.Input, so pass its input shapes: "
                'input_signature=[tf.TensorSpec([None, 8], name="x")].'
            )
        signature = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in tf.nest.flatten(inputs)]

    def call(*args: Any) -> Any:
        if inputs is not None and not any(map(tf.nest.is_nested, args)):
            args = (tf.nest.pack_sequence_as(inputs, list(args)),)
        return model(*args, training=False)

    if isinstance(inputs, dict) and {getattr(s, "name", None) for s in signature} == set(inputs):
        signature = [{spec.name: spec for spec in signature}]
    return call, signature


def _from_concrete(function: Any, specs: list[Any] | None, owner: Any = None) -> ImportedGraph:
    """Freezing a Keras layer leaves TensorFlow's variables trainable: only their `owner` knows."""
    count = len(function.inputs) - len(function.captured_inputs)
    placeholders = function.inputs[:count]
    named = tf.nest.flatten(function.structured_input_signature)
    names = [spec.name for spec in named if isinstance(spec, tf.TensorSpec)]
    if len(set(names) - {None}) != count:  # the members of one argument share its name
        names = [tensor.op.name for tensor in placeholders]
    inputs = [tf.TensorSpec(t.shape, t.dtype, n) for t, n in zip(placeholders, names, strict=True)]
    variables = {id(variable.handle): variable for variable in function.variables}
    frozen = {id(variable.handle) for variable in getattr(owner, "non_trainable_variables", ())}
    constants, weights = {}, {}
    for tensor, captured in zip(function.inputs[count:], function.captured_inputs, strict=True):
        variable = variables.get(id(captured))
        constants[tensor.op.name] = _value(captured if variable is None else variable)
        if variable is not None:
            is_trained = variable.trainable and id(captured) not in frozen
            weights[tensor.op.name] = Weight(variable.name.removesuffix(":0"), is_trained)
    for node in function.graph.get_operations():
        if node.type in ("Variable", "VariableV2"):
            constants[node.name] = _value(_read_reference_variable(node))
            weights[node.name] = Weight(node.name, True)
    graph = convert(
        function.graph.as_graph_def(),
        [tensor.op.name for tensor in placeholders],
        [tensor.name for tensor in function.outputs],
        constants,
    )
    imported = _program(graph, inputs, _output_names(function.structured_outputs), specs)
    return imported._replace(weights=weights)


def _read_reference_variable(node: Any) -> Any:
    """A variable of TensorFlow 1 is not captured: loading keeps its value under a shared name."""
    attrs = {key: node.get_attr(key) for key in ("shape", "dtype", "container", "shared_name")}
    return tf.compat.v1.wrap_function(lambda: tf.identity(tf.raw_ops.VariableV2(**attrs)), [])()


def _value(captured: Any) -> np.ndarray | None:
    if captured.dtype in (tf.resource, tf.variant):
        return None  # a lookup table, say
    return np.array(captured.numpy(), captured.dtype.as_numpy_dtype)


def _output_names(outputs: Any, prefix: str = "") -> list[str]:
    """Names in `tf.nest` order: keys for a dict, else ``output_0``, ``output_1`` and so on."""
    if isinstance(outputs, dict):
        items = sorted(outputs.items())
    elif tf.nest.is_nested(outputs):
        keys = [str(i) if prefix else f"output_{i}" for i in range(len(outputs))]
        items = list(zip(getattr(outputs, "_fields", keys), outputs, strict=True))
    else:
        return [] if outputs is None else [prefix or "output_0"]
    return [n for k, v in items for n in _output_names(v, f"{prefix}_{k}" if prefix else str(k))]


def _from_graph_def(graph_def: Any, specs: list[Any] | None) -> ImportedGraph:
    """The inputs are the placeholders, and the outputs are the nodes that nothing uses."""
    inputs = [
        tf.TensorSpec(
            tf.TensorShape(node.attr["shape"].shape) if "shape" in node.attr else None,
            node.attr["dtype"].type,
            node.name,
        )
        for node in graph_def.node
        if node.op == "Placeholder"
    ]
    used = {name.partition(":")[0] for node in graph_def.node for name in node.input}
    outputs = [
        node.name
        for node in graph_def.node
        if node.name not in used
        and node.op not in ("Placeholder", "Const")
        and getattr(op_def(node.op), "output_arg", True)
    ]
    graph = convert(graph_def, [spec.name for spec in inputs], outputs, {})
    # Freezing leaves these behind, in place of control edges.
    inputs = [spec for spec in inputs if not spec.name.startswith("unused_control_flow_input")]
    graph.inputs = [spec.name for spec in inputs]
    for node in graph.nodes:
        if node.name in outputs:
            outputs += node.outputs[1:]
            graph.outputs += node.outputs[1:]
    return _program(graph, inputs, outputs, specs)


def _program(
    graph: Graph, inputs: list[Any], outputs: list[str], specs: list[Any] | None
) -> ImportedGraph:
    # Unsupported ops are the most useful thing to report.
    compile_graph(graph, [spec.dtype.name for spec in inputs])
    if not outputs or len(set(outputs)) != len(graph.outputs):
        raise ValueError(
            f"the model's outputs {outputs} must be one or more dense tensors with distinct names."
        )
    if specs is not None:
        inputs = _narrowed(inputs, specs)
    if len({spec.name for spec in inputs}) != len(inputs):
        raise ValueError(f"the inputs need distinct names, not {[spec.name for spec in inputs]}.")
    described = {
        spec.name: Spec(None if spec.shape.rank is None else tuple(spec.shape), spec.dtype.name)
        for spec in inputs
    }
    return ImportedGraph(graph, described, outputs)


def _narrowed(inputs: list[Any], specs: list[Any]) -> list[Any]:
    """Apply `specs`, by name or else in order, to a graph that is already traced."""
    by_name = {spec.name: spec for spec in specs}
    if by_name.keys() == {spec.name for spec in inputs}:
        specs = [by_name[spec.name] for spec in inputs]
    if len(specs) != len(inputs) or not all(map(tf.TensorSpec.is_compatible_with, specs, inputs)):
        raise ValueError(f"input_signature is {specs}, but the model was traced for {inputs}.")
    return [
        tf.TensorSpec(old.shape.merge_with(new.shape), old.dtype, new.name or old.name)
        for old, new in zip(inputs, specs, strict=True)
    ]
