"""Update rules, clipping, schedules and the user's own rule."""

import numpy as np
import pytest

from odin import backend as K, config, nnet as N, training as T

# Where 20 steps on `Problem` end with the same optimizer of PyTorch 2.13, in float64.
REFERENCES = {
    "sgd": (T.SGD, [0.991846665, -1.983017309, 0.417827509]),
    "momentum": (lambda: T.SGD(0.05, 0.9), [-0.52819566, -0.264945716, 1.439517319]),
    "nesterov": (lambda: T.SGD(0.05, 0.9, True), [0.622312173, -0.11838908, -0.232950917]),
    "rmsprop": (T.RMSProp, [0.871425419, -1.705562126, 0.089354283]),
    "centered": (
        lambda: T.RMSProp(momentum=0.5, centered=True, alpha=0.9),
        [0.871463755, -1.730833664, 0.093602491],
    ),
    "adagrad": (T.Adagrad, [0.962696783, -1.943009037, 0.432749417]),
    "adadelta": (T.Adadelta, [0.962428206, -1.95635884, 0.443410996]),
    "adam": (T.Adam, [0.989990974, -1.983318678, 0.481050003]),
    "adamw": (T.AdamW, [0.989793005, -1.982921516, 0.480952849]),
    "decayed": (
        lambda: T.AdamW(0.05, betas=(0.8, 0.9), weight_decay=0.3),
        [0.627577401, -1.127062493, -0.041649902],
    ),
    "clipped": (lambda: T.SGD(0.1, clip_norm=0.5), [0.902666304, -1.964047648, 0.083147287]),
    "cosine": (
        lambda: T.Adam(T.schedules.cosine(0.1, 20)),
        [0.900924084, -1.340132317, -0.14823756],
    ),
}


class Problem:
    def __init__(self):
        self.w = K.variable([1.0, -2.0], role=N.roles.WEIGHT)
        self.b = K.variable(0.5, role=N.roles.BIAS)
        self.t = K.placeholder(())
        self.loss = K.sum((self.w * self.b - K.sin(self.t)) ** 2) + K.cos(self.b)

    def train(self, optimizer, steps, parameters=None, backend=None):
        updates = optimizer.updates(self.loss, parameters)
        step = K.function([self.t], self.loss, updates=updates, backend=backend)
        for t in steps:
            step(float(t))
        return np.append(self.w.get_value(), self.b.get_value())


@pytest.mark.parametrize("name", REFERENCES)
def test_twenty_steps_end_where_pytorch_does(name):
    make, expected = REFERENCES[name]
    with config.override(floatx="float64", fusion=False):
        np.testing.assert_allclose(Problem().train(make(), range(20)), expected, atol=1e-8, rtol=0)


def test_the_state_is_shared_when_training_changes_engine(engine):
    make, expected = REFERENCES["cosine"]
    problem, optimizer = Problem(), make()
    problem.train(optimizer, range(9), backend="numpy")
    np.testing.assert_allclose(problem.train(optimizer, range(9, 20)), expected, atol=1e-5)
    assert optimizer.step.get_value() == 20


def test_a_parameter_that_joins_later_starts_with_a_full_adam_step():
    problem, optimizer = Problem(), T.Adam(0.01)
    assert problem.train(optimizer, range(5), [problem.w])[2] == 0.5
    assert abs(problem.train(optimizer, [5])[2] - 0.5) == pytest.approx(0.01, rel=1e-4)


def test_decay_can_be_limited_by_role():
    problem = Problem()
    problem.loss *= 0
    optimizer = T.AdamW(0.1, weight_decay=0.5, decay_roles=[N.roles.WEIGHT])
    np.testing.assert_allclose(problem.train(optimizer, [0]), [0.95, -1.9, 0.5], rtol=1e-6)


def test_clipping_survives_a_gradient_whose_square_overflows():
    w = K.variable([0.0, 0.0], role=N.roles.WEIGHT)
    loss = K.sum(w * np.array([3e30, 4e30], "float32"))
    K.function([], loss, updates=T.SGD(1, clip_norm=1).updates(loss))()
    np.testing.assert_allclose(w.get_value(), [-0.6, -0.8], rtol=1e-6)


def test_the_rate_can_be_changed_and_the_state_has_roles():
    problem, optimizer = Problem(), T.SGD(0.1, momentum=0.9)
    graph = N.ComputationGraph([new for _, new in optimizer.updates(problem.loss)])
    assert graph.find(roles=N.roles.ALGORITHM_HYPERPARAMETER) == [optimizer.lr]
    assert len(graph.find(roles=N.roles.ALGORITHM_BUFFER, name="velocity")) == 2
    optimizer.lr.set_value(0)
    assert problem.train(optimizer, range(3)).tolist() == [1, -2, 0.5]


def test_the_rate_may_be_the_users_own_variable():
    problem, rate = Problem(), K.variable(1.0)
    optimizer = T.SGD(rate)
    rate.set_value(1e-3)
    np.testing.assert_allclose(problem.train(optimizer, range(20)), REFERENCES["sgd"][1], atol=1e-5)


def test_updates_include_batch_norm():
    layer, x = N.BatchNorm(), K.placeholder((None, 1))
    with K.training():
        loss = K.mean(layer(x) ** 2)
    assert set(layer.variables) <= {variable for variable, _ in T.SGD(0.1).updates(loss)}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (T.schedules.cosine(1, 2, final=0.2), [1, 0.6, 0.2, 0.2, 0.2]),
        (T.schedules.step_decay(1, 2, factor=0.5), [1, 1, 0.5, 0.5, 0.25]),
        (T.schedules.warmup(0.6, 3), [0.2, 0.4, 0.6, 0.6, 0.6]),
        (T.schedules.warmup(T.schedules.cosine(1, 2), 2), [0.5, 1, 1, 0.5, 0]),
        (lambda step: 1 / (1 + step), [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]),
    ],
)
def test_schedules_on_numbers_and_in_an_optimizer(schedule, rates):
    np.testing.assert_allclose([schedule(step) for step in range(5)], rates, atol=1e-6)
    w = K.variable(0.0, role=N.roles.WEIGHT)
    step = K.function([], w, updates=T.SGD(schedule).updates(-w))
    np.testing.assert_allclose(np.diff([step() for _ in range(6)]), rates, atol=1e-6)


def test_a_universal_rule_is_called_once_and_keeps_its_state():
    calls = []

    def momentum(parameters, gradients):
        calls.append(parameters)
        updates = {}
        for p, g in zip(parameters, gradients, strict=True):
            velocity = K.variable(np.zeros(p.shape))
            updates[velocity] = 0.9 * velocity + g
            updates[p] = p - 0.05 * updates[velocity]
        return updates

    problem, optimizer = Problem(), T.universal(momentum)
    problem.train(optimizer, range(7))
    result = problem.train(optimizer, range(7, 20), [problem.b, problem.w])
    np.testing.assert_allclose(result, REFERENCES["momentum"][1], atol=1e-5)
    assert calls == [[problem.w, problem.b]]


def test_a_universal_rule_can_name_its_parameters():
    problem = Problem()
    optimizer = T.universal(lambda ps, gs: [(p, p + 1) for p in ps], [problem.b])
    assert problem.train(optimizer, [0]).tolist() == [1, -2, 1.5]


@pytest.mark.parametrize(
    ("act", "error", "words"),
    [
        (lambda: T.Adam(-1), ValueError, "lr must be a number, 0 or more; got -1"),
        (lambda: T.Adam("0.1"), TypeError, "lr must be a number"),
        (lambda: T.Adam(betas=(0.9, 1)), ValueError, "betas.*below 1"),
        (lambda: T.SGD(0.1, clip_norm=0), ValueError, "clip_norm.*above 0"),
        (lambda: T.SGD(0.1, nesterov=True), ValueError, "needs a momentum"),
        (lambda: T.schedules.cosine(1, 0), ValueError, "steps must be an integer, 1 or more"),
        (lambda: T.SGD().updates(K.variable(1.0) * 2), ValueError, "no parameter to train"),
        (lambda: T.SGD().updates(Problem().loss, [K.ones(())]), TypeError, "only float variables"),
        (lambda: T.SGD(lambda s: min(s, 1)).updates(Problem().loss), TypeError, "with K ops"),
        (lambda: T.universal(lambda parameters: []), ValueError, "two arguments"),
        (lambda: T.universal(lambda p, g: None).updates(Problem().loss), TypeError, "pairs"),
    ],
)
def test_bad_arguments(act, error, words):
    with pytest.raises(error, match=words):
        act()
