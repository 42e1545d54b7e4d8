"""The user's lines of code, for the messages of the tracer."""

import contextvars
import functools
import linecache
import os
import sys
import sysconfig
import traceback
import types
from typing import Any

import numpy as np
import torch

import odin

_LIBRARIES = tuple(x.__path__[0] + os.sep for x in (torch, np, odin))
# The frame of the loop whose step is being recorded. Its callers are no part of that step.
OUTERMOST = contextvars.ContextVar[types.FrameType | None]("outermost", default=None)


@functools.cache
def is_cells(path: str) -> bool:
    """Whether this file may hold a cell's code: it is not PyTorch's, NumPy's, Python's or ours."""
    pythons = path.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in path
    return not pythons and not path.startswith(_LIBRARIES)


def place(frame: types.FrameType | None = None) -> str:
    """The cell's innermost line that is running, and its outermost one."""
    frames, frame = [], frame or sys._getframe(1)
    while frame is not None and frame.f_code.co_qualname != "Recorder.run":
        frames.append(frame)
        frame = None if frame is OUTERMOST.get() else frame.f_back
    own = [x for x in frames if is_cells(x.f_code.co_filename)]
    own = own or [x for x in frames if x.f_code.co_name == "forward"] or frames[:1]
    return ", from ".join(dict.fromkeys(line(x.f_code, x.f_lineno) for x in (own[0], own[-1])))


def raised_at(error: BaseException) -> str:
    """The cell's innermost line in the traceback of `error`."""
    lines = [(frame.f_code, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    own = [(code, number) for code, number in lines if is_cells(code.co_filename)]
    return line(*(own or lines)[-1])


def innermost_place() -> str:
    """The innermost line of the user's that is running."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_cells(frame.f_code.co_filename):
        frame = frame.f_back
    return line(frame.f_code, frame.f_lineno)


def first_line(function: Any) -> str:
    """The line on which a function is defined."""
    code = getattr(function, "__code__", None)
    return line(code, code.co_firstlineno) if code else repr(function)


def line(code: types.CodeType, number: int) -> str:
    """A line of code, as a traceback shows it."""
    text = linecache.getline(code.co_filename, number).strip()
    return f"{code.co_filename}:{number} `{text}`" if text else f"{code.co_filename}:{number}"


def as_text(place: str) -> str:
    """`place` for the message of a requirement or a check, in which `{}` stands for a size."""
    return place.replace("{}", "{ }")
