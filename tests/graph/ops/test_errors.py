"""Bad arguments name the op and the values: where the op is written if they are known."""

import re

import numpy as np
import pytest

from odin import backend as K

X, SEQ, IDS = K.placeholder((2, 3)), K.placeholder((None, 5, 3)), K.placeholder((2,), "int64")
BAD_VALUES = {
    "add: shapes (2, 3) and (2,) do not broadcast": lambda: X + np.ones(2),
    "sum: axis 2 is out of range": lambda: K.sum(X, 2),
    "mean: axes (1, -1) name an axis twice": lambda: K.mean(X, (1, -1)),
    "min: axis 0 of shape (0,) is empty": lambda: K.min(np.ones(0)),
    "matmul: shapes (2, 3) and (2, 3) do not fit": lambda: X @ X,
    "matmul: operands need an axis": lambda: X @ 2,
    "'j' has both size 3 and size 2": lambda: K.einsum("ij,jk", X, X),
    "'ijk' does not fit (2, 3)": lambda: K.einsum("ijk", X),
    "it names 2 operands, but got 1": lambda: K.einsum("ij,jk", X),
    "the result's 'k' is in no operand": lambda: K.einsum("ij->k", X),
    "the result has 'i' twice": lambda: K.einsum("ij->ii", X),
    "'i1' must be letters": lambda: K.einsum("i1", X),
    "the result needs '...' too": lambda: K.einsum("...j->j", X),
    "elements of shape (2, 3) in shape (4, -1)": lambda: K.reshape(X, (4, -1)),
    "only one size may be -1": lambda: K.reshape(X, (-1, -1)),
    "transpose: (0,) must name each axis": lambda: K.transpose(X, (0,)),
    "squeeze: axis 0 of shape (2, 3) cannot be dropped": lambda: K.squeeze(X, 0),
    "dimshuffle: axis 1 of shape (2, 3) cannot be dropped": lambda: K.dimshuffle(X, 0, "x"),
    "concatenate: sizes 3 and 2 do not match": lambda: K.concatenate([X, X.T]),
    "concatenate needs at least one": lambda: K.concatenate([]),
    "stack: all shapes must be the same, got (2, 3), (3, 2)": lambda: K.stack([X, X.T]),
    "does not divide into 2 equal parts": lambda: K.split(X, 2, 1),
    "split needs a fixed number of parts": lambda: K.split(X, 0),
    "broadcast_to: cannot broadcast shape (2, 3) to (3, 3)": lambda: K.broadcast_to(X, (3, 3)),
    "tile: a count cannot be negative, got -1": lambda: K.tile(X, -1),
    "repeat: 2 counts for axis 1": lambda: K.repeat(X, [1, 2], 1),
    "roll: shifts (1, 2, 3) do not match": lambda: K.roll(X, (1, 2, 3), (0, 1)),
    "pad: unknown mode 'mirror'": lambda: K.pad(X, 1, "mirror"),
    "pad: pad_width must be": lambda: K.pad(X, (1, 2, 3)),
    "pad: constant_values has no meaning": lambda: K.pad(X, 1, "edge", constant_values=1),
    "take_along_axis: indices of shape (2,)": lambda: K.take_along_axis(X, IDS),
    "scatter_add: cannot broadcast shape (2,) to (2, 3)": lambda: K.scatter_add(X, IDS, IDS),
    "one_hot: index 3 is out of range": lambda: K.one_hot([0, 3], 3),
    "top_k: k is 4": lambda: K.top_k(X, 4),
    "cannot be raised to a negative integer": lambda: IDS**-1,
    "has 3 channels on its last axis, but the filters (2, 4, 1) take 4": lambda: K.conv(
        SEQ, np.ones((2, 4, 1))
    ),
    "got shapes (None, 5, 3) and (2, 3)": lambda: K.conv(SEQ, X),
    "conv: axis 1 has size 5, less than the window's 7": lambda: K.conv(
        SEQ, np.ones((3, 3, 1)), dilation=3
    ),
    "pool: strides must be a positive integer": lambda: K.pool(SEQ, 2, strides=(1, 1)),
    "pool: pad must be one of": lambda: K.pool(SEQ, 2, pad="full"),
    "pool: mode must be one of": lambda: K.pool(SEQ, 2, "min"),
    "random_binomial: p must lie in [0, 1], got 1.5": lambda: K.random_binomial(2, 1.5),
    "random_normal: std must lie in": lambda: K.random_normal(2, std=-1),
    "random_uniform: high - low must lie in": lambda: K.random_uniform(2, 1, 0),
    "random_normal: cannot broadcast shape (2, 3) to (3,)": lambda: K.random_normal(3, X),
    "not a rectangular array": lambda: K.exp([[1], [1, 2]]),
}
BAD_TYPES = {
    "use K.shape(x), not x.shape": lambda: K.zeros(SEQ.shape),
    "sizes may not depend on the values": lambda: K.zeros(K.sum(IDS)),
    "dtype float16 is not supported": lambda: K.cast(X, "float16"),
    "must hold real numbers or booleans, got str": lambda: X + "1",
    "take: indices must be integers, got float32": lambda: K.take(X, X),
    "argmax: an axis must be an integer": lambda: K.argmax(X, (0, 1)),
    "einsum takes subscripts first": lambda: K.einsum(X, X),
    "random_uniform draws floats, not int64": lambda: K.random_uniform(2, dtype="int64"),
    "K.equal": lambda: X == 1,
    "K.where": lambda: bool(X),
}


@pytest.mark.parametrize("message", BAD_VALUES | BAD_TYPES)
def test_errors_where_the_op_is_written(message):
    with pytest.raises(
        ValueError if message in BAD_VALUES else TypeError, match=re.escape(message)
    ):
        (BAD_VALUES | BAD_TYPES)[message]()


AT_THE_CALL = {
    "only an axis known to be 1 broadcasts": lambda a, b: a + b[:, :3],
    "3 columns": lambda a, b: a @ b,
    "3 columns meet 1 rows": lambda a, b: K.cast(a, "int64") @ K.cast(b, "int64"),
    "'i' has both size 2 and size 1": lambda a, b: K.einsum("ij,ij->", a, b),
    "shape (2, 3) in shape (4, -1)": lambda a, b: K.reshape(a, (4, -1)),
    "axis 1 of shape (2, 3) does not divide": lambda a, b: K.split(a, 2, 1),
    "squeeze: axis 0 of shape (2, 3)": lambda a, b: K.squeeze(a, 0),
    "pool: axis 1 has size 3, less than the window's 4": lambda a, b: K.pool(a[..., None], 4),
    "top_k: k is 4": lambda a, b: K.top_k(a, 4),
}


@pytest.mark.parametrize("message", AT_THE_CALL)
def test_errors_at_the_call(message):
    a, b = K.placeholder((None, None)), K.placeholder((None, None))
    f = K.function([a, b], AT_THE_CALL[message](a, b))
    with pytest.raises(ValueError, match=re.escape(message)):
        f(np.ones((2, 3)), np.ones((1, 6)))
