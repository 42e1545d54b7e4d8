"""For each op of `K`, calls of it beside a NumPy or SciPy reference."""

from collections import defaultdict

import numpy as np
from scipy import special

from odin import backend as K
from tests.graph.ops import references
from tests.helpers import Case, normal

CASES = defaultdict(list)
NAN, INF = np.nan, np.inf
X, Y, ROW, CUBE = normal(2, 3), normal(2, 3, seed=1), normal(3), normal(2, 3, 4)
INTS, DIVISORS = np.array([[7, -7, 0], [3, 3, -5]]), np.array([[2, 2, 0], [0, -2, -1]])
FLAGS, OTHER_FLAGS = np.array([[1, 0, 1], [0, 0, 0]], bool), np.array([1, 1, 0], bool)
ODD = np.array([[NAN, 1, 1], [INF, -INF, 0], [2, NAN, NAN], [-0.5, 2.5, 2.5]])
EXTREMES = np.array([[np.iinfo("int64").min, 0, np.iinfo("int64").max], [4, -1, -1]])
REFERENCES = {
    **{name: getattr(special, name) for name in ("erf", "logsumexp")},
    **{name: getattr(references, name) for name in references.__all__},
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "log_sigmoid": special.log_expit,
    "softmax": lambda x, axis=-1: special.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: special.log_softmax(x, axis),
    "relu": lambda x, alpha=0: np.where(x > 0, x, alpha * x) if np.any(alpha) else x.clip(0),
    "cast": np.astype,
    "floor": lambda x: np.floor(x).astype(x.dtype),  # NumPy 2.0 turns integers into floats
    "ceil": lambda x: np.ceil(x).astype(x.dtype),
    "stop_gradient": np.copy,
    "argsort": lambda x, axis=-1: np.argsort(x, axis, kind="stable"),
    "one_hot": lambda i, n, dtype="float32": np.eye(n, dtype=dtype)[i],
}


def custom(name, op, reference, *inputs, order=1):
    label = f"{name} #{len(CASES[name])}"
    CASES[name].append(Case(op, reference, inputs, name=label, order=order))


def same(name, *inputs, args=(), order=1, **options):
    """`K.name(*inputs, *args, **options)` is the same as the reference of that name."""
    op, reference = getattr(K, name), REFERENCES.get(name) or getattr(np, name)
    pair = (lambda *xs, f=f: f(*xs, *args, **options) for f in (op, reference))
    custom(name, *pair, *inputs, order=order)


def written(name, function, *inputs, order=1):
    """`function(module, *inputs)` is the same for `K` and for NumPy."""
    pair = (lambda *xs, m=m: function(m, *xs) for m in (K, np))
    custom(name, *pair, *inputs, order=order)


custom("debug_print", lambda x: K.debug_print("x", x), np.copy, X, order=2)
for name in ("exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "softplus", "relu"):
    same(name, X, order=2)
    same(name, ODD, order=0)
for name in ("arctan", "log_sigmoid", "mish"):
    same(name, X, order=2)
    same(name, ODD, order=0)
same("log_sigmoid", np.array([-1e4, 1e4], "float32"), order=0)
for name in ("arctan2", "logaddexp"):
    same(name, X, ROW, order=2)
    same(name, X, X, order=2)
    same(name, ODD.reshape(-1, 1), ODD.reshape(-1), order=0)
same("logaddexp", np.array([-1e4, 1e4], "float32"), args=[1e4], order=0)
for name in ("log", "log1p", "sqrt"):
    same(name, abs(X))
for name in ("negative", "abs", "sign", "square", "floor", "ceil", "round"):
    same(name, X * 3)
    same(name, ODD, order=0)
    same(name, INTS)
for name in ("isnan", "isinf", "isfinite", "logical_not", "stop_gradient"):
    for x in (ODD, INTS, FLAGS):
        same(name, x, order=0)
same("softplus", np.array([0.0, -1.0]), order=2)
same("softplus", np.array([-1e4, 1e4], "float32"), order=0)
same("relu", X, alpha=0.1)
same("relu", X, ROW)
same("relu", INTS)
same("round", X * 100, decimals=1, order=0)
same("round", INTS * 9, decimals=-1)
for x in (X * 3, INTS, FLAGS):
    for dtype in ("int32", "bool", "float64"):
        same("cast", x, args=[dtype])

for name in ("add", "subtract", "multiply", "divide", "floor_divide", "mod", "maximum", "minimum"):
    same(name, X, ROW)
    same(name, X[:, :1], Y[:1])
    same(name, X, args=[0.7])
    if name != "divide":
        same(name, INTS, DIVISORS)
        same(name, INTS, args=[0])
for name in ("add", "multiply", "maximum", "minimum"):
    same(name, FLAGS, OTHER_FLAGS)
for name in ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"):
    same(name, ODD, ODD[3])
    same(name, INTS, args=[3])
    same(name, FLAGS, OTHER_FLAGS)
for kind in ("and", "or", "xor"):
    same(f"logical_{kind}", ODD, OTHER_FLAGS)
    same(f"bitwise_{kind}", INTS, DIVISORS)
    same(f"bitwise_{kind}", FLAGS, OTHER_FLAGS)
same("invert", INTS)
same("invert", FLAGS)
same("power", abs(X), ROW)
same("power", INTS, abs(DIVISORS))
for exponent in (0, 1, 2, 3, -2, 2.0):
    same("power", X, args=[exponent])
same("power", abs(X), args=[0.5])
same("where", FLAGS, X, ROW)
same("where", INTS, X, args=[-1])
same("clip", X, args=[-0.5, 0.5])
same("clip", X, ROW, args=[None])
same("clip", X, ROW, Y)
same("clip", ODD, ODD[2], args=[2], order=0)
same("clip", INTS, args=[None, 2])

for name in ("sum", "mean", "max", "min", "prod", "var", "std", "any", "all", "logsumexp"):
    same(name, CUBE)
    same(name, CUBE, axis=(2, 0), keepdims=True)
    same(name, X, axis=-1, order=2)
    same(name, X[:1], axis=0, order=0)
    same(name, ODD, axis=1, order=0)
for name in ("sum", "prod", "max", "min", "any", "all", "cumsum", "argmax", "argmin", "argsort"):
    for x in (INTS.astype("int32"), FLAGS, EXTREMES):
        same(name, x, axis=1)
for name in ("sum", "prod", "any", "all"):
    same(name, X[:0], axis=0)
for name in ("argmax", "argmin", "argsort", "cumsum"):
    same(name, CUBE)
    same(name, CUBE, axis=None)
    same(name, ODD, axis=-1, order=0)
for name in ("argmax", "argmin"):
    same(name, CUBE, keepdims=True)
    same(name, CUBE, axis=1, keepdims=True)
same("cumprod", X, order=2)
ZEROS = np.array([[2, 0, 3, 0, 1], [0, 0, 0, 2, 3], [2, 3, 1, -3, 0]]) / 2
same("cumprod", ZEROS, axis=1, order=2)
written("cumprod", lambda m, x: m.cumprod(m.reshape(x, (3, 5)), 1), ZEROS, order=2)
for x in (INTS.astype("int32"), FLAGS, ODD, X[:, :0]):
    same("cumprod", x, axis=1, order=0)
for k in (0, 1, -1, 5, -5):
    for name in ("tril", "triu", "diagonal", "trace"):
        same(name, CUBE, args=[k])
    same("diag", ROW, args=[k])
    same("diag", X, args=[k])
for name in ("tril", "triu", "diag", "diagonal", "trace"):
    for x in (ODD, INTS, FLAGS, X[:0]):
        same(name, x, order=0)
for name in ("diagonal", "trace"):
    same(name, CUBE, args=[1, -1, 1])
same("tril", ROW)
same("diag", ODD[1], order=0)
same("diag", OTHER_FLAGS, args=[1])
for name in ("var", "std"):
    same(name, CUBE, axis=1, ddof=1)
for name in ("softmax", "log_softmax"):
    same(name, X, order=2)
    same(name, CUBE, axis=(0, 1))
    same(name, np.array([[1e4, 0, -INF], [-1e4, -1e4, -1e4]]), order=0)
same("top_k", CUBE, args=[2])
same("top_k", CUBE, args=[1], axis=1)
for x in (ODD, EXTREMES, FLAGS):
    same("top_k", x, args=[3], order=0)

for shapes in [
    [(3,), (3,)],
    [(3,), (3, 2)],
    [(2, 2, 3), (3,)],
    [(2, 2, 3), (3, 4)],
    [(3,), (2, 3, 4)],
    [(4, 3), (2, 3, 2)],
    [(2, 1, 2, 3), (3, 3, 2)],
]:
    a, b = (normal(*shape, seed=i) for i, shape in enumerate(shapes))
    same("matmul", a, b)
    same("matmul", (a * 2**28).astype("int64"), (b * 2**28).astype("int64"))
same("matmul", FLAGS, FLAGS.T)
for subscripts, *shapes in [
    ("ij,jk->ik", (2, 3), (3, 4)),
    ("ij, bj -> bi", (4, 3), (2, 3)),
    ("btd,bd->bt", (2, 3, 4), (2, 4)),
    ("bt,btd->bd", (2, 3), (2, 3, 4)),
    ("bqhd,bkhd->bhqk", (2, 2, 2, 3), (2, 3, 2, 3)),
    ("bthd,hde->bthe", (2, 2, 2, 3), (2, 3, 2)),
    ("btij,jikl->btlk", (2, 2, 2, 3), (3, 2, 2, 3)),
    ("bi,bj->bij", (2, 3), (2, 4)),
    ("bi,ijk,bj->bk", (2, 3), (3, 2, 4), (2, 2)),
    ("...ij,...jk", (2, 1, 2, 3), (3, 3, 2)),
    ("ij,ij->", (2, 3), (1, 3)),
    ("ab,cd->d", (2, 3), (3, 2)),
    ("ii", (3, 3)),
    ("iji->ji", (3, 2, 3)),
    ("iii->i", (2, 2, 2)),
    ("bA", (2, 3)),
    (",i", (), (3,)),
]:
    xs = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    for operands in (xs, [(x * 9).astype("int64") for x in xs]):
        written("einsum", lambda m, *xs, s=subscripts: m.einsum(s, *xs), *operands)

for shape in ((4, -1), -1, (2, 1, 12)):
    same("reshape", CUBE, args=[shape])
written("reshape", lambda m, x: m.reshape(x, (m.shape(x)[0], -1)), CUBE)
written("reshape", lambda m, x: m.reshape(x, (m.shape(x)[1] // m.shape(x)[0], -1)), CUBE)
same("transpose", CUBE)
same("transpose", CUBE, axes=(1, -1, 0))
custom("dimshuffle", lambda x: K.dimshuffle(x, (1, "x", 0)), lambda x: x.T[:, None], X)
custom("dimshuffle", lambda x: K.dimshuffle(x, 2, 0), lambda x: x[:, 0].T, CUBE[:, :1])
same("swapaxes", CUBE, args=[0, -1])
written("swapaxes", lambda m, x: m.swapaxes(x.mT, 0, 1), CUBE)
same("expand_dims", X, axis=-1)
same("expand_dims", X, axis=(0, 2))
same("squeeze", CUBE[:1, :, :1])
same("squeeze", CUBE[:1, :, :1], axis=-1)
for axis in (0, -1, None):
    written("concatenate", lambda m, a, b, axis=axis: m.concatenate([a, b, a], axis), X, Y)
    same("flip", X, axis=axis)
    same("repeat", X, args=[2], axis=axis)
    same("roll", X, args=[-4], axis=axis)
    same("take", X, np.array([[1, -1], [0, 1]]), axis=axis)
for axis in (0, 1, -1):
    written("stack", lambda m, a, b, axis=axis: m.stack([a, b], axis), X, Y)
same("split", CUBE, args=[2], axis=-1)
same("split", CUBE, args=[[1, -1, 9]], axis=2)
same("broadcast_to", X[:, :1], args=[(2, 2, 3)])
for reps in (2, (2, 1), (2, 0, 3)):
    same("tile", X, args=[reps])
written("tile", lambda m, a, b: m.tile(a, (m.shape(b)[0], 1)), X[:1], ROW)
same("repeat", X, args=[[2, 0, 1]], axis=1)
same("roll", CUBE, args=[(1, 6)], axis=(1, 2))
same("roll", X[:0], args=[1], axis=0)
same("roll", X, np.array(-5), axis=1)
for mode in ("constant", "edge", "reflect", "symmetric", "wrap"):
    same("pad", X[:1], args=[((1, 0), (7, 2)), mode])
same("pad", X, args=[1], constant_values=(3, -1))
same("pad", FLAGS, args=[(0, 2)])
same("pad", FLAGS, args=[1], constant_values=1)
same("take", X, np.array(2, "int32"), axis=1)
same("take", X, args=[[2, -3]], axis=1)
for table, picks, axis in [
    ((2, 3), (2, 4), 1),
    ((3, 2), (1, 2), 0),
    ((2, 3, 4), (2, 1, 1), 1),
    ((1, 3, 4), (2, 2, 4), -2),
    ((2, 3), (4,), None),
]:
    indices = np.random.default_rng(0).integers(-3, 3, picks)
    same("take_along_axis", normal(*table), indices, axis=axis)
same("scatter_add", X, np.array([1, -1, 0]), normal(3, 3))
same("scatter_add", CUBE, np.array([[2, 2], [0, 1]]), normal(2, 2, 2, 4), axis=1)
same("scatter_add", INTS, np.array([1, 1]), args=[1])
same("scatter_add", X, np.array([[2, 2], [0, -2]]), normal(2, 2), axis=1)
custom(
    "scatter_add",
    lambda x, i, j, u: K.scatter_add(x, (i, j), u),
    lambda x, i, j, u: references.scatter_add(x, (i, j), u),
    *(X, np.array([0, 1, 0]), np.array([2, -2, 2]), ROW),
)


def _rows(x):
    return (K if isinstance(x, K.Tensor) else np).arange(K.shape(x)[0])


def _assigned(x, key, updates):
    result = x.copy()
    result[key] = updates
    return result


for _op, _key, *_inputs in [
    (K.scatter, lambda i: i, X, np.array([1, -1, 0]), normal(3, 3)),
    (K.scatter, lambda i: i, X > 0, np.array(1), np.array([True, False, True])),
    (K.scatter, lambda i: i, ODD, np.array([0]), np.array([np.nan])),
    (
        lambda *a: K.scatter(*a, 1),
        lambda i: (slice(None), i),
        CUBE,
        np.array([[2, 2], [0, 2]]),
        normal(2, 2, 2, 4),
    ),
    (
        lambda *a: K.scatter(*a, 1),
        lambda i: ([[0], [1]], i),
        X,
        np.array([[2, 2], [0, -2]]),
        normal(2, 2),
    ),
    (
        lambda *a: K.scatter(*a, 1),
        lambda i: ([[0], [1]], i[..., 0]),
        CUBE,
        np.array([[[2]], [[0]]]),
        normal(2, 1, 4),
    ),
    (
        lambda x, i, u: K.scatter(x, (_rows(x), i), u),
        lambda i: ([0, 1], i),
        CUBE,
        np.array([2, 0]),
        normal(2, 4),
    ),
]:
    _reference = lambda x, i, u, key=_key: _assigned(x, key(i), u)  # noqa: E731
    custom("scatter", _op, _reference, *_inputs, order=2 * (_inputs[0] is not ODD))
same("one_hot", np.array([[0, 2], [1, 1]]), args=[3])
same("one_hot", np.array(1, "int32"), args=[2, "bool"])

for pad in ("valid", "same", "causal"):
    for shape, size, strides, dilation in [
        ((2, 7, 2), (3,), 1, 2),
        ((1, 7, 2), (4,), 3, 1),
        ((1, 6, 1), (1,), 2, 1),
        ((1, 4, 5, 2), (2, 3), (1, 2), (2, 1)),
        ((1, 3, 3, 4, 1), (2, 1, 2), 2, 1),
    ]:
        x, filters = normal(*shape), normal(*size, shape[-1], 2)
        fixed = Case(
            lambda x, w, a=(strides, pad, dilation), shape=filters.shape: K.conv(
                x, K.reshape(w, shape), *a
            ),
            lambda x, w, a=(strides, pad, dilation): references.conv(x, w, *a),
            (x, filters),
            name=f"conv {shape} {pad}",
        )
        CASES["conv"].append(fixed)
        for mode in ("max", "avg"):
            same("pool", x, args=[size, mode], strides=strides, pad=pad)
for pad in ("valid", "same", "causal"):
    spread = Case(
        lambda x, w, pad=pad: K.conv_transpose(x, K.reshape(w, (4, 2, 3)), 2, pad),
        lambda x, w, pad=pad: references.conv_transpose(x, w, 2, pad),
        (normal(2, 3, 2), normal(4, 2, 3)),
        name=f"conv_transpose {pad}",
    )
    CASES["conv_transpose"].append(spread)
same("pool", normal(1, 5, 4, 1), args=[2])
for x in (ODD.T[:, :, None], -abs(INTS[..., None]), FLAGS[..., None]):
    same("pool", x, args=[2], strides=1, pad="same", order=0)
