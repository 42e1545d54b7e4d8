"""Lower a product of a row's own matrices, with a tile of its result in registers."""

import functools

from odin.graph.long_sums import SHORT_SUM
from odin.graph.primitives.products import letter_sizes, product_of
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Apply, Statement, variable
from odin.native.lower.nests import Elements, Storage, along, indices, loops

_TILE_ROWS, _LEAST_SIDE = 8, 4


def is_tiled(node: Tensor) -> bool:
    """Whether `node` is `...mk,...kn->...mn`, with sides that are fixed and fill a tile."""
    (left, right, result), size = product_of(node), letter_sizes(node)
    inner = left[-1]
    if len(result) < 3 or left != result[:-1] + inner or right != result[:-2] + inner + result[-1]:
        return False
    m, k, n = (size[c] for c in (left[-2], inner, right[-1]))
    is_wide = all(isinstance(side, int) and side >= _LEAST_SIDE for side in (m, n))
    return is_wide and k in range(_LEAST_SIDE, SHORT_SUM + 1)


def tiled(storage: Storage, node: Tensor) -> list[Statement]:
    """For each few rows of the result and each vector of its columns, a loop over the terms."""
    a, b = node.inputs
    *leading, height, width = storage.dims(node)
    terms = storage.dims(a)[-1]
    batch, (top, k, j), dtype = indices(leading), map(variable, ("top", "k", "j")), node.dtype
    assert isinstance(height, int)

    def tile(rows: int, used: Dim) -> list[Statement]:
        work, sums = Elements(storage), [ir.Value(f"sum{r}", dtype) for r in range(rows)]
        right = work.value(b, (*batch, k, j))
        steps = [
            Apply("fma", [work.value(a, (*batch, top + r, k)), right, total], dtype)
            for r, total in enumerate(sums)
        ]
        uniform, varying = work.for_lanes(j, used)
        places = (storage.places[node].at((*batch, top + r, j)) for r in range(rows))
        return [
            *(ir.Define(total, ir.Number(0, dtype)) for total in sums),
            ir.For("axis", k, 0, terms, 1, [*uniform, *varying, *map(ir.Assign, sums, steps)]),
            *(
                ir.Store(x._replace(stride=1), used, total)
                for x, total in zip(places, sums, strict=True)
            ),
        ]

    whole, body = height // _TILE_ROWS * _TILE_ROWS, list[Statement]()
    for start, stop, rows in (0, whole, _TILE_ROWS), (whole, height, height - whole):
        if stop > start:
            columns = along(j, 0, width, functools.partial(tile, rows))
            body.append(ir.For("axis", top, start, stop, rows, columns))
    return loops(batch, leading, body)
