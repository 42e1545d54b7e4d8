"""Compiled steps of training and evaluation, and the cache that holds them."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from odin import backend as K, config
from odin.graph.primitives.elementwise import CHECK
from odin.graph.tensor import Tensor
from odin.training.data.batches import Signature
from odin.training.graphs.objective import Descent, Scores
from odin.training.optimizers.base import Optimizer
from odin.training.parallel import Group

Program = TypeVar("Program")


class Outcome(NamedTuple):
    """The loss and metrics of a whole batch, its weight, and this process's states to carry."""

    figures: list[float]
    weight: float
    ends: list[np.ndarray]


def _guarded(loss: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """`loss`, made to fail the call, and so withhold every update, unless all is finite."""
    sound = K.isfinite(loss)
    finite = functools.reduce(operator.and_, [K.all(K.isfinite(g)) for g in gradients], sound)
    check = functools.partial(CHECK, size=0, kind="finite")
    loss = check(loss, sound, message="the loss is not finite")
    return check(loss, finite | ~sound, message="a gradient is not finite")


class Evaluation:
    """The loss, the metrics and the weight of a batch."""

    def __init__(self, scores: Scores) -> None:
        self.function = K.function(scores.inputs, [*scores.figures, scores.weight])
        self._review = scores.review

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Compute them, in that order."""
        self._review(arrays)
        return self.function.run(arrays)


class Training:
    """One update, as one function."""

    def __init__(self, descent: Descent, optimizer: Optimizer) -> None:
        scores, parameters, gradients, statistics, ends = descent
        inputs, (loss, *metrics), weight, self._review = scores
        self.parameters, self._figures = parameters, 1 + len(metrics)
        self._watched = [loss, *gradients]
        self.function = K.function(
            inputs,
            [_guarded(loss, gradients), *metrics, weight, *ends],
            updates=optimizer._descend(parameters, gradients) + statistics,
        )

    def __call__(self, arrays: Sequence[np.ndarray]) -> Outcome:
        self._review(arrays)
        results, count = self.function.run(arrays), self._figures
        return Outcome(
            list(map(float, results[:count])), float(results[count]), results[count + 1 :]
        )

    def locate(self, arrays: Sequence[np.ndarray]) -> str | None:
        """Where the loss or a gradient of this batch became not finite, if one did."""
        return self.function._locate(self._watched, arrays)


class SharedTraining:
    """One update from a batch that a group shares: compute, take the weighted mean, then apply."""

    def __init__(self, descent: Descent, optimizer: Optimizer, group: Group) -> None:
        (inputs, figures, weight, self._review), parameters, gradients, statistics, ends = descent
        self.parameters, self._group = parameters, group
        parts = [*gradients, *(value for _, value in statistics), *figures]
        dtype = max(x.dtype for x in gradients or figures)
        flat = [K.reshape(K.cast(x, dtype), (-1,)) for x in [*parts, K.ones(())]]
        # The weight multiplies everything, the final 1 too, so one sum gives both sides of a mean.
        weighted = K.where(weight > 0, K.concatenate(flat) * K.cast(weight, dtype), 0)
        self._watched = [K.where(weight > 0, x, 0) for x in [figures[0], *parts]]
        with config.override(check_nan=False):  # ranks must fail together, after their sum
            self.function = K.function(inputs, [weighted, *ends])

        shapes = [x.dims for x in [*parameters, *(old for old, _ in statistics), *figures]]
        edges = np.cumsum([0, *map(math.prod, shapes)]).tolist()
        self._nothing = np.zeros(edges[-1] + 1, dtype)
        total = K.placeholder(self._nothing.shape, dtype)
        divisor = K.where(total[-1] > 0, total[-1], 1)
        means = [
            K.cast(K.reshape(total[start:stop], shape) / divisor, x.dtype)
            for x, shape, start, stop in zip(parts, shapes, edges, edges[1:], strict=False)
        ]
        gradients, (loss, *metrics) = means[: len(parameters)], means[-len(figures) :]
        averaged = zip(statistics, means[len(parameters) :], strict=False)
        self._apply = K.function(
            [total],
            [_guarded(loss, gradients), *metrics],
            updates=optimizer._descend(parameters, gradients)
            + [(old, K.where(total[-1] > 0, new, old)) for (old, _), new in averaged],
        )

    def __call__(self, arrays: Sequence[np.ndarray]) -> Outcome:
        if len(arrays[0]):
            self._review(arrays)
        own, *ends = self.function.run(arrays) if len(arrays[0]) else [self._nothing]
        total = self._group.sum("a training step", own)
        return Outcome(list(map(float, self._apply.run([total]))), float(total[-1]), ends)

    def locate(self, arrays: Sequence[np.ndarray]) -> str | None:
        """As for `Training`, by the first rank that finds a place. Every rank must ask."""
        own = self.function._locate(self._watched, arrays) if len(arrays[0]) else None
        places = enumerate(self._group.each("the place of a value that is not finite", own))
        return next((f"on rank {rank}, {place}" for rank, place in places if place), None)


class Programs(Generic[Program]):
    """One program for each signature. An axis that is seen with two sizes becomes a free axis."""

    def __init__(self, build: Callable[..., Program]) -> None:
        self._build = build
        self._programs: dict[Hashable, Program] = {}
        self._widest: dict[Hashable, Signature] = {}

    def get(self, signature: Signature, settings: Hashable, *options: Hashable) -> Program:
        """The result of `build(signature, *options)` under these `settings`, or one as good."""
        key = signature, settings, options
        if key not in self._programs:
            ranks = tuple(field._replace(shape=(len(field.shape),)) for field in signature.fields)
            kind = signature._replace(fields=ranks), settings, options
            wide = _widened(signature, self._widest.get(kind, signature))
            if (wide, settings, options) not in self._programs:
                try:
                    program = self._build(wide, *options)
                except (TypeError, ValueError):
                    if wide == signature:
                        raise
                    wide, program = signature, self._build(signature, *options)
                self._programs[wide, settings, options], self._widest[kind] = program, wide
            self._programs[key] = self._programs[wide, settings, options]
        return self._programs[key]


def _widened(a: Signature, b: Signature) -> Signature:
    fields = (
        x._replace(
            shape=tuple(m if m == n else None for m, n in zip(x.shape, y.shape, strict=True))
        )
        for x, y in zip(a.fields, b.fields, strict=True)
    )
    return a._replace(fields=tuple(fields))
