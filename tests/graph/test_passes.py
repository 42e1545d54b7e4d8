"""`rewrite`, the rules of `simplify`, and the list of passes."""

import re

import numpy as np
import pytest

from odin import backend as K, config
from odin.backend.compile.passes import PASSES
from odin.backend.debug.interpreter import Interpreter
from odin.graph import walk
from odin.graph.passes import algebra
from odin.graph.passes.rewrite import rewrite, rule
from odin.graph.passes.simplify import simplify
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.movement import RESHAPE, TRANSPOSE
from tests.helpers import normal

X, Y, ROW = K.placeholder((2, 3)), K.placeholder((2, 3)), K.placeholder((3,))
FLAGS = K.placeholder((2, 1), "bool")
GIVEN = {x: normal(*x.shape, seed=i).astype("float32") for i, x in enumerate([X, Y, ROW])}
GIVEN[FLAGS] = np.array([[True], [False]])


def spread(x):
    return K.broadcast_to(x, (2, 3))


def zeroed_if_zero(x):
    return K.where(K.any(K.not_equal(x, 0), -1, keepdims=True), x, 0)


# For each rule, a graph that needs it, and the ops that are left.
CASES = {
    "transpose_that_moves_nothing": (TRANSPOSE(X, order=(0, 1)), ""),
    "two_transposes": (X.T.T, ""),
    "transpose_before_broadcast": (spread(ROW).T, "reshape transpose broadcast"),
    "to_the_same_shape": (RESHAPE(X, dims=(2, 3)), ""),
    "two_of_a_kind": (K.reshape(K.reshape(X, (6,)), (3, 2)), "reshape"),
    "two_flips": (K.flip(K.flip(K.flip(X, 0), 1), 1), "flip"),
    "part_of_a_concatenation": (K.concatenate([X, Y])[2:], ""),
    "view_of_one_number": (K.ones((2, 3))[1:], "broadcast"),
    "broadcast_of_one_number": (spread(K.reshape(K.ones(()), (1, 1))), "broadcast"),
    "check_that_cannot_fail": (e.CHECK(X, K.ones((2, 3), "bool"), message="", size=0), ""),
    "arithmetic_on_constants": (K.exp(K.ones(()) + 1), ""),
    "arithmetic_before_broadcast": (K.exp(spread(ROW)), "exp broadcast"),
    "neutral_operand": (1 * X - 0, ""),
    "sum_under_one_mask": (
        K.where(FLAGS, X, 0) + K.where(FLAGS, Y, 0),
        "broadcast add broadcast where",
    ),
    "constant_condition": (K.where(K.zeros((2, 3), "bool"), X, Y), ""),
    "same_choice_twice": (K.where(FLAGS, X, K.stop_gradient(X)), ""),
    "same_condition_twice": (K.where(FLAGS, K.where(FLAGS, X, ROW), Y), "broadcast where"),
    "mask_before_concatenation": (
        K.where(FLAGS, K.concatenate([X, Y], 1), 0),
        "broadcast broadcast where where concatenate",
    ),
    "zeros_in_place_of_zeros": (zeroed_if_zero(X * FLAGS), "cast broadcast multiply"),
}


def ops(y):
    return " ".join(x.op.name for x in walk.toposort([y]) if x.inputs)


def test_every_rule_has_a_case():
    assert [each.replacement.__name__.lstrip("_") for each in algebra.RULES] == list(CASES)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_simplifies_and_keeps_the_value(name):
    graph, left = CASES[name]
    (simpler,) = simplify([graph])
    assert ops(simpler) == left != ops(graph)
    before, after = (Interpreter(int).run([y], GIVEN)[0] for y in (graph, simpler))
    np.testing.assert_array_equal(after, before, strict=True)


@rule(e.SUBTRACT)
def as_sum(node):
    return node.inputs[0] + -node.inputs[1]


@rule(e.NEGATIVE)
def two_negations(node):
    return node.inputs[0].inputs[0] if node.inputs[0].op is e.NEGATIVE else None


def test_what_a_rule_gives_is_rewritten_in_turn():
    untouched = K.exp(X)
    total, same = rewrite([X - -Y, untouched], [as_sum, two_negations])
    assert (total.op, total.inputs, same) == (e.ADD, (X, Y), untouched)


def test_the_graph_is_printed_after_the_pass_that_is_named(capsys):
    last, _ = K.scan(lambda h, x: (K.log(K.sigmoid(h + x)), None), ROW, 1 * X)

    def dumped(name):
        with config.override(dump=name, fusion=False):
            K.function([X, ROW], last)
        return capsys.readouterr().err

    assert dumped("none") == ""
    assert "multiply(" in dumped("written") and "multiply(" not in dumped("simplify")
    assert re.search(r"= scan\(.*\n(    .*\n)+    nexts: %\d+\n", dumped("hoist"))
    assert re.findall(r"after the pass '(\w+)'", dumped("all")) == list(PASSES)
    with pytest.raises(config.ConfigError, match="Valid values.*Did you mean 'simplify'"):
        dumped("simplfy")
