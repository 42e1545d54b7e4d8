"""Compiled steps of training and evaluation."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from odin import backend as K
from odin.graph.primitives.elementwise import CHECK
from odin.graph.tensor import Tensor
from odin.training.data.batches import Piece
from odin.training.graphs.means import Means, tally
from odin.training.graphs.metrics import Arguments, unmasked
from odin.training.graphs.objective import Descent, Scores
from odin.training.graphs.pooling import Poolings, Share
from odin.training.optimizers.base import Optimizer
from odin.utils import nest


class Batch(NamedTuple):
    """This process's share of one of the batches of an update, with the program that runs it."""

    step: Any
    arrays: list[np.ndarray]
    piece: Piece


def guarded(loss: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """`loss`, made to fail the call, and so withhold every update, unless all is finite."""
    sound = K.isfinite(loss)
    finite = functools.reduce(operator.and_, [K.all(K.isfinite(g)) for g in gradients], sound)
    check = functools.partial(CHECK, size=0, kind="finite")
    loss = check(loss, sound, message="the loss is not finite")
    return check(loss, finite | ~sound, message="a gradient is not finite")


class Evaluation:
    """What a batch adds to the loss, to the metrics and to each `EpochMetric`."""

    def __init__(self, scores: Scores, arguments: dict[str, Arguments]) -> None:
        self.scores, self.poolings = scores, Poolings(scores)
        self._arguments = arguments
        self._function = K.function(scores.inputs, [self.poolings.outputs, arguments])

    def __call__(self, piece: Piece) -> tuple[dict[str, Share], dict[str, Arguments]]:
        rows, values = piece.numbers(), iter(self._function.run(piece.arrays()))
        shares = self.poolings.shares(rows, values)
        arguments = nest.unflatten(self._arguments, values)
        return shares, {name: unmasked(given, rows) for name, given in arguments.items()}


class Training:
    """One update from one batch, as one function."""

    def __init__(self, descent: Descent, optimizer: Optimizer) -> None:
        self.descent, scores = descent, descent.scores
        gradients = K.gradients(descent.loss, descent.parameters)
        self._watched = [descent.loss, *gradients]
        self.function = K.function(
            scores.inputs,
            [guarded(descent.loss, gradients), tally(scores.figures, scores.weight), *descent.ends],
            updates=optimizer._descend(descent.parameters, gradients) + descent.statistics,
        )

    def __call__(self, batches: Sequence[Batch]) -> tuple[Means, list[np.ndarray]]:
        """Make the update. Return its loss and metrics, and the states to carry."""
        (batch,) = batches
        _, vector, *ends = self.function.run(batch.arrays)
        return Means.from_tally(self.descent.scores.figures, vector), ends

    def locate(self, batches: Sequence[Batch]) -> str | None:
        """Where the loss or a gradient of this update became not finite, if one did."""
        return self.function._locate(self._watched, batches[0].arrays)
