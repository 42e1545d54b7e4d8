"""Cells, wrappers and the layers that run them, against plain NumPy loops."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from odin import backend as K, config, nnet as N
from odin.utils import nest

rng = np.random.default_rng(0)
X = rng.normal(size=(3, 5, 4))
IDS = rng.integers(0, 6, (3, 5))
MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool)
MEMORY, MEMORY_MASK = rng.normal(size=(3, 6, 2)), np.arange(6) < np.array([[6], [2], [3]])


class Accumulator(N.Cell):
    def call(self, x, h):
        return h + x, h + x


def test_the_table_of_cells(mode):
    def gru(units):
        return N.GRUCell(units, W_init=0.5)

    def once(cell, x):
        return cell(x, nest.map_leaves(lambda h: h + 0.1, cell.initial_state(1)))

    two, three = K.placeholder((1, 2)), K.placeholder((1, 3))
    cases = [
        (once(gru(2), two)[0], 0.175991),
        (once(gru(2), three)[0], 0.156736),
        *zip(once(N.MultiRNNCell([gru(2), gru(2)]), two)[1], [0.175991, 0.13248], strict=True),
        (once(N.OutputProjectionWrapper(gru(3), 2, W_init=0.5), three)[0], 0.231907),
        (once(N.EmbeddingWrapper(gru(2), 3, 2, W_init=0.5), [1])[0], 0.17139),
        *zip(once(N.ResidualWrapper(gru(3)), three), [1.154605, 0.154605], strict=True),
    ]
    results = K.function([two, three], [y for y, _ in cases])(np.ones((1, 2)), np.ones((1, 3)))
    for result, (_, expected) in zip(results, cases, strict=True):
        assert_allclose(result, expected, atol=1e-5)


def test_outputs_are_zero_where_masked_and_dropout_is_drawn_per_step_or_per_call(mode):
    x = K.placeholder((None, None, 1))
    summed = N.RNN(Accumulator(1))(x, mask=[[1, 0, 1]])
    assert_array_equal(summed.eval({x: [[[1], [2], [3]]]}).ravel(), [1, 0, 4])
    with K.training():
        cells = [N.DropoutWrapper(Accumulator(1), 0.5, per_sequence=p) for p in (False, True)]
        f = K.function([x], [N.RNN(cell)(x) for cell in cells])
    (fresh, held), (_, next_call) = f(np.ones((64, 4, 1))), f(np.ones((64, 4, 1)))
    assert set(fresh[:, -1].flat) == {0, 2, 4, 6, 8}
    assert set(held[:, -1].flat) == {0, 8}
    assert (held != next_call).any()


def standardized(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def lstm_step(cell, w, x, h, c):
    z, b = np.split(x @ w["W"] + h @ w["U"], 4), np.split(w["b"], 4)
    if cell.layer_norm:
        z = [standardized(block) * w[f"gain.{key}"] for block, key in zip(z, "ifgo", strict=True)]
    i, f, g, o = np.add(z, b)
    c = expit(f + w.get("peep.f", 0) * c) * c + expit(i + w.get("peep.i", 0) * c) * np.tanh(g)
    c = c if cell.cell_clip is None else np.clip(c, -cell.cell_clip, cell.cell_clip)
    shown = standardized(c) * w["gain.c"] + w["b_cell"] if cell.layer_norm else c
    h = expit(o + w.get("peep.o", 0) * c) * np.tanh(shown)
    h = h @ w["P"] if cell.projection else h
    return h, (h, c)


def gru_step(cell, w, x, h):
    (xr, xu, xc), (Ur, Uu, Uc) = np.split(x @ w["W"] + w["b"], 3), np.split(w["U"], 3, 1)
    r, u = expit(xr + h @ Ur), expit(xu + h @ Uu)
    candidate = np.tanh(xc + (r * (h @ Uc + w["b_hidden"]) if cell.reset_after else (r * h) @ Uc))
    return (u * h + (1 - u) * candidate,) * 2


def reference(cell, x, state):
    """One step on one row."""
    w = {path: v.get_value() for path, v in cell.named_variables().items()}
    match cell:
        case N.RNNCell():
            return (np.tanh(x @ w["W"] + state @ w["U"] + w["b"]),) * 2
        case N.GRUCell():
            return gru_step(cell, w, x, state)
        case N.LSTMCell():
            return lstm_step(cell, w, x, *state)
        case N.MultiRNNCell():
            first, second = state if cell.state_is_tuple else (np.split(state[:6], 2), state[6:])
            x, first = reference(cell.cells[0], x, first)
            x, second = reference(cell.cells[1], x, second)
            return x, (first, second) if cell.state_is_tuple else np.hstack([*first, second])
        case N.AttentionWrapper():
            h, inner = reference(cell.cell, np.hstack([x, state.output]), state.cell)
            memory = state.memory[state.memory_mask]
            keys = memory @ w["keys.W"] + w["keys.b"]
            weights = softmax(np.tanh(keys + h @ w["query.W"]) @ w["v"])
            y = np.tanh(np.hstack([h, weights @ memory]) @ w["combine.W"] + w["combine.b"])
            return y, state._replace(cell=inner, output=y, weights=np.pad(weights, (0, 6))[:6])
        case N.EmbeddingWrapper():
            return reference(cell.cell, w["embedding.W"][x], state)
    y, state = reference(cell.cell, x, state)
    if isinstance(cell, N.OutputProjectionWrapper):
        y = y @ w["projection.W"] + w["projection.b"]
    return y + x if isinstance(cell, N.ResidualWrapper) else y, state


CELLS = {
    "rnn": lambda: N.RNNCell(3),
    "gru": lambda: N.GRUCell(3, learn_state=True),
    "gru reset after": lambda: N.GRUCell(3, reset_after=True),
    "lstm": lambda: N.LSTMCell(3),
    "lstm options": lambda: N.LSTMCell(3, peepholes=True, cell_clip=0.4, projection=2),
    "lstm layer norm": lambda: N.LSTMCell(3, layer_norm=True, learn_state=True),
    "stack": lambda: N.MultiRNNCell([N.LSTMCell(3), N.GRUCell(2)]),
    "joined stack": lambda: N.MultiRNNCell([N.LSTMCell(3), N.GRUCell(2)], state_is_tuple=False),
    "residual": lambda: N.ResidualWrapper(N.RNNCell(4)),
    "dropout": lambda: N.DropoutWrapper(N.RNNCell(3), 0.1, 0.2, 0.3),
    "embedding": lambda: N.EmbeddingWrapper(N.RNNCell(3), 6, 2),
    "projection": lambda: N.OutputProjectionWrapper(N.RNNCell(3), 2),
    "device": lambda: N.DeviceWrapper(N.RNNCell(3), "cpu"),
    "attention": lambda: N.AttentionWrapper(N.RNNCell(3), 2),
}


def run_on_placeholders(cell, masked=True):
    """The graph's inputs, their values (with bad padding), the initial state and the results."""
    ids = isinstance(cell, N.EmbeddingWrapper)
    x = K.placeholder((None, None), "int64") if ids else K.placeholder((None, None, 4))
    padded = np.where(MASK, IDS, -1) if ids else np.where(MASK[..., None], X, np.nan)
    mask, memory = K.placeholder((None, None), "bool"), K.placeholder((None, None, 2))
    feed = {x: padded if masked else IDS if ids else X, mask: MASK}
    feed[memory] = np.where(MEMORY_MASK[..., None], MEMORY, np.nan)
    extra = (memory, MEMORY_MASK) if isinstance(cell, N.AttentionWrapper) else ()
    start = cell.initial_state(K.shape(x)[0], *extra)
    y, final = N.RNN(cell).run(x, mask if masked else None, start)
    return feed, start, y, final


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_matches_a_numpy_loop_and_finite_differences(name):
    config.update(floatx="float64", fusion=False)  # the next test ties the kernels to this
    cell = CELLS[name]()
    feed, start, y, final = run_on_placeholders(cell)
    weights = [rng.normal(0, 0.7, v.shape) for v in cell.variables]
    cell.set_weights(weights)
    loss = K.sum(K.sin(y))
    f = K.function(list(feed), [loss, K.gradients(loss, cell.variables), start, y, final])
    _, gradients, starts, outputs, finals = f(*feed.values())
    assert outputs.shape == (3, 5, cell.output_size)
    assert not outputs[~MASK].any()
    for row, inputs in enumerate(next(iter(feed.values()))):
        state = nest.unflatten(starts, [part[row] for part in nest.flatten(starts)])
        for t in np.flatnonzero(MASK[row]):
            output, state = reference(cell, inputs[t], state)
            assert_allclose(outputs[row, t], output, atol=1e-12)
        for part, expected in zip(nest.flatten(finals), nest.flatten(state), strict=True):
            assert_allclose(part[row], expected, atol=1e-12)
    for variable, value, gradient in zip(cell.variables, weights, gradients, strict=True):
        direction, ends = rng.normal(size=value.shape), []
        for step in (-1e-6, 1e-6, 0):
            variable.set_value(value + step * direction)
            ends.append(f(*feed.values())[0])
        assert np.sum(gradient * direction) == pytest.approx((ends[1] - ends[0]) / 2e-6, abs=1e-6)


@pytest.mark.parametrize("masked", [False, True], ids=["full", "masked"])
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_trains_in_native_kernels_that_agree_with_the_engine(name, masked):
    cell = CELLS[name]()
    with K.training():
        feed, _, y, _ = run_on_placeholders(cell, masked)
    outputs = [y, *K.gradients(K.sum(K.sin(y)), cell.parameters)]
    native = K.function(list(feed), outputs)
    with config.override(fusion=False):
        plain = K.function(list(feed), outputs)
    assert native.explain().count("native kernel") >= 2  # forward and backward
    assert "engine loop" not in native.explain()
    results = []
    for f in (native, plain):
        K.set_seed(0)
        results.append(f(*feed.values()))
    for result, expected in zip(*results, strict=True):
        assert_allclose(result, expected, atol=2e-5, equal_nan=False)


def test_biases_and_roles():
    lstm = N.LSTMCell(2, forget_bias=3.0, layer_norm=True, learn_state=True, b_init=0.5)
    graph = N.ComputationGraph(N.RNN(lstm)(X))
    assert_array_equal(lstm.b.get_value(), [0.5, 0.5, 3.5, 3.5, 0.5, 0.5, 0.5, 0.5])
    assert graph.find(N.roles.WEIGHT) == [lstm.W, lstm.U]
    assert [v.name for v in graph.find(N.roles.INITIAL_STATE)] == ["initial_h", "initial_c"]
    assert set(graph.parameters) == set(lstm.parameters)


def test_state_dropout_spares_the_memory_of_an_lstm():
    cell = N.MultiRNNCell([N.LSTMCell(50)])
    with K.training():
        y, ((h, c),) = K.eval(N.DropoutWrapper(cell, state=0.5)(X[:, 0], cell.initial_state(3)))
    assert y.all() and c.all()
    assert set((h / y).flat) == {0, 2}


def test_a_residual_function_may_change_the_size():
    joined = N.ResidualWrapper(Accumulator(4), lambda x, y: K.concatenate([x, y], -1))
    stack = N.MultiRNNCell([joined, N.OutputProjectionWrapper(Accumulator(8), 1, 1.0)])
    expected = (X + X.cumsum(1)).cumsum(1).sum(-1, keepdims=True)
    assert_allclose(N.RNN(stack)(X).eval(), expected, atol=1e-5)


def test_a_device_wrapper_places_its_function():
    cell = N.DeviceWrapper(N.LSTMCell(2), "GPU:7")
    results = cell(X[:, 0], cell.initial_state(3))
    assert [y.device for y in nest.flatten(results)] == ["gpu:7"] * 3
    with pytest.raises((ValueError, RuntimeError), match="(?i)gpu"):
        N.RNN(cell)(X).eval()
    two = N.MultiRNNCell([cell, N.DeviceWrapper(N.GRUCell(2), "cpu")])
    with pytest.raises(ValueError, match="cpu.*gpu:7|gpu:7.*cpu"):
        N.RNN(two)(X).eval()


@pytest.mark.parametrize(
    ("backwards", "outputs", "last"), [(False, [11, 0, 3, 7, 0], 7), (True, [1, 0, 17, 14, 0], 1)]
)
def test_reset_returns_to_the_initial_state_and_not_to_the_carried_one(backwards, outputs, last):
    x = np.arange(1.0, 6.0).reshape(1, 5, 1)
    options = {"mask": [[1, 0, 1, 1, 0]], "reset": [[0, 0, 1, 0, 0]], "state": [[10.0]]}
    y, final = K.eval(N.RNN(Accumulator(1), backwards).run(x, **options))
    assert (y.ravel().tolist(), final) == (outputs, last)
    assert N.RNN(Accumulator(1), backwards, return_sequences=False)(x, **options).eval() == last


def test_the_last_output_may_have_any_shape():
    rnn = N.RNN(Accumulator(), return_sequences=False)
    x, state = X.reshape(3, 5, 2, 2), np.zeros((3, 2, 2))
    assert_allclose(rnn(x=x, state=state).eval(), x.sum(1), atol=1e-6)
    assert_allclose(rnn(x, MASK, state).eval(), np.einsum("bt,btij->bij", MASK, x), atol=1e-6)


def test_bidirectional_adds_a_fresh_backward_copy():
    rnn = N.LSTM(2, peepholes=True)
    ahead = rnn(X, mask=MASK)
    both = N.Bidirectional(rnn)
    y = both(X, mask=MASK)
    assert len(both.parameters) == 2 * len(rnn.parameters)
    assert (both.backward.cell.W.get_value() != rnn.cell.W.get_value()).all()
    behind = N.RNN(both.backward.cell)(X[:, ::-1], mask=MASK[:, ::-1])[:, ::-1]
    assert_allclose(*K.eval([y, K.concatenate([ahead, behind], -1)]), atol=1e-6)


def test_cells_that_compare_equal_are_still_separate():
    @dataclasses.dataclass
    class Scaled(N.Cell):
        units: int

        def build(self, shape):
            self.scale = self.parameter("scale", (), 2.0)

        def call(self, x, h):
            return x * self.scale, h

    model = N.Bidirectional(N.RNN(N.MultiRNNCell([Scaled(4), Scaled(4)])))
    twin = N.Layer.from_config(model.get_config(), {"Scaled": Scaled})
    assert_allclose(twin(X).eval(), np.dstack([4 * X, 4 * X]), rtol=1e-6)
    assert len(twin.parameters) == 4


def stack(**options):
    return N.MultiRNNCell([N.GRUCell(2), N.GRUCell(2)], **options)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: N.MultiRNNCell([N.GRUCell(2)] * 2), ValueError, "same cell twice"),
        (lambda: N.MultiRNNCell([]), ValueError, "at least one"),
        (lambda: stack()(X[0], K.zeros((5, 4))), ValueError, "a tuple of 2 states"),
        (lambda: stack(state_is_tuple=False)(X[0], (X[0], X[0])), ValueError, "is one tensor"),
        (lambda: stack(state_is_tuple=False)(X[0], K.zeros((5, 3))), ValueError, "4 columns"),
        (lambda: N.LSTMCell(2)(X[0], K.zeros((5, 2))), ValueError, r"pair \(h, c\)"),
        (lambda: N.RNN(N.ResidualWrapper(N.GRUCell(2)))(X), ValueError, "residual_fn"),
        (lambda: N.RNN(N.AttentionWrapper(N.GRUCell(2), 2))(X), ValueError, "without a memory"),
        (lambda: N.DeviceWrapper(N.GRUCell(2), "tpu"), ValueError, "cpu, gpu"),
        (lambda: N.RNN(N.Dense(2)), TypeError, "takes a cell"),
        (lambda: N.Bidirectional(N.GRUCell(2)), TypeError, "takes an RNN"),
        (lambda: N.GRU(2)(X[0]), ValueError, r"\(batch, time, features\)"),
    ],
)
def test_mistakes_are_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_backward_copy_keeps_settings_assigned_after_construction():
    rnn = N.RNN(Accumulator())
    rnn.cell.units, rnn.return_sequences = 4, False
    assert_allclose(N.Bidirectional(rnn)(X).eval(), np.tile(X.sum(1), 2), atol=1e-5)


def test_a_matrix_initialiser_serves_vectors_of_weights_too():
    lstm = N.LSTMCell(2, peepholes=True, W_init=N.init.orthogonal)
    cell = N.AttentionWrapper(lstm, 3, W_init=N.init.orthogonal)
    cell(X[:, 0], cell.initial_state(3, MEMORY))
    assert_allclose([np.linalg.norm(v.get_value()) for v in (lstm.peep["i"], cell.v)], 1, rtol=1e-6)


@pytest.mark.parametrize("rnn", [N.LSTM(2), N.Bidirectional(N.GRU(2))], ids=repr)
def test_run_labels_its_input_and_outputs_as_a_call_does(rnn):
    outputs, final = rnn.run(X)
    graph = N.ComputationGraph([outputs, final])
    assert graph.outputs == [outputs, *nest.flatten(final)]
    assert graph.find(N.roles.OUTPUT, layer=rnn) == [outputs]
    assert [x.shape for x in graph.find(N.roles.INPUT)] == [X.shape]
