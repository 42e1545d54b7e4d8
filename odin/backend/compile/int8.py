"""Give quantized weights to kernels as int8, and to engines as floats.

On its way to a product a weight may be cut, joined, transposed or scaled, by the user or by a pass.
So the array that arrives there is worked out, and then taken apart again into levels and scales.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from odin.backend.compile.weights import Weights
from odin.graph import walk
from odin.graph.arrays import frozen_copy
from odin.graph.dtypes import FLOATS, INT8, LEVEL_UNIT
from odin.graph.primitives.elementwise import MULTIPLY, cast
from odin.graph.primitives.indexing import GATHER
from odin.graph.primitives.leaves import CONSTANT, QUANTIZED, VARIABLE, argument
from odin.graph.primitives.movement import BROADCAST, PAD, broadcast
from odin.graph.primitives.products import DOT
from odin.graph.primitives.scan import SCAN, Loop
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.native.cpu.runtime import QUAD

TOP_LEVEL = 127
LEAST_CHANNEL = 8  # elements; for fewer, a scale takes back much of what int8 saves
_ROUNDING = 1e-6  # of each element
_HUGE = 1e35  # from here on, a scale over `LEVEL_UNIT` may overflow
_BLOCK = 2**16  # elements that are tried at a time, so that a wrong axis fails early


class Factors(NamedTuple):
    """Floats as int8 `levels`, times a `scale` that broadcasts."""

    levels: np.ndarray
    scale: np.ndarray


def factored(array: np.ndarray) -> Factors | None:
    """`array` but for rounding, if each of its channels holds the multiples of one number."""
    if array.ndim < 2 or array.dtype.name not in FLOATS or not array.size:
        return None
    axes = range(array.ndim)
    all_but_one = [tuple(axis for axis in axes if axis != kept) for kept in reversed(axes)]
    for within in dict.fromkeys([*all_but_one, *((axis,) for axis in axes)]):
        length = math.prod(array.shape[axis] for axis in within)
        if length < LEAST_CHANNEL:
            continue
        channels = np.moveaxis(array, within, range(-len(within), 0)).reshape(-1, length)
        if (scale := _scales(channels)) is not None:
            scale = scale.reshape([1 if axis in within else array.shape[axis] for axis in axes])
            levels = levels_of(array, scale)
            spoils_counts = is_whole(array) and (levels * scale != array).any()
            return None if spoils_counts else Factors(levels, scale)
    return None


def is_whole(array: np.ndarray) -> bool:
    """Whether it holds only whole numbers. Those may be ids or counts, which must stay exact."""
    return bool((array == array.round()).all())


def levels_of(array: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """How many times each element holds its `scale`, which is 0 for a channel of zeros."""
    multiples = np.rint(array / np.where(scale == 0, 1, scale))
    return frozen_copy(multiples.clip(-TOP_LEVEL, TOP_LEVEL).astype(INT8))


def _scales(channels: np.ndarray) -> np.ndarray | None:
    """For each row, a number of which it holds only multiples, up to `TOP_LEVEL` times."""
    largest = np.abs(channels).max(1)
    if not (largest < _HUGE).all():
        return None
    scales = np.zeros_like(largest)
    for rows in np.array_split(np.flatnonzero(largest), 1 + channels.size // _BLOCK):
        for top in range(TOP_LEVEL, 0, -1):  # a slice may lack the largest level
            scales[rows] = largest[rows] / top
            multiples = channels[rows] / largest[rows, None] * top
            is_off = np.abs(multiples - np.rint(multiples)) > _ROUNDING * np.abs(multiples)
            rows = rows[is_off.any(1)]
            if not rows.size:
                break
        else:
            return None
    return scales


def for_program(outputs: list[Tensor], is_kernel: Callable[[Loop], bool]) -> list[Tensor]:
    """A graph in which each loop that `is_kernel` gets int8, and all else gets floats."""
    if not _is_quantized(outputs):
        return outputs
    rewriter = _Rewriter()

    def with_kernels(node: Tensor, inputs: list[Tensor]) -> Tensor:
        copy = walk.remake(node, inputs)
        return rewriter.loop(copy) if node.op is SCAN and is_kernel(node.attrs["loop"]) else copy

    def in_floats(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node.op is QUANTIZED:  # a variable, since engines copy a constant into their programs
            return Variable(rewriter.weights.value(node))
        return walk.remake(node, inputs)

    return walk.transform(walk.transform(outputs, with_kernels), in_floats)


def for_kernel(outputs: list[Tensor]) -> list[Tensor]:
    """A graph that runs in one kernel, and reads its quantized weights as int8."""
    return walk.transform(outputs, _Rewriter().visit) if _is_quantized(outputs) else outputs


def _is_quantized(outputs: Sequence[Tensor]) -> bool:
    return any(x.op is QUANTIZED for x in walk.toposort(outputs))


class _Rewriter:
    """Makes the nodes of a kernel read constants of int8. Each such constant is made once."""

    def __init__(self) -> None:
        self.weights = Weights()
        self._factors: dict[Tensor, Factors | None] = {}
        self._levels: dict[tuple[Tensor, int], Tensor] = {}

    def factors(self, x: Tensor) -> Factors | None:
        """Those of `x`, if it follows from quantized weights and from nothing that can change."""
        if x not in self._factors:
            ops = {y.op for y in walk.toposort([x])} if self._is_folded(x) else set()
            is_fixed = QUANTIZED in ops and VARIABLE not in ops
            self._factors[x] = factored(self.weights.value(x)) if is_fixed else None
        return self._factors[x]

    def _is_folded(self, node: Tensor) -> bool:
        return node in self.weights and node.op is not BROADCAST

    def visit(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        """`node` on `inputs`. A product or a lookup is scaled as a whole, where it can be."""
        node = walk.remake(node, inputs)
        if self._is_folded(node):
            return node
        if node.op is SCAN:
            return self.loop(node)
        weights = node.op.weights(node) if node.op in (DOT, GATHER) else None
        if weights is not None and node.dtype == "float32" and (found := self.factors(weights)):
            return self._product(node, found) if node.op is DOT else self._lookup(node, found)
        widened = self._widened if node.op.product or node.op is GATHER else self._through_views
        return walk.remake(node, [widened(x) for x in inputs])

    def loop(self, scan: Tensor) -> Tensor:
        """`scan`, whose step gets int8 in place of the invariants that have factors."""
        loop: Loop = scan.attrs["loop"]
        states, sequences, invariants = loop.named_inputs(scan.inputs)
        given = dict(zip(loop.invariants, invariants, strict=True))
        moved = {inside: x for inside, x in given.items() if self.factors(x)}
        if not moved:
            return scan
        results = walk.transform(loop.results, self.visit, dict(moved))
        arrays = (x for x in walk.toposort(results, moved.values()) if self._is_folded(x))
        passed = {x: argument(x.dims, x.dtype) for x in arrays if x.op is CONSTANT and x.dims}
        passed |= {x: inside for inside, x in moved.items()}
        loop = loop.with_results(walk.transform(results, known=dict(passed)))
        needed = set(walk.toposort(loop.results))
        given |= {inside: x for x, inside in passed.items()}
        given = {inside: x for inside, x in given.items() if inside in needed}
        loop = replace(loop, invariants=tuple(given))
        return SCAN(*states, *sequences, *given.values(), **scan.attrs | {"loop": loop})

    def _product(self, node: Tensor, factors: Factors) -> Tensor:
        x, matrix = node.inputs
        scale = factors.scale.ravel()
        if len(factors.scale) > 1:  # the weights are tied to those of another product
            largest = scale.max(keepdims=True)
            x = _scaled(x, _constant(scale / np.where(largest == 0, 1, largest)))
            scale = largest
        terms = len(factors.levels)
        if spare := -terms % QUAD:
            x = PAD(x, axis=x.ndim - 1, start=0, step=1, size=terms + spare)
        y = DOT(x, self._levels_of(matrix, factors, spare))
        return _scaled(y, _constant(scale / LEVEL_UNIT))

    def _lookup(self, node: Tensor, factors: Factors) -> Tensor:
        table, indices = node.inputs
        scale = np.broadcast_to(factors.scale, (len(factors.levels), *factors.scale.shape[1:]))
        rows = GATHER(self._levels_of(table, factors), indices, batch=0)
        return _scaled(rows, GATHER(_constant(scale), indices, batch=0))

    def _through_views(self, x: Tensor) -> Tensor:
        """A part that is too small for scales, as a tap of a depthwise filter, stays a view."""
        if self._is_folded(x) and x.op.view and not self.factors(x):
            return walk.remake(x, [self._through_views(x.inputs[0])])
        return self._widened(x)

    def _widened(self, x: Tensor) -> Tensor:
        if (factors := self.factors(x)) is None:
            return x
        return _scaled(cast(self._levels_of(x, factors), x.dtype), _constant(factors.scale))

    def _levels_of(self, x: Tensor, factors: Factors, spare_rows: int = 0) -> Tensor:
        if (x, spare_rows) not in self._levels:
            widths = [(0, spare_rows)] + [(0, 0)] * (x.ndim - 1)
            self._levels[x, spare_rows] = _constant(np.pad(factors.levels, widths))
        return self._levels[x, spare_rows]


def _constant(array: np.ndarray) -> Tensor:
    return CONSTANT(value=frozen_copy(array))


def _scaled(x: Tensor, scale: Tensor) -> Tensor:
    return MULTIPLY(x, broadcast(scale, x.dims))
