"""The tensors that a step takes from sequences, as `x[:, t]`, and those sequences as wholes."""

import dataclasses
import itertools
import operator
from typing import Any

import torch

from odin.frontends.torch.loops.varying import Horizon, Varying, holds_varying

NOT_PLAIN = "a tensor is not a dense one on the CPU. On a GPU, use TorchRNN"
_RANGE = "an index is out of range at a later step"
_WIDTH = "it takes a slice whose length changes from step to step. Give it one length, with a mask"
_UNLIKE = "its items differ in shape or kind. Pad them to one shape"


@dataclasses.dataclass(eq=False)
class Element:
    """`tensor` is `values[0]`, and so many steps later it is `values[i]`: a tensor or a number."""

    tensor: torch.Tensor
    values: list[Any]

    def sequence(self, steps: int) -> torch.Tensor:
        """Its values in the `steps` after the observed one, along a new axis 0."""
        values = self.values[1 : steps + 1]
        if isinstance(values[0], torch.Tensor):
            return torch.stack(values)
        return torch.tensor(values, dtype=self.tensor.dtype)


@dataclasses.dataclass(eq=False)
class Part(Element):
    """An element whose `values` are positions on an `axis` of `source`, or starts of windows."""

    source: torch.Tensor
    axis: int
    width: int

    def sequence(self, steps: int) -> torch.Tensor:
        stride = self.stride(steps + 1)
        if not stride:
            return self._windows()[torch.tensor(self.values[1 : steps + 1])]
        return self._region(steps, stride) if stride > 0 else self._region(steps, stride).flip(0)

    def write(self, sequence: torch.Tensor) -> None:
        """Put into `source` what `sequence` would take from it."""
        stride = self.stride(len(sequence) + 1)
        self._region(len(sequence), stride).copy_(sequence if stride > 0 else sequence.flip(0))

    def stride(self, count: int) -> int:
        """The distance between its first `count` positions, or 0 if there is no one distance."""
        first, stride = self.values[0], self.values[1] - self.values[0]
        even = range(first, first + count * stride, stride or 1)
        return stride if self.values[:count] == list(even) else 0

    def follows(self, other: "Part") -> bool:
        """Whether it is at each step where `other` was a step before."""
        if self.source is not other.source or (self.axis, self.width) != (other.axis, other.width):
            return False
        return all(map(operator.eq, self.values[1:], other.values))

    def _region(self, steps: int, stride: int) -> torch.Tensor:
        low, high = sorted([self.values[1], self.values[steps]])
        return self._windows()[low : high + 1 : abs(stride)]

    def _windows(self) -> torch.Tensor:
        if self.width == 1:
            return self.source.movedim(self.axis, 0)
        windows = self.source.unfold(self.axis, self.width, 1)
        return windows.movedim(self.axis, 0).movedim(-1, self.axis + 1)


class Elements:
    """Those of one step. The caller keeps the calls in here from being observed."""

    def __init__(self, horizon: Horizon) -> None:
        self.all: list[Element] = []
        self.parts: list[Part] = []
        self._horizon = horizon

    def listed(self, tensors: list[Any]) -> torch.Tensor:
        """A tensor that is each of `tensors` in turn."""
        kinds = [
            isinstance(x, torch.Tensor) and (x.shape, x.dtype, x.requires_grad) for x in tensors
        ]
        self._horizon.keep_equal(kinds, _UNLIKE)
        if not is_plain(tensors[0]):
            self._horizon.limit(1, NOT_PLAIN)
            return tensors[0]
        # A view, since the step may also come by the tensor itself in another way.
        self.all.append(Element(tensors[0][...], tensors))
        return self.all[-1].tensor

    def number(self, number: Varying, dtype: torch.dtype) -> torch.Tensor:
        """A tensor without axes that is `number`."""
        values = number.coming()
        self.all.append(Element(torch.tensor(values[0], dtype=dtype), values))
        return self.all[-1].tensor

    def indexed(self, x: torch.Tensor, index: Any) -> tuple[torch.Tensor, tuple[Any, ...]] | None:
        """A part of `x`, and an index that gives `x[index]` from it, if one entry is the time."""
        index = index if type(index) is tuple else (index,)
        at = [i for i, entry in enumerate(index) if holds_varying(entry)]
        if len(at) != 1 or not is_plain(x) or not all(map(_is_simple, index)):
            return None
        before, entry, after = index[: at[0]], index[at[0]], index[at[0] + 1 :]
        if any(other is ... for other in before):
            axis = x.ndim - 1 - sum(map(_axes_taken, after))
        else:
            axis = sum(map(_axes_taken, before))
        if not 0 <= axis < x.ndim:
            return None
        rest: tuple[Any, ...]
        if type(entry) is list:  # `[t]`, which keeps the axis unless other arrays pair up with it
            is_alone = not any(isinstance(i, list | torch.Tensor) for i in (*before, *after))
            positions = self._positions(entry[0], x.shape[axis]) if is_alone else []
            width, rest = 1, (None,)
        elif type(entry) is not slice:
            positions, width, rest = self._positions(entry, x.shape[axis]), 1, ()
        else:
            positions, width = self._windows(entry, x.shape[axis])
            rest = (None,) if width == 1 else (slice(None),)
        if not positions:
            return None
        return self._part(x, axis, width, positions), (*before, *rest, *after) or (...,)

    def _positions(self, entry: Varying, size: int) -> list[int]:
        values = entry.coming()
        if min(values) < -size or max(values) >= size:
            values = list(itertools.takewhile(lambda i: -size <= i < size, values))
            self._horizon.limit(max(len(values), 1), _RANGE)
        return [int(i) % size for i in values]

    def _windows(self, entry: slice, size: int) -> tuple[list[int], int]:
        steps = self._horizon.steps
        ends = [
            x.coming() if type(x) is Varying else [x] * steps for x in (entry.start, entry.stop)
        ]
        spans = [range(size)[start:stop] for start, stop in zip(*ends, strict=True)]
        self._horizon.keep_equal(list(map(len, spans)), _WIDTH)
        return [span.start for span in spans] if spans[0] else [], len(spans[0])

    def _part(self, x: torch.Tensor, axis: int, width: int, positions: list[int]) -> torch.Tensor:
        steps = self._horizon.steps
        for part in self.parts:
            is_like = part.source is x and (part.axis, part.width) == (axis, width)
            if is_like and part.values[:steps] == positions[:steps]:
                return part.tensor
        tensor = x.select(axis, positions[0]) if width == 1 else x.narrow(axis, positions[0], width)
        self.parts.append(Part(tensor, positions, x, axis, width))
        self.all.append(self.parts[-1])
        return tensor


def is_plain(x: torch.Tensor) -> bool:
    """Whether a kernel can take this tensor, as far as its place and its kind go."""
    is_dense = x.layout is torch.strided and not x.is_nested and not x.is_quantized
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and is_dense


def has_list(index: Any) -> bool:
    """Whether an index holds a list, and so gives a copy."""
    return type(index) is list or (type(index) is tuple and list in map(type, index))


def _is_simple(entry: Any) -> bool:
    """Whether an entry of an index is one whose axes are known, and its time a whole number."""
    if type(entry) is slice:
        bounds = [x for x in (entry.start, entry.stop) if x is not None]
        return not holds_varying(entry) or (entry.step is None and all(map(_is_whole, bounds)))
    if isinstance(entry, torch.Tensor):
        return entry.dtype is not torch.uint8 and (entry.ndim > 0 or entry.dtype is not torch.bool)
    if type(entry) is list:
        return all(type(i) is int for i in entry) or (len(entry) == 1 and _is_whole(entry[0]))
    return entry is None or entry is ... or _is_whole(entry)


def _is_whole(x: Any) -> bool:
    value = x.values[0] if type(x) is Varying else x
    return not isinstance(value, bool | torch.Tensor) and hasattr(value, "__index__")


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and entry.dtype is torch.bool:
        return int(entry.ndim)
    return 0 if entry is None else 1
