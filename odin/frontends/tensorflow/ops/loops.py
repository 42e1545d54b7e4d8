"""The rules of loops, branches and assertions, and of the tensor lists that loops read and write.

A rule here may give one result more than its op: a flag that must be true, or the call fails.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from odin import backend as K
from odin.frontends.core.branches import branch
from odin.frontends.core.folding import known_by_step
from odin.frontends.core.lists import TensorList
from odin.frontends.core.loops import StepResult, loop
from odin.frontends.core.report import refuse_unless
from odin.frontends.tensorflow.graph import Graph, origins
from odin.frontends.tensorflow.ops.indexing import gather_rule
from odin.frontends.tensorflow.ops.operands import if_equal, sizes_in
from odin.frontends.tensorflow.registry import rule, table
from odin.graph import sizes
from odin.graph.ops.coerce import as_tensor
from odin.graph.ops.tiling import extend
from odin.graph.primitives.leaves import size_tensor
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor


class Body(Protocol):
    """A graph that a node runs. A call gives its outputs, and the flags that it asserts."""

    graph: Graph

    def __call__(self, *inputs: Any) -> tuple[list[Any], list[Tensor]]: ...


@dataclass(frozen=True, eq=False)
class _List:
    """A list of `size` items, which is written in order. Those not yet written are zeros.

    Attributes:
        written: what was written. In a step, that is only what this step wrote.
        count: the number of writes so far, those of earlier steps too.
        grows: a write past its end makes it longer.
        overwrites: it has one item, which each write replaces. Keras keeps the last output so.
        identity: the same for all that are made by writing to one list.
    """

    size: Dim
    written: TensorList = field(default_factory=TensorList)
    count: Dim = 0
    grows: bool = False
    overwrites: bool = False
    identity: object = field(default_factory=object)

    def length(self) -> Dim:
        return sizes.maximum(self.size, self.written.length()) if self.grows else self.size

    def stacked(self) -> Tensor:
        items = self.written.stacked()
        if self.overwrites:
            return items[-1][None]
        return extend(items, 0, 0, self.length() - self.count, (0, 0))


@rule("TensorListSetItem")
def set_item(
    tensors: _List, index: Tensor, item: Tensor, *, resize_if_index_out_of_bounds: bool
) -> _List:
    position = known_by_step(index)
    position = None if position is None else position.item()
    overwrites = tensors.size == 1 and position == 0 and tensors.count != 0
    is_next = position == tensors.count and not tensors.overwrites
    refuse_unless(is_next or overwrites, "a list must be written in order, one item in each step")
    return replace(
        tensors,
        written=tensors.written.appended(item),
        count=tensors.count + 1,
        grows=not overwrites and (tensors.grows or resize_if_index_out_of_bounds),
        overwrites=overwrites,
    )


@rule("TensorListStack")
def stack(tensors: _List, shape: Tensor, *, num_elements: int) -> Any:
    count = tensors.length() if num_elements == -1 else num_elements
    return if_equal(tensors.stacked(), tensors.length(), count, "the list has {} items, not {}")


def _items(tensors: _List, indices: Tensor, shape: Tensor) -> Tensor:
    items: Tensor = gather_rule(tensors.stacked(), indices, np.array(0))
    return items


def _is_true(x: Tensor) -> Tensor:
    """TensorFlow takes an array for true if it is not empty."""
    return size_tensor(sizes.product(x.dims)) > 0 if x.ndim else K.cast(x, "bool")


def _unchecked(body: Body, inputs: Sequence[Any]) -> list[Any]:
    outputs, asserted = body(*inputs)
    refuse_unless(not asserted, "its steps make assertions")
    return outputs


@rule("While", "StatelessWhile")
def while_loop(*initial: Any, cond: Body, body: Body) -> list[Any]:
    copied = origins(body.graph.nodes)
    pairs = enumerate(zip(body.graph.inputs, body.graph.outputs, strict=True))
    changing = [i for i, (old, new) in pairs if copied.get(new, new) != old]
    latest = list(initial)  # what the step gave when it was last translated

    def with_carried(base: Sequence[Any], carried: Sequence[Any], steps: Dim | None) -> list[Any]:
        """All values, after so many `steps` or after the loop. Each list is like that in `base`."""
        values = list(initial)
        for i, x in zip(changing, carried, strict=True):
            if isinstance(x, TensorList):
                count = x.length() if steps is None else base[i].count + steps
                x = replace(base[i], written=x, count=count)
            values[i] = x
        return values

    def carried_in(values: Sequence[Any]) -> list[Any]:
        return [x.written if isinstance(x, _List) else x for x in (values[i] for i in changing)]

    def step(t: Tensor, carried: list[Any]) -> StepResult:
        olds = with_carried(initial, carried, np.asarray(known_by_step(t)).item())
        latest[:] = _unchecked(body, olds)
        for old, new in ((olds[i], latest[i]) for i in changing if isinstance(olds[i], _List)):
            is_appended = new.identity is old.identity and new.count == old.count + 1
            refuse_unless(is_appended, "each step must write one item to a list that it changes")
        return StepResult(carried_in(latest), [], _is_true(*_unchecked(cond, latest)))

    running = _is_true(*_unchecked(cond, initial))
    last, _ = loop(step, carried_in(initial), running, None, "while")
    return with_carried(latest, last, None)


def _side(body: Body, inputs: Sequence[Any], true: Tensor) -> Callable[[], list[Any]]:
    def results() -> list[Any]:
        outputs, asserted = body(*inputs)
        return [*outputs, functools.reduce(K.logical_and, asserted) if asserted else true]

    return results


@rule("If", "StatelessIf")
def either(condition: Tensor, *inputs: Any, then_branch: Body, else_branch: Body) -> list[Any]:
    true = as_tensor(True)
    sides = (_side(body, inputs, true) for body in (then_branch, else_branch))
    return branch(_is_true(condition), *sides)


@rule("Case", "StatelessCase")
def case(index: Tensor, *inputs: Any, branches: list[Body]) -> list[Any]:
    true = as_tensor(True)
    rest = _side(branches[-1], inputs, true)
    for number, body in reversed(list(enumerate(branches[:-1]))):
        rest = functools.partial(branch, K.equal(index, number), _side(body, inputs, true), rest)
    return rest()


table(
    rule,
    {
        "Assert": lambda condition, *data, summarize: [K.reshape(condition, ())],
        "CheckNumerics": lambda x, message: [x, K.all(K.isfinite(x))],
        "TensorListReserve": lambda shape, size: _List(sizes_in(size)),
        "TensorListFromTensor": lambda x, shape: _List(x.dims[0], TensorList((x,)), x.dims[0]),
        "TensorListLength": lambda tensors: size_tensor(tensors.length()),
        "TensorListGetItem TensorListGather": _items,
    },
)
