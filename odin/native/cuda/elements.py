"""Kernels in which each thread has elements of its own: maps, and loops with no product."""

import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import cupy

from odin.graph import walk
from odin.graph.primitives.movement import BROADCAST, RESHAPE
from odin.graph.primitives.scan import Loop
from odin.graph.sizes import Dim, Dims, Size
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.cuda.device import CudaKernel, Gpu, call_struct
from odin.native.cuda.printer import Entry
from odin.native.cuda.threads import THREAD, shared_out, with_one_lane
from odin.native.ir import TASK, TASKS, Statement, variable
from odin.native.loop.body import SizeOf, result_shapes
from odin.native.lower.nests import Elements, Place, dense_strides, indices

_LENGTH, _COUNT, _TIME = map(variable, ("length", "s", "t"))
_MAP_THREADS, _LOOP_THREADS = 256, 64  # small blocks spread a few long threads over more processors
_MOST_NODES = 300  # of a step: bounds the recursion that lowers it, and the registers


def _extents(node: Tensor) -> Dims:
    return tuple(size for size in node.dims if size != 1)


def is_in_place(node: Tensor) -> bool:
    """Whether each element of `node` follows from the same element of its inputs."""
    is_renamed = node.op in (RESHAPE, BROADCAST) and _extents(node) == _extents(node.inputs[0])
    return node.op.elementwise or is_renamed


def is_lazy(node: Tensor) -> bool:
    """Whether each element of `node` follows from one element of each input."""
    return is_in_place(node) or not node.inputs or (node.op.view and node.op is not RESHAPE)


def have_one_shape(loop: Loop, nodes: Sequence[Tensor]) -> bool:
    """Whether `nodes` of the body have the same extents, if perhaps under other names."""
    meetings = [(x, *x.inputs) for x in walk.body(loop) if x.op.elementwise]
    groups = [set(map(_extents, x)) for x in (*meetings, *zip(loop.carries, loop.nexts))]  # noqa: B905
    same = set(map(_extents, nodes[:1]))
    while more := [x for x in groups if x & same and not x <= same]:
        same.update(*more)
    return same.issuperset(map(_extents, nodes)) and len(set(map(len, same))) == 1


def is_elementwise(loop: Loop) -> bool:
    """Whether `loop` can be an `ElementLoop`."""
    order = walk.body(loop)
    stepwise = walk.dependents(order, loop.carries).difference(loop.carries)
    return (
        not (loop.totals or loop.limit is not None or len(order) > _MOST_NODES)
        and all(is_in_place(x) if x in stepwise else is_lazy(x) for x in order)
        and have_one_shape(loop, loop.carries + loop.outputs)
    )


class _EachElement(CudaKernel):
    """A kernel on whole arrays, for which it is also the `Storage`."""

    def __init__(self) -> None:
        self.places: dict[Hashable, Place] = {}
        self._arrays: list[ir.Array] = []
        self._parameters: dict[Dim, str] = {}

    def size(self, size: Dim) -> Dim:
        if not isinstance(size, Size):
            return size
        return variable(self._parameters.setdefault(size, f"n{len(self._parameters)}"))

    def dims(self, node: Tensor) -> Dims:
        return tuple(map(self.size, node.dims))

    def _input(self, x: Tensor, timed: bool = False) -> Place:
        buffer = ir.Buffer(f"input{len(self._arrays)}", x.dtype)
        dims = (0, *x.dims) if timed else x.dims
        names = [f"{buffer.name}_stride{axis}" for axis in range(len(dims))]
        axes = {name: axis for axis, name in enumerate(names) if dims[axis] != 1}
        self._arrays.append(ir.Array(buffer, axes))
        strides = tuple(variable(name) if name in axes else 0 for name in names)
        return Place(buffer, _TIME * strides[0] if timed else 0, strides[timed:])

    def _output(self, y: Tensor, timed: bool = False) -> Place:
        buffer = ir.Buffer(f"output{len(self._arrays)}", y.dtype)
        self._arrays.append(ir.Array(buffer))
        step, *strides = dense_strides((0, *self.dims(y)))
        return Place(buffer, _TIME * step * timed, tuple(strides))

    def _finish(self, name: str, like: Tensor, body: list[Statement], threads: int) -> None:
        """Make the entry that runs `body` for each element of `like`."""
        self._like, dims = like, self.dims(like)
        pairs = zip(indices(dims), dims, strict=True)
        loops = [ir.For("axis", i, 0, n, 1, ()) for i, n in pairs if isinstance(i, Size)]
        each = shared_out(loops, TASK * threads + THREAD, TASKS * threads, with_one_lane(body))
        interface = ir.Interface(["length", *self._parameters.values()], self._arrays)
        self.entries = [Entry(name, interface, [each], threads)]

    def _bind(
        self, size_of: SizeOf, length: int, shapes: Sequence[tuple[int, ...]], gpu: Gpu
    ) -> Callable[..., list[Any]]:
        (entry,), elements = self.entries, math.prod(map(size_of, self._like.dims))
        integers = {name: size_of(size) for size, name in self._parameters.items()}
        integers["length"], blocks = length, gpu.blocks(elements, entry.threads)
        dtypes = [x.buffer.dtype for x in self._arrays[-len(shapes) :]]

        def run(*inputs: Any) -> list[Any]:
            results = list(map(cupy.empty, shapes, dtypes))
            self.launch(entry, blocks, call_struct(entry.interface, integers, [*inputs, *results]))
            return results

        return run


class Map(_EachElement):
    """Computes element-wise `results` of one shape from `operands`."""

    def __init__(
        self, name: str, results: Sequence[Tensor], operands: Sequence[Tensor], gpu: Gpu
    ) -> None:
        super().__init__()
        self.results = results
        self.places |= {x: self._input(x) for x in operands}
        work = Elements(self)
        for y in results:
            work.write(self._output(y), indices(y.dims), work.value(y, indices(y.dims)))
        self._finish(name, results[0], work.once(), min(_MAP_THREADS, gpu.threads))

    def bind(self, size_of: SizeOf, gpu: Gpu) -> Callable[..., list[Any]]:
        """The function from `operands` to `results`, for one shape signature."""
        return self._bind(size_of, 0, [tuple(map(size_of, y.dims)) for y in self.results], gpu)


class ElementLoop(_EachElement):
    """A thread takes its elements through all of time, with their states in registers."""

    mapping = "CUDA kernel, a thread for each element"

    def __init__(self, loop: Loop, gpu: Gpu) -> None:
        super().__init__()
        self.loop, self.arguments, self.packed = loop, loop.arguments, ()
        self.places |= {x: self._input(x, x in loop.sequences) for x in loop.arguments}
        first, step, last = (Elements(self, label) for label in ("first", "", "last"))
        body: list[Statement] = []
        for i, x in enumerate(loop.carries):
            state, index = Place(ir.Buffer(f"state{i}", x.dtype), 0, (0,) * x.ndim), indices(x.dims)
            body.append(ir.Local(state.buffer, 1))
            first.write(state, index, first.value(x, index))
            self.places[x] = state
            last.write(self._output(x), index, last.value(x, index))
        targets = [self.places[x] for x in loop.carries]
        targets += [self._output(y, timed=True) for y in loop.outputs]
        values = [step.value(y, indices(y.dims)) for y in loop.results]  # before any state changes
        for y, target, value in zip(loop.results, targets, values, strict=True):
            step.write(target, indices(y.dims), value)
        clock = ir.Let(_TIME, _LENGTH - 1 - _COUNT if loop.reverse else _COUNT)
        steps = ir.For("time", _COUNT, 0, _LENGTH, 1, [clock, *step.once()])
        body += [*first.once(), steps, *last.once()]
        like = (loop.carries + loop.outputs)[0]
        self._finish("odin_elements", like, body, min(_LOOP_THREADS, gpu.threads))

    def bind(
        self, size_of: SizeOf, length: int, batch_major: Container[int], gpu: Gpu
    ) -> Callable[..., list[Any]]:
        """As for `LoopKernel`."""
        run = self._bind(size_of, length, result_shapes(self.loop, size_of, length), gpu)
        return lambda *inputs: [*run(*inputs), None]
