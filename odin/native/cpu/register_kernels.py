"""Other builds of a loop kernel, with its states in registers, and the calls that gain by one."""

import contextlib
import functools

import numpy as np

from odin.graph import costs
from odin.native import ir
from odin.native.cpu.compiler import BuildError
from odin.native.cpu.runtime import Kernel, Resources
from odin.native.loop.registers import RegisterSteps
from odin.native.loop.storage import Level
from odin.native.lower.straight import MOST_STATEMENTS, NotStraightError, StraightStep

_ROW_INSTRUCTIONS = 6  # that find the addresses of a row


class RegisterKernel(Kernel):
    """It is right only in vectors of `lanes`. `rows` go through time together."""

    def __init__(self, steps: RegisterSteps, lanes: int) -> None:
        self.steps, self.lanes = steps, lanes
        self.rows = lanes if steps.rows_in_lanes else 1
        self.plan = steps.plan()

    def is_built(self, resources: Resources) -> bool:
        """Build it if need be. False if that fails, or if `CC` has come to give other vectors."""
        with contextlib.suppress(BuildError):
            resources.load([] if hasattr(self, "library") else [self])
            return bool(self.library.odin_lanes() == self.lanes)
        return False

    def work(self) -> int:
        """The cost of one step of its `rows`."""
        step = self.steps.step
        moved = sum(1 for _ in ir.find(step.statements, (ir.Load, ir.Store)))
        return _step_work(step, self.lanes, moved) + self.steps.transposed * costs.TRANSPOSE_WORK


class RegisterKernels:
    """Those for the steps of `level` in `plan`, on a processor with vectors of `vector_bytes`."""

    def __init__(self, plan: ir.Plan, level: Level, vector_bytes: int) -> None:
        self._plan, self._level = plan, level
        real_bytes = max((np.dtype(dtype).itemsize for dtype in plan.floats), default=8)
        self._most_lanes = vector_bytes // real_bytes
        self._lanes = min(plan.lanes, self._most_lanes)

    @functools.cached_property
    def by_rows(self) -> RegisterKernel | None:
        """The one in which rows take turns. It is of use only if its step `is_valid`."""
        with contextlib.suppress(NotStraightError):
            return RegisterKernel(RegisterSteps(self._plan, self._level, self._lanes), self._lanes)
        return None

    @functools.cached_property
    def in_lanes(self) -> RegisterKernel | None:
        """The one in which each row has a lane."""
        with contextlib.suppress(NotStraightError):
            if self._level.body.rows:
                return RegisterKernel(RegisterSteps(self._plan, self._level, 1), self._most_lanes)
        return None

    def cheapest(
        self, rows: int, length: int, block: int, own: int, products: int
    ) -> RegisterKernel | None:
        """The one for `length` steps of `rows`; None if `plan` is as good, with its `block`.

        `own` and `products` are the `step_work` of a row.
        """
        elements = own // costs.ELEMENT_WORK
        if elements > MOST_STATEMENTS * self._lanes or (by_rows := self.by_rows) is None:
            return None
        step = by_rows.steps.step
        together = min(rows, block)
        accesses = step.accesses + _ROW_INSTRUCTIONS
        plain = _step_work(step, self._lanes, accesses, together, costs.RELOAD_WORK)
        work: dict[RegisterKernel | None, int] = {None: plain * rows // together}
        if step.is_valid:
            work[by_rows] = rows * by_rows.work()
        # A rough figure comes first, since a wide step takes long to write out.
        moved = sum(x.used for x in ir.find(step.statements, (ir.Load, ir.Store)))
        blocks = -(-rows // self._most_lanes)
        roughly = blocks * moved * costs.TRANSPOSE_WORK
        if roughly < work[None] and elements <= MOST_STATEMENTS and (in_lanes := self.in_lanes):
            work[in_lanes] = blocks * in_lanes.work()
        build = costs.BUILD_WORK // length + costs.LEAST_GAIN * (work[None] + rows * products)
        return min(work, key=lambda x: work[x] + (build if x else 0))


def _step_work(step: StraightStep, lanes: int, accesses: int, rows: int = 1, delay: int = 0) -> int:
    """The cost of `step` for `rows` that overlap. Their states arrive after a `delay`."""
    issued = rows * (step.instructions + accesses) * costs.VECTOR_WORK
    waited = step.chain * costs.WAITING_WORK + delay
    return max(issued, waited) + rows * step.calls * lanes * costs.CALL_WORK
