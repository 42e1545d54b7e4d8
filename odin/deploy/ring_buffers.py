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
            array = self.arrays[name] = np.empty((len(states[name]), *ring.dims[1:]), ring.dtype)
            array[:, :count] = np.moveaxis(states[name], axis, 1)
            array[:, count:] = 0
            next_slots(array)[...] = count
        self._ends = [past.count for past in pasts.values()]
        self._writers = [
            (self.feeds[name], array, array.shape[1] - 1, next_slots(array).fill)
            for name, array in self.arrays.items()
        ]
        self._unread = dict.fromkeys(self.feeds.values())
        self._older: Callable[[], LazyOutputs | None] = lambda: None
        self._last = self._older

    def write(self, results: Mapping[str, np.ndarray]) -> None:
        """Add the new elements that a call gave."""
        if (outputs := self._older()) is not None:
            outputs.complete()
        ends = []
        for (name, array, slots, set_next), start in zip(self._writers, self._ends):  # noqa: B905
            new = results[name]
            end = start + new.shape[1]
            if end < slots:
                array[:, start:end] = new
            else:
                end -= slots
                array[:, start:slots] = new[:, : slots - start]
                array[:, :end] = new[:, slots - start :]
            set_next(end)
            ends.append(end)
        self._ends = ends

    def states(self, ends: list[int] | None = None, rows: Any = ...) -> dict[str, np.ndarray]:
        """New arrays of the pasts: as they are, or as they were at `ends` in some `rows`."""
        found = {}
        for (name, past), end in zip(self.pasts.items(), ends or self._ends, strict=True):
            slots = self.arrays[name][:, :-1][rows]
            parts = [slots[:, end - past.count :] if end < past.count else slots[:, :0]]
            parts.append(slots[:, max(end - past.count, 0) : end])
            found[name] = np.concatenate([np.moveaxis(x, 1, past.axis) for x in parts], past.axis)
        return found

    def as_outputs(self, results: dict[str, Any]) -> "LazyOutputs":
        """`results` of the last call, with the whole pasts in place of their new elements."""
        outputs = LazyOutputs(results | self._unread)
        outputs.source = self, self._ends, []
        self._older, self._last = self._last, weakref.ref(outputs)
        return outputs

    def reset(self, rows: np.ndarray, firsts: Mapping[str, np.ndarray]) -> None:
        """Give `rows` their values in `firsts`, or else zeros."""
        for outputs in self._older(), self._last():
            if outputs is not None and outputs.source is not None:
                _, ends, overwritten = outputs.source
                overwritten.append((rows, self.states(ends, rows)))
        for (name, past), end in zip(self.pasts.items(), self._ends, strict=True):
            slots = np.arange(end - past.count, end) % (COPIES * past.count)
            first = np.moveaxis(firsts[name][rows], past.axis, 1) if name in firsts else 0
            self.arrays[name][np.ix_(rows, slots)] = first


class LazyOutputs(dict[str, Any]):
    """The outputs of a call. Those that feed rings are copied out only if someone may read them.

    `source` has the rings, their ends at the time, and the rows that were reset since.
    """

    source: tuple[RingBuffers, list[int], list[Any]] | None = None

    def complete(self) -> None:
        """Put all values in place."""
        if self.source is not None:
            (rings, ends, overwritten), self.source = self.source, None
            for name, value in rings.states(ends).items():
                for rows, states in reversed(overwritten):
                    value[rows] = states[name]
                self[rings.feeds[name]] = value

    def __getitem__(self, name: str) -> Any:
        if dict.__getitem__(self, name) is None:
            self.complete()
        return dict.__getitem__(self, name)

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
    *("get", "items", "values", "copy", "pop", "popitem", "setdefault", "update", "clear"),
    *("__setitem__", "__delitem__", "__eq__", "__ne__", "__or__", "__ior__", "__repr__"),
):
    setattr(LazyOutputs, _name, _completing(_name))
