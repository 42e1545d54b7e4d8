"""Beam search over the steps of an attention decoder, on arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from odin.nnet.cells.attention import AttentionState
from odin.utils import nest


class Decoded(NamedTuple):
    """The best output for each row of a batch."""

    tokens: np.ndarray  # (batch, max_length), filled with `end` after each row's length
    lengths: np.ndarray  # (batch,), counting the `end` token if there is one
    scores: np.ndarray  # (batch,): the sum of the log-probabilities of those tokens
    attention: np.ndarray  # (batch, max_length, source time), zero after each row's length


def beam_search(
    step: Callable[..., Any],
    state: AttentionState,
    shape: tuple[int, int],
    max_length: int,
    start: int,
    end: int,
) -> Decoded:
    """`shape` is `(batch, beam)`, and `state` has one row for each candidate.

    `step(tokens, *state)` gives log-probabilities, then the new `cell`, `output` and `weights`.
    """
    batch, beam = shape
    rows = np.arange(batch)[:, None]
    token = np.full(shape, start)
    scores = np.full(shape, -np.inf)
    scores[:, 0] = 0  # the candidates start out alike, so only one may grow
    done = np.zeros(shape, bool)
    trail: list[tuple[np.ndarray, ...]] = []
    # Scores only fall, so a row is settled once its best candidate has ended.
    while len(trail) < max_length and not done[:, 0].all():
        log_p, cell, output, weights = step(token.ravel(), *nest.flatten(state))
        vocabulary = log_p.shape[-1]
        stay = np.where(np.arange(vocabulary) == end, 0, -np.inf)
        totals = scores[..., None] + np.where(done[..., None], stay, log_p.reshape(*shape, -1))
        totals = totals.reshape(batch, -1)
        best = np.argsort(-totals, 1, kind="stable")[:, :beam]
        (parent, token), scores = np.divmod(best, vocabulary), totals[rows, best]
        chosen = (rows * beam + parent).ravel()
        cell, output = nest.map_leaves(lambda x: x[chosen], (cell, output))  # noqa: B023
        state = state._replace(cell=cell, output=output)
        trail.append((parent, token, ~done[rows, parent], weights[chosen].reshape(*shape, -1)))
        done = token == end

    tokens, lengths = np.full((batch, max_length), end), np.zeros(batch, np.int64)
    attention = np.zeros((batch, max_length, state.weights.shape[1]), state.weights.dtype)
    place = (np.arange(batch), np.zeros(batch, np.int64))
    for t, (parent, token, live, weights) in reversed(list(enumerate(trail))):
        tokens[:, t], attention[:, t] = token[place], weights[place] * live[place][:, None]
        lengths += live[place]
        place = (place[0], parent[place])
    return Decoded(tokens, lengths, scores[:, 0].astype(attention.dtype), attention)
