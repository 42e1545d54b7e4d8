"""Compiled steps of training and evaluation, and the cache that holds them."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from odin import backend as K, config
from odin.graph.primitives.elementwise import CHECK
from odin.graph.tensor import Tensor
from odin.training.data.batches import Signature
from odin.training.graphs.means import Means, tally
from odin.training.graphs.metrics import Kept
from odin.training.graphs.objective import Descent, Scores
from odin.training.optimizers.base import Optimizer
from odin.training.parallel import Group
from odin.utils import nest

Program = TypeVar("Program")
Batches = Sequence[tuple[Any, list[np.ndarray]]]  # of one update: each one's program, and inputs


class Outcome(NamedTuple):
    """The loss and metrics of a whole update, and this process's states to carry."""

    means: Means
    ends: list[np.ndarray]


def _guarded(loss: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """`loss`, made to fail the call, and so withhold every update, unless all is finite."""
    sound = K.isfinite(loss)
    finite = functools.reduce(operator.and_, [K.all(K.isfinite(g)) for g in gradients], sound)
    check = functools.partial(CHECK, size=0, kind="finite")
    loss = check(loss, sound, message="the loss is not finite")
    return check(loss, finite | ~sound, message="a gradient is not finite")


class Evaluation:
    """The loss and the metrics of a batch, and what it adds to each `EpochMetric`."""

    def __init__(self, scores: Scores, arguments: dict[str, Any]) -> None:
        inputs, self._figures, weight, self._review = scores
        self.function = K.function(inputs, (tally(self._figures, weight), arguments))

    def __call__(
        self, arrays: Sequence[np.ndarray], rows: np.ndarray
    ) -> tuple[Means, dict[str, Any]]:
        self._review(arrays)
        vector, arguments = self.function(*arrays)
        kept = {
            name: nest.unflatten(
                given, map(Kept, nest.flatten(given), masks, itertools.repeat(rows))
            )
            for name, (given, masks) in arguments.items()
        }
        return Means.from_tally(self._figures, vector), kept


class Training:
    """One update from one batch, as one function. `states` counts those that it carries."""

    def __init__(self, descent: Descent, optimizer: Optimizer) -> None:
        scores, loss, parameters, _, statistics, ends = descent
        inputs, self._figures, weight, self._review = scores
        self.parameters, self.states = parameters, len(ends)
        gradients = K.gradients(loss, parameters)
        self._watched = [loss, *gradients]
        self.function = K.function(
            inputs,
            [_guarded(loss, gradients), tally(self._figures, weight), *ends],
            updates=optimizer._descend(parameters, gradients) + statistics,
        )

    def __call__(self, batches: Batches) -> Outcome:
        ((_, arrays),) = batches
        self._review(arrays)
        _, vector, *ends = self.function.run(arrays)
        return Outcome(Means.from_tally(self._figures, vector), ends)

    def locate(self, batches: Batches) -> str | None:
        """Where the loss or a gradient of this update became not finite, if one did."""
        return self.function._locate(self._watched, batches[0][1])


class SharedTraining:
    """One update from several batches, or from a group's shares of them, as if they were one.

    It first adds up what the terms of the loss divide by. Each batch then computes its part of the
    gradient, and the sum of the parts is applied.
    """

    def __init__(self, descent: Descent, optimizer: Optimizer, group: Group) -> None:
        scores, _, parameters, size, statistics, ends = descent
        inputs, self._figures, weight, self._review = scores
        self.parameters, self.states, self._group = parameters, len(ends), group
        terms, counts = zip(*self._figures["loss"], strict=True)
        counted = K.stack([size, *counts])
        totals = K.placeholder(counted.shape, "float64")
        shares = counted / K.where(totals > 0, totals, 1)
        loss = functools.reduce(K.add, [_share(x, shares[i]) for i, x in enumerate(terms, 1)])
        # A loss of the user's may be 0 / 0 on a batch that counts for nothing.
        parts = [K.where(K.any(shares[1:] > 0), g, 0) for g in K.gradients(loss, parameters)]
        parts += [*(_share(new, shares[0]) for _, new in statistics), loss]
        self._watched = [loss, *parts]
        parts.append(tally(self._figures, weight))
        dtype = max(x.dtype for x in parts[:-1])
        flat = K.concatenate([K.reshape(K.cast(x, dtype), (-1,)) for x in parts])
        with config.override(check_nan=False):  # ranks must fail together, after their sum
            self._count = K.function(inputs, counted)
            self.function = K.function([*inputs, totals], [flat, *ends])

        shapes = [x.dims for x in [*parameters, *(old for old, _ in statistics), *parts[-2:]]]
        edges = np.cumsum([0, *map(math.prod, shapes)]).tolist()
        self._no_counts, self._nothing = np.zeros(len(counts) + 1), np.zeros(edges[-1], dtype)
        total = K.placeholder(self._nothing.shape, dtype)
        *sums, loss, vector = (
            K.cast(K.reshape(total[start:stop], shape), x.dtype)
            for x, shape, start, stop in zip(parts, shapes, edges, edges[1:], strict=False)
        )
        gradients = sums[: len(parameters)]
        averaged = zip(statistics, sums[len(parameters) :], strict=True)
        self._apply = K.function(
            [total, totals],
            [_guarded(loss, gradients), vector],
            updates=optimizer._descend(parameters, gradients)
            + [(old, K.where(totals[0] > 0, new, old)) for (old, _), new in averaged],
        )

    def __call__(self, batches: Batches) -> Outcome:
        batches = [(step, arrays) for step, arrays in batches if len(arrays[0])]
        counts = sum((step._count(*arrays) for step, arrays in batches), self._no_counts)
        self._totals = self._group.sum("the counts of a training step", counts)
        total = self._nothing
        carried: list[np.ndarray] = []
        for step, arrays in batches:
            step._review(arrays)
            part, *ends = step.function.run([*arrays, self._totals])
            total, carried = part if total is self._nothing else total + part, carried + ends
        _, vector = self._apply.run([self._group.sum("a training step", total), self._totals])
        return Outcome(Means.from_tally(self._figures, vector), carried)

    def locate(self, batches: Batches) -> str | None:
        """As for `Training`, by the first rank that finds a place. Every rank must ask."""
        found = (
            step.function._locate(step._watched, [*arrays, self._totals])
            for step, arrays in batches
            if len(arrays[0])
        )
        own = next(filter(None, found), None)
        if self._group.size == 1:
            return own
        places = enumerate(self._group.each("the place of a value that is not finite", own))
        return next((f"on rank {rank}, {place}" for rank, place in places if place), None)


def _share(x: Tensor, share: Tensor) -> Tensor:
    return K.where(share > 0, x * K.cast(share, x.dtype), 0)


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
