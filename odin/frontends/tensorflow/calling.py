"""Call an imported graph with a user's arrays: check what goes in, and copy what comes out."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from odin.frontends.specs import Spec
from odin.frontends.tensorflow import halves
from odin.frontends.tensorflow.graph import DTYPES, Graph
from odin.frontends.tensorflow.interpreter import Runner, compile_graph
from odin.frontends.tensorflow.weights import Weight
from odin.graph.arrays import as_array


class ImportedGraph(NamedTuple):
    """A graph, with the public names of its inputs and outputs, in its order.

    `weights` has the `Const` nodes that were variables, by their names.
    """

    graph: Graph
    inputs: dict[str, Spec]
    outputs: list[str]
    weights: Mapping[str, Weight] = {}


def tensor_specs(graph: Graph, inputs: Mapping[str, Spec]) -> dict[str, Spec]:
    """The type of each tensor, by name. Raises for an input of an unknown dtype."""
    specs = {
        name: Spec(None, dtype or "unknown")
        for node in graph.nodes
        for name, dtype in zip(node.outputs, node.dtypes, strict=True)
    }
    specs.update(zip(graph.inputs, inputs.values(), strict=True))
    for name, spec in inputs.items():
        if spec.dtype not in DTYPES:
            raise ValueError(f"input {name!r} is {spec.dtype}; use one of {', '.join(DTYPES)}.")
    return specs


def compile_model(
    graph: Graph, inputs: Mapping[str, Spec], outputs: Collection[Spec]
) -> Callable[[Sequence[Any]], list[np.ndarray]]:
    """A function from the values of the inputs to those of the outputs, in order."""
    runner = compile_graph(graph, [spec.dtype for spec in inputs.values()])

    def run(values: Sequence[Any]) -> list[np.ndarray]:
        pairs = zip(inputs.items(), values, strict=True)
        arrays = [as_input(name, value, spec) for (name, spec), value in pairs]
        return run_on_arrays(runner, arrays, outputs)

    return run


def run_on_arrays(
    runner: Runner, arrays: list[np.ndarray], outputs: Iterable[Spec]
) -> list[np.ndarray]:
    """The results for inputs that `as_input` gave."""
    with np.errstate(all="ignore"):  # TensorFlow makes NaN and infinity without a word
        # A result may be a view of an input or of a weight, so the caller gets a copy.
        pairs = zip(runner(*arrays), outputs, strict=True)
        return [np.array(result, DTYPES.get(spec.dtype), order="C") for result, spec in pairs]


def as_input(name: str, value: Any, spec: Spec) -> np.ndarray:
    """`value` as the array that the graph takes for this input. Raises if it does not fit."""
    what = f"input {name!r}"
    if spec.dtype == "string":
        array = np.array(value, object)
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise TypeError(f"{what} must hold strings or bytes.")
        array.flat[:] = [item.encode() if isinstance(item, str) else item for item in array.flat]
    elif spec.dtype.startswith("complex") or spec.dtype not in DTYPES:
        array = np.asarray(value, DTYPES.get(spec.dtype))
    elif spec.dtype.startswith("uint") and np.asarray(value).dtype.kind == "f":
        raise TypeError(f"{what} must be {spec.dtype}, but it holds floats.")
    else:
        array = as_array(value, DTYPES[spec.dtype].name, what)
    if spec.dtype in halves.LARGEST:
        with np.errstate(all="ignore"):
            array = halves.rounded(array, spec.dtype)
    if spec.shape is not None and not _has_shape(array, spec.shape):
        raise ValueError(f"{what} has shape {array.shape}, but the model takes {spec.shape}.")
    return array


def _has_shape(array: np.ndarray, shape: Sequence[int | None]) -> bool:
    pairs = zip(shape, array.shape, strict=False)
    return len(shape) == array.ndim and all(want in (None, have) for want, have in pairs)
