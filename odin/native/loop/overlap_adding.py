"""Add shifted parts of an array up in one place, as the gradient of a sliding window does.

Each part would else be copied into zeros of its own. Threads of a GPU would race over the sums.
"""

from collections.abc import Sequence

from odin.graph import walk
from odin.graph.primitives.definition import Primitive, along_other_axes, resized
from odin.graph.primitives.elementwise import ADD
from odin.graph.primitives.movement import PAD, SLICE
from odin.graph.tensor import Tensor

# The sum of its inputs, each at the start and step in `windows` of an `axis` that is `size` long.
# It has a form `over_time` as its parts do, so that no node changes its phase.
OVERLAP_ADD = Primitive(
    "overlap_add",
    lambda rule, x, *rest, axis, size, windows: (resized(x.dims, axis, size), x.dtype),
    ties=along_other_axes,
    listed=False,
)


def overlap_added(results: Sequence[Tensor]) -> list[Tensor]:
    """A copy of a body, with `OVERLAP_ADD` for each sum of padded slices of one array."""
    terms: dict[Tensor, list[Tensor]] = {}

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        node = walk.remake(node, inputs)
        if node.op is PAD and inputs[0].op is SLICE:
            terms[node] = [node]
        elif node.op is ADD and all(x in terms for x in inputs):
            pads = terms[inputs[0]] + terms[inputs[1]]
            parts, axis = [x.inputs[0] for x in pads], pads[0].attrs["axis"]
            is_one_array = len({(x.inputs[0], x.dims) for x in parts}) == 1
            if is_one_array and all(x.attrs["axis"] == axis for x in pads):
                windows = tuple((x.attrs["start"], x.attrs["step"]) for x in pads)
                node = OVERLAP_ADD(*parts, axis=axis, size=node.dims[axis], windows=windows)
                terms[node] = pads
        return node

    return walk.transform(results, visit)
