"""`Model` and its streams: run a saved graph by the names of its inputs and outputs."""

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from odin import config
from odin.deploy import cutting, description, storage
from odin.deploy.calls import Compiled, SharedByStreams
from odin.deploy.exported import ExportedProgram
from odin.deploy.imported import ImportedProgram
from odin.deploy.interface import Cut, ModelProgram, RunFunction
from odin.deploy.model_layer import as_layer
from odin.deploy.names import NamedTensors
from odin.deploy.quantizing import quantized
from odin.deploy.streams import DelayedStream, Stream
from odin.deploy.targets import c
from odin.graph.passes.unroll import without_single_steps
from odin.graph.tensor import Tensor
from odin.graph.training_marks import training_parts
from odin.nnet.core.layer import Layer


class Model(NamedTensors):
    """A model from a file written by `export` or `save`. Loading it runs no code from the file.

    ``model(**arrays)`` returns a dict of outputs; a state left out starts from zeros. It may be
    called from several threads. ``model[name]``, ``model.get(*names)`` and ``name in model``
    reach named tensors, inner ones too.

    Attributes:
        inputs, outputs: each name's ``(shape, dtype)``, with None for what is free or unknown.
        states: for each input that carries a state, the output that feeds it in a `stream`.
        metadata: the dict given to `export`. `save` writes it as it then is.
    """

    def __init__(self, path: str | os.PathLike[str], backend: str = "numpy") -> None:
        self._start(*storage.load(path), backend)

    @classmethod
    def _from_program(cls, program: ModelProgram) -> Self:
        model = cls.__new__(cls)
        model._start(program, {}, "numpy")
        return model

    def _start(self, program: ModelProgram, metadata: dict[str, Any], backend: str) -> None:
        self.inputs, self.outputs = dict(program.inputs), dict(program.outputs)
        self.states, self.metadata = dict(program.states), metadata
        self._program, self._tensors = program, program.tensors
        self._settings = config.current()
        function, self._for_streams = program.compile(backend)
        self._compiled, self._backend = Compiled(program, function), backend

    def __getstate__(self) -> tuple[Any, ...]:
        return self._program.encode(), self.metadata, self._backend

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        encoded, metadata, backend = state
        self._start(storage.decode(*encoded), metadata, backend)

    def __call__(self, /, **arrays: Any) -> dict[str, np.ndarray]:
        return self._compiled.run(arrays)

    @functools.cached_property
    def _chunks(self) -> SharedByStreams:
        """What its streams run. It raises if there can be none."""
        cut = self._program.cut()
        return self._shared(cut, cutting.advice(self._program) if cut.streaming.problem else "")

    @functools.cached_property
    def _delayed(self) -> tuple[cutting.DelayedCut, SharedByStreams]:
        plan = cutting.delayed_cut(self._program)
        is_new = plan.ended or plan.cut.streaming.problem
        return plan, self._shared(plan.cut) if is_new else self._chunks

    def _shared(self, cut: Cut, advice: str = "") -> SharedByStreams:
        if cut.streaming.problem:
            raise ValueError(
                f"this model cannot stream: {cut.streaming.problem}.{advice} "
                "You can still call it on a whole sequence."
            )

        def compiled(program: ModelProgram) -> RunFunction:
            if program is self._program:
                return self._for_streams
            with config.override(**dataclasses.asdict(self._settings)):  # as when it was loaded
                return program.compile(self._backend)[1]

        has_rings = self._backend == "numpy" and self._settings.device == "cpu"
        return SharedByStreams(self._program, cut, compiled, has_rings)

    def stream(self, /, *, delay: Any = False, **states: Any) -> Stream:
        """Start a stream: it is called like the model, and gives what the whole sequence gives.

        It carries the model's `states`, and all else that the graph recalls of earlier steps.
        `states` gives initial values; the others start from zeros. With `delay=True` the model
        may look a bounded way ahead: outputs come `stream.delay` steps late, and `stream.flush()`
        gives the rest.

        Raises:
            ValueError: if the model looks too far ahead, or no state can carry what it recalls.
        """
        if not isinstance(delay, bool | np.bool_):
            if "delay" not in self.states:
                raise TypeError(
                    f"delay is True or False, not {delay!r}. The model sets its length."
                )
            states["delay"], delay = delay, False
        return DelayedStream(self, states) if delay else Stream(self, states)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with its variables' present values, to one file."""
        storage.save(path, self._program, self.metadata)

    def quantize(self) -> Self:
        """Return a copy whose large matrices, filters and tables are int8.

        Each output channel, or row of a table, has a scale. States and arithmetic stay floats.

        Raises:
            ValueError: if such a weight is not finite, or the model runs in the interpreter.
        """
        model = type(self).__new__(type(self))
        model._start(quantized(self._program), copy.deepcopy(self.metadata), self._backend)
        return model

    def to_c(
        self,
        path: str | os.PathLike[str],
        shapes: Mapping[str, Sequence[int]] | None = None,
        *,
        delay: bool = False,
    ) -> None:
        """Write the model and its weights as `NAME.c` and `NAME.h`, with `NAME` from `path`.

        `shapes` fixes the inputs that have free axes: ``{"x": (1, 1, 8)}`` is one frame a call.
        With `delay` it may look a bounded way ahead, and its first `NAME_DELAY` outputs are zeros.
        One ValueError lists all that C cannot express, and then no file is written.
        """
        c.write(self._program, path, {} if shapes is None else shapes, delay)

    def to_onnx(self, path: str | os.PathLike[str], *, rnn_ops: bool = True) -> None:
        """Write the model as an ONNX file of standard ops, with its names, free axes and metadata.

        States are inputs and outputs. A model that has some, or names its `time`, gets all those
        of its stream. One ValueError lists all that ONNX cannot express, and no file is written.
        Without `rnn_ops` it uses none of ONNX's `LSTM`, `GRU` and `RNN`.
        """
        try:
            from odin.deploy.targets import onnx
        except ModuleNotFoundError as error:
            if error.name != "onnx":
                raise
            raise ModuleNotFoundError(
                "to_onnx needs the onnx package: pip install 'odin-nn[onnx]'", name=error.name
            ) from error
        onnx.write(self._program, path, storage.plain(self.metadata), rnn_ops)

    def to_layer(self) -> Layer:
        """Return the model as a layer of its inputs, in order, with its own copy of the weights.

        The layer returns the output, or a dict if there are several. Its parameters are the float
        weights, under their names in the source. States that a call leaves out start from zeros.
        """
        return as_layer(self._program)

    def describe(self, max_depth: int | None = None) -> str:
        """Return the interface and the nodes as text, up to `max_depth` nodes from an output."""
        return description.describe_model(self._program, self.metadata, max_depth)

    def __repr__(self) -> str:
        return f"<Model ({', '.join(self.inputs)}) -> {', '.join(self.outputs)}>"


def export(
    path: str | os.PathLike[str],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    states: Mapping[str, str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    *,
    time: Mapping[str, int] | None = None,
    training: bool = False,
) -> None:
    """Write a graph, with its variables' present values, as one file that `Model` runs.

    Args:
        path: the file. It is replaced all at once, or not at all.
        inputs: placeholders by name. Their free axes stay free.
        outputs: tensors by name.
        states: for each input that carries a state, the name of the output that feeds it next.
        metadata: anything that JSON can hold, such as a vocabulary.
        time: the time axis of one input or more, where the graph leaves it open. `{}` says that
            there is none, so that each call of a stream is one frame.
        training: accept the dropout, noise and batch statistics of `K.training()`.
    """
    program = ExportedProgram(inputs, outputs, {} if states is None else states, time=time)
    if not training and (parts := training_parts(outputs.values())):
        raise ValueError(
            f"the outputs were built under K.training(), so they have {', and '.join(parts)}. "
            "Build them outside K.training(), or pass training=True to export them as they are."
        )
    storage.save(path, program, {} if metadata is None else metadata)


def from_onnx(
    source: Any,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    constants: Mapping[str, Any] | None = None,
    states: Mapping[str, str] | None = None,
    time: Mapping[str, int] | None = None,
) -> Model:
    """Turn an ONNX model into a `Model`, with the names of its inputs, outputs and weights.

    Args:
        source: the path of a file, or a ``ModelProto``.
        shapes: for an input, the shape to use in place of the file's. None frees an axis.
        constants: for an input, the value that it always has. The `Model` lacks that input.
        states, time: as in `export`. A file from `to_onnx` lists its own states.

    Raises:
        NotImplementedError: with every op that cannot be translated, and its node.
        FormatError: if the file is damaged, inconsistent or beyond a limit.
    """
    try:
        from odin.frontends.onnx.interface import import_model
    except ModuleNotFoundError as error:
        if error.name != "onnx":
            raise
        raise ModuleNotFoundError(
            "from_onnx needs the onnx package: pip install 'odin-nn[onnx]'", name=error.name
        ) from error
    found = import_model(source, shapes or {}, constants or {})
    if states is None:
        states = found.states
        time = {} if states and time is None else time  # `to_onnx` has cut it into chunks
    model = _imported(found.inputs, found.outputs, states, time)
    model.metadata = found.metadata
    return model


def from_torch(
    module: Any,
    shapes: Mapping[str, Any],
    *,
    dtypes: Mapping[str, Any] | None = None,
    states: Mapping[str, str] | None = None,
    time: Mapping[str, int] | None = None,
) -> Model:
    """Turn a PyTorch module, as it is in ``eval()`` mode, into a `Model`. Its loops stay loops.

    The outputs are named by their keys, or else ``output_0`` and so on. The weights are copied.

    Args:
        module: a ``torch.nn.Module``. It is left as it was.
        shapes: for each argument of ``forward``, in order, its shape, with None for a free axis.
            For a dict or a tuple of tensors, give one of shapes.
        dtypes: for an input, its dtype if that is not float32.
        states, time: as in `export`.

    Raises:
        NotImplementedError: with every op and line that a graph cannot hold for all sizes.
    """
    from odin.frontends.torch.importing.modules import import_module

    inputs, outputs = import_module(module, shapes, dtypes or {})
    return _imported(inputs, outputs, states or {}, time)


def _imported(
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    states: Mapping[str, str],
    time: Mapping[str, int] | None,
) -> Model:
    """A stream would go on with a loop of one fixed step, but its source starts it in each call."""
    outputs = dict(zip(outputs, without_single_steps([*outputs.values()]), strict=True))
    return Model._from_program(ExportedProgram(inputs, outputs, states, time=time))


def from_tensorflow(source: Any, input_signature: Any = None) -> Model:
    """Turn a TensorFlow model into a `Model` that runs without TensorFlow.

    It holds an ordinary graph if all ops and dtypes translate, and else runs in an interpreter.

    Args:
        source: a ``tf.function``, a Keras model or its ``.keras`` file, a SavedModel folder, or a
            frozen ``GraphDef`` or its file.
        input_signature: a list of ``tf.TensorSpec``, whose names become those of the inputs.
            Needed only if `source` does not know its inputs.

    Raises:
        UnknownOperationError: with every op and attribute value that is not supported.
    """
    try:
        from odin.frontends.tensorflow.sources import import_graph
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        raise ModuleNotFoundError(
            "from_tensorflow needs TensorFlow (running the saved result does not): "
            "pip install 'odin-nn[tensorflow]'",
            name=error.name,
        ) from error
    return Model._from_program(ImportedProgram(*import_graph(source, input_signature)))
