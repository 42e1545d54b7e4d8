"""Lists of tensors, which a loop may append to."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from odin import backend as K
from odin.frontends.core.report import refuse_unless
from odin.graph.primitives.movement import reshape
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class TensorList:
    """A list that exists only during the import. It never changes.

    Attributes:
        stacks: its elements in order, in runs that lie along axis 0. A run's length may be free.
        head: in a step of a loop, a token for the earlier elements, which cannot be read there.
    """

    stacks: tuple[Tensor, ...] = ()
    head: object = None

    def appended(self, x: Tensor) -> "TensorList":
        """The list with the element `x` at its end."""
        return self.extended(K.expand_dims(x, 0))

    def extended(self, stack: Tensor) -> "TensorList":
        """The list with the entries of axis 0 of `stack` at its end."""
        return replace(self, stacks=(*self.stacks, stack))

    def runs(self) -> tuple[Tensor, ...]:
        """The `stacks` of a list that can be read."""
        refuse_unless(self.head is None, "a loop cannot read a list that it appends to")
        return self.stacks

    def length(self) -> Dim:
        """The number of elements."""
        return sum(stack.dims[0] for stack in self.runs())

    def stacked(self) -> Tensor:
        """The elements, which have one shape, along a new axis 0."""
        refuse_unless(self.runs(), "the list is empty, so its elements have no shape")
        stack: Tensor = K.concatenate(self.stacks)
        return stack

    def concatenated(self, axis: int) -> Tensor:
        """The elements, joined along one of their own axes, which is counted from zero."""
        refuse_unless(self.runs(), "the list is empty, so its elements have no shape")
        parts = []
        for stack in self.stacks:
            count, *dims = stack.dims
            dims[axis] = count * dims[axis]
            order = [*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)]
            parts.append(reshape(K.transpose(stack, order), tuple(dims)))
        joined: Tensor = K.concatenate(parts, axis)
        return joined


Value: TypeAlias = Tensor | TensorList
