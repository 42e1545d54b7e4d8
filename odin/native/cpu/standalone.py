"""A kernel whose sizes are all fixed, as a C file and its header that need only libm.

As in any kernel, no text of the user's becomes code: arrays are named by their positions.
"""

import math
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from odin.graph.tensor import Tensor
from odin.native.cpu import c_printer, c_weights
from odin.native.cpu.convention import C_TYPES, c_text, struct
from odin.native.cpu.loop_kernel import LoopKernel
from odin.native.loop.storage import LINE
from odin.native.lower.doubles import without_doubles
from odin.native.lower.fixing import fixed
from odin.native.lower.sharing import shared

_POINTER_BYTES = 8  # at most
_PUBLIC_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
_PUBLIC_TYPES |= {"int32": "int32_t", "int64": "int64_t"}

_HEADER = """\
/* A model exported by ODIN. Build {name}.c with any C99 compiler, and link with -lm. */
#ifndef ODIN_{name}_H
#define ODIN_{name}_H
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif

/* The number of elements of each array. Arrays are row-major, with no special alignment. */
{sizes}

/* The outputs come so many steps late. The first of them are zeros. */
#define {name}_DELAY {delay}

/* All that a stream needs. It may be copied; use each from one thread at a time. */
typedef struct {name}_state {{
{states}    unsigned char scratch[{scratch}];
}} {name}_state;

/* Start a stream. Call this before the first run. */
void {name}_reset({name}_state *s);

/* Returns 0; or 1 if a check fails, as on an index out of range, and then writes to no output
 * and no state. An output may overlap an input. */
int {name}_run({parameters});

#ifdef __cplusplus
}}
#endif
#endif
"""
_SOURCE = """\
/* A model exported by ODIN; see {name}.h. This file has four parts, each under a line of stars:
 * the arithmetic, the weights, the model, and the functions of the header. */
#include "{name}.h"

/******** The arithmetic ********/
{arithmetic}
/******** The weights. A matrix is padded, and laid out in panels of columns. ********/
{weights}
/******** The model ********/
{model}
/******** The functions of the header ********/
void {name}_reset({name}_state *s) {{ __builtin_memset(s, 0, sizeof *s); }}

int {name}_run({parameters}) {{
    b8 *const scratch = s->scratch + ({line} - (uintptr_t)s->scratch % {line}) % {line};
    struct call *const call = (void *)(scratch + {call_at}); /* it may be too large for the stack */
{pointers}    float_mode mode;
    GET_MODE(mode);
    SET_MODE(mode | FLUSH_SUBNORMALS);
    compute(call);
    SET_MODE(mode);
    if (*call->failed) return 1;
{copies}    return 0;
}}
"""


class Port(NamedTuple):
    """An input, an output or a state: its `position` among the loop's sequences or outputs.

    A state is a sequence, and is `fed_by` an output. For a ring buffer, that has what to add.
    """

    label: str
    position: int
    fed_by: int = -1
    is_ring: bool = False


class Files(NamedTuple):
    """The text of the two files, and the bytes of memory that their code needs."""

    header: str
    source: str
    weight_bytes: int
    state_bytes: int
    scratch_bytes: int


def files(
    name: str,
    kernel: LoopKernel,
    weights: Mapping[Tensor, np.ndarray],
    ports: tuple[Sequence[Port], Sequence[Port], Sequence[Port]],
    delay: int,
    shows_doubles: bool,
) -> Files:
    """The header and the source for a loop of one step, whose last output tells of a failure.

    `ports` are the inputs, the outputs and the states.
    """
    loop, parameters, sizes, states, copies = kernel.loop, [f"{name}_state *s"], [], [], []
    given: dict[Tensor, str] = {}
    for kind, group in zip(("input", "output", "state"), ports, strict=True):
        for i, port in enumerate(group):
            x = (loop.outputs if kind == "output" else loop.sequences)[port.position]
            own, public, count = f"{kind}{i}", _PUBLIC_TYPES[x.dtype], _count(x.shape)
            note = ", a ring buffer" if port.is_ring else ""
            remark = f"/* {_harmless(port.label)}: {x.dtype} {x.shape}{note} */"
            sizes.append(f"#define {name}_{own.upper()}_SIZE {count} {remark}")
            if kind == "state":
                states.append(f"    {public} {own}[{max(count, 1)}];\n")
                own, result = f"s->{own}", port.fed_by
            else:
                parameters.append(f"{'const ' if kind == 'input' else ''}{public} *{own}")
                result = port.position
            if kind != "output":
                given[x] = own
            if port.is_ring:
                rows, steps, *rest = loop.outputs[result].shape
                numbers = f"{rows}, {x.dims[1] - 1}, {_count(rest)}, {steps}"
                copies.append(f"    PUSH({public}, {own}, call->new{result}, {numbers})\n")
            elif kind != "input" and count:
                size = f"{count} * sizeof *{own}"
                copies.append(f"    __builtin_memcpy({own}, call->new{result}, {size});\n")

    layout = _ArrayLayout(kernel, weights, given)
    body = fixed(kernel.plan.body, layout.integers, layout.names)
    has_doubles = shows_doubles or any(x.dtype == "float64" and x.any() for x in weights.values())
    body = without_doubles(body, has_doubles)
    body, workspace = shared(body, layout.integers["workspace_bytes"])
    call_at = layout.result_bytes + workspace
    scratch = call_at + _POINTER_BYTES * len(layout.pointers) + LINE
    members = {member: kind for member, (kind, _) in layout.pointers.items()}
    model = [struct("call", members), *c_printer.function("APART void compute", members, body, [])]
    fields = {"name": name, "parameters": ", ".join(parameters)}
    header = _HEADER.format(
        **fields,
        sizes="\n".join(sizes),
        states="".join(states) or "    /* This model has no states: each run stands alone. */\n",
        scratch=scratch,
        delay=delay,
    )
    source = _SOURCE.format(
        **fields,
        arithmetic=_arithmetic(kernel),
        weights="\n".join(layout.constants.definitions),
        model="\n".join(model),
        line=LINE,
        call_at=call_at,
        pointers="".join(f"    call->{x} = {at};\n" for x, (_, at) in layout.pointers.items()),
        copies="".join(copies),
    )
    state_bytes = sum(_bytes(loop.sequences[port.position]) for port in ports[2])
    return Files(header, source, layout.constants.nbytes, state_bytes, scratch)


class _ArrayLayout:
    """Where each array of the kernel is, and so the value of each integer of its plan.

    `pointers` has the type and the value of each member of the call's struct. Results go to the
    start of the scratch memory, so that a failed run changes nothing else.
    """

    def __init__(
        self, kernel: LoopKernel, weights: Mapping[Tensor, np.ndarray], given: Mapping[Tensor, str]
    ) -> None:
        self.integers = {"task": 0, **kernel.integers(int, 1, 1, 1)}  # type: ignore[arg-type]
        self.result_bytes = 0
        self.pointers = {"host": ("struct host *", "0")}
        self.constants = c_weights.ConstantArrays()
        self.names: dict[str, str] = {}
        outputs, arrays = kernel.loop.outputs, kernel.plan.interface.arrays
        first_packed, first_result = len(kernel.arguments), len(arrays) - 1 - len(outputs)
        tensors = [*kernel.arguments, *kernel.packed, *outputs]
        for i, (x, array) in enumerate(zip(tensors, arrays[:-1], strict=True)):
            is_weight = i < first_result and x in weights  # a weight may be a result as well
            kind, shape = C_TYPES[x.dtype], x.shape if is_weight else (1, *x.shape)
            if i >= first_result:
                own = "failed" if i == len(tensors) - 1 else f"new{i - first_result}"
                self.pointers[own] = f"{kind} *", f"(void *)(scratch + {self.result_bytes})"
                self.result_bytes += -(-_bytes(x) // LINE) * LINE
            elif is_weight:
                own = self.constants.add(weights[x], packed=i >= first_packed)
            else:
                own = given[x].replace("s->state", "old")  # inner loops have a `state0` too
                self.pointers[own] = f"const {kind} *", given[x]
            self.names[array.buffer.name] = own
            for stride, axis in array.strides.items():
                self.integers[stride] = 0 if axis is None else _count(shape[axis + 1 :])
        self.pointers["workspace"] = "b8 *", f"scratch + {self.result_bytes}"


def _count(shape: Sequence[int | None]) -> int:
    return math.prod(size or 0 for size in shape)


def _bytes(x: Tensor) -> int:
    return _count(x.shape) * np.dtype(x.dtype).itemsize


def _harmless(label: str) -> str:
    """`label`, escaped as in a URL: nothing can end a comment or a line, and no two are alike."""
    return urllib.parse.quote(label, safe="/:[]", errors="surrogatepass")


def _arithmetic(kernel: LoopKernel) -> str:
    types, vectors = c_printer.preamble(kernel.plan)
    parts = [c_text("portable.h"), types, "#ifdef ODIN_PLAIN", c_text("scalar.h")]
    parts += [c_text("plain.h"), "#else", vectors, "#endif", *c_weights.products(kernel.plan)]
    return "\n".join([*parts, c_text("doubles.h"), c_text("float_mode.h"), c_text("ring.h")])
