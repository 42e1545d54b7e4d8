"""The graph as JSON: what survives the trip, and what a decoder refuses."""

import inspect
import json

import numpy as np
import pytest

from odin import backend as K
from odin.graph import roles, serialize
from odin.graph.primitives.definition import PRIMITIVES
from odin.graph.primitives.indexing import GATHER, SCATTER_ADD
from odin.graph.serialize import schema

rng = np.random.default_rng(0)


def encoded(inputs, outputs):
    data, arrays = serialize.encode(inputs, outputs)
    return json.loads(json.dumps(data)), arrays


def reloaded(inputs, outputs):
    return serialize.decode(*encoded(inputs, outputs))


def nested_loops(x):
    def outer(total, row):
        inner, _ = K.scan(lambda c, v: (K.tanh(c * 0.5 + v), None), total, row, reverse=True)
        return inner, inner * K.sum(x)

    return list(K.scan(outer, K.zeros((4,)), x))


def loop_gradient(x):
    W = K.variable(np.eye(4) * 0.5)
    last, _ = K.scan(lambda h, v: (K.tanh(h @ W + v), None), x[0], x)
    return K.gradients(K.sum(last**2), [W, x])


GRAPHS = {
    "sizes": lambda x: [
        K.reshape(x, (-1, 2)),
        x[1:, ::2],
        x[::-2, -2:],
        K.arange(K.shape(x)[0] * K.shape(x)[1]),
        K.pad(x, [(1, 0), (0, 2), (0, 0)]),
    ],
    "indices": lambda x: [
        K.take_along_axis(x, K.argsort(x, axis=1), axis=1),
        *K.gradients(K.sum(K.take(x, [0, -1, 0], axis=1) ** 2), [x]),
    ],
    "reductions": lambda x: [K.softmax(x), K.cumsum(x, axis=1), K.prod(x), K.argmax(x, axis=0)],
    "convolution": lambda x: [K.conv(x, np.ones((2, 4, 3)), strides=2, pad="same")],
    "nested loops": nested_loops,
    "loop gradient": loop_gradient,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_values_survive_and_a_second_trip_changes_nothing(name):
    x = K.placeholder((None, None, 4))
    outputs = GRAPHS[name](x)
    loaded = reloaded([x], outputs)
    live, copy = K.function([x], outputs), K.function(*loaded)
    for shape in [(2, 3, 4), (5, 4, 4)]:
        value = rng.normal(size=shape)
        for result, expected in zip(copy(value), live(value), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-6, strict=True)
    assert encoded(*reloaded(*loaded))[0] == encoded(*loaded)[0]


def test_the_format_covers_every_primitive_and_attribute():
    own = {n: p for n, p in PRIMITIVES.items() if p.infer.__module__.startswith("odin.graph.primi")}
    assert own.keys() - {"placeholder"} == schema.OPS
    parameters = [p for op in own.values() for p in inspect.signature(op.infer).parameters.values()]
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == schema.ATTRIBUTES.keys()


def test_names_and_roles_survive():
    gate = roles.Role("GATE", roles.Role("MINE", roles.WEIGHT))
    W = K.variable([1.0, 2.0], name="W", role=[gate, roles.COST])
    x = roles.add_role(K.placeholder((2,), name="x"), roles.INPUT)
    (new_x,), (new_W, _) = reloaded([x], [W, x * W])
    assert (new_x.name, new_x.roles) == ("x", (roles.INPUT,))
    assert (new_W.name, new_W.roles) == ("W", (gate, roles.COST))
    assert roles.has_roles(new_W, roles.PARAMETER)
    new_W.set_value([0, 0])
    assert W.get_value().tolist() == [1, 2]


def test_a_size_from_a_value_survives():
    n = K.placeholder((), "int32")
    (result,) = K.function(*reloaded([n], [K.ones((2 * n + 1,))]))(2)
    assert result.tolist() == [1] * 5


def test_noise_keeps_its_draws_and_stays_apart_from_other_copies():
    first, second = K.random_normal((3,)), K.random_uniform((3,))
    loaded, other = (reloaded([], [second, first])[1] for _ in range(2))
    draws = []
    for outputs in ([second, first], loaded):
        K.set_seed(0)
        draws.append(K.eval(outputs))
    np.testing.assert_array_equal(*draws)
    assert (loaded[0] - other[0]).eval().all()


def test_a_long_chain_needs_no_recursion():
    x = y = K.placeholder(())
    for _ in range(5000):
        y = y + x
    (new_x,), (new_y,) = reloaded([x], [y])
    assert K.eval([new_y, K.gradients(new_y, new_x)], {new_x: 1}) == [5001, 5001]


def test_a_kernel_stays_in_bounds_when_a_file_leaves_indices_unchecked():
    """The ops check every index, but a file can hold the bare primitives."""

    def step(rows, i):
        return SCATTER_ADD(GATHER(rows, i, batch=0), i, batch=0, size=3), None

    table, indices = K.placeholder((3, 2)), K.placeholder((None, 3), "int64")
    function = K.function(*reloaded([table, indices], [K.scan(step, table, indices)[0]]))
    assert "native kernel" in function.explain()
    (result,) = function([[1, 2], [3, 4], [5, 6]], [[2**40, -(2**40), 2]])
    assert result.tolist() == [[2, 4], [0, 0], [5, 6]]


def node(op, *inputs, **attrs):
    return {"op": op, "inputs": list(inputs), "attrs": attrs}


def argument(size=3):
    return node("argument", dims=[size], dtype="float32")


def loop(carries=(3,), nexts=(3,), inputs=(0,)):
    body = {"name": "step", "reverse": False, "sequences": [], "invariants": [], "totals": []}
    body |= {"carries": list(carries), "nexts": list(nexts), "outputs": []}
    return node("scan", *inputs, loop=body, length=2)


def nest(depth, width=1):
    """Loops `depth` deep, each of which runs the next `width` times."""
    nodes = [argument() for _ in range(depth)]
    result = 3
    for level in range(depth):
        value = 4 + level if level + 1 < depth else 0
        body = {"carries": [3 + level], "nexts": [result]}
        for _ in range(width):
            nodes += [loop(**body, inputs=[value]), node("result", 3 + len(nodes), index=0)]
            value = result = 2 + len(nodes)
    return nodes


def graph(*nodes, atoms=()):
    """A graph over a float32 (3,), an int32 (3,) and a float32 (None, None)."""
    shapes = [([3], "float32"), ([3], "int32"), ([None, None], "float32")]
    return {
        "placeholders": [{"shape": shape, "dtype": dtype} for shape, dtype in shapes],
        "atoms": [{"placeholder": 2, "axis": 0}, {"placeholder": 2, "axis": 1}, *atoms],
        "noises": 0,
        "nodes": list(nodes),
        "outputs": [2 + len(nodes)],
    }


def divisions(count, terms):
    return [
        {"function": "floordiv", "left": {"terms": terms(n + 1)}, "right": 7} for n in range(count)
    ]


ARRAYS = {"w": np.ones(3, "float32"), "half": np.ones(3, "float16")}
SUM = {"terms": [[1, 0], [1, 1], [1]]}
BAD_GRAPHS = [
    ("op 'os.system' is unknown", graph(node("os.system", 0))),
    ("op 'placeholder' is unknown", graph(node("placeholder", dims=[3], dtype="float32"))),
    ("outside that loop", graph(argument(), node("exp", 3))),
    ("only 3 come before", graph(node("exp", 3))),
    ("only 3 come before", graph(node("exp", -1))),
    ("must be int", graph(node("exp", True))),
    ("takes 2 operands", graph(node("add", 0))),
    ("got float32, int32", graph(node("add", 0, 1))),
    ("attribute 'code' is unknown", graph(node("exp", 0, code="x"))),
    ("unexpected keyword", graph(node("exp", 0, axis=0))),
    ("must be int", graph(node("flip", 0, axis="0); abort("))),
    ("not distinct axes", graph(node("flip", 0, axis=1))),
    ("unknown dtype", graph(node("cast", 0, dtype="object"))),
    ("past the end", graph(node("slice", 0, axis=0, start=2, step=1, size=2))),
    ("negative", graph(node("slice", 0, axis=0, start=-1, step=1, size=2))),
    ("beyond the limit", graph(node("slice", 0, axis=0, start=0, step=2**70, size=1))),
    ("cannot put 3 elements", graph(node("reshape", 0, dims=[4]))),
    ("elements", graph(node("broadcast", 0, dims=[2**30, 0, 2**30, 3]))),
    ("33 axes", graph(node("broadcast", 0, dims=[1] * 32 + [3]))),
    ("cpu, gpu", graph(node("identity", 0, device="tpu"))),
    ("lacks the array", graph(node("constant", value="missing"))),
    ("dtype of array", graph(node("variable", value="half"))),
    ("no other variable", graph(node("variable", value="w"), node("variable", value="w"))),
    ("empty role", graph(node("exp", 0) | {"roles": [[]]})),
    ("is a loop", graph(argument(), loop())),
    ("is a loop", graph(argument(), loop(), node("reshape", 4, dims=[1]))),
    ("not a loop", graph(node("result", 0, index=0))),
    ("no result 1", graph(argument(), loop(), node("result", 4, index=1))),
    ("do not match", graph(argument(4), loop())),
    ("own, distinct arguments", graph(argument(), loop(nexts=[0]))),
    ("own, distinct arguments", graph(argument(), argument(), loop(nexts=[4]))),
    ("own, distinct arguments", graph(argument(), loop([3, 3], [3, 3], [0, 0]))),
    ("own, distinct arguments", graph(node("constant", value="w"), loop())),
    ("own, distinct arguments", graph(argument(), node("variable", value="w"), loop(nexts=[4]))),
    (
        "shares an argument",
        graph(argument(), loop(inputs=[3]), node("result", 4, index=0), loop(nexts=[5])),
    ),
    ("nest more than 8", graph(*nest(9))),
    ("more than 500000 nodes", graph(*nest(8, width=20))),
    ("not one integer", graph(atoms=[{"placeholder": 0, "axis": None}])),
    ("too complex", graph(node("reshape", 2, dims=[SUM] * 32))),
    ("too complex", graph(atoms=divisions(60, lambda n: [[1, n, n], [1]]))),
    ("too complex", graph(node("flip", 0, axis=0), node("concatenate", 2, *[3] * 9999, axis=0))),
    ("too complex", graph(node("identity", 0, requirements=[{}] * 9999))),
    ("more than 64 deep", graph(atoms=divisions(70, lambda n: [[1, n], [1]]))),
    ("more than 500000 nodes", graph() | {"noises": 10**12}),
    ("has no 'placeholders'", {}),
]


def test_the_graphs_that_the_bad_ones_are_made_from_load():
    inputs, outputs = serialize.decode(graph(*nest(8)), ARRAYS)
    assert outputs[0].eval({inputs[0]: [1, 2, 3]}).tolist() == [1, 2, 3]


@pytest.mark.parametrize(("message", "data"), BAD_GRAPHS, ids=[m for m, _ in BAD_GRAPHS])
def test_an_unsound_graph_is_refused(message, data):
    with pytest.raises(ValueError, match=message):
        serialize.decode(data, ARRAYS)
