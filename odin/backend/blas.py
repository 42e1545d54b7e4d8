"""Hold NumPy's matrix products to the `threads` setting, so that processes can share a machine."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from odin.backend.actions import Action, SizeOf
from odin.backend.engines.base import Segment
from odin.graph import walk
from odin.graph.primitives.convolution import CONVOLUTIONS
from odin.graph.tensor import Tensor


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def multiplies(node: Tensor) -> bool:
    """Whether NumPy computes `node` with matrix products."""
    return bool(node.op.product) or node.op in CONVOLUTIONS


def with_blas_threads(action: Action, segment: Segment, threads: int) -> Action:
    """`action`, during which BLAS uses at most `threads`, if it runs products on fewer than all."""
    nodes = walk.with_bodies(segment.nodes)
    if threads >= (os.cpu_count() or 1) or not any(map(multiplies, nodes)):
        return action
    if all(library["num_threads"] <= threads for library in _libraries().info()):
        return action

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        run = action.bind(size_of)

        def limited(*inputs: Any) -> Any:
            with _libraries().limit(limits=threads):
                return run(*inputs)

        return limited

    return dataclasses.replace(action, bind=bind)
