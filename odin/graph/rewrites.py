"""Rewrites of a `ComputationGraph`: dropout, noise, and parameters collected into one vector."""

import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from odin.graph import roles
from odin.graph.dtypes import FLOATS
from odin.graph.ops.arranging import reshape
from odin.graph.ops.coerce import as_axes
from odin.graph.ops.logic import where
from odin.graph.ops.random import noise, random_normal
from odin.graph.primitives.elementwise import IDENTITY
from odin.graph.query import ComputationGraph, is_frozen, tensor_list, updated_by
from odin.graph.sizes import Dims
from odin.graph.tensor import Tensor
from odin.graph.variable import Variable


def checked_rate(rate: Any, what: str = "a dropout rate") -> float:
    """`rate` as the probability of dropping an element."""
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
        raise ValueError(f"{what} must be a number, at least 0 and less than 1; got {rate!r}")
    return float(rate)


def shared_dims(x: Tensor, shared_axes: Any) -> Dims:
    """The shape of one draw that `shared_axes` of `x` have in common. None shares none."""
    shared = as_axes(() if shared_axes is None else shared_axes, x.ndim, "shared_axes")
    return tuple(1 if axis in shared else size for axis, size in enumerate(x.dims))


def drop(x: Tensor, rate: float, shared_axes: Any = (), each_step: bool = True) -> Tensor:
    """Zero each element of the float `x` with probability `rate`, and keep the expected value."""
    draws = noise("uniform", shared_dims(x, shared_axes), x.dtype, each_step=each_step)
    return roles.add_role(where(draws < rate, 0, x * (1 / (1 - rate))), roles.DROPOUT)


def apply_dropout(
    graph: ComputationGraph, tensors: Tensor | Iterable[Tensor], rate: float
) -> ComputationGraph:
    """A graph with dropout on each of the float `tensors`, whatever the training flag."""
    rate = checked_rate(rate)
    return graph.replace({x: drop(x, rate) for x in _float_targets("apply_dropout", tensors)})


def apply_noise(
    graph: ComputationGraph, tensors: Tensor | Iterable[Tensor], std: Any
) -> ComputationGraph:
    """A graph with N(0, std²) added to each of the float `tensors`, whatever the training flag."""
    targets = _float_targets("apply_noise", tensors)
    return graph.replace({x: x + random_normal(x.dims, 0, std, x.dtype) for x in targets})


def _float_targets(name: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    targets = list(dict.fromkeys(tensor_list(tensors, f"the targets of {name}")))
    for x in targets:
        if x.dtype not in FLOATS:
            raise TypeError(f"{name} takes float tensors; leave {x!r} out of its targets")
    return targets


def frozen_statistics(graph: ComputationGraph) -> dict[Tensor, Tensor]:
    """Replacements that make a batch norm, frozen since its call, use its own statistics."""
    return {
        estimate: kept * kept if roles.has_roles(kept, roles.BATCH_NORM_POPULATION_STDEV) else kept
        for estimate in graph.find(roles.BATCH_NORM_MINIBATCH_ESTIMATE)
        for kept in updated_by(estimate)
        if is_frozen(kept)
    }


class Collector(Variable):
    """The variables `parts`, end to end. Writing to it writes to them, and the other way round."""

    _cached: tuple[Any, list[Any]]  # the flat value, and the values of the parts that it holds

    def __init__(self, parts: Sequence[Variable]) -> None:
        self.parts = tuple(parts)
        super().__init__(self._joined())

    @property
    def storage(self) -> Any:
        """The flat value, joined again if a part has changed since it was last seen."""
        flat, pieces = self._cached
        if any(part.storage is not piece for part, piece in zip(self.parts, pieces, strict=True)):
            flat = self._joined()
            self._cached = flat, [part.storage for part in self.parts]
        return flat

    @storage.setter
    def storage(self, flat: Any) -> None:
        pieces = _cut(np.asarray(flat), self.parts)
        for part, piece in zip(self.parts, pieces, strict=True):
            part.storage = piece.reshape(part.dims)
        self._cached = flat, [part.storage for part in self.parts]

    def thawed(self, new: Tensor, old: Any) -> Tensor:
        """The flat `new`, but `old` for the parts that are frozen."""
        frozen = [is_frozen(part) for part in self.parts]
        counts = [math.prod(part.storage.shape) for part in self.parts]
        return where(np.repeat(frozen, counts), old, new) if any(frozen) else new

    def _joined(self) -> np.ndarray:
        flat = np.concatenate([np.asarray(part.storage).ravel() for part in self.parts])
        flat.flags.writeable = False
        return flat


def _cut(flat: Any, parts: Sequence[Variable]) -> list[Any]:
    ends = itertools.accumulate((math.prod(part.storage.shape) for part in parts), initial=0)
    return [flat[start:stop] for start, stop in itertools.pairwise(ends)]


def collect_parameters(
    graph: ComputationGraph, parameters: Variable | Iterable[Variable]
) -> ComputationGraph:
    """A graph that reads `parameters` as `COLLECTED` slices of one flat `COLLECTOR` variable.

    The collector and the originals stay equal, so a layer can be saved after training the graph.
    """
    parts = []
    for x in _float_targets("collect_parameters", parameters):
        if not isinstance(x, Variable):
            raise TypeError(f"collect_parameters takes variables, got {x!r}")
        parts.append(x)
    if len({x.dtype for x in parts}) != 1:
        raise ValueError(f"collect_parameters needs variables of one dtype, got {parts}")
    collector = Collector(parts)
    collector.name = "collector"
    roles.add_role(collector, roles.COLLECTOR)
    slices: dict[Tensor, Tensor] = {}
    for part, piece in zip(parts, _cut(collector, parts), strict=True):
        slices[part] = roles.add_role(IDENTITY(reshape(piece, part.dims)), roles.COLLECTED)
        slices[part].name = part.name
    return graph.replace(slices)
