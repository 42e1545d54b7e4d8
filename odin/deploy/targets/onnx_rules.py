"""Each primitive in ONNX's standard ops, within the dtypes that ONNX Runtime has kernels for.

A rule takes a node and its inputs, and gives a graph of `onnx` nodes and of simpler primitives.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odin import backend as K
from odin.graph import sizes
from odin.graph.dtypes import FLOATS
from odin.graph.long_sums import accumulator
from odin.graph.ops.tiling import extend
from odin.graph.passes import workarounds
from odin.graph.passes.elimination import BY_ELIMINATION
from odin.graph.passes.workarounds import merged
from odin.graph.primitives.definition import Primitive, resized
from odin.graph.primitives.elementwise import FLOOR_DIVIDE, cast
from odin.graph.primitives.fourier import bins
from odin.graph.primitives.leaves import CONSTANT, argument, size_tensor
from odin.graph.primitives.movement import (
    CONCAT,
    PAD,
    filled,
    narrow,
    reshape,
    swap,
    transpose,
    unbroadcast,
    without_broadcasts,
)
from odin.graph.primitives.products import DOT
from odin.graph.primitives.reductions import ARGMAX, CUMPROD, CUMSUM, MAX
from odin.graph.primitives.scan import Loop, run_loop
from odin.graph.sizes import Dim, Symbol
from odin.graph.tensor import Tensor

OPSET = 18
Rule = Callable[..., Tensor]
ONNX = Primitive("onnx", lambda rule, *inputs, dims, dtype, **_: (dims, dtype), listed=False)


def onnx(
    op: str, like: Tensor, *inputs: Tensor, result: tuple[int, int] = (0, 1), **attributes: Any
) -> Tensor:
    """A result of the ONNX node `op`, which has the shape and the dtype of `like`.

    `result` is its position, and how many the node has.
    """
    options = tuple(attributes.items())
    return ONNX(*inputs, dims=like.dims, dtype=like.dtype, name=op, result=result, options=options)


ABSENT = onnx("", argument((), "bool"))  # an optional input that is left out


def vector(*dims: Dim) -> Tensor:
    """Sizes as a tensor with one axis."""
    if all(isinstance(size, int) for size in dims):
        return K.constant(np.array(dims, np.int64), "int64")
    if len(dims) > 1:
        return CONCAT(*map(vector, dims), axis=0)
    terms = []
    for monomial, coefficient in sizes.terms_of(dims[0]).items():
        factors = [_atom(atom) for atom, power in monomial for _ in range(power)]
        if coefficient != 1 or not factors:
            factors.append(vector(coefficient))
        terms.append(functools.reduce(K.multiply, factors))
    return functools.reduce(K.add, terms)


def _atom(atom: sizes.Atom) -> Tensor:
    if isinstance(atom, Symbol):
        if atom.axis is None:
            return reshape(cast(atom.source, "int64"), (1,))
        return onnx("Shape", vector(1), atom.source, start=atom.axis, end=atom.axis + 1)
    a, b = vector(atom.left), vector(atom.right)
    if atom.function == "root":
        return K.maximum(cast(K.sqrt(cast(a, "float64")), "int64"), b)
    if atom.function != "floordiv":
        return onnx(atom.function.title(), a, a, b)
    if isinstance(atom.right, int):
        return onnx("Div", a, a - onnx("Mod", a, a, b), b)
    return FLOOR_DIVIDE(a, b)


def _plain(op: str, for_integers: str | None = None) -> Rule:
    def rule(node: Tensor, *_: Tensor) -> Tensor:
        name = for_integers if for_integers and node.dtype != "bool" else op
        return onnx(name, node, *without_broadcasts(node))

    return rule


def _where(node: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if node.dtype == "bool":
        return (condition & a) | (~condition & b)
    return onnx("Where", node, *without_broadcasts(node))


def _divide(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    top = unbroadcast(a)
    if top.op is CONSTANT and (top.attrs["value"] == 1).all():
        return onnx("Reciprocal", node, b)  # ONNX Runtime's optimiser breaks `1 / b * c`
    return _plain("Div")(node)


def _expm1(node: Tensor, x: Tensor) -> Tensor:
    """Dividing by the logarithm undoes the rounding of `u`, as Kahan found."""
    u = K.exp(x)
    return K.where(K.equal(u, 1), x, K.where(abs(x) < 1, (u - 1) * (x / K.log(u)), u - 1))


def _log1p(node: Tensor, x: Tensor) -> Tensor:
    u = 1 + x
    return K.where(K.equal(u, 1), x, K.log(u) * K.where(abs(x) < 1, x / (u - 1), 1))


def _erf(node: Tensor, x: Tensor) -> Tensor:
    if x.dtype == "float32":
        return onnx("Erf", node, x)
    # The integral itself, by Gauss's rule. From 6 on, it rounds to 1.
    points, weights = (K.constant(a[28:], x.dtype) for a in np.polynomial.legendre.leggauss(56))
    area = K.sum(K.exp(-K.square(x[..., None] * points)) * weights, -1)
    return K.where(abs(x) >= 6, K.sign(x), x * area * (2 / math.sqrt(math.pi)))


def _arctan2(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    def is_negative(x: Tensor) -> Tensor:
        return (x < 0) | (1 / x < 0)  # -0.0 too

    rise, run = abs(a), abs(b)
    slope = K.where(K.equal(rise, run), K.sign(rise), rise / run)
    rough = cast(slope, "float32")
    angle = cast(onnx("Atan", rough, rough), a.dtype)
    if a.dtype == "float64":  # one step of Newton's method gives all the digits
        x, y = K.minimum(1 / slope, 1), K.minimum(slope, 1)
        cos, sin = K.cos(angle), K.sin(angle)
        angle += (y * cos - x * sin) / (x * cos + y * sin)
    angle = K.where(is_negative(b), math.pi - angle, angle)
    return K.where(is_negative(a), -angle, angle)


def _noise(node: Tensor) -> Tensor:
    op, like = f"Random{node.attrs['kind'].title()}Like", filled(0, node.dims, node.dtype)
    return onnx(op, node, like, doc_string=f"draw {node.attrs['key']}")  # so no two are merged


def _slice(node: Tensor, x: Tensor) -> Tensor:
    axis, start, step, size = (node.attrs[key] for key in ("axis", "start", "step", "size"))
    return onnx("Slice", node, x, *map(vector, (start, start + size * step, axis, step)))


def flip(node: Tensor, x: Tensor, axis: int) -> Tensor:
    """`x` backwards along `axis`."""
    return onnx("Slice", node, x, *map(vector, (-1, np.iinfo(np.int64).min, axis, -1)))


def _pad(node: Tensor, x: Tensor) -> Tensor:
    axis, start, step, size = (node.attrs[key] for key in ("axis", "start", "step", "size"))
    if step > 1:
        spread = PAD(K.expand_dims(x, axis + 1), axis=axis + 1, start=0, step=1, size=step)
        spread = reshape(spread, resized(x.dims, axis, x.dims[axis] * step))
        return narrow(PAD(spread, axis=axis, start=start, step=1, size=size + step), axis, 0, size)
    ends = [resized((0,) * x.ndim, axis, n) for n in (start, size - start - x.dims[axis])]
    return onnx("Pad", node, x, vector(*ends[0], *ends[1]))


def _total(op: str, running: Primitive, neutral: int) -> Rule:
    def rule(node: Tensor, x: Tensor) -> Tensor:
        axes = node.attrs["axes"]
        if x.dtype in FLOATS:
            return _reduce(op, node, x, axes)
        for axis in axes:  # ONNX Runtime would reduce integers in floats
            totals = running(extend(x, axis, 1, 0, (neutral, neutral)), axis=axis)
            x = narrow(totals, axis, x.dims[axis], 1)
        return x

    return rule


def _reduce(op: str, like: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    return onnx(op, like, x, vector(*axes)) if axes else x


def _max(node: Tensor, x: Tensor) -> Tensor:
    largest = _reduce("ReduceMax", node, x, node.attrs["axes"])
    if x.dtype not in FLOATS:
        return largest
    return K.where(MAX(cast(K.isnan(x), "int32"), **node.attrs), math.nan, largest)


def _argmax(node: Tensor, x: Tensor) -> Tensor:
    first = onnx("ArgMax", node, x, **node.attrs)
    if x.dtype not in FLOATS:
        return first
    nans = cast(K.isnan(x), "int32")
    return K.where(MAX(nans, axes=(node.attrs["axis"],)), ARGMAX(nans, **node.attrs), first)


def _argsort(node: Tensor, x: Tensor) -> Tensor:
    def ascending(keys: Tensor) -> Tensor:
        count = vector(x.dims[node.attrs["axis"]])
        return onnx("TopK", node, keys, count, result=(1, 2), largest=0, **node.attrs)

    def picked(values: Tensor, order: Tensor) -> Tensor:
        return onnx("GatherElements", values, values, order, **node.attrs)

    if x.dtype not in FLOATS:
        return ascending(x)
    order = ascending(K.where(K.isnan(x), 0, x))
    return picked(order, ascending(picked(cast(K.isnan(x), "int32"), order)))  # NaN goes last


def _cumprod(node: Tensor, x: Tensor) -> Tensor:
    x = swap(x, 0, node.attrs["axis"])
    before, factor = (argument(x.dims[1:], x.dtype) for _ in range(2))
    loop = Loop((before,), (factor,), (), (before * factor,), (before * factor,))
    (products,) = run_loop(loop, [filled(1, before.dims, x.dtype), x], x.dims[0]).stacks
    return swap(products, 0, node.attrs["axis"])


def _dft(pairs: Tensor, onesided: int) -> Tensor:
    """The transform of `(count, n, 2)`, or of a real `(count, n, 1)`."""
    count, n, _ = pairs.dims
    # In float32, ONNX Runtime keeps only four digits unless `n` is a power of two.
    dtype = pairs.dtype if isinstance(n, int) and n.bit_count() == 1 else "float64"
    like = argument((count, bins(n) if onesided else n, 2), dtype)
    return cast(onnx("DFT", like, cast(pairs, dtype), axis=1, onesided=onesided), pairs.dtype)


def _rfft(node: Tensor, x: Tensor) -> Tensor:
    spectrum = _dft(merged(x, x.ndim - 1)[..., None], onesided=1)
    return reshape(swap(spectrum, 1, 2), node.dims)


def _irfft(node: Tensor, spectrum: Tensor) -> Tensor:
    """By the transform of the conjugates, since ONNX Runtime's own inverse scales in float32."""
    half = swap(merged(spectrum, spectrum.ndim - 2), 1, 2)
    n = node.attrs["size"]
    whole = half * K.constant([1, -1], node.dtype)
    if (mirrored := n - bins(n)) != 0:
        whole = CONCAT(whole, K.flip(narrow(half, 1, 1, mirrored), 1), axis=1)
    return reshape(_dft(whole, onesided=0)[..., 0] / cast(size_tensor(n), node.dtype), node.dims)


def _add_rows(node: Tensor, terms: Tensor, rows: Tensor) -> Tensor:
    terms = cast(terms, accumulator(node.dtype, node.attrs["most_terms"]))
    zeros, rows = filled(0, node.dims, terms.dtype), K.broadcast_to(rows[:, None], terms.dims)
    return cast(onnx("ScatterElements", zeros, zeros, rows, terms, reduction="add"), node.dtype)


def _product(node: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Matrices that all rows share stay an array of the file, where a quantizer looks for them."""
    shared = unbroadcast(b)
    is_whole = shared.dims[-2:] == b.dims[-2:] and all(b.shape[-2:]) and a.shape[-2:-1] != (0,)
    return onnx("MatMul", node, a, shared if is_whole else b)


def convolves(node: Tensor) -> bool:
    """Whether a convolution stays whole. The others become slices and products."""
    filters = node.op.weights(node)
    return filters is not None and node.dtype == "float32" and all(filters.shape)


def _conv(node: Tensor, x: Tensor, filters: Tensor) -> Tensor:
    attrs, counts = node.attrs, node.attrs["dims"]
    x, rank = merged(x, x.ndim - len(counts) - 1), len(counts)
    # Runtimes refuse to make an empty axis, so one that may be gets a window to spare.
    spare = [int(not sizes.is_nonnegative(count - 1)) for count in counts]
    made = [count + more for count, more in zip(counts, spare, strict=True)]
    for i, stride in enumerate(attrs["strides"]):
        x = extend(x, i + 1, attrs["before"][i], attrs["after"][i] + spare[i] * stride, (0, 0))
    return _channels_first("Conv", node, x, filters, made, [0] * rank)


def _conv_input(node: Tensor, filters: Tensor, y: Tensor) -> Tensor:
    attrs, rank = node.attrs, len(node.attrs["dims"])
    y, made = merged(y, y.ndim - rank - 1), []
    for i, (stride, gap) in enumerate(zip(attrs["strides"], attrs["dilation"], strict=True)):
        count = y.dims[i + 1]
        reach = (count - 1) * stride + (filters.dims[i] - 1) * gap + 1
        # One more step, of zeros, reaches past the end, and leaves no axis empty.
        margins = count - 1, reach - attrs["before"][i] - attrs["dims"][i]
        spare = int(not all(map(sizes.is_nonnegative, margins)))
        y = extend(y, i + 1, 0, spare, (0, 0))
        made.append(reach + spare * stride)
    return _channels_first("ConvTranspose", node, y, filters, made, attrs["before"])


def _channels_first(
    op: str, node: Tensor, x: Tensor, filters: Tensor, made: Sequence[Dim], starts: Sequence[Dim]
) -> Tensor:
    """`node`, cut at `starts` from what the convolution `op` makes: the spatial sizes `made`."""
    attrs, rank = node.attrs, len(made)
    y = onnx(
        op,
        argument((x.dims[0], node.dims[-1], *made), x.dtype),
        transpose(x, [0, rank + 1, *range(1, rank + 1)]),
        transpose(filters, [rank + 1, rank, *range(rank)]),
        strides=attrs["strides"],
        dilations=attrs["dilation"],
        group=attrs["groups"],
    )
    for i, (start, count) in enumerate(zip(starts, attrs["dims"], strict=True)):
        y = narrow(y, i + 2, start, count)
    return reshape(transpose(y, [0, *range(2, rank + 2), 1]), node.dims)


WORKAROUNDS = (
    workarounds.floor_division,
    workarounds.integer_power,
    workarounds.gather_of_rows,
    workarounds.scatter_to_rows,
    workarounds.wide_cumsum,
    workarounds.wide_sum,
    *BY_ELIMINATION,
)
_SAME_NAME = "abs add ceil cos equal exp floor less log round sign sin sqrt tanh"
_RENAMED = {"subtract": "Sub", "multiply": "Mul", "negative": "Neg", "power": "Pow"}
_RENAMED |= {"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual", "quotient": "Div"}
# The writer has leaves and loops. Passes take out the others, and turn each check into a flag.
_COMPOSITES = {"mish": "Mish"}


def has_own_op(node: Tensor) -> bool:
    """Whether ONNX has an op for a composite one. Runtimes have them only for float32."""
    return node.attrs["loop"].name in _COMPOSITES and node.inputs[0].dtype == "float32"


RULES: dict[str, Rule] = {
    "composite": lambda node, *xs: onnx(_COMPOSITES[node.attrs["loop"].name], node, *xs),
    **{name: _plain(name.title()) for name in _SAME_NAME.split()},
    **{name: _plain(op) for name, op in _RENAMED.items()},
    **{op.lower(): _plain(op, f"Bitwise{op}") for op in ("And", "Or", "Xor", "Not")},
    **dict.fromkeys(("identity", "debug_print"), lambda node, x, *_: x),
    "where": _where,
    "cast": lambda node, x: onnx("Cast", node, x, to=np.dtype(node.dtype)),
    "divide": _divide,
    "fmod": lambda node, a, b: onnx("Mod", node, a, b, fmod=1),
    "sigmoid": lambda node, x: 1 / (1 + K.exp(-x)),  # ONNX Runtime's own is 2% off at -12
    "expm1": _expm1,
    "log1p": _log1p,
    "erf": _erf,
    "arctan2": _arctan2,
    "size": lambda node: onnx("Reshape", node, vector(node.attrs["size"]), vector()),
    "iota": lambda node: onnx("Range", node, *map(size_tensor, (0, node.dims[0], 1))),
    "noise": _noise,
    "broadcast": lambda node, x: onnx("Expand", node, x, vector(*node.dims)),
    "reshape": lambda node, x: onnx("Reshape", node, x, vector(*node.dims), allowzero=1),
    "transpose": lambda node, x: onnx("Transpose", node, x, perm=node.attrs["order"]),
    "concatenate": lambda node, *xs: onnx("Concat", node, *xs, **node.attrs),
    "flip": lambda node, x: flip(node, x, **node.attrs),
    "slice": _slice,
    "pad": _pad,
    "sum": _total("ReduceSum", CUMSUM, 0),
    "prod": _total("ReduceProd", CUMPROD, 1),
    "cumsum": lambda node, x: onnx("CumSum", node, x, size_tensor(node.attrs["axis"])),
    "cumprod": _cumprod,
    "max": _max,
    "argmax": _argmax,
    "argsort": _argsort,
    "rfft": _rfft,
    "irfft": _irfft,
    "gather": lambda node, table, rows: onnx("Gather", node, table, rows),
    "add_rows": _add_rows,
    "dot": _product,
    "matmul": _product,
    "contract": lambda node, a, b: DOT(merged(a, a.ndim - 1).T, merged(b, b.ndim - 1)),
    "conv": _conv,
    "conv_input": _conv_input,
}
