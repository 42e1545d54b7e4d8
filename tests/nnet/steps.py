"""Small steps, and short ways to run them, for the tests of `rnn_decorator`."""

import numpy as np

from odin import backend as K, nnet as N
from odin.utils import nest


@N.rnn_decorator(sequences="x", states="h")
def accumulate(x, h):
    return h + x


def row(*values, dtype="float32"):
    """A batch of one sequence."""
    return np.array([values], dtype)


def run(build, *arrays):
    """`build` on placeholders whose first two axes are free, called with `arrays`."""
    inputs = [
        K.placeholder([None if axis < 2 else n for axis, n in enumerate(x.shape)], x.dtype)
        for x in arrays
    ]
    return K.function(inputs, build(*inputs))(*arrays)


def lists(results):
    """A nest of arrays as plain lists, to compare with exact values."""
    return nest.map_leaves(np.ndarray.tolist, results)
