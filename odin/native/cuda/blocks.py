"""A loop in one launch: a block of threads takes a few rows through all of time.

It runs the plan of a CPU's kernel, with a block for each task.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import cupy
import numpy as np

from odin.graph import sizes
from odin.graph.primitives.scan import Loop
from odin.graph.sizes import Dim
from odin.native import ir
from odin.native.cuda.device import CudaKernel, Gpu, call_struct, dense, packed_width
from odin.native.cuda.printer import SHARED, Entry
from odin.native.cuda.threads import WARP, spread, team_size, with_one_lane
from odin.native.ir import TASK, Address, Statement, variable
from odin.native.loop.body import Body, SizeOf, result_shapes
from odin.native.loop.plan import BYTES, WORKSPACE, plan_loop
from odin.native.loop.storage import CallStorage, Scratch

MOST_ROWS = 4  # of a block: as many as a product takes in one pass over its weights
_CHUNK = 8  # steps
_FOLD_BYTES = 8 * WARP  # at the start of shared memory


class RowKernel(CudaKernel):
    """What the mappings that keep rows apart have in common: the memory of a `CallStorage`.

    `shared_bytes` and `workspace_bytes` count what `_take` has given out.
    """

    def __init__(self, loop: Loop, gpu: Gpu) -> None:
        self.loop, self._body, self._room = loop, Body(loop), gpu.shared_bytes
        self._storage = CallStorage(self._body)
        self.arguments, self.packed = self._storage.arguments, self._storage.packed
        self._shared_bytes = _FOLD_BYTES
        self._workspace_bytes: Dim = 0
        bodies = (level.body for level in self._storage.levels)
        largest = max(sizes.estimate(x.local(y)) for x in bodies for y in x.order if y.inputs or x)
        self._threads = team_size(largest, WARP, gpu.threads)

    def _bytes(self, x: Scratch, rows: Dim) -> Dim:
        """The size of `x` for `rows`. Plans clear and add whole vectors, which also aligns it."""
        copies = {"task": 1, "row": rows}.get(x.per, rows * _CHUNK)
        vectors = (self._storage.levels[0].size(x.elements) * copies - 1) // ir.MOST_LANES + 1
        return vectors * ir.MOST_LANES * np.dtype(x.buffer.dtype).itemsize

    def _in_shared(self, buffer: ir.Buffer, size: Dim) -> ir.Carve | None:
        """A place in shared memory, if `size` is known and fits."""
        if not isinstance(size, int) or self._shared_bytes + size > self._room:
            return None
        self._shared_bytes += size
        return ir.Carve(buffer, SHARED, self._shared_bytes - size)

    def _in_workspace(self, buffer: ir.Buffer, size: Dim, start: Dim) -> ir.Carve:
        self._workspace_bytes += size
        return ir.Carve(buffer, WORKSPACE, start + self._workspace_bytes - size)

    def _scratch(self) -> list[Scratch]:
        """The smallest first, so that as many as can get shared memory."""
        return sorted(self._storage.scratch, key=lambda x: sizes.estimate((x.elements,)))

    def _chunks(self) -> list[ir.Let]:
        return [ir.Let(level.chunk, _CHUNK) for level in self._storage.levels]

    def _interface(self) -> ir.Interface:
        integers = ["batch", "length", "block", *self._storage.parameters.values()]
        return ir.Interface(integers, [*self._storage.arrays, ir.Array(WORKSPACE)])

    def _integers(self, size_of: SizeOf, length: int) -> dict[str, int]:
        integers = {name: size_of(size) for size, name in self._storage.parameters.items()}
        return integers | {"batch": self._body.batch(size_of), "length": length}

    def _with_arrays(
        self, size_of: SizeOf, length: int, start: Callable[[list[Any]], None]
    ) -> Callable[..., list[Any]]:
        """The function that makes a call's results, and has `start` fill them from all arrays."""
        loop, interface = self._body.loop, self._storage.arrays
        made, wanted = (result_shapes(x, size_of, length) for x in (loop, self.loop))
        new = cupy.empty if loop.limit is None else cupy.zeros

        def run(*inputs: Any) -> list[Any]:
            given = [
                x
                if array.contiguous is None or x.strides[array.contiguous] == x.itemsize
                else dense(x)
                for x, array in zip(inputs, interface, strict=False)
            ]
            results = [new(shape, y.dtype) for shape, y in zip(made, loop.results, strict=True)]
            start([*given, *results])
            return [*(y.reshape(shape) for y, shape in zip(results, wanted, strict=True)), None]

        return run


def evaluate(size: Dim, integers: dict[str, int]) -> int:
    """The value of an integer of a plan."""
    return sizes.evaluate(size, {x: integers[x.source] for x in sizes.symbols(size)})


class BlockLoop(RowKernel):
    """States and stages get shared memory first, and then as many columns of weights as fit."""

    def __init__(self, loop: Loop, gpu: Gpu) -> None:
        super().__init__(loop, gpu)
        body, storage = self._body, self._storage
        self.mapping = f"CUDA kernel, {'a block for every few rows' if body.rows else 'one block'}"
        needs = [self._bytes(x, MOST_ROWS) for x in storage.scratch if x.per in ("task", "row")]
        is_small = sum(x for x in needs if isinstance(x, int)) <= gpu.shared_bytes // 2
        self._rows = MOST_ROWS if body.has_products and body.rows and is_small else 1
        threads = gpu.threads if body.has_products else self._threads

        # The second launch adds up the blocks' totals, so those must outlast the first.
        totals = {storage.levels[0].places["total", i].buffer for i in range(len(loop.totals))}
        totals.update(x.buffer for x in storage.spills.values())
        carves = []
        for x in self._scratch():
            size, is_far = self._bytes(x, self._rows), x.buffer in totals or "chunk" in x.per
            near = None if is_far else self._in_shared(x.buffer, size)
            carves.append(near or self._in_workspace(x.buffer, size, TASK * BYTES))
        settled = [*self._chunks(), ir.Let(BYTES, self._workspace_bytes)]
        settled += [ir.Let(variable(f"period{i}"), 1) for i in storage.spills]
        offsets = [
            ir.Let(variable(f"{x.buffer.name}_offset"), x.offset - TASK * BYTES)
            for x in carves
            if x.buffer in totals
        ]
        plan = [x for x in plan_loop(storage).body if not isinstance(x, ir.Carve)]
        end = next((i for i, x in enumerate(plan) if isinstance(x, ir.Barrier)), len(plan))
        bodies = {"odin_blocks": [*settled, *carves, *self._with_near_weights(plan[:end])]}
        if plan[end:]:
            bodies["odin_totals"] = [*settled, *offsets, *plan[end + 1 :]]
        self.entries = [
            Entry(
                name,
                self._interface(),
                spread(with_one_lane(x), threads),
                threads,
                self._shared_bytes,
            )
            for name, x in bodies.items()
        ]

    def _with_near_weights(self, body: Sequence[Statement]) -> list[Statement]:
        """Copy the first columns of each matrix to shared memory, and cut its products in two."""
        top, copies = self._storage.levels[0], list[Statement]()
        near: dict[ir.Buffer, Address] = {}
        i, j = variable("i0"), variable("i1")
        for x in self.packed:
            far, (k, n) = top.places["packed", x].buffer, x.dims
            if not (isinstance(k, int) and isinstance(n, int) and k):
                continue
            column = k * np.dtype(x.dtype).itemsize
            width = min(packed_width(n), (self._room - self._shared_bytes) // column // WARP * WARP)
            buffer = ir.Buffer(f"near_{far.name}", x.dtype)
            if width and (carve := self._in_shared(buffer, width * column)):
                near[far] = Address(buffer, 0, width)
                weight = ir.Load(Address(far, i * packed_width(n) + j), 1, x.dtype)
                store = ir.Store(Address(buffer, i * width + j), 1, weight)
                row = ir.For("axis", j, 0, width, 1, [store])
                copies += [carve, ir.For("axis", i, 0, k, 1, [row])]

        def split(x: Any) -> Any:
            if not isinstance(x, ir.Gemm) or x.adds:
                return x
            b = near.get(x.b.buffer, x.b)
            width = sizes.minimum(b.stride, x.n)
            # The warps that have no columns of the first part start on the second.
            rest = (
                Address(x.b.buffer, width, packed_width(x.n)),
                x.c._replace(offset=x.c.offset + width),
            )
            first = x._replace(n=width, b=b, backwards=0)
            second = x._replace(n=x.n - width, b=rest[0], c=rest[1], backwards=1)
            return ir.Scope("", [part for part in (first, second) if part.n != 0])

        return [*copies, *ir.rewritten(body, split)]

    def bind(
        self, size_of: SizeOf, length: int, batch_major: Container[int], gpu: Gpu
    ) -> Callable[..., list[Any]]:
        """As for `LoopKernel`."""
        integers, first = self._integers(size_of, length), self.entries[0]
        # Each block has its own copy of the weights and the totals.
        is_heavy = self._body.has_products or self.loop.totals
        most = gpu.processors if is_heavy else gpu.resident_threads // first.threads
        blocks = max(1, min(integers["batch"], most))
        integers["block"] = max(1, min(self._rows, -(-integers["batch"] // blocks)))
        size = blocks * evaluate(self._workspace_bytes, integers)

        def start(arrays: list[Any]) -> None:
            workspace = cupy.empty((size,), "uint8")  # the pool reuses it only later in this stream
            call = call_struct(first.interface, integers, [*arrays, workspace])
            for entry in self.entries:
                self.launch(entry, blocks, call)

        return self._with_arrays(size_of, length, start)
