"""Rules for products."""

from typing import Any

from odin import backend as K
from odin.frontends.torch.aten.rules import require, scaled, table
from odin.graph.dtypes import FLOATS
from odin.graph.tensor import Tensor


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if a.dtype not in FLOATS:
        beta, alpha = int(beta), int(alpha)
    product = scaled(a @ b, alpha)
    return product if beta == 0 else scaled(x, beta) + product


def _trilinear(a: Tensor, w: Tensor, b: Tensor, *axes: Any) -> Tensor:
    require(axes[:4] == ((1, 3), (0,), (1, 2), (2, 3)), "other uses than nn.Bilinear")
    return K.sum(K.einsum("bi,oij->boj", a, w) * b[:, None], -1)


RULES = table(
    {
        "mm bmm mv dot vdot": K.matmul,
        "addmm baddbmm addmv": _add_product,
        "_trilinear": _trilinear,
    },
    "trace",
)
