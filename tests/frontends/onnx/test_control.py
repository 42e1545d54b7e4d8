"""`If`, `Loop`, `Scan`, sequences and functions, against ONNX Runtime."""

import numpy as np
import pytest

from odin import deploy
from tests.frontends.onnx.building import agree, parsed
from tests.helpers import normal

NUMBERS = "int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, bool yes = {1}"
LENGTHS = [[normal(n, 2)] for n in (1, 2, 5)]


def test_a_loop_that_appends_keeps_its_length_free():
    model = agree(
        parsed(f"""(float[T, 2] x) => (stacked, joined, kept, last, count)
        <{NUMBERS}, float[2] h0 = {{1, 2}}> {{
            shape = Shape(x)  n = Gather(shape, zero)  none = SequenceEmpty()
            last, items, kept = Loop(n, yes, h0, none) <body = b(int64 t, bool c, float[2] h,
                seq(float[2]) old) => (bool go, float[2] h2, seq(float[2]) new, float[2] y) {{
                go = Identity(c)  v = Gather(x, t)  sum = Add(h, v)  h2 = Tanh(sum)
                new = SequenceInsert(old, h2)  y = Neg(h2) }}>
            stacked = ConcatFromSequence<axis=0, new_axis=1>(items)
            joined = ConcatFromSequence<axis=-1>(items)  count = SequenceLength(items) }}"""),
        *LENGTHS,
    )
    empty = model(x=np.zeros((0, 2)))
    assert [y.tolist() for y in empty.values()] == [[], [], [], [1, 2], 0]
    assert empty["kept"].shape == empty["stacked"].shape == (0, 2)


def test_loops_in_loops_append_to_one_list_and_read_windows():
    agree(
        parsed(f"""(float[T, 2] x) => (y) <{NUMBERS}, int64 two = {{2}}, int64[1] wide = {{2}}> {{
            shape = Shape(x)  n = Gather(shape, zero)  m = Sub(n, one)
            start = SequenceConstruct(x)
            items = Loop(m, yes, start) <body = outer(int64 t, bool c, seq(float[N, 2]) old)
                => (bool go, seq(float[N, 2]) new) {{
                go = Identity(c)  from = Unsqueeze(t, first)  to = Add(from, wide)
                window = Slice(x, from, to)  more = SequenceInsert(old, window)
                new = Loop(two, yes, more) <body = inner(int64 s, bool d, seq(float[N, 2]) a)
                    => (bool on, seq(float[N, 2]) b) {{
                    on = Identity(d)  k = Cast<to=1>(s)  v = Add(window, k)
                    b = SequenceInsert(a, v) }}> }}>
            y = ConcatFromSequence<axis=0>(items) }}"""),
        *LENGTHS,
    )


def test_a_number_of_trips_and_a_condition_that_are_inputs():
    model = parsed("""(int64 trips, bool starts, float x) => (y, ts) <float two = {2}> {
        y, ts = Loop(trips, starts, x, x) <body = b(int64 t, bool c, float h, float sum)
            => (bool go, float h2, float sum2) {
            h2 = Div(h, two)  go = Greater(h2, two)  k = Cast<to=1>(t)  sum2 = Add(sum, k) }> }""")
    agree(model, [0, True, 99], [3, False, 99], [3, True, 99], [50, True, 99], [50, True, 1])


def test_a_branch_on_values_takes_neither_nan_nor_an_error_from_the_other_side():
    model = parsed(f"""(float[N] x, int64 i) => (y) <{NUMBERS}> {{
        n = Size(x)  fits = Less(i, n)
        y = If(fits) <then_branch = a() => (float[N] p) {{ v = Gather(x, i)  p = Div(x, v) }},
                      else_branch = b() => (float[N] q) {{ q = Sqrt(x) }}> }}""")
    agree(model, [[-4, 2], 1], [[0, 4], 7])


def test_a_branch_on_free_sizes_chooses_at_the_call_or_says_that_it_cannot():
    text = f"""(float[N, 2] x) => (y) <{NUMBERS}> {{
        shape = Shape(x)  n = Gather(shape, zero)  single = Equal(n, one)
        y = If(single) <then_branch = a() => (p) {{ p = %s }},
                        else_branch = b() => (q) {{ q = Identity(x) }}> }}"""
    agree(parsed(text % "Neg(x)"), *LENGTHS)
    with pytest.raises(ValueError, match=r"give the shapes \(6, 2\) and \(3, 2\).*`shapes`"):
        deploy.from_onnx(parsed(text % "Concat<axis=0>(x, x)"))(x=normal(3, 2))
    squeezing = parsed(text % "Squeeze(x, first)")
    with pytest.raises(ValueError, match="its size is not 1|`shapes`"):
        agree(squeezing, LENGTHS[0])(x=normal(3, 2))
    assert deploy.from_onnx(squeezing, shapes={"x": (3, 2)}).outputs["y"].shape == (3, 2)


def test_constants_from_a_branch_on_free_sizes_hold_only_for_those_sizes():
    model = parsed(f"""(float[N] x) => (y) <{NUMBERS}> {{
        n = Size(x)  single = Equal(n, one)
        shape = If(single) <then_branch = a() => (p) {{ p = Constant<value_ints=[2]>() }},
                            else_branch = b() => (q) {{ q = Constant<value_ints=[2, 3]>() }}>
        y = ConstantOfShape(shape) }}""")
    with pytest.raises(ValueError, match="take the other side of a branch"):
        agree(model, [[1]])(x=[1, 2])


def test_a_loop_that_exchanges_two_lists_is_refused():
    model = parsed("""(float[2] x) => (y) <int64 n = {3}> { none = SequenceEmpty()
        as, bs = Loop(n, , none, none) <body = s(t, c, a, b) => (c, a2, b2) {
            minus = Neg(x)  a2 = SequenceInsert(b, x)  b2 = SequenceInsert(a, minus) }>
        y = ConcatFromSequence<axis=0>(as) }""")
    with pytest.raises(NotImplementedError, match="only by appending"):
        deploy.from_onnx(model)


def test_a_constant_branch_needs_only_its_own_ops():
    model = parsed("""(float x, bool c) => (float y) {
        y = If(c) <then_branch = a() => (p) { p = Neg(x) },
                   else_branch = b() => (q) { q = own.Secret(x) }> }""")
    assert deploy.from_onnx(model, constants={"c": True})(x=2)["y"] == -2
    with pytest.raises(NotImplementedError, match="own.Secret"):
        deploy.from_onnx(model)


def test_a_scan_along_any_axes_in_both_directions():
    agree(
        parsed("""(float[2, T] a, float[T, 2] b) => (last, ys, zs) <float[2] h0 = {1, 2}> {
            last, ys, zs = Scan(h0, a, b) <num_scan_inputs=2, scan_input_axes=[-1, 0],
                scan_input_directions=[1, 0], scan_output_axes=[0, -1],
                scan_output_directions=[1, 0], body = s(float[2] h, float[2] u, float[2] v)
                => (float[2] h2, float[2] y, float[2] z) {
                m = Mul(h, u)  h2 = Add(m, v)  y = Neg(h2)  z = Abs(m) }> }"""),
        [normal(2, 4), normal(4, 2)],
    )


def test_lists_outside_loops():
    agree(
        parsed(f"""(float[5, N] x) => (at, short, joined)
        <{NUMBERS}, int64 two = {{2}}, int64 back = {{-1}}, int64[2] lengths = {{4, 1}}> {{
            pairs = SplitToSequence(x, two)  short = SequenceAt(pairs, back)
            uneven = SplitToSequence(x, lengths)  head = SequenceAt(uneven, zero)
            more = SequenceInsert(pairs, head, one)  fewer = SequenceErase(more, zero)
            fewest = SequenceErase(fewer)  joined = ConcatFromSequence<axis=0>(fewest)
            columns = SplitToSequence<axis=1, keepdims=0>(x)  at = SequenceAt(columns, back) }}"""),
        [normal(5, 3)],
    )


def test_functions_with_attributes_defaults_and_graphs():
    functions = """
        <domain: "own", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (c, x) => (y) {
            y = If(c) <then_branch = a() => (p) { p = LeakyRelu<alpha: float = @slope>(x) },
                       else_branch = b() => (q) { q = Abs(x) }> }
        <domain: "own", opset_import: ["": 21, "own": 1]>
        Twice <factor> (c, x) => (y) {
            half = own.Leak<slope: float = @factor>(c, x)  y = own.Leak(c, half) }"""
    graph = "(bool c, float[N] x) => (float[N] y) { y = own.Twice<factor=3.0>(c, x) }"
    model = deploy.from_onnx(parsed(graph, functions=functions))
    assert model(c=True, x=[-4, 4])["y"].tolist() == [-3, 4]
    assert model(c=False, x=[-4, 4])["y"].tolist() == [4, 4]


def test_a_gather_reads_only_the_steps_that_a_loop_took():
    model = agree(
        parsed("""(float x, int64[N] at) => (last, picked) <int64 n = {6}, float one = {1}> {
            starts = Greater(x, one)
            last, ys = Loop(n, starts, x) <body = b(int64 t, bool c, float h) =>
                (bool go, float h2, float y) {
                h2 = Sub(h, one)  go = Greater(h2, one)  y = Neg(h) }>
            picked = Gather(ys, at) }"""),
        *([np.array(x, "float32"), np.array([-1, 0, 2, -3])] for x in (3.5, 20)),
    )
    for at in (3, -4):
        with pytest.raises(IndexError):
            model(x=3.5, at=[at])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("go = Identity(c)  h2 = Concat<axis=0>(h, x)", "changes its shape"),
        ("sum = ReduceSum(h)  go = Cast<to=9>(sum)  h2 = Neg(h)", "number must follow from"),
    ],
)
def test_a_loop_whose_shapes_would_depend_on_its_steps_is_refused(step, reason):
    model = parsed(f"""(float[2] x) => (last, ys) <int64 n = {{5}}, bool yes = {{1}}> {{
        last, ys = Loop(n, yes, x) <body = b(t, c, h) => (go, h2, y) {{
            {step}  y = Abs(x) }}> }}""")
    with pytest.raises(NotImplementedError, match=f"- (Loop|output .*ys).*{reason}"):
        deploy.from_onnx(model)
