"""One pass of Stockham's FFT on complex points, and its lowering to the IR.

Before a pass, `done` transforms of equal length are left to do. It splits each into `radix` shorter
ones, by a **butterfly**: the transform of `radix` points, each result times a **twiddle** factor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from odin.graph.primitives.definition import Primitive
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Expression, Statement, apply
from odin.native.lower.nests import Elements, Storage, indices

# (..., 2 * points) -> the same, from the `Layout` that it `reads` to the one that it `writes`.
# All but the last pass also take their twiddles: (2, radix - 1, points // done // radix), flat.
BUTTERFLIES = Primitive(
    "butterflies",
    lambda rule, x, *twiddles, **_: (x.dims, x.dtype),
    ties=lambda node: [[*range(node.ndim - 1), None], [None]][: len(node.inputs)],
    listed=False,
)


class Layout(NamedTuple):
    """How far it is to the imaginary part, to the next transform, and to its next point."""

    part: int
    transform: int
    point: int

    def at(self, part: int, transform: Dim, point: Dim) -> Dim:
        """The position of a number along the last axis."""
        return part * self.part + transform * self.transform + point * self.point


Complex = Sequence[Expression]  # the real part, and the imaginary part


def lower_butterflies(storage: Storage, node: Tensor) -> list[Statement]:
    """Each butterfly stays in registers, and each lane has one of its own."""
    radix, done, reads, writes = (node.attrs[x] for x in ("radix", "done", "reads", "writes"))
    *leading, numbers = storage.dims(node)
    length = numbers // (2 * done * radix)  # of the transforms that it leaves
    dims = (*leading, *((done, length) if done < length else (length, done)))  # lanes go last
    *outer, short, long = index = indices(dims)
    transform, point = (short, long) if done < length else (long, short)
    work, (x, *twiddles) = Elements(storage), node.inputs

    points = [
        [work.value(x, (*outer, reads.at(part, transform, point + k * length))) for part in (0, 1)]
        for k in range(radix)
    ]
    for j, result in enumerate(_transformed(work, points)):
        if j and twiddles:
            rows = j - 1, j - 1 + radix - 1
            result = _times(result, [work.value(twiddles[0], (i * length + point,)) for i in rows])
        for part in 0, 1:
            at = writes.at(part, transform + j * done, point)
            work.write(storage.places[node], (*outer, at), result[part])
    return work.over(index, dims)


def _times(a: Complex, b: Complex) -> Complex:
    real = apply("fma", a[0], b[0], apply("negative", apply("multiply", a[1], b[1])))
    return real, apply("fma", a[0], b[1], apply("multiply", a[1], b[0]))


def _transformed(work: Elements, points: Sequence[Complex]) -> list[Complex]:
    """The transform of a few points. Points `k` and `-k` share their factors, as results do."""
    count = len(points)
    paired = range(1, (count + 1) // 2)
    unpaired = [0] if count % 2 else [0, count // 2]

    def combined(terms: Sequence[tuple[float, Complex]]) -> Complex:
        parts = (_weighted_sum([(factor, z[part]) for factor, z in terms]) for part in (0, 1))
        return [work.define("point", x) if isinstance(x, ir.Apply) else x for x in parts]

    sums = {k: points[k] for k in unpaired}
    sums |= {k: combined([(1, points[k]), (1, points[-k])]) for k in paired}
    differences = {k: combined([(1, points[k]), (-1, points[-k])]) for k in paired}
    results: dict[int, Complex] = {}
    for j in range(count // 2 + 1):
        angle = math.tau * j / count
        results[j] = even = combined([(math.cos(angle * k), z) for k, z in sums.items()])
        if j in paired:
            odd = combined([(math.sin(angle * k), z) for k, z in differences.items()])
            results[j] = apply("add", even[0], odd[1]), apply("subtract", even[1], odd[0])
            results[count - j] = apply("subtract", even[0], odd[1]), apply("add", even[1], odd[0])
    return [results[j] for j in range(count)]


def _weighted_sum(terms: Sequence[tuple[float, Expression]]) -> Expression:
    """The sum of each factor times its value. The first factor is not 0, and 1 costs nothing."""
    (factor, total), *others = terms
    if factor != 1:
        total = apply("multiply", ir.Number(factor, total.dtype), total)
    for factor, x in others:
        if abs(factor) == 1:
            total = apply("add" if factor > 0 else "subtract", total, x)
        elif abs(factor) > 1e-9:
            total = apply("fma", ir.Number(factor, x.dtype), x, total)
    return total
