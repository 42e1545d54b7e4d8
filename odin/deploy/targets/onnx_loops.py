"""Do without ONNX's `Loop` where that is possible: runtimes run it slowly, or not at all.

A loop whose states are all those of stock cells becomes ONNX's `LSTM`, `GRU` and `RNN`. What is
left of its step has no state, so the pass `hoist` computes that for all steps at once.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from odin.backend.compile.weights import Weights
from odin.deploy.targets.onnx_cells import Schedule, run_cell
from odin.deploy.targets.polynomials import MismatchError
from odin.deploy.targets.stock_cells import stock_cell
from odin.graph import sizes, walk
from odin.graph.following import FIRST_AXIS
from odin.graph.loops.analysis import Analysis
from odin.graph.passes.unroll import written_out
from odin.graph.primitives.elementwise import ADD, WHERE
from odin.graph.primitives.leaves import argument
from odin.graph.primitives.movement import (
    FLIP,
    RESHAPE,
    TRANSPOSE,
    broadcast,
    reshape,
    unbroadcast,
)
from odin.graph.primitives.products import DOT
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import Loop, Results, run_loop
from odin.graph.tensor import Tensor


def without_loop(weights: Weights, scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
    """The results of `scan`: from ONNX's cells, from a copy of each step, or else from a loop."""
    try:
        return _CellLoop(scan, inputs, weights).results()
    except MismatchError:
        return written_out(scan, inputs)


class _CellLoop:
    """A loop, taken apart cell by cell from the lowest up.

    `sequences` and `invariants` map the arguments of the step to their inputs. Each cell's output
    joins `sequences`, and so becomes an input for the cells above it.
    """

    def __init__(self, scan: Tensor, inputs: list[Tensor], weights: Weights) -> None:
        loop: Loop = scan.attrs["loop"]
        if loop.limit is not None or not loop.carries:
            raise MismatchError
        self.loop, self.length, self.weights = loop, scan.attrs["length"], weights
        given = loop.named_inputs(inputs)
        self.firsts = dict(zip(loop.carries, given.states, strict=True))
        self.sequences = dict(zip(loop.sequences, given.sequences, strict=True))
        self.invariants = dict(zip(loop.invariants, given.invariants, strict=True))
        self.stateful = walk.Dependents(loop.carries)
        self.mask = self._mask()
        self.arrays: dict[Tensor, np.ndarray | None] = {}

    def results(self) -> Results[Tensor]:
        loop = self.loop
        flags = None if self.mask is None else self._over_time([self.mask])[0]
        schedule = Schedule(self.length, loop.reverse, flags)
        finals: dict[Tensor, Tensor] = {}
        projected = {x: self._projected(x) for x in loop.sequences}
        nexts = walk.transform(self._where_mask_is(True, loop.nexts), known=projected)
        pending = dict(zip(loop.carries, nexts, strict=True))
        outputs: dict[Tensor, Tensor] = {}  # for a carry, the output of the cell that it keeps
        while pending:
            cell = stock_cell(pending, self.stateful, self._array)
            features = list(dict.fromkeys(x for gate in cell.gates for x in gate.inputs))
            if not features:
                raise MismatchError
            inputs = dict(zip(features, self._over_time(features), strict=True))
            run = run_cell(cell, inputs, [self.firsts[x] for x in cell.states], schedule)
            new = pending[cell.states[0]]
            output = self._sequence(reshape(run.outputs, (self.length, *new.dims)))
            # Another carry may keep the last output.
            own = [x for x, y in pending.items() if y is new]
            outputs |= dict.fromkeys(own, output)
            lasts = dict(zip(cell.states, run.lasts, strict=True))
            lasts |= dict.fromkeys(own, run.lasts[0])
            finals |= {x: schedule.final(last, self.firsts[x]) for x, last in lasts.items()}
            rest = [x for x in pending if x not in finals]
            nexts = walk.transform([pending[x] for x in rest], known={new: output})
            pending = dict(zip(rest, nexts, strict=True))

        stacks = self._over_time(self._stateless(outputs, schedule))
        count = len(loop.outputs)
        totals = [reshape(SUM(y, axes=(0,)), y.dims[1:]) for y in stacks[count:]]
        return Results([finals[x] for x in loop.carries], stacks[:count], totals)

    def _stateless(self, outputs: Mapping[Tensor, Tensor], schedule: Schedule) -> list[Tensor]:
        """The loop's outputs and totals, from the cells' `outputs` in place of its states."""
        loop, known = self.loop, {}
        for carry, new in zip(loop.carries, loop.nexts, strict=True):
            if (output := outputs.get(carry)) is not None:
                known[self._unmasked(new)] = output
                if self.mask is not None:
                    held = schedule.held(self.sequences[output], self.firsts[carry])
                    known[new] = self._sequence(reshape(held, (self.length, *new.dims)))
        results = walk.transform(loop.outputs + loop.totals, known=known)
        # A cell computes nothing for a masked row, so no result may show what it would have.
        shown = [] if self.mask is None else walk.toposort(self._where_mask_is(False, results))
        if any(y in self.stateful for y in results) or set(shown).intersection(outputs.values()):
            raise MismatchError
        return results

    def _mask(self) -> Tensor | None:
        """The flag of each row that lets its states change, if the step has one."""
        loop = self.loop
        pairs = zip(loop.nexts, loop.carries, strict=True)
        if not all(new.op is WHERE and new.inputs[2] is old for new, old in pairs):
            return None
        mask, *others = {_viewed(new.inputs[0]) for new in loop.nexts}
        if others or mask in self.stateful:
            raise MismatchError
        if sizes.product(mask.dims) == 1 and all(x.dims[:1] == (1,) for x in loop.carries):
            return mask
        if Analysis(loop).rows.get(mask) != FIRST_AXIS or sizes.product(mask.dims[1:]) != 1:
            raise MismatchError
        return mask

    def _is_masking(self, node: Tensor) -> bool:
        return node.op is WHERE and _viewed(node.inputs[0]) is self.mask

    def _unmasked(self, node: Tensor) -> Tensor:
        return self._unmasked(node.inputs[1]) if self._is_masking(node) else node

    def _where_mask_is(self, flag: bool, nodes: Sequence[Tensor]) -> list[Tensor]:
        """What `nodes` are in a row whose mask is `flag`."""

        def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
            return inputs[1 if flag else 2] if self._is_masking(node) else walk.remake(node, inputs)

        return walk.transform(nodes, visit)

    def _array(self, node: Tensor) -> np.ndarray | None:
        """The value of a node of the step, before it is broadcast, if no input changes it."""
        if node not in self.arrays:
            self.arrays[node] = None
            if node not in self.stateful:
                needs = walk.toposort([unbroadcast(node)])
                if self.sequences.keys().isdisjoint(needs):
                    (outside,) = walk.transform([unbroadcast(node)], known=dict(self.invariants))
                    if outside in self.weights:
                        self.arrays[node] = self.weights.value(outside)
        return self.arrays[node]

    def _sequence(self, stack: Tensor) -> Tensor:
        """A new argument of the step, which takes the elements of `stack`."""
        element = argument(stack.dims[1:], stack.dtype)
        self.sequences[element] = stack
        return element

    def _over_time(self, nodes: Sequence[Tensor]) -> list[Tensor]:
        """The values at all steps of `nodes`, which need no state."""
        loop = Loop((), (*self.sequences,), (*self.invariants,), (), (*nodes,), name=self.loop.name)
        inputs = [*self.sequences.values(), *self.invariants.values()]
        return run_loop(loop, inputs, self.length).stacks

    def _projected(self, element: Tensor) -> Tensor:
        """An `element` of a sequence; as `x @ W + b`, if that made the sequence before the loop."""
        moves: list[Tensor] = []
        biases: list[Tensor] = []
        product = self.sequences[element]
        while product.op is not DOT:
            shared = [x for x in product.inputs if self._is_bias(x)]
            if product.op is ADD and len(shared) == 1:
                biases += shared
                (product,) = (x for x in product.inputs if x not in shared)
            elif _keeps_last_axis(product):
                moves.append(product)
                (product,) = product.inputs
            else:
                return element
        x, matrix = product.inputs
        if product.ndim < 2 or matrix not in self.weights:
            return element
        for move in reversed(moves):
            attrs = {"dims": (*move.dims[:-1], x.dims[-1])} if move.op is RESHAPE else move.attrs
            x = move.op(x, **attrs)
        result = DOT(self._sequence(x), self._invariant(matrix))
        for bias in map(unbroadcast, biases):
            row = self._invariant(reshape(bias, bias.dims[-1:]))
            result = ADD(result, broadcast(row, result.dims))
        return result

    def _is_bias(self, node: Tensor) -> bool:
        row = unbroadcast(node)
        return row in self.weights and sizes.product(row.dims[:-1]) == 1

    def _invariant(self, value: Tensor) -> Tensor:
        inside = argument(value.dims, value.dtype)
        self.invariants[inside] = value
        return inside


def _viewed(node: Tensor) -> Tensor:
    """What `node` is a view of."""
    while node.op.view:
        (node,) = node.inputs
    return node


def _keeps_last_axis(node: Tensor) -> bool:
    """Whether `node` only arranges the other axes of its input."""
    if node.op not in (TRANSPOSE, FLIP, RESHAPE) or min(node.ndim, node.inputs[0].ndim) < 2:
        return False
    assert node.op.ties is not None
    return node.op.ties(node)[0][-1] == node.ndim - 1
