"""Truncated backpropagation: each piece of a batch goes on from where the last one left off.

The model is cut as a stream is. What mixes the rows of a batch, as batch norm does, is for each
piece by itself. So are noise, and all of the loss but its loops.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from odin.backend.shapes import resolve
from odin.graph import sizes, walk
from odin.graph.primitives import reductions
from odin.graph.primitives.elementwise import require, select
from odin.graph.primitives.leaves import NOISE, PLACEHOLDER, SIZE, size_tensor
from odin.graph.primitives.movement import broadcast
from odin.graph.primitives.scan import RESULT, SCAN
from odin.graph.query import LAYER
from odin.graph.requirements import Requirement
from odin.graph.roles import INPUT, OUTPUT, has_roles
from odin.graph.streaming.axes import equations, linked, named_axes, on_one_time
from odin.graph.streaming.chunking import Chunked
from odin.graph.streaming.timing import Timings, UnstreamableError
from odin.graph.streaming.user_states import ByHand
from odin.graph.tensor import Tensor
from odin.utils import nest


class TruncationError(ValueError):
    """The model cannot be cut in time."""


def carry_states(
    wanted: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor], truncate: int, continued: bool
) -> tuple[Any, list[Tensor], list[Tensor]]:
    """Cut the nest `wanted`, made from the model's `outputs`, along axis 1 of the batch's `inputs`.

    It returns the new nest, the placeholders of the states, and the states for the next piece.
    Only a piece that is `continued` is fed states. Those of loops come first, in running order.
    """
    values = nest.flatten(wanted)
    order = walk.toposort(values)
    outputs = [y for y in outputs if y in order]
    # Targets may run at another rate than the model's inputs, so they count only for a loop.
    lengths = (sizes.symbols(x.attrs["length"]) for x in order if x.op is SCAN)
    read = {inputs[0], *walk.placeholders(outputs), *(s.source for each in lengths for s in each)}
    time = named_axes({x: 1 for x in inputs if x in read and x.shape[1:2] == (None,)}, order)
    cut, timings = on_one_time([*values, *outputs], time)
    try:
        chunked = Chunked(cut, timings, ByHand(_per_piece(cut, cut[len(values) :], timings)))
        for position in range(len(values), len(cut)):
            chunked.require_sequence(position)
    except UnstreamableError as error:
        raise TruncationError(
            f"truncate cuts time into pieces, but {_place(error, cut)} {error.reason}. "
            "Train this model on whole sequences."
        ) from None
    if truncate % timings.stride:
        raise ValueError(
            f"truncate is {truncate}, but must be a multiple of {timings.stride}, for the strides "
            "of this model."
        )
    results, starts = _fed(chunked, chunked.outputs[: len(values)], continued)
    return nest.unflatten(wanted, results), starts, results[len(values) :]


def _place(error: UnstreamableError, values: Sequence[Tensor]) -> str:
    """The part at fault, and the innermost layer that it lies in."""
    assert error.node is not None
    order = walk.toposort(values)
    labels = (x for x in walk.toposort([error.node]) if LAYER in x.tags)
    entered = [x.tags[LAYER] for x in labels if has_roles(x, INPUT)]
    after = walk.dependents(order, [error.node])
    left = (x.tags.get(LAYER) for x in order if x in after and has_roles(x, OUTPUT))
    return next((f"{error.part} in {layer!r}" for layer in left if layer in entered), error.part)


def _per_piece(
    values: Sequence[Tensor], outputs: Sequence[Tensor], timings: Timings
) -> set[Tensor]:
    nodes, model = walk.toposort(values), set(walk.toposort(outputs))
    rows = linked(timings.time.source.dims[0], equations(nodes)).keys()

    def is_per_piece(node: Tensor) -> bool:
        if node not in model:
            scan = node.inputs[0] if node.op is RESULT else node
            return not (scan.op is SCAN and timings.vary([scan.attrs["length"]]))
        if node.op in (reductions.SUM, reductions.PROD, reductions.MAX):
            count = sizes.product(node.inputs[0].dims[axis] for axis in node.attrs["axes"])
        elif node.op is SIZE:
            count = node.attrs["size"]
        else:
            return node.op is NOISE and not timings.vary(node.dims)
        return timings.vary([count]) and not rows.isdisjoint(sizes.symbols(count))

    return set(filter(is_per_piece, nodes))


def _fed(
    chunked: Chunked, values: list[Tensor], continued: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """`values` and the next states, and the placeholders of the states that they follow from."""
    recalled, timings, steps = chunked.recalled, chunked.timings, chunked.steps
    loops = [mark for mark in recalled if recalled[mark].source.op is SCAN]
    others = [mark for mark in recalled if recalled[mark].source.op is not SCAN]
    length = sizes.of_atom(timings.time)
    message = f"truncate leaves a piece of {{}} steps, but this model needs {timings.least}"
    chunk = require(
        size_tensor(length), Requirement(timings.least, length, False, message, (length,))
    )
    nexts = {mark: recalled[mark].next for mark in loops + others}
    if others or steps in walk.toposort(values):
        nexts[steps] = steps + chunk
    if not nexts:
        raise ValueError("truncate carries states from piece to piece, but the model has none")
    if not continued:
        return [*values, *nexts.values()], []
    starts = {mark: PLACEHOLDER(dims=mark.dims, dtype=mark.dtype) for mark in nexts}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node in others:  # so that zeros start it again
            return select(broadcast(starts[steps] > 0, node.dims), starts[node], inputs[0])
        return starts[node] if node in starts else walk.remake(node, inputs)

    return walk.transform([*values, *nexts.values()], visit), [*starts.values()]


def feed_states(batches: Sequence[Any], states: list[np.ndarray]) -> None:
    """Add its share of `states` to the arrays of each `Batch` that follows an earlier piece.

    A released checkpoint holds only the states of loops. The others then start again.
    """
    fed = [batch for batch in batches if batch.piece.start and len(batch.arrays[0])]
    is_complete = len(states) >= sum(len(batch.step.descent.ends) for batch in fed)
    rest = iter(states)
    for step, arrays, _ in fed:
        inputs = step.descent.scores.inputs
        count = len(step.descent.ends) if is_complete else len(states) // len(fed)
        arrays += itertools.islice(rest, count)
        if not is_complete:
            given = inputs[: len(arrays)]
            size_of = resolve(given, list(map(repr, given)), arrays, (), ())
            arrays += [np.zeros([*map(size_of, x.dims)], x.dtype) for x in inputs[len(arrays) :]]
