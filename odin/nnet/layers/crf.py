"""A linear-chain conditional random field."""

from typing import Any

import numpy as np

from odin import backend as K
from odin.graph import roles
from odin.graph.ops.coerce import as_float
from odin.graph.primitives.indexing import GATHER
from odin.graph.tensor import Tensor
from odin.nnet.core.arguments import Shape, positive, with_dims
from odin.nnet.core.costs import row_mean, with_labels
from odin.nnet.core.layer import Layer
from odin.nnet.core.masks import unmasked, unpadded
from odin.nnet.loops.decorator import rnn_decorator


class CRF(Layer):
    """A last layer that passes on scores `(batch, time, tags)`, and scores whole rows of tags.

    A row's score is the sum of its steps' scores, of `transitions[previous, next]`, and of
    `start[first]` and `end[last]`. Masked steps are left out of the chain.
    """

    def __init__(self, tags: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.tags = positive(tags, "CRF: tags")

    def build(self, shape: Shape) -> None:
        self.transitions = self.parameter("transitions", (self.tags,) * 2, 0.0, roles.WEIGHT)
        self.start = self.parameter("start", (self.tags,), 0.0, roles.BIAS)
        self.end = self.parameter("end", (self.tags,), 0.0, roles.BIAS)

    def call(self, x: Tensor) -> Tensor:
        message = (
            f"{self!r} takes scores (batch, time, {self.tags}), got shape {{}}. "
            f"Put N.Dense({self.tags}) before it."
        )
        return with_dims(x, (None, None, self.tags), message, x.dims)

    def loss(self, scores: Any, target: Any, mask: Any = None) -> Tensor:
        """The mean over rows of `-log p(tags)`, for integer tags `(batch, time)`.

        A `mask` of numbers gives each row its mean weight.
        """
        self._build_once(())
        scores, tags = with_labels("CRF.loss", self.call(as_float(scores)), target, mask)
        steps = None if mask is None else K.broadcast_to(unmasked(mask, tags, "CRF"), tags.dims)
        start = K.broadcast_to(K.cast(self.start, scores.dtype), (scores.dims[0], self.tags))
        cost = K.zeros(scores.dims[:1], scores.dtype)
        histories = self._chain(scores, tags, start, start, cost, mask=steps, name="crf")
        return row_mean("crf", histories.final[-1], mask)

    @rnn_decorator(sequences=["score", "tag"], states=["anyhow", "rightly", "cost"])
    def _chain(
        self, score: Tensor, tag: Tensor, anyhow: Tensor, rightly: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The states score each next tag, after any path and after the right one.

        The right path's score is taken off at each step, so they stay small. `cost` is the row's
        if it ends here.
        """
        here = anyhow + score - GATHER(rightly + score, tag, batch=1)[:, None]
        return (
            K.logsumexp(here[:, :, None] + self.transitions, 1),
            K.cast(GATHER(self.transitions, tag, batch=0), score.dtype),
            K.logsumexp(here + self.end, 1) - GATHER(self.end, tag, batch=0),
        )

    def decode(self, scores: Any, mask: Any = None) -> list[list[int]]:
        """The best tags of each row of `scores`: an array, or a list of rows as from `predict`."""
        self._build_once(())
        weights = [x.get_value() for x in (self.transitions, self.start, self.end)]
        rows = unpadded("CRF.decode", scores, mask)
        if bad := [row.shape for row in rows if row.shape[1] != self.tags]:
            raise ValueError(f"{self!r} has {self.tags} tags, but a row has shape {bad[0]}")
        return [_viterbi(row, *weights) if len(row) else [] for row in rows]


def _viterbi(
    scores: np.ndarray, transitions: np.ndarray, start: np.ndarray, end: np.ndarray
) -> list[int]:
    best, trail = start + scores[0], []
    for score in scores[1:]:
        paths = best[:, None] + transitions
        trail.append(paths.argmax(0))
        best = paths.max(0) + score
    tags = [int(np.argmax(best + end))]
    for previous in reversed(trail):
        tags.append(int(previous[tags[-1]]))
    return tags[::-1]
