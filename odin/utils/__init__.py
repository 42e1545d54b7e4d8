"""Memoising, and functions that can be sent to another process."""

from odin import _released
from odin.utils.memoize import cache_memory
from odin.utils.portable import functionable

__all__ = ["cache_memory", "functionable"]

_released.publish(__name__)
