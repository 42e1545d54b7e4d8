"""Element-wise work and reductions as one kernel, whose source depends on no shape or stride."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from odin.graph import walk
from odin.graph.primitives.elementwise import IDENTITY, STOP_GRADIENT
from odin.graph.primitives.movement import BROADCAST
from odin.graph.primitives.reductions import MAX, PROD, SUM, accumulator
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor
from odin.native.expressions import (
    COMBINE,
    ELEMENTWISE,
    block,
    expression,
    identity,
    literal,
    prelude,
)
from odin.native.runtime import C_TYPES, ELEMENT_WORK, Resources, address, c_text

PASSED_ON = {BROADCAST, IDENTITY, STOP_GRADIENT}
FUSABLE = ELEMENTWISE | PASSED_ON
MOST_OPERANDS = 48  # the driver keeps a run of each on the stack
_UFUNCS: dict[Any, np.ufunc] = {SUM: np.add, PROD: np.multiply, MAX: np.maximum}
_LARGE_RESULT = 4096
_BYTES_AHEAD = 1024  # large maps wait for memory, and the processor alone fetches too late


class MapKernel:
    """Computes `results` from the nodes of `given` that they read, which it lists in `operands`.

    Each result is element-wise work on one shape, or a reduction of such work. Operands need only
    broadcast to that shape.
    """

    library: ctypes.CDLL
    product_dtypes: Sequence[str] = ()

    def __init__(self, results: Sequence[Tensor], given: Container[Tensor]) -> None:
        self.outputs = [y for y in results if y.op not in COMBINE]
        self.reductions = [y for y in results if y.op in COMBINE]
        self.results = self.outputs + self.reductions
        self._values = self.outputs + [y.inputs[0] for y in self.reductions]
        self._nodes = walk.toposort(self._values, given)
        self.operands = [x for x in self._nodes if x in given]
        self.dims: Dims = self._values[0].dims
        self.operations = len(self._nodes) - len(self.operands) + len(self.reductions)

    @functools.cached_property
    def source(self) -> str:
        """C that defines `odin_run`, a `map_function`."""
        head, lines, tail = [], [], []
        names: dict[Tensor, str] = {}
        position = {x: i for i, x in enumerate(self.operands)}
        for node in self._nodes:
            c_type = C_TYPES[node.dtype]
            if node in position:
                i = position[node]
                names[node] = f"x{i}"
                head.append(f"const {c_type} *const input{i} = ({c_type} *)operands[{i}];")
                if node.dims:
                    lines.append(f"__builtin_prefetch((char *)(input{i} + j) + {_BYTES_AHEAD});")
                    lines.append(f"const {c_type}v x{i} = load_{c_type}(input{i} + j, used);")
                else:
                    head.append(f"const {c_type}v x{i} = splat_{c_type}(*input{i});")
            elif node.op in PASSED_ON:
                names[node] = names[node.inputs[0]]
            else:
                names[node] = f"{node.op.name}_{len(lines)}"
                value = expression(node, [names[x] for x in node.inputs])
                lines.append(f"const {c_type}v {names[node]} = {value};")
        for k, (result, x) in enumerate(zip(self.results, self._values, strict=True)):
            c_type, operand = C_TYPES[x.dtype], f"operands[{len(self.operands) + k}]"
            if result in self.outputs:
                head.append(f"{c_type} *const output{k} = ({c_type} *){operand};")
                lines.append(f"store_{c_type}(output{k} + j, {names[x]}, used);")
                continue
            head.append(f"{c_type} terms{k}[MAP_RUN + LANES] __attribute__((aligned(64)));")
            lines.append(f"store_{c_type}(terms{k} + j, {names[x]}, LANES);")
            r, start = k - len(self.outputs), literal(identity(result.op, x.dtype), x.dtype)
            arguments = f"{operand}, strides[{r}], bytes[{r}], terms{k}, n, {start}"
            tail.append(f"reduce_{COMBINE[result.op]}_{c_type}({arguments});")
        code = [
            *head,
            "i64 j = 0;",
            *block("for (; j + LANES <= n; j += LANES)", ["const i64 used = LANES;", *lines]),
            *block("if (j < n)", ["const i64 used = n - j;", *lines]),
            *tail,
        ]
        header = "void odin_run(i64 n, char *const *operands, const i64 *strides, const i64 *bytes)"
        return "\n".join([prelude(self._nodes), c_text("reduce.h"), *block(header, code), ""])

    def bind(self, size_of: Callable[[Dim], int], resources: Resources) -> Callable[..., list[Any]]:
        """The function from `operands` to `results`, for one shape signature."""
        shape = tuple(map(size_of, self.dims))
        elements = math.prod(shape)
        tasks = resources.tasks(elements * self.operations * ELEMENT_WORK)
        reduced = {axis for y in self.reductions for axis in y.attrs["axes"]}
        # An axis that no reduction runs over spares the threads a large partial result each.
        long = [axis for axis, size in enumerate(shape) if size >= 4 * tasks]
        largest = max((math.prod(map(size_of, y.dims)) for y in self.reductions), default=0)
        kept = [axis for axis in long if axis not in reduced and largest > _LARGE_RESULT]
        split = next(iter(kept + long), -1)
        tasks = 1 if split < 0 else tasks

        allocators = [resources.memory.allocator(shape, y.dtype) for y in self.outputs]
        sizes = [np.dtype(x.dtype).itemsize * bool(x.dims) for x in self.operands]
        sizes += [np.dtype(y.dtype).itemsize for y in self.outputs]
        for y in self.reductions:
            parts = (tasks if split in y.attrs["axes"] else 1, *map(size_of, y.dims))
            terms = math.prod(shape[axis] for axis in y.attrs["axes"])
            dtype = accumulator(y.dtype, terms) if y.op is SUM else y.dtype
            allocators.append(functools.partial(np.full, parts, identity(y.op, y.dtype), dtype))
            sizes.append(np.dtype(dtype).itemsize)
        header = [resources.pool, address(self.library.odin_run), tasks, len(shape), split]
        header += [len(self.operands), len(self.outputs), len(self.reductions)]
        plan = np.array([*header, *shape, *sizes], np.int64).tobytes()
        start, pointers = resources.drivers.odin_map, struct.Struct(f"{len(sizes)}P").pack

        def run(*operands: Any) -> list[Any]:
            arrays = list(map(np.asarray, operands))
            results = [allocate() for allocate in allocators]
            start(plan, pointers(*map(id, arrays), *map(id, results)))
            for i, y in enumerate(self.reductions, len(self.outputs)):
                parts = results[i]
                total = parts[0] if len(parts) == 1 else _UFUNCS[y.op].reduce(parts)
                results[i] = np.asarray(total).astype(y.dtype, copy=False)
            return results

        return run
