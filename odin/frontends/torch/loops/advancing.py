"""Take a loop from an observed step to a later one: the tensors to start from, and what is left."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from odin.frontends.torch.loops.elements import Part
from odin.frontends.torch.loops.observing import Observation
from odin.frontends.torch.loops.refusals import RefusalError
from odin.frontends.torch.loops.step import Wiring

_TABLE = 1 << 20  # elements, above which an invariant is taken to stay as it is
_OVERLAP = "it changes a tensor in place whose memory it also reads in another way. Clone one"
_VIEW = "it collects a tensor that shares its memory with another, which a copy would not. Clone it"
_ORDER = (
    "it reads or writes a tensor at times other than t and the few before. Keep those as states"
)


class Advance:
    """The `steps` that come after the `observed` one."""

    def __init__(self, observed: Observation, wiring: Wiring, steps: int) -> None:
        self.steps, self._observed, self._wiring = steps, observed, wiring
        self._elements = {observed.numbers[id(x.tensor)]: x for x in observed.elements.all}
        written = [self._elements.get(i) for i in wiring.writes]
        self._written = [x for x in written if isinstance(x, Part)]
        if wiring.in_place or self._written:
            self._check_writes()
        self._check_copies([observed.tensors[i] for i in wiring.outputs if i not in wiring.writes])

    def _check_copies(self, collected: list[torch.Tensor]) -> None:
        """A kernel gives copies, which a later write to an input or to another one would miss."""
        observed = self._observed
        if any(x.is_leaf and x.requires_grad for x in collected):
            raise RefusalError(
                "it collects tensors that it has made to get a gradient of their own"
            )
        inputs = [observed.tensors[i] for i in self._wiring.invariants]
        inputs += [x.tensor for x in observed.elements.all]
        memories = {_memory(x) for x in collected if x.numel()}
        nexts = [new for old, new, _ in observed.changes.states if _memory(old) in memories]
        if not memories.isdisjoint(map(_memory, inputs)) or _overlap([*collected, *nexts]):
            raise RefusalError(_VIEW)

    def _check_writes(self) -> None:
        tensors, wiring = self._observed.tensors, self._wiring
        targets = [*(tensors[i] for i in wiring.in_place), *(x.source for x in self._written)]
        held = [tensors[i] for i in [*wiring.starts, *wiring.invariants] if i not in self._elements]
        for element in self._elements.values():
            held += [element.source] if isinstance(element, Part) else element.values
        distinct = {id(x): x for x in held if isinstance(x, torch.Tensor) and x.numel()}
        memories = list(map(_memory, distinct.values()))
        if any(memories.count(_memory(x)) > 1 for x in targets):
            raise RefusalError(_OVERLAP)
        for part in self._observed.elements.parts:
            if any(part.source is tensors[i] for i in wiring.in_place):
                raise RefusalError(_OVERLAP)
        if any(x.source is tensors[i] for x in self._written for i in wiring.invariants):
            raise RefusalError(_OVERLAP)
        for part in self._written:
            self._check_order(part)

    def _check_order(self, written: Part) -> None:
        """No step may read as a sequence what an earlier one has written."""
        stride = written.stride(self.steps + 1)
        if abs(stride) < written.width or not written.source.stride(written.axis):
            raise RefusalError(_ORDER)
        sequences = [self._elements[i] for i in self._wiring.sequences]
        for part in self._observed.elements.parts:
            if part.source is written.source and part is not written:
                ahead = (part.values[0] - written.values[0]) / stride
                is_clear = ahead >= 1 if part in sequences else ahead <= -1 or ahead >= 1
                is_like = (part.axis, part.width) == (written.axis, written.width)
                if not (is_clear and is_like and part.stride(self.steps + 1) == stride):
                    raise RefusalError(_ORDER)

    def sequence(self, position: int) -> torch.Tensor:
        """One of the sequences, with time on axis 0."""
        element = self._elements[self._wiring.sequences[position]]
        sequence = element.sequence(self.steps)
        return _lasting(sequence) if isinstance(element, Part) else sequence

    def starts(self) -> list[torch.Tensor]:
        """The first value of each state."""
        return [_lasting(self._observed.tensors[i]) for i in self._wiring.starts]

    def invariants(self) -> list[torch.Tensor]:
        """The tensors that are the same at each step."""
        tensors = [self._observed.tensors[i] for i in self._wiring.invariants]
        return [
            x if type(x) is torch.nn.Parameter or x.numel() > _TABLE else _lasting(x)
            for x in tensors
        ]

    def commit(
        self,
        finals: Sequence[torch.Tensor],
        stacks: Sequence[torch.Tensor],
        unstack: Callable[[torch.Tensor], Sequence[torch.Tensor]],
    ) -> None:
        """Leave behind what Python would, given the last states and the stacked outputs."""
        observed, wiring = self._observed, self._wiring
        tensors, changes = observed.tensors, observed.changes
        successors = {id(pair.new) for pair in changes.pairs}
        last = {}
        for number, final in zip(wiring.starts, finals, strict=True):
            if id(tensors[number]) in successors:
                last[id(tensors[number])] = final
            elif number in wiring.in_place:
                tensors[number].copy_(final)
        stacked = dict(zip(wiring.outputs, stacks, strict=True))
        for number in wiring.writes:
            self._elements[number].write(stacked.pop(number))  # type: ignore[attr-defined]
        columns = {id(tensors[number]): unstack(stack) for number, stack in stacked.items()}
        for holder, items in changes.grown:
            holder.extend(self._repeated(items, columns))
        changes.repeat(lambda x: last.get(id(x), x))
        for cell, counter in observed.counters:
            cell.cell_contents = counter.values[self.steps]

    def _repeated(self, items: list[Any], columns: dict[int, Sequence[torch.Tensor]]) -> Any:
        """The `items` that one step has appended, for all steps."""
        if all(id(x) in columns for x in items):
            return [x for row in zip(*[columns[id(x)] for x in items], strict=True) for x in row]

        def at(step: int) -> list[Any]:
            def leaf(x: Any) -> Any:
                return columns[id(x)][step] if id(x) in columns else x

            return list(self._observed.changes.rebuilt(items, leaf, {}))

        return [x for step in range(self.steps) for x in at(step)]


def _lasting(x: torch.Tensor) -> torch.Tensor:
    """A copy for the gradient to read. PyTorch may not need `x`, so the model may write into it."""
    return x.clone() if torch.is_grad_enabled() else x


def _memory(x: torch.Tensor) -> int:
    return int(x.untyped_storage().data_ptr())


def _overlap(tensors: list[torch.Tensor]) -> bool:
    """Whether two of them have an element in common."""
    memories = list(map(_memory, tensors))
    marks: dict[int, torch.Tensor] = {}
    for x, memory in zip(tensors, memories, strict=True):
        if memories.count(memory) > 1:
            whole = marks.setdefault(
                memory, torch.zeros(len(x.untyped_storage()), dtype=torch.bool)
            )
            own = whole.as_strided(x.shape, x.stride(), x.storage_offset())
            if own.any():
                return True
            own.fill_(True)
    return False
