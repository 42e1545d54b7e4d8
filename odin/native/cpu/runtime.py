"""The hand-written C that kernels share: threads, the driver of maps, and matrix products."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from odin.graph.costs import ELEMENT_WORK
from odin.graph.dtypes import INT8
from odin.native.cpu import c_printer, convention
from odin.native.cpu.compiler import build
from odin.native.cpu.convention import C_TYPES, address, c_text, fields, struct
from odin.native.cpu.memory import Memory
from odin.native.ir import Array, Buffer, Interface, Plan
from odin.utils.locks import ForkSafeLock

QUAD = 4  # the int8 terms that a product reads from one word; see `c/quads.h`
MAP_RUN = 512  # the most elements that the driver gives a map at a time
MAP_HEADER = ("kernel", "rank", "split", "inputs", "outputs", "reductions")
_WORK_PER_TASK = 1 << 19  # multiply-adds that are worth handing to another thread

TEAM = ContextVar("team", default=0)
"""The address of a `GOMP_parallel` whose threads the functions made now borrow, or 0."""

_pools: dict[tuple[int, int], int] = {}  # by the address of the runtime, and the team
_pools_lock = ForkSafeLock()


class Kernel:
    """A plan, and once `Resources.load` has built it, its library."""

    plan: Plan
    library: ctypes.CDLL

    @functools.cached_property
    def source(self) -> str:
        """The plan in C."""
        return c_printer.source(self.plan)


def packed_size(shape: Sequence[int], dtype: str) -> int:
    """The elements of a packed matrix."""
    k, n = shape
    panel = 256 // max(np.dtype(dtype).itemsize, QUAD)
    return k * -(-n // panel) * panel


def in_quads(matrix: np.ndarray) -> np.ndarray:
    """Each `QUAD` rows of an int8 matrix as one row of int32, with the first in the low bytes."""
    k, n = matrix.shape
    return matrix.reshape(k // QUAD, QUAD, n).mT.copy().view("<i4")[..., 0]


class ProductLibrary(NamedTuple):
    """One build of `c/products.c`. Its "pairs", "quads" and "windows" are those of `c/tile.h`."""

    dtype: str
    form: str = "plain"

    def interfaces(self) -> dict[str, Interface]:
        """What each of its functions takes, by its name after `odin_`."""
        a, b = (Array(Buffer(x, self.dtype), {f"{x}_row": 0, f"{x}_column": 1}) for x in "ab")
        c, packed = (Array(Buffer(x, self.dtype)) for x in ("c", "packed"))
        row_at, depth_at, order = (
            Array(Buffer(x, "int64"), contiguous=0) for x in ("row_at", "depth_at", "order")
        )
        if self.form == "windows":
            flat = Array(a.buffer, contiguous=0)
            return {"product": Interface("mkn", [flat, b, row_at, depth_at, c])}
        return {
            "product": Interface("mkn", [a, b, c]),
            "pack": Interface("kn", [b, packed]),
            "scatter": Interface("mkn", [b._replace(contiguous=1), row_at, order, c]),
        }


@functools.cache
def _products_source(kind: ProductLibrary) -> str:
    head = [c_text("base.h"), f"typedef {C_TYPES[kind.dtype]} real;\n"]
    head.append(f"#define REAL_BYTES {np.dtype(kind.dtype).itemsize}\n")
    head += [f"#define {x.upper()} {int(x == kind.form)}\n" for x in ("pairs", "quads", "windows")]
    head += [struct(f"{name}_call", fields(x)) for name, x in kind.interfaces().items()]
    head.append("#define LANES (VECTOR_BYTES / REAL_BYTES)\n")
    head += [c_text("quads.h")] if kind.form == "quads" else []
    return "".join([*head, *map(c_text, ("tile.h", "pairs.h", "products.c"))])


@functools.cache
def gains_from_bfloat16() -> bool:
    """Whether products are faster in bfloat16, with this processor and compiler."""
    source = _products_source(ProductLibrary("float32", "pairs"))
    return bool(build([source], [source])[0].odin_gains())


@functools.cache
def _drivers_source() -> str:
    header = f"#define MAP_RUN {MAP_RUN}\n" + struct("map_call", fields(Interface(MAP_HEADER, [])))
    return (
        c_text("base.h")
        + "int odin_vector_bytes(void) { return VECTOR_BYTES; }\n"
        + c_text("threads.c")
        + convention.caller_source()
        + header
        + "".join(map(c_text, ("maps.c", "ring.h", "states.c")))
    )


def _pool_of(library: ctypes.CDLL, team: int) -> int:
    """The process's pool of threads. Its memory is never freed: the threads outlive Python's."""
    with _pools_lock:
        if (key := (address(library.odin_pool_new), team)) not in _pools:
            library.odin_pool_new.restype = ctypes.c_void_p
            pool = _pools[key] = library.odin_pool_new(ctypes.c_void_p(team))
            restart = functools.partial(library.odin_pool_start, ctypes.c_void_p(pool))
            os.register_at_fork(after_in_child=restart)
        return _pools[key]


class Resources:
    """What the kernels of one function share: the runtime, a number of threads, and memory.

    With `bfloat16`, its float32 products round their operands.
    """

    def __init__(self, threads: int, bfloat16: bool = False) -> None:
        self.threads, self.bfloat16, self._team = threads, bfloat16, TEAM.get()
        self.memory = Memory()
        self._products: dict[ProductLibrary, ctypes.CDLL] = {}

    def products(self, dtype: str) -> ProductLibrary:
        """The build that multiplies matrices of `dtype`."""
        if dtype == INT8:
            return ProductLibrary("float32", "quads")
        return ProductLibrary(dtype, "pairs" if self.bfloat16 and dtype == "float32" else "plain")

    def load(self, kernels: Sequence[Kernel], others: Iterable[ProductLibrary] = ()) -> None:
        """Build `kernels`, the parts of the runtime that they need and `others`, all at once."""
        dtypes = (dtype for x in kernels for dtype in x.plan.interface.products)
        kinds = sorted({*others, *map(self.products, dtypes)})
        if not kernels and not kinds:
            return
        products = list(map(_products_source, kinds))
        libraries = iter(
            build([*products, *(x.source for x in kernels), _drivers_source()], products)
        )
        self._products |= {kind: next(libraries) for kind in kinds}
        for kernel in kernels:
            kernel.library = next(libraries)
        self.drivers = next(libraries)
        self._pool = _pool_of(self.drivers, self._team)
        with_python = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.py_object)
        self._start = with_python(address(self.drivers.odin_call))

    def tasks(self, work: int) -> int:
        """The number of threads that `work` multiply-adds can keep busy."""
        return max(1, min(self.threads, work // _WORK_PER_TASK))

    def bind(
        self,
        parts: Sequence[Any],
        interface: Interface,
        integers: Mapping[str, int],
        shapes: Sequence[tuple[int, ...]],
        allocators: Sequence[Callable[[], np.ndarray]],
        flushes: bool = True,
    ) -> Callable[..., list[np.ndarray]]:
        """`convention.bind` for one or two C functions. `integers` has `tasks` too."""
        values = {"pool": self._pool, "flushes": flushes, "part1": 0}
        values |= {"product_threads": 1, "grain": _WORK_PER_TASK, **integers}
        values |= {f"part{i}": address(part) for i, part in enumerate(parts)}
        for dtype in interface.products:
            library, kind = self._products[self.products(dtype)], C_TYPES[dtype]
            values[f"product_{kind}"] = address(library.odin_multiply)
            values[f"accumulate_{kind}"] = address(library.odin_accumulate)
        return convention.bind(self._start, interface, values, shapes, allocators)

    def packer(self, k: int, n: int, dtype: str) -> Callable[..., list[np.ndarray]]:
        """A function that lays out a `(k, n)` matrix for the products of a loop."""
        kind = self.products(dtype)
        if dtype == INT8:  # its words are laid out as floats are
            pack = self._packer(kind, k // QUAD, n)
            return lambda matrix: [pack(in_quads(matrix).view(kind.dtype))[0].view(INT8)]
        return self._packer(kind, k, n)

    def _packer(self, kind: ProductLibrary, k: int, n: int) -> Callable[..., list[np.ndarray]]:
        shape = (packed_size((k, n), kind.dtype),)
        integers = {"k": k, "n": n, "tasks": self.tasks(32 * k * n)}
        allocate = functools.partial(self.memory.aligned, shape, np.dtype(kind.dtype))
        parts, interface = [self._products[kind].odin_pack], kind.interfaces()["pack"]
        return self.bind(parts, interface, integers, [(k, n), shape], [allocate])

    def multiplier(
        self, m: int, k: int, n: int, dtype: str, elements: int | None = None
    ) -> Callable[..., list[np.ndarray]]:
        """A function that multiplies an `(m, k)` matrix by a `(k, n)` one, of any strides.

        With `elements`, it takes `(a, b, row_at, depth_at)`: `a` is flat and that long, and the
        left matrix holds `a[row_at[i] + depth_at[l]]`.
        """
        kind = self.products(dtype) if elements is None else ProductLibrary(dtype, "windows")
        shapes = [(m, k), (k, n)] if elements is None else [(elements,), (k, n), (m,), (k,)]
        return self._matrix_function(kind, "product", (m, k, n), m * k * n, shapes)

    def scatterer(self, m: int, k: int, n: int, dtype: str) -> Callable[..., list[np.ndarray]]:
        """A function of `k` rows, their indices and those indices' `argsort`: `m` rows of sums."""
        work, shapes = (m + k) * n * ELEMENT_WORK, [(k, n), (k,), (k,)]
        return self._matrix_function(self.products(dtype), "scatter", (m, k, n), work, shapes)

    def _matrix_function(
        self, kind: ProductLibrary, name: str, mkn: Sequence[int], work: int, shapes: Sequence[Any]
    ) -> Callable[..., list[np.ndarray]]:
        parts, interface = [self._products[kind][f"odin_{name}"]], kind.interfaces()[name]
        m, k, n = mkn
        integers = {"m": m, "k": k, "n": n, "tasks": self.tasks(work)}
        allocate = self.memory.allocator((m, n), kind.dtype)
        flushes = name != "scatter"
        return self.bind(parts, interface, integers, [*shapes, (m, n)], [allocate], flushes)
