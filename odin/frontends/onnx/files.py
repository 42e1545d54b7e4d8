"""Read an ONNX file and the arrays that it stores. Whatever is wrong with it is a `FormatError`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from odin.utils.tensorfile import FormatError

ONNX_ERRORS = onnx.checker.ValidationError, onnx.shape_inference.InferenceError


def read(source: Any) -> tuple[Any, Path | None]:
    """The `ModelProto` of `source`, and the folder that may hold its external data."""
    if isinstance(source, onnx.ModelProto):
        model, folder = source, None
    elif isinstance(source, str | os.PathLike):
        folder = Path(source).absolute().parent
        try:
            model = onnx.load(source, "protobuf", load_external_data=False)
        except DecodeError as error:
            raise FormatError(f"{source} is damaged, or is no ONNX file: {error}") from error
    else:
        raise TypeError(f"the source must be a path or a ModelProto, not {type(source).__name__}")
    if not (model.graph.output and model.opset_import):
        raise FormatError("the ONNX model is incomplete: it lacks its outputs or its opset")
    version = opsets(model).get("", 0)
    if version > onnx.defs.onnx_opset_version():
        raise NotImplementedError(
            f"the model has opset {version}, which onnx {onnx.__version__} does not know. "
            "Upgrade it with: pip install --upgrade onnx"
        )
    return model, folder


def domain_of(proto: Any) -> str:
    """The domain of a node, a function or an opset. That of the standard ops is empty."""
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def opsets(proto: Any) -> dict[str, int]:
    """The version of each domain that a model or a function uses."""
    return {domain_of(entry): entry.version for entry in proto.opset_import}


def text(name: Any) -> str:
    """A name from the file. Protocol buffers give bytes for what is not UTF-8."""
    if not isinstance(name, str):
        raise FormatError(f"the ONNX model has a name that is not text: {name!r}")
    return name


def dtype_of(code: int) -> str:
    """NumPy's name for one of ONNX's types of element."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise FormatError(f"the ONNX model has an unknown type of element, {code}")
    name: str = onnx.helper.tensor_dtype_to_np_dtype(code).name
    return "string" if name == "object" else name


def array_of(tensor: Any, folder: Path | None) -> np.ndarray:
    """The array of a `TensorProto`. Its external data must lie in `folder`."""
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if external_data_helper.uses_external_data(tensor):
            _check_location(external_data_helper.ExternalDataInfo(tensor).location, folder)
        return np.asarray(numpy_helper.to_array(tensor, str(folder)))
    except (*ONNX_ERRORS, ValueError, TypeError, KeyError, OSError) as error:
        raise FormatError(f"the array {tensor.name!r} cannot be read: {error}") from error


def _check_location(location: str, folder: Path | None) -> None:
    if folder is None:
        raise ValueError("it is in another file, so give the model's path and not its ModelProto")
    if not Path(os.path.realpath(folder / location)).is_relative_to(folder.resolve()):
        raise ValueError(f"it is in {location!r}, which is outside the model's own folder")
