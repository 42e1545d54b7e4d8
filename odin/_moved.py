"""Let stored pickles find the classes and functions that have moved since they were written.

A pickle names each by its module and its name. Nothing here acts until one asks for an old name.
"""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# From a name in a released pickle to today's. "module" stands for each name of a module that has
# gone, and "module:name" for one name. A module that still exists must call `keep_names`.
MOVED = {
    "odin.backend.cudnn": "odin.backend",
    "odin.backend:_Call": "odin.graph.sizes:SizeFunction",
    "odin.backend:_Loop": "odin.graph.primitives.scan:Loop",
    "odin.backend:_OutOfRangeError": "odin.graph.primitives.elementwise:OutOfRangeError",
    "odin.backend:_Requirement": "odin.graph.requirements:Requirement",
    "odin.backend:_Size": "odin.graph.sizes:Size",
    "odin.backend:_Symbol": "odin.graph.sizes:Symbol",
    "odin.backend:_Traces": "odin.backend.fuse:_Traces",
    "odin.backend:_Window": "odin.graph.ops.convolution:Window",
    "odin.backend:_as_arrays": "odin.backend.fuse:_as_arrays",
    "odin.backend:_as_key": "odin.backend.fuse:_as_key",
    "odin.backend:_gpu_of": "odin.backend.fuse:_gpu_of",
    "odin.backend:_named": "odin.graph.primitives.definition:_named",
    "odin.deploy.program:Spec": "odin.frontends.specs:Spec",
    "odin.deploy.tf.graph:Graph": "odin.frontends.tensorflow.graph:Graph",
    "odin.deploy.tf.graph:Node": "odin.frontends.tensorflow.graph:Node",
    "odin.deploy.tf.program:ImportedProgram": "odin.deploy.imported:ImportedProgram",
    "odin.deploy.tf.program:ImportedTensor": "odin.deploy.imported:ImportedTensor",
    "odin.deploy.tf.registry": "odin.deploy",
    "odin.deploy:_EnsembleStream": "odin.deploy.ensemble:EnsembleStream",
    "odin.deploy:_EnsembleTensor": "odin.deploy.ensemble:EnsembleTensor",
    "odin.deploy:_Graph": "odin.frontends.tensorflow.graph:Graph",
    "odin.deploy:_ImportedProgram": "odin.deploy.imported:ImportedProgram",
    "odin.deploy:_ImportedTensor": "odin.deploy.imported:ImportedTensor",
    "odin.deploy:_NamedTensors": "odin.deploy.names:NamedTensors",
    "odin.deploy:_Node": "odin.frontends.tensorflow.graph:Node",
    "odin.deploy:_Spec": "odin.frontends.specs:Spec",
    "odin.deploy:_Stream": "odin.deploy.streams:Stream",
    "odin.graph.loops.scan": "odin.backend",
    "odin.graph.ops.layout": "odin.backend",
    "odin.graph.primitive:Requirement": "odin.graph.requirements:Requirement",
    "odin.graph.primitive:_named": "odin.graph.primitives.definition:_named",
    "odin.graph.primitives.loop:Loop": "odin.graph.primitives.scan:Loop",
    "odin.graph.sizes:Call": "odin.graph.sizes:SizeFunction",
    "odin.graph.state": "odin.backend",
    "odin.graph.streams": "odin.backend",
    "odin.nnet.attention": "odin.nnet",
    "odin.nnet.attention:AttentionState": "odin.nnet.cells.attention:AttentionState",
    "odin.nnet.basic": "odin.nnet",
    "odin.nnet.cell": "odin.nnet",
    "odin.nnet.cells:GRUCell": "odin.nnet:GRUCell",
    "odin.nnet.cells:LSTMCell": "odin.nnet:LSTMCell",
    "odin.nnet.cells:RNNCell": "odin.nnet:RNNCell",
    "odin.nnet.cells:_Gated": "odin.nnet.cells.builtin:_Gated",
    "odin.nnet.containers": "odin.nnet",
    "odin.nnet.convolution": "odin.nnet",
    "odin.nnet.decorator": "odin.nnet",
    "odin.nnet.decorator:_Step": "odin.nnet.loops.decorator:_Decorated",
    "odin.nnet.layer": "odin.nnet",
    "odin.nnet.normalization": "odin.nnet",
    "odin.nnet.recurrence:Histories": "odin.nnet.loops.call:Histories",
    "odin.nnet.recurrent": "odin.nnet",
    "odin.nnet.recurrent:_Recurrent": "odin.nnet.layers.recurrent:_Recurrent",
    "odin.nnet.search:Decoded": "odin.nnet.layers.search:Decoded",
    "odin.nnet.seq2seq": "odin.nnet",
    "odin.nnet.tree:Delivery": "odin.nnet.core.tree:Delivery",
    "odin.nnet.weights": "odin",
    "odin.nnet.wrappers": "odin.nnet",
    "odin.nnet.wrappers:Wrapper": "odin.nnet.cells.wrappers:Wrapper",
    "odin.nnet:_AttentionState": "odin.nnet.cells.attention:AttentionState",
    "odin.nnet:_Decoded": "odin.nnet.layers.search:Decoded",
    "odin.nnet:_Delivery": "odin.nnet.core.tree:Delivery",
    "odin.nnet:_Gated": "odin.nnet.cells.builtin:_Gated",
    "odin.nnet:_Histories": "odin.nnet.loops.call:Histories",
    "odin.nnet:_Recurrent": "odin.nnet.layers.recurrent:_Recurrent",
    "odin.nnet:_Step": "odin.nnet.loops.decorator:_Decorated",
    "odin.nnet:_Wrapper": "odin.nnet.cells.wrappers:Wrapper",
    "odin.nnet:_linear": "odin.nnet.activations:linear",
    "odin.training.callbacks": "odin.training",
    "odin.training.custom": "odin.training",
    "odin.training.custom:Universal": "odin.training.optimizers.custom:Universal",
    "odin.training.custom:_Trace": "odin.training.optimizers.custom:_Trace",
    "odin.training.history": "odin.training",
    "odin.training.objective:Objective": "odin.training.graphs.objective:Objective",
    "odin.training.optimizer": "odin.training",
    "odin.training.prediction:Predictor": "odin.training.graphs.prediction:Predictor",
    "odin.training.rules": "odin.training",
    "odin.training.series": "odin.training",
    "odin.training.steps:Programs": "odin.training.run.programs:Programs",
    "odin.training:_Group": "odin.training.parallel:Group",
    "odin.training:_Objective": "odin.training.graphs.objective:Objective",
    "odin.training:_Predictor": "odin.training.graphs.prediction:Predictor",
    "odin.training:_Programs": "odin.training.run.programs:Programs",
    "odin.training:_Trace": "odin.training.optimizers.custom:_Trace",
    "odin.training:_Universal": "odin.training.optimizers.custom:Universal",
    "odin.utils:_Cache": "odin.utils.memoize:_Cache",
    "odin.utils:_key_of": "odin.utils.memoize:_key_of",
}


def keep_names(module: str) -> None:
    """Let `module` answer for the names that `MOVED` says it once had."""
    vars(sys.modules[module])["__getattr__"] = functools.partial(_moved_value, module)


def _moved_value(module: str, name: str) -> Any:
    if f"{module}:{name}" in MOVED:
        module, name = MOVED[f"{module}:{name}"].split(":")
    elif module in MOVED and not name.startswith("__"):
        module = MOVED[module]
    else:
        raise AttributeError(
            f"module {module!r} has no attribute {name!r}", name=name, obj=sys.modules[module]
        )
    return getattr(importlib.import_module(module), name)


class GoneModules:
    """The last finder on `sys.meta_path`: it makes each module of `MOVED` that has no file."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        modules = (stored.partition(":")[0] for stored in MOVED)
        if name.startswith("odin.") and any(f"{x}.".startswith(f"{name}.") for x in modules):
            return ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Python's own kind of module will do."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        keep_names(module.__name__)
