"""Roles and their hierarchy."""

import pickle

import pytest

from odin import backend as K
from odin.graph import roles as R


def test_a_role_matches_as_each_of_its_ancestors():
    x = R.add_role(K.zeros(2), R.FILTER)
    assert R.has_roles(x, [R.FILTER, R.WEIGHT, R.PARAMETER, R.PERSISTENT], match_all=True)
    assert R.has_roles(x, [R.BIAS, R.WEIGHT])
    assert not R.has_roles(x, [R.BIAS, R.WEIGHT], match_all=True)
    assert not R.has_roles(x, R.EMBEDDING)


def test_narrower_roles_replace_and_wider_ones_change_nothing():
    x = K.variable(0.0, role=[R.PARAMETER, R.COST])
    R.add_role(x, R.WEIGHT)
    R.add_role(x, R.PERSISTENT)
    assert R.get_roles(x) == [R.COST, R.WEIGHT]
    assert R.get_roles(R.remove_role(x, R.PARAMETER)) == [R.COST]


def test_a_new_role_hashes_prints_and_survives_pickling():
    gate = R.Role("GATE", R.WEIGHT)
    x = pickle.loads(pickle.dumps(K.variable(0.0, role=gate)))
    assert {gate: 1}[R.get_roles(x)[0]] == 1
    assert R.has_roles(x, R.PARAMETER)
    assert str(gate) == "GATE"
    assert gate != R.Role("GATE", R.BIAS)


def test_only_tensors_and_roles_are_accepted():
    with pytest.raises(TypeError, match="N.roles.WEIGHT"):
        R.add_role(K.zeros(2), "WEIGHT")
    with pytest.raises(TypeError, match="only tensors"):
        R.get_roles(1.0)
