"""An ONNX model as placeholders and outputs, by name."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from odin.frontends.core.folding import folding, with_size_checks
from odin.frontends.core.report import Report
from odin.frontends.core.weights import constant
from odin.frontends.onnx import files
from odin.frontends.onnx.translation import MISSING, Translation
from odin.graph.arrays import as_array
from odin.graph.dtypes import DTYPES
from odin.graph.ops.creation import placeholder
from odin.graph.tensor import Tensor
from odin.utils.tensorfile import FormatError

Shape = tuple[int | None, ...]
_STATES = "odin.states"  # the entry of the metadata in which `to_onnx` lists them


class Imported(NamedTuple):
    """A model's graph, with the states and the metadata that its file lists."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    states: dict[str, str]
    metadata: dict[str, str]


def import_model(
    source: Any, shapes: Mapping[str, Sequence[int | None]], constants: Mapping[str, Any]
) -> Imported:
    """Translate a file or a `ModelProto`. The arguments are those of `from_onnx`."""
    model, folder = files.read(source)
    declared = {files.text(x.name): x.type for x in model.graph.input}
    if len(declared) < len(model.graph.input):
        raise FormatError("the ONNX model has two inputs of one name")
    stored = {x.name for x in model.graph.initializer}
    fed = [name for name in declared if name not in stored]
    _check_names("constants", constants, fed, declared)
    fed = [name for name in fed if name not in constants]
    _check_names("shapes", shapes, fed, fed)

    report = Report()
    given: dict[str, Any] = {}
    for name in (*fed, *constants):
        given[name] = MISSING
        if not _is_supported("input", name, declared[name], report):
            continue
        dtype = files.dtype_of(declared[name].tensor_type.elem_type)
        shape = _declared_shape(declared[name])
        if name in constants:
            given[name] = constant(_fixed_value(name, constants[name], dtype, shape))
        else:
            given[name] = placeholder(_chosen_shape(name, shapes.get(name), shape), dtype, name)
    with folding():
        results = zip(
            model.graph.output, Translation(model, folder, report).run(given), strict=True
        )
        outputs = {
            files.text(output.name): y for output, y in results if _is_output(output, y, report)
        }
        report.raise_if_any("the ONNX model")
        outputs = dict(zip(outputs, with_size_checks([*outputs.values()]), strict=True))
    metadata = {files.text(entry.key): files.text(entry.value) for entry in model.metadata_props}
    inputs = {name: given[name] for name in fed}
    states = _listed_states(metadata.pop(_STATES, "{}"), declared, outputs)
    return Imported(inputs, outputs, {x: y for x, y in states.items() if x in inputs}, metadata)


def _check_names(what: str, given: Any, usual: Sequence[str], valid: Any) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by the names of inputs, not {given!r}")
    if unknown := [name for name in given if name not in valid]:
        raise ValueError(f"{what} names {unknown}, but must name some of the inputs {usual}")


def _is_supported(what: str, name: str, declared: Any, report: Report) -> bool:
    """Whether the `TypeProto` of an input or an output is that of an ODIN tensor."""
    kind = declared.WhichOneof("value")
    if kind is None:
        raise FormatError(f"the ONNX model's {what} {name!r} has no type")
    if kind != "tensor_type":
        report.add(what, repr(name), f"it must be a tensor, not a {kind.removesuffix('_type')}")
        return False
    dtype = files.dtype_of(declared.tensor_type.elem_type)
    if dtype not in DTYPES:
        report.add(what, repr(name), f"ODIN has no dtype {dtype}")
    return dtype in DTYPES


def _is_output(output: Any, y: Any, report: Report) -> bool:
    if isinstance(y, Tensor) and not output.type.tensor_type.elem_type:
        return True  # the file leaves its type open
    if y is MISSING and not output.HasField("type"):
        return False
    if not _is_supported("output", output.name, output.type, report) or y is MISSING:
        return False
    dtype = files.dtype_of(output.type.tensor_type.elem_type)
    if not isinstance(y, Tensor) or y.dtype != dtype:
        raise FormatError(f"the ONNX model's output {output.name!r} is not {dtype}, as it declares")
    return True


def _declared_shape(declared: Any) -> Shape | None:
    if not declared.tensor_type.HasField("shape"):
        return None
    return tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
        for axis in declared.tensor_type.shape.dim
    )


def _chosen_shape(name: str, given: Any, declared: Shape | None) -> Any:
    if given is None and declared is None:
        raise ValueError(f"the model gives input {name!r} no shape. Give it one in `shapes`")
    if isinstance(given, Sequence) and declared is not None and len(given) != len(declared):
        raise ValueError(
            f"shapes gives {name!r} the shape {given}, but it has {len(declared)} axes"
        )
    return declared if given is None else given


def _fixed_value(name: str, value: Any, dtype: str, shape: Shape | None) -> np.ndarray:
    array = as_array(value, dtype, f"the constant {name!r}")
    if shape is None:
        return array
    if not array.ndim:
        array = array.reshape((1,) * len(shape))
    sizes_fit = all(want in (None, size) for want, size in zip(shape, array.shape, strict=False))
    if array.ndim != len(shape) or not sizes_fit:
        raise ValueError(f"the constant {name!r} must have shape {shape}, got {np.shape(value)}")
    return array


def _listed_states(entry: str, inputs: Any, outputs: Any) -> dict[str, str]:
    try:
        states = dict(json.loads(entry))
        return {x: y for x, y in states.items() if x in inputs and y in outputs}
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"the ONNX model's entry {_STATES!r} is damaged: {error}") from error
