"""A loop as a native kernel, and what each call decides: its blocks and chunks."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from odin.graph import costs
from odin.graph.long_sums import SHORT_SUM
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import RESULT, Loop
from odin.graph.tensor import Tensor
from odin.native.cpu.memory import Memory
from odin.native.cpu.register_kernels import RegisterKernel, RegisterKernels
from odin.native.cpu.runtime import Kernel, Resources, packed_size
from odin.native.cpu.work_split import divide, step_work
from odin.native.ir import Barrier, text
from odin.native.loop.body import Body, SizeOf, result_shapes
from odin.native.loop.plan import plan_loop
from odin.native.loop.storage import LINE, CallStorage

_BLOCK_ROWS = 48  # rows that go through time together; enough to pay for reading the weights
_OVERLAPPING_ROWS, _OVERLAPPING_ELEMENTS = 8, 128  # enough for the processor to overlap steps
_STAGGER = 10  # cache lines
_CHUNK_ROWS = 256  # rows times steps in the products before and after the steps
_CHUNK_BYTES = 1 << 22
_TERMS_BESIDE_PRODUCTS = 8  # that a row's step may add to a total, before chunks get shorter


class LoopKernel(Kernel):
    """Runs `loop` from the values of `arguments`, then of the matrices in `packed` (packed).

    It gives the loop's results, and then its workspace.
    """

    def __init__(self, loop: Loop, has_caches: bool = True) -> None:
        self.loop, self._body = loop, Body(loop, has_caches=has_caches)
        self._storage = CallStorage(self._body)
        self.arguments, self.packed = self._storage.arguments, self._storage.packed
        self.splits_rows = bool(self._body.rows)
        split = "rows split over threads" if self.splits_rows else "on one thread"
        self.mapping = f"native kernel, {split}"
        self.plan = plan_loop(self._storage)
        self._register_kernels: RegisterKernels | None = None

    def bind(
        self,
        size_of: SizeOf,
        length: int,
        batch_major: Mapping[int, bool],
        resources: Resources,
        flushes: bool = True,
    ) -> Callable[..., list[np.ndarray]]:
        """The function for one shape signature.

        `batch_major` says, for the results whose layout matters to their readers, whether their
        memory has the rows first. With `flushes`, subnormals become 0.
        """
        body, loop, memory = self._body, self._body.loop, resources.memory
        batch = body.batch(size_of)
        tasks, product_threads = divide(body, size_of, batch, length, resources)
        kernel = self._in_registers(size_of, -(-batch // tasks), length, resources)
        if kernel is not None:
            tasks = min(tasks, -(-batch // kernel.rows))
        integers = self.integers(size_of, batch, length, tasks, kernel)
        integers["product_threads"] = product_threads

        made = result_shapes(loop, size_of, length)
        allocators = [memory.allocator(s, y.dtype) for s, y in zip(made, loop.results, strict=True)]
        for i in loop.named_results(range(len(made))).stacks:
            y = loop.results[i]
            # In registers, rows go through time one by one, or are transposed along time.
            is_a_vector = kernel and math.prod(made[i][1:]) == batch == kernel.rows
            by_rows = batch_major.get(i, kernel is not None and not is_a_vector)
            if loop.limit is not None:  # the steps that are skipped then cost nothing
                allocators[i] = functools.partial(np.zeros, made[i], y.dtype)
            elif by_rows and (place := body.rows.get(y)) and place.inner == 1:
                allocators[i] = _rows_first(memory, made[i], y.dtype, place.axis + 1)
        workspace = (tasks * integers["workspace_bytes"] + LINE,)
        allocators.append(memory.allocator(workspace, "bool"))

        def shape(x: Tensor) -> tuple[int, ...]:
            own = tuple(map(size_of, x.dims))
            return (length, *own) if x in loop.sequences else own

        packed = [(packed_size(shape(x), x.dtype),) for x in self.packed]
        shapes = [*map(shape, self.arguments), *packed, *made, workspace]
        count = 1 + sum(isinstance(x, Barrier) for x in self.plan.body)
        parts = [(kernel or self).library[f"odin_part{i}"] for i in range(count)]
        run = resources.bind(parts, self.plan.interface, integers, shapes, allocators, flushes)
        wanted = result_shapes(self.loop, size_of, length)
        return run if wanted == made else _reshaped(run, [*wanted, workspace])

    def work(self, size_of: SizeOf) -> int:
        """The cost of one step of one row, in multiply-adds."""
        own, products = step_work(self._body, size_of)
        return own + sum(products)

    def _in_registers(
        self, size_of: SizeOf, rows: int, length: int, resources: Resources
    ) -> RegisterKernel | None:
        """The build with its states in registers that a task of `rows` gains by, if any does."""
        own, products = step_work(self._body, size_of)
        if rows * length * own <= costs.BUILD_WORK:
            return None
        if self._register_kernels is None:
            vector_bytes = resources.drivers.odin_vector_bytes()
            top = self._storage.levels[0]
            self._register_kernels = RegisterKernels(self.plan, top, vector_bytes)
        block = _overlapping_rows(self._body, size_of)
        kernel = self._register_kernels.cheapest(rows, length, block, own, sum(products))
        return kernel if kernel is not None and kernel.is_built(resources) else None

    def integers(
        self,
        size_of: SizeOf,
        batch: int,
        length: int,
        tasks: int,
        kernel: RegisterKernel | None = None,
    ) -> dict[str, int]:
        """The value of each integer of the plan, or of that of `kernel`."""
        storage, share = self._storage, max(1, -(-batch // tasks))
        row_bytes = {
            x: size_of(x.elements) * np.dtype(x.buffer.dtype).itemsize for x in storage.scratch
        }
        height = _least_height(storage, size_of)
        most = -(-_BLOCK_ROWS // height)
        most = most if self._body.has_products else _overlapping_rows(self._body, size_of)
        block = -(-share // -(-share // most))
        chunk_rows = _CHUNK_ROWS // height
        if kernel is not None and kernel.steps.rows_in_lanes:
            block = min(share, kernel.rows)
            chunk_rows *= block  # each lane adds up its own row's terms
        elif kernel is not None:
            block = 1
        integers = {"tasks": tasks, "batch": batch, "length": length, "block": block}
        # Totals move to float64 between chunks. Products need long ones, so they allow more terms.
        spilled = [self._body.loop.totals[i] for i in storage.spills]
        terms = max((_additions(self._body, y, 1, size_of) for y in spilled), default=1)
        terms = max(1, terms // (_TERMS_BESIDE_PRODUCTS if self._body.products else 1))
        copies = {"task": 1, "row": block}
        for level in storage.levels:
            name, steps = text(level.chunk), size_of(level.length) if level.suffix else length
            per_step = block * sum(n for x, n in row_bytes.items() if x.per == name)
            steps = min(steps, chunk_rows // (block if level.suffix else block * terms))
            integers[name] = max(1, min(steps, _CHUNK_BYTES // max(per_step, 1)))
            copies[name] = block * integers[name]
        chunk = integers["chunk"]
        integers |= {name: size_of(size) for size, name in storage.parameters.items()}
        for i, wide in storage.spills.items():
            rows, blocks = (block, -(-share // block)) if wide.per == "task" else (1, 1)
            additions = _additions(self._body, self._body.loop.totals[i], chunk * rows, size_of)
            period = max(1, SHORT_SUM // max(1, additions))
            integers[f"period{i}"] = period * (-(-length // chunk) * blocks > period)
            row_bytes[wide] *= bool(integers[f"period{i}"])
        offset = 0
        for x, n in row_bytes.items():
            integers[f"{x.buffer.name}_offset"] = offset
            # With room for a whole last vector of float64.
            lines = -(-n * copies[x.per] // (2 * LINE)) * 2
            # A processor mistakes addresses that are whole pages apart for each other.
            offset += (lines + _STAGGER * (lines >= 32)) * LINE
        return integers | {"workspace_bytes": offset + (kernel.steps.bytes if kernel else 0)}


def _least_height(storage: CallStorage, size_of: SizeOf) -> int:
    """The fewest rows that one row of the batch gives to a product: for an image, its pixels."""
    lefts = (x.body.local(y.inputs[0]) for x in storage.levels for y in x.body.products)
    return max(1, min((math.prod(map(size_of, dims[:-1])) for dims in lefts), default=1))


def _overlapping_rows(body: Body, size_of: SizeOf) -> int:
    """A narrow row's step mostly waits for the one before. A wide row alone fits the cache."""
    widest = max(math.prod(map(size_of, body.local(x))) for x in body.order)
    return max(1, min(_OVERLAPPING_ROWS, _OVERLAPPING_ELEMENTS // max(widest, 1)))


def _additions(body: Body, total: Tensor, steps: int, size_of: SizeOf) -> int:
    """How often an element of `total` is added to, in this many steps of a row."""
    if total not in body.shared_totals:
        return steps
    if total.op is RESULT:
        (scan,), inner = total.inputs, body.inner[total.inputs[0]]
        own = inner.loop.results[total.attrs["index"]]
        return steps * _additions(inner, own, size_of(scan.attrs["length"]), size_of)
    dims = list(map(size_of, body.local(total.inputs[0])))
    if total.op is SUM:  # the last axes are added up in a register
        axes = total.attrs["axes"]
        last = max((axis for axis, n in enumerate(dims) if n != 1 and axis not in axes), default=0)
        return steps * math.prod(dims[axis] for axis in axes if axis < last)
    return -(-steps * math.prod(dims[:-1]) // SHORT_SUM)  # a product adds that many at once


def _rows_first(
    memory: Memory, shape: tuple[int, ...], dtype: str, axis: int
) -> Callable[[], np.ndarray]:
    """An allocator of arrays whose memory has `axis` first."""
    if shape[axis] == 1 or math.prod(shape[:axis]) == 1:
        return memory.allocator(shape, dtype)
    allocate = memory.allocator((shape[axis], *shape[:axis], *shape[axis + 1 :]), dtype)
    order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
    return lambda: allocate().transpose(order)


def _reshaped(run: Callable[..., Any], shapes: list[tuple[int, ...]]) -> Callable[..., Any]:
    return lambda *inputs: list(map(np.reshape, run(*inputs), shapes))
