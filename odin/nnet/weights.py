"""`odin.save` and `odin.load`: a layer's variables, by path, in a safetensors file."""

import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from odin.nnet.layer import Layer
from odin.utils import tensorfile

KIND, VERSION = "weights", 1


def save(path: str | os.PathLike[str], layer: Layer) -> None:
    """Write every `PERSISTENT` variable of `layer`. If that fails, an earlier file stays whole."""
    _check_arguments("save", path, layer)
    if not layer.built:
        raise ValueError(
            f"cannot save {layer!r}: it is not built yet, so it has no weights. "
            "Call it on an input first."
        )
    arrays = {name: variable.get_value() for name, variable in layer.named_variables().items()}
    tensorfile.write(path, KIND, VERSION, {"checksums": checksums(arrays)}, arrays)


def load(path: str | os.PathLike[str], layer: Layer) -> None:
    """Give `layer` the values that `save` wrote. A layer not yet built takes them when it is.

    A damaged file, and missing, extra or misshapen entries, raise ValueError and change nothing.
    """
    _check_arguments("load", path, layer)
    document, arrays = tensorfile.read(path, KIND, VERSION)
    verify(path, document.get("checksums"), arrays)
    layer.set_named_weights(arrays, source=f"the file {os.fspath(path)}")


def checksums(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """For each array, the CRC-32 of its dtype's name followed by its bytes."""
    return {
        name: zlib.crc32(array.tobytes(), zlib.crc32(array.dtype.name.encode()))
        for name, array in arrays.items()
    }


def verify(path: str | os.PathLike[str], stored: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Raise FormatError if an array does not have the checksum that `stored` lists for it."""
    if not isinstance(stored, dict):
        raise tensorfile.FormatError(f"{os.fspath(path)} is damaged: it has no checksums.")
    for name, found in checksums(arrays).items():
        if stored.get(name, found) != found:
            raise tensorfile.FormatError(
                f"{os.fspath(path)} is damaged: array {name!r} has changed since it was written."
            )


def _check_arguments(function: str, path: Any, layer: Any) -> None:
    if not isinstance(path, str | os.PathLike) or not isinstance(layer, Layer):
        raise TypeError(
            f"odin.{function}(path, layer) takes a path and an N.Layer, in that order; got "
            f"{type(path).__name__} and {type(layer).__name__}"
        )
