"""Every op against its reference: on arrays, on tensors with fixed axes and with free ones."""

import inspect
from dataclasses import replace

import pytest

from odin import backend as K
from tests.graph.ops.cases import CASES
from tests.helpers import check_all, check_eager

DOCUMENTED = """
    placeholder variable constant shape equal exp log log1p expm1 sqrt square abs sign sin cos tanh
    erf floor ceil round clip where maximum minimum power isfinite sum mean max min prod var std any
    all argmax argmin argsort cumsum logsumexp matmul einsum reshape transpose dimshuffle
    expand_dims squeeze concatenate stack split tile repeat flip roll pad broadcast_to take
    take_along_axis scatter_add one_hot top_k cast zeros ones full arange eye zeros_like ones_like
    sigmoid relu softplus softmax log_softmax conv pool stop_gradient function signature eval
    gradients scan random_uniform random_normal random_binomial random_categorical set_seed
    is_training set_training training fuse cudnn_available cudnn_version
"""


def test_every_documented_name_is_exported():
    assert set(DOCUMENTED.split()) - set(K.__all__) == set()
    assert all(callable(getattr(K, name)) for name in set(K.__all__) - {"fft", "linalg"})


def test_every_op_has_cases():
    homes = {name: getattr(getattr(K, name), "__wrapped__", None) for name in K.__all__}
    ops = {name for name, function in homes.items() if inspect.isfunction(function)}
    assert ops == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_on_arrays_and_tensors(name):
    for case in CASES[name]:
        check_eager(case)
    check_all(CASES[name] + [replace(case, free=False, order=0) for case in CASES[name]])


def test_composed_ops_on_every_engine(engine):
    chosen = {
        "softmax": 0,
        "logsumexp": 4,
        "top_k": 0,
        "std": 1,
        "einsum": 10,
        "pad": 2,
        "mod": 3,
        "floor_divide": 3,
        "roll": 0,
        "scatter_add": 1,
        "conv": 8,
        "pool": 16,
        "min": 7,
    }
    check_all(
        [replace(CASES[name][i], order=min(CASES[name][i].order, 1)) for name, i in chosen.items()]
    )
