"""Where the user wrote each node. Only error messages read it, and nothing saves it."""

import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple

from odin.graph.context import current_step, holding

_GRAPH = os.path.dirname(__file__) + os.sep
_ODIN = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Origin(NamedTuple):
    """The instruction at `offset` in the user's `code`. Its line is looked up only for an error.

    Attributes:
        within: the function of ODIN's that wrote the op for the user, such as a layer's `call`.
        step: the step that was being traced.
        gradient_of: for a node of a gradient, the primitive whose rule made it.
        unrolled: the name and time of each short loop that it was copied out of, outermost first.
    """

    code: CodeType | None = None
    offset: int = 0
    within: CodeType | None = None
    step: str | None = None
    gradient_of: str | None = None
    unrolled: tuple[tuple[str, int], ...] = ()

    def backward(self, name: str) -> "Origin":
        """The origin of the gradient of a node that has this one, and is the primitive `name`."""
        return Origin(*self[:4], self.gradient_of or name, self.unrolled)

    def line(self) -> str:
        """The file, the line and, if Python has it, its text."""
        if self.code is None:
            return "an unknown line"
        lines = self.code.co_lines()
        number = next(n for start, end, n in lines if start <= self.offset < end) or 0
        text = linecache.getline(self.code.co_filename, number).strip()
        return f"{self.code.co_filename}:{number}" + (f" (`{text}`)" if text else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


UNKNOWN = Origin()
_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)


@functools.cache
def _depth(file: str) -> int:
    """0 for a file of the user's, 2 for one of this package, and 1 for the rest of ODIN."""
    return file.startswith(_ODIN) + file.startswith(_GRAPH)


def here() -> Origin:
    """The origin of a node that a primitive is making now."""
    if inherited := _inherited.get():
        return inherited
    frame, within = sys._getframe(2), None
    while (depth := _depth(frame.f_code.co_filename)) and (caller := frame.f_back):
        if depth == 1 and within is None:
            within = frame.f_code
        frame = caller
    return tuple.__new__(Origin, (frame.f_code, frame.f_lasti, within, current_step(), None, ()))


@contextmanager
def inheriting() -> Iterator[Callable[[Origin], object]]:
    """A block that derives nodes from others. It gets a function to set the new ones' origin."""
    with holding(_inherited, None):
        yield _inherited.set
