"""The built-in ops, with TensorFlow's meaning. Importing a module enters its ops in the table."""

from odin.frontends.tensorflow.ops import (  # noqa: F401
    blocks,
    control,
    convolution,
    cudnn,
    elementwise,
    fourier,
    indexing,
    linalg,
    loops,
    nn,
    random,
    reductions,
    shaping,
)

__all__: list[str] = []
