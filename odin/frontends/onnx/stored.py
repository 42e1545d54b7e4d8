"""Which of the arrays in an ONNX file are weights. ONNX does not say, but exporters leave clues."""

import re
from typing import Any

import numpy as np

from odin.frontends.core.weights import as_statistic, constant, weight
from odin.frontends.onnx import files, functions
from odin.graph.dtypes import DTYPES, FLOATS

# The entries in which PyTorch's newer exporter lists a module's tensors, and what it made of them.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
# For each `producer_name`, the names that it gives to the tensors of a model, and not to numbers.
_LEARNED_NAMES = {
    "pytorch": r"[^\W\d]\w*(\.\w+)*",
    "tf2onnx": r".*/ReadVariableOp.*",
    "odin": r"(?!constant_\d+$).*",
}


def _entry(proto: Any, key: str) -> str:
    return next((str(entry.value) for entry in proto.metadata_props if entry.key == key), "")


class StoredArrays:
    """Turns the arrays of one model into weights and constants."""

    def __init__(self, model: Any) -> None:
        graph = model.graph
        # A frozen model has its weights in `Constant` nodes. In others, those are no weights.
        self.is_frozen = all(files.dtype_of(x.data_type) not in FLOATS for x in graph.initializer)
        nodes = list(functions.all_nodes(graph.node))
        self.exponents = {x for node in nodes if node.op_type == "Pow" for x in node.input[1:]}
        listed = re.findall(r": (\w{1,20}) target='([^'\n]*)'", _entry(graph, _SIGNATURE))
        self.parameters = {name for kind, name in listed if kind == "PARAMETER"}
        self.buffers = {name for kind, name in listed if kind != "PARAMETER"}
        self.learned_names = _LEARNED_NAMES.get(model.producer_name)
        if model.producer_name == "pytorch" and any(x.name[:5] == "node_" for x in nodes):
            self.learned_names = None  # the newer exporter also gives plain names to numbers
        for value in graph.value_info:
            if not self.parameters.isdisjoint(_entry(value, _FOLDED_FROM).split("'")):
                self.parameters.add(value.name)

    def initializer(self, name: Any, array: np.ndarray) -> Any:
        """One number, or one exponent, is part of a formula, unless it is marked as learned."""
        name = files.text(name)
        is_number = not array.ndim or (array.size == 1 and name in self.exponents)
        x = _tensor(name, array, not is_number or self._is_learned(name))
        return as_statistic(x) if name in self.buffers else x

    def constant_node(self, name: Any, array: np.ndarray, is_in_function: bool) -> Any:
        """The result of a `Constant`."""
        return _tensor(name, array, self.is_frozen and not is_in_function and array.size > 1)

    def _is_learned(self, name: str) -> bool:
        has_such_name = self.learned_names is not None and re.fullmatch(self.learned_names, name)
        return name in self.parameters or bool(has_such_name)


def _tensor(name: Any, array: np.ndarray, may_be_weight: bool) -> Any:
    """An array of a foreign dtype stays an array. A mask of -inf is no weight."""
    if array.dtype.name not in DTYPES:
        return array
    is_weight = may_be_weight and array.size and np.isfinite(array).all()
    return weight(files.text(name), array) if is_weight else constant(array)
