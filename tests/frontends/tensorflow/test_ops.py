"""Every op of the importer against live TensorFlow, after a trip through a file."""

import re

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import odin
from odin import deploy
from odin.frontends.tensorflow.graph import with_bodies
from odin.frontends.tensorflow.registry import BUILTIN, RULES
from odin.graph.dtypes import DTYPES
from odin.graph.primitives import convolution
from tests.frontends.tensorflow.cases import CASES, IMAGE, RANDOM, VOLUME, floats, ints, real
from tests.frontends.tensorflow.paths import imported, interpreted, translated, variant

# TensorFlow still has these kernels, but only lets old graphs use them.
RETIRED = {"SelfAdjointEig"}
GPU_ONLY = {"CudnnRNNV3"}  # test_keras.py compares it with the loop that Keras runs on a CPU
# Why some cases stay in the interpreter, though each of their ops has a rule; and with free axes.
LIMITS = "main diagonal|be square|not be tall|in order|is empty|do not broadcast"
NEED_SIZES = "may not have size 1|fixed depth|not be tall|the window's size|in order"


@pytest.fixture(autouse=True)
def _no_kernels():
    with odin.config.override(fusion=False):
        yield


def run_retired(op, x):
    graph_def = tf.compat.v1.GraphDef()
    graph_def.versions.producer = 10
    dtype = tf.compat.v1.AttrValue(type=tf.as_dtype(x.dtype).as_datatype_enum)
    graph_def.node.add(name="x0", op="Placeholder", attr={"dtype": dtype})
    graph_def.node.add(name="y", op=op, input=["x0"], attr={"T": dtype})
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        return deploy.from_tensorflow(graph_def), {"x0": x}, [session.run("y:0", {"x0:0": x})]


def run_live(function, *arrays):
    live = tf.nest.flatten(function(*map(tf.constant, arrays)))
    expected = [np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype) for tensor in live]
    return *imported(function, *arrays, free=False), expected


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "fc":
            np.testing.assert_allclose(result, wanted, rtol=2e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(result, wanted)


def test_every_op_has_a_case():
    assert BUILTIN.keys() == {case.op for case in CASES} | RANDOM.keys() | GPU_ONLY
    real = {case.op for case in CASES if all(x.dtype.name in DTYPES for x in case.arrays)}
    assert RULES.keys() <= real | RANDOM.keys() | GPU_ONLY


def has_rules(model):
    nodes = list(with_bodies(model._program.graph.nodes))
    dtypes = {dtype for node in nodes for dtype in node.dtypes if node.op != "Const"}
    dtypes.update(dtype for _, dtype in model.inputs.values())
    return {node.op for node in nodes} <= {*RULES, "Const"} and dtypes <= {*DTYPES, None}


def translations(model, inputs):
    """Each with its inputs: of the model as it is, and with sizes and axes as constants."""
    integers = tuple(name for name, x in inputs.items() if x.dtype.kind == "i")
    found = []
    for constants in dict.fromkeys([(), integers, tuple(inputs)]):
        fixed, rest = variant(model, inputs, constants)
        if isinstance(fixed._program.translation, str):
            assert constants != tuple(inputs) or re.search(LIMITS, fixed._program.translation)
            continue
        found.append((translated(fixed), rest))
        free, _ = variant(model, inputs, constants, free=True)
        if isinstance(free._program.translation, str):
            assert re.search(NEED_SIZES, free._program.translation)
        else:
            found.append((translated(free), rest))
        if constants == integers:
            break
    return found


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_op_matches_tensorflow(case, tmp_path):
    if case.op in RETIRED:
        model, inputs, expected = run_retired(case.op, *case.arrays)
    else:
        model, inputs, expected = run_live(case.function, *case.arrays)
    assert f"{case.op}(" in model.describe()
    model.save(tmp_path / "model")
    model = deploy.Model(tmp_path / "model")
    paths = [model(**inputs).values(), interpreted(model, inputs)]
    if has_rules(model):
        paths += [graph(**rest).values() for graph, rest in translations(model, inputs)]
    for results in paths:
        assert [result.dtype for result in results] == [wanted.dtype for wanted in expected]
        assert_same(case.compared(*results), case.compared(*expected))


@pytest.mark.parametrize("op", RANDOM)
def test_random_op_has_tensorflows_distribution(op):
    model, _ = imported(RANDOM[op])
    assert f"{op}(" in model.describe()
    first, second, expected = model()["output_0"], model()["output_0"], RANDOM[op]().numpy()
    assert (first.dtype, first.shape) == (expected.dtype, expected.shape)
    assert stats.ks_2samp(first.ravel(), expected.ravel(), method="asymp").pvalue > 1e-3
    assert (first != second).any()
    np.testing.assert_array_equal(imported(RANDOM[op])[0]()["output_0"], first)  # it has a seed
    if op == "RandomShuffle":
        np.testing.assert_array_equal(np.sort(first, 0), np.sort(expected, 0))
        assert (first[:, 1] == first[:, 0] + 1).all()
    elif op != "RandomStandardNormal":
        np.testing.assert_allclose(
            [first.min(), first.max()], [expected.min(), expected.max()], atol=0.03
        )


KERNEL, KERNEL_3D = real(3, 2, 4, 2), real(2, 2, 2, 2, 3)
LAYOUT_FUNCTIONS = {
    "Conv2D": lambda x, f: tf.nn.conv2d(x, KERNEL, [2, 1], "SAME", f),
    "DepthwiseConv2dNative": lambda x, f: tf.raw_ops.DepthwiseConv2dNative(
        input=x, filter=KERNEL, strides=[1] * 4, padding="SAME", data_format=f
    ),
    "Conv2DBackpropInput": lambda x, f: tf.nn.conv2d_transpose(
        x, KERNEL.swapaxes(2, 3), [2, 14, 12, 2] if f == "NHWC" else [2, 2, 14, 12], 2, "SAME", f
    ),
    "MaxPool": lambda x, f: tf.nn.max_pool2d(x, [2, 3], [2, 1], "SAME", f),
    "AvgPool": lambda x, f: tf.nn.avg_pool2d(x, [2, 3], [2, 1], "SAME", f),
    "FusedBatchNormV3": lambda x, f: tf.compat.v1.nn.fused_batch_norm(
        x, floats(1, 2, 3, 4), floats(4, 3, 2, 1), data_format=f
    )[0],
    "SpaceToDepth": lambda x, f: tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2, f) ** 2, 2, f),
    "DepthToSpace": lambda x, f: tf.nn.depth_to_space(x, 2, f),
    "Conv3D": lambda x, f: tf.nn.conv3d(x, KERNEL_3D, [1] * 5, "SAME", f),
    "AvgPool3D": lambda x, f: tf.nn.avg_pool3d(x, [2, 3, 1], [2, 1, 2], "SAME", f),
}


@pytest.mark.parametrize("rows", [0, 5])
def test_a_batch_is_convolved_in_pieces(rows, monkeypatch):
    monkeypatch.setattr(convolution, "_PATCH_ELEMENTS", 1200)
    x, function = real(5, 7, 6, 4), LAYOUT_FUNCTIONS["Conv2D"]
    model, _ = imported(lambda x: function(x, "NHWC"), x)
    assert_same(model(x0=x[:rows]).values(), [function(x, "NHWC").numpy()[:rows]])


@pytest.mark.parametrize("op", LAYOUT_FUNCTIONS)
def test_channels_first(op):
    """TensorFlow runs this layout only on some devices, so channels-last is the reference."""
    function = LAYOUT_FUNCTIONS[op]
    x, last, first = (VOLUME, "NDHWC", "NCDHW") if "3D" in op else (IMAGE, "NHWC", "NCHW")
    model, inputs = imported(lambda x: function(x, first), np.moveaxis(x, -1, 1))
    expected = [np.moveaxis(function(x, last).numpy(), -1, 1)]
    assert_same(interpreted(model, inputs), expected)
    assert_same(translated(model)(**inputs).values(), expected)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (tf.gather, (real(3), ints(-1))),
        (tf.gather_nd, (real(3, 2), ints([0, 2]))),
        (tf.tensor_scatter_nd_add, (real(3), ints([-1]), real(1))),
        (tf.tensor_scatter_nd_update, (real(3, 2), ints([0]), real(1, 1))),
        (tf.math.floordiv, (ints(1), ints(0))),
        (tf.math.segment_sum, (real(2), ints(1, 0))),
        (tf.math.invert_permutation, (ints(0, 0),)),
        (tf.linalg.inv, (floats([1, 1], [1, 1]),)),
        (lambda x: tf.slice(x, [1], [3]), (real(3),)),
        (lambda x: tf.split(x, 2), (real(3),)),
        (lambda x: tf.split(x, [1, 1]), (real(3),)),
        (lambda x: tf.unstack(x, 2), (real(3),)),
        (lambda x: tf.math.top_k(x, 4), (real(3),)),
        (lambda x: tf.ensure_shape(x, [2]), (real(3),)),
        (lambda x: tf.range(x[0], 0), (ints(3),)),
        (lambda x, n: tf.reverse_sequence(x, n, 1), (real(1, 2), ints(3))),
        (lambda x: [tf.debugging.assert_positive(x), x][1], (floats(1, -1),)),
        (lambda x: tf.debugging.check_numerics(x, "x"), (floats(np.nan),)),
        (tf.strings.to_number, (np.array([b"one"], object),)),
    ],
)
def test_what_tensorflow_refuses_is_refused(function, arrays):
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError)):
        function(*map(tf.constant, arrays))
    model, inputs = imported(lambda *xs: function(*xs), *arrays)
    with pytest.raises(ValueError, match="failed on inputs of shapes"):
        model(**inputs)
