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

from odin.frontends.torch.importing.objects import Objects, contents
from odin.frontends.torch.importing.passes import FAR_BACK, PASSES, PythonLoop
from odin.frontends.torch.importing.recorder import ModuleRecorder
from odin.frontends.torch.importing.sizes import concrete
from odin.frontends.torch.loops import following
from odin.frontends.torch.places import as_text, is_cells, place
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


class Stepper:
    """Gives out the numbers of the steps, for the loops of one run of `module`.

    Attributes:
        bodies: the `for` statements that are running.
        seen: what they reach, after each pass of the latest loop.
        requirements: what the lengths of the loops must meet.
    """

    def __init__(self, recorder: ModuleRecorder, module: Any, peeled: Peeled) -> None:
        self.recorder, self._module, self._peeled = recorder, module, peeled
        self._integers: set[int] = set()
        self._given = 0  # how many indices
        self.walk: Walk | None = None
        self.bodies: list[following.Loop] = []
        self.seen: list[Objects] = []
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
        for _ in range(PASSES):
            yield recorder.number(sizes.of_atom(loop.index) + front)
            loop.count = walk.count - front - back  # a `zip` may have shortened it
            recorder.end_pass(loop)
            self.seen.append(Objects(self._module, self._locals(), self._globals()))
        self._check_objects(loop)
        self._integers |= self.seen[0].integers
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
        is_plain = given == self._given and not isinstance(items, itertools.repeat)
        if walk and is_plain and walk.advanced.setdefault(items, walk.turn) != walk.turn:
            self.recorder.refuse(_ITERATOR)
        return item

    def horizon(self) -> int:
        """The largest integer that the module's Python holds or names, up to a limit.

        Should it count its steps in a way that is not seen, that would likely show by this step.
        """
        constants = [code.co_consts for code in self.recorder.ran]
        named = nest.flatten([constants, [*self._globals().values()]])
        found = self._integers | {abs(x) for x in named if type(x) is int}
        return max((n for n in found if n <= _FARTHEST), default=0)

    def _locals(self) -> dict[str, Any]:
        """Those of the running bodies. A comprehension has no body, but takes them from outside."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        frame = next((x for x in frames if is_cells(x.f_code.co_filename)), sys._getframe())
        found = {name: x for name, x in frame.f_locals.items() if name in frame.f_code.co_freevars}
        for body in self.bodies:
            found.update(contents(body.cells.items()))
        return found

    def _globals(self) -> dict[str, Any]:
        """Those that the module's Python has named so far, each under its module."""
        return {
            f"{scope.get('__name__')}.{name}": scope[name]
            for code, scope in list(self.recorder.ran.items())
            for name in code.co_names
            if name in scope
        }

    def has_grown(self, items: Any) -> bool:
        """Whether `items` may be a list that gains items at each step, as far as is known yet."""
        lengths = {len(seen.lists[id(items)]) for seen in self.seen if id(items) in seen.lists}
        return isinstance(items, list | collections.deque) and len(lengths) == len(self.seen)

    def _check_objects(self, loop: PythonLoop) -> None:
        before, after = self.seen[-2:]
        for path in before.changed_numbers(after):
            self.recorder.refuse(_COUNTER.format(path), loop.place)
        for slot in map(self.recorder.slot_of, before.in_moving_places(after)):
            if slot is not None and loop.later.get(slot) == slot:
                self.recorder.refuse(FAR_BACK, loop.place)
