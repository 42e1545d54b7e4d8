"""`export_layer`: a layer as a model that streams, with no states to wire by hand."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from odin import backend as K
from odin.deploy import storage
from odin.deploy.exported import ExportedProgram
from odin.deploy.interface import Streaming
from odin.graph import roles, walk
from odin.graph.query import LAYER
from odin.graph.streaming.axes import named_axes
from odin.graph.streaming.timing import UnstreamableError
from odin.graph.tensor import Tensor
from odin.nnet.core import tree
from odin.nnet.core.layer import Layer
from odin.utils import nest


def export_layer(
    path: str | os.PathLike[str],
    layer: Layer,
    shape: Sequence[int | None],
    dtype: Any = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Export a built layer for inference, with the input `x` and the output `y`.

    `shape` is that of `x`: `(batch, time, ...)`, with None for a free axis. All that the layer
    recalls of earlier steps becomes states, so ``Model(path).stream()`` gives, chunk by chunk, what
    the whole sequence gives. If no stream can, the model still runs, and `stream` says why not.
    """
    if not isinstance(layer, Layer):
        raise TypeError(
            f"export_layer takes a layer, got {layer!r}. Wrap a function as N.Sequence([function])."
        )
    parts = (part.owner for part in tree.sublayers(layer))
    if not layer.built and any(part._waiting and part._delivery is None for part in parts):
        raise ValueError(
            f"{layer!r} is not built, so it has no weights to export. Train it, load its "
            "weights, or call it on an input first."
        )
    x = K.placeholder(shape, dtype, "x")
    with K.training(False):
        try:
            y = layer(x)
        except TypeError as error:
            if dtype is None:
                error.add_note(f'export_layer gave it {x.dtype}. For ids, pass dtype="int64".')
            raise
        if not isinstance(y, Tensor):
            raise TypeError(
                f"export_layer needs one tensor from {layer!r}, but got {nest.describe(y)}. "
                "Choose one in a last part, as in N.Sequence([layer, lambda y: y[0]])."
            )
        program = _streaming(layer, x, y)
    if isinstance(program, str):
        program = ExportedProgram({"x": x}, {"y": y}, {}, Streaming(problem=program))
    storage.save(path, program, {} if metadata is None else metadata)


def _streaming(layer: Layer, x: Tensor, y: Tensor) -> ExportedProgram | str:
    """The program for one chunk, or the reason why there is none."""
    if x.ndim < 2:
        return f"its input has shape {x.shape}, and a stream needs (batch, time, ...)"
    # Only a free axis can be told from the others, but the layer may insist on its number of rows.
    for rows in dict.fromkeys([None, x.shape[0]]):
        if not isinstance(program := _with_free_axes(layer, x, y, rows), str):
            break
    return program


def _with_free_axes(layer: Layer, x: Tensor, y: Tensor, rows: int | None) -> ExportedProgram | str:
    free = x
    if x.shape[:2] != (rows, None):
        free = K.placeholder((rows, None, *x.shape[2:]), x.dtype, "x")
        try:
            y = layer(free)
        except Exception as error:  # the user's code, which ran well on the fixed sizes
            return f"{layer!r} takes only a fixed length on axis 1 ({error})"
    nodes = walk.toposort([y])
    labels = [node for node in nodes if LAYER in node.tags]
    whole = ExportedProgram({"x": free}, {"y": y}, {})
    try:
        chunk, _ = whole.chunk_program(
            named_axes({free: 1}, nodes), lambda node: _callers(node, labels, layer)[0].name
        )
    except UnstreamableError as error:
        assert error.node is not None
        return f"{_place(error.part, _callers(error.node, labels, layer))} {error.reason}"
    inputs, outputs = chunk.graph_for(chunk.input_shapes({"x": x.shape}))
    return ExportedProgram(inputs, outputs, chunk.states, chunk.streaming)


def _callers(node: Tensor, labels: list[Tensor], root: Layer) -> list[Layer]:
    """The layers whose calls were under way when `node` was made, innermost first."""
    calls: list[Layer] = []
    for x in sorted((x for x in labels if x.serial < node.serial), key=lambda x: x.serial):
        layer = x.tags[LAYER]
        if roles.has_roles(x, roles.INPUT) and layer not in calls:
            calls.append(layer)
        elif roles.has_roles(x, roles.OUTPUT) and layer in calls:
            del calls[calls.index(layer) :]
    return calls[::-1] or [root]


def _place(what: str, layers: list[Layer]) -> str:
    paths = {part.owner: part.path for part in tree.sublayers(layers[-1])}
    names = [f"{layer!r} ({paths[layer]})" if paths.get(layer) else repr(layer) for layer in layers]
    return " in ".join([what, *names])
