"""Merge equal nodes and remove needless ones. No rule changes more than the sign of a zero."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from odin.graph.ops.coerce import broadcast_dims
from odin.graph.passes.prune import map_loops
from odin.graph.primitives import elementwise as e
from odin.graph.primitives.custom import CUSTOM, CUSTOM_RESULT
from odin.graph.primitives.definition import Primitive, resized
from odin.graph.primitives.leaves import CONSTANT, IOTA, SIZE, argument, scalar
from odin.graph.primitives.movement import (
    BROADCAST,
    CONCAT,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    offsets,
    unbroadcast as bare,
)
from odin.graph.primitives.scan import Loop, Results, run_loop
from odin.graph.sizes import Dim, Dims
from odin.graph.tensor import Tensor

# For each primitive, the operands that may be dropped when they hold this number.
_NEUTRAL = {e.ADD: (0, (0, 1)), e.SUBTRACT: (0, (1,)), e.MULTIPLY: (1, (0, 1)), e.DIVIDE: (1, (1,))}


def simplify(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A smaller graph with the same values. Requirements on sizes are lost: read them first."""
    return _Simplifier().run(outputs, {})


def _is_scalar(x: Tensor) -> bool:
    return x.op is CONSTANT and not x.dims


def _holds(x: Tensor, number: int) -> bool:
    return _is_scalar(bare(x)) and bare(x).attrs["value"] == number


def _condition_of(x: Tensor) -> Tensor | None:
    """`c`, if `x` is `where(c, something, 0)`."""
    return x.inputs[0] if x.op is e.WHERE and _holds(x.inputs[2], 0) else None


class _Simplifier:
    def __init__(self) -> None:
        self.made: dict[Hashable, Tensor] = {}

    def run(self, outputs: Sequence[Tensor], leaves: Mapping[Tensor, Tensor]) -> list[Tensor]:
        def visit(node: Tensor, inputs: list[Tensor]) -> Tensor:
            if node.op in (CUSTOM, CUSTOM_RESULT):
                return inputs[0]
            if inputs or node.op in (SIZE, IOTA):
                return self.make(node.op, *inputs, **node.attrs)
            return self.shared(node) if _is_scalar(node) else leaves.get(node, node)

        return map_loops(outputs, self.loop, visit)

    def shared(self, constant: Tensor) -> Tensor:
        return self.made.setdefault((constant.dtype, constant.attrs["value"].tobytes()), constant)

    def make(self, op: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
        if op is e.IDENTITY or op is e.STOP_GRADIENT:
            return inputs[0]
        key = op, inputs, *sorted(attrs.items())
        if key not in self.made:
            node = op(*inputs, **attrs)
            simpler = self.view(node) if op.view else self.map(node) if op.elementwise else None
            # A size that is fixed must stay fixed: a later broadcast may rely on a 1.
            fits = simpler is not None and simpler.shape == node.shape
            self.made[key] = simpler if simpler is not None and fits else node
        return self.made[key]

    def spread(self, x: Tensor, dims: Dims) -> Tensor:
        return self.make(BROADCAST, x, dims=dims)

    def view(self, node: Tensor) -> Tensor | None:
        op, (x,) = node.op, node.inputs
        if op is TRANSPOSE:
            order = node.attrs["order"]
            if list(order) == sorted(order):
                return x
            if x.op is TRANSPOSE:
                return self.make(op, x.inputs[0], order=tuple(x.attrs["order"][i] for i in order))
            if x.op is BROADCAST and bare(x).dims:
                padded = (1,) * (x.ndim - bare(x).ndim) + bare(x).dims
                turned = self.make(op, self.make(RESHAPE, bare(x), dims=padded), order=order)
                return self.spread(turned, node.dims)
        elif op in (RESHAPE, BROADCAST):
            if node.dims == x.dims:
                return x
            if x.op is op:
                return self.make(op, x.inputs[0], dims=node.dims)
        elif op is SLICE and x.op is CONCAT and node.attrs["step"] == 1:
            for start, part in zip(offsets(x), x.inputs, strict=True):
                same = (x.attrs["axis"], start) == (node.attrs["axis"], node.attrs["start"])
                if same and part.dims == node.dims:
                    return part
        if x.op is BROADCAST and all(size == 1 for size in bare(x).dims):
            return self.spread(self.make(RESHAPE, bare(x), dims=()), node.dims)
        return None

    def map(self, node: Tensor) -> Tensor | None:
        op, inputs = node.op, node.inputs
        if op is e.CHECK:
            return inputs[0] if _holds(inputs[1], 1) else None
        if all(map(_is_scalar, inputs)) and op not in (e.ERF, e.POWER):
            assert op.compute is not None
            with np.errstate(all="ignore"):
                value = op.compute(*[x.attrs["value"] for x in inputs], **node.attrs)
            return self.shared(scalar(value, node.dtype))
        if all(x.op is BROADCAST for x in inputs):
            small = broadcast_dims(op.name, *[bare(x).dims for x in inputs])
            if len(small) < node.ndim or small.count(1) > node.dims.count(1):
                operands = [self.spread(bare(x), small) for x in inputs]
                return self.spread(self.make(op, *operands, **node.attrs), node.dims)
        number, places = _NEUTRAL.get(op, (0, ()))
        for place in places:
            if _holds(inputs[place], number):
                return inputs[1 - place]
        return self.masks(node)

    def masks(self, node: Tensor) -> Tensor | None:
        """Thin out the selections that guard a masked step."""
        if node.op is e.ADD:
            a, b = node.inputs
            if (condition := _condition_of(a)) is not None and condition is _condition_of(b):
                total = self.make(e.ADD, a.inputs[1], b.inputs[1])
                return self.make(e.WHERE, condition, total, a.inputs[2])
        if node.op is not e.WHERE:
            return None
        condition, chosen, other = node.inputs
        if _is_scalar(bare(condition)):
            return chosen if _holds(condition, 1) else other
        if chosen.op is e.WHERE and chosen.inputs[0] is condition:
            return self.make(e.WHERE, condition, chosen.inputs[1], other)
        if chosen.op is CONCAT and _holds(other, 0) and condition.op is BROADCAST:
            axis, flags = chosen.attrs["axis"], bare(condition)
            if flags.ndim == node.ndim and flags.dims[axis] == 1:
                parts = []
                for part in chosen.inputs:
                    dims = resized(node.dims, axis, part.dims[axis])
                    operands = self.spread(flags, dims), part, self.spread(bare(other), dims)
                    parts.append(self.make(e.WHERE, *operands))
                return self.make(CONCAT, *parts, axis=axis)
        return None

    def loop(self, scan: Tensor, inputs: list[Tensor]) -> Results[Tensor]:
        """Simplify a body. Equal inputs share an argument; constants and broadcasts move inside."""
        loop: Loop = scan.attrs["loop"]
        length: Dim = scan.attrs["length"]
        inner = _Simplifier()
        sequences: dict[Tensor, Tensor] = {}
        invariants: dict[Tensor, Tensor] = {}

        def invariant(x: Tensor) -> Tensor:
            if _is_scalar(x):
                return inner.shared(x)
            if x.op is BROADCAST:
                return inner.spread(invariant(bare(x)), x.dims)
            return invariants.setdefault(x, argument(x.dims, x.dtype))

        def element(x: Tensor) -> Tensor:
            source = bare(x)
            if source is not x and source.ndim < x.ndim:
                return inner.spread(invariant(source), x.dims[1:])
            if source is not x and source.dims[0] == 1:
                first = self.make(RESHAPE, source, dims=source.dims[1:])
                return inner.spread(invariant(first), x.dims[1:])
            if source is not x:
                return inner.spread(element(source), x.dims[1:])
            return sequences.setdefault(x, argument(x.dims[1:], x.dtype))

        given = dict(zip(loop.arguments, inputs, strict=True))
        leaves = {x: element(given[x]) for x in loop.sequences}
        leaves |= {x: invariant(given[x]) for x in loop.invariants}
        new = replace(
            loop.with_results(inner.run(loop.results, leaves)),
            sequences=tuple(sequences.values()),
            invariants=tuple(invariants.values()),
        )
        return run_loop(new, [*loop.named_inputs(inputs).states, *sequences, *invariants], length)
