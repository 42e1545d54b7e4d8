"""`x[key]` against NumPy."""

import itertools

import numpy as np
import pytest

from odin import backend as K
from tests.helpers import Case, check, check_all, normal

S = np.s_
ROWS, GRID = np.array([1, -1, 0]), np.array([[0], [1]])
MASK = np.array([[True, False, True], [False, False, True]])
KEYS = [
    *(S[1], S[-1, 2], S[0, 1, -4], S[...], (), S[None], S[:, None, 1:, ..., None], S[..., ::-2]),
    *(S[:, :1], S[:, -1:], S[np.int32(1)], S[np.array(1)], S[[]], S[[1, 1]], S[:, (0, 2)]),
    *(S[ROWS], S[:, ROWS], S[..., GRID], S[GRID, ROWS], S[:, GRID, ROWS], S[GRID, :, ROWS]),
    *(S[0, :, ROWS], S[:, 0, ROWS], S[ROWS, 1:, 0], S[:, ROWS, None, ROWS], S[None, 1, ROWS]),
    *(S[:, ROWS, ..., ROWS], S[ROWS, ROWS, ROWS], S[MASK], S[:, MASK[0]], S[MASK, 1:3]),
    *(S[:, MASK[0], [0, 3]], S[[True, False]], S[range(2)]),
]


@pytest.mark.parametrize("free", [True, False])
def test_keys(free):
    def index(key):
        return lambda x: x[key]

    x = normal(2, 3, 4)
    check_all([Case(index(key), index(key), [x], name=str(key), free=free) for key in KEYS])


def test_every_slice_at_every_length():
    bounds = [None, -5, -2, -1, 0, 1, 2, 5]
    windows = [slice(*key) for key in itertools.product(bounds, bounds, [None, 2, -1, -3])]
    windows = [w for w in windows if w not in (S[:1], S[0:1], S[-1:])]  # these need an element
    x = K.placeholder((None,), "int64")
    f = K.function([x], [x[window] for window in windows])
    for length in range(7):
        array = np.arange(length)
        expected = [array[window].tolist() for window in windows]
        assert [y.tolist() for y in f(array)] == expected
        assert [K.constant(array)[window].shape for window in windows] == [
            (len(y),) for y in expected
        ]


def test_sizes_as_bounds_and_indices():
    def pieces(x, n):
        return [x[:n], x[-n:], x[n - 3 :], x[: n - 3], x[n::-2], x[:-n:-1], x[n - 2], x[-n]]

    x, y = K.placeholder((None,), "int64"), K.placeholder((None,))
    f = K.function([x, y], pieces(x, K.shape(y)[0]))
    for n in range(5):
        expected = [part.tolist() for part in pieces(np.arange(4), n)]
        assert [part.tolist() for part in f(np.arange(4), np.zeros(n))] == expected
    with pytest.raises(IndexError, match=r"index -5 is out of range for axis 0 of shape \(4,\)"):
        f(np.arange(4), np.zeros(5))


def test_tensors_as_indices():
    x = normal(2, 3, 4)
    for function, indices in [
        (lambda x, i: x[i], np.array(-1)),
        (lambda x, i: x[:, i], ROWS.astype("int32")),
        (lambda x, i: x[i, :, i], GRID),
        (lambda x, i: x[:, [i, 0]], np.array(2)),
    ]:
        check(function, function, x, indices)
    check(
        lambda x, i: x[K.arange(K.shape(x)[0]), i], lambda x, i: x[[0, 1], i], x, np.array([2, -3])
    )


def test_the_first_and_last_of_a_free_axis_broadcast():
    x = K.placeholder((None, None, 4))
    assert x[:, :1].shape == x[:, -1:].shape == (None, 1, 4)
    check(*[lambda x: x - x[:, :1] + x[:, -1:]] * 2, normal(2, 3))
    check(*[lambda x: x[:, 1:] - x[:, :-1]] * 2, normal(2, 3))


def test_unpacking():
    check(*[lambda x: list(x)] * 2, normal(2, 3), free=False)


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (S[:, 3], IndexError, r"index 3 is out of range for axis 1 of shape \(None, 3\)"),
        (S[:, -4], IndexError, "index -4 is out of range"),
        (S[:, [0, 3]], IndexError, "index 3 is out of range for an axis of size 3"),
        (S[0, 0, 0], IndexError, "too many indices: 3"),
        (S[..., ...], IndexError, "one ellipsis"),
        (S[:, [True, False]], IndexError, r"mask of shape \(2,\)"),
        (S[::0], ValueError, "step other than 0"),
        (S[:1.5], TypeError, "must be an integer, got 1.5"),
        (1.0, TypeError, "cannot index a tensor with 1.0"),
        (True, TypeError, "cannot index a tensor with True"),
        (np.zeros(2), TypeError, "indices must be integers"),
        (K.placeholder((None,), "bool"), TypeError, "K.where"),
    ],
)
def test_bad_keys_raise_where_they_are_written(key, error, message):
    with pytest.raises(error, match=message):
        K.placeholder((None, 3))[key]


def test_an_index_out_of_range_raises_at_the_call(engine):
    x, i = K.placeholder((None, 2)), K.placeholder((4,), "int32")
    reads = [x[i[0]], K.take_along_axis(x, i[1:2, None], 0), K.one_hot(i[2], 3)]
    f = K.function([x, i], [*reads, K.scatter_add(x, i[3], 1), x[2]])
    assert f(np.ones((3, 2)), [-3, 2, 2, -1])[3].tolist() == [[1, 1], [1, 1], [2, 2]]
    for indices, name in [
        ([3, 0, 0, 0], "indexing"),
        ([0, -4, 0, 0], "take_along_axis"),
        ([0, 0, -1, 0], "one_hot"),
        ([0, 0, 0, 3], "scatter_add"),
    ]:
        with pytest.raises(IndexError, match=f"{name}: an index is out of range .* size 3"):
            f(np.ones((3, 2)), indices)
    with pytest.raises(IndexError, match="index 2 is out of range for axis 0"):
        f(np.ones((2, 2)), [0, 0, 0, 0])
