"""The `threads` setting reaches NumPy's BLAS, and only while a function runs."""

import os

import numpy as np
from threadpoolctl import threadpool_limits

from odin import backend as K, config
from odin.backend import blas
from odin.graph.primitives import products


def test_products_use_at_most_the_configured_threads(monkeypatch):
    def threads():
        return {library["num_threads"] for library in blas._libraries().info()}

    seen, rows = [], products._rows
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(products, "_rows", lambda x: (seen.append(threads()), rows(x))[1])
    x = K.placeholder((2, 2))
    with threadpool_limits(2, "blas"), config.override(threads=1, fusion=False):
        np.testing.assert_array_equal(K.function([x], x @ x)(np.eye(2)), np.eye(2))
        assert seen == [{1}] and threads() == {2}
