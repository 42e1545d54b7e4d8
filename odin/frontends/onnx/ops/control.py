"""`If`, `Loop` and `Scan`. A rule gets each graph as a function from its inputs to its outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from odin import backend as K
from odin.frontends.core.branches import branch
from odin.frontends.core.folding import known
from odin.frontends.core.lists import Value
from odin.frontends.core.loops import StepResult, loop
from odin.frontends.core.report import refuse_unless
from odin.frontends.onnx.ops.table import expect, rule
from odin.graph.ops.coerce import as_axis, size_of
from odin.graph.ops.gathering import place
from odin.graph.primitives.elementwise import MINIMUM
from odin.graph.primitives.leaves import scalar
from odin.graph.primitives.movement import reshape
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

Graph = Callable[..., list[Any]]


def _one(x: Any, dtype: str, what: str) -> Tensor:
    expect(isinstance(x, Tensor) and x.dtype == dtype, f"its {what} must be {dtype}")
    return reshape(x, ())


def _size(x: Tensor) -> Dim | None:
    """The size in `x`. An input with no axes may be one, which a call then cannot make negative."""
    value = known(x)
    return size_of(x) if value is None else value.item()


@rule("If")
def _if(condition: Tensor, *, then_branch: Graph, else_branch: Graph, outputs: int) -> list[Value]:
    results = branch(_one(condition, "bool", "condition"), then_branch, else_branch)
    expect(len(results) == outputs, f"its graphs give {len(results)} outputs, not {outputs}")
    return results


@rule("Loop")
def _loop(trips: Any = None, condition: Any = None, *initial: Value, body: Graph) -> list[Value]:
    true = scalar(True, "bool")
    running = true if condition is None else _one(condition, "bool", "condition")
    trips = None if trips is None else _one(trips, "int64", "number of trips")
    most = None if trips is None else _size(trips)
    counts_by_value = trips is not None and most is None
    if counts_by_value and trips.op is MINIMUM:  # as in `min(count, 100)`
        most = next((n for n in map(_size, trips.inputs) if n is not None), None)
    flag = true if condition is None else K.broadcast_to(true, condition.dims)

    def step(t: Tensor, carried: list[Value]) -> StepResult:
        goes_on, *results = body(t, flag, *carried)
        goes_on = _one(goes_on, "bool", "condition")
        goes_on = goes_on & (t + 1 < trips) if counts_by_value else goes_on
        kept = results[len(carried) :]
        expect(all(isinstance(y, Tensor) for y in kept), "it can keep only tensors from each step")
        return StepResult(results[: len(carried)], kept, goes_on)

    running = running & (trips > 0) if counts_by_value else running
    last, stacks = loop(step, initial, running, most, "loop")
    return [*last, *stacks]


@rule("Scan")
def _scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    version: int,
) -> list[Tensor]:
    refuse_unless(version >= 9, "it is supported only from opset 9")
    expect(all(isinstance(x, Tensor) for x in inputs), "its inputs must be tensors")
    expect(0 < num_scan_inputs <= len(inputs), f"it cannot scan {num_scan_inputs} of its inputs")
    initial, xs = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])
    for i, axis in enumerate(scan_input_axes):
        axis = as_axis(axis, xs[i].ndim)
        xs[i] = K.transpose(xs[i], [axis, *range(axis), *range(axis + 1, xs[i].ndim)])
    for i, is_backward in enumerate(scan_input_directions):
        xs[i] = K.flip(xs[i], 0) if is_backward else xs[i]

    def scan(states: list[Tensor], elements: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = body(*states, *elements)
        return results[: len(states)], results[len(states) :]

    finals, ys = K.scan(scan, initial, xs)
    for i, is_backward in enumerate(scan_output_directions):
        ys[i] = K.flip(ys[i], 0) if is_backward else ys[i]
    for i, axis in enumerate(scan_output_axes):
        ys[i] = place(ys[i], 1, as_axis(axis, ys[i].ndim))
    return [*finals, *ys]
