"""For each primitive: the dtypes that it takes, and its cases for one dtype."""

import itertools

import numpy as np
from scipy import linalg, special

from odin import backend as K
from odin.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS
from odin.graph.ops.composite import composite
from odin.graph.ops.random import noise
from odin.graph.primitives.definition import PRIMITIVES, PRIMITIVES as P
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.scan import Loop, run_loop
from tests.helpers import Case, normal

BITS = ("bool", *INTEGERS)
NAN, INF = np.nan, np.inf
TABLE = {}


def cases(*names, dtypes=DTYPES):
    """Register a generator of `(op, reference, inputs, order)`, given a primitive and a dtype."""

    def register(generate):
        TABLE.update(dict.fromkeys(names, (dtypes, generate)))

    return register


def cases_of(name, dtype):
    rows = TABLE[name][1](P[name], dtype)
    return [
        Case(op, reference, inputs, order=order, name=f"{name} #{i} in {dtype}")
        for i, (op, reference, inputs, order) in enumerate(rows)
    ]


def plain(dtype, *shape, seed=0):
    """Ordinary values. As floats, they keep clear of 0 and of every kink."""
    x = normal(*shape, seed=seed)
    if dtype in FLOATS:
        return np.asarray(x * 0.5 + np.copysign(0.3, x), dtype)
    return np.asarray(x > 0 if dtype == "bool" else x * 4).astype(dtype)


def edges(dtype):
    if dtype in FLOATS:
        values = [NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 0.1, 3, -7, 100, -1000]
    elif dtype in INTEGERS:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, -1, 2, -3, 7, -7]
    else:
        values = [False, True]
    return np.array(values, dtype)


def edge_rows(dtype):
    """Rows of three that hold ties and, as floats, NaN and infinities in each position."""
    values = edges(dtype)[:6] if dtype in FLOATS else edges(dtype)[:4]
    return np.array(list(itertools.product(values, repeat=3)), dtype)


def edge_pairs(dtype):
    return [np.array(x) for x in np.meshgrid(edges(dtype), edges(dtype))]


def bound(primitive, **attributes):
    return lambda *xs: primitive(*xs, **attributes)


def gradient_of(op, i=0):
    return lambda *xs: K.gradients(K.sum(op(*xs)), xs[i])


UNARY = {
    **dict.fromkeys(["negative", "sign", "abs"], NUMBERS),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh"], FLOATS),
    **dict.fromkeys(["sigmoid", "erf", "floor", "ceil", "round"], FLOATS),
    "not": BITS,
}
BINARY = {
    **dict.fromkeys(["add", "subtract", "multiply", "floor_divide", "mod", "power"], NUMBERS),
    **dict.fromkeys(["maximum", "minimum", "less", "less_equal"], NUMBERS),
    **dict.fromkeys(["and", "or", "xor"], BITS),
    **dict.fromkeys(["divide", "arctan2"], FLOATS),
    "equal": DTYPES,
}
REFERENCES = {
    "sigmoid": special.expit,
    "erf": special.erf,
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
}


def _reference(primitive):
    return REFERENCES.get(primitive.name) or getattr(np, primitive.name)


def _unary(primitive, dtype):
    reference, x = _reference(primitive), plain(dtype, 2, 3)
    yield primitive, reference, [abs(x) if primitive.name in ("log", "log1p", "sqrt") else x], 2
    yield primitive, reference, [edges(dtype)], 0
    if primitive.name in ("expm1", "log1p", "tanh", "sin", "erf"):  # relative accuracy near 0
        tiny = np.array([1e-20, -1e-9, 1e-4], dtype)
        yield lambda x: primitive(x) / x, lambda x: reference(x) / x, [tiny], 0
    if primitive.name == "abs" and dtype in FLOATS:
        yield gradient_of(primitive), np.sign, [np.array([-2, 0, 2], dtype)], 0


def _binary(primitive, dtype):
    name, reference = primitive.name, _reference(primitive)
    a, b = plain(dtype, 2, 3), plain(dtype, 2, 3, seed=1)
    left, right = edge_pairs(dtype)
    if name == "power" and dtype in FLOATS:
        a = abs(a)
        zeros = [np.zeros(3, dtype), np.array([0, 1, 2], dtype)]
        yield gradient_of(primitive), lambda a, b: np.array([0, 1, 0], dtype), zeros, 0
        yield gradient_of(primitive, 1), lambda a, b: np.zeros(3, dtype), zeros, 0
    elif name == "power":  # The op lets no negative exponent through.
        b, right = abs(b), right % 41
    elif name in ("floor_divide", "mod") and dtype in INTEGERS:  # Nor a divisor of 0.
        b, right = (np.where(x == 0, 5, x) for x in (b, right))
    elif name in ("maximum", "minimum") and dtype in FLOATS:
        yield gradient_of(primitive), lambda a, b: np.full_like(a, 0.5), [a, a], 0
    yield primitive, reference, [a, b], 2
    yield primitive, reference, [left, right], 0


for _table, _generate in ((UNARY, _unary), (BINARY, _binary)):
    for _name, _dtypes in _table.items():
        cases(_name, dtypes=_dtypes)(_generate)


@cases("where")
def _(where, dtype):
    yield where, np.where, [plain("bool", 2, 3), plain(dtype, 2, 3), plain(dtype, 2, 3, seed=1)], 2
    a, b = edge_pairs(dtype)
    yield where, np.where, [plain("bool", *a.shape), a, b], 0


@cases("cast")
def _(cast, dtype):
    for target in DTYPES:
        x = edges(dtype)
        defined = x[3:] if dtype in FLOATS and target in INTEGERS else x
        yield bound(cast, dtype=target), lambda x, t=target: x.astype(t), [defined], 0
    if dtype == "float32":
        yield bound(cast, dtype="float64"), np.float64, [plain(dtype, 3)], 2


@cases("identity", "placeholder")
def _(primitive, dtype):
    op = primitive if primitive.name == "identity" else lambda x: x
    yield op, np.copy, [plain(dtype, 2, 3)], 2
    yield op, np.copy, [plain(dtype)], 0


@cases("debug_print")
def _(primitive, dtype):
    yield lambda x: primitive(x, x, label="x"), np.copy, [plain(dtype, 2, 3)], 2


@cases("stop_gradient")
def _(stop, dtype):
    yield stop, np.copy, [edges(dtype)], 0
    if dtype in FLOATS:
        yield gradient_of(lambda x: x * stop(x)), np.copy, [plain(dtype, 3)], 0


@cases("check")
def _(check, dtype):
    inputs = [plain(dtype, 3), np.ones(3, bool)]
    yield bound(check, message="never", size=3), lambda x, valid: x, inputs, 2


@cases("quantized", dtypes=FLOATS)
def _(primitive, dtype):
    levels = (np.arange(48).reshape(8, 6) * 5 - 127).astype("int8")
    scale = np.array([[0, 0.25, 2, 3, 4, 5]]).astype(dtype)
    op = bound(primitive, levels=levels, scale=scale, dims=(8, 2, 3), kind="variable")
    yield op, lambda: (levels * scale).reshape(8, 2, 3), [], 0


@cases("constant", "variable")
def _(primitive, dtype):
    make = getattr(K, primitive.name)
    yield lambda: make(edges(dtype), dtype), lambda: edges(dtype), [], 0
    if dtype in FLOATS:
        x, leaf = plain(dtype, 3), make([1, 2, 3], dtype)
        yield lambda x: K.gradients(K.sum(x * leaf), leaf), np.copy, [x], 0


@cases("size", "iota")
def _(primitive, dtype):
    reference = np.int64 if primitive.name == "size" else np.arange
    for x in (plain(dtype, 3, 2), plain(dtype, 0, 2)):
        yield (
            lambda x: primitive(size=x.dims[0] * x.dims[1] // 4 * 3),
            lambda x: reference(x.size // 4 * 3),
            [x],
            0,
        )


@cases("noise", dtypes=FLOATS)
def _(primitive, dtype):
    def gradient_sees_the_same_draw(x):
        draw = noise("uniform", x.dims, dtype)
        return K.equal(K.gradients(K.sum(x * draw), x), draw) & (draw >= 0) & (draw < 1)

    yield gradient_sees_the_same_draw, lambda x: np.ones(x.shape, bool), [plain(dtype, 4, 5)], 0


def _with_empty(op, reference, dtype, shape, axis=0):
    """A case of ordinary values, and one where `axis` is empty."""
    yield op, reference, [plain(dtype, *shape)], 2
    yield op, reference, [plain(dtype, *shape[:axis], 0, *shape[axis + 1 :])], 0


@cases("broadcast")
def _(broadcast, dtype):
    yield from _with_empty(
        lambda x: broadcast(x, dims=(2, x.dims[0], 3)),
        lambda x: np.broadcast_to(x, (2, len(x), 3)),
        dtype,
        (2, 1),
    )


@cases("reshape")
def _(reshape, dtype):
    yield from _with_empty(
        lambda x: reshape(x, dims=(x.dims[1], 1, x.dims[0])),
        lambda x: x.reshape(3, 1, len(x)),
        dtype,
        (2, 3),
    )


@cases("transpose")
def _(transpose, dtype):
    op = bound(transpose, order=(1, 2, 0))
    yield from _with_empty(op, lambda x: x.transpose(1, 2, 0), dtype, (2, 3, 2))


@cases("flip")
def _(flip, dtype):
    yield from _with_empty(bound(flip, axis=1), lambda x: x[:, ::-1], dtype, (2, 3), 1)


@cases("slice")
def _(slice_, dtype):
    op = bound(slice_, axis=1, start=1, step=2, size=2)
    yield from _with_empty(op, lambda x: x[:, 1:4:2], dtype, (2, 6))
    yield (
        lambda x: slice_(x, axis=0, start=x.dims[0], step=3, size=0),
        lambda x: x[:0],
        [plain(dtype, 2)],
        1,
    )


@cases("pad")
def _(pad, dtype):
    def reference(x, step):
        result = np.zeros((len(x), 7), x.dtype)
        result[:, 1::step][:, : x.shape[1]] = x
        return result

    for step in (1, 2):
        op = bound(pad, axis=1, start=1, step=step, size=7)
        yield from _with_empty(op, lambda x, step=step: reference(x, step), dtype, (2, 3), 1)
    yield op, lambda x: reference(x, 2), [edge_rows(dtype)], 0


@cases("concatenate")
def _(concat, dtype):
    inputs = [plain(dtype, 2, width) for width in (2, 0, 1)]
    yield bound(concat, axis=1), lambda *xs: np.hstack(xs), inputs, 2


@cases("sum", "prod", "max", dtypes=NUMBERS)
def _(primitive, dtype):
    def pair(*axes):
        own = {} if primitive.name == "max" else {"dtype": dtype if dtype in INTEGERS else None}
        reduce = getattr(np, primitive.name)
        return bound(primitive, axes=axes), lambda x: reduce(x, axes, keepdims=True, **own)

    yield *pair(0, 2), [plain(dtype, 2, 3, 2)], 2
    yield *pair(1), [edge_rows(dtype)], 0
    yield *pair(1), [plain(dtype, 0, 2)], 0
    if primitive.name != "max":
        yield *pair(0), [plain(dtype, 0, 2)], 0
    if primitive.name == "prod":
        yield *pair(1), [np.array([[0, 2, 3], [0, 0, 3], [0, 0, 0]], dtype)], 2
    if primitive.name == "max" and dtype in FLOATS:
        shares = np.array([[0.5, 0, 0.5]], dtype)
        yield gradient_of(pair(1)[0]), lambda x: shares, [np.array([[3, 1, 3]], dtype)], 0


@cases("argmax", "argsort", "cumsum", "cumprod", dtypes=NUMBERS)
def _(primitive, dtype):
    reference = {
        "argmax": lambda x, axis: x.argmax(axis, keepdims=True),
        "argsort": lambda x, axis: x.argsort(axis, kind="stable"),
        "cumsum": lambda x, axis: x.cumsum(axis, x.dtype),
        "cumprod": lambda x, axis: x.cumprod(axis, x.dtype),
    }[primitive.name]
    yield bound(primitive, axis=0), lambda x: reference(x, 0), [plain(dtype, 3, 2)], 2
    empty = [plain(dtype, 0, 2)] + [plain(dtype, 2, 0)] * (primitive.name != "argmax")
    for x in (edge_rows(dtype), *empty):
        yield bound(primitive, axis=1), lambda x: reference(x, 1), [x], 0


PICKS = np.array([[2, 0, 2], [1, 1, 0]])


@cases("gather")
def _(gather, dtype):
    table = plain(dtype, 3, 2)
    for indices, order in ((PICKS, 2), (np.array(1, "int32"), 1), (PICKS[:0], 1)):
        yield bound(gather, batch=0), lambda x, i: x[i], [table, indices], order
    inputs = [plain(dtype, 2, 3, 2), PICKS.astype("int32")]
    yield bound(gather, batch=1), lambda x, i: x[[[0], [1]], i], inputs, 2
    yield bound(gather, batch=0), lambda x, i: x[i], [table[:0], PICKS[:0]], 0


@cases("scatter_add", dtypes=NUMBERS)
def _(scatter, dtype):
    def reference(updates, indices, batch):
        result = np.zeros((*indices.shape[:batch], 4, 2), updates.dtype)
        for place in np.ndindex(indices.shape):
            result[(*place[:batch], indices[place])] += updates[place]
        return result

    for batch, indices, order in ((0, PICKS, 2), (1, PICKS.astype("int32"), 2), (0, PICKS[:0], 0)):
        inputs = [plain(dtype, *indices.shape, 2), indices]
        yield (
            bound(scatter, batch=batch, size=4),
            lambda u, i, b=batch: reference(u, i, b),
            inputs,
            order,
        )


@cases("dot", "contract", "matmul", dtypes=FLOATS)
def _(primitive, dtype):
    subscripts, shapes = {
        "dot": ("btk,kn->btn", lambda k: [(2, 2, k), (k, 2)]),
        "contract": ("btk,btn->kn", lambda k: [(2, k, 2), (2, k, 3)]),
        "matmul": ("bmk,bkn->bmn", lambda k: [(2, 2, k), (2, k, 2)]),
    }[primitive.name]

    def reference(a, b):
        return np.einsum(subscripts, a, b)

    for inner, order in ((3, 2), (0, 1)):
        yield primitive, reference, [plain(dtype, *shape) for shape in shapes(inner)], order
    a, b = (plain(dtype, *shape) for shape in shapes(3))
    a.flat[:2], b.flat[0] = edges(dtype)[:2], 0
    yield primitive, reference, [a, b], 0
    if primitive.name != "matmul":  # no leading axes
        b, vector = (plain(dtype, 3, 2), np.dot) if primitive.name == "dot" else (b[0, 1], np.outer)
        yield primitive, vector, [plain(dtype, 3), b], 1


def matrices(dtype, *shape):
    """Well conditioned, and with their largest entries off the diagonal, so that they pivot."""
    return (plain(dtype, *shape) + 4 * np.roll(np.eye(shape[-1]), 1, axis=0)).astype(dtype)


@cases("rfft", dtypes=FLOATS)
def _(rfft, dtype):
    def reference(x):
        spectrum = x @ linalg.dft(x.shape[-1])[:, : x.shape[-1] // 2 + 1]
        return np.stack([spectrum.real, spectrum.imag], -2).astype(x.dtype)

    for shape, order in ((2, 6), 2), ((3,), 1), ((0, 2), 0):
        yield rfft, reference, [plain(dtype, *shape)], order


@cases("irfft", dtypes=FLOATS)
def _(irfft, dtype):
    for leading, n, order in ((2,), 6, 2), ((), 3, 1), ((0,), 2, 0):
        possible = np.ones((2, n // 2 + 1), dtype)
        possible[1, [0, -1 if n % 2 == 0 else 0]] = 0
        yield (
            lambda x, n=n, possible=possible: irfft(x * possible, size=n),
            lambda x, n=n: np.fft.irfft(x[..., 0, :] + 1j * x[..., 1, :], n),
            [plain(dtype, *leading, *possible.shape)],
            order,
        )


@cases("cholesky", dtypes=FLOATS)
def _(cholesky, dtype):
    def reference(a):
        return np.linalg.cholesky(a.mT @ a).mT

    for shape, order in ((2, 3, 3), 2), ((0, 2, 2), 0), ((2, 0, 0), 0):
        a = matrices(dtype, *shape)
        yield lambda a: cholesky(a.mT @ a if dtype in FLOATS else a), reference, [a], order


@cases("lu", dtypes=FLOATS)
def _(lu, dtype):
    def reference(a):
        n, result = a.shape[-1], np.zeros((len(a), a.shape[-1] + 1, a.shape[-1]), a.dtype)
        for matrix, own in zip(a, result, strict=True) if n else ():
            rows, lower, upper = linalg.lu(matrix, p_indices=True)
            own[:n], own[n] = np.tril(lower, -1) + upper, np.argsort(rows)
        return result

    for shape, order in ((2, 3, 3), 2), ((0, 2, 2), 0), ((2, 0, 0), 0):
        yield lu, reference, [matrices(dtype, *shape)], order


@cases("solve", dtypes=FLOATS)
def _(solve, dtype):
    def reference(a, b, kind, unit):
        a = {"lower": np.tril, "upper": np.triu, "general": np.copy}[kind](a)
        return np.linalg.solve(np.where(np.eye(a.shape[-1]) * unit, 1, a), b)

    for kind, unit in ("general", False), ("lower", False), ("upper", False), ("lower", True):
        options = {"kind": kind, "unit": unit}
        for batch, n, k in (2, 3, 2), (0, 2, 2), (2, 0, 2), (2, 2, 0):
            a = matrices(dtype, batch, n, n)
            a = a if kind == "general" else np.roll(a, -1, axis=1)
            inputs, order = [a, plain(dtype, batch, n, k)], 2 * (n == 3)
            yield bound(solve, **options), bound(reference, **options), inputs, order


@cases("conv", "conv_input", "conv_filters", dtypes=FLOATS)
def _(primitive, dtype):
    # taps[o, k, i] is 1 where cell k of the window of output o meets input i.
    taps = np.fromfunction(lambda o, k, i: 2 * o + k - 1 == i, (2, 3, 4)).astype(dtype)
    operands = {"bic": (2, 4, 2), "kcf": (3, 2, 3), "bof": (2, 2, 3)}
    result = {"conv": "bof", "conv_input": "bic", "conv_filters": "kcf"}[primitive.name]
    dims = (operands.pop(result)[result != "kcf"],)
    op = bound(primitive, strides=(2,), dilation=(1,), groups=1, before=(1,), after=(0,), dims=dims)

    def fixed(*xs):
        return op(*map(K.reshape, xs, operands.values()))

    def reference(*xs):
        return np.einsum(f"oki,{','.join(operands)}->{result}", taps, *xs)

    yield fixed, reference, [plain(dtype, *shape) for shape in operands.values()], 2


@cases("scan", "result", "argument")
def _(primitive, dtype):
    def step(h, x, w):
        return h ^ (x & w) if dtype == "bool" else h * w + x

    def op(h, xs, w):
        carry, element, fixed = (argument(h.dims, dtype) for _ in range(3))
        new = step(carry, element, fixed)
        totals = () if dtype == "bool" else (new,)
        loop = Loop((carry,), (element,), (fixed,), (new,), (carry,), totals, reverse=reverse)
        return run_loop(loop, [h, xs, w], xs.dims[0]).flat()

    def reference(h, xs, w):
        before, total = np.zeros_like(xs), np.zeros_like(h)
        for t in range(len(xs))[:: -1 if reverse else 1]:
            before[t], h = h, step(h, xs[t], w)
            total = total + h
        return [h, before] if dtype == "bool" else [h, before, total]

    # The three work only together, so they share out the cases.
    length, reverse, order = {
        "scan": (3, False, 2),
        "result": (3, True, 1),
        "argument": (0, False, 1),
    }[primitive.name]
    yield op, reference, [plain(dtype, 2), plain(dtype, length, 2), plain(dtype, 2, seed=1)], order


@cases("custom", "custom_result")
def _(primitive, dtype):
    def op(x):
        dy, kept = argument(x.dims, dtype), argument(x.dims, dtype)
        slope = dy * 2 * kept if dtype in FLOATS else dy
        y = PRIMITIVES["stop_gradient"](x * x)
        hub = PRIMITIVES["custom"](y, x, x, loop=Loop((), (dy,), (kept,), (), (slope,)))
        return PRIMITIVES["custom_result"](y, hub, index=0)

    yield op, lambda x: x * x, [plain(dtype, 2, 3)], 1


@cases("composite")
def _(primitive, dtype):
    @composite
    def where_unequal(a, b):
        return K.where(K.equal(a, b), a, b)

    yield where_unequal, lambda a, b: b, [plain(dtype, 2, 3), plain(dtype, 2, 3, seed=1)], 1


@cases("loop_gradient", "gradient_result", dtypes=FLOATS)
def _(primitive, dtype):
    def op(h, xs):
        carry, element = argument(h.dims, dtype), argument(h.dims, dtype)
        loop = Loop((carry,), (element,), (), (carry * element,))
        scan = P["scan"](h, xs, loop=loop, length=xs.dims[0])
        return P["gradient_result"](P["loop_gradient"](scan, h, given=(0,)), index=0)

    yield op, lambda h, xs: h * xs.prod(0), [plain(dtype, 2), plain(dtype, 3, 2)], 1
