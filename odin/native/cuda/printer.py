"""Spell plans in CUDA. Most statements read as in C, on the one-lane vectors of `c/scalar.h`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from odin.native import ir
from odin.native.cpu import c_printer
from odin.native.cpu.convention import C_TYPES, c_text, fields, struct
from odin.native.cuda.threads import accesses
from odin.native.ir import text

SHARED = ir.Buffer("shared", "bool")
_BUILT_IN = {"task": "blockIdx.x", "tasks": "gridDim.x", "thread": "threadIdx.x"}


class Entry(NamedTuple):
    """A kernel, for blocks of `threads`. A `Barrier` in `body` is among the threads of a block.

    It takes the struct of `interface`; or if it has `integers`, a pointer to that, and then those.
    """

    name: str
    interface: ir.Interface
    body: Sequence[ir.Statement]
    threads: int
    shared_bytes: int = 0
    integers: Sequence[str] | None = None


def members(interface: ir.Interface) -> dict[str, str]:
    """The name and C type of each member of a call's struct, in order."""
    return {name: kind for name, kind in fields(interface).items() if name != "host"}


def module(*texts: str) -> str:
    """CUDA that NVRTC can build with no other file."""
    return "\n".join([c_text("cuda.h"), c_text("scalar.h"), *texts, "}\n"])


def source(entries: Sequence[Entry]) -> str:
    """The module that defines `entries`."""
    structs: dict[str, str] = {}
    kernels = []
    for entry in entries:
        own = struct("NAME", members(entry.interface))
        kernels.append(_kernel(entry, structs.setdefault(own, f"call{len(structs)}")))
    return module(*(own.replace("NAME", name) for own, name in structs.items()), *kernels)


def _kernel(entry: Entry, call: str) -> str:
    known = {name: f"const i64 {name} = {value};" for name, value in _BUILT_IN.items()}
    # With __restrict__ a load may move past a barrier, so only what no thread writes can have it.
    changed = accesses(entry.body)[1].union(x.whole for x in ir.find(entry.body, ir.Carve))
    fixed = {x.buffer.name for x in entry.interface.arrays if x.buffer not in changed}
    for name, kind in members(entry.interface).items():
        declared = f"const {kind}__restrict__" if name in fixed else f"{kind} const"
        known[name] = f"{declared} {name} = call.{name};"
    parameters, head = [f"const {call} call"], []
    if entry.integers is not None:
        parameters = [f"const {call} *kept", *(f"i64 {name}" for name in entry.integers)]
        head = [f"const {call} &call = *kept;"]
    body = c_printer.spelled(entry.body, _OWN)
    lines = [*head, *c_printer.declarations(known, body), "", *body]
    # A block may have a processor alone. Else NVRTC spills registers to make room for more.
    kind = f'extern "C" __global__ void __launch_bounds__({entry.threads}, 1)'
    opening = f"{kind} {entry.name}({', '.join(parameters)}) {{"
    return "\n".join([opening, *(f"    {line}" for line in lines), "}\n"])


def _product(x: ir.Gemm) -> str:
    shape = ", ".join(map(text, (x.m, x.n, x.k)))
    matrices = (f"{y.buffer.name} + {text(y.offset)}, {text(y.stride)}" for y in (x.a, x.b, x.c))
    arguments = f"<{C_TYPES[x.c.buffer.dtype]}>({shape}, {', '.join(matrices)}"
    return f"accumulate{arguments});" if x.adds else f"product{arguments}, {text(x.backwards)});"


_OWN: dict[type, Any] = {
    ir.Barrier: lambda x: "__syncthreads();",
    ir.Local: lambda x: f"{C_TYPES[x.buffer.dtype]} {x.buffer.name}[{x.length}];",
    ir.Gemm: _product,
}
