"""A value that a gradient computes again must still equal the maximum that was taken of it."""

import numpy as np

from odin import backend as K
from tests.helpers import normal


def test_the_gradient_of_a_maximum_finds_its_element(mode):
    def step(h, x):
        product = K.tanh(h) * x
        scores = product + w
        return h * 0.5 + K.max(scores, axis=1, keepdims=True), product

    w, xs = K.variable(normal(5), "float64"), K.constant(normal(6, 40, 5), "float64")
    start = h = K.constant(normal(40, 5), "float64")
    final, products = K.scan(step, start, xs)
    loss = K.sum(final)
    for x in xs:
        h, _ = step(h, x)
    looped, _ = K.eval([K.gradients(loss, w), products])
    np.testing.assert_allclose(looped, K.gradients(K.sum(h), w).eval(), rtol=1e-12)


def test_kernels_round_each_product_as_numpy_does():
    a, b, c = (normal(1000, dtype="float32", seed=seed) for seed in range(3))
    np.testing.assert_array_equal(K.fuse(lambda a, b, c: a * b + c)(a, b, c), a * b + c)
