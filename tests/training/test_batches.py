"""The kinds of data that become batches, and the errors for those that cannot."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from odin import backend as K, nnet as N, training as T
from odin.training.data.batches import MOST_BUCKETS, Dataset, Table, bucket_widths
from tests.training.models import OnDisk, Scale, classifier, sequences, table, tagger, weights

X, Y = table(6)


def identity():
    return T.Trainer(Scale(), N.losses.squared_error, T.SGD(0))


def test_an_epoch_has_each_row_once_in_a_handful_of_shapes():
    lengths = np.arange(1000) % 100 + 1
    x, y = sequences(lengths)
    source, orders = Table(Dataset(x, y), 32), []
    for seed in range(2):
        steps, count = source.steps(0, np.random.default_rng(seed), 1)
        pieces = [piece for (piece,) in steps]
        orders.append(np.concatenate([piece.rows for piece in pieces]))
        assert sorted(orders[-1]) == list(range(1000)) and count == len(pieces) == 32
        masks = [piece.arrays()[1] for piece in pieces]
        assert len({mask.shape for mask in masks}) <= MOST_BUCKETS + 1
        assert sum(mask.sum() for mask in masks) == lengths.sum()
        assert sum(mask.size for mask in masks) < 1.3 * lengths.sum()
    assert (orders[0] != orders[1]).any()


def test_one_long_sequence_does_not_widen_the_rest():
    assert bucket_widths(np.array([50] * 500 + [49] * 500 + [10_000])).tolist() == [50, 10_000]


def test_a_memory_map_is_read_a_batch_at_a_time(tmp_path):
    x = np.memmap(tmp_path / "x", "float64", "w+", shape=(2000, 2000))
    x[7] = 1
    trainer = T.Trainer(N.Dense(1, W_init=1), N.losses.absolute_error, T.SGD(0))
    tracemalloc.start()
    try:
        history = trainer.fit(x, x[:, :1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert history["loss"] == [pytest.approx(1999 / 2000)]
    assert peak < x.nbytes / 8


def trained(make, *data, **options):
    K.set_seed(0)
    (trainer := make()).fit(*data, epochs=2, batch_size=4, **options)
    return weights(trainer).tolist()


def test_what_can_be_sliced_is_read_a_batch_at_a_time():
    x, y = table(41)
    stored = OnDisk(x)
    assert trained(classifier, stored, OnDisk(y)) == trained(classifier, x, y)
    np.testing.assert_array_equal(identity().predict(stored, batch_size=4), x)
    assert stored.most_read == 4 * 3
    np.testing.assert_array_equal(T.windows(stored, 3)[0], T.windows(x, 3)[0])


@pytest.mark.parametrize("lengths", [[9] * 5, [9, 4, 0, 7, 9]])
def test_stored_sequences_are_read_a_piece_at_a_time(lengths):
    x, y = sequences(lengths)
    stored = [OnDisk(np.stack(x))] if len(set(lengths)) == 1 else list(map(OnDisk, x))
    given = stored if len(stored) > 1 else stored[0]
    assert trained(tagger, given, y, truncate=2) == trained(tagger, x, y, truncate=2)
    assert max(part.most_read for part in stored) == (4 if len(stored) > 1 else 9 * 2)


@pytest.mark.parametrize("return_sequences", [False, True])
def test_sequences_may_all_be_empty(return_sequences):
    model = N.Sequence(
        [N.Embedding(3, 2), N.GRU(2, return_sequences=return_sequences), N.Dense(2, b_init=1)]
    )
    trainer = T.Trainer(model, N.losses.cross_entropy, T.SGD())
    for empty in ([[]], [np.array([])] * 2):
        found, expected = trainer.predict(empty), trainer.predict([[], [1]])
        assert type(found) is type(expected) and len(found) == len(empty)
        np.testing.assert_array_equal(found[0], expected[0], strict=True)


class Foreign:
    """Another library's tensor."""

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self._array


def default_collate(examples):
    """As PyTorch's: arrays are stacked, and tuples become lists."""
    if isinstance(examples[0], tuple):
        return [default_collate(part) for part in zip(*examples, strict=True)]
    return Foreign(np.stack(examples))


class Loader:
    def __init__(self, examples, size, collate_fn=default_collate):
        self.examples, self.size, self.collate_fn = list(examples), size, collate_fn

    def __iter__(self):
        for start in range(0, len(self.examples), self.size):
            yield self.collate_fn(self.examples[start : start + self.size])


class Difference(N.Layer):
    def call(self, a, b):
        return a - 2 * b


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("wrap", [lambda loader: loader, iter], ids=["loader", "iterator"])
def test_a_loader_turns_tuples_into_lists(size, wrap):
    a, b, y = X, X**2, X + 1
    two = T.Trainer(Difference(), N.losses.squared_error, T.SGD())
    pairs = Loader(zip(zip(a, b, strict=True), y, strict=True), size)
    assert two.evaluate(wrap(pairs))["loss"] == pytest.approx(np.mean((a - 2 * b - y) ** 2))
    np.testing.assert_allclose(two.predict(wrap(pairs)), a - 2 * b, rtol=1e-6)
    for examples in (zip(a, y, strict=True), zip(a), a, zip(a, y, np.ones(6), strict=True)):
        np.testing.assert_array_equal(identity().predict(wrap(Loader(examples, size))), a)


def test_collated_numpy_arrays_and_several_targets():
    def loss(output, target):
        return K.mean(output * target[0] + target[1])

    a, b = X[:2], X[2:4]
    trainer = T.Trainer(Difference(), loss, T.SGD())
    expected = trainer.evaluate((a, b), (b, a))
    assert (
        trainer.evaluate(Loader([((p, q), (q, p)) for p, q in zip(a, b, strict=True)], 2))
        == expected
    )
    trainer = T.Trainer(Difference(), N.losses.squared_error, T.SGD())
    assert trainer.evaluate([[[a, b], a]]) == trainer.evaluate((a, b), a)
    np.testing.assert_array_equal(identity().predict(iter([[X, Y]])), X)


def test_lists_of_sequences_in_a_stream_are_still_rows():
    x, y = sequences([3, 1, 2, 2])  # The second batch looks like two inputs of two rows.
    trainer = tagger()
    found = trainer.evaluate([[x[:2], y[:2]], [x[2:], np.stack(y[2:])]])
    assert found == pytest.approx(trainer.evaluate(x, y))
    np.testing.assert_array_equal(identity().predict(iter([x[2:]])), x[2:])


def test_a_list_from_a_loaders_own_function_is_told_by_the_batch_size():
    x, y = np.arange(18.0).reshape(6, 3), np.zeros((6, 3))
    pairs = Loader(zip(x, y, strict=True), 3, lambda rows: list(np.stack(rows, 1)))
    for loader in (pairs, Loader(x, 2, list)):
        with pytest.raises(ValueError, match="collate_fn gave a list.*tuple"):
            identity().predict(loader)
        loader.batch_size = loader.size
        np.testing.assert_array_equal(identity().predict(loader), x)


def test_memory_stays_flat_over_2000_steps():
    sizes = {}

    class Watch(T.Callback):
        def on_step_end(self, run, logs):
            if run.step in (200, 2000):
                sizes[run.step] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        identity().fit(np.ones(100), np.ones(100), epochs=20, batch_size=1, callbacks=[Watch()])
    finally:
        tracemalloc.stop()
    assert sizes[2000] - sizes[200] < 1800 * 8  # less than one pointer a step


def test_pandas_objects_are_their_values():
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [True, False]}, index=[9, 3])
    frame["d"] = frame["a"].astype("Int64")
    trainer = identity()
    assert trainer.predict(frame).tolist() == [[1, 0.5, 1, 1], [2, 1.5, 0, 2]]
    assert [row.tolist() for row in trainer.predict(pd.Series([[1], [2, 3]]))] == [[1], [2, 3]]
    trainer = classifier()
    assert trainer.evaluate(pd.DataFrame(X), pd.Series(Y)) == trainer.evaluate(X, Y)


def test_columns_in_another_order_are_refused():
    frame, trainer = pd.DataFrame(X, columns=["a", "b", "c"]), classifier()
    trainer.fit(frame, Y)
    with pytest.raises(ValueError, match=r"fitted on \['a', 'b', 'c'\]"):
        trainer.predict(frame[["b", "a", "c"]])


@pytest.mark.parametrize(
    ("x", "y", "error", "words"),
    [
        (X, Y[:5], ValueError, "x has 6 rows, but y has 5"),
        ([X, X], Y, ValueError, "Give several inputs as a tuple"),
        ({"a": X, "b": X[1:]}, Y, ValueError, r"x\['a'\] has 6 rows, but x\['b'\] has 5"),
        (X[:0], Y[:0], ValueError, "x is empty"),
        ([], [], ValueError, "x is empty"),
        ([], None, ValueError, "x is empty"),
        (pd.DataFrame({"a": []}), [], ValueError, "x is empty"),
        (pd.DataFrame({"a": [1], "city": ["Oslo"]}), [0], TypeError, "'city' of x is not numeric"),
        (pd.DataFrame({"a": [1, None]}), [0, 1], ValueError, "'a' .* missing value at index 1"),
        (X, np.array(list("abcdef")), TypeError, "y is not numeric"),
        (X, pd.Series(list("abcdef")), TypeError, r"y\[0\] is not numeric: 'a'"),
        ([X, X[:2, :2]], [0, 1], ValueError, r"x\[1\] has shape \(2, 2\)"),
        ([[[1], [2, 3]]], [0], ValueError, r"x\[0\] is not rectangular"),
        ([[1, 2], 3], [0, 1], ValueError, "mixes numbers and sequences"),
        ("data.csv", Y, TypeError, "x must be an array"),
        (iter(X), Y, TypeError, "with y, x must hold rows"),
        ([X], None, TypeError, r"must give batches \(x, y\)"),
        ([(X, Y), (X, Y[1:])], None, ValueError, "batch 2 of x: x has 6 rows"),
        ([([X, X[:2]], Y[:2], np.ones((2, 6)))], None, ValueError, "the mask must be"),
    ],
)  # fmt: skip
def test_bad_data_is_named(x, y, error, words):
    with pytest.raises(error, match=words):
        classifier().fit(x, y)


def test_windows_are_views_of_the_series():
    series = np.arange(12.0).reshape(6, 2)
    x, y = T.windows(series, 3, horizon=2)
    np.testing.assert_array_equal(x, [series[0:3], series[1:4]])
    np.testing.assert_array_equal(y, [series[3:5], series[4:6]])
    assert np.shares_memory(x, series) and np.shares_memory(y, series)
    assert [part.tolist() for part in T.windows([1, 2, 3], 2)] == [[[1, 2]], [[3]]]
    with pytest.raises(ValueError, match="has 6 steps.*at least 7"):
        T.windows(series, 6)
