"""Give tensors their operators."""

from odin.graph.ops import arithmetic, arranging, indexing, logic, products
from odin.graph.tensor import OPERATORS

for _module, _names in (
    (arithmetic, "add subtract multiply divide floor_divide mod power negative abs"),
    (logic, "bitwise_and bitwise_or bitwise_xor invert less less_equal"),
    (products, "matmul"),
    (indexing, "getitem"),
    (arranging, "transpose swapaxes"),
):
    OPERATORS.update({name: getattr(_module, name) for name in _names.split()})
