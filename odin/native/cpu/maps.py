"""Element-wise work and reductions as one kernel, whose plan depends on no shape or stride."""

import functools
import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import numpy as np

from odin.graph import walk
from odin.graph.costs import ELEMENT_WORK
from odin.graph.dtypes import FLOATS
from odin.graph.long_sums import accumulator
from odin.graph.primitives.reductions import MAX, PROD, SUM
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.cpu.convention import address
from odin.native.cpu.runtime import MAP_HEADER, MAP_RUN, Kernel, Resources
from odin.native.lower.fuser import Write
from odin.native.lower.nests import COMBINE, Elements, Place, identity, indices, lower_nest

MOST_OPERANDS = 48  # the driver keeps a run of each on the stack
_UFUNCS: dict[Any, np.ufunc] = {SUM: np.add, PROD: np.multiply, MAX: np.maximum}
_LARGE_RESULT = 4096
_RUN = (ir.variable("n"),)


class _SpanStorage:
    """The storage of a run of `n` adjacent elements, which is all that the driver shows."""

    def __init__(self) -> None:
        self.places: dict[Hashable, Place] = {}

    def dims(self, node: Tensor) -> Dims:
        return _RUN

    def size(self, size: Dim) -> Dim:
        return size


class MapKernel(Kernel):
    """Computes `results` from the nodes of `given` that they read, which it lists in `operands`.

    Each result is element-wise work on one shape, or a reduction of such work. Operands need only
    broadcast to that shape.
    """

    def __init__(self, results: Sequence[Tensor], given: Container[Tensor]) -> None:
        self.outputs = [y for y in results if y.op not in COMBINE]
        self.reductions = [y for y in results if y.op in COMBINE]
        self.results = self.outputs + self.reductions
        self._values = self.outputs + [y.inputs[0] for y in self.reductions]
        self._nodes = walk.toposort(self._values, given)
        self.operands = [x for x in self._nodes if x in given]
        self.dims: Dims = self._values[0].dims
        self.operations = len(self._nodes) - len(self.operands) + len(self.reductions)

    @functools.cached_property
    def plan(self) -> ir.Plan:  # type: ignore[override]
        """The work on one run. A reduction's terms wait in a buffer, and are combined after it."""
        run, body, integers = _SpanStorage(), [], ["n"]
        buffers = [
            ir.Buffer(f"array{i}", x.dtype) for i, x in enumerate(self.operands + self.results)
        ]
        for x, buffer in zip(self.operands, buffers, strict=False):
            run.places[x] = Place(buffer, 0, (int(bool(x.dims)),))
        combined: list[ir.Statement] = []
        for i, (y, buffer) in enumerate(
            zip(self.results, buffers[len(self.operands) :], strict=True)
        ):
            is_reduction = y.op in COMBINE
            run.places[i] = Place(
                ir.Buffer(f"terms{i}", y.dtype) if is_reduction else buffer, 0, (1,)
            )
            if is_reduction:
                integers += [f"stride{i}", f"bytes{i}"]
                body.append(ir.Local(run.places[i].buffer, MAP_RUN))
                combined += _combine(run, i, y, buffer)
        nest = lower_nest(run, [Write(x, i) for i, x in enumerate(self._values)])
        floats = sorted({x.dtype for x in self._nodes}.intersection(FLOATS))
        interface = ir.Interface(integers, list(map(ir.Array, buffers)))
        return ir.Plan(interface, floats, [*body, *nest, *combined])

    def bind(self, size_of: Callable[[Dim], int], resources: Resources) -> Callable[..., list[Any]]:
        """The function from `operands` to `results`, for one shape signature."""
        shape = tuple(map(size_of, self.dims))
        tasks = resources.tasks(math.prod(shape) * self.operations * ELEMENT_WORK)
        reduced = {axis for y in self.reductions for axis in y.attrs["axes"]}
        # An axis that no reduction runs over spares the threads a large partial result each.
        long = [axis for axis, size in enumerate(shape) if size >= 4 * tasks]
        largest = max((math.prod(map(size_of, y.dims)) for y in self.reductions), default=0)
        kept = [axis for axis in long if axis not in reduced and largest > _LARGE_RESULT]
        split = next(iter(kept + long), -1)
        tasks = 1 if split < 0 else tasks

        types = [(tuple(map(size_of, x.dims)), x.dtype) for x in self.operands + self.outputs]
        allocators = [resources.memory.allocator(shape, y.dtype) for y in self.outputs]
        for y in self.reductions:  # each has one more axis, on which a task may have its own part
            parts = (tasks if split in y.attrs["axes"] else 1, *map(size_of, y.dims))
            terms = math.prod(shape[axis] for axis in y.attrs["axes"])
            types.append((parts, accumulator(y.dtype, terms) if y.op is SUM else y.dtype))
            allocators.append(
                functools.partial(np.full, parts, identity(y.op, y.dtype), types[-1][1])
            )
        counts = map(len, (self.operands, self.outputs, self.reductions))
        header = address(self.library.odin_part0), len(shape), split, *counts
        integers = dict(zip(MAP_HEADER, header, strict=True))
        integers |= {f"size{axis}": size for axis, size in enumerate(shape)}
        arrays = []
        for i, (own, dtype) in enumerate(types):
            integers[f"bytes{i}"] = np.dtype(dtype).itemsize * bool(own)
            axes = range(len(own) - len(shape) - 1, len(own))
            strides = {f"stride{i}_{axis}": axis if axis >= 0 else None for axis in axes}
            arrays.append(ir.Array(ir.Buffer(f"array{i}", dtype), strides))
        interface, shapes = ir.Interface(list(integers), arrays), [own for own, _ in types]
        integers["tasks"] = tasks
        call = resources.bind(
            [resources.drivers.odin_map], interface, integers, shapes, allocators, False
        )

        def run(*operands: Any) -> list[Any]:
            results = call(*operands)
            for i, y in enumerate(self.reductions, len(self.outputs)):
                parts = results[i]
                total = parts[0] if len(parts) == 1 else _UFUNCS[y.op].reduce(parts)
                results[i] = np.asarray(total).astype(y.dtype, copy=False)
            return results

        return run if self.reductions else call


def _combine(run: _SpanStorage, i: int, y: Tensor, result: ir.Buffer) -> list[ir.Statement]:
    """Add a run's terms to one element of `result` or to a run of it, which may be float64."""

    def into(buffer: ir.Buffer) -> list[ir.Statement]:
        ways = []
        for stride in (1, 0):
            work, index = Elements(run), indices(_RUN)
            work.write(Place(buffer, 0, (stride,)), index, work.load(run.places[i], index), y.op)
            ways.append(work.over(index, _RUN))
        return [ir.If(ir.variable(f"stride{i}"), *ways)]

    if y.op is not SUM or y.dtype != "float32":
        return into(result)
    wide = ir.Buffer("wide", "float64")
    return [
        ir.If(ir.variable(f"bytes{i}") - 4, [ir.Carve(wide, result, 0), *into(wide)], into(result))
    ]
