"""Spare an engine that compiles for each shape the small work beside native loops."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from odin.backend.actions import Action, SizeOf
from odin.backend.cpu.blas_threads import multiplies, with_blas_threads
from odin.backend.engines.base import Engine, Segment
from odin.backend.engines.numpy import ENGINE as NUMPY
from odin.graph.primitives.scan import SCAN
from odin.graph.tensor import Tensor

SMALL_ON_HOST = "around the kernels: NumPy for small work of free sizes, to spare compilations"
_WORTH_COMPILING = 1 << 22  # elements: a few milliseconds, where a compilation takes a second
_TERMS_AN_ELEMENT = 64  # of a product, in the time of one element of any other op


def _work(segment: Segment, size_of: SizeOf) -> float:
    def count(x: Tensor) -> int:
        return math.prod(map(size_of, x.dims))

    made = [x for x in segment.nodes if not x.op.view]
    terms = (math.prod(map(count, (x, *x.inputs))) ** 0.5 for x in made if multiplies(x))
    return sum(map(count, (*segment.inputs, *made))) + sum(terms) / _TERMS_AN_ELEMENT


def small_on_host(action: Action, segment: Segment, engine: Engine) -> Action:
    """`action`, or NumPy where `segment` is small. Only shapes decide, so that runs repeat."""
    is_free = segment.sizes or any(None in x.shape for x in segment.inputs)
    if not is_free or any(x.op is SCAN for x in segment.nodes):
        return action
    binder = functools.cache(lambda: NUMPY.compile(segment, "cpu"))

    def bind_small(size_of: SizeOf) -> Callable[..., Any]:
        run = binder()(size_of)
        return lambda *inputs: run(*map(engine.fetch, inputs))

    # Idle threads of BLAS would spin on the cores that the kernels need.
    small = with_blas_threads(replace(action, bind=bind_small), segment, 1)

    def bind(size_of: SizeOf) -> Callable[..., Any]:
        return (small if _work(segment, size_of) < _WORTH_COMPILING else action).bind(size_of)

    return replace(action, bind=bind)
