"""The one calling convention: a task gets a struct of sizes, pointers and strides.

Both the struct and the code that fills it follow from a kernel's `Interface`. Only `c/python.c`
knows of Python, and it reads arrays through the buffer protocol.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from odin.graph.dtypes import INT8
from odin.native.ir import Array, Interface

C_TYPES = {"float32": "f32", "float64": "f64", "int32": "i32", "int64": "i64", "bool": "b8"}
C_TYPES[INT8] = "i8"
_PYTHON = {
    "PyTuple_GetItem": "void *(*)(void *, ssize_t)",
    "PyObject_GetBuffer": "int (*)(void *, void *, int)",
    "PyBuffer_Release": "void (*)(void *)",
    "PyEval_SaveThread": "void *(*)(void)",
    "PyEval_RestoreThread": "void (*)(void *)",
    "PyErr_CheckSignals": "int (*)(void)",
    "PyErr_Clear": "void (*)(void)",
}
# What `odin_call` is told of a call. Then come the call's struct, and a rule for each array.
_CALLER = {name: f"typeof({kind})" for name, kind in _PYTHON.items()}
_CALLER |= {"pool": "void *", "part0": "task_function *", "part1": "task_function *"}
_CALLER |= dict.fromkeys(("tasks", "product_threads", "grain", "flushes", "words", "arrays"), "i64")
# Then come the array's shape, and the axis of each stride that follows its pointer.
_RULE = dict.fromkeys(("word", "rank", "itemsize", "contiguous", "alignment", "strides"), "i64")


@functools.cache
def c_text(name: str) -> str:
    """The content of a file in `c/`."""
    return (Path(__file__).parents[1] / "c" / name).read_text()


def address(function: Any) -> int:
    """The address of a C function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def fields(interface: Interface) -> dict[str, str]:
    """The name and C type of each member of a call's struct, in order. Each takes 8 bytes."""
    found = {"host": "struct host *"} | dict.fromkeys(interface.integers, "i64")
    for kind in map(C_TYPES.get, interface.products):
        found |= {f"{name}_{kind}": f"{name}_function *" for name in ("product", "accumulate")}
    for array in interface.arrays:
        found[array.buffer.name] = f"{C_TYPES[array.buffer.dtype]} *"
        found |= dict.fromkeys(array.strides, "i64")
    return found


def struct(name: str, members: Mapping[str, str]) -> str:
    """The C definition of a struct."""
    return "".join(
        [f"struct {name} {{\n", *(f"    {t} {n};\n" for n, t in members.items()), "};\n"]
    )


def caller_source() -> str:
    """The C that defines `odin_call`."""
    return struct("caller", _CALLER) + struct("rule", _RULE) + c_text("python.c")


@functools.cache
def _python() -> dict[str, int]:
    return {name: address(getattr(ctypes.pythonapi, name)) for name in _PYTHON}


def bind(
    start: Callable[..., int],
    interface: Interface,
    values: Mapping[str, int],
    shapes: Sequence[tuple[int, ...]],
    allocators: Sequence[Callable[[], np.ndarray]],
) -> Callable[..., list[np.ndarray]]:
    """A function from the first arrays of `interface` to the others, which `allocators` make.

    `start` is `odin_call`, and `values` holds the interface's numbers and the caller's by name.
    The function's attribute `pinned` makes a call that needs no arguments.
    """
    names = list(fields(interface))
    known = {**_python(), "words": len(names), "arrays": len(shapes), "host": 0, **values}
    rules = []
    for array, shape in zip(interface.arrays, shapes, strict=True):
        known |= dict.fromkeys([array.buffer.name, *array.strides], 0)
        rules += _rule(array, names.index(array.buffer.name), shape)
    words = np.array([*(known[name] for name in (*_CALLER, *names)), *rules], np.int64).tobytes()

    def run(*inputs: Any) -> list[np.ndarray]:
        results = [allocate() for allocate in allocators]
        while refused := start(words, (*inputs, *results)):
            i = refused - 1
            converted = np.array(inputs[i], interface.arrays[i].buffer.dtype, order="C")
            assert converted.shape == shapes[i]
            inputs = (*inputs[:i], converted, *inputs[refused:])
        return results

    def pinned(*inputs: np.ndarray) -> tuple[Callable[[], int], list[np.ndarray]]:
        """The call on these contiguous arrays and on its own, which the caller keeps alive."""
        results = [allocate() for allocate in allocators]
        own = known | {"arrays": 0}
        for array, x in zip(interface.arrays, (*inputs, *results), strict=True):
            own[array.buffer.name] = -(-x.ctypes.data // array.alignment) * array.alignment
            for name, axis in array.strides.items():
                if axis is not None and x.shape[axis] > 1:
                    own[name] = x.strides[axis] // x.itemsize
        filled = np.array([own[name] for name in (*_CALLER, *names)], np.int64).tobytes()
        return functools.partial(start, filled, ()), results

    run.pinned = pinned  # type: ignore[attr-defined]
    return run


def _rule(array: Array, word: int, shape: tuple[int, ...]) -> list[int]:
    contiguous, *axes = (
        -1 if a is None else a for a in (array.contiguous, *array.strides.values())
    )
    rule = {"word": word, "rank": len(shape), "itemsize": np.dtype(array.buffer.dtype).itemsize}
    rule |= {"contiguous": contiguous, "alignment": array.alignment, "strides": len(axes)}
    return [*(rule[name] for name in _RULE), *shape, *axes]
