"""Run a small call as one kernel, since Python would take longer than the work itself."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from odin.backend.compile.single_kernel import SingleKernel
from odin.backend.function import SIGNATURES_KEPT, Function
from odin.backend.partition import MOST_FOR_ONE_KERNEL
from odin.backend.shapes import resolve
from odin.graph import walk
from odin.graph.tensor import Tensor
from odin.native.cpu.compiler import BuildError
from odin.native.cpu.convention import address
from odin.native.cpu.runtime import Resources
from odin.native.loop.coverage import not_covered

BoundCall = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
_storage = operator.attrgetter("storage")


class Feed(NamedTuple):
    """The positions of a state among the inputs, and of the output that replaces or extends it."""

    state: int
    output: int
    is_ring: bool


class SingleKernelFunction(Function):
    """A function without updates, which can also `run_as_one_kernel`. Free sizes stay free."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], backend: str) -> None:
        super().__init__(inputs, outputs, backend=backend)
        self._outputs, self._resources = outputs, Resources(1)
        self._calls: dict[tuple[Any, ...], BoundCall] = {}
        self._kernels: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # the parts of those calls
        self._prepared: tuple[list[Any], list[np.ndarray] | None] = [], None

    def run_as_one_kernel(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """As `run`, but in one native call where the graph and its settings allow that."""
        arrays = self._converted(arrays)
        signature = tuple([x.shape for x in arrays])
        if (call := self._calls.get(signature)) is None:
            if len(self._calls) >= SIGNATURES_KEPT:
                self._calls, self._kernels = {}, {}
            with self._lock:  # two threads would each make a kernel, and load only their own
                call = self._calls[signature] = self._bind_single_kernel(arrays) or self.run
        return call(arrays)

    @functools.cached_property
    def _single_kernel(self) -> SingleKernel | None:
        settings = self._settings
        if not (self._engine.on_host and self._device == "cpu" and settings.fusion):
            return None
        if settings.check_nan or self._sizes:
            return None
        single = SingleKernel(self._inputs, self._outputs)
        return None if not_covered(single.loop) else single

    def _bind_single_kernel(self, arrays: Sequence[np.ndarray]) -> BoundCall | None:
        size_of = resolve(self._inputs, self._labels, arrays, self._requirements, self._sizes)
        single = self._single_kernel
        if single is None or single.kernel.work(size_of) > MOST_FOR_ONE_KERNEL:
            return None
        try:
            self._resources.load([single.kernel])
        except BuildError:  # `explain` has the reason, as loops then fail to build too
            self._single_kernel = None
            return None
        run = single.kernel.bind(size_of, 1, {}, self._resources)
        given = [single.sources[x] for x in single.kernel.arguments if x in single.loop.sequences]
        positions = [self._inputs.index(x) for x in given if x in self._inputs]
        counts = [
            x.op.compute(**walk.map_sizes(x.attrs, size_of))[None] for x in given if x.op.compute
        ]
        self._kernels[tuple(x.shape for x in arrays)] = single, run, positions, counts

        def call(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            *results, failed, _ = run(
                *[arrays[i][None] for i in positions], *counts, *self._weights(single)
            )
            # The usual way knows which check failed, and raises its error.
            return self.run(arrays) if failed[0] else [y[0, ...] for y in results]

        return call

    def pinned(
        self, arrays: Sequence[np.ndarray], feeds: Sequence[Feed]
    ) -> tuple[Callable[[], bool], list[np.ndarray]] | None:
        """A call on these contiguous `arrays` that changes the states among them, and its outputs.

        It is for shapes that have run as one kernel. Where a check fails or a variable has
        changed, the call changes no state and returns False.
        """
        if (bound := self._kernels.get(tuple(x.shape for x in arrays))) is None:
            return None
        single, run, positions, counts = bound
        weights = self._weights(single)
        inputs = [*(arrays[i][None] for i in positions), *counts, *weights]
        start, memory = run.pinned(*inputs)
        *results, failed, _ = memory
        outputs, table = [y[0, ...] for y in results], [failed.ctypes.data, len(feeds)]
        for feed in feeds:
            state, new = arrays[feed.state], outputs[feed.output]
            ring = [0] * 4
            if feed.is_ring:
                ring = [len(new), state.shape[1] - 1, math.prod(new.shape[2:]), new.shape[1]]
            elif state.shape != new.shape:
                return None
            table += [state.ctypes.data, new.ctypes.data, new.nbytes, new.itemsize, *ring]
        commit = functools.partial(self._commit, np.array(table, np.int64).tobytes())

        def call(_alive: Any = (arrays, inputs, memory)) -> bool:
            return self._weights(single) is weights and not start() and bool(commit())

        return call, outputs

    @functools.cached_property
    def _commit(self) -> Callable[[bytes], int]:
        function = address(self._resources.drivers.odin_commit)
        return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(function)

    def _weights(self, single: SingleKernel) -> list[np.ndarray]:
        """The kernel's weights, plain and then packed. They are kept until a variable changes."""
        now, (before, arrays) = list(map(_storage, single.variables)), self._prepared
        if arrays is None or not all(map(operator.is_, now, before)):
            values = single.weights(now)
            arrays = [
                np.array(values[x], order="C") for x in single.kernel.arguments if x in values
            ]
            for x in single.kernel.packed:
                k, n = values[x].shape
                arrays += self._resources.packer(k, n, x.dtype)(values[x])
            self._prepared = now, arrays
        return arrays
