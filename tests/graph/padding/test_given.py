"""A mask from the user, and code that takes none: the row's own result, or an error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from odin import backend as K, config, nnet as N, training as T
from odin.graph import walk
from odin.graph.primitives.elementwise import CHECK
from tests.deploy.c import building
from tests.deploy.test_onnx import converted
from tests.graph.padding.models import PARTS
from tests.helpers import normal

X = normal(2, 4, 2, dtype="float32")
MASKS = {
    "full": [[1, 1, 1, 1], [1, 1, 1, 1]],
    "end": [[1, 1, 1, 1], [1, 1, 0, 0]],
    "front": [[1, 1, 1, 1], [0, 0, 1, 1]],
    "gaps": [[1, 1, 1, 1], [1, 0, 0, 1]],
}
REMEDY = "GlobalPool.*`mask`|`mask`.*GlobalPool"


@pytest.fixture(autouse=True)
def _without_kernels():
    with config.override(fusion=False):
        yield


def through_shape(x):
    batch, time, width = x.shape
    return K.reshape(K.tanh(K.reshape(x, (batch * time, width))), (batch, time, width))


# Each part, and the masks under which it is right. A full one always is.
WORKS = {
    "dense": "end front gaps",
    "merged": "end front gaps",
    "time-major": "end front gaps",
    "stacked rows": "end front gaps",
    "sum": "end front gaps",
    "max abs": "end front gaps",
    "cumsum back": "end front gaps",
    "linear attention": "end front gaps",
    "same": "end front",
    "delay": "end front",
    "first": "end gaps",
    "last": "front gaps",
    "position": "end",
    "causal attention": "end",
    "forward": "end",
    "final back": "",
    "scan": "end",
    "mean": "",
    "max": "",
    "flip": "",
    "length": "",
    "forgotten": "",
}


@pytest.mark.parametrize("time", [None, 4])
@pytest.mark.parametrize("name", WORKS)
def test_each_call_is_judged_by_its_own_mask(name, time):
    model = N.Sequence([PARTS[name]()])
    x, mask = K.placeholder((None, time, 2)), K.placeholder((None, time))
    y = model(x, mask=mask)
    function = K.function([x, mask], y)
    has_check = any(node.op is CHECK for node in walk.toposort([y]))
    assert has_check == (WORKS[name] != "end front gaps")
    for layout, flags in MASKS.items():
        if layout not in f"full {WORKS[name]}":
            with pytest.raises(ValueError, match=f"part 0 of.*({REMEDY})"):
                function(X, flags)
            continue
        found, steps = function(X, flags)[1], np.array(flags[1], bool)
        alone = model(X[None, 1, steps]).eval()[0]
        assert_allclose(found[steps] if y.ndim == 3 else found, alone, atol=1e-6)


def test_the_last_step_of_arrays():
    def last(h):
        return h[:, -1]

    model, x = N.Sequence([last]), [[[5.0], [7.0], [9.0]]]
    with pytest.raises(ValueError, match=f"last, takes no mask.*({REMEDY})"):
        model(x, mask=[[1, 1, 0]])
    for mask in ([[1, 1, 1]], [[0, 1, 1]]):
        assert model(x, mask=mask).eval().tolist() == [[9]]
    with pytest.raises(ValueError, match="part 1 of <Merge"):
        N.Merge("sum", [N.GlobalPool(), last])(x, mask=[[1, 1, 0]])
    with pytest.raises(ValueError, match="takes no mask"):
        T.Trainer(model, N.losses.squared_error, T.SGD()).predict({"x": x, "mask": [[1, 1, 0]]})


@pytest.mark.parametrize(
    "part",
    [
        N.Flatten(),
        N.Reshape((-1,)),
        N.Reshape((8,)),
        lambda h: K.reshape(h, (-1, 8)),
        lambda h: K.reshape(through_shape(h) * 0 + h, (2, h.shape[1] * 2)),
    ],
)
def test_flattened_padding_is_zero(part):
    expected = (X * np.array(MASKS["end"])[..., None]).reshape(2, 8)
    assert_allclose(N.Sequence([part])(X, mask=MASKS["end"]).eval(), expected)


@pytest.mark.parametrize(
    "part",
    [
        lambda h: K.sum(h, 1) / h.shape[1],
        lambda h: h / h.shape[1],
        lambda h: K.mean(K.reshape(h, (2, 8)), 1),
        lambda h: K.mean(h, 1, keepdims=True),
        lambda h: K.reshape(h + 1, (2, -1)),
        lambda h: h - K.mean(h, 0),
        lambda h: h[:, 2],
    ],
)
def test_a_fixed_length_hides_nothing(part):
    model = N.Sequence([part, K.tanh])
    assert_allclose(model(X, mask=MASKS["full"]).eval(), model(X).eval())
    with pytest.raises(ValueError, match=REMEDY):
        model(X, mask=MASKS["end"])


def test_a_function_may_close_over_the_mask():
    flags = np.array(MASKS["end"], bool)
    for mask in (flags, K.constant(flags)):
        model = N.Sequence([lambda h, m=mask: N.GlobalPool("max")(h, mask=m)])
        assert_allclose(model(X, mask=mask).eval(), [X[0].max(0), X[1, :2].max(0)])


def test_a_later_part_gets_the_mask_as_it_was_given():
    model = N.Sequence([K.tanh, lambda h, mask: K.sum(h, (1, 2)) * 0 + mask.sum(1)])
    assert model(X, mask=np.array(MASKS["end"])).eval().tolist() == [4, 2]


def test_a_layer_keeps_the_tensors_of_the_call_that_counts():
    class Keeps(N.Layer):
        def call(self, x):
            self.seen = x + 1
            return self.seen[:, -1]

    x, mask, layer = K.constant(X), K.placeholder((2, 4)), Keeps()
    y = N.Sequence([layer])(x, mask=mask)
    assert layer.seen in walk.toposort([y])


class Pairs(N.Layer):
    """It takes no mask, but says which of its results are valid."""

    def __init__(self, valid):
        self.valid = valid

    def call(self, x):
        return x[:, 1:] * x[:, :-1]

    def output_mask(self, mask):
        return K.cast(mask, "bool")[:, self.valid]


def test_an_output_mask_must_leave_out_what_padding_reaches():
    y = N.Sequence([Pairs(slice(1, None))])(X, mask=MASKS["end"]).eval()
    assert_allclose(y[1, 0], X[1, 0] * X[1, 1])
    with pytest.raises(ValueError, match="<Pairs 'pairs'>, takes no mask"):
        N.Sequence([Pairs(slice(-1))])(X, mask=MASKS["end"])


def test_a_step_that_mixes_rows():
    step = N.rnn_decorator(lambda x, h: h + K.mean(x, 0), sequences="x", states="h")
    with pytest.raises(ValueError, match=f"step '<lambda>' mixes the rows.*({REMEDY})"):
        step(np.array([[4.0], [8.0]]), K.zeros((2,)), mask=[[1], [0]])[0].eval()
    mask = K.placeholder((None, None))
    (h,) = step(np.array([[4.0, 2], [8.0, 2]]), K.zeros((2,)), mask=mask)
    function = K.function([mask], h)
    assert function([[1, 1], [1, 1]]).tolist() == [[6, 8]] * 2
    assert function([[1, 0], [1, 0]]).tolist() == [[6, 6]] * 2
    with pytest.raises(ValueError, match="mixes the rows"):
        function([[1, 1], [1, 0]])


def test_a_cell_that_mixes_rows():
    class Centred(N.Cell):
        def initial_state(self, batch):
            return K.zeros((batch, 2))

        def call(self, x, h):
            return (x + h - K.max(h, 0),) * 2

    with pytest.raises(ValueError, match="step 'centred' mixes the rows"):
        N.RNN(Centred(), name="centred")(X, mask=MASKS["end"]).eval()


def test_a_step_that_all_rows_skip_leaves_the_gradient_finite():
    w = K.variable(2.0)
    step = N.rnn_decorator(lambda x, h: h + w * K.mean(K.log(x), 0), sequences="x", states="h")
    (h,) = step(np.array([[np.e, 0]] * 2), K.zeros((2,)), mask=[[1, 0]] * 2).final
    assert_allclose(K.gradients(K.sum(h), w).eval(), 2, 1e-6)


STACKED = {
    "joined": lambda x, h, W: K.split(K.concatenate([x, h], 0) @ W, 2, 0),
    "merged": lambda x, h, W: K.reshape(K.reshape(K.stack([x, h]), (-1, 2)) @ W, (2, -1, 2)),
}


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize("name", STACKED)
def test_a_step_that_only_stacks_rows(name, batch, mode):
    W, b = K.variable(abs(normal(2, 2))), K.variable([1.0, 2.0])

    @N.rnn_decorator(sequences="x", states="h")
    def step(x, h):
        parts = STACKED[name](K.log(x) ** 2, h, W)
        return K.tanh(b / parts[0] + parts[1])

    def results(data, rows, masked=False):
        x = K.placeholder((rows, None, 2))
        mask = x[..., 0] > 0 if masked else None
        (h,) = step(x, K.zeros((2,)), mask=mask, repeat_states=True).final
        return K.function([x], [h, *K.gradients(K.sum(h), [W, b])])(data)

    flags = np.array(MASKS["gaps"], bool)
    data = np.where(flags[..., None], abs(X) + 2, 0)
    finals, *gradients = zip(*(results(data[None, i, flags[i]], 1) for i in (0, 1)), strict=True)
    expected = [np.concatenate(finals), *map(sum, gradients)]
    for found, wanted in zip(results(data, batch, masked=True), expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-4, equal_nan=False)


def test_the_check_is_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, mask = K.placeholder((None, None, 2)), K.placeholder((None, None), "bool")
    inputs, outputs = {"x": x, "mask": mask}, {"y": N.Sequence([lambda h: h[:, -1]])(x, mask=mask)}
    good, bad = ({"x": X, "mask": np.array(MASKS[name], bool)} for name in ("front", "end"))
    model, onnx = building.exported(inputs, outputs), converted(inputs, outputs)
    (status, found), (failure, _) = building.runs(model, [good, bad])
    assert status == 0 != failure
    for results in (model(**good), onnx(**good), found):
        assert_allclose(results["y"], X[:, -1])
    with pytest.raises(ValueError, match=REMEDY):
        model(**bad)
    with pytest.raises(Exception, match="takes no mask"):
        onnx(**bad)


def test_zeros_cannot_win_a_maximum_after_a_rectifier():
    x, mask = K.placeholder((None, None, 1)), [[1, 1, 0]]
    feed = {x: [[[-5.0], [-7.0], [9.0]]]}
    assert N.Sequence([K.relu, lambda h: K.max(h, 1)])(x, mask=mask).eval(feed).item() == 0
    with pytest.raises(ValueError, match="GlobalPool"):
        N.Sequence([K.tanh, lambda h: K.max(h, 1)])(x, mask=mask).eval(feed)
