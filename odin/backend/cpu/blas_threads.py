"""Hold NumPy's matrix products to the `threads` setting, so that processes can share a machine."""

import contextlib
import ctypes
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from odin.backend.actions import Action, SizeOf
from odin.backend.engines.base import Segment
from odin.backend.partition import multiplies
from odin.config.settings import usable_cores
from odin.graph import walk

_ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
_SINGLE_THREADED = 1  # its only other mode takes as many threads as it likes


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _accelerate() -> ctypes.CDLL | None:
    """Apple's BLAS, which threadpoolctl does not know. It can be limited from macOS 15 on."""
    try:
        library = ctypes.CDLL(_ACCELERATE)
    except OSError:
        return None
    return library if hasattr(library, "BLASSetThreading") else None


@contextlib.contextmanager
def _on_one_thread(accelerate: ctypes.CDLL) -> Iterator[None]:
    before = accelerate.BLASGetThreading()
    accelerate.BLASSetThreading(_SINGLE_THREADED)
    try:
        yield
    finally:
        accelerate.BLASSetThreading(before)


def with_blas_threads(action: Action, segment: Segment, threads: int) -> Action:
    """`action`, during which BLAS uses at most `threads`, if it runs products on fewer than all."""
    nodes = walk.with_bodies(segment.nodes)
    if threads >= (os.cpu_count() or 1) or not any(map(multiplies, nodes)):
        return action
    limit: Callable[[], Any]
    if any(library["num_threads"] > threads for library in _libraries().info()):
        limit = functools.partial(_libraries().limit, limits=threads)
    elif (accelerate := _accelerate()) and threads < usable_cores():
        limit = functools.partial(_on_one_thread, accelerate)
    else:
        return action

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        run = action.bind(size_of)

        def limited(*inputs: Any) -> Any:
            with limit():
                return run(*inputs)

        return limited

    return dataclasses.replace(action, bind=bind)
