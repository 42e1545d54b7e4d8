"""ONNX models from their text form, and ONNX Runtime as the reference."""

import numpy as np
import onnxruntime
from onnx import parser

from odin import config, deploy
from tests.helpers import assert_same


def parsed(graph, opset=21, functions=""):
    """The model whose graph is `g` followed by the text `graph`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    return parser.parse_model(f"{header} g {graph} {functions}")


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    return onnxruntime.InferenceSession(source, options)


def agree(model, *calls, tolerance=1e-5):
    """Import `model`, and compare it with ONNX Runtime on each tuple of inputs in `calls`."""
    with config.override(fusion=False):
        imported = deploy.from_onnx(model)
    session = session_of(model)
    for call in calls:
        pairs = zip(imported.inputs.items(), call, strict=True)
        feed = {name: np.asarray(x, spec.dtype) for (name, spec), x in pairs}
        results = imported(**feed)
        for (name, result), wanted in zip(results.items(), session.run(None, feed), strict=True):
            try:
                assert_same(result, wanted, tolerance)
            except AssertionError as error:
                error.add_note(f"output {name} for shapes {[x.shape for x in feed.values()]}")
                raise
    return imported


def trained(model):
    """The names of the weights that fine-tuning would change."""
    layer = model.to_layer()
    return {name for name, x in layer.named_variables().items() if x in layer.parameters}
