"""The stages of a loop's body, as the fuser finds them for one row."""

import math
from collections.abc import Mapping

import numpy as np

from odin.graph import costs, sizes
from odin.graph.dtypes import INT8
from odin.graph.loops.analysis import AFTER, STEP
from odin.graph.primitives.elementwise import MULTIPLY
from odin.graph.primitives.leaves import ARGUMENT
from odin.graph.primitives.movement import BROADCAST, CONCAT, PAD, RESHAPE, TRANSPOSE, offsets
from odin.graph.primitives.reductions import SUM
from odin.graph.primitives.scan import SCAN
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor
from odin.native.loop.body import Body, is_shared_product
from odin.native.loop.in_place import COMMIT
from odin.native.loop.interleaving import INTERLEAVE
from odin.native.loop.overlap_adding import OVERLAP_ADD
from odin.native.lower.fuser import Fuser, Nest, Stage, StageIndex, Write
from odin.native.lower.nests import COMBINE

_LONG_STEP, _MOST_WRITES = 300, 12


class Stages(Fuser):
    """Element-wise nodes and views are lazy. Sums, joins and paddings write their inputs."""

    def __init__(self, body: Body) -> None:
        self.body, loop, phase = body, body.loop, body.phase
        roots = [
            (STEP, Write(y, ("next", i), last=True))
            for i, y in enumerate(loop.nexts)
            if y.op is not COMMIT
        ]
        roots += [
            (max(phase[y], STEP), Write(y, ("output", i))) for i, y in enumerate(loop.outputs)
        ]
        for i, y in enumerate(loop.totals):
            if y not in body.shared_totals:
                roots.append((max(phase[y], STEP), Write(y, ("total", i), SUM)))
            elif y.op is SUM:
                roots.append(
                    (max(phase[y], STEP), Write(y.inputs[0], ("total", i), SUM, y.attrs["axes"]))
                )
        nodes = [
            x for x in body.order if x.inputs and not (x.op is SUM and x in body.shared_totals)
        ]
        whole = (*body.products, *body.inner)
        in_memory = [x for node in whole for x in node.inputs if x.op is not ARGUMENT]
        # The lanes of a row's own product run along the rows of its right operand.
        in_memory += [x.inputs[1] for x in nodes if x.op.product and x.inputs[1].op is TRANSPOSE]
        # By the time of `AFTER`, the states that these came from are gone.
        late = (x for node in body.order if phase[node] == AFTER for x in node.inputs)
        super().__init__(
            nodes, phase, roots, in_memory + [x for x in late if x.inputs and phase[x] == STEP]
        )
        for node in (x for x in nodes if x.op is OVERLAP_ADD):  # whichever part is first clears it
            when, position = min(self.written[node])
            nest = self.stages[when][position]
            assert isinstance(nest, Nest)
            first = next(i for i, write in enumerate(nest.writes) if write.target is node)
            nest.writes[first] = nest.writes[first]._replace(clears=True)

    def takes_all_rows(self, stage: Stage) -> bool:
        """Whether a stage works on the rows of a block at once."""
        if isinstance(stage, Nest):
            return False
        return self.body.inner[stage].has_products if stage.op is SCAN else is_shared_product(stage)

    def overwrites(self, i: int) -> bool:
        """Whether state `i` can be written over itself: nothing reads an element once it is."""
        old, new = self.body.loop.carries[i], self.body.loop.nexts[i]
        if new.op is COMMIT:
            return True
        (here,) = self.written["next", i]
        nest = self.stages[STEP][here[1]]
        assert isinstance(nest, Nest)
        aligned = (self.loads(x.source, x.target is x.source).get(old, True) for x in nest.writes)
        return max(self.read_at[old], default=here) <= here and all(aligned)

    @property
    def is_long(self) -> bool:
        """Whether the step is compiled in parts."""
        return len(self.body.order) > _LONG_STEP

    def may_join(self, position: StageIndex, nest: Nest, loads: Mapping[Tensor, bool]) -> bool:
        return not self.is_long or len(nest.writes) < _MOST_WRITES

    def may_repeat(self, node: Tensor) -> bool:
        """So is a large argument times a few numbers: memory is slower than a multiplication."""
        large = [x for x in node.inputs if x.op is not BROADCAST]
        scales = node.op is MULTIPLY and len(large) == 1 and large[0].op is ARGUMENT
        widens = any(x.dtype == INT8 for y in (node, *large) for x in y.inputs)
        return node.op.view or (scales and self._is_large(node)) or (widens and len(large) == 1)

    def rank(self, item: Write | Tensor) -> float:
        """A state changes in place only after all else has read it.

        Just before that come copies of large states, which so join a nest that reads them anyway.
        """
        if isinstance(item, Tensor):
            return math.inf if item.op is COMMIT else super().rank(item)
        is_copy = item.source in self.body.loop.carries and not isinstance(item.target, Tensor)
        is_late = is_copy and not item.last and self._is_large(item.source)
        return len(self.body.order) * 2 if is_late else super().rank(item)

    def _is_large(self, node: Tensor) -> bool:
        size = sizes.estimate(self.shape(node)) * np.dtype(node.dtype).itemsize
        return 2 * size >= costs.CACHED_STATE

    def shape(self, node: Tensor) -> Dims:
        return tuple(size for size in self.body.local(node) if size != 1)

    def is_lazy(self, node: Tensor) -> bool:
        if node.op is RESHAPE:
            return self.shape(node) == self.shape(node.inputs[0])
        return node.op.elementwise or node.op.view or not node.inputs

    def writes(self, node: Tensor) -> list[Write] | None:
        x = node.inputs[0]
        if node.op in COMBINE:
            return [Write(x, node, node.op, node.attrs["axes"], clears=True)]
        if node.op is CONCAT:
            parts = zip(node.inputs, offsets(node), strict=True)
            return [Write(x, node, window=(node.attrs["axis"], start, 1)) for x, start in parts]
        if node.op is INTERLEAVE:
            axis, step = node.attrs["axis"], len(node.inputs)
            return [Write(x, node, window=(axis, i, step)) for i, x in enumerate(node.inputs)]
        if node.op is OVERLAP_ADD:
            places = zip(node.inputs, node.attrs["windows"], strict=True)
            return [Write(x, node, SUM, window=(node.attrs["axis"], *at)) for x, at in places]
        if node.op is PAD:
            window = node.attrs["axis"], node.attrs["start"], node.attrs["step"]
            return [Write(x, node, window=window, clears=True)]
        return [Write(x, node, flat=True)] if node.op is RESHAPE else None
