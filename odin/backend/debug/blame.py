"""Replay a call, to find the op that first made a NaN or an infinity which reached a result.

An array that holds such values is complex here. Its real part is the value, and its imaginary part
is each element's **mark**: 0 if it is finite, and else the number of the event that made it. So
whatever moves, selects or discards elements does the same to their marks. Where marks meet, the
greatest wins: a NaN's before an infinity's, and then the earliest.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from odin.backend.actions import SizeOf
from odin.backend.debug.interpreter import Interpreter, Path, describe
from odin.graph.dtypes import FLOATS
from odin.graph.loops.analysis import Analysis
from odin.graph.origins import UNKNOWN
from odin.graph.primitives.elementwise import CHECK, IDENTITY, STOP_GRADIENT, WHERE
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import CONSTANT
from odin.graph.primitives.movement import CONCAT, PAD
from odin.graph.primitives.printing import DEBUG_PRINT
from odin.graph.tensor import Tensor

_BAND = 2**50  # marks of infinities count down from this, and those of NaN from twice this
_PASSING = (CHECK, DEBUG_PRINT, IDENTITY, STOP_GRADIENT)
_MOVING = (WHERE, GATHER, CONCAT, PAD)
NOT_FOUND = (
    "a replay of each op in NumPy stayed finite, so the order of the arithmetic decides it. Look "
    "for values near the limit of their dtype, or near the edge of a log, a root or a division"
)
_AS_WRITTEN = {"dot": "matmul", "contract": "matmul"}


class _Events(NamedTuple):
    """The elements that one run of a node made not finite. Each array has an entry for each."""

    first: int  # the number of the first of them
    node: Tensor
    path: Path
    shape: tuple[int, ...]
    positions: np.ndarray
    values: np.ndarray
    causes: np.ndarray  # the mark of the infinity that a NaN came from, or 0
    operands: list[np.ndarray]  # if the node works element by element


def is_finite(array: np.ndarray) -> bool:
    """Whether `array` holds no NaN and no infinity."""
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def locate(
    outputs: Sequence[Tensor],
    given: Mapping[Tensor, np.ndarray],
    labels: Mapping[Tensor, str],
    size_of: SizeOf,
) -> str | None:
    """Say where the first of `outputs` that is not finite became so; None if all are finite.

    `outputs` are `as_written`, and `given` has their leaves, which `labels` may name.
    """
    tracer = _NanFollower(size_of, labels)
    leaves = {x: tracer.marked(x, array) for x, array in given.items()}
    marks = (int(np.imag(y).max(initial=0)) for y in tracer.run(outputs, leaves) if _has_marks(y))
    mark = next(filter(None, marks), 0)
    return tracer.story(mark) if mark else None


def _has_marks(array: Any) -> bool:
    return bool(array.dtype.kind == "c")


class _NanFollower(Interpreter):
    def __init__(self, size_of: SizeOf, labels: Mapping[Tensor, str]) -> None:
        super().__init__(size_of)
        self.labels = labels
        self.events: list[_Events] = []
        self.count = 0

    def compute(self, node: Tensor, operands: Sequence[Any]) -> Any:
        if node.op in _PASSING:
            return operands[0]
        if node.op.view or node.op in _MOVING:
            return super().compute(node, operands)
        pairs = zip(operands, node.inputs, strict=True)
        values = [a.real.astype(x.dtype) if _has_marks(a) else a for a, x in pairs]
        return self.marked(node, np.asarray(super().compute(node, values)), operands)

    def marked(self, node: Tensor, value: np.ndarray, operands: Sequence[Any] = ()) -> np.ndarray:
        """`value` with marks: those of its `operands` where they explain it, and else new ones."""
        if node.dtype not in FLOATS or is_finite(value):
            return value
        marks = np.where(np.isfinite(value), 0, _inherited(node, value, operands)).ravel()
        flat = value.ravel()
        new = np.flatnonzero(
            np.where(np.isnan(flat), marks <= _BAND, np.isinf(flat) & (marks == 0))
        )
        if new.size:
            seen = [np.ravel(a)[new].real for a in operands if node.op.elementwise]
            self.events.append(
                _Events(self.count, node, self.path, value.shape, new, flat[new], marks[new], seen)
            )
            marks[new] = _BAND * (1 + np.isnan(flat[new])) - self.count - np.arange(new.size)
            self.count += new.size
        result = value.astype(np.complex128)
        result.imag = marks.reshape(value.shape)
        return result

    def story(self, mark: int) -> str:
        """How the element with this mark came about."""
        number = -mark % _BAND
        events = self.events[bisect.bisect(self.events, number, key=lambda e: e.first) - 1]
        node, i = events.node, number - events.first
        index = tuple(map(int, np.unravel_index(events.positions[i], events.shape)))
        value = f"{'NaN' if np.isnan(events.values[i]) else events.values[i]}"
        if not node.inputs and node.op is not CONSTANT:
            holder = self.labels.get(node, repr(node))
            return f"{holder} holds {value}" + (f" at index {index}" if index else "")

        origin = node.origin or UNKNOWN
        name = origin.gradient_of or node.op.name
        name = _AS_WRITTEN.get(name, name)
        if node.op is CONSTANT:
            parts = [f"a constant holds {value}"]
        elif origin.gradient_of:
            parts = [f"the gradient of {name} made {value} in the backward pass"]
        else:
            operands = " and ".join(f"{a[i]:.6g}" for a in events.operands)
            parts = [f"{name} made {value}{operands and ' from '}{operands} in the forward pass"]
        if events.path or origin.unrolled:
            parts.append(f"in {describe(events.path, origin.unrolled)}")
        if (row := self._row(node, events.path, index)) is not None:
            parts.append(f"row {row}")
        if index:
            parts.append(f"index {index}")
        if origin.within:
            parts.append(f"in {origin.within.co_qualname}")
        text = ", ".join([*parts, f"at {origin.line()}"])
        return f"{self.story(int(events.causes[i]))}; then {text}" if events.causes[i] else text

    def _row(self, node: Tensor, path: Path, index: tuple[int, ...]) -> int | None:
        """The row of an element, by the outermost loop whose rows are independent."""
        for loop, *_ in path:
            if rows := Analysis(loop).rows:
                found = rows.get(node)
                return None if found is None else index[found.axis] // self.size_of(found.inner)
        states = [x.dims[0] for loop, *_ in path[:1] for x in loop.carries if x.dims]
        return index[0] if index and node.dims[0] in states else None


def _inherited(node: Tensor, value: np.ndarray, operands: Sequence[Any]) -> np.ndarray:
    """For each element of a node, the greatest mark among the elements that it is made from."""
    found = np.zeros(value.shape, np.int64)
    for i, operand in enumerate(operands):
        if _has_marks(operand):
            ties = node.op.ties(node)[i] if node.op.ties else [None] * operand.ndim
            mixed = tuple(axis for axis, target in enumerate(ties) if target is None)
            kept = [target for target in ties if target is not None]
            marks = np.max(operand.imag, mixed, initial=0).astype(np.int64)
            others = tuple(axis for axis in range(node.ndim) if axis not in kept)
            marks = np.expand_dims(np.transpose(marks, np.argsort(kept)), others)
            found = np.maximum(found, marks)
    return found
