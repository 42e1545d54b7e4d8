"""The engines. Each module here is the only one that imports its library."""

import functools
import importlib

from odin.backend.engines.base import Engine
from odin.config.settings import ENGINES

__all__ = ["ENGINES", "Engine", "load_engine"]


@functools.cache
def load_engine(name: str) -> Engine:
    """The engine `name`. Raises ImportError, naming the extra to install, if it is missing."""
    try:
        importlib.import_module(ENGINES[name])
    except ImportError as error:
        raise ImportError(
            f"the {name} backend needs {ENGINES[name]}, which cannot be imported ({error}). "
            f"Install ODIN's extra odin-nn[{name}]: in its folder, pip install '.[{name}]'."
        ) from error
    engine: Engine = importlib.import_module(f"{__name__}.{name}").ENGINE
    return engine
