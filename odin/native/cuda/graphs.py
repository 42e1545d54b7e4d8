"""A wide loop step by step: cuBLAS for each product, and kernels between them, in a CUDA graph.

A graph holds addresses. So its products touch only memory of its own, and its kernels find the
arrays of a call through a struct on the device, which each call fills anew.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import cupy
import numpy as np

from odin.graph.primitives.scan import Loop
from odin.native import ir
from odin.native.cuda import printer
from odin.native.cuda.blocks import RowKernel, evaluate
from odin.native.cuda.device import Gpu, call_struct, packed_width
from odin.native.cuda.printer import Entry
from odin.native.cuda.threads import spread, with_one_lane
from odin.native.ir import TASK, Statement, text
from odin.native.loop.body import SizeOf
from odin.native.loop.plan import BATCH, LENGTH
from odin.native.loop.steps import FIRST, Steps
from odin.native.loop.storage import ROWS, R
from odin.utils.locks import ForkSafeLock

_CUBLAS_BYTES = 4 << 20
_capturing = ForkSafeLock()  # a device has one handle of cuBLAS, which has one stream at a time


def has_cublas() -> bool:
    """Whether the binding that a `GraphLoop` needs can be imported. No other kernel needs it."""
    try:
        from nvmath.bindings import cublas  # noqa: F401
    except ImportError:
        return False
    return True


@functools.cache
def _cublas(device: int) -> tuple[Any, int]:
    """The library, and a handle for the current device. CuPy's own refuses to be captured."""
    from nvmath.bindings import cublas

    return cublas, cublas.create()


class GraphLoop(RowKernel):
    """Each row has a block in every kernel. It needs a loop with no limit and no totals."""

    mapping = "CUDA kernels and cuBLAS, step by step in a graph"

    def __init__(self, loop: Loop, gpu: Gpu) -> None:
        super().__init__(loop, gpu)
        self._plan = with_one_lane(Steps(self._storage.levels[0], LENGTH).run())
        self._carves: dict[ir.Buffer, ir.Carve] = {}
        for x in self._scratch():
            size = self._bytes(x, BATCH)
            if x.per == "task":
                near = self._in_shared(x.buffer, size)
                carve = near or self._in_workspace(x.buffer, size * BATCH, size * TASK)
            else:
                carve = self._in_workspace(x.buffer, size, 0)
            self._carves[x.buffer] = carve
        self._settled = [*self._chunks(), ir.Let(FIRST, 0), ir.Let(ROWS, BATCH)]
        self._stages: dict[int, Entry] = {}  # by the identity of a loop over rows
        self._add_stages(self._plan, [])
        self.entries = [*self._stages.values(), self._keeper()]
        self._lock, self._finished = ForkSafeLock(), None
        self._memory = functools.cache(lambda key, shape, dtype: cupy.empty(shape, dtype))

    def _add_stages(self, body: Sequence[Statement], integers: list[str]) -> None:
        for x in body:
            if isinstance(x, ir.Let):
                integers = [*integers, text(x.variable)]
            elif isinstance(x, ir.For) and x.over == "rows":
                buffers = {y.buffer for y in ir.find(x, ir.Address)}
                head = [*self._settled, *(y for y in self._carves.values() if y.buffer in buffers)]
                work: list[Any] = [*head, ir.Let(R, TASK), *spread(x.body, self._threads)]
                name, shape = f"odin_stage{len(self._stages)}", (self._threads, self._shared_bytes)
                self._stages[id(x)] = Entry(name, self._interface(), work, *shape, integers)
            elif isinstance(x, ir.For):
                self._add_stages(x.body, [*integers, text(x.variable)])
            elif isinstance(x, ir.Scope):
                self._add_stages(x.body, integers)

    def _keeper(self) -> Entry:
        """The kernel that puts the struct of a call on the device, with no transfer to wait for."""
        names, target = printer.members(self._interface()), ir.Buffer("target", "int64")
        words = (ir.Number(ir.variable(name), "int64") for name in names)
        body = [ir.Store(ir.Address(target, i), 1, word) for i, word in enumerate(words)]
        return Entry("odin_keep", ir.Interface(list(names), [ir.Array(target)]), body, 1)

    def bind(
        self, size_of: SizeOf, length: int, batch_major: Container[int], gpu: Gpu
    ) -> Callable[..., list[Any]]:
        """As for `LoopKernel`. Calls share memory, so they run one after another."""
        integers, interface = self._integers(size_of, length), self._interface()
        integers["block"], top = integers["batch"], self._storage.levels[0]
        if not integers["batch"]:
            return self._with_arrays(size_of, length, lambda arrays: None)
        workspace = cupy.empty((evaluate(self._workspace_bytes, integers),), "uint8")
        kept = cupy.empty((len(printer.members(interface)),), "int64")
        weights = {
            top.places["packed", x].buffer: self._memory(
                x, (size_of(x.dims[0]), packed_width(size_of(x.dims[1]))), x.dtype
            )
            for x in self.packed
        }
        graph = self._capture(gpu, integers, workspace, kept, weights)
        target = np.array(kept.data.ptr, np.uint64).tobytes()

        def start(arrays: list[Any]) -> None:
            words = call_struct(interface, integers, [*arrays, workspace]).tobytes() + target
            stream = cupy.cuda.get_current_stream()
            with self._lock:
                if self._finished is not None:
                    stream.wait_event(self._finished)
                for own, packed in zip(weights.values(), arrays[len(self.arguments) :]):  # noqa: B905
                    cupy.copyto(own, packed)
                self.launch(self.entries[-1], 1, np.frombuffer(words, f"V{len(words)}"))
                graph.launch()
                self._finished = stream.record()

        start.memory = kept  # type: ignore[attr-defined]
        return self._with_arrays(size_of, length, start)

    def _capture(
        self, gpu: Gpu, values: dict[str, int], workspace: Any, kept: Any, weights: dict[Any, Any]
    ) -> Any:
        """Walk the plan on the host, and record its launches."""
        own = self._memory("cuBLAS", (_CUBLAS_BYTES,), "uint8")
        stream = cupy.cuda.Stream(non_blocking=True)

        def matrix(x: ir.Address, values: dict[str, int]) -> tuple[int, int]:
            if x.buffer in weights:
                return weights[x.buffer].data.ptr, max(1, weights[x.buffer].shape[1])
            offset = self._carves[x.buffer].offset + x.offset * np.dtype(x.buffer.dtype).itemsize
            return workspace.data.ptr + evaluate(offset, values), max(1, evaluate(x.stride, values))

        def multiply(x: ir.Gemm) -> None:
            m, n, k = (evaluate(size, values) for size in (x.m, x.n, x.k))
            a, b, c = (matrix(y, values) for y in (x.a, x.b, x.c))
            one, zero = (np.array(number, x.c.buffer.dtype) for number in (1, 0))
            gemm = cublas.sgemm if x.c.buffer.dtype == "float32" else cublas.dgemm
            # cuBLAS counts by columns, so it gets c.T = b.T @ a.T.
            gemm(handle, 0, 0, n, m, k, one.ctypes.data, *b, *a, zero.ctypes.data, *c)

        def run(body: Sequence[Statement]) -> None:
            for x in body:
                if entry := self._stages.get(id(x)):
                    given = (np.int64(values[name]) for name in entry.integers or ())
                    self.launch(entry, values["batch"], kept, *given)
                elif isinstance(x, ir.Let | ir.Set):
                    values[text(x.variable)] = evaluate(x.value, values)
                elif isinstance(x, ir.For):
                    for i in range(*(evaluate(y, values) for y in (x.start, x.stop, x.step))):
                        values[text(x.variable)] = i
                        run(x.body)
                elif isinstance(x, ir.Scope):
                    run(x.body)
                else:
                    assert isinstance(x, ir.Gemm)
                    multiply(x)

        with _capturing, stream:
            cublas, handle = _cublas(gpu.device.id)
            cublas.set_stream(handle, stream.ptr)  # this forgets the workspace, so it comes first
            cublas.set_workspace(handle, own.data.ptr, own.nbytes)
            stream.begin_capture()
            try:
                run([*self._settled, *self._plan])
            finally:
                graph = stream.end_capture()
        return graph
