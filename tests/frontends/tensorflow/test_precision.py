"""Narrow dtypes, long sums and long loops in imported graphs."""

import numpy as np
import pytest
import tensorflow as tf

from odin import deploy
from odin.frontends.tensorflow import halves, registry
from odin.frontends.tensorflow.ops.control import TensorList
from tests.frontends.tensorflow.paths import imported, interpreted


def run(function, *arrays):
    model, inputs = imported(function, *arrays)
    return model(**inputs)["output_0"]


def test_a_product_of_bytes_is_as_wide_as_its_result():
    a, b = np.int8([[100, 100]]), np.int8([[2], [2]])
    assert run(lambda a, b: tf.matmul(a, b, output_type=tf.int32), a, b).tolist() == [[400]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("step", [1, 4001], ids=["large", "small"])
def test_a_cast_to_a_half_rounds_as_tensorflows_does(dtype, step):
    """Every sign and exponent, at, just below and just above each tie."""
    bits = (np.arange(2**20, dtype="uint32") << 12)[::step, None] + np.uint32([0, 1, 0xFFF])
    x = bits.view("float32")
    x = x[~(abs(x) < np.finfo("float32").tiny) | (x == 0)]  # TensorFlow may flush subnormals

    def function(x):
        return tf.cast(tf.cast(x, dtype), "float32")

    result, expected = run(function, x), function(x).numpy()
    np.testing.assert_array_equal(result, expected)
    assert (np.signbit(result) == np.signbit(expected))[~np.isnan(x)].all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("function", "right"),
    [
        (lambda x: tf.reduce_sum(x, 0), 8192),
        (lambda x: tf.cumsum(x)[-1], 8192),
        (lambda x: tf.matmul(x, x, transpose_a=True), 8192),
        (lambda x: tf.nn.softmax(tf.transpose(x)), 2**-13),
        (lambda x: x * 4096 + x - x * 4096, 0),  # each result is rounded
        (lambda x: x // 0.1, 10),  # and so is the quotient here
        (lambda x: tf.cast(tf.sigmoid(-12 * x) > 0, x.dtype), 1),
        (lambda x: tf.math.unsorted_segment_max(x[:1], [0], 2)[1] / x.dtype.min, 1),
    ],
)
def test_halves_are_computed_in_float32(function, right, dtype):
    model = deploy.from_tensorflow(lambda x: function(x), [tf.TensorSpec([None, 2], dtype, "x")])
    assert (model(x=np.ones((8192, 2)))["output_0"] == right).all()


def test_a_weight_is_cast_to_a_half_once(monkeypatch):
    weight, shapes, rounding = tf.Variable(np.full((3, 4), 0.1, "float32")), [], halves._to_float16
    monkeypatch.setattr(halves, "_to_float16", lambda x: shapes.append(x.shape) or rounding(x))
    model, inputs = imported(lambda x: x @ tf.cast(weight, "float16"), np.ones((1, 3), "float16"))
    for _ in range(3):
        assert (model(**inputs)["output_0"] == np.float16(0.1) * 3).all()
    assert shapes.count((3, 4)) == 1


def test_a_registered_op_gets_float16(monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "Bitcast", lambda x: x.view("int16"))

    def function(x):
        return tf.cond(x[0] > 0, lambda: tf.bitcast(x, "int16"), lambda: tf.bitcast(-x, "int16"))

    assert run(function, np.float16([1])).tolist() == [0x3C00]


COUNT = 2**20


def one_segment(x):
    return tf.zeros(tf.shape(x)[:1], "int32")


LONG_SUMS = {
    "Sum": lambda x: tf.reduce_sum(x, 0),
    "Mean": lambda x: tf.reduce_mean(x, 0) * COUNT,
    "Cumsum": lambda x: tf.cumsum(x)[-1],
    "SegmentSum": lambda x: tf.math.segment_sum(x, one_segment(x)),
    "UnsortedSegmentSum": lambda x: tf.math.unsorted_segment_sum(x, one_segment(x), 1),
    "ScatterNd": lambda x: tf.scatter_nd(one_segment(x)[:, None], x, [1, 2]),
    "MatMul": lambda x: tf.matmul(tf.ones_like(x[:, :1]), x, transpose_a=True),
    "Einsum": lambda x: tf.einsum("ij->j", x) / 2 + tf.einsum("ij,ij->j", x, x) * 5,
    "AvgPool": lambda x: tf.nn.avg_pool1d(x[None], COUNT, 1, "VALID") * COUNT,
    "Softmax": lambda x: (
        tf.nn.softmax(tf.transpose(tf.concat([x[:1] + 2, x[1:]], 0)))[:, 1]
        * (COUNT - 1 + np.e**2)
        * (COUNT / 10)
    ),
    "FusedBatchNormV3": lambda x: (
        tf.compat.v1.nn.fused_batch_norm(x[None, None], x[0], x[0])[1] * COUNT
    ),
}


@pytest.mark.parametrize("op", LONG_SUMS)
def test_the_error_of_a_long_sum_does_not_grow(op):
    model, inputs = imported(LONG_SUMS[op], np.full((COUNT, 2), 0.1, "float32"))
    for result in (model(**inputs)["output_0"], *interpreted(model, inputs)):
        np.testing.assert_allclose(result, COUNT / 10, rtol=1e-5)


def test_writes_to_a_list_copy_nothing_and_leave_earlier_lists_as_they_were():
    rng, lists, expected = np.random.default_rng(0), [TensorList([None] * 40, None)], [[None] * 40]
    storage = lists[0].items
    for step in range(300):
        # First a chain, as in a loop; then branches from anywhere.
        parent = step if step < 100 else rng.integers(step)
        index = int(rng.integers(len(expected[parent]) + 2))
        lists.append(lists[parent].written([(index, step)], index + 1))
        expected.append(expected[parent] + [None] * (index + 1 - len(expected[parent])))
        expected[-1][index] = step
        assert step >= 100 or lists[-1].items is storage
    assert all(lists[i].items == expected[i] for i in rng.permutation(len(lists)))
