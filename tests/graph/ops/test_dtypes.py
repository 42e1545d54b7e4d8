"""Which dtype an op gives, and whether it gives an array or a tensor."""

import operator

import numpy as np
import pytest

from odin import backend as K, config
from tests.helpers import check, normal


def tensor(dtype):
    return K.placeholder((2,), dtype)


@pytest.mark.parametrize(
    "other",
    [2, 0.1, True, np.float64(0.1), np.ones(2), np.ones(2, "int64"), [1.0, 2.0], np.uint8(1)]
    + [tensor(dtype) for dtype in ("int32", "int64", "bool")],
    ids=repr,
)
def test_only_a_wider_float_tensor_widens_a_float_tensor(other):
    x = tensor("float32")
    results = [x + other, other * x, other / x, x**other, other % x, K.maximum(other, x)]
    results += [K.where(x > 0, other, x), K.clip(x, other), K.relu(x, other)]
    assert {y.dtype for y in results} == {"float32"}
    assert (x * tensor("float64")).dtype == "float64"


@pytest.mark.parametrize("floatx", ["float32", "float64"])
def test_floats_default_to_floatx(floatx):
    i = tensor("int32")
    with config.override(floatx=floatx):
        made = [K.placeholder(()), K.variable(np.ones(2)), K.constant(np.float32(1)), K.zeros(2)]
        made += [K.ones(2), K.full(2, 0.5), K.eye(2), K.arange(0.0, 1), K.one_hot(i, 2)]
        made += [K.random_uniform(2), K.random_normal(2), K.random_binomial(2, 0.5)]
        made += [i / 2, i * 0.5, i * np.ones(2), K.exp(i), K.mean(i), K.where(i, 1.0, 0)]
        assert {x.dtype for x in made} == {floatx}
        assert K.exp(1.0).dtype == K.exp([1, 2]).dtype == floatx


def test_integers_and_booleans():
    i, flag = tensor("int32"), tensor("bool")
    assert {y.dtype for y in (i + 1, i // 2, i**2, i * flag, K.max(i), i[0])} == {"int32"}
    assert {y.dtype for y in (i + tensor("int64"), K.sum(i), K.sum(flag), 1 - flag)} == {"int64"}
    assert {y.dtype for y in (flag * flag, ~flag, K.min(flag), i < 0.5)} == {"bool"}
    with pytest.raises(ValueError, match="do not fit in int32"):
        i + 2**40


def test_arrays_keep_their_precision_when_computed_at_once():
    single = np.ones(2, "float32")
    assert K.multiply(single, 0.1).dtype == K.multiply(single, np.float64(0.1)).dtype == "float32"
    assert K.add(single, np.ones(2)).dtype == K.tanh(np.float64(1)).dtype == "float64"
    assert K.cast(2.0**24 + 1, "int64") == 2**24 + 1


def test_python_floats_reach_a_float64_tensor_unrounded():
    check(*[lambda x: [x * 0.1, x * [0.1, 1e300]]] * 2, normal(2), order=0)


def test_a_result_computed_at_once_is_the_callers_own():
    x = np.zeros(3)
    for y in (K.reshape(x, 3), K.broadcast_to(x, (2, 3)), K.flip(x), K.split(x, 1)[0]):
        y += 1
    assert not x.any()


def test_one_tensor_anywhere_gives_a_tensor():
    x, ones = K.placeholder((None,)), np.ones(2)
    mixed = [ones + x, K.concatenate([ones, x]), K.clip(ones, max=x), K.tile(ones, K.shape(x))]
    assert all(isinstance(y, K.Tensor) for y in [*mixed, K.sum([x, x]), K.zeros_like(ones)])


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "le", "gt", "ge"],
)
def test_operators_work_from_both_sides(name):
    apply, fixed = getattr(operator, name), abs(normal(2, 2, seed=1))
    check(*[lambda x: [apply(x, fixed), apply(fixed, x)]] * 2, abs(normal(2, 2)))


def test_the_other_operators():
    check(*[lambda x: [-x, +x, abs(x), x.T]] * 2, normal(2, 3))
    check(*[lambda i: [~i, i & 6, 6 | i, 3 ^ i]] * 2, np.array([5, -2]))
