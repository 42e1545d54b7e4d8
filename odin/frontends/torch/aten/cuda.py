"""Rules for the ops that PyTorch's layers turn into for CUDA tensors alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from odin import backend as K
from odin.frontends.torch.aten.creation import bernoulli
from odin.frontends.torch.aten.rules import Rule, affine
from odin.graph.tensor import Tensor


def _lstm_cell(a: Tensor, b: Tensor, c: Tensor, a_bias: Any = None, b_bias: Any = None) -> Any:
    i, f, g, o = K.split(affine(a, None, a_bias) + affine(b, None, b_bias), 4, -1)
    c = K.sigmoid(f) * c + K.sigmoid(i) * K.tanh(g)
    return K.sigmoid(o) * K.tanh(c), c


def _gru_cell(a: Tensor, b: Tensor, h: Tensor, a_bias: Any = None, b_bias: Any = None) -> Tensor:
    ar, az, an = K.split(affine(a, None, a_bias), 3, -1)
    br, bz, bn = K.split(affine(b, None, b_bias), 3, -1)
    new = K.tanh(an + K.sigmoid(ar + br) * bn)
    return new + K.sigmoid(az + bz) * (h - new)


def dropout(x: Tensor, p: float, train: bool | None) -> Tensor:
    """`x` with zeros at a share `p` of its places, and the same mean."""
    return x if train is False else x * bernoulli(x, 1 - p) * (0 if p == 1 else 1 / (1 - p))


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any, epsilon: float | None) -> Tensor:
    epsilon = float(np.finfo(x.dtype).eps) if epsilon is None else epsilon
    squares = K.mean(x * x, range(-len(shape), 0), keepdims=True)
    return affine(x * (1 / K.sqrt(squares + epsilon)), weight, None)


RULES: dict[str, Rule] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_fused_rms_norm": _rms_norm,
    "native_dropout": dropout,
}
