"""ODIN: write one recurrent step in Python, and run it fast on any of four engines."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from odin import _moved, config

if TYPE_CHECKING:
    from odin import backend, bridge, deploy, nnet, training, utils
    from odin.bridge.compiling import compile as compile
    from odin.nnet.core.weights import load, save

__version__ = "0.1.0"
__all__ = ["backend", "bridge", "config", "deploy", "load", "nnet", "save", "training", "utils"]

sys.meta_path.append(_moved.GoneModules)


def __getattr__(name: str) -> Any:
    """Import each part on first use, so that `import odin` stays quick."""
    if name in ("load", "save"):
        return getattr(importlib.import_module("odin.nnet.core.weights"), name)
    if name == "compile":  # not in `__all__`, where it would hide Python's own
        return importlib.import_module("odin.bridge").compile
    if name in __all__:
        return importlib.import_module(f"odin.{name}")
    raise AttributeError(f"module 'odin' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "compile"})
