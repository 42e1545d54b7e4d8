"""Which steps of a Python loop over a free axis really run.

Those are three passes, which stand for all steps. A few steps at either end may do something else,
as after `if t == length - 1`. They are **peeled** off: they run before or after the loop.
"""

import collections
import dataclasses
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from odin.frontends.torch.importing.passes import FAR_BACK, PASSES, PythonLoop
from odin.frontends.torch.importing.recorder import ModuleRecorder
from odin.frontends.torch.importing.sizes import concrete
from odin.frontends.torch.loops import following
from odin.frontends.torch.places import as_text, is_cells, place
from odin.frontends.torch.snapshot import Snapshot
from odin.graph import sizes
from odin.graph.requirements import Requirement
from odin.graph.sizes import Dim
from odin.utils import nest

Peeled = Mapping[int, tuple[int, int]]  # by the number of a loop: steps at its start and end
_FARTHEST = 2048
_NESTED = "a loop over a free axis runs inside another. Fix one of the two axes in `shapes`"
_ITERATOR = "its steps take items from a Python iterator or list. Index a tensor with the step"
_COUNTER = "the Python value `{}` changes from step to step. Use `enumerate`, or a tensor"


@dataclasses.dataclass
class Walk:
    """A loop of `count` steps. Its body is running for the time `turn`, as the step `index`."""

    count: Dim
    place: str
    turn: int = 0
    index: Any = 0
    advanced: dict[Iterator[Any], int] = dataclasses.field(default_factory=dict)  # at which turn
    along: list[Any] = dataclasses.field(default_factory=list)  # iterators over its own axis


class Stepper:
    """Gives out the numbers of the steps, for the loops of one run of `module`.

    Attributes:
        bodies: the `for` statements that are running.
        seen: what they reach, before the second and the third pass of the latest loop.
        requirements: what the lengths of the loops must meet.
    """

    def __init__(self, recorder: ModuleRecorder, module: Any, peeled: Peeled) -> None:
        self.recorder, self._module, self._peeled = recorder, module, peeled
        self._integers: set[int] = set()
        self._given = 0  # how many indices
        self.walk: Walk | None = None
        self.bodies: list[following.Loop] = []
        self.seen: list[Snapshot] = []
        self.requirements: list[Requirement] = []

    def indices(self, count: Dim) -> Iterator[Any]:
        """Those of a sequence. It goes along with a loop that is just starting, as in `zip`."""
        if self.walk is not None:
            yield from self._along(self.walk, count)
            return
        walk = self.walk = Walk(count, place())
        for index in self._steps(walk):
            walk.index = index
            self._given += 1
            yield index
            walk.turn += 1
        self.walk = None

    def _steps(self, walk: Walk) -> Iterator[Any]:
        recorder = self.recorder
        front, back = self._peeled.get(len(recorder.loops), (0, 0))
        yield from range(front)
        loop, self.seen = recorder.begin_loop(walk.count - front - back), []
        variables: dict[str, Any] = {}
        for done in range(1, PASSES + 1):
            yield recorder.number(sizes.of_atom(loop.index) + front)
            loop.count = walk.count - front - back  # a `zip` may have shortened it
            recorder.end_pass(loop)
            variables.update(self._locals())
            if done < PASSES:
                self.seen.append(recorder.snapshot({"": variables, "self": self._module}))
        self._check_changes(loop, walk)
        self._integers |= self.seen[0].integers()
        yield from (recorder.number(walk.count - left) for left in range(back, 0, -1))
        if front or back:
            message = f"the loop at {as_text(walk.place)} needs {front + back} steps or more"
            self.requirements.append(Requirement(front + back, walk.count, False, message))

    def _along(self, walk: Walk, count: Dim) -> Iterator[Any]:
        if concrete(self.recorder.number(count - walk.count)):
            walk.count = sizes.minimum(count, walk.count)
        else:
            message = f"the lengths {{}} and {{}} must agree, in the loop at {as_text(walk.place)}"
            pair = walk.count, count
            self.requirements.append(Requirement(*pair, True, message, pair))
        for turn in itertools.takewhile(lambda _: self.walk is walk, itertools.count()):
            if turn != walk.turn:
                raise NotImplementedError(_NESTED)
            self._given += 1
            yield walk.index

    def next(self, items: Iterator[Any], *default: Any) -> Any:
        """`next`. An iterator that lasts for several steps must go along the loop's axis."""
        given = self._given
        item = next(items, *default)
        walk = self.walk
        if walk and (given < self._given or isinstance(items, itertools.repeat)):
            walk.along.append(items)
        elif walk and walk.advanced.setdefault(items, walk.turn) != walk.turn:
            self.recorder.refuse(_ITERATOR)
        return item

    def horizon(self) -> int:
        """The largest integer that the module's Python holds or names, up to a limit.

        Should it count its steps in a way that is not seen, that would likely show by this step.
        """
        constants = nest.flatten([code.co_consts for code in self.recorder.ran])
        found = self._integers | {abs(x) for x in constants if type(x) is int}
        return max((n for n in found if n <= _FARTHEST), default=0)

    def _locals(self) -> dict[str, Any]:
        """Those of the running bodies. A comprehension has no body, but takes them from outside."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        frame = next((x for x in frames if is_cells(x.f_code.co_filename)), sys._getframe())
        found = {name: x for name, x in frame.f_locals.items() if name in frame.f_code.co_freevars}
        for body in self.bodies:
            found |= body.values()
        return found

    def has_grown(self, items: Any) -> bool:
        """Whether `items` may be a list that gains items at each step, as far as is known yet."""
        lengths = {len(held) for seen in self.seen if (held := seen.held(items)) is not None}
        return isinstance(items, list | collections.deque) and len(lengths) == len(self.seen)

    def _check_changes(self, loop: PythonLoop, walk: Walk) -> None:
        """Three passes may not show the effect of what the last one has changed in Python."""
        before, moving = self.seen[-1], {}
        iterators = [x.iterable for x in self.bodies if hasattr(x.iterable, "__next__")]
        headers = {(id(x), None) for x in (*walk.along, *iterators)}
        for change in before.differences():
            holder = change.holder
            if isinstance(holder, list | collections.deque):
                moving[id(holder)] = holder
            is_own = (id(holder), None) not in headers and before.is_held(holder, headers)
            if change.is_of_values and is_own:
                counter = _COUNTER.format(before.name(holder, change.key))
                self.recorder.refuse(
                    _ITERATOR if hasattr(holder, "__next__") else counter, loop.place
                )
        # Two steps may both read an item, though they read different places of a list.
        for holder in moving.values():
            items = nest.flatten(before.held(holder))
            counts = collections.Counter(map(id, items))
            twice = [x for x in items if counts[id(x)] > 1 or not isinstance(holder, list)]
            for slot in map(self.recorder.slot_of, twice):
                if slot is not None and loop.later.get(slot) == slot:
                    self.recorder.refuse(FAR_BACK, loop.place)
