"""A Python loop over a free axis, as three recorded **passes** through its body.

The second pass stands for all steps after the first. The third must do the same, and what it reads
in place of the second's tensors shows what goes from step to step.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from odin.frontends.torch.program import Custom, PlainNumber, Ref, Step, refs, replaced
from odin.graph.sizes import Dim, Symbol

PASSES = 3
AnyStep = Step | Custom
FAR_BACK = (
    "it takes a tensor from a list, or keeps one for several steps without using it. "
    "Keep that in one tensor, and shift it with torch.cat"
)


@dataclasses.dataclass(eq=False)
class PythonLoop:
    """A loop of `count` steps, which `index` counts.

    Attributes:
        starts: the position of each pass among the recorded steps, and then that of the end.
        later: for each slot that the second pass reads or makes, the same of the third.
        histories: for each slot that holds a value from all steps, that of the first two passes.
        lasts: the slots that are read after the loop.
    """

    index: Symbol
    count: Dim
    place: str
    starts: list[int]
    later: dict[int, int] = dataclasses.field(default_factory=dict)
    histories: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    lasts: set[int] = dataclasses.field(default_factory=set)

    @property
    def running(self) -> int:
        """The number of the pass that is running, from 0. After the loop it is `PASSES`."""
        return len(self.starts) - 1

    def steps(self, recorded: Sequence[AnyStep], number: int) -> Sequence[AnyStep]:
        """Those of one pass."""
        return recorded[self.starts[number] : self.starts[number + 1]]


class Alignment(NamedTuple):
    """For each slot of the second pass: the same of the first, and where that first uses it."""

    earlier: dict[int, int]
    used_at: dict[int, int]


def made_by(steps: Sequence[AnyStep]) -> set[int]:
    """The slots that these steps make. A write in place makes none."""
    plain = (x for x in steps if isinstance(x, Step) and x.kind in ("new", "view"))
    return {slot for step in plain for slot, _ in step.results}


def slots_of(step: AnyStep) -> list[int]:
    """Those that a step reads, and then those that it gives."""
    if isinstance(step, Custom):
        return [*(x.slot for x in step.inputs), *step.outputs]
    return [*(x.slot for x in refs((step.args, step.options))), *(i for i, _ in step.results)]


def _form(step: AnyStep) -> Any:
    """What is the same in a step that does the same to other tensors."""
    if isinstance(step, Custom):
        return step.place, len(step.inputs), len(step.outputs)
    arguments = replaced((step.args, step.options), Ref, lambda x: x._replace(slot=0))
    arguments = replaced(arguments, PlainNumber, lambda x: x._replace(position=0))
    return step.name, step.kind, arguments, [dtype for _, dtype in step.results]


def paired(pairs: dict[int, int], a: AnyStep, b: AnyStep) -> bool:
    """Whether `b` does what `a` does, to the slots that go with a's. If so, `pairs` gains those."""
    if _form(a) != _form(b):
        return False
    both = list(zip(slots_of(a), slots_of(b), strict=True))
    found = dict(both)
    if any(found[i] != j or pairs.get(i, j) != j for i, j in both):
        return False
    pairs |= found
    return True


def repeated(second: Sequence[AnyStep], third: Sequence[AnyStep]) -> dict[int, int]:
    """The `later` of a loop. Raises NotImplementedError unless one step can stand for all."""
    later: dict[int, int] = {}
    if len(second) != len(third) or not all(map(paired, [later] * len(third), second, third)):
        raise NotImplementedError(
            "its steps after the first do not all do the same. Choose with torch.where, take "
            "numbers from `enumerate` or `range`, and stack a list before you read it again"
        )
    made = made_by(second)
    if any(new not in later for old, new in later.items() if old not in made):
        raise NotImplementedError(FAR_BACK)
    return later


def same_line(first: Sequence[AnyStep], second: Sequence[AnyStep]) -> dict[int, int]:
    """For slots that the second pass makes, those that the same op of the same line makes first."""

    def by_line(steps: Sequence[AnyStep]) -> dict[Any, int]:
        plain = [x for x in steps if isinstance(x, Step)]
        return {(x.place, x.name, i): y[0] for x in plain for i, y in enumerate(x.results)}

    earlier = by_line(first)
    return {slot: earlier[key] for key, slot in by_line(second).items() if key in earlier}


def aligned(
    first: Sequence[AnyStep], second: Sequence[AnyStep], later: dict[int, int]
) -> Alignment | None:
    """Find the second pass in the first, which may also make first values, such as zeros.

    None if the first step is another than the rest.
    """
    earlier: dict[int, int] = {}
    used_at: dict[int, int] = {}
    own: set[int] = set()  # made by the steps that only the first pass has
    count = 0
    for position, step in enumerate(first):
        if count < len(second) and paired(earlier, second[count], step):
            used_at = dict.fromkeys(slots_of(second[count]), position) | used_at
            count += 1
            continue
        target = slots_of(step)[-1:] if isinstance(step, Custom) else slots_of(step)[:1]
        is_new = isinstance(step, Step) and step.kind == "new"
        if is_new or own.issuperset(target):
            own |= made_by([step])
        elif not (isinstance(step, Step) and step.kind == "view"):
            return None
    made = made_by(second)
    if count < len(second) or any(earlier[new] != x for x, new in later.items() if x not in made):
        return None
    return Alignment(earlier, used_at)
