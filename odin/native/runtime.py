"""The hand-written C that kernels share: threads, drivers and matrix products."""

import ctypes
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from odin.native.compiler import build
from odin.native.memory import Memory
from odin.utils.locks import ForkSafeLock

C_TYPES = {"float32": "f32", "float64": "f64", "int32": "i32", "int64": "i64", "bool": "b8"}
ELEMENT_WORK = 8  # an element-wise result takes about as long as this many multiply-adds
_WORK_PER_TASK = 1 << 19  # multiply-adds that are worth handing to another thread

_pools: dict[int, int] = {}  # by the address of the runtime that the threads run in
_pools_lock = ForkSafeLock()


@functools.cache
def c_text(name: str) -> str:
    """The content of a file in `c/`. `base.h` learns where a Python object keeps its type."""
    text = (Path(__file__).parent / "c" / name).read_text()
    offset = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    return f"#define TYPE_OFFSET {offset}\n{text}" if name == "base.h" else text


def address(function: Any) -> int:
    """The address of a C function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Kernel(Protocol):
    """Generated C, and the float dtypes whose products it calls."""

    library: ctypes.CDLL

    @property
    def source(self) -> str: ...

    @property
    def product_dtypes(self) -> Sequence[str]: ...


def _pool_of(library: ctypes.CDLL) -> int:
    """The process's pool of threads. Its memory is never freed: the threads outlive Python's."""
    with _pools_lock:
        if (key := address(library.odin_parallel)) not in _pools:
            library.odin_pool_new.restype = ctypes.c_void_p
            pool = _pools[key] = library.odin_pool_new()
            restart = functools.partial(library.odin_pool_start, ctypes.c_void_p(pool))
            os.register_at_fork(after_in_child=restart)
        return _pools[key]


class Resources:
    """What the kernels of one function share: the runtime, a number of threads, and memory."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.memory = Memory()
        self.products: dict[str, ctypes.CDLL] = {}

    def load(self, kernels: Sequence[Kernel], product_dtypes: Iterable[str] = ()) -> None:
        """Build `kernels` and the parts of the runtime that they need, all at once."""
        dtypes = sorted(
            {*product_dtypes, *(d for kernel in kernels for d in kernel.product_dtypes)}
        )
        if not kernels and not dtypes:
            return
        base = c_text("base.h")
        products = [f"{base}typedef {C_TYPES[d]} real;\n{c_text('products.c')}" for d in dtypes]
        drivers = base + "".join(map(c_text, ["threads.c", "loops.c", "maps.c"]))
        libraries = iter(
            build([*products, *(kernel.source for kernel in kernels), drivers], products)
        )
        for dtype in dtypes:
            library = self.products[dtype] = next(libraries)
            library.odin_pack.argtypes = (
                [ctypes.c_void_p] * 2 + [ctypes.c_int64] + [ctypes.py_object] * 2
            )
            library.odin_product.argtypes = [*library.odin_pack.argtypes, ctypes.py_object]
        for kernel in kernels:
            kernel.library = next(libraries)
        self.drivers = next(libraries)
        self.pool = _pool_of(self.drivers)
        self._parallel = address(self.drivers.odin_parallel)

    def tasks(self, work: int) -> int:
        """The number of threads that `work` multiply-adds can keep busy."""
        return max(1, min(self.threads, work // _WORK_PER_TASK))

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        """A matrix in the layout that the products of a loop read."""
        rows, columns = matrix.shape
        panel = 256 // matrix.itemsize
        packed = self.memory.aligned((rows * -(-columns // panel) * panel,), matrix.dtype)
        library = self.products[matrix.dtype.name]
        library.odin_pack(self._parallel, self.pool, self.tasks(32 * matrix.size), matrix, packed)
        return packed

    def multiply(self, a: np.ndarray, b: np.ndarray, result: np.ndarray) -> None:
        """Write `a @ b` into the contiguous `result`, for matrices with any strides."""
        tasks = self.tasks(a.size * b.shape[1])
        self.products[a.dtype.name].odin_product(self._parallel, self.pool, tasks, a, b, result)
