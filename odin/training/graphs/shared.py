"""One update from several batches, or from several processes' shares, as if they were one batch.

A first pass finds how the loss of all rows depends on each part of each batch (see `parts.py`).
For a mean that takes only its count, so the model does not run. A second pass gives each batch's
gradient, and their sum is applied. If the batches are the lengths of one batch, each batch norm
takes a further pass before each of those two (see `moments.py`).
"""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from odin import backend as K, config
from odin.backend.function import Function
from odin.graph import randomness, walk
from odin.graph.autodiff import carries_gradient
from odin.graph.primitives.leaves import NOISE, PLACEHOLDER
from odin.graph.tensor import Tensor
from odin.training.graphs.compiled import Batch, guarded
from odin.training.graphs.means import Means
from odin.training.graphs.objective import Descent
from odin.training.graphs.pooling import Poolings, Rest, Share, by_form, pooled_means
from odin.training.optimizers.base import Optimizer
from odin.training.parallel import Group


class SharedTraining:
    """The program for batches of one signature."""

    def __init__(self, descent: Descent, optimizer: Optimizer, group: Group) -> None:
        scores, _, parameters, size, statistics, ends, moments = descent
        self.descent, self._group = descent, group
        self._poolings = Poolings(scores)
        self._loss = loss = self._poolings["loss"]

        order = walk.toposort(loss.parts.values())
        moved = walk.dependents(filter(carries_gradient, order), parameters)
        self._trained = {index: part for index, part in loss.parts.items() if part in moved}
        slopes = K.gradients(loss.value, [loss.totals[index] for index in self._trained])
        self._slopes = Rest(loss, [loss.weight, *slopes])

        trained = [*self._trained.values(), moments.own]
        given = [PLACEHOLDER(dims=part.dims, dtype=part.dtype) for part in trained]
        terms = [K.sum(part * slope) for part, slope in zip(trained, given, strict=True)]
        linear = functools.reduce(K.add, terms)
        gradients, by_total = K.gradients(linear, (parameters, moments.total))

        # One vector adds up over batches and ranks. Statistics count by their batch's size.
        dtype = max((x.dtype for x in [*parameters, *dict(statistics)]), default="float32")
        size = K.cast(size, dtype)
        summed = [*gradients, *(K.where(size > 0, new * size, 0) for _, new in statistics), size]
        flat = K.concatenate([K.reshape(K.cast(x, dtype), (-1,)) for x in summed])
        self._watched = [*loss.parts.values(), *summed]
        with config.override(check_nan=False):  # ranks must fail together, after their sum
            inputs = [*scores.inputs, moments.total]
            outputs = [flat, *self._poolings.outputs, *ends, by_total]
            self.function = K.function([*inputs, *given], outputs)
            # Noise is drawn by its rank among a function's, so all passes need all of it.
            first = [*loss.lengths, *self._slopes.needs.values()]
            noise = _noises(outputs) if _noises([*first, moments.own]) else []
            self._first = K.function(inputs, [*first, *map(K.sum, noise), moments.own])
        self._nothing = np.zeros(flat.shape, dtype)
        self._apply = _applying(descent, optimizer, flat)

    def __call__(self, batches: Sequence[Batch]) -> tuple[Means, list[np.ndarray]]:
        """As for `Training`. Each batch's `arrays` gain the further inputs of its `function`."""
        steps = list(dict.fromkeys(batch.step for batch in batches))
        batches = [batch for batch in batches if len(batch.arrays[0])]

        self._add_moments(steps, batches, [batch.step._first for batch in batches])
        own = []
        with _same_noise():
            for step, arrays, piece in batches:
                values = iter(step._first.run(arrays))
                own.append(step._loss.share(piece.numbers(), values, step._slopes.needs))
        gathered = self._group.each("the counts of a training step", own)
        slopes = _slopes(steps, [share for each in gathered for share in each])
        for batch, share in zip(batches, gathered[self._group.rank], strict=True):
            batch.arrays.extend(slopes[share])

        self._add_moments(steps, batches, [batch.step.function for batch in batches])
        total, carried, shares = self._nothing, [], []
        for step, arrays, piece in batches:
            flat, *results, _ = step.function.run(arrays)
            total = flat if total is self._nothing else total + flat
            values = iter(results)
            shares.append(step._poolings.shares(piece.numbers(), values))
            carried += values
        gathered = self._group.each("the figures of a training step", shares)
        everyone = [share for each in gathered for share in each]
        means = pooled_means([step._poolings for step in steps], everyone)
        loss = np.array(means.result(empty=0.0)["loss"])
        self._apply.run([self._group.sum("a training step", total), loss])
        return means, carried

    def _add_moments(
        self, steps: list["SharedTraining"], batches: list[Batch], functions: list[Function]
    ) -> None:
        """Give each batch the last input of its function: the sum of all batches' last results.

        They are run with the sum of the pass before, once for each call of batch norm.
        """
        moments = max((step.descent.moments for step in steps), key=lambda each: each.calls)
        total = np.zeros(len(moments.total))
        inputs = [total[: len(batch.step.descent.moments.total)] for batch in batches]  # views
        for _ in range(moments.calls):
            with _same_noise():
                calls = zip(functions, batches, inputs, strict=True)
                results = [function.run([*batch.arrays, x])[-1] for function, batch, x in calls]
            own = sum(filter(len, results), np.zeros_like(total))
            total[:] = self._group.sum("the statistics of batch norm", own)
        for batch, x in zip(batches, inputs, strict=True):
            batch.arrays.append(x)

    def locate(self, batches: Sequence[Batch]) -> str | None:
        """As for `Training`, by the first rank that finds a place. Every rank must ask."""
        batches = [batch for batch in batches if len(batch.arrays[0])]
        found = (step.function._locate(step._watched, arrays) for step, arrays, _ in batches)
        own = next(filter(None, found), None)
        if self._group.size == 1:
            return own
        places = enumerate(self._group.each("the place of a value that is not finite", own))
        return next((f"on rank {rank}, {place}" for rank, place in places if place), None)


def _applying(descent: Descent, optimizer: Optimizer, flat: Tensor) -> Function:
    """The function that makes the update, from the sum of every batch's `flat` and the loss."""
    total = K.placeholder(flat.shape, flat.dtype)
    sums: dict[Tensor, Tensor] = {}
    start = 0
    for x in [*descent.parameters, *dict(descent.statistics)]:
        stop = start + math.prod(x.storage.shape)
        sums[x] = K.cast(K.reshape(total[start:stop], x.dims), x.dtype)
        start = stop
    gradients = [sums[p] for p in descent.parameters]
    size = total[-1]
    loss = K.placeholder((), "float64")
    updates = optimizer._descend(descent.parameters, gradients)
    for old, _ in descent.statistics:
        average = sums[old] / K.cast(K.where(size > 0, size, 1), old.dtype)
        updates.append((old, K.where(size > 0, average, old)))
    return K.function([total, loss], guarded(loss, gradients), updates=updates)


def _slopes(steps: Sequence[SharedTraining], shares: Sequence[Share]) -> dict[Share, list[Any]]:
    """For each share, the gradient of the update's loss for its trained parts."""
    owners = {step._loss: step for step in steps}
    groups = by_form(owners, shares)
    results = [owners[pooling]._slopes(group) for pooling, group in groups]
    total = sum(weight for weight, *_ in results)
    found: dict[Share, list[Any]] = {share: [] for share in shares}
    for (pooling, group), (weight, *slopes) in zip(groups, results, strict=True):
        fraction = float(weight / total) if total else 1 / len(groups)
        for index, slope in zip(owners[pooling]._trained, slopes, strict=True):
            # A loss of the user's may be 0 / 0 where nothing counts.
            scaled = slope * fraction if fraction else np.zeros_like(slope)
            for share, own in zip(group, pooling.divide(index, scaled, group), strict=True):
                found[share].append(own)
    return found


def _same_noise() -> AbstractContextManager[None]:
    """A block that draws what the last pass will draw."""
    source = randomness.current()
    return randomness.using(randomness.RandomSource(source.key, source.position))


def _noises(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [node for node in walk.toposort(outputs) if node.op is NOISE]
