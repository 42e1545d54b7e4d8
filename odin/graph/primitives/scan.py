"""The loop primitive. A `SCAN` node has no value of its own: `RESULT` nodes select from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from odin.graph.dtypes import NUMBERS
from odin.graph.primitives.definition import Primitive, Type
from odin.graph.requirements import ShapeRule
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

SEVERAL = "several"  # the dtype of a node that has several results
Value = TypeVar("Value")


class Inputs(NamedTuple, Generic[Value]):
    """What a scan takes: initial states, sequences and invariants."""

    states: list[Value]
    sequences: list[Value]
    invariants: list[Value]

    def flat(self) -> list[Value]:
        """All of them, in the order of a scan's inputs."""
        return self.states + self.sequences + self.invariants


class Results(NamedTuple, Generic[Value]):
    """What a scan gives: the last states, each output of every step, and sums over the steps."""

    finals: list[Value]
    stacks: list[Value]
    totals: list[Value]

    def flat(self) -> list[Value]:
        """All of them, in the order that `RESULT` counts."""
        return self.finals + self.stacks + self.totals


@dataclass(frozen=True, eq=False)
class Loop:
    """The closed body of a loop: a graph from `ARGUMENT` nodes (and constants) to results.

    The inputs of the scan line up with `arguments`, and its results with `results`.

    Attributes:
        carries: the state before a step. The scan takes initial values and gives final ones.
        sequences: one element of inputs whose axis 0 is time.
        invariants: inputs that are the same at every step.
        nexts: the state after a step, one per carry.
        outputs: values that the scan stacks along a new axis 0, in input order.
        totals: values that the scan sums over the steps.
        weak_guard: its rows stop one by one, but may mix. Only `explain()` reads this.
        limit: a carry of int64, for all rows or for each. The step at time `t` is skipped unless
            `t < max(limit)`: states stay, outputs are zero, and totals get nothing. A step may
            lower it to `t + 1`, unless the loop is in `reverse`.
        recompute: how far apart states are kept for the gradient; True for the root of the
            length, False for every step, and None to leave it to the compiler.
        nonlinear: if it is the gradient of a loop, a custom gradient there that is not linear.
            It then has no gradient itself: it reads copies of the forward step, and each copy
            would apply that rule to only a part of the cotangent.
        is_normal: the passes have given it its normal form, so its gradient may be built.
    """

    carries: tuple[Tensor, ...]
    sequences: tuple[Tensor, ...]
    invariants: tuple[Tensor, ...]
    nexts: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()
    totals: tuple[Tensor, ...] = ()
    reverse: bool = False
    name: str = "scan"
    weak_guard: bool = False
    limit: Tensor | None = None
    recompute: bool | int | None = None
    nonlinear: str | None = None
    is_normal: bool = False

    @property
    def stops_itself(self) -> bool:
        """Whether a step may lower the `limit`."""
        return self.limit is not None and self.limit_in(self.nexts) is not self.limit

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """Carries, sequences and invariants."""
        return self.carries + self.sequences + self.invariants

    @property
    def results(self) -> tuple[Tensor, ...]:
        """Nexts, outputs and totals."""
        return self.nexts + self.outputs + self.totals

    def limit_in(self, states: Sequence[Value]) -> Value:
        """The one of `states`, which line up with the carries, that is the `limit`."""
        return next(
            x for x, carry in zip(states, self.carries, strict=False) if carry is self.limit
        )

    def named_inputs(self, values: Iterable[Value]) -> Inputs[Value]:
        """Sort one value for each of `arguments`."""
        rest, parts = iter(values), (self.carries, self.sequences, self.invariants)
        return Inputs(*([next(rest) for _ in part] for part in parts))

    def named_results(self, values: Iterable[Value]) -> Results[Value]:
        """Sort one value for each of `results`. Any further ones count as totals."""
        rest = iter(values)
        return Results(
            [next(rest) for _ in self.nexts], [next(rest) for _ in self.outputs], [*rest]
        )

    def with_results(self, results: Sequence[Tensor]) -> "Loop":
        """The loop that has `results` in place of its own, one for one."""
        nexts, outputs, totals = map(tuple, self.named_results(results))
        return replace(self, nexts=nexts, outputs=outputs, totals=totals)


def _infer_scan(rule: ShapeRule, *inputs: Tensor, loop: Loop, length: Dim) -> Type:
    rule.check(len(inputs) == len(loop.arguments), "the inputs do not match the arguments")
    rule.check(len(loop.nexts) == len(loop.carries), "each state needs one new value")
    rule.name, rule.inputs = f"loop {loop.name!r}", ()
    rule.valid((length,))
    sequences = set(loop.sequences)
    for x, argument in zip(inputs + loop.nexts, loop.arguments + loop.carries, strict=True):
        rule.dtype([argument.dtype], x)
        rule.same_dims(x.dims, (length, *argument.dims) if argument in sequences else argument.dims)
    if loop.limit is not None:
        rule.check(loop.limit in loop.carries and loop.limit.dtype == "int64", "a bad limit")
        rule.check(not (loop.reverse and loop.stops_itself), "it cannot stop itself in reverse")
    for total in loop.totals:
        rule.dtype(NUMBERS, total)
    return (), SEVERAL


SCAN = Primitive("scan", _infer_scan, over_time=None)  # loops.gradient registers its gradient


def _infer_result(rule: ShapeRule, scan: Tensor, *, index: int) -> Type:
    rule.check(scan.op is SCAN, "the input is not a loop")
    loop = scan.attrs["loop"]
    rule.check(0 <= index < len(loop.results), f"the loop has no result {index}")
    value, positions = loop.results[index], loop.named_results(range(len(loop.results)))
    if index in positions.finals:
        return scan.inputs[index].dims, scan.inputs[index].dtype
    if index in positions.stacks:
        return (scan.attrs["length"], *value.dims), value.dtype
    return value.dims, value.dtype


RESULT = Primitive("result", _infer_result, over_time=None)


def results_of(scan: Tensor) -> Results[Tensor]:
    """A new node for each result of `scan`."""
    loop: Loop = scan.attrs["loop"]
    return loop.named_results(RESULT(scan, index=index) for index in range(len(loop.results)))


def with_loop(node: Tensor, loop: Loop) -> Tensor:
    """`node` with the body `loop`, whose arguments line up with the same inputs."""
    return node.op(*node.inputs, **node.attrs | {"loop": loop})


def run_loop(loop: Loop, inputs: Sequence[Tensor], length: Dim) -> Results[Tensor]:
    """Make a scan, and return its results."""
    return results_of(SCAN(*inputs, loop=loop, length=length))
