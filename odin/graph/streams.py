"""The source of all randomness: a seed and a counter, read by NumPy on the host.

Weights, noise and batch order all come from here, so they do not depend on the engine.
"""

import itertools
import operator
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np

from odin import config
from odin.graph.state import holding


class Stream:
    """Independent generators, numbered from `position`. `key` is a list of natural numbers."""

    def __init__(self, key: Sequence[int], position: int = 0) -> None:
        self.key = tuple(key)
        self.position = position
        self._counter = itertools.count(position)  # atomic, so threads never share a draw

    def advance(self) -> tuple[int, ...]:
        """Take the next position, and return the key of everything drawn there."""
        position = next(self._counter)
        self.position = position + 1
        return (*self.key, position)


_local: ContextVar[Stream | None] = ContextVar("stream", default=None)
_shared: dict[int | None, Stream] = {}  # one entry, under the `seed` setting that it started from


def set_seed(seed: int) -> None:
    """Restart the random numbers: the same program then gets the same run on every engine."""
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or seed < 0:
        raise ValueError(f"the seed must be an integer, 0 or more; got {seed!r}")
    _shared.clear()
    _shared[config.get("seed")] = Stream([operator.index(seed)])


def current() -> Stream:
    """The stream in use. A change of the `seed` setting restarts it."""
    if (stream := _local.get()) is not None:
        return stream
    seed = config.get("seed")
    if (stream := _shared.get(seed)) is None:
        stream = Stream([int.from_bytes(os.urandom(16)) if seed is None else seed])
        _shared.clear()
        _shared[seed] = stream
    return stream


def using(stream: Stream) -> AbstractContextManager[None]:
    """Draw from `stream` inside a `with` block, in this thread."""
    return holding(_local, stream)


def generator(key: Sequence[int] | None = None) -> "np.random.Generator":
    """The NumPy generator for `key`; by default, for the next position of the current stream."""
    key = current().advance() if key is None else key
    return np.random.default_rng([*key, len(key)])  # NumPy would ignore trailing zeros
