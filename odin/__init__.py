"""ODIN: write one recurrent step in Python, and run it fast on any of four engines."""

from odin import config

__version__ = "0.1.0"
__all__ = ["config"]
