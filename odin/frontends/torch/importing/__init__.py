"""A whole PyTorch module as a graph, whose sizes stay free."""

from contextvars import ContextVar
from typing import Any

__all__ = ["IMPORT", "is_importing"]

IMPORT: ContextVar[Any] = ContextVar("import", default=None)  # the `Python` of the running module


def is_importing() -> bool:
    """Whether `from_torch` is recording, so that no kernel may stand in for PyTorch's ops."""
    return IMPORT.get() is not None
