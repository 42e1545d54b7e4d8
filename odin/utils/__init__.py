"""Memoising, and functions that can be sent to another process."""

from odin.utils.memoize import cache_memory
from odin.utils.portable import functionable

__all__ = ["cache_memory", "functionable"]
