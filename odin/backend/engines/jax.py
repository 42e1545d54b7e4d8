"""The JAX engine: a segment is one jitted function, which XLA compiles for each set of shapes."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from odin.backend.actions import Bind, SizeOf
from odin.backend.engines.base import Engine, Runner, Segment, Translator, pick_device
from odin.backend.engines.scattering import summed_by_row
from odin.graph import long_sums
from odin.graph.passes import workarounds
from odin.graph.primitives import (
    convolution,
    elementwise,
    fourier,
    indexing,
    leaves,
    linalg,
    movement,
    products,
    reductions,
)
from odin.graph.primitives.definition import PRIMITIVES, Primitive
from odin.graph.primitives.scan import Loop
from odin.graph.tensor import Tensor
from odin.utils.notices import if_slow

# XLA's algebra changes results: it turns log(exp(x)) into x, and (x + a) + b into x + (a + b).
_COMPILER_OPTIONS = {"xla_disable_hlo_passes": "algsimp"}
_EXACT = lax.Precision.HIGHEST  # a GPU would otherwise round float32 operands to 10 bits
_WORKAROUNDS = (
    workarounds.floor_division,
    workarounds.integer_power,
    workarounds.gather_of_rows,
    workarounds.scatter_to_rows,
    workarounds.wide_sum_of_rows,
)
# For these, `jax.numpy` has a function with the name and the values of the one in NumPy.
_UFUNCS = {
    op: getattr(jnp, op.compute.__name__)
    for op in PRIMITIVES.values()
    if op.elementwise and isinstance(op.compute, np.ufunc)
}


def _max(x: Any, *, axes: tuple[int, ...]) -> Any:
    largest = jnp.max(x, axes, keepdims=True)
    if x.dtype.kind != "f":
        return largest
    # XLA's vector code for large arrays passes over NaN.
    return jnp.where(jnp.isnan(x).any(axes, keepdims=True), jnp.nan, largest)


def _slice(x: Any, *, axis: int, start: int, step: int, size: int) -> Any:
    start, stop = (start, start + (size - 1) * step + 1) if size else (0, 0)
    return lax.slice_in_dim(x, start, stop, step, axis)


def _pad(x: Any, *, axis: int, start: int, step: int, size: int) -> Any:
    count = x.shape[axis]
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (start, size - start - (count - 1) * step - 1, step - 1)
    if not count:
        widths[axis] = (0, size, 0)
    return lax.pad(x, np.zeros((), x.dtype), widths)


def _gather(table: Any, rows: Any, *, batch: int) -> Any:
    if not table.size:
        return jnp.zeros(rows.shape + table.shape[1:], table.dtype)
    return table.at[rows].get(mode="promise_in_bounds")


def _add_rows(terms: Any, rows: Any, *, size: int, most_terms: int) -> Any:
    wide = long_sums.accumulator(terms.dtype, most_terms)
    sums = jnp.zeros((size, terms.shape[1]), wide)
    if terms.size:
        sums = sums.at[rows].add(terms.astype(wide), mode="promise_in_bounds")
    return sums.astype(terms.dtype)


def _add_rows_repeatably(terms: Any, rows: Any, *, size: int, most_terms: int) -> Any:
    rows, terms = summed_by_row(jnp, rows, terms)
    return _add_rows(terms, rows, size=size, most_terms=1)


def _multiply(a: Any, b: Any) -> Any:
    if not b.shape[-2]:  # XLA may fold a product of no terms, and then divides by zero
        return jnp.zeros((*a.shape[:-1], b.shape[-1]), a.dtype)
    return jnp.matmul(a, b, precision=_EXACT)


_matmul = functools.partial(long_sums.matmul, multiply=_multiply)


def _dot(x: Any, matrix: Any) -> Any:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return _matmul(rows, matrix).reshape(*x.shape[:-1], matrix.shape[1])


def _contract(a: Any, b: Any) -> Any:
    rows = math.prod(a.shape[:-1])
    a, b = (x.reshape(rows, x.shape[-1]) for x in (a, b))
    if not rows or long_sums.piece_length(a.dtype, a.shape[1], rows, b.shape[1]):
        return _matmul(a.T, b)
    return jnp.tensordot(a, b, (0, 0), precision=_EXACT)


def _cholesky(a: Any) -> Any:
    lower = lax.linalg.cholesky(a.mT, symmetrize_input=False)
    return linalg.or_nan(jnp, lower.mT, lower.diagonal(0, -2, -1) > 0)


def _lu(a: Any) -> Any:
    if a.shape[-1] <= linalg.SMALL:
        return linalg.eliminate(jnp, a, functools.partial(lax.fori_loop, 0))
    factors, _, order = lax.linalg.lu(a)
    return jnp.concatenate([factors, order[..., None, :].astype(a.dtype)], -2)


def _solve(a: Any, b: Any, *, kind: str, unit: bool) -> Any:
    lower = kind == "lower"
    x = lax.linalg.triangular_solve(a, b, left_side=True, lower=lower, unit_diagonal=unit)
    return x if unit else linalg.or_nan(jnp, x, abs(a.diagonal(0, -2, -1)) > 0)


def _conv(x: Any, w: Any, *, strides: Any, dilation: Any, groups: int, **sizes: Any) -> Any:
    rank = len(strides)
    rows, last = x.shape[: -rank - 1], (0, rank + 1, *range(1, rank + 1))
    if not (x.size and w.size):
        return jnp.zeros((*rows, *sizes["dims"], w.shape[-1]), x.dtype)
    y = lax.conv_general_dilated(
        x.reshape(-1, *x.shape[-rank - 1 :]),
        w,
        strides,
        list(zip(sizes["before"], sizes["after"], strict=True)),
        rhs_dilation=dilation,
        dimension_numbers=lax.ConvDimensionNumbers(last, (rank + 1, rank, *range(rank)), last),
        feature_group_count=groups,
        precision=_EXACT,
    )
    return y.reshape(rows + y.shape[1:])


def _adjoint(forward: Callable[[Any], Any], shape: tuple[int, ...], y: Any) -> Any:
    return jax.linear_transpose(forward, jax.ShapeDtypeStruct(shape, y.dtype))(y)[0]


def _conv_input(w: Any, y: Any, *, dims: tuple[int, ...], **attrs: Any) -> Any:
    rows, counts = y.shape[: -len(dims) - 1], y.shape[-len(dims) - 1 : -1]
    shape = (*rows, *dims, w.shape[-2] * attrs["groups"])
    return _adjoint(lambda x: _conv(x, w, dims=counts, **attrs), shape, y)


def _conv_filters(x: Any, y: Any, *, dims: tuple[int, ...], **attrs: Any) -> Any:
    shape = (*dims, x.shape[-1] // attrs["groups"], y.shape[-1])
    return _adjoint(lambda w: _conv(x, w, dims=y.shape[-len(dims) - 1 : -1], **attrs), shape, y)


class _Translator(Translator):
    rules: ClassVar[Mapping[Primitive, Callable[..., Any]]] = {
        leaves.CONSTANT: lambda *, value: jnp.asarray(value),
        leaves.SIZE: lambda *, size: jnp.asarray(size, "int64"),
        leaves.IOTA: lambda *, size: lax.iota("int64", size),
        **_UFUNCS,
        workarounds.QUOTIENT: lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)),
        workarounds.FMOD: jnp.fmod,
        elementwise.SIGMOID: lax.logistic,
        elementwise.ERF: lax.erf,
        elementwise.WHERE: jnp.where,
        elementwise.CAST: lambda x, *, dtype: x.astype(dtype),
        movement.BROADCAST: lambda x, *, dims: jnp.broadcast_to(x, dims),
        movement.RESHAPE: lambda x, *, dims: lax.reshape(x, dims),
        movement.TRANSPOSE: lambda x, *, order: lax.transpose(x, order),
        movement.SLICE: _slice,
        movement.PAD: _pad,
        movement.FLIP: jnp.flip,
        movement.CONCAT: lambda *xs, axis: lax.concatenate(xs, axis),
        reductions.SUM: lambda x, *, axes: jnp.sum(x, axes, x.dtype, keepdims=True),
        reductions.PROD: lambda x, *, axes: jnp.prod(x, axes, x.dtype, keepdims=True),
        reductions.MAX: _max,
        reductions.ARGMAX: lambda x, *, axis: jnp.argmax(x, axis, keepdims=True).astype("int64"),
        reductions.CUMSUM: lambda x, *, axis: lax.cumsum(x, axis),
        reductions.CUMPROD: lambda x, *, axis: lax.cumprod(x, axis),
        reductions.ARGSORT: lambda x, *, axis: jnp.argsort(x, axis, stable=True).astype("int64"),
        indexing.GATHER: _gather,
        workarounds.ADD_ROWS: _add_rows,
        convolution.CONV: _conv,
        convolution.CONV_INPUT: _conv_input,
        convolution.CONV_FILTERS: _conv_filters,
        fourier.RFFT: functools.partial(fourier.compute_rfft, xp=jnp),
        fourier.IRFFT: functools.partial(fourier.compute_irfft, xp=jnp),
        linalg.CHOLESKY: _cholesky,
        linalg.LU: _lu,
        linalg.SOLVE: _solve,
        products.DOT: _dot,
        products.CONTRACT: _contract,
        products.MATMUL: _matmul,
    }

    def scan(
        self, loop: Loop, length: Any, states: list[Any], sequences: list[Any], fixed: list[Any]
    ) -> list[Any]:
        def step(carries: list[Any], elements: list[Any]) -> tuple[list[Any], list[Any]]:
            return self.step(loop, [*carries, *elements, *fixed])

        if loop.limit is None or not length:
            finals, stacks = lax.scan(step, states, sequences, length, reverse=loop.reverse)
            return [*finals, *stacks]

        def end(carries: list[Any]) -> Any:
            return jnp.minimum(jnp.max(loop.limit_in(carries), initial=0), length)

        def limited(values: tuple[Any, ...]) -> tuple[Any, ...]:
            count, carries, stacks = values
            time = end(carries) - 1 - count if loop.reverse else count
            nexts, outputs = step(carries, [x[time] for x in sequences])
            return (
                count + 1,
                nexts,
                [x.at[time].set(y) for x, y in zip(stacks, outputs, strict=True)],
            )

        zeros = [jnp.zeros((length, *self.shape(y)), y.dtype) for y in loop.outputs]
        start = jnp.int64(0), states, zeros
        _, finals, stacks = lax.while_loop(lambda v: v[0] < end(v[1]), limited, start)
        return [*finals, *stacks]


class _GpuTranslator(_Translator):
    rules: ClassVar = {**_Translator.rules, workarounds.ADD_ROWS: _add_rows_repeatably}


def _devices(platform: str) -> Sequence[Any]:
    try:
        devices: Sequence[Any] = jax.local_devices(backend=platform)
    except RuntimeError:  # JAX has no such platform here
        return []
    return devices


class JaxEngine(Engine):
    """Runs segments with `jax.jit`, and loops with `lax.scan`."""

    compiles_each_shape = True

    def compile(self, segment: Segment, device: str) -> Bind:
        # JAX's versions differ in how to name the sharding of one device, so ask an array for it.
        place = jax.device_put(np.float32(0), pick_device(device, _devices)).sharding
        segment = segment.rewritten(_WORKAROUNDS)
        translator = _Translator if device == "cpu" else _GpuTranslator

        def outputs(sizes: tuple[int, ...], *inputs: Any) -> list[Any]:
            return translator(segment, sizes).outputs(inputs)

        jitted = jax.jit(
            outputs,
            static_argnums=0,
            in_shardings=place,  # or it compiles again when a NumPy input becomes one of its own
            out_shardings=place,
            compiler_options=_COMPILER_OPTIONS,
        )

        def accept(x: Any) -> Any:
            here = type(x) is np.ndarray or (isinstance(x, jax.Array) and x.sharding == place)
            return x if here else np.asarray(x)

        def bind(size_of: SizeOf) -> Runner:
            sizes = tuple(size_of(size) for size in segment.sizes)

            first: list[Any] = [
                if_slow("XLA is compiling, as for each new shape. If it recurs, pad batches.")
            ]

            def run(*inputs: Any) -> list[Any]:
                notice, first[0] = first[0], contextlib.nullcontext()
                with jax.enable_x64(True), notice:
                    results = jitted(sizes, *map(accept, inputs))
                # JAX reads NumPy inputs in place, so it must finish before their owner goes on.
                return [x.block_until_ready() for x in results]

            return run

        return bind

    def convolves(self, node: Tensor) -> bool:
        # On a CPU, XLA takes ten times as long or more for a depthwise convolution as for its
        # slices, and so it does for the gradient of any filters in groups.
        is_depthwise = convolution.parts(node)[convolution.FILTERS].dims[-2] == 1
        is_slow = is_depthwise or node.op is convolution.CONV_FILTERS
        return node.attrs["groups"] == 1 or not is_slow

    def gpus(self) -> list[str]:
        return [f"gpu:{index}" for index in range(len(_devices("gpu")))]

    def upload(self, value: Any, device: str) -> Any:
        if self.shares(value, device):
            return value
        with jax.enable_x64(True):
            return jax.device_put(np.asarray(value), pick_device(device, _devices))

    def shares(self, value: Any, device: str) -> bool:
        is_own = isinstance(value, jax.Array) and value.devices() == {pick_device(device, _devices)}
        return is_own and value.size > 0

    def from_dlpack(self, array: Any) -> Any:
        with jax.enable_x64(True):
            return jnp.from_dlpack(array) if array.size else np.zeros(array.shape, array.dtype)


ENGINE = JaxEngine()
