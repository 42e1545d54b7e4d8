"""The dtypes of PyTorch that a graph can hold."""

from collections.abc import Sequence
from typing import Any

import torch

from odin import backend as K
from odin.frontends.pairs import PARTS, Complex
from odin.graph.dtypes import DTYPES

DTYPE_NAMES = {getattr(torch, name): name for name in (*DTYPES, *PARTS)}


def dtype_name(x: torch.Tensor) -> str:
    """The dtype of `x` in a graph. Raises if a graph cannot hold `x`."""
    if x.dtype not in DTYPE_NAMES or not (x.is_cpu or x.is_cuda) or x.layout is not torch.strided:
        raise TypeError(
            f"the bridge takes dense CPU or CUDA tensors of {', '.join(DTYPE_NAMES.values())}, but "
            f"got one of {x.dtype} ({x.layout}) on {x.device}. Convert it with .to()."
        )
    return DTYPE_NAMES[x.dtype]


def placeholder(shape: Sequence[int | None], dtype: str, name: str | None = None) -> Any:
    """An input for a tensor of PyTorch: a placeholder, or for a complex dtype a pair of them."""
    real = K.placeholder(shape, PARTS.get(dtype, dtype), name)
    return Complex(real, K.placeholder(shape, real.dtype, name)) if dtype in PARTS else real
