"""A loop as a native kernel: its source, and the call that runs it on arrays."""

import ctypes
import math
import struct
import time
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from odin.graph.loops.rows import Rows
from odin.graph.primitives.products import CONTRACT, DOT
from odin.graph.primitives.reductions import SHORT_SUM, SUM
from odin.graph.primitives.scan import Loop
from odin.graph.sizes import Dim
from odin.native.body import STEP, Body
from odin.native.layout import LINE, Layout
from odin.native.runtime import ELEMENT_WORK, Resources, address
from odin.native.source import is_product, write_kernel
from odin.native.stages import Stages

_BLOCK_ROWS = 48  # rows that go through time together; enough to pay for reading the weights
_CHUNK_ROWS = 256  # rows times steps in the products before and after the steps
_CHUNK_BYTES = 1 << 22
_BRIEF_WORK = 1 << 24  # ends soon, even if all of it is the slowest of functions
_BRIEF_SECONDS = 0.1
_STEP_WORK = 256  # that even the smallest step takes


class LoopKernel:
    """Runs `loop` from the values of `arguments`, then of the matrices in `packed` (packed)."""

    library: ctypes.CDLL

    def __init__(self, loop: Loop) -> None:
        self.loop, self._body = loop, Body(loop)
        stages = Stages(self._body)
        self._layout = Layout(stages)
        self.arguments, self.packed = self._layout.arguments, self._layout.packed
        self.product_dtypes = sorted({x.dtype for x in self._body.order if is_product(x)})
        self.products_per_step = sum(map(is_product, stages.phases[STEP]))
        self.splits_rows = bool(self._body.rows)
        self.source = write_kernel(stages, self._layout, self.product_dtypes)

    def bind(
        self,
        size_of: Callable[[Dim], int],
        length: int,
        batch_major: Container[int],
        resources: Resources,
    ) -> Callable[..., list[np.ndarray]]:
        """The function for one shape signature.

        The results whose positions are in `batch_major` get memory with their first two axes
        exchanged, so that they are contiguous once transposed.
        """
        loop, body, memory = self.loop, self._body, resources.memory
        extents = {(size_of(x.dims[axis]), size_of(span)) for x, (axis, span) in body.rows.items()}
        batch = next((extent for extent, span in extents if span == 1), 1)
        if any(extent != batch * span for extent, span in extents):
            raise ValueError(f"the values of loop {loop.name!r} differ in their number of rows")
        work = batch * length * self._work(size_of)
        tasks = max(1, min(batch, resources.tasks(work)))
        sizes, workspace_bytes = self._sizes(size_of, batch, length, tasks, resources)

        shapes = [
            (*[length] * (x in loop.sequences), *map(size_of, x.dims)) for x in self.arguments
        ]
        expected = [
            number
            for x, shape, axis in zip(self.arguments, shapes, self._layout.contiguous, strict=False)
            for number in (len(shape), axis, np.dtype(x.dtype).itemsize, *shape)
        ]
        allocators = []
        for index, y in enumerate(loop.results):
            shape = tuple(map(size_of, y.dims))
            if index >= len(loop.nexts) + len(loop.outputs):
                allocators.append(memory.allocator(shape, y.dtype))
            elif index >= len(loop.nexts):
                turned = index in batch_major and body.rows.get(body.loop.results[index]) == Rows(0)
                turned = turned and min(batch, length) > 1
                shape = (shape[0], length, *shape[1:]) if turned else (length, *shape)
                allocators.append(_then(memory.allocator(shape, y.dtype), _swapped, turned))
            else:
                allocators.append(memory.allocator(shape, y.dtype))
        allocators.append(memory.allocator((tasks * workspace_bytes + LINE,), np.uint8))

        count = len(self.arguments) + len(self.packed) + len(allocators)
        finish = address(self.library.odin_finish) if hasattr(self.library, "odin_finish") else 0
        header = [resources.pool, id(np.ndarray), address(self.library.odin_run), finish]
        header += [tasks, len(self.arguments), count, len(sizes)]
        plan = np.array(header + sizes + expected, np.int64).tobytes()
        start, pointers = resources.drivers.odin_loop, struct.Struct(f"{count}P").pack

        def run(*inputs: Any, plan: Any = plan) -> list[np.ndarray]:
            results = [allocate() for allocate in allocators]
            while refused := start(plan, pointers(*map(id, inputs), *map(id, results))):
                i = refused - 1
                converted = np.array(inputs[i], self.arguments[i].dtype, order="C")
                assert converted.shape == shapes[i]
                inputs = (*inputs[:i], converted, *inputs[refused:])
            results.pop()
            return results

        return run if work < _BRIEF_WORK else _stoppable(run, plan, len(header))

    def _work(self, size_of: Callable[[Dim], int]) -> int:
        """The cost of one step of one row, in multiply-adds."""
        work = _STEP_WORK
        for node in self._body.order:
            if node.op in (DOT, CONTRACT):
                elements = math.prod(map(size_of, self._body.local(node.inputs[0])))
                work += elements * size_of(node.dims[-1])
            elif node.inputs and not node.op.view:
                work += math.prod(map(size_of, self._body.local(node))) * ELEMENT_WORK
        return work

    def _sizes(
        self,
        size_of: Callable[[Dim], int],
        batch: int,
        length: int,
        tasks: int,
        resources: Resources,
    ) -> tuple[list[int], int]:
        """What the source reads from `call->size`, and a thread's bytes of workspace."""
        buffers = self._layout.buffers
        row_bytes = [size_of(x.elements) * np.dtype(x.dtype).itemsize for x in buffers]
        share = max(1, -(-batch // tasks))
        # Without products, rows gain nothing from going together, and one alone fits the cache.
        most = _BLOCK_ROWS if self.product_dtypes else 1
        block = -(-share // -(-share // most))
        per_step = block * sum(
            n for n, x in zip(row_bytes, buffers, strict=True) if x.per == "chunk"
        )
        chunk = max(1, min(length, _CHUNK_ROWS // block, _CHUNK_BYTES // max(per_step, 1)))
        periods, unused = [], []
        for i, buffer in self._layout.spills.items():
            y, is_shared = self._body.loop.totals[i], buffer.per == "thread"
            terms = chunk * (block if is_shared else 1)  # that a chunk adds, one by one
            if y.op in (SUM, CONTRACT) and y in self._body.sunk:
                dims = self._body.local(y.inputs[0])
                axes = y.attrs["axes"] if y.op is SUM else range(len(dims) - 1)
                terms *= math.prod(size_of(dims[axis]) for axis in axes)
                terms = terms if y.op is SUM else -(-terms // SHORT_SUM)
            period = max(1, SHORT_SUM // max(terms, 1))
            chunks = -(-length // chunk) * (-(-share // block) if is_shared else 1)
            periods.append(period if chunks > period else 0)
            unused += [buffer] * (chunks <= period)
        offsets = [0]
        for n, buffer in zip(row_bytes, buffers, strict=True):
            copies = {"thread": 1, "row": block, "chunk": block * chunk}[buffer.per]
            copies *= buffer not in unused
            offsets.append(offsets[-1] + -(-n * copies // LINE) * LINE)
        total = offsets.pop()
        libraries = [resources.products[dtype] for dtype in self.product_dtypes]
        functions = [address(f) for x in libraries for f in (x.odin_multiply, x.odin_accumulate)]
        free = map(size_of, self._layout.names.parameters)
        return [0, batch, length, block, chunk, total, *functions, *offsets, *periods, *free], total


def _stoppable(run: Callable[..., Any], plan: bytes, stop: int) -> Callable[..., Any]:
    """`run` in another thread, so that this one sees Ctrl-C and can set word `stop` of the plan.

    That costs a little, so it is left out while the calls prove to be brief.
    """
    seconds = math.inf

    def in_another_thread(*inputs: Any) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        words = (ctypes.c_int64 * (len(plan) // 8)).from_buffer_copy(plan)
        with ThreadPoolExecutor(1) as helper:
            try:
                return helper.submit(run, *inputs, plan=words).result()
            finally:
                words[stop] = 1

    def timed(*inputs: Any) -> Any:
        nonlocal seconds
        start = time.perf_counter()
        results = (run if seconds < _BRIEF_SECONDS else in_another_thread)(*inputs)
        seconds = time.perf_counter() - start
        return results

    return timed


def _then(
    allocate: Callable[[], np.ndarray], finish: Callable[[np.ndarray], np.ndarray], wanted: bool
) -> Callable[[], np.ndarray]:
    return (lambda: finish(allocate())) if wanted else allocate


def _swapped(array: np.ndarray) -> np.ndarray:
    return array.swapaxes(0, 1)
