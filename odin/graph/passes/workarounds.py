"""Primitives in terms of others, for a library that lacks them or treats their edges in other ways.

Each engine and output format picks its own from these rules. They apply last, to the part of a
graph that the library runs, so that passes and kernels see each primitive whole.
"""

from collections.abc import Callable, Sequence

import numpy as np

from odin.graph import sizes, walk
from odin.graph.dtypes import FLOATS
from odin.graph.long_sums import SHORT_SUM, accumulator, is_trailing
from odin.graph.ops.logic import equal, isnan, where
from odin.graph.passes.rewrite import Rewriter, Rule, map_loops, rule
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.definition import Primitive, resized
from odin.graph.primitives.elementwise import cast, is_zero
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.primitives.leaves import IOTA, argument, size_tensor
from odin.graph.primitives.movement import CONCAT, filled, narrow, reshape
from odin.graph.primitives.reductions import ARGMAX, CUMSUM, MAX, SUM
from odin.graph.primitives.scan import Loop, Results, run_loop
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

# What the rules ask of a library, beside the listed primitives. First C's division of integers,
# which rounds towards zero and never gets 0 or -1 as a divisor, and C's `fmod` of floats.
QUOTIENT = Primitive("quotient", e.ADD.infer, elementwise=True, listed=False)
FMOD = Primitive("fmod", e.ADD.infer, elementwise=True, listed=False)
# terms (n, width), rows (n,) -> (size, width): a scatter-add. No row gets more than `most_terms`.
ADD_ROWS = Primitive(
    "add_rows",
    lambda rule, terms, rows, *, size, most_terms: ((size, terms.dims[1]), terms.dtype),
    listed=False,
)


def rewrite_node(node: Tensor, rules: Sequence[Rule]) -> Tensor:
    """What `rules` make of one node, on the inputs that it has; `node` itself if none applies."""
    return Rewriter(rules).visit(node, [*node.inputs])


def rewrite_with_loops(
    outputs: Sequence[Tensor], rules: Sequence[Rule], known: dict[Tensor, Tensor] | None = None
) -> list[Tensor]:
    """`rewrite`, in the bodies of loops as well, given the replacements that are `known`."""

    def in_loop(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        loop = scan.attrs["loop"]
        loop = loop.with_results(rewrite_with_loops(loop.results, rules))
        return run_loop(loop, inputs, scan.attrs["length"])

    return map_loops(outputs, in_loop, Rewriter(rules).visit, known)


def repeat(count: Dim, step: Callable[..., Sequence[Tensor]], *states: Tensor) -> list[Tensor]:
    """`states` after `states = step(j, *states)` for each `j`, which has the shape (1,)."""
    if count == 0:
        return [*states]
    j = argument((1,), "int64")
    carries = tuple(argument(x.dims, x.dtype) for x in states)
    loop = Loop(carries, (j,), (), tuple(step(j, *carries)))
    return run_loop(loop, [*states, reshape(IOTA(size=count), (count, 1))], count).finals


def merged(x: Tensor, count: int) -> Tensor:
    """`x` with its first `count` axes as one."""
    return reshape(x, (sizes.product(x.dims[:count]), *x.dims[count:]))


@rule(e.FLOOR_DIVIDE, e.MOD)
def floor_division(node: Tensor) -> Tensor:
    """As NumPy's. Others raise for a zero divisor or give other values, and round `1 // 0.1` up."""
    a, b = node.inputs
    if node.dtype not in FLOATS:
        traps = is_zero(b) | equal(b, -1)  # the lowest integer overflows when divided by -1
        divisor = where(traps, 1, b)
        quotient = QUOTIENT(a, divisor)
        rest = a - quotient * divisor
        if node.op is e.MOD:
            return e.select(_opposed(rest, b), rest + b, rest)
        return e.select(traps, a * b, quotient - cast(_opposed(rest, b), a.dtype))
    rest = FMOD(a, b)
    zero = filled(0, node.dims, node.dtype)
    if node.op is e.MOD:
        signed = e.select(is_zero(rest), e.select(b < 0, -zero, zero), rest)
        return e.select(_opposed(rest, b), rest + b, signed)
    quotient = e.ROUND((a - rest) / b - cast(_opposed(rest, b), a.dtype))
    return e.select(is_zero(b), a / b, e.select(is_zero(quotient), a / b * zero, quotient))


def _opposed(a: Tensor, b: Tensor) -> Tensor:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


@rule(e.POWER)
def integer_power(node: Tensor) -> Tensor | None:
    """By squaring. ONNX's runtimes compute in floats, and JAX reads six bits of the exponent."""
    if node.dtype in FLOATS:
        return None

    def step(j: Tensor, result: Tensor, base: Tensor, bits: Tensor) -> list[Tensor]:
        half = QUOTIENT(bits, filled(2, bits.dims, bits.dtype))
        return [where(bits - 2 * half, result * base, result), base * base, half]

    ones = filled(1, node.dims, node.dtype)
    return repeat(np.iinfo(node.dtype).bits - 1, step, ones, *node.inputs)[0]


@rule(ARGMAX)
def argmax_by_max(node: Tensor) -> Tensor:
    """For a library that passes over NaN, or promises no order among ties.

    It counts from the end, since TensorFlow has no kernel for the least of int64 on a GPU.
    """
    (x,), axis = node.inputs, node.attrs["axis"]
    length = size_tensor(x.dims[axis])
    from_end = reshape(length - IOTA(size=x.dims[axis]), resized((1,) * x.ndim, axis, x.dims[axis]))
    is_best = equal(x, MAX(x, axes=(axis,))) | isnan(x)
    return length - MAX(where(is_best, from_end, 0), axes=(axis,))


def _flat_rows(indices: Tensor, table: Dims, batch: int) -> Tensor:
    """The indices as rows of the table, with its batch axes merged into the indexed axis."""
    groups = (*table[:batch], *[1] * (indices.ndim - batch))
    starts = reshape(IOTA(size=sizes.product(groups)), groups) * size_tensor(table[batch])
    return starts + indices if batch else indices


@rule(GATHER)
def gather_of_rows(node: Tensor) -> Tensor | None:
    """A gather with no batch axes."""
    (table, indices), batch = node.inputs, node.attrs["batch"]
    if not batch:
        return None
    rows = _flat_rows(indices, table.dims, batch)
    return reshape(GATHER(merged(table, batch + 1), rows, batch=0), node.dims)


@rule(SCATTER_ADD)
def scatter_to_rows(node: Tensor) -> Tensor:
    """A scatter-add as `ADD_ROWS`."""
    (updates, indices), batch = node.inputs, node.attrs["batch"]
    rows = merged(_flat_rows(indices, node.dims, batch), indices.ndim)
    terms = reshape(updates, (*rows.dims, sizes.product(updates.dims[indices.ndim :])))
    size = sizes.product(node.dims[: batch + 1])
    most_terms = sizes.product(indices.dims[batch:])
    return reshape(ADD_ROWS(terms, rows, size=size, most_terms=most_terms), node.dims)


def _in_accumulator(node: Tensor, axes: Sequence[int]) -> Tensor | None:
    (x,) = node.inputs
    wide = accumulator(x.dtype, sizes.product(x.dims[axis] for axis in axes))
    return None if wide == x.dtype else cast(walk.remake(node, [cast(x, wide)]), x.dtype)


@rule(CUMSUM)
def wide_cumsum(node: Tensor) -> Tensor | None:
    """A long cumulative sum in float64."""
    return _in_accumulator(node, [node.attrs["axis"]])


@rule(SUM)
def wide_sum(node: Tensor) -> Tensor | None:
    """A long sum in float64."""
    return _in_accumulator(node, node.attrs["axes"])


@rule(SUM)
def wide_sum_of_rows(node: Tensor) -> Tensor | None:
    """`wide_sum`, for a library that adds along the last axes in a tree."""
    return None if is_trailing(node.attrs["axes"], node.ndim) else wide_sum.replacement(node)


@rule(SUM)
def short_sums_first(node: Tensor) -> Tensor | None:
    """Over several first axes, as for a bias, short sums spare a large copy in float64."""
    (x,), axes = node.inputs, node.attrs["axes"]
    count = sizes.product(x.dims[: len(axes)])
    width = sizes.product(x.dims[len(axes) :])
    are_first = sorted(axes) == [*range(len(axes))] and 1 < len(axes) < x.ndim
    if not are_first or accumulator(x.dtype, count) == x.dtype:
        return None
    rows = reshape(x, (count, width))
    blocks = sizes.floordiv(count, SHORT_SUM)
    whole = blocks * SHORT_SUM
    parts = SUM(reshape(narrow(rows, 0, 0, whole), (blocks, SHORT_SUM, width)), axes=(1,))
    parts = CONCAT(reshape(parts, (blocks, width)), narrow(rows, 0, whole, count - whole), axis=0)
    return reshape(SUM(parts, axes=(0,)), node.dims)
