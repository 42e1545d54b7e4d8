"""Ship a model as one file that runs without a framework, and import TensorFlow models."""

from odin import _moved
from odin.deploy.description import describe_file
from odin.deploy.ensemble import Ensemble
from odin.deploy.layers import export_layer
from odin.deploy.model import Model, export, from_onnx, from_tensorflow, from_torch
from odin.frontends.tensorflow.registry import UnknownOperationError, register_op
from odin.utils.tensorfile import FormatError

__all__ = [
    "Ensemble",
    "FormatError",
    "Model",
    "UnknownOperationError",
    "describe_file",
    "export",
    "export_layer",
    "from_onnx",
    "from_tensorflow",
    "from_torch",
    "register_op",
]

_moved.keep_names(__name__)
