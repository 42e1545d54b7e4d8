"""A whole graph as one kernel: the body of a loop of one step, whose own loops are inner ones."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from odin.backend.compile import int8
from odin.backend.compile.passes import Target, run_passes
from odin.backend.compile.weights import Weights
from odin.backend.debug.interpreter import Interpreter
from odin.graph import walk
from odin.graph.passes.rewrite import rewrite
from odin.graph.primitives.elementwise import OR, cast
from odin.graph.primitives.leaves import CONSTANT, IOTA, SIZE, argument, scalar
from odin.graph.primitives.movement import BROADCAST, reshape
from odin.graph.primitives.scan import Loop
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable
from odin.native.cpu.loop_kernel import LoopKernel
from odin.native.loop.coverage import is_covered
from odin.native.lower.fourier import with_butterflies
from odin.native.lower.windows import by_windows


class SingleKernel:
    """The loop gives `outputs`, and then whether a check failed.

    Attributes:
        sources: what each argument of the loop stands for. A sequence is one of `inputs`, or a
            `SIZE` or `IOTA` that is free. An invariant is a weight: a value that follows from
            variables and constants alone, and so is worked out beforehand.
        uncovered: the nodes that C cannot run. There is a `kernel` only if there are none.
    """

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        lowered = run_passes(rewrite(outputs, [by_windows]), Target(no_kernels=None))
        lowered = with_butterflies(lowered, keeps=Weights().__contains__)
        lowered = int8.for_kernel(lowered)
        checks = [cast(reshape(count, ()), "bool") for count in lowered[len(outputs) :]]
        # A result with no axes also makes the whole loop one row, and so one task.
        failed = functools.reduce(OR, checks, scalar(False, "bool"))
        results = [*lowered[: len(outputs)], failed]

        order = walk.toposort(results)
        ready = _known_beforehand(order)
        needed = walk.toposort(results, ready)
        given = [*inputs, *(x for x in needed if x.op in (SIZE, IOTA) and x not in ready)]
        self._weights = [x for x in needed if x in ready]
        self.variables = [x for x in order if isinstance(x, Variable)]
        own = {x: argument(x.dims, x.dtype) for x in given + self._weights}
        self.sources = {new: old for old, new in own.items()}
        inside = walk.with_bodies(x for x in needed if x not in own)
        self.uncovered = [x for x in inside if not is_covered(x)]
        self.loop = Loop(
            carries=(),
            sequences=tuple(own[x] for x in given),
            invariants=tuple(own[x] for x in self._weights),
            nexts=(),
            outputs=tuple(walk.transform(results, known=dict(own))),
        )

    @functools.cached_property
    def kernel(self) -> LoopKernel:
        return LoopKernel(self.loop, has_caches=False)

    def weights(self, values: Sequence[Any]) -> Mapping[Tensor, np.ndarray]:
        """The array of each invariant, given the values of `variables`."""
        given = dict(zip(self.variables, map(np.asarray, values), strict=True))
        arrays = Interpreter(int).run(self._weights, given)  # type: ignore[arg-type]
        return dict(zip(self.loop.invariants, arrays, strict=True))


def _known_beforehand(order: Sequence[Tensor]) -> set[Tensor]:
    """The nodes that need no input and no free size, but for those that cost no memory as is."""
    weights = Weights()
    known = (x for x in order if x in weights)
    return {x for x in known if x.op is not BROADCAST and (x.op is not CONSTANT or x.dims)}
