"""An encoder and an attention decoder, with teacher forcing and beam search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from odin import backend as K, config
from odin.graph.ops.coerce import as_tensor
from odin.graph.tensor import Tensor
from odin.nnet.arguments import one_of, positive
from odin.nnet.attention import AttentionState, AttentionWrapper
from odin.nnet.basic import Dense, Embedding
from odin.nnet.cells import GRUCell, LSTMCell, RNNCell
from odin.nnet.containers import Sequence
from odin.nnet.layer import Layer
from odin.nnet.masks import clear
from odin.nnet.recurrent import RNN, Bidirectional
from odin.nnet.wrappers import MultiRNNCell
from odin.utils import cache_memory, nest

_CELLS = {"lstm": LSTMCell, "gru": GRUCell, "rnn": RNNCell}


class Decoded(NamedTuple):
    """The best output for each row of a batch."""

    tokens: np.ndarray  # (batch, max_length), filled with `end` after each row's length
    lengths: np.ndarray  # (batch,), counting the `end` token if there is one
    scores: np.ndarray  # (batch,): the sum of the log-probabilities of those tokens
    attention: np.ndarray  # (batch, max_length, source time), zero after each row's length


class Seq2Seq(Layer):
    """A bidirectional encoder and an attention decoder, each `layers` cells deep.

    The source is `(batch, time)` ids or, with `source_vocabulary=None`, `(batch, time, features)`.
    `cell` is "lstm", "gru" or "rnn". A target ends with the token `end`; `start` is fed before it.
    """

    def __init__(
        self,
        source_vocabulary: int | None,
        target_vocabulary: int,
        units: int,
        cell: str = "lstm",
        layers: int = 1,
        start: int = 0,
        end: int = 1,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        make = _CELLS[one_of(cell, _CELLS, "Seq2Seq: cell")]
        depth = range(positive(layers, "Seq2Seq: layers"))
        self.source_vocabulary, self.start, self.end = source_vocabulary, start, end
        embedded = [] if source_vocabulary is None else [Embedding(source_vocabulary, units)]
        self.encoder = Sequence([*embedded, *(Bidirectional(RNN(make(units))) for _ in depth)])
        self.embedding = Embedding(target_vocabulary, units)
        attending = AttentionWrapper(MultiRNNCell([make(units) for _ in depth]), units)
        self.decoder = RNN(attending, name="decoder")
        self.readout = Dense(target_vocabulary)
        if not (0 <= start < target_vocabulary and 0 <= end < target_vocabulary):
            raise ValueError(
                f"Seq2Seq: start ({start}) and end ({end}) must be target tokens, "
                f"from 0 to {target_vocabulary - 1}"
            )

    def call(self, source: Tensor, target: Any, mask: Any = None) -> Tensor:
        """The logits `(batch, time, target_vocabulary)` of each target token, given those before.

        `mask` is the source's, or a pair `(source's, target's)`.
        """
        source_mask, target_mask = mask if isinstance(mask, tuple) else (mask, None)
        target = clear(as_tensor(target), target_mask, "Seq2Seq")
        if target.ndim != 2:
            raise ValueError(f"Seq2Seq takes a target (batch, time), got shape {target.shape}")
        first = K.full((target.dims[0], 1), self.start, target.dtype)
        previous = self.embedding(K.concatenate([first, target], 1)[:, :-1])
        state = self._encode(source, source_mask)
        return self.readout(self.decoder(previous, mask=target_mask, state=state))

    def output_mask(self, mask: Any) -> Any:
        return mask[1] if isinstance(mask, tuple) else None

    def decode(
        self, source: Any, mask: Any = None, max_length: int = 100, beam: int = 1
    ) -> Decoded:
        """The likeliest output that a search keeping `beam` candidates per row finds; 1 is greedy.

        Takes arrays (`mask` may be None) and gives `(tokens, lengths, scores, attention)`.
        """
        max_length, beam = positive(max_length, "max_length"), positive(beam, "beam")
        shape = np.shape(source)
        if len(shape) != (3 if self.source_vocabulary is None else 2):
            form = "(batch, time, features)" if self.source_vocabulary is None else "(batch, time)"
            raise ValueError(f"decode takes a source {form}, got shape {shape}")
        encode, step = self._compiled(shape[2:], repr(config.current()))
        state = encode(source, np.ones(shape[:2], bool) if mask is None else np.asarray(mask) != 0)
        state = nest.map_leaves(lambda x: np.repeat(x, beam, 0), state)
        return _search(step, state, (shape[0], beam), max_length, self.start, self.end)

    def _encode(self, source: Tensor, mask: Any) -> AttentionState:
        cell: Any = self.decoder.cell
        state: AttentionState = cell.initial_state(source.dims[0], self.encoder(source, mask), mask)
        return state

    @cache_memory
    def _compiled(self, features: tuple[int, ...], settings: str) -> tuple[Any, Any]:
        """The encoder and one decoder step. A function keeps its `settings`, so they are a key."""
        source = K.placeholder((None, None, *features), None if features else "int64", "source")
        mask = K.placeholder((None, None), "bool", "mask")
        token = K.placeholder((None,), "int64", "token")
        with K.training(False):
            first = self._encode(source, mask)
            state = nest.map_leaves(lambda x: K.placeholder(x.shape, x.dtype), first)
            output, after = self.decoder.cell(self.embedding(token), state)
            results = K.log_softmax(self.readout(output)), after.cell, after.output, after.weights
        return K.function([source, mask], first), K.function([token, *nest.flatten(state)], results)


def _search(
    step: Callable[..., Any],
    state: AttentionState,
    shape: tuple[int, int],
    max_length: int,
    start: int,
    end: int,
) -> Decoded:
    """Beam search. `shape` is `(batch, beam)`, and `state` has one row for each candidate."""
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
