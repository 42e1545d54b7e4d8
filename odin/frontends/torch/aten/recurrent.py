"""Rules for PyTorch's own loops, with the arguments of `torch.lstm` and its relatives.

Dispatch never shows these ops, only their parts. A recorder that wants a loop takes the call.
"""

import functools
from collections.abc import Sequence
from typing import Any

from odin import backend as K
from odin.frontends.core.recurrent import gru_step, lstm_step, rnn_step, run_cell
from odin.frontends.torch.aten.cuda import dropout
from odin.frontends.torch.aten.rules import Rule
from odin.graph.tensor import Tensor


def _step(kind: str, weights: Sequence[Tensor], has_biases: bool) -> Rule:
    """The step of one layer in one direction, from its weights in PyTorch's order."""
    W, U, *rest = weights
    W, U = W.T, U.T
    b, b_hidden = rest[:2] if has_biases else (None, None)
    if kind == "gru":
        return lambda x, h: gru_step(x, h, W, U, b, b_hidden)
    both = K.add(b, b_hidden) if has_biases else None
    if kind != "lstm":
        return lambda x, h: rnn_step(x, h, W, U, both, K.tanh if kind == "rnn_tanh" else K.relu)
    projection = rest[-1].T if len(rest) % 2 else None

    def step(x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        h, c = lstm_step(x, h, c, W, U, both)
        return h if projection is None else h @ projection, c

    return step


def _layers(kind: str, x: Tensor, first: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    """The outputs, and each of the last states, `(layers * directions, batch, units)`."""
    has_biases, layers, rate, training, is_bidirectional, batch_first = options
    directions = 2 if is_bidirectional else 1
    each = len(weights) // (layers * directions)
    states = first if kind == "lstm" else [first]
    x = K.swapaxes(x, 0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        x = dropout(x, rate, training) if layer and rate else x
        outputs = []
        for direction in range(directions):
            i = layer * directions + direction
            step = _step(kind, weights[i * each : (i + 1) * each], has_biases)
            starts = [state[i] for state in states]
            output, last = run_cell(step, x, starts, name=kind, reverse=direction == 1)
            outputs.append(output)
            finals.append(last)
        x = K.concatenate(outputs, -1)
    stacks = [K.stack(column) for column in zip(*finals, strict=True)]
    return K.swapaxes(x, 0, 1) if batch_first else x, *stacks


RULES: dict[str, Rule] = {
    kind: functools.partial(_layers, kind) for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
