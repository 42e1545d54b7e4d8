"""The weights of stand-alone C as constant arrays, and the products that read them."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np

from odin.graph.dtypes import INT8
from odin.native import ir
from odin.native.cpu import c_printer
from odin.native.cpu.convention import C_TYPES, c_text
from odin.native.cpu.runtime import QUAD, in_quads
from odin.native.loop.storage import LINE

_PANEL = 128  # columns; a multiple of the width of any tile


class ConstantArrays:
    """The `definitions` of arrays, of `nbytes` in all. Equal ones are stored once."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.nbytes = 0
        self._contents: dict[str, tuple[np.dtype, bytes]] = {}

    def add(self, array: np.ndarray, *, packed: bool) -> str:
        """The name of `array` in C. One that is `packed` is laid out for a product."""
        values = _in_panels(array) if packed else array.ravel()
        content = values.tobytes()
        for name, (dtype, stored) in self._contents.items():
            if dtype == values.dtype and stored.startswith(content):  # as a slice of a table is
                return name
        name = f"weights{len(self.definitions)}"
        self._contents[name] = values.dtype, content
        self.definitions.append(_definition(name, values, array.shape))
        self.nbytes += values.nbytes
        return name


def products(plan: ir.Plan) -> list[str]:
    """The C of the products that `plan` calls."""
    parts = [f"#define PANEL {_PANEL}"]
    for dtype in plan.interface.products:
        real, terms = ("f32", QUAD) if dtype == INT8 else (C_TYPES[dtype], 1)
        parts += [c_text("quads.h")] if dtype == INT8 else []
        parts += [f"#define T {real}", f"#define TYPED(before, after) before##{real}##after"]
        parts += [f"#define NAMED(name) name##{C_TYPES[dtype]}", f"#define TERMS {terms}"]
        parts.append(c_text("fixed_products.h"))
    return parts


def _in_panels(matrix: np.ndarray) -> np.ndarray:
    """The elements of a matrix, as `c/fixed_products.h` reads them."""
    matrix = in_quads(matrix) if matrix.dtype == INT8 else matrix
    matrix = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % (LINE // matrix.itemsize))])
    return np.concatenate(np.hsplit(matrix, range(_PANEL, matrix.shape[1], _PANEL)), axis=None)


def _definition(name: str, values: np.ndarray, shape: Sequence[int | None]) -> str:
    """A constant array. Each number has the fewest digits that give back its bits."""
    remark, dtype = f"/* {shape} */", values.dtype.name
    values = values if values.size else np.zeros(1, dtype)
    suffix = "f" if dtype == "float32" else ""
    numbers = (
        str(x) + suffix if suffix and math.isfinite(x) else c_printer.literal(x, dtype)
        for x in values
    )
    lines = textwrap.wrap(", ".join(numbers), 96, break_on_hyphens=False)
    declaration = f"static const {C_TYPES[dtype]} {name}[] __attribute__((aligned({LINE})))"
    return "\n    ".join([f"{declaration} = {{ {remark}", *lines]) + "\n};"
