"""The ring buffers of a stream in Python. Users see each as a plain state, made when they ask."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from odin.graph.streaming.rings import Past, next_slots

COPIES = 2  # so the states after one call are still there after the next


class RingBuffers:
    """The `arrays` for `pasts`, by name, which start from `states`. `feeds` names their outputs."""

    def __init__(
        self, pasts: Mapping[str, Past], feeds: Mapping[str, str], states: Mapping[str, np.ndarray]
    ) -> None:
        self.pasts, self.feeds = pasts, {name: feeds[name] for name in pasts}
        self.arrays = {}
        for name, (ring, axis, count) in pasts.items():
            shape: Any = (len(states[name]), *ring.shape[1:])
            array = self.arrays[name] = np.empty(shape, ring.dtype)
            array[:, :count] = np.moveaxis(states[name], axis, 1)
            array[:, count:] = 0
            next_slots(array)[...] = count
        self._next_slots = {name: next_slots(array) for name, array in self.arrays.items()}
        self._last: Callable[[], LazyOutputs | None] = lambda: None
        self._older: Callable[[], LazyOutputs | None] = self._last
        self._added: Mapping[str, np.ndarray] = {}  # by the last call

    def make_room(self) -> None:
        """Before a call: whoever still holds the outputs of the last but one gets their values."""
        if (outputs := self._older()) is not None:
            outputs.complete()

    def write(self, results: Mapping[str, np.ndarray]) -> None:
        """Add the new elements that a call gave."""
        self.make_room()
        for name, array in self.arrays.items():
            new, start, slots = results[self.feeds[name]], self._end(name), array.shape[1] - 1
            end = start + new.shape[1]
            if end < slots:
                array[:, start:end] = new
            else:
                end -= slots
                array[:, start:slots] = new[:, : slots - start]
                array[:, :end] = new[:, slots - start :]
            self._next_slots[name].fill(end)

    def _end(self, name: str) -> int:
        ends = self._next_slots[name]
        return int(ends.item(0)) if len(ends) else 0

    def states(self, outputs: "LazyOutputs | None" = None, rows: Any = ...) -> dict[str, Any]:
        """New arrays of the pasts of `rows`, as they are or as they were for some `outputs`."""
        found = {}
        for name, past in self.pasts.items():
            slots, end = self.arrays[name][:, :-1][rows], self._end(name)
            if outputs is not None and outputs is not self._last():
                end = (end - self._added[self.feeds[name]].shape[1]) % slots.shape[1]
            parts = [slots[:, end - past.length :] if end < past.length else slots[:, :0]]
            parts.append(slots[:, max(end - past.length, 0) : end])
            found[name] = np.concatenate([np.moveaxis(x, 1, past.axis) for x in parts], past.axis)
        return found

    def as_outputs(self, results: dict[str, Any], added: Mapping[str, np.ndarray]) -> "LazyOutputs":
        """`results` of the call that has `added` elements, with the pasts in place of None."""
        outputs = LazyOutputs(results)
        outputs.rings, self._added = self, added
        self._older, self._last = self._last, weakref.ref(outputs)
        return outputs

    def reset(self, rows: np.ndarray, firsts: Mapping[str, np.ndarray]) -> None:
        """Give `rows` their values in `firsts`, or else zeros."""
        for outputs in self._older(), self._last():
            if outputs is not None and outputs.rings is not None:
                outputs.overwritten += ((rows, self.states(outputs, rows)),)
        for name, past in self.pasts.items():
            slots = (self._end(name) + np.arange(-past.length, 0)) % (COPIES * past.length)
            first = np.moveaxis(firsts[name][rows], past.axis, 1) if name in firsts else 0
            self.arrays[name][np.ix_(rows, slots)] = first


class LazyOutputs(dict[str, Any]):
    """The outputs of a call. Those that feed rings are copied out only if someone may read them.

    Until then it has its `rings`, and the states of the rows that resets have `overwritten`.
    """

    rings: RingBuffers | None = None
    overwritten: tuple[tuple[np.ndarray, dict[str, np.ndarray]], ...] = ()

    def complete(self) -> None:
        """Put all values in place."""
        if self.rings is not None:
            rings, self.rings = self.rings, None
            for name, value in rings.states(self).items():
                for rows, states in reversed(self.overwritten):
                    value[rows] = states[name]
                self[rings.feeds[name]] = value

    def __getitem__(self, name: str) -> Any:
        if (value := dict.__getitem__(self, name)) is not None:
            return value
        self.complete()
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        """With this, `dict(outputs)` and `**outputs` read through `__getitem__`."""
        return dict.__iter__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _completing(name: str) -> Callable[..., Any]:
    def method(self: LazyOutputs, *args: Any, **kwargs: Any) -> Any:
        self.complete()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in (
    *("items", "values", "copy", "pop", "popitem", "setdefault", "update", "clear"),
    *("__setitem__", "__delitem__", "__eq__", "__ne__", "__or__", "__ior__", "__repr__"),
):
    setattr(LazyOutputs, _name, _completing(_name))
