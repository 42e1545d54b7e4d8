"""The loop primitive. A `SCAN` node has no value of its own: `RESULT` nodes select from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from odin.graph.primitive import NUMBERS, Primitive, Rule, Type
from odin.graph.sizes import Dim
from odin.graph.tensor import Tensor

SEVERAL = "several"  # the dtype of a node that has several results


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
        weak_guard: it has a mask, but its rows may mix. Only `explain()` reads this.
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

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """Carries, sequences and invariants."""
        return self.carries + self.sequences + self.invariants

    @property
    def results(self) -> tuple[Tensor, ...]:
        """Nexts, outputs and totals."""
        return self.nexts + self.outputs + self.totals

    def with_results(self, results: Sequence[Tensor]) -> "Loop":
        """The loop that has `results` in place of its own, one for one."""
        a, b = len(self.nexts), len(self.nexts) + len(self.outputs)
        new = tuple(results)
        return replace(self, nexts=new[:a], outputs=new[a:b], totals=new[b:])


def _infer_scan(rule: Rule, *inputs: Tensor, loop: Loop, length: Dim) -> Type:
    rule.check(len(inputs) == len(loop.arguments), "the inputs do not match the arguments")
    rule.check(len(loop.nexts) == len(loop.carries), "each state needs one new value")
    rule.name, rule.inputs = f"loop {loop.name!r}", ()
    rule.valid((length,))
    sequences = set(loop.sequences)
    for x, argument in zip(inputs + loop.nexts, loop.arguments + loop.carries, strict=True):
        rule.dtype([argument.dtype], x)
        rule.same_dims(x.dims, (length, *argument.dims) if argument in sequences else argument.dims)
    for total in loop.totals:
        rule.dtype(NUMBERS, total)
    return (), SEVERAL


SCAN = Primitive("scan", _infer_scan)  # odin.graph.loops.gradient differentiates it


def _infer_result(rule: Rule, scan: Tensor, *, index: int) -> Type:
    rule.check(scan.op is SCAN, "the input is not a loop")
    loop = scan.attrs["loop"]
    rule.check(0 <= index < len(loop.results), f"the loop has no result {index}")
    if index < len(loop.carries):
        return scan.inputs[index].dims, scan.inputs[index].dtype
    value = loop.results[index]
    stacked = index < len(loop.nexts) + len(loop.outputs)
    return ((scan.attrs["length"], *value.dims) if stacked else value.dims), value.dtype


RESULT = Primitive("result", _infer_result)


def run_loop(loop: Loop, inputs: Sequence[Tensor], length: Dim) -> list[Tensor]:
    """Make a scan, and return its final states, stacked outputs and totals, in that order."""
    scan = SCAN(*inputs, loop=loop, length=length)
    return [RESULT(scan, index=index) for index in range(len(loop.results))]
