"""A whole PyTorch module as a graph, whose sizes stay free."""

from contextvars import ContextVar
from typing import Any

__all__ = ["RECORDER", "is_importing"]

RECORDER: ContextVar[Any] = ContextVar("recorder", default=None)  # of the module that is running


def is_importing() -> bool:
    """Whether `from_torch` is recording, so that no kernel may stand in for PyTorch's ops."""
    return RECORDER.get() is not None
