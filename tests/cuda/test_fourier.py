"""A step with Fourier transforms keeps its CUDA kernel."""

from odin import backend as K
from tests.cuda.mappings import forced, taken
from tests.graph.ops.test_fourier import STEP
from tests.helpers import check_all


def test_values_and_gradients():
    inputs = STEP.placeholders()
    with forced("blocks"):
        check_all([STEP])
        assert taken(K.function(inputs, STEP.op(*inputs)[0]).explain()) == ["blocks"]
