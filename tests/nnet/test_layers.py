"""The built-in layers, and masks through them."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

from odin import backend as K, config, nnet as N
from odin.nnet import roles as R

rng = np.random.default_rng(0)
X = rng.normal(size=(2, 5, 3)).astype("float32")
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]], bool)


def test_convolution_and_same_pooling_cases(mode):
    x = K.placeholder((None, None, 1))
    conv = N.Conv(1, 3, W_init=np.reshape([1, 0, -1], (3, 1, 1)))
    f = K.function([x], [conv(x), N.Pool(3, "avg", strides=1, pad="same")(x)])
    convolved, pooled = f([[[1], [2], [3]]])
    assert convolved == -2
    assert_allclose(pooled.ravel(), [1.5, 2, 2.5])


def test_conv_in_two_dimensions():
    image = rng.normal(size=(1, 5, 6, 2))
    conv = N.Conv(1, (2, 3), strides=(1, 2), activation="tanh", b_init=0.5)
    y = conv(image).eval()
    expected = signal.correlate(image[0], conv.W.get_value()[..., 0], "valid")[:, ::2]
    assert_allclose(y[0], np.tanh(expected + 0.5), atol=1e-6)
    assert N.get_roles(conv.W) == [R.FILTER]


def test_simple_layers():
    table = np.arange(6).reshape(3, 2)
    standard = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 1e-5)
    for y, expected in [
        (N.Embedding(3, 2, W_init=table)([[2, 0]]), table[[[2, 0]]]),
        (N.Dense(1, W_init=1.0, b_init=None)(X), X.sum(-1, keepdims=True)),
        (N.LayerNorm()(X), standard),
        (N.ParametricRectifier([0, 1, 2])(X), np.where(X > 0, X, X * [0, 1, 2])),
        (N.Flatten()(X), X.reshape(2, 15)),
        (N.Reshape((-1, 5))(X), X.reshape(2, 3, 5)),
        (N.Merge(axis=1)([X, -X]), np.hstack([X, -X])),
        (N.Merge("mean")([X, X, 4 * X]), 2 * X),
        (N.Merge("max", [K.negative, K.relu])(X), abs(X)),
        (N.Merge("product", [K.negative, K.abs])([X, X]), -X * abs(X)),
    ]:
        assert_allclose(y.eval(), expected, atol=1e-5, strict=False)


def test_batch_norm_trains_on_valid_positions_and_infers_from_the_population():
    norm = N.BatchNorm(momentum=0.75)
    x, mask = K.placeholder((None, None, 3)), K.placeholder((None, None), "bool")
    with K.training():
        graph = N.ComputationGraph(norm(x, mask=mask))
    train = K.function([x, mask], graph.outputs[0], updates=graph.updates)
    real = X[MASK]
    assert_allclose(
        train(X, MASK)[MASK], (real - real.mean(0)) / np.sqrt(real.var(0) + 1e-5), atol=1e-5
    )
    assert not train(X, np.zeros_like(MASK)).any()  # which changes no statistic
    mean, variance = 0.25 * real.mean(0), 0.75 + 0.25 * real.var(0, ddof=1)
    assert_allclose(norm(X).eval(), (X - mean) / np.sqrt(variance + 1e-5), atol=1e-5)
    assert N.ComputationGraph(norm(x)).updates == []
    assert graph.find(R.WEIGHT) == []
    assert graph.parameters == [norm.gamma, norm.beta]
    assert graph.find(R.BATCH_NORM_POPULATION_STATISTICS) == [norm.mean, norm.stdev]
    found = graph.find(R.BATCH_NORM_GRAPH_VARIABLE, layer=norm)
    estimate = R.BATCH_NORM_MINIBATCH_ESTIMATE
    assert [t.roles[0] for t in found] == [estimate] * 2 + [
        R.BATCH_NORM_OFFSET,
        R.BATCH_NORM_DIVISOR,
    ]


def test_batch_norm_cannot_train_inside_a_step():
    norm = N.BatchNorm()
    with K.training(), pytest.raises(TypeError, match="cannot leave a loop. Use LayerNorm"):
        K.scan(lambda h, x: (norm(h + x), None), X[0], X)


def windowed_layers():
    for pad, size, stride in itertools.product(["valid", "same", "causal"], [2, 3], [1, 2, 3]):
        yield N.Conv(2, size, stride, pad, dilation=size - 1, b_init=1.0)
        yield N.ConvTranspose(2, size, stride, pad, dilation=size - 1, b_init=1.0)
        yield N.Pool(size + 1, "max", stride, pad)
        yield N.Pool(size, "avg", stride, pad)


@pytest.mark.parametrize("width", [(), (5,)], ids=["1-D", "2-D"])
def test_each_padded_row_gets_what_it_would_get_alone(width):
    spans = [(0, 11), (0, 5), (0, 6), (0, 7), (1, 9), (2, 11), (5, 10)]
    mask = np.array([[a <= t < b for t in range(11)] for a, b in spans])
    data = rng.normal(size=(*mask.shape, *width, 2)) - 3
    data[~mask] = np.nan
    x, flags = K.placeholder((None, None, *width, 2)), K.placeholder((None, None))
    with config.override(fusion=False):
        for layer in windowed_layers():
            y, weights = K.eval(
                [layer(x, mask=flags), layer.output_mask(flags)], {x: data, flags: mask}
            )
            alone, valid = K.function([x], layer(x)), layer.output_mask(mask.astype(float))
            assert not y[~valid].any()
            assert_array_equal(layer.output_mask(mask), valid)
            assert_array_equal(weights, valid)
            for row, (a, b) in enumerate(spans):
                assert_allclose(y[row][valid[row]], alone(data[row : row + 1, a:b])[0], atol=1e-5)


def test_padding_changes_no_output_gradient_or_statistic(engine):
    model = N.Sequence(
        [
            N.Dense(3),
            lambda x: K.log(x * x),  # infinite on padding
            N.Conv(4, 3, strides=2, pad="same"),
            N.BatchNorm(),
            N.Pool(2, strides=1),
            N.Bidirectional(N.GRU(2)),
            N.Dense(1),
        ]
    )
    x, mask = K.placeholder((None, None, 3)), K.placeholder((None, None), "bool")
    with K.training():
        y = model(x, mask=mask)
    valid = model.output_mask(mask)
    loss = N.losses.squared_error(y, K.ones_like(y), valid)
    statistics = [new for _, new in N.ComputationGraph(loss).updates]
    f = K.function([x, mask], [y, valid, *K.gradients(loss, [x, *model.parameters]), *statistics])
    results = []
    for time, filler in [(8, 0.0), (11, np.nan)]:
        flags = np.arange(time) < np.array([[8], [5], [0]])
        data = np.full((3, time, 3), filler)
        data[flags] = np.random.default_rng(1).normal(size=(13, 3))
        outputs, kept, by_x, *rest = f(data, flags)
        assert kept.sum(1).tolist() == [3, 2, 0]
        assert not by_x[~flags].any()
        results.append([outputs[kept], by_x[flags], *rest])
    for short, long in zip(*results, strict=True):
        assert_allclose(long, short, rtol=1e-4, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    ("part", "kept"),
    [
        (N.Flatten(), False),
        (N.Reshape((-1,)), False),
        (N.Reshape((-1, 3, 1)), True),
        (N.GRU(2, return_sequences=False), False),
        (lambda x: x[:, 0], False),
        (lambda x, mask: K.sum(x, 1) / K.sum(mask, 1, keepdims=True), False),
        (N.Merge("sum", [N.Dense(2), N.Conv(2, 3, pad="same")]), True),
        (N.Merge("concat", [lambda x: K.sum(x, 1), lambda x: K.max(abs(x), 1)]), False),
        # As many features as steps, so the shapes alone do not say which axis is left.
        (N.Sequence([N.Dense(5), lambda x: x[:, 0]]), False),
        (lambda x, mask: K.sum(x, 1) @ np.ones((3, 5)), False),
        (N.Sequence([N.Dense(5), lambda x: x[..., 0], lambda x: x[..., None]]), True),
        (N.Sequence([lambda x: K.sum(x, -1) * np.arange(5), lambda x: x[..., None]]), True),
    ],
)
def test_a_sequence_passes_the_mask_on_while_there_is_a_time_axis(part, kept):
    model = N.Sequence([part, N.BatchNorm(), N.Dense(2)])
    y = model(np.where(MASK[..., None], X, np.nan), mask=MASK)
    assert np.isfinite(y.eval()).all()
    assert_array_equal(model.output_mask(MASK), MASK if kept else None)


def test_a_part_with_an_output_mask_is_believed():
    model = N.Sequence([N.Sequence([N.Conv(1, 2, strides=2), lambda x: x[..., 0]]), K.tanh])
    model(X, mask=MASK)
    assert model.output_mask(MASK).tolist() == [[True, True], [True, False]]


def test_no_shared_axes_may_be_spelt_none():
    with K.training():
        assert set(N.Dropout(0.5, shared_axes=None)(np.ones(64)).eval()) == {0, 2}


def test_bounds_that_are_variables_belong_to_a_rectifier_before_its_first_call():
    lower, upper = K.variable(0.1), K.variable(0.4)
    assert N.RandomizedRectifier(lower, upper).parameters == [lower, upper]


def test_a_mask_that_no_longer_fits_raises():
    for part in (lambda x: x[:, 1:], N.Reshape((3, 5))):
        with pytest.raises(ValueError, match="mask"):
            N.Sequence([part, N.Dense(2)])(X, mask=MASK)
