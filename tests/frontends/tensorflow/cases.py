"""Calls of every built-in op. Each case is run by TensorFlow and by the imported model."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf


class Case(NamedTuple):
    op: str
    function: Callable
    arrays: tuple
    compared: Callable  # what must agree, where the results themselves are not unique


CASES = []
rng = np.random.default_rng(0)


def case(op, function, *arrays, compared=lambda *results: results):
    CASES.append(Case(op, function, tuple(map(np.asarray, arrays)), compared))


def raw(names, compared=lambda *results: results, **arguments):
    """A case for each raw op in `names`. Arrays become the model's inputs."""
    keys = [key for key, value in arguments.items() if isinstance(value, np.ndarray)]
    for op in names.split():

        def call(*tensors, op=op):
            return getattr(tf.raw_ops, op)(**arguments | dict(zip(keys, tensors, strict=True)))

        case(op, call, *(arguments[key] for key in keys), compared=compared)


def real(*shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def positive(*shape):
    return rng.uniform(0.1, 3, shape).astype("float32")


def cplx(*shape, dtype="complex64"):
    return (real(*shape) + 1j * real(*shape)).astype(dtype)


def ints(*values):
    return np.array(values, "int32")


def floats(*values):
    return np.array(values, "float32")


# Element by element
EDGES = floats(-np.inf, -100, -2.5, -1.5, -1, -0.5, 0, 0.3, 0.5, 1, 2.5, 7, 100, np.inf, np.nan)
SIGNED, DIVISORS = ints(7, -7, 7, -7, 6, 0), ints(2, 2, -2, -2, 3, 5)
raw("Abs Neg Sign Inv Reciprocal Square Sqrt Rsqrt Round Rint Ceil Floor Exp Expm1 Log", x=EDGES)
raw("Log1p Cos Sin Tan Acos Asin Atan Cosh Sinh Tanh Sigmoid Erf Erfc", x=EDGES)
raw("IsFinite IsInf IsNan Acosh Asinh Atanh", x=EDGES)
raw("Erfinv Ndtri", x=floats(0, 0.1, 0.5, 0.9, 1))
raw("Xdivy Xlogy Xlog1py", x=floats([0], [2]), y=floats(-1, 0, 0.5, np.nan))
raw("BitwiseAnd BitwiseOr BitwiseXor", x=SIGNED, y=DIVISORS)
raw("LeftShift RightShift", x=SIGNED.astype("int8"), y=np.int8([0, 1, 4, 4, 7, 2]))
raw("Invert", x=SIGNED)
raw("Lgamma", x=EDGES[1:])
if tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22):
    raw("Digamma", x=EDGES[1:])
else:  # At 0 these versions give NaN, and later ones -inf.
    raw("Digamma", lambda y: [np.where(EDGES[1:] == 0, ~np.isfinite(y), y)], x=EDGES[1:])
raw("Abs Neg Sign Square", x=SIGNED)
raw("ComplexAbs Sign Exp Sqrt", x=cplx(4))
raw("Conj Real Imag Angle", input=cplx(2, 3))
raw("Complex", real=floats(1, 2), imag=floats(np.inf, -3))
raw("Complex", real=real(2, dtype="f8"), imag=real(3, 2, dtype="f8"), Tout=tf.complex128)
raw("Relu Relu6 Elu Selu Softplus Softsign", features=EDGES)
raw("LeakyRelu", features=EDGES, alpha=0.3)
raw("Softmax LogSoftmax", logits=real(2, 3, 4) * 50)
# Beside a NaN, TensorFlow's result depends on the processor.
for row in ([-np.inf, -np.inf], [np.inf, 1], [np.nan, 1], [-np.inf, 1]):
    raw("Softmax LogSoftmax", lambda y: [y[:, 0]], logits=floats(row))
raw("Sinh Cosh Asinh Acosh", x=floats(-3e38, -1e20, -1e-20, 1e-5, 1.001, 80, 3e9, 3e38))
case("Erfc", lambda x: tf.math.log(tf.math.erfc(x)), floats(-3, 1.9, 2.1, 3, 5, 9))
case("Pow", lambda x: [x**0.5, x**2, x**-1], EDGES[1:])
raw(
    "FloorDiv Mod FloorMod TruncateDiv RealDiv", x=floats([-2.5], [0], [7]), y=floats(0, -2, np.nan)
)
raw("Div FloorDiv Mod FloorMod", x=ints([-(2**31)], [2**31 - 1]), y=ints(-7, 3, 2**31 - 1))
raw("Add AddV2 Sub Mul Div RealDiv FloorDiv Mod FloorMod TruncateDiv", x=real(3, 4) * 5, y=real(4))
raw("Div FloorDiv Mod FloorMod TruncateDiv TruncateMod Mul", x=SIGNED, y=DIVISORS)
raw("FloorDiv", x=floats(1, 6), y=floats(0.1, 0.2))
raw("Maximum Minimum SquaredDifference Atan2", x=EDGES[:, None], y=EDGES)
raw("Less LessEqual Greater GreaterEqual Equal NotEqual", x=EDGES[:, None], y=EDGES)
raw("Equal NotEqual", x=real(2), y=real(3), incompatible_shape_error=False)
raw("DivNoNan MulNoNan", x=floats(1, np.inf, 3), y=floats(0, 0, 2))
raw("Add", x=np.array([b"a", b"b"], object), y=np.array([b"c", b"\xff"], object))
raw("Pow", x=positive(3, 1), y=real(4))
raw("Pow", x=SIGNED, y=abs(DIVISORS))
raw("Mul", x=real(3, dtype="float16"), y=real(3, dtype="float16"))
raw("LogicalAnd LogicalOr", x=real(4, 1) > 0, y=real(5) > 0)
raw("LogicalNot", x=real(5) > 0)
raw("Igamma Igammac", a=positive(5), x=positive(5))
raw("Zeta", x=positive(5) + 1, q=positive(5))
raw("Polygamma", a=floats(0, 1, 2, 3), x=positive(4))
raw("Betainc", a=positive(5), b=positive(5), x=positive(5) / 3)
raw("ClipByValue", t=real(6), clip_value_min=-0.5, clip_value_max=0.2)
raw("Select", condition=np.array([True, False]), x=real(2, 2), y=real(2, 2))
raw("SelectV2", condition=np.array([True, False]), t=real(2, 2), e=real(1))
case("AddN", lambda a, b: tf.add_n([a, b, a]), real(3), real(3))
for dtype in ("int32", "bool", "float16", "float64", "complex128"):
    raw("Cast", x=floats(-2.7, -0.2, 0, 0.9, 3.5), DstT=dtype)
raw("Cast", x=cplx(3), DstT="float32")
raw("Cast", x=ints(-1, 300), DstT="uint8")
raw("StringToNumber", string_tensor=np.array([[b"1.5", b" -2e3"]], object))
raw("StringToNumber", string_tensor=np.array([b"9007199254740993"], object), out_type="int64")

# Layout
X = real(2, 3, 4)
case("Const", lambda: [tf.constant(v) for v in (1.5, 1 + 2j, [[1j]], [b"a\0\xff", b""], b"s", [])])
raw("Identity StopGradient Snapshot Shape Size Rank", input=X)
raw("Shape Size", input=X, out_type="int64")
raw("Shape", input=real())
case("IdentityN", lambda a, b: tf.identity_n([a, b]), X, SIGNED)
case("ShapeN", lambda a, b: tf.shape_n([a, b]), X, real())
raw("PlaceholderWithDefault EnsureShape", input=X, shape=[None, 3, 4])
raw("ZerosLike OnesLike", x=SIGNED)
raw("Fill", dims=ints(2, 3), value=real())
raw("LinSpace", start=real(), stop=real(), num=5)
raw("LinSpace", start=real(), stop=real(), num=1)
raw("Range", start=np.array(9), limit=np.array(-2), delta=np.array(-3))
raw("Range", start=np.array(0.1, "f"), limit=1.0, delta=0.3)
raw("Reshape", tensor=X, shape=ints(-1, 6))
raw("Reshape", tensor=real(1, 1), shape=ints())
raw("Squeeze", input=real(1, 2, 1))
raw("Squeeze", input=real(1, 2, 1), axis=[-1])
raw("ExpandDims", input=X, axis=-2)
raw("BroadcastTo", input=real(3, 1), shape=ints(2, 3, 4))
raw("BroadcastArgs", s0=ints(3, 1), s1=ints(2, 1, 4))
raw("Slice", input=X, begin=ints(1, 0, 1), size=ints(1, -1, 2))
raw("Split", axis=-1, value=X, num_split=2)
raw("SplitV", value=X, size_splits=ints(1, -1, 0), axis=2, num_split=3)
raw("Tile", input=X, multiples=ints(2, 1, 3))
raw("Pad", input=real(2, 3), paddings=ints([1, 0], [2, 3]))
raw("PadV2", input=real(2, 3), paddings=ints([1, 0], [2, 3]), constant_values=7.0)
for mode in ("REFLECT", "SYMMETRIC"):
    raw("MirrorPad", input=real(2, 3), paddings=ints([1, 0], [2, 2]), mode=mode)
case("ConcatV2", lambda a, b: tf.concat([a, b], -2), X, real(2, 1, 4))
case("Pack", lambda a, b: tf.stack([a, b], -2), X, -X)
raw("Unpack", value=X, num=3, axis=1)
raw("Unpack", value=real(1), num=1)
raw("ReverseSequence", input=X, seq_lengths=ints(0, 4, 2), seq_dim=2, batch_dim=1)
raw("ReverseSequence", input=X, seq_lengths=ints(0, 1, 2, 2), seq_dim=0, batch_dim=2)
raw("ReverseV2", tensor=X, axis=ints(0, -1))
raw("Roll", input=X, shift=ints(1, -3), axis=ints(1, 2))
for x in (X, cplx(2, 3, 4)):
    raw("Transpose ConjugateTranspose", x=x, perm=ints(2, 0, 1))
case("StridedSlice", lambda x, i: [x[i], x[..., i, None, 0], x[None, :, -i]], X, np.int32(1))
case("Range", lambda x: tf.range(tf.cast(tf.shape(x)[1], "float32")), X)
case("StridedSlice", lambda x: [x[1, ..., None, -1], x[::-1, 1:9, -1:0:-2], x[-1], x[:, 5:]], X)
BLOCK = [2, 3]
raw("SpaceToBatchND", input=real(2, 3, 4, 2), block_shape=BLOCK, paddings=ints([1, 0], [0, 2]))
raw("BatchToSpaceND", input=real(12, 2, 2, 2), block_shape=BLOCK, crops=ints([1, 0], [0, 2]))
raw("SpaceToDepth DepthToSpace", input=real(2, 4, 6, 8), block_size=2)

# Indexing
for axis, batch_dims in [(0, 0), (-1, 0), (1, 1), (2, 1), (2, -1)]:
    raw("GatherV2", params=X, indices=ints([1, 0, 1], [0, 0, 1]), axis=axis, batch_dims=batch_dims)
raw("GatherNd", params=X, indices=ints([[1, 2]], [[0, 1]]))
raw("GatherNd", params=X, indices=ints([], []))
for axis in (-1, 0, 1):
    raw("OneHot", indices=ints([0, -1], [2, 5]), depth=3, on_value=2.0, off_value=-1.0, axis=axis)
for places, shape in [(ints([1, 2], [0, 0], [1, 2]), (3, 4)), (ints([[1]], [[0]]), (2, 1, 3, 4))]:
    scattered = {"indices": places, "updates": real(*shape)}
    raw(
        "TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax", tensor=X, **scattered
    )
    raw("ScatterNd", shape=ints(2, 3, 4), **scattered)
raw("TensorScatterUpdate", tensor=X, indices=ints([1, 2], [0, 0]), updates=real(2, 4))
raw("TensorScatterUpdate", tensor=X > 0, indices=ints([1, 2, 3]), updates=np.array([True]))
raw("TopKV2", input=ints([1, 3, 3, 0, 3], [5, 4, 4, 9, 1]), k=3)
raw("Unique", x=ints(4, 1, 4, 9, 1, 0))
raw("ListDiff", x=ints(4, 1, 4, 9, 0), y=ints(1, 0, 7), out_idx="int64")
raw("InvertPermutation", x=ints(3, 0, 2, 1))
raw("Where", condition=X > 0)
raw("ArgMax ArgMin", input=X.round(), dimension=-2)
raw("ArgMax ArgMin", input=floats([1, np.nan, 2, 0], [np.nan, 3, 1, 4], [np.nan] * 4), dimension=1)
raw("ArgMax", input=X, dimension=0, output_type="int32")
TABLE = tf.Variable(X)
case("ReadVariableOp", lambda x: x * TABLE, real())
case("VariableShape", lambda: [tf.raw_ops.VariableShape(input=TABLE.handle), TABLE * 1])
case("ResourceGather", lambda i: tf.gather(TABLE, i), ints([1], [0]))
case(
    "ResourceGather",
    lambda i: [
        tf.raw_ops.ResourceGather(resource=TABLE.handle, indices=i, dtype=X.dtype, batch_dims=1),
        TABLE * 1,
    ],
    ints([2], [0]),
)
case("ResourceGatherNd", lambda i: tf.gather_nd(TABLE, i), ints([1, 2], [0, 0]))

# Reductions
raw("Sum Prod Min Max Mean", input=X, axis=ints(0, -1), keep_dims=True)
raw("Sum Prod Min Max Mean", input=ints([-7, 2], [3, 4]), axis=1)
raw("Sum Prod Min Max Mean", input=real(0, 2), axis=0)
raw("Sum Mean", input=X, axis=ints())
raw("Min Max", input=floats([1, np.nan], [np.nan, 1], [2, np.inf]), axis=1)
raw("All Any", input=X > -0.5, axis=1)
for exclusive, reverse in itertools.product([False, True], repeat=2):
    raw("Cumsum Cumprod CumulativeLogsumexp", x=X, axis=-2, exclusive=exclusive, reverse=reverse)
SEGMENTS = ints(1, 1, 1, 3, 4, 4)
for data in (real(6, 2), SIGNED):
    raw("SegmentSum SegmentProd SegmentMin SegmentMax SegmentMean", data=data, segment_ids=SEGMENTS)
raw(
    "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax",
    data=X,
    segment_ids=ints([2, -1, 0], [2, 2, 0]),
    num_segments=4,
)
raw(
    "SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN",
    data=real(4, 2),
    indices=ints(3, 0, 0, 1, 2, 3),
    segment_ids=SEGMENTS,
)

# Linear algebra
SQUARE = cplx(2, 3, 3) + 3 * np.eye(3, dtype="f")
HERMITIAN = SQUARE @ SQUARE.conj().mT
for first, second in itertools.product([False, True], repeat=2):
    raw("MatMul", a=cplx(3, 3), b=cplx(3, 3), transpose_a=first, transpose_b=second)
    raw("BatchMatMul", x=SQUARE, y=cplx(2, 3, 3), adj_x=first, adj_y=second)
    raw("MatrixTriangularSolve", matrix=SQUARE, rhs=cplx(1, 3, 2), lower=first, adjoint=second)
    tall = (4, 2) if first else (2, 4)
    rhs = real(2, tall[0], 3)
    raw("MatrixSolveLs", matrix=real(2, *tall), rhs=rhs, l2_regularizer=0.5, fast=second)
    raw("MatMul", a=real(3, 3), b=real(3, 3), transpose_a=first, transpose_b=second)
    raw("BatchMatMul", x=SQUARE.real, y=real(2, 3, 3), adj_x=first, adj_y=second)
    raw("MatrixTriangularSolve", matrix=SQUARE.real, rhs=X, lower=first, adjoint=second)
raw("BatchMatMulV2", x=X, y=real(5, 1, 4, 2))
raw("BatchMatMulV3", x=X, y=real(4, 2), Tout="float32")
BYTES = np.int8([[100, 100], [-128, 127]]), np.int8([[2, -128], [2, 127]])
raw("BatchMatMulV3", x=BYTES[0], y=BYTES[1], Tout="int32")
raw("BatchMatMulV3", x=BYTES[0].view("uint8"), y=BYTES[1], Tout="int32")
raw("MatMul", a=ints([2**30, 3]), b=ints([1], [5]))
case("Einsum", lambda a, b: tf.einsum("...ij,kj->...ki", a, b), X, real(5, 4))
raw("Cross", a=real(2, 3), b=real(2, 3))
raw("Diag", diagonal=real(2, 3))
raw("DiagPart", input=real(2, 3, 2, 3))
raw("MatrixDiagPart", input=X)
raw("MatrixBandPart", input=X, num_lower=1, num_upper=-1)
raw("MatrixBandPart", input=X > 0, num_lower=-1, num_upper=0)
for align in ("LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"):
    band = {"k": [-2, 2], "align": align}
    raw("MatrixDiagPartV3", input=X, padding_value=9.0, **band)
    raw("MatrixSetDiagV3", input=X, diagonal=real(2, 5, 3), **band)
    raw("MatrixDiagV3", diagonal=real(2, 5, 3), num_rows=3, num_cols=4, padding_value=9.0, **band)
raw("MatrixDiagPartV3", input=X, k=0, padding_value=0.0)
raw("MatrixSetDiagV3", input=X, diagonal=real(2, 3), k=0)
case("MatrixDiagV3", lambda x: tf.linalg.diag(x, padding_value=2.0), real(2, 3))
raw("MatrixDiagPartV3", input=X, k=1, padding_value=0.0)
raw("MatrixDiagV3", diagonal=real(2, 3), k=-1, num_rows=-1, num_cols=-1, padding_value=0.0)
for matrices in (SQUARE, SQUARE.real):
    raw("MatrixDeterminant LogMatrixDeterminant", input=matrices)
raw("Cholesky", input=np.tril(HERMITIAN))
# Where it fails, TensorFlow leaves the upper triangle uninitialised.
raw("Cholesky", lambda lower: [np.tril(lower)], input=floats([[1, 2], [2, 1]], [[2, 1], [1, 2]]))
for flag in (False, True):
    raw("MatrixInverse", input=SQUARE.real, adjoint=flag)
    raw("MatrixSolve", matrix=SQUARE.real, rhs=X, adjoint=flag)
    raw("MatrixInverse", input=SQUARE, adjoint=flag)
    raw("MatrixSolve", matrix=SQUARE, rhs=cplx(2, 3, 1), adjoint=flag)
    raw(
        "Svd",
        input=cplx(2, 4, 3),
        full_matrices=flag,
        compared=lambda s, u, v: (s, u.conj().mT @ u, u[..., :3] * s[:, None] @ v.conj().mT),
    )
for flag, matrices in itertools.product([False, True], [X, X.mT]):
    raw("Qr", input=matrices, full_matrices=flag)
raw("Svd", input=X, compute_uv=False, compared=lambda s, u, v: [s])
raw("SelfAdjointEigV2", input=np.tril(HERMITIAN), compared=lambda e, v: (e, v[:, :1].conj() * v))
raw("SelfAdjointEigV2", input=HERMITIAN.real, compute_v=False, compared=lambda e, v: [e])
raw("SelfAdjointEig", input=HERMITIAN.real[0], compared=lambda r: (r[0], r[1:] * r[1]))
raw("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D", input=cplx(2, 3, 4, 5))
for suffix, lengths in [("", [5]), ("", [4]), ("2D", [4, 5]), ("2D", [2, 3]), ("3D", [3, 4, 4])]:
    signal = real(2, 3, 4, 5)
    raw(f"RFFT{suffix}", input=signal, fft_length=lengths)
    spectrum = np.fft.rfftn(signal, lengths, range(-len(lengths), 0))
    raw(f"IRFFT{suffix}", input=spectrum, fft_length=lengths)
case("RFFT", lambda x: tf.signal.stft(x, 12, 5), real(2, 50))
case("IRFFT", lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 12, 5), 12, 5), real(2, 50))
case("RFFT", lambda x: tf.signal.mfccs_from_log_mel_spectrograms(x), real(2, 3, 8))

# Neural networks
IMAGE, VOLUME = real(2, 7, 6, 4), real(2, 5, 4, 6, 2)
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 1, 1, 0, 0]}
raw("BiasAdd", value=IMAGE, bias=real(4))
raw("BiasAdd", value=IMAGE, bias=real(7), data_format="NCHW")
for padding in ({"padding": "SAME"}, {"padding": "VALID"}, EXPLICIT):
    raw("Conv2D", input=IMAGE, filter=real(3, 2, 4, 5), strides=[1, 2, 3, 1], **padding)
    raw(
        "DepthwiseConv2dNative",
        input=IMAGE,
        filter=real(2, 3, 4, 2),
        strides=[1, 2, 2, 1],
        **padding,
    )
    raw("MaxPool", input=IMAGE - 5, ksize=[1, 3, 2, 1], strides=[1, 2, 1, 1], **padding)
    forward = {"filter": real(3, 2, 4, 5), "strides": [1, 2, 3, 1], **padding}
    cotangent = real(*tf.raw_ops.Conv2D(input=IMAGE, **forward).shape)
    raw("Conv2DBackpropInput", input_sizes=IMAGE.shape, out_backprop=cotangent, **forward)
for padding in ("SAME", "VALID"):
    dense = {"strides": [1, 1, 1, 1], "padding": padding}
    raw("Conv2D", input=IMAGE, filter=real(2, 3, 4, 2), dilations=[1, 3, 2, 1], **dense)
    raw("Conv2D", input=IMAGE, filter=real(2, 2, 2, 6), **dense)  # two groups
    raw("AvgPool", value=IMAGE, ksize=[1, 3, 4, 1], strides=[1, 2, 1, 1], padding=padding)
    raw("AvgPool", value=IMAGE, ksize=[1, 6, 6, 1], strides=[1, 6, 6, 1], padding=padding)
    strided = {"strides": [1, 2, 1, 3, 1], "padding": padding}
    raw("AvgPool3D MaxPool3D", input=VOLUME, ksize=[1, 2, 3, 2, 1], **strided)
    strided["filter"] = real(2, 3, 2, 2, 3)
    raw("Conv3D", input=VOLUME, **strided)
    cotangent = real(*tf.raw_ops.Conv3D(input=VOLUME, **strided).shape)
    raw("Conv3DBackpropInputV2", input_sizes=VOLUME.shape, out_backprop=cotangent, **strided)
for training, rate in [(False, 1.0), (True, 1.0), (True, 0.3)]:
    raw(
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
        x=IMAGE,
        scale=real(4),
        offset=real(4),
        mean=real(4),
        variance=positive(4),
        is_training=training,
        exponential_avg_factor=rate,
        compared=lambda *results: results[:3],  # the others are scratch space
    )
for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
    raw("ResizeBilinear ResizeNearestNeighbor", images=IMAGE, size=ints(13, 4), **options)

# Control flow
CONDITION = tf.function(lambda x: tf.reduce_sum(x) < 50).get_concrete_function(floats(1, 2))
BODIES = [
    tf.function(f, autograph=False).get_concrete_function(floats(1, 2))
    for f in (lambda x: x * 2, lambda x: x - 1, tf.square)
]


def branching(op, key, value, **functions):
    def call(selector, x):
        return getattr(tf.raw_ops, op)(**{key: selector}, input=[x], Tout=[x.dtype], **functions)

    case(op, call, value, floats(1, 2))


for kind in ("", "Stateless"):
    loop = getattr(tf.raw_ops, f"{kind}While")
    case(
        f"{kind}While", lambda x, f=loop: f(input=[x], cond=CONDITION, body=BODIES[0]), floats(1, 2)
    )
    for value in (True, False, ints(0), ints()):
        branching(f"{kind}If", "cond", value, then_branch=BODIES[0], else_branch=BODIES[1])
    for value in ints(1, -1):
        branching(f"{kind}Case", "branch_index", value, branches=BODIES)
case("Assert", lambda x: [tf.Assert(x < 99, [x]), x][1], real())
raw("CheckNumerics", tensor=X, message="X")


def lists(x, i):
    """Reads and writes of tensor lists, with items that were never set."""
    ops, typed = tf.raw_ops, {"element_dtype": x.dtype, "element_shape": [-1, 4]}
    full = ops.TensorListFromTensor(tensor=x, element_shape=[-1, 4])
    item = ops.TensorListGetItem(input_handle=full, index=i, **typed)
    empty = ops.TensorListReserve(num_elements=3, **typed)
    one = ops.TensorListSetItem(input_handle=empty, index=i, item=item)
    grown = ops.TensorListSetItem(
        input_handle=one, index=4, item=-item, resize_if_index_out_of_bounds=True
    )
    scattered = ops.TensorListScatterIntoExistingList(input_handle=one, tensor=x, indices=[2, 0])
    nothing = ops.TensorListReserve(num_elements=0, element_dtype=x.dtype, element_shape=[2, -1])
    return [
        *(ops.TensorListStack(input_handle=h, **typed) for h in (one, grown, scattered, nothing)),
        ops.TensorListGetItem(input_handle=one, index=0, **typed),
        ops.TensorListGather(input_handle=grown, indices=[4, 0, 1], **typed),
        ops.TensorListLength(input_handle=grown),
    ]


def in_order(x, i):
    """A list that is written from its start, and not to its end."""
    ops, typed = tf.raw_ops, {"element_dtype": x.dtype, "element_shape": [-1, 4]}
    full = ops.TensorListFromTensor(tensor=x, element_shape=[-1, 4])
    item = ops.TensorListGetItem(input_handle=full, index=i, **typed)
    some = ops.TensorListReserve(num_elements=3, **typed)
    for index in (0, 1):
        some = ops.TensorListSetItem(input_handle=some, index=index, item=item + index)
    grown = ops.TensorListSetItem(
        input_handle=full, index=tf.shape(x)[0], item=item, resize_if_index_out_of_bounds=True
    )
    return [
        *(ops.TensorListStack(input_handle=h, **typed) for h in (some, grown)),
        ops.TensorListGather(input_handle=some, indices=[2, 0], **typed),
        ops.TensorListLength(input_handle=grown),
    ]


for name in ("FromTensor", "GetItem", "Reserve", "SetItem", "Stack", "Gather", "Length"):
    case(f"TensorList{name}", lists, X, np.int32(1))
    case(f"TensorList{name}", in_order, X, np.int32(1))
case("TensorListScatterIntoExistingList", lists, X, np.int32(0))

# Each draws 4,000 numbers, which are compared by their distribution.
RANDOM = {
    "RandomStandardNormal": lambda: tf.random.normal([40, 100], seed=1),
    "TruncatedNormal": lambda: tf.random.truncated_normal([40, 100], dtype="float64", seed=1),
    "RandomUniform": lambda: tf.random.uniform([40, 100], dtype="float16", seed=1),
    "RandomUniformInt": lambda: tf.random.uniform([40, 100], -2, 5, "int32", seed=1),
    "RandomShuffle": lambda: tf.random.shuffle(tf.reshape(tf.range(4000), [2000, 2]), seed=1),
}
