"""Steps that merge the batch with another axis, or have one row, are still guarded and split."""

import pytest

from tests.graph.loops.programs import Program, check, evaluate, looped

NATIVE, PLAIN = {"backend": "numpy", "fusion": True}, {"backend": "numpy", "fusion": False}


def masked(batch, free, *names):
    ops = [(name, 0, 0, 5) for name in names]
    return Program(batch, 6, 3, [4], ops, "float64", free, True, False, False, 2, False, 15)


@pytest.mark.parametrize(("batch", "free"), [(7, True), (2, False), (1, False)])
def test_a_merged_batch_axis_keeps_its_guards(batch, free):
    check(masked(batch, free, "singular", "merged", "bias", "tied", "nested"), NATIVE, PLAIN)
    check(masked(batch, free, "singular", "merged", "embed", "attend", "merged"), NATIVE, PLAIN)


def test_a_merged_batch_axis_is_split_over_threads():
    _, account = evaluate(masked(7, True, "merged", "merged"), looped, "float64", **NATIVE)
    assert account.count("rows split over threads") == 2
