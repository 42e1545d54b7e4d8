"""A stock cell as ONNX's `LSTM`, `GRU` or `RNN`, with any mask and for any sizes."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from odin import backend as K
from odin.deploy.targets.onnx_rules import ABSENT, onnx, vector
from odin.deploy.targets.stock_cells import StockCell
from odin.graph import sizes
from odin.graph.primitives.definition import resized
from odin.graph.primitives.elementwise import cast
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import CONSTANT, IOTA, argument, size_tensor
from odin.graph.primitives.movement import CONCAT, broadcast, narrow, reshape, unbroadcast
from odin.graph.primitives.reductions import ARGSORT, CUMSUM
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

_DEFAULT_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}


class Run(NamedTuple):
    """A cell's `outputs`, `(time, rows, units)`, and its `lasts`, each `(1, rows, units)`.

    Both mean nothing where a row ran no step.
    """

    outputs: Tensor
    lasts: list[Tensor]


class Schedule:
    """Which of `length` steps each row runs: those with its flag in `mask`, or else all.

    ONNX's cells take only a length for each row, so a row's valid steps are moved to its front.
    """

    def __init__(self, length: Dim, reverse: bool, mask: Tensor | None) -> None:
        self.length, self.reverse = length, reverse
        self.mask = None if mask is None else reshape(mask, (length, sizes.product(mask.dims[1:])))

    @functools.cached_property
    def _flags(self) -> Tensor:
        assert self.mask is not None
        return cast(self.mask, "int32")

    @functools.cached_property
    def _counts(self) -> Tensor:
        """For each time and row, its valid steps up to and with that time."""
        return CUMSUM(self._flags, axis=0)

    @functools.cached_property
    def lengths(self) -> Tensor:
        """The number of valid steps in each row."""
        like = argument(self._flags.dims[1:], "int32")
        return onnx("ReduceSum", like, self._flags, vector(0), keepdims=0)

    def packed(self, stack: Tensor) -> Tensor:
        """`stack`, with the valid steps of each row first."""
        return stack if self.mask is None else _at(stack, ARGSORT(-self._flags, axis=0))

    def unpacked(self, stack: Tensor) -> Tensor:
        """Undo `packed`. A masked step gets the element of the last valid one that ran."""
        if self.mask is None:
            return stack
        earlier = self._counts - self._flags
        return _at(stack, earlier if self.reverse else K.maximum(self._counts - 1, 0))

    def held(self, outputs: Tensor, first: Tensor) -> Tensor:
        """The state after each step, masked or not, from a cell's `outputs`."""
        has_begun = self._counts - self._flags < self.lengths if self.reverse else self._counts > 0
        return K.where(has_begun[..., None], outputs, first)  # type: ignore[no-any-return]

    def final(self, last: Tensor, first: Tensor) -> Tensor:
        """The state after all steps, which is `first` in a row that ran none."""
        if self.mask is not None:
            return K.where(self.lengths[:, None] > 0, _dropped(last, 0), first)  # type: ignore[no-any-return]
        if _is_positive(self.length):
            return _dropped(last, 0)
        both = CONCAT(_stacked(first), last, axis=0)
        return GATHER(both, size_tensor(sizes.minimum(self.length, 1)), batch=0)


def run_cell(
    cell: StockCell, inputs: Mapping[Tensor, Tensor], firsts: Sequence[Tensor], schedule: Schedule
) -> Run:
    """Run `cell` from the states `firsts`. `inputs` has each input of its gates, for all steps."""
    length, (rows, units) = schedule.length, firsts[0].dims
    parts = [reshape(x, (length, rows, x.dims[-1])) for x in inputs.values()]
    x = schedule.packed(CONCAT(*parts, axis=2) if len(parts) > 1 else parts[0])
    x = _with_a_row(x, 1)
    lengths = ABSENT if schedule.mask is None else _with_a_row(schedule.lengths, 0)
    if cell.kind == "GRU" and lengths is ABSENT and not _is_positive(length):
        # Without lengths, ONNX Runtime's GRU ends the process if it gets no steps.
        lengths = broadcast(cast(vector(length), "int32"), x.dims[1:2])
    starts = [ABSENT if _is_zero(first) else _with_a_row(_stacked(first), 1) for first in firsts]
    operands = [x, *_weights(cell, [*inputs]), lengths, *starts]
    if cell.peepholes is not None:
        operands.append(_constant(cell.peepholes))
    options: dict[str, object] = {"hidden_size": units}
    if schedule.reverse:
        options["direction"] = "reverse"
    if cell.activations != _DEFAULT_ACTIVATIONS[cell.kind]:
        options["activations"] = tuple(cell.activations)
    if cell.hidden_bias is not None:
        options["linear_before_reset"] = 1
    shapes = [(length, 1, x.dims[1], units), *[(1, x.dims[1], units)] * len(firsts)]
    stack, *lasts = (
        onnx(cell.kind, argument(dims, x.dtype), *operands, result=(i, len(shapes)), **options)
        for i, dims in enumerate(shapes)
    )
    outputs = narrow(_dropped(stack, 1), 1, 0, rows)
    return Run(schedule.unpacked(outputs), [narrow(last, 1, 0, rows) for last in lasts])


def _with_a_row(x: Tensor, axis: int) -> Tensor:
    """`x`, or else one row of zeros: ONNX Runtime's cells end the process if they get no rows."""
    rows = x.dims[axis]
    if _is_positive(rows):
        return x
    margins = K.maximum(vector(0, 1) - vector(rows), 0)
    like = argument(resized(x.dims, axis, sizes.maximum(rows, 1)), x.dtype)
    return onnx("Pad", like, x, margins, ABSENT, vector(axis))


def _weights(cell: StockCell, inputs: Sequence[Tensor]) -> list[Tensor]:
    """ONNX's `W`, `R` and `B`."""
    units = len(cell.gates[0].bias)
    blocks = [
        [gate.inputs.get(x, np.zeros((x.shape[-1] or 0, units))) for gate in cell.gates]
        for x in inputs
    ]
    hidden_biases = np.zeros((len(cell.gates), units))
    if cell.hidden_bias is not None:
        hidden_biases[-1] = cell.hidden_bias
    return [
        _constant(np.block(blocks).T),
        _constant(np.hstack([gate.recurrent for gate in cell.gates]).T),
        _constant(np.hstack([*(gate.bias for gate in cell.gates), *hidden_biases])),
    ]


def _constant(array: np.ndarray) -> Tensor:
    """With the axis that ONNX has for directions."""
    return K.constant(array[None], "float32")


def _is_positive(size: Dim) -> bool:
    return sizes.is_nonnegative(size - 1)


def _stacked(state: Tensor) -> Tensor:
    return reshape(state, (1, *state.dims))


def _dropped(x: Tensor, axis: int) -> Tensor:
    return onnx("Squeeze", argument(x.dims[:axis] + x.dims[axis + 1 :], x.dtype), x, vector(axis))


def _is_zero(x: Tensor) -> bool:
    source = unbroadcast(x)
    return source.op is CONSTANT and not source.attrs["value"].any()


def _at(stack: Tensor, times: Tensor) -> Tensor:
    """`stack[times[t, row], row]`, by whole rows of one table, which is the quickest gather."""
    length, rows, width = stack.dims
    positions = cast(times, "int64") * size_tensor(rows) + IOTA(size=rows)
    return GATHER(reshape(stack, (length * rows, width)), positions, batch=0)
