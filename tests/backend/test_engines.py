"""What each engine promises beyond the value of each primitive."""

import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from odin import backend as K, config, nnet as N, training as T
from odin.backend.engines import ENGINES, load_engine
from odin.backend.engines.base import Segment, Translator
from odin.graph.primitives import elementwise, movement, reductions

LIBRARIES = [name for name in ENGINES if name != "numpy"]
on_libraries = pytest.mark.parametrize("engine", LIBRARIES, indirect=True)


@pytest.fixture(autouse=True)
def _engine_loops():
    with config.override(fusion=False):
        yield


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def run(build, *arrays):
    """Run `build(*inputs)` as one segment, out of reach of ODIN's own simplifications."""
    inputs = tuple(K.placeholder(x.shape, x.dtype) for x in arrays)
    engine = load_engine(config.get("backend"))
    runner = engine.compile(Segment(inputs, tuple(build(*inputs))), "cpu")({})
    return [engine.fetch(x) for x in runner(*arrays)]


def decay():
    """A function from (time, batch) to each `h = tanh(h / 2 + x)`, and the last one."""
    x = K.placeholder((None, None))
    last, states = K.scan(lambda h, x: (K.tanh(h / 2 + x),) * 2, K.zeros(K.shape(x)[1:]), x)
    return K.function([x], [states, last])


def check_decay(function, x):
    h, states = np.zeros(x.shape[1], "float32"), np.empty_like(x)
    for t in range(len(x)):
        h = states[t] = np.tanh(h / 2 + x[t])
    for result, expected in zip(function(x), [states, h], strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize("engine", ["tensorflow", "theano"], indirect=True)
def test_one_trace_serves_every_length(engine, monkeypatch):
    traces = count_calls(monkeypatch, Translator, "outputs")
    function = decay()
    for length in range(101):
        check_decay(function, normal(length, 1 + length % 3))
    assert len(traces) == 1


@pytest.mark.parametrize("engine", ["jax"], indirect=True)
def test_jax_traces_once_for_each_shape(engine, monkeypatch):
    traces = count_calls(monkeypatch, Translator, "outputs")
    function = decay()
    for length in (3, 0, 3, 0):
        check_decay(function, normal(length, 2))
    assert len(traces) == 2


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
    from jax import monitoring

    seconds = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seconds.append(duration)

    monitoring.register_event_duration_secs_listener(listen)
    yield seconds
    monitoring.clear_event_listeners()


def test_jax_compiles_once_for_a_small_model_on_bucketed_sequences(compilations):
    x = [normal(n, 2) for n in range(3, 40)]
    y = np.arange(len(x)) % 2

    def losses(backend):
        K.set_seed(0)
        layers = [N.Conv(4, 3, pad="same"), N.GRU(4, return_sequences=False), N.Dense(2)]
        with config.override(backend=backend, fusion=True):
            trainer = T.Trainer(N.Sequence(layers), N.losses.cross_entropy, T.Adam())
            history = trainer.fit(x, y, 2, 4, validation=(x[::2], y[::2]))
        return [history["loss"], history["val_loss"]]

    np.testing.assert_allclose(losses("jax"), losses("numpy"), rtol=1e-5)
    assert len(compilations) == 1


@pytest.mark.parametrize("engine", ["jax"], indirect=True)
def test_jax_compiles_large_work_beside_a_kernel(engine, compilations):
    x = K.placeholder((None, None))
    _, states = K.scan(lambda h, x: (h + x,) * 2, K.zeros(K.shape(x)[1:]), x)
    with config.override(fusion=True):
        function = K.function([x], K.max(states * states, 0))
    assert "NumPy for small work" in function.explain()
    for width, count in [(3, 0), (5, 0), (1 << 20, 1), (1 << 20, 1), (7, 1)]:
        value = normal(2, width)
        np.testing.assert_array_equal(function(value), np.max(value.cumsum(0) ** 2, 0))
        assert len(compilations) == count


@on_libraries
def test_a_loop_is_the_librarys_own(engine, monkeypatch):
    module, *path, name = {
        "tensorflow": ["tensorflow", "while_loop"],
        "theano": ["pytensor.scan.op", "Scan", "perform"],
        "jax": ["jax.lax", "scan"],
    }[engine]
    owner = importlib.import_module(module)
    loops = count_calls(monkeypatch, getattr(owner, *path) if path else owner, name)
    steps = count_calls(monkeypatch, Translator, "step")
    check_decay(decay(), normal(20, 2))
    assert (len(loops), len(steps)) == (1, 1)


def training_step(dropout):
    """The input, loss and updates of a small recurrent model."""
    K.set_seed(3)
    W, U = (K.variable(N.init.glorot_uniform(shape)) for shape in [(3, 5), (5, 5)])

    @N.rnn_decorator(sequences="x", states="h")
    def step(x, h):
        return K.tanh(N.dropout(x, dropout) @ W + h @ U)

    x = K.placeholder((None, None, 3))
    with K.training():
        (h,) = step(x, h=K.zeros((5,)), repeat_states=True)
    loss = K.mean((h[:, -1] - 0.5) ** 2)
    return x, loss, T.Adam(0.03).updates(loss, [W, U])


def train(backends, dropout):
    """The loss at each step, where step i runs on `backends[i]`."""
    x, loss, updates = training_step(dropout)
    steps = {name: K.function([x], loss, updates, name) for name in dict.fromkeys(backends)}
    return [steps[name](normal(8, 6, 3)) for name in backends]


@pytest.mark.parametrize("name", LIBRARIES)
def test_training_with_dropout_is_the_same_on_every_engine(name):
    expected = train(["numpy"] * 20, 0.3)
    assert expected[-1] < expected[0] / 2
    assert abs(expected[0] - train(["numpy"], 0)[0]) > 1e-3
    np.testing.assert_allclose(train([name] * 20, 0.3), expected, rtol=1e-4)


def test_training_can_change_engine_at_any_step():
    backends = [name for a in ENGINES for b in ENGINES for name in (a, b)]
    np.testing.assert_allclose(train(backends, 0), train(["numpy"] * len(backends), 0), rtol=1e-4)


@on_libraries
def test_threads_share_a_function(engine):
    function = decay()
    inputs = [normal(30 + i % 2, 4) * i for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(lambda x: check_decay(function, x), inputs))) == 24


@on_libraries
def test_results_outlive_later_calls(engine):
    x = K.placeholder((None,))
    function = K.function([x], [K.pad(x, [(1, 1)]), K.broadcast_to(x, (2, K.shape(x)[0])) * 1.5])
    first = function([2.0])
    function([4.0])
    assert [result.tolist() for result in first] == [[0, 2, 0], [[3], [3]]]


@on_libraries
def test_inputs_are_neither_changed_nor_passed_off_as_results(engine):
    memory = np.ones(64, "float32")
    start = -memory.ctypes.data % 64 // 4  # libraries use aligned memory in place
    aligned = memory[start : start + 32].reshape(1, 32)

    def build(x):
        idle = [op(x, axes=(0,)) for op in (reductions.SUM, reductions.PROD, reductions.MAX)]
        idle += [movement.CONCAT(x, axis=0), elementwise.CAST(x, dtype=x.dtype)]
        return [*idle, movement.PAD(x, axis=0, start=0, step=1, size=1)]

    results = run(build, aligned)
    assert not any(np.shares_memory(x, memory) for x in results)
    assert (run(lambda x: [-x], aligned)[0] == -1).all()
    assert (memory == 1).all()


@on_libraries
def test_inputs_may_be_strided_and_read_only(engine):
    arrays = normal(4, 6)[::-1, ::2], normal(3, 4).T, np.broadcast_to(normal(3), (4, 3))
    (result,) = run(lambda a, b, c: [a + b + c], *arrays)
    np.testing.assert_array_equal(result, sum(arrays))


@on_libraries
def test_no_library_rewrites_the_arithmetic(engine):
    def build(x, xp):
        return [x / x, x * 0, x - x, xp.log(xp.exp(x)), x + 1e8 + -1e8, xp.sqrt(x) * xp.sqrt(x)]

    x = np.array([0, 1, -1, 1000, np.inf, np.nan], "float32")
    with np.errstate(all="ignore"):
        expected = build(x, np)
    np.testing.assert_allclose(run(lambda x: build(x, K), x), expected, rtol=1e-6)


@on_libraries
def test_selections_and_sums_keep_nan_and_the_sign_of_zero(engine):
    def build(x, xp):
        bounds = [xp.where(x <= bound, bound, x) for bound in (0.0, -0.0, np.nan)]
        return [*bounds, xp.sum(-x[:, :2], 1)]

    x = np.tile(np.array([1, -1, 0.0, -0.0, np.nan, np.inf, -np.inf], "float32"), (3, 5))
    given = K.placeholder(x.shape)
    for ours, expected in zip(K.function([given], build(given, K))(x), build(x, np), strict=True):
        np.testing.assert_array_equal(ours, expected)
        np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(expected[ours == 0]))


@pytest.mark.parametrize("starts", [(0, 1), (2, 0, 1), (0, 2), (1, 1), (0, 1, 4)])
def test_tensorflow_adds_the_gradients_of_strided_slices(starts):
    x, step = K.placeholder((None, None)), len(starts)
    whole = x[:, : K.shape(x)[1] // step * step]
    loss = sum(K.sum(whole[:, start::step] ** (i + 2)) for i, start in enumerate(starts))
    pooled = K.sum(K.pool(K.pad(x, [(0, 0), (step, 0)])[..., None], step) ** 2)
    gradients = [K.gradients(y, x) for y in (loss, pooled)]
    ours, plain = (K.function([x], gradients, backend=name) for name in ("tensorflow", "numpy"))
    for length in range(8):
        value = normal(2, length)
        np.testing.assert_allclose(ours(value), plain(value), rtol=1e-5)


@on_libraries
def test_large_reductions_see_nan(engine):
    x = normal(3, 5000)
    x[1, [700, 4000]] = np.nan
    results = run(lambda x: [reductions.MAX(x, axes=(1,)), reductions.ARGMAX(x, axis=1)], x)
    np.testing.assert_array_equal(np.squeeze(results), [x.max(1), x.argmax(1)])


@on_libraries
def test_an_integer_exponent_may_be_large(engine):
    a, b = np.array([0, -1, 2, 3]), np.array([64, 65, 64, 39])
    np.testing.assert_array_equal(run(lambda *xs: [elementwise.POWER(*xs)], a, b)[0], a**b)


@on_libraries
def test_high_ranks_broadcast(engine):
    a, b = normal(*[2, 1] * 5), normal(*[1, 2] * 5)
    x, y = K.placeholder(a.shape), K.placeholder(b.shape)
    result = K.function([x, y], K.flip(K.where(x < y, x * y, x), 8))(a, b)
    np.testing.assert_array_equal(result, np.flip(np.where(a < b, a * b, a), 8))


@pytest.fixture
def recursion_limit(engine):
    """Python's default, which importing PyTensor raises."""
    load_engine(engine)
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield 1000
    sys.setrecursionlimit(before)


@pytest.mark.parametrize(
    ("engine", "in_loop"),
    [("theano", False), *((name, True) for name in LIBRARIES)],
    indirect=["engine"],
)
def test_chains_may_be_deeper_than_the_recursion_limit(engine, in_loop, recursion_limit):
    def chain(x, xp):
        start = x
        for _ in range(recursion_limit):
            x = xp.sin(x)
        return x + start

    x, value = K.placeholder((2,), "float64"), np.array([0.5, 1])
    result = K.scan(lambda h, _: (chain(h, K), None), x, length=2)[0] if in_loop else chain(x, K)
    expected = chain(chain(value, np) if in_loop else value, np)
    np.testing.assert_allclose(K.function([x], result)(value), expected, rtol=1e-10)


@on_libraries
def test_float64_leaves_the_librarys_settings_alone(engine):
    def settings():
        library = importlib.import_module(ENGINES[engine])
        if engine == "tensorflow":
            return library.config.optimizer.get_experimental_options()
        if engine == "theano":
            return [getattr(library.config, key) for key in ("cxx", "floatX", "linker", "mode")]
        return dict(library.config.values)

    before = settings()
    (result,) = run(lambda x: [x + x], np.array([1 + 1e-12]))
    assert result.tolist() == [2 * (1 + 1e-12)]
    assert settings() == before


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_missing_engine_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, ENGINES[name], None)
    load_engine.cache_clear()
    with pytest.raises(ImportError, match=rf"odin-nn\[{name}\]"):
        K.function([], K.ones((2,)), backend=name)


def test_a_missing_gpu_is_not_replaced(engine):
    device = f"gpu:{len(load_engine(engine).gpus())}"
    with config.override(device=device), pytest.raises(config.ConfigError, match=device):
        K.function([], K.ones((2,)))


# A library's devices are fixed when it starts. Its second and third CPU stand in for two GPUs.
PLACEMENT = """
import jax, numpy as np, tensorflow as tf
from odin import backend as K, config
from odin.backend.engines import jax as jax_engine, tensorflow as tf_engine

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
for name, module, number, elsewhere in [
    ("jax", jax_engine, lambda x: x.device.id, jax.default_device(jax.devices("cpu")[1])),
    ("tensorflow", tf_engine, lambda x: int(x.backing_device[-1]), tf.device("/CPU:1")),
]:
    cpus = module._devices("cpu")
    module._devices = {"cpu": cpus[:1], "gpu": cpus[1:]}.get
    total, places = K.variable(np.zeros(2)), []
    for device in ["gpu:1", "cpu", "gpu", "gpu:1"]:
        with config.override(backend=name, device=device, fusion=False), elsewhere:
            new, _ = K.scan(lambda h, _: (h + 1, None), total, length=3)
            K.function([], [], [(total, new * 2)])()
        places.append(number(total.storage))
    print(name, module.ENGINE.gpus(), places, total.get_value()[0])
"""


def test_work_runs_on_the_device_that_was_asked_for():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}
    result = subprocess.run(
        [sys.executable, "-c", PLACEMENT],
        cwd=Path(__file__).parents[2],
        env=os.environ | flags,
        capture_output=True,
        text=True,
    )
    expected = [f"{name} ['gpu:0', 'gpu:1'] [2, 0, 1, 2] 90.0" for name in ("jax", "tensorflow")]
    assert result.stdout.splitlines() == expected, result.stderr


@pytest.mark.parametrize("engine", ["theano"], indirect=True)
def test_theano_never_infers_the_shapes_of_a_whole_graph(engine, monkeypatch):
    """That took seconds for each padding in this gradient, and grew with the depth."""
    from pytensor.graph.traversal import ancestors
    from pytensor.tensor import basic

    calls, infer = [], basic.infer_static_shape
    monkeypatch.setattr(basic, "infer_static_shape", lambda s: calls.append(s) or infer(s))
    halving = [N.Conv(4, 3, strides=2, pad="same") for _ in range(2)]
    model = N.Sequence([*halving, N.Bidirectional(N.GRU(4))])
    x, mask = K.placeholder((None, None, 2)), K.placeholder((None, None), "bool")
    gradients = K.gradients(K.sum(model(x, mask=mask) ** 2), model.parameters)
    with config.override(fusion=False):
        K.function([x, mask], gradients)
    sizes = [size for shape in calls for size in shape if hasattr(size, "owner")]
    assert sizes and all(node.ndim == 0 for node in ancestors(sizes))


def test_a_gather_by_constant_indices_that_are_transposed(engine):
    table, indices = np.arange(12.0).reshape(4, 3), np.random.default_rng(0).integers(0, 4, (5, 12))
    assert K.variable(table)[K.constant(indices).T].eval().tolist() == table[indices.T].tolist()


@on_libraries
def test_high_ranks_are_sliced_sorted_and_searched(engine):
    a = normal(*[2] * 9, 3)
    x = K.placeholder((None, *a.shape[1:]))

    def build(x, xp):
        return [x[..., 1:], xp.flip(x, 0), xp.argsort(x, 3), xp.argmax(x, 4)]

    for ours, expected in zip(K.function([x], build(x, K))(a), build(a, np), strict=True):
        np.testing.assert_array_equal(ours, expected)
