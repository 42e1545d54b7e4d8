"""The table of ATen ops, each in terms of `K`, with PyTorch's gradients at kinks and ties too.

A rule in `OPS` takes the op's arguments, and its result is cast to the dtype that PyTorch gave. It
also serves the op's in-place form. It may leave out results at the end that only a backward would
read. An op that raises for some values also has a rule in `FAILURES`, which may give a `Check`.
An op that takes or gives a complex tensor goes by its rule in `COMPLEX` instead.
"""

from odin.frontends.torch.aten import (
    complex_ops,
    creation,
    cuda,
    elementwise,
    fourier,
    layout,
    linalg,
    products,
    recurrent,
    reductions,
    spatial,
)

__all__ = ["COMPLEX", "ELEMENTWISE", "FAILURES", "OPS", "TAKE_DTYPE", "TAKE_TENSORS"]

COMPLEX = complex_ops.RULES | fourier.COMPLEX
ELEMENTWISE = elementwise.RULES
TAKE_DTYPE = creation.TAKE_DTYPE
# In these ops a tensor does just what a number does, in the gradient too.
_NAMES = """add sub rsub mul div pow remainder lerp addcmul addcdiv eq ne lt le gt ge leaky_relu
    threshold masked_fill fill scalar_tensor bernoulli_ normal_ uniform"""
TAKE_TENSORS = frozenset(_NAMES.split())
_KINDS = (elementwise, reductions, products, spatial, recurrent, linalg, layout, creation, cuda)
OPS = {name: rule for kind in _KINDS for name, rule in kind.RULES.items()} | fourier.RULES
FAILURES = elementwise.FAILURES | reductions.FAILURES | linalg.FAILURES | creation.FAILURES
