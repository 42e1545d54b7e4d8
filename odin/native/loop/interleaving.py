"""Write the gradients of strided slices side by side, in place of adding arrays of zeros."""

from collections.abc import Sequence

from odin.graph import walk
from odin.graph.primitives.definition import Primitive, along_other_axes, resized
from odin.graph.primitives.elementwise import ADD
from odin.graph.primitives.movement import PAD
from odin.graph.tensor import Tensor

# Along `axis`, an element of each input in turn.
INTERLEAVE = Primitive(
    "interleave",
    lambda rule, x, *rest, axis: (resized(x.dims, axis, x.dims[axis] * (1 + len(rest))), x.dtype),
    ties=along_other_axes,
    over_time=None,
    listed=False,
)


def interleaved(results: Sequence[Tensor]) -> list[Tensor]:
    """A copy of a body, with `INTERLEAVE` for each sum of paddings that fill each other's gaps."""
    terms: dict[Tensor, list[Tensor]] = {}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        node = walk.remake(node, inputs)
        if node.op is PAD:
            terms[node] = [node]
        elif node.op is ADD and all(x in terms for x in inputs):
            pads = terms[inputs[0]] + terms[inputs[1]]
            axis, count = pads[0].attrs["axis"], len(pads)
            if count < pads[0].attrs["step"]:  # there are gaps left to fill
                terms[node] = pads
            windows = {(x.attrs["axis"], x.attrs["start"], x.attrs["step"]): x for x in pads}
            if windows.keys() == {(axis, start, count) for start in range(count)}:
                parts = [windows[axis, start, count].inputs[0] for start in range(count)]
                if all(x.dims[axis] * count == node.dims[axis] for x in parts):
                    return INTERLEAVE(*parts, axis=axis)
        return node

    return walk.transform(results, visit)
