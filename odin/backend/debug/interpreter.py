"""Run the user's own graph op by op in NumPy, knowing the time step: slowly, for debugging."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from odin.backend.actions import SizeOf
from odin.graph import origins, walk
from odin.graph.long_sums import accumulator
from odin.graph.passes.normal_form import normal_form
from odin.graph.passes.prune import merge_loops, prune
from odin.graph.passes.rewrite import map_loops
from odin.graph.primitives.custom import CUSTOM_RESULT
from odin.graph.primitives.elementwise import ADD, CAST
from odin.graph.primitives.leaves import NOISE, PLACEHOLDER, VARIABLE, argument, draw
from odin.graph.primitives.printing import DEBUG_PRINT, show
from odin.graph.primitives.scan import RESULT, SCAN, Loop, Results, run_loop
from odin.graph.tensor import Tensor

_GRADIENT = "gradient of "


class Moment(NamedTuple):
    """The step at `time` of a loop that has `length` of them."""

    loop: Loop
    time: int
    length: int


Path = tuple[Moment, ...]  # outermost first


def as_written(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The graph to interpret: in normal form, with each loop once, and only what is needed."""

    def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
        return inputs[0] if node.op is CUSTOM_RESULT else walk.remake(node, inputs)

    def rewrite(scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        loop = scan.attrs["loop"]
        return run_loop(loop.with_results(plain(loop.results)), inputs, scan.attrs["length"])

    def plain(results: Sequence[Tensor]) -> list[Tensor]:
        return map_loops(merge_loops(results), rewrite, visit)

    return prune(plain(normal_form(outputs)))


def describe(path: Path, unrolled: Sequence[tuple[str, int]] = ()) -> str:
    """As in "loop 'cell' at time step 3". The gradient of a loop goes by that loop's name."""
    places: list[tuple[str, int]] = []
    for loop, time, length in path:
        name = loop.name.replace(_GRADIENT, "")
        if places and places[-1][0] == name and loop.limit is not None:
            time += places.pop()[1] * length  # a long while_loop is loops inside loops
        places.append((name, time))
    return ", ".join(f"loop {name!r} at time step {time}" for name, time in (*places, *unrolled))


def _is_repeated(path: Path) -> bool:
    """Whether this is an inner loop that the gradient of an outer one is running again."""
    orders = [moment.loop.name.count(_GRADIENT) for moment in path]
    return orders != sorted(orders)


class Interpreter:
    """One run of a graph that is `as_written`."""

    def __init__(self, size_of: SizeOf) -> None:
        self.size_of = size_of
        self.path: Path = ()
        self._printed: set[Tensor] = set()  # in this step; stable forms copy a print

    def run(self, outputs: Sequence[Tensor], given: Mapping[Tensor, Any]) -> list[Any]:
        """The values of `outputs`, from those of the `given` nodes."""
        with np.errstate(all="ignore"):
            values = self._evaluate(walk.toposort(outputs, given), dict(given))
        return [values[x] for x in outputs]

    def compute(self, node: Tensor, operands: Sequence[Any]) -> Any:
        """The value of a node that is no loop."""
        if node.op is DEBUG_PRINT:
            if node.inputs[1] not in self._printed and not _is_repeated(self.path):
                self._printed.add(node.inputs[1])
                place = f" in {describe(self.path)}" if self.path else ""
                show(*operands, label=node.attrs["label"] + place)
            return operands[0]
        assert node.op.compute is not None
        return node.op.compute(*operands, **walk.map_sizes(node.attrs, self.size_of))

    def _evaluate(self, order: Sequence[Tensor], values: dict[Tensor, Any]) -> dict[Tensor, Any]:
        for node in order:
            if node in values:
                continue
            operands = [values[x] for x in node.inputs]
            if node.op is SCAN:
                values[node] = self._loop(node, operands)
            elif node.op is RESULT:
                values[node] = operands[0][node.attrs["index"]]
            else:
                values[node] = np.asarray(self.compute(node, operands))
        return values

    def _zeros(self, x: Tensor, *leading: int) -> np.ndarray:
        return np.zeros((*leading, *map(self.size_of, x.dims)), x.dtype)

    def _loop(self, scan: Tensor, operands: list[Any]) -> list[Any]:
        loop, length = scan.attrs["loop"], self.size_of(scan.attrs["length"])
        states, sequences, invariants = loop.named_inputs(operands)
        order = walk.body(loop)
        stacks = [[self._zeros(y)] * length for y in loop.outputs]
        adders, casts = [], []
        with origins.inheriting() as inherit:
            for y in loop.totals:
                inherit(y.origin or origins.UNKNOWN)
                wide = argument(y.dims, accumulator(y.dtype, length))
                adders.append(ADD(wide, wide))
                casts.append(CAST(wide, dtype=y.dtype))
        totals = [self._zeros(adder) for adder in adders]

        outside = self.path, self._printed
        for t in reversed(range(length)) if loop.reverse else range(length):
            arguments = [*states, *(x[t] for x in sequences), *invariants]
            values = dict(zip(loop.arguments, arguments, strict=True))
            if loop.limit is not None and not np.any(t < values[loop.limit]):
                continue
            self.path, self._printed = (*outside[0], Moment(loop, t, length)), set()
            self._evaluate(order, values)
            states = [values[x] for x in loop.nexts]
            for stack, y in zip(stacks, loop.outputs, strict=True):
                stack[t] = values[y]
            terms = zip(adders, totals, loop.totals, strict=True)
            totals = [self.compute(adder, [total, values[y]]) for adder, total, y in terms]
        self.path, self._printed = outside

        pairs = zip(stacks, loop.outputs, strict=True)
        stacked = [np.stack(stack) if stack else self._zeros(y, 0) for stack, y in pairs]
        sums = [self.compute(x, [total]) for x, total in zip(casts, totals, strict=True)]
        return [*states, *stacked, *sums]


class InterpretedProgram:
    """What a `Program` is to the driver, for a graph that prints."""

    draw = staticmethod(draw)

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self.nodes = walk.toposort(outputs)
        self.variables = [x for x in self.nodes if x.op is VARIABLE]
        self.noises = [x for x in self.nodes if x.op is NOISE]
        self.missing = [x for x in self.nodes if x.op is PLACEHOLDER and x not in inputs]
        self.flags: list[Any] = []  # a check raises where it stands
        self.owners: list[Tensor | None] = [None] * len(outputs)
        loops = (x.attrs["loop"] for x in walk.with_bodies(self.nodes) if x.op is SCAN)
        self.refusals = ["it holds debug_print"]
        self.report = [
            "the function holds debug_print, so all of it runs slowly, op by op in NumPy",
            *(f"loop {x.name!r}: interpreted slowly, because of debug_print" for x in loops),
        ]

    def bind(self, size_of: SizeOf) -> Callable[..., list[Any]]:
        """The function of the inputs, `variables` and `noises`."""
        sources = [*self._inputs, *self.variables, *self.noises]

        def run(*arrays: Any) -> list[Any]:
            given = dict(zip(sources, map(np.asarray, arrays), strict=True))
            return Interpreter(size_of).run(self._outputs, given)

        return run


def if_printing(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], nodes: Sequence[Tensor]
) -> InterpretedProgram | None:
    """The program for `outputs`, whose graph has `nodes`, if computing them prints anything."""
    if any(node.op is DEBUG_PRINT for node in nodes):
        program = InterpretedProgram(inputs, as_written(outputs))
        if any(node.op is DEBUG_PRINT for node in walk.with_bodies(program.nodes)):
            return program
    return None
