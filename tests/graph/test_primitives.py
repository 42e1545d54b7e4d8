"""Every primitive, in every dtype that it takes, on every engine."""

from dataclasses import replace

import numpy as np
import pytest

from odin import backend as K, config
from odin.graph import walk
from odin.graph.dtypes import DTYPES
from odin.graph.primitives.definition import PRIMITIVES
from odin.utils import nest
from tests.graph.primitive_cases import TABLE, cases_of
from tests.helpers import check_all


def _outputs(case):
    return nest.flatten(case.op(*case.placeholders()))


@pytest.mark.parametrize("name", PRIMITIVES)
def test_the_table_covers_the_primitive_in_all_of_its_dtypes(name):
    assert name in TABLE, f"add cases for {name} to primitive_cases.py"
    dtypes = TABLE[name][0]
    for dtype in DTYPES:
        outputs = (y for case in cases_of(name, dtype) for y in _outputs(case))
        if dtype in dtypes:
            assert PRIMITIVES[name] in {n.op for n in walk.with_bodies(walk.toposort(outputs))}
        else:
            with pytest.raises((TypeError, ValueError), match=dtype):
                list(outputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_derivatives(engine, dtype):
    names = [name for name, (dtypes, _) in TABLE.items() if dtype in dtypes]
    names.remove("debug_print")  # it would take the whole function away from the engine
    check_all(cases_of("debug_print", dtype))
    cases = [case for name in names for case in cases_of(name, dtype)]
    if dtype == "float32" and engine != "numpy":
        # Second derivatives are slow to compile, and hold only primitives that are checked here.
        cases = [replace(case, order=min(case.order, 1)) for case in cases]
    with config.override(fusion=False):  # so that it is the engine that runs them
        check_all(cases)


def test_a_failed_check_raises_its_message(engine):
    x = K.placeholder((None,))
    f = K.function([x], PRIMITIVES["check"](x, x > 0, message="among {} values", size=x.dims[0]))
    with pytest.raises(IndexError, match="among 2 values"):
        f([1, -1])
    np.testing.assert_array_equal(f([1, 2]), [1, 2])
