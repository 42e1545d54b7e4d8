"""ODIN's loops inside PyTorch programs. It needs the `torch` extra."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from odin.bridge.functions import to_torch
    from odin.bridge.rnn import TorchRNN

__all__ = ["TorchRNN", "to_torch"]
_HOMES = {"TorchRNN": "rnn", "to_torch": "functions", "compile": "compiling"}


def __getattr__(name: str) -> Any:
    """Import PyTorch on first use, so that `from odin import *` does without it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'odin.bridge' has no attribute {name!r}")
    if importlib.util.find_spec("torch") is None:
        raise ImportError(f'odin.bridge.{name} needs PyTorch: pip install ".[torch]" in the clone')
    try:
        module = importlib.import_module(f"odin.bridge.{_HOMES[name]}")
    except AttributeError as error:  # Python would take it to say that `name` does not exist
        raise ImportError(f"odin.bridge.{name} failed to load: {error}") from error
    return getattr(module, name)
