"""Small models and data that the tests of training share, with the scripts that they start."""

import numpy as np

from odin import backend as K, nnet as N, training as T


class Scale(N.Layer):
    """`w * x`, from w = 1."""

    def build(self, shape):
        self.w = self.parameter("w", (), 1.0, N.roles.WEIGHT)

    def call(self, x):
        return self.w * x


def mean_output(output, target):
    """With `Scale`, the gradient is the mean of the input."""
    return K.mean(output)


def table(rows=40):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3)).astype("float32")
    return x, (x.sum(axis=1) > 0).astype(int)


def sequences(lengths):
    """Sequences of two features, and for each step whether the running sum is positive."""
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(length, 2)).astype("float32") for length in lengths]
    return x, [(row[:, 0].cumsum() > 0).astype(int) for row in x]


def classifier(units=4, **options):
    """A trainer with every kind of state: Adam, a schedule, dropout and batch norm."""
    model = N.Sequence([N.Dense(units, "tanh"), N.BatchNorm(), N.Dropout(0.3), N.Dense(2)])
    optimizer = options.pop("optimizer", None) or T.Adam(T.schedules.cosine(0.05, 30))
    return T.Trainer(model, N.losses.cross_entropy, optimizer, [N.losses.accuracy], **options)


def tagger(optimizer=None):
    model = N.Sequence([N.RNN(N.RNNCell(3)), N.Dense(2)])
    return T.Trainer(model, N.losses.cross_entropy, optimizer or T.Adam(0.05), [N.losses.accuracy])


def weights(trainer):
    return np.concatenate([value.ravel() for value in trainer.model.get_weights()])


class At(T.Callback):
    """Calls `act(run)` after the given step."""

    def __init__(self, step, act=T.Run.stop):
        self.step, self.act = step, act

    def on_step_end(self, run, logs):
        if run.step == self.step:
            self.act(run)


class OnDisk:
    """Like an h5py dataset, but stricter: it can only be sliced. It notes its largest read."""

    def __init__(self, array):
        self._array, self.shape, self.most_read = array, array.shape, 0

    def __getitem__(self, index):
        assert all(isinstance(i, slice) for i in (index if isinstance(index, tuple) else [index]))
        self.most_read = max(self.most_read, self._array[index].size)
        return self._array[index].copy()
