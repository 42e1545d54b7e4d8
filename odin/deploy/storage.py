"""Model files: a program and its metadata in ODIN's container. See docs/formats.md."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from odin.deploy.exported import ExportedProgram
from odin.deploy.imported import ImportedProgram
from odin.deploy.interface import ModelProgram
from odin.graph.primitives.leaves import QUANTIZED
from odin.graph.serialize.validation import field
from odin.utils import tensorfile

KIND, VERSION = "model", 2  # only a file with quantized weights needs more than version 1
_FOREIGN_SUFFIXES = {
    ".tflite": "TensorFlow Lite",
    ".pb": "a TensorFlow graph",
    ".keras": "a Keras model",
    ".h5": "HDF5",
    ".pt": "a PyTorch file",
    ".pth": "a PyTorch file",
    ".mlmodel": "Core ML",
}


def save(path: str | os.PathLike[str], program: ModelProgram, metadata: Mapping[str, Any]) -> None:
    """Write a model file, unless `load` would refuse it."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".onnx":
        raise ValueError(
            f"{os.fspath(path)} would hold an ODIN model, not ONNX, so it was not written. End "
            "the name in .safetensors, and write ONNX with deploy.Model(that file).to_onnx(path)."
        )
    document, arrays = program.encode()
    document["metadata"] = plain(metadata)
    try:
        decode(document, arrays)
    except ValueError as error:
        raise ValueError(f"cannot write {os.fspath(path)}: {error}.") from None
    nodes = document["graph"]["nodes"] if "graph" in document else []
    version = VERSION if any(node["op"] == QUANTIZED.name for node in nodes) else 1
    tensorfile.write(path, KIND, version, document, arrays)
    if foreign := _FOREIGN_SUFFIXES.get(suffix):
        warnings.warn(
            f"{os.fspath(path)} is not {foreign}, whatever its name says: it is an ODIN model, "
            "which odin.deploy.Model runs. End its name in .safetensors.",
            stacklevel=3,
        )


def load(path: str | os.PathLike[str]) -> tuple[ModelProgram, dict[str, Any]]:
    """Return the validated program of a model file, and its metadata."""
    document, arrays = tensorfile.read(path, KIND, VERSION)
    try:
        return decode(document, arrays), field(document, "metadata", dict, "the model")
    except ValueError as error:
        raise tensorfile.FormatError(f"{os.fspath(path)} is not a valid model: {error}.") from None


def decode(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> ModelProgram:
    """Rebuild a program of either sort from what its `encode` gave."""
    if "tensorflow" in document:
        return ImportedProgram.decode(document, arrays)
    return ExportedProgram.decode(document, arrays)


def plain(metadata: Any) -> dict[str, Any]:
    """`metadata` as JSON data. NumPy values and tuples become numbers and lists."""

    def convert(value: Any, place: str, depth: int) -> Any:
        if depth > tensorfile.MAX_JSON_DEPTH:
            raise ValueError("metadata contains itself, or nests too deeply.")
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list | tuple):
            return [convert(item, f"{place}[{i}]", depth + 1) for i, item in enumerate(value)]
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{place} is a {type(value).__name__}, but metadata is stored as JSON: use "
                "numbers, strings, None, lists and dicts."
            )
        for key in value:
            if not isinstance(key, str):  # JSON would turn it into a string without a word
                raise TypeError(f"{place} has the key {key!r}, but JSON keys must be strings.")
        return {key: convert(item, f"{place}[{key!r}]", depth + 1) for key, item in value.items()}

    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    result: dict[str, Any] = convert(metadata, "metadata", 0)
    return result
