"""The forms that `from_tensorflow` takes, its errors, and the interface of an imported model."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from odin import deploy
from odin.frontends.tensorflow import registry

VECTOR = tf.TensorSpec([None], name="x")
SCALE = tf.Variable(2.0)


@pytest.fixture(autouse=True)
def forget_registered_ops():
    yield
    registry.REGISTERED.clear()


def running_sum(x):
    sums, total = tf.TensorArray(x.dtype, tf.size(x), element_shape=[]), 0.0
    for i in tf.range(tf.size(x)):
        total = total + x[i] * SCALE if x[i] > 0 else total
        sums = sums.write(i, total)
    return sums.stack()


@pytest.fixture(scope="module")
def concrete():
    return tf.function(running_sum).get_concrete_function(VECTOR)


def test_loops_and_branches(concrete):
    model = deploy.from_tensorflow(concrete)
    assert model(x=[1, -5, 3])["output_0"].tolist() == [2, 2, 8]
    assert model(x=[])["output_0"].shape == (0,)


def test_frozen_graph_def_and_its_file(concrete, tmp_path):
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=False)
    graph_def = frozen.graph.as_graph_def()
    (tmp_path / "frozen.pb").write_bytes(graph_def.SerializeToString())
    for source in (graph_def, tmp_path / "frozen.pb"):
        assert deploy.from_tensorflow(source)(x=[1, 3])["Identity"].tolist() == [2, 8]
    renamed = deploy.from_tensorflow(graph_def, [tf.TensorSpec([2], name="values")])
    assert renamed.inputs == {"values": ((2,), "float32")}
    with pytest.raises(ValueError, match="was traced for"):
        deploy.from_tensorflow(graph_def, [tf.TensorSpec([2], tf.int32)])


def test_lowered_control_flow_says_how_to_freeze(concrete):
    graph_def = convert_variables_to_constants_v2(concrete).graph.as_graph_def()
    with pytest.raises(deploy.UnknownOperationError, match="Enter.*lower_control_flow=False"):
        deploy.from_tensorflow(graph_def)


def test_saved_model_signatures(tmp_path):
    module = tf.Module()
    module.scale = tf.Variable(3.0)
    inner = tf.function(lambda x: x * module.scale, autograph=False)
    module.f = tf.function(lambda x: {"y": inner(x)}, input_signature=[VECTOR], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "one"))
    assert deploy.from_tensorflow(str(tmp_path / "one"))(x=[2])["y"].tolist() == [6]
    tf.saved_model.save(module, str(tmp_path / "two"), {"a": module.f, "b": module.f})
    with pytest.raises(ValueError, match=r"\['a', 'b'\]"):
        deploy.from_tensorflow(tmp_path / "two")


def test_names_of_inputs_and_outputs():
    @tf.function(autograph=False)
    def function(first, second):
        return {"z": first - second, "state": (first, second)}

    model = deploy.from_tensorflow(function, [tf.TensorSpec([], name="My/A"), tf.TensorSpec([])])
    assert model(**{"My/A": 5, "second": 2}) == {"state_0": 5, "state_1": 2, "z": 3}


def test_weights_are_copied_and_results_are_the_callers():
    weight = tf.Variable([1.0, 2.0])
    model = deploy.from_tensorflow(tf.function(lambda: weight.read_value(), autograph=False))
    weight.assign([0.0, 0.0])
    model()["output_0"][:] = 9
    assert model()["output_0"].tolist() == [1, 2]


def test_inner_tensors_are_read_and_overridden():
    function = tf.function(lambda x: tf.square(x, name="inner") + 1, autograph=False)
    model = deploy.from_tensorflow(function, [VECTOR])
    x, inner, y = model.get("x", "inner", "output_0")
    assert inner.eval({x: [3]}).tolist() == [9]
    assert y.eval({"inner": [5]}).tolist() == [6]
    with pytest.raises(ValueError, match=r"needs a value for \['x'\]"):
        y.eval()
    with pytest.raises(ValueError, match="not a tensor of this model"):
        y.eval({"other": 1})
    assert "Square(x)" in model.describe()
    assert "Square(x)" not in model.describe(max_depth=2)


def test_inputs_are_checked(tmp_path):
    specs = [tf.TensorSpec([None, 2], tf.uint8, "n"), tf.TensorSpec([], tf.string, "s")]
    function = tf.function(lambda n, s: (n, tf.strings.to_number(s)), autograph=False)
    model = deploy.from_tensorflow(function, specs)
    assert model(n=[[1, 2]], s="2.5")["output_1"] == 2.5
    for bad, error in [([[1.5, 2]], TypeError), ([[1, 256]], ValueError), ([1, 2], ValueError)]:
        with pytest.raises(error, match="input 'n'"):
            model(n=bad, s="1")
    with pytest.raises(TypeError, match="strings"):
        model(n=[[1, 2]], s=1)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="backend='numpy'"):
        deploy.Model(tmp_path / "model", backend="jax")


def test_every_unsupported_op_is_listed_then_registered(tmp_path):
    @tf.function(autograph=False)
    def function(x):
        tf.math.bessel_i0e(x)  # unused, so no obstacle
        y = tf.cond(x[0] > 0, lambda: tf.math.bessel_i1e(x), lambda: x)
        return y, tf.raw_ops.Bucketize(input=x, boundaries=[0.0, 2.0])

    with pytest.raises(
        deploy.UnknownOperationError, match="BesselI1e, Bucketize.*register_op"
    ) as info:
        deploy.from_tensorflow(function, [VECTOR])
    assert info.value.operations == ("BesselI1e", "Bucketize")
    deploy.register_op("BesselI1e")(special.i1e)

    @deploy.register_op("Bucketize")
    def bucketize(x, boundaries):
        return np.digitize(x, boundaries)

    deploy.from_tensorflow(function, [VECTOR]).save(tmp_path / "model")
    x = np.float32([1, -1, 3])
    results = deploy.Model(tmp_path / "model")(x=x).values()
    for result, expected in zip(results, function(x), strict=True):
        np.testing.assert_allclose(result, expected.numpy(), rtol=1e-6, strict=True)
    registry.REGISTERED.clear()
    with pytest.raises(deploy.UnknownOperationError, match="BesselI1e, Bucketize"):
        deploy.Model(tmp_path / "model")
    assert "output_1" in deploy.describe_file(tmp_path / "model")


def test_a_lookup_table_is_reported():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
    with pytest.raises(deploy.UnknownOperationError, match="CapturedResource, LookupTableFindV2"):
        deploy.from_tensorflow(tf.function(table.lookup), [tf.TensorSpec([1], tf.int32)])


def test_an_op_that_tensorflow_does_not_know():
    graph_def = tf.compat.v1.GraphDef()
    graph_def.node.add(name="x", op="Placeholder").attr["dtype"].type = tf.float32.as_datatype_enum
    graph_def.node.add(name="y", op="Times", input=["x"]).attr["factor"].i = 3
    deploy.register_op("Times")(lambda x, **attrs: x * attrs["factor"])
    assert deploy.from_tensorflow(graph_def)(x=2) == {"y": 6}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: tf.nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
            "MaxPool .*channel axis",
        ),
        (lambda x: tf.raw_ops.Cast(x=x, DstT=tf.float16, Truncate=True), "Truncate=True"),
        (lambda x: tf.cast(x, tf.dtypes.experimental.float8_e5m2), "float8"),
        (lambda x: [SCALE.assign_add(1.0), x * SCALE][1], "AssignAddVariableOp"),
        (
            lambda x: [tf.cond(x[0, 0, 0, 0] > 0, lambda: SCALE.assign(1.0), lambda: 0.0), SCALE][
                1
            ],
            "AssignVariableOp",
        ),
        (
            lambda x: tf.raw_ops.MaxPool(
                input=x[None],
                ksize=[1] * 4,
                strides=[1] * 4,
                padding="SAME",
                data_format="NCHW_VECT_C",
            ),
            "data_format is 'NCHW_VECT_C'",
        ),
    ],
)
def test_what_is_not_handled_raises_at_import(function, message):
    with pytest.raises(deploy.UnknownOperationError, match=message):
        deploy.from_tensorflow(
            tf.function(function, autograph=False), [tf.TensorSpec([1, 2, 2, 4])]
        )


def test_bad_sources(tmp_path):
    for name in ("model.keras", "model.pb"):
        (tmp_path / name).write_bytes(b"PK\x03\x04 not a graph")
    for source, signature, error, message in [
        (3, None, TypeError, "not int"),
        (tmp_path, None, ValueError, "not a SavedModel"),
        (tmp_path / "model.pb", None, ValueError, "not a GraphDef"),
        (tmp_path / "model.keras", None, ValueError, "Keras cannot open .* not a GraphDef"),
        (tmp_path / "missing", None, FileNotFoundError, "missing"),
        (tf.function(running_sum), None, ValueError, "input_signature"),
        (tf.function(running_sum), [(None, 3)], TypeError, "TensorSpec"),
    ]:
        with pytest.raises(error, match=message):
            deploy.from_tensorflow(source, signature)
    with pytest.raises(TypeError, match="name of an op"):
        deploy.register_op(np.sin)


def save_version_1(folder, value, counts=False):
    """A SavedModel of ``x * w + 1``, where ``w`` is a reference variable."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, w = v1.placeholder("float32", [None]), v1.Variable(0.0, name="w", use_resource=False)
        with tf.control_dependencies([v1.assign_add(w, 1.0)] if counts else []):
            y = x * w + v1.Variable(1.0, use_resource=True)
        session.run(v1.global_variables_initializer())
        session.run(w.assign(value))
        v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})
    return folder


def test_saved_models_of_tensorflow_1(tmp_path):
    for value in (3.0, 5.0):
        model = deploy.from_tensorflow(save_version_1(tmp_path / str(value), value))
        assert model(x=[1, 2])["y"].tolist() == [value + 1, 2 * value + 1]
    with pytest.raises(deploy.UnknownOperationError, match="AssignAdd"):
        deploy.from_tensorflow(save_version_1(tmp_path / "counting", 0.0, counts=True))


def test_a_loop_streams_unless_the_interpreter_runs_it(concrete):
    stream = deploy.from_tensorflow(concrete).stream()
    assert [stream(x=x)["output_0"].tolist() for x in ([1, -5], [3])] == [[2, 2], [8]]
    function = tf.function(lambda x: tf.math.lgamma(running_sum(x)))
    with pytest.raises(ValueError, match="cannot stream: the state of the loop 'while'"):
        deploy.from_tensorflow(function, [VECTOR]).stream()
    assert deploy.from_tensorflow(tf.square, [VECTOR]).stream()(x=[3])["output_0"] == 9
