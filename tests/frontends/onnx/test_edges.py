"""Single ops with free axes, at the values and sizes that ONNX's own tests leave out."""

import itertools

import numpy as np
import pytest

from odin import deploy
from tests.frontends.onnx.building import agree, parsed
from tests.helpers import normal

SPECIAL = [0, 1, -1, 0.5, -2.5, 1e-8, 30, -30, 89, -89, 1e30, np.inf, -np.inf, np.nan]
UNARY = """
    Abs Neg Exp Log Sqrt Tanh Sigmoid Erf Floor Ceil Round Atan Asin Acos Sinh Cosh Asinh Acosh
    Atanh Relu LeakyRelu ThresholdedRelu Elu Celu Selu HardSigmoid Softsign Softplus Shrink IsInf
    IsNaN Reciprocal
"""
FAR = 2**63 - 1


def side_by_side(inputs, nodes, opset=21, stored=""):
    """A model with one output for each of `nodes`, which are calls such as `Abs(x)`."""
    body = " ".join(f"y{i} = {node}" for i, node in enumerate(nodes))
    outputs = ", ".join(f"y{i}" for i in range(len(nodes)))
    return parsed(f"({inputs}) => ({outputs}) <{stored}> {{ {body} }}", opset)


def vectors(values):
    """Declarations of vectors of one integer, and the name of each."""
    names = {value: f"c{i}" for i, value in enumerate(values)}
    return ", ".join(f"int64[1] {name} = {{{value}}}" for value, name in names.items()), names


def test_functions_of_special_numbers():
    agree(side_by_side("float[N] x", [f"{op}(x)" for op in UNARY.split()]), [SPECIAL], [[]])
    nodes = [f"{op}(a, b)" for op in ("Div", "Mod<fmod=1>", "Pow", "Max", "Min", "PRelu")]
    agree(side_by_side("float[M, N] a, float[M, N] b", nodes), np.meshgrid(SPECIAL, SPECIAL))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_divide_towards_zero(dtype):
    tops = [-7, -6, -1, 0, 5, np.iinfo("int32").min, np.iinfo("int32").max]
    model = side_by_side(
        f"{dtype}[M, N] a, {dtype}[M, N] b", ["Div(a, b)", "Mod(a, b)", "Mod<fmod=1>(a, b)"]
    )
    agree(model, np.meshgrid(tops, [-3, -2, 1, 2, 7]))


def test_sizes_divide_towards_zero():
    model = parsed("""(float[N] x) => (y) <int64[1] five = {5}, int64[1] two = {2}> {
        n = Shape(x)  less = Sub(n, five)  half = Div(less, two)
        size = Add(half, five)  y = ConstantOfShape(size) }""")
    agree(model, *([np.zeros(n)] for n in range(8)))


def test_slices_of_a_free_axis():
    stored, name = vectors([-FAR - 1, -9, -3, -2, -1, 0, 1, 2, 9, FAR])
    nodes = [
        f"Slice(x, {name[start]}, {name[end]}, {name[0]}, {name[step]})"
        for start, end, step in itertools.product([-9, -2, 0, 2, FAR], name, [1, 2, -1, -3])
        if (end, step) not in [(FAR, -1), (FAR, -3)]  # refused: runtimes disagree
    ]
    agree(side_by_side("float[N] x", nodes, stored=stored), *([np.arange(n)] for n in (1, 2, 5)))


def test_negative_indices_count_from_the_end_and_bad_ones_raise():
    nodes = ["Gather<axis=-1>(x, i)", "GatherElements<axis=1>(x, i)", "GatherND(x, i)"]
    nodes += ['ScatterElements<axis=-1, reduction="add">(x, i, u)', "OneHot(i, two, pair)"]
    inputs = "float[M, N] x, int64[K, 2] i, float[K, 2] u"
    model = side_by_side(inputs, nodes, stored="int64 two = {2}, float[2] pair = {3, 7}")
    x, u = normal(3, 4), normal(2, 2)
    imported = agree(model, [x, [[-3, 2], [-1, -1]], u], [x, np.zeros((0, 2)), u[:0]])
    with pytest.raises(IndexError, match="out of range"):
        imported(x=x, i=[[0, -5], [0, 0]], u=u)


def test_reductions_of_nothing_and_of_nan():
    ops = ["Sum", "Prod", "L1", "L2", "SumSquare", "LogSum"]
    stored, name = vectors([-1])
    nodes = [f"Reduce{op}<keepdims=0>(x, {name[-1]})" for op in ops]
    nodes += [f"Reduce{op}<noop_with_empty_axes=1>(x)" for op in ops]
    calls = [np.zeros((2, 0))], [np.zeros((0, 2))], [[[1, np.nan], [3, 4]]]
    agree(side_by_side("float[M, N] x", nodes, stored=stored), *calls)


@pytest.mark.parametrize("opset", [11, 13])
def test_the_softmax_of_infinities_and_its_axes_in_each_opset(opset):
    x = normal(3, 2, 2)
    x[0], x[1, 0, 0], x[2, 0, 0] = -np.inf, np.inf, -np.inf
    nodes = ["Softmax(x)", "Softmax<axis=1>(x)", "LogSoftmax<axis=1>(x)"]
    agree(side_by_side("float[B, M, N] x", nodes, opset), [x], [x[:0]])


def test_windows_at_every_length():
    strided = ["strides=[2], pads=[1, 2]", 'strides=[3], auto_pad="SAME_LOWER"', "pads=[2, 0]"]
    nodes = [f"{op}<{options}>(x, w)" for op in ("Conv", "ConvTranspose") for options in strided]
    pools = ["MaxPool<", "LpPool<", "AveragePool<", "AveragePool<count_include_pad=1, "]
    for pool, options, ceil in itertools.product(pools, strided, [0, 1]):
        nodes.append(f"{pool}kernel_shape=[3], ceil_mode={ceil}, {options}>(x)")
    nodes += [f'Pad<mode="{mode}">(x, pads)' for mode in ("constant", "edge", "wrap", "reflect")]
    stored = "float[1, 1, 3] w = {1, -2, 4}, int64[6] pads = {0, 0, -1, 0, 0, 1}"
    model = side_by_side("float[B, 1, T] x", nodes, stored=stored)
    agree(model, *([normal(2, 1, n)] for n in range(3, 9)))


def test_resizing_a_free_axis():
    modes = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
    nodes = [
        f'Resize<mode="{mode}", coordinate_transformation_mode="{place}">(x, , {scales})'
        for mode, place in itertools.product(["nearest", "linear", "cubic"], modes)
        for scales in ("up", "down")
    ]
    stored = "float[2] up = {2, 1.5}, float[2] down = {1, 0.75}"
    model = side_by_side("float[M, N] x", nodes, stored=stored)
    agree(model, [normal(1, 2)], [normal(3, 7)], tolerance=1e-4)


def test_resizing_at_ties_and_where_no_size_changes():
    ties = 'coordinate_transformation_mode="asymmetric", nearest_mode="round_prefer_ceil"'
    nodes = [f"Resize<{ties}>(x, , , four)", 'Resize<mode="linear">(x, , scale)']
    stored = "int64[2] four = {1, 4}, float[2] scale = {1, 1.25}"
    model = side_by_side("float[1, N] x", nodes, stored=stored)
    agree(model, *([[np.arange(n)]] for n in (3, 4, 14)))


@pytest.mark.parametrize("options", ["strides=[4]", "dilations=[2]"])
def test_same_padding_on_which_runtimes_disagree_is_refused(options):
    node = f'AveragePool<auto_pad="SAME_UPPER", kernel_shape=[2], {options}>(x)'
    with pytest.raises(NotImplementedError, match="runtimes disagree on SAME"):
        deploy.from_onnx(side_by_side("float[1, 1, N] x", [node]))


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_with_lengths_first_states_and_activations(op, gates):
    names = ["HardSigmoid", "LeakyRelu", "Softsign"][: max(gates - 1, 1)] * 2
    options = f'hidden_size=2, direction="bidirectional", activations={names}'.replace("'", '"')
    options += ", activation_alpha=[0.1, 0.2, 0.3, 0.4], activation_beta=[0.5, 0.6]"
    rows = 2 * gates
    model = parsed(f"""(float[T, B, 3] x, float[2, {rows}, 3] w, float[2, {rows}, 2] r,
        float[2, {2 * rows}] b, int32[B] lengths, float[2, B, 2] h) => (y, last) {{
        y, last = {op}<{options}>(x, w, r, b, lengths, h) }}""")
    arrays = [normal(4, 3, 3), normal(2, rows, 3), normal(2, rows, 2), normal(2, 2 * rows)]
    imported = agree(model, [*arrays, [4, 0, 2], normal(2, 3, 2)])
    with pytest.raises(ValueError, match="length is out of range"):
        imported(**dict(zip("xwrb", arrays, strict=True)), lengths=[5, 0, 0], h=normal(2, 3, 2))


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, 'Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 1.5]>(x)'),
        (9, "Slice<starts=[1, -3], ends=[1000, -1], axes=[2, 3]>(x)"),
        (10, "Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0>(x)"),
        (10, "Clip<min=-0.5>(x)"),
        (10, "Resize(x, scales)"),
        (11, "Unsqueeze<axes=[-1, 0]>(x)"),
        (12, "ReduceSum<axes=[1, -1], keepdims=0>(x)"),
    ],
)
def test_older_opsets(opset, node):
    stored = "float[4] scales = {1, 1, 2, 1.5}"
    agree(side_by_side("float[1, 2, 3, 4] x", [node], opset, stored), [normal(1, 2, 3, 4)])


def test_before_opset_7_only_the_ops_that_changed_are_refused():
    with pytest.raises(NotImplementedError, match=r"translated:\n- PRelu .* only from opset 7$"):
        deploy.from_onnx(side_by_side("float[2, 2] x", ["Relu(x)", "PRelu(x, x)"], 6))


@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [
        ("y = Add(a, b)", [(1,), (3,)]),
        ("n = Shape(b)  y = Expand(a, n)", [(1,), (3,)]),
        ("sum = Add(a, b)  y = Shape(sum)", [(1,), (3,)]),
        ("y = Squeeze(a)", [(1,), (1,)]),
    ],
)
def test_a_free_axis_of_size_one_raises_where_onnx_gives_another_shape(nodes, shapes):
    model = agree(parsed(f"(float[M] a, float[N] b) => (y) {{ {nodes} }}"), [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="known to be 1 broadcasts|would drop a free axis"):
        model(a=np.ones(shapes[0]), b=np.ones(shapes[1]))


def test_scatter_nd_takes_the_int32_indices_that_pytorch_writes():
    model = side_by_side("float[3] x, int32[2, 1] at, float[2] new", ["ScatterND(x, at, new)"])
    found = deploy.from_onnx(model)(x=[1, 2, 3], at=[[2], [0]], new=[7, 8])
    assert found["y0"].tolist() == [8, 2, 7]
