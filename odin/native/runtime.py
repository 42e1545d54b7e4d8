"""The hand-written C that kernels share: threads, the driver of maps, and matrix products."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from odin.native import c_printer, convention
from odin.native.compiler import build
from odin.native.convention import C_TYPES, address, c_text, fields, struct
from odin.native.ir import Array, Buffer, Interface, Plan
from odin.native.memory import Memory
from odin.utils.locks import ForkSafeLock

ELEMENT_WORK = 8  # an element-wise result takes about as long as this many multiply-adds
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


def packed_size(k: int, n: int, dtype: str) -> int:
    """The elements of a packed `(k, n)` matrix."""
    panel = 256 // np.dtype(dtype).itemsize
    return k * -(-n // panel) * panel


def _product_interfaces(dtype: str) -> dict[str, Interface]:
    a, b = (Array(Buffer(x, dtype), {f"{x}_row": 0, f"{x}_column": 1}) for x in "ab")
    return {
        "product": Interface("mnk", [a, b, Array(Buffer("c", dtype))]),
        "pack": Interface("nk", [b, Array(Buffer("packed", dtype))]),
    }


@functools.cache
def _products_source(dtype: str) -> str:
    structs = (struct(f"{name}_call", fields(x)) for name, x in _product_interfaces(dtype).items())
    return "".join(
        [c_text("base.h"), f"typedef {C_TYPES[dtype]} real;\n", *structs, c_text("products.c")]
    )


@functools.cache
def _drivers_source() -> str:
    header = f"#define MAP_RUN {MAP_RUN}\n" + struct("map_call", fields(Interface(MAP_HEADER, [])))
    return (
        c_text("base.h")
        + c_text("threads.c")
        + convention.caller_source()
        + header
        + c_text("maps.c")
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
    """What the kernels of one function share: the runtime, a number of threads, and memory."""

    def __init__(self, threads: int) -> None:
        self.threads, self._team = threads, TEAM.get()
        self.memory = Memory()
        self._products: dict[str, ctypes.CDLL] = {}

    def load(self, kernels: Sequence[Kernel], product_dtypes: Iterable[str] = ()) -> None:
        """Build `kernels` and the parts of the runtime that they need, all at once."""
        dtypes = sorted({*product_dtypes, *(d for x in kernels for d in x.plan.interface.products)})
        if not kernels and not dtypes:
            return
        products = list(map(_products_source, dtypes))
        libraries = iter(
            build([*products, *(x.source for x in kernels), _drivers_source()], products)
        )
        self._products |= {dtype: next(libraries) for dtype in dtypes}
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
        values = {"pool": self._pool, "flushes": flushes, "part1": 0, **integers}
        values |= {f"part{i}": address(part) for i, part in enumerate(parts)}
        for dtype in interface.products:
            library, kind = self._products[dtype], C_TYPES[dtype]
            values[f"product_{kind}"] = address(library.odin_multiply)
            values[f"accumulate_{kind}"] = address(library.odin_accumulate)
        return convention.bind(self._start, interface, values, shapes, allocators)

    def packer(self, k: int, n: int, dtype: str) -> Callable[..., list[np.ndarray]]:
        """A function that lays out a `(k, n)` matrix for the products of a loop."""
        shape, integers = (
            (packed_size(k, n, dtype),),
            {"k": k, "n": n, "tasks": self.tasks(32 * k * n)},
        )
        allocate = functools.partial(self.memory.aligned, shape, np.dtype(dtype))
        parts, interface = [self._products[dtype].odin_pack], _product_interfaces(dtype)["pack"]
        return self.bind(parts, interface, integers, [(k, n), shape], [allocate])

    def multiplier(self, m: int, k: int, n: int, dtype: str) -> Callable[..., list[np.ndarray]]:
        """A function that multiplies an `(m, k)` matrix by a `(k, n)` one, of any strides."""
        parts, interface = (
            [self._products[dtype].odin_product],
            _product_interfaces(dtype)["product"],
        )
        integers = {"m": m, "k": k, "n": n, "tasks": self.tasks(m * k * n)}
        allocate = self.memory.allocator((m, n), dtype)
        return self.bind(parts, interface, integers, [(m, k), (k, n), (m, n)], [allocate])
