"""The graphs that ops build: what the loop compiler relies on."""

import numpy as np
import pytest

from odin import backend as K
from odin.graph import walk

X = K.placeholder((None, 6, 4))
IDS = K.placeholder((None, 1, 1), "int64")


def _ops(y):
    return [node.op.name for node in walk.toposort([y]) if node.inputs]


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (X @ np.ones((4, 3)), ["dot"]),
        (X @ np.ones(4), ["reshape", "dot", "reshape"]),
        (X @ K.transpose(X, (0, 2, 1)), ["transpose", "matmul"]),
        (K.einsum("btd,de->bte", X, np.ones((4, 3))), ["dot"]),
        (K.einsum("de,btd->bte", np.ones((4, 3)), X), ["dot"]),
        (K.einsum("btd,bsd->bts", X, X), ["transpose", "matmul"]),
        (K.conv(X, np.ones((1, 4, 3))), ["conv"]),
        (X**2, ["multiply"]),
        (K.split(X, 2, -1)[1], ["slice"]),
        (X[..., 1:3], ["slice"]),
        (X[:, -1], ["slice", "reshape"]),
    ],
)
def test_ops_build_no_needless_node(y, expected):
    assert _ops(y) == expected


def test_an_op_that_changes_nothing_builds_nothing():
    unchanged = [X[:], X[..., :9], K.reshape(X, (-1, 6, 4)), K.transpose(X, (0, 1, 2))]
    unchanged += [K.squeeze(X), K.tile(X, 1), K.pad(X, 0), K.roll(X, 6, 1), K.concatenate([X])]
    unchanged += [K.cast(X, "float32"), K.einsum("abc->abc", X), K.pool(X, 1)]
    assert [y for y in unchanged if y is not X] == []


@pytest.mark.parametrize(
    "y",
    [
        K.einsum("btd,tdk->bk", X, np.ones((6, 4, 2))),
        K.einsum("bthd,hde->bthe", K.reshape(X, (-1, 6, 2, 2)), np.ones((2, 2, 3))),
        K.einsum("hde,bthd->bthe", np.ones((2, 2, 3)), K.reshape(X, (-1, 6, 2, 2))),
        K.einsum("bt,btd->bd", X[..., 0], X),
        K.take_along_axis(X, IDS, 1),
        K.scatter_add(X, IDS, X[:, :1], 1),
        X[K.arange(K.shape(X)[0]), IDS[:, 0, 0]],
        X[:, [0, 1], [1, 2]],
        K.conv(X[..., None], np.ones((2, 2, 1, 3)), 2, "same"),
        K.pool(X, 4, "avg", pad="same"),
        K.repeat(K.tile(X, (2, 2)), 2, 1),
        K.pad(X, [(0, 0), (1, 1), (0, 0)], "reflect"),
        K.top_k(K.softmax(X), 2)[0],
    ],
)
def test_the_batch_axis_can_be_followed(y):
    position = {X: 0, IDS: 0}
    for node in walk.toposort([y]):
        reached = [(i, position[x]) for i, x in enumerate(node.inputs) if x in position]
        if reached:
            (position[node],) = {node.op.ties(node)[i][axis] for i, axis in reached}
            assert position[node] is not None, node
    assert position[y] == 0
