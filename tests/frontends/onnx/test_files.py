"""The arguments of `from_onnx`, and files that are damaged, too large or beyond ODIN."""

import os
import random
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

from odin import config, deploy
from odin.deploy import FormatError
from odin.frontends.onnx.ops import BY_DEFINITION, RULES
from tests.frontends.onnx.building import parsed, trained

COUNT = 10 * int(os.environ.get("ODIN_TEST_PROGRAMS", "24"))
CELL = """(float[B, 2] x, int64[1] axis, float[1, 2] h) => (float[B] y, float[1, 2] next)
    <float[2, 2] W = {1, 2, 3, 4}, float half = {0.5}> {
    p = MatMul(x, W)  y = ReduceSum<keepdims=0>(p, axis)  next = Add(h, half) }"""


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    config.update(fusion=False)
    monkeypatch.chdir(tmp_path)


def cell(source=None, **options):
    return deploy.from_onnx(source or parsed(CELL), **{"constants": {"axis": -1}, **options})


def test_shapes_constants_states_and_metadata():
    proto = parsed(CELL)
    onnx.helper.set_model_props(proto, {"rate": "16000"})
    before = proto.SerializeToString()
    model = cell(proto, shapes={"x": (3, 2), "h": (None, 2)}, states={"h": "next"})
    assert proto.SerializeToString() == before
    assert [(name, x.shape) for name, x in model.inputs.items()] == [
        ("x", (3, 2)),
        ("h", (None, 2)),
    ]
    assert list(model.outputs) == ["y", "next"]
    model.save("cell.safetensors")
    loaded = deploy.Model("cell.safetensors")
    assert loaded.metadata == {"rate": "16000"}
    stream = loaded.stream(h=[[1, 2]])
    results = [stream(x=np.ones((3, 2))) for _ in range(2)][-1]
    assert [y.tolist() for y in results.values()] == [[10, 10, 10], [[2, 3]]]


def test_weights_keep_their_names_and_neither_numbers_nor_statistics_are_trained():
    model = parsed("""(float[B, 1] x) => (y) <float[1] scale = {2}, float[1] bias = {0},
        float[1] mean = {1}, float[1] var = {4}, float[1] power = {2}, float half = {0.5}> {
        n = BatchNormalization(x, scale, bias, mean, var)  p = Pow(n, power)
        table = Constant<value = float[2] {1, 2}>()  y = Sum(p, half, table) }""")
    assert trained(deploy.from_onnx(model)) == {"bias", "scale"}


@pytest.mark.parametrize(
    ("producer", "learned", "number"),
    [
        ("pytorch", "block.0.fill", "/block/Constant_output_0"),
        ("tf2onnx", "block/pad/ReadVariableOp:0", "block/add/y:0"),
        ("odin", "fill_3", "constant_4"),
    ],
)
def test_a_scalar_is_trained_if_its_exporter_names_it_as_learned(producer, learned, number):
    model = parsed(f"""(float[N] x) => (y) <float "{learned}" = {{0}}, float "{number}" = {{2}},
        int64[2] pads = {{1, 0}}> {{ p = Pad(x, pads, "{learned}")  y = Add(p, "{number}") }}""")
    model.producer_name = producer
    assert trained(deploy.from_onnx(model)) == {learned}


def test_a_long_chain_of_strides_asks_for_a_fixed_size():
    nodes = " ".join(f"v{i + 1} = Conv<strides=[2]>(v{i}, w)" for i in range(150))
    model = parsed(f"(float[1, 1, T] v0) => (v150) <float[1, 1, 1] w = {{-1}}> {{ {nodes} }}")
    with pytest.raises(NotImplementedError, match="too long a formula. Fix them with `shapes`"):
        deploy.from_onnx(model)
    assert deploy.from_onnx(model, shapes={"v0": (1, 1, 9)}).outputs["v150"].shape == (1, 1, 1)


def test_millions_of_sizes_are_refused_before_they_are_read():
    model = parsed("""(float x) => (y) <int64[1] n = {4000000}> {
        ones = ConstantOfShape<value = int64[1] {1}>(n)  y = Reshape(x, ones) }""")
    with pytest.raises(NotImplementedError, match="its shape may hold at most 16,384 numbers"):
        deploy.from_onnx(model)


def test_the_limit_on_constants_holds_for_what_a_loop_keeps():
    model = parsed("""(float x) => (y) <int64 n = {2000000000}, float[2] w = {1, 2}> {
        y = Loop(n, "") <body = b(t, c) => (c, kept) { kept = Neg(w) }> }""")
    with pytest.raises(FormatError, match="beyond the limit"):
        deploy.from_onnx(model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"constants": {}}, NotImplementedError, "ReduceSum .* `constants` fixes an input"),
        ({"constants": {"axes": 1}}, ValueError, r"\['axes'\].*\['x', 'axis', 'h'\]"),
        ({"constants": {"axis": 0.5}}, TypeError, "must be int64"),
        ({"constants": {"axis": [0, 1]}}, ValueError, r"must have shape \(1,\)"),
        ({"shapes": {"z": (1,)}}, ValueError, r"shapes names \['z'\]"),
        ({"shapes": {"x": (2,)}}, ValueError, "it has 2 axes"),
        ({"shapes": {"x": (1, 3)}}, ValueError, "MatMul.* does not fit its inputs"),
        ({"shapes": [(1, 2)]}, TypeError, "must be a dict"),
        ({"states": {"h": "h"}}, ValueError, "one of the outputs"),
        ({"source": b"bytes"}, TypeError, "a path or a ModelProto"),
        ({"source": "absent.onnx"}, FileNotFoundError, "absent.onnx"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        cell(**options)


def test_one_error_lists_all_that_cannot_be_translated():
    function = '<domain: "own", opset_import: ["": 21]> F (x) => (y) { [deep] y = Unique(x) }'
    graph = """(float[1, 1, 4] x, uint8[2] bytes, float[1, 1, 1] w) => (a, b, c, d, float16[4] e) {
        [first] n = NonZero(x)  [second] a = own.Secret(n)
        b = If(n) <then_branch = t() => (p) { [inner] p = Compress(x, n) },
                   else_branch = e() => (q) { q = own.F(x) }>
        [pool] top, c = MaxPool<kernel_shape=[2]>(x)
        [layer] d = RNN<clip=1.0, hidden_size=1>(w, w, w)  [cast] e = Cast<to=10>(x) }"""
    with pytest.raises(NotImplementedError) as caught:
        deploy.from_onnx(parsed(graph, functions=function))
    assert str(caught.value).splitlines() == [
        "the ONNX model cannot be translated:",
        "- input ('bytes'): ODIN has no dtype uint8",
        "- NonZero (node 'first'): ODIN has no such op",
        "- own.Secret (node 'second'): ODIN has no such op",
        "- Compress (node 'inner'): ODIN has no such op",
        "- Unique (node 'deep'): ODIN has no such op",
        "- MaxPool (node 'pool'): one of its outputs is not supported",
        "- RNN (node 'layer'): its attribute 'clip' is not supported",
        "- Cast (node 'cast'): ODIN has no dtype float16",
        "- output ('e'): ODIN has no dtype float16",
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(z)", "reads 'z'"),
        ("y = Neg(z)  z = Neg(y)", "reads 'z'"),
        ("z = Neg(x)", "reads 'y'"),
        ("y = Neg(x)  y = Abs(x)", "defines 'y' twice"),
        ("y = Add(x)", "Add"),
        ("y = Add(x, i)", "Add"),
        ("y = Neg<axis=1>(x)", "axis"),
        ("y = Softmax<axis=1.5>(x)", "Softmax"),
        ("y = MatMul(x, x)", "MatMul"),
        ("y = Reshape(x, i)", "Reshape"),
        ("y = Gather(x, i)", "out of range"),
        ("y = Cast<to=7>(x)", "not float32, as it declares"),
        ("y = Cast<to=999>(x)", "Cast|unknown type"),
        ("y = SequenceAt(x, i)", "SequenceAt"),
        ("s = SequenceEmpty()  y = Neg(s)", "Neg"),
        ("y = Swish(x)", "opset 21, which has no op Swish"),
    ],
)
def test_an_inconsistent_graph(nodes, message):
    with pytest.raises(FormatError, match=message):
        deploy.from_onnx(parsed(f"(float[2, 3] x) => (float[] y) <int64[1] i = {{5}}> {{{nodes}}}"))


def test_every_truncation_of_a_file():
    model = parsed(CELL)
    del model.opset_import[1:]
    data = model.SerializeToString()
    for size in range(len(data)):
        Path("cut.onnx").write_bytes(data[:size])
        with pytest.raises(FormatError):
            cell("cut.onnx")


def test_changed_bytes_give_a_model_or_one_of_the_stated_errors():
    model = parsed("""(float[T, 1, 1] x, bool c) => (float[] y) <float[1, 1, 1] w = {2},
        int64 n = {2}, int64[1] one = {1}, int64[3] shape = {1, 1, -1}> {
        all = RNN<hidden_size=1>(x, w, w)  flat = Reshape(all, shape)
        v = Conv<pads=[1, 0], strides=[2]>(flat, w)
        y = Loop(n, c, v) <body = b(t, k, h) => (go, h2) { go = Identity(k)
            h2 = If(k) <then_branch = a() => (p) { p = Gelu(h) },
                        else_branch = e() => (q) { q = Slice(v, one, one) }> }> }""")
    rng = random.Random(int(os.environ.get("ODIN_TEST_SEED", "0")))
    errors = set()
    for _ in range(COUNT):
        data = bytearray(model.SerializeToString())
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        Path("changed.onnx").write_bytes(data)
        try:
            deploy.from_onnx("changed.onnx")
        except (FormatError, NotImplementedError) as error:
            errors.add(type(error))
        except ValueError as error:
            assert "Give it one in `shapes`" in str(error)
    assert errors == {FormatError, NotImplementedError}


@pytest.mark.parametrize("dims", [[3, 2], [2**40, 2**40], [-1, 2]])
def test_an_array_that_is_not_of_its_shape(dims):
    model = parsed(CELL)
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(FormatError, match="the array 'W' cannot be read"):
        cell(model)


def with_external_data(location, **entries):
    model = parsed(CELL)
    tensor = model.graph.initializer[0]
    tensor.ClearField("float_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    Path("folder/model.onnx").write_bytes(model.SerializeToString())
    return "folder/model.onnx"


def test_external_data_is_read_only_from_the_models_own_folder():
    data = np.ones(4, "float32").tobytes()
    Path("folder/inner").mkdir(parents=True)
    Path("folder/inner/data").write_bytes(bytes(8) + data)
    Path("outside").write_bytes(data)
    Path("folder/link").symlink_to("../outside")
    Path("folder/up").symlink_to("..")
    path = with_external_data("inner/data", offset=8, length=16)
    assert cell(path)(x=[[1, 2]], h=[[0, 0]])["y"] == 6
    with pytest.raises(FormatError, match="give the model's path"):
        cell(onnx.load(path, load_external_data=False))
    for location in ("../outside", Path("outside").absolute(), "link", "up/outside"):
        with pytest.raises(FormatError, match="outside the model's own folder"):
            cell(with_external_data(location))
    for location, entries in [("absent", {}), ("inner", {}), ("inner/data", {"length": 2**40})]:
        with pytest.raises(FormatError, match="'W' cannot be read"):
            cell(with_external_data(location, **entries))


DOUBLING = "v0 = Identity(w) " + " ".join(
    f"v{i + 1} = Concat<axis=0>(v{i}, v{i})" for i in range(40)
)


@pytest.mark.parametrize(
    "nodes",
    [
        "big = ConstantOfShape(huge)",
        "big = Expand(w, huge)",
        "big = Tile(w, huge)",
        "big = Pad(w, pads)",
        "count = ReduceProd<keepdims=0>(huge)  big = Range(one, count, one)",
        "tall = Pad(w, long)  wide = Transpose(tall)  big = MatMul(tall, wide)",
        f"{DOUBLING}  big = Identity(v40)",
    ],
    ids=lambda nodes: re.findall(r"(\w+)\(", nodes)[-1],
)
def test_a_constant_beyond_the_limit_is_refused_before_it_takes_memory(nodes):
    model = parsed(f"""(float x) => (x) <float[1, 1] w = {{1}}, int64 one = {{1}},
        int64[2] huge = {{1000000, 1000000}}, int64[4] pads = {{0, 0, 1000000, 1000000}},
        int64[4] long = {{0, 0, 1000000, 0}}> {{ {nodes} }}""")
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match="limit of 67,108,864 elements"):
            deploy.from_onnx(model)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("last", "message"), [("Neg", "1,048,576 nodes"), ("own.F0", "itself")])
def test_functions_that_would_never_end(last, message):
    header = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    bodies = [f"h = own.F{i + 1}(x)  y = own.F{i + 1}(h)" for i in range(40)] + [f"y = {last}(x)"]
    functions = " ".join(f"{header} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    with pytest.raises(FormatError, match=message):
        deploy.from_onnx(parsed("(float x) => (y) { y = own.F0(x) }", functions=functions))


def calls_to_import(blocks):
    """The number of calls that Python makes, which stands for the time and does not vary."""
    block = """s# = Shape(v#)  r# = Reshape(v#, s#)  m# = MatMul(r#, w)
        i# = If(c) <then_branch = a() => (p) { p = Tanh(m#) }, else_branch = b() => (m#) {}>
        v@ = Loop(n, , i#) <body = b(t, k, h) => (k, h2) { e = Gather(v#, t)  h2 = Add(h, e) }>"""
    nodes = " ".join(block.replace("#", str(i)).replace("@", str(i + 1)) for i in range(blocks))
    stored = "float[1, 1] w = {2}, int64 n = {20}"
    model = parsed(f"(float[T, 1] v0, bool c) => (v{blocks}) <{stored}> {{ {nodes} }}")
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        deploy.from_onnx(model)
    finally:
        sys.setprofile(None)
    return calls


def test_ten_times_the_nodes_take_ten_times_the_work():
    calls_to_import(1)
    assert 9 < calls_to_import(50) / calls_to_import(5) < 10.5


def test_the_manual_lists_the_ops_that_the_code_has():
    listed = ", ".join(sorted({*RULES, *BY_DEFINITION}, key=str.lower)) + "."
    page = " ".join((Path(__file__).parents[3] / "docs/importers.md").read_text().split())
    assert f"reads these ops: {listed}" in page, f"put this in docs/importers.md:\n{listed}"
