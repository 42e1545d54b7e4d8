"""Lower the reading of a ring buffer."""

from odin.graph import sizes
from odin.graph.tensor import Tensor
from odin.native import ir
from odin.native.ir import Statement, variable
from odin.native.lower.nests import Elements, Storage, cast, indices, loops

NEXT, AT, SLOT = map(variable, ("next_slot", "at", "slot"))


def lower_recall(storage: Storage, node: Tensor) -> list[Statement]:
    """Copy each element from the ring or from the chunk. It needs no division."""
    (ring, new, positions), count, dims = node.inputs, node.attrs["count"], storage.dims(node)
    row, pick, *rest = index = indices(dims)
    slots = storage.dims(ring)[1] - 1

    def copy(source: Tensor, at: sizes.Dim) -> list[Statement]:
        move = Elements(storage)
        move.write(storage.places[node], index, move.value(source, (row, at, *rest)))
        return move.over(rest, dims[2:])

    head, lookup = Elements(storage, "next"), Elements(storage, "at")
    number = cast(head.value(ring, (row, slots, *[0] * len(rest))), "int32")
    position = ir.Position(AT, lookup.value(positions, (pick,)), count + storage.dims(new)[1])
    wraps = sizes.minimum(sizes.maximum(count - AT - NEXT, 0), 1)
    old = [ir.Let(SLOT, NEXT + AT - count + wraps * slots), *copy(ring, SLOT)]
    each = [
        *lookup.once(),
        position,
        ir.If(sizes.maximum(count - AT, 0), old, copy(new, AT - count)),
    ]
    body = [*head.once(), ir.Position(NEXT, number, slots), *loops([pick], dims[1:2], each)]
    return loops([row], dims[:1], body)
