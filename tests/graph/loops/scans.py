"""Random steps for `K.scan`, on values of any rank, in which any axis might pass for the batch."""

import math

import numpy as np

from odin import backend as K, config

SIZES = [3, 1, 2, 5, 17]
NAMES = ["dot", "dot", "left", "gram", "meet", "meet", "sum", "max", "swap", "flat", "expand"]
NAMES += ["join", "slice", "first", "take", "scale", "cumsum", "own", "pad"]


def any_scan(rng):
    """The arguments of `check`, drawn from a `random.Random`."""

    def shape():
        return tuple(rng.choices(SIZES, k=rng.randint(0, 3)))

    def op():
        return rng.choice(NAMES), *rng.choices(range(6), k=3), rng.choice(SIZES)

    carries = [shape() for _ in range(rng.randint(0, 2))]
    ops = [op() for _ in range(rng.randint(1, 6))]
    return shape(), carries, ops, rng.random() < 1 / 2, rng.randint(0, 255)


def apply(name, a, b, axis, size, weight):
    if a.ndim == 0 or a.ndim > 3 or math.prod(a.shape) > 1000:
        return K.mean(a) * weight(size)
    axis, before = axis % a.ndim, (slice(None),) * (axis % a.ndim)
    rules = {
        "dot": lambda: a @ weight(a.shape[-1], size),
        "left": lambda: weight(size, a.shape[-min(2, a.ndim)]) @ a,
        "gram": lambda: K.tanh(a[..., None, :] @ K.sin(a)[..., None]),
        "own": lambda: (a[..., None, :] @ weight(*a.shape, size))[..., 0, :],
        "meet": lambda: a * K.tanh(fit(b, a.shape)),
        "sum": lambda: K.mean(a, axis=axis, keepdims=size == 1),
        "max": lambda: K.max(a + weight(*a.shape), axis=axis),
        "swap": lambda: K.transpose(a, np.roll(range(a.ndim), axis + 1).tolist()),
        "flat": lambda: K.reshape(a, (*a.shape[: axis - 1], -1) if axis else (-1, a.shape[-1])),
        "expand": lambda: K.expand_dims(a, axis) * weight(size, *[1] * (a.ndim - axis)),
        "join": lambda: K.concatenate([a, fit(b, a.shape)], axis),
        "slice": lambda: a[(*before, slice(None, None, -2))],
        "first": lambda: a[(*before, 0)],
        "take": lambda: K.take(a, np.arange(size) % a.shape[axis], axis),
        "scale": lambda: a * weight(*a.shape[axis:]),
        "cumsum": lambda: K.tanh(K.cumsum(a, axis)),
        "pad": lambda: K.pad(a, [(int(i == axis), 0) for i in range(a.ndim)]),
    }
    return rules[name]()


def fit(x, shape):
    """`x` in `shape`, keeping each trailing axis that has the right size already."""
    while x.ndim > len(shape):
        x = K.mean(x, axis=0)
    for axis in range(-x.ndim, 0):
        x = x if x.shape[axis] == shape[axis] else K.mean(x, axis=axis, keepdims=True)
    return K.broadcast_to(x, shape)


def check(element, carries, ops, reverse, seed):
    """Compare a scan, as a kernel and as a Python loop, with the same step unrolled."""
    rng, weights = np.random.default_rng(seed), {}

    def variable(key, *shape):
        if key not in weights:
            weights[key] = K.variable(rng.normal(0, 0.5, shape), "float64")
        return weights[key]

    def step(states, x):
        values = [*states, x]
        for key, (name, i, j, axis, size) in enumerate(ops):
            a, b = values[-1 - i % len(values)], values[j % len(values)]
            values.append(apply(name, a, b, axis, size, lambda *s, key=key: variable(key, *s)))
        new = [K.tanh(fit(values[-1 - i], h.shape) + h / 2) for i, h in enumerate(states)]
        return new, values[-1 - seed % 2]

    xs = variable("xs", 3, *element)
    states = initial = [variable(("state", i), *shape) for i, shape in enumerate(carries)]
    ys = [None] * 3
    for t in range(3)[:: -1 if reverse else 1]:
        states, ys[t] = step(states, xs[t])

    def evaluate(final, stacked, fusion):
        used = final if seed % 4 > 1 and final else [*final, stacked]
        wrt = [w for i, w in enumerate(weights.values()) if (seed >> (2 + i)) % 2 or seed < 64]
        outputs = used + K.gradients(sum(K.mean(K.sin(y)) for y in used), wrt)
        with config.override(fusion=fusion, threads=2):
            function = K.function([], outputs)
        assert not fusion or "engine loop" not in function.explain()
        return function()

    expected = evaluate(states, K.stack(ys), False)
    for fusion in (True, False):
        results = evaluate(*K.scan(step, initial, xs, reverse=reverse), fusion)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-10, atol=1e-12)
